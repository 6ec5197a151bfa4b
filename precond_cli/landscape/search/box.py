"""The search of a box for a formula's critical points.

Intervals prove what they can. Newton starts from the boxes that they leave, and each of its hits
is then proven by intervals too, or confirmed in high precision, or dropped.
"""

import math
from typing import NamedTuple

import numpy as np

from precond_cli.landscape.arithmetic.floats import Array, Mask
from precond_cli.landscape.arithmetic.intervals import Interval, enclose, outward
from precond_cli.landscape.arithmetic.precise import Undefined, exact, floats
from precond_cli.landscape.budget import Budget
from precond_cli.landscape.classify.double import (
    classify_distinct,
    classify_proven,
    classify_rounded,
)
from precond_cli.landscape.classify.precise import along_kinks, classify
from precond_cli.landscape.losses.loss import Equations, FormulaLoss, System
from precond_cli.landscape.point import Kind, Point
from precond_cli.landscape.search.continua import Group, groups, kink_systems, spread_out
from precond_cli.landscape.search.newton import (
    DOWN,
    UP,
    Newton,
    Repelled,
    affordable_starts,
    settle,
)
from precond_cli.landscape.search.polish import Polisher
from precond_cli.landscape.search.prune import Pruner
from precond_cli.landscape.search.valleys import root_along_valley

