"""Damped Newton in floats, from many starts at once."""

from typing import NamedTuple

import numpy as np

from precond_cli.landscape.budget import Budget
from precond_cli.landscape.equations import System
from precond_cli.landscape.floats import Array, Mask
from precond_cli.landscape.loss import Loss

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
                # Far from any root, a row asks for no more than can be given.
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
