"""The report of `precond sweep`: a table for each of a few arrays, or else a line for each."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.cli.reports import describe
from precond_cli.cli.reports.listing import Line, Listing
from precond_cli.cli.reports.report import Report, counted, number
from precond_cli.cli.reports.reporter import Reporter
from precond_cli.jobs.runner.minibatches import Batching
from precond_cli.jobs.runner.operation import Done
from precond_cli.jobs.sweep import Swept

TABLES_SHOWN = 4
_MOST_COLUMNS = 8
_FIGURES = {
    "lambda": "λ",
    "condition": "condition",
    "effective_rank": "effective rank",
    "beta": "β",
    "angle": "angle to R",
}


class SweepReporter(Reporter[Swept]):
    activity = "Sweeping"
    sort_keys = ("beta", "lambda", "condition", "angle")

    def __init__(
        self, out: Report, listing: Listing, alphas: Sequence[float], *, keeps_all: bool
    ) -> None:
        super().__init__(out, listing)
        self.kept: list[Done[Swept]] = []  # For a plot.
        self._alphas, self._keeps_all, self._matrices = alphas, keeps_all, 0
        self._has_partial_spectra = False
        self._figure = listing.sort if listing.sort in _FIGURES else "beta"
        self._shown = np.unique(np.linspace(0, len(alphas) - 1, _MOST_COLUMNS).round().astype(int))
        self.table.headers = ["read as", *(f"α = {number(alphas[i])}" for i in self._shown)]
        # Ranges hold the least and the greatest of each figure for each α.
        self._first_arrays: list[tuple[str, NDArray[Any]]] = []
        self._latest = self._overall = np.multiply.outer(
            [np.inf, -np.inf], np.ones((len(_FIGURES), len(alphas)))
        )

    def add(self, done: Done[Swept]) -> None:
        if self.out.wants_json:
            self.table.records(self._records(done))
        if self._keeps_all:
            self.kept.append(done)
        if done.figures.rows.min() < done.batching.cols:
            self._has_partial_spectra = True
        figures = [np.atleast_3d(values) for values in done.figures.effects]
        ranges = np.array([[pick(f, axis=(0, 2)) for f in figures] for pick in (np.min, np.max)])
        self._latest = _widest([ranges, self._latest]) if done.first else ranges
        if done.is_last and self.table.wants_lines:
            self._end_array(done.batching, self._latest)

    def _end_array(self, batching: Batching, ranges: NDArray[Any]) -> None:
        self._matrices += batching.count
        self._overall = _widest([self._overall, ranges])
        if len(self._first_arrays) < TABLES_SHOWN:
            self._first_arrays.append((f"{batching.label}: {describe.reading(batching)}", ranges))
        greatest = dict(zip(_FIGURES, ranges[1], strict=True))
        cells = [describe.size(batching), *map(number, greatest[self._figure][self._shown])]
        columns = {
            f"{name}@{alpha!r}": describe.finite(value)
            for name, values in (greatest.items() if self.out.wants_csv else ())
            for alpha, value in zip(self._alphas, values, strict=True)
        }
        keys = {name: values.max() for name, values in greatest.items()}
        self.table.add(Line(batching.path, batching.name, cells, columns, keys))

    def summarise(self) -> None:
        tables, count = self._first_arrays, self.table.count
        if (
            count > TABLES_SHOWN
            or (self.table.is_arranged and count > 1)
            or not self.out.wants_text
        ):
            self.table.title(f"the greatest {_FIGURES[self._figure]} of each array")
            self.table.finish()
            matrices = counted(self._matrices, "matrix", "matrices")
            tables = [(f"{counted(count, 'array')}, {matrices}", self._overall)]
        for title, ranges in tables:
            rows = []
            for alpha, by_figure in zip(self._alphas, ranges.T, strict=True):
                *cells, angle = (describe.span(*ends) for ends in by_figure)
                rows.append([number(alpha), *cells, f"{angle}°"])
            self.out.line(title, style="bold")
            self.out.table(["α", *_FIGURES.values()], rows)
        if self._has_partial_spectra:
            self.out.line(describe.CONDITION_IN_SPAN)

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
                    "beta": describe.spread(beta),
                    "angle": angle,
                }
                for alpha, lam, condition, rank, beta, angle in by_alpha
            ]
            size = {"rows": int(rows[i]), "cols": done.batching.cols}
            yield identity | size | {"sweep": sweep, "warnings": warnings}


def _widest(ranges: list[NDArray[Any]]) -> NDArray[Any]:
    return np.array([np.min(ranges, axis=0)[0], np.max(ranges, axis=0)[1]])
