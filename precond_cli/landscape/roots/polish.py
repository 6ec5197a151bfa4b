"""Newton in high precision: the test of whether a hit is a root, and of its set's dimension."""

import math
from collections.abc import Collection, Iterator
from fractions import Fraction

import numpy as np

from precond_cli.landscape.arithmetic.budget import Budget
from precond_cli.landscape.arithmetic.elimination import Elimination
from precond_cli.landscape.arithmetic.precise import (
    ZERO,
    Matrix,
    Precise,
    Undefined,
    Vector,
    dot,
    evaluate_precisely,
    exact,
    floats,
    top_exponent,
)
from precond_cli.landscape.formula.exact import coordinate
from precond_cli.landscape.losses.equations import Equations

# The bits of a root that are trusted: half if it is simple, else enough for multiplicity 14.
_SIMPLE_ROOT_BITS = 600
_MULTIPLE_ROOT_BITS = 110
_PATIENCE = 6  # Steps in a row that may fail to lower the residuals.
_ATTEMPTS = 6
_MAX_ITERATIONS = 100
_MAX_STRETCH_BITS = 6  # An extrapolated step is at most 2⁶ times as long as Newton's.
_MAX_CUSP_AXES = 3
_CUSP_STEPS = 24
_CUSP_STRIDE = Precise.of(0.375)  # The share of the remaining way that each of those steps covers.


