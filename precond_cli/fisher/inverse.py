"""S = (μI + K)⁻¹ for a stack, and how far the rows computed through it can be trusted."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from precond_cli.backends.base import Array, Backend
from precond_cli.fisher.stack import Rows, Stack

SUMMED_AT_ONCE = 512  # BLAS adds up longer sums in blocks.


def diagonal(A: Array) -> Array:
    """A writable view of the diagonals of a stack in C order."""
    return A.reshape(len(A), -1)[:, :: A.shape[-1] + 1]


def inverse_factor(backend: Backend, A: Array, W: Array) -> None:
    """Fill zeroed W with inv(cholesky(A)). Reads A's lower triangle and destroys it."""
    n = A.shape[-1]
    if n <= backend.leaf_size:
        backend.leaf_inverse_factor(A, W)
        return
    half = -(-n // (2 * backend.leaf_size)) * backend.leaf_size
    a, b = slice(0, half), slice(half, n)
    W_aa, A_bb, W_bb = W[:, a, a], A[:, b, b], W[:, b, b]
    inverse_factor(backend, A[:, a, a], W_aa)
    L = backend.matmul(A[:, b, a], W_aa.mT)
    backend.matmul(L, L.mT, out=A_bb, sign=-1, add=True)
    inverse_factor(backend, A_bb, W_bb)
    backend.matmul(W_bb, backend.matmul(L, W_aa), out=W[:, b, a], sign=-1)


class Inverse(ABC):
    """The shift `mu` has shape (B, 1), or (B, N) if each row has its own."""

    S: Array  # For a wide R, the matrix that gives Y = S R.

    def __init__(self, R: Stack, mu: Array) -> None:
        self.R, self.mu = R, mu
        self.rounding = float(np.finfo(R.dtype).eps) / 2

    def mu_of(self, rows: slice | Rows) -> Array:
        return self.mu if self.mu.shape[1] == 1 else self.mu[:, rows]

    @abstractmethod
    def apply(self, X: Array, rows: slice) -> Array:
        """The panel of Y that goes with this panel of R."""

    def beta(self, leverage: Array) -> Array:
        if self.R.is_wide:
            return 1 / (self.mu * diagonal(self.S))  # Here 1 − h would cancel.
        return 1 / (1 - leverage)

    @abstractmethod
    def error(self, rows: slice, dots: Array, beta: Array) -> Array:
        """An estimate of each row's relative error, given its `row_dots` and β."""

    @abstractmethod
    def solve(self, i: int, rows: Rows, V: Array) -> Array:
        """Each row of V times the S of that row of matrix i, through factors, which lose less."""

    @abstractmethod
    def condition(self, i: int, rows: Rows) -> Array:
        """Roughly the factor by which `solve` magnifies roundings."""


class CholeskyInverse(Inverse):
    """S = WᵀW, for one shift per matrix. Destroys K."""

    def __init__(self, R: Stack, K: Array, mu: Array) -> None:
        super().__init__(R, mu)
        self._squares = diagonal(K).copy()
        diagonal(K)[...] += mu
        self._W = R.backend.xp.zeros(K.shape, K.dtype)
        inverse_factor(R.backend, K, self._W)
        self.S = R.backend.matmul(self._W.mT, self._W, out=K)

    def apply(self, X: Array, rows: slice) -> Array:
        return (
            self.R.backend.matmul(self.S, X) if self.R.is_wide else self.R.backend.matmul(X, self.S)
        )

    @cached_property
    def _reach(self) -> Array:
        """‖S_n ∘ d‖² for each row of S. With d² = diag(K), rounding moves K_ij by ε d_i d_j."""
        backend = self.R.backend
        weighted = self.S * backend.xp.sqrt(self._squares)[:, None]
        return backend.row_dots(weighted, weighted)[0]

    def error(self, rows: slice, dots: Array, beta: Array) -> Array:
        # A change E in K changes Y by S E Y, or by Y E S. And where the product with S cancels,
        # its long sums round at the size of their terms. Roundings add up as a root of squares.
        xp, S_nn = self.R.backend.xp, diagonal(self.S)
        rr, ry, yy = dots
        size = xp.sqrt(yy) + np.finfo(float).tiny
        in_sums = max(self.S.shape[-1], min(max(self.R.shape[1:]), SUMMED_AT_ONCE)) ** 0.5
        if not self.R.is_wide:
            from_K = xp.sqrt(self._reach.sum(axis=1) * self._squares.max(axis=1))[:, None]
            cancellation = S_nn.max(axis=1, keepdims=True) * xp.sqrt(rr) / size
            return self.rounding * ((1 + from_K) * beta + in_sums * cancellation)  # 1 − h cancels.
        cancellation = xp.sqrt(self._reach) / size
        of_y = cancellation * (xp.sqrt((rr * yy).sum(axis=1, keepdims=True)) + in_sums)
        # A small γ comes from r·y, which cancels if y is nearly at right angles to r.
        slant = xp.where((beta > 2) | (rr == 0), 1, xp.sqrt(rr) * size / abs(ry))
        return self.rounding * (of_y * slant + in_sums * self._reach / S_nn)

    def solve(self, i: int, rows: Rows, V: Array) -> Array:
        return (V @ self._W[i].T) @ self._W[i]

    def condition(self, i: int, rows: Rows) -> Array:
        return ((self._squares[i] + self.mu[i]) * self.S[i].diagonal()).sum()


def spectrum(backend: Backend, K: Array) -> tuple[Array, Array]:
    """K's eigenvalues, rising, and its eigenvectors as columns."""
    values, vectors = backend.eigenpairs(K)
    return backend.xp.maximum(values, 0), backend.convert(vectors, np.float64)


class SpectralInverse(Inverse):
    """S_n = V (μ_n + e)⁻¹ Vᵀ: one eigendecomposition of K serves a shift for each row."""

    def __init__(self, R: Stack, K: Array, mu: Array) -> None:
        super().__init__(R, mu)
        self._e, self._V = spectrum(R.backend, K)
        if R.is_wide:
            # A row of zeros is apart from all others, which the decomposition blurs by rounding.
            is_zero = diagonal(K) == 0
            self.S = self._divide(self._V, slice(None)) * ~is_zero[..., None]
            diagonal(self.S)[...] += is_zero / mu

    def _divide(self, Z: Array, rows: slice) -> Array:
        return self.R.backend.matmul(
            Z / (self._e[:, None] + self.mu_of(rows)[..., None]), self._V.mT
        )

    def apply(self, X: Array, rows: slice) -> Array:
        if self.R.is_wide:
            return self.R.backend.matmul(self.S, X)
        return self._divide(self.R.backend.matmul(X, self._V), rows)

    def error(self, rows: slice, dots: Array, beta: Array) -> Array:
        # The decomposition errs by ε‖K‖ in every entry, however small the row.
        xp, largest = self.R.backend.xp, self._e[:, -1:]
        of_y = self.rounding * (1 + largest / (self._e[:, :1] + self.mu_of(rows)))
        if not self.R.is_wide:
            return of_y * beta
        rr, _, yy = dots
        smallest = xp.maximum(yy, np.finfo(float).tiny)
        return xp.where(rr == 0, 0, of_y * xp.sqrt(yy.mean(axis=1, keepdims=True) / smallest))

    def solve(self, i: int, rows: Rows, V: Array) -> Array:
        return (V @ self._V[i] / (self._e[i] + self.mu_of(rows)[i][:, None])) @ self._V[i].T

    def condition(self, i: int, rows: Rows) -> Array:
        return self._e[i, -1] / (self._e[i, 0] + self.mu_of(rows)[i])
