"""Which α comes nearest to a given P, at any scale. One eigendecomposition serves every trial."""

from typing import NamedTuple

import numpy as np

from precond_cli.backends.base import Array
from precond_cli.fisher.core import trace
from precond_cli.fisher.inverse import eigenpairs_of
from precond_cli.fisher.method import TRACE_FLOOR
from precond_cli.fisher.stack import Stack

ROWS_SAMPLED = 64
_STEPS = 12
_NUDGE = 1e-3


class Variant(NamedTuple):
    """A formula that a program may have used. It may count N rows where there are N − 1 others."""

    with_beta: bool = True
    per_row_lambda: bool = False
    n_in_G: bool = False
    n_in_beta: bool = False

    def count_in_G(self, N: int) -> int:
        return N if self.n_in_G else N - 1

    def count_in_beta(self, N: int) -> int:
        return N if self.n_in_beta else N - 1


class FittedAlpha(NamedTuple):
    alpha: float
    errors: Array  # Of the sampled rows.


class Sample:
    """Some rows of R and P, on the host, in the eigenbasis of RᵀR. It only rules causes out."""

    _V: Array | None  # These rows of a wide R's eigenvectors, or None.

    def __init__(self, R: Stack, P: Array, squares: Array) -> None:
        to_host = R.backend.to_host
        X = R.whole.X[0]
        K = R.gram()
        [e], [V] = eigenpairs_of(R, K, trace(K))
        squares = to_host(squares)
        real = np.flatnonzero(squares > 1e-250)
        evenly_spaced = np.linspace(0, len(real) - 1, min(ROWS_SAMPLED, len(real)))
        self.rows = real[evenly_spaced.astype(int)]
        self._N, self._D = X.shape
        self._e = to_host(e)
        self._trace = squares.sum()
        self._squares = squares[self.rows, None]
        if R.is_wide:  # The basis is VᵀR/√e, as far as it stands out from rounding.
            lengths = np.where(self._e > 1e-13 * self._e[-1], np.sqrt(self._e), 0)
            self._V = to_host(V[self.rows])
            self._r = self._V * lengths
            self._p = to_host(P[self.rows] @ X.T @ V) / _as_divisor(lengths)
        else:
            self._V = None
            self._r = to_host(X[self.rows] @ V)
            self._p = to_host(P[self.rows] @ V)

    def condition_at(self, mu: float) -> float:
        return float((self._e[-1] + mu) / (self._e[0] + mu))

    def predict(self, alpha: float, variant: Variant) -> Array:
        N, D = self._N, self._D
        if variant.per_row_lambda:
            lam = alpha * np.maximum(self._trace - self._squares, TRACE_FLOOR) / ((N - 1) * D)
        else:
            lam = alpha * max(self._trace, TRACE_FLOOR) / (N * D)
        count = variant.count_in_G(N)
        gains = 1 / (self._e + count * lam)
        if self._V is None:
            slack = 1 - np.vecdot(self._r, self._r * gains)[:, None]
        else:
            slack = count * lam * np.vecdot(self._V, self._V * gains)[:, None]
        beta = beta_of(slack, N, variant) if variant.with_beta else 1
        return count * beta * gains * self._r

    def errors(self, alpha: float, variant: Variant) -> Array:
        """Of P against the prediction, at the best scale."""
        prediction = self.predict(alpha, variant)
        sizes = _row_sizes(prediction)
        here, p = prediction / sizes, self._p / sizes
        return np.linalg.norm(p / _nearest_multiple(p, here) - here, axis=1)

    def fit(self, variant: Variant, given_alpha: float) -> FittedAlpha:
        """Gauss–Newton in log α, on the rows' relative errors, which rounding hardly biases."""
        trials = [given_alpha, *10.0 ** np.arange(-8, 9)]
        misfits = [np.nan_to_num(self.errors(a, variant).mean(), nan=np.inf) for a in trials]
        alpha = float(trials[int(np.argmin(misfits))])
        for _ in range(_STEPS):
            prediction = self.predict(alpha, variant)
            nudged = self.predict(alpha * (1 + _NUDGE), variant)
            sizes = _row_sizes(prediction)
            here, p = prediction / sizes, self._p / sizes
            slope = (nudged - prediction) / np.log1p(_NUDGE) / sizes
            slope -= here * _nearest_multiple(slope, here)  # That part would only change the scale.
            change = _nearest_multiple(p, slope) / _nearest_multiple(p, here)
            if not abs(change) > 1e-8:  # A NaN ends it too.
                break
            alpha *= float(np.exp(np.clip(change, -1, 1)))
        return FittedAlpha(alpha, self.errors(alpha, variant))


def _row_sizes(prediction: Array) -> Array:
    """Divided by these, every row counts alike."""
    return _as_divisor(np.linalg.norm(prediction, axis=1, keepdims=True))


def _as_divisor(sizes: Array) -> Array:
    """With infinity for zero, so that the quotient there is 0."""
    return np.where(sizes == 0, np.inf, sizes)


def _nearest_multiple(A: Array, B: Array) -> Array:
    """The multiple of B that is nearest to A."""
    return (A * B).sum() / (B * B).sum()


def beta_of(slack: Array, N: int, variant: Variant) -> Array:
    """β = m/(m − γ), where γ = c h and the slack is 1 − h. Both c and m should be N − 1."""
    c, m = variant.count_in_G(N), variant.count_in_beta(N)
    return m / (m - c + c * slack)
