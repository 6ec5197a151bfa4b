"""Interval branch and prune: the proof that a list of critical points is complete.

For a box X with middle m, and any matrix Y, every root of F in X lies in Krawczyk's box
K = m − Y·F(m) + (I − Y·J(X))·(X − m). If K lies strictly inside X, X holds exactly one root.
"""

from typing import NamedTuple

import numpy as np

from precond_cli.landscape.arithmetic.floats import EPSILON, Array, Mask
from precond_cli.landscape.arithmetic.intervals import Interval, enclose, join, outward
from precond_cli.landscape.budget import Budget
from precond_cli.landscape.losses.loss import Equations, FormulaLoss

MAX_ROOTS = 20_000
_SMALL = 1e-6  # A box this narrow, for its place, is tested for a single root,
_SMALLEST = 1e-11  # and one this narrow is given up.
_CUT = 0.4871  # Off centre, so that a root at a round number does not land on a cut.
_FEW_BOXES = 48
_CROWD = 1000
_MAX_ROUND = 8192
_PROOF_STEPS = 5
_INTERVAL_COST = 16  # Float operations in one interval operation.


class _Step(NamedTuple):
    krawczyk: Interval  # Unbounded where the loss is not smooth.
    empty: Mask
    influence: Array  # (boxes, variables): how much each side's width blurs the equations.


