"""Runs of an array's values in C order, such as γ for the rows of a block."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import error_context
from precond_cli.formats.base import ArraySink, StoredArray, table_shape


class Rectangle(NamedTuple):
    """Whole rows of a table, or a part of one row."""

    part: slice  # Of the run, counted from the run's start.
    height: int
    row: int  # With `column`, its first cell in the table.
    column: int


def rectangles(run: slice, width: int, can_span: bool = True) -> Iterator[Rectangle]:
    """Cut a run of a table's cells into rectangles. Without `can_span`, each is in one row."""
    at = run.start
    while at < run.stop:
        row, column = divmod(at, width)
        left = run.stop - at
        if can_span and column == 0 and left >= width:
            height = left // width
            size = height * width
        else:
            height = 1
            size = min(left, width - column)
        done = at - run.start
        yield Rectangle(slice(done, done + size), height, row, column)
        at += size


def read_run(array: StoredArray, start: int, stop: int) -> NDArray[Any]:
    values = np.empty(stop - start, array.dtype)
    _, width = table_shape(array.shape)
    with error_context(array.label):
        for rectangle in rectangles(slice(start, stop), width):
            block = values[rectangle.part].reshape(rectangle.height, -1)
            array.read_into(block, rectangle.row, rectangle.column)
            array.require_present(block, partial(_place_in_table, rectangle))
    return values


def _place_in_table(rectangle: Rectangle, row: int, column: int) -> tuple[int, int]:
    return rectangle.row + row, rectangle.column + column


def write_run(sink: ArraySink, shape: tuple[int, ...], values: NDArray[Any], start: int) -> None:
    _, width = table_shape(shape)
    for rectangle in rectangles(slice(start, start + len(values)), width):
        block = values[rectangle.part].reshape(rectangle.height, -1)
        sink.write(block, rectangle.row, rectangle.column)
