"""The verdict on one point of a formula, in high precision."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from precond_cli.landscape.arithmetic.budget import Budget
from precond_cli.landscape.arithmetic.elimination import Elimination
from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.arithmetic.precise import (
    Matrix,
    Precise,
    Undefined,
    Vector,
    exact,
    floats,
    mp,
)
from precond_cli.landscape.classify.cubes import Cubes
from precond_cli.landscape.classify.escapes import (
    escape_along,
    escape_by_curve,
    escape_by_moves,
    escape_from_kink,
)
from precond_cli.landscape.classify.evident import evident_extremum
from precond_cli.landscape.classify.higher_order import higher_order
from precond_cli.landscape.classify.kinks import active_guards, classify_kink
from precond_cli.landscape.formula.exact import exact_forms
from precond_cli.landscape.losses.formula_loss import FormulaLoss
from precond_cli.landscape.point import (
    Basis,
    Classification,
    Escape,
    Kind,
    Point,
    along_continuum,
    by_shape,
    numbers,
    point_from_spectrum,
    unit,
)
from precond_cli.landscape.roots.polish import Polisher

_OUTER_RADIUS = 1e-3
_INNER_RADIUS = 1e-9
_CUBE_SECONDS = 4.0


def classify(loss: FormulaLoss, x: Vector, budget: Budget) -> Point:
    """Raises Undefined where the loss has no value."""
    value = float(loss.precise_value(x))
    if active_guards(loss, x):
        return _at_kink(loss, x, budget)
    gradient, hessian = Polisher(loss.slopes, budget).linearize(x)
    curved = sorted(Elimination(hessian).columns)  # The coordinates of a block of full rank.
    eigenvalues, most_negative_axis = _spectrum(hessian, rank=len(curved))
    point = point_from_spectrum(
        x, value, gradient, eigenvalues, floats(hessian), is_critical=not any(gradient)
    )
    if point.kind is Kind.NOT_CRITICAL:
        return point
    if point.degenerate:
        point = replace(point, continuum=Polisher(loss.stationary, budget).dimension(x, len(x)))

    positive, negative = point.signs
    verdict = point.classification
    way_out = None
    if point.kind is Kind.UNDECIDED:
        if point.continuum == len(x) - len(curved):
            verdict = along_continuum(positive, negative)
        else:
            verdict, way_out = _beyond_second_order(loss, x, point, hessian, curved, budget)
    if verdict.kind is Kind.SADDLE and negative:
        way_out = escape_along(loss, x, most_negative_axis)
    return replace(point, **verdict._asdict(), way_out=way_out)


def _at_kink(loss: FormulaLoss, x: Vector, budget: Budget) -> Point:
    point = classify_kink(loss, x, budget)
    if point.kind is Kind.NOT_CRITICAL:
        return point
    if point.kind is Kind.SADDLE:
        point = replace(point, way_out=escape_from_kink(loss, x, point.hessian))
    return replace(point, exact=exact_forms(x))


def along_kinks(loss: FormulaLoss, point: Point, root: Vector, polisher: Polisher) -> Point:
    """With the dimension of its set of kinks, unless it is the only saddle there."""
    n = len(loss.variables)
    dimension = polisher.dimension(root, n)
    if dimension and point.kind is Kind.SADDLE:
        places = (x[:n] for x in polisher.neighbours(root) if numbers(x[:n]) != point.at)
        others = (classify(loss, x, polisher.budget) for x in places)
        if not any(other.kind is Kind.SADDLE for other in others):
            dimension = 0
    return replace(point, continuum=dimension)


def without_false_continuum(loss: FormulaLoss, point: Point, budget: Budget) -> Point:
    """A saddle may be only the place where a continuum turns from minima to maxima."""
    is_continuum_of_saddles = point.kind is Kind.SADDLE and point.continuum and point.smooth
    positive, negative = point.signs
    curves_both_ways = positive and negative  # Then so do its neighbours.
    if not is_continuum_of_saddles or curves_both_ways or not loss.stationary.affords_precision:
        return point
    polisher = Polisher(loss.stationary, budget)
    x = polisher.polish(exact(point.at or ()), reach=1e-6)
    if x is None:
        return point

    def is_saddle(place: Vector) -> bool:
        return polisher.is_root(place) and classify(loss, place, budget).kind is Kind.SADDLE

    if any(map(is_saddle, polisher.neighbours(x))):
        return point
    # The saddles may still go on along some axes, which random neighbours miss.
    along_axes = 0
    for i in range(len(x)):
        nudged = list(x)
        nudged[i] += Precise.of(2.0**-16)
        if is_saddle(nudged):
            along_axes += 1
    reason = f"{point.reason}, where a continuum changes its kind"
    return replace(point, continuum=along_axes, reason=reason)


def _spectrum(hessian: Matrix, rank: int) -> tuple[list[float], FloatArray]:
    """The eigenvalues, rising, and the eigenvector of the smallest."""
    size = len(hessian)
    values, vectors = np.linalg.eigh(np.clip(floats(hessian), -1e300, 1e300))
    if rank and not _floats_suffice(values, rank):
        matrix = mp.matrix([[mp.make_mpf(v.raw) for v in row] for row in hessian])
        values, vectors = mp.eigsy(matrix)
        vectors = np.array(vectors.tolist(), dtype=float)
    zeros = sorted(range(size), key=lambda i: abs(values[i]))[: size - rank]
    eigenvalues = [0.0 if i in zeros else _nonzero_float(values[i]) for i in range(size)]
    return eigenvalues, unit(vectors[:, 0])


def _floats_suffice(eigenvalues: FloatArray, rank: int) -> bool:
    """Whether the nonzero eigenvalues are in range, and alike enough to keep their digits."""
    sizes = np.sort(abs(eigenvalues))
    least_nonzero = sizes[-rank]
    least_accurate = 1e-7 * sizes[-1]
    return bool(1e-290 < least_accurate < 1e290 and least_accurate < least_nonzero)


def _nonzero_float(value: Any) -> float:
    """A number that is too small for a float keeps its sign."""
    size = max(abs(float(value)), math.ulp(0))
    return -size if value < 0 else size


def _beyond_second_order(
    loss: FormulaLoss, x: Vector, point: Point, hessian: Matrix, curved: list[int], budget: Budget
) -> tuple[Classification, Escape | None]:
    """At a semidefinite Hessian: by Taylor terms, else by the formula's shape, else by a search."""
    evident = evident_extremum(loss, x)
    if evident and point.continuum:  # Along a continuum, no Taylor term is definite.
        return by_shape(evident, point.continuum), None

    positive, negative = point.signs
    sign = int(np.sign(positive - negative))
    found = higher_order(loss, x, hessian, curved, sign, budget)
    rises = found.rises or sign > 0
    falls = found.way_down is not None or sign < 0
    terms = f"{found.terms} in the flat directions" if curved else found.terms
    if rises and falls:
        effect = "take both signs" if found.rises and found.way_down else "oppose the curvature"
        verdict = Classification(Kind.SADDLE, Basis.HIGHER_ORDER, f"{terms} {effect}")
        return verdict, escape_by_curve(loss, x, found.way_down) if found.way_down else None
    if found.definite:
        kind = Kind.MAXIMUM if falls else Kind.MINIMUM
        reason = f"{terms} are {'positive' if rises else 'negative'}"
        return Classification(kind, Basis.HIGHER_ORDER, reason), None
    if evident:
        return by_shape(evident, point.continuum), None

    way_out = escape_by_curve(loss, x, found.way_down) if found.way_down else None
    with budget.portion(_CUBE_SECONDS) as allowance, suppress(Undefined, _Unsettled):
        return _by_cubes(loss, x, allowance, rises=rises, falls=falls, way_out=way_out)
    return Classification(Kind.UNDECIDED, Basis.NUMERICAL, "no test settles it"), None


