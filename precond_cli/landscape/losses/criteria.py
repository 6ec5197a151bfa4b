"""How a network's outputs z are judged against y. Arrays have the axes (points, rows, outputs)."""

from typing import NamedTuple

import numpy as np

from precond_cli.errors import InputError
from precond_cli.landscape.arithmetic.floats import FloatArray

_LEAST_LOG = -300  # A probability that underflowed to zero would fake a critical point.


class RowErrors(NamedTuple):
    errors: FloatArray  # (points, rows)
    slopes: FloatArray  # Of each row's error, by z.
    chances: FloatArray | None = None  # Of the classes.


class SquaredError:
    name = "squared error"

    def target_width(self, outputs: int) -> int:
        return outputs

    def targets(self, y: FloatArray, outputs: int) -> FloatArray:
        return y

    def judge(self, z: FloatArray, targets: FloatArray) -> RowErrors:
        misses = z - targets
        return RowErrors(errors=(misses**2).sum(axis=2), slopes=2 * misses)

    def curvature(self, judged: RowErrors, dz: FloatArray) -> tuple[FloatArray, FloatArray]:
        """(v, c) such that Σ c·v·vᵀ over the outputs is this criterion's term of the Hessian.

        `dz` holds the derivatives of z by the weights, along a further axis.
        """
        return dz, np.full(judged.slopes.shape, 2.0)


class CrossEntropy(SquaredError):
    """The outputs are the classes' logits. A lone output is that of class 1 against class 0."""

    name = "cross-entropy"

    def target_width(self, outputs: int) -> int:
        return 1

    def targets(self, y: FloatArray, outputs: int) -> FloatArray:
        """Each class number as a row of zeros with a single 1."""
        classes = np.arange(max(2, outputs))
        strange = np.setdiff1d(y, classes)
        if len(strange):
            cause = f"with cross-entropy, y holds class numbers from 0 to {classes[-1]}"
            raise InputError(f"{cause}, not {strange[0]:g}")
        return np.where(y == classes, 1.0, 0.0)

    def judge(self, z: FloatArray, targets: FloatArray) -> RowErrors:
        outputs = z.shape[2]
        logits = z if outputs > 1 else np.concatenate([np.zeros_like(z), z], axis=2)
        # Measured from the right class, so that a small error keeps its digits.
        logits = logits - (logits * targets).sum(axis=2, keepdims=True)
        errors = np.logaddexp.reduce(logits, axis=2, keepdims=True)
        chances = np.exp(np.maximum(logits - errors, _LEAST_LOG))
        # The slope is chances − targets. For the right class, that is minus the others' sum.
        wrong = chances * (1 - targets)
        slopes = wrong - targets * wrong.sum(axis=2, keepdims=True)
        return RowErrors(errors=errors[..., 0], slopes=slopes[..., -outputs:], chances=chances)

    def curvature(self, judged: RowErrors, dz: FloatArray) -> tuple[FloatArray, FloatArray]:
        chances = judged.chances
        assert chances is not None
        if dz.shape[2] == 1:  # p·(1 − p)
            return dz, chances.prod(axis=2, keepdims=True)
        return dz - chances[:, :, None] @ dz, chances  # The covariance of dz over the classes.


CRITERIA = {"squared": SquaredError(), "cross-entropy": CrossEntropy()}
