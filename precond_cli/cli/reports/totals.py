"""What `precondition` found in one array, added up over its blocks in constant memory."""

from typing import NamedTuple

import numpy as np

from precond_cli.cli.reports.ranges import Ranges
from precond_cli.fisher.diagnostics import places_of_largest
from precond_cli.formats.labels import Label
from precond_cli.jobs.precondition import Precondition, Summary
from precond_cli.jobs.runner.operation import Done

_LONGEST_LABEL = 42


class Outlier(NamedTuple):
    """A row with a large figure: its β, or its norm over the median."""

    figure: float
    place: list[int]
    label: Label | None

    def __str__(self) -> str:
        place = str(self.place) if len(self.place) > 1 else f"row {self.place[0]}"
        if self.label is None:
            return place
        return f"{place} {repr(self.label)[:_LONGEST_LABEL]}"


class _Row(NamedTuple):
    figure: float
    number: int  # Through the whole array.


class Totals:
    def __init__(self, first: Done[Summary], operation: Precondition, ranges: Ranges) -> None:
        self.first = first.figures
        self.batching = first.batching
        self._operation = operation
        self.devices: dict[str, None] = {}
        self.ranges = ranges
        self.worst = first  # The block with the largest β.
        self.has_fewer_rows_than_columns = False  # In any of its matrices.
        self._largest_betas: list[_Row] = []
        self._longest: _Row | None = None

    def add(self, done: Done[Summary]) -> None:
        summary = done.figures
        self.devices[done.device] = None
        if done is not self.worst and summary.beta.max() > self.ranges["beta"].greatest:
            self.worst = done
        if summary.rows.min() < self.batching.cols:
            self.has_fewer_rows_than_columns = True
        self._add_rows(summary)
        lam = summary.lam if summary.row_lambda is None else summary.row_lambda
        self.ranges.add({"lambda": lam, "gamma": summary.gamma, "beta": summary.beta})
        self.ranges.add({"scale": summary.scale, "norm": summary.norm_ratios})
        if summary.eigenvalues is not None:
            condition = summary.eigenvalues[:, 0] / np.fmin.reduce(summary.eigenvalues, axis=1)
            self.ranges.add({"eigenvalues": summary.eigenvalues, "condition": condition})

    def _add_rows(self, summary: Summary) -> None:
        most = self._operation.outliers
        betas, numbers = summary.top_betas.ravel(), summary.top_numbers.ravel()
        rows = [_Row(float(betas[i]), int(numbers[i])) for i in places_of_largest(betas, most)]
        rows = self._largest_betas + [row for row in rows if row.figure > -np.inf]
        self._largest_betas = sorted(rows, key=lambda row: -row.figure)[:most]

        ratios = np.fmax(summary.norm_ratios, 0)  # A matrix of zeros has NaN, and no longest row.
        i = ratios.argmax()
        if ratios[i] > (self._longest.figure if self._longest else 0):
            self._longest = _Row(float(ratios[i]), int(summary.longest_numbers[i]))

    @property
    def largest_betas(self) -> list[Outlier]:
        return [self._named(row) for row in self._largest_betas]

    @property
    def longest_row(self) -> Outlier | None:
        return None if self._longest is None else self._named(self._longest)

    def _named(self, row: _Row) -> Outlier:
        labels = self._operation.labels
        label = labels.of(self.batching, row.number) if labels else None
        return Outlier(row.figure, self.batching.place(row.number), label)