class _Unsettled(Exception):
    """The two cubes disagree, or the budget ran out."""


def _by_cubes(
    loss: FormulaLoss,
    x: Vector,
    budget: Budget,
    *,
    rises: bool,
    falls: bool,
    way_out: Escape | None,
) -> tuple[Classification, Escape | None]:
    """Search for lower points unless the loss is known to fall, and likewise for higher ones."""
    if not falls:
        moves = _moves_down(loss, x, budget, sign=1)
        falls = bool(moves)
        way_out = escape_by_moves(loss, x, moves)
    if not rises:
        rises = bool(_moves_down(loss, x, budget, sign=-1))
    if falls and rises:
        reason = "a high-precision search close by finds both lower and higher points"
        return Classification(Kind.SADDLE, Basis.NUMERICAL, reason), way_out
    kind = Kind.MAXIMUM if falls else Kind.MINIMUM
    reason = f"a high-precision search close by finds no {'higher' if falls else 'lower'} point"
    return Classification(kind, Basis.NUMERICAL, reason), None


def _moves_down(loss: FormulaLoss, x: Vector, budget: Budget, *, sign: int) -> list[FloatArray]:
    """Displacements that lower `sign` times the loss, the longest first."""
    cubes = Cubes(loss, x, sign, budget)
    outer = cubes.lower_point(_OUTER_RADIUS)
    inner = cubes.lower_point(_INNER_RADIUS)
    if inner is None and (outer is not None or budget.exhausted):
        raise _Unsettled
    return [move for move in (outer, inner) if move is not None]
