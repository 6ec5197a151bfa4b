"""Verdicts in double precision: for proven roots, networks, and formulas too large for more."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from precond_cli.landscape.arithmetic.floats import EPSILON, Array, Mask
from precond_cli.landscape.arithmetic.intervals import Interval, enclose
from precond_cli.landscape.arithmetic.precise import exact
from precond_cli.landscape.budget import Budget
from precond_cli.landscape.classify.fallbacks import evident_extremum
from precond_cli.landscape.losses.loss import FormulaLoss, Loss
from precond_cli.landscape.point import (
    ESCAPE_STEPS,
    KINK,
    NOT_CRITICAL,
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
from precond_cli.landscape.search.continua import local_dimensions
from precond_cli.landscape.search.newton import Newton
from precond_cli.landscape.search.polish import simple_fraction

_STATIONARY = 1e-11
_RETURN_STEPS = 10


def checked_escapes(
    loss: Loss, x: Array, directions: Array, curvatures: Array
) -> list[Escape | None]:
    """The longest steps whose real drop is above rounding, and near what the curvature predicts."""
    found: list[Escape | None] = [None] * len(x)
    base, pending = loss.values(x), np.flatnonzero(curvatures < 0)
    for step in ESCAPE_STEPS[:12]:
        with np.errstate(all="ignore"):
            drops = base[pending] - loss.values(x[pending] + step * directions[pending])
        predicted = -curvatures[pending] * step**2 / 2
        good = (drops > 32 * EPSILON * abs(base[pending])) & (drops > predicted / 4)
        good &= drops < 4 * predicted
        for i, drop in zip(pending[good], drops[good], strict=True):
            found[i] = Escape(numbers(directions[i]), step, float(drop))
        pending = pending[~good]
    return found


def is_stationary(loss: Loss, points: Array) -> Mask:
    """Whether a tiny move would explain each residual. On a flat tail it would not."""
    F, J = loss.stationary.linearize(points)
    size = np.maximum(1, abs(points).max(axis=1, keepdims=True))
    with np.errstate(all="ignore"):
        stationary: Mask = (abs(F) <= _STATIONARY * size * abs(J).sum(axis=2)).all(axis=1)
    for i in np.flatnonzero(stationary & (abs(J).max(axis=2) < 1e-290).any(axis=1)):
        stationary[i] = not loss.underflows_at(points[i])
    return stationary & np.isfinite(loss.values(points))


def _eigh(gradient: Array, hessian: Array) -> tuple[Array, Array, Array]:
    """The Hessian's own eigenvalues, those that a verdict may rest on, and the eigenvectors.

    The first are zero where rounding accounts for them, and the second also where the point's
    own error could flip them.
    """
    eigenvalues, vectors = np.linalg.eigh(hessian)
    top = abs(eigenvalues).max()
    # Kantorovich's condition, with the largest curvature standing in for the third derivative.
    slack = np.minimum(abs(gradient @ vectors), _STATIONARY * top) + EPSILON * top
    limits = max(len(gradient), 16) * EPSILON * top, 4 * np.sqrt(slack) * np.sqrt(top)
    own, sure = (np.where(abs(eigenvalues) > limit, eigenvalues, 0) for limit in limits)
    return own, sure, vectors


def classify_rounded(loss: Loss, x: Array, budget: Budget) -> Point:
    value = float(loss.values(x[None])[0])
    if not loss.is_smooth_at(x):
        sign = evident_extremum(loss, exact(x)) if isinstance(loss, FormulaLoss) else 0
        return Point(numbers(x), value, *(by_shape(sign, 0) if sign else KINK), smooth=False)
    (gradient,), (hessian,) = loss.slopes.linearize(x[None])
    if not np.isfinite(hessian).all():
        return Point(numbers(x), math.inf, *NOT_CRITICAL)
    own, eigenvalues, vectors = _eigh(gradient, hessian)
    figures: dict[str, Any] = {"eigenvalues": numbers(own[::-1]), "degenerate": not own.all()}
    is_critical = is_stationary(loss, x[None])[0]
    point = point_from_spectrum(x, value, gradient, eigenvalues, hessian, is_critical=is_critical)
    if not is_critical:
        return replace(point, **figures)
    (positive, negative), verdict, way_out = point.signs, point.classification, None
    flat = vectors[:, eigenvalues == 0]
    continuum = _dimension(loss, x, flat, budget) if point.degenerate else 0
    if point.kind is Kind.UNDECIDED:
        verdict, way_out = _probe(loss, point, flat, positive, negative, continuum)
    if verdict.kind is Kind.SADDLE and negative:
        direction = unit(vectors[:, 0])
        checked = checked_escapes(loss, x[None], direction[None], eigenvalues[:1])[0]
        way_out = checked or Escape(numbers(direction))
    return replace(point, **verdict._asdict(), **figures, way_out=way_out, continuum=continuum)


def _dimension(loss: Loss, x: Array, flat: Array, budget: Budget) -> int:
    """Of the continuum through x. A lower bound, if trying each flat direction costs too much."""
    newton = Newton(loss.stationary, np.ones(len(x)), budget)
    blend = flat @ unit(np.random.default_rng(0).normal(size=flat.shape[1:]))
    start = x + 0.02 * blend
    (landed,), (distance,) = newton.solve(start[None], reach=0.1, iterations=_RETURN_STEPS)
    if distance < _STATIONARY and np.linalg.norm(flat.T @ (landed - start)) < 1e-4:
        return int(flat.shape[1])
    if distance >= _STATIONARY or np.linalg.norm(landed - x) < 0.002 or flat.shape[1] == 1:
        return 0
    if newton.affordable(_RETURN_STEPS, share=0.1) < flat.shape[1]:
        return 1
    # Away from x, where several branches may cross and span more directions than each has.
    count = local_dimensions(newton, landed[None], flat.T, len(x), _STATIONARY, _RETURN_STEPS)[0]
    return int(np.clip(count, 1, flat.shape[1] - 1))


def _probe(
    loss: Loss, point: Point, flat: Array, positive: int, negative: int, continuum: int
) -> tuple[Classification, Escape | None]:
    """At a semidefinite Hessian: compare the loss at points in the flat directions."""
    assert point.value is not None
    if isinstance(loss, FormulaLoss):
        meant = [simple_fraction(v, 0) or v for v in exact(point.at or ())]  # As in 1/10.
        if sign := evident_extremum(loss, meant):
            return by_shape(sign, continuum), None
    if loss.never_negative and point.value <= (_STATIONARY**2) * max(point.eigenvalues):
        return Classification(
            Kind.MINIMUM, Basis.NUMERICAL, "the error is zero, so none is lower"
        ), None
    directions = np.random.default_rng(0).normal(size=(128, flat.shape[1])) @ flat.T
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    directions = np.concatenate([directions, -directions])
    steps = np.array([0.1, 0.03, 0.01, 1e-3, 1e-4])
    around = np.array(point.at) + steps[:, None, None] * directions
    changes = loss.values(around.reshape(-1, len(flat))).reshape(len(steps), -1) - point.value
    noise = 1e-14 * (abs(point.value) + max(map(abs, point.eigenvalues)))
    # A direction counts if it shows at the longer steps, and never reverses at the shorter ones.
    lower, higher = (
        (c[:2] > noise).all(axis=0) & (c >= -noise).all(axis=0) for c in (-changes, changes)
    )
    if (lower.any() or negative) and (higher.any() or positive):
        best = int(np.where(lower, changes[0], np.inf).argmin())
        way_out = Escape(numbers(directions[best]), float(steps[0]), float(-changes[0, best]))
        return Classification(
            Kind.SADDLE, Basis.NUMERICAL, "points close by are lower and higher"
        ), way_out
    if continuum == flat.shape[1]:
        return along_continuum(positive, negative), None
    reason = "the Hessian is singular, and double precision cannot settle it"
    return Classification(Kind.UNDECIDED, Basis.NUMERICAL, reason), None


def distinct(loss: Loss, hits: Array) -> Array:
    """The critical ones; one for each loss and count of eigenvalue signs, which copies share."""
    cleaned = np.where(abs(hits) < 1e-9, 0, hits)
    hits = np.where(is_stationary(loss, cleaned)[:, None], cleaned, hits)
    hits = hits[is_stationary(loss, hits)]
    hits = hits[np.argsort(np.linalg.norm(hits, axis=1), kind="stable")]
    seen: list[tuple[float, tuple[int, int]]] = []
    kept = []
    for i, value in enumerate(loss.values(hits)):
        (gradient,), (hessian,) = loss.slopes.linearize(hits[i : i + 1])
        if not np.isfinite(hessian).all():
            continue
        eigenvalues = _eigh(gradient, hessian)[1]
        signs = int((eigenvalues > 0).sum()), int((eigenvalues < 0).sum())
        tolerance = 1e-10 * abs(value) + 1e-18 * abs(eigenvalues).max()
        if not any(signs == other and abs(value - level) <= tolerance for level, other in seen):
            seen.append((value, signs))
            kept.append(i)
    return hits[kept]


def classify_distinct(loss: Loss, hits: Array, budget: Budget) -> list[Point]:
    """Verdicts for the distinct critical points among the hits, as far as the budget goes."""
    points = []
    for x in distinct(loss, hits[: max(4, budget.affords(3 * loss.slopes.cost[1]))]):
        points.append(classify_rounded(loss, x, budget))
        if budget.exhausted and len(points) >= 4:
            break
    return [point for point in points if point.kind is not Kind.NOT_CRITICAL]


_MAX_CONDITION = 1e9  # Beyond it, a float eigensolver gets few digits of the smallest eigenvalue.


def classify_proven(loss: FormulaLoss, roots: Interval) -> list[Point | None]:
    """Verdicts for roots in tight boxes; None where the intervals leave a sign in doubt."""
    count, n = roots.low.shape
    x = roots.middle
    for places in range(6, -1, -1):  # Any point of the box will do, so take the roundest.
        x = np.where(
            (x.round(places) >= roots.low) & (x.round(places) <= roots.high), x.round(places), x
        )
    bounds = enclose(loss.slopes.with_jacobian, roots, loss.columns).pick(np.s_[:, n:])
    with np.errstate(all="ignore"):
        values = loss.values(x)
        values[enclose(loss.value_program, roots, loss.columns).holds_zero()[:, 0]] = 0
        gradients, H = loss.slopes.linearize(x)
        width = (bounds.high - bounds.low).reshape(count, n, n)
        usable = np.isfinite(values + (H + width).sum(axis=(1, 2)))
        H, width = (np.where(usable[:, None, None], a, 0) for a in (H, width))
        # Scaling both sides keeps the eigenvalues' signs, and evens out their sizes.
        scale = 1 / np.sqrt(abs(H).max(axis=2) + 1e-300)
        both = scale[:, :, None] * scale[:, None, :]
        scaled = np.linalg.eigvalsh(H * both)
        doubt = np.linalg.norm(width * both, axis=(1, 2)) + 100 * n * EPSILON
    eigenvalues, vectors = np.linalg.eigh(H)
    diagonal = (H * (1 - np.eye(n)) == 0).all(axis=(1, 2))
    accurate = diagonal | (
        abs(eigenvalues).min(axis=1) * _MAX_CONDITION > abs(eigenvalues).max(axis=1)
    )
    certain = usable & accurate & (abs(scaled).min(axis=1) > 2 * doubt)
    directions = np.array([unit(v) for v in vectors[:, :, 0]]).reshape(count, n)
    ways_out = checked_escapes(loss, x, directions, eigenvalues[:, 0])
    points: list[Point | None] = []
    for i in range(count):
        figures = x[i], float(values[i]), gradients[i], eigenvalues[i], H[i]
        point = point_from_spectrum(*figures, is_critical=True)
        way_out = ways_out[i] if point.kind is Kind.SADDLE else None
        is_settled = certain[i] and (way_out or point.kind is not Kind.SADDLE)
        points.append(replace(point, way_out=way_out) if is_settled else None)
    return points
