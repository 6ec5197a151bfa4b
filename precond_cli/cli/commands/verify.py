"""`precond verify`."""

from typing import Annotated, Any

import typer

from precond_cli.cli import options as shared
from precond_cli.cli.options import argument, option
from precond_cli.cli.reports.report import Report

EXAMPLE = "precond verify R.npy P.npy --alpha 4 --rescale"
CHECK = "Check"


def verify(
    inputs: Annotated[str, argument("R", "The input: FILE, FILE:NAME, a folder, or -.")],
    results: Annotated[
        str | None,
        argument("P", "Any program's output, or a result file with its recorded settings."),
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
    append_ones: shared.AppendOnes = False,
    transpose: shared.Transpose = False,
    device: shared.Device = "auto",
    threads: shared.Threads = None,
    max_memory: shared.MaxMemory = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Check every row of P against the definition, and say why it fails."""
    from precond_cli.cli.reports.verify import VerifyReporter
    from precond_cli.fisher.verify.comparison import Tolerance
    from precond_cli.jobs.runner.batch import Job, paired_tasks
    from precond_cli.jobs.verify import Verify, parse_rows

    values = {"alpha": alpha, "lam": lam, "batch_size": batch_size, "mask": mask}
    switches = {
        "rescale": rescale,
        "per_row_lambda": per_row_lambda,
        "flatten": flatten,
        "append_ones": append_ones,
        "transpose": transpose,
    }
    given: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
    given |= {name: True for name, is_on in switches.items() if is_on}
    shared.require_one_stdin(inputs, results, mask)
    operation = Verify(given, Tolerance(method, rtol), parse_rows(rows))
    resources = shared.resources(device, threads, max_memory)
    job = Job(operation, paired_tasks(inputs, results), resources)
    raise typer.Exit(VerifyReporter(Report(as_json=as_json, quiet=quiet)).run(job))
