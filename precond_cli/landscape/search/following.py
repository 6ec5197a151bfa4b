"""Following the loss down or up, from many starts at once, by damped Newton steps.

This finds the extrema that root finding misses: those at the end of a long valley, and those among
far more saddles.
"""

from typing import Any

import numpy as np

from precond_cli.landscape.arithmetic.budget import Budget
from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.arithmetic.intervals import Interval
from precond_cli.landscape.losses.loss import Loss
from precond_cli.landscape.roots.newton import CALLS_PER_STEP

# A start's aim is the sign by which its loss is to be minimised.
DOWN = 1.0
UP = -1.0
FLAT = 0.0  # A shorter gradient instead, which leads to critical points of any kind.

_STEPS = 200
# The damping is a share of the largest curvature. A start gives up once it passes the most.
_FIRST_DAMPING = 1e-2
_LEAST_DAMPING = 1e-9
_MOST_DAMPING = 1e3


def affordable_starts(loss: Loss, budget: Budget) -> int:
    return budget.affords(_step_cells(loss) * _STEPS)


def _step_cells(loss: Loss) -> int:
    """The work of one step from one start: the Hessian, its eigenvectors, and the rest."""
    n = len(loss.variables)
    return loss.slopes.cost.cells + n**3 // 4 + 60 * n**2 + 1000


def follow_loss(
    loss: Loss,
    x: FloatArray,
    aims: FloatArray,
    box: Interval,
    budget: Budget,
    iterations: int = _STEPS,
) -> FloatArray:
    """Where the starts x end, in any order. Each has an aim: DOWN, UP or FLAT."""
    g, H = loss.slopes.linearize(x)
    value = loss.values(x)
    damping = np.full(len(x), _FIRST_DAMPING)
    going: Any = np.isfinite(H).all(axis=(1, 2))
    ended = []
    for _ in range(iterations):
        ended.append(x[~going])
        x, g, H, value, damping, aims = (a[going] for a in (x, g, H, value, damping, aims))
        if not len(x) or budget.exhausted:
            break
        budget.spend(loss.slopes.cost.calls + CALLS_PER_STEP, _step_cells(loss) * len(x))
        curvatures, axes = np.linalg.eigh(H)
        top = abs(curvatures).max(axis=1)
        shift = (damping * top)[:, None] + 1e-150
        with np.errstate(all="ignore"):
            trial = x - _step(g, curvatures, axes, aims, shift)
            new_g, new_H = loss.slopes.linearize(trial)
            new_value = loss.values(trial)
            is_flatter = np.linalg.norm(new_g, axis=1) < np.linalg.norm(g, axis=1)
            is_level = abs(new_value - value) <= 1e-14 * abs(value)
        # Where the loss changes only by rounding, the gradient judges the step.
        better = np.where((aims == FLAT) | is_level, is_flatter, aims * new_value < aims * value)
        better &= np.isfinite(new_H).all(axis=(1, 2)) & np.isfinite(new_value)
        for old, new in ((x, trial), (g, new_g), (H, new_H), (value, new_value)):
            old[better] = new[better]
        damping = np.maximum(damping * np.where(better, 0.3, 4), _LEAST_DAMPING)
        has_arrived = abs(g).max(axis=1) <= 1e-15 * top
        is_stuck = damping > _MOST_DAMPING
        going = ~has_arrived & ~is_stuck & box.holds(x, slack=0.5)
    return np.concatenate([*ended, x])


def _step(
    g: FloatArray, curvatures: FloatArray, axes: FloatArray, aims: FloatArray, shift: FloatArray
) -> FloatArray:
    """Newton's step along each axis of the Hessian, damped by `shift`.

    For DOWN and UP, every curvature counts as having the aim's sign, which leads away from saddles.
    """
    aims = aims[:, None]
    to_any_root = curvatures / (curvatures**2 + shift**2)
    to_extremum = aims / (abs(curvatures) + shift)
    gains = np.where(aims == FLAT, to_any_root, to_extremum)
    slopes = (g[:, None] @ axes)[:, 0]
    step: FloatArray = (axes @ (gains * slopes)[:, :, None])[:, :, 0]
    return step
