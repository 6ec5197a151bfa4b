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

from precond_cli.landscape.arithmetic.budget import Budget
from precond_cli.landscape.arithmetic.elimination import Elimination
from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.arithmetic.graph import Program
from precond_cli.landscape.arithmetic.precise import (
    ZERO,
    Matrix,
    Precise,
    Undefined,
    Vector,
    evaluate_precisely,
    exact,
    floats,
    top_exponent,
)
from precond_cli.landscape.classify.evident import evident_extremum
from precond_cli.landscape.formula.derivatives import Guard, jacobian
from precond_cli.landscape.losses.equations import Equations
from precond_cli.landscape.losses.formula_loss import FormulaLoss
from precond_cli.landscape.point import (
    KINK,
    NOT_CRITICAL,
    Basis,
    Classification,
    Kind,
    Point,
    by_shape,
    numbers,
    point_from_spectrum,
)
from precond_cli.landscape.roots.polish import Polisher, stepped_back

# Derivatives are sampled at two distances, to see what they tend to.
_NEAR = 2.0**-50
_NEARER = 2.0**-90
_MAX_SIDES = 12  # Pairs of opposite directions in which they are sampled.
_RADIUS = 2.0**-40  # Of the sphere on which lower points are sought.
_LEVEL_BITS = 560  # Below the radius: a change this small is the error of a projection.
_PROJECTION_STEPS = 5
_MAX_STRATA = 32
_MAX_CORNERS = 26
_WALK_STEPS = 40  # For each dimension of the sphere.
_SECONDS = 1.0


def active_guards(loss: FormulaLoss, x: Vector) -> list[Guard]:
    """Those that are zero at x, for any row of the data."""
    values = evaluate_precisely(
        Program(loss.graph, [guard.node for guard in loss.guards]), x, loss.columns
    )
    pairs = zip(loss.guards, values, strict=True)
    return [guard for guard, value in pairs if not np.array(value, dtype=object).all()]


def classify_kink(loss: FormulaLoss, x: Vector, budget: Budget) -> Point:
    """A saddle comes without its escape."""
    at = numbers(x)
    value = float(loss.precise_value(x))
    with budget.portion(_SECONDS) as allowance:
        around = _Surroundings(loss, x, allowance)
        gradient, hessian = around.derivatives()
        if gradient is None or hessian is None:
            known_gradient = None if gradient is None else numbers(gradient)
            point = Point(at, value, **KINK._asdict(), gradient=known_gradient, smooth=False)
        else:  # The loss is smooth here after all.
            H = floats(hessian)
            spectrum = np.linalg.eigvalsh(H)
            spectrum[abs(spectrum) < 1e-14 * abs(spectrum).max()] = 0
            is_critical = not any(gradient)
            point = point_from_spectrum(at, value, gradient, spectrum, H, is_critical=is_critical)
            if point.kind is not Kind.UNDECIDED:
                return point
        if gradient is not None and any(gradient):
            return replace(point, **NOT_CRITICAL._asdict())
        verdict = _by_neighbours(around, has_zero_gradient=gradient is not None)
    if not point.smooth:
        verdict = verdict._replace(reason=f"{KINK.reason}, and {verdict.reason}")
    return replace(point, **verdict._asdict())


def _by_neighbours(around: "_Surroundings", *, has_zero_gradient: bool) -> Classification:
    sign = evident_extremum(around.loss, around.root)
    if sign:
        return by_shape(sign, continuum=0)
    falls = around.has_lower(sign=1)
    rises = around.has_lower(sign=-1)
    if falls and rises:
        kind = Kind.SADDLE if has_zero_gradient else Kind.NOT_DIFFERENTIABLE
        return Classification(kind, Basis.NUMERICAL, "points close by are lower and higher")
    if around.budget.exhausted:
        kind = Kind.UNDECIDED if has_zero_gradient else Kind.NOT_DIFFERENTIABLE
        return Classification(kind, Basis.NUMERICAL, "no test settles its kind")
    if falls:
        return Classification(
            Kind.MAXIMUM, Basis.NUMERICAL, "a search close by finds no higher point"
        )
    return Classification(Kind.MINIMUM, Basis.NUMERICAL, "a search close by finds no lower point")


