"""Programs over intervals, rounded outward, for many boxes at once.

An interval holds every value that the expression takes where it is defined in the box. Its ends
may be infinite, and are never NaN.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple, assert_never

import numpy as np

from precond_cli.landscape.arithmetic.floats import (
    EPSILON,
    FloatArray,
    as_variables,
    batches,
    row_count,
    to_float,
)
from precond_cli.landscape.arithmetic.graph import Program
from precond_cli.landscape.arithmetic.primitives import PRIMITIVES, Domain, Primitive, Shape

# NumPy's elementary functions are within 4 units in the last place, and ours compose a few.
_LIBRARY_ERROR = 16 * EPSILON
# The rounding of a fractional exponent is magnified by |log of the result|, which is under 745.
_ROOT_ERROR = 800 * EPSILON
_UNDERFLOW = 1e-320


class Interval(NamedTuple):
    """Its ends are numbers or arrays. A box is an interval with one entry for each variable."""

    low: Any
    high: Any

    @property
    def middle(self) -> Any:
        return 0.5 * self.low + 0.5 * self.high

    @property
    def radius(self) -> Any:
        """Around `middle`, rounded up."""
        middle = self.middle
        return np.nextafter(np.maximum(self.high - middle, middle - self.low), np.inf)

    def holds_zero(self) -> Any:
        return ~((self.low > 0) | (self.high < 0))

    def holds(self, points: FloatArray, slack: float = 0) -> Any:
        """Which points lie in this box, once it has grown by a share of its sides."""
        margin = slack * (self.high - self.low)
        return ((points >= self.low - margin) & (points <= self.high + margin)).all(axis=1)

    def pick(self, which: Any) -> "Interval":
        """Both ends, indexed by `which`."""
        return Interval(self.low[which], self.high[which])

    def reshape(self, *shape: int) -> "Interval":
        return Interval(self.low.reshape(shape), self.high.reshape(shape))


def join(parts: Sequence[Interval]) -> Interval:
    lows = [part.low for part in parts]
    highs = [part.high for part in parts]
    return Interval(np.concatenate(lows), np.concatenate(highs))


def outward(low: Any, high: Any) -> Interval:
    """Each end moved to the next float, which covers one correctly rounded operation."""
    return Interval(np.nextafter(low, -np.inf), np.nextafter(high, np.inf))


def _widened(low: Any, high: Any, error: Any = _LIBRARY_ERROR) -> Interval:
    """Each end moved outward by a relative error, whatever its sign."""
    return outward(
        np.minimum(low * (1 - error), low * (1 + error)) - _UNDERFLOW,
        np.maximum(high * (1 - error), high * (1 + error)) + _UNDERFLOW,
    )


def _magnitude(a: Interval) -> Interval:
    """The range of |a|."""
    return Interval(np.maximum(np.maximum(a.low, -a.high), 0), np.maximum(-a.low, a.high))


def _reciprocal(a: Interval) -> Interval:
    straddles = (a.low < 0) & (a.high > 0)
    low = np.where(straddles | (a.high == 0), -np.inf, np.divide(1.0, a.high))
    high = np.where(straddles | (a.low == 0), np.inf, np.divide(1.0, a.low))
    return outward(low, high)


def _wave(function: Primitive, a: Interval) -> Interval:
    """The range of sin or cos: between its values at the ends, unless it turns in between."""
    # The ends in turns, counted from a crest. Crests are at whole numbers, and troughs at halves.
    slack = 8 * EPSILON * (1 + _magnitude(a).high)
    first = a.low / math.tau - function.crest - slack
    last = a.high / math.tau - function.crest + slack
    has_no_trough = np.floor(last - 0.5) < first - 0.5
    has_no_crest = np.floor(last) < first
    ends = function.numpy(a.low), function.numpy(a.high)
    low, high = _widened(np.minimum(*ends), np.maximum(*ends))
    return Interval(np.where(has_no_trough, low, -1.0), np.where(has_no_crest, high, 1.0))


class Intervals:
    def __init__(self, columns: Sequence[FloatArray]) -> None:
        self._columns = columns

    def constant(self, value: Fraction) -> Interval:
        near = to_float(value)
        is_exact = math.isfinite(near) and near.as_integer_ratio() == value.as_integer_ratio()
        return Interval(near, near) if is_exact else outward(near, near)

    def pi(self) -> Interval:
        return outward(math.pi, math.pi)

    def column(self, index: int) -> Interval:
        return Interval(self._columns[index], self._columns[index])

    def add(self, a: Interval, b: Interval) -> Interval:
        return outward(a.low + b.low, a.high + b.high)

    def multiply(self, a: Interval, b: Interval) -> Interval:
        is_exact_constant = a.low is a.high and isinstance(a.low, float)
        if is_exact_constant and a.low > 0:
            return outward(a.low * b.low, a.low * b.high)
        if is_exact_constant and a.low < 0:
            return outward(a.low * b.high, a.low * b.low)
        by_low = a.low * b.low, a.low * b.high
        by_high = a.high * b.low, a.high * b.high
        # 0·∞ is NaN, which fmin and fmax pass over. If all four are NaN, the ends become infinite.
        low = np.fmin(np.fmin(*by_low), np.fmin(*by_high))
        high = np.fmax(np.fmax(*by_low), np.fmax(*by_high))
        return outward(np.fmax(low, -np.inf), np.fmin(high, np.inf))

    def power(self, a: Interval, exponent: Fraction) -> Interval:
        if exponent < 0:
            return _reciprocal(a if exponent == -1 else self.power(a, -exponent))
        real = to_float(exponent)
        if exponent.denominator != 1:  # Defined only from zero up.
            low, high = (np.power(np.maximum(end, 0), real) for end in a)
            result = _widened(low, high, _ROOT_ERROR)
        elif exponent.numerator % 2 == 1:
            low, high = (np.copysign(np.power(abs(end), real), end) for end in a)
            return _widened(low, high)
        elif exponent == 2:
            size = _magnitude(a)
            result = outward(np.square(size.low), np.square(size.high))
        else:
            size = _magnitude(a)
            result = _widened(np.power(size.low, real), np.power(size.high, real))
        return Interval(np.maximum(result.low, 0), result.high)

    def apply(self, function: str, a: Interval) -> Interval:
        f = PRIMITIVES[function]
        if f.domain is not Domain.ALL:
            least, most = f.domain.value
            a = Interval(np.clip(a.low, least, most), np.clip(a.high, least, most))
        match f.shape:
            case Shape.WAVE:
                return _wave(f, a)
            case Shape.JUMP:  # At the jump, anything between the two sides.
                return Interval(np.where(a.low > 0, 1.0, 0.0), np.where(a.high >= 0, 1.0, 0.0))
            case Shape.RISING | Shape.RAMP:
                lowest_at, highest_at = a
            case Shape.VALLEY:
                lowest_at, highest_at = _magnitude(a)
            case Shape.PEAK:
                highest_at, lowest_at = _magnitude(a)
            case _:
                assert_never(f.shape)
        low, high = f.numpy(lowest_at), f.numpy(highest_at)
        if f.has_kink:  # Floats compute it exactly.
            return Interval(low, high)
        low, high = _widened(low, high)
        lower_bound, _ = f.between
        if lower_bound == 0:
            low = np.maximum(low, 0)
        return Interval(low, high)

    def mean(self, a: Interval) -> Interval:
        def bound(end: FloatArray, side: float) -> Any:
            """The mean of one end, moved to this side by the most that rounding could move it."""
            error = (end.shape[-1] + 2) * EPSILON * abs(end).mean(axis=-1, keepdims=True)
            total = end.mean(axis=-1, keepdims=True) + side * error
            return np.where(np.isfinite(total), total, side * np.inf)

        return outward(bound(a.low, side=-1), bound(a.high, side=1))


def enclose(program: Program, boxes: Interval, columns: Sequence[FloatArray] = ()) -> Interval:
    """The outputs over each box: (boxes, variables) to (boxes, outputs)."""
    low, high = np.empty((2, len(boxes.low), len(program.outputs)))
    with np.errstate(all="ignore"):
        for part in batches(len(low), row_count(columns)):
            # In Fortran order, the values of each variable lie side by side.
            lows, highs = (as_variables(np.asfortranarray(end[part])) for end in boxes)
            variables = list(map(Interval, lows, highs))
            values = program.run(Intervals(columns), variables)
            for i in program.distinct:
                low[part, i : i + 1], high[part, i : i + 1] = values[i]
    return Interval(low.take(program.sources, axis=1), high.take(program.sources, axis=1))
