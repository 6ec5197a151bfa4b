"""Whether each matrix of a given P passes, and what is wrong with its rows if not."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from precond_cli.errors import InputError
from precond_cli.fisher.settings import Settings, require_positive
from precond_cli.fisher.solver import Solution
from precond_cli.fisher.stack import Stack
from precond_cli.fisher.verify.certified import compare_certified
from precond_cli.fisher.verify.comparison import Comparison, compare_directly

DEFAULT_RTOL = 1e-4


@dataclass(frozen=True)
class Tolerance:
    """What P is held to."""

    method: str = "certified"
    rtol: float | None = None
    rounding: float = 2.0**-24  # The unit roundoff of the type that P is stored in.

    def __post_init__(self) -> None:
        require_positive("--rtol", self.rtol)
        if self.method not in ("certified", "direct"):
            raise InputError(f"--method must be certified or direct, not {self.method!r}")

    @property
    def limit(self) -> float:
        return self.rtol or max(DEFAULT_RTOL, 4 * self.rounding)


@dataclass(frozen=True)
class RowChecks:
    """Host arrays of shape (B, N). `faults` marks the checked rows that fail each test."""

    errors: NDArray[Any]
    checked: NDArray[np.bool_]
    faults: dict[str, NDArray[np.bool_]] = field(default_factory=dict)

    @property
    def failed(self) -> NDArray[np.bool_]:
        failed: NDArray[np.bool_] = np.logical_or.reduce(list(self.faults.values()))
        return failed

    @property
    def worst_rows(self) -> NDArray[np.intp]:
        """For each matrix. A NaN is the worst of all."""
        worst: NDArray[np.intp] = np.where(self.checked, self.errors, -1).argmax(axis=1)
        return worst


def judge(
    R: Stack,
    P: Stack | None,
    settings: Settings,
    tolerance: Tolerance,
    *,
    checked: NDArray[np.bool_] | None = None,
    stored: dict[str, NDArray[Any]] | None = None,
    own_dtype: DTypeLike = np.float32,
) -> RowChecks:
    """Check P, or without one the P of `own_dtype` that we compute, and any stored γ and β."""
    settings = replace(settings, precision="double", eigs=False)
    checked = np.ones(R.shape[:2], bool) if checked is None else checked
    comparison = _compare(R, P, settings, tolerance, checked, own_dtype)
    errors, rtol = comparison.errors(), tolerance.limit
    faults = {"error": ~(errors <= rtol), "sign": comparison.backwards}
    for name, values in (stored or {}).items():
        # By Sherman–Morrison, β = 1 + r·u.
        expected = 1 + comparison.ru
        if name == "gamma":
            expected = comparison.ru / expected * (R.real_rows[:, None] - 1).astype(expected.dtype)
        faults[name] = ~(abs(values - expected) <= rtol * abs(expected) + 1e-30)
    return RowChecks(errors, checked, {name: rows & checked for name, rows in faults.items()})


def _compare(
    R: Stack,
    P: Stack | None,
    settings: Settings,
    tolerance: Tolerance,
    checked: NDArray[np.bool_],
    own_dtype: DTypeLike,
) -> Comparison:
    if tolerance.method == "direct":
        P = P or _own_result(Solution(R, settings), own_dtype)
        return compare_directly(R, P, settings, tolerance.rounding, checked)
    solution = Solution(R, settings)
    P = P or _own_result(solution, own_dtype)
    return compare_certified(solution, P, tolerance.rounding, tolerance.limit)


def _own_result(solution: Solution, dtype: DTypeLike) -> Stack:
    R = solution.R
    if R.is_whole:
        solution.diagnostics(dtype)  # What `precondition` refuses is refused here too.
        return Stack.of(R.backend, solution.panel(R.whole, dtype))
    return replace(R, fetch=lambda rows, cols: solution.panel(R.panel(rows, cols), dtype))
