"""The settings that decide what is computed from a matrix."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from precond_cli.backends.formulas import TRACE_FLOOR as TRACE_FLOOR
from precond_cli.errors import InputError, parameter

DEFAULT_ALPHA = 0.1
NEGLIGIBLE_TRACE = 1e-290  # Near underflow. Here, as at zero, a rescaled P is R.


@dataclass(frozen=True)
class Method:
    """Exactly one of `alpha` and `lam` is set, once an instance is made.

    The runner, the API and the reports ask the properties below, and name no variant themselves.
    """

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
            value = getattr(self, name)
            if value is not None:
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

    @property
    def has_lambda_for_each_row(self) -> bool:
        """Otherwise there is one for each matrix."""
        return self.per_row_lambda

    @property
    def definition(self) -> "Method":
        """The part that defines P, without the settings for how it is computed or reported."""
        return replace(self, precision="double", eigs=False)

    @property
    def words_for_lambda(self) -> list[str]:
        """What a report says of λ, after the value of α or of λ."""
        return ["per row"] if self.per_row_lambda else []

    @property
    def words(self) -> list[str]:
        """The same for the whole definition."""
        words = self.words_for_lambda
        if self.rescale:
            words.append("rescaled")
        return words

    @property
    def flags(self) -> str:
        """The options that give this definition."""
        flags = [f"--alpha {self.alpha:.7g}" if self.alpha else f"--lambda {self.lam:.7g}"]
        if self.rescale:
            flags.append("--rescale")
        if self.per_row_lambda:
            flags.append("--per-row-lambda")
        return " ".join(flags)


@lru_cache(maxsize=64)
def result_dtype(stored: str | np.dtype[Any]) -> np.dtype[np.floating]:
    """The type of P, from that of R or its name: float64 if R is at least that, else float32."""
    name = stored if isinstance(stored, str) else stored.name
    is_double = name.startswith(("float64", "float128"))
    return np.dtype(np.float64 if is_double else np.float32)


def given_over_recorded(recorded: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A result's settings, as the user has changed them. Either of α and λ replaces both."""
    if "alpha" in given or "lam" in given:
        recorded = recorded | {"alpha": None, "lam": None}
    return recorded | given


def require_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise InputError(f"{parameter(name)} must be positive and finite, not {value:g}")
