"""What the functions give."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from precond_cli.backends.base import Array

if TYPE_CHECKING:
    from precond_cli.fisher.verify.explain import Explanation


@dataclass(frozen=True)
class Preconditioned:
    """For R of shape (…, N, D): `gamma` and `beta` are (…, N), and `lam` and `scale` are (…).

    With `per_row_lambda`, `lam` is (…, N). With `eigs`, `eigenvalues` is (…, min(N, D)).
    """

    P: Array
    gamma: Array
    beta: Array
    lam: Array
    scale: Array
    eigenvalues: Array | None = None
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)  # For `verify`.


@dataclass(frozen=True)
class Verification:
    """True if P passed. `errors` is on the host, with one value for each row of R."""

    passed: bool
    max_error: float
    worst_row: int
    worst_matrix: tuple[int, ...]
    failed_rows: int
    rtol: float
    method: str
    errors: NDArray[Any]
    explanation: "Explanation | None"  # Of the worst matrix.

    def __bool__(self) -> bool:
        return self.passed


@dataclass(frozen=True)
class Update:
    """`delta` is (…, outputs, inputs + 1) with the bias last, and the rest is (…)."""

    delta: Array
    factor: Array  # By which `max_change` has shortened it.
    change: Array  # lr Σ ‖a_n‖ ‖b_n‖, before the limit.
    angle: Array  # To the plain gradient, in degrees. NaN where that is zero.
    input_lambda: Array
    gradient_lambda: Array


@dataclass(frozen=True)
class Sweep:
    """The arrays are (…, values of α). `beta` has a last axis: least, median and greatest."""

    alphas: tuple[float, ...]
    lam: Array
    condition: Array
    effective_rank: Array
    beta: Array
    angle: Array  # Between P and R, in degrees.
