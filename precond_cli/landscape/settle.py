"""Damped Newton that lowers the loss, or raises it, or else shortens the gradient.

Following the loss finds the extrema that root finding misses: those at the end of a long valley,
and those among far more saddles.
"""

from typing import Any

import numpy as np

from precond_cli.landscape.budget import Budget
from precond_cli.landscape.floats import Array
from precond_cli.landscape.intervals import Interval
from precond_cli.landscape.loss import Loss

DOWN, UP, FLAT = 1.0, -1.0, 0.0
_ITERATIONS = 200


def affordable_starts(loss: Loss, budget: Budget) -> int:
    return budget.affords(_step_cells(loss) * _ITERATIONS)


def _step_cells(loss: Loss) -> int:
    n = len(loss.variables)
    return loss.slopes.cost[1] + n**3 // 4 + 60 * n**2 + 1000


def settle(
    loss: Loss, x: Array, aims: Array, box: Interval, budget: Budget, iterations: int = _ITERATIONS
) -> Array:
    """Where the starts end, in any order. Each has an aim: DOWN, UP, or FLAT for any kind."""
    (g, H), value = loss.slopes.linearize(x), loss.values(x)
    damping = np.full(len(x), 1e-2)
    going: Any = np.isfinite(H).all(axis=(1, 2))
    settled = []
    for _ in range(iterations):
        settled.append(x[~going])
        x, g, H, value, damping, aims = (a[going] for a in (x, g, H, value, damping, aims))
        if not len(x) or budget.exhausted:
            break
        budget.spend(loss.slopes.cost[0] + 100, _step_cells(loss) * len(x))
        curvatures, axes = np.linalg.eigh(H)
        top = abs(curvatures).max(axis=1)
        shift = (damping * top)[:, None] + 1e-150
        with np.errstate(all="ignore"):
            to_root = curvatures / (curvatures**2 + shift**2)
            gains = np.where(aims[:, None], aims[:, None] / (abs(curvatures) + shift), to_root)
            trial = x - (axes @ (gains * (g[:, None] @ axes)[:, 0])[:, :, None])[:, :, 0]
            (new_g, new_H), new_value = loss.slopes.linearize(trial), loss.values(trial)
            flatter = np.linalg.norm(new_g, axis=1) < np.linalg.norm(g, axis=1)
            level = abs(new_value - value) <= 1e-14 * abs(value)
        better = np.where((aims == FLAT) | level, flatter, aims * new_value < aims * value)
        better &= np.isfinite(new_H).all(axis=(1, 2)) & np.isfinite(new_value)
        for old, new in ((x, trial), (g, new_g), (H, new_H), (value, new_value)):
            old[better] = new[better]
        damping = np.maximum(damping * np.where(better, 0.3, 4), 1e-9)
        done = (abs(g).max(axis=1) <= 1e-15 * top) | (damping > 1e3)
        going = np.logical_and(~done, box.holds(x, slack=0.5))
    return np.concatenate([*settled, x])
