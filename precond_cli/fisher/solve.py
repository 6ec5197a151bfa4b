"""P for a whole stack. The usual case runs without a check between its steps, and is judged after.

That is the form that a CUDA graph can record, and that single precision can try.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from precond_cli.backends.base import Array
from precond_cli.fisher.core import draft, finish, invert, rescaling
from precond_cli.fisher.diagnostics import Diagnostics, diagnose
from precond_cli.fisher.mend import is_safe_whatever_the_data, is_sound
from precond_cli.fisher.method import Method
from precond_cli.fisher.panels import prepare
from precond_cli.fisher.stack import Stack

# For t, and in single precision for μ too. Within these no square overflows and P fits float32.
ROUTINE_RANGE = 1e-18, 1e40
SINGLE_RANGE = 1e-12, 1e12
LARGEST_ROUTINE_ALPHA = 1e6
SINGLE_LENGTH = 1 << 16  # A longer float32 sum of equal terms drifts towards 1e-4 by itself.


def solve(
    R: Stack, method: Method, dtype: DTypeLike, *, may_recur: bool = False
) -> tuple[Array, Diagnostics]:
    """With `may_recur`, a device may record the work and replay it for later stacks like R."""
    backend = R.backend
    if tries_single(method, max(R.shape[1:])):
        *arrays, trusted = attempt(replace(R, dtype=np.float32), method, dtype)
    elif not _is_routine(R, method):
        return solve_with_checks(R, method, dtype)
    elif may_recur and R.real is None:
        *arrays, trusted = backend.run_recurring(
            method, lambda values: attempt(Stack.of(backend, values), method, dtype), R.whole.stored
        )
    else:
        *arrays, trusted = attempt(R, method, dtype)
    trusted = backend.to_host(trusted)
    trusted[R.lone] = False
    if not trusted.all():
        again = np.flatnonzero(~trusted)
        P, found = solve_with_checks(R.matrices(again), method, dtype)
        for array, redone in zip(arrays, (P, *found), strict=False):
            array[again] = redone
    return arrays[0], Diagnostics(*arrays[1:])


def attempt(R: Stack, method: Method, dtype: DTypeLike) -> list[Array]:
    """P, the diagnostics, and whether each matrix can be trusted. It never waits for the device."""
    S = invert(R, R.gram(), method)
    Y, weights = draft(S, R.whole)
    if method.rescale:
        scale = rescaling(S, weights.squares_of_U().sum(axis=1, keepdims=True))
    else:
        scale = R.backend.xp.ones(S.trace.shape)
    P = finish(R, Y, weights, scale, dtype)

    low, high = ROUTINE_RANGE if R.dtype is np.float64 else SINGLE_RANGE
    in_range = (S.trace > low) & (S.trace < high)
    if R.dtype is np.float32:
        in_range &= (S.mu > low) & (S.mu < high)
        if not R.backend.is_host:  # A GPU takes a row of subnormal numbers for zeros.
            in_range &= (weights.rr > 0).sum(axis=1, keepdims=True) == R.N
    trusted = (is_sound(S, R.whole.rows, weights, method) & in_range).all(axis=1)
    return [P, *diagnose(S, weights, scale, method)[:-1], trusted]


def solve_with_checks(R: Stack, method: Method, dtype: DTypeLike) -> tuple[Array, Diagnostics]:
    solution = prepare(R, method)
    P, weights = solution.panel_of_P(R.whole, dtype)
    return P, solution.diagnostics(weights, dtype)


def tries_single(method: Method, longer_side: int) -> bool:
    return method.precision == "single" and longer_side <= SINGLE_LENGTH and not method.decomposes


def _is_routine(R: Stack, method: Method) -> bool:
    is_safe = is_safe_whatever_the_data(*R.shape[1:], method) and not method.eigs
    return is_safe and (method.alpha or 0) <= LARGEST_ROUTINE_ALPHA and not len(R.lone)
