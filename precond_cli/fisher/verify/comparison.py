"""How far each row of a given P is from a reference, kept in a few numbers per row."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Array
from precond_cli.errors import InputError, parameter
from precond_cli.fisher.method import Method, require_positive
from precond_cli.fisher.refine import SMALL_SQUARE, directions, dots
from precond_cli.fisher.stack import Indices, Stack
from precond_cli.fisher.verify.direct import direct_rows, is_unchanged

DEFAULT_RTOL = 1e-4
# The order of what `row_sums` gives: q is the reference, and d = p − q.
DD, DQ, QQ, RQ, RR, RD = range(6)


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
        self._off, self._along, self.ru = np.zeros((3, *R.shape[:2]), compact)
        self.backwards = np.zeros(R.shape[:2], bool)  # Where pᵀr < 0.
        self.row_squares = np.zeros(R.shape[:2])
        self.allowed_for_steps = False
        self._bands: list[NDArray[Any]] = []
        self._stretch: NDArray[Any] | None = None

    def row_sums(self, r: Array, p: Array, q: Array) -> Array:
        """Dot products that add up over panels of columns. RR is 0 only for a row of zeros."""
        xp, tolerance = self._backend.xp, self._tolerance
        d = p - q
        rr = dots(r, r)[..., 0]
        qq = dots(q, q)[..., 0]
        if not rr.all():
            rr = xp.maximum(rr, 1e-300 * (r != 0).any(axis=-1))
        if ((qq < q.shape[-1] * (1e9 * tolerance.step) ** 2) & (rr > 0)).any():
            d, self.allowed_for_steps = tolerance.beyond_steps(d), True
        dd, dq, rq, rd = (dots(u, v)[..., 0] for u, v in ((d, d), (d, q), (r, q), (r, d)))
        return xp.stack([dd, dq, qq, rq, rr, rd])

    def whole_row_sums(self, r: Array, p: Array, q: Array) -> Array:
        """The same for whole rows. Those too small to be squared are measured by their ratios."""
        sums = self.row_sums(r, p, q)
        small = np.flatnonzero(self._backend.to_host((sums[QQ] < SMALL_SQUARE) & (sums[RR] > 0)))
        if len(small):
            largest = abs(q[small]).max(axis=-1, keepdims=True).clip(5e-324, None)
            d = self._tolerance.beyond_steps(p[small] - q[small]) / largest
            size = dots(q[small] / largest, q[small] / largest)[:, 0].clip(1, None)
            along = self._backend.xp.nan_to_num(dots(d, directions(q[small]))[:, 0]) / size**0.5
            sums[DD, small] = SMALL_SQUARE * dots(d, d)[:, 0] / size
            sums[DQ, small], sums[QQ, small] = SMALL_SQUARE * along, SMALL_SQUARE
        return sums

    def record(self, rows: slice | Indices, sums: Array, unit: Array, matrices: Any = None) -> None:
        """Take the `row_sums` of some rows, whose reference is q = unit · u."""
        dd, dq, qq, rq, rr, rd = self._backend.to_host(sums)
        at = (slice(None) if matrices is None else matrices, rows)
        self._off[at] = np.where(dd == 0, 0, dd / qq)
        self._along[at] = np.where(qq == 0, 0, dq / qq)
        self.ru[at] = rq / self._backend.to_host(unit)
        self.backwards[at] = rq + rd < -4 * self._tolerance.rounding * np.sqrt(rr) * np.sqrt(qq)
        self.row_squares[at] = rr
        self._bands.append(qq.sum(axis=-1))

    def rescale(self, trace: NDArray[Any]) -> None:
        """Give the reference, all of whose rows are recorded, exactly the norm of R."""
        stretch = np.sqrt(trace / sum(self._bands))
        self._stretch = np.where(trace < 1e20 * SMALL_SQUARE, 1, stretch)[:, None]

    def errors(self) -> NDArray[Any]:
        """‖p − p*‖/‖p*‖. A NaN in P gives NaN."""
        if self._stretch is None:
            return np.sqrt(self._off)
        c = (self._stretch - 1).astype(self._off.dtype)
        squares = np.where(self.row_squares == 0, self._off, self._off - c * (2 * self._along - c))
        errors: NDArray[Any] = np.sqrt(np.maximum(squares, 0, out=squares), out=squares) / (1 + c)
        return errors


def compare_directly(
    R: Stack, P: Stack, method: Method, tolerance: Tolerance, checked: NDArray[np.bool_]
) -> Comparison:
    """Compare the checked rows with a solve each. Rescaling needs every row solved."""
    R.require_finite()
    comparison, xp = Comparison(R, tolerance), R.backend.xp
    for i in np.flatnonzero(checked.any(axis=1)).tolist():
        matrix, N = R.matrix(i), int(R.real_rows[i])
        rows = np.flatnonzero(checked[i] | method.rescale)
        r = matrix.take(rows)
        trace = float(dots(r, r).sum())
        q, unit = r, np.inf
        if not is_unchanged(N, trace, method):
            q, scale = direct_rows(matrix, rows, method, min(1e-5, tolerance.limit / 10)), 1.0
            if method.rescale:
                largest = float(abs(q).max())
                scale = (trace / float(dots(q / largest, q / largest).sum())) ** 0.5 / largest
            q, unit = q * scale, scale * (N - 1)
        sums = comparison.whole_row_sums(r, P.matrix(i).take(rows), q)
        comparison.record(rows, sums, xp.asarray(unit), i)
    squares = R.backend.to_host(R.row_squares())
    comparison.row_squares = np.maximum(comparison.row_squares, squares)
    return comparison
