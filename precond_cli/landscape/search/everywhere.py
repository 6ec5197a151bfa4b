"""The search without a box: near the origin first, and then in ever larger shells around it."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from precond_cli.landscape.arithmetic.intervals import Interval
from precond_cli.landscape.arithmetic.primitives import PRIMITIVES, Shape
from precond_cli.landscape.budget import Budget
from precond_cli.landscape.losses.loss import FormulaLoss
from precond_cli.landscape.point import Point
from precond_cli.landscape.search.bounds import algebraic_bounds, none_beyond
from precond_cli.landscape.search.box import Search
from precond_cli.landscape.search.newton import Newton

FIRST_REACH = 5.0
_REACHES = (100.0, 1e4, 1e6, 1e9, 1e12, 1e15)
_LAST_BESIDE_A_CONTINUUM = 1e4
_LAST_UNPROVEN = 1e6
_FAR = 1e5
_DOUBLED = [FIRST_REACH * 2**k for k in range(1, 15)]


class Beyond(StrEnum):
    """What lies outside the box."""

    NONE = "none"
    MORE = "more"
    UNKNOWN = "unknown"


class Found(NamedTuple):
    points: list[Point]
    complete: bool
    reach: float
    beyond: Beyond


def search_everywhere(loss: FormulaLoss, seconds: float, seed: int) -> Found:
    """The shells together get as much time again as the first box."""
    search = Search(loss, _cube(loss, FIRST_REACH), Budget(seconds), seed)
    found = Found(*search.run(), FIRST_REACH, Beyond.UNKNOWN)
    budget = Budget(seconds)
    if _repeats(loss, budget):
        for wider in _widened(loss, found, _DOUBLED, budget, seed):
            if len(wider.points) > 1 or any(point.continuum for point in wider.points):
                break
        return wider._replace(complete=False, beyond=Beyond.MORE)
    bounds, best = algebraic_bounds(loss), found
    enough = float(np.ceil(bounds.max()))
    reaches = sorted({min(reach, enough) for reach in _REACHES if enough > FIRST_REACH})
    for wider in _widened(loss, found, reaches, budget, seed):
        # A shell that is neither proven nor adds a point does not spoil the proof within it.
        if wider.complete or not best.complete or len(wider.points) > len(best.points):
            best = wider
        if wider.complete and none_beyond(loss, wider.reach, bounds):
            return wider._replace(beyond=Beyond.NONE)
        has_continuum = any(point.continuum for point in wider.points)
        last = _LAST_BESIDE_A_CONTINUUM if has_continuum else _LAST_UNPROVEN
        if not wider.complete and wider.reach >= last:
            break
    return best


def _cube(loss: FormulaLoss, reach: float) -> Interval:
    return Interval(*np.outer([-reach, reach], np.ones(len(loss.variables))))


def _widened(
    loss: FormulaLoss, found: Found, reaches: Sequence[float], budget: Budget, seed: int
) -> Iterator[Found]:
    """All that is known so far, before any shell and after each."""
    yield found
    for reach in reaches:
        if budget.exhausted:
            return
        with budget.portion(0.8 * budget.seconds) as allowance:
            search = Search(loss, _cube(loss, reach), allowance, seed)
            fresh, complete = search.run_outside(found.reach, found.points)
        found = Found(found.points + fresh, found.complete and complete, reach, Beyond.UNKNOWN)
        yield found


def _repeats(loss: FormulaLoss, budget: Budget) -> bool:
    """Whether a wave in the loss still makes critical points very far out."""
    graph, n = loss.graph, len(loss.variables)
    nodes = (graph.nodes[i] for i in graph.below([loss.root]) if graph.varies[i])
    if not any(op == "apply" and PRIMITIVES[f].shape is Shape.WAVE for op, _, f in nodes):
        return False
    newton, rng = Newton(loss.stationary, np.ones(n), budget), np.random.default_rng(0)
    count = min(64, max(4, newton.affordable(40, share=0.1)))
    starts = rng.uniform(_FAR, 2 * _FAR, (count, n)) * rng.choice([-1, 0, 1, 1], (count, n))
    starts += rng.normal(size=starts.shape)
    landing = newton.solve(starts, reach=_FAR / 10, iterations=40)
    far = landing.points[(landing.distance < 1e-8) & (abs(landing.points).max(axis=1) > _FAR / 2)]
    far = far[~loss.domain(Interval(far, far))[1] & loss.stationary.is_tame(far)]
    return bool(len(far))
