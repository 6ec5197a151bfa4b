"""Newton in high precision: the test of whether a hit is a root, and of its set's dimension."""

import math
from collections.abc import Collection, Iterator
from fractions import Fraction

import numpy as np

from precond_cli.landscape.arithmetic.precise import (
    ZERO,
    Elimination,
    Matrix,
    Precise,
    Undefined,
    Vector,
    compute,
    exact,
    floats,
    largest,
)
from precond_cli.landscape.budget import Budget
from precond_cli.landscape.exact import coordinate
from precond_cli.landscape.losses.loss import Equations

# The bits of a root that are trusted: half if it is simple, else enough for multiplicity 14.
_SIMPLE_ROOT_BITS = 600
_MULTIPLE_ROOT_BITS = 110
_PATIENCE = 6
_ATTEMPTS = 6
_MAX_ITERATIONS = 100
_MAX_CUSP_AXES = 3
_CUSP_STEPS = 24
_CUSP_STRIDE = Precise.of(0.375)


class Polisher:
    def __init__(self, system: Equations, budget: Budget) -> None:
        self.system, self.budget = system, budget

    def linearize(self, x: Vector) -> tuple[Vector, Matrix]:
        n, count = self.system.unknowns, len(self.system.nodes)
        self.budget.spend_precise(self.system.cost[1] + n**3)
        flat = compute(self.system.with_jacobian, x, self.system.columns)
        return flat[:count], [flat[count + i * n : count + (i + 1) * n] for i in range(count)]

    def is_root(self, x: Vector) -> bool:
        residuals, columns = self.system.residuals, self.system.columns
        self.budget.spend_precise(residuals.effort(columns))
        try:
            return not any(compute(residuals, x, columns))
        except Undefined:
            return False

    def polish(self, start: Vector, reach: float, frozen: Collection[int] = ()) -> Vector | None:
        """The root within `reach` of `start`, at which the equations vanish to full precision."""
        try:
            return self._iterate([value.known_to() for value in start], reach, frozen)
        except Undefined:
            return None

    def _iterate(self, start: Vector, reach: float, frozen: Collection[int]) -> Vector | None:
        x, stride, record, stalled = start, 0.0, math.inf, 0
        for _ in range(_MAX_ITERATIONS):
            guesses = [
                None if i in frozen else _simple_number(v, 30 * stride) for i, v in enumerate(x)
            ]
            rounded = [v if guess is None else guess for v, guess in zip(x, guesses, strict=True)]
            if any(guess is not None for guess in guesses) and self.is_root(rounded):
                return self._blurred(rounded) if None in guesses else rounded
            F, J = self.linearize(x)
            if not any(F):
                return self._blurred(x)
            record, stalled = (largest(F), 0) if largest(F) < record else (record, stalled + 1)
            J = [[ZERO if j in frozen else entry for j, entry in enumerate(row)] for row in J]
            # Directions too flat to matter yet are left alone, or a step would slide along them.
            pivots = Elimination(J, floor=largest(F) - math.log2(reach) - 2)
            step = pivots.solve(F)
            if stalled > _PATIENCE or not any(step):
                return None
            if stride and _length(step) > stride / 16:
                step = self._extrapolated(x, F, J, pivots, step)
            x = stepped_back(x, step)
            stride = _length(step)
            if _distance(x, start) > reach:
                return None
        return None

    def _extrapolated(
        self, x: Vector, F: Vector, J: Matrix, pivots: Elimination, step: Vector
    ) -> Vector:
        """Schröder's step, Newton's method applied to Newton's step: fast at multiple roots too."""
        h = Precise.of(2.0 ** min(-30, max(largest(step), -256)))
        ahead = self.linearize([(v + h * s).known_to() for v, s in zip(x, step, strict=True)])[1]
        bent = [[ZERO] * len(x) for _ in F]
        for i in pivots.rows:
            for j in pivots.columns:
                bent[i][j] = J[i][j] - (ahead[i][j] - J[i][j]) / h
        longer = Elimination(bent).solve(F)
        agreement = sum((a * b for a, b in zip(longer, step, strict=True)), ZERO)
        return longer if agreement.sign > 0 and largest(longer) <= largest(step) + 6 else step

    def _blurred(self, root: Vector) -> Vector:
        def to(bits: int) -> Vector:
            return [value.known_to(largest(root) - bits) for value in root]

        return to(
            _SIMPLE_ROOT_BITS if self.is_simple(to(_MULTIPLE_ROOT_BITS)) else _MULTIPLE_ROOT_BITS
        )

    def is_simple(self, root: Vector) -> bool:
        return Elimination(self.linearize(root)[1]).rank == len(root)

    def dimension(self, root: Vector, variables: int) -> int:
        """How many of the first `variables` coordinates can be moved, with the rest following."""
        try:
            if self.is_simple(root):
                return 0
        except Undefined:
            return 0
        return self._freedom(root, variables) or self._freedom_beside_cusp(root, variables)

    def neighbours(self, root: Vector) -> Iterator[Vector]:
        """Other roots of a continuum, close by."""
        rng, nudge = np.random.default_rng(0), 2.0**-16 * max(1.0, _length(root))
        for index in [*range(len(root))] * 2:
            if moved := self._slide(root, index, [], nudge, 2.0**8 * nudge, rng):
                yield moved

    def _freedom(self, root: Vector, variables: int) -> int:
        rng = np.random.default_rng(0)
        free: list[int] = []
        nudge = 2.0**-40 * max(1.0, _length(root))
        for index in range(variables):
            if moved := self._slide(root, index, free, nudge, 2.0**20 * nudge, rng):
                root = moved
                free.append(index)
        return len(free)

    def _slide(
        self,
        root: Vector,
        index: int,
        kept: list[int],
        nudge: float,
        reach: float,
        rng: np.random.Generator,
    ) -> Vector | None:
        """Another root, with this coordinate nudged. A continuum may end or cross itself here."""
        for attempt in range(_ATTEMPTS):
            offsets = rng.normal(size=len(root)) * nudge * 3 ** (attempt // 2)
            offsets[index] = rng.uniform(0.5, 1) * nudge * (-1) ** attempt
            offsets[kept] = 0
            start = [v.known_to() + d for v, d in zip(root, exact(offsets), strict=True)]
            if moved := self.polish(start, reach, [*kept, index]):
                return moved
        return None

    def _freedom_beside_cusp(self, root: Vector, variables: int) -> int:
        """Near a cusp, as of y² = x³, branches are too close to land on, so land further out."""
        rng, nudge = np.random.default_rng(0), 2.0**-4 * max(1.0, _length(root))
        for index in range(min(variables, _MAX_CUSP_AXES)):
            outer = self._slide(root, index, [], nudge, 8 * nudge, rng)
            if outer and self._leads_to(root, outer, index, within=nudge / 4096):
                return self._freedom(outer, variables)
        return 0

    def _leads_to(self, root: Vector, x: Vector, index: int, within: float) -> bool:
        """Whether roots can be followed from x to `root`, by steps in this coordinate."""
        for _ in range(_CUSP_STEPS):
            step = [(a - b.known_to()) * _CUSP_STRIDE for a, b in zip(x, root, strict=True)]
            closer = self.polish(stepped_back(x, step), _length(step), [index])
            if closer is None or self.budget.overdrawn:
                return False
            x = closer
        return _distance(x, root) < within


def stepped_back(x: Vector, step: Vector) -> Vector:
    """x − step, taken as exact."""
    return [(v - s.known_to()).known_to() for v, s in zip(x, step, strict=True)]


def _distance(x: Vector, y: Vector) -> float:
    return _length([a - b for a, b in zip(x, y, strict=True)])


def _length(vector: Vector) -> float:
    return float(abs(floats(vector)).max())


def _simple_number(value: Precise, tolerance: float) -> Precise | None:
    """A multiple root of waves, where Newton is slow, is mostly at a twelfth of π."""
    twelfths = float(value) * 12 / math.pi
    if 0.5 < abs(twelfths) < 1e6 and abs(twelfths - round(twelfths)) < min(tolerance, 1e-4):
        return coordinate(f"{round(twelfths)}*pi/12")
    return simple_fraction(value, tolerance)


def simple_fraction(value: Precise, tolerance: float) -> Precise | None:
    """A simple fraction within the tolerance. Most roots that people set up are such."""
    near = float(value)
    if math.isfinite(near):
        for limit in (1, 12, 10_000):
            fraction = Fraction(near).limit_denominator(limit)
            if abs(fraction - near) <= min(tolerance, 0.01) + 1e-14 * abs(near):
                return Precise.of(fraction)
    return None
