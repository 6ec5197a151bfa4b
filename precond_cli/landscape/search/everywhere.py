"""The search without a box: near the origin first, and then in ever larger shells around it."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from precond_cli.landscape.arithmetic.budget import Budget
from precond_cli.landscape.arithmetic.intervals import Interval
from precond_cli.landscape.arithmetic.primitives import PRIMITIVES, Shape
from precond_cli.landscape.losses.formula_loss import FormulaLoss
from precond_cli.landscape.point import Point
from precond_cli.landscape.roots.newton import Newton
from precond_cli.landscape.search.bounds import algebraic_bounds, none_beyond
from precond_cli.landscape.search.box import Search

# A cube's reach is half its side. A shell is what one cube adds to the one before.
FIRST_REACH = 5.0
_REACHES = (100.0, 1e4, 1e6, 1e9, 1e12, 1e15, 1e18, 1e21, 1e24, 1e30, 1e40, 1e60, 1e80, 1e100)
_DOUBLED_REACHES = [FIRST_REACH * 2**k for k in range(1, 15)]
# The last reach that is tried, by what has been found.
_LAST_BESIDE_A_CONTINUUM = 1e4
_LAST_UNPROVEN = 1e6
_LAST_IN_VAIN = 1e30
_FAR = 1e5  # Critical points of a wave this far out are taken to go on for ever.


class Beyond(StrEnum):
    """What lies outside the box."""

    NONE = "none"
    MORE = "more"
    UNKNOWN = "unknown"


class SearchedCube(NamedTuple):
    points: list[Point]
    complete: bool
    reach: float
    beyond: Beyond
    notes: tuple[str, ...]
    is_shell_proven: bool  # Whether the outermost part is, whatever holds within it.


def search_everywhere(loss: FormulaLoss, seconds: float, seed: int) -> SearchedCube:
    """The shells together get as much time again as the first box."""
    first = Search(loss, _cube(loss, FIRST_REACH), Budget(seconds), seed).run()
    found = SearchedCube(
        points=first.points,
        complete=first.complete,
        reach=FIRST_REACH,
        beyond=Beyond.UNKNOWN,
        notes=first.notes,
        is_shell_proven=first.complete,
    )
    budget = Budget(seconds)
    if _repeats(loss, budget):
        return _sample_of_endless(loss, found, budget, seed)
    return _as_far_as_needed(loss, found, budget, seed)


def _sample_of_endless(
    loss: FormulaLoss, found: SearchedCube, budget: Budget, seed: int
) -> SearchedCube:
    """Widen only until the box shows a pattern: two points, or a continuum."""
    for wider in _widened(loss, found, _DOUBLED_REACHES, budget, seed):
        if len(wider.points) > 1 or any(point.continuum for point in wider.points):
            break
    return wider._replace(complete=False, beyond=Beyond.MORE)


def _as_far_as_needed(
    loss: FormulaLoss, found: SearchedCube, budget: Budget, seed: int
) -> SearchedCube:
    """Widen until it is proven that nothing lies beyond, or further shells are not worth it."""
    bounds = algebraic_bounds(loss)
    enough = float(np.ceil(bounds.max()))
    reaches = sorted({min(reach, enough) for reach in _REACHES}) if enough > FIRST_REACH else []
    best = found
    for wider in _widened(loss, found, reaches, budget, seed):
        # A shell that is neither proven nor adds a point does not spoil the proof within it.
        adds_nothing = not wider.complete and len(wider.points) == len(best.points)
        if best.complete and best.points and adds_nothing:
            best = best._replace(notes=wider.notes)
        else:
            best = wider
        if wider.complete and none_beyond(loss, wider.reach, bounds):
            return wider._replace(beyond=Beyond.NONE)
        if wider.reach >= _last_reach(wider):
            break
    return best


def _last_reach(found: SearchedCube) -> float:
    """Shells that are proven cost little. Others are worth it only while nothing is found."""
    if any(point.continuum for point in found.points):
        return _LAST_BESIDE_A_CONTINUUM
    if found.is_shell_proven:
        return _REACHES[-1]
    has_overflowed = bool(found.notes)
    return _LAST_UNPROVEN if found.points or has_overflowed else _LAST_IN_VAIN


def _cube(loss: FormulaLoss, reach: float) -> Interval:
    n = len(loss.variables)
    return Interval(np.full(n, -reach), np.full(n, reach))


def _widened(
    loss: FormulaLoss, found: SearchedCube, reaches: Sequence[float], budget: Budget, seed: int
) -> Iterator[SearchedCube]:
    """All that is known so far, before any shell and after each."""
    yield found
    for reach in reaches:
        if budget.exhausted:
            return
        with budget.portion(0.8 * budget.seconds) as allowance:
            search = Search(loss, _cube(loss, reach), allowance, seed)
            shell = search.run_outside(found.reach, found.points)
        found = SearchedCube(
            points=found.points + shell.points,
            complete=found.complete and shell.complete,
            reach=reach,
            beyond=Beyond.UNKNOWN,
            notes=tuple(dict.fromkeys(found.notes + shell.notes)),
            is_shell_proven=shell.complete,
        )
        yield found


def _repeats(loss: FormulaLoss, budget: Budget) -> bool:
    """Whether a wave in the loss still makes critical points very far out."""
    graph = loss.graph
    varying = (graph.nodes[i] for i in graph.below([loss.root]) if graph.varies[i])
    functions = (PRIMITIVES[node.detail] for node in varying if node.op == "apply")
    if not any(function.shape is Shape.WAVE for function in functions):
        return False
    n = len(loss.variables)
    iterations = 40
    newton = Newton(loss.stationary, np.ones(n), budget)
    count = min(64, max(4, newton.affordable(iterations, share=0.1)))
    # Each coordinate starts far out to either side, or near zero.
    rng = np.random.default_rng(0)
    starts = rng.uniform(_FAR, 2 * _FAR, (count, n)) * rng.choice([-1, 0, 1, 1], (count, n))
    starts += rng.normal(size=starts.shape)
    landing = newton.solve(starts, reach=_FAR / 10, iterations=iterations)
    is_root = landing.distance < 1e-8
    is_far = abs(landing.points).max(axis=1) > _FAR / 2
    roots = landing.points[is_root & is_far]
    is_genuine = ~loss.domain(Interval(roots, roots)).undefined & loss.stationary.is_tame(roots)
    return bool(is_genuine.any())
