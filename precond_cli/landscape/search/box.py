"""The search of a box for a formula's critical points.

Intervals prove what they can. Newton starts from the boxes that they leave, and each place where it
lands, a hit, is then proven by intervals too, or confirmed in high precision, or dropped.
"""

from typing import NamedTuple

import numpy as np

from precond_cli.landscape.arithmetic.budget import Budget
from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.arithmetic.intervals import Interval, enclose, outward
from precond_cli.landscape.classify.double import classify_proven, classify_rounded
from precond_cli.landscape.losses.formula_loss import FormulaLoss
from precond_cli.landscape.point import Kind, Point
from precond_cli.landscape.roots.newton import Repelled
from precond_cli.landscape.search.hits import HitFinder
from precond_cli.landscape.search.kink_systems import kink_systems
from precond_cli.landscape.search.prune import Pruner
from precond_cli.landscape.search.unproven import Unproven, is_among, places_of

_FIRST_SECONDS = 0.06  # Of pruning before the first search, since a continuum never prunes away.
_SHELL_SHARE = 0.7  # The most of a shell's budget that one round of pruning takes.
_STARTS = 1000
_MAX_LEVELS = 4
_MANY_POINTS = 20
_MAX_PROOF_CALLS = 3_000_000
_MAX_BRANCHED = 6  # Variables, for telling branches apart without high precision.
_RANGE_SAMPLES = 100
_OVERFLOWED = "numbers overflowed or underflowed in the search, so it may have missed points"


class Searched(NamedTuple):
    points: list[Point]
    complete: bool  # Whether they are proven to be all.
    notes: tuple[str, ...]  # On what overflowed.


