"""A sample of a network's critical points. There are far too many to list, in symmetric copies."""

import numpy as np

from precond_cli.landscape.arithmetic.floats import Array
from precond_cli.landscape.arithmetic.intervals import Interval
from precond_cli.landscape.budget import Budget
from precond_cli.landscape.classify.double import classify_distinct, distinct
from precond_cli.landscape.losses.loss import Loss
from precond_cli.landscape.losses.network import Network
from precond_cli.landscape.point import Point
from precond_cli.landscape.search.newton import DOWN, FLAT, affordable_starts, settle

_WIDTHS = (1, 2, 3, 4, 6)
_BATCH = 50
_MAX_BATCHES = 8
_COPIES = 3


def survey(network: Network, box: Interval, seconds: float, seed: int) -> tuple[list[Point], float]:
    """The points, and the lowest loss that was met on the way.

    Narrower networks are searched too: their critical points are among this one's saddles.
    """
    rng, widest = np.random.default_rng(seed), max(network.sizes[1:-1], default=0)
    ends = _search(network, box, Budget(0.35 * seconds), rng)
    hits = [distinct(network, ends)]
    widths = [width for width in _WIDTHS if width < widest]
    for narrow in map(network.narrowed, widths):
        whole = Interval(box.low.min(), box.high.max())
        budget = Budget(0.35 * seconds / len(widths))
        for point in distinct(narrow, _search(narrow, whole, budget, rng)):
            hits.append(np.array([network.widened(narrow, point, rng) for _ in range(_COPIES)]))
    found = np.concatenate(hits)
    points = classify_distinct(network, found[box.holds(found)], Budget(0.3 * seconds))
    return points, float(np.fmin.reduce(network.values(ends)))


def _search(loss: Loss, box: Interval, budget: Budget, rng: np.random.Generator) -> Array:
    """From the origin and from random starts of many sizes, until the budget is spent."""
    n = len(loss.variables)
    count = min(_BATCH, max(2, affordable_starts(loss, budget)))
    ends = []
    for batch in range(_MAX_BATCHES):
        starts = 10 ** rng.uniform(-1.3, 0.3, (count, 1)) * rng.normal(size=(count, n))
        starts[1] *= batch > 0
        ends.append(
            settle(loss, np.clip(starts, *box), np.resize([DOWN, FLAT], count), box, budget)
        )
        if budget.exhausted:
            break
    return np.concatenate(ends)
