"""The last resort: minimise the loss on a small cube around the point, in high precision."""

import numpy as np

from precond_cli.landscape.budget import Budget
from precond_cli.landscape.elimination import Elimination
from precond_cli.landscape.floats import Array
from precond_cli.landscape.loss import FormulaLoss
from precond_cli.landscape.polish import Polisher
from precond_cli.landscape.precise import ZERO, Precise, Vector, compute, exact, floats, largest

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
