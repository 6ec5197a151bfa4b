"""`precond sweep`."""

from functools import partial
from typing import Annotated

import typer

from precond_cli.cli import options as shared
from precond_cli.cli.options import METHOD, argument, option
from precond_cli.errors import InputError

EXAMPLE = "precond sweep R.npy --alpha 0.001,0.1,4 --plot sweep.png"


def sweep(
    *,
    inputs: Annotated[
        list[str], argument("INPUT", "FILE, FILE:NAME (a name or a glob), a folder, or -.")
    ],
    alpha: Annotated[
        str, option("--alpha", group=METHOD, metavar="A,B,...", help="The values of α to try.")
    ] = "0.001,0.01,0.1,1,4,10",
    reading_options: shared.ReadingOptions,
    plot: shared.Plot = None,
    force: shared.Force = False,
    shard: shared.Shard = None,
    keep_going: shared.KeepGoing = False,
    resource_options: shared.ResourceOptions,
    sort: Annotated[str | None, shared.sort_by("beta", "lambda", "condition", "angle")] = None,
    table_options: shared.TableOptions,
) -> None:
    """Show what each α does to λ, the conditioning, β and the direction of P."""
    from precond_cli.cli.plots.figures import check_plot
    from precond_cli.cli.reports.listing import Listing
    from precond_cli.cli.reports.sweep import SweepReporter
    from precond_cli.formats.addresses import files_of
    from precond_cli.formats.storage.atomic import Drafts
    from precond_cli.jobs.runner.batch import Job, run_job
    from precond_cli.jobs.runner.tasks import Destination, make_tasks
    from precond_cli.jobs.sweep import SweepAlphas

    inputs = files_of(inputs)
    reading = reading_options.reading()
    alphas = _parse_alphas(alpha)
    shared.require_one_stdin(*inputs, reading.mask)
    check_plot(plot, force=force, inputs=[*inputs, reading.mask])
    tasks = make_tasks(inputs, Destination(), shard)
    job = Job(
        SweepAlphas(alphas, reading), tasks, resource_options.resources(), keep_going=keep_going
    )
    listing = Listing(sort, table_options.top)
    reporter = SweepReporter(table_options.report(), listing, alphas, keeps_blocks=bool(plot))
    run_job(job, reporter)
    if plot is not None:
        from precond_cli.cli.plots.sweep import draw_sweep

        with Drafts(force=force) as drafts:
            reporter.add_plot(plot, partial(draw_sweep, reporter.blocks, alphas, drafts))
    raise typer.Exit(reporter.finish())


def _parse_alphas(text: str) -> list[float]:
    from precond_cli.fisher.sweep import check_alphas

    try:
        alphas = [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"--alpha must be numbers like 0.001,0.1,4, not {text!r}") from None
    check_alphas(alphas)
    return alphas
