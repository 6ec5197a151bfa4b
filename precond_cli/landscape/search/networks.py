"""A sample of a network's critical points. There are far too many to list, in symmetric copies."""

import numpy as np

from precond_cli.landscape.arithmetic.budget import Budget
from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.arithmetic.intervals import Interval
from precond_cli.landscape.classify.double import classify_distinct, distinct
from precond_cli.landscape.losses.loss import Loss
from precond_cli.landscape.losses.network import Network
from precond_cli.landscape.point import Point
from precond_cli.landscape.search.following import DOWN, FLAT, affordable_starts, follow_loss

_WIDTHS = (1, 2, 3, 4, 6)  # Of the hidden layers of the narrower networks.
_BATCH = 50
_MAX_BATCHES = 8
_COPIES = 3  # Of each point of a narrower network, since each way of widening it differs.


def survey(network: Network, box: Interval, seconds: float, seed: int) -> tuple[list[Point], float]:
    """The points, and the lowest loss that was met on the way.

    Narrower networks are searched too: their critical points are among this one's saddles. The
    time goes about equally to this network, to the narrower ones, and to the verdicts.
    """
    rng = np.random.default_rng(seed)
    ends = _search(network, box, Budget(0.35 * seconds), rng)
    hits = [distinct(network, ends)]
    widths = [width for width in _WIDTHS if width < max(network.hidden_sizes, default=0)]
    any_weight = Interval(box.low.min(), box.high.max())
    for width in widths:
        narrow = network.narrowed(width)
        narrow_ends = _search(narrow, any_weight, Budget(0.35 * seconds / len(widths)), rng)
        for point in distinct(narrow, narrow_ends):
            hits.append(np.array([network.widened(narrow, point, rng) for _ in range(_COPIES)]))
    found = np.concatenate(hits)
    points = classify_distinct(network, found[box.holds(found)], Budget(0.3 * seconds))
    return points, float(np.fmin.reduce(network.values(ends)))


def _search(loss: Loss, box: Interval, budget: Budget, rng: np.random.Generator) -> FloatArray:
    """From the origin and from random starts of many sizes, until the budget is spent."""
    n = len(loss.variables)
    count = min(_BATCH, max(2, affordable_starts(loss, budget)))
    aims = np.resize([DOWN, FLAT], count)  # In turn.
    ends = []
    for batch in range(_MAX_BATCHES):
        sizes = 10 ** rng.uniform(-1.3, 0.3, (count, 1))  # From 0.05 to 2.
        starts = sizes * rng.normal(size=(count, n))
        if batch == 0:
            starts[1] *= 0  # The origin, as the first start that aims for any kind.
        ends.append(follow_loss(loss, np.clip(starts, box.low, box.high), aims, box, budget))
        if budget.exhausted:
            break
    return np.concatenate(ends)
