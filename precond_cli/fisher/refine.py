"""Rows that rounding may have spoilt, solved again by iterating on the definition's residual."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from precond_cli.backends.base import Array
from precond_cli.errors import NumericalError, parameter
from precond_cli.fisher.inverse import CholeskyInverse, Inverse, Whitened
from precond_cli.fisher.stack import Indices, Stack

Operator = Callable[[Array], Array]

MAX_STEPS = 16
CONVERGED = 1e-10
ACCEPTED = 2e-7  # The last correction, relative to the row, is about the error that remains.
MAX_CONDITION = 1e15  # Past this the inverse is noise, and a small correction proves nothing.
MAX_SEPARATE_SOLVES = 64
PROBES = 4
SMALL_SQUARE = 1e-280  # Under this, a row's sums may have lost terms to underflow.
VALUES_AT_ONCE = 1 << 15


class Solved(NamedTuple):
    """For some rows of one matrix: u_n, r_nᵀu_n, and an estimate of u_n's relative error."""

    u: Array
    ru: Array
    error: Array


def dots(U: Array, V: Array) -> Array:
    """Each row of U times that of V, as a column."""
    if isinstance(U, np.ndarray):
        return np.vecdot(U, V)[..., None]
    return (U * V).sum(axis=-1)[..., None]  # CuPy has no vecdot.


def norms(V: Array) -> Array:
    return dots(V, V)[..., 0] ** 0.5


def directions(V: Array) -> Array:
    """The rows at length one, even if their squares would underflow. NaN for a row of zeros."""
    V = V / abs(V).max(axis=-1, keepdims=True)
    return V / norms(V)[..., None]


def times_definition(R: Stack, rows: Indices, mu: Array, V: Array) -> Array:
    """A_n v_n for each of these rows. It forms no Gram matrix, and so loses nothing to one."""
    C = _dots_with_others(R, rows, V)
    return mu * V + R.combine(C)


def _dots_with_others(R: Stack, rows: Indices, V: Array) -> Array:
    """r_m·v_n for each of these rows n and every other row m, and 0 where m is n."""
    C = R.dot(V)
    C[np.arange(len(rows)), rows] = 0
    return C


def approximate_solver(inverse: Inverse, i: int, R: Stack, rows: Indices, r: Array) -> Operator:
    """v_n → about A_n⁻¹ v_n, where R is the inverse's matrix i and r holds these rows of it.

    By Sherman–Morrison, A_n⁻¹ = (μI + RᵀR)⁻¹ + β_n y_n y_nᵀ.
    """
    solve = partial(inverse.solve, i, rows)
    mu = inverse.mu_of(rows)[i][:, None]
    if not R.is_wide:
        y = solve(r)
        beta = 1 / (1 - dots(r, y))
        return lambda V: solve(V) + beta * y * dots(y, V)
    S = inverse.S[i, rows]
    y = R.combine(S)
    S_nn = S[np.arange(len(rows)), rows][:, None]
    beta = 1 / (mu * S_nn)
    # By Woodbury, (μI + RᵀR)⁻¹ = (I − Rᵀ S R)/μ.
    return lambda V: (V - R.combine(solve(R.dot(V)))) / mu + beta * y * dots(y, V)


def iterate(
    times_A: Operator, solver: Operator, r: Array, converged: float = CONVERGED
) -> tuple[Array, Array]:
    """Solve A_n u_n = r_n. Also returns the size of each row's last correction, relative to it."""
    u = solver(r)
    previous: Array | float = np.inf
    for _ in range(MAX_STEPS):
        correction = solver(r - times_A(u))
        u += correction
        change = norms(correction) / (norms(u) + np.finfo(float).tiny)
        is_improving = (change > converged) & (change < 0.9 * previous)
        if not is_improving.any():
            break
        previous = change
    return u, change


def rounding_noise(R: Stack, rows: Indices, solver: Operator, r: Array, u: Array) -> Array:
    """How far the rounding of the residual can move each u_n, which no correction reveals.

    It is large where r_n lies almost in the span of the other rows, so that their terms cancel it.
    """
    C = _dots_with_others(R, rows, u)
    sizes = 2.0**-53 * (abs(r) + R.combine(abs(C), of=abs))
    probes = np.random.default_rng(0).standard_normal((PROBES, 1, R.shape[2]))
    moves = [norms(solver(sizes * probe)) for probe in R.backend.to_device(probes)]
    return R.backend.xp.stack(moves).max(axis=0)


def exact_product(A: Array, B: Array) -> Array:
    """A Bᵀ, about 2²⁰ times as exactly as usual. The rows' leading bits multiply exactly."""

    def leading(M: Array) -> Array:
        # Adding a large number and taking it away again rounds off the trailing bits. So few are
        # kept that a row's products, and their sum, fit float64.
        dropped_bits = (58 + M.shape[1].bit_length()) // 2
        large = abs(M).max(axis=1, keepdims=True) * 2.0**dropped_bits
        return (M + large) - large

    A_high, B_high = leading(A), leading(B)
    exact = A_high @ B_high.T
    rest = A_high @ (B - B_high).T + (A - A_high) @ B.T
    return exact + rest


