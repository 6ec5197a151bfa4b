"""Critical points of a loss, from Python."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from precond_cli.errors import InputError, parameter
from precond_cli.landscape.arithmetic.budget import DEFAULT_SECONDS, Budget
from precond_cli.landscape.arithmetic.floats import EPSILON
from precond_cli.landscape.arithmetic.intervals import Interval
from precond_cli.landscape.classify.matrix import Tolerances
from precond_cli.landscape.classify.precise import without_false_continuum
from precond_cli.landscape.examine import examine
from precond_cli.landscape.formula.exact import coordinate, guessed_forms
from precond_cli.landscape.formula.tokens import plain_name
from precond_cli.landscape.losses.formula_loss import FormulaLoss, formula_loss
from precond_cli.landscape.losses.loss import Loss
from precond_cli.landscape.losses.network import Network
from precond_cli.landscape.point import Kind, Point
from precond_cli.landscape.roots.polish import Polisher
from precond_cli.landscape.search.box import Search
from precond_cli.landscape.search.everywhere import FIRST_REACH, Beyond, search_everywhere
from precond_cli.landscape.search.networks import survey

Range = tuple[float, float]
DEFAULT_RANGE = (-FIRST_REACH, FIRST_REACH)
_MAX_BOUND = 1e100
_FINISHING_SECONDS = 1.0


@dataclass(frozen=True)
class CriticalPoints:
    loss: str
    variables: tuple[str, ...]
    points: tuple[Point, ...]  # By rising loss.
    complete: bool  # True only when it is proven that the box holds no others.
    box: tuple[Range, ...] | None  # None when one point was examined.
    notes: tuple[str, ...]
    beyond: Beyond | None = None  # None unless the search chose its own box.

    def as_json(self) -> dict[str, Any]:
        return {
            "loss": self.loss,
            "variables": self.variables,
            "complete": self.complete,
            "points": [point.as_json() for point in self.points],
            "box": self.box,
            "beyond": None if self.beyond is None else self.beyond.value,
            "notes": self.notes,
        }


@np.errstate(all="ignore")
def critical_points(
    loss: str | Loss,
    *,
    variables: Sequence[str] | None = None,
    box: Range | Mapping[str, Range] | None = None,
    at: Sequence[str | float] | None = None,
    data: Mapping[str, ArrayLike] | None = None,
    budget: float = DEFAULT_SECONDS,
    seed: int = 0,
    gradient_tolerance: float | None = None,
) -> CriticalPoints:
    """Find and classify the critical points of a formula, or classify the point `at`.

    `box` is one range for all variables, or ranges by name; without it the search goes outwards.
    With `at`, a gradient shorter than `gradient_tolerance` counts as zero. Names in `data` stand
    for those arrays, and the loss is then the mean over their rows. `budget` is in seconds, but is
    counted as work done, so the same call always gives the same result.
    """
    if isinstance(loss, str):
        loss = formula_loss(loss, variables, data or {})
    if at is not None:
        tolerances = Tolerances(gradient=gradient_tolerance)  # This checks it.
        point = examine(loss, at, tolerances.gradient)
        return _result(loss, [point], complete=False, box=None)
    if gradient_tolerance is not None:
        raise InputError(f"{parameter('gradient_tolerance')} does not apply to a search")
    if not 0 < budget < math.inf:
        raise InputError("the budget must be a positive number of seconds")
    if isinstance(loss, Network):
        return _survey_network(loss, box_ranges(loss, box or DEFAULT_RANGE), budget, seed)
    assert isinstance(loss, FormulaLoss)
    if box:
        result = _search_box(loss, box_ranges(loss, box), budget, seed)
    else:
        result = _search_outwards(loss, budget, seed)
    has_kinks_by_row = any(g.kind == "kink" and loss.graph.per_row[g.node] for g in loss.guards)
    if has_kinks_by_row and not result.complete:
        note = "the kinks of single rows of the data were not searched"
        return replace(result, notes=(*result.notes, note))
    return result


def _as_box(ranges: tuple[Range, ...]) -> Interval:
    low, high = np.array(ranges).T
    return Interval(low, high)


def _survey_network(
    loss: Network, ranges: tuple[Range, ...], seconds: float, seed: int
) -> CriticalPoints:
    found, lowest = survey(loss, _as_box(ranges), seconds, seed)
    notes = ["points with the same loss and the same signs of eigenvalues are listed once"]
    has_minimum = any(point.kind is Kind.MINIMUM for point in found)
    lowest_found = min((point.value or 0 for point in found), default=math.inf)
    if not has_minimum and lowest < 0.999 * lowest_found:
        notes.append(
            f"descent reached a loss of {lowest:.4g} without coming to rest in the box; "
            "a network's loss often keeps falling as its weights grow"
        )
    return _result(loss, found, complete=False, box=ranges, notes=notes)


def _search_box(
    loss: FormulaLoss, ranges: tuple[Range, ...], seconds: float, seed: int
) -> CriticalPoints:
    box = _as_box(ranges)
    if loss.domain(box.reshape(1, -1)).undefined.all():
        hint = f"change {parameter('box')}"
        raise InputError("the loss is undefined everywhere in the box", hint=hint)
    # An edge such as π was rounded to a float, perhaps inwards.
    box = Interval(box.low - 2 * EPSILON * abs(box.low), box.high + 2 * EPSILON * abs(box.high))
    found = Search(loss, box, Budget(seconds), seed).run()
    return _result(loss, found.points, complete=found.complete, box=ranges, notes=found.notes)


def _search_outwards(loss: FormulaLoss, seconds: float, seed: int) -> CriticalPoints:
    found = search_everywhere(loss, seconds, seed)
    # No points and a proof would read as "there are none", though nobody chose this box.
    is_inconclusive = not found.points and found.beyond is not Beyond.NONE
    return _result(
        loss,
        found.points,
        complete=found.complete and not is_inconclusive,
        box=box_ranges(loss, (-found.reach, found.reach)),
        notes=found.notes,
        beyond=found.beyond,
    )


def _result(
    loss: Loss,
    points: list[Point],
    *,
    complete: bool,
    box: tuple[Range, ...] | None,
    notes: Sequence[str] = (),
    beyond: Beyond | None = None,
) -> CriticalPoints:
    return CriticalPoints(
        loss=loss.text,
        variables=loss.variables,
        points=_finished(loss, points),
        complete=complete,
        box=box,
        notes=(*loss.notes, *notes),
        beyond=beyond,
    )


def _loss_then_place(point: Point) -> list[float]:
    """A sort key. It has 10 digits, so that rounding does not order points of equal loss."""
    figures = [point.value or 0, *(point.at or ())]
    return [float(f"{figure:.10g}") for figure in figures]


def _finished(loss: Loss, points: list[Point]) -> tuple[Point, ...]:
    """In order, and with what is worked out only for the points that are kept."""
    points.sort(key=_loss_then_place)
    if not (isinstance(loss, FormulaLoss) and loss.stationary.affords_precision):
        return tuple(points)
    budget = Budget(_FINISHING_SECONDS)
    for i, point in enumerate(points):
        if budget.exhausted:
            break
        point = without_false_continuum(loss, point, budget)
        points[i] = _with_exact_forms(loss, point, budget)
    return tuple(points)


def _with_exact_forms(loss: FormulaLoss, point: Point, budget: Budget) -> Point:
    """With coordinates such as 4/3, if its floats suggest some at which the gradient vanishes."""
    if point.exact or not point.smooth:
        return point
    forms = guessed_forms(point.at or ())
    if not forms:
        return point
    is_root = Polisher(loss.stationary, budget).is_root([coordinate(form) for form in forms])
    return replace(point, exact=forms) if is_root else point


def box_ranges(loss: Loss, box: Range | Mapping[str, Range]) -> tuple[Range, ...]:
    """Each variable's range, checked."""
    if isinstance(box, Mapping):
        named = {plain_name(name): limits for name, limits in box.items()}
    else:
        named = dict.fromkeys(loss.variables, box)
    for name, (low, high) in named.items():
        if name not in loss.variables:
            raise InputError(f"the box names {name!r}, which is not a variable")
        if not -_MAX_BOUND <= low < high <= _MAX_BOUND or high - low < 1 / _MAX_BOUND:
            cause = f"the box needs LO < HI, both within ±{_MAX_BOUND:g}, not {low:g},{high:g}"
            raise InputError(cause)
    ranges = (named.get(name, DEFAULT_RANGE) for name in loss.variables)
    return tuple((float(low), float(high)) for low, high in ranges)
