"""The picture of `precond precondition`: the spectrum and β, of one array or layer by layer."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.cli.reports import describe
from precond_cli.cli.reports.listing import Listing
from precond_cli.cli.reports.report import printable
from precond_cli.cli.reports.totals import Outlier, Totals
from precond_cli.display.pictures import drawing
from precond_cli.fisher.method import Method
from precond_cli.formats.storage.atomic import Drafts

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_POINTS = 4000
_MOST_NAMED = 5
_LONGEST_NAME = 60


def draw_arrays(
    arrays: Sequence[Totals],
    count: int,
    listing: Listing,
    method: Method,
    drafts: Drafts,
    path: str,
) -> None:
    """`arrays` are those of `count` that the listing chose, in the order to draw them in."""
    size = (11, 4.2) if count == 1 else (13, 1.6 + 0.22 * max(len(arrays), 6))
    with drawing(path, drafts, size) as figure:
        if count == 1:
            subject = _draw_one(figure, arrays[0])
        else:
            _draw_layers(figure, arrays, listing.sort)
            subject = _subject_of_layers(arrays, count, listing)
        figure.suptitle(f"{_short(subject, 90)}: {describe.method(method)}")


def _where(arrays: Sequence[Totals]) -> str:
    is_partial = any(totals.has_fewer_rows_than_columns for totals in arrays)
    return " in the rows' span" if is_partial else ""


def _short(text: str, most: int = _LONGEST_NAME) -> str:
    return printable(text if len(text) <= most else "…" + text[1 - most :])


def _worst_matrix(totals: Totals) -> tuple[int, NDArray[Any], NDArray[Any]]:
    """Its place in its block, its eigenvalues, and its β with NaN for padding."""
    figures = totals.worst.figures
    assert figures.eigenvalues is not None
    assert figures.worst_betas is not None
    _, _, greatest = figures.beta.T
    i = int(greatest.argmax())
    return i, figures.eigenvalues[i], figures.worst_betas


def _draw_one(figure: "Figure", totals: Totals) -> str:
    i, spectrum, betas = _worst_matrix(totals)
    batching = totals.batching
    ordinal = totals.worst.first + i
    left, right = figure.subplots(1, 2)
    left.plot(np.arange(1, len(spectrum) + 1), spectrum, marker=".", markersize=4)
    left.axhline(totals.worst.figures.lam[i], color="gray", linestyle="--", label="λ")
    left.set(title=f"eigenvalues of G{_where([totals])}", xlabel="rank", yscale="log")
    left.legend(frameon=False)
    # Of many rows, the largest β of each run, so that no outlier is lost.
    run = math.ceil(len(betas) / _MOST_POINTS)
    runs = np.pad(np.nan_to_num(betas), (0, -len(betas) % run)).reshape(-1, run)
    rows = runs.argmax(axis=1) + run * np.arange(len(runs))
    first = batching.first_row(ordinal)
    right.plot(first + rows, betas[rows], ".", markersize=4)
    right.set(
        title="β of each row" if run == 1 else f"the largest β of each {run:,} rows",
        xlabel="row",
        yscale="log",
    )
    for color, outlier in enumerate(totals.largest_betas[:_MOST_NAMED], 1):
        row = np.ravel_multi_index(outlier.place, batching.row_shape) - batching.number(ordinal, 0)
        if 0 <= row < len(betas):
            label = printable(str(outlier))
            right.plot(first + row, outlier.figure, "o", color=f"C{color}", label=label)
    if len(right.lines) > 1:
        right.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, title="largest β")
    for axes in (left, right):
        axes.grid(alpha=0.3)
    subject = describe.matrix(batching, ordinal)
    return f"{subject}, which has the largest β" if batching.count > 1 else subject


def _draw_layers(figure: "Figure", arrays: Sequence[Totals], sort: str | None) -> None:
    """A line for each array, of which the worst is red. Ranges are those of its worst matrix."""
    of_spectra, of_betas, of_norms = figure.subplots(1, 3, sharey=True)
    judged_by = sort if sort and sort != "name" else "beta"
    worst = max(arrays, key=lambda totals: totals.ranges.greatest.get(judged_by, -np.inf))
    for y, totals in enumerate(arrays):
        color = "C3" if totals is worst else "C0"
        i, spectrum, betas = _worst_matrix(totals)
        _draw_range(of_spectra, y, spectrum / totals.worst.figures.lam[i], color)
        _draw_range(of_betas, y, betas, color)
        if totals.largest_betas:
            _name_row(of_betas, y, totals.largest_betas[0], color)
        if longest := totals.longest_row:
            of_norms.plot(longest.figure, y, "o", color=color, markersize=4)
            _name_row(of_norms, y, longest, color)

    batchings = [totals.batching for totals in arrays]
    is_one_file = len({batching.path for batching in batchings}) == 1
    names = [each.name if is_one_file and each.name else each.label for each in batchings]
    of_spectra.set_yticks(range(len(arrays)), [_short(name) for name in names], fontsize=8)
    of_spectra.set_ylim(len(arrays) - 0.3, -0.7)
    titles = {
        of_spectra: f"eigenvalues of G{_where(arrays)}\nover λ: range and median",
        of_betas: "β: range, median\nand the largest row",
        of_norms: "the longest row's norm\nover the median",
    }
    for axes, title in titles.items():
        axes.set(title=title, xscale="log")
        axes.grid(alpha=0.3, axis="x")
        axes.xaxis.set_minor_formatter("")
    for axes in (of_betas, of_norms):  # Room for the rows' names, and for two labelled ticks.
        high = axes.get_xlim()[1]
        axes.set_xlim(0.9, max(high**1.45, 11))


def _draw_range(axes: "Axes", y: int, values: NDArray[Any], color: str) -> None:
    values = values[~np.isnan(values)]
    if len(values):
        axes.plot([values.min(), values.max()], [y, y], color=color, marker="|")
        axes.plot(np.median(values), y, "o", color=color, markersize=4)


def _name_row(axes: "Axes", y: int, row: Outlier, color: str) -> None:
    axes.annotate(
        printable(str(row)),
        xy=(row.figure, y),
        xytext=(5, 0),
        textcoords="offset points",
        va="center",
        fontsize=8,
        color=color,
    )


def _subject_of_layers(arrays: Sequence[Totals], count: int, listing: Listing) -> str:
    paths = {totals.batching.path for totals in arrays}
    subject = paths.pop() if len(paths) == 1 else f"{len(paths):,} files"
    if len(arrays) == count:
        return subject
    if listing.sort == "name" or (listing.top and not listing.sort):
        return f"{subject}, the first {len(arrays)} of {count:,} arrays"
    return f"{subject}, the worst {len(arrays)} of {count:,} arrays by {listing.sort or 'beta'}"
