"""What is reported of a matrix besides P: γ, β, λ, the spectrum, and notices."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Array, Backend
from precond_cli.errors import Notice, NoticeKind, parameter
from precond_cli.fisher.core import shift, trace
from precond_cli.fisher.inverse import InverseFacts, Weights
from precond_cli.fisher.method import NEGLIGIBLE_TRACE, TRACE_FLOOR, Method
from precond_cli.fisher.outliers import dominant_rows, longest_rows
from precond_cli.fisher.stack import Stack

ROWS_NAMED = 3
SORTED_OUTRIGHT = 256  # Of more values, the largest few are picked out before they are sorted.
LEAST, MEDIAN, GREATEST = range(3)  # The columns of `spreads_of`.
Notices = list[tuple[int, Notice]]  # Each with the place of its matrix in the stack.


class Diagnostics(NamedTuple):
    """Of shape (B, N) for rows and (B,) for matrices. `lam` is per row if λ is."""

    gamma: Array
    beta: Array
    lam: Array
    scale: Array
    row_squares: Array
    eigenvalues: Array | None = None

    def arrays(self) -> dict[str, Array]:
        """By name, without any that was not asked for."""
        return {name: array for name, array in self._asdict().items() if array is not None}

    def on_host(self, backend: Backend) -> "Diagnostics":
        return Diagnostics(**{name: backend.to_host(a) for name, a in self.arrays().items()})


class Spread(NamedTuple):
    """Of a figure over the real rows of one matrix."""

    least: float
    median: float
    greatest: float


def diagnose(S: InverseFacts, weights: Weights, scale: Array, method: Method) -> Diagnostics:
    R = S.R
    h, beta = weights.h, weights.beta
    if R.is_wide:  # A large row's y is nearly at right angles to it, so r·y cancels.
        h = R.backend.xp.where(beta > 2, 1 - 1 / beta, h)
    lam = as_lambda(R, S.mu, method)
    if not method.has_lambda_for_each_row:
        lam = lam[:, 0]
    return Diagnostics(
        gamma=h * (R.N - 1), beta=beta, lam=lam, scale=scale[:, 0], row_squares=weights.rr
    )


def as_lambda(R: Stack, mu: Array, method: Method) -> Array:
    if method.lam is not None:
        return R.backend.xp.full(mu.shape, method.lam)
    lam = mu / (R.N - 1)
    if len(R.lone):
        lam[R.lone] *= 2  # Such a matrix was counted as having two rows.
    return lam


def smoothed_eigenvalues(R: Stack, K: Array, method: Method) -> Array:
    """Of G = λI + K/(N−1), largest first."""
    backend, t = R.backend, trace(K)
    R.require_finite_trace(t)  # The eigensolvers must not see a NaN.
    rising = backend.xp.maximum(backend.eigenvalues(K), 0)
    values = rising[:, ::-1] / (R.N - 1) + as_lambda(R, shift(R, t, method), method)
    if R.real is not None:  # Each row of padding added an eigenvalue λ.
        values[backend.to_device(np.arange(K.shape[1]) >= R.real_rows[:, None])] = np.nan
    return values


def spreads_of(values: NDArray[Any], real: NDArray[np.bool_] | None) -> NDArray[Any]:
    """(B, N) → (B, 3): the `Spread` of each matrix."""
    # Four values are picked: the least, the two in the middle, and the greatest.
    if real is None:
        count = values.shape[-1]
        picked = np.sort(values)[:, [0, (count - 1) // 2, count // 2, -1]]
    else:
        real = real | ~real.any(axis=-1, keepdims=True)  # All padding: report the padding's values.
        counts = real.sum(axis=-1)
        rising = np.where(real, values, np.nan)
        rising.sort()  # NaN comes last.
        at = np.array([np.zeros_like(counts), (counts - 1) // 2, counts // 2, counts - 1])
        picked = np.take_along_axis(rising, np.broadcast_to(at.T, (len(values), 4)), axis=-1)
    least, below, above, greatest = picked.T
    median = below + (above - below) / 2
    return np.array([least, median, greatest]).T


def places_of_largest(values: NDArray[Any], count: int) -> list[int]:
    """The largest first."""
    if len(values) <= max(count, SORTED_OUTRIGHT):
        return list((-values).argsort(kind="stable")[:count].tolist())
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return list(candidates[(-values[candidates]).argsort(kind="stable")[:count]].tolist())


def largest_of_each(
    values: NDArray[Any], real: NDArray[np.bool_] | None, count: int
) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """(B, N) → the largest few of each matrix, and their rows. Past its real rows come −∞."""
    left = values.copy() if real is None else np.where(real, values, -np.inf)
    matrices = np.arange(len(left))
    count = min(count, left.shape[1])
    tops = np.empty((len(left), count))
    rows = np.empty((len(left), count), np.intp)
    for k in range(count):
        at = left.argmax(axis=1)
        rows[:, k] = at
        tops[:, k] = left[matrices, at]
        left[matrices, at] = -np.inf
    return tops, rows


def name_rows(rows: NDArray[Any], spell: Callable[[int], str] = str) -> str:
    """As in "row 3", "rows 1, 4" and "9 rows (1, 4, 5, …)"."""
    shown = ", ".join(map(spell, rows[:ROWS_NAMED]))
    if len(rows) > ROWS_NAMED:
        return f"{len(rows):,} rows ({shown}, …)"
    return f"row {shown}" if len(rows) == 1 else f"rows {shown}"


def warnings_about(R: Stack, squares: Array, method: Method) -> Notices:
    """From each row's ‖r_n‖². Usually there are none, which one reduction on the device shows."""
    if not len(R.lone) and squares.min() >= TRACE_FLOOR:
        return []
    return list(_warnings(R, R.backend.to_host(squares), method))


