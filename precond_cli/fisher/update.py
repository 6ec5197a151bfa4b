"""A layer's update, preconditioned on both sides.

With A = rescaled([X, 1]) and B = rescaled(output derivatives), Δ = c · lr · BᵀA, where
c = min(1, max_change / (lr Σ_n ‖a_n‖ ‖b_n‖)). Δ is a sum over the rows, not a mean. So it adds up
over panels of rows, and the two scales can be applied to the sum.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from precond_cli.backends.base import Array, Backend
from precond_cli.backends.formulas import row_factor
from precond_cli.errors import NumericalError, error_context, parameter
from precond_cli.fisher.core import shift
from precond_cli.fisher.diagnostics import as_lambda
from precond_cli.fisher.inverse import Weights
from precond_cli.fisher.mend import is_in_range
from precond_cli.fisher.method import Method
from precond_cli.fisher.panels import Solution, prepare
from precond_cli.fisher.refine import directions, norms
from precond_cli.fisher.solve import Unchecked, is_trusted, is_usual, run_unchecked
from precond_cli.fisher.stack import Panel, Stack

# For the estimated error of a whole side, by norm. Δ is then right to about 1e-6 of its own.
_DOUBT_IN_SINGLE = 4e-6
_LONGEST_IN_SINGLE = 1 << 14


class LayerUpdate(NamedTuple):
    """For a stack of layers: Δ is (B, outputs, inputs + 1), and the rest is (B,)."""

    delta: Array
    factor: Array  # c.
    change: Array  # lr Σ ‖a_n‖ ‖b_n‖, before the limit.
    angle: Array  # To the plain gradient, in degrees. NaN where that is zero.
    input_lambda: Array
    gradient_lambda: Array


class RowSquares(NamedTuple):
    """‖r_n‖² for the rows of each side, from which its notices come."""

    of_inputs: Array
    of_gradients: Array


class _SomeRows(NamedTuple):
    """A run of one side's rows."""

    R: Array  # As stored.
    P: Array  # Not yet rescaled.
    weights: Weights


def _with_zero_bias(backend: Backend, update: LayerUpdate) -> LayerUpdate:
    """For a layer without a bias, whose X has no ones."""
    delta = backend.xp.zeros((*update.delta.shape[:2], update.delta.shape[2] + 1))
    delta[..., :-1] = update.delta
    return update._replace(delta=delta)


def with_ones(backend: Backend, X: Array) -> Array:
    return backend.xp.concatenate([X, backend.xp.ones((*X.shape[:-1], 1), X.dtype)], axis=-1)


class Summed(NamedTuple):
    """For a stack of layers, BᵀA = scale · product."""

    product: Array
    scale: Array  # Of shape (B,), as is the next.
    lengths: Array  # Σ ‖a_n‖ ‖b_n‖.
    squares: RowSquares
    plain: Array | None = None  # GᵀX, if it was asked for.

    def factor(self, backend: Backend, lr: float, max_change: float | None) -> Array:
        """c, which keeps the change within `max_change`."""
        limit = max_change or np.inf
        return 1 / backend.xp.maximum(self.lengths * (lr / limit), 1)


def finished_update(
    X: Stack,
    G: Stack,
    method: Method,
    *,
    lr: float,
    max_change: float | None,
    dtype: np.dtype[np.floating],
    has_bias: bool,
) -> tuple[LayerUpdate, RowSquares]:
    """`layer_update`, with Δ as users get it: in `dtype`, and always with a column for the bias."""
    backend = X.backend
    found, squares = layer_update(X, G, method, lr=lr, max_change=max_change)
    _require_representable(backend, found, dtype)
    if not has_bias:
        found = _with_zero_bias(backend, found)
    return found._replace(delta=backend.convert(found.delta, dtype)), squares


def layer_update(
    X: Stack, G: Stack, method: Method, *, lr: float, max_change: float | None = None
) -> tuple[LayerUpdate, RowSquares]:
    """Δ and its figures. If the layer has a bias, X already has its column of ones."""
    backend = X.backend
    summed = sum_layer(X, G, method, with_plain=True)
    assert summed.plain is not None
    factor = summed.factor(backend, lr, max_change)
    delta = summed.product
    delta *= summed.scale[:, None, None]
    angle = _angle(backend, delta, summed.plain)
    delta *= (lr * factor)[:, None, None]
    squares = summed.squares
    found = LayerUpdate(
        delta=delta,
        factor=factor,
        change=lr * summed.lengths,
        angle=angle,
        input_lambda=_lambda_of(X, squares.of_inputs, method),
        gradient_lambda=_lambda_of(G, squares.of_gradients, method),
    )
    return found, squares


def _lambda_of(R: Stack, squares: Array, method: Method) -> Array:
    t = squares.sum(axis=1, keepdims=True)
    return as_lambda(R, shift(R, t, method), method)[:, 0]


def sum_layer(X: Stack, G: Stack, method: Method, *, with_plain: bool = False) -> Summed:
    """`method` rescales. Each stack is whole, or else tall and in panels."""
    summed = _at_once(X, G, method, with_plain=with_plain)
    return summed or _with_checks(X, G, method, with_plain=with_plain)


def _at_once(X: Stack, G: Stack, method: Method, *, with_plain: bool) -> Summed | None:
    """The usual case on the host, if the results of both sides can be trusted."""
    backend = X.backend
    if not (backend.is_host and X.is_whole and G.is_whole):
        return None
    if not (is_usual(X, method) and is_usual(G, method)):
        return None
    is_single = method.tries_single and max(*X.shape[1:], G.shape[2]) <= _LONGEST_IN_SINGLE
    A = _trusted_side(X, method, is_single=is_single)
    if A is None:
        return None
    B = _trusted_side(G, method, is_single=is_single)
    if B is None:
        return None
    product = backend.transposed_product(B.P, A.P)
    lengths = np.vecdot(_row_lengths(A), _row_lengths(B))
    return Summed(
        product=product,
        scale=np.ones(len(product)),
        lengths=lengths,
        squares=RowSquares(of_inputs=A.weights.rr, of_gradients=B.weights.rr),
        plain=_plain(backend, X.whole.stored, G.whole.stored) if with_plain else None,
    )


