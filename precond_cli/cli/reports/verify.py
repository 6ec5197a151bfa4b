"""The report of `precond verify`."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from precond_cli.cli.reports import describe
from precond_cli.cli.reports.report import Report, counted, number
from precond_cli.errors import InputError
from precond_cli.jobs.summary import name_rows
from precond_cli.jobs.verify import Finding

FAILURES_SHOWN = 5
_FAULTS = {
    "error": "P is off by more than rtol",
    "sign": "pᵀr is negative",
    "gamma": "the stored γ is wrong",
    "beta": "the stored β is wrong",
}


def report_findings(
    findings: Iterable[Finding], out: Report, show_progress: Callable[[float | None], None]
) -> bool:
    """Returns whether everything passed."""
    matrices = rows = failed_matrices = failed_rows = 0
    worst: Finding | None = None
    for finding in findings:
        matrices, rows = matrices + 1, rows + finding.checked_rows
        worst = max(worst or finding, finding, key=_severity)
        if out.wants_json:
            out.record(_record(finding))
        if finding.faults:
            failed_matrices += 1
            failed_rows += len(finding.failed_rows)
            if failed_matrices <= FAILURES_SHOWN:
                _print_card(finding, out)
        if finding.batching.name is None:
            show_progress((finding.ordinal + 1) / finding.batching.count)
    if worst is None:
        raise InputError("there is nothing to check")
    if matrices == 1 and not failed_matrices:
        _print_card(worst, out)
    elif matrices > 1:
        total = counted(matrices, "matrix", "matrices")
        if failed_matrices:
            tally = f"{failed_matrices:,} of {total}, {failed_rows:,} of {counted(rows, 'row')}"
            out.line(f"FAIL  {tally}", style="bold red")
        else:
            out.line(f"PASS  all {total}, {counted(rows, 'row')}", style="bold green")
        place = f"row {worst.worst_row} of {describe.matrix(worst.batching, worst.ordinal)}"
        out.fields([*_terms(worst), ("worst", f"{number(worst.errors[2], 2)}, in {place}")])
    return not failed_matrices


def _severity(finding: Finding) -> float:
    return math.inf if math.isnan(finding.errors[2]) else finding.errors[2]


def _terms(finding: Finding) -> Iterator[tuple[str, str]]:
    tolerance = finding.tolerance
    yield "read as", describe.reading(finding.batching)
    method = describe.method(finding.batching.settings)
    yield "against", f"{method}; {tolerance.method} reference, rtol {number(tolerance.limit)}"


def _print_card(finding: Finding, out: Report) -> None:
    title = describe.matrix(finding.batching, finding.ordinal)
    failed, checked = finding.failed_rows, counted(finding.checked_rows, "row")
    least, median, greatest = (number(error, 2) for error in finding.errors)
    errors = least if least == greatest else f"{least} to {greatest}, median {median}"
    lines = [
        *_terms(finding),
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


def _record(finding: Finding) -> dict[str, Any]:
    explanation: dict[str, Any] | None = None
    if why := finding.explanation:
        recovered = {"alpha": why.alpha, "lambda": why.lam, "rescaled": why.rescaled}
        explanation = {"cause": why.cause, "message": why.message}
        explanation |= recovered if why.alpha else {}
    return {
        **describe.identities(finding.batching, finding.ordinal, 1)[0],
        "passed": not finding.faults,
        "max_error": describe.finite(finding.errors[2]),
        "median_error": describe.finite(finding.errors[1]),
        "worst_row": finding.worst_row,
        "checked_rows": finding.checked_rows,
        "failed_rows": len(finding.failed_rows),
        "faults": finding.faults,
        "rtol": finding.tolerance.limit,
        "method": finding.tolerance.method,
        "explanation": explanation,
    }
