"""P for a whole stack. The usual case runs without a check between its steps, and is judged after.

That is the form that a CUDA graph can record, and that single precision can try.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from precond_cli.backends.base import Array
from precond_cli.fisher.core import draft, finish, invert, rescaling
from precond_cli.fisher.diagnostics import Diagnostics, diagnose
from precond_cli.fisher.mend import SINGLE_LENGTH, is_in_range, is_safe_whatever_the_data, is_sound
from precond_cli.fisher.method import Method
from precond_cli.fisher.panels import prepare
from precond_cli.fisher.stack import Stack

LARGEST_ROUTINE_ALPHA = 1e6


def solve(
    R: Stack, method: Method, dtype: DTypeLike, out: Array = None, *, may_recur: bool = False
) -> tuple[Array, Diagnostics]:
    """With `may_recur`, a GPU may record the work and replay it for later stacks like R."""
    backend = R.backend
    if method.tries_single and max(R.shape[1:]) <= SINGLE_LENGTH:
        *arrays, trusted = attempt(replace(R, dtype=np.float32), method, dtype, out)
    elif len(R.lone) or not is_routine(*R.shape[1:], method):
        return solve_with_checks(R, method, dtype, out)
    elif may_recur and R.real is None and not backend.is_host:
        *arrays, trusted = backend.run_recurring(
            method, lambda values: attempt(Stack.of(backend, values), method, dtype), R.whole.stored
        )
    else:
        *arrays, trusted = attempt(R, method, dtype, out)
    trusted = backend.to_host(trusted)
    trusted[R.lone] = False
    if not trusted.all():
        again = np.flatnonzero(~trusted)
        P, found = solve_with_checks(R.matrices(again), method, dtype)
        for array, redone in zip(arrays, (P, *found), strict=False):
            array[again] = redone
    return arrays[0], Diagnostics(*arrays[1:])


def attempt(R: Stack, method: Method, dtype: DTypeLike, out: Array = None) -> list[Array]:
    """P, the diagnostics, and whether each matrix can be trusted. It never waits for the device."""
    S = invert(R, R.gram(), method)
    Y, weights = draft(S, R.whole)
    if method.rescale:
        scale = rescaling(S, weights.squares_of_U().sum(axis=1, keepdims=True))
    else:
        scale = R.backend.xp.ones(S.trace.shape)
    P = finish(R, Y, weights, scale, dtype, out)

    trusted = (is_sound(S, R.whole.rows, weights, method) & is_in_range(S)).all(axis=1)
    return [P, *diagnose(S, weights, scale, method)[:-1], trusted]


def solve_with_checks(
    R: Stack, method: Method, dtype: DTypeLike, out: Array = None
) -> tuple[Array, Diagnostics]:
    solution = prepare(R, method)
    P, weights = solution.panel_of_P(R.whole, dtype, out)
    return P, solution.diagnostics(weights, dtype)


def is_routine(N: int, D: int, method: Method) -> bool:
    is_safe = is_safe_whatever_the_data(N, D, method) and not method.eigs
    return is_safe and (method.alpha or 0) <= LARGEST_ROUTINE_ALPHA
