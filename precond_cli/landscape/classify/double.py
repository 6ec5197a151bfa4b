"""Verdicts in double precision: for proven roots, networks, and formulas too large for more."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from precond_cli.landscape.arithmetic.budget import Budget
from precond_cli.landscape.arithmetic.floats import EPSILON, FloatArray, Mask
from precond_cli.landscape.arithmetic.intervals import Interval, enclose
from precond_cli.landscape.arithmetic.precise import exact
from precond_cli.landscape.classify.evident import evident_extremum
from precond_cli.landscape.losses.formula_loss import FormulaLoss
from precond_cli.landscape.losses.loss import Loss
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
from precond_cli.landscape.roots.newton import Newton, local_dimensions
from precond_cli.landscape.roots.polish import simple_fraction

_STATIONARY = 1e-11  # A point this close to a root, for its size, counts as one.
_RETURN_STEPS = 10
_MAX_CONDITION = 1e9  # Beyond it, a float eigensolver gets few digits of the smallest eigenvalue.
_MIN_CLASSIFIED = 4  # Hits that get a verdict whatever the budget.
_PROBE_DIRECTIONS = 128
_PROBE_STEPS = np.array([0.1, 0.03, 0.01, 1e-3, 1e-4])
_FLOAT_ESCAPE_STEPS = ESCAPE_STEPS[:12]  # A shorter step's drop is lost in rounding.


class _Spectrum(NamedTuple):
    """A Hessian's eigenvalues, rising, and its eigenvectors."""

    reported: FloatArray  # Zero where rounding accounts for one.
    sure: (
        FloatArray  # Zero also where the point's own error could flip one. Verdicts rest on these.
    )
    vectors: FloatArray


def checked_escapes(
    loss: Loss, x: FloatArray, directions: FloatArray, curvatures: FloatArray
) -> list[Escape | None]:
    """The longest steps whose real drop is above rounding, and near what the curvature predicts."""
    found: list[Escape | None] = [None] * len(x)
    base = loss.values(x)
    pending = np.flatnonzero(curvatures < 0)
    for step in _FLOAT_ESCAPE_STEPS:
        with np.errstate(all="ignore"):
            drops = base[pending] - loss.values(x[pending] + step * directions[pending])
        predicted = -curvatures[pending] * step**2 / 2
        is_above_rounding = drops > 32 * EPSILON * abs(base[pending])
        good = is_above_rounding & (drops > predicted / 4) & (drops < 4 * predicted)
        for i, drop in zip(pending[good], drops[good], strict=True):
            found[i] = Escape(numbers(directions[i]), step, float(drop))
        pending = pending[~good]
    return found


def is_stationary(loss: Loss, points: FloatArray) -> Mask:
    """Whether a tiny move would explain each residual. On a flat tail it would not."""
    F, J = loss.stationary.linearize(points)
    size = np.maximum(1, abs(points).max(axis=1, keepdims=True))
    with np.errstate(all="ignore"):
        stationary: Mask = (abs(F) <= _STATIONARY * size * abs(J).sum(axis=2)).all(axis=1)
    has_vanishing_row = (abs(J).max(axis=2) < 1e-290).any(axis=1)
    for i in np.flatnonzero(stationary & has_vanishing_row):
        stationary[i] = not loss.underflows_at(points[i])
    return stationary & np.isfinite(loss.values(points))


def _spectrum(gradient: FloatArray, hessian: FloatArray) -> _Spectrum:
    eigenvalues, vectors = np.linalg.eigh(hessian)
    top = abs(eigenvalues).max()
    rounding = max(len(gradient), 16) * EPSILON * top
    # Kantorovich's condition, with the largest curvature standing in for the third derivative.
    slack = np.minimum(abs(gradient @ vectors), _STATIONARY * top) + EPSILON * top
    could_flip = 4 * np.sqrt(slack) * np.sqrt(top)
    return _Spectrum(
        reported=np.where(abs(eigenvalues) > rounding, eigenvalues, 0),
        sure=np.where(abs(eigenvalues) > could_flip, eigenvalues, 0),
        vectors=vectors,
    )


def classify_rounded(loss: Loss, x: FloatArray, budget: Budget) -> Point:
    """The verdict on any one point."""
    value = loss.value_at(x)
    if not loss.is_smooth_at(x):
        sign = evident_extremum(loss, exact(x)) if isinstance(loss, FormulaLoss) else 0
        verdict = by_shape(sign, continuum=0) if sign else KINK
        return Point(numbers(x), value, **verdict._asdict(), smooth=False)
    gradient, hessian = loss.gradient_and_hessian(x)
    if not np.isfinite(hessian).all():  # The infinite value tells callers of the overflow.
        return Point(numbers(x), math.inf, **NOT_CRITICAL._asdict())
    spectrum = _spectrum(gradient, hessian)
    [is_critical] = is_stationary(loss, x[None])
    point = point_from_spectrum(x, value, gradient, spectrum.sure, hessian, is_critical=is_critical)
    if is_critical:
        point = _beyond_second_order(loss, x, point, spectrum, budget)
    return replace(
        point, eigenvalues=numbers(spectrum.reported[::-1]), degenerate=not spectrum.reported.all()
    )


