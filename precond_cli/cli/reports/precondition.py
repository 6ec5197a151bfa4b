"""The report of `precond precondition`: a card for one array, a table for many, or JSON."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.cli.reports import describe
from precond_cli.cli.reports.report import Report, counted, number
from precond_cli.cli.reports.reporter import Reporter
from precond_cli.cli.reports.table import Line, Listing
from precond_cli.fisher.diagnostics import ROWS_NAMED, largest
from precond_cli.fisher.method import Method
from precond_cli.formats.labels import Label
from precond_cli.jobs.precondition import Precondition, Summary
from precond_cli.jobs.runner.masks import Labels
from precond_cli.jobs.runner.operation import Done

_BARS = "▁▂▃▄▅▆▇█"
_PICTURE_WIDTH = 40
_SYMBOLS = {"lambda": "λ", "gamma": "γ", "beta": "β"}
MOST_DRAWN = 80


class Outlier(NamedTuple):
    beta: float
    place: list[int]
    label: Label | None

    def __str__(self) -> str:
        place = str(self.place) if self.place[1:] else f"row {self.place[0]}"
        return place if self.label is None else f"{place} {self.label!r:.42}"


class Totals:
    """The ranges of what many blocks gave, in constant memory."""

    def __init__(self, first: Done[Summary], operation: Precondition) -> None:
        self.first, self.batching, self._operation = first.figures, first.batching, operation
        self.matrices = 0
        self.devices: dict[str, None] = {}
        self.ranges = describe.Ranges()
        self.span = self.ranges.span
        self.worst = first  # The block with the largest β.
        self._top: list[tuple[float, int]] = []

    def add(self, done: Done[Summary]) -> None:
        summary, most = done.figures, self._operation.outliers
        self.matrices += done.count
        self.devices[done.device] = None
        if done is not self.worst and summary.beta.max() > self.ranges["beta"][1]:
            self.worst = done
        betas, numbers = summary.top_betas.ravel(), summary.top_numbers.ravel()
        self._top += ((float(betas[i]), int(numbers[i])) for i in largest(betas, most))
        self._top = sorted(self._top, key=lambda top: -top[0])[:most]
        lam = summary.lam if summary.row_lambda is None else summary.row_lambda
        self.ranges.add(
            {"lambda": lam, "gamma": summary.gamma, "beta": summary.beta, "scale": summary.scale}
        )
        if (spectra := summary.eigenvalues) is not None:
            condition = spectra[:, 0] / np.fmin.reduce(spectra, axis=1)
            self.ranges.add({"eigenvalues": spectra, "condition": condition})

    @property
    def outliers(self) -> list[Outlier]:
        batching, labels = self.batching, self._operation.labels
        return [
            Outlier(beta, batching.place(row), labels.of(batching, row) if labels else None)
            for beta, row in self._top
            if beta > -np.inf
        ]


class PreconditionReporter(Reporter[Summary]):
    activity = "Preconditioning"
    sort_keys = ("beta", "lambda", "condition")

    def __init__(self, out: Report, listing: Listing, operation: Precondition) -> None:
        super().__init__(out, listing)
        self._operation, self._method = operation, operation.working_method
        self.drawn: list[Totals] = []  # The arrays with the largest β, in their order.
        self.finished = 0
        self._latest: Totals | None = None
        self._overall, self._matrices = describe.Ranges(), 0
        self._devices: dict[str, None] = {}
        method = self._method
        self._figures = [
            "lambda",
            "beta",
            *["scale"] * method.rescale,
            *["condition"] * method.eigs,
        ]
        names = (_SYMBOLS.get(name, name) for name in self._figures)
        self.table.headers = ["read as", *names, *["largest β"] * bool(operation.outliers)]

    def add(self, done: Done[Summary]) -> None:
        if self.out.wants_json:
            self.table.records(_records(done, self._operation))
        if not (self.table.wants_lines or self._operation.keeps_betas):
            return
        if done.first == 0 or not self._latest:
            self._latest = Totals(done, self._operation)
        self._latest.add(done)
        if done.is_last:
            self._end_array(self._latest)

    def _end_array(self, totals: Totals) -> None:
        self.finished += 1
        self._overall.merge(totals.ranges)
        self._matrices += totals.matrices
        self._devices |= totals.devices
        if self.table.wants_lines:
            self.table.add(self._line(totals))
        if self._operation.keeps_betas:
            self.drawn.append(totals)
            if len(self.drawn) > MOST_DRAWN:
                self.drawn.remove(min(self.drawn, key=lambda each: each.ranges["beta"][1]))

    def _line(self, totals: Totals) -> Line:
        batching, outliers, asked = totals.batching, totals.outliers, self._operation.outliers
        cells = [describe.size(batching), *map(totals.span, self._figures)]
        named = outliers[:1] if asked == ROWS_NAMED else outliers
        cells += [", ".join(map(str, named))] * bool(asked)
        columns: dict[str, object] = {}
        if self.out.wants_csv:
            columns = {"matrices": batching.count, "rows": batching.batch, "cols": batching.cols}
            columns |= totals.ranges.columns("lambda", "gamma", *self._figures[1:])
            worst = next(iter(outliers), None)
            columns["outlier_index"] = worst and str(worst.place)
            columns |= {"outlier_label": worst and worst.label} if self._operation.labels else {}
        return Line(batching.path, batching.name, cells, columns, totals.ranges.greatest)

    def summarise(self) -> None:
        if self._latest and self.wants_card:
            self.out.line(self._latest.batching.label, style="bold")
            self.out.fields(list(_card(self._latest, self._method)))
        elif self.table.count:
            matrices = counted(self._matrices, "matrix", "matrices")
            self.table.title(
                f"{counted(self.table.count, 'array')}, {matrices}, "
                f"{describe.method(self._method)}, on {' and '.join(self._devices)}"
            )
            spans = map(self._overall.span, self._figures)
            self.table.finish(["", *spans, *[""] * bool(self._operation.outliers)])


def _card(totals: Totals, method: Method) -> Iterator[tuple[str, str]]:
    batching, first = totals.batching, totals.first
    is_one = totals.matrices == 1
    yield "read as", describe.reading(batching)
    if is_one and batching.reading.mask:
        yield "real rows", f"{first.rows[0]:,}"
    yield (
        "device",
        " and ".join(totals.devices) + ", single precision" * (method.precision == "single"),
    )
    origin = f"α = {number(method.alpha, 7)}" if method.alpha else "fixed"
    yield "λ", f"{totals.span('lambda')} ({origin}{', per row' * method.per_row_lambda})"
    if method.rescale:
        yield "scale", totals.span("scale")
    for name, spread in (("gamma", first.gamma), ("beta", first.beta)):
        yield _SYMBOLS[name], totals.span(name) + f", median {number(spread[0, 1])}" * is_one
    if outliers := totals.outliers:
        yield "largest β", ", ".join(f"{each} ({number(each.beta)})" for each in outliers)
    if "condition" not in totals.ranges:
        return
    least, greatest = totals.ranges["eigenvalues"]
    yield "eigenvalues of G", f"{number(greatest)} down to {number(least)}"
    yield "condition", totals.span("condition")
    if is_one and first.eigenvalues is not None:
        yield "spectrum", f"{_picture(_real(first.eigenvalues[0]))} (log scale)"


def _real(eigenvalues: NDArray[Any]) -> NDArray[Any]:
    real: NDArray[Any] = eigenvalues[~np.isnan(eigenvalues)]
    return real


def _picture(eigenvalues: NDArray[Any]) -> str:
    at = np.linspace(0, len(eigenvalues) - 1, min(_PICTURE_WIDTH, len(eigenvalues)))
    heights = np.log(eigenvalues[at.round().astype(int)] / eigenvalues[-1])
    levels = heights / max(heights[0], 1e-3) * (len(_BARS) - 1)
    return "".join(_BARS[round(level)] for level in levels)


def _outlier_records(done: Done[Summary], labels: Labels | None) -> Iterator[list[dict[str, Any]]]:
    batching, betas, numbers = done.batching, done.figures.top_betas, done.figures.top_numbers
    places = np.stack(np.unravel_index(numbers, batching.row_shape), axis=-1)
    for of_matrix in zip(betas.tolist(), numbers.tolist(), places.tolist(), strict=True):
        yield [
            {"row": row % batching.group_rows, "index": place, "beta": beta}
            | ({"label": labels.of(batching, row)} if labels else {})
            for beta, row, place in zip(*of_matrix, strict=True)
            if beta > -np.inf
        ]


def _records(done: Done[Summary], operation: Precondition) -> Iterator[dict[str, Any]]:
    summary, common = done.figures, {"cols": done.batching.cols, "alpha": operation.method.alpha}
    outliers = _outlier_records(done, operation.labels)
    columns = (summary.rows, summary.lam, summary.scale, summary.gamma, summary.beta)
    figures = zip(describe.identities(done), *(column.tolist() for column in columns), strict=True)
    for i, ((record, warnings), rows, lam, scale, gamma, beta) in enumerate(figures):
        record |= {"rows": rows, **common, "lambda": lam, "scale": scale, "device": done.device}
        record |= {"gamma": describe.spread(gamma), "beta": describe.spread(beta)}
        record["largest_beta"], record["warnings"] = next(outliers), warnings
        if summary.row_lambda is not None:
            record["row_lambda"] = describe.spread(summary.row_lambda[i].tolist())
        if summary.eigenvalues is not None:
            values = _real(summary.eigenvalues[i])
            condition = describe.finite(values[0] / values[-1]) if len(values) else None
            record |= {"eigenvalues": values.tolist(), "condition": condition}
        yield record
