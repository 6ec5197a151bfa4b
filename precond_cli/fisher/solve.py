"""P for a whole stack. The usual case runs without a check between its steps, and is judged after.

That is the form that a CUDA graph can record, and that single precision can try.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from precond_cli.backends.base import Array, ChainSettings
from precond_cli.fisher.core import draft, finish, invert, rescaling
from precond_cli.fisher.diagnostics import Diagnostics, diagnose
from precond_cli.fisher.inverse import ChainedFacts, InverseFacts, Weights
from precond_cli.fisher.mend import (
    SINGLE_LENGTH,
    is_in_range,
    is_routine,
    is_sound,
    needs_estimate,
)
from precond_cli.fisher.method import Method
from precond_cli.fisher.panels import prepare
from precond_cli.fisher.pilot import is_single_worth_trying
from precond_cli.fisher.stack import Stack


class Unchecked(NamedTuple):
    """What the steps give, before anything is judged."""

    P: Array
    S: InverseFacts
    weights: Weights
    scale: Array


class Attempt(NamedTuple):
    """P, its `Diagnostics`, and whether each matrix can be trusted. All are on the device."""

    P: Array
    gamma: Array
    beta: Array
    lam: Array
    scale: Array
    row_squares: Array
    trusted: Array


def solve(
    R: Stack, method: Method, dtype: DTypeLike, out: Array = None, *, may_recur: bool = False
) -> tuple[Array, Diagnostics]:
    """With `may_recur`, a GPU may record the work and replay it for later stacks like R."""
    backend = R.backend
    if max(R.shape[1:]) <= SINGLE_LENGTH and is_single_worth_trying(R, method):
        tried = attempt(R.in_single(), method, dtype, out)
    elif not is_usual(R, method):
        return solve_with_checks(R, method, dtype, out)
    elif may_recur and R.real is None and not backend.is_host:
        tried = _recurring_attempt(R, method, dtype)
    else:
        tried = attempt(R, method, dtype, out)
    P = tried.P
    found = Diagnostics(tried.gamma, tried.beta, tried.lam, tried.scale, tried.row_squares)
    trusted = backend.to_host(tried.trusted)
    if len(R.lone):
        trusted[R.lone] = False
    if np.count_nonzero(trusted) < len(trusted):  # Quicker than `all`, for one small matrix.
        again = np.flatnonzero(~trusted)
        P[again], redone = solve_with_checks(R.matrices(again), method, dtype)
        for array, values in zip(found, redone, strict=True):
            if array is not None:
                array[again] = values
    return P, found


def attempt(R: Stack, method: Method, dtype: DTypeLike, out: Array = None) -> Attempt:
    """It never waits for the device."""
    result = unchecked(R, method, dtype, out)
    trusted = is_trusted(result, method)
    found = diagnose(result.S, result.weights, result.scale, method)
    return Attempt(
        result.P, found.gamma, found.beta, found.lam, found.scale, found.row_squares, trusted
    )


def unchecked(R: Stack, method: Method, dtype: DTypeLike, out: Array = None) -> Unchecked:
    steps = _chained if _is_chained(R, method) else _step_by_step
    return steps(R, method, dtype, out)


def is_usual(R: Stack, method: Method) -> bool:
    """Whether float64 is better tried at once and judged after, than checked as it goes."""
    _, N, D = R.shape
    return len(R.lone) == 0 and (_is_chained(R, method) or is_routine(N, D, method))


def is_trusted(result: Unchecked, method: Method) -> Array:
    """For each matrix."""
    sound = is_sound(result.S, slice(None), result.weights, method)
    return (sound & is_in_range(result.S, method)).all(axis=1)


def solve_with_checks(
    R: Stack, method: Method, dtype: DTypeLike, out: Array = None
) -> tuple[Array, Diagnostics]:
    solution = prepare(R, method)
    P, weights = solution.panel_of_P(R.whole, dtype, out)
    return P, solution.diagnostics(weights, dtype)


def _recurring_attempt(R: Stack, method: Method, dtype: DTypeLike) -> Attempt:
    def work(values: Array) -> list[Array]:
        return list(attempt(Stack.of(R.backend, values), method, dtype))

    return Attempt(*R.backend.run_recurring(method, work, R.whole.stored))


def _step_by_step(R: Stack, method: Method, dtype: DTypeLike, out: Array) -> Unchecked:
    S = invert(R, R.gram(), method)
    Y, weights = draft(S, R.whole)
    if method.rescale:
        scale = rescaling(S, weights.squares_of_U().sum(axis=1, keepdims=True))
    else:
        scale = R.backend.xp.ones(S.trace.shape)
    return Unchecked(finish(R, Y, weights, scale, dtype, out), S, weights, scale)


def _is_chained(R: Stack, method: Method) -> bool:
    return not method.decomposes and R.backend.can_chain(R.shape[1], R.shape[2])


def _chained(R: Stack, method: Method, dtype: DTypeLike, out: Array) -> Unchecked:
    """The same steps, in one call of the back end."""
    P = R.backend.empty(R.shape, dtype) if out is None else out
    settings = ChainSettings(
        alpha=method.alpha or 0.0,
        lam=method.lam or 0.0,
        rescale=method.rescale,
        wants_errors=needs_estimate(R, method),
    )
    found = R.backend.chain(R.whole, None if R.real is None else R.N, settings, P)
    weights = Weights(found.rr, found.h, found.yy, found.beta)
    return Unchecked(P, ChainedFacts(R, found), weights, found.scale)