_FIRST_SECONDS = 0.06  # Of pruning before the first search, since a continuum never prunes away.
_STARTS = 1000
_DESCENTS = 60
_ITERATIONS = 60
_MAX_HITS = 240
_MAX_LEVELS = 4
_MANY = 20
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
        self.rng = np.random.default_rng(seed)
        self.pruner = Pruner(loss, box)
        self.units = (box.high - box.low) / 10
        self.unproven: list[Point] = []
        self._hole = 0.0  # The reach of a cube that has been searched already.
        self._too_large: list[Point] = []  # Critical points whose figures no float holds.

    def run(self) -> Searched:
        self._prune_first(min(_FIRST_SECONDS, self.budget.seconds / 4))
        if not self.pruner.complete:
            self._explore(self._extrema())
        if len(self.pruner.pending.low) and not self.budget.exhausted:
            for point in self.unproven:
                self.pruner.abandon_near(np.array(point.at), 0.03)
            self._prune(self._share_for_pruning() * self.budget.seconds)
            if not self.pruner.complete:
                self._explore(np.empty((0, len(self.units))))
        return self._conclude()

    def run_outside(self, hole: float, known: list[Point]) -> Searched:
        """The same for the shell around a cube, without the points and continua that are known.

        Most shells are empty, so this gives up early where pruning makes no headway.
        """
        self._hole, self.unproven = hole, [point for point in known if point.continuum]
        self.pruner.leave_out(hole)
        seconds = _FIRST_SECONDS / (6 if self.unproven else 1) * (4 if len(known) > _MANY else 1)
        self._prune_first(min(seconds, 0.7 * self.budget.seconds))
        roots = 0
        while len(self.pruner.pending.low) and len(self.pruner.roots.low) > roots:
            roots = len(self.pruner.roots.low)
            seconds *= 4
            self._prune(min(seconds, 0.7 * self.budget.seconds))
        if not self.pruner.complete:
            self._explore(np.empty((0, len(self.units))))
        searched = self._conclude()
        places = np.reshape([point.at for point in known], (-1, len(self.units)))
        places = places[abs(places).max(axis=1, initial=0) > 0.999 * hole]  # On the shared edge.
        outside = (p for p in searched.points if abs(np.array(p.at)).max() > (1 - 1e-12) * hole)
        fresh = [p for p in outside if not self._same_place(places, np.array(p.at)).any()]
        return searched._replace(points=fresh)

    def _conclude(self) -> Searched:
        proven, lost = self._proven_points()
        notes = []
        if self._too_large:
            place = ", ".join(f"{x:.6g}" for x in self._too_large[0].at or ())
            notes.append(f"the critical point at ({place}) is not listed: its figures overflow")
        if self._is_out_of_range():
            notes.append(_OVERFLOWED)
        if self.pruner.complete:
            return Searched(proven, complete=not lost, notes=tuple(notes))
        known = np.array([point.at for point in proven]).reshape(-1, len(self.units))
        fresh = [p for p in self.unproven if not self._same_place(known, np.array(p.at)).any()]
        return Searched(proven + fresh, complete=False, notes=tuple(notes))

    def _share_for_pruning(self) -> float:
        """Of the budget. It is small where a proof is impossible, or in 2-D, where one is quick."""
        if self.unproven:
            return 0.01 if any(point.continuum for point in self.unproven) else 0.15
        return 0.25 if len(self.units) <= 2 else 0.7

    def _prune(self, seconds: float) -> None:
        with self.budget.portion(seconds) as allowance:
            self.pruner.run(allowance)

    def _prune_first(self, seconds: float) -> None:
        """Where floats run out of range, go on with rescaled equations if they leave less."""
        self._prune(seconds)
        system = self.loss.stationary.rescaled if self._is_out_of_range() else None
        if system is None:
            return
        plain, self.pruner = self.pruner, Pruner(self.loss, self.box, system)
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
        return self.loss.stationary.leaves_range(places[:: len(places) // _RANGE_SAMPLES + 1])

    def _same_place(self, points: Array, other: Array) -> Mask:
        same: Mask = (abs(points - other) <= 1e-12 * abs(other).max()).all(axis=1)
        return same

    def _proven_points(self) -> tuple[list[Point], int]:
        """With the number of roots left without a verdict, by overflow or for lack of time."""
        roots = self.pruner.distinct_roots()
        points: list[Point] = []
        verdicts = classify_proven(self.loss, roots)
        if None in verdicts and self.loss.rescaled:  # Perhaps the Hessian overflowed.
            again = classify_proven(self.loss.rescaled, roots)
            verdicts = [first or second for first, second in zip(verdicts, again, strict=True)]
        for x, point in zip(roots.middle, verdicts, strict=True):
            if point is None and not (points and self.budget.overdrawn):
                point = self._confirm(self.loss.stationary, x)
                point = point or classify_rounded(self.loss, x, self.budget)
            if point and not point.representable:
                self._too_large.append(point)
            elif point and point.kind is not Kind.NOT_CRITICAL:
                points.append(point)
        return points, len(roots.low) - len(points)

    def _explore(self, extrema: Array) -> None:
        """Add these hits, and what Newton finds from the boxes that are left."""
        left = self.pruner.leftover
        hits = self._unproven_hits(left, extrema)
        if not self.loss.stationary.affords_precision:
            known = [point.value or 0 for point in self.unproven]
            for point in classify_distinct(self.loss, hits, self.budget):
                if not np.isclose(point.value or 0, known, rtol=1e-9, atol=0).any():
                    self.unproven.append(point)
            if len(self.units) <= _MAX_BRANCHED and any(p.continuum for p in self.unproven):
                self._sort_out(self.loss.stationary, hits)
            return
        self._sort_out(self.loss.stationary, hits)
        for system, touching in kink_systems(self.loss, left):
            if system.affords_precision and not self.budget.exhausted:
                jumps = system.unknowns - len(self.units)
                hits = self._hits(system, left.pick(touching), _STARTS // 10, jumps)
                self._sort_out(system, hits)

    def _unproven_hits(self, boxes: Interval, extrema: Array) -> Array:
        """Newton's hits, less those that intervals can now prove or rule out."""
        system = self.pruner.system
        levels = sorted({p.value or 0 for p in self.unproven if p.continuum})[:_MAX_LEVELS]
        starts = _STARTS // (4 if self._hole else 1)
        hits = np.concatenate([extrema, self._hits(system, boxes, starts // (4 if levels else 1))])
        for level in levels:
            away = self._hits(Repelled(self.loss, level), boxes, starts // len(levels))
            hits = np.concatenate([away, hits])
        if self._hole:
            hits = self._news(hits, levels)
        if self.pruner.calls_per_proof < _MAX_PROOF_CALLS:
            hits = hits[~self.pruner.prove(Interval(hits, hits))]
        if self._hole:
            hits = hits[self.loss.stationary.is_tame(hits)]
        around = outward(hits - 1e-2 * self.units, hits + 1e-2 * self.units)
        possible: Mask = enclose(system.residuals, around, self.loss.columns).holds_zero().all(1)
        return hits[possible]

    def _news(self, hits: Array, levels: list[float]) -> Array:
        """In a shell: the hits that are not just a known continuum going on."""
        hits = hits[abs(hits).max(axis=1) > self._hole]
        # A hit is only close to its root, so its loss is known as well as the loss around it.
        around = outward(hits - 1e-4 * self.units, hits + 1e-4 * self.units)
        low, high = enclose(self.loss.value_program, around, self.loss.columns)
        news: Array = hits[~((low <= levels) & (high >= levels)).any(axis=1)]
        return news

    def _extrema(self) -> Array:
        """Hits from going down the loss, and up it, from starts both near the middle and far."""
        with self.budget.portion(0.4 * self.budget.seconds) as allowance:
            count = min(_DESCENTS, max(1, affordable_starts(self.loss, allowance) // 2))
            spread = self.rng.uniform(-1, 1, (count, len(self.units)))
            starts = self.box.middle + spread * self.box.radius * np.resize([0.3, 1], (count, 1))
            aims = np.resize([DOWN, DOWN, UP], count)
            ends = settle(self.loss, starts, aims, self.box, allowance, 200 + 8 * len(self.units))
        return self._landed(self._newton(self.loss.stationary, 0), ends, _ITERATIONS // 2)

    def _newton(self, system: System, jumps: int) -> Newton:
        """A kink's system has further unknowns, its jumps."""
        return Newton(system, np.append(self.units, np.ones(jumps)), self.budget)

    def _hits(self, system: System, boxes: Interval, most: int, jumps: int = 0) -> Array:
        newton = self._newton(system, jumps)
        count = min(most, 30 * len(boxes.low), max(4, newton.affordable(_ITERATIONS, share=0.3)))
        chosen = np.resize(self.rng.permutation(len(boxes.low)), count)
        starts = self.rng.uniform(*boxes.pick(chosen))
        # Round starts land on round points, which make the best representatives.
        grid = 10 ** np.floor(np.log10(self.units) + 0.5)
        starts[::3] = (starts[::3] / grid).round() * grid
        starts[0] = 0
        starts = np.column_stack([np.clip(starts, *self.box), np.full((count, jumps), 0.5)])
        return self._landed(newton, starts, _ITERATIONS)

    def _landed(self, newton: Newton, starts: Array, iterations: int) -> Array:
        """The distinct roots in the box that Newton comes close to."""
        n, landing = len(self.units), newton.solve(starts, reach=1, iterations=iterations)
        hits = landing.points[landing.close]
        hits = hits[self._allowed(hits, slack=1e-4) & np.isfinite(self.loss.values(hits[:, :n]))]
        places = (hits[:, :n] / self.units).round(6) + 0.0
        distinct: Array = hits[np.sort(np.unique(places, axis=0, return_index=True)[1])]
        return distinct

    def _allowed(self, points: Array, slack: float) -> Mask:
        n = len(self.units)
        allowed: Mask = self.box.holds(points[:, :n], slack)
        allowed &= Interval(0, 1).holds(points[:, n:], slack)
        return allowed

    def _sort_out(self, system: Equations, hits: Array) -> None:
        """Confirm and classify one hit of each group, and keep those that are new."""
        n, smooth = len(self.units), system is self.loss.stationary
        newton = self._newton(system, system.unknowns - n)
        most = max(8, min(_MAX_HITS, newton.affordable(30 * (n + 20), share=0.3)))
        hits = spread_out(hits, newton.units, most)
        # Add the points of known continua, so that their branches are not reported again.
        before = [p for p in self.unproven if p.continuum and smooth and p.smooth]
        hits = np.concatenate([np.reshape([p.at for p in before], (-1, system.unknowns)), hits])
        if len(hits) == len(before):
            return
        grouped = list(groups(self.loss, newton, hits))
        claimed = {
            (group.branch, point.continuum, point.kind)
            for group in grouped
            for point in before
            if self._same_place(group.hits, np.array(point.at)).any()
        }
        for group in grouped:
            if self.budget.overdrawn:
                return
            if self.budget.exhausted and self._has_level_of(group):
                continue
            point = self._representative(system, group)
            if point is None and smooth and self.loss.rows and group.dimension:
                # Rounded data can tilt a continuum by a hair, as with proportional columns.
                point = next(iter(classify_distinct(self.loss, group.hits[:1], self.budget)), None)
            if point is None or not self._is_new(point, smooth):
                continue
            # Where floats misjudged the dimension, they cannot be trusted to tell branches apart.
            if group.dimension != point.continuum and self._has_continuum_like(point):
                continue
            if not point.continuum or (group.branch, point.continuum, point.kind) not in claimed:
                claimed.add((group.branch, point.continuum, point.kind))
                self.unproven.append(point)

    def _representative(self, system: Equations, group: Group) -> Point | None:
        hits = group.hits[:3]
        if group.dimension:  # Any point will do, and Newton stops a hair beside a round one.
            hits = np.where(abs(hits - hits.round(2)) < 1e-9 * abs(hits), hits.round(2), hits)
        tries = (self._confirm(system, hit) for hit in hits)
        point = next(filter(None, tries), None)
        if point and point.continuum > group.dimension > 0 and len(group.hits) > 1:
            # The roundest hit is often just where the branch crosses a larger one.
            other = self._confirm(system, group.hits[len(group.hits) // 2])
            return other if other and other.continuum == group.dimension else point
        return point

    def _has_level_of(self, group: Group) -> bool:
        level = self.loss.values(group.hits[:1, : len(self.units)])[0]
        return bool(np.isclose(level, [point.value or 0 for point in self.unproven]).any())

    def _is_new(self, point: Point, smooth: bool) -> bool:
        known = np.reshape([other.at for other in self.unproven], (-1, len(self.units)))
        if self._same_place(known, np.array(point.at)).any():
            return False
        if smooth and point.smooth:
            return True
        # Kinks have their own systems, and a continuum of them is told by its loss alone.
        return not smooth and not self._has_continuum_like(point)

    def _has_continuum_like(self, point: Point) -> bool:
        return any(
            (other.continuum, other.kind) == (point.continuum, point.kind)
            and math.isclose(other.value or 0, point.value or 0, rel_tol=1e-12)
            for other in self.unproven
            if other.continuum
        )

    def _confirm(self, system: Equations, hit: Array) -> Point | None:
        if not system.affords_precision:
            return None
        n, polisher = len(self.units), Polisher(system, self.budget)
        # Floats cannot tell a long, nearly level valley from a continuum, so its root may be far.
        tries = (polisher.polish(exact(hit), reach * self.units.max()) for reach in (0.1, 10))
        root = next(filter(None, tries), None)
        root = root or root_along_valley(polisher, exact(hit), 10 * self.units.max())
        if root is None or not self._allowed(floats(root)[None], slack=1e-15)[0]:
            return None
        for point in self.unproven:
            if self._same_place(floats(root)[None, :n], np.array(point.at))[0]:
                return point
        try:
            point = classify(self.loss, root[:n], self.budget)
        except Undefined:
            return None
        if point.kind is Kind.NOT_CRITICAL:
            return None
        if not point.representable:
            self._too_large.append(point)
            return None
        if system is self.loss.stationary:
            return point
        return along_kinks(self.loss, point, root, polisher)
