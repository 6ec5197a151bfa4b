"""Boxes: a range on each axis of an array."""

import itertools
import math
from collections.abc import Iterator, Sequence

Shape = tuple[int, ...]
Box = tuple[slice, ...]


def extents(box: Box) -> Shape:
    return tuple(side.stop - side.start for side in box)


def c_strides(shape: Shape) -> list[int]:
    """The strides, in elements, of an array in C order."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first of a strided array to its last."""
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def table_boxes(shape: Shape, rows: range, columns: range) -> Iterator[Box]:
    """The few boxes that make up a block of the array's table, in order."""
    for leading in _row_boxes(shape[:-1], rows.start, rows.stop):
        yield (*leading, slice(columns.start, columns.stop))


def _row_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The boxes that cover the flat indices from `start` to `stop` of an array of this shape."""
    if not shape:
        yield ()
        return
    inner_shape = shape[1:]
    inner_size = math.prod(inner_shape)  # Of a slab: all that has one index on the first axis.
    while start < stop:
        index, within = divmod(start, inner_size)
        whole_slabs = (stop - start) // inner_size
        if within == 0 and whole_slabs > 0:
            whole_sides = [slice(0, length) for length in inner_shape]
            yield (slice(index, index + whole_slabs), *whole_sides)
            start += whole_slabs * inner_size
        else:
            taken = min(inner_size - within, stop - start)
            for box in _row_boxes(inner_shape, within, within + taken):
                yield (slice(index, index + 1), *box)
            start += taken


def runs(shape: Shape, box: Box) -> tuple[int, Iterator[int]]:
    """In a C-order array, a box is runs of consecutive elements: their length, and their starts."""
    sides = extents(box)
    # A run goes along the last axis that the box doesn't cover whole, and all the axes after it.
    axis = len(shape) - 1
    while axis > 0 and sides[axis] == shape[axis]:
        axis -= 1
    strides = c_strides(shape)
    outer_offsets = [
        range(side.start * stride, side.stop * stride, stride)
        for side, stride in zip(box[:axis], strides, strict=False)
    ]
    first = box[axis].start * strides[axis]
    starts = (first + sum(offsets) for offsets in itertools.product(*outer_offsets))
    return sides[axis] * strides[axis], starts


def rounded_volume(shape: Shape, box: Box, grain: Sequence[int]) -> int:
    """The size of the box once it is widened to whole grains."""
    volume = 1
    for length, side, step in zip(shape, box, grain, strict=True):
        rounded_start = side.start // step * step
        rounded_stop = (side.stop + step - 1) // step * step
        volume *= min(rounded_stop, length) - rounded_start
    return volume


def tile_shape(shape: Shape, grain: Sequence[int], volume: int) -> Shape:
    """Whole grains, up to about `volume` elements, as long as can be on the last axes."""
    tile = [min(step, length) for step, length in zip(grain, shape, strict=True)]
    for axis in reversed(range(len(shape))):
        growth = max(1, volume // math.prod(tile))
        tile[axis] = min(shape[axis], tile[axis] * growth)
        if tile[axis] < shape[axis]:
            break
    return tuple(tile)


def tiles(shape: Shape, tile: Shape) -> Iterator[Box]:
    """The boxes of the shape `tile` that cover an array. Those at its edges may be smaller."""
    sides = [
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(shape, tile, strict=True)
    ]
    return itertools.product(*sides)
