"""The effect of many values of α, from one eigendecomposition of K."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Array
from precond_cli.errors import NumericalError
from precond_cli.fisher.inverse import diagonal, spectrum
from precond_cli.fisher.settings import Settings
from precond_cli.fisher.shift import shared_shift
from precond_cli.fisher.stack import Panel, Stack

MAX_CONDITION = 1e12


@dataclass(frozen=True)
class Sweep:
    """Host arrays of shape (B, values of α), and (B, values of α, N) for β."""

    lam: NDArray[Any]
    condition: NDArray[Any]
    effective_rank: NDArray[Any]  # Σ e/(e + μ): how many directions stand out from λ.
    angle: NDArray[Any]  # Between P and R as vectors, in degrees.
    beta: NDArray[Any]


def sweep(R: Stack, alphas: Sequence[float]) -> Sweep:
    backend, xp = R.backend, R.backend.xp
    K = R.gram()
    trace = diagonal(K).sum(axis=1, keepdims=True)
    R.require_finite_trace(backend.to_host(trace))
    e, V = spectrum(backend, K)
    mu = xp.concatenate([shared_shift(R, trace, Settings(alpha)) for alpha in alphas], axis=1)
    weights = 1 / (e[:, None] + mu[..., None])

    # Padding adds zero eigenvalues at the low end, which are not the matrix's own.
    padding = np.maximum(e.shape[1] - np.maximum(R.real_rows, 1), 0)
    least = e[xp.arange(len(e)), backend.to_device(padding)][:, None]
    condition = backend.to_host((e[:, -1:] + mu) / (least + mu))
    if not condition.max() <= MAX_CONDITION:
        alpha = alphas[int(condition.max(axis=0).argmax())]
        raise NumericalError(f"at α = {alpha:g}, float64 cannot resolve the smoothed matrix")

    def sums(ZZ: Array) -> Array:
        """h_n and ‖y_n‖² for every α, from the rows' squared coordinates in the eigenbasis."""
        return xp.stack([weights @ ZZ.mT, weights**2 @ ZZ.mT])

    def sums_of_rows(panel: Panel) -> Array:
        return sums(backend.matmul(panel.X, V) ** 2)

    if R.is_wide:
        leverage, yy = sums(V**2 * e[:, None])
        beta = 1 / (mu[..., None] * (weights @ (V**2).mT))
    else:
        leverage, yy = xp.concatenate(list(R.map(sums_of_rows)), axis=-1)
        beta = 1 / (1 - leverage)
    cosine = (beta * leverage).sum(axis=-1) / xp.sqrt(trace * (beta**2 * yy).sum(axis=-1))
    angle = np.degrees(np.arccos(np.minimum(np.nan_to_num(backend.to_host(cosine), nan=1), 1)))
    lam, beta = backend.to_host(mu / (R.N - 1)), backend.to_host(beta)
    lone = R.real_rows < 2
    lam[lone], angle[lone], beta[lone] = 2 * lam[lone], 0, 1
    return Sweep(lam, condition, backend.to_host((e[:, None] * weights).sum(axis=-1)), angle, beta)
