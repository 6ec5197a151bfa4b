"""A loss, as the search and gradient descent see it."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.landscape.arithmetic.floats import FloatArray
from precond_cli.landscape.losses.equations import System

RowSelection = NDArray[np.integer[Any]] | slice  # Some rows of the data, as an index.
ALL_ROWS = slice(None)


class Loss(ABC):
    """A function of named variables; with data, the mean of one over the rows."""

    text: str
    variables: tuple[str, ...]
    rows: int  # 0 without data.
    notes: tuple[str, ...] = ()
    never_negative = False
    has_edges = False  # A root ends its domain, and the loss may be lowest there.

    @abstractmethod
    def values(self, points: FloatArray) -> FloatArray:
        """(points, variables) to (points,). NaN where undefined."""

    def value_at(self, point: FloatArray) -> float:
        return float(self.values(point[None])[0])

    @abstractmethod
    def value_and_gradient(
        self, point: FloatArray, rows: RowSelection = ALL_ROWS
    ) -> tuple[float, FloatArray]:
        """At one point, over these rows of the data."""

    @abstractmethod
    def on_rows(self, rows: RowSelection) -> "Loss":
        """The same loss over a part of the data."""

    @property
    @abstractmethod
    def slopes(self) -> System:
        """The gradient, whose Jacobian is the Hessian."""

    @property
    def stationary(self) -> System:
        """Equations whose solutions are the critical points."""
        return self.slopes

    def gradient_and_hessian(self, point: FloatArray) -> tuple[FloatArray, FloatArray]:
        gradients, hessians = self.slopes.linearize(point[None])
        return gradients[0], hessians[0]

    def is_smooth_at(self, point: FloatArray) -> bool:
        return True

    def underflows_at(self, point: FloatArray) -> bool:
        """Whether the equations may look solved only because floats cannot hold them."""
        return False

    def random_point(self, rng: np.random.Generator) -> FloatArray:
        return rng.normal(size=len(self.variables))
