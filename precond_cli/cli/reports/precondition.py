"""The report of `precond precondition`: a card for one array, a table for many, or JSON."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.cli.reports import describe
from precond_cli.cli.reports.listing import Line, Listing, natural_key
from precond_cli.cli.reports.report import Report, counted, number
from precond_cli.cli.reports.reporter import Reporter
from precond_cli.cli.reports.totals import Totals
from precond_cli.fisher.diagnostics import ROWS_NAMED
from precond_cli.fisher.method import Method
from precond_cli.jobs.precondition import Precondition, Summary
from precond_cli.jobs.runner.masks import Labels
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
        self._operation, self._method = operation, operation.working_method
        self._listing = listing
        self._kept_for_plot: list[Totals] = []
        self.finished = 0
        self._latest: Totals | None = None
        self._overall, self._matrices = describe.Ranges(), 0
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
        kept, (sort, top) = self._kept_for_plot, self._listing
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
            self.table.finish(["", *spans, *("" for _ in self._outlier_headers)])
            if self._has_partial_spectra:
                self.out.line(describe.CONDITION_IN_SPAN)


def _natural_order(totals: Totals) -> tuple[bytes, bytes]:
    return natural_key(totals.batching.path), natural_key(totals.batching.name or "")


def _card(totals: Totals, method: Method) -> Iterator[tuple[str, str]]:
    batching, first, span = totals.batching, totals.first, totals.ranges.span
    is_one = totals.matrices == 1
    yield "read as", describe.reading(batching)
    if is_one and batching.reading.mask:
        yield "real rows", f"{first.rows[0]:,}"
    devices = " and ".join(totals.devices)
    yield "device", f"{devices}, single precision" if method.precision == "single" else devices
    origin = f"α = {number(method.alpha, 7)}" if method.alpha else "fixed"
    if method.per_row_lambda:
        origin += ", per row"
    yield "λ", f"{span('lambda')} ({origin})"
    if method.rescale:
        yield "scale", span("scale")
    for name, spreads in (("gamma", first.gamma), ("beta", first.beta)):
        _, median, _ = spreads[0]
        yield _SYMBOLS[name], f"{span(name)}, median {number(median)}" if is_one else span(name)
    if outliers := totals.largest_betas:
        yield "largest β", ", ".join(f"{each} ({number(each.figure)})" for each in outliers)
    if longest := totals.longest_row:
        yield "longest row", f"{longest} ({number(longest.figure)} × the median norm)"
    if "condition" in totals.ranges:
        yield from _spectrum_lines(totals)


def _spectrum_lines(totals: Totals) -> Iterator[tuple[str, str]]:
    """Outside the span of R's rows, G is λI. The figures leave that part out."""
    least, greatest = totals.ranges["eigenvalues"]
    eigenvalues = f"{number(greatest)} down to {number(least)}"
    condition = totals.ranges.span("condition")
    first, is_one = totals.first, totals.matrices == 1
    if totals.has_fewer_rows_than_columns:
        others = f"{totals.batching.cols - first.rows[0]:,} more" if is_one else "the rest"
        eigenvalues += f" in the rows' span, and {others} at λ"
        condition += " in the rows' span"
        if is_one:
            condition += f", and {number(greatest / first.lam[0])} for all of G"
    yield "eigenvalues of G", eigenvalues
    yield "condition", condition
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


def _longest_records(done: Done[Summary], labels: Labels | None) -> Iterator[dict[str, Any] | None]:
    batching, ratios, numbers = (
        done.batching,
        done.figures.norm_ratios,
        done.figures.longest_numbers,
    )
    places = np.stack(np.unravel_index(numbers, batching.row_shape), axis=-1)
    for ratio, row, place in zip(ratios.tolist(), numbers.tolist(), places.tolist(), strict=True):
        if math.isnan(ratio):
            yield None
            continue
        record = {"row": row % batching.group_rows, "index": place, "ratio": describe.finite(ratio)}
        if labels:
            record["label"] = labels.of(batching, row)
        yield record


def _records(done: Done[Summary], operation: Precondition) -> Iterator[dict[str, Any]]:
    summary, common = done.figures, {"cols": done.batching.cols, "alpha": operation.method.alpha}
    outliers = _outlier_records(done, operation.labels)
    longest = _longest_records(done, operation.labels)
    columns = (summary.rows, summary.lam, summary.scale, summary.gamma, summary.beta)
    figures = zip(describe.identities(done), *(column.tolist() for column in columns), strict=True)
    for i, ((record, warnings), rows, lam, scale, gamma, beta) in enumerate(figures):
        record |= {"rows": rows, **common, "lambda": lam, "scale": scale, "device": done.device}
        record |= {"gamma": describe.spread(gamma), "beta": describe.spread(beta)}
        record |= {"largest_beta": next(outliers), "largest_norm": next(longest)}
        record["warnings"] = warnings
        if summary.row_lambda is not None:
            record["row_lambda"] = describe.spread(summary.row_lambda[i].tolist())
        if summary.eigenvalues is not None:
            values = _real(summary.eigenvalues[i])
            condition = describe.finite(values[0] / values[-1]) if len(values) else None
            record |= {"eigenvalues": values.tolist(), "condition": condition}
        yield record
