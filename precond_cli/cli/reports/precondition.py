"""The report of `precond precondition`: a card for one array, or a table for many."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.cli.reports import describe
from precond_cli.cli.reports.listing import Line, Listing, natural_key
from precond_cli.cli.reports.precondition_json import records_of
from precond_cli.cli.reports.report import Report, counted, number
from precond_cli.cli.reports.reporter import Reporter
from precond_cli.cli.reports.totals import Totals
from precond_cli.fisher.diagnostics import MEDIAN, ROWS_NAMED
from precond_cli.fisher.method import Method
from precond_cli.jobs.precondition import Precondition, Summary
from precond_cli.jobs.runner.operation import Done

_BARS = "▁▂▃▄▅▆▇█"
_PICTURE_WIDTH = 40
_SYMBOLS = {"lambda": "λ", "gamma": "γ", "beta": "β"}
MOST_DRAWN = 80


class PreconditionReporter(Reporter[Summary]):
    activity = "Preconditioning"
    sort_keys = ("beta", "norm", "lambda", "condition")

    def __init__(self, out: Report, listing: Listing, operation: Precondition) -> None:
        super().__init__(out, listing)
        self._operation = operation
        self._method = operation.working_method
        self._listing = listing
        self._needs_totals = self.table.wants_lines or operation.keeps_betas
        self._totals: Totals | None = None  # Of the latest array.
        self._kept_for_plot: list[Totals] = []
        self._devices: dict[str, None] = {}
        self._has_partial_spectra = False
        self._figures = ["lambda", "beta"]  # Those whose range has a column.
        if self._method.rescale:
            self._figures.append("scale")
        if self._method.eigs:
            self._figures.append("condition")
        self._outlier_headers = []
        if listing.sort == "norm":
            self._outlier_headers = ["× median norm", "longest row"]
        elif operation.outliers:
            self._outlier_headers = ["largest β"]
        symbols = [_SYMBOLS.get(name, name) for name in self._figures]
        self.table.headers = ["read as", *symbols, *self._outlier_headers]

    @property
    def drawn(self) -> list[Totals]:
        """The arrays of the plot: the table's first, or else the worst in natural order."""
        if self.table.is_arranged:
            return self._kept_for_plot
        return sorted(self._kept_for_plot, key=_natural_order)

    def begin_array(self, first: Done[Summary]) -> None:
        if self._needs_totals:
            self._totals = Totals(first, self._operation, self.in_array)

    def add_block(self, done: Done[Summary]) -> None:
        if self.out.wants_json:
            self.table.records(records_of(done, self._operation))
        if self._totals:
            self._totals.add(done)

    def end_array(self, last: Done[Summary]) -> None:
        totals = self._totals
        if totals is None:
            return
        self._devices |= totals.devices
        if self._method.eigs and totals.has_fewer_rows_than_columns:
            self._has_partial_spectra = True
        if self.table.wants_lines:
            batching, keys = totals.batching, totals.ranges.greatest
            cells = self._cells(totals) if self.out.wants_text else []
            columns = self._columns(totals) if self.out.wants_csv else {}
            self.table.add(Line(batching.path, batching.name, cells, columns, keys))
        if self._operation.keeps_betas:
            self._keep_for_plot(totals)

    def _keep_for_plot(self, totals: Totals) -> None:
        kept = self._kept_for_plot
        sort, top = self._listing
        kept.append(totals)
        if sort == "name":
            kept.sort(key=_natural_order)
        elif sort or not top:
            kept.sort(key=lambda each: -each.ranges.greatest.get(sort or "beta", -np.inf))
        del kept[min(top or MOST_DRAWN, MOST_DRAWN) :]

    def _cells(self, totals: Totals) -> list[str]:
        cells = [describe.size(totals.batching), *map(totals.ranges.span, self._figures)]
        if self._listing.sort == "norm":
            longest = totals.longest_row
            cells += [number(longest.figure), str(longest)] if longest else ["", ""]
        elif self._operation.outliers:
            is_default = self._operation.outliers == ROWS_NAMED
            named = totals.largest_betas[:1] if is_default else totals.largest_betas
            cells.append(", ".join(map(str, named)))
        return cells

    def _columns(self, totals: Totals) -> dict[str, object]:
        batching, longest = totals.batching, totals.longest_row
        worst = next(iter(totals.largest_betas), None)
        columns: dict[str, object] = {
            "matrices": batching.count,
            "rows": batching.batch,
            "cols": batching.cols,
            **totals.ranges.columns("lambda", "gamma", *self._figures[1:]),
            "outlier_index": str(worst.place) if worst else None,
        }
        if self._operation.labels:
            columns["outlier_label"] = worst.label if worst else None
        columns["largest_norm_ratio"] = describe.finite(longest.figure) if longest else None
        columns["largest_norm_index"] = str(longest.place) if longest else None
        if self._operation.labels:
            columns["largest_norm_label"] = longest.label if longest else None
        return columns

    def summarise(self) -> None:
        if self._totals and self.wants_card:
            self.out.line(self._totals.batching.label, style="bold")
            self.out.fields(list(_card(self._totals, self._method)))
        elif self.table.count:
            matrices = counted(self.matrices, "matrix", "matrices")
            self.table.title(
                f"{counted(self.table.count, 'array')}, {matrices}, "
                f"{describe.method(self._method)}, on {' and '.join(self._devices)}"
            )
            spans = map(self.overall.span, self._figures)
            self.table.finish(["", *spans, *("" for _ in self._outlier_headers)])
            if self._has_partial_spectra:
                self.out.line(describe.CONDITION_IN_SPAN)


