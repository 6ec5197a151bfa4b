"""Between the rows of minibatches and the table of a stored array."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Backend
from precond_cli.formats.base import ArraySink, StoredArray
from precond_cli.formats.storage.runs import rectangles
from precond_cli.jobs.runner.minibatches import Batching, Block


class _Piece(NamedTuple):
    """Some of the rows that are read or written, which lie together in the stored array."""

    rows: slice  # Among those that are read or written.
    matrices: int  # How many stored matrices it spans.
    # Its corner, where those matrices stand one below the other.
    top: int
    left: int


class RowReader:
    """The rows of an array laid out as R or as P: transposed, given their ones, and masked."""

    def __init__(
        self, array: StoredArray, batching: Batching, mask: NDArray[np.bool_] | None
    ) -> None:
        self.array = array
        self.batching = batching
        self.mask = mask
        self._stored_cols = array.shape[batching.axis]

    def read(self, backend: Backend, rows: slice, cols: slice) -> NDArray[Any]:
        stored = slice(cols.start, min(cols.stop, self._stored_cols))
        height, width = rows.stop - rows.start, stored.stop - stored.start
        values = backend.empty_host((height, cols.stop - cols.start), self.array.dtype)
        if stored == cols and not self.batching.is_transposed:
            self.array.read_into(values, rows.start, cols.start)
        else:
            values[:, width:] = 1
            if width:  # A panel may hold nothing but the ones.
                self._read_in_pieces(values[:, :width], rows, stored)
        if self.mask is not None:
            values[~self.mask[rows]] = 0  # Not a product, because padding may hold NaN.
        self.array.require_present(values, partial(self._in_table, rows.start, cols.start))
        return values

    def _read_in_pieces(self, values: NDArray[Any], rows: slice, cols: slice) -> None:
        for piece in _pieces(self.batching, rows, cols, self._stored_cols):
            target = values[piece.rows].reshape(piece.matrices, -1, values.shape[1])
            if self.batching.is_transposed:
                target = target.mT
            buffer = np.empty((piece.matrices * target.shape[1], target.shape[2]), values.dtype)
            for view, row, column in _as_stored(self.batching, buffer, piece.top, piece.left):
                self.array.read_into(view, row, column)
            target[...] = buffer.reshape(target.shape)

    def _in_table(self, top: int, left: int, row: int, column: int) -> tuple[int, int]:
        """The stored row and column of a value, among those read from `top` and `left` on."""
        if not self.batching.is_transposed:
            return top + row, left + column
        run = self.batching.run
        matrix, within = divmod(top + row, run)
        cell = (matrix * self._stored_cols + left + column) * run + within
        return divmod(cell, self.array.shape[-1])

    def read_block(self, backend: Backend, block: Block) -> NDArray[Any]:
        everything = slice(0, self.batching.cols)
        return block.stacked(self.read(backend, slice(block.start, block.stop), everything))

    def facts(self, block: Block) -> dict[str, Any]:
        """What a `Stack` of this block knows besides its values."""
        batching = self.batching
        return {
            "real": self.real(block),
            "has_mask": self.mask is not None,
            "label": batching.label,
            "locate": partial(batching.locate, block),
            "spell_row": lambda i, row: batching.spell_row(block.first + i, row),
        }

    def real(self, block: Block) -> NDArray[np.bool_] | None:
        """Which rows of a block are not padding, or None if all."""
        rows = block.stop - block.start
        if self.mask is not None:
            return block.stacked(self.mask[block.start : block.stop])
        return None if rows == block.count * block.batch else block.stacked(np.ones(rows, bool))


def write_rows(
    sink: ArraySink, batching: Batching, P: NDArray[Any], start: int, column: int
) -> None:
    """Write rows of P from row `start` on, the way round that the input has them."""
    rows, cols = slice(start, start + len(P)), slice(column, column + P.shape[1])
    for piece in _pieces(batching, rows, cols, batching.cols):
        values = P[piece.rows]
        if batching.is_transposed:
            values = np.ascontiguousarray(values.reshape(piece.matrices, -1, P.shape[1]).mT)
        values = values.reshape(-1, values.shape[-1])
        for view, top, left in _as_stored(batching, values, piece.top, piece.left):
            sink.write(view, top, left)


def _as_stored(
    batching: Batching, block: NDArray[Any], row: int, column: int
) -> Iterator[tuple[NDArray[Any], int, int]]:
    """Views of a block, with their corners in the table. A `run` may span several of its rows."""
    run, width = batching.run, batching.shape[-1]
    if not batching.is_transposed or run == width:
        yield block, row, column
        return
    lines = block.reshape(1, -1) if block.shape[1] == run else block
    for at, line in enumerate(lines, row):
        start = at * run + column
        for part, height, top, left in rectangles(slice(start, start + len(line)), width):
            yield line[part].reshape(height, -1), top, left


def _pieces(batching: Batching, rows: slice, cols: slice, width: int) -> Iterator[_Piece]:
    if not batching.is_transposed:
        yield _Piece(slice(None), matrices=1, top=rows.start, left=cols.start)
        return
    can_span = cols.stop - cols.start == width
    for part, count, matrix, within in rectangles(rows, batching.run, can_span):
        yield _Piece(part, matrices=count, top=matrix * width + cols.start, left=within)
