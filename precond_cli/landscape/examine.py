"""The verdict on a point that someone names."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from precond_cli.errors import InputError, NumericalError
from precond_cli.landscape.arithmetic.floats import Array
from precond_cli.landscape.arithmetic.intervals import Interval
from precond_cli.landscape.arithmetic.precise import Undefined, exact, floats
from precond_cli.landscape.budget import DEFAULT_SECONDS, Budget
from precond_cli.landscape.classify.double import classify_proven, classify_rounded
from precond_cli.landscape.classify.matrix import verdict_despite_noise
from precond_cli.landscape.classify.precise import classify
from precond_cli.landscape.exact import coordinate
from precond_cli.landscape.losses.loss import FormulaLoss, Loss
from precond_cli.landscape.point import Escape, Kind, Point, numbers, unit
from precond_cli.landscape.search.newton import Newton
from precond_cli.landscape.search.polish import Polisher
from precond_cli.landscape.search.prune import Pruner

_SAME = 1e-13  # A point this close to a critical one is that point, printed as a float.
_NEXT_TO = 0.05


@np.errstate(all="ignore")
def examine(
    loss: Loss,
    at: Sequence[str | float] | Array,
    gradient_tolerance: float | None = None,
    *,
    look_around: bool = True,
) -> Point:
    """If the point is not critical but one close by is, that one is its `nearby`."""
    point = _with_neighbour(loss, at, look_around)
    is_short = (point.gradient_norm or math.inf) < (gradient_tolerance or 0)
    if point.kind is not Kind.NOT_CRITICAL or not is_short or point.hessian is None:
        return point
    if point.nearby:  # Its verdict is sure, where a flat direction's sign here is not.
        verdict, way_out = point.nearby.classification, point.nearby.way_out
        return replace(point, **verdict._asdict(), way_out=way_out)
    verdict, way_out = verdict_despite_noise(np.array(point.eigenvalues[::-1])), None
    if verdict.kind is Kind.SADDLE:
        way_out = Escape(numbers(unit(np.linalg.eigh(point.hessian).eigenvectors[:, 0])))
    return replace(point, **verdict._asdict(), way_out=way_out)


def _with_neighbour(loss: Loss, at: Sequence[str | float] | Array, look_around: bool) -> Point:
    if len(at) != len(loss.variables):
        raise InputError(f"the loss has {len(loss.variables)} variables, but {len(at)} values came")
    x, budget = [coordinate(value) for value in at], Budget(DEFAULT_SECONDS)
    place = floats(x)
    # Data are rounded, which moves a critical point off an exact zero.
    size = max(float(abs(place).max()), 1 if loss.rows else 0)
    reach = _NEXT_TO * max(size, 1)
    nearby = None
    if isinstance(loss, FormulaLoss) and loss.stationary.affords_precision:
        try:
            point = classify(loss, x, budget)
        except Undefined:
            raise InputError("the loss is undefined, or far too large, at this point") from None
        if point.kind is Kind.NOT_CRITICAL:
            nearby = _precisely_near(loss, place, reach, budget)
    else:
        if np.isnan(loss.values(place[None])[0]):
            raise InputError("the loss is undefined at this point")
        point = classify_rounded(loss, place, budget)
        if look_around and point.smooth and point.representable:
            nearby = _roughly_near(loss, place, reach, budget)
    if not point.representable:
        raise NumericalError("the loss or its derivatives overflow at this point")
    if nearby is None or nearby.kind is Kind.NOT_CRITICAL or not nearby.representable:
        return point
    distance = abs(np.array(nearby.at) - place).max()
    if point.kind is not Kind.NOT_CRITICAL:
        return nearby if distance <= _SAME * size else point
    if distance <= _SAME * size:
        return nearby
    return replace(point, nearby=nearby) if distance <= reach else point


def _newton_from(loss: Loss, place: Array, reach: float, budget: Budget) -> Array:
    newton = Newton(loss.stationary, np.full(len(place), reach / _NEXT_TO), budget)
    iterations = min(40, max(3, newton.affordable(1, share=0.5)))
    landed: Array = newton.solve(place[None], reach=_NEXT_TO, iterations=iterations).points[0]
    return landed


def _precisely_near(loss: FormulaLoss, place: Array, reach: float, budget: Budget) -> Point | None:
    polisher = Polisher(loss.stationary, budget)
    # First without floats, whose noise would carry a point that is all but critical elsewhere.
    root = polisher.polish(exact(place), 1e-9 * reach)
    root = root or polisher.polish(exact(_newton_from(loss, place, reach, budget)), reach)
    try:
        return classify(loss, root, budget) if root else None
    except Undefined:
        return None


def _roughly_near(loss: Loss, place: Array, reach: float, budget: Budget) -> Point | None:
    landed = _newton_from(loss, place, reach, budget)
    if isinstance(loss, FormulaLoss):
        pruner = Pruner(loss, Interval(place - reach, place + reach))
        pruner.prove(Interval(landed[None], landed[None]))
        for point in filter(None, classify_proven(loss, pruner.roots)):
            return point
    return classify_rounded(loss, landed, budget)
