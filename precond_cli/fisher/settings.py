"""Everything that decides a result."""

import math
from dataclasses import dataclass

from precond_cli.errors import InputError

DEFAULT_ALPHA = 0.1
TRACE_FLOOR = 1e-20  # Kaldi's: it keeps λ positive for a matrix of zeros.
NEGLIGIBLE_TRACE = 1e-290  # Near underflow. Here, as at zero, a rescaled P is R.


@dataclass(frozen=True)
class Settings:
    """Exactly one of `alpha` and `lam` is set, once an instance is made."""

    alpha: float | None = None
    lam: float | None = None
    rescale: bool = False
    per_row_lambda: bool = False
    precision: str = "double"
    eigs: bool = False
    flatten: bool = False
    batch_size: int | None = None
    mask: str | None = None
    append_ones: bool = False
    transpose: bool = False

    def __post_init__(self) -> None:
        if self.alpha is not None and self.lam is not None:
            raise InputError("--alpha and --lambda cannot both be given")
        if self.alpha is None and self.lam is None:
            object.__setattr__(self, "alpha", DEFAULT_ALPHA)
        for name in ("alpha", "lam"):  # An int or a NumPy scalar would change the arithmetic.
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, float(value))
        require_positive("--alpha", self.alpha)
        require_positive("--lambda", self.lam)
        if self.batch_size is not None and not 0 < self.batch_size < 2**63:
            raise InputError(f"--batch-size must be from 1 to 2⁶³ − 1, not {self.batch_size}")
        if self.per_row_lambda and self.lam is not None:
            raise InputError("--per-row-lambda derives each λ from α, so it excludes --lambda")
        if self.precision not in ("double", "single"):
            raise InputError(f"--precision must be double or single, not {self.precision!r}")


def require_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise InputError(f"{name} must be positive and finite, not {value:g}")
