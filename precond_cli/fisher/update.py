"""A layer's update, preconditioned on both sides.

With A = rescaled([X, 1]) and B = rescaled(output derivatives), Δ = c · lr · BᵀA, where
c = min(1, max_change / (lr Σ_n ‖a_n‖ ‖b_n‖)). Δ is a sum over the rows, not a mean. So it adds up
over panels of rows, and the two scales can be applied to the sum.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from precond_cli.backends.base import Array, Backend
from precond_cli.errors import NumericalError, error_context, parameter
from precond_cli.fisher.core import norm_ratio, share_of_trace, shift
from precond_cli.fisher.diagnostics import as_lambda
from precond_cli.fisher.inverse import Weights
from precond_cli.fisher.mend import ROUTINE_RANGE, SINGLE_RANGE
from precond_cli.fisher.method import Method
from precond_cli.fisher.panels import Solution, prepare
from precond_cli.fisher.refine import directions, norms
from precond_cli.fisher.solve import is_routine
from precond_cli.fisher.stack import Panel, Stack

RowsOf = Callable[[slice], tuple[Array, Array, Weights]]  # These rows of R as stored, and of P.
# Each type, with its range of traces and the most that it may magnify roundings.
_TRIES = (np.float32, SINGLE_RANGE, 12), (np.float64, ROUTINE_RANGE, np.inf)
_MOST_ROWS_IN_SINGLE = 1 << 14


class LayerUpdate(NamedTuple):
    """For a stack of layers: Δ is (B, outputs, inputs + 1), and the rest is (B,)."""

    delta: Array
    factor: Array  # c.
    change: Array  # lr Σ ‖a_n‖ ‖b_n‖, before the limit.
    angle: Array  # To the plain gradient, in degrees. NaN where that is zero.
    input_lambda: Array
    gradient_lambda: Array


def with_zero_bias(backend: Backend, update: LayerUpdate) -> LayerUpdate:
    """For a layer without a bias, whose X has no ones."""
    delta = backend.xp.zeros((*update.delta.shape[:2], update.delta.shape[2] + 1))
    delta[..., :-1] = update.delta
    return update._replace(delta=delta)


def with_ones(backend: Backend, X: Array) -> Array:
    return backend.xp.concatenate([X, backend.xp.ones((*X.shape[:-1], 1), X.dtype)], axis=-1)


class Summed(NamedTuple):
    """For a stack of layers, BᵀA = scale · product. For a lone layer, the figures may be floats."""

    product: Array
    scale: Array
    lengths: Array  # Σ ‖a_n‖ ‖b_n‖.

    def factor(self, backend: Backend, lr: float, max_change: float | None) -> Array:
        return 1 / backend.xp.maximum(self.lengths * (lr / (max_change or np.inf)), 1)


def layer_update(
    X: Stack, G: Stack, method: Method, lr: float = 1, max_change: float | None = None
) -> tuple[LayerUpdate, Array]:
    """X already has its column of ones. Also gives ‖r_n‖² for the rows of X and of G, stacked.

    `method` rescales. Each stack is whole, or else tall and in panels.
    """
    backend, found = X.backend, None
    if X.is_whole and G.is_whole and X.real is None:
        found = at_once(backend, X.whole.stored, G.whole.stored, method)
    if found:
        found = Summed(found.product, *map(np.atleast_1d, found[1:]))
        x, g = X.whole.X, G.whole.X
        squares, plain = np.stack([np.vecdot(x, x), np.vecdot(g, g)]), _plain(backend, x, g)
    else:
        found, squares, plain = with_checks(X, G, method, with_plain=True)
    factor, delta = found.factor(backend, lr, max_change), found.product
    delta *= found.scale[:, None, None]
    angle = _angle(backend, delta, plain)
    delta *= (lr * factor)[:, None, None]
    t = squares.sum(axis=2, keepdims=True)
    lambdas = (as_lambda(R, shift(R, t[i], method), method)[:, 0] for i, R in enumerate((X, G)))
    return LayerUpdate(delta, factor, lr * found.lengths, angle, *lambdas), squares


def at_once(backend: Backend, X: Array, G: Array, method: Method) -> Summed | None:
    """The usual case in one call, if the back end has one and the result can be trusted.

    Single precision is kept only where the product is right to about 1e-6 of its norm.
    """
    if not (shifts := _routine_shifts(*X.shape[1:], G.shape[2], method)):
        return None
    tries_single = method.tries_single and X.shape[1] <= _MOST_ROWS_IN_SINGLE
    for dtype, (low, high), most in _TRIES[not tries_single :]:
        if not (sums := backend.layer_sums(X, G, shifts, dtype)):
            break
        figures = sums.figures[0].tolist() if len(X) == 1 else sums.figures.T  # Floats are quicker.
        lengths, magnification, t_X, t_G, of_A, of_B = figures
        is_sound = (low < t_X) & (t_X < high) & (low < t_G) & (t_G < high) & (magnification < most)
        if is_sound is True or np.all(is_sound):
            scale = norm_ratio(t_X, of_A) * norm_ratio(t_G, of_B)
            return Summed(sums.product, scale, lengths * scale)
    return None


@lru_cache(maxsize=1024)
def _routine_shifts(
    N: int, inputs: int, outputs: int, method: Method
) -> tuple[float, float] | None:
    if N < 2 or not all(is_routine(N, D, method) for D in (inputs, outputs)):
        return None
    assert method.alpha
    return share_of_trace(method.alpha, N, inputs), share_of_trace(method.alpha, N, outputs)


def with_checks(
    X: Stack, G: Stack, method: Method, *, with_plain: bool = False
) -> tuple[Summed, Array, Array]:
    """Also gives ‖r_n‖² for the rows of both, and if asked the plain gradient GᵀX."""
    backend = X.backend
    solutions = [_prepared(R, method) for R in (X, G)]
    rows_of_X, rows_of_G = map(_rows_of, solutions)
    squares = backend.xp.empty((2, *X.shape[:2]))

    def sums(rows: slice) -> list[Array]:
        (x, A, of_A), (g, B, of_B) = rows_of_X(rows), rows_of_G(rows)
        squares[0, :, rows], squares[1, :, rows] = of_A.rr, of_B.rr
        by_row = norms(A) * norms(B), of_A.squares_of_U(), of_B.squares_of_U()
        totals = [values.sum(axis=1, keepdims=True) for values in by_row]
        plain = [_plain(backend, x, g)] if with_plain else []
        return [backend.matmul(B.mT, A), *totals, *plain]

    terms = (G if X.is_whole else X).map_rows(sums)
    totals = next(terms)
    for more in terms:
        for total, term in zip(totals, more, strict=True):
            total += term
    of_X, of_G = (scale[:, 0] for scale in map(Solution.scale_for, solutions, totals[2:4]))
    # The two scales together could overflow, where neither does by itself.
    totals[0] *= of_X[:, None, None]
    found = Summed(totals[0], of_G, totals[1][:, 0] * of_X * of_G)
    return found, squares, totals[-1] if with_plain else None


def require_fit(backend: Backend, update: LayerUpdate, dtype: np.dtype[Any]) -> None:
    """Unless it is truly zero, Δ may neither overflow `dtype` nor sink to its subnormals."""
    peak, limits = backend.to_host(abs(update.delta).max(axis=(1, 2))), np.finfo(dtype)
    is_zero = (peak == 0) & np.isnan(backend.to_host(update.angle))
    if not (is_zero | ((peak >= limits.tiny) & (peak <= limits.max))).all():
        hint = f"change {parameter('lr')}, or scale the inputs"
        raise NumericalError(f"the update is outside the range of {dtype}", hint=hint)


def _plain(backend: Backend, X: Array, G: Array) -> Array:
    return backend.matmul(backend.convert(G, np.float64).mT, backend.convert(X, np.float64))


def _prepared(R: Stack, method: Method) -> Solution:
    with error_context(R.label):
        return prepare(R, method, scale_later=True)


def _rows_of(solution: Solution) -> RowsOf:
    R = solution.S.R
    if R.is_whole:
        P, weights = solution.panel_of_P(R.whole, np.float64)
        return lambda rows: (R.whole.stored[:, rows], P[:, rows], weights.of(rows))

    def from_panel(rows: slice) -> tuple[Array, Array, Weights]:
        panel = Panel(R, rows, slice(0, R.shape[2]))
        with error_context(R.label):
            return panel.X, *solution.panel_of_P(panel, np.float64)

    return from_panel


def _angle(backend: Backend, A: Array, B: Array) -> Array:
    xp, (u, v) = backend.xp, (directions(M.reshape(len(M), -1)) for M in (A, B))
    return xp.degrees(2 * xp.arctan2(norms(u - v), norms(u + v)))  # Exact near zero too.
