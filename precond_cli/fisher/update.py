"""A layer's update, preconditioned on both sides.

With A = rescaled([X, 1]) and B = rescaled(output derivatives), Δ = c · lr · BᵀA, where
c = min(1, max_change / (lr Σ_n ‖a_n‖ ‖b_n‖)). Δ is a sum over the rows, not a mean. So it adds up
over panels of rows, and the two scales can be applied to the sum.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from precond_cli.backends.base import Array, Backend
from precond_cli.errors import NumericalError, error_context, parameter
from precond_cli.fisher.diagnostics import as_lambda
from precond_cli.fisher.inverse import Weights
from precond_cli.fisher.method import Method
from precond_cli.fisher.panels import Solution, prepare
from precond_cli.fisher.refine import directions, norms
from precond_cli.fisher.stack import Panel, Stack

RowsOf = Callable[[slice], tuple[Array, Array, Weights]]  # These rows of R and of P.


class LayerUpdate(NamedTuple):
    """For a stack of layers: Δ is (B, outputs, inputs + 1), and the rest is (B,)."""

    delta: Array
    factor: Array  # c.
    change: Array  # lr Σ ‖a_n‖ ‖b_n‖, before the limit.
    angle: Array  # To the plain gradient, in degrees. NaN where that is zero.
    input_lambda: Array
    gradient_lambda: Array


def with_ones(backend: Backend, X: Array) -> Array:
    return backend.xp.concatenate([X, backend.xp.ones((*X.shape[:-1], 1), X.dtype)], axis=-1)


def layer_update(
    X: Stack, G: Stack, method: Method, lr: float = 1, max_change: float | None = None
) -> tuple[LayerUpdate, Array]:
    """X already has its column of ones. Also gives ‖r_n‖² for the rows of X and of G, stacked.

    `method` rescales. Each stack is whole, or else tall and in panels.
    """
    backend, xp = X.backend, X.backend.xp
    solutions = [_prepared(R, method) for R in (X, G)]
    rows_of_X, rows_of_G = map(_rows_of, solutions)
    squares = xp.empty((2, *X.shape[:2]))

    def sums(rows: slice) -> list[Array]:
        (x, A, of_A), (g, B, of_B) = rows_of_X(rows), rows_of_G(rows)
        squares[0, :, rows], squares[1, :, rows] = of_A.rr, of_B.rr
        by_row = norms(A) * norms(B), of_A.squares_of_U(), of_B.squares_of_U()
        totals = (values.sum(axis=1, keepdims=True) for values in by_row)
        return [backend.matmul(B.mT, A), backend.matmul(g.mT, x), *totals]

    terms = (G if X.is_whole else X).map_rows(sums)
    delta, plain, change, *squares_of_U = totals = next(terms)
    for more in terms:
        for total, term in zip(totals, more, strict=True):
            total += term
    scale_A, scale_B = map(Solution.scale_for, solutions, squares_of_U)
    change = (lr * (change * scale_A * scale_B))[:, 0]
    factor = xp.minimum(1, (max_change or np.inf) / change)
    delta *= scale_A[..., None]
    delta *= scale_B[..., None]
    angle = _angle(backend, delta, plain)
    delta *= (lr * factor)[:, None, None]
    lambdas = (as_lambda(s.S.R, s.S.mu, method)[:, 0] for s in solutions)
    return LayerUpdate(delta, factor, change, angle, *lambdas), squares


def require_fit(backend: Backend, update: LayerUpdate, dtype: np.dtype[Any]) -> None:
    """Unless it is truly zero, Δ may neither overflow `dtype` nor sink to its subnormals."""
    peak, limits = backend.to_host(abs(update.delta).max(axis=(1, 2))), np.finfo(dtype)
    is_zero = (peak == 0) & np.isnan(backend.to_host(update.angle))
    if not (is_zero | ((peak >= limits.tiny) & (peak <= limits.max))).all():
        hint = f"change {parameter('lr')}, or scale the inputs"
        raise NumericalError(f"the update is outside the range of {dtype}", hint=hint)


def _prepared(R: Stack, method: Method) -> Solution:
    with error_context(R.label):
        return prepare(R, method, scale_later=True)


def _rows_of(solution: Solution) -> RowsOf:
    R = solution.S.R
    if R.is_whole:
        P, weights = solution.panel_of_P(R.whole, np.float64)
        return lambda rows: (R.whole.X[:, rows], P[:, rows], weights.of(rows))

    def from_panel(rows: slice) -> tuple[Array, Array, Weights]:
        panel = Panel(R, rows, slice(0, R.shape[2]))
        with error_context(R.label):
            return panel.X, *solution.panel_of_P(panel, np.float64)

    return from_panel


def _angle(backend: Backend, A: Array, B: Array) -> Array:
    xp, (u, v) = backend.xp, (directions(M.reshape(len(M), -1)) for M in (A, B))
    return xp.degrees(2 * xp.arctan2(norms(u - v), norms(u + v)))  # Exact near zero too.
