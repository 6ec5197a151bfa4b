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
    Array,
    batches,
    row_count,
    to_float,
)
from precond_cli.landscape.arithmetic.primitives import PRIMITIVES, Domain, Primitive, Shape
from precond_cli.landscape.formula.graph import Program

# NumPy's elementary functions are within 4 units in the last place, and ours compose a few.
_LIBRARY_ERROR = 16 * EPSILON
_UNDERFLOW = 1e-320


class Interval(NamedTuple):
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

    def holds(self, points: Array, slack: float = 0) -> Any:
        """Which points lie in this box, once it has grown by a share of its sides."""
        margin = slack * (self.high - self.low)
        return ((points >= self.low - margin) & (points <= self.high + margin)).all(axis=1)

    def pick(self, which: Any) -> "Interval":
        return Interval(self.low[which], self.high[which])

    def reshape(self, *shape: int) -> "Interval":
        return Interval(self.low.reshape(shape), self.high.reshape(shape))


def join(parts: Sequence[Interval]) -> Interval:
    return Interval(*map(np.concatenate, zip(*parts, strict=True)))


def outward(low: Any, high: Any) -> Interval:
    return Interval(np.nextafter(low, -np.inf), np.nextafter(high, np.inf))


def _widened(low: Any, high: Any, error: Any = _LIBRARY_ERROR) -> Interval:
    return outward(
        np.minimum(low * (1 - error), low * (1 + error)) - _UNDERFLOW,
        np.maximum(high * (1 - error), high * (1 + error)) + _UNDERFLOW,
    )


def _magnitude(a: Interval) -> Interval:
    return Interval(np.maximum(np.maximum(a.low, -a.high), 0), np.maximum(-a.low, a.high))


def _reciprocal(a: Interval) -> Interval:
    straddles = (a.low < 0) & (a.high > 0)
    low = np.where(straddles | (a.high == 0), -np.inf, np.divide(1.0, a.high))
    return outward(low, np.where(straddles | (a.low == 0), np.inf, np.divide(1.0, a.low)))


def _wave(function: Primitive, a: Interval) -> Interval:
    crest = function.crest
    slack = 8 * EPSILON * (1 + _magnitude(a).high)
    first, last = a.low / math.tau - crest - slack, a.high / math.tau - crest + slack
    ends = function.numpy(a.low), function.numpy(a.high)
    low, high = _widened(np.minimum(*ends), np.maximum(*ends))
    return Interval(
        np.where(np.floor(last - 0.5) < first - 0.5, low, -1.0),
        np.where(np.floor(last) < first, high, 1.0),
    )


class Intervals:
    def __init__(self, columns: Sequence[Array]) -> None:
        self._columns = columns

    def constant(self, value: Fraction) -> Interval:
        near = to_float(value)
        exact = math.isfinite(near) and near.as_integer_ratio() == value.as_integer_ratio()
        return Interval(near, near) if exact else outward(near, near)

    def pi(self) -> Interval:
        return outward(math.pi, math.pi)

    def column(self, index: int) -> Interval:
        return Interval(self._columns[index], self._columns[index])

    def add(self, a: Interval, b: Interval) -> Interval:
        return outward(a.low + b.low, a.high + b.high)

    def multiply(self, a: Interval, b: Interval) -> Interval:
        if a.low is a.high and isinstance(a.low, float) and a.low:  # An exact constant.
            ends = a.low * b.low, a.low * b.high
            return outward(*ends) if a.low > 0 else outward(*ends[::-1])
        p, q, r, s = a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high
        # fmin and fmax pass over the NaN of 0·∞; the outer ones catch four of them.
        low = np.fmax(np.fmin(np.fmin(p, q), np.fmin(r, s)), -np.inf)
        return outward(low, np.fmin(np.fmax(np.fmax(p, q), np.fmax(r, s)), np.inf))

    def power(self, a: Interval, exponent: Fraction) -> Interval:
        if exponent < 0:
            return _reciprocal(a if exponent == -1 else self.power(a, -exponent))
        real = to_float(exponent)
        if exponent.denominator != 1:
            # The exponent's own rounding is magnified by |log of the result|, which is under 745.
            ends = (np.power(np.maximum(end, 0), real) for end in a)
            result = _widened(next(ends), next(ends), 800 * EPSILON)
        elif exponent.numerator % 2:
            return _widened(*(np.copysign(np.power(abs(end), real), end) for end in a))
        elif exponent == 2:
            result = outward(*map(np.square, _magnitude(a)))
        else:
            result = _widened(*(np.power(end, real) for end in _magnitude(a)))
        return Interval(np.maximum(result.low, 0), result.high)

    def apply(self, function: str, a: Interval) -> Interval:
        f = PRIMITIVES[function]
        if f.domain is not Domain.ALL:
            a = Interval(*(np.clip(end, *f.domain.value) for end in a))
        match f.shape:
            case Shape.WAVE:
                return _wave(f, a)
            case Shape.JUMP:  # At the jump, anything between the two sides.
                return Interval((a.low > 0) * 1.0, (a.high >= 0) * 1.0)
            case Shape.RISING | Shape.RAMP:
                lowest_at, highest_at = a
            case Shape.VALLEY:
                lowest_at, highest_at = _magnitude(a)
            case Shape.PEAK:
                highest_at, lowest_at = _magnitude(a)
            case _:
                assert_never(f.shape)
        low, high = f.numpy(lowest_at), f.numpy(highest_at)
        if f.has_kink:
            return Interval(low, high)
        low, high = _widened(low, high)
        return Interval(np.maximum(low, 0) if f.between[0] == 0 else low, high)

    def mean(self, a: Interval) -> Interval:
        def bound(end: Array, side: float) -> Any:
            error = (end.shape[-1] + 2) * EPSILON * abs(end).mean(axis=-1, keepdims=True)
            total = end.mean(axis=-1, keepdims=True) + side * error
            return np.where(np.isfinite(total), total, side * np.inf)

        return outward(bound(a.low, -1), bound(a.high, 1))


def enclose(program: Program, boxes: Interval, columns: Sequence[Array] = ()) -> Interval:
    """The outputs over each box: (boxes, variables) to (boxes, outputs)."""
    low, high = np.empty((2, len(boxes.low), len(program.outputs)))
    with np.errstate(all="ignore"):
        for part in batches(len(low), row_count(columns)):
            sides = (np.ascontiguousarray(end[part].T)[:, :, None] for end in boxes)
            variables = list(map(Interval, *sides))
            values = program.run(Intervals(columns), variables)
            for i in program.distinct:
                low[part, i : i + 1], high[part, i : i + 1] = values[i]
    return Interval(low.take(program.sources, axis=1), high.take(program.sources, axis=1))
