"""Pictures of descents: the loss curves, and the paths for one or two variables."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from precond_cli.cli.plots.landscape import draw_contours, draw_curve, title_of
from precond_cli.cli.reports.descend import differences, label
from precond_cli.display.pictures import drawing, legend_below
from precond_cli.formats.storage.atomic import Drafts
from precond_cli.jobs.descend import Hyperparameters, Run, by_setting
from precond_cli.landscape.arithmetic.floats import Array
from precond_cli.landscape.critical_points import Range
from precond_cli.landscape.descent import Stop

_SHOWN_OF_A_RUNAWAY = 4  # Times the size of its start.


class _Ending(NamedTuple):
    across: str
    up: str
    place: Callable[[Run], tuple[float | None, float | None]]


_RATIOS = _Ending(
    "minimum ratio (share of positive eigenvalues)",
    "final loss",
    lambda run: (run.outcome.final.minimum_ratio, run.outcome.final.value),
)
_HELD_OUT = _Ending(
    "sharpness (largest eigenvalue)",
    "held-out loss",
    lambda run: (run.outcome.sharpness, run.held_out_loss),
)


def draw_runs(runs: Sequence[Run], path: str, drafts: Drafts) -> None:
    """A colour for each setting, which its seeds share."""
    loss, groups = runs[0].loss, by_setting(runs)
    palette = colormaps["tab10" if len(groups) <= 10 else "tab20"]
    colours = {setting: palette(i % palette.N) for i, setting in enumerate(groups)}
    mapped = len(loss.variables) <= 2
    endings = []
    if not mapped and len(runs) > 1:
        endings = [_RATIOS, _HELD_OUT] if runs[0].held_out else [_RATIOS]
    panels = 2 if mapped else 1 + len(endings)
    with drawing(path, drafts, size=(2.5 + 4.3 * panels, 5)) as figure:
        figure.suptitle(title_of(loss))
        curves = figure.add_subplot(1, panels, 1)
        for (setting, group), parts in zip(groups.items(), differences(groups), strict=True):
            for run in group:
                epochs = np.array(run.outcome.path.steps) / run.outcome.updates_per_epoch
                name = label(parts) if run is group[0] else None
                curves.plot(
                    epochs,
                    _drawable(run.losses),
                    ".-",
                    markevery=[-1],
                    c=colours[setting],
                    label=name,
                )
        _frame_losses(curves, runs)
        for place, ending in enumerate(endings, 2):
            _draw_endings(figure.add_subplot(1, panels, place), ending, runs, colours)
        if mapped:
            axes, view = figure.add_subplot(1, 2, 2), _view(runs)
            if len(view) == 2:
                draw_contours(axes, loss, view)
            else:
                draw_curve(axes, loss, view[0])
            axes.autoscale(False)
            for order, run in enumerate(runs):
                _draw_path(axes, run, colours[run.setting], width=2.4 - 1.4 * order / len(runs))
        if len(groups) > 1:
            legend_below(figure)


def _draw_endings(
    axes: Axes, ending: _Ending, runs: Sequence[Run], colours: Mapping[Hyperparameters, ColorType]
) -> None:
    """A dot for each run, hollow if it had not come to rest."""
    heights = []
    for run in runs:
        x, y = ending.place(run)
        if x is not None and y is not None and run.outcome.stopped is not Stop.DIVERGED:
            colour, is_cut = colours[run.setting], run.outcome.stopped is Stop.OUT_OF_STEPS
            axes.plot(x, y, "o", color=colour, markerfacecolor="none" if is_cut else colour)
            heights.append(y)
    axes.set(xlabel=ending.across, ylabel=ending.up)
    if heights and 0 < 30 * min(heights) < max(heights):
        axes.set_yscale("log")
    if len({run.outcome.stopped is Stop.OUT_OF_STEPS for run in runs}) > 1:
        axes.set_title("hollow: out of steps", fontsize="medium")
    axes.grid(alpha=0.3)


def _drawable(losses: Array) -> Array:
    return np.where(abs(losses) < 1e300, losses, np.nan)


def _steady(runs: Sequence[Run]) -> Sequence[Run]:
    """The runs that set a frame. Those that diverge would flatten the rest."""
    return [run for run in runs if run.outcome.stopped is not Stop.DIVERGED] or runs


def _frame_losses(axes: Axes, runs: Sequence[Run]) -> None:
    axes.set(xlabel="epoch" if runs[0].loss.rows else "step", ylabel="loss")
    axes.grid(alpha=0.3)
    losses = _drawable(np.concatenate([run.losses for run in _steady(runs)]))
    losses = losses[np.isfinite(losses)]
    positive = losses[losses > 0]
    if len(positive) and losses.min() >= 0 and positive.max() > 30 * positive.min():
        axes.set(yscale="log", ylim=(positive.min() / 2, positive.max() * 2))
    elif len(losses) and (margin := np.ptp(losses) / 20) > 1e-12 * abs(losses).max():
        axes.set_ylim(losses.min() - margin, losses.max() + margin)


def _view(runs: Sequence[Run]) -> list[Range]:
    """A square around the paths."""
    points = np.concatenate([run.points[: _shown(run)] for run in _steady(runs)])
    low, high = points.min(axis=0), points.max(axis=0)
    span = (high - low).max()
    half = 0.65 * span if span > 1e-9 * abs(points).max() else max(2, abs(points).max())
    return [(middle - half, middle + half) for middle in (low + high) / 2]


def _shown(run: Run) -> int:
    """How many points to draw. The swings of a run that diverges would cover the picture."""
    far = abs(run.points).max(axis=1) > _SHOWN_OF_A_RUNAWAY * max(1, abs(run.points[0]).max())
    runaway = run.outcome.stopped is Stop.DIVERGED and far.any()
    return int(far.argmax()) + 1 if runaway else len(far)


def _draw_path(axes: Axes, run: Run, colour: ColorType, width: float) -> None:
    """From a hollow start to a solid end. Later paths are thinner, so that overlaps show."""
    x, y = np.column_stack([run.points, _drawable(run.losses)])[: _shown(run)].T[:2]
    diverged = run.outcome.stopped is Stop.DIVERGED
    style = "o" if len(run.loss.variables) == 1 else ":" if diverged else "-"
    axes.plot(x, y, style, color=colour, linewidth=width, markersize=3 * width)
    axes.plot(x[0], y[0], "o", color=colour, markerfacecolor="white", zorder=4)
    if not diverged:
        axes.plot(x[-1], y[-1], "o", c=colour, markeredgecolor="white", markersize=10, zorder=5)
