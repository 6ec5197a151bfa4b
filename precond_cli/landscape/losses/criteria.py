"""How a network's outputs z are judged against y. Arrays have the axes (points, rows, outputs)."""

from typing import NamedTuple

import numpy as np

from precond_cli.errors import InputError
from precond_cli.landscape.arithmetic.floats import Array

_LEAST_LOG = -300  # A probability that underflowed to zero would fake a critical point.


class Fit(NamedTuple):
    errors: Array  # (points, rows)
    slopes: Array  # Of each row's error, by z.
    chances: Array | None = None  # Of the classes.


class SquaredError:
    name = "squared error"

    def target_width(self, outputs: int) -> int:
        return outputs

    def targets(self, y: Array, outputs: int) -> Array:
        return y

    def fit(self, z: Array, targets: Array) -> Fit:
        misses = z - targets
        return Fit((misses**2).sum(axis=2), 2 * misses)

    def curvature(self, fit: Fit, dz: Array) -> tuple[Array, Array]:
        """(v, c) such that Σ c·v·vᵀ over the outputs is this criterion's term of the Hessian."""
        return dz, np.full(dz.shape[:3], 2.0)


class CrossEntropy(SquaredError):
    """The outputs are the classes' logits. A lone output is that of class 1 against class 0."""

    name = "cross-entropy"

    def target_width(self, outputs: int) -> int:
        return 1

    def targets(self, y: Array, outputs: int) -> Array:
        classes = np.arange(max(2, outputs))
        if len(strange := np.setdiff1d(y, classes)):
            cause = f"with cross-entropy, y holds class numbers from 0 to {classes[-1]}"
            raise InputError(f"{cause}, not {strange[0]:g}")
        return np.where(y == classes, 1.0, 0.0)

    def fit(self, z: Array, targets: Array) -> Fit:
        outputs = z.shape[2]
        logits = z if outputs > 1 else np.concatenate([np.zeros_like(z), z], axis=2)
        # Measured from the right class, so that a small error keeps its digits.
        logits = logits - (logits * targets).sum(axis=2, keepdims=True)
        errors = np.logaddexp.reduce(logits, axis=2, keepdims=True)
        chances = np.exp(np.maximum(logits - errors, _LEAST_LOG))
        wrong = chances * (1 - targets)
        slopes = wrong - targets * wrong.sum(axis=2, keepdims=True)
        return Fit(errors[..., 0], slopes[..., -outputs:], chances)

    def curvature(self, fit: Fit, dz: Array) -> tuple[Array, Array]:
        assert fit.chances is not None
        if dz.shape[2] == 1:
            return dz, fit.chances.prod(axis=2, keepdims=True)
        return dz - fit.chances[:, :, None] @ dz, fit.chances


CRITERIA = {"squared": SquaredError(), "cross-entropy": CrossEntropy()}
