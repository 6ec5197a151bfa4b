"""The settings that decide what is computed from a matrix."""

import math
from dataclasses import dataclass
from typing import Any

from precond_cli.backends.formulas import TRACE_FLOOR as TRACE_FLOOR
from precond_cli.errors import InputError, parameter

DEFAULT_ALPHA = 0.1
NEGLIGIBLE_TRACE = 1e-290  # Near underflow. Here, as at zero, a rescaled P is R.


@dataclass(frozen=True)
class Method:
    """Exactly one of `alpha` and `lam` is set, once an instance is made."""

    alpha: float | None = None
    lam: float | None = None
    rescale: bool = False
    per_row_lambda: bool = False
    precision: str = "double"
    eigs: bool = False

    def __post_init__(self) -> None:
        if self.alpha is not None and self.lam is not None:
            raise InputError(f"{parameter('alpha')} and {parameter('lam')} cannot both be given")
        if self.alpha is None and self.lam is None:
            object.__setattr__(self, "alpha", DEFAULT_ALPHA)
        for name in ("alpha", "lam"):  # An int or a NumPy scalar would change the arithmetic.
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, float(value))
        require_positive("alpha", self.alpha)
        require_positive("lam", self.lam)
        if self.per_row_lambda and self.lam is not None:
            per_row, fixed = parameter("per_row_lambda"), parameter("lam")
            raise InputError(f"{per_row} derives each λ from α, so it excludes {fixed}")
        if self.precision not in ("double", "single"):
            cause = f"{parameter('precision')} must be double or single, not {self.precision!r}"
            raise InputError(cause)

    @property
    def tries_single(self) -> bool:
        return self.precision == "single" and not self.decomposes

    @property
    def negligible_trace(self) -> float:
        """Under this, R is nothing beside λ, and a rescaled P is R."""
        return NEGLIGIBLE_TRACE if self.lam is None else min(NEGLIGIBLE_TRACE, 1e-9 * self.lam)

    @property
    def decomposes(self) -> bool:
        """Whether it takes an eigendecomposition."""
        return self.eigs or self.per_row_lambda


def given_over_recorded(recorded: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A result's settings, as the user has changed them. Either of α and λ replaces both."""
    if "alpha" in given or "lam" in given:
        recorded = recorded | {"alpha": None, "lam": None}
    return recorded | given


def require_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise InputError(f"{parameter(name)} must be positive and finite, not {value:g}")
