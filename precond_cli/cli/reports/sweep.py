"""The report of `precond sweep`: a table for each of a few arrays, or else a line for each."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from precond_cli.cli.reports import describe
from precond_cli.cli.reports.listing import Line, Listing
from precond_cli.cli.reports.ranges import Ranges
from precond_cli.cli.reports.report import Report, counted, number
from precond_cli.cli.reports.reporter import Reporter
from precond_cli.jobs.runner.operation import Done
from precond_cli.jobs.sweep import Swept

TABLES_SHOWN = 4
_MOST_COLUMNS = 8
_HEADERS = {
    "lambda": "λ",
    "condition": "condition",
    "effective_rank": "effective rank",
    "beta": "β",
    "angle": "angle to R",
}


class SweepReporter(Reporter[Swept]):
    """Its ranges hold a value for each α."""

    activity = "Sweeping"
    sort_keys = ("beta", "lambda", "condition", "angle")

    def __init__(
        self, out: Report, listing: Listing, alphas: Sequence[float], *, keeps_blocks: bool
    ) -> None:
        super().__init__(out, listing)
        self.blocks: list[Done[Swept]] = []  # For a plot.
        self._keeps_blocks = keeps_blocks
        self._alphas = alphas
        self._has_partial_spectra = False
        self._first_arrays: list[tuple[str, Ranges]] = []  # Each with its title.
        # An array's line has this figure, at these places among the values of α.
        self._figure = listing.sort if listing.sort in _HEADERS else "beta"
        self._shown = np.unique(np.linspace(0, len(alphas) - 1, _MOST_COLUMNS).round().astype(int))
        self.table.headers = ["read as", *(f"α = {number(alphas[i])}" for i in self._shown)]

    def add_block(self, done: Done[Swept]) -> None:
        if self.out.wants_json:
            self.table.records(self._records(done))
        if self._keeps_blocks:
            self.blocks.append(done)
        if done.figures.rows.min() < done.batching.cols:
            self._has_partial_spectra = True
        figures = zip(_HEADERS, done.figures.effects, strict=True)
        self.in_array.add({name: np.atleast_3d(values) for name, values in figures}, over=(0, 2))

    def end_array(self, last: Done[Swept]) -> None:
        if not self.table.wants_lines:
            return
        batching, ranges = last.batching, self.in_array
        if len(self._first_arrays) < TABLES_SHOWN:
            self._first_arrays.append((f"{batching.label}: {describe.read_as(batching)}", ranges))
        cells = [describe.size(batching), *map(number, ranges[self._figure].greatest[self._shown])]
        columns = {}
        if self.out.wants_csv:
            for name in _HEADERS:
                for alpha, value in zip(self._alphas, ranges[name].greatest, strict=True):
                    columns[f"{name}@{alpha!r}"] = describe.finite(value)
        keys = {name: ranges[name].greatest.max() for name in self.sort_keys}
        self.table.add(Line(batching.path, batching.name, cells, columns, keys))

    def summarise(self) -> None:
        is_arranged = self.table.is_arranged and self.arrays > 1
        if self.arrays > TABLES_SHOWN or is_arranged or not self.out.wants_text:
            self.table.title(f"the greatest {_HEADERS[self._figure]} of each array")
            self.table.finish()
            matrices = counted(self.matrices, "matrix", "matrices")
            self._print_by_alpha(f"{counted(self.arrays, 'array')}, {matrices}", self.overall)
        else:
            for title, ranges in self._first_arrays:
                self._print_by_alpha(title, ranges)
        if self._has_partial_spectra:
            self.out.line(describe.CONDITION_IN_SPAN)

    def _print_by_alpha(self, title: str, ranges: Ranges) -> None:
        if not self.out.wants_text:
            return
        rows = []
        for i, alpha in enumerate(self._alphas):
            cells = {
                name: describe.span(least[i], greatest[i])
                for name, (least, greatest) in ranges.items()
            }
            cells["angle"] += "°"
            rows.append([number(alpha), *cells.values()])
        self.out.line(title, style="bold")
        self.out.table(["α", *_HEADERS.values()], rows)

    def _records(self, done: Done[Swept]) -> Iterator[dict[str, Any]]:
        rows, effects = done.figures
        for i, (identity, warnings) in enumerate(describe.identities(done)):
            by_alpha = zip(self._alphas, *(values[i].tolist() for values in effects), strict=True)
            sweep = [
                {
                    "alpha": alpha,
                    "lambda": lam,
                    "condition": condition,
                    "effective_rank": rank,
                    "beta": describe.spread_for_json(beta),
                    "angle": angle,
                }
                for alpha, lam, condition, rank, beta, angle in by_alpha
            ]
            size = {"rows": int(rows[i]), "cols": done.batching.cols}
            yield identity | size | {"sweep": sweep, "warnings": warnings}
