"""`precond verify`."""

from typing import Annotated

import typer

from precond_cli.cli import options as shared
from precond_cli.cli.options import argument, option
from precond_cli.cli.reports.report import Report

EXAMPLE = "precond verify R.npy P.npy --alpha 4 --rescale"
CHECK = "Check"


def verify(
    context: typer.Context,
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
    alpha: shared.Alpha = None,
    lam: shared.Lambda = None,
    rescale: shared.Rescale = False,
    per_row_lambda: shared.PerRowLambda = False,
    flatten: shared.Flatten = False,
    batch_size: shared.BatchSize = None,
    mask: shared.Mask = None,
    padding_mask: shared.PaddingMask = None,
    feature_axis: shared.FeatureAxis = None,
    exclude: shared.Exclude = None,
    append_ones: shared.AppendOnes = False,
    transpose: shared.Transpose = False,
    shard: shared.Shard = None,
    keep_going: shared.KeepGoing = False,
    device: shared.Device = "auto",
    threads: shared.Threads = None,
    max_memory: shared.MaxMemory = None,
    sort: Annotated[str | None, shared.sort_by("name|error")] = None,
    top: shared.Top = None,
    as_csv: shared.Csv = False,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Check every row of P against the definition, and say why it fails."""
    from precond_cli.cli.reports.listing import Listing
    from precond_cli.cli.reports.verify import VerifyReporter
    from precond_cli.fisher.verify.comparison import Tolerance
    from precond_cli.jobs.runner.batch import Job
    from precond_cli.jobs.runner.tasks import paired_tasks
    from precond_cli.jobs.verify import Verify, parse_rows

    reading = shared.reading(context)
    settings = {"alpha": alpha, "lam": lam, "rescale": rescale, "per_row_lambda": per_row_lambda}
    settings |= vars(reading)
    given = {
        name: value for name, value in settings.items() if value is not None and value is not False
    }
    shared.require_one_stdin(inputs, results, reading.mask)
    operation = Verify(given, Tolerance(method, rtol), parse_rows(rows))
    resources = shared.resources(device, threads, max_memory)
    job = Job(
        operation, paired_tasks(inputs, results, None, shard, keep_going=keep_going), resources
    )
    out = Report(as_json=as_json, as_csv=as_csv, quiet=quiet)
    raise typer.Exit(VerifyReporter(out, Listing(sort, top)).run(job, keep_going=keep_going))
