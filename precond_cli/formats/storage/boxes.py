"""Boxes: a range on each axis of an array."""

import itertools
import math
from collections.abc import Iterator, Sequence

Shape = tuple[int, ...]
Box = tuple[slice, ...]


def extents(box: Box) -> Shape:
    return tuple(side.stop - side.start for side in box)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first of a strided array to its last."""
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def table_boxes(shape: Shape, rows: range, columns: range) -> Iterator[Box]:
    """The few boxes that make up a block of the array's table, in order."""
    for leading in _row_boxes(shape[:-1], rows.start, rows.stop):
        yield (*leading, slice(columns.start, columns.stop))


def _row_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    if not shape:
        yield ()
        return
    inner = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, inner)
        if within == 0 and (count := (stop - start) // inner):
            yield (slice(index, index + count), *(slice(0, length) for length in shape[1:]))
            start += count * inner
        else:
            end = min(inner, within + stop - start)
            for box in _row_boxes(shape[1:], within, end):
                yield (slice(index, index + 1), *box)
            start += end - within


def runs(shape: Shape, box: Box) -> tuple[int, Iterator[int]]:
    """The length and the starts, in elements, of the box's stretches in a C-order array."""
    sides = extents(box)
    axis = len(shape) - 1
    while axis > 0 and sides[axis] == shape[axis]:
        axis -= 1
    strides = [math.prod(shape[after:]) for after in range(1, len(shape) + 1)]
    steps = [
        range(side.start * stride, side.stop * stride, stride)
        for side, stride in zip(box[:axis], strides, strict=False)
    ]
    first = box[axis].start * strides[axis]
    starts = (first + sum(offsets) for offsets in itertools.product(*steps))
    return sides[axis] * strides[axis], starts


def rounded_volume(shape: Shape, box: Box, grain: Sequence[int]) -> int:
    """The size of the box once it is widened to whole grains."""
    return math.prod(
        min(length, -(-side.stop // step) * step) - side.start // step * step
        for length, side, step in zip(shape, box, grain, strict=True)
    )


def tile_shape(shape: Shape, grain: Sequence[int], volume: int) -> Shape:
    """Whole grains, up to about `volume` elements, as long as can be on the last axes."""
    tile = [min(step, length) for step, length in zip(grain, shape, strict=True)]
    for axis in reversed(range(len(shape))):
        tile[axis] = min(shape[axis], tile[axis] * max(1, volume // math.prod(tile)))
        if tile[axis] < shape[axis]:
            break
    return tuple(tile)


def tiles(shape: Shape, tile: Shape) -> Iterator[Box]:
    sides = [
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(shape, tile, strict=True)
    ]
    return itertools.product(*sides)
