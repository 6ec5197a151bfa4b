"""How far each row of a given P is from a reference, kept in a few numbers per row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Array
from precond_cli.fisher.method import NEGLIGIBLE_TRACE, Method
from precond_cli.fisher.refine import dots
from precond_cli.fisher.stack import Rows, Stack
from precond_cli.fisher.verify.direct import direct_rows

# The order of what `row_sums` gives: q is the reference, and d = p − q.
DD, DQ, QQ, RQ, RR, RD = range(6)


def row_sums(r: Array, p: Array, q: Array) -> list[Array]:
    """Dot products that add up over panels of columns."""
    d = p - q
    return [dots(u, v)[..., 0] for u, v in ((d, d), (d, q), (q, q), (r, q), (r, r), (r, d))]


class Comparison:
    """Host arrays of shape (B, N). A row that was never recorded counts as right."""

    def __init__(self, R: Stack, rounding: float) -> None:
        self._be, self._rounding = R.backend, rounding
        # Below float32's normal range a correctly rounded value has few right digits.
        self._subnormal = 2.0**-149 * R.shape[2] ** 0.5 if rounding > 2.0**-53 else 0
        compact = np.float64 if R.is_whole else np.float32  # A streamed R can have 10⁷ rows.
        self._off, self._along, self.ru = np.zeros((3, *R.shape[:2]), compact)
        self.backwards = np.zeros(R.shape[:2], bool)  # Where pᵀr < 0.
        self.row_squares = np.zeros(R.shape[:2])
        self._bands: list[NDArray[Any]] = []
        self._stretch: NDArray[Any] | None = None

    def record(self, rows: slice | Rows, sums: Array, unit: Array, matrices: Any = None) -> None:
        """Take the `row_sums` of some rows, whose reference is q = unit · u."""
        dd, dq, qq, rq, rr, rd = self._be.to_host(sums)
        at = (slice(None) if matrices is None else matrices, rows)
        dd = np.maximum(np.sqrt(dd) - self._subnormal, 0) ** 2
        self._off[at] = np.where(dd == 0, 0, dd / qq)
        self._along[at] = np.where(qq == 0, 0, dq / qq)
        self.ru[at] = rq / self._be.to_host(unit)
        slack = np.sqrt(rr) * (4 * self._rounding * np.sqrt(qq) + self._subnormal)
        self.backwards[at] = rq + rd < -slack
        self.row_squares[at] = rr
        self._bands.append(qq.sum(axis=-1))

    def rescale(self, trace: NDArray[Any]) -> None:
        """Give the reference, all of whose rows are recorded, exactly the norm of R."""
        stretch = np.sqrt(trace / sum(self._bands))
        self._stretch = np.where(trace < NEGLIGIBLE_TRACE, 1, stretch)[:, None]

    def errors(self) -> NDArray[Any]:
        """‖p − p*‖/‖p*‖. A NaN in P gives NaN."""
        if self._stretch is None:
            return np.sqrt(self._off)
        c = (self._stretch - 1).astype(self._off.dtype)
        squares = np.where(self.ru == 0, self._off, self._off - c * (2 * self._along - c))
        errors: NDArray[Any] = np.sqrt(np.maximum(squares, 0, out=squares), out=squares) / (1 + c)
        return errors


def compare_directly(
    R: Stack, P: Stack, method: Method, rounding: float, chosen: NDArray[np.bool_]
) -> Comparison:
    """Compare the chosen rows with a solve each. Rescaling needs every row solved."""
    R.require_finite()
    comparison, xp = Comparison(R, rounding), R.backend.xp
    for i in np.flatnonzero(chosen.any(axis=1)).tolist():
        matrix, N = R.matrix(i), int(R.real_rows[i])
        rows = np.flatnonzero(chosen[i] | method.rescale)
        r = matrix.take(rows)
        trace = float(dots(r, r).sum())
        q, unit = r, np.inf
        if N > 1 and not (method.rescale and trace < NEGLIGIBLE_TRACE):
            q = direct_rows(matrix, rows, method)
            scale = (trace / float(dots(q, q).sum())) ** 0.5 if method.rescale else 1
            q, unit = q * scale, scale * (N - 1)
        sums = xp.stack(row_sums(r, P.matrix(i).take(rows), q))
        comparison.record(rows, sums, xp.asarray(unit), i)
    comparison.row_squares = R.backend.to_host(R.row_squares())
    return comparison
