"""The verdict on a point where an abs, relu, min, max or root has its kink.

The derivatives are taken just beside the point, on all sides. If they agree, the loss is smooth
there after all. If they do not decide, lower and higher points are sought close by, also along the
kinks, where a valley is too narrow to be met by chance.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from precond_cli.landscape.arithmetic.floats import Array
from precond_cli.landscape.arithmetic.precise import (
    ZERO,
    Elimination,
    Precise,
    Undefined,
    Vector,
    compute,
    exact,
    floats,
    largest,
)
from precond_cli.landscape.budget import Budget
from precond_cli.landscape.classify.fallbacks import evident_extremum
from precond_cli.landscape.formula.derivatives import Guard, jacobian
from precond_cli.landscape.formula.graph import Program
from precond_cli.landscape.losses.loss import Equations, FormulaLoss
from precond_cli.landscape.point import (
    KINK,
    NOT_CRITICAL,
    Basis,
    Classification,
    Kind,
    Point,
    by_shape,
    extremum,
    numbers,
    point_from_spectrum,
)
from precond_cli.landscape.search.polish import Polisher, stepped_back

_NEAR, _NEARER = 2.0**-50, 2.0**-90
_RADIUS = 2.0**-40
_LEVEL_BITS = 560  # Below the radius: a change this small is the error of a projection.
_PROJECTION_STEPS = 5
_MAX_STRATA = 32
_MAX_PLAIN = 26
_CLIMB = 40
_SECONDS = 1.0


def active_guards(loss: FormulaLoss, x: Vector) -> list[Guard]:
    values = compute(Program(loss.graph, [guard.node for guard in loss.guards]), x, loss.columns)
    pairs = zip(loss.guards, values, strict=True)
    return [guard for guard, value in pairs if not np.array(value, dtype=object).all()]


def classify_kink(loss: FormulaLoss, x: Vector, budget: Budget) -> Point:
    """A saddle comes without its escape."""
    at, value = numbers(x), float(compute(loss.value_program, x, loss.columns)[0])
    with budget.portion(_SECONDS) as allowance:
        around = _Surroundings(loss, x, allowance)
        gradient, hessian = around.derivatives()
        point = Point(at, value, *KINK, gradient=numbers(gradient or ()) or None, smooth=False)
        if gradient and hessian:
            rows = [hessian[i : i + len(x)] for i in range(0, len(hessian), len(x))]
            spectrum = np.linalg.eigvalsh(floats(rows))
            spectrum[abs(spectrum) < 1e-14 * abs(spectrum).max()] = 0
            is_critical = not any(gradient)
            point = point_from_spectrum(
                at, value, gradient, spectrum, floats(rows), is_critical=is_critical
            )
            if point.kind is not Kind.UNDECIDED:
                return point
        if gradient and any(gradient):
            return replace(point, **NOT_CRITICAL._asdict())
        verdict = _by_neighbours(around, is_level=bool(gradient))
    reason = verdict.reason if point.smooth else f"{KINK.reason}, and {verdict.reason}"
    return replace(point, **verdict._replace(reason=reason)._asdict())


def _by_neighbours(around: "_Surroundings", *, is_level: bool) -> Classification:
    if sign := evident_extremum(around.loss, around.root):
        return by_shape(sign, 0)
    falls, rises = around.has_lower(1), around.has_lower(-1)
    if falls and rises:
        kind = Kind.SADDLE if is_level else Kind.NOT_DIFFERENTIABLE
        return Classification(kind, Basis.NUMERICAL, "points close by are lower and higher")
    if around.budget.exhausted:
        kind = Kind.UNDECIDED if is_level else Kind.NOT_DIFFERENTIABLE
        return Classification(kind, Basis.NUMERICAL, "no test settles its kind")
    reason = f"a search close by finds no {'higher' if falls else 'lower'} point"
    return Classification(extremum(rises - falls), Basis.NUMERICAL, reason)


class _Surroundings:
    def __init__(self, loss: FormulaLoss, x: Vector, budget: Budget) -> None:
        self.loss, self.root, self.budget = loss, x, budget
        self._centre = [value.known_to() for value in x]
        self._base = compute(loss.value_program, x, loss.columns)[0]
        self._scale = max(1.0, float(abs(floats(x)).max()))
        self._rng = np.random.default_rng(0)

    def _moved(self, direction: Array, length: float) -> Vector:
        move = exact(direction * (length * self._scale / np.linalg.norm(direction)))
        return [(a + b).known_to() for a, b in zip(self._centre, move, strict=True)]

    def derivatives(self) -> tuple[Vector | None, Vector | None]:
        """The gradient and the flattened Hessian, where they are the same from every side."""
        n, slopes = len(self.root), Polisher(self.loss.slopes, self.budget)
        directions = self._rng.normal(size=(1 if n == 1 else min(4 * n, 12), n))
        samples = []
        for length in (_NEAR, _NEARER):
            try:
                sides = [
                    slopes.linearize(self._moved(d, length)) for d in (*directions, *-directions)
                ]
            except Undefined:  # The domain ends here.
                return None, None
            samples.append([[*g, *itertools.chain(*H)] for g, H in sides])
        limits = [
            _limit(near, nearer)
            for near, nearer in zip(*(zip(*each, strict=True) for each in samples), strict=True)
        ]
        known = [limit for limit in limits if limit is not None]
        if None in limits[:n] or self._jumps():
            return None, None
        return known[:n], None if None in limits else known[n:]

    def _jumps(self) -> bool:
        direction = self._rng.normal(size=len(self.root))
        near, nearer = (
            [self._height(self._moved(side * direction, length)) for side in (1, -1)]
            for length in (_NEAR, _NEARER)
        )
        return not _shrinks(near, nearer)

    def _height(self, place: Vector) -> Precise:
        program, columns = self.loss.value_program, self.loss.columns
        self.budget.spend_precise(program.effort(columns))
        return compute(program, place, columns)[0] - self._base

    def has_lower(self, sign: int) -> bool:
        """Whether `sign` times the loss is lower somewhere on a tiny sphere."""
        n = len(self.root)
        corners = filter(any, itertools.product((1.0, 0.0, -1.0), repeat=n))
        plain = [*np.eye(n), *-np.eye(n), *map(np.array, itertools.islice(corners, _MAX_PLAIN))]
        for stratum in self._strata():
            starts = [*plain, *self._rng.normal(size=(2 * n, n))]
            lowest, best = min((self._level(d, stratum, sign), i) for i, d in enumerate(starts))
            direction, stride = starts[best], 0.5
            for _ in range(_CLIMB * (n - 1) // (1 + 3 * (stratum is not None))):
                if lowest < 0 or self.budget.exhausted:
                    break
                trial = direction / np.linalg.norm(direction) + stride * self._rng.normal(size=n)
                if (level := self._level(trial, stratum, sign)) < lowest:
                    lowest, direction, stride = level, trial, 2 * stride
                stride *= 0.85
            if lowest < 0 or self.budget.exhausted:
                return lowest < 0
        return False

    def _level(self, direction: Array, stratum: Equations | None, sign: int) -> float:
        with suppress(Undefined):
            place = self._moved(direction, _RADIUS)
            for _ in range(_PROJECTION_STEPS if stratum else 0):
                F, J = Polisher(stratum, self.budget).linearize(place)  # type: ignore[arg-type]
                if not any(F):
                    break
                place = stepped_back(place, Elimination(J).solve(F))
            away = floats([a - b for a, b in zip(place, self._centre, strict=True)])
            reached = float(np.linalg.norm(away)) / (_RADIUS * self._scale)
            if 1e-3 < reached < 1e3:
                height = self._height(place)
                return sign * float(height) / reached if height.size > -_LEVEL_BITS else 0.0
        return np.inf

    def _strata(self) -> Iterator[Equations | None]:
        """The whole space, and then the sets on which some of the kinks meet."""
        yield None
        graph, n = self.loss.graph, len(self.root)
        surfaces = []
        for guard in active_guards(self.loss, self.root):
            if not graph.per_row[guard.node]:
                # At the tip of √(x² + y²), Newton finds the zero of the gradient far sooner.
                [slopes] = jacobian(graph, [guard.node], n)
                with suppress(Undefined):
                    is_tip = not any(compute(Program(graph, slopes), self.root))
                    surfaces.append(slopes if is_tip else [guard.node])
        sets = (each for k in range(1, n) for each in itertools.combinations(surfaces, k))
        for chosen in itertools.islice(sets, _MAX_STRATA):
            yield self.loss.equations(list(itertools.chain(*chosen)))


def _shrinks(near: Vector, nearer: Vector) -> bool:
    return not any(nearer) or largest(nearer) < largest(near) - 2


def _limit(near: tuple[Precise, ...], nearer: tuple[Precise, ...]) -> Precise | None:
    """What samples from all sides tend to, if it is one number."""
    if _shrinks([*near], [*nearer]):
        return ZERO
    gaps = ([value - each[0] for value in each] for each in (near, nearer))
    is_bounded = (nearer[0] - near[0]).size < nearer[0].size - 2
    return nearer[0] if is_bounded and _shrinks(*gaps) else None
