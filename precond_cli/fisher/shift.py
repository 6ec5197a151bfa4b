"""μ = (N−1) λ, by Kaldi's rules."""

from precond_cli.backends.base import Array
from precond_cli.fisher.settings import TRACE_FLOOR, Settings
from precond_cli.fisher.stack import Stack


def shared_shift(R: Stack, trace: Array, settings: Settings) -> Array:
    """(B, 1), from λ = α t/(N D) or a fixed λ."""
    xp, N, D = R.backend.xp, R.N, R.shape[2]
    if settings.alpha is None:
        return xp.full(trace.shape, settings.lam) * (N - 1)
    return xp.maximum(trace, TRACE_FLOOR) * (settings.alpha * (N - 1) / (N * D))


def row_shifts(R: Stack, settings: Settings) -> Array:
    """(B, N), from λ_n = α (t − ‖r_n‖²)/((N−1) D)."""
    assert settings.alpha is not None
    xp = R.backend.xp
    squares = xp.zeros(R.shape[:2])
    for rows, part in R.map(lambda panel: (panel.rows, R.backend.row_dots(panel.X, panel.X)[0])):
        squares[:, rows] += part
    # For a row that holds most of the trace the difference would cancel, so the rest is summed.
    trace = squares.sum(axis=1, keepdims=True)
    dominant = squares > 0.75 * trace
    rest = xp.where(dominant, 0, squares).sum(axis=1, keepdims=True)
    others = xp.where(dominant, rest, trace - squares)
    return xp.maximum(others, TRACE_FLOOR) * (settings.alpha / R.shape[2])
