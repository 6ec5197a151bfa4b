"""Programs over NumPy arrays. The axes of a value are (points, data rows)."""

import math
import sys
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.landscape.arithmetic.graph import Program
from precond_cli.landscape.arithmetic.primitives import PRIMITIVES

FloatArray = NDArray[np.float64]
Mask = NDArray[np.bool_]
EPSILON = sys.float_info.epsilon
_CELLS_AT_ONCE = 2**15


def to_float(value: Fraction) -> float:
    try:
        return value.numerator / value.denominator
    except OverflowError:
        return math.inf if value > 0 else -math.inf


class Floats:
    """The algebra of NumPy arrays. `columns` are the data."""

    def __init__(self, columns: Sequence[FloatArray]) -> None:
        self._columns = columns

    def constant(self, value: Fraction) -> Any:
        return to_float(value)

    def column(self, index: int) -> Any:
        return self._columns[index]

    def add(self, a: Any, b: Any) -> Any:
        return a + b

    def multiply(self, a: Any, b: Any) -> Any:
        return a * b

    def pi(self) -> Any:
        return math.pi

    def power(self, a: Any, exponent: Fraction) -> Any:
        return np.square(a) if exponent == 2 else np.power(a, to_float(exponent))

    def apply(self, function: str, a: Any) -> Any:
        return PRIMITIVES[function].numpy(a)

    def mean(self, a: Any) -> Any:
        return a.mean(axis=-1, keepdims=True)


def row_count(columns: Sequence[FloatArray]) -> int:
    return len(columns[0]) if columns else 1


def batches(points: int, cells_each: int) -> Iterator[slice]:
    """Runs of points small enough to stay in the cache."""
    length = max(1, _CELLS_AT_ONCE // cells_each)
    return (slice(start, start + length) for start in range(0, points, length))


def as_variables(points: FloatArray) -> list[FloatArray]:
    """One array (points, 1) for each variable. The last axis broadcasts over the data's rows."""
    return list(points.T[:, :, None])


def evaluate(
    program: Program, points: FloatArray, columns: Sequence[FloatArray] = ()
) -> FloatArray:
    """The outputs at each point: (points, variables) to (points, outputs). NaN where undefined."""
    result = np.empty((len(points), len(program.outputs)))
    algebra = Floats(columns)
    with np.errstate(all="ignore"):
        for part in batches(len(points), row_count(columns)):
            values = program.run(algebra, as_variables(points[part]))
            for i in program.distinct:
                result[part, i : i + 1] = values[i]
    return result.take(program.sources, axis=1)
