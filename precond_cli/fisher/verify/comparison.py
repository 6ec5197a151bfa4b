"""How far each row of a given P is from a reference, kept in a few numbers per row."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Array
from precond_cli.errors import InputError, parameter
from precond_cli.fisher.method import Method, require_positive
from precond_cli.fisher.refine import SMALL_SQUARE, directions, dots
from precond_cli.fisher.stack import Indices, Stack
from precond_cli.fisher.verify.direct import direct_rows, is_unchanged

DEFAULT_RTOL = 1e-4


class RowSums(NamedTuple):
    """Dot products for each row, where q is the reference and d = p − q.

    They travel stacked in one array, in this order, so that they add up over panels at once.
    """

    dd: Array
    dq: Array
    qq: Array
    rq: Array
    rr: Array  # 0 only for a row of zeros.
    rd: Array


@dataclass(frozen=True)
class Tolerance:
    """What P is held to."""

    reference: str = "certified"
    rtol: float | None = None
    rounding: float = 2.0**-24  # The unit roundoff of the type that P is stored in,
    step: float = 2.0**-149  # and the spacing of its values near zero.

    def __post_init__(self) -> None:
        require_positive("rtol", self.rtol)
        if self.reference not in ("certified", "direct"):
            cause = f"{parameter('method')} must be certified or direct, not {self.reference!r}"
            raise InputError(cause)

    @property
    def limit(self) -> float:
        return self.rtol or max(DEFAULT_RTOL, 4 * self.rounding)

    def beyond_steps(self, d: Array) -> Array:
        """What is left of these differences, once rounding to whole steps is allowed for."""
        return d - d.clip(-0.501 * self.step, 0.501 * self.step)


class Comparison:
    """Host arrays of shape (B, N). A row that was never recorded counts as right."""

    def __init__(self, R: Stack, tolerance: Tolerance) -> None:
        self._backend, self._tolerance = R.backend, tolerance
        compact = np.float64 if R.is_whole else np.float32  # A streamed R can have 10⁷ rows.
        self._squared_errors = np.zeros(R.shape[:2], compact)  # ‖d‖²/‖q‖².
        self._along = np.zeros(R.shape[:2], compact)  # d·q/‖q‖².
        self.ru = np.zeros(R.shape[:2], compact)
        self.backwards = np.zeros(R.shape[:2], bool)  # Where pᵀr < 0.
        self.row_squares = np.zeros(R.shape[:2])
        self.allowed_for_steps = False
        self._squares_of_runs: list[Array] = []  # Σ ‖q‖² over each run of rows recorded.
        self._stretch: Array | None = None  # What q lacks of R's norm, as a factor.

    def row_sums(self, r: Array, p: Array, q: Array) -> Array:
        """The stacked `RowSums`, which add up over panels of columns."""
        xp, tolerance = self._backend.xp, self._tolerance
        d = p - q
        rr = dots(r, r)[..., 0]
        qq = dots(q, q)[..., 0]
        if not rr.all():  # A row may only be too small to be squared.
            is_nonzero = (r != 0).any(axis=-1)
            rr = xp.maximum(rr, 1e-300 * is_nonzero)  # A floor, for the rows that are not zero.
        is_near_steps = qq < q.shape[-1] * (1e9 * tolerance.step) ** 2
        if (is_near_steps & (rr > 0)).any():
            d = tolerance.beyond_steps(d)
            self.allowed_for_steps = True
        sums = RowSums(
            dd=dots(d, d)[..., 0],
            dq=dots(d, q)[..., 0],
            qq=qq,
            rq=dots(r, q)[..., 0],
            rr=rr,
            rd=dots(r, d)[..., 0],
        )
        return xp.stack(list(sums))

    def whole_row_sums(self, r: Array, p: Array, q: Array) -> Array:
        """The same for whole rows. Those too small to be squared are measured by their ratios."""
        stacked = self.row_sums(r, p, q)
        sums = RowSums._make(stacked)
        small = np.flatnonzero(self._backend.to_host((sums.qq < SMALL_SQUARE) & (sums.rr > 0)))
        if len(small):
            peak = abs(q[small]).max(axis=-1, keepdims=True).clip(5e-324, None)
            d = self._tolerance.beyond_steps(p[small] - q[small]) / peak
            qq = dots(q[small] / peak, q[small] / peak)[:, 0].clip(1, None)
            along = self._backend.xp.nan_to_num(dots(d, directions(q[small]))[:, 0]) / qq**0.5
            # Only the ratios to ‖q‖² are used, so that is given a size which float64 can hold.
            sums.dd[small] = SMALL_SQUARE * dots(d, d)[:, 0] / qq
            sums.dq[small] = SMALL_SQUARE * along
            sums.qq[small] = SMALL_SQUARE
        return stacked

    def record(
        self, rows: slice | Indices, sums: Array, unit: Array, matrix: int | None = None
    ) -> None:
        """Take the `row_sums` of some rows, in one matrix or all, whose reference is unit · u."""
        dd, dq, qq, rq, rr, rd = self._backend.to_host(sums)
        at = (slice(None) if matrix is None else matrix, rows)
        self._squared_errors[at] = np.where(dd == 0, 0, dd / qq)
        self._along[at] = np.where(qq == 0, 0, dq / qq)
        self.ru[at] = rq / self._backend.to_host(unit)
        within_rounding = 4 * self._tolerance.rounding * np.sqrt(rr) * np.sqrt(qq)
        self.backwards[at] = rq + rd < -within_rounding
        self.row_squares[at] = rr
        self._squares_of_runs.append(qq.sum(axis=-1))

    def rescale(self, trace: Array) -> None:
        """Give the reference, all of whose rows are recorded, exactly the norm of R."""
        stretch = np.sqrt(trace / sum(self._squares_of_runs))
        self._stretch = np.where(trace < 1e20 * SMALL_SQUARE, 1, stretch)[:, None]

    def errors(self) -> Array:
        """‖p − p*‖/‖p*‖. A NaN in P gives NaN."""
        if self._stretch is None:
            return np.sqrt(self._squared_errors)
        # The reference is (1 + c) q, and ‖d − c q‖² = ‖d‖² − c (2 d·q − c ‖q‖²).
        plain = self._squared_errors
        c = (self._stretch - 1).astype(plain.dtype)
        squares = np.where(self.row_squares == 0, plain, plain - c * (2 * self._along - c))
        np.maximum(squares, 0, out=squares)
        return np.sqrt(squares, out=squares) / (1 + c)


def compare_directly(
    R: Stack, P: Stack, method: Method, tolerance: Tolerance, checked: NDArray[np.bool_]
) -> Comparison:
    """Compare the checked rows with a solve each. Rescaling needs every row solved."""
    R.require_finite()
    comparison, xp = Comparison(R, tolerance), R.backend.xp
    for i in np.flatnonzero(checked.any(axis=1)).tolist():
        matrix, N = R.matrix(i), int(R.real_rows[i])
        rows = np.arange(R.shape[1]) if method.rescale else np.flatnonzero(checked[i])
        r = matrix.take(rows)
        trace = float(dots(r, r).sum())
        if is_unchanged(N, trace, method):
            q = r
            unit = np.inf  # So that γ = 0 and β = 1.
        else:
            q = direct_rows(matrix, rows, method, accuracy=min(1e-5, tolerance.limit / 10))
            scale = _scale_to(trace, q) if method.rescale else 1.0
            q = q * scale
            unit = scale * (N - 1)
        sums = comparison.whole_row_sums(r, P.matrix(i).take(rows), q)
        comparison.record(rows, sums, xp.asarray(unit), matrix=i)
    squares = R.backend.to_host(R.row_squares())
    comparison.row_squares = np.maximum(comparison.row_squares, squares)
    return comparison


def _scale_to(trace: float, q: Array) -> float:
    """The factor that gives q this sum of squares, even if its own would overflow or underflow."""
    peak = float(abs(q).max())
    squares = float(dots(q / peak, q / peak).sum())
    return (trace / squares) ** 0.5 / peak
