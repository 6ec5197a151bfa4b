"""Pictures of a loss and its critical points."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm
from matplotlib.figure import Figure

from precond_cli.cli.reports.report import printable
from precond_cli.display.spectra import draw_spectra
from precond_cli.landscape.arithmetic.floats import Array
from precond_cli.landscape.critical_points import DEFAULT_RANGE, CriticalPoints, Range
from precond_cli.landscape.losses.loss import Loss
from precond_cli.landscape.point import Kind, Point
from precond_cli.landscape.search.continua import trace

_STYLES = {
    Kind.MINIMUM: ("o", "#0072b2"),
    Kind.SADDLE: ("X", "#d55e00"),
    Kind.MAXIMUM: ("^", "#009e73"),
    Kind.NOT_CRITICAL: ("s", "#555555"),
    Kind.NOT_DIFFERENTIABLE: ("D", "#cc79a7"),
    Kind.UNDECIDED: ("P", "#e69f00"),
}
_GRID = 241
_MAX_ARROWS = 60
_MAX_TITLE = 70


def title_of(loss: Loss) -> str:
    text = " ".join(loss.text.split())
    return printable(text if len(text) <= _MAX_TITLE else f"{text[:_MAX_TITLE]} …")


def draw_result(
    figure: Figure, loss: Loss, result: CriticalPoints, ranges: Sequence[Range] | None
) -> None:
    """Without `ranges`, the view is the points' surroundings."""
    axes = figure.add_subplot(title=title_of(loss))
    points = [*result.points, *(point.nearby for point in result.points if point.nearby)]
    if len(loss.variables) > 2:
        if result.box is None:
            draw_spectra(axes, [(points[0].kind.value, points[0].eigenvalues)], total=1)
        else:
            _draw_ratios(axes, points)
        return
    view = (
        ranges
        or (result.box and _around(points, len(loss.variables)))
        or [(x - 2 - abs(x) / 4, x + 2 + abs(x) / 4) for x in points[0].at or ()]
    )
    if len(view) == 1:
        draw_curve(axes, loss, view[0], [point.value or 0 for point in points])
        places = np.array([[*(point.at or ()), point.value] for point in points])
    else:
        draw_contours(axes, loss, view)
        _draw_continua(axes, loss, points, view)
        places = np.array([point.at for point in points])
    _draw_escapes(axes, points, places)
    _mark(axes, points, places)


def _around(points: Sequence[Point], variables: int) -> list[Range]:
    """The usual box, or a wider one that shows every point."""
    places = np.reshape([point.at for point in points], (-1, variables))
    low, high = places.min(axis=0, initial=0), places.max(axis=0, initial=0)
    if max(-low.min(), high.max()) <= DEFAULT_RANGE[1]:
        return [DEFAULT_RANGE] * variables
    margin = np.maximum(0.3 * (high - low), 0.15 * (high - low).max())
    return list(zip(low - margin, high + margin, strict=True))


def draw_curve(axes: Axes, loss: Loss, view: Range, heights: Sequence[float] = ()) -> None:
    """A loss of one variable. Steep walls and poles are cut off, so that `heights` stand out."""
    x = np.linspace(*view, 2001)
    y = loss.values(x[:, None])
    y[~(abs(y) < 1e300)] = np.nan
    if np.isfinite(y).any():
        usual = np.nanquantile(y, [0.05, 0.95])
        low, high = (min(heights), max(heights)) if len(set(heights)) > 1 else usual
        low, high = min([low, *heights]), max([high, *heights])
        if (span := high - low) > 1e-12 * abs(high):
            low, high = max(np.nanmin(y), low - span), min(np.nanmax(y), high + span)
            axes.set_ylim(low - 0.1 * span, high + 0.1 * span)
            y[1:][abs(np.diff(y)) > 3 * (high - low)] = np.nan
    axes.plot(x, y, color="#333333")
    axes.set(xlabel=loss.variables[0], ylabel="loss", xlim=view)


def draw_contours(axes: Axes, loss: Loss, view: Sequence[Range]) -> None:
    """A loss of two variables. The levels follow its quantiles, so that valleys show too."""
    x, y = np.meshgrid(*(np.linspace(*limits, _GRID) for limits in view))
    z = loss.values(np.column_stack([x.ravel(), y.ravel()])).reshape(x.shape)
    heights = np.ma.masked_where(~(abs(z) < 1e300), z)
    if heights.count():
        levels = np.unique(np.quantile(heights.compressed(), np.linspace(0, 1, 17) ** 1.5))
        if len(levels) > 1:
            shades = BoundaryNorm(levels, 150)
            filled = axes.contourf(x, y, heights, levels, cmap="Greys", norm=shades)
            axes.contour(
                x, y, heights, levels[1:-1], colors="#777777", linewidths=0.4, linestyles="-"
            )
            axes.figure.colorbar(filled, ax=axes, label="loss", format="{x:.3g}")
    axes.set(xlabel=loss.variables[0], ylabel=loss.variables[1], xlim=view[0], ylim=view[1])
    if 0.3 < np.ptp(view[0]) / np.ptp(view[1]) < 3:
        axes.set_aspect("equal")


def _draw_continua(axes: Axes, loss: Loss, points: list[Point], view: Sequence[Range]) -> None:
    curves = [point for point in points if point.continuum == 1 and point.eigenvalues]
    if not curves:
        return
    dots = trace(loss, np.array(view))
    values = loss.values(dots)
    for level in {point.value or 0 for point in curves}:
        kinds = {point.kind for point in curves if point.value == level}
        colour = _STYLES[kinds.pop() if len(kinds) == 1 else Kind.NOT_CRITICAL][1]
        axes.plot(*dots[np.isclose(values, level, 1e-7, 1e-9)].T, ".", color=colour, markersize=2)


def _draw_escapes(axes: Axes, points: list[Point], places: Array) -> None:
    saddles = [(point.escape, at) for point, at in zip(points, places, strict=True) if point.escape]
    spans = np.array([np.ptp(axes.get_xlim()), np.ptp(axes.get_ylim())])
    length = 0.1 if len(saddles) <= 8 else 0.05 if len(saddles) <= _MAX_ARROWS else 0.025
    arrow = {"arrowstyle": "-|>", "color": _STYLES[Kind.SADDLE][1], "linewidth": 1.6, "shrinkB": 0}
    for escape, at in saddles[: 10 * _MAX_ARROWS]:
        direction = np.array([*escape, 0][:2])
        tip = at + direction * length / np.linalg.norm(direction / spans)
        axes.annotate(
            "", tuple(tip), tuple(at), arrowprops=arrow, annotation_clip=False
        ).set_in_layout(False)


def _mark(axes: Axes, points: Sequence[Point], places: Array) -> None:
    size = 70 if len(points) < _MAX_ARROWS else 20
    for kind, (marker, colour) in _STYLES.items():
        if chosen := [i for i, point in enumerate(points) if point.kind is kind]:
            style: dict[str, Any] = {"marker": marker, "color": colour, "edgecolors": "white"}
            axes.scatter(
                places[chosen, 0], places[chosen, 1], s=size, label=kind.value, zorder=4, **style
            )
    if points:
        axes.figure.legend(loc="outside lower center", ncols=4, frameon=False)


def _draw_ratios(axes: Axes, points: list[Point]) -> None:
    points = [point for point in points if point.eigenvalues]
    _mark(axes, points, np.array([(point.minimum_ratio, point.value) for point in points]))
    axes.set(
        xlabel="minimum ratio (share of positive eigenvalues)", ylabel="loss", xlim=(-0.03, 1.03)
    )
    axes.grid(alpha=0.3)
