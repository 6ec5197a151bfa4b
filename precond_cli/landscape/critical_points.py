"""Critical points of a loss, from Python."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from precond_cli.errors import InputError, parameter
from precond_cli.landscape.arithmetic.intervals import Interval
from precond_cli.landscape.budget import DEFAULT_SECONDS
from precond_cli.landscape.examine import examine
from precond_cli.landscape.formula.tokens import plain_name
from precond_cli.landscape.losses.loss import FormulaLoss, Loss, formula_loss
from precond_cli.landscape.losses.network import Network
from precond_cli.landscape.point import Kind, Point
from precond_cli.landscape.search.box import Search
from precond_cli.landscape.search.networks import survey

Range = tuple[float, float]
DEFAULT_RANGE = (-5.0, 5.0)
_MAX_BOUND = 1e100


@dataclass(frozen=True)
class CriticalPoints:
    loss: str
    variables: tuple[str, ...]
    points: tuple[Point, ...]  # By rising loss.
    complete: bool  # True only when it is proven that the box holds no others.
    box: tuple[Range, ...] | None  # None when one point was examined.
    notes: tuple[str, ...]

    def as_json(self) -> dict[str, Any]:
        return {
            "loss": self.loss,
            "variables": self.variables,
            "complete": self.complete,
            "points": [point.as_json() for point in self.points],
            "box": self.box,
            "notes": self.notes,
        }


@np.errstate(all="ignore")
def critical_points(
    loss: str | Loss,
    *,
    variables: Sequence[str] | None = None,
    box: Range | Mapping[str, Range] = DEFAULT_RANGE,
    at: Sequence[str | float] | None = None,
    data: Mapping[str, ArrayLike] | None = None,
    budget: float = DEFAULT_SECONDS,
    seed: int = 0,
) -> CriticalPoints:
    """Find and classify the critical points of a formula in a box, or classify the point `at`.

    `box` is one range for all variables, or ranges by name. Names in `data` stand for those
    arrays, and the loss is then the mean over their rows. `budget` is in seconds, but is counted
    as work done, so the same call always gives the same result.
    """
    if isinstance(loss, str):
        loss = formula_loss(loss, variables, data or {})
    if at is not None:
        point = examine(loss, at)
        return CriticalPoints(loss.text, loss.variables, (point,), False, None, loss.notes)
    if not 0 < budget < math.inf:
        raise InputError("the budget must be a positive number of seconds")
    ranges = box_ranges(loss, box)
    bounds, notes = Interval(*np.array(ranges).T), loss.notes
    if isinstance(loss, Network):
        (points, lowest), complete = survey(loss, bounds, budget, seed), False
        notes += ("points with the same loss and the same signs of eigenvalues are listed once",)
        if all(lowest < 0.999 * (p.value or 0) and p.kind is not Kind.MINIMUM for p in points):
            notes += (
                f"descent reached a loss of {lowest:.4g} without coming to rest in the box; "
                "a network's loss often keeps falling as its weights grow",
            )
    else:
        assert isinstance(loss, FormulaLoss)
        if loss.domain(bounds.reshape(1, -1))[1][0]:
            hint = f"change {parameter('box')}"
            raise InputError("the loss is undefined everywhere in the box", hint=hint)
        points, complete = Search(loss, bounds, budget, seed).run()
        if not complete and any(
            g.kind == "kink" and loss.graph.per_row[g.node] for g in loss.guards
        ):
            notes += ("the kinks of single rows of the data were not searched",)
    points.sort(key=lambda p: [float(f"{v:.10g}") for v in (p.value or 0, *(p.at or ()))])
    return CriticalPoints(loss.text, loss.variables, tuple(points), complete, ranges, notes)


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
