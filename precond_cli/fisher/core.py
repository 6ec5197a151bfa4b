"""The algorithm, as steps that pass values. None of them waits for the device.

    S = invert(R, R.gram(), method)
    Y, weights = draft(S, panel)
    P = finish(R, Y, weights, rescaling(S, ...), dtype)

`solve.py` runs them on a whole stack, and `panels.py` over the panels of a large matrix. Both then
check the rows, in `mend.py`. The notation is in `__init__.py`, and the formulas for one row are
in `backends/formulas.py`, where the compiled chain of these steps finds them too.
"""

import numpy as np
from numpy.typing import DTypeLike

from precond_cli.backends import formulas
from precond_cli.backends.base import Array, diagonal
from precond_cli.fisher.inverse import CholeskyInverse, Inverse, SpectralInverse, Weights
from precond_cli.fisher.method import TRACE_FLOOR, Method
from precond_cli.fisher.stack import Panel, Stack


def invert(R: Stack, K: Array, method: Method) -> Inverse:
    """S = (μI + K)⁻¹. Destroys K."""
    t = trace(K)
    if method.per_row_lambda:
        return SpectralInverse(R, K, t, row_shifts(R, method))
    return CholeskyInverse(R, K, t, shift(R, t, method))


def draft(S: Inverse, panel: Panel) -> tuple[Array, Weights]:
    """Y = S R or R S, for a panel that holds whole rows."""
    Y, sums = S.apply(panel)
    assert sums is not None
    return Y, weigh(S, sums)


def weigh(S: Inverse, sums: Array) -> Weights:
    """Add β to the rows' r·r, r·y and y·y."""
    rr, h, yy = sums
    S_nn = diagonal(S.S) if S.R.is_wide else None
    return Weights(rr, h, yy, formulas.leave_one_out_factor(h, S.mu, S_nn, S.R.is_wide))


def rescaling(S: Inverse, squares_of_U: Array) -> Array:
    """The scale that gives P the norm of R, from Σ ‖u_n‖²."""
    return formulas.rescaling(S.trace, squares_of_U, S.R.N)


def finish(
    R: Stack, Y: Array, weights: Weights, scale: Array, dtype: DTypeLike, out: Array | None = None
) -> Array:
    """p_n = scale · (N−1) β_n y_n, rounded once to `dtype`."""
    return R.backend.scale_rows(Y, formulas.row_factor(weights.beta, scale, R.N), dtype, out)


def trace(K: Array) -> Array:
    return diagonal(K).sum(axis=1, keepdims=True, dtype=np.float64)


def shift(R: Stack, t: Array, method: Method) -> Array:
    """μ = (N−1) λ, of shape (B, 1), from Kaldi's λ = α t/(N D) or a fixed λ."""
    xp = R.backend.xp
    N = R.N
    D = R.shape[2]
    if method.alpha is None:
        assert method.lam is not None
        return xp.full(t.shape, method.lam) * (N - 1)
    return formulas.shift_from_alpha(xp, t, method.alpha, N, D)


def row_shifts(R: Stack, method: Method) -> Array:
    """μ_n, of shape (B, N), from λ_n = α (t − ‖r_n‖²)/((N−1) D)."""
    assert method.alpha is not None
    xp, squares = R.backend.xp, R.row_squares()
    # For a row that holds most of the trace the difference would cancel, so the rest is summed.
    t = squares.sum(axis=1, keepdims=True)
    dominant = squares > 0.75 * t
    rest = xp.where(dominant, 0, squares).sum(axis=1, keepdims=True)
    others = xp.where(dominant, rest, t - squares)
    return xp.maximum(others, TRACE_FLOOR) * (method.alpha / R.shape[2])