def _warnings(R: Stack, squares: NDArray[Any], method: Method) -> Iterator[tuple[int, Notice]]:
    rows, t = R.real_rows, squares.sum(axis=1)
    for i in _where(rows == 0):
        yield i, Notice(NoticeKind.ALL_PADDING, "every row is padding, so P is 0")
    for i in _where(rows == 1):
        text = "a single row has no others to precondition it, so P is R"
        yield i, Notice(NoticeKind.ONE_ROW, text)
    for i in _where((rows > 1) & (t < TRACE_FLOOR) & (method.alpha is not None)):
        size = f"under {NEGLIGIBLE_TRACE:g}" if 0 < t[i] < NEGLIGIBLE_TRACE else f"{t[i]:.3g}"
        text = f"trace(RᵀR) is {size}, so λ is set from the floor {TRACE_FLOOR:g}"
        yield i, Notice(NoticeKind.TRACE_FLOOR, text)
    is_zero = squares == 0 if R.real is None else (squares == 0) & R.real
    zeros = is_zero.sum(axis=1)
    for i in _where((zeros > 0) & (zeros < rows)):
        text = f"only zeros in {name_rows(np.flatnonzero(is_zero[i]), partial(R.spell_row, i))}; "
        if R.has_mask:
            text += "they count as real rows"
        else:
            text += f"padding changes the other rows unless {parameter('mask')} leaves it out"
        yield i, Notice(NoticeKind.ZERO_ROWS, text)


def notices_about(R: Stack, squares: Array, method: Method) -> Notices:
    """The warnings, and a remark where a handful of rows hold most of the trace."""
    notices = warnings_about(R, squares, method)
    squares = R.backend.to_host(squares)
    found = dominant_rows(squares, R.real_rows)
    if not found:
        return notices
    ratios = longest_rows(squares[[each.matrix for each in found]]).ratios
    for (i, count, share), ratio in zip(found, ratios.tolist(), strict=True):
        subject = name_rows(np.array(places_of_largest(squares[i], count)), partial(R.spell_row, i))
        verb = "holds" if count == 1 else "hold"
        text = f"{subject} {verb} {_percentage(share)} of the trace"
        if method.alpha is not None:
            text += ", which sets λ"
        notices.append((i, Notice(NoticeKind.DOMINANT_ROWS, text, urgency=ratio)))
    return notices


def _percentage(share: float) -> str:
    """With the decimals that it takes to tell it from 100%."""
    for decimals in range(1, 5):
        if round(100 * share, decimals) < 100:
            return f"{share:.{decimals}%}"
    return "all" if share >= 1 else "over 99.9999%"


def _where(flags: NDArray[np.bool_]) -> list[int]:
    places: list[int] = flags.nonzero()[0].tolist()
    return places
