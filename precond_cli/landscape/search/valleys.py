"""Multiple roots at the bottom of a curved valley, as in (y − x²)² − x⁸.

A straight step along such a valley leaves its floor, where Newton's model is useless. So each
step is followed by a return to the floor, which makes the problem one of a single unknown t.
There Newton's step s(t) has a simple zero, whatever the root's multiplicity, and secants find it.
"""

from precond_cli.landscape.arithmetic.precise import (
    BITS,
    ONE,
    ZERO,
    Elimination,
    Matrix,
    Undefined,
    Vector,
    floats,
    largest,
)
from precond_cli.landscape.search.polish import Polisher, stepped_back

_SECANT_STEPS = 24
_FLOOR_STEPS = 14
_SETTLED_BITS = BITS - 16  # A step this far below the point no longer moves it.


def root_along_valley(polisher: Polisher, start: Vector, reach: float) -> Vector | None:
    try:
        end = _walk_valley(polisher, start, reach)
    except Undefined:
        return None
    return end and polisher.polish(end, reach)


def _walk_valley(polisher: Polisher, start: Vector, reach: float) -> Vector | None:
    pivots = Elimination(polisher.linearize(start)[1])
    if not 1 < pivots.rank == len(start):
        return None
    weakest, t = pivots.rows[-1], pivots.columns[-1]
    x, before = start, None
    for _ in range(_SECANT_STEPS):
        if polisher.budget.overdrawn or not (floor := _to_floor(polisher, x, weakest, t)):
            return None
        x, F, J = floor
        step = Elimination(J).solve(F)
        if not step[t] or (before and not step[t] - before[1]):
            return x
        stretch = (x[t] - before[0]) / (step[t] - before[1]) if before else ONE
        before = x[t], step[t].known_to()
        x = stepped_back(x, [stretch * s for s in step])
        if not abs(floats(x) - floats(start)).max() <= reach:
            return None
    return None


def _to_floor(
    polisher: Polisher, x: Vector, weakest: int, t: int
) -> tuple[Vector, Vector, Matrix] | None:
    """Solve all the equations but the weakest, keeping unknown t. With F and J there."""
    for _ in range(_FLOOR_STEPS):
        F, J = polisher.linearize(x)
        others = [i for i in range(len(F)) if i != weakest]
        walls = [[ZERO if j == t else entry for j, entry in enumerate(J[i])] for i in others]
        step = Elimination(walls).solve([F[i] for i in others])
        if largest(step) <= largest(x) - _SETTLED_BITS:
            return x, F, J
        x = stepped_back(x, step)
    return None
