"""`precond update`."""

from typing import Annotated

import typer

from precond_cli.cli import options as shared
from precond_cli.cli.options import METHOD, OUTPUT, argument, option
from precond_cli.cli.reports.report import Report

EXAMPLE = "precond update inputs.npy gradients.npy --alpha 4 --lr 0.01 -o delta.npy"


def update(
    context: typer.Context,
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
    flatten: shared.Flatten = False,
    batch_size: shared.BatchSize = None,
    mask: shared.Mask = None,
    padding_mask: shared.PaddingMask = None,
    feature_axis: shared.FeatureAxis = None,
    exclude: shared.Exclude = None,
    transpose: shared.Transpose = False,
    shard: shared.Shard = None,
    keep_going: shared.KeepGoing = False,
    device: shared.Device = "auto",
    threads: shared.Threads = None,
    max_memory: shared.MaxMemory = None,
    sort: Annotated[str | None, shared.sort_by("name|angle|lambda")] = None,
    top: shared.Top = None,
    as_csv: shared.Csv = False,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Compute layers' updates, preconditioned on both sides. Without an output, only report."""
    from precond_cli.cli.reports.listing import Listing
    from precond_cli.cli.reports.update import UpdateReporter
    from precond_cli.fisher.method import Method
    from precond_cli.formats.addresses import files_of
    from precond_cli.jobs.runner.batch import Job
    from precond_cli.jobs.runner.tasks import Destination, paired_tasks
    from precond_cli.jobs.update import Update

    reading = shared.reading(context)
    shared.require_one_stdin(inputs, gradients, reading.mask)
    operation = Update(Method(alpha, rescale=True), reading, lr, max_change, not no_bias)
    destination = Destination(output, None, out_dir, format, force)
    tasks = paired_tasks(inputs, gradients, destination, shard, keep_going=keep_going)
    resources = shared.resources(device, threads, max_memory)
    job = Job(operation, tasks, resources, files_of(filter(None, [inputs, gradients])), out_dir)
    out = Report(as_json=as_json, as_csv=as_csv, quiet=quiet, to_stderr=job.writes_to_stdout)
    reporter = UpdateReporter(out, Listing(sort, top), operation)
    raise typer.Exit(reporter.run(job, keep_going=keep_going))
