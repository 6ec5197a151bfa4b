"""A layer's update, preconditioned on both sides.

With A = rescaled([X, 1]) and B = rescaled(output derivatives), Δ = c · lr · BᵀA, where
c = min(1, max_change / (lr Σ_n ‖a_n‖ ‖b_n‖)). Δ is a sum over the rows, not a mean.
"""

from dataclasses import dataclass

import numpy as np

from precond_cli.backends.base import Array, Backend
from precond_cli.fisher.refine import dots, norms
from precond_cli.fisher.settings import Settings
from precond_cli.fisher.solver import Solution
from precond_cli.fisher.stack import Stack


@dataclass(frozen=True)
class Update:
    """For a stack of layers: Δ is (B, outputs, inputs + 1), and the rest is (B,)."""

    delta: Array
    factor: Array  # c.
    change: Array  # lr Σ ‖a_n‖ ‖b_n‖, before the limit.
    input_lambda: Array
    gradient_lambda: Array


def with_ones(backend: Backend, X: Array) -> Array:
    return backend.xp.concatenate([X, backend.xp.ones((*X.shape[:-1], 1), X.dtype)], axis=-1)


def layer_update(
    inputs: Stack, gradients: Stack, alpha: float, lr: float = 1, max_change: float | None = None
) -> Update:
    """Both stacks are whole, and the inputs already have their column of ones."""
    backend, settings = inputs.backend, Settings(alpha, rescale=True)
    solutions = Solution(inputs, settings), Solution(gradients, settings)
    A, B = (solution.panel(solution.R.whole, np.float64) for solution in solutions)
    change = lr * (norms(A) * norms(B)).sum(axis=1)
    factor = backend.xp.minimum(1, (max_change or np.inf) / change)
    delta = backend.matmul(B.mT, A)
    delta *= (lr * factor)[:, None, None]
    return Update(delta, factor, change, *(s.diagnostics(np.float64).lam for s in solutions))


def angle_to_gradient(delta: Array, inputs: Stack, gradients: Stack) -> Array:
    """In degrees, for each layer. NaN where the plain gradient is zero."""
    xp = inputs.backend.xp
    plain = inputs.backend.matmul(gradients.whole.X.mT, inputs.whole.X)
    u, v = (M.reshape(len(M), -1) for M in (delta, plain))
    u, v = u / dots(u, u) ** 0.5, v / dots(v, v) ** 0.5
    return xp.degrees(2 * xp.arctan2(norms(u - v), norms(u + v)))  # Exact near zero too.
