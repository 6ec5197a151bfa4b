"""The report of `precond precondition`: a card for one array, a table for many, or JSON."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.cli.reports import describe
from precond_cli.cli.reports.describe import MOST_LINES
from precond_cli.cli.reports.report import Report, counted, number
from precond_cli.cli.reports.reporter import Reporter
from precond_cli.fisher.diagnostics import ROWS_NAMED
from precond_cli.fisher.method import Method
from precond_cli.formats.base import UNNAMED
from precond_cli.jobs.precondition import Summary
from precond_cli.jobs.runner.minibatches import Batching
from precond_cli.jobs.runner.operation import Done

_BARS = "▁▂▃▄▅▆▇█"
_PICTURE_WIDTH = 40


class Totals:
    """The ranges of what many blocks gave, in constant memory."""

    def __init__(self, first: Done[Summary]) -> None:
        self.first, self.batching = first.figures, first.batching
        self.matrices = 0
        self.devices: dict[str, None] = {}
        self.ranges = describe.Ranges()
        self.span = self.ranges.span
        self.top_rows: list[tuple[float, int, int]] = []

    def add(self, done: Done[Summary]) -> None:
        summary = done.figures
        self.matrices += done.count
        self.devices[done.device] = None
        self.top_rows = sorted(self.top_rows + summary.top_rows, key=lambda top: -top[0])
        del self.top_rows[ROWS_NAMED:]
        lam = summary.lam if summary.row_lambda is None else summary.row_lambda
        self.ranges.add({"λ": lam, "scale": summary.scale, "γ": summary.gamma, "β": summary.beta})
        if (spectra := summary.eigenvalues) is not None:
            condition = spectra[:, 0] / np.fmin.reduce(spectra, axis=1)
            self.ranges.add({"eigenvalues": spectra, "condition": condition})


class PreconditionReporter(Reporter[Summary]):
    activity = "Preconditioning"

    def __init__(self, out: Report, method: Method) -> None:
        super().__init__(out)
        self._method = method
        self._first_arrays: list[Totals] = []
        self._overall: Totals | None = None

    def add(self, done: Done[Summary]) -> None:
        if self.out.wants_json:
            self.out.records(_records(done, self._method))
        if not self.out.wants_text:
            return
        if self.arrays <= MOST_LINES:
            if done.first == 0:
                self._first_arrays.append(Totals(done))
            self._first_arrays[-1].add(done)
        self._overall = self._overall or Totals(done)
        self._overall.add(done)

    def summarise(self) -> None:
        if self._overall and self.arrays == 1:
            self.out.line(self._overall.batching.label, style="bold")
            self.out.fields(list(_card(self._overall, self._method)))
        elif self._overall:
            self._print_table(self._overall)

    def _print_table(self, overall: Totals) -> None:
        method, shown = self._method, self._first_arrays
        is_one_file = self.tasks == 1 and len({totals.batching.path for totals in shown}) == 1
        self.out.line(
            f"{overall.batching.path}: " * is_one_file + f"{counted(self.arrays, 'array')}, "
            f"{counted(overall.matrices, 'matrix', 'matrices')}, "
            f"{describe.method(method)}, on {' and '.join(overall.devices)}",
            style="bold",
        )
        columns = ["λ", "γ", "β", *["scale"] * method.rescale, *["condition"] * method.eigs]
        rows = [
            [*_name_and_reading(totals.batching, is_one_file), *map(totals.span, columns)]
            for totals in shown
        ]
        if self.arrays > MOST_LINES:
            rows[MOST_LINES // 2 :] = [[f"all {self.arrays:,}", "", *map(overall.span, columns)]]
        self.out.table(["array", "read as", *columns], rows)


def _name_and_reading(batching: Batching, is_one_file: bool) -> tuple[str, str]:
    name = (batching.name or UNNAMED) if is_one_file else batching.label
    size = describe.shape((batching.batch, batching.cols))
    return name, f"{batching.count:,} of {size}" if batching.index_shape else size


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
    yield "λ", f"{totals.span('λ')} ({origin}{', per row' * method.per_row_lambda})"
    if method.rescale:
        yield "scale", totals.span("scale")
    for name, spread in (("γ", first.gamma), ("β", first.beta)):
        yield name, totals.span(name) + f", median {number(spread[0, 1])}" * is_one
    places = [
        f"row {row}{f' of {batching.indices(at, 1)[0]}' * (not is_one)} ({number(beta)})"
        for beta, at, row in totals.top_rows
    ]
    if places:
        yield "largest β", ", ".join(places)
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


def _records(done: Done[Summary], method: Method) -> Iterator[dict[str, Any]]:
    summary, common = done.figures, {"cols": done.batching.cols, "alpha": method.alpha}
    columns = (summary.rows, summary.lam, summary.scale, summary.gamma, summary.beta)
    figures = zip(describe.identities(done), *(column.tolist() for column in columns), strict=True)
    for i, ((record, warnings), rows, lam, scale, gamma, beta) in enumerate(figures):
        record |= {"rows": rows, **common, "lambda": lam, "scale": scale, "device": done.device}
        record |= {"gamma": describe.spread(gamma), "beta": describe.spread(beta)}
        record["warnings"] = warnings
        if summary.row_lambda is not None:
            record["row_lambda"] = describe.spread(summary.row_lambda[i].tolist())
        if summary.eigenvalues is not None:
            values = _real(summary.eigenvalues[i])
            condition = describe.finite(values[0] / values[-1]) if len(values) else None
            record |= {"eigenvalues": values.tolist(), "condition": condition}
        yield record
