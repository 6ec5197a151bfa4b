"""The effect of many values of α, from one eigendecomposition K = V diag(e) Vᵀ."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from precond_cli.backends.base import Array, diagonal
from precond_cli.errors import InputError, NumericalError
from precond_cli.fisher.core import shift, trace
from precond_cli.fisher.diagnostics import as_lambda, spreads_of
from precond_cli.fisher.inverse import eigenpairs_of
from precond_cli.fisher.method import Method, require_positive
from precond_cli.fisher.stack import Panel, Stack

MAX_CONDITION = 1e12
MOST_ALPHAS = 1000


class Effects(NamedTuple):
    """Host arrays of shape (B, values of α). β has a last axis: least, median and greatest."""

    lam: Array
    condition: Array
    effective_rank: Array  # Σ e/(e + μ): how many directions stand out from λ.
    beta: Array
    angle: Array  # Between P and R as vectors, in degrees.


class _Pass(NamedTuple):
    """The `Effects` that take a pass over R, for some of the values of α."""

    effective_rank: Array
    beta: Array
    angle: Array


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
    effects = Effects(
        lam=to_host(as_lambda(R, mu, Method())),
        condition=condition,
        effective_rank=np.concatenate([each.effective_rank for each in passes], axis=1),
        beta=np.concatenate([each.beta for each in passes], axis=1),
        angle=np.concatenate([each.angle for each in passes], axis=1),
    )
    effects.angle[R.lone] = 0
    effects.beta[R.lone] = 1
    return effects, squares


def _one_pass(R: Stack, t: Array, e: Array, V: Array, mu: Array, squares: Array) -> _Pass:
    """For these shifts. It also fills in a tall R's `squares`."""
    backend = R.backend
    xp = R.backend.xp
    to_host = R.backend.to_host
    beta = np.empty((*mu.shape, R.shape[1]))
    step = max(1, e.shape[1] // 4)  # So that the temporary arrays are about as large as a panel.
    parts = [slice(first, first + step) for first in range(0, mu.shape[1], step)]

    def sums(rows: slice, ZZ: Array) -> Array:
        """Σ r_n·u_n and Σ ‖u_n‖², from the rows' squared coordinates in the eigenbasis."""
        found = xp.empty((2, *mu.shape))
        ru, uu = found
        for part in parts:
            gains = 1 / (e[:, None] + mu[:, part, None])
            h = gains @ ZZ.mT
            yy = gains**2 @ ZZ.mT
            # For a wide R, 1 − h would cancel, and μ S_nn equals it.
            slack = mu[:, part, None] * (gains @ VV.mT) if R.is_wide else 1 - h
            some_betas = 1 / slack
            ru[:, part] = (some_betas * h).sum(axis=2)
            uu[:, part] = (some_betas**2 * yy).sum(axis=2)
            beta[:, part, rows] = to_host(some_betas)
        return found

    def sums_of_panel(panel: Panel) -> Array:
        ZZ = backend.matmul(panel.X, V) ** 2
        squares[:, panel.rows] = ZZ.sum(axis=2)
        return sums(panel.rows, ZZ)

    VV = V**2
    ru, uu = sums(slice(None), VV * e[:, None]) if R.is_wide else R.sum(sums_of_panel)
    cosine = np.nan_to_num(to_host(ru / xp.sqrt(t * uu)), nan=1)
    ranks = [(e[:, None] / (e[:, None] + mu[:, part, None])).sum(axis=2) for part in parts]
    spreads = [spreads_of(at_one_alpha, R.real) for at_one_alpha in beta.swapaxes(0, 1)]
    return _Pass(
        effective_rank=to_host(xp.concatenate(ranks, axis=1)),
        beta=np.stack(spreads, axis=1),
        angle=np.degrees(np.arccos(np.minimum(cosine, 1))),
    )
