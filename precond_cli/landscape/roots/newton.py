"""Damped Newton in floats, from many starts at once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.landscape.arithmetic.budget import Budget
from precond_cli.landscape.arithmetic.floats import FloatArray, Mask
from precond_cli.landscape.losses.equations import System, SystemCost
from precond_cli.landscape.losses.loss import Loss

# Rounding keeps Newton this far from a triple root whose terms cancel.
CLOSE = 1e-4
NUDGE = 1e-2  # In a solver's units.
CALLS_PER_STEP = 100  # To NumPy, apart from those that evaluate the equations.


class Landing(NamedTuple):
    points: FloatArray
    distance: FloatArray  # The estimated distance from a root, in the solver's units.

    @property
    def close(self) -> Mask:
        return self.distance < CLOSE


class Newton:
    """Lengths are measured in `units`, one for each unknown."""

    def __init__(self, system: System, units: FloatArray, budget: Budget) -> None:
        self.system = system
        self.units = units
        self.budget = budget
        n = len(units)
        # The work of one step from one start: the equations, a linear solve, and the rest.
        self._cells = system.cost.cells + n**3 // 10 + 20 * n**2 + 200

    def affordable(self, iterations: int, share: float) -> int:
        """How many starts fit in this share of the budget."""
        return self.budget.affords(self._cells * iterations / share)

    def solve(self, starts: FloatArray, *, reach: float, iterations: int) -> Landing:
        """Each start's best iterate. No step is longer than `reach`.

        Each equation is scaled by its own slope, so that neither a tiny loss nor a flat tail
        looks like a root. The damping keeps steps from sliding along a continuum.
        """
        best = Landing(starts.copy(), np.full(len(starts), np.inf))
        active = np.arange(len(starts))  # Which start each row of x came from.
        x = starts
        with np.errstate(all="ignore"):
            for _ in range(iterations):
                self.budget.spend(self.system.cost.calls + CALLS_PER_STEP, self._cells * len(x))
                F, J = self.system.linearize(x)
                J = J * self.units
                slopes = abs(J).max(axis=2) + 1e-300
                F = F / slopes
                J = J / slopes[:, :, None]
                distance = np.linalg.norm(F, axis=1)
                better = distance < best.distance[active]
                best.points[active[better]] = x[better]
                best.distance[active[better]] = distance[better]
                # A start stops when it overflows, has arrived, or is close and gains no more.
                going = np.isfinite(distance + J.sum(axis=(1, 2))) & (distance > 1e-16)
                going &= better | (distance > 1e-12)
                if not going.any() or self.budget.overdrawn:
                    break
                active = active[going]
                x = x[going]
                F = F[going]
                J = J[going]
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
        self._loss = loss
        self._level = level

    @property
    def cost(self) -> SystemCost:
        return self._loss.slopes.cost

    def linearize(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        g, H = self._loss.slopes.linearize(points)
        height = self._loss.values(points) - self._level
        return g, H - g[:, :, None] * (g / height[:, None])[:, None, :]


def _damped_step(F: FloatArray, J: FloatArray, damping: FloatArray) -> FloatArray:
    """(JᵀJ + μI)⁻¹JᵀF"""
    Jt = J.transpose(0, 2, 1)
    normal = Jt @ J + damping[:, None, None] * np.eye(J.shape[2])
    try:
        step = np.linalg.solve(normal, Jt @ F[:, :, None])
    except np.linalg.LinAlgError:  # With many equal rows, the damping is lost in rounding.
        step = np.linalg.pinv(normal, hermitian=True) @ Jt @ F[:, :, None]
    return np.asarray(step[:, :, 0], dtype=float)


def local_dimensions(
    newton: Newton,
    roots: FloatArray,
    directions: FloatArray,
    *,
    variables: int,
    tolerance: float = CLOSE,
    iterations: int = 30,
) -> NDArray[np.intp]:
    """In how many of the orthonormal `directions` a nudge survives the way back to a root.

    That is the dimension of the set of roots there, in the first `variables` unknowns.
    """
    count, unknowns = roots.shape
    starts = roots[:, None] + NUDGE * directions * newton.units
    landing = newton.solve(starts.reshape(-1, unknowns), reach=10 * NUDGE, iterations=iterations)
    moves = (landing.points.reshape(starts.shape) - roots[:, None]) / (NUDGE * newton.units)
    has_landed = landing.distance.reshape(count, -1, 1) < tolerance
    moves = np.where(has_landed, moves, 0)[:, :, :variables]
    # The moves are the directions projected onto the set, so these are near 1 or near 0.
    singular_values = np.linalg.svd(moves, compute_uv=False)
    dimensions: NDArray[np.intp] = (singular_values > 0.5).sum(axis=1)
    return dimensions
