"""Critical points of losses that only floats can handle, networks above all: a sample of them."""

import numpy as np

from precond_cli.landscape.budget import Budget
from precond_cli.landscape.floats import Array, Mask
from precond_cli.landscape.intervals import Interval
from precond_cli.landscape.loss import Loss
from precond_cli.landscape.point import Kind, Point
from precond_cli.landscape.rounded import classify_rounded, inertia_resolved, is_stationary

_MAX_STARTS = 400
_ITERATIONS = 150


def inside(box: Interval, points: Array, slack: float = 0) -> Mask:
    margin = slack * (box.high - box.low)
    within: Mask = ((points >= box.low - margin) & (points <= box.high + margin)).all(axis=1)
    return within


def survey(loss: Loss, box: Interval, seconds: float, seed: int) -> list[Point]:
    """Search from random starts of many sizes, a batch at a time, until the budget is spent."""
    budget, rng, n = Budget(0.7 * seconds), np.random.default_rng(seed), len(loss.variables)
    cells = loss.slopes.cost[1] + 3 * n**3 + 100 * n**2 + 1000
    count = min(50, max(2, budget.affords(cells * _ITERATIONS) // 2))
    hits = []
    for batch in range(_MAX_STARTS // 50):
        sizes = 10 ** rng.uniform(-1.3, 0.2, (count, 1))
        starts = np.clip(sizes * rng.normal(size=(count, n)), *box)
        # Units that start equal, or at zero, stay so, and lead to the saddles of smaller networks.
        starts[1::2] = loss.simplified(starts[1::2], rng)
        if not batch:
            starts[1] = np.clip(0, *box)
        hits.append(_settle(loss, starts, rng.random(count) < 0.5, box, budget, cells))
        if budget.exhausted:
            break
    budget.seconds += 0.3 * seconds
    return distinct_levels(loss, np.concatenate(hits), budget)


def _settle(
    loss: Loss, x: Array, downhill: Mask, box: Interval, budget: Budget, cells: int
) -> Array:
    """Damped Newton: `downhill` starts lower the loss, and the others the gradient's length."""
    (g, H), value = loss.slopes.linearize(x), loss.values(x)
    damping = np.full(len(x), 1e-2)
    settled = []
    for _ in range(_ITERATIONS):
        budget.spend(loss.slopes.cost[0] + 100, cells * len(x))
        curvatures, axes = np.linalg.eigh(H)
        shift = damping[:, None] * abs(curvatures).max(axis=1, keepdims=True) + 1e-150
        gains = np.where(
            downhill[:, None],
            1 / (abs(curvatures) + shift),
            curvatures / (curvatures**2 + shift**2),
        )
        trial = x - (axes @ (gains * (g[:, None] @ axes)[:, 0])[:, :, None])[:, :, 0]
        (new_g, new_H), new_value = loss.slopes.linearize(trial), loss.values(trial)
        flatter = np.linalg.norm(new_g, axis=1) < np.linalg.norm(g, axis=1)
        level = abs(new_value - value) <= 1e-14 * abs(value)
        better = np.where(downhill & ~level, new_value < value, flatter)
        better &= inside(box, trial) & np.isfinite(new_H).all(axis=(1, 2))
        for old, new in ((x, trial), (g, new_g), (H, new_H), (value, new_value)):
            old[better] = new[better]
        damping = np.maximum(damping * np.where(better, 0.3, 4), 1e-9)
        tiny = abs(g).max(axis=1) <= 1e-15 * abs(curvatures).max(axis=1)
        done = tiny | (damping > 1e3)
        settled.append(x[done])
        x, g, H, value, damping, downhill = (a[~done] for a in (x, g, H, value, damping, downhill))
        if not len(x):
            break
    return np.concatenate([*settled, x])


def distinct_levels(loss: Loss, hits: Array, budget: Budget) -> list[Point]:
    """One point for each loss and count of eigenvalue signs, which symmetric copies share."""
    cleaned = np.where(abs(hits) < 1e-9, 0, hits)
    hits = np.where(is_stationary(loss, cleaned)[:, None], cleaned, hits)
    hits = hits[is_stationary(loss, hits)]
    hits = hits[np.argsort(np.linalg.norm(hits, axis=1), kind="stable")]
    seen: list[tuple[float, tuple[int, int]]] = []
    points = []
    for x, value in zip(hits, loss.values(hits), strict=True):
        (gradient,), (hessian,) = loss.slopes.linearize(x[None])
        if not np.isfinite(hessian).all():
            continue
        eigenvalues = inertia_resolved(gradient, hessian)[0]
        signs = int((eigenvalues > 0).sum()), int((eigenvalues < 0).sum())
        tolerance = 1e-10 * abs(value) + 1e-18 * abs(eigenvalues).max()
        if not any(signs == other and abs(value - level) <= tolerance for level, other in seen):
            seen.append((value, signs))
            points.append(classify_rounded(loss, x, budget))
    return [point for point in points if point.kind is not Kind.NOT_CRITICAL]
