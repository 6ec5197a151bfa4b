"""The critical points that intervals cannot prove: multiple roots, continua and kinks.

Hits are grouped, and one hit of each group is confirmed in high precision and classified.
"""

import math
from collections.abc import Sequence

import numpy as np

from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.arithmetic.precise import Undefined, Vector, exact, floats
from precond_cli.landscape.classify.double import classify_distinct
from precond_cli.landscape.classify.precise import along_kinks, classify
from precond_cli.landscape.losses.equations import Equations
from precond_cli.landscape.point import Kind, Point
from precond_cli.landscape.roots.polish import Polisher
from precond_cli.landscape.roots.valleys import root_along_valley
from precond_cli.landscape.search.continua import HitGroup, groups, spread_out
from precond_cli.landscape.search.hits import HitFinder

_MIN_HITS = 8
_MAX_HITS = 240
_TRIES_PER_GROUP = 3


def places_of(points: Sequence[Point], variables: int) -> FloatArray:
    """(points, variables), even if there are none."""
    return np.reshape([point.at for point in points], (-1, variables))


def is_among(point: Point, places: FloatArray) -> bool:
    """Whether one of these places is the point's, but for rounding."""
    at = np.array(point.at)
    return bool((abs(places - at) <= 1e-12 * abs(at).max()).all(axis=1).any())


class Unproven:
    def __init__(self, finder: HitFinder) -> None:
        self._finder = finder
        self._loss = finder.loss
        self._budget = finder.budget
        self._size = finder.size
        self.points: list[Point] = []
        self.too_large: list[Point] = []  # Critical points whose figures no float holds.

    @property
    def has_continuum(self) -> bool:
        return any(point.continuum for point in self.points)

    @property
    def _levels(self) -> list[float]:
        return [point.value or 0 for point in self.points]

    def add_rounded(self, hits: FloatArray) -> None:
        """Where high precision costs too much: keep the hits whose loss is new."""
        known_levels = self._levels
        for point in classify_distinct(self._loss, hits, self._budget):
            if not np.isclose(point.value or 0, known_levels, rtol=1e-9, atol=0).any():
                self.points.append(point)

    def add(self, system: Equations, hits: FloatArray) -> None:
        """Confirm and classify one hit of each group, and keep those that are new."""
        if not len(hits):
            return
        on_kinks = system is not self._loss.stationary
        newton = self._finder.newton(system, jumps=system.unknowns - self._size)
        # Grouping solves from about size + 20 further starts for each hit.
        affordable = newton.affordable(iterations=30 * (self._size + 20), share=0.3)
        hits = spread_out(hits, newton.units, most=max(_MIN_HITS, min(_MAX_HITS, affordable)))

        # Add the points of known continua, so that their branches are not reported again.
        known = [] if on_kinks else [p for p in self.points if p.continuum and p.smooth]
        hits = np.concatenate([places_of(known, system.unknowns), hits])
        grouped = groups(self._loss, newton, hits)
        reported = {
            (group.branch, point.continuum, point.kind)
            for group in grouped
            for point in known
            if is_among(point, group.hits)
        }
        for group in grouped:
            if self._budget.overdrawn:
                return
            if self._budget.exhausted and self._has_level_of(group):
                continue
            point = self._new_point(system, group, on_kinks=on_kinks)
            if point is None:
                continue
            identity = (group.branch, point.continuum, point.kind)
            if not point.continuum or identity not in reported:
                reported.add(identity)
                self.points.append(point)

    def _new_point(self, system: Equations, group: HitGroup, *, on_kinks: bool) -> Point | None:
        """The point that stands for this group, unless it is known already."""
        point = self._representative(system, group)
        if point is None and not on_kinks and self._loss.rows and group.dimension:
            # Rounded data can tilt a continuum by a hair, as with proportional columns.
            rounded = classify_distinct(self._loss, group.hits[:1], self._budget)
            point = rounded[0] if rounded else None
        if point is None or is_among(point, places_of(self.points, self._size)):
            return None
        if not point.smooth and not on_kinks:  # Kinks are left to their own systems.
            return None
        # Branches cannot be told apart on kinks, nor where floats misjudged the dimension.
        goes_by_loss = on_kinks or group.dimension != point.continuum
        if goes_by_loss and self._has_continuum_like(point):
            return None
        return point

    def _representative(self, system: Equations, group: HitGroup) -> Point | None:
        hits = group.hits[:_TRIES_PER_GROUP]
        if group.dimension:  # Any point will do, and Newton stops a hair beside a round one.
            hits = np.where(abs(hits - hits.round(2)) < 1e-9 * abs(hits), hits.round(2), hits)
        for hit in hits:
            point = self.confirm(system, hit)
            if point is not None:
                break
        else:
            return None
        if 0 < group.dimension < point.continuum and len(group.hits) > 1:
            # The roundest hit is often just where the branch crosses a larger one.
            other = self.confirm(system, group.hits[len(group.hits) // 2])
            if other and other.continuum == group.dimension:
                return other
        return point

    def _has_level_of(self, group: HitGroup) -> bool:
        level = self._loss.value_at(group.hits[0, : self._size])
        return bool(np.isclose(level, self._levels).any())

    def _has_continuum_like(self, point: Point) -> bool:
        """Whether one of the same dimension, kind and loss is known."""
        return any(
            (other.continuum, other.kind) == (point.continuum, point.kind)
            and math.isclose(other.value or 0, point.value or 0, rel_tol=1e-12)
            for other in self.points
            if other.continuum
        )

    def confirm(self, system: Equations, hit: FloatArray) -> Point | None:
        """The critical point in the box that this hit leads to in high precision, if any."""
        if not system.affords_precision:
            return None
        polisher = Polisher(system, self._budget)
        root = self._polished(polisher, exact(hit))
        if root is None:
            return None
        place = floats(root)[None]
        if not self._finder.allowed(place, slack=1e-15).all():
            return None
        for point in self.points:
            if is_among(point, place[:, : self._size]):
                return point
        try:
            point = classify(self._loss, root[: self._size], self._budget)
        except Undefined:
            return None
        if point.kind is Kind.NOT_CRITICAL:
            return None
        if not point.representable:
            self.too_large.append(point)
            return None
        if system is self._loss.stationary:
            return point
        return along_kinks(self._loss, point, root, polisher)

    def _polished(self, polisher: Polisher, start: Vector) -> Vector | None:
        unit = self._finder.units.max()
        # Floats cannot tell a long, nearly level valley from a continuum, so its root may be far.
        for reach in (0.1 * unit, 10 * unit):
            root = polisher.polish(start, reach)
            if root is not None:
                return root
        return root_along_valley(polisher, start, reach=10 * unit)
