"""A sample of a network's critical points. There are far too many to list, in symmetric copies."""

from typing import Any

import numpy as np

from precond_cli.landscape.budget import Budget
from precond_cli.landscape.floats import Array
from precond_cli.landscape.intervals import Interval
from precond_cli.landscape.loss import Loss
from precond_cli.landscape.network import Network
from precond_cli.landscape.point import Point
from precond_cli.landscape.rounded import classify_distinct, distinct

_WIDTHS = (1, 2, 3, 4, 6)
_BATCH = 50
_MAX_BATCHES = 8
_ITERATIONS = 200
_COPIES = 3


def survey(network: Network, box: Interval, seconds: float, seed: int) -> list[Point]:
    """Search the network, and narrower ones too: their critical points are among its saddles."""
    rng, widest = np.random.default_rng(seed), max(network.sizes[1:-1], default=0)
    hits = [_search(network, box, Budget(0.35 * seconds), rng)]
    widths = [width for width in _WIDTHS if width < widest]
    for narrow in map(network.narrowed, widths):
        whole = Interval(box.low.min(), box.high.max())
        for point in _search(narrow, whole, Budget(0.35 * seconds / len(widths)), rng):
            hits.append(np.array([network.widened(narrow, point, rng) for _ in range(_COPIES)]))
    found = np.concatenate(hits)
    return classify_distinct(network, found[box.holds(found)], Budget(0.3 * seconds))


def _search(loss: Loss, box: Interval, budget: Budget, rng: np.random.Generator) -> Array:
    """From the origin and from random starts of many sizes, until the budget is spent."""
    n = len(loss.variables)
    count = min(_BATCH, max(2, budget.affords(_step_cells(loss) * _ITERATIONS)))
    ends = []
    for batch in range(_MAX_BATCHES):
        starts = 10 ** rng.uniform(-1.3, 0.3, (count, 1)) * rng.normal(size=(count, n))
        starts[1] *= batch > 0
        ends.append(_settle(loss, np.clip(starts, *box), box, budget))
        if budget.exhausted:
            break
    return distinct(loss, np.concatenate(ends))


def _step_cells(loss: Loss) -> int:
    n = len(loss.variables)
    return loss.slopes.cost[1] + n**3 // 4 + 60 * n**2 + 1000


def _settle(loss: Loss, x: Array, box: Interval, budget: Budget) -> Array:
    """Damped Newton. Every other start lowers the loss, and the rest the gradient's length."""
    (g, H), value = loss.slopes.linearize(x), loss.values(x)
    damping, downhill = np.full(len(x), 1e-2), np.arange(len(x)) % 2 == 0
    going: Any = np.isfinite(H).all(axis=(1, 2))
    settled = [x[:0]]
    for _ in range(_ITERATIONS):
        x, g, H, value, damping, downhill = (a[going] for a in (x, g, H, value, damping, downhill))
        if not len(x) or budget.exhausted:
            break
        budget.spend(loss.slopes.cost[0] + 100, _step_cells(loss) * len(x))
        curvatures, axes = np.linalg.eigh(H)
        top = abs(curvatures).max(axis=1)
        shift = (damping * top)[:, None] + 1e-150
        with np.errstate(all="ignore"):
            to_root = curvatures / (curvatures**2 + shift**2)
            gains = np.where(downhill[:, None], 1 / (abs(curvatures) + shift), to_root)
            trial = x - (axes @ (gains * (g[:, None] @ axes)[:, 0])[:, :, None])[:, :, 0]
            (new_g, new_H), new_value = loss.slopes.linearize(trial), loss.values(trial)
            flatter = np.linalg.norm(new_g, axis=1) < np.linalg.norm(g, axis=1)
            level = abs(new_value - value) <= 1e-14 * abs(value)
        better = np.where(downhill & ~level, new_value < value, flatter)
        better &= np.isfinite(new_H).all(axis=(1, 2))
        for old, new in ((x, trial), (g, new_g), (H, new_H), (value, new_value)):
            old[better] = new[better]
        damping = np.maximum(damping * np.where(better, 0.3, 4), 1e-9)
        done = (abs(g).max(axis=1) <= 1e-15 * top) | (damping > 1e3)
        settled.append(x[done])
        going = np.logical_and(~done, box.holds(x, slack=0.5))
    return np.concatenate([*settled, x])
