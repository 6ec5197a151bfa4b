"""Arrays whose values are not stored in C order: in chunks, in Fortran order, or with strides."""

import math
import threading
from abc import abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.formats.storage import boxes
from precond_cli.formats.storage.arrays import Element, RawArray, TypedArray, write_box
from precond_cli.formats.storage.boxes import Box, Shape
from precond_cli.formats.storage.files import Readable, bytes_of, copy
from precond_cli.formats.storage.scratch import scratch

_TILE_BYTES = 16 << 20  # About the most that is fetched at once.
_SHORTEST_RUN = 512  # Elements. Below this, a read costs its system call and not its bytes.
# Waste is the number of elements that are fetched for each one that is wanted.
_TOLERABLE_WASTE = 2
_MOST_WASTE = 256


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
        reaches_the_end = tuple(side.stop for side in wanted[-1]) == self.shape
        if reaches_the_end:
            return False  # The last block is often short, and is read only once a pass.
        fetched = sum(boxes.rounded_volume(self.shape, box, self._grain) for box in wanted)
        used = sum(math.prod(boxes.extents(box)) for box in wanted)
        return fetched > _TOLERABLE_WASTE * used

    def _tile(self, shape: Shape) -> Shape:
        """The shape of the parts in which a box of this shape is fetched."""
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
        # Tall, narrow chunks would go into C order a few bytes at a time. They get Fortran's.
        is_narrow = len(tile) == 2 and tile[1] < min(self.shape[1], _SHORTEST_RUN)
        by_columns = is_narrow and self._grain[0] > _SHORTEST_RUN
        for box in boxes.tiles(self.shape, tile):
            if by_columns:
                write_box(store, 0, self.shape[::-1], box[::-1], self.read_box(box).T)
            else:
                write_box(store, 0, self.shape, box, self.read_box(box))
        return laid_out(store, 0, self.shape, self.element, fortran=by_columns)


class StridedArray(GrainedArray):
    """Values at an offset, with any steps along the axes: in Fortran order, or a tensor's view.

    It works on the axes in stored order, from the largest stride to the smallest, and transposes
    the values back at the end. Strides count elements.
    """

    def __init__(
        self, data: Readable, offset: int, shape: Shape, element: Element, strides: Shape
    ) -> None:
        self._data = data
        self._offset = offset
        self._stored_order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        self._original_order = tuple(np.argsort(self._stored_order).tolist())
        self._strides = [strides[axis] for axis in self._stored_order]
        # A view such as x[:, ::10] cannot be read without waste, so it is allowed more.
        own_waste = max(boxes.span(shape, strides) // math.prod(shape), 1)
        self._allowed_waste = min(_TOLERABLE_WASTE * own_waste, _MOST_WASTE)
        # The grain is the shortest run of stored values that is worth a read.
        stored_shape = tuple(shape[axis] for axis in self._stored_order)
        run = boxes.tile_shape(stored_shape, grain=[1] * len(shape), volume=_SHORTEST_RUN)
        super().__init__(shape, element, grain=tuple(run[axis] for axis in self._original_order))

    def _tile(self, shape: Shape) -> Shape:
        """The more is fetched in vain, the smaller the tile, so that memory stays bounded."""
        bytes_per_value = self._allowed_waste * self.element.stored.itemsize
        volume = _TILE_BYTES * _TOLERABLE_WASTE // bytes_per_value
        return boxes.tile_shape(shape, self._grain, volume)

    def read_box(self, box: Box) -> NDArray[Any]:
        """One read covers the inner axes, gaps and all, for each index on the outer axes."""
        box = tuple(box[axis] for axis in self._stored_order)
        sides = boxes.extents(box)
        strides = self._strides
        itemsize = self.element.stored.itemsize
        outer = self._count_outer_axes(sides)

        corner = sum(side.start * stride for side, stride in zip(box, strides, strict=True))
        starts = np.array(corner)
        for axis in range(outer):
            starts = starts[..., None] + strides[axis] * np.arange(sides[axis])

        run_length = boxes.span(sides[outer:], strides[outer:])
        run_bytes = run_length * itemsize
        runs = np.empty((*starts.shape, run_length), self.element.stored)
        buffer = bytes_of(runs)
        places = range(0, len(buffer), run_bytes)
        for place, start in zip(places, starts.ravel().tolist(), strict=True):
            self._data.read_at(buffer[place : place + run_bytes], self._offset + start * itemsize)

        # A view of the runs that steps over their gaps.
        inner_steps = [stride * itemsize for stride in strides[outer:]]
        values = np.ndarray(sides, runs.dtype, runs, strides=(*runs.strides[:outer], *inner_steps))
        return values.transpose(self._original_order)

    def _count_outer_axes(self, sides: Shape) -> int:
        """The fewest axes to loop over, so that one read of the others is not too wasteful."""
        for outer in range(len(sides)):
            fetched = boxes.span(sides[outer:], self._strides[outer:])
            if fetched <= self._allowed_waste * math.prod(sides[outer:]):
                return outer
        return len(sides)


def laid_out(
    data: Readable, offset: int, shape: Shape, element: Element, *, fortran: bool = False
) -> TypedArray:
    """The array whose values follow one another from `offset`."""
    if not fortran or _is_alike_in_both_orders(shape):
        return RawArray(data, offset, shape, element)
    if not data.seekable:
        size = math.prod(shape) * element.stored.itemsize
        store = scratch(size)
        copy(data, store, size=size, source_offset=offset)
        data, offset = store, 0
    strides = tuple(math.prod(shape[:axis]) for axis in range(len(shape)))
    return StridedArray(data, offset, shape, element, strides)


def _is_alike_in_both_orders(shape: Shape) -> bool:
    long_axes = [length for length in shape if length > 1]
    return 0 in shape or len(long_axes) < 2
