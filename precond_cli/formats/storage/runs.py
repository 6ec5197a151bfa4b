"""Runs of an array's values in C order, such as γ for the rows of a block."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import error_context
from precond_cli.formats.base import ArraySink, StoredArray, table_shape


def rectangles(
    run: slice, width: int, can_span: bool = True
) -> Iterator[tuple[slice, int, int, int]]:
    """Cut a run of a table's cells into rectangles: (part of the run, height, row, column)."""
    at = run.start
    while at < run.stop:
        row, column = divmod(at, width)
        height = (run.stop - at) // width if can_span and column == 0 else 0
        end = at + height * width if height else min(run.stop, at + width - column)
        yield slice(at - run.start, end - run.start), max(height, 1), row, column
        at = end


def read_run(array: StoredArray, start: int, stop: int) -> NDArray[Any]:
    values = np.empty(stop - start, array.dtype)
    with error_context(array.label):
        for part, height, *corner in rectangles(slice(start, stop), table_shape(array.shape)[1]):
            array.read_into(block := values[part].reshape(height, -1), *corner)
            array.require_present(block, partial(_shifted, *corner))
    return values


def _shifted(top: int, left: int, row: int, column: int) -> tuple[int, int]:
    return top + row, left + column


def write_run(sink: ArraySink, shape: tuple[int, ...], values: NDArray[Any], start: int) -> None:
    run = slice(start, start + len(values))
    for part, height, *corner in rectangles(run, table_shape(shape)[1]):
        sink.write(values[part].reshape(height, -1), *corner)