def _trusted_side(R: Stack, method: Method, *, is_single: bool) -> Unchecked | None:
    if is_single:
        side = run_unchecked(R.in_single(), method, np.float32)
        # A sum over the rows need not have its shortest ones right.
        is_accurate = side.S.error_by_norm(side.weights) <= _DOUBT_IN_SINGLE
        if (is_accurate & is_in_range(side.S, method)).all():
            return side
    side = run_unchecked(R, method, np.float32 if is_single else np.float64)
    return side if is_trusted(side, method).all() else None


def _row_lengths(side: Unchecked) -> Array:
    """‖p_n‖."""
    return row_factor(side.weights.beta, side.scale, side.S.R.N) * np.sqrt(side.weights.yy)


def _with_checks(X: Stack, G: Stack, method: Method, *, with_plain: bool) -> Summed:
    backend = X.backend
    of_X, of_G = _prepared(X, method), _prepared(G, method)
    rows_of_X, rows_of_G = _rows_of(of_X), _rows_of(of_G)
    squares = RowSquares._make(backend.xp.empty((2, *X.shape[:2])))

    def sums(rows: slice) -> dict[str, Array]:
        inputs, gradients = rows_of_X(rows), rows_of_G(rows)
        A, B = inputs.P, gradients.P
        squares.of_inputs[:, rows] = inputs.weights.rr
        squares.of_gradients[:, rows] = gradients.weights.rr
        by_row = {
            "lengths": norms(A) * norms(B),
            "squares of A": inputs.weights.squares_of_U(),
            "squares of B": gradients.weights.squares_of_U(),
        }
        found = {name: values.sum(axis=1, keepdims=True) for name, values in by_row.items()}
        if with_plain:
            found["plain"] = _plain(backend, inputs.R, gradients.R)
        found["product"] = backend.matmul(B.mT, A)
        return found

    side_in_panels = G if X.is_whole else X  # If neither is, all rows are one run.
    terms = side_in_panels.map_rows(sums)
    totals = next(terms)
    for more in terms:
        for name, term in more.items():
            totals[name] += term
    scale_of_A = of_X.scale_for(totals["squares of A"])[:, 0]
    scale_of_B = of_G.scale_for(totals["squares of B"])[:, 0]
    # The two scales together could overflow, where neither does by itself.
    totals["product"] *= scale_of_A[:, None, None]
    return Summed(
        product=totals["product"],
        scale=scale_of_B,
        lengths=totals["lengths"][:, 0] * scale_of_A * scale_of_B,
        squares=squares,
        plain=totals.get("plain"),
    )


def _require_representable(
    backend: Backend, update: LayerUpdate, dtype: np.dtype[np.floating]
) -> None:
    """Unless it is truly zero, Δ may neither overflow `dtype` nor sink to its subnormals."""
    peak = backend.to_host(abs(update.delta).max(axis=(1, 2)))
    limits = np.finfo(dtype)
    is_zero = (peak == 0) & np.isnan(backend.to_host(update.angle))
    if not (is_zero | ((peak >= limits.tiny) & (peak <= limits.max))).all():
        hint = f"change {parameter('lr')}, or scale the inputs"
        raise NumericalError(f"the update is outside the range of {dtype}", hint=hint)


def _plain(backend: Backend, X: Array, G: Array) -> Array:
    return backend.transposed_product(
        backend.convert(G, np.float64), backend.convert(X, np.float64)
    )


def _prepared(R: Stack, method: Method) -> Solution:
    with error_context(R.label):
        return prepare(R, method, scale_later=True)


def _rows_of(solution: Solution) -> Callable[[slice], _SomeRows]:
    R = solution.S.R
    if R.is_whole:
        P, weights = solution.panel_of_P(R.whole, np.float64)
        return lambda rows: _SomeRows(R.whole.stored[:, rows], P[:, rows], weights.of(rows))

    def from_panel(rows: slice) -> _SomeRows:
        panel = Panel(R, rows, slice(0, R.shape[2]))
        with error_context(R.label):
            values = panel.X
            P, weights = solution.panel_of_P(panel, np.float64)
        return _SomeRows(values, P, weights)

    return from_panel


def _angle(backend: Backend, A: Array, B: Array) -> Array:
    """Between each matrix of A and that of B, in degrees."""
    a, b = A.reshape(len(A), -1), B.reshape(len(B), -1)
    if not backend.is_host:
        return _careful_angle(backend, a, b)
    # The cosine takes three passes and not fourteen, and is usually as good.
    lengths = np.stack([norms(a), norms(b)])
    cosine = np.vecdot(a, b) / lengths.prod(axis=0)
    angle = np.degrees(np.arccos(cosine))
    is_exact = ((lengths > 1e-100) & (lengths < 1e100)).all(axis=0) & (abs(cosine) < 0.9999)
    if not is_exact.all():
        angle[~is_exact] = _careful_angle(backend, a[~is_exact], b[~is_exact])
    return angle


def _careful_angle(backend: Backend, a: Array, b: Array) -> Array:
    """Exact near zero too, and for rows too small or too large to be squared."""
    u, v = directions(a), directions(b)
    return backend.xp.degrees(2 * backend.xp.arctan2(norms(u - v), norms(u + v)))
