"""The preconditioner: one inverse serves every row, and the rows in doubt are solved again."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from precond_cli.backends.base import Array
from precond_cli.errors import NumericalError, ResourceError
from precond_cli.fisher.inverse import CholeskyInverse, Inverse, SpectralInverse, diagonal
from precond_cli.fisher.refine import dots, refined_rows
from precond_cli.fisher.settings import NEGLIGIBLE_TRACE, Settings
from precond_cli.fisher.shift import row_shifts, shared_shift
from precond_cli.fisher.stack import Panel, Rows, Stack

# A row is in doubt when `Inverse.error` exceeds this. The promises are 1e-6 and 1e-4, and the
# margins cover what the estimate misses.
DOUBT_IN_DOUBLE = 1e-8
DOUBT_IN_SINGLE = 2e-5
SINGLE_RANGE = 1e-12, 1e12  # For t and μ, so that no float32 square overflows or underflows.
SINGLE_LENGTH = 1 << 16  # A longer float32 sum of equal terms drifts towards 1e-4 by itself.


@dataclass(frozen=True)
class Diagnostics:
    """Of shape (B, N) for rows and (B,) for matrices. `lam` is per row if λ is."""

    gamma: Array
    beta: Array
    lam: Array
    scale: Array
    row_squares: Array
    eigenvalues: Array | None


class Redone(NamedTuple):
    matrix: int
    rows: Rows
    y: Array


class Solution:
    """P for a stack, a panel at a time: call `panel` on all of R, and then `diagnostics`."""

    def __init__(self, R: Stack, settings: Settings) -> None:
        self.R, self.settings = R, settings
        backend, xp = R.backend, R.backend.xp
        K = R.gram()
        self._trace = diagonal(K).sum(axis=1, keepdims=True, dtype=np.float64)
        self._mu = shared_shift(R, self._trace, settings)
        self.eigenvalues = None
        if settings.eigs or settings.per_row_lambda:
            self._check_trace()  # The eigensolvers must not see a NaN.
        if settings.eigs:
            rising = xp.maximum(backend.eigenvalues(K), 0)
            self.eigenvalues = rising[:, ::-1] / (R.N - 1) + self._as_lambda(self._mu)
            if R.counts is not None:  # Each row of padding added an eigenvalue λ.
                self.eigenvalues[backend.to_device(np.arange(len(K[0])) >= R.counts[:, None])] = (
                    np.nan
                )
        self.inverse: Inverse = (
            SpectralInverse(R, K, row_shifts(R, settings))
            if settings.per_row_lambda
            else CholeskyInverse(R, K, self._mu)
        )
        self._redone: list[Redone] = []
        self._scale = None
        self._Y = None
        if R.is_whole:
            self._Y = self.inverse.apply(R.whole.X, R.whole.rows)
            self._dots = backend.row_dots(R.whole.X, self._Y)
        else:
            self._dots = xp.zeros((3, *R.shape[:2]))
        self._beta = xp.empty(R.shape[:2])
        # A panel of whole rows needs nothing from the others, which saves a pass.
        self._settled = R.is_whole or R.is_wide or settings.rescale
        if not self._settled:
            self._check_trace()
            return
        if not R.is_whole:
            for rows, part in R.map(self._measure):
                self._dots[..., rows] += part
        self._redone = self._settle(slice(0, R.shape[1]))
        if settings.rescale:
            self._scale = self._scale_to_norm_of_R()

    def panel(self, panel: Panel, dtype: DTypeLike) -> Array:
        """This panel of P, rounded once to `dtype`."""
        R, (rows, cols, X) = self.R, panel
        Y = self.inverse.apply(X, rows) if self._Y is None else self._Y
        redone = self._redone
        if not self._settled:
            self._dots[..., rows] = R.backend.row_dots(X, Y)
            redone = self._settle(rows)
        for i, chosen, y in redone:
            inside = slice(*np.searchsorted(chosen, [rows.start, rows.stop]))
            Y[i, chosen[inside] - rows.start] = y[inside, cols]
        factor = R.N - 1 if self._scale is None else self._scale * (R.N - 1)
        P = R.backend.scale_rows(Y, self._beta[:, rows] * factor, dtype)
        if len(self._unchanged):
            P[self._unchanged] = X[self._unchanged]
        return P

    def diagnostics(self, dtype: DTypeLike) -> Diagnostics:
        """Also checks that P fits `dtype`."""
        R = self.R
        self._check_range(np.finfo(np.dtype(dtype)))
        rr, leverage, _ = self._dots
        if R.is_wide:  # A large row's y is nearly at right angles to it, so r·y cancels.
            leverage = R.backend.xp.where(self._beta > 2, 1 - 1 / self._beta, leverage)
        lam = self._as_lambda(self.inverse.mu)
        return Diagnostics(
            gamma=leverage * (R.N - 1),
            beta=self._beta,
            lam=lam if self.settings.per_row_lambda else lam[:, 0],
            scale=self.scale,
            row_squares=rr,
            eigenvalues=self.eigenvalues,
        )

    @property
    def scale(self) -> Array:
        return self.R.backend.xp.ones(self.R.shape[0]) if self._scale is None else self._scale[:, 0]

    def _as_lambda(self, mu: Array) -> Array:
        if self.settings.lam is not None:
            return self.R.backend.xp.full(mu.shape, self.settings.lam)
        lam, lone = mu / (self.R.N - 1), np.flatnonzero(self.R.real_rows < 2)
        if len(lone):
            lam[lone] *= 2  # Such a matrix was counted as having two rows.
        return lam

    def _measure(self, panel: Panel) -> tuple[slice, Array]:
        return panel.rows, self.R.backend.row_dots(panel.X, self.inverse.apply(panel.X, panel.rows))

    def _settle(self, rows: slice) -> list[Redone]:
        """Find β for these rows, whose dot products are known, and redo the rows in doubt."""
        R, xp = self.R, self.R.backend.xp
        leverage = self._dots[1, :, rows]
        beta = self._beta[:, rows] = self.inverse.beta(leverage)
        sound = xp.minimum(leverage, beta) >= 0  # Kaldi's checks, which a NaN fails too.
        if R.dtype != np.float64 or not is_safe_whatever_the_data(*R.shape[1:], self.settings):
            limit = DOUBT_IN_DOUBLE if R.dtype == np.float64 else DOUBT_IN_SINGLE
            sound &= self.inverse.error(rows, self._dots[..., rows], beta) <= limit
        return self._mend(rows, sound)

    def _mend(self, rows: slice, sound: Array) -> list[Redone]:
        R, all_sound = self.R, sound.all()
        self._check_trace()  # The first wait for the device: everything above is already queued.
        if len(self._unchanged):
            self._dots[1:, self._unchanged, rows], self._beta[self._unchanged, rows] = 0, 1
        if all_sound:
            return []
        doubtful = ~R.backend.to_host(sound)
        doubtful[self._unchanged] = False
        matrices = np.flatnonzero(doubtful.any(axis=1))
        if R.dtype != np.float64:
            return self._redo_in_double(matrices)
        if doubtful.sum() * R.shape[2] * 8 > R.spare_bytes // 2 and not R.is_whole:
            raise ResourceError(
                f"{doubtful.sum():,} rows are ill-conditioned, and solving them again needs "
                f"{doubtful.sum() * R.shape[2] * 32 / 2**20:,.0f}M more memory",
                hint="raise --max-memory, --alpha or --lambda",
            )
        return [self._refine(int(i), rows.start + np.flatnonzero(doubtful[i])) for i in matrices]

    def _refine(self, i: int, rows: Rows) -> Redone:
        u, ru = refined_rows(self.inverse, i, rows)
        self._beta[i, rows] = beta = 1 + ru
        u /= beta[:, None]
        self._dots[1, i, rows], self._dots[2, i, rows] = ru / beta, dots(u, u)[:, 0]
        return Redone(i, rows, u)

    def _redo_in_double(self, matrices: Rows) -> list[Redone]:
        if len(matrices):
            exact = Solution(self.R.matrices(matrices), replace(self.settings, rescale=False))
            assert self._Y is not None
            assert exact._Y is not None
            exact.panel(exact.R.whole, np.float32)  # This puts its own redone rows into its Y.
            self._Y[matrices], self._beta[matrices] = exact._Y, exact._beta
            self._dots[:, matrices] = exact._dots
        return []

    @cached_property
    def host_trace(self) -> NDArray[Any]:
        return self.R.backend.to_host(self._trace)[:, 0]

    @cached_property
    def _host_mu(self) -> NDArray[Any]:
        return self.R.backend.to_host(self.inverse.mu)

    def _check_trace(self) -> None:
        if self.R.dtype == np.float64:
            self.R.require_finite_trace(self.host_trace)
            return
        low, high = SINGLE_RANGE
        sizes = np.array([self.host_trace, self._host_mu[:, 0]])
        if not ((sizes > low) & (sizes < high)).all():
            raise _OutOfSingleRange

    @cached_property
    def _unchanged(self) -> Rows:
        """The matrices whose P is R: those of one row, and zero ones, which have no scale."""
        negligible = self.settings.rescale & (self.host_trace < NEGLIGIBLE_TRACE)
        return np.flatnonzero((self.R.real_rows < 2) | negligible)

    def _squares_of_U(self) -> Array:
        return self._beta * (self._beta * self._dots[2])

    def _scale_to_norm_of_R(self) -> Array:
        norm_of_U = self.R.backend.xp.sqrt(self._squares_of_U().sum(axis=1, keepdims=True))
        scale = self.R.backend.xp.sqrt(self._trace) / (norm_of_U * (self.R.N - 1))
        if len(self._unchanged):
            scale[self._unchanged] = 1
        return scale

    def _check_range(self, limits: "np.finfo[Any]") -> None:
        """P may neither overflow nor sink wholly into the subnormal numbers."""
        R, t, mu = self.R, self.host_trace, self._host_mu
        matters = t > 0
        matters[self._unchanged] = False
        # √(t/N)/(μ + t) ≤ max ‖u_n‖ ≤ √t/μ, which nearly always settles it without the device.
        least, most = np.sqrt(t / R.shape[1]) / (mu.max(axis=1) + t), np.sqrt(t) / mu.min(axis=1)
        if ((least > 1e-30) & (most * R.shape[1] < 1e30) & (t < 1e60) & (t > 1e-60))[matters].all():
            return
        factor = R.N - 1 if self._scale is None else self._scale * (R.N - 1)
        peak = R.backend.to_host(self._squares_of_U().max(axis=1, keepdims=True) ** 0.5 * factor)[
            :, 0
        ]
        smallest = np.minimum(float(limits.tiny), np.sqrt(t / R.shape[1]) / 2)
        unfit = matters & ~((peak > smallest) & (peak < float(limits.max)))
        if unfit.any():
            raise NumericalError(
                f"the result for {R.locate(int(unfit.argmax()), None, None)} "
                f"is outside the range of {limits.dtype}",
                hint="scale the input, or try --rescale",
            )


class _OutOfSingleRange(Exception):
    pass


def is_safe_whatever_the_data(N: int, D: int, settings: Settings) -> bool:
    """α alone bounds the condition number, so the usual α need no estimate of the error."""
    if settings.alpha is None or settings.per_row_lambda:
        return False
    condition = min(1 + 2 * D / settings.alpha, 1e30)
    return bool(2.0**-53 * condition ** (1.5 if N <= D else 2) <= 10 * DOUBT_IN_DOUBLE)


def tries_single(settings: Settings, longer_side: int) -> bool:
    needs_spectrum = settings.eigs or settings.per_row_lambda
    return settings.precision == "single" and longer_side <= SINGLE_LENGTH and not needs_spectrum


def solve(R: Stack, settings: Settings) -> Solution:
    """Single precision is tried only where it can be checked before anything is written."""
    if tries_single(settings, max(R.shape[1:])) and R.is_whole:
        with suppress(_OutOfSingleRange):
            return Solution(replace(R, dtype=np.float32), settings)
    return Solution(R, settings)
