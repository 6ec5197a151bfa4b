"""`precond update`."""

from typing import Annotated

import typer

from precond_cli.cli import options as shared
from precond_cli.cli.options import METHOD, OUTPUT, argument, option

EXAMPLE = "precond update inputs.npy gradients.npy --alpha 4 --lr 0.01 -o delta.npy"


def update(
    *,
    inputs: Annotated[
        str, argument("INPUTS", "The layer's inputs, without ones. Or a dump from record.")
    ],
    gradients: Annotated[
        str | None, argument("GRADIENTS", "The derivatives at the layer's outputs.")
    ] = None,
    output: Annotated[
        str | None,
        option(
            "-o",
            "--output",
            group=OUTPUT,
            metavar="FILE",
            help="Δ, of shape (outputs, inputs + 1) with the bias last. Subtract it for a loss.",
        ),
    ] = None,
    out_dir: shared.OutDir = None,
    format: shared.Format = None,
    force: shared.Force = False,
    alpha: shared.Alpha = None,
    lr: Annotated[float, option("--lr", group=METHOD, metavar="RATE", help="Learning rate.")] = 1,
    max_change: Annotated[
        float | None,
        option(
            "--max-change", group=METHOD, metavar="LIMIT", help="Bound lr·Σ‖a‖‖b‖, as Kaldi does."
        ),
    ] = None,
    no_bias: Annotated[
        bool, option("--no-bias", group=METHOD, help="Append no ones. Δ's last column is then 0.")
    ] = False,
    reading_options: shared.LayerReadingOptions,
    shard: shared.Shard = None,
    keep_going: shared.KeepGoing = False,
    resource_options: shared.ResourceOptions,
    sort: Annotated[str | None, shared.sort_by("angle", "lambda")] = None,
    table_options: shared.TableOptions,
) -> None:
    """Compute layers' updates, preconditioned on both sides. Without an output, only report."""
    from precond_cli.cli.reports.listing import Listing
    from precond_cli.cli.reports.update import UpdateReporter
    from precond_cli.fisher.method import Method
    from precond_cli.formats.addresses import files_of
    from precond_cli.jobs.runner.batch import Job, run_job
    from precond_cli.jobs.runner.tasks import Destination, paired_tasks
    from precond_cli.jobs.update import UpdateLayers

    reading = reading_options.reading()
    shared.require_one_stdin(inputs, gradients, reading.mask)
    operation = UpdateLayers(
        Method(alpha, rescale=True), reading, lr=lr, max_change=max_change, has_bias=not no_bias
    )
    destination = Destination(output, out_dir=out_dir, format=format, force=force)
    tasks = paired_tasks(inputs, gradients, destination, shard, keep_going=keep_going)
    resources = resource_options.resources()
    read = files_of([inputs, gradients] if gradients else [inputs])
    job = Job(operation, tasks, resources, protected=read, out_dir=out_dir, keep_going=keep_going)
    out = table_options.report(to_stderr=job.writes_to_stdout)
    reporter = UpdateReporter(out, Listing(sort, table_options.top), operation)
    run_job(job, reporter)
    raise typer.Exit(reporter.finish())
