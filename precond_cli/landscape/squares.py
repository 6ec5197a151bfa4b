"""Extrema that the formula's shape proves, such as a sum of squares where they all vanish."""

from fractions import Fraction
from typing import NamedTuple

from precond_cli.landscape.loss import FormulaLoss
from precond_cli.landscape.precise import Precise, Scalars, Vector

_INCREASING = {"exp", "log", "sinh", "tanh", "sigmoid", "softplus", "atan", "asin", "erf"}
_AT_ZERO = {"cosh": 1, "cos": -1, "sech": -1}


class _Local(NamedTuple):
    """A value, and whether nothing nearby is lower, or higher. A constant is both."""

    value: Precise
    lowest: bool
    highest: bool

    def following(self, value: Precise, slope: int) -> "_Local":
        """`value`, which near here is a function of this one with a slope of this sign."""
        if self.lowest and self.highest:
            return _Local(value, True, True)
        lowest, highest = (self.lowest, self.highest)[:: slope or 1]
        return _Local(value, bool(slope) and lowest, bool(slope) and highest)

    def __add__(self, other: "_Local") -> "_Local":  # type: ignore[override]
        both_low, both_high = self.lowest and other.lowest, self.highest and other.highest
        return _Local(self.value + other.value, both_low, both_high)

    def __mul__(self, other: "_Local") -> "_Local":  # type: ignore[override]
        product = self.value * other.value
        if not other.value:
            self, other = other, self
        if not self.value:  # The other factor only lends its sign.
            return self.following(product, other.value.sign or other.lowest - other.highest)
        a, b = self.following(product, other.value.sign), other.following(product, self.value.sign)
        return _Local(product, a.lowest and b.lowest, a.highest and b.highest)

    def __pow__(self, exponent: Fraction) -> "_Local":
        value = self.value**exponent
        if not self.value:
            return _Local(value, True, False) if exponent % 2 == 0 else self.following(value, 1)
        return self.following(value, value.sign * self.value.sign * (1 if exponent > 0 else -1))

    def apply(self, function: str) -> "_Local":
        value = self.value.apply(function)
        if function in _AT_ZERO and not self.value:
            return _Local(value, _AT_ZERO[function] > 0, _AT_ZERO[function] < 0)
        if function in ("abs", "relu") and not value:
            return _Local(value, True, False)
        bent = function in ("abs", "relu", "cosh")
        return self.following(value, self.value.sign if bent else int(function in _INCREASING))


class _Shapes(Scalars):
    def lift(self, value: Precise) -> _Local:
        return _Local(value, True, True)


def evident_extremum(loss: FormulaLoss, x: Vector) -> int:
    """1 for an evident minimum, −1 for a maximum, and 0 where the shape shows neither."""
    if loss.columns:
        return 0
    local = loss.value_program.run(_Shapes(()), [_Local(value, False, False) for value in x])[0]
    return 1 if local.lowest else -int(local.highest)
