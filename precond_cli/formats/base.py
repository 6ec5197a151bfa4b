"""What every format provides.

An array of any shape is read and written as a table: its last axis gives the columns, and all
its other axes, in C order, give the rows. A 1-D array is one row, and a 0-D array one cell.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Setting = bool | int | float | str


def table_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


class StoredArray(ABC):
    """A real array in a file or a stream, whose values are read on demand."""

    path: str  # The file as the user named it; "-" is standard input.
    name: str | None  # None for the only array of a format without names.
    shape: tuple[int, ...]
    stored_type: str  # As reports show it: "float32", "bfloat16", "int64".
    dtype: np.dtype[Any]  # float32 if that holds every stored value exactly, else float64.
    rounding: float  # The stored type's unit roundoff: 2**-24 for float32, 0 for integers.
    seekable: bool  # False in a pipe: read whole rows, in order, before asking for the next array.

    @property
    def label(self) -> str:
        return self.path if self.name is None else f"{self.path}:{self.name}"

    @abstractmethod
    def read_into(self, out: NDArray[Any], row: int, column: int = 0) -> None:
        """Fill `out` (2-D, C order, of `dtype`) from this corner. Thread-safe if `seekable`."""

    def read(self) -> NDArray[Any]:
        out = np.empty(table_shape(self.shape), self.dtype)
        self.read_into(out, 0)
        return out.reshape(self.shape)


class ArraySink(ABC):
    """An array of an output, written in blocks."""

    seekable: bool  # If False, write whole rows, in order.

    @abstractmethod
    def write(self, block: NDArray[Any], row: int, column: int = 0) -> None:
        """Write `block` (2-D, C order, of the sink's dtype) at this corner.

        Thread-safe if `seekable`. The caller may reuse `block` as soon as this returns.
        """

    @abstractmethod
    def finish(self) -> None:
        """Every cell has been written."""


class Output(ABC):
    """A file of results. Formats that hold only P drop the other fields and the settings."""

    is_container: bool

    @abstractmethod
    def create(
        self,
        group: str | None,
        field: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        *,
        in_order: bool = True,
    ) -> ArraySink:
        """Begin the array `group/field`. Without `in_order`, the sink is always seekable."""

    @abstractmethod
    def record_settings(self, settings: Mapping[str, Setting]) -> None:
        """Store the settings that apply to the whole file."""

    def put(self, group: str | None, field: str, values: NDArray[Any]) -> None:
        sink = self.create(group, field, values.shape, values.dtype)
        sink.write(np.ascontiguousarray(values).reshape(table_shape(values.shape)), 0)
        sink.finish()