def _beyond_second_order(
    loss: Loss, x: FloatArray, point: Point, spectrum: _Spectrum, budget: Budget
) -> Point:
    """A critical point with its continuum, its way out, and a verdict if the signs gave none."""
    flat = spectrum.vectors[:, spectrum.sure == 0]
    continuum = _dimension(loss, x, flat, budget) if point.degenerate else 0
    verdict = point.classification
    way_out = None
    if point.kind is Kind.UNDECIDED:
        verdict, way_out = _probe(loss, point, flat, continuum)
    _, negative = point.signs
    if verdict.kind is Kind.SADDLE and negative:
        direction = unit(spectrum.vectors[:, 0])
        [checked] = checked_escapes(loss, x[None], direction[None], spectrum.sure[:1])
        way_out = checked or Escape(numbers(direction))
    return replace(point, **verdict._asdict(), way_out=way_out, continuum=continuum)


def _dimension(loss: Loss, x: FloatArray, flat: FloatArray, budget: Budget) -> int:
    """Of the continuum through x. A lower bound, if trying each flat direction costs too much.

    It steps along a random blend of the `flat` columns, and sees where Newton takes that.
    """
    flat_count: int = flat.shape[1]
    newton = Newton(loss.stationary, np.ones(len(x)), budget)
    blend = flat @ unit(np.random.default_rng(0).normal(size=flat_count))
    start = x + 0.02 * blend
    landing = newton.solve(start[None], reach=0.1, iterations=_RETURN_STEPS)
    [landed] = landing.points
    [distance] = landing.distance
    if distance >= _STATIONARY:
        return 0
    kept_whole_step = np.linalg.norm(flat.T @ (landed - start)) < 1e-4
    if kept_whole_step:
        return flat_count
    came_back = np.linalg.norm(landed - x) < 0.002
    if came_back or flat_count == 1:
        return 0
    if newton.affordable(_RETURN_STEPS, share=0.1) < flat_count:
        return 1
    # Away from x, where several branches may cross and span more directions than each has.
    [count] = local_dimensions(
        newton,
        landed[None],
        flat.T,
        variables=len(x),
        tolerance=_STATIONARY,
        iterations=_RETURN_STEPS,
    )
    return int(np.clip(count, 1, flat_count - 1))


def _probe(
    loss: Loss, point: Point, flat: FloatArray, continuum: int
) -> tuple[Classification, Escape | None]:
    """At a semidefinite Hessian: compare the loss at points in the flat directions."""
    assert point.value is not None
    if isinstance(loss, FormulaLoss):
        # The float 0.1 stands for 1/10.
        meant = [simple_fraction(v, tolerance=0) or v for v in exact(point.at or ())]
        sign = evident_extremum(loss, meant)
        if sign:
            return by_shape(sign, continuum), None
    if loss.never_negative and point.value <= (_STATIONARY**2) * max(point.eigenvalues):
        reason = "the error is zero, so none is lower"
        return Classification(Kind.MINIMUM, Basis.NUMERICAL, reason), None

    variables, flat_count = flat.shape
    directions = np.random.default_rng(0).normal(size=(_PROBE_DIRECTIONS, flat_count)) @ flat.T
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    directions = np.concatenate([directions, -directions])
    around = np.array(point.at) + _PROBE_STEPS[:, None, None] * directions
    values = loss.values(around.reshape(-1, variables))
    changes = values.reshape(len(_PROBE_STEPS), len(directions)) - point.value
    noise = 1e-14 * (abs(point.value) + max(map(abs, point.eigenvalues)))
    lower = _keeps_rising(-changes, noise)
    higher = _keeps_rising(changes, noise)

    positive, negative = point.signs
    if (lower.any() or negative) and (higher.any() or positive):
        longest = changes[0]
        best = int(np.where(lower, longest, np.inf).argmin())
        way_out = Escape(
            numbers(directions[best]), step=float(_PROBE_STEPS[0]), drop=float(-longest[best])
        )
        reason = "points close by are lower and higher"
        return Classification(Kind.SADDLE, Basis.NUMERICAL, reason), way_out
    if continuum == flat_count:
        return along_continuum(positive, negative), None
    reason = "the Hessian is singular, and double precision cannot settle it"
    return Classification(Kind.UNDECIDED, Basis.NUMERICAL, reason), None


