"""What is known about a point of a loss."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from precond_cli.landscape.arithmetic.floats import FloatArray


class Kind(StrEnum):
    MINIMUM = "minimum"
    MAXIMUM = "maximum"
    SADDLE = "saddle"
    NOT_CRITICAL = "not-critical"
    NOT_DIFFERENTIABLE = "not-differentiable"
    UNDECIDED = "undecided"


class Basis(StrEnum):
    SECOND_ORDER = "second-order"
    HIGHER_ORDER = "higher-order"
    NUMERICAL = "numerical"


class Classification(NamedTuple):
    kind: Kind
    basis: Basis
    reason: str


NOT_CRITICAL = Classification(Kind.NOT_CRITICAL, Basis.SECOND_ORDER, "the gradient is not zero")
KINK = Classification(
    Kind.NOT_DIFFERENTIABLE, Basis.SECOND_ORDER, "an abs, relu, min, max or root has its kink here"
)
_SINGULAR = Classification(
    Kind.UNDECIDED, Basis.SECOND_ORDER, "an eigenvalue is zero within rounding, and none opposes"
)
ESCAPE_STEPS = tuple(float(f"1e-{digits}") for digits in range(1, 31))


def extremum(sign: int) -> Kind:
    return Kind.MAXIMUM if sign < 0 else Kind.MINIMUM


def along_continuum(positive: int, negative: int) -> Classification:
    """The verdict where a continuum accounts for every zero eigenvalue."""
    across = "up" if positive else "down"
    reason = f"the loss is level along the continuum and curves {across} across it"
    if not positive + negative:
        reason = "the loss is constant nearby"
    return Classification(extremum(positive - negative), Basis.NUMERICAL, reason)


def by_shape(sign: int, continuum: int) -> Classification:
    """The verdict on an extremum that the formula's shape shows."""
    reason = f"no term of the loss can go {'lower' if sign > 0 else 'higher'} nearby"
    return Classification(
        extremum(sign), Basis.NUMERICAL if continuum else Basis.HIGHER_ORDER, reason
    )


def unit(vector: FloatArray) -> FloatArray:
    """Of length 1, without rounding dust, and with its first sizeable entry positive."""
    vector = np.where(abs(vector) < 1e-14 * abs(vector).max(), 0, vector)
    first = vector[abs(vector) > 1e-6 * abs(vector).max()][0]
    return vector / math.copysign(math.hypot(*vector), first) + 0.0


def numbers(values: Iterable[Any]) -> tuple[float, ...]:
    return tuple(float(value) + 0.0 for value in values)  # Adding zero turns -0 into 0.


@dataclass(frozen=True)
class Escape:
    """A step of this length along this unit vector lowers the loss by `drop`."""

    direction: tuple[float, ...]
    step: float | None = None  # None for a dumped Hessian, where there is no loss to try.
    drop: float | None = None


@dataclass(frozen=True)
class Point:
    at: tuple[float, ...] | None  # None for a dumped Hessian, as is the value.
    value: float | None
    kind: Kind
    basis: Basis
    reason: str  # What the verdict rests on, in words.
    gradient: tuple[float, ...] | None = None
    eigenvalues: tuple[float, ...] = ()  # Largest first; 0 where rounding accounts for it.
    degenerate: bool = False
    way_out: Escape | None = None
    continuum: int = 0
    hessian: FloatArray | None = field(default=None, compare=False, repr=False)
    nearby: "Point | None" = None  # The critical point next to one that is not.
    smooth: bool = True  # False at a kink, which has no Hessian.
    exact: tuple[str, ...] | None = None  # `at` as formulas, such as 4/3.
    distance: float | None = None  # For a dumped Hessian: the length of Newton's step.
    too_small: int | None = None  # For a dumped Hessian: how many eigenvalues decide nothing.

    @property
    def classification(self) -> Classification:
        return Classification(self.kind, self.basis, self.reason)

    @property
    def gradient_norm(self) -> float | None:
        return None if self.gradient is None else math.hypot(*self.gradient)

    @property
    def minimum_ratio(self) -> float | None:
        """The share of the eigenvalues that are positive."""
        return self.signs[0] / len(self.eigenvalues) if self.eigenvalues else None

    @property
    def signs(self) -> tuple[int, int]:
        """How many eigenvalues are positive, and how many negative."""
        return sum(v > 0 for v in self.eigenvalues), sum(v < 0 for v in self.eigenvalues)

    @property
    def escape(self) -> tuple[float, ...] | None:
        return self.way_out.direction if self.way_out else None

    @property
    def representable(self) -> bool:
        """False if some figure overflows a float."""
        figures = (self.value or 0, self.gradient_norm or 0, *self.eigenvalues, *(self.at or ()))
        return all(map(math.isfinite, figures))

    def as_json(self) -> dict[str, Any]:
        fields = {
            "at": self.at,
            "value": self.value,
            "gradient_norm": self.gradient_norm,
            "eigenvalues": self.eigenvalues,
            "kind": self.kind.value,
            "degenerate": self.degenerate,
            "basis": self.basis.value,
            "minimum_ratio": self.minimum_ratio,
            "escape": self.escape,
            "escape_step": self.way_out and self.way_out.step,
            "escape_drop": self.way_out and self.way_out.drop,
            "continuum": self.continuum,
            "reason": self.reason,
            "smooth": self.smooth,
            "exact": self.exact,
        }
        return fields | ({"nearby": self.nearby.as_json()} if self.nearby else {})


def second_order(lowest: float, highest: float) -> Classification:
    """The verdict on a critical point by its extreme eigenvalues."""
    if highest > 0 > lowest:
        return Classification(Kind.SADDLE, Basis.SECOND_ORDER, "the eigenvalues have both signs")
    if lowest > 0 or highest < 0:
        sign, word = (1, "positive") if lowest > 0 else (-1, "negative")
        return Classification(extremum(sign), Basis.SECOND_ORDER, f"every eigenvalue is {word}")
    return _SINGULAR


def point_from_spectrum(
    at: Iterable[Any] | None,
    value: float | None,
    gradient: Iterable[Any] | None,
    rising_eigenvalues: Iterable[Any],
    hessian: FloatArray | None,
    *,
    is_critical: bool,
) -> Point:
    """The second-order test. The caller has put 0 for each eigenvalue that it counts as zero.

    Where the signs do not decide, the point is `undecided`, and the caller may look further.
    """
    eigenvalues = numbers(rising_eigenvalues)[::-1]
    found = second_order(eigenvalues[-1], eigenvalues[0]) if is_critical else NOT_CRITICAL
    return Point(
        None if at is None else numbers(at),
        value,
        *found,
        gradient=None if gradient is None else numbers(gradient),
        eigenvalues=eigenvalues,
        degenerate=not all(eigenvalues),
        hessian=hessian,
    )
