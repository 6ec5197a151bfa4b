"""Pictures of a loss and its critical points."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm
from matplotlib.figure import Figure

from precond_cli.cli.reports.report import printable
from precond_cli.display.spectra import draw_spectra
from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.critical_points import DEFAULT_RANGE, CriticalPoints, Range
from precond_cli.landscape.losses.loss import Loss
from precond_cli.landscape.point import Kind, Point
from precond_cli.landscape.search.continua import trace


class _Style(NamedTuple):
    marker: str
    colour: str


_STYLES = {
    Kind.MINIMUM: _Style("o", "#0072b2"),
    Kind.SADDLE: _Style("X", "#d55e00"),
    Kind.MAXIMUM: _Style("^", "#009e73"),
    Kind.NOT_CRITICAL: _Style("s", "#555555"),
    Kind.NOT_DIFFERENTIABLE: _Style("D", "#cc79a7"),
    Kind.UNDECIDED: _Style("P", "#e69f00"),
}
_CURVE_POINTS = 2001
_GRID = 241  # Points along each side of a map.
_CONTOURS = 17
_GREYS = 150  # Of the colour map's 256, since the darkest would hide the markers.
_CROWD = 60  # From this many points on, markers and arrows are smaller.
_MAX_ARROWS = 600
_MAX_TITLE = 70


def drawable(losses: FloatArray) -> FloatArray:
    """With NaN, which leaves a gap, for values so large that Matplotlib would overflow."""
    return np.where(abs(losses) < 1e300, losses, np.nan)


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
    if ranges:
        view = ranges
    elif result.box is None:  # One point was examined.
        view = [(x - 2 - abs(x) / 4, x + 2 + abs(x) / 4) for x in points[0].at or ()]
    else:
        view = _around(points, len(loss.variables))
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
    low = places.min(axis=0, initial=0)
    high = places.max(axis=0, initial=0)
    _, usual_reach = DEFAULT_RANGE
    if max(-low.min(), high.max()) <= usual_reach:
        return [DEFAULT_RANGE] * variables
    margin = np.maximum(0.3 * (high - low), 0.15 * (high - low).max())
    return list(zip(low - margin, high + margin, strict=True))


def draw_curve(axes: Axes, loss: Loss, view: Range, heights: Sequence[float] = ()) -> None:
    """A loss of one variable. Steep walls and poles are cut off, so that `heights` stand out."""
    x = np.linspace(*view, _CURVE_POINTS)
    y = drawable(loss.values(x[:, None]))
    shown = _shown_heights(y, heights)
    if shown is not None:
        axes.set_ylim(shown.low - shown.margin, shown.high + shown.margin)
        is_after_pole = abs(np.diff(y)) > 3 * (shown.high - shown.low)
        y[1:][is_after_pole] = np.nan
    axes.plot(x, y, color="#333333")
    axes.set(xlabel=loss.variables[0], ylabel="loss", xlim=view)


class _Heights(NamedTuple):
    low: float
    high: float
    margin: float


def _shown_heights(y: FloatArray, heights: Sequence[float]) -> _Heights | None:
    """The span of `heights`, and as much again on each side where y goes there. None if flat."""
    if not np.isfinite(y).any():
        return None
    wanted = list(heights)
    if len(set(heights)) <= 1:  # They span nothing, so take in the usual values too.
        wanted.extend(np.nanquantile(y, [0.05, 0.95]))
    low = min(wanted)
    high = max(wanted)
    span = high - low
    if not span > 1e-12 * abs(high):
        return None
    return _Heights(
        low=max(np.nanmin(y), low - span), high=min(np.nanmax(y), high + span), margin=0.1 * span
    )


def draw_contours(axes: Axes, loss: Loss, view: Sequence[Range]) -> None:
    """A loss of two variables. The levels follow its quantiles, so that valleys show too."""
    x_range, y_range = view
    x, y = np.meshgrid(np.linspace(*x_range, _GRID), np.linspace(*y_range, _GRID))
    z = loss.values(np.column_stack([x.ravel(), y.ravel()])).reshape(x.shape)
    heights = np.ma.masked_invalid(drawable(z))
    if heights.count():
        quantiles = np.linspace(0, 1, _CONTOURS) ** 1.5  # Closer together at the bottom.
        levels = np.unique(np.quantile(heights.compressed(), quantiles))
        if len(levels) > 1:
            shades = BoundaryNorm(levels, ncolors=_GREYS)
            filled = axes.contourf(x, y, heights, levels, cmap="Greys", norm=shades)
            axes.contour(
                x, y, heights, levels[1:-1], colors="#777777", linewidths=0.4, linestyles="-"
            )
            axes.figure.colorbar(filled, ax=axes, label="loss", format="{x:.3g}")
    x_name, y_name = loss.variables
    axes.set(xlabel=x_name, ylabel=y_name, xlim=x_range, ylim=y_range)
    if 0.3 < np.ptp(x_range) / np.ptp(y_range) < 3:
        axes.set_aspect("equal")


def _draw_continua(axes: Axes, loss: Loss, points: list[Point], view: Sequence[Range]) -> None:
    curves = [point for point in points if point.continuum == 1 and point.eigenvalues]
    if not curves:
        return
    dots = trace(loss, np.array(view))
    values = loss.values(dots)
    for level in {point.value or 0 for point in curves}:
        kinds = {point.kind for point in curves if point.value == level}
        kind = kinds.pop() if len(kinds) == 1 else Kind.NOT_CRITICAL  # Grey for a mixture.
        x, y = dots[np.isclose(values, level, rtol=1e-7, atol=1e-9)].T
        axes.plot(x, y, ".", color=_STYLES[kind].colour, markersize=2)


def _draw_escapes(axes: Axes, points: list[Point], places: FloatArray) -> None:
    saddles = [(point.escape, at) for point, at in zip(points, places, strict=True) if point.escape]
    spans = np.array([np.ptp(axes.get_xlim()), np.ptp(axes.get_ylim())])
    length = _arrow_length(len(saddles))
    colour = _STYLES[Kind.SADDLE].colour
    style = {"arrowstyle": "-|>", "color": colour, "linewidth": 1.6, "shrinkB": 0}
    for escape, at in saddles[:_MAX_ARROWS]:
        # On the curve of one variable, the arrow is level.
        direction = np.array(escape if len(escape) == 2 else (*escape, 0))
        tip = at + direction * length / np.linalg.norm(direction / spans)
        arrow = axes.annotate(
            "", xy=tuple(tip), xytext=tuple(at), arrowprops=style, annotation_clip=False
        )
        arrow.set_in_layout(False)


def _arrow_length(arrows: int) -> float:
    """As a share of the picture's side."""
    if arrows <= 8:
        return 0.1
    return 0.05 if arrows <= _CROWD else 0.025


def _mark(axes: Axes, points: Sequence[Point], places: FloatArray) -> None:
    size = 70 if len(points) < _CROWD else 20
    for kind, style in _STYLES.items():
        chosen = [i for i, point in enumerate(points) if point.kind is kind]
        if chosen:
            x, y = places[chosen].T
            axes.scatter(
                x,
                y,
                s=size,
                marker=style.marker,
                color=style.colour,
                edgecolors="white",
                label=kind.value,
                zorder=4,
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
