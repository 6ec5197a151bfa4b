"""`precond sweep`."""

from typing import Annotated

from precond_cli.cli import options as shared
from precond_cli.cli.options import METHOD, argument, option
from precond_cli.cli.reports.report import Report, wrote
from precond_cli.errors import InputError

EXAMPLE = "precond sweep R.npy --alpha 0.001,0.1,4 --plot sweep.png"
MOST_VALUES = 1000


def sweep(
    address: Annotated[str, argument("INPUT", "FILE, FILE:NAME (a name or a glob), or -.")],
    alpha: Annotated[
        str, option("--alpha", group=METHOD, metavar="A,B,...", help="The values of α to try.")
    ] = "0.001,0.01,0.1,1,4,10",
    flatten: shared.Flatten = False,
    batch_size: shared.BatchSize = None,
    mask: shared.Mask = None,
    append_ones: shared.AppendOnes = False,
    transpose: shared.Transpose = False,
    plot: shared.Plot = None,
    force: shared.Force = False,
    device: shared.Device = "auto",
    threads: shared.Threads = None,
    max_memory: shared.MaxMemory = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Show what each α does to λ, the conditioning, β and the direction of P."""
    from precond_cli.cli.plots.figures import check_plot
    from precond_cli.cli.reports.sweep import SweepReporter
    from precond_cli.jobs.runner.batch import Job
    from precond_cli.jobs.runner.minibatches import Reading
    from precond_cli.jobs.runner.operation import Task
    from precond_cli.jobs.sweep import Sweep

    shared.require_one_stdin(address, mask)
    alphas = _parse_alphas(alpha)
    operation = Sweep(alphas, Reading(flatten, batch_size, mask, append_ones, transpose))
    check_plot(plot, force=force, inputs=[address, mask])
    out = Report(as_json=as_json, quiet=quiet)
    reporter = SweepReporter(out, alphas, keeps_all=bool(plot))
    reporter.run(Job(operation, [Task((address,))], shared.resources(device, threads, max_memory)))
    if plot:
        from precond_cli.cli.plots.sweep import draw_sweep

        draw_sweep(reporter.kept, alphas, plot, force=force)
        out.line(wrote([plot]), style="green")


def _parse_alphas(text: str) -> list[float]:
    from precond_cli.fisher.method import require_positive

    try:
        alphas = [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"--alpha must be numbers like 0.001,0.1,4, not {text!r}") from None
    if len(alphas) > MOST_VALUES:
        raise InputError(f"--alpha takes at most {MOST_VALUES} values")
    for alpha in alphas:
        require_positive("alpha", alpha)
    return alphas
