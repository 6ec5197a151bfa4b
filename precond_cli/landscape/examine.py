"""The verdict on a point that someone names."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from precond_cli.errors import InputError, NumericalError
from precond_cli.landscape.arithmetic.budget import DEFAULT_SECONDS, Budget
from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.arithmetic.intervals import Interval
from precond_cli.landscape.arithmetic.precise import Undefined, exact, floats
from precond_cli.landscape.classify.double import classify_proven, classify_rounded
from precond_cli.landscape.classify.matrix import verdict_despite_noise
from precond_cli.landscape.classify.precise import classify
from precond_cli.landscape.formula.exact import coordinate
from precond_cli.landscape.losses.formula_loss import FormulaLoss
from precond_cli.landscape.losses.loss import Loss
from precond_cli.landscape.point import Escape, Kind, Point, numbers, unit
from precond_cli.landscape.roots.newton import Newton
from precond_cli.landscape.roots.polish import Polisher
from precond_cli.landscape.search.prune import Pruner

_SAME = 1e-13  # A point this close to a critical one is that point, printed as a float.
_NEXT_TO = 0.05  # How far to look for a critical point, as a share of the point's size.


@np.errstate(all="ignore")
def examine(
    loss: Loss,
    at: Sequence[str | float] | FloatArray,
    gradient_tolerance: float | None = None,
    *,
    look_around: bool = True,
) -> Point:
    """If the point is not critical but one close by is, that one is its `nearby`."""
    point = _with_neighbour(loss, at, look_around=look_around)
    if point.kind is not Kind.NOT_CRITICAL or point.hessian is None:
        return point
    length = point.gradient_norm
    is_tolerated = length and gradient_tolerance and length < gradient_tolerance
    if not is_tolerated:
        return point
    if point.nearby:
        # The neighbour's verdict is sure. Here, a nearly zero eigenvalue may have either sign.
        verdict = point.nearby.classification
        way_out = point.nearby.way_out
    else:
        rising_eigenvalues = np.array(point.eigenvalues[::-1])
        verdict = verdict_despite_noise(rising_eigenvalues)
        way_out = None
        if verdict.kind is Kind.SADDLE:
            most_negative_axis = np.linalg.eigh(point.hessian).eigenvectors[:, 0]
            way_out = Escape(numbers(unit(most_negative_axis)))
    return replace(point, **verdict._asdict(), way_out=way_out)


def _with_neighbour(
    loss: Loss, at: Sequence[str | float] | FloatArray, *, look_around: bool
) -> Point:
    """The verdict on `at`, or on the critical point that it is a rounding of."""
    if len(at) != len(loss.variables):
        raise InputError(f"the loss has {len(loss.variables)} variables, but {len(at)} values came")
    x = [coordinate(value) for value in at]
    place = floats(x)
    budget = Budget(DEFAULT_SECONDS)
    size = float(abs(place).max())
    if loss.rows:  # Data are rounded, which moves a critical point off an exact zero.
        size = max(size, 1)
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
        if np.isnan(loss.value_at(place)):
            raise InputError("the loss is undefined at this point")
        point = classify_rounded(loss, place, budget)
        if look_around and point.smooth and point.representable:
            nearby = _roughly_near(loss, place, reach, budget)
    if not point.representable:
        raise NumericalError("the loss or its derivatives overflow at this point")

    if nearby is None or nearby.kind is Kind.NOT_CRITICAL or not nearby.representable:
        return point
    distance = abs(np.array(nearby.at) - place).max()
    if distance <= _SAME * size:
        return nearby
    if point.kind is Kind.NOT_CRITICAL and distance <= reach:
        return replace(point, nearby=nearby)
    return point


def _newton_from(loss: Loss, place: FloatArray, reach: float, budget: Budget) -> FloatArray:
    newton = Newton(loss.stationary, np.full(len(place), reach / _NEXT_TO), budget)
    # One start for many iterations costs the same as many starts for one.
    iterations = min(40, max(3, newton.affordable(iterations=1, share=0.5)))
    landed: FloatArray = newton.solve(place[None], reach=_NEXT_TO, iterations=iterations).points[0]
    return landed


def _precisely_near(
    loss: FormulaLoss, place: FloatArray, reach: float, budget: Budget
) -> Point | None:
    polisher = Polisher(loss.stationary, budget)
    # First without floats, whose noise would carry a point that is all but critical elsewhere.
    root = polisher.polish(exact(place), reach=1e-9 * reach)
    if root is None:
        root = polisher.polish(exact(_newton_from(loss, place, reach, budget)), reach)
    if root is None:
        return None
    try:
        return classify(loss, root, budget)
    except Undefined:
        return None


def _roughly_near(loss: Loss, place: FloatArray, reach: float, budget: Budget) -> Point | None:
    landed = _newton_from(loss, place, reach, budget)
    if isinstance(loss, FormulaLoss):
        pruner = Pruner(loss, Interval(place - reach, place + reach))
        pruner.prove(Interval(landed[None], landed[None]))
        for point in classify_proven(loss, pruner.roots):
            if point is not None:
                return point
    return classify_rounded(loss, landed, budget)