def _keeps_rising(changes: FloatArray, noise: float) -> Mask:
    """The directions (columns) that rise at the two longest steps, and fall at none."""
    return np.asarray((changes[:2] > noise).all(axis=0) & (changes >= -noise).all(axis=0))


def distinct(loss: Loss, hits: FloatArray) -> FloatArray:
    """The critical ones; one for each loss and count of eigenvalue signs, which copies share."""
    cleaned = np.where(abs(hits) < 1e-9, 0, hits)
    hits = np.where(is_stationary(loss, cleaned)[:, None], cleaned, hits)
    hits = hits[is_stationary(loss, hits)]
    hits = hits[np.argsort(np.linalg.norm(hits, axis=1), kind="stable")]
    seen: list[tuple[float, tuple[int, int]]] = []
    kept = []
    for i, value in enumerate(loss.values(hits)):
        gradient, hessian = loss.gradient_and_hessian(hits[i])
        if not np.isfinite(hessian).all():
            continue
        eigenvalues = _spectrum(gradient, hessian).sure
        signs = int((eigenvalues > 0).sum()), int((eigenvalues < 0).sum())
        tolerance = 1e-10 * abs(value) + 1e-18 * abs(eigenvalues).max()
        if not any(signs == other and abs(value - level) <= tolerance for level, other in seen):
            seen.append((value, signs))
            kept.append(i)
    return hits[kept]


def classify_distinct(loss: Loss, hits: FloatArray, budget: Budget) -> list[Point]:
    """Verdicts for the distinct critical points among the hits, as far as the budget goes."""
    affordable = budget.affords(3 * loss.slopes.cost.cells)  # `distinct` takes three Hessians each.
    points = []
    for x in distinct(loss, hits[: max(_MIN_CLASSIFIED, affordable)]):
        points.append(classify_rounded(loss, x, budget))
        if budget.exhausted and len(points) >= _MIN_CLASSIFIED:
            break
    return [point for point in points if point.kind is not Kind.NOT_CRITICAL]


def classify_proven(loss: FormulaLoss, roots: Interval) -> list[Point | None]:
    """Verdicts for roots in tight boxes; None where the intervals leave a sign in doubt."""
    count, n = roots.low.shape
    x = _roundest(roots)
    bounds = loss.slopes.enclose_jacobian(roots)
    with np.errstate(all="ignore"):
        values = loss.values(x)
        may_be_zero = enclose(loss.value_program, roots, loss.columns).holds_zero()[:, 0]
        values[may_be_zero] = 0
        gradients, H = loss.slopes.linearize(x)
        width = bounds.high - bounds.low
        usable = np.isfinite(values + (H + width).sum(axis=(1, 2)))
        H = np.where(usable[:, None, None], H, 0)
        width = np.where(usable[:, None, None], width, 0)
        has_sure_signs = _has_sure_signs(H, width)
    eigenvalues, vectors = np.linalg.eigh(H)
    sizes = abs(eigenvalues)
    is_diagonal = (H * (1 - np.eye(n)) == 0).all(axis=(1, 2))
    is_well_conditioned = sizes.min(axis=1) * _MAX_CONDITION > sizes.max(axis=1)
    certain = usable & has_sure_signs & (is_diagonal | is_well_conditioned)
    directions = np.array([unit(v) for v in vectors[:, :, 0]]).reshape(count, n)
    ways_out = checked_escapes(loss, x, directions, eigenvalues[:, 0])

    def verdict(i: int) -> Point | None:
        point = point_from_spectrum(
            x[i], float(values[i]), gradients[i], eigenvalues[i], H[i], is_critical=True
        )
        if point.kind is not Kind.SADDLE:
            return point
        return replace(point, way_out=ways_out[i]) if ways_out[i] else None

    return [verdict(i) if certain[i] else None for i in range(count)]


def _roundest(boxes: Interval) -> FloatArray:
    """A point of each box, with as few decimals as it can have."""
    x: FloatArray = boxes.middle
    for places in reversed(range(7)):
        rounded = x.round(places)
        x = np.where((rounded >= boxes.low) & (rounded <= boxes.high), rounded, x)
    return x


def _has_sure_signs(H: FloatArray, width: FloatArray) -> Mask:
    """Whether no eigenvalue can reach zero while each entry moves by up to its `width`."""
    n = H.shape[-1]
    # Scaling both sides keeps the eigenvalues' signs, and evens out their sizes.
    scale = 1 / np.sqrt(abs(H).max(axis=2) + 1e-300)
    both_sides = scale[:, :, None] * scale[:, None, :]
    eigenvalues = np.linalg.eigvalsh(H * both_sides)
    doubt = np.linalg.norm(width * both_sides, axis=(1, 2)) + 100 * n * EPSILON
    sure: Mask = abs(eigenvalues).min(axis=1) > 2 * doubt
    return sure
