"""Whether each matrix of a given P passes, and what is wrong with its rows if not."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike, NDArray

from precond_cli.backends.base import Array
from precond_cli.fisher.diagnostics import Notices, warnings_about
from precond_cli.fisher.method import Method
from precond_cli.fisher.panels import Solution, prepare
from precond_cli.fisher.stack import Panel, Stack
from precond_cli.fisher.verify.certified import compare_certified
from precond_cli.fisher.verify.comparison import Tolerance, compare_directly

ROWS_AT_ONCE = 1 << 16  # A streamed R can have 10⁷.


@dataclass(frozen=True)
class RowChecks:
    """Host arrays of shape (B, N). `faults` marks the checked rows that fail each test."""

    errors: Array
    checked: NDArray[np.bool_]
    faults: dict[str, NDArray[np.bool_]]
    warnings: Notices

    @property
    def failed(self) -> NDArray[np.bool_]:
        return np.logical_or.reduce(list(self.faults.values()))

    @property
    def worst_rows(self) -> NDArray[np.intp]:
        """For each matrix. A NaN is the worst of all."""
        return np.where(self.checked, self.errors, -1).argmax(axis=1)


def judge(
    R: Stack,
    P: Stack | None,
    method: Method,
    tolerance: Tolerance,
    *,
    checked: NDArray[np.bool_] | None = None,
    stored: dict[str, Callable[[], Array]] | None = None,
    own_dtype: DTypeLike = np.float32,
) -> RowChecks:
    """Check P, or without one the P of `own_dtype` that we compute, and any stored γ and β.

    Those are read one at a time, since a streamed R can have millions of rows.
    """
    method = method.definition
    if checked is None:
        checked = np.ones(R.shape[:2], bool)
    if tolerance.reference == "direct":
        P = P or _own_result(prepare(R, method), own_dtype)
        comparison = compare_directly(R, P, method, tolerance, checked)
    else:
        solution = prepare(R, method).without_weights()
        P = P or _own_result(solution, own_dtype)
        comparison = compare_certified(solution, P, tolerance)
    errors, rtol = comparison.errors(), tolerance.limit
    faults = {"error": ~(errors <= rtol), "sign": comparison.backwards}
    if comparison.allowed_for_steps or rtol >= 0.5:  # Otherwise zeros fail as errors.
        size_of_P = P.sum(lambda panel: abs(panel.X).sum(axis=(1, 2)))
        is_zero = R.backend.to_host(size_of_P == 0)
        faults["zero"] = is_zero[:, None] & (comparison.row_squares > 0)
    for name, read in (stored or {}).items():
        faults[name] = _wrong_diagnostics(name, read(), comparison.ru, R, rtol)
    faults = {name: rows & checked for name, rows in faults.items()}
    warnings = warnings_about(R, comparison.row_squares, method)
    return RowChecks(errors=errors, checked=checked, faults=faults, warnings=warnings)


def _wrong_diagnostics(
    name: str, values: Array, ru: Array, R: Stack, rtol: float
) -> NDArray[np.bool_]:
    """Where a stored γ or β is off. By Sherman–Morrison, β = 1 + r·u."""
    wrong = np.empty(values.shape, bool)
    for start in range(0, R.shape[1], ROWS_AT_ONCE):
        run = np.s_[:, start : start + ROWS_AT_ONCE]
        expected = 1 + ru[run]
        if name == "gamma":
            expected = ru[run] / expected * (R.real_rows[:, None] - 1)
        wrong[run] = ~(abs(values[run] - expected) <= rtol * abs(expected) + 1e-30)
    return wrong


def _own_result(solution: Solution, dtype: DTypeLike) -> Stack:
    R = solution.S.R
    if R.is_whole:
        P, weights = solution.panel_of_P(R.whole, dtype)
        solution.diagnostics(weights, dtype)  # What `precondition` refuses is refused here too.
        return Stack.of(R.backend, P)

    def fetch(rows: slice, cols: slice) -> Array:
        P, _ = solution.panel_of_P(Panel(R, rows, cols), dtype)
        return P

    return replace(R, fetch=fetch)