class Polisher:
    """Runs a system in high precision, and charges the work to the budget."""

    def __init__(self, system: Equations, budget: Budget) -> None:
        self.system = system
        self.budget = budget

    def linearize(self, x: Vector) -> tuple[Vector, Matrix]:
        """F and its Jacobian."""
        n = self.system.unknowns
        count = len(self.system.nodes)
        self.budget.spend_precise(self.system.cost.cells + n**3)  # With the elimination to come.
        outputs = evaluate_precisely(self.system.with_jacobian, x, self.system.columns)
        rows = [outputs[first : first + n] for first in range(count, len(outputs), n)]
        return outputs[:count], rows

    def is_root(self, x: Vector) -> bool:
        self.budget.spend_precise(self.system.residuals.effort(self.system.columns))
        try:
            return not any(evaluate_precisely(self.system.residuals, x, self.system.columns))
        except Undefined:
            return False

    def polish(self, start: Vector, reach: float, frozen: Collection[int] = ()) -> Vector | None:
        """The root within `reach` of `start`, at which the equations vanish to full precision.

        The coordinates in `frozen` stay as they are.
        """
        try:
            return self._iterate([value.as_exact() for value in start], reach, frozen)
        except Undefined:
            return None

    def _iterate(self, start: Vector, reach: float, frozen: Collection[int]) -> Vector | None:
        x = start
        stride = 0.0  # The length of the last step.
        least_residual = math.inf  # As a binary exponent.
        stalled = 0
        for _ in range(_MAX_ITERATIONS):
            root = self._simple_root_near(x, 30 * stride, frozen)
            if root is not None:
                return root
            F, J = self.linearize(x)
            if not any(F):
                return self._blurred(x)
            residual = top_exponent(F)
            if residual < least_residual:
                least_residual = residual
                stalled = 0
            else:
                stalled += 1
            J = [[ZERO if j in frozen else entry for j, entry in enumerate(row)] for row in J]
            # Directions too flat to matter yet are left alone, or a step would slide along them.
            pivots = Elimination(J, floor=residual - math.log2(reach) - 2)
            step = pivots.solve(F)
            if stalled > _PATIENCE or not any(step):
                return None
            is_slow = stride > 0 and _length(step) > stride / 16  # As at a multiple root.
            if is_slow:
                step = self._extrapolated(x, F, J, pivots, step)
            x = stepped_back(x, step)
            stride = _length(step)
            if _distance(x, start) > reach:
                return None
        return None

    def _simple_root_near(
        self, x: Vector, tolerance: float, frozen: Collection[int]
    ) -> Vector | None:
        """x with coordinates moved to simple numbers close by, if that makes it a root."""
        rounded = list(x)
        guessed = 0
        for i, value in enumerate(x):
            guess = None if i in frozen else _simple_number(value, tolerance)
            if guess is not None:
                rounded[i] = guess
                guessed += 1
        if guessed == 0 or not self.is_root(rounded):
            return None
        return rounded if guessed == len(x) else self._blurred(rounded)

    def _extrapolated(
        self, x: Vector, F: Vector, J: Matrix, pivots: Elimination, step: Vector
    ) -> Vector:
        """Schröder's step, Newton's method applied to Newton's step: fast at multiple roots too."""
        # How J changes along the step, by a finite difference of h times the step.
        h = Precise.of(2.0 ** min(-30, max(top_exponent(step), -256)))
        _, J_ahead = self.linearize([(v + h * s).as_exact() for v, s in zip(x, step, strict=True)])
        bent = [[ZERO] * len(x) for _ in F]
        for i in pivots.rows:
            for j in pivots.columns:
                bent[i][j] = J[i][j] - (J_ahead[i][j] - J[i][j]) / h
        longer = Elimination(bent).solve(F)
        goes_same_way = dot(longer, step).sign > 0
        is_moderate = top_exponent(longer) <= top_exponent(step) + _MAX_STRETCH_BITS
        return longer if goes_same_way and is_moderate else step

    def _blurred(self, root: Vector) -> Vector:
        """The root with the error that it may really have, so that what vanishes there is zero."""

        def trusted_to(bits: int) -> Vector:
            error = top_exponent(root) - bits
            return [value.known_to(error) for value in root]

        cautious = trusted_to(_MULTIPLE_ROOT_BITS)
        return trusted_to(_SIMPLE_ROOT_BITS) if self.is_simple(cautious) else cautious

    def is_simple(self, root: Vector) -> bool:
        """Whether the Jacobian has full rank there."""
        _, J = self.linearize(root)
        return Elimination(J).rank == len(root)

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
        rng = np.random.default_rng(0)
        nudge = 2.0**-16 * max(1.0, _length(root))
        for _ in range(2):
            for index in range(len(root)):
                moved = self._slide(root, index, rng, nudge=nudge, reach=2.0**8 * nudge)
                if moved is not None:
                    yield moved

    def _freedom(self, root: Vector, variables: int) -> int:
        """Count the coordinates that can be nudged, each while the earlier such ones stay put."""
        rng = np.random.default_rng(0)
        free: list[int] = []
        nudge = 2.0**-40 * max(1.0, _length(root))
        for index in range(variables):
            moved = self._slide(root, index, rng, nudge=nudge, reach=2.0**20 * nudge, kept=free)
            if moved is not None:
                root = moved
                free.append(index)
        return len(free)

    def _slide(
        self,
        root: Vector,
        index: int,
        rng: np.random.Generator,
        *,
        nudge: float,
        reach: float,
        kept: Collection[int] = (),
    ) -> Vector | None:
        """Another root, with this coordinate nudged and the `kept` ones as they are.

        A continuum may end or cross itself here. So the attempts take each side in turn, and
        scatter the other coordinates ever more widely.
        """
        for attempt in range(_ATTEMPTS):
            side = 1 if attempt % 2 == 0 else -1
            scatter = 3 ** (attempt // 2)
            offsets = rng.normal(size=len(root)) * nudge * scatter
            offsets[index] = rng.uniform(0.5, 1) * nudge * side
            offsets[list(kept)] = 0
            start = [v.as_exact() + d for v, d in zip(root, exact(offsets), strict=True)]
            moved = self.polish(start, reach, frozen=[*kept, index])
            if moved is not None:
                return moved
        return None

    def _freedom_beside_cusp(self, root: Vector, variables: int) -> int:
        """Near a cusp, as of y² = x³, branches are too close to land on, so land further out."""
        rng = np.random.default_rng(0)
        nudge = 2.0**-4 * max(1.0, _length(root))
        for index in range(min(variables, _MAX_CUSP_AXES)):
            outer = self._slide(root, index, rng, nudge=nudge, reach=8 * nudge)
            if outer and self._leads_to(root, outer, index, within=nudge / 4096):
                return self._freedom(outer, variables)
        return 0

    def _leads_to(self, root: Vector, x: Vector, index: int, within: float) -> bool:
        """Whether roots can be followed from x to `root`, by steps in this coordinate."""
        for _ in range(_CUSP_STEPS):
            step = [(a - b.as_exact()) * _CUSP_STRIDE for a, b in zip(x, root, strict=True)]
            closer = self.polish(stepped_back(x, step), reach=_length(step), frozen=[index])
            if closer is None or self.budget.overdrawn:
                return False
            x = closer
        return _distance(x, root) < within


def stepped_back(x: Vector, step: Vector) -> Vector:
    """x − step, taken as exact."""
    return [(v - s.as_exact()).as_exact() for v, s in zip(x, step, strict=True)]


def _distance(x: Vector, y: Vector) -> float:
    return _length([a - b for a, b in zip(x, y, strict=True)])


def _length(vector: Vector) -> float:
    """The size of the largest entry."""
    return float(abs(floats(vector)).max())


def _simple_number(value: Precise, tolerance: float) -> Precise | None:
    """A multiple of π/12 or a simple fraction, within the tolerance.

    A multiple root of waves, where Newton is slow, is mostly at such a multiple.
    """
    twelfths = float(value) * 12 / math.pi
    if 0.5 < abs(twelfths) < 1e6 and abs(twelfths - round(twelfths)) < min(tolerance, 1e-4):
        return coordinate(f"{round(twelfths)}*pi/12")
    return simple_fraction(value, tolerance)


def simple_fraction(value: Precise, tolerance: float) -> Precise | None:
    """A simple fraction within the tolerance. Most roots that people set up are such."""
    near = float(value)
    if math.isfinite(near):
        for max_denominator in (1, 12, 10_000):
            fraction = Fraction(near).limit_denominator(max_denominator)
            if abs(fraction - near) <= min(tolerance, 0.01) + 1e-14 * abs(near):
                return Precise.of(fraction)
    return None
