"""Interval branch and prune: the proof that a list of critical points is complete.

For a box X with middle m, and any matrix Y, every root of F in X lies in Krawczyk's box
K = m − Y·F(m) + (I − Y·J(X))·(X − m). If K lies strictly inside X, X holds exactly one root.
"""

from typing import NamedTuple

import numpy as np

from precond_cli.landscape.arithmetic.budget import Budget
from precond_cli.landscape.arithmetic.floats import EPSILON, FloatArray, Mask
from precond_cli.landscape.arithmetic.intervals import Interval, join, outward
from precond_cli.landscape.losses.equations import Equations
from precond_cli.landscape.losses.formula_loss import FormulaLoss

MAX_ROOTS = 20_000
_SMALL = 1e-6  # A box this narrow, for its place, is tested for a single root,
_SMALLEST = 1e-11  # and one this narrow is given up.
_CUT = 0.4871  # Off centre, so that a root at a round number does not land on a cut.
_FEW_BOXES = 48  # Fewer than this leave NumPy's calls, and not its arithmetic, as the main cost.
_CROWD = 1000
_MAX_ROUND = 8192  # Boxes that are worked on at once.
_PROOF_STEPS = 5
_INTERVAL_COST = 16  # Float operations in one interval operation.
_CALLS_PER_ROUND = 400  # To NumPy, apart from those that evaluate the equations.
_TINY = 1e-300  # Added to a bound, it covers underflow. Added to a divisor, it keeps zero away.


class _Step(NamedTuple):
    """What one step of Krawczyk's method shows of each box."""

    krawczyk: Interval  # Unbounded where the loss is not smooth.
    empty: Mask  # It holds no root.
    influence: FloatArray  # (boxes, variables): how much each side's width blurs the equations.


