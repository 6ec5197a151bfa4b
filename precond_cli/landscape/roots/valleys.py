"""Multiple roots at the bottom of a curved valley, as in (y − x²)² − x⁸.

A straight step along such a valley leaves its floor, where Newton's model is useless. So each
step is followed by a return to the floor, which makes the problem one of a single unknown t.
There Newton's step s(t) has a simple zero, whatever the root's multiplicity, and secants find it.
"""

from typing import NamedTuple

from precond_cli.landscape.arithmetic.elimination import Elimination
from precond_cli.landscape.arithmetic.precise import (
    BITS,
    ONE,
    ZERO,
    Matrix,
    Undefined,
    Vector,
    floats,
    top_exponent,
)
from precond_cli.landscape.roots.polish import Polisher, stepped_back

_SECANT_STEPS = 24
_FLOOR_STEPS = 14
_SETTLED_BITS = BITS - 16  # A step this far below the point no longer moves it.


class _OnFloor(NamedTuple):
    x: Vector
    F: Vector
    J: Matrix


def root_along_valley(polisher: Polisher, start: Vector, reach: float) -> Vector | None:
    try:
        end = _walk_valley(polisher, start, reach)
    except Undefined:
        return None
    return None if end is None else polisher.polish(end, reach)


def _walk_valley(polisher: Polisher, start: Vector, reach: float) -> Vector | None:
    _, J = polisher.linearize(start)
    pivots = Elimination(J)
    if len(start) == 1 or pivots.rank < len(start):
        return None
    # The last pivot is the smallest, so its unknown runs along the valley.
    weakest = pivots.rows[-1]
    t = pivots.columns[-1]
    x = start
    last_t = last_s = None
    for _ in range(_SECANT_STEPS):
        if polisher.budget.overdrawn:
            return None
        floor = _to_floor(polisher, x, weakest, t)
        if floor is None:
            return None
        x = floor.x
        step = Elimination(floor.J).solve(floor.F)
        s = step[t]
        if not s:
            return x
        stretch = ONE
        if last_t is not None and last_s is not None:
            change = s - last_s
            if not change:
                return x
            stretch = (x[t] - last_t) / change
        last_t = x[t]
        last_s = s.as_exact()
        x = stepped_back(x, [stretch * entry for entry in step])
        if not abs(floats(x) - floats(start)).max() <= reach:
            return None
    return None


def _to_floor(polisher: Polisher, x: Vector, weakest: int, t: int) -> _OnFloor | None:
    """Solve all the equations but the weakest, keeping unknown t."""
    for _ in range(_FLOOR_STEPS):
        F, J = polisher.linearize(x)
        others = [i for i in range(len(F)) if i != weakest]
        walls = [[ZERO if j == t else entry for j, entry in enumerate(J[i])] for i in others]
        step = Elimination(walls).solve([F[i] for i in others])
        if top_exponent(step) <= top_exponent(x) - _SETTLED_BITS:
            return _OnFloor(x, F, J)
        x = stepped_back(x, step)
    return None
