"""The last resort, where Taylor terms do not decide: a search of a small cube around the point."""

import numpy as np

from precond_cli.landscape.arithmetic.budget import Budget
from precond_cli.landscape.arithmetic.elimination import Elimination
from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.arithmetic.precise import (
    ZERO,
    Precise,
    Vector,
    dot,
    exact,
    floats,
    top_exponent,
)
from precond_cli.landscape.losses.formula_loss import FormulaLoss
from precond_cli.landscape.roots.polish import Polisher

_ATTEMPTS = 3  # On each face.
_ITERATIONS = 60
_LEVEL_BITS = 800  # A change this far below the first one is a valley that stays level.
_PROGRESS_BITS = 12  # A step that gains this much less than the height left is the last.
# Multiples of a step. Newton's covers 1/(m − 1) of the way to the floor of a valley of order m.
# From the top of a ridge between two valleys, it covers almost none of it.
_LONGER = (3, 5, 7, *(8.0**k for k in range(2, 60)))
_SHORTER = (0.5, 0.125, 2**-6, 2**-12, 2**-24)


class Cubes:
    """Looks for points where the height, `sign`·(L − L(x)), is negative. Offsets are from x."""

    def __init__(self, loss: FormulaLoss, x: Vector, sign: int, budget: Budget) -> None:
        self._loss = loss
        self._sign = Precise.of(sign)
        self._budget = budget
        self._slopes = Polisher(loss.slopes, budget)
        self._centre = [value.as_exact() for value in x]
        self._base = loss.precise_value(self._centre)

    def lower_point(self, radius: float) -> FloatArray | None:
        """The displacement to one on the cube's surface. Meaningless if the budget runs out."""
        size = len(self._centre)
        rng = np.random.default_rng(0)
        attempts = _ATTEMPTS if size > 1 else 1  # In one variable, a face is a single point.
        for attempt in range(attempts):
            scatter = 0.05 if attempt == 0 else 1  # First from near the middle of each face.
            for axis in range(size):
                for side in (1, -1):
                    start = rng.uniform(-1, 1, size) * scatter
                    start[axis] = side
                    found = self._descend(exact(start * radius), axis, radius)
                    if found is not None:
                        return floats(found)
        return None

    def _place(self, offset: Vector) -> Vector:
        return [(a + b).as_exact() for a, b in zip(self._centre, offset, strict=True)]

    def _height(self, offset: Vector) -> Precise:
        self._budget.spend_precise(self._loss.value_program.effort(self._loss.columns))
        return self._sign * (self._loss.precise_value(self._place(offset)) - self._base)

    def _descend(self, offset: Vector, fixed: int, radius: float) -> Vector | None:
        """Go down within a face, on which coordinate `fixed` stays, to a negative height."""
        height = self._height(offset)
        level = height.size - _LEVEL_BITS
        for _ in range(_ITERATIONS):
            if height.size <= level or self._budget.exhausted:
                return None
            if height.sign < 0:
                return offset
            before = height
            for direction in self._directions(offset, fixed, radius):
                lower = self._search_line(offset, height, direction, radius)
                if lower is not None:
                    offset, height = lower
                    break
            if (before - height).size < before.size - _PROGRESS_BITS:
                return None
        return None

    def _directions(self, offset: Vector, fixed: int, radius: float) -> list[Vector]:
        """Newton's step turned downhill, then the steepest descent, both within the face."""
        g, H = self._slopes.linearize(self._place(offset))
        g[fixed] = ZERO
        H = [[ZERO if fixed in (i, j) else v for j, v in enumerate(row)] for i, row in enumerate(H)]
        directions = []
        # The second leaves out directions so flat that they would carry the step off the face.
        for floor in (-np.inf, top_exponent(g) - np.log2(radius)):
            step = Elimination(H, floor).solve(g)
            is_uphill = (self._sign * dot(step, g)).sign > 0
            directions.append([-s for s in step] if is_uphill else step)
        if any(g):  # Scaled to about a quarter of the radius.
            factor = -self._sign * Precise.of(radius / 4) * Precise.of(2) ** -int(top_exponent(g))
            directions.append([factor * slope for slope in g])
        return [direction for direction in directions if any(direction)]

    def _search_line(
        self, offset: Vector, height: Precise, direction: Vector, radius: float
    ) -> tuple[Vector, Precise] | None:
        """A lower offset along this direction, with its height."""

        def lower_than(limit: Precise, stretch: float) -> tuple[Vector, Precise] | None:
            factor = Precise.of(stretch)
            trial = [(a + factor * d).as_exact() for a, d in zip(offset, direction, strict=True)]
            if not abs(floats(trial)).max() <= 1.5 * radius:
                return None
            new_height = self._height(trial)
            return (trial, new_height) if (new_height - limit).sign < 0 else None

        # If the whole step goes down, try longer ones, and else shorter ones, while they gain.
        best = lower_than(height, stretch=1)
        stretches = _SHORTER if best is None else (*_LONGER, *_SHORTER)
        for stretch in stretches:
            if best is None:
                best = lower_than(height, stretch)
                continue
            _, lowest = best
            better = lower_than(lowest, stretch)
            if better is None:
                break
            best = better
        return best
