"""S = (μI + K)⁻¹ for a stack, and how far the rows computed through it can be trusted."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from precond_cli.backends import formulas
from precond_cli.backends.base import Array, Chained, diagonal
from precond_cli.fisher.stack import Indices, Panel, Stack


class Weights(NamedTuple):
    """For each of some rows of a stack: r·r, the leverage h = r·y, y·y, and β."""

    rr: Array
    h: Array
    yy: Array
    beta: Array

    def of(self, rows: slice) -> "Weights":
        return Weights(*(values[:, rows] for values in self))

    def put(self, rows: slice, part: "Weights") -> None:
        for values, new in zip(self, part, strict=True):
            values[:, rows] = new

    def squares_of_U(self) -> Array:
        return formulas.square_of_u(self.beta, self.yy)


class Whitened(NamedTuple):
    """What `refine.whitened_rows` keeps of a tall matrix R, where Z = R Wᵀ."""

    ZZ: Array  # ZᵀZ.
    WW: Array  # WWᵀ.


class InverseFacts(ABC):
    """What the checks and the diagnostics need to know of S.

    The trace has shape (B, 1). So has the shift `mu`, or (B, N) if each row has its own.
    """

    def __init__(self, R: Stack, trace: Array, mu: Array) -> None:
        self.R = R
        self.trace = trace
        self.mu = mu
        self.rounding = 2.0**-53 if R.dtype is np.float64 else 2.0**-24

    @abstractmethod
    def error(self, rows: slice, weights: Weights) -> Array:
        """An estimate of each row's relative error."""

    def error_by_norm(self, weights: Weights) -> Array:
        """The same for each whole matrix, of shape (B, 1)."""
        xp, squares = self.R.backend.xp, weights.squares_of_U()
        errors = formulas.squared_error_of_u(xp, self.error(slice(None), weights), squares)
        return xp.sqrt(errors.sum(axis=1, keepdims=True) / squares.sum(axis=1, keepdims=True))


class ChainedFacts(InverseFacts):
    """`Backend.chain` keeps no S. It gives the estimate of `CholeskyInverse` instead."""

    def __init__(self, R: Stack, chained: Chained) -> None:
        super().__init__(R, chained.trace, chained.mu)
        self._chained = chained

    def error(self, rows: slice, weights: Weights) -> Array:
        return self.rounding * self._chained.roundings[:, rows]

    def error_by_norm(self, weights: Weights) -> Array:
        return self.rounding * self._chained.roundings_by_norm


class Inverse(InverseFacts):
    S: Array  # For a wide R, the matrix that gives Y = S R.

    def __init__(self, R: Stack, trace: Array, mu: Array) -> None:
        super().__init__(R, trace, mu)
        self.whitened: dict[int, Whitened] = {}  # Only for the latest matrix, by its place.

    def mu_of(self, rows: slice | Indices) -> Array:
        return self.mu if self.mu.shape[1] == 1 else self.mu[:, rows]

    @abstractmethod
    def apply(self, panel: Panel, *, with_sums: bool = True) -> tuple[Array, Array | None]:
        """The panel of Y that goes with this panel of R, and r·r, r·y and y·y over it."""

    @abstractmethod
    def solve(self, i: int, rows: Indices, V: Array) -> Array:
        """Each row of V times the S of that row of matrix i, through factors, which lose less."""

    @abstractmethod
    def factor(self, i: int) -> Array:
        """A W for which WᵀW is about the S of a tall matrix i."""

    @abstractmethod
    def condition(self, i: int, rows: Indices) -> Array:
        """Roughly the factor by which `solve` magnifies roundings."""


