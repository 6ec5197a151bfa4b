"""The verdict on one point of a formula, in high precision."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import product

import numpy as np

from precond_cli.landscape.arithmetic.floats import Array
from precond_cli.landscape.arithmetic.precise import (
    Elimination,
    Matrix,
    Precise,
    Undefined,
    Vector,
    compute,
    exact,
    floats,
    mp,
)
from precond_cli.landscape.budget import Budget
from precond_cli.landscape.classify.fallbacks import Cubes, evident_extremum
from precond_cli.landscape.classify.higher_order import Path, higher_order
from precond_cli.landscape.classify.kinks import active_guards, classify_kink
from precond_cli.landscape.exact import spelled
from precond_cli.landscape.losses.loss import FormulaLoss
from precond_cli.landscape.point import (
    ESCAPE_STEPS,
    Basis,
    Classification,
    Escape,
    Kind,
    Point,
    along_continuum,
    by_shape,
    extremum,
    numbers,
    point_from_spectrum,
    unit,
)
from precond_cli.landscape.search.polish import Polisher

_RADII = (1e-3, 1e-9)
_CUBE_SECONDS = 4.0


def classify(loss: FormulaLoss, x: Vector, budget: Budget) -> Point:
    """Raises Undefined where the loss has no value."""
    at = numbers(x)
    value = float(compute(loss.value_program, x, loss.columns)[0])
    if active_guards(loss, x):
        return _at_kink(loss, x, budget)
    gradient, hessian = Polisher(loss.slopes, budget).linearize(x)
    curved = sorted(Elimination(hessian).columns)
    eigenvalues, steepest = _spectrum(hessian, len(curved))
    point = point_from_spectrum(
        at, value, gradient, eigenvalues, floats(hessian), is_critical=not any(gradient)
    )
    if point.kind is Kind.NOT_CRITICAL:
        return point
    (positive, negative), verdict, way_out = point.signs, point.classification, None
    continuum = Polisher(loss.stationary, budget).dimension(x, len(x)) if point.degenerate else 0
    if point.kind is Kind.UNDECIDED and continuum == len(x) - len(curved):
        verdict = along_continuum(positive, negative)
    elif point.kind is Kind.UNDECIDED:
        sign = bool(positive) - bool(negative)
        verdict, way_out = _beyond_second_order(loss, x, hessian, curved, sign, continuum, budget)
    if verdict.kind is Kind.SADDLE and negative:
        way_out = _first_drop(loss, x, ((steepest, step) for step in ESCAPE_STEPS))
    return replace(point, **verdict._asdict(), way_out=way_out, continuum=continuum)


def _at_kink(loss: FormulaLoss, x: Vector, budget: Budget) -> Point:
    point = classify_kink(loss, x, budget)
    if point.kind is Kind.SADDLE:
        axes = np.eye(len(x)) if point.hessian is None else np.linalg.eigh(point.hessian)[1].T
        directions = [*axes, *np.random.default_rng(0).normal(size=(8, len(x)))]
        ways = [side * unit(direction) + 0.0 for direction in directions for side in (1, -1)]
        falling = [way for way in ways if _first_drop(loss, x, [(way, 1e-9)])][:1]
        point = replace(point, way_out=_first_drop(loss, x, product(falling, ESCAPE_STEPS)))
    return point if point.kind is Kind.NOT_CRITICAL else replace(point, exact=spelled(x))


def along_kinks(loss: FormulaLoss, point: Point, root: Vector, polisher: Polisher) -> Point:
    """With the dimension of its set of kinks, unless it is the only saddle there."""
    n = len(loss.variables)
    dimension = polisher.dimension(root, n)
    if dimension and point.kind is Kind.SADDLE:
        places = (x[:n] for x in polisher.neighbours(root) if numbers(x[:n]) != point.at)
        others = (classify(loss, x, polisher.budget) for x in places)
        dimension *= any(other.kind is Kind.SADDLE for other in others)
    return replace(point, continuum=dimension)


def without_false_continuum(loss: FormulaLoss, point: Point, budget: Budget) -> Point:
    """A saddle may be only the place where a continuum turns from minima to maxima."""
    if not (point.kind is Kind.SADDLE and point.continuum and point.smooth) or all(point.signs):
        return point
    polisher, at = Polisher(loss.stationary, budget), exact(point.at or ())
    if not (loss.stationary.affords_precision and (x := polisher.polish(at, 1e-6))):
        return point

    def is_saddle(place: Vector) -> bool:
        return polisher.is_root(place) and classify(loss, place, budget).kind is Kind.SADDLE

    if any(map(is_saddle, polisher.neighbours(x))):
        return point
    nudge = Precise.of(2.0**-16)
    along_axes = sum(is_saddle([*x[:i], v + nudge, *x[i + 1 :]]) for i, v in enumerate(x))
    reason = f"{point.reason}, where a continuum changes its kind"
    return replace(point, continuum=along_axes, reason=reason)


def _spectrum(hessian: Matrix, rank: int) -> tuple[list[float], Array]:
    """The eigenvalues, rising, and the eigenvector of the smallest."""
    size = len(hessian)
    values, vectors = np.linalg.eigh(np.clip(floats(hessian), -1e300, 1e300))
    magnitudes = np.sort(abs(values))
    if rank and not 1e-290 < 1e-7 * magnitudes[-1] < min(magnitudes[-rank], 1e290):
        values, vectors = mp.eigsy(
            mp.matrix([[mp.make_mpf(v.raw) for v in row] for row in hessian])
        )
        vectors = np.array(vectors.tolist(), dtype=float)
    null = sorted(range(size), key=lambda i: abs(values[i]))[: size - rank]
    # One that is too small for a float keeps its sign.
    kept = [math.copysign(max(abs(float(v)), math.ulp(0)), -1 if v < 0 else 1) for v in values]
    return [0.0 if i in null else kept[i] for i in range(size)], unit(vectors[:, 0])


def _beyond_second_order(
    loss: FormulaLoss,
    x: Vector,
    hessian: Matrix,
    curved: list[int],
    sign: int,
    continuum: int,
    budget: Budget,
) -> tuple[Classification, Escape | None]:
    evident = evident_extremum(loss, x)
    if not (evident and continuum):
        found = higher_order(loss, x, hessian, curved, sign, budget)
        rises, falls = found.rises or sign > 0, bool(found.way_down) or sign < 0
        where = " in the flat directions" if curved else ""
        if rises and falls:
            effect = "take both signs" if found.rises and found.way_down else "oppose the curvature"
            verdict = Classification(
                Kind.SADDLE, Basis.HIGHER_ORDER, f"{found.terms}{where} {effect}"
            )
            return verdict, found.way_down and _follow(loss, x, found.way_down)
        if found.definite:
            reason = f"{found.terms}{where} are {'positive' if rises else 'negative'}"
            return Classification(extremum(rises - falls), Basis.HIGHER_ORDER, reason), None
        if not evident:
            way_out = found.way_down and _follow(loss, x, found.way_down)
            with budget.portion(_CUBE_SECONDS) as allowance:
                return _by_cubes(loss, x, rises, falls, way_out, allowance)
    return by_shape(evident, continuum), None


def _by_cubes(
    loss: FormulaLoss, x: Vector, rises: bool, falls: bool, way_out: Escape | None, budget: Budget
) -> tuple[Classification, Escape | None]:
    undecided = Classification(Kind.UNDECIDED, Basis.NUMERICAL, "no test settles it"), None
    seen = {1: falls, -1: rises}  # By the sign that makes such points the lower ones.
    try:
        for sign in [sign for sign, known in seen.items() if not known]:
            outer, inner = map(Cubes(loss, x, sign, budget).lower_point, _RADII)
            if inner is None and (outer is not None or budget.exhausted):
                return undecided
            seen[sign] = inner is not None
            if sign > 0:
                moves = [move for move in (outer, inner) if move is not None]
                way_out = _first_drop(loss, x, map(_as_step, moves))
    except Undefined:
        return undecided
    if seen[1] and seen[-1]:
        reason = "a high-precision search close by finds both lower and higher points"
        return Classification(Kind.SADDLE, Basis.NUMERICAL, reason), way_out
    reason = f"a high-precision search close by finds no {'higher' if seen[1] else 'lower'} point"
    return Classification(extremum(seen[-1] - seen[1]), Basis.NUMERICAL, reason), None


def _as_step(displacement: Array) -> tuple[Array, float]:
    length = math.hypot(*displacement)
    return displacement / length, length


def _follow(loss: FormulaLoss, x: Vector, path: Path) -> Escape | None:
    """Straight along the path's tangent if that goes down; else a chord, to a point on it."""
    tangent = _as_step(path(1e-30))[0].round(15)
    if _first_drop(loss, x, [(tangent, 1e-9)]):
        return _first_drop(loss, x, ((tangent, step) for step in ESCAPE_STEPS))

    def chord(step: float) -> tuple[Array, float]:
        low, high = -100.0, 0.0
        for _ in range(60):
            middle = (low + high) / 2
            low, high = (middle, high) if math.hypot(*path(2**middle)) < step else (low, middle)
        return _as_step(path(2**high))[0], step

    return _first_drop(loss, x, map(chord, ESCAPE_STEPS))


def _first_drop(
    loss: FormulaLoss, x: Vector, tries: Iterable[tuple[Array, float]]
) -> Escape | None:
    centre = [value.known_to() for value in x]
    base = compute(loss.value_program, centre, loss.columns)[0]
    for direction, step in tries:
        moved = [a + b for a, b in zip(centre, exact(direction * step), strict=True)]
        try:
            drop = base - compute(loss.value_program, moved, loss.columns)[0]
        except Undefined:
            continue
        if drop.sign > 0 and math.isfinite(float(drop)):
            return Escape(numbers(direction), step, float(drop))
    return None
