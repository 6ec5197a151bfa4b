"""The picture of `precond precondition`: the spectrum and β, of one array or layer by layer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.cli.plots.figures import drawing
from precond_cli.cli.reports import describe
from precond_cli.cli.reports.precondition import Totals
from precond_cli.cli.reports.report import printable
from precond_cli.fisher.method import Method
from precond_cli.formats.storage.atomic import Drafts

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_POINTS = 4000
_MOST_NAMED = 5
_LONGEST_NAME = 60


def draw_arrays(
    arrays: Sequence[Totals], count: int, method: Method, path: str, drafts: Drafts
) -> None:
    """`arrays` are the worst of `count`."""
    size = (11, 4.2) if count == 1 else (11, 1.6 + 0.22 * max(len(arrays), 6))
    with drawing(path, drafts, size) as figure:
        subject = (
            _draw_one(figure, arrays[0]) if count == 1 else _draw_layers(figure, arrays, count)
        )
        figure.suptitle(f"{_short(subject, 90)}: {describe.method(method)}")


def _short(text: str, most: int = _LONGEST_NAME) -> str:
    return printable(text if len(text) <= most else "…" + text[1 - most :])


def _worst_matrix(totals: Totals) -> tuple[int, NDArray[Any], NDArray[Any]]:
    """Its place in its block, its eigenvalues, and its β with NaN for padding."""
    figures = totals.worst.figures
    assert figures.eigenvalues is not None
    assert figures.worst_betas is not None
    i = int(figures.beta[:, 2].argmax())
    return i, figures.eigenvalues[i], figures.worst_betas


def _draw_one(figure: "Figure", totals: Totals) -> str:
    (i, spectrum, betas), batching = _worst_matrix(totals), totals.batching
    ordinal = totals.worst.first + i
    left, right = figure.subplots(1, 2)
    left.plot(np.arange(1, len(spectrum) + 1), spectrum, marker=".", markersize=4)
    left.axhline(totals.worst.figures.lam[i], color="gray", linestyle="--", label="λ")
    left.set(title="eigenvalues of G", xlabel="rank", yscale="log")
    left.legend(frameon=False)
    # Of many rows, the largest β of each run, so that no outlier is lost.
    run = -(-len(betas) // _MOST_POINTS)
    runs = np.pad(np.nan_to_num(betas), (0, -len(betas) % run)).reshape(-1, run)
    rows, first = runs.argmax(axis=1) + run * np.arange(len(runs)), batching.first_row(ordinal)
    right.plot(first + rows, betas[rows], ".", markersize=4)
    right.set(
        title="β of each row" if run == 1 else f"the largest β of each {run:,} rows",
        xlabel="row",
        yscale="log",
    )
    for color, outlier in enumerate(totals.outliers[:_MOST_NAMED], 1):
        row = np.ravel_multi_index(outlier.place, batching.row_shape) - batching.number(ordinal, 0)
        if 0 <= row < len(betas):
            label = printable(str(outlier))
            right.plot(first + row, outlier.beta, "o", color=f"C{color}", label=label)
    if right.lines[1:]:
        right.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, title="largest β")
    for axes in (left, right):
        axes.grid(alpha=0.3)
    return describe.matrix(batching, ordinal) + ", which has the largest β" * (batching.count > 1)


def _draw_layers(figure: "Figure", arrays: Sequence[Totals], count: int) -> str:
    """A line for each array's range, and a dot for the median in its worst matrix."""
    paths = {totals.batching.path for totals in arrays}
    left, right = figure.subplots(1, 2, sharey=True)
    worst = max(arrays, key=lambda totals: totals.ranges["beta"][1])
    for y, totals in enumerate(arrays):
        color, (i, *values) = "C3" if totals is worst else "C0", _worst_matrix(totals)
        unit = totals.worst.figures.lam[i]
        for axes, each in ((left, values[0] / unit), (right, values[1])):
            if len(each := each[~np.isnan(each)]):
                axes.plot([each.min(), each.max()], [y, y], color=color, marker="|")
                axes.plot(np.median(each), y, "o", color=color, markersize=4)
        for outlier in totals.outliers[:1]:
            right.annotate(
                printable(str(outlier)),
                (outlier.beta, y),
                (5, 0),
                textcoords="offset points",
                va="center",
                fontsize=8,
                color=color,
            )
    names = [(t.batching.name if len(paths) == 1 else None) or t.batching.label for t in arrays]
    left.set_yticks(range(len(arrays)), [*map(_short, names)], fontsize=8)
    left.set(
        title="eigenvalues of G over λ: range and median",
        xscale="log",
        ylim=(len(arrays) - 0.3, -0.7),
    )
    right.set(title="β: range, median and the largest row", xscale="log")
    low, high = right.get_xlim()
    right.set_xlim(low, high * (high / low) ** 0.3)
    for axes in (left, right):
        axes.grid(alpha=0.3, axis="x")
    subject = paths.pop() if len(paths) == 1 else f"{len(paths):,} files"
    return subject + f", the worst {len(arrays)} of {count:,} arrays" * (count > len(arrays))
