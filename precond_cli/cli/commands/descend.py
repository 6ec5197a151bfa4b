"""`precond descend`: gradient descent on a loss, and the verdict on where it ends."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from precond_cli.cli import loss_options, options
from precond_cli.cli.loss_options import CONTEXT_SETTINGS
from precond_cli.cli.options import METHOD, OUTPUT, option
from precond_cli.cli.plots import figures
from precond_cli.cli.reports.report import Report, notify, wrote
from precond_cli.display.terminal import progress
from precond_cli.errors import InputError

if TYPE_CHECKING:
    from precond_cli.formats.outputs import Target
    from precond_cli.jobs.descend import Grid, Run
    from precond_cli.landscape.arithmetic.floats import FloatArray
    from precond_cli.landscape.losses.loss import Loss

__all__ = ["CONTEXT_SETTINGS", "EXAMPLE", "descend"]

EXAMPLE = 'precond descend "(1 - w1*w2)^2" --start 0,0 --escape'
_COMPARED = "Settings (several values are compared side by side)"
_LARGEST = 2**62  # For whole numbers, which the output stores in 64 bits.


def _count(flag: str, help: str, *, least: int = 0) -> Any:
    return option(flag, group=METHOD, metavar="N", min=least, help=help)


Start = Annotated[
    str | None,
    option(
        "--start",
        group=METHOD,
        metavar="POINT",
        help="0,1 or x=0,y=pi/2 or an array's file. Default: random, from --seed.",
    ),
]
Steps = Annotated[int | None, _count("--steps", "The most updates. Default: 10,000.")]
Epochs = Annotated[int | None, _count("--epochs", "Instead: the most passes over the data.")]
Repeats = Annotated[
    int, _count("--repeats", "Run each setting with N seeds, from --seed up.", least=1)
]
Tolerance = Annotated[
    float,
    option("--tolerance", group=METHOD, metavar="G", help="A gradient this small has vanished."),
]
StopGradient = Annotated[
    float | None,
    option(
        "--stop-gradient",
        group=METHOD,
        metavar="G",
        help="Stop once the whole data's gradient is shorter than this.",
    ),
]
HeldOut = Annotated[
    str | None,
    option(
        "--held-out",
        group=loss_options.LOSS,
        metavar="FILE|FRACTION",
        help="Rows that are not trained on, for a loss of their own.",
    ),
]
Escape = Annotated[
    bool, option("--escape", group=METHOD, help="Step off a saddle or a maximum, and go on.")
]
Precondition = Annotated[
    bool,
    option(
        "--precondition", group=METHOD, help="Precondition each layer of --model on both sides."
    ),
]
Rates = Annotated[str, option("--lr", group=_COMPARED, metavar="RATE,...", help="Learning rate.")]
Momenta = Annotated[
    str, option("--momentum", group=_COMPARED, metavar="MU,...", help="m ← μm − lr·g, θ ← θ + m.")
]
BatchSizes = Annotated[
    str,
    option(
        "--batch-size",
        group=_COMPARED,
        metavar="N|full,...",
        help="Rows to an update, reshuffled each epoch.",
    ),
]
Alphas = Annotated[
    str | None,
    option(
        "--alpha",
        group=_COMPARED,
        metavar="A|off,...",
        help="The smoothing of --precondition; off is a plain run. Default: 0.1.",
    ),
]
Best = Annotated[
    bool,
    option(
        "--best", group=_COMPARED, help="Keep each setting only at its best --lr, by final loss."
    ),
]
Output = Annotated[
    str | None,
    option("-o", "--output", group=OUTPUT, metavar="FILE", help="Save the paths and their losses."),
]


def descend(
    context: typer.Context,
    *,
    loss_group: loss_options.LossOptions,
    held_out: HeldOut = None,
    start: Start = None,
    steps: Steps = None,
    epochs: Epochs = None,
    tolerance: Tolerance = 1e-8,
    stop_gradient: StopGradient = None,
    escape: Escape = False,
    precondition: Precondition = False,
    seed: loss_options.Seed = 0,
    repeats: Repeats = 1,
    lr: Rates = "0.01",
    momentum: Momenta = "0",
    batch_size: BatchSizes = "full",
    alpha: Alphas = None,
    best: Best = False,
    output: Output = None,
    format: options.Format = None,
    plot: options.Plot = None,
    force: options.Force = False,
    report_options: options.ReportOptions,
) -> None:
    """Run gradient descent on a loss, and classify the point where it stops."""
    from precond_cli.formats.storage.targets import is_stdout
    from precond_cli.jobs.descend import Grid, checked_target
    from precond_cli.jobs.losses import hold_out, load_loss

    source = loss_group.source(context)
    alphas = _alphas_meant(alpha, precondition=precondition)
    if seed + repeats > _LARGEST:
        raise InputError(f"--seed and --repeats must add up to at most {_LARGEST:,}")
    grid = Grid(
        alphas=_values("--alpha", alphas, float, none="off"),
        batch_sizes=_values("--batch-size", batch_size, _whole_number, none="full"),
        momenta=_values("--momentum", momentum, float),
        rates=_values("--lr", lr, float),
        seeds=range(seed, seed + repeats),
        steps=steps,
        epochs=epochs,
        tolerance=tolerance,
        escape=escape,
        best=best,
        stop_gradient=stop_gradient,
        keeps_paths=output is not None,
    )

    inputs = [source.data, start, held_out]
    target = None
    if output is not None:
        target = checked_target(output, format, grid, force=force, inputs=inputs)
    output_path = target.path if target else None
    figures.check_plot(plot, force=force, inputs=inputs, outputs=[output_path])

    loss = load_loss(source, notify)
    held_out_loss = None
    if held_out is not None:
        loss, held_out_loss = hold_out(loss, source, held_out, seed, notify)
    start_point = None if start is None else _start_point(start, loss)

    report = report_options.report(to_stderr=bool(output_path and is_stdout(output_path)))
    runs = _run_and_report(loss, held_out_loss, start_point, grid, report)
    _write_files(runs, target, plot, force=force)
    written = [path for path in (output_path, plot) if path and not is_stdout(path)]
    if written:
        report.line(wrote(written), "green")


def _alphas_meant(alpha: str | None, *, precondition: bool) -> str:
    """The text of --alpha, or of its default."""
    from precond_cli.fisher.method import DEFAULT_ALPHA

    if alpha is None:
        return str(DEFAULT_ALPHA) if precondition else "off"
    if not precondition:
        raise InputError("--alpha applies only to --precondition")
    return alpha


def _start_point(text: str, loss: "Loss") -> "FloatArray":
    import numpy as np

    from precond_cli.landscape.formula.exact import coordinate

    values = loss_options.point_values(text, loss, "--start")
    return np.array([float(coordinate(value)) for value in values])


def _run_and_report(
    loss: "Loss", held_out: "Loss | None", start: "FloatArray | None", grid: "Grid", report: Report
) -> "list[Run]":
    from precond_cli.cli.reports.descend import json_of, show_runs
    from precond_cli.jobs.descend import run_all

    runs = []
    with progress("Descending", quiet=report.is_quiet) as advance:
        for run in run_all(loss, held_out, start, grid, advance):
            report.record(json_of(run))
            runs.append(run)
    show_runs(report, grid, runs)
    return runs


def _write_files(
    runs: "list[Run]", target: "Target | None", plot: str | None, *, force: bool
) -> None:
    """The paths and the picture: both, or neither if one fails."""
    from precond_cli.formats.storage.atomic import Drafts
    from precond_cli.jobs.descend import save

    with Drafts(force=force) as drafts:
        if target:
            save(runs, target, drafts)
        if plot is not None:
            from precond_cli.cli.plots.descend import draw_runs

            draw_runs(runs, plot, drafts)


def _whole_number(text: str) -> int:
    """Capped, since a batch larger than the data is the whole data anyway."""
    return max(-_LARGEST, min(int(text), _LARGEST))


def _values(
    flag: str, text: str, read: Callable[[str], float], none: str | None = None
) -> list[Any]:
    """A list with commas, without repeats, in which the word `none` stands for None."""
    words = [word.strip() for word in text.split(",")]
    try:
        values = [None if word == none else read(word) for word in words]
    except ValueError:
        kinds = "numbers" if read is float else "whole numbers"
        if none:
            kinds += f" or {none}"
        raise InputError(f"{flag} takes {kinds}, with commas between, not {text!r}") from None
    return list(dict.fromkeys(values))
