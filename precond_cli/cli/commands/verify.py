"""`precond verify`."""

from typing import Annotated

import typer

from precond_cli.cli import options as shared
from precond_cli.cli.options import argument, option

EXAMPLE = "precond verify R.npy P.npy --alpha 4 --rescale"
CHECK = "Check"


def verify(
    *,
    inputs: Annotated[str, argument("R", "The input: FILE, FILE:NAME, a folder, or -.")],
    results: Annotated[
        str | None,
        argument(
            "P", "Any program's output, a result file with its recorded settings, or a folder."
        ),
    ] = None,
    rtol: Annotated[
        float | None,
        option(
            "--rtol",
            group=CHECK,
            metavar="TOL",
            help="Per row. Default: 1e-4, or four roundings of P's type if that is larger.",
        ),
    ] = None,
    method: Annotated[
        str,
        option(
            "--method",
            group=CHECK,
            metavar="certified|direct",
            help="direct is the literal solve per row, and far slower.",
        ),
    ] = "certified",
    rows: Annotated[
        str | None,
        option("--rows", group=CHECK, metavar="0,5,10:20", help="Check only these rows."),
    ] = None,
    method_options: shared.MethodOptions,
    reading_options: shared.ReadingOptions,
    shard: shared.Shard = None,
    keep_going: shared.KeepGoing = False,
    resource_options: shared.ResourceOptions,
    sort: Annotated[str | None, shared.sort_by("error")] = None,
    table_options: shared.TableOptions,
) -> None:
    """Check every row of P against the definition, and say why it fails."""
    from precond_cli.cli.reports.listing import Listing
    from precond_cli.cli.reports.verify import VerifyReporter
    from precond_cli.fisher.verify.comparison import Tolerance
    from precond_cli.jobs.runner.batch import Job, run_job
    from precond_cli.jobs.runner.tasks import paired_tasks
    from precond_cli.jobs.verify import Verify, parse_rows

    reading = reading_options.reading()
    settings = vars(method_options) | vars(reading)
    given = {
        name: value for name, value in settings.items() if value is not None and value is not False
    }
    shared.require_one_stdin(inputs, results, reading.mask)
    operation = Verify(given, Tolerance(method, rtol), parse_rows(rows))
    resources = resource_options.resources()
    tasks = paired_tasks(inputs, results, shard=shard, keep_going=keep_going)
    job = Job(operation, tasks, resources, keep_going=keep_going)
    reporter = VerifyReporter(table_options.report(), Listing(sort, table_options.top))
    run_job(job, reporter)
    raise typer.Exit(reporter.finish())