class Pruner:
    """Keeps the boxes that may still hold unknown critical points, and the roots proven so far."""

    def __init__(self, loss: FormulaLoss, box: Interval, system: Equations | None = None) -> None:
        """`system` has the same solutions as the loss's own equations, which are the default."""
        self.loss = loss
        self.box = box
        self.system = system or loss.stationary
        self.size = len(loss.variables)
        no_boxes = Interval(np.empty((0, self.size)), np.empty((0, self.size)))
        self.pending = box.reshape(1, self.size)  # Still to be worked on.
        self.abandoned = no_boxes  # Neither proven nor ruled out, and not worth more work.
        self.roots = no_boxes  # Each holds exactly one root.
        self._unit = np.minimum(1.0, box.high - box.low)  # What a width near zero is compared with.

    @property
    def has_pending(self) -> bool:
        return len(self.pending.low) > 0

    @property
    def root_count(self) -> int:
        """A root may count twice, if two boxes proved it."""
        return len(self.roots.low)

    @property
    def complete(self) -> bool:
        return not self.has_pending and len(self.abandoned.low) == 0

    @property
    def leftover(self) -> Interval:
        return join([self.pending, self.abandoned])

    @property
    def share_left(self) -> float:
        """Of the box's volume."""
        return float((self.leftover.radius / self.box.radius).prod(axis=1).sum())

    def leave_out(self, hole: float) -> None:
        """Keep only the slabs around a cube of this reach: one below and one above it on each axis.

        So that they do not overlap, the slabs of an axis span only the cube on the earlier axes.
        """
        n = self.size
        low, high = (np.tile(end, (2, n, 1)) for end in self.box)  # (side, slab's axis, variable)
        is_earlier = np.tri(n, k=-1, dtype=bool)
        low[:, is_earlier] = -hole
        high[:, is_earlier] = hole
        np.fill_diagonal(high[0], -hole)
        np.fill_diagonal(low[1], hole)
        self.pending = Interval(low, high).reshape(2 * n, n)

    def run(self, budget: Budget) -> None:
        """Work on the pending boxes, in rounds, until none is left or the budget is spent."""
        n = self.size
        calls = _INTERVAL_COST * self.system.cost.calls + _CALLS_PER_ROUND
        cells_per_box = _INTERVAL_COST * self.system.cost.cells + n**3 + 60 * n**2 + 200
        urgent = 0
        while self.has_pending and self.root_count < MAX_ROOTS:
            count = urgent if urgent else min(budget.affords(cells_per_box), _MAX_ROUND)
            if count == 0:
                return
            boxes = self.pending.pick(np.s_[:count])
            waiting = self.pending.pick(np.s_[count:])
            budget.spend(calls, cells_per_box * len(boxes.low))
            with np.errstate(all="ignore"):
                shrinking, halves = self._advance(boxes)
            self.pending = join([shrinking, waiting, halves])
            # Boxes that close in on a root go first, ahead of the crowd along a continuum.
            is_crowded = len(self.pending.low) > _CROWD
            urgent = len(shrinking.low) if is_crowded and not budget.overdrawn else 0

    @property
    def calls_per_proof(self) -> int:
        """In NumPy calls. On a huge graph, even one box takes seconds."""
        return _INTERVAL_COST * self.system.cost.calls * _PROOF_STEPS

    def abandon_near(self, centre: FloatArray, distance: float) -> None:
        """Stop refining around a point that no box can isolate."""
        reach = distance * np.maximum(abs(centre), self._unit)
        within = (self.pending.low > centre - reach) & (self.pending.high < centre + reach)
        near = within.all(axis=1)
        self.abandoned = join([self.abandoned, self.pending.pick(near)])
        self.pending = self.pending.pick(~near)

    def _widths(self, boxes: Interval) -> FloatArray:
        """Of each side, relative to the box's distance from zero."""
        widths: FloatArray = (boxes.high - boxes.low) / np.maximum(abs(boxes.middle), self._unit)
        return widths

    def _advance(self, boxes: Interval) -> tuple[Interval, Interval]:
        """Discard, shrink, prove or split each box. Returns those that shrank, and the halves."""
        boxes = boxes.pick(self.system.may_vanish(boxes))
        step = self._step(boxes)
        shrunk = _overlap(boxes, step.krawczyk)
        alive = ~step.empty & (shrunk.low <= shrunk.high).all(axis=1)
        boxes = boxes.pick(alive)
        shrunk = shrunk.pick(alive)
        influence = step.influence[alive]

        widths = self._widths(shrunk).max(axis=1)
        unproven = np.ones(len(widths), dtype=bool)
        small = widths < _SMALL
        if small.any():
            unproven[small] = ~self.prove(shrunk.pick(small))
        self.abandoned = join([self.abandoned, shrunk.pick(unproven & (widths < _SMALLEST))])

        still_open = unproven & (widths >= _SMALLEST)
        shrinking = widths < 0.5 * self._widths(boxes).max(axis=1)
        stuck = still_open & ~shrinking
        halves = self._split(shrunk.pick(stuck), influence[stuck])
        return shrunk.pick(still_open & shrinking), halves

    def _split(self, boxes: Interval, influence: FloatArray) -> Interval:
        """Halve across the most influential side; again while there are too few to vectorise."""
        cost = self.system.cost
        is_one_box_costly = cost.cells > 100 * cost.calls  # As with many rows of data.
        while len(boxes.low):
            scores = np.where(self._widths(boxes) < _SMALLEST, -1, influence)
            is_cut = np.arange(self.size) == scores.argmax(axis=1)[:, None]
            place = np.clip((1 - _CUT) * boxes.low + _CUT * boxes.high, boxes.low, boxes.high)
            lower = Interval(boxes.low, np.where(is_cut, place, boxes.high))
            upper = Interval(np.where(is_cut, place, boxes.low), boxes.high)
            boxes = join([lower, upper])
            influence = np.tile(np.where(is_cut, influence / 2, influence), (2, 1))
            if len(boxes.low) >= _FEW_BOXES or is_one_box_costly:
                break
        return boxes

    def _step(self, boxes: Interval) -> _Step:
        """Krawczyk's box, with each interval as its middle and radius: m ± r, F ± dF and J ± dJ."""
        count, n = boxes.low.shape
        m = boxes.middle
        r = boxes.radius[:, :, None]
        at_middle = self.system.enclose_residuals(Interval(m, m)).reshape(count, n, 1)
        F, dF = at_middle.middle, at_middle.radius
        slopes = self.system.enclose_jacobian(boxes)
        J, dJ = slopes.middle, slopes.radius
        domain = self.loss.domain(boxes)

        rounding = 4 * (n + 2) * EPSILON  # Covers the products and sums below.
        steepest = abs(J) + dJ
        # By the mean value theorem, a residual this large cannot fall to zero within the box.
        cannot_vanish = (abs(F) > (1 + rounding) * (dF + steepest @ r) + _TINY).any(axis=(1, 2))

        Y = _approximate_inverse(J)
        contraction = abs(np.eye(n) - Y @ J) + abs(Y) @ (dJ + rounding * abs(J))
        radius = (1 + rounding) * (contraction @ r + abs(Y) @ (dF + rounding * abs(F)))[:, :, 0]
        centre = m - (Y @ F)[:, :, 0]
        radius += 2 * EPSILON * abs(centre) + _TINY
        usable = domain.smooth[:, None] & np.isfinite(centre + radius)
        low, high = outward(centre - radius, centre + radius)
        return _Step(
            krawczyk=Interval(np.where(usable, low, -np.inf), np.where(usable, high, np.inf)),
            empty=domain.undefined | (domain.smooth & cannot_vanish),
            influence=self._influence(boxes, steepest * r.mT, domain.smooth),
        )

    def _influence(self, boxes: Interval, blur: FloatArray, smooth: Mask) -> FloatArray:
        """Each side's share of the blur (boxes, equations, variables), summed over the equations.

        Long sides get a little more, which decides where the blur says nothing.
        """
        shares = (blur / (blur.sum(axis=2, keepdims=True) + _TINY)).sum(axis=1)
        informative = smooth & np.isfinite(shares).all(axis=1)
        extent = boxes.radius / self.box.radius
        extent /= extent.max(axis=1, keepdims=True)
        influence: FloatArray = np.where(informative[:, None], shares, 0) + 0.25 * extent
        return influence

    def prove(self, boxes: Interval) -> Mask:
        """Which boxes hold no root but one that is now in `roots`. A box may be a single point."""
        proven = np.zeros(len(boxes.low), dtype=bool)
        trying = np.arange(len(proven))
        with np.errstate(all="ignore"):
            # Each Krawczyk box holds all the roots of the one before, so none is lost on the way.
            for _ in range(_PROOF_STEPS):
                if not len(trying):
                    break
                # Its image must fit strictly inside, so each box first grows a little.
                margin = 0.2 * boxes.radius + 4 * EPSILON * abs(boxes.middle) + 1e-290
                boxes = outward(boxes.low - margin, boxes.high + margin)
                image = self._step(boxes).krawczyk
                inside = ((image.low > boxes.low) & (image.high < boxes.high)).all(axis=1)
                if inside.any():
                    self._record(image.pick(inside))
                proven[trying[inside]] = True
                hopeful = ~inside & (self._widths(image).max(axis=1) < 100 * _SMALL)
                boxes = image.pick(hopeful)
                trying = trying[hopeful]
        return proven

    def _record(self, roots: Interval) -> None:
        """Tighten the boxes of these proven roots, and keep those that touch the whole box."""
        for _ in range(2):
            roots = _overlap(roots, self._step(roots).krawczyk)
        inside = ((roots.high >= self.box.low) & (roots.low <= self.box.high)).all(axis=1)
        self.roots = join([self.roots, roots.pick(inside)])

    def distinct_roots(self) -> Interval:
        """A tight box around each proven root. Neighbouring boxes may have proven the same one."""
        # Sorted by their shadows on a line, boxes need comparing only where the shadows overlap.
        line = np.sqrt(np.arange(2, self.size + 2) + np.pi)  # No lattice lines up with this.
        roots = self.roots.pick(np.argsort(self.roots.low @ line, kind="stable"))
        shadow_starts = roots.low @ line
        shadow_ends = roots.high @ line + 1e-14 * abs(roots.high) @ line
        first_clear = np.searchsorted(shadow_starts, shadow_ends, side="right")
        count = len(shadow_starts)
        repeated = np.zeros(count, dtype=bool)
        for i in np.flatnonzero(first_clear > np.arange(count) + 1):
            later = slice(i + 1, first_clear[i])
            overlaps = (roots.low[later] <= roots.high[i]) & (roots.high[later] >= roots.low[i])
            repeated[later] |= overlaps.all(axis=1)
        return roots.pick(~repeated)


def _overlap(a: Interval, b: Interval) -> Interval:
    """What both hold. Where that is nothing, the ends cross."""
    return Interval(np.fmax(a.low, b.low), np.fmin(a.high, b.high))


def _approximate_inverse(matrices: FloatArray) -> FloatArray:
    """Krawczyk's test is valid for any Y, so a singular matrix may be given the identity."""
    identity = np.eye(matrices.shape[-1])
    scales = abs(matrices).max(axis=2, keepdims=True)
    scales = np.where(np.isfinite(scales) & (scales > 1e-290), scales, 1)
    scaled = np.nan_to_num(matrices / scales, nan=0, posinf=0, neginf=0) + 1e-15 * identity
    singular = ~np.isfinite(np.linalg.slogdet(scaled).logabsdet)
    inverse: FloatArray = np.linalg.inv(np.where(singular[:, None, None], identity, scaled))
    return inverse / scales.transpose(0, 2, 1)
