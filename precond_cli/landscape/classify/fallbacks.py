"""Where Taylor terms do not decide: the formula's shape, and a search of a small cube."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from precond_cli.landscape.arithmetic.floats import Array
from precond_cli.landscape.arithmetic.precise import (
    ZERO,
    Elimination,
    Precise,
    Scalars,
    Vector,
    compute,
    exact,
    floats,
    largest,
)
from precond_cli.landscape.arithmetic.primitives import PRIMITIVES, Shape
from precond_cli.landscape.budget import Budget
from precond_cli.landscape.losses.loss import FormulaLoss
from precond_cli.landscape.search.polish import Polisher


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
        if not self.value:  # Beside a zero factor, only the other's sign matters.
            return self.following(product, other.value.sign or other.lowest - other.highest)
        a, b = self.following(product, other.value.sign), other.following(product, self.value.sign)
        return _Local(product, a.lowest and b.lowest, a.highest and b.highest)

    def __pow__(self, exponent: Fraction) -> "_Local":
        value = self.value**exponent
        if not self.value:
            return _Local(value, True, False) if exponent % 2 == 0 else self.following(value, 1)
        return self.following(value, value.sign * self.value.sign * (1 if exponent > 0 else -1))

    def apply(self, function: str) -> "_Local":
        f, value, side = PRIMITIVES[function], self.value.apply(function), self.value.sign
        if (f.shape is Shape.VALLEY and not side) or (f.shape is Shape.RAMP and side <= 0):
            return _Local(value, True, False)
        if not side and (f.shape is Shape.PEAK or (f.shape is Shape.WAVE and not f.crest)):
            return _Local(value, False, True)
        slopes = {Shape.RISING: 1, Shape.RAMP: 1, Shape.VALLEY: side, Shape.PEAK: -side}
        return self.following(value, slopes.get(f.shape, 0))


class _Shapes(Scalars):
    def lift(self, value: Precise) -> _Local:
        return _Local(value, True, True)


def evident_extremum(loss: FormulaLoss, x: Vector) -> int:
    """1 for an evident minimum, −1 for a maximum, and 0 where the shape shows neither."""
    if loss.columns:
        return 0
    local = loss.value_program.run(_Shapes(()), [_Local(value, False, False) for value in x])[0]
    return 1 if local.lowest else -int(local.highest)


_ITERATIONS = 60
_LEVEL_BITS = 800  # A change this far below the first one is a valley that stays level.
# Newton's step covers 1/(m − 1) of the way to the floor of a valley of order m.
# From the top of a ridge between two valleys, it covers almost none of it.
_LONGER = (1, 3, 5, 7, *(8.0**k for k in range(2, 60)))
_SHORTER = (0.5, 0.125, 2**-6, 2**-12, 2**-24)


class Cubes:
    """Looks for points where `sign`·(L − L(x)) is negative."""

    def __init__(self, loss: FormulaLoss, x: Vector, sign: int, budget: Budget) -> None:
        self._loss, self._sign, self._budget = loss, Precise.of(sign), budget
        self._slopes = Polisher(loss.slopes, budget)
        self._centre = [value.known_to() for value in x]
        self._base = compute(loss.value_program, self._centre, loss.columns)[0]

    def lower_point(self, radius: float) -> Array | None:
        """The displacement to one on the cube's surface. Meaningless if the budget runs out."""
        size, rng = len(self._centre), np.random.default_rng(0)
        for attempt in range(3 if size > 1 else 1):
            for face in range(2 * size):
                start = rng.uniform(-1, 1, size) * (0.05 if attempt == 0 else 1)
                start[face // 2] = (-1) ** face
                if found := self._descend(exact(start * radius), face // 2, radius):
                    return floats(found)
        return None

    def _place(self, offset: Vector) -> Vector:
        return [(a + b).known_to() for a, b in zip(self._centre, offset, strict=True)]

    def _height(self, offset: Vector) -> Precise:
        self._budget.spend_precise(self._loss.value_program.effort(self._loss.columns))
        value = compute(self._loss.value_program, self._place(offset), self._loss.columns)[0]
        return self._sign * (value - self._base)

    def _descend(self, offset: Vector, fixed: int, radius: float) -> Vector | None:
        height = self._height(offset)
        level = height.size - _LEVEL_BITS
        for _ in range(_ITERATIONS):
            if height.size <= level or self._budget.exhausted:
                return None
            if height.sign < 0:
                return offset
            before = height
            for direction in self._directions(offset, fixed, radius):
                offset, height = self._search_line(offset, height, direction, radius)
                if height is not before:
                    break
            if (before - height).size < before.size - 12:
                return None
        return None

    def _directions(self, offset: Vector, fixed: int, radius: float) -> list[Vector]:
        """Newton's step turned downhill, then the steepest descent, both within the face."""
        g, H = self._slopes.linearize(self._place(offset))
        g[fixed] = ZERO
        H = [[ZERO if fixed in (i, j) else v for j, v in enumerate(row)] for i, row in enumerate(H)]
        directions = []
        # The second leaves out directions so flat that they would carry the step off the face.
        for floor in (-np.inf, largest(g) - np.log2(radius)):
            step = Elimination(H, floor).solve(g)
            turn = self._sign * sum((a * b for a, b in zip(step, g, strict=True)), ZERO)
            directions.append([-s if turn.sign > 0 else s for s in step])
        if any(g):
            length = -self._sign * Precise.of(radius / 4) * Precise.of(2) ** -int(largest(g))
            directions.append([length * slope for slope in g])
        return [direction for direction in directions if any(direction)]

    def _search_line(
        self, offset: Vector, height: Precise, direction: Vector, radius: float
    ) -> tuple[Vector, Precise]:
        best, lowest = offset, height
        for stretch in (*_LONGER, *_SHORTER):
            if stretch > 1 and lowest is height:
                continue
            factor = Precise.of(stretch)
            trial = [(a + factor * d).known_to() for a, d in zip(offset, direction, strict=True)]
            inside = abs(floats(trial)).max() <= 1.5 * radius
            if inside and ((value := self._height(trial)) - lowest).sign < 0:
                best, lowest = trial, value
            elif lowest is not height:
                break
        return best, lowest
