"""What other programs' rounding does to P."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from precond_cli.backends.base import Array, Backend
from precond_cli.fisher.method import Method
from precond_cli.fisher.panels import prepare
from precond_cli.fisher.refine import dots, norms
from precond_cli.fisher.stack import Stack
from precond_cli.fisher.verify.comparison import Tolerance

TRIALS = 3
CHEAP_SIDE = 800  # A float32 inverse of this size takes a few hundredths of a second.


class NarrowType(NamedTuple):
    name: str
    tolerance: Tolerance


def narrow_type(backend: Backend, P: Array, tolerance: Tolerance) -> NarrowType | None:
    """A 16-bit type that holds every value of a wider P exactly, and the tolerance for it."""
    if tolerance.rounding > 2.0**-12:  # P is stored in such a type already.
        return None
    P = backend.to_host(P)
    for part in (P[:1], P):  # One row nearly always settles it.
        single = part.astype(np.float32)
        low_bits = single.view(np.uint32) & 0xFFFF  # A bfloat16 is the upper half of a float32.
        is_bfloat16 = (single == part).all() and not low_bits.any()
        if not (is_bfloat16 or (part.astype(np.float16) == part).all()):
            return None
    if is_bfloat16:
        return NarrowType("bfloat16", replace(tolerance, rtol=None, rounding=2**-8, step=2**-133))
    return NarrowType("float16", replace(tolerance, rtol=None, rounding=2**-11, step=2**-24))


def float32_results(R: Stack, lam: float) -> Iterator[Array]:
    """The textbook formula in float32, on each side that programs usually invert."""
    _, N, D = R.shape
    randoms = [np.random.default_rng(seed) for seed in range(TRIALS)]
    yield from (_formula(R, lam, random, by_rows=R.is_wide) for random in randoms)
    if not R.is_wide:
        return
    is_cheap = max(CHEAP_SIDE, 2 * N) >= D
    fits_memory = R.spare_bytes // 2 >= 32 * D * D
    if is_cheap and fits_memory:
        yield from (_formula(R, lam, random, by_rows=False) for random in randoms)
    else:
        yield from _modelled_on_long_side(R, lam, randoms)


def _formula(R: Stack, lam: float, random: np.random.Generator, *, by_rows: bool) -> Array:
    xp = R.backend.xp
    _, N, D = R.shape
    # Shuffling changes the order of the sums, and so draws other roundings.
    rows = xp.asarray(random.permutation(N))[:, None]
    cols = xp.asarray(random.permutation(D))
    X = R.whole.X[0][rows, cols].astype(np.float32)
    K = X @ X.T if by_rows else X.T @ X
    P = xp.full((N, D), np.nan)
    with suppress(np.linalg.LinAlgError):
        S = xp.linalg.inv(np.float32(lam) * xp.eye(len(K), dtype=np.float32) + K / (N - 1))
        P[rows, cols] = _times_beta(X, S @ X if by_rows else X @ S)
    return P


def _modelled_on_long_side(
    R: Stack, lam: float, randoms: list[np.random.Generator]
) -> Iterator[Array]:
    """A D×D inverse would cost far more than verifying does, so its errors are drawn instead.

    Outside the rows' span G⁻¹ is 1/λ. So the roundings of G's entries, ε d_i d_j with d² its
    diagonal, and those of the product with r, each reach q divided by λ.
    """
    X = R.whole.X[0]
    _, N, D = R.shape
    [Q], weights = prepare(R, Method(lam=lam)).panel_of_P(R.whole, np.float64)
    Q /= weights.beta[0, :, None]
    d = (lam + (X * X).sum(axis=0) / (N - 1)) ** 0.5
    noise_size = 2.0**-24 / lam * (norms(Q * d)[:, None] * d + abs(X))
    for random in randoms:
        noise = R.backend.to_device(random.standard_normal((N, D), np.float32))
        yield _times_beta(X, Q + noise_size * noise)


def _times_beta(X: Array, Q: Array) -> Array:
    gamma = dots(X, Q)
    return Q * (1 + gamma / (len(X) - 1 - gamma))