def _natural_order(totals: Totals) -> tuple[bytes, bytes]:
    return natural_key(totals.batching.path), natural_key(totals.batching.name or "")


def _card(totals: Totals, method: Method) -> Iterator[tuple[str, str]]:
    batching, first = totals.batching, totals.first
    span = totals.ranges.span
    is_one = totals.batching.count == 1
    yield "read as", describe.read_as(batching)
    if is_one and batching.reading.mask:
        yield "real rows", f"{first.rows[0]:,}"
    devices = " and ".join(totals.devices)
    yield "device", f"{devices}, single precision" if method.precision == "single" else devices
    origin = f"α = {number(method.alpha, 7)}" if method.alpha else "fixed"
    origin = ", ".join([origin, *method.words_for_lambda])
    yield "λ", f"{span('lambda')} ({origin})"
    if method.rescale:
        yield "scale", span("scale")
    for name, spreads in (("gamma", first.gamma), ("beta", first.beta)):
        median = spreads[0, MEDIAN]
        yield _SYMBOLS[name], f"{span(name)}, median {number(median)}" if is_one else span(name)
    if outliers := totals.largest_betas:
        yield "largest β", ", ".join(f"{each} ({number(each.figure)})" for each in outliers)
    if longest := totals.longest_row:
        yield "longest row", f"{longest} ({number(longest.figure)} × the median norm)"
    if totals.ranges.has("condition"):
        yield from _spectrum_lines(totals)


def _spectrum_lines(totals: Totals) -> Iterator[tuple[str, str]]:
    """Outside the span of R's rows, G is λI. The figures leave that part out."""
    least, greatest = totals.ranges["eigenvalues"]
    eigenvalues = f"{number(greatest)} down to {number(least)}"
    condition = totals.ranges.span("condition")
    first, is_one = totals.first, totals.batching.count == 1
    if totals.has_fewer_rows_than_columns:
        others = f"{totals.batching.cols - first.rows[0]:,} more" if is_one else "the rest"
        eigenvalues += f" in the rows' span, and {others} at λ"
        condition += " in the rows' span"
        if is_one:
            condition += f", and {number(greatest / first.lam[0])} for all of G"
    yield "eigenvalues of G", eigenvalues
    yield "condition", condition
    if is_one and first.eigenvalues is not None:
        yield "spectrum", f"{_picture(first.eigenvalues_of(0))} (log scale)"


def _picture(eigenvalues: NDArray[Any]) -> str:
    at = np.linspace(0, len(eigenvalues) - 1, min(_PICTURE_WIDTH, len(eigenvalues)))
    heights = np.log(eigenvalues[at.round().astype(int)] / eigenvalues[-1])
    levels = heights / max(heights[0], 1e-3) * (len(_BARS) - 1)
    return "".join(_BARS[round(level)] for level in levels)
