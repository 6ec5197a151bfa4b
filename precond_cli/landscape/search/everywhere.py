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
_REACHES = (100.0, 1e4, 1e6, 1e9, 1e12, 1e15, 1e18, 1e21, 1e24, 1e30, 1e40, 1e60, 1e80, 1e100)
_LAST_BESIDE_A_CONTINUUM = 1e4
_LAST_UNPROVEN = 1e6
_LAST_IN_VAIN = 1e30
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
    notes: tuple[str, ...]
    is_shell_proven: bool  # Whether the outermost part is, whatever holds within it.


def search_everywhere(loss: FormulaLoss, seconds: float, seed: int) -> Found:
    """The shells together get as much time again as the first box."""
    first = Search(loss, _cube(loss, FIRST_REACH), Budget(seconds), seed).run()
    found = Found(
        points=first.points,
        complete=first.complete,
        reach=FIRST_REACH,
        beyond=Beyond.UNKNOWN,
        notes=first.notes,
        is_shell_proven=first.complete,
    )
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
        keeps_proof = best.complete and not wider.complete and len(wider.points) == len(best.points)
        best = best._replace(notes=wider.notes) if keeps_proof and best.points else wider
        if wider.complete and none_beyond(loss, wider.reach, bounds):
            return wider._replace(beyond=Beyond.NONE)
        if wider.reach >= _last_reach(wider):
            break
    return best


def _last_reach(found: Found) -> float:
    """Shells that are proven cost little. Others are worth it only while nothing is found."""
    if any(point.continuum for point in found.points):
        return _LAST_BESIDE_A_CONTINUUM
    if found.is_shell_proven:
        return _REACHES[-1]
    has_overflowed = bool(found.notes)
    return _LAST_UNPROVEN if found.points or has_overflowed else _LAST_IN_VAIN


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
            shell = search.run_outside(found.reach, found.points)
        found = Found(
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
