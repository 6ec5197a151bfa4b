"""Hits: the places in a box where Newton in floats comes close to a root."""

import numpy as np

from precond_cli.landscape.arithmetic.budget import Budget
from precond_cli.landscape.arithmetic.floats import FloatArray, Mask
from precond_cli.landscape.arithmetic.intervals import Interval
from precond_cli.landscape.losses.equations import System
from precond_cli.landscape.losses.formula_loss import FormulaLoss
from precond_cli.landscape.roots.newton import Newton
from precond_cli.landscape.search.following import DOWN, UP, affordable_starts, follow_loss

_DESCENTS = 60
_ITERATIONS = 60
_STARTS_PER_BOX = 30
_MIN_STARTS = 4


class HitFinder:
    """Lengths are measured in `units`, which are a tenth of the box's sides.

    The system of a kink has further unknowns after the variables: its jumps, from 0 to 1.
    """

    def __init__(self, loss: FormulaLoss, box: Interval, budget: Budget, seed: int) -> None:
        self.loss = loss
        self.box = box
        self.budget = budget
        self.size = len(loss.variables)
        self.units = (box.high - box.low) / 10
        self._rng = np.random.default_rng(seed)

    def newton(self, system: System, *, jumps: int = 0) -> Newton:
        return Newton(system, np.append(self.units, np.ones(jumps)), self.budget)

    def extrema(self) -> FloatArray:
        """Hits from going down the loss, and up it, from starts both near the middle and far."""
        with self.budget.portion(0.4 * self.budget.seconds) as allowance:
            count = min(_DESCENTS, max(1, affordable_starts(self.loss, allowance) // 2))
            offsets = self._rng.uniform(-1, 1, (count, self.size)) * self.box.radius
            near_or_far = np.resize([0.3, 1], (count, 1))  # `resize` repeats the list.
            starts = self.box.middle + offsets * near_or_far
            aims = np.resize([DOWN, DOWN, UP], count)
            iterations = 200 + 8 * self.size
            ends = follow_loss(self.loss, starts, aims, self.box, allowance, iterations)
        return self._landed(self.newton(self.loss.stationary), ends, _ITERATIONS // 2)

    def from_boxes(
        self, system: System, boxes: Interval, *, most: int, jumps: int = 0
    ) -> FloatArray:
        """Hits from at most `most` random starts, spread evenly over these boxes."""
        newton = self.newton(system, jumps=jumps)
        affordable = max(_MIN_STARTS, newton.affordable(_ITERATIONS, share=0.3))
        count = min(most, _STARTS_PER_BOX * len(boxes.low), affordable)
        chosen = boxes.pick(np.resize(self._rng.permutation(len(boxes.low)), count))
        starts = self._rng.uniform(chosen.low, chosen.high)
        # Round starts land on round points, which make the best representatives.
        grid = 10 ** np.floor(np.log10(self.units) + 0.5)
        starts[::3] = (starts[::3] / grid).round() * grid
        starts[0] = 0
        starts = np.clip(starts, self.box.low, self.box.high)
        starts = np.column_stack([starts, np.full((count, jumps), 0.5)])
        return self._landed(newton, starts, _ITERATIONS)

    def _landed(self, newton: Newton, starts: FloatArray, iterations: int) -> FloatArray:
        """The distinct roots in the box that Newton comes close to."""
        landing = newton.solve(starts, reach=1, iterations=iterations)
        hits = landing.points[landing.close]
        is_defined = np.isfinite(self.loss.values(hits[:, : self.size]))
        hits = hits[self.allowed(hits, slack=1e-4) & is_defined]
        places = (hits[:, : self.size] / self.units).round(6) + 0.0  # Adding zero turns -0 into 0.
        _, first_at_each_place = np.unique(places, axis=0, return_index=True)
        distinct: FloatArray = hits[np.sort(first_at_each_place)]
        return distinct

    def allowed(self, points: FloatArray, *, slack: float) -> Mask:
        """Which points have their variables in the box, and their jumps from 0 to 1."""
        allowed: Mask = self.box.holds(points[:, : self.size], slack)
        allowed &= Interval(0, 1).holds(points[:, self.size :], slack)
        return allowed
