"""`precond precondition`."""

from typing import Annotated

import typer

from precond_cli.cli import options as shared
from precond_cli.cli.options import METHOD, OUTPUT, argument, option
from precond_cli.cli.reports.report import Report, progress
from precond_cli.errors import InputError, error_context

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
    out_dir: Annotated[
        str | None,
        option("--out-dir", group=OUTPUT, metavar="DIR", help="Write DIR/STEM.h5 for each input."),
    ] = None,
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
    import os

    from precond_cli.cli.reports.precondition import Reporter
    from precond_cli.fisher.settings import Settings
    from precond_cli.formats.outputs import is_stdout
    from precond_cli.jobs.runner import batch
    from precond_cli.jobs.runner.engine import Engine
    from precond_cli.jobs.runner.plan import Resources, parse_size

    settings = Settings(
        alpha,
        lam,
        rescale,
        per_row_lambda,
        precision,
        eigs,
        flatten,
        batch_size,
        mask,
        append_ones,
        transpose,
    )
    resources = Resources(device, threads, parse_size(max_memory))
    inputs = [*(inputs or []), *(batch.read_list(from_list) if from_list else [])]
    if not inputs:
        raise InputError("no input was given", hint="see `precond precondition --help`")
    shared.require_one_stdin(*inputs, mask, from_list)
    destination = batch.Destination(output, diagnostics, out_dir, format, force)
    tasks = batch.make_tasks(inputs, destination, shard)
    if keep_going and not out_dir and (output or diagnostics) and len(inputs) > 1:
        raise InputError("--keep-going needs an output for each input", hint="use --out-dir")
    to_stdout = any(is_stdout(target.path) for task in tasks[:1] for target in task.targets)
    report = Report(as_json=as_json, quiet=quiet, to_stderr=to_stdout)

    with progress("Preconditioning", quiet=quiet) as show_progress:
        reporter = Reporter(report, len(tasks), show_progress, keep_going=keep_going)
        engine = None if scheduler else Engine(resources, reporter.tell)
        if out_dir:
            with error_context(out_dir):
                os.makedirs(out_dir, exist_ok=True)
        protected = [*inputs, *filter(None, [mask, from_list])]
        to_do = batch.triage(tasks, settings, protected, reporter.tell, skip_existing=skip_existing)
        if engine:
            batch.run_here(to_do, settings, engine, reporter.tell)
        elif scheduler:
            from precond_cli.jobs.runner.cluster import run_on_cluster

            run_on_cluster(scheduler, to_do, settings, resources, reporter.tell)
    raise typer.Exit(reporter.finish())
