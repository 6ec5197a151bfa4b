"""Verdicts on the roots that intervals have proven, all at once."""

import numpy as np

from precond_cli.landscape.floats import EPSILON
from precond_cli.landscape.intervals import Interval, enclose
from precond_cli.landscape.loss import FormulaLoss
from precond_cli.landscape.point import Kind, Point, numbers, second_order, unit
from precond_cli.landscape.rounded import checked_escapes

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
        positive = int((eigenvalues[i] > 0).sum())
        verdict = second_order(positive, n - positive, n)
        assert verdict
        saddle = verdict.kind is Kind.SADDLE
        point = Point(
            numbers(x[i]),
            float(values[i]),
            *verdict,
            gradient=numbers(gradients[i]),
            eigenvalues=numbers(eigenvalues[i, ::-1]),
            way_out=ways_out[i] if saddle else None,
            hessian=H[i],
        )
        points.append(point if certain[i] and (ways_out[i] or not saddle) else None)
    return points
