"""The types and layouts in which values lie in storage. Every reader hands out one of these."""

import math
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
from precond_cli.formats.storage.files import PIECE, Readable, Writable, bytes_of, copy, scratch

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_OTHER_KINDS = {"c": "complex", "S": "text, not numeric", "U": "text, not numeric"}


class Element(NamedTuple):
    name: str
    stored: np.dtype[Any]
    dtype: np.dtype[Any]
    rounding: float
    step: float

    def widen(self, stored: NDArray[Any], out: NDArray[Any]) -> None:
        if self == BFLOAT16:  # It is the upper half of a float32.
            np.left_shift(stored, 16, out=out.view(np.uint32), dtype=np.uint32)
        else:
            with np.errstate(all="ignore"):  # NaNs are reported later, with their position.
                np.copyto(out, stored, casting="unsafe")


BFLOAT16 = Element("bfloat16", np.dtype("<u2"), _FLOAT32, 2.0**-8, 2.0**-133)


@cache
def element_of(stored: np.dtype[Any]) -> Element:
    # NumPy and h5py save the types of ml_dtypes as raw bytes.
    if stored.name == "bfloat16" or stored == np.dtype("V2"):
        return BFLOAT16
    if stored == np.dtype("V1"):
        raise eight_bit_floats()
    if stored.kind not in "biuf":
        raise UnusableArray(_OTHER_KINDS.get(stored.kind, "not numeric"))
    dtype = _FLOAT32 if np.can_cast(stored, _FLOAT32) else _FLOAT64
    rounding = max(float(np.finfo(stored).eps) / 2, 2.0**-53) if stored.kind == "f" else 0.0
    step = float(np.finfo(stored).smallest_subnormal) if stored.kind == "f" else 1.0
    return Element(stored.name, stored, dtype, rounding, step)


def element_in_memory(array: StoredArray) -> Element:
    """Of a copy of the values that were read from this array."""
    return Element(array.stored_type, array.dtype, array.dtype, array.rounding, array.step)


def eight_bit_floats() -> UnusableArray:
    kind = "of 8-bit floats or raw bytes, whose encoding the file does not state"
    return UnusableArray(kind, hint="save it as float32")


_TILE_BYTES = 16 << 20
_SHORTEST_RUN = 512  # Elements. Below this, a read costs its system call and not its bytes.
_TOLERABLE_WASTE = 2
_MOST_WASTE = 256


class TypedArray(StoredArray):
    """`path` and `name` are filled in by `open_arrays`."""

    path = ""
    name: str | None = None
    seekable = True

    def __init__(self, shape: Shape, element: Element) -> None:
        self.shape, self.element = shape, element
        self.stored_type = element.name
        self.dtype = element.dtype
        self.rounding = element.rounding
        self.step = element.step

    def read_into(self, out: NDArray[Any], row: int, column: int = 0) -> None:
        rows, columns = range(row, row + out.shape[0]), range(column, column + out.shape[1])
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
    def fill(self, out: NDArray[Any], rows: range, columns: range) -> None: ...


class UnreadableArray(TypedArray):
    """Its fault counts only if it is wanted."""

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
        self._values, self._decoding = cache(decode), threading.Lock()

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
        width = table_shape(self.shape)[1]
        if len(columns) == width:
            self._read_run(out.reshape(-1), rows.start * width)
        else:
            for line, row in zip(out, rows, strict=True):
                self._read_run(line, row * width + columns.start)

    def _read_run(self, out: NDArray[Any], first: int) -> None:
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