class Search:
    def __init__(self, loss: FormulaLoss, box: Interval, budget: Budget, seed: int) -> None:
        self.loss = loss
        self.box = box
        self.budget = budget
        self.size = len(loss.variables)
        self.pruner = Pruner(loss, box)
        self.finder = HitFinder(loss, box, budget, seed)
        self.unproven = Unproven(self.finder)
        self._hole = 0.0  # The reach of a cube that has been searched already.

    def run(self) -> Searched:
        self._prune_first(min(_FIRST_SECONDS, self.budget.seconds / 4))
        if not self.pruner.complete:
            self._explore(self.finder.extrema())
        if self.pruner.has_pending and not self.budget.exhausted:
            for point in self.unproven.points:
                self.pruner.abandon_near(np.array(point.at), distance=0.03)
            self._prune(self._share_for_pruning() * self.budget.seconds)
            if not self.pruner.complete:
                self._explore()
        return self._conclude()

    def run_outside(self, hole: float, known: list[Point]) -> Searched:
        """The same for the shell around a cube, without the points and continua that are known."""
        self._hole = hole
        self.unproven.points = [point for point in known if point.continuum]
        self.pruner.leave_out(hole)
        self._prune_shell(known)
        if not self.pruner.complete:
            self._explore()
        searched = self._conclude()

        places = places_of(known, self.size)
        on_shared_edge = places[abs(places).max(axis=1, initial=0) > 0.999 * hole]
        outside = (p for p in searched.points if abs(np.array(p.at)).max() > (1 - 1e-12) * hole)
        return searched._replace(points=[p for p in outside if not is_among(p, on_shared_edge)])

    def _prune_shell(self, known: list[Point]) -> None:
        """Most shells are empty, so this goes on only while each round proves further roots."""
        seconds = _FIRST_SECONDS
        if any(point.continuum for point in known):  # It probably goes on, and bars a proof.
            seconds /= 6
        if len(known) > _MANY_POINTS:  # The shell probably holds more.
            seconds *= 4
        self._prune_first(min(seconds, _SHELL_SHARE * self.budget.seconds))
        roots_before = 0
        while self.pruner.has_pending and self.pruner.root_count > roots_before:
            roots_before = self.pruner.root_count
            seconds *= 4
            self._prune(min(seconds, _SHELL_SHARE * self.budget.seconds))

    def _conclude(self) -> Searched:
        roots = self.pruner.distinct_roots()
        proven = self._classified(roots)
        notes = []
        if self.unproven.too_large:
            place = ", ".join(f"{x:.6g}" for x in self.unproven.too_large[0].at or ())
            notes.append(f"the critical point at ({place}) is not listed: its figures overflow")
        if self._is_out_of_range():
            notes.append(_OVERFLOWED)
        if self.pruner.complete:
            has_all_verdicts = len(proven) == len(roots.low)
            return Searched(proven, complete=has_all_verdicts, notes=tuple(notes))
        places = places_of(proven, self.size)
        others = [point for point in self.unproven.points if not is_among(point, places)]
        return Searched(proven + others, complete=False, notes=tuple(notes))

    def _share_for_pruning(self) -> float:
        """Of the budget. It is small where a proof is impossible, or in 2-D, where one is quick."""
        if self.unproven.has_continuum:
            return 0.01
        if self.unproven.points:
            return 0.15
        return 0.25 if self.size <= 2 else 0.7

    def _prune(self, seconds: float) -> None:
        with self.budget.portion(seconds) as allowance:
            self.pruner.run(allowance)

    def _prune_first(self, seconds: float) -> None:
        """Where floats run out of range, go on with rescaled equations if they leave less."""
        self._prune(seconds)
        system = self.loss.stationary.rescaled if self._is_out_of_range() else None
        if system is None:
            return
        plain = self.pruner
        self.pruner = Pruner(self.loss, self.box, system)
        if self._hole:
            self.pruner.leave_out(self._hole)
        self._prune(4 * seconds)  # They are several times as long.
        if self.pruner.share_left >= plain.share_left:
            self.pruner = plain

    def _is_out_of_range(self) -> bool:
        """Whether the equations overflow or underflow in the boxes that are left."""
        places = self.pruner.leftover.middle
        if not len(places):
            return False
        stride = len(places) // _RANGE_SAMPLES + 1
        return self.loss.stationary.leaves_range(places[::stride])

    def _classified(self, roots: Interval) -> list[Point]:
        """Verdicts on proven roots. Some may go without one, by overflow or for lack of time."""
        verdicts = classify_proven(self.loss, roots)
        if None in verdicts and self.loss.rescaled:  # Perhaps the Hessian overflowed.
            again = classify_proven(self.loss.rescaled, roots)
            verdicts = [first or second for first, second in zip(verdicts, again, strict=True)]
        points: list[Point] = []
        for x, point in zip(roots.middle, verdicts, strict=True):
            if point is None:
                if points and self.budget.overdrawn:
                    continue
                point = self.unproven.confirm(self.loss.stationary, x)
            if point is None:
                point = classify_rounded(self.loss, x, self.budget)
            if not point.representable:
                self.unproven.too_large.append(point)
            elif point.kind is not Kind.NOT_CRITICAL:
                points.append(point)
        return points

    def _explore(self, extrema: FloatArray | None = None) -> None:
        """Add these hits, and what Newton finds from the boxes that are left."""
        left = self.pruner.leftover
        hits = self._new_hits(left, extrema)
        hits = self._undecided_by_intervals(hits)
        if not self.loss.stationary.affords_precision:
            self.unproven.add_rounded(hits)
            if self.size <= _MAX_BRANCHED and self.unproven.has_continuum:
                self.unproven.add(self.loss.stationary, hits)
            return
        self.unproven.add(self.loss.stationary, hits)
        for system, touching in kink_systems(self.loss, left):
            if system.affords_precision and not self.budget.exhausted:
                jumps = system.unknowns - self.size
                boxes = left.pick(touching)
                hits = self.finder.from_boxes(system, boxes, most=_STARTS // 10, jumps=jumps)
                self.unproven.add(system, hits)

    def _new_hits(self, boxes: Interval, extrema: FloatArray | None) -> FloatArray:
        """Newton's hits. Most starts are repelled from the levels of known continua, if any."""
        levels = sorted({p.value or 0 for p in self.unproven.points if p.continuum})[:_MAX_LEVELS]
        starts = _STARTS // 4 if self._hole else _STARTS
        plain_starts = starts // 4 if levels else starts
        hits = self.finder.from_boxes(self.pruner.system, boxes, most=plain_starts)
        if extrema is not None:
            hits = np.concatenate([extrema, hits])
        for level in levels:
            repelled = Repelled(self.loss, level)
            away = self.finder.from_boxes(repelled, boxes, most=starts // len(levels))
            hits = np.concatenate([away, hits])
        return self._new_to_shell(hits, levels) if self._hole else hits

    def _new_to_shell(self, hits: FloatArray, levels: list[float]) -> FloatArray:
        """The hits outside the hole that are not just a known continuum going on."""
        hits = hits[abs(hits).max(axis=1) > self._hole]
        # A hit is only close to its root, so its loss is known as well as the loss around it.
        around = self._boxes_around(hits, units=1e-4)
        low, high = enclose(self.loss.value_program, around, self.loss.columns)
        is_at_known_level = ((low <= levels) & (high >= levels)).any(axis=1)
        new: FloatArray = hits[~is_at_known_level]
        return new

    def _undecided_by_intervals(self, hits: FloatArray) -> FloatArray:
        """Without the hits that are ruled out, or proven. The pruner keeps the proven ones."""
        if self.pruner.calls_per_proof < _MAX_PROOF_CALLS:
            hits = hits[~self.pruner.prove(Interval(hits, hits))]
        if self._hole:
            hits = hits[self.loss.stationary.is_tame(hits)]
        return hits[self.pruner.system.may_vanish(self._boxes_around(hits, units=1e-2))]

    def _boxes_around(self, hits: FloatArray, *, units: float) -> Interval:
        radius = units * self.finder.units
        return outward(hits - radius, hits + radius)
