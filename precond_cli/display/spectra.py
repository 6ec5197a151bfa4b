"""Pictures of a Hessian's eigenvalues."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from precond_cli.landscape.arithmetic.floats import FloatArray

_MOST_DOTS = 200
_BARS_TO_A_DECADE = 5


def draw_spectra(axes: Axes, shown: Sequence[tuple[str, Sequence[float]]], total: int) -> None:
    """The eigenvalues in order, for the first few of so many Hessians, each with its label."""
    for label, eigenvalues in shown:
        ranks = range(1, len(eigenvalues) + 1)
        size = 4 if len(eigenvalues) <= _MOST_DOTS else 2
        # The space keeps a label that starts with _ from being left out of the legend.
        axes.plot(ranks, eigenvalues, "o-", markersize=size, linewidth=0.8, label=f" {label}")
    sizes = [abs(value) for _, eigenvalues in shown for value in eigenvalues if value]
    if sizes and max(sizes) > 100 * min(sizes):
        floor = max(min(sizes), 1e-8 * max(sizes))
        axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(floor)))
        axes.yaxis.set_major_formatter("{x:g}")
    axes.axhline(0, color="#777777", linewidth=0.8)
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="rank", ylabel="eigenvalue")
    axes.legend(title=f"the first {len(shown)} of {total:,}" if total > len(shown) else None)


def draw_density(axes: Axes, *, nodes: FloatArray, counts: FloatArray, widths: FloatArray) -> None:
    """A histogram of eigenvalues, of which `counts` lie within about `widths` of the rising nodes.

    Each bar spans the same factor, but for the one at 0, where the nodes cannot tell more.
    """
    halfway = np.concatenate([[nodes[0]], (nodes[1:] + nodes[:-1]) / 2, [nodes[-1]]])
    top = abs(nodes).max() or 1.0
    low = np.maximum(nodes - widths, halfway[:-1]) - 1e-9 * top
    high = np.minimum(nodes + widths, halfway[1:]) + 1e-9 * top
    nearest = abs(nodes).argmin()
    unresolved = max(abs(low[nearest]), abs(high[nearest]), 1e-6 * top)
    linear = 10 ** np.floor(np.log10(unresolved))
    linear = min(linear, 10 ** np.floor(np.log10(top) - 1))
    bars = int(_BARS_TO_A_DECADE * np.log10(top / linear)) + 2
    positive = linear * 10 ** (np.arange(bars + 1) / _BARS_TO_A_DECADE)
    edges = np.concatenate([-positive[::-1], positive])
    below = np.clip((edges[:, None] - low) / (high - low), 0, 1) @ counts
    heights = np.diff(below)
    axes.stairs(heights, edges, fill=True, color="#9ecae1", label="estimated")
    axes.set_xscale("symlog", linthresh=linear, linscale=0.5)
    axes.set_yscale("log")
    axes.set_ylim(0.3, 3 * counts.sum())
    axes.set_xlim(min(2 * nodes[0], -3 * linear), max(2 * nodes[-1], 3 * linear))
    axes.axvline(0, color="#777777", linewidth=0.8)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="eigenvalue", ylabel="eigenvalues in each bar")


def mark_eigenvalues(axes: Axes, values: Sequence[float], converged: Sequence[bool]) -> None:
    """Single ones, on a picture from `draw_density`."""
    for is_sure, label in ((True, "found"), (False, "not converged")):
        chosen = [value for value, flag in zip(values, converged, strict=True) if flag == is_sure]
        if chosen:
            fill = "#d55e00" if is_sure else "white"
            axes.scatter(chosen, [1] * len(chosen), c=fill, edgecolors="#d55e00", label=label)
    axes.legend()
