"""Extrema that a formula's shape shows, such as that of a sum of squares which are all zero."""

from fractions import Fraction
from typing import NamedTuple

from precond_cli.landscape.arithmetic.precise import (
    Precise,
    Scalars,
    Vector,
)
from precond_cli.landscape.arithmetic.primitives import PRIMITIVES, Shape
from precond_cli.landscape.losses.formula_loss import FormulaLoss


class _Local(NamedTuple):
    """A value, and whether nothing nearby is lower, or higher. A constant is both."""

    value: Precise
    lowest: bool
    highest: bool

    def following(self, value: Precise, slope: int) -> "_Local":
        """`value`, which near here is a function of this one with a slope of this sign.

        A slope of 0 stands for one whose sign is not known.
        """
        if self.lowest and self.highest:
            return _Local(value, lowest=True, highest=True)
        if slope > 0:
            return _Local(value, lowest=self.lowest, highest=self.highest)
        if slope < 0:
            return _Local(value, lowest=self.highest, highest=self.lowest)
        return _Local(value, lowest=False, highest=False)

    @property
    def sign_nearby(self) -> int:
        """The sign that it has close by, wherever it is not zero. 0 if that is not known."""
        if self.value:
            return self.value.sign
        if self.lowest == self.highest:
            return 0
        return 1 if self.lowest else -1

    def __add__(self, other: "_Local") -> "_Local":  # type: ignore[override]
        return _both(self.value + other.value, self, other)

    def __mul__(self, other: "_Local") -> "_Local":  # type: ignore[override]
        product = self.value * other.value
        # Beside a zero factor, only the other's sign matters.
        if not other.value:
            return other.following(product, self.sign_nearby)
        if not self.value:
            return self.following(product, other.sign_nearby)
        through_self = self.following(product, other.value.sign)
        through_other = other.following(product, self.value.sign)
        return _both(product, through_self, through_other)

    def __pow__(self, exponent: Fraction) -> "_Local":
        value = self.value**exponent
        if self.value:  # The slope of uᵖ is p·uᵖ/u.
            exponent_sign = 1 if exponent > 0 else -1
            return self.following(value, exponent_sign * value.sign * self.value.sign)
        if exponent % 2 == 0:
            return _Local(value, lowest=True, highest=False)
        return self.following(value, slope=1)

    def apply(self, function: str) -> "_Local":
        f = PRIMITIVES[function]
        value = self.value.apply(function)
        side = self.value.sign
        if (f.shape is Shape.VALLEY and side == 0) or (f.shape is Shape.RAMP and side <= 0):
            return _Local(value, lowest=True, highest=False)
        peaks_at_zero = f.shape is Shape.PEAK or (f.shape is Shape.WAVE and f.crest == 0)
        if peaks_at_zero and side == 0:
            return _Local(value, lowest=False, highest=True)
        slopes = {Shape.RISING: 1, Shape.RAMP: 1, Shape.VALLEY: side, Shape.PEAK: -side}
        return self.following(value, slopes.get(f.shape, 0))


def _both(value: Precise, a: _Local, b: _Local) -> _Local:
    """`value`, which rises with a and with b."""
    return _Local(value, lowest=a.lowest and b.lowest, highest=a.highest and b.highest)


class _Shapes(Scalars):
    def lift(self, value: Precise) -> _Local:
        return _Local(value, lowest=True, highest=True)


def evident_extremum(loss: FormulaLoss, x: Vector) -> int:
    """1 for an evident minimum, −1 for a maximum, and 0 where the shape shows neither."""
    if loss.columns:
        return 0
    variables = [_Local(value, lowest=False, highest=False) for value in x]
    [local] = loss.value_program.run(_Shapes(columns=()), variables)
    if local.lowest:
        return 1
    return -1 if local.highest else 0