def whitened_rows(inverse: Inverse, i: int, R: Stack, mu: Array, r: Array) -> Solved:
    """Solve for rows r of a tall R, at O(D²) each.

    With Z = R Wᵀ, W A_n Wᵀ = ZᵀZ + μ WWᵀ − z zᵀ is nearly the identity. So unlike K, it loses
    nothing to rounding, and one pass over R serves any number of rows.
    """
    W = inverse.factor(i)
    whitened = inverse.whitened.get(i)
    if whitened is None:
        whitened = _whiten(R, W)
        inverse.whitened = {i: whitened}
    ZZ, WW = whitened.ZZ, whitened.WW
    z = exact_product(r, W)
    beta = 1 / (1 - dots(z, z))
    v, change = iterate(
        times_A=lambda V: V @ ZZ + mu * (V @ WW) - z * dots(z, V),
        solver=lambda V: V + beta * z * dots(z, V),
        r=z,
        converged=1e-14,
    )
    u = v @ W
    ru = dots(z, v)[:, 0]
    # What rounding is left in Z grows with the columns' norms over the least singular value.
    in_Z = 2.0**-18 * inverse.condition(i, np.array([0])).max() ** 0.5
    error_of_v = change + 2.0**-53 * (100 + in_Z) * (1 + abs(ru))
    norm_of_W = WW.trace() ** 0.5
    error_of_u = error_of_v * norm_of_W * norms(v) / norms(u).clip(1e-300, None)
    return Solved(u, ru, error_of_u)


def _whiten(R: Stack, W: Array) -> Whitened:
    def runs_of_Z() -> Iterator[Array]:
        for _, _, X in R:
            for run in _runs_of(X[0]):
                yield exact_product(X[0, run], W)

    ZZ = cast(Array, sum(Z.T @ Z for Z in runs_of_Z()))
    return Whitened(ZZ=ZZ, WW=W @ W.T)


def _runs_of(X: Array) -> Iterator[slice]:
    length = max(1, VALUES_AT_ONCE // X.shape[1])
    return (slice(start, start + length) for start in range(0, len(X), length))


def cheaply_refined(
    inverse: Inverse, i: int, R: Stack, rows: Indices, mu: Array, accepted: float
) -> tuple[Array, Array, Indices]:
    """u_n and r_nᵀu_n by `whitened_rows`, and the places of the rows that it does not settle."""
    xp, D = R.backend.xp, R.shape[2]
    u = xp.empty((len(rows), D))
    ru = xp.empty(len(rows))
    error = xp.full(len(rows), np.inf)
    # A few rows are cheaper one by one, at O(N D) each.
    is_worth_whitening = len(rows) > D or i in inverse.whitened or not R.is_whole
    if is_worth_whitening and not R.is_wide:
        r = R.take(rows)
        for part in _runs_of(r):
            solved = whitened_rows(inverse, i, R, mu[part], r[part])
            u[part] = solved.u
            ru[part] = solved.ru
            error[part] = solved.error
        error[dots(u, u)[:, 0] < SMALL_SQUARE] = np.inf
    is_settled = R.backend.to_host((error <= accepted) & (ru >= 0))
    return u, ru, np.flatnonzero(~is_settled)


def refined_rows(inverse: Inverse, i: int, rows: Indices) -> tuple[Array, Array]:
    """u_n and r_nᵀu_n for these rows of matrix i. Raises if any row cannot be trusted."""
    R = inverse.R.matrix(i)
    xp = R.backend.xp
    mu = xp.broadcast_to(inverse.mu_of(rows)[i][:, None], (len(rows), 1))
    u, ru, left = cheaply_refined(inverse, i, R, rows, mu, ACCEPTED)
    solves_left = MAX_SEPARATE_SOLVES
    for places in R.runs(left):
        run = rows[places]
        r = R.take(run)
        found, trusted = _refine(inverse, i, R, run, r_in_R=r, r=r)
        for k in np.flatnonzero(~R.backend.to_host(trusted)):
            one = slice(k, k + 1)
            solves_left -= 1
            # A row that swamps the others has to leave the Gram matrix before that is rounded.
            rest = R.without(int(run[k]))
            own = CholeskyInverse(rest, rest.gram(), inverse.trace[i : i + 1], mu[places[one]])
            found[one], is_rescued = _refine(own, 0, rest, run[one], r_in_R=0 * r[one], r=r[one])
            if solves_left < 0 or not is_rescued.all():
                raise NumericalError(
                    f"no trustworthy result for {R.locate(0, int(run[k]), None)}: "
                    "the smoothed matrix is too ill-conditioned for float64",
                    hint=f"raise {parameter('alpha')} or {parameter('lam')}",
                )
        u[places] = found
        ru[places] = dots(r, found)[:, 0]
    return u, ru


def _refine(
    inverse: Inverse, i: int, R: Stack, rows: Indices, r_in_R: Array, r: Array
) -> tuple[Array, Array]:
    """u_n for the rows r, and whether each can be trusted. R holds `r_in_R` in their place."""
    times_A = partial(times_definition, R, rows, inverse.mu_of(rows)[i][:, None])
    solver = approximate_solver(inverse, i, R, rows, r_in_R)
    u, change = iterate(times_A, solver, r)
    change += rounding_noise(R, rows, solver, r, u) / (norms(u) + np.finfo(float).tiny)
    usable = inverse.condition(i, rows) < MAX_CONDITION
    return u, usable & (change <= ACCEPTED) & (dots(r, u)[:, 0] >= 0)
