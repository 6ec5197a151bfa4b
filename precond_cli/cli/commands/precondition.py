"""`precond precondition`."""

from typing import Annotated

import typer

from precond_cli.cli import options as shared
from precond_cli.cli.options import METHOD, OUTPUT, argument, option
from precond_cli.cli.reports.report import Report
from precond_cli.errors import InputError

EXAMPLE = "precond precondition R.npy --alpha 4 --rescale -o result.h5"
MANY = "Many files"


def precondition(
    inputs: Annotated[
        list[str] | None, argument("INPUT", "FILE, FILE:NAME (a name or a glob), or -.")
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
    append_ones: shared.AppendOnes = False,
    transpose: shared.Transpose = False,
    output: Annotated[
        str | None,
        option(
            "-o",
            "--output",
            group=OUTPUT,
            metavar="FILE",
            help=".h5 and .npz hold P with its diagnostics; .npy, .ark and - hold P only.",
        ),
    ] = None,
    diagnostics: Annotated[
        str | None,
        option("--diagnostics", group=OUTPUT, metavar="FILE", help="A .h5 or .npz without P."),
    ] = None,
    out_dir: shared.OutDir = None,
    format: shared.Format = None,
    force: shared.Force = False,
    from_list: Annotated[
        str | None,
        option("--from-list", group=MANY, metavar="FILE", help="More inputs, one to a line."),
    ] = None,
    shard: Annotated[
        str | None,
        option("--shard", group=MANY, metavar="I/N", help="Do share I of N. I counts from 0."),
    ] = None,
    skip_existing: Annotated[
        bool,
        option("--skip-existing", group=MANY, help="Skip outputs that are whole and up to date."),
    ] = False,
    keep_going: Annotated[
        bool, option("--keep-going", group=MANY, help="Go on after an input fails.")
    ] = False,
    scheduler: Annotated[
        str | None,
        option("--scheduler", group=MANY, metavar="ADDRESS", help="Run on this Dask cluster."),
    ] = None,
    device: shared.Device = "auto",
    threads: shared.Threads = None,
    max_memory: shared.MaxMemory = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Precondition each row of R by the other rows. Without an output, only report."""
    from precond_cli.cli.reports.precondition import PreconditionReporter
    from precond_cli.fisher.method import Method
    from precond_cli.jobs.precondition import Precondition
    from precond_cli.jobs.runner.batch import Destination, Job, make_tasks, read_list
    from precond_cli.jobs.runner.minibatches import Reading

    method = Method(alpha, lam, rescale, per_row_lambda, precision, eigs)
    reading = Reading(flatten, batch_size, mask, append_ones, transpose)
    resources = shared.resources(device, threads, max_memory)
    inputs = [*(inputs or []), *(read_list(from_list) if from_list else [])]
    if not inputs:
        raise InputError("no input was given", hint="see `precond precondition --help`")
    shared.require_one_stdin(*inputs, mask, from_list)
    destination = Destination(output, diagnostics, out_dir, format, force)
    tasks = make_tasks(inputs, destination, shard)
    if keep_going and not out_dir and (output or diagnostics) and len(inputs) > 1:
        raise InputError("--keep-going needs an output for each input", hint="use --out-dir")
    job = Job(
        Precondition(method, reading),
        tasks,
        resources,
        protected=[*inputs, *filter(None, [from_list])],
        out_dir=out_dir,
        skip_existing=skip_existing,
        scheduler=scheduler,
    )
    out = Report(as_json=as_json, quiet=quiet, to_stderr=job.writes_to_stdout)
    raise typer.Exit(PreconditionReporter(out, method).run(job, keep_going=keep_going))
