"""`precond sweep`."""

from typing import TYPE_CHECKING, Annotated

import typer

from precond_cli.cli import options as shared
from precond_cli.cli.options import METHOD, argument, option
from precond_cli.cli.reports.report import Report
from precond_cli.errors import InputError

if TYPE_CHECKING:
    from precond_cli.formats.storage.atomic import Drafts

EXAMPLE = "precond sweep R.npy --alpha 0.001,0.1,4 --plot sweep.png"


def sweep(
    context: typer.Context,
    inputs: Annotated[
        list[str], argument("INPUT", "FILE, FILE:NAME (a name or a glob), a folder, or -.")
    ],
    alpha: Annotated[
        str, option("--alpha", group=METHOD, metavar="A,B,...", help="The values of α to try.")
    ] = "0.001,0.01,0.1,1,4,10",
    flatten: shared.Flatten = False,
    batch_size: shared.BatchSize = None,
    mask: shared.Mask = None,
    padding_mask: shared.PaddingMask = None,
    feature_axis: shared.FeatureAxis = None,
    exclude: shared.Exclude = None,
    append_ones: shared.AppendOnes = False,
    transpose: shared.Transpose = False,
    plot: shared.Plot = None,
    force: shared.Force = False,
    shard: shared.Shard = None,
    keep_going: shared.KeepGoing = False,
    device: shared.Device = "auto",
    threads: shared.Threads = None,
    max_memory: shared.MaxMemory = None,
    sort: Annotated[str | None, shared.sort_by("name|beta|lambda|condition|angle")] = None,
    top: shared.Top = None,
    as_csv: shared.Csv = False,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Show what each α does to λ, the conditioning, β and the direction of P."""
    from precond_cli.cli.plots.figures import check_plot
    from precond_cli.cli.reports.listing import Listing
    from precond_cli.cli.reports.reporter import Plot
    from precond_cli.cli.reports.sweep import SweepReporter
    from precond_cli.formats.addresses import files_of
    from precond_cli.jobs.runner.batch import Job
    from precond_cli.jobs.runner.tasks import Destination, make_tasks
    from precond_cli.jobs.sweep import Sweep

    inputs, reading, alphas = files_of(inputs), shared.reading(context), _parse_alphas(alpha)
    shared.require_one_stdin(*inputs, reading.mask)
    check_plot(plot, force=force, inputs=[*inputs, reading.mask])
    tasks = make_tasks(inputs, Destination(), shard)
    job = Job(Sweep(alphas, reading), tasks, shared.resources(device, threads, max_memory))
    out = Report(as_json=as_json, as_csv=as_csv, quiet=quiet)
    reporter = SweepReporter(out, Listing(sort, top), alphas, keeps_all=bool(plot))

    def draw(path: str, drafts: "Drafts") -> None:
        from precond_cli.cli.plots.sweep import draw_sweep

        draw_sweep(reporter.kept, alphas, path, drafts)

    picture = Plot(plot, force, draw) if plot else None
    raise typer.Exit(reporter.run(job, keep_going=keep_going, plot=picture))


def _parse_alphas(text: str) -> list[float]:
    from precond_cli.fisher.sweep import check_alphas

    try:
        alphas = [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"--alpha must be numbers like 0.001,0.1,4, not {text!r}") from None
    check_alphas(alphas)
    return alphas
