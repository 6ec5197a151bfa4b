"""Pictures of a Hessian's eigenvalues."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

_MOST_DOTS = 200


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