class Pruner:
    """Keeps the boxes that may still hold unknown critical points, and the roots proven so far."""

    def __init__(self, loss: FormulaLoss, box: Interval, system: Equations | None = None) -> None:
        """`system` has the same solutions as the loss's own equations, which are the default."""
        self.loss = loss
        self.box = box
        self.system = system or loss.stationary
        self.size = len(loss.variables)
        self.pending = box.reshape(1, self.size)
        self.abandoned = self.roots = self.pending.pick(slice(0))
        self._unit = np.minimum(1.0, box.high - box.low)

    @property
    def complete(self) -> bool:
        return not len(self.pending.low) + len(self.abandoned.low)

    @property
    def leftover(self) -> Interval:
        return join([self.pending, self.abandoned])

    @property
    def share_left(self) -> float:
        """Of the box's volume."""
        return float((self.leftover.radius / self.box.radius).prod(axis=1).sum())

    def leave_out(self, hole: float) -> None:
        """Keep only the slabs around a cube of this reach."""
        n = self.size
        low, high = (np.tile(end, (2, n, 1)) for end in self.box)
        done = np.tri(n, k=-1, dtype=bool)
        low[:, done], high[:, done] = -hole, hole
        np.fill_diagonal(high[0], -hole)
        np.fill_diagonal(low[1], hole)
        self.pending = Interval(low, high).reshape(2 * n, n)

    def run(self, budget: Budget) -> None:
        calls, cells = self.system.cost
        cells = _INTERVAL_COST * cells + self.size**3 + 60 * self.size**2 + 200
        urgent = 0
        while len(self.pending.low) and len(self.roots.low) < MAX_ROOTS:
            count = urgent or min(budget.affords(cells), _MAX_ROUND)
            if not count:
                return
            boxes, waiting = self.pending.pick(slice(count)), self.pending.pick(slice(count, None))
            budget.spend(_INTERVAL_COST * calls + 400, cells * len(boxes.low))
            with np.errstate(all="ignore"):
                shrinking, halves = self._advance(boxes)
            self.pending = join([shrinking, waiting, halves])
            # Boxes that close in on a root go first, ahead of the crowd along a continuum.
            crowded = len(self.pending.low) > _CROWD and not budget.overdrawn
            urgent = len(shrinking.low) if crowded else 0

    @property
    def calls_per_proof(self) -> int:
        """In NumPy calls. On a huge graph, even one box takes seconds."""
        return _INTERVAL_COST * self.system.cost[0] * _PROOF_STEPS

    def abandon_near(self, centre: Array, distance: float) -> None:
        """Stop refining around a point that no box can isolate."""
        reach = distance * np.maximum(abs(centre), self._unit)
        near = ((self.pending.low > centre - reach) & (self.pending.high < centre + reach)).all(1)
        self.abandoned = join([self.abandoned, self.pending.pick(near)])
        self.pending = self.pending.pick(~near)

    def _widths(self, boxes: Interval) -> Array:
        widths: Array = (boxes.high - boxes.low) / np.maximum(abs(boxes.middle), self._unit)
        return widths

    def _advance(self, boxes: Interval) -> tuple[Interval, Interval]:
        """Discard, shrink, prove or split each box. Returns those that shrank, and the halves."""
        residuals = enclose(self.system.residuals, boxes, self.loss.columns)
        boxes = boxes.pick(residuals.holds_zero().all(axis=1))
        (low, high), empty, influence = self._step(boxes)
        shrunk = Interval(np.fmax(boxes.low, low), np.fmin(boxes.high, high))
        alive = ~empty & (shrunk.low <= shrunk.high).all(axis=1)
        boxes, shrunk = boxes.pick(alive), shrunk.pick(alive)
        influence = influence[alive]
        widths = self._widths(shrunk).max(axis=1)
        unsettled = np.ones(len(widths), dtype=bool)
        if (small := widths < _SMALL).any():
            unsettled[small] = ~self.prove(shrunk.pick(small))
        self.abandoned = join([self.abandoned, shrunk.pick(unsettled & (widths < _SMALLEST))])
        unsettled &= widths >= _SMALLEST
        shrinking = widths < 0.5 * self._widths(boxes).max(axis=1)
        stuck = unsettled & ~shrinking
        halves = self._split(shrunk.pick(stuck), influence[stuck])
        return shrunk.pick(unsettled & shrinking), halves

    def _split(self, boxes: Interval, influence: Array) -> Interval:
        """Halve across the most influential side; again while there are too few to vectorise."""
        while len(boxes.low):
            scores = np.where(self._widths(boxes) < _SMALLEST, -1, influence)
            cut = np.arange(self.size) == scores.argmax(axis=1)[:, None]
            place = np.clip((1 - _CUT) * boxes.low + _CUT * boxes.high, *boxes)
            lower = Interval(boxes.low, np.where(cut, place, boxes.high))
            boxes = join([lower, Interval(np.where(cut, place, boxes.low), boxes.high)])
            influence = np.tile(np.where(cut, influence / 2, influence), (2, 1))
            if len(boxes.low) >= _FEW_BOXES or self.system.cost[1] > 100 * self.system.cost[0]:
                break
        return boxes

    def _step(self, boxes: Interval) -> _Step:
        count, n = boxes.low.shape
        columns = self.loss.columns
        m, r = boxes.middle, boxes.radius[:, :, None]
        at_middle = enclose(self.system.residuals, Interval(m, m), columns).reshape(count, n, 1)
        slopes = enclose(self.system.with_jacobian, boxes, columns).pick(np.s_[:, n:])
        slopes = slopes.reshape(count, n, n)
        smooth, undefined = self.loss.domain(boxes)
        F, dF = at_middle.middle, at_middle.radius
        J, dJ = slopes.middle, slopes.radius

        rounding = 4 * (n + 2) * EPSILON  # Covers the products and sums below.
        bound = abs(J) + dJ
        beyond_reach = (abs(F) > (1 + rounding) * (dF + bound @ r) + 1e-300).any(axis=(1, 2))
        Y = _approximate_inverse(J)
        contraction = abs(np.eye(n) - Y @ J) + abs(Y) @ (dJ + rounding * abs(J))
        spread = (1 + rounding) * (contraction @ r + abs(Y) @ (dF + rounding * abs(F)))[:, :, 0]
        centre = m - (Y @ F)[:, :, 0]
        spread += 2 * EPSILON * abs(centre) + 1e-300
        usable = smooth[:, None] & np.isfinite(centre + spread)
        low, high = outward(centre - spread, centre + spread)
        krawczyk = Interval(np.where(usable, low, -np.inf), np.where(usable, high, np.inf))

        smear = bound * r.transpose(0, 2, 1)
        influence = (smear / (smear.sum(axis=2, keepdims=True) + 1e-300)).sum(axis=1)
        extent = boxes.radius / self.box.radius
        extent /= extent.max(axis=1, keepdims=True)
        informative = smooth & np.isfinite(influence).all(axis=1)
        influence = np.where(informative[:, None], influence, 0) + 0.25 * extent
        return _Step(krawczyk, undefined | (smooth & beyond_reach), influence)

    def prove(self, boxes: Interval) -> Mask:
        """Which boxes hold no root but one that is now in `roots`. A box may be a single point."""
        proven = np.zeros(len(boxes.low), dtype=bool)
        trying = np.arange(len(proven))
        with np.errstate(all="ignore"):
            # Each Krawczyk box holds all the roots of the one before, so none is lost on the way.
            for _ in range(_PROOF_STEPS):
                if not len(trying):
                    break
                margin = 0.2 * boxes.radius + 4 * EPSILON * abs(boxes.middle) + 1e-290
                boxes = outward(boxes.low - margin, boxes.high + margin)
                image = self._step(boxes).krawczyk
                inside = ((image.low > boxes.low) & (image.high < boxes.high)).all(axis=1)
                if inside.any():
                    self._record(image.pick(inside))
                proven[trying[inside]] = True
                hopeful = ~inside & (self._widths(image).max(axis=1) < 100 * _SMALL)
                boxes, trying = image.pick(hopeful), trying[hopeful]
        return proven

    def _record(self, roots: Interval) -> None:
        for _ in range(2):
            low, high = self._step(roots).krawczyk
            roots = Interval(np.fmax(roots.low, low), np.fmin(roots.high, high))
        inside = ((roots.high >= self.box.low) & (roots.low <= self.box.high)).all(axis=1)
        self.roots = join([self.roots, roots.pick(inside)])

    def distinct_roots(self) -> Interval:
        """A tight box around each proven root. Neighbouring boxes may have proven the same one."""
        weights = np.sqrt(np.arange(2, self.size + 2) + np.pi)  # No lattice lines up with these.
        roots = self.roots.pick(np.argsort(self.roots.low @ weights, kind="stable"))
        starts = roots.low @ weights
        ends = np.searchsorted(
            starts, roots.high @ weights + 1e-14 * abs(roots.high) @ weights, "right"
        )
        repeated = np.zeros(len(starts), dtype=bool)
        for i in np.flatnonzero(ends > np.arange(1, len(starts) + 1)):
            later = slice(i + 1, ends[i])
            overlap = (roots.low[later] <= roots.high[i]) & (roots.high[later] >= roots.low[i])
            repeated[later] |= overlap.all(axis=1)
        return roots.pick(~repeated)


def _approximate_inverse(matrices: Array) -> Array:
    """Krawczyk's test is valid for any Y, so a singular matrix may be given the identity."""
    identity = np.eye(matrices.shape[-1])
    scales = abs(matrices).max(axis=2, keepdims=True)
    scales = np.where(np.isfinite(scales) & (scales > 1e-290), scales, 1)
    scaled = np.nan_to_num(matrices / scales, nan=0, posinf=0, neginf=0) + 1e-15 * identity
    singular = ~np.isfinite(np.linalg.slogdet(scaled)[1])
    inverse: Array = np.linalg.inv(np.where(singular[:, None, None], identity, scaled))
    return inverse / scales.transpose(0, 2, 1)
