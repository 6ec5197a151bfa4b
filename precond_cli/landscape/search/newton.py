"""Damped Newton in floats, from many starts at once.

`Newton` finds roots of equations. `settle` follows the loss down or up, and so finds the extrema
that root finding misses: those at the end of a long valley, and those among far more saddles.
"""

from typing import Any, NamedTuple

import numpy as np

from precond_cli.landscape.arithmetic.floats import Array, Mask
from precond_cli.landscape.arithmetic.intervals import Interval
from precond_cli.landscape.budget import Budget
from precond_cli.landscape.losses.loss import Loss, System

# Rounding keeps Newton this far from a triple root whose terms cancel.
CLOSE = 1e-4


class Landing(NamedTuple):
    points: Array
    distance: Array  # The estimated distance from a root, in the solver's units.

    @property
    def close(self) -> Mask:
        return self.distance < CLOSE


class Newton:
    """Lengths are measured in `units`, one for each unknown."""

    def __init__(self, system: System, units: Array, budget: Budget) -> None:
        self.system, self.units, self.budget = system, units, budget
        self._cells = system.cost[1] + len(units) ** 3 // 10 + 20 * len(units) ** 2 + 200

    def affordable(self, iterations: int, share: float) -> int:
        """How many starts fit in this share of the budget."""
        return self.budget.affords(self._cells * iterations / share)

    def solve(self, starts: Array, *, reach: float, iterations: int) -> Landing:
        """Each start's best iterate. No step is longer than `reach`.

        Each equation is scaled by its own slope, so that neither a tiny loss nor a flat tail
        looks like a root. The damping keeps steps from sliding along a continuum.
        """
        best = Landing(starts.copy(), np.full(len(starts), np.inf))
        active, x = np.arange(len(starts)), starts
        with np.errstate(all="ignore"):
            for _ in range(iterations):
                self.budget.spend(self.system.cost[0] + 100, self._cells * len(x))
                F, J = self.system.linearize(x)
                J = J * self.units
                slopes = abs(J).max(axis=2) + 1e-300
                F, J = F / slopes, J / slopes[:, :, None]
                distance = np.linalg.norm(F, axis=1)
                better = distance < best.distance[active]
                best.points[active[better]] = x[better]
                best.distance[active[better]] = distance[better]
                going = np.isfinite(distance + J.sum(axis=(1, 2))) & (distance > 1e-16)
                going &= better | (distance > 1e-12)
                if not going.any() or self.budget.overdrawn:
                    break
                active, x, F, J = active[going], x[going], F[going], J[going]
                # Far from any root, a residual is capped at what one step could remove.
                F = np.clip(F, -reach, reach)
                damping = (F**2).sum(axis=1) / (2 * reach) ** 2 + 1e-14
                x = x - _damped_step(F, J, damping) * self.units
        return best


class Repelled:
    """Newton's equations for log|L − level|, scaled back to the gradient.

    A continuum at that level is a pole here, so it no longer draws starts away from the isolated
    points beside it.
    """

    def __init__(self, loss: Loss, level: float) -> None:
        self._loss, self._level = loss, level

    @property
    def cost(self) -> tuple[int, int]:
        return self._loss.slopes.cost

    def linearize(self, points: Array) -> tuple[Array, Array]:
        g, H = self._loss.slopes.linearize(points)
        height = self._loss.values(points) - self._level
        return g, H - g[:, :, None] * (g / height[:, None])[:, None, :]


def _damped_step(F: Array, J: Array, damping: Array) -> Array:
    """(JᵀJ + μI)⁻¹JᵀF"""
    Jt = J.transpose(0, 2, 1)
    normal = Jt @ J + damping[:, None, None] * np.eye(J.shape[2])
    try:
        step = np.linalg.solve(normal, Jt @ F[:, :, None])
    except np.linalg.LinAlgError:  # With many equal rows, the damping is lost in rounding.
        step = np.linalg.pinv(normal, hermitian=True) @ Jt @ F[:, :, None]
    return np.asarray(step[:, :, 0], dtype=float)


DOWN, UP, FLAT = 1.0, -1.0, 0.0
_SETTLING_STEPS = 200


def affordable_starts(loss: Loss, budget: Budget) -> int:
    return budget.affords(_step_cells(loss) * _SETTLING_STEPS)


def _step_cells(loss: Loss) -> int:
    n = len(loss.variables)
    return loss.slopes.cost[1] + n**3 // 4 + 60 * n**2 + 1000


def settle(
    loss: Loss,
    x: Array,
    aims: Array,
    box: Interval,
    budget: Budget,
    iterations: int = _SETTLING_STEPS,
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
