"""P for a whole stack. The usual case runs without a check between its steps, and is judged after.

That is the form that a CUDA graph can record, and that single precision can try.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from precond_cli.backends.base import Array, ChainSettings, all_along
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
    diagnostics: Diagnostics
    trusted: Array


def solve(
    R: Stack, method: Method, dtype: DTypeLike, out: Array | None = None, *, may_recur: bool = False
) -> tuple[Array, Diagnostics]:
    """Try the quick way where it is likely to do, and solve with checks whatever it fails on.

    With `may_recur`, a GPU may record the work and replay it for later stacks like R.
    """
    backend = R.backend
    if max(R.shape[1:]) <= SINGLE_LENGTH and is_single_worth_trying(R, method):
        tried = attempt(R.in_single(), method, dtype, out)
    elif not is_usual(R, method):
        return solve_with_checks(R, method, dtype, out)
    elif may_recur and R.real is None and not backend.is_host:
        tried = _recurring_attempt(R, method, dtype)
    else:
        tried = attempt(R, method, dtype, out)
    P, found = tried.P, tried.diagnostics
    trusted = backend.to_host(tried.trusted)
    if len(R.lone):
        trusted[R.lone] = False
    if np.count_nonzero(trusted) < len(trusted):  # Quicker than `all`, for one small matrix.
        again = np.flatnonzero(~trusted)
        P[again], redone = solve_with_checks(R.matrices(again), method, dtype)
        redone_arrays = redone.arrays()
        for name, array in found.arrays().items():
            array[again] = redone_arrays[name]
    return P, found


def attempt(R: Stack, method: Method, dtype: DTypeLike, out: Array | None = None) -> Attempt:
    """Run the steps, and then judge each matrix. It never waits for the device."""
    result = run_unchecked(R, method, dtype, out)
    trusted = is_trusted(result, method)
    diagnostics = diagnose(result.S, result.weights, result.scale, method)
    return Attempt(result.P, diagnostics, trusted)


def run_unchecked(
    R: Stack, method: Method, dtype: DTypeLike, out: Array | None = None
) -> Unchecked:
    """The steps of `core.py`, as one call if the back end can chain them."""
    if _is_chained(R, method):
        return _in_one_chain(R, method, dtype, out)
    return _step_by_step(R, method, dtype, out)


def is_usual(R: Stack, method: Method) -> bool:
    """Whether float64 is better tried at once and judged after, than checked as it goes."""
    _, N, D = R.shape
    return len(R.lone) == 0 and (_is_chained(R, method) or is_routine(N, D, method))


def is_trusted(result: Unchecked, method: Method) -> Array:
    """For each matrix."""
    sound = is_sound(result.S, slice(None), result.weights, method)
    return all_along(sound & is_in_range(result.S, method), axis=1)


def solve_with_checks(
    R: Stack, method: Method, dtype: DTypeLike, out: Array | None = None
) -> tuple[Array, Diagnostics]:
    solution = prepare(R, method)
    P, weights = solution.panel_of_P(R.whole, dtype, out)
    return P, solution.diagnostics(weights, dtype)


def _recurring_attempt(R: Stack, method: Method, dtype: DTypeLike) -> Attempt:
    def work(values: Array) -> dict[str, Array]:
        tried = attempt(Stack.of(R.backend, values), method, dtype)
        return {"P": tried.P, **tried.diagnostics.arrays(), "trusted": tried.trusted}

    arrays = R.backend.run_recurring(method, work, R.whole.stored)
    P, trusted = arrays.pop("P"), arrays.pop("trusted")
    return Attempt(P, Diagnostics(**arrays), trusted)


def _step_by_step(R: Stack, method: Method, dtype: DTypeLike, out: Array | None) -> Unchecked:
    S = invert(R, R.gram(), method)
    Y, weights = draft(S, R.whole)
    if method.rescale:
        scale = rescaling(S, weights.squares_of_U().sum(axis=1, keepdims=True))
    else:
        scale = R.backend.xp.ones(S.trace.shape)
    P = finish(R, Y, weights, scale, dtype, out)
    return Unchecked(P, S, weights, scale)


def _is_chained(R: Stack, method: Method) -> bool:
    return not method.decomposes and R.backend.can_chain(R.shape[1], R.shape[2])


def _in_one_chain(R: Stack, method: Method, dtype: DTypeLike, out: Array | None) -> Unchecked:
    """The same steps, in one call of the back end."""
    P = R.backend.empty(R.shape, dtype) if out is None else out
    settings = ChainSettings(
        alpha=method.alpha or 0.0,
        lam=method.lam or 0.0,
        rescale=method.rescale,
        wants_errors=needs_estimate(R, method),
    )
    real_rows = None if isinstance(R.N, int) else R.N  # It is an array only with padding.
    found = R.backend.chain(R.whole, real_rows, settings, P)
    weights = Weights(found.rr, found.h, found.yy, found.beta)
    return Unchecked(P, ChainedFacts(R, found), weights, found.scale)
