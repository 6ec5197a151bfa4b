"""`precond precondition`."""

from functools import partial
from typing import Annotated

import typer

from precond_cli.cli import options as shared
from precond_cli.cli.options import MANY, METHOD, OUTPUT, REPORT, argument, option
from precond_cli.cli.plots.figures import check_plot
from precond_cli.errors import InputError

EXAMPLE = "precond precondition R.npy --alpha 4 --rescale -o result.h5"


def precondition(
    *,
    inputs: Annotated[
        list[str] | None,
        argument("INPUT", "FILE, FILE:NAME (a name or a glob), FOLDER, ark:FILE, scp:FILE, or -."),
    ] = None,
    method_options: shared.MethodOptions,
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
    reading_options: shared.ReadingOptions,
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
    resource_options: shared.ResourceOptions,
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
    sort: Annotated[str | None, shared.sort_by("beta", "norm", "lambda", "condition")] = None,
    table_options: shared.TableOptions,
) -> None:
    """Precondition each row of R by the other rows. Without an output, only report."""
    from precond_cli.cli.reports.listing import Listing
    from precond_cli.cli.reports.precondition import PreconditionReporter
    from precond_cli.fisher.method import Method
    from precond_cli.formats.addresses import files_of
    from precond_cli.formats.storage.atomic import Drafts
    from precond_cli.jobs.precondition import Precondition
    from precond_cli.jobs.runner.batch import Job, run_job
    from precond_cli.jobs.runner.masks import Labels
    from precond_cli.jobs.runner.tasks import Destination, make_tasks, read_list

    method = Method(**vars(method_options), precision=precision, eigs=eigs)
    reading = reading_options.reading()
    resources = resource_options.resources()
    inputs = files_of([*(inputs or []), *(read_list(from_list) if from_list else [])])
    if not inputs:
        raise InputError("no input was given", hint="see `precond precondition --help`")
    shared.require_one_stdin(*inputs, reading.mask, labels, from_list)
    destination = Destination(
        output, diagnostics=diagnostics, out_dir=out_dir, format=format, force=force
    )
    tasks = make_tasks(inputs, destination, shard)
    if keep_going and not out_dir and (output or diagnostics) and len(inputs) > 1:
        raise InputError("--keep-going needs an output for each input", hint="use --out-dir")
    read = [*inputs, from_list] if from_list else inputs
    written = [target.path for task in tasks for target in task.targets]
    check_plot(plot, force=force, inputs=[*read, reading.mask, labels], outputs=written)
    operation = Precondition(
        method,
        reading,
        labels=None if labels is None else Labels(labels),
        outliers=outliers,
        shows_spectrum=bool(plot) or sort == "condition",
        keeps_betas=bool(plot),
    )
    job = Job(
        operation,
        tasks,
        resources,
        protected=read,
        out_dir=out_dir,
        skip_existing=skip_existing,
        keep_going=keep_going,
        scheduler=scheduler,
    )
    out = table_options.report(to_stderr=job.writes_to_stdout)
    listing = Listing(sort, table_options.top)
    reporter = PreconditionReporter(out, listing, operation)
    with Drafts(force=force) as drafts:  # If the plot fails, -o does not appear either.
        run_job(job, reporter, part_of=drafts)
        if plot is not None:
            from precond_cli.cli.plots.precondition import draw_arrays

            draw = partial(draw_arrays, reporter.drawn, reporter.arrays, listing, method, drafts)
            reporter.add_plot(plot, draw)
    raise typer.Exit(reporter.finish())
