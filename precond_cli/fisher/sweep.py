"""The effect of many values of α, from one eigendecomposition K = V diag(e) Vᵀ."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Array, diagonal
from precond_cli.errors import InputError, NumericalError
from precond_cli.fisher.core import shift, trace
from precond_cli.fisher.diagnostics import as_lambda, spread
from precond_cli.fisher.inverse import eigenpairs_of
from precond_cli.fisher.method import Method, require_positive
from precond_cli.fisher.stack import Panel, Stack

MAX_CONDITION = 1e12
MOST_ALPHAS = 1000


class Effects(NamedTuple):
    """Host arrays of shape (B, values of α). β has a last axis: least, median and greatest."""

    lam: NDArray[Any]
    condition: NDArray[Any]
    effective_rank: NDArray[Any]  # Σ e/(e + μ): how many directions stand out from λ.
    beta: NDArray[Any]
    angle: NDArray[Any]  # Between P and R as vectors, in degrees.


def check_alphas(alphas: Sequence[float]) -> None:
    if not 0 < len(alphas) <= MOST_ALPHAS:
        raise InputError(f"a sweep takes at least one α, and at most {MOST_ALPHAS} values")
    for alpha in alphas:
        require_positive("alpha", alpha)


def sweep(R: Stack, alphas: Sequence[float]) -> tuple[Effects, Array]:
    """Also gives each row's ‖r_n‖²."""
    backend = R.backend
    xp = R.backend.xp
    to_host = R.backend.to_host
    K = R.gram()
    t = trace(K)
    e, V = eigenpairs_of(R, K, t)
    mu = xp.concatenate([shift(R, t, Method(alpha)) for alpha in alphas], axis=1)

    # Padding adds zero eigenvalues at the low end, which are not the matrix's own.
    padding = np.maximum(e.shape[1] - np.maximum(R.real_rows, 1), 0)
    least = e[xp.arange(len(e)), backend.to_device(padding)][:, None]
    condition = to_host((e[:, -1:] + mu) / (least + mu))
    if not condition.max() <= MAX_CONDITION:
        alpha = alphas[int(condition.max(axis=0).argmax())]
        raise NumericalError(f"at α = {alpha:g}, float64 cannot resolve the smoothed matrix")

    # A median needs β for every row, so each pass over R serves as many α as fit in memory.
    at_once = max(1, R.spare_bytes // (16 * R.shape[0] * R.shape[1]))
    squares = diagonal(K).copy() if R.is_wide else xp.empty(R.shape[:2])
    passes = [
        _one_pass(R, t, e, V, mu[:, first : first + at_once], squares)
        for first in range(0, len(alphas), at_once)
    ]
    rank, beta, angle = (np.concatenate(parts, axis=1) for parts in zip(*passes, strict=True))
    angle[R.lone], beta[R.lone] = 0, 1
    return Effects(to_host(as_lambda(R, mu, Method())), condition, rank, beta, angle), squares


def _one_pass(
    R: Stack, t: Array, e: Array, V: Array, mu: Array, squares: Array
) -> tuple[NDArray[Any], ...]:
    """The effective rank, β's spread and the angle for these shifts. Fills a tall R's squares."""
    backend = R.backend
    xp = R.backend.xp
    to_host = R.backend.to_host
    beta = np.empty((*mu.shape, R.shape[1]))
    step = max(1, e.shape[1] // 4)  # So that the temporary arrays are about as large as a panel.
    parts = [slice(first, first + step) for first in range(0, mu.shape[1], step)]

    def sums(rows: slice, ZZ: Array) -> Array:
        """Σ r_n·u_n and Σ ‖u_n‖², from the rows' squared coordinates in the eigenbasis."""
        found = xp.empty((2, *mu.shape))
        for part in parts:
            gains = 1 / (e[:, None] + mu[:, part, None])
            h, yy = gains @ ZZ.mT, gains**2 @ ZZ.mT
            b = 1 / (mu[:, part, None] * (gains @ VV.mT) if R.is_wide else 1 - h)
            found[0, :, part], found[1, :, part] = (b * h).sum(axis=2), (b**2 * yy).sum(axis=2)
            beta[:, part, rows] = to_host(b)
        return found

    def sums_of_panel(panel: Panel) -> Array:
        ZZ = backend.matmul(panel.X, V) ** 2
        squares[:, panel.rows] = ZZ.sum(axis=2)
        return sums(panel.rows, ZZ)

    VV = V**2
    ru, uu = sums(slice(None), VV * e[:, None]) if R.is_wide else R.sum(sums_of_panel)
    cosine = np.nan_to_num(to_host(ru / xp.sqrt(t * uu)), nan=1)
    ranks = [(e[:, None] / (e[:, None] + mu[:, part, None])).sum(axis=2) for part in parts]
    spreads = list(map(partial(spread, real=R.real), beta.swapaxes(0, 1)))
    angle = np.degrees(np.arccos(np.minimum(cosine, 1)))
    return to_host(xp.concatenate(ranks, axis=1)), np.stack(spreads, axis=1), angle
