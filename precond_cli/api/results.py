"""What the functions give."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from numpy.typing import NDArray

if TYPE_CHECKING:
    from precond_cli.fisher.verify.explain import Explanation

ArrayOrTensor: TypeAlias = Any  # Of the kind that the caller gave: NumPy's, CuPy's or PyTorch's.


@dataclass(frozen=True)
class Preconditioned:
    """For R of shape (…, N, D): `gamma` and `beta` are (…, N), and `lam` and `scale` are (…).

    If each row has its own λ, `lam` is (…, N). With `eigs`, `eigenvalues` is (…, min(N, D)).
    """

    P: ArrayOrTensor
    gamma: ArrayOrTensor
    beta: ArrayOrTensor
    lam: ArrayOrTensor
    scale: ArrayOrTensor
    eigenvalues: ArrayOrTensor | None = None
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

    delta: ArrayOrTensor
    factor: ArrayOrTensor  # By which `max_change` has shortened it.
    change: ArrayOrTensor  # lr Σ ‖a_n‖ ‖b_n‖, before the limit.
    angle: ArrayOrTensor  # To the plain gradient, in degrees. NaN where that is zero.
    input_lambda: ArrayOrTensor
    gradient_lambda: ArrayOrTensor


@dataclass(frozen=True)
class Sweep:
    """The arrays are (…, values of α). `beta` has a last axis: least, median and greatest."""

    alphas: tuple[float, ...]
    lam: ArrayOrTensor
    condition: ArrayOrTensor
    effective_rank: ArrayOrTensor
    beta: ArrayOrTensor
    angle: ArrayOrTensor  # Between P and R, in degrees.
