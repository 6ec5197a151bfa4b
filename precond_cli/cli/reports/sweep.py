"""The report of `precond sweep`: a table for each of a few arrays, or one for all, or JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.cli.reports import describe
from precond_cli.cli.reports.report import Report, counted, number
from precond_cli.cli.reports.reporter import Reporter
from precond_cli.jobs.runner.operation import Done
from precond_cli.jobs.sweep import Swept

TABLES_SHOWN = 4
_HEADERS = ["α", "λ", "condition", "effective rank", "β", "angle to R"]


class SweepReporter(Reporter[Swept]):
    activity = "Sweeping"

    def __init__(self, out: Report, alphas: Sequence[float], *, keeps_all: bool) -> None:
        super().__init__(out)
        self.kept: list[Done[Swept]] = []  # For a plot.
        self._alphas, self._keeps_all, self._matrices = alphas, keeps_all, 0
        # By title: the least and the greatest of each figure for each α. The last is for the rest.
        self._tables: dict[str, NDArray[Any]] = {}

    def add(self, done: Done[Swept]) -> None:
        if self.out.wants_json:
            self.out.records(self._records(done))
        if self._keeps_all:
            self.kept.append(done)
        self._matrices += done.count
        title = f"{done.batching.label}: {describe.reading(done.batching)}"
        title = title if self.arrays <= TABLES_SHOWN else ""
        figures = [np.atleast_3d(values) for values in done.figures.effects]
        ranges = np.array([[pick(f, axis=(0, 2)) for f in figures] for pick in (np.min, np.max)])
        self._tables[title] = _widest([ranges, self._tables.get(title, ranges)])

    def summarise(self) -> None:
        tables = self._tables
        if self.arrays > TABLES_SHOWN:
            matrices = counted(self._matrices, "matrix", "matrices")
            tables = {f"{counted(self.arrays, 'array')}, {matrices}": _widest([*tables.values()])}
        for title, ranges in tables.items():
            rows = []
            for alpha, by_figure in zip(self._alphas, ranges.T, strict=True):
                *cells, angle = (describe.span(*ends) for ends in by_figure)
                rows.append([number(alpha), *cells, f"{angle}°"])
            self.out.line(title, style="bold")
            self.out.table(_HEADERS, rows)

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
