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

from precond_cli.landscape.arithmetic.floats import Array
from precond_cli.landscape.arithmetic.primitives import PRIMITIVES, Domain, Growth, Shape
from precond_cli.landscape.formula.graph import Program

BITS = 1280
_MARGIN_BITS = 24  # Errors are tracked by their largest part, so sums of many exceed the record.
_MAX_ARGUMENT_BITS = 48

mp = mpmath.MPContext()
mp.prec = BITS


class Undefined(ArithmeticError):
    """A pole, a point outside a function's domain, or an absurdly large number."""


class Precise:
    __slots__ = ("error", "raw", "size")

    def __init__(self, raw: Any, error: float = -math.inf) -> None:
        size = raw[2] + raw[3]  # A raw mpmath number is (sign, mantissa, exponent, bit count).
        if not raw[1] or size < error + _MARGIN_BITS:
            self.raw, self.size, self.error = libmp.fzero, -math.inf, -math.inf
        else:
            self.raw, self.size, self.error = raw, size, max(error, size - BITS)

    @staticmethod
    def of(value: Fraction | float) -> "Precise":
        return Precise(libmp.from_rational(*value.as_integer_ratio(), BITS, "n"))

    def known_to(self, error: float = -math.inf) -> "Precise":
        """The same number with another error; by default, taken as exact."""
        return Precise(self.raw, error)

    @property
    def sign(self) -> int:
        return (-1 if self.raw[0] else 1) if self else 0

    def __bool__(self) -> bool:
        return bool(self.raw[1])

    def __float__(self) -> float:
        return float(libmp.to_float(self.raw, rnd="n"))

    def __neg__(self) -> "Precise":
        return Precise(libmp.mpf_neg(self.raw), self.error)

    def __add__(self, other: "Precise") -> "Precise":
        return Precise(libmp.mpf_add(self.raw, other.raw, BITS, "n"), max(self.error, other.error))

    def __sub__(self, other: "Precise") -> "Precise":
        return Precise(libmp.mpf_sub(self.raw, other.raw, BITS, "n"), max(self.error, other.error))

    def __mul__(self, other: "Precise") -> "Precise":
        error = max(self.error + other.size, other.error + self.size) - 1
        return Precise(libmp.mpf_mul(self.raw, other.raw, BITS, "n"), error)

    def __truediv__(self, other: "Precise") -> "Precise":
        return self * other**-1

    def __pow__(self, exponent: Fraction | int) -> "Precise":
        if (not self and exponent < 0) or (self.sign < 0 and exponent.denominator != 1):
            raise Undefined
        if not self:
            return self
        if exponent.denominator == 1:
            raw = libmp.mpf_pow_int(self.raw, int(exponent), BITS, "n")
        else:
            raw = libmp.mpf_pow(self.raw, Precise.of(exponent).raw, BITS, "n")
        return Precise(raw, raw[2] + raw[3] + self.error - self.size)

    def apply(self, function: str) -> "Precise":
        f, u = PRIMITIVES[function], mp.make_mpf(self.raw)
        if f.has_kink:
            return Precise(
                f.mpmath(mp, u)._mpf_, -math.inf if f.shape is Shape.JUMP else self.error
            )
        outside = f.domain is Domain.UNIT and (ONE - self * self).sign < 0
        if outside or (f.domain is Domain.POSITIVE and self.sign <= 0):
            raise Undefined
        if f.growth is not Growth.RECIPROCAL and self.size > _MAX_ARGUMENT_BITS:
            raise Undefined
        value = mp.re(f.mpmath(mp, u))
        return Precise(value._mpf_, self.error + _slope_bits(f.growth, u, value))


ZERO, ONE = Precise.of(0), Precise.of(1)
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


def floats(values: Sequence[Any]) -> Array:
    return np.array(values, dtype=object).astype(float)


def exact(values: Sequence[float] | Array) -> Vector:
    return [Precise.of(float(value)) for value in values]


def largest(values: Sequence[Precise]) -> float:
    """The binary exponent of the largest; −∞ if all are zero."""
    return max((value.size for value in values), default=-math.inf)


class Scalars:
    """The algebra of a scalar class with operators. Data rows are arrays of such objects."""

    def __init__(self, columns: Sequence[Array]) -> None:
        self._columns = columns

    def constant(self, value: Fraction) -> Any:
        return self.lift(Precise.of(value))

    def lift(self, value: Precise) -> Any:
        return value

    def pi(self) -> Any:
        return self.lift(Precise((+mp.pi)._mpf_))

    def column(self, index: int) -> Any:
        return np.array([self.lift(value) for value in exact(self._columns[index])], dtype=object)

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


def compute(program: Program, point: Vector, columns: Sequence[Array] = ()) -> Vector:
    return program.run(Scalars(columns), point)


class Elimination:
    """Gaussian elimination at any shape and rank, until what remains is zero or below 2^`floor`."""

    def __init__(self, matrix: Matrix, floor: float = -math.inf) -> None:
        self._work = work = [list(row) for row in matrix]
        self.rows: list[int] = []
        self.columns: list[int] = []
        rows, columns = list(range(len(work))), list(range(len(work[0]) if work else 0))
        self._width = len(columns)
        while rows and columns:
            size, row, column = max((work[i][j].size, i, j) for i in rows for j in columns)
            if size <= floor:
                break
            rows.remove(row)
            columns.remove(column)
            self.rows.append(row)
            self.columns.append(column)
            inverse = work[row][column] ** -1
            for i in rows:
                if factor := work[i][column] * inverse:
                    work[i][column] = factor
                    for j in columns:
                        work[i][j] -= factor * work[row][j]

    @property
    def rank(self) -> int:
        return len(self.rows)

    def solve(self, right: Vector) -> Vector:
        """Solve the pivots' equations for the pivots' unknowns. The other unknowns are zero."""
        pivots = list(zip(self.rows, self.columns, strict=True))
        right, solution = list(right), [ZERO] * self._width
        for k, (row, column) in enumerate(pivots):
            for i in self.rows[k + 1 :]:
                right[i] -= self._work[i][column] * right[row]
        for k, (row, column) in reversed(list(enumerate(pivots))):
            known = sum((self._work[row][j] * solution[j] for j in self.columns[k + 1 :]), ZERO)
            solution[column] = (right[row] - known) / self._work[row][column]
        return solution
