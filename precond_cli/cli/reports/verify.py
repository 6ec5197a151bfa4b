"""The report of `precond verify`."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from precond_cli.cli.reports import describe
from precond_cli.cli.reports.listing import Line, Listing
from precond_cli.cli.reports.report import Report, counted, number
from precond_cli.cli.reports.reporter import Reporter
from precond_cli.errors import ExitCode, InputError
from precond_cli.fisher.diagnostics import name_rows
from precond_cli.jobs.runner.minibatches import Batching
from precond_cli.jobs.runner.operation import Done
from precond_cli.jobs.verify import Finding

FAILURES_SHOWN = 5
_VARIOUS = {"read as": "arrays of various shapes or types", "against": "each array's own terms"}
_FAULTS = {
    "zero": "P is all zeros",
    "error": "P is off by more than rtol",
    "sign": "pᵀr is negative",
    "gamma": "the stored γ is wrong",
    "beta": "the stored β is wrong",
}


class VerifyReporter(Reporter[list[Finding]]):
    activity = "Verifying"
    sort_keys = ("error",)

    def __init__(self, out: Report, listing: Listing) -> None:
        super().__init__(out, listing)
        self.table.headers = ["result", "rows", "failing", "error", "worst row"]
        self._in_array: Counter[str] = Counter()
        self._worst_in_array: Finding | None = None
        self._all: Counter[str] = Counter()
        self._failed: Counter[str] = Counter()
        self._terms: dict[str, str | None] = {}  # None where the matrices differ.
        self._worst: tuple[Batching, Finding] | None = None

    def add(self, done: Done[list[Finding]]) -> None:
        if self.out.wants_json:
            about = list(describe.identities(done))
            self.table.records(_record(f, *about[f.ordinal - done.first]) for f in done.figures)
        for name, text in _terms(done.batching, done.figures[0]) if done.figures else ():
            if self._terms.setdefault(name, text) != text:
                self._terms[name] = None
        for finding in done.figures:
            self._all["matrices"] += 1
            self._all["rows"] += finding.checked_rows
            if not self._worst or _severity(finding) > _severity(self._worst[1]):
                self._worst = done.batching, finding
            if finding.faults:
                self._failed.update(matrices=1, rows=len(finding.failed_rows))
                if self._failed["matrices"] <= FAILURES_SHOWN:
                    _print_card(done.batching, finding, self.out)
        if self.table.wants_lines:
            self._add_to_line(done)

    def _add_to_line(self, done: Done[list[Finding]]) -> None:
        if done.first == 0:
            self._in_array, self._worst_in_array = Counter(), None
        findings = done.figures
        self._in_array.update(
            rows=sum(finding.checked_rows for finding in findings),
            failed_rows=sum(len(finding.failed_rows) for finding in findings),
            faults=sum(len(finding.faults) for finding in findings),
        )
        rivals = filter(None, [self._worst_in_array, *findings])
        self._worst_in_array = max(rivals, key=_severity, default=None)
        if done.is_last and self._worst_in_array:
            self.table.add(_line(done.batching, self._worst_in_array, self._in_array))

    def summarise(self) -> ExitCode:
        if self._worst is None and (self.has_failures or not self.tasks):
            return ExitCode.DONE
        if self._worst is None:
            raise InputError("there is nothing to check")
        out, failed, (batching, worst) = self.out, self._failed, self._worst
        if self.table.count > 1 or not out.wants_text:
            self.table.finish()
        if self._all["matrices"] > 1:
            matrices = counted(self._all["matrices"], "matrix", "matrices")
            rows = counted(self._all["rows"], "row")
            if failed:
                tally = f"{failed['matrices']:,} of {matrices}, {failed['rows']:,} of {rows}"
                out.line(f"FAIL  {tally}", style="bold red")
            elif self.has_failures:
                out.line(f"The {matrices} that could be checked pass, {rows}", style="bold yellow")
            else:
                out.line(f"PASS  all {matrices}, {rows}", style="bold green")
            place = f"row {worst.worst_row} of {describe.matrix(batching, worst.ordinal)}"
            error = f"{number(worst.errors[2], 2)}, in {place}"
            terms = [(name, text or _VARIOUS[name]) for name, text in self._terms.items()]
            out.fields([*terms, ("worst", error)])
        elif not failed:
            _print_card(batching, worst, out)
        return ExitCode.CHECK_FAILED if failed else ExitCode.DONE


def _severity(finding: Finding) -> float:
    return math.inf if math.isnan(finding.errors[2]) else finding.errors[2]


def _line(batching: Batching, worst: Finding, counts: Counter[str]) -> Line:
    row = worst.worst_row - batching.first_row(worst.ordinal)
    place, error = batching.place(batching.number(worst.ordinal, row)), _severity(worst)
    result, rows, failed = (
        "FAIL" if counts["faults"] else "PASS",
        counts["rows"],
        counts["failed_rows"],
    )
    cells = [
        result,
        f"{rows:,}",
        f"{failed:,}",
        number(error, 2),
        str(place if place[1:] else place[0]),
    ]
    columns = {
        "result": result,
        "checked_rows": rows,
        "failed_rows": failed,
        "max_error": error,
        "worst_index": str(place),
    }
    return Line(batching.path, batching.name, cells, columns, {"error": error})


def _terms(batching: Batching, finding: Finding) -> Iterator[tuple[str, str]]:
    tolerance, method = finding.tolerance, describe.method(finding.method)
    yield "read as", describe.reading(batching)
    yield "against", f"{method}; {tolerance.reference} reference, rtol {number(tolerance.limit)}"


def _print_card(batching: Batching, finding: Finding, out: Report) -> None:
    title = describe.matrix(batching, finding.ordinal)
    failed, checked = finding.failed_rows, counted(finding.checked_rows, "row")
    least, median, greatest = (number(error, 2) for error in finding.errors)
    errors = least if least == greatest else f"{least} to {greatest}, median {median}"
    lines = [
        *_terms(batching, finding),
        ("row errors", errors),
        ("worst row", str(finding.worst_row)),
    ]
    if not finding.faults:
        out.line(f"PASS  {title}: {checked}", style="bold green")
        out.fields(lines)
        return
    out.line(f"FAIL  {title}: {len(failed):,} of {checked}", style="bold red")
    lines.append(("failing", name_rows(failed)))
    if finding.faults.keys() != {"error"}:
        lines += [("", f"{_FAULTS[k]} in {counted(n, 'row')}") for k, n in finding.faults.items()]
    if finding.explanation:
        lines.append(("why", finding.explanation.message))
    out.fields(lines)


def _record(finding: Finding, identity: dict[str, Any], warnings: list[str]) -> dict[str, Any]:
    explanation: dict[str, Any] | None = None
    if why := finding.explanation:
        recovered = {"alpha": why.alpha, "lambda": why.lam, "rescaled": why.rescaled}
        explanation = {"cause": why.cause, "message": why.message}
        explanation |= recovered if why.alpha else {}
    return {
        **identity,
        "passed": not finding.faults,
        "max_error": describe.finite(finding.errors[2]),
        "median_error": describe.finite(finding.errors[1]),
        "worst_row": finding.worst_row,
        "checked_rows": finding.checked_rows,
        "failed_rows": len(finding.failed_rows),
        "faults": finding.faults,
        "rtol": finding.tolerance.limit,
        "method": finding.tolerance.reference,
        "explanation": explanation,
        "warnings": warnings,
    }