class _Surroundings:
    """The loss close to x. A stratum is a set on which some kinks meet; None is the whole space."""

    def __init__(self, loss: FormulaLoss, x: Vector, budget: Budget) -> None:
        self.loss = loss
        self.root = x
        self.budget = budget
        self._centre = [value.as_exact() for value in x]
        self._base = loss.precise_value(x)
        self._scale = max(1.0, float(abs(floats(x)).max()))
        self._rng = np.random.default_rng(0)

    def _moved(self, direction: FloatArray, length: float) -> Vector:
        move = exact(direction * (length * self._scale / np.linalg.norm(direction)))
        return [(a + b).as_exact() for a, b in zip(self._centre, move, strict=True)]

    def derivatives(self) -> tuple[Vector | None, Matrix | None]:
        """The gradient and the Hessian, each if it is the same from every side."""
        n = len(self.root)
        count = 1 if n == 1 else min(4 * n, _MAX_SIDES)
        directions = self._rng.normal(size=(count, n))
        sides = [*directions, *-directions]
        slopes = Polisher(self.loss.slopes, self.budget)
        try:
            near = [slopes.linearize(self._moved(side, _NEAR)) for side in sides]
            nearer = [slopes.linearize(self._moved(side, _NEARER)) for side in sides]
        except Undefined:  # The domain ends here.
            return None, None
        gradient = _limits([g for g, _ in near], [g for g, _ in nearer])
        if gradient is None or self._jumps():
            return None, None
        hessian = []
        for i in range(n):
            row = _limits([H[i] for _, H in near], [H[i] for _, H in nearer])
            if row is None:
                return gradient, None
            hessian.append(row)
        return gradient, hessian

    def _jumps(self) -> bool:
        """Whether the loss itself is not continuous here."""
        direction = self._rng.normal(size=len(self.root))
        sides = (direction, -direction)
        near = [self._height(self._moved(side, _NEAR)) for side in sides]
        nearer = [self._height(self._moved(side, _NEARER)) for side in sides]
        return not _shrinks(near, nearer)

    def _height(self, place: Vector) -> Precise:
        self.budget.spend_precise(self.loss.value_program.effort(self.loss.columns))
        return self.loss.precise_value(place) - self._base

    def has_lower(self, sign: int) -> bool:
        """Whether `sign` times the loss is lower somewhere on a tiny sphere."""
        n = len(self.root)
        corners = (np.array(c) for c in itertools.product((1.0, 0.0, -1.0), repeat=n) if any(c))
        plain = [*np.eye(n), *-np.eye(n), *itertools.islice(corners, _MAX_CORNERS)]
        for stratum in self._strata():
            starts = [*plain, *self._rng.normal(size=(2 * n, n))]
            if self._walks_below(starts, stratum, sign):
                return True
            if self.budget.exhausted:
                break
        return False

    def _walks_below(self, starts: list[FloatArray], stratum: Equations | None, sign: int) -> bool:
        """Whether a random walk over directions, from the best of the starts, finds a lower one."""
        n = len(self.root)
        lowest, best = min((self._level(d, stratum, sign), i) for i, d in enumerate(starts))
        direction = starts[best]
        stride = 0.5
        steps = _WALK_STEPS * (n - 1)
        if stratum is not None:  # There each step costs a projection.
            steps //= 4
        for _ in range(steps):
            if lowest < 0 or self.budget.exhausted:
                break
            trial = direction / np.linalg.norm(direction) + stride * self._rng.normal(size=n)
            level = self._level(trial, stratum, sign)
            if level < lowest:
                lowest = level
                direction = trial
                stride *= 2
            stride *= 0.85
        return lowest < 0

    def _level(self, direction: FloatArray, stratum: Equations | None, sign: int) -> float:
        """`sign` times the loss's change over one radius this way. Infinite if there is none."""
        with suppress(Undefined):
            place = self._moved(direction, _RADIUS)
            if stratum is not None:
                place = self._projected(place, stratum)
            away = floats([a - b for a, b in zip(place, self._centre, strict=True)])
            radii = float(np.linalg.norm(away)) / (_RADIUS * self._scale)
            if 1e-3 < radii < 1e3:
                height = self._height(place)
                return sign * float(height) / radii if height.size > -_LEVEL_BITS else 0.0
        return np.inf

    def _projected(self, place: Vector, stratum: Equations) -> Vector:
        polisher = Polisher(stratum, self.budget)
        for _ in range(_PROJECTION_STEPS):
            F, J = polisher.linearize(place)
            if not any(F):
                break
            place = stepped_back(place, Elimination(J).solve(F))
        return place

    def _strata(self) -> Iterator[Equations | None]:
        """The whole space, and then the sets on which some of the kinks meet."""
        yield None
        graph = self.loss.graph
        n = len(self.root)
        surfaces = []  # Each as the nodes that vanish on it.
        for guard in active_guards(self.loss, self.root):
            if not graph.per_row[guard.node]:
                # At the tip of √(x² + y²), Newton finds the zero of the gradient far sooner.
                [slopes] = jacobian(graph, [guard.node], n)
                with suppress(Undefined):
                    is_tip = not any(evaluate_precisely(Program(graph, slopes), self.root))
                    surfaces.append(slopes if is_tip else [guard.node])
        sets = (each for k in range(1, n) for each in itertools.combinations(surfaces, k))
        for chosen in itertools.islice(sets, _MAX_STRATA):
            yield self.loss.equations([node for surface in chosen for node in surface])


def _shrinks(near: Vector, nearer: Vector) -> bool:
    """Whether samples tend to zero: the nearer ones are zero, or smaller by over two bits."""
    return not any(nearer) or top_exponent(nearer) < top_exponent(near) - 2


def _limits(near: list[Vector], nearer: list[Vector]) -> Vector | None:
    """What a vector tends to, given a sample from each side at both distances, if anything."""
    limits = []
    for i in range(len(near[0])):
        limit = _limit([sample[i] for sample in near], [sample[i] for sample in nearer])
        if limit is None:
            return None
        limits.append(limit)
    return limits


def _limit(near: Vector, nearer: Vector) -> Precise | None:
    """What samples from all sides tend to, if it is one number."""
    if _shrinks(near, nearer):
        return ZERO
    is_bounded = (nearer[0] - near[0]).size < nearer[0].size - 2
    if not is_bounded:
        return None
    near_gaps = [value - near[0] for value in near]
    nearer_gaps = [value - nearer[0] for value in nearer]
    return nearer[0] if _shrinks(near_gaps, nearer_gaps) else None
