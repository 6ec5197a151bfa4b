"""Numbers of 1280 bits that know roughly how many of those bits are right.

Each carries the binary exponent of its error. A result that is no larger than its error becomes
an exact zero, so "is this zero?" needs no threshold and no scale: 1e-200 is not zero, and
sin(π) is. The precision is this high because a root of multiplicity m keeps only 1/m of it.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import mpmath
import numpy as np
from mpmath import libmp

from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.arithmetic.graph import Program
from precond_cli.landscape.arithmetic.primitives import PRIMITIVES, Domain, Growth, Shape

BITS = 1280
_MARGIN_BITS = 24  # Errors are tracked by their largest part, so sums of many exceed the record.
_MAX_ARGUMENT_BITS = 48  # Functions other than log refuse an argument over 2⁴⁸.
_NEAREST = libmp.round_nearest

mp = mpmath.MPContext()
mp.prec = BITS


class Undefined(ArithmeticError):
    """A pole, a point outside a function's domain, or an absurdly large number."""


class Precise:
    """`raw` is mpmath's number. It is under 2**`size`, and off by about 2**`error`."""

    __slots__ = ("error", "raw", "size")

    def __init__(self, raw: Any, error: float = -math.inf) -> None:
        _, mantissa, exponent, bit_count = raw
        size = exponent + bit_count
        if not mantissa or size < error + _MARGIN_BITS:
            self.raw = libmp.fzero
            self.size = self.error = -math.inf
        else:
            self.raw = raw
            self.size = size
            self.error = max(error, size - BITS)

    @staticmethod
    def of(value: Fraction | float) -> "Precise":
        numerator, denominator = value.as_integer_ratio()
        return Precise(libmp.from_rational(numerator, denominator, BITS, _NEAREST))

    def known_to(self, error: float) -> "Precise":
        """The same number with another error."""
        return Precise(self.raw, error)

    def as_exact(self) -> "Precise":
        """The same number, with all its bits taken as right."""
        return Precise(self.raw)

    @property
    def sign(self) -> int:
        is_negative, mantissa, _, _ = self.raw
        if not mantissa:
            return 0
        return -1 if is_negative else 1

    def __bool__(self) -> bool:
        _, mantissa, _, _ = self.raw
        return bool(mantissa)

    def __float__(self) -> float:
        return float(libmp.to_float(self.raw, rnd=_NEAREST))

    def __neg__(self) -> "Precise":
        return Precise(libmp.mpf_neg(self.raw), self.error)

    def __add__(self, other: "Precise") -> "Precise":
        error = max(self.error, other.error)
        return Precise(libmp.mpf_add(self.raw, other.raw, BITS, _NEAREST), error)

    def __sub__(self, other: "Precise") -> "Precise":
        error = max(self.error, other.error)
        return Precise(libmp.mpf_sub(self.raw, other.raw, BITS, _NEAREST), error)

    def __mul__(self, other: "Precise") -> "Precise":
        error = max(self.error + other.size, other.error + self.size) - 1
        return Precise(libmp.mpf_mul(self.raw, other.raw, BITS, _NEAREST), error)

    def __truediv__(self, other: "Precise") -> "Precise":
        return self * other**-1

    def __pow__(self, exponent: Fraction | int) -> "Precise":
        if not self:
            if exponent < 0:
                raise Undefined
            return self
        if exponent.denominator == 1:
            raw = libmp.mpf_pow_int(self.raw, int(exponent), BITS, _NEAREST)
        elif self.sign < 0:
            raise Undefined
        else:
            raw = libmp.mpf_pow(self.raw, Precise.of(exponent).raw, BITS, _NEAREST)
        # A power has about the relative error of its base.
        _, _, raw_exponent, bit_count = raw
        return Precise(raw, raw_exponent + bit_count + self.error - self.size)

    def apply(self, function: str) -> "Precise":
        f = PRIMITIVES[function]
        u = mp.make_mpf(self.raw)
        if f.has_kink:  # Its slope is 0 or ±1.
            error = -math.inf if f.shape is Shape.JUMP else self.error
            return Precise(f.mpmath(mp, u)._mpf_, error)
        if f.domain is Domain.UNIT and (ONE - self * self).sign < 0:
            raise Undefined
        if f.domain is Domain.POSITIVE and self.sign <= 0:
            raise Undefined
        if f.growth is not Growth.RECIPROCAL and self.size > _MAX_ARGUMENT_BITS:
            raise Undefined
        value = mp.re(f.mpmath(mp, u))
        return Precise(value._mpf_, self.error + _slope_bits(f.growth, u, value))


ZERO = Precise.of(0)
ONE = Precise.of(1)
Vector = list[Precise]
Matrix = list[Vector]


def _slope_bits(growth: Growth, u: Any, value: Any) -> float:
    """An upper estimate of log₂|f′(u)|."""
    match growth:
        case Growth.RECIPROCAL:
            return -float(mp.mag(u))
        case Growth.VANISHING:
            return -abs(float(u)) * math.log2(math.e)
        case Growth.VALUE:
            return float(mp.mag(value))
        case Growth.VALUE_OR_ONE:
            return max(0.0, float(mp.mag(value)))


def floats(values: Sequence[Any]) -> FloatArray:
    """A vector or a matrix, rounded to floats."""
    return np.array(values, dtype=object).astype(float)


def exact(values: Sequence[float] | FloatArray) -> Vector:
    """Floats as a vector, with no error."""
    return [Precise.of(float(value)) for value in values]


def top_exponent(values: Sequence[Precise]) -> float:
    """The binary exponent of the largest; −∞ if all are zero."""
    return max((value.size for value in values), default=-math.inf)


def dot(a: Vector, b: Vector) -> Precise:
    return sum((p * q for p, q in zip(a, b, strict=True)), ZERO)


class Scalars:
    """The algebra of a scalar class with operators. Data rows are arrays of such objects."""

    def __init__(self, columns: Sequence[FloatArray]) -> None:
        self._columns = columns

    def constant(self, value: Fraction) -> Any:
        return self.lift(Precise.of(value))

    def lift(self, value: Precise) -> Any:
        """A number as a value of this algebra."""
        return value

    def pi(self) -> Any:
        return self.lift(Precise((+mp.pi)._mpf_))  # The plus works out the constant's digits.

    def column(self, index: int) -> Any:
        return np.array([self.lift(value) for value in exact(self._columns[index])], dtype=object)

    # An array goes on the left, where NumPy applies the operator to each of its items.
    def add(self, a: Any, b: Any) -> Any:
        return b + a if isinstance(b, np.ndarray) else a + b

    def multiply(self, a: Any, b: Any) -> Any:
        return b * a if isinstance(b, np.ndarray) else a * b

    def power(self, a: Any, exponent: Fraction) -> Any:
        return a**exponent

    def apply(self, function: str, a: Any) -> Any:
        if isinstance(a, np.ndarray):
            return np.array([item.apply(function) for item in a], dtype=object)
        return a.apply(function)

    def mean(self, a: Any) -> Any:
        return a.sum() * self.constant(Fraction(1, len(a)))


def evaluate_precisely(
    program: Program, point: Vector, columns: Sequence[FloatArray] = ()
) -> Vector:
    """The outputs at one point. Raises Undefined where they have no value."""
    return program.run(Scalars(columns), point)
