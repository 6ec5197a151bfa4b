"""The types of stored values, and the arrays that readers hand out. `grains` has more of them."""

import threading
from abc import abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import PrecondError, error_context
from precond_cli.formats.base import StoredArray, UnusableArray, table_shape
from precond_cli.formats.storage import boxes
from precond_cli.formats.storage.boxes import Box, Shape
from precond_cli.formats.storage.files import PIECE, Readable, Writable, bytes_of

_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)
_OTHER_KINDS = {"c": "complex", "S": "text, not numeric", "U": "text, not numeric"}


class Element(NamedTuple):
    """A type of stored value. `StoredArray` defines `rounding` and `step`."""

    name: str
    stored: np.dtype[Any]  # In the file.
    dtype: np.dtype[Any]  # Once it is read.
    rounding: float
    step: float

    def widen(self, stored: NDArray[Any], out: NDArray[Any]) -> None:
        """Convert stored values to `dtype`."""
        if self == BFLOAT16:  # It is the upper half of a float32.
            np.left_shift(stored, 16, out=out.view(np.uint32), dtype=np.uint32)
        else:
            with np.errstate(all="ignore"):  # NaNs are reported later, with their position.
                np.copyto(out, stored, casting="unsafe")


BFLOAT16 = Element("bfloat16", np.dtype("<u2"), _FLOAT32, rounding=2.0**-8, step=2.0**-133)


@cache
def element_of(stored: np.dtype[Any]) -> Element:
    # NumPy and h5py save the types of ml_dtypes as raw bytes.
    if stored.name == "bfloat16" or stored == np.dtype("V2"):
        return BFLOAT16
    if stored == np.dtype("V1"):
        raise eight_bit_floats()
    if stored.kind not in "biuf":  # Booleans, signed and unsigned integers, and floats.
        raise UnusableArray(_OTHER_KINDS.get(stored.kind, "not numeric"))
    dtype = _FLOAT32 if np.can_cast(stored, _FLOAT32) else _FLOAT64
    if stored.kind != "f":
        return Element(stored.name, stored, dtype, rounding=0.0, step=1.0)
    limits = np.finfo(stored)
    rounding = max(float(limits.eps) / 2, 2.0**-53)  # A long double is read as float64.
    return Element(stored.name, stored, dtype, rounding, step=float(limits.smallest_subnormal))


def element_in_memory(array: StoredArray) -> Element:
    """The element for a copy of this array's values, which keeps the precision they had."""
    return Element(array.stored_type, array.dtype, array.dtype, array.rounding, array.step)


def eight_bit_floats() -> UnusableArray:
    kind = "of 8-bit floats or raw bytes, whose encoding the file does not state"
    return UnusableArray(kind, hint="save it as float32")


class TypedArray(StoredArray):
    """An array of one `Element`. `Selection` fills in its `path` and `name`."""

    path = ""
    name: str | None = None
    seekable = True

    def __init__(self, shape: Shape, element: Element) -> None:
        self.shape = shape
        self.element = element
        self.stored_type = element.name
        self.dtype = element.dtype
        self.rounding = element.rounding
        self.step = element.step

    def read_into(self, out: NDArray[Any], row: int, column: int = 0) -> None:
        rows = range(row, row + out.shape[0])
        columns = range(column, column + out.shape[1])
        height, width = table_shape(self.shape)
        # A read past the end would silently give the next array's bytes.
        if min(row, column) < 0 or rows.stop > height or columns.stop > width:
            raise IndexError(f"{rows} and {columns} lie outside {self.label}")
        if out.dtype != self.dtype or not out.flags.c_contiguous:
            raise TypeError(f"{self.label} is read into C-order {self.dtype}")
        if out.size:
            with error_context(self.label):
                self.fill(out, rows, columns)

    @abstractmethod
    def fill(self, out: NDArray[Any], rows: range, columns: range) -> None:
        """Read this part of the table, which `read_into` has checked, and which is not empty."""


class UnreadableArray(TypedArray):
    """It can be listed and passed over. Its fault is raised only if its values are wanted."""

    def __init__(self, shape: Shape, element: Element, fault: PrecondError) -> None:
        super().__init__(shape, element)
        self.fault = fault

    def fill(self, out: NDArray[Any], rows: range, columns: range) -> None:
        assert self.fault
        raise self.fault


class MemoryArray(TypedArray):
    """Values that have to be decoded all at once, which waits until they are wanted."""

    def __init__(self, shape: Shape, element: Element, decode: Callable[[], NDArray[Any]]) -> None:
        super().__init__(shape, element)
        self._values = cache(decode)
        self._decoding = threading.Lock()

    @staticmethod
    def of(values: NDArray[Any], element: Element) -> "MemoryArray":
        return MemoryArray(values.shape, element, lambda: values)

    def fill(self, out: NDArray[Any], rows: range, columns: range) -> None:
        with self._decoding:
            table = self._values().reshape(table_shape(self.shape))
        self.element.widen(table[rows.start : rows.stop, columns.start : columns.stop], out)


class RawArray(TypedArray):
    """Values in C order at an offset: the fast path, straight into the caller's memory."""

    def __init__(self, data: Readable, offset: int, shape: Shape, element: Element) -> None:
        super().__init__(shape, element)
        self._data = data
        self._offset = offset
        self.seekable = data.seekable

    def fill(self, out: NDArray[Any], rows: range, columns: range) -> None:
        _, width = table_shape(self.shape)
        if len(columns) == width:
            self._read_run(out.reshape(-1), rows.start * width)
        else:
            for line, row in zip(out, rows, strict=True):
                self._read_run(line, row * width + columns.start)

    def _read_run(self, out: NDArray[Any], first: int) -> None:
        """Fill the 1-D `out` with consecutive values, from the one at this flat index."""
        stored = self.element.stored
        offset = self._offset + first * stored.itemsize
        if stored == self.dtype:
            self._data.read_at(bytes_of(out), offset)
            return
        step = PIECE // stored.itemsize
        buffer = np.empty(min(step, len(out)), stored)
        for start in range(0, len(out), step):
            piece = buffer[: len(out) - start]
            self._data.read_at(bytes_of(piece), offset + start * stored.itemsize)
            self.element.widen(piece, out[start : start + step])


def write_box(target: Writable, offset: int, shape: Shape, box: Box, values: NDArray[Any]) -> None:
    """Write part of the C-order array of this shape that begins at `offset`."""
    run_length, starts = boxes.runs(shape, box)
    run_bytes = run_length * values.itemsize
    data = bytes_of(np.ascontiguousarray(values))
    for done, start in zip(range(0, len(data), run_bytes), starts, strict=True):
        target.write_at(data[done : done + run_bytes], offset + start * values.itemsize)
