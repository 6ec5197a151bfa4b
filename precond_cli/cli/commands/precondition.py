"""`precond precondition`."""

from typing import TYPE_CHECKING, Annotated

import typer

from precond_cli.cli import options as shared
from precond_cli.cli.options import MANY, METHOD, OUTPUT, REPORT, argument, option
from precond_cli.cli.plots.figures import check_plot
from precond_cli.cli.reports.report import Report
from precond_cli.errors import InputError

if TYPE_CHECKING:
    from precond_cli.formats.storage.atomic import Drafts

EXAMPLE = "precond precondition R.npy --alpha 4 --rescale -o result.h5"


def precondition(
    context: typer.Context,
    inputs: Annotated[
        list[str] | None,
        argument("INPUT", "FILE, FILE:NAME (a name or a glob), FOLDER, ark:FILE, scp:FILE, or -."),
    ] = None,
    alpha: shared.Alpha = None,
    lam: shared.Lambda = None,
    rescale: shared.Rescale = False,
    per_row_lambda: shared.PerRowLambda = False,
    precision: Annotated[
        str,
        option(
            "--precision",
            group=METHOD,
            metavar="double|single",
            help="single is faster, and redoes in double what it cannot vouch for to 1e-4.",
        ),
    ] = "double",
    eigs: Annotated[
        bool, option("--eigs", group=METHOD, help="Also find the smoothed matrix's eigenvalues.")
    ] = False,
    flatten: shared.Flatten = False,
    batch_size: shared.BatchSize = None,
    mask: shared.Mask = None,
    padding_mask: shared.PaddingMask = None,
    feature_axis: shared.FeatureAxis = None,
    exclude: shared.Exclude = None,
    append_ones: shared.AppendOnes = False,
    transpose: shared.Transpose = False,
    output: Annotated[
        str | None,
        option(
            "-o",
            "--output",
            group=OUTPUT,
            metavar="FILE",
            help=".h5 and .npz hold P with its diagnostics. These hold P only: .npy, .ark, "
            "ark:FILE, ark,t:FILE, ark,scp:ARCHIVE,SCRIPT and -.",
        ),
    ] = None,
    diagnostics: Annotated[
        str | None,
        option("--diagnostics", group=OUTPUT, metavar="FILE", help="A .h5 or .npz without P."),
    ] = None,
    out_dir: shared.OutDir = None,
    plot: shared.Plot = None,
    format: shared.Format = None,
    force: shared.Force = False,
    from_list: Annotated[
        str | None,
        option("--from-list", group=MANY, metavar="FILE", help="More inputs, one to a line."),
    ] = None,
    shard: shared.Shard = None,
    skip_existing: Annotated[
        bool,
        option("--skip-existing", group=MANY, help="Skip outputs that are whole and up to date."),
    ] = False,
    keep_going: shared.KeepGoing = False,
    scheduler: Annotated[
        str | None,
        option("--scheduler", group=MANY, metavar="ADDRESS", help="Run on this Dask cluster."),
    ] = None,
    device: shared.Device = "auto",
    threads: shared.Threads = None,
    max_memory: shared.MaxMemory = None,
    outliers: Annotated[
        int, option("--outliers", group=REPORT, metavar="K", help="Name the K rows of largest β.")
    ] = 3,
    labels: Annotated[
        str | None,
        option(
            "--labels",
            group=REPORT,
            metavar="FILE",
            help="A label for each row: an array, or lines of text.",
        ),
    ] = None,
    sort: Annotated[str | None, shared.sort_by("name|beta|norm|lambda|condition")] = None,
    top: shared.Top = None,
    as_csv: shared.Csv = False,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Precondition each row of R by the other rows. Without an output, only report."""
    from precond_cli.cli.reports.listing import Listing
    from precond_cli.cli.reports.precondition import PreconditionReporter
    from precond_cli.cli.reports.reporter import Plot
    from precond_cli.fisher.method import Method
    from precond_cli.formats.addresses import files_of
    from precond_cli.jobs.precondition import Precondition
    from precond_cli.jobs.runner.batch import Job
    from precond_cli.jobs.runner.masks import Labels
    from precond_cli.jobs.runner.tasks import Destination, make_tasks, read_list

    method = Method(alpha, lam, rescale, per_row_lambda, precision, eigs)
    reading = shared.reading(context)
    resources = shared.resources(device, threads, max_memory)
    inputs = files_of([*(inputs or []), *(read_list(from_list) if from_list else [])])
    if not inputs:
        raise InputError("no input was given", hint="see `precond precondition --help`")
    shared.require_one_stdin(*inputs, reading.mask, labels, from_list)
    destination = Destination(output, diagnostics, out_dir, format, force)
    tasks = make_tasks(inputs, destination, shard)
    if keep_going and not out_dir and (output or diagnostics) and len(inputs) > 1:
        raise InputError("--keep-going needs an output for each input", hint="use --out-dir")
    read = [*inputs, *filter(None, [from_list])]
    written = [target.path for task in tasks for target in task.targets]
    check_plot(plot, force=force, inputs=[*read, reading.mask, labels], outputs=written)
    operation = Precondition(
        method,
        reading,
        None if labels is None else Labels(labels),
        outliers,
        shows_spectrum=bool(plot) or sort == "condition",
        keeps_betas=bool(plot),
    )
    job = Job(operation, tasks, resources, read, out_dir, skip_existing, scheduler)
    out = Report(as_json=as_json, as_csv=as_csv, quiet=quiet, to_stderr=job.writes_to_stdout)
    listing = Listing(sort, top)
    reporter = PreconditionReporter(out, listing, operation)

    def draw(path: str, drafts: "Drafts") -> None:
        from precond_cli.cli.plots.precondition import draw_arrays

        draw_arrays(reporter.drawn, reporter.finished, listing, method, path, drafts)

    picture = Plot(plot, force, draw) if plot else None
    raise typer.Exit(reporter.run(job, keep_going=keep_going, plot=picture))
