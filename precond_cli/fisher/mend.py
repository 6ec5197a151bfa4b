"""Which rows can be trusted, and the repair of the others."""

from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike

from precond_cli.backends.base import Array
from precond_cli.errors import NumericalError, ResourceError, parameter
from precond_cli.fisher.inverse import Inverse, InverseFacts, Weights
from precond_cli.fisher.method import Method
from precond_cli.fisher.refine import dots, refined_rows
from precond_cli.fisher.stack import Indices, Panel, Stack, places_within

# A row is in doubt when `Inverse.error` exceeds this. The promises are 1e-6 and 1e-4, and the
# margins cover what the estimate misses.
DOUBT_IN_DOUBLE = 1e-8
DOUBT_IN_SINGLE = 2e-5
# Within these ranges no square overflows, and P fits float32.
ROUTINE_RANGE = 1e-18, 1e40  # Of t, for the usual α in float64.
NARROW_RANGE = 1e-12, 1e12  # Of t and of μ, in any other case.
LARGEST_ROUTINE_ALPHA = 1e6
SINGLE_LENGTH = 1 << 16  # A longer float32 sum of equal terms drifts towards 1e-4 by itself.


class NeedsDouble(Exception):
    """Single precision cannot vouch for some row."""


class Redone(NamedTuple):
    """Rows of one matrix that were solved again, and their new y."""

    matrix: int
    rows: Indices
    y: Array


def is_safe_whatever_the_data(N: int, D: int, method: Method) -> bool:
    """α alone bounds the condition number, so the usual α need no estimate of the error."""
    if method.alpha is None or method.has_lambda_for_each_row:
        return False
    return _is_safe_alpha(N, D, method.alpha)


@lru_cache(maxsize=256)
def _is_safe_alpha(N: int, D: int, alpha: float) -> bool:
    condition = min(1 + 2 * D / alpha, 1e30)
    power = 1.5 if N <= D else 2
    worst_error = 2.0**-53 * condition**power
    return bool(worst_error <= 10 * DOUBT_IN_DOUBLE)


def is_routine(N: int, D: int, method: Method) -> bool:
    """Whether α is a usual one, and nothing is asked for that takes a decomposition."""
    if method.eigs or not is_safe_whatever_the_data(N, D, method):
        return False
    return method.alpha is not None and method.alpha <= LARGEST_ROUTINE_ALPHA


def needs_estimate(R: Stack, method: Method) -> bool:
    _, N, D = R.shape
    return R.dtype is not np.float64 or not is_safe_whatever_the_data(N, D, method)


def is_in_range(S: InverseFacts, method: Method) -> Array:
    """Of shape (B, 1). It does not wait for the device."""
    _, N, D = S.R.shape
    if S.R.dtype is np.float64 and is_routine(N, D, method):
        low, high = ROUTINE_RANGE
        return (S.trace > low) & (S.trace < high)
    low, high = NARROW_RANGE
    return (S.trace > low) & (S.trace < high) & (S.mu > low) & (S.mu < high)


def is_sound(S: InverseFacts, rows: slice, weights: Weights, method: Method) -> Array:
    """For each of these rows. It does not wait for the device."""
    R = S.R
    is_double = R.dtype is np.float64
    sound = R.backend.xp.minimum(weights.h, weights.beta) >= 0  # Kaldi's checks. A NaN fails too.
    if needs_estimate(R, method):
        doubt = DOUBT_IN_DOUBLE if is_double else DOUBT_IN_SINGLE
        sound &= S.error(rows, weights) <= doubt
    if not is_double and not R.backend.is_host:
        sound &= weights.rr > 0  # A GPU takes a row of subnormal floats for zeros.
    return sound


def unchanged_matrices(S: Inverse, method: Method) -> Indices:
    """Those whose P is R: of one row, or rescaled from next to nothing. Refuses a NaN in R."""
    R = S.R
    if R.dtype is not np.float64 and not is_in_range(S, method).all():
        raise NeedsDouble
    t = R.backend.to_host(S.trace)[:, 0]
    R.require_finite_trace(t)
    is_unchanged = R.real_rows < 2
    if method.rescale:
        is_unchanged |= t < method.negligible_trace
    return np.flatnonzero(is_unchanged)


def mend(
    S: Inverse, rows: slice, weights: Weights, method: Method, unchanged: Indices
) -> list[Redone]:
    """Solve the rows in doubt again, and correct their weights in place."""
    R = S.R
    sound = is_sound(S, rows, weights, method)
    if len(unchanged):
        weights.h[unchanged] = 0
        weights.yy[unchanged] = 0
        weights.beta[unchanged] = 1
        sound[unchanged] = True
    if sound.all():
        return []
    if R.dtype is not np.float64:
        raise NeedsDouble
    doubtful = ~R.backend.to_host(sound)
    redone_bytes = 8 * int(doubtful.sum()) * R.shape[2]
    if redone_bytes > R.spare_bytes // 2 and not R.is_whole:
        raise ResourceError(
            f"{doubtful.sum():,} rows are ill-conditioned, and solving them again needs "
            f"{4 * redone_bytes / 2**20:,.0f}M more memory",
            hint=f"raise {parameter('max_memory')}, {parameter('alpha')} or {parameter('lam')}",
        )
    redone = []
    for i in np.flatnonzero(doubtful.any(axis=1)).tolist():
        chosen = np.flatnonzero(doubtful[i])
        y, ru = refined_rows(S, i, rows.start + chosen)  # So far, y holds u = β y.
        beta = 1 + ru
        weights.beta[i, chosen] = beta
        y /= beta[:, None]
        weights.h[i, chosen] = ru / beta
        weights.yy[i, chosen] = dots(y, y)[:, 0]
        redone.append(Redone(i, rows.start + chosen, y))
    return redone


def patched(Y: Array, panel: Panel, redone: list[Redone]) -> Array:
    """This panel of Y, with its share of the redone rows put in."""
    for each in redone:
        inside = places_within(each.rows, panel.rows)
        rows_in_panel = each.rows[inside] - panel.rows.start
        Y[each.matrix, rows_in_panel] = each.y[inside, panel.cols]
    return Y


def require_representable(
    S: Inverse, weights: Weights, scale: Array, unchanged: Indices, dtype: DTypeLike
) -> None:
    """P may neither overflow `dtype` nor sink wholly into its subnormal numbers."""
    R = S.R
    t = R.backend.to_host(S.trace)[:, 0]
    mu = R.backend.to_host(S.mu)
    matters = t > 0
    matters[unchanged] = False
    # √(t/N)/(μ + t) ≤ max ‖u_n‖ ≤ √t/μ, which nearly always settles it without the device.
    least = np.sqrt(t / R.shape[1]) / (mu.max(axis=1) + t)
    most = np.sqrt(t) / mu.min(axis=1)
    surely_fits = (least > 1e-30) & (most * R.shape[1] < 1e30) & (t < 1e60) & (t > 1e-60)
    if surely_fits[matters].all():
        return
    limits = np.finfo(cast(np.dtype[np.floating], dtype))
    longest = weights.squares_of_U().max(axis=1, keepdims=True) ** 0.5
    peak = R.backend.to_host(longest * (scale * (R.N - 1)))[:, 0]
    smallest = np.minimum(float(limits.tiny), np.sqrt(t / R.shape[1]) / 2)
    unfit = matters & ~((peak > smallest) & (peak < float(limits.max)))
    if unfit.any():
        raise NumericalError(
            f"the result for {R.locate(int(unfit.argmax()), None, None)} "
            f"is outside the range of {limits.dtype}",
            hint=f"scale the input, or try {parameter('rescale')}",
        )