class CholeskyInverse(Inverse):
    """S = WᵀW, for one shift per matrix. Destroys K."""

    def __init__(self, R: Stack, K: Array, trace: Array, mu: Array) -> None:
        super().__init__(R, trace, mu)
        self._squares = diagonal(K).copy()
        self.S, self._W = R.backend.invert(K, mu)
        self._known_reach: Array | None = None

    def apply(self, panel: Panel, *, with_sums: bool = True) -> tuple[Array, Array | None]:
        return self.R.backend.apply(self.S, panel, with_sums=with_sums)

    @property
    def _reach(self) -> Array:
        """‖S_n ∘ d‖² for each row of S. With d² = diag(K), rounding moves K_ij by ε d_i d_j."""
        if self._known_reach is None:
            self._known_reach = self.R.backend.weighted_squares(self.S, self._squares)
        return self._known_reach

    def error(self, rows: slice, weights: Weights) -> Array:
        xp, S_nn = self.R.backend.xp, diagonal(self.S)
        rr, h, yy, beta = weights
        length = formulas.length_of_y(xp, yy)
        in_sums = formulas.roundings_in_sums(*self.R.shape[1:])
        if self.R.is_wide:
            from_K = xp.sqrt((rr * yy).sum(axis=1, keepdims=True))
            return self.rounding * formulas.wide_row_error(
                xp, rr, h, beta, length, from_K, self._reach, S_nn, in_sums
            )
        from_K = xp.sqrt(self._reach.sum(axis=1) * self._squares.max(axis=1))[:, None]
        largest_S_nn = S_nn.max(axis=1, keepdims=True)
        return self.rounding * formulas.tall_row_error(
            xp, rr, beta, length, from_K, largest_S_nn, in_sums
        )

    def solve(self, i: int, rows: Indices, V: Array) -> Array:
        return (V @ self._W[i].T) @ self._W[i]

    def factor(self, i: int) -> Array:
        return self._W[i]

    def condition(self, i: int, rows: Indices) -> Array:
        return ((self._squares[i] + self.mu[i]) * self.S[i].diagonal()).sum()


def eigenpairs_of(R: Stack, K: Array, trace: Array) -> tuple[Array, Array]:
    """K's eigenvalues, rising, and its eigenvectors as columns."""
    R.require_finite_trace(trace)  # The eigensolvers must not see a NaN.
    values, vectors = R.backend.eigenpairs(K)
    return R.backend.xp.maximum(values, 0), R.backend.convert(vectors, np.float64)


class SpectralInverse(Inverse):
    """S_n = V (μ_n + e)⁻¹ Vᵀ: one eigendecomposition of K serves a shift for each row."""

    def __init__(self, R: Stack, K: Array, trace: Array, mu: Array) -> None:
        super().__init__(R, trace, mu)
        self._e, self._V = eigenpairs_of(R, K, trace)
        if R.is_wide:
            # A row of zeros is apart from all others, which the decomposition blurs by rounding.
            is_zero = diagonal(K) == 0
            self.S = self._divide(self._V, slice(None)) * ~is_zero[..., None]
            diagonal(self.S)[...] += is_zero / mu

    def _divide(self, Z: Array, rows: slice) -> Array:
        """Rows in the eigenbasis, each divided by μ_n + e, and back in the usual basis."""
        shifted = self._e[:, None] + self.mu_of(rows)[..., None]
        return self.R.backend.matmul(Z / shifted, self._V.mT)

    def apply(self, panel: Panel, *, with_sums: bool = True) -> tuple[Array, Array | None]:
        backend = self.R.backend
        if self.R.is_wide:
            return backend.apply(self.S, panel, with_sums=with_sums)
        Y = self._divide(backend.matmul(panel.X, self._V), panel.rows)
        return Y, backend.row_dots(panel.X, Y) if with_sums else None

    def error(self, rows: slice, weights: Weights) -> Array:
        # The decomposition errs by ε‖K‖ in every entry, however small the row.
        xp = self.R.backend.xp
        rr, yy = weights.rr, weights.yy
        least_e, greatest_e = self._e[:, :1], self._e[:, -1:]
        of_y = self.rounding * (1 + greatest_e / (least_e + self.mu_of(rows)))
        if not self.R.is_wide:
            return of_y * weights.beta
        nonzero_yy = xp.maximum(yy, np.finfo(float).tiny)
        return xp.where(rr == 0, 0, of_y * xp.sqrt(yy.mean(axis=1, keepdims=True) / nonzero_yy))

    def solve(self, i: int, rows: Indices, V: Array) -> Array:
        in_eigenbasis = V @ self._V[i]
        shifted = self._e[i] + self.mu_of(rows)[i][:, None]
        return (in_eigenbasis / shifted) @ self._V[i].T

    def factor(self, i: int) -> Array:
        return (self._V[i] / (self._e[i] + self.mu[i].max()) ** 0.5).T

    def condition(self, i: int, rows: Indices) -> Array:
        return self._e[i, -1] / (self._e[i, 0] + self.mu_of(rows)[i])