class GrainedArray(TypedArray):
    """Values that can only be fetched a grain at a time, such as a compressed chunk.

    Blocks that use most of the grains they touch are read directly. For any other, the whole
    array is first copied to a temporary file in C order, so that no grain is fetched over and over.
    """

    def __init__(self, shape: Shape, element: Element, grain: Shape) -> None:
        super().__init__(shape, element)
        self._grain = grain
        self._copy: TypedArray | None = None
        self._copying = threading.Lock()

    @abstractmethod
    def read_box(self, box: Box) -> NDArray[Any]:
        """The stored values in the box, in any memory order."""

    def fill(self, out: NDArray[Any], rows: range, columns: range) -> None:
        wanted = list(boxes.table_boxes(self.shape, rows, columns))
        with self._copying:
            if not self._copy and self._is_wasteful(wanted):
                self._copy = self._copied()
        if self._copy:
            self._copy.fill(out, rows, columns)
            return
        rest = out.reshape(-1)
        for box in wanted:
            sides = boxes.extents(box)
            part, rest = np.split(rest, [math.prod(sides)])
            self._read_in_tiles(box, part.reshape(sides))

    def _is_wasteful(self, wanted: list[Box]) -> bool:
        if tuple(side.stop for side in wanted[-1]) == self.shape:
            return False  # The last block is often short, and is read only once a pass.
        fetched = sum(boxes.rounded_volume(self.shape, box, self._grain) for box in wanted)
        return fetched > _TOLERABLE_WASTE * sum(math.prod(boxes.extents(box)) for box in wanted)

    def _tile(self, shape: Shape) -> Shape:
        return boxes.tile_shape(shape, self._grain, _TILE_BYTES // self.element.stored.itemsize)

    def _read_in_tiles(self, box: Box, out: NDArray[Any]) -> None:
        for tile in boxes.tiles(out.shape, self._tile(out.shape)):
            shifted = tuple(
                slice(outer.start + side.start, outer.start + side.stop)
                for outer, side in zip(box, tile, strict=True)
            )
            self.element.widen(self.read_box(shifted), out[tile])

    def _copied(self) -> TypedArray:
        store = scratch(math.prod(self.shape) * self.element.stored.itemsize)
        tile = self._tile(self.shape)
        # Chunks that are single columns would go into C order a few bytes at a time.
        is_narrow = len(tile) == 2 and tile[1] < min(self.shape[1], _SHORTEST_RUN)
        by_columns = is_narrow and self._grain[0] > _SHORTEST_RUN
        for box in boxes.tiles(self.shape, tile):
            if by_columns:
                write_box(store, 0, self.shape[::-1], box[::-1], self.read_box(box).T)
            else:
                write_box(store, 0, self.shape, box, self.read_box(box))
        return laid_out(store, 0, self.shape, self.element, fortran=by_columns)


class StridedArray(GrainedArray):
    """Values at an offset, with any steps along the axes: in Fortran order, or a tensor's view."""

    def __init__(
        self, data: Readable, offset: int, shape: Shape, element: Element, strides: Shape
    ) -> None:
        self._data, self._offset = data, offset
        self._order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        self._back = tuple(np.argsort(self._order).tolist())
        self._strides = [strides[axis] for axis in self._order]
        # How many elements one read may take for each that it wants.
        gaps = boxes.span(shape, strides) // math.prod(shape)
        self._waste = min(_TOLERABLE_WASTE * max(gaps, 1), _MOST_WASTE)
        stored_shape = tuple(shape[axis] for axis in self._order)
        run = boxes.tile_shape(stored_shape, [1] * len(shape), _SHORTEST_RUN)
        super().__init__(shape, element, grain=tuple(run[at] for at in self._back))

    def _tile(self, shape: Shape) -> Shape:
        volume = _TILE_BYTES * _TOLERABLE_WASTE // (self._waste * self.element.stored.itemsize)
        return boxes.tile_shape(shape, self._grain, volume)

    def read_box(self, box: Box) -> NDArray[Any]:
        box, strides = tuple(box[axis] for axis in self._order), self._strides
        sides, size = boxes.extents(box), self.element.stored.itemsize
        inner = next(  # The first of the axes that one read covers.
            k
            for k in range(len(sides) + 1)
            if boxes.span(sides[k:], strides[k:]) <= self._waste * math.prod(sides[k:])
        )
        starts = np.array(sum(side.start * s for side, s in zip(box, strides, strict=True)))
        for length, stride in zip(sides[:inner], strides, strict=False):
            starts = starts[..., None] + stride * np.arange(length)
        length = boxes.span(sides[inner:], strides[inner:])
        runs = np.empty((*starts.shape, length), self.element.stored)
        buffer, each = bytes_of(runs), length * size
        for done, start in zip(range(0, len(buffer), each), starts.ravel().tolist(), strict=True):
            self._data.read_at(buffer[done : done + each], self._offset + start * size)
        steps = (*runs.strides[:-1], *(stride * size for stride in strides[inner:]))
        return np.ndarray(sides, runs.dtype, runs, strides=steps).transpose(self._back)


def laid_out(
    data: Readable, offset: int, shape: Shape, element: Element, *, fortran: bool = False
) -> TypedArray:
    """The array whose values follow one another from `offset`."""
    if not fortran or 0 in shape or sum(length > 1 for length in shape) < 2:
        return RawArray(data, offset, shape, element)
    if not data.seekable:
        size = math.prod(shape) * element.stored.itemsize
        copy(data, offset, size, store := scratch(size))
        data, offset = store, 0
    strides = tuple(math.prod(shape[:axis]) for axis in range(len(shape)))
    return StridedArray(data, offset, shape, element, strides)


def write_box(target: Writable, offset: int, shape: Shape, box: Box, values: NDArray[Any]) -> None:
    """Write part of the C-order array of this shape that begins at `offset`."""
    length, starts = boxes.runs(shape, box)
    data, size = bytes_of(np.ascontiguousarray(values)), length * values.itemsize
    for done, start in zip(range(0, len(data), size), starts, strict=True):
        target.write_at(data[done : done + size], offset + start * values.itemsize)
