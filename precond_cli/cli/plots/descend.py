"""Pictures of descents: the loss curves, and the paths for one or two variables."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from precond_cli.cli.plots.landscape import draw_contours, draw_curve, drawable, title_of
from precond_cli.cli.reports.descend import differences, label
from precond_cli.display.pictures import drawing, legend_below
from precond_cli.formats.storage.atomic import Drafts
from precond_cli.jobs.descend import Hyperparameters, Run, by_setting
from precond_cli.landscape.critical_points import Range
from precond_cli.landscape.descent import Stop

_SHOWN_OF_A_RUNAWAY = 4  # Times the size of its start.
_LOG_SCALE_RATIO = 30  # Values that span more than this get a logarithmic axis.

_Colours = Mapping[Hyperparameters, ColorType]


class _Ending(NamedTuple):
    """A panel with a dot for where each run ended."""

    x_label: str
    y_label: str
    place: Callable[[Run], tuple[float | None, float | None]]


_RATIOS = _Ending(
    x_label="minimum ratio (share of positive eigenvalues)",
    y_label="final loss",
    place=lambda run: (run.outcome.final.minimum_ratio, run.outcome.final.value),
)
_HELD_OUT = _Ending(
    x_label="sharpness (largest eigenvalue)",
    y_label="held-out loss",
    place=lambda run: (run.outcome.sharpness, run.held_out_loss),
)


def draw_runs(runs: Sequence[Run], path: str, drafts: Drafts) -> None:
    """A colour for each setting, which its seeds share."""
    loss = runs[0].loss
    groups = by_setting(runs)
    palette = colormaps["tab10" if len(groups) <= 10 else "tab20"]
    colours = {setting: palette(i % palette.N) for i, setting in enumerate(groups)}
    has_map = len(loss.variables) <= 2
    endings = []
    if not has_map and len(runs) > 1:
        endings = [_RATIOS, _HELD_OUT] if runs[0].held_out else [_RATIOS]
    panels = 2 if has_map else 1 + len(endings)
    with drawing(path, drafts, size=(2.5 + 4.3 * panels, 5)) as figure:
        figure.suptitle(title_of(loss))
        first_panel, *other_panels = (figure.add_subplot(1, panels, i + 1) for i in range(panels))
        _draw_losses(first_panel, runs, colours)
        if has_map:
            _draw_map(other_panels[0], runs, colours)
        else:
            for axes, ending in zip(other_panels, endings, strict=True):
                _draw_endings(axes, ending, runs, colours)
        if len(groups) > 1:
            legend_below(figure)


def _draw_losses(axes: Axes, runs: Sequence[Run], colours: _Colours) -> None:
    """A curve for each run, with a dot at its end."""
    groups = by_setting(runs)
    for group, parts in zip(groups.values(), differences(groups), strict=True):
        for run in group:
            epochs = np.array(run.outcome.path.steps) / run.outcome.updates_per_epoch
            name = label(parts) if run is group[0] else None
            colour = colours[run.setting]
            axes.plot(epochs, drawable(run.losses), ".-", markevery=[-1], c=colour, label=name)
    _frame_losses(axes, runs)


def _draw_map(axes: Axes, runs: Sequence[Run], colours: _Colours) -> None:
    """The loss of one or two variables, with the paths on it."""
    loss = runs[0].loss
    view = _view(runs)
    if len(view) == 2:
        draw_contours(axes, loss, view)
    else:
        draw_curve(axes, loss, view[0])
    axes.autoscale(False)
    for order, run in enumerate(runs):
        # Later paths are thinner, so that overlaps show.
        _draw_path(axes, run, colours[run.setting], width=2.4 - 1.4 * order / len(runs))


def _draw_endings(axes: Axes, ending: _Ending, runs: Sequence[Run], colours: _Colours) -> None:
    """A dot for each run, hollow if it had not come to rest."""
    is_cut_short = [run.outcome.stopped is Stop.OUT_OF_STEPS for run in runs]
    heights = []
    for run, is_hollow in zip(runs, is_cut_short, strict=True):
        x, y = ending.place(run)
        if x is not None and y is not None and not run.has_diverged:
            colour = colours[run.setting]
            axes.plot(x, y, "o", color=colour, markerfacecolor="none" if is_hollow else colour)
            heights.append(y)
    axes.set(xlabel=ending.x_label, ylabel=ending.y_label)
    if heights and 0 < _LOG_SCALE_RATIO * min(heights) < max(heights):
        axes.set_yscale("log")
    if any(is_cut_short) and not all(is_cut_short):
        axes.set_title("hollow: out of steps", fontsize="medium")
    axes.grid(alpha=0.3)


def _steady(runs: Sequence[Run]) -> Sequence[Run]:
    """The runs that set a frame. Those that diverge would flatten the rest, if there are any."""
    steady = [run for run in runs if not run.has_diverged]
    return steady if steady else runs


def _frame_losses(axes: Axes, runs: Sequence[Run]) -> None:
    axes.set(xlabel="epoch" if runs[0].loss.rows else "step", ylabel="loss")
    axes.grid(alpha=0.3)
    losses = drawable(np.concatenate([run.losses for run in _steady(runs)]))
    losses = losses[np.isfinite(losses)]
    if not len(losses):
        return
    positive = losses[losses > 0]
    margin = np.ptp(losses) / 20
    if len(positive) and losses.min() >= 0 and positive.max() > _LOG_SCALE_RATIO * positive.min():
        axes.set(yscale="log", ylim=(positive.min() / 2, positive.max() * 2))
    elif margin > 1e-12 * abs(losses).max():  # They differ by more than rounding.
        axes.set_ylim(losses.min() - margin, losses.max() + margin)


def _view(runs: Sequence[Run]) -> list[Range]:
    """A square around the paths."""
    points = np.concatenate([run.points[: _shown(run)] for run in _steady(runs)])
    low = points.min(axis=0)
    high = points.max(axis=0)
    span = (high - low).max()
    has_moved = span > 1e-9 * abs(points).max()
    half_side = 0.65 * span if has_moved else max(2, abs(points).max())
    return [(middle - half_side, middle + half_side) for middle in (low + high) / 2]


def _shown(run: Run) -> int:
    """How many points to draw. The swings of a run that diverges would cover the picture."""
    is_far = abs(run.points).max(axis=1) > _SHOWN_OF_A_RUNAWAY * max(1, abs(run.start).max())
    if run.has_diverged and is_far.any():
        first_far = int(is_far.argmax())
        return first_far + 1
    return len(run.points)


def _draw_path(axes: Axes, run: Run, colour: ColorType, width: float) -> None:
    """From a hollow start to a solid end."""
    count = _shown(run)
    x = run.points[:count, 0]
    if len(run.loss.variables) == 1:  # Dots on the loss's curve.
        y = drawable(run.losses[:count])
        style = "o"
    else:
        y = run.points[:count, 1]
        style = ":" if run.has_diverged else "-"
    axes.plot(x, y, style, color=colour, linewidth=width, markersize=3 * width)
    axes.plot(x[0], y[0], "o", color=colour, markerfacecolor="white", zorder=4)
    if not run.has_diverged:
        axes.plot(x[-1], y[-1], "o", c=colour, markeredgecolor="white", markersize=10, zorder=5)
