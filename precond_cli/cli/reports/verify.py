"""The report of `precond verify`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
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


@dataclass
class _Tally:
    """Of the matrices of one array, or of all."""

    matrices: int = 0
    rows: int = 0
    failed_matrices: int = 0
    failed_rows: int = 0
    worst: tuple[Batching, Finding] | None = None

    def add(self, batching: Batching, finding: Finding) -> None:
        self.matrices += 1
        self.rows += finding.checked_rows
        if finding.faults:
            self.failed_matrices += 1
            self.failed_rows += len(finding.failed_rows)
        if self.worst is None or _severity(finding) > _severity(self.worst[1]):
            self.worst = batching, finding


class VerifyReporter(Reporter[list[Finding]]):
    activity = "Verifying"
    sort_keys = ("error",)

    def __init__(self, out: Report, listing: Listing) -> None:
        super().__init__(out, listing)
        self.table.headers = ["result", "rows", "failing", "error", "worst row"]
        self._of_array, self._of_all = _Tally(), _Tally()
        self._terms: dict[str, str] = {}

    def begin_array(self, first: Done[list[Finding]]) -> None:
        self._of_array = _Tally()

    def add_block(self, done: Done[list[Finding]]) -> None:
        if self.out.wants_json:
            about = list(describe.identities(done))
            self.table.records(_record(f, *about[f.ordinal - done.first]) for f in done.figures)
        if done.figures:
            for name, text in _terms(done.batching, done.figures[0]):
                if self._terms.setdefault(name, text) != text:
                    self._terms[name] = _VARIOUS[name]
        for finding in done.figures:
            self._of_array.add(done.batching, finding)
            self._of_all.add(done.batching, finding)
            if finding.faults and self._of_all.failed_matrices <= FAILURES_SHOWN:
                _print_card(done.batching, finding, self.out)

    def end_array(self, last: Done[list[Finding]]) -> None:
        if self.table.wants_lines and self._of_array.worst:
            self.table.add(_line(*self._of_array.worst, self._of_array))

    def summarise(self) -> ExitCode:
        tally = self._of_all
        if tally.worst is None:
            if self.has_failures or not self.tasks:
                return ExitCode.DONE
            raise InputError("there is nothing to check")
        batching, worst = tally.worst
        if self.table.count > 1 or not self.out.wants_text:
            self.table.finish()
        if tally.matrices > 1:
            self._print_verdict(tally)
            place = f"row {worst.worst_row} of {describe.matrix(batching, worst.ordinal)}"
            error = f"{number(worst.errors.greatest, 2)}, in {place}"
            self.out.fields([*self._terms.items(), ("worst", error)])
        elif not tally.failed_matrices:
            _print_card(batching, worst, self.out)
        return ExitCode.CHECK_FAILED if tally.failed_matrices else ExitCode.DONE

    def _print_verdict(self, tally: _Tally) -> None:
        matrices, rows = counted(tally.matrices, "matrix", "matrices"), counted(tally.rows, "row")
        if tally.failed_matrices:
            failed = f"{tally.failed_matrices:,} of {matrices}, {tally.failed_rows:,} of {rows}"
            self.out.line(f"FAIL  {failed}", style="bold red")
        elif self.has_failures:
            self.out.line(f"The {matrices} that could be checked pass, {rows}", style="bold yellow")
        else:
            self.out.line(f"PASS  all {matrices}, {rows}", style="bold green")


def _severity(finding: Finding) -> float:
    error = finding.errors.greatest
    return math.inf if math.isnan(error) else error


def _line(batching: Batching, worst: Finding, tally: _Tally) -> Line:
    row_in_minibatch = worst.worst_row - batching.first_row(worst.ordinal)
    place = batching.place(batching.number(worst.ordinal, row_in_minibatch))
    error = _severity(worst)
    result = "FAIL" if tally.failed_matrices else "PASS"
    row = place if len(place) > 1 else place[0]
    cells = [result, f"{tally.rows:,}", f"{tally.failed_rows:,}", number(error, 2), str(row)]
    columns = {
        "result": result,
        "checked_rows": tally.rows,
        "failed_rows": tally.failed_rows,
        "max_error": error,
        "worst_index": str(place),
    }
    return Line(batching.path, batching.name, cells, columns, {"error": error})


def _terms(batching: Batching, finding: Finding) -> Iterator[tuple[str, str]]:
    tolerance, method = finding.tolerance, describe.method(finding.method)
    yield "read as", describe.read_as(batching)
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
        if why.alpha:
            explanation |= recovered
    return {
        **identity,
        "passed": not finding.faults,
        "max_error": describe.finite(finding.errors.greatest),
        "median_error": describe.finite(finding.errors.median),
        "worst_row": finding.worst_row,
        "checked_rows": finding.checked_rows,
        "failed_rows": len(finding.failed_rows),
        "faults": finding.faults,
        "rtol": finding.tolerance.limit,
        "method": finding.tolerance.reference,
        "explanation": explanation,
        "warnings": warnings,
    }
