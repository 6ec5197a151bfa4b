"""How the rows of a stored array become minibatches, and how results go back into its shape.

Rows are numbered through the whole array. A *group* is the rows of one stored matrix, or all rows
with --flatten, and --batch-size cuts each group into minibatches.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Backend
from precond_cli.errors import InputError
from precond_cli.formats.base import ArraySink, StoredArray
from precond_cli.formats.storage.runs import rectangles


@dataclass(frozen=True)
class Reading:
    """The settings that decide which matrices an array holds."""

    flatten: bool = False
    batch_size: int | None = None
    mask: str | None = None
    append_ones: bool = False
    transpose: bool = False

    def __post_init__(self) -> None:
        if self.batch_size is not None and not 0 < self.batch_size < 2**63:
            raise InputError(f"--batch-size must be from 1 to 2⁶³ − 1, not {self.batch_size}")


@dataclass(frozen=True)
class Block:
    """Neighbouring minibatches: whole groups, or a part of one. Short ones get rows of zeros."""

    first: int  # The number of its first minibatch.
    count: int
    batch: int  # The rows of each minibatch, with padding.
    start: int
    stop: int
    groups: int = 1

    def stacked(self, rows: NDArray[Any]) -> NDArray[Any]:
        """(stop − start, …) → (count, batch, …)."""
        rest = rows.shape[1:]
        if len(rows) != self.count * self.batch:
            each = self.count // self.groups * self.batch
            padded = np.zeros((self.groups, each, *rest), rows.dtype)
            padded[:, : len(rows) // self.groups] = rows.reshape(self.groups, -1, *rest)
            rows = padded
        return rows.reshape(self.count, self.batch, *rest)

    def unstacked(self, stack: NDArray[Any]) -> NDArray[Any]:
        rest, each = stack.shape[2:], (self.stop - self.start) // self.groups
        rows = stack.reshape(self.groups, -1, *rest)[:, :each]
        return np.ascontiguousarray(rows).reshape(-1, *rest)


@dataclass(frozen=True)
class Batching:
    """The reading of one array. It holds no open file, so it can travel between processes."""

    path: str
    name: str | None
    shape: tuple[int, ...]
    stored_type: str
    reading: Reading

    @staticmethod
    def of(array: StoredArray, reading: Reading) -> "Batching":
        return Batching(array.path, array.name, array.shape, array.stored_type, reading)

    @property
    def label(self) -> str:
        return self.path if self.name is None else f"{self.path}:{self.name}"

    @cached_property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of γ, β and a mask."""
        return (*self.shape[:-2], self.shape[-1 if self.reading.transpose else -2])

    @cached_property
    def cols(self) -> int:
        return self.shape[-2 if self.reading.transpose else -1] + self.reading.append_ones

    @property
    def result_shape(self) -> tuple[int, ...]:
        *leading, rows = self.row_shape
        return (
            (*leading, self.cols, rows) if self.reading.transpose else (*leading, rows, self.cols)
        )

    @property
    def result_dtype(self) -> np.dtype[Any]:
        is_double = self.stored_type.startswith(("float64", "float128"))
        return np.dtype(np.float64 if is_double else np.float32)

    @cached_property
    def group_rows(self) -> int:
        return math.prod(self.row_shape) if self.reading.flatten else self.row_shape[-1]

    @cached_property
    def batch(self) -> int:
        return min(self.reading.batch_size or self.group_rows, self.group_rows)

    @cached_property
    def batches_per_group(self) -> int:
        return -(-self.group_rows // self.batch)

    @cached_property
    def index_shape(self) -> tuple[int, ...]:
        """The shape of λ and the scale."""
        leading = () if self.reading.flatten else self.shape[:-2]
        return (*leading, self.batches_per_group) if self.reading.batch_size else leading

    @cached_property
    def count(self) -> int:
        return math.prod(self.index_shape)

    @property
    def splits_stored_rows(self) -> bool:
        """Whether a block can be a part of each stored row, which a pipe cannot give or take."""
        return self.reading.transpose and self.batches_per_group > 1

    def indices(self, first: int, count: int) -> list[list[int]]:
        if not self.index_shape:
            return [[]]
        at = np.unravel_index(np.arange(first, first + count), self.index_shape)
        indices: list[list[int]] = np.transpose(at).tolist()
        return indices

    def first_row(self, ordinal: int) -> int:
        """Where this minibatch begins in its group. Reports number rows that way."""
        return ordinal % self.batches_per_group * self.batch

    def blocks(self, most: int) -> Iterator[Block]:
        """The array in order, in blocks of at most this many minibatches."""
        per_group, rows, batch = self.batches_per_group, self.group_rows, self.batch
        groups = self.count // per_group
        if most >= per_group:
            for group in range(0, groups, most // per_group):
                taken = min(most // per_group, groups - group)
                start, stop = group * rows, (group + taken) * rows
                yield Block(group * per_group, taken * per_group, batch, start, stop, taken)
            return
        for group in range(groups):
            for first in range(0, per_group, most):
                start, stop = first * batch, min((first + most) * batch, rows)
                yield Block(
                    group * per_group + first,
                    min(most, per_group - first),
                    min(batch, stop - start),
                    group * rows + start,
                    group * rows + stop,
                )

    def locate(self, block: Block, i: int, row: int | None, column: int | None) -> str:
        """A place in a block, in the terms of the file."""
        if row is None:
            return (
                f"matrix {self.indices(block.first + i, 1)[0]}"
                if self.index_shape
                else "the matrix"
            )
        group, batch = divmod(block.first + i, self.batches_per_group)
        number = group * self.group_rows + batch * self.batch + row
        *leading, row = (int(at) for at in np.unravel_index(number, self.row_shape))
        along, across = ("column", "row") if self.reading.transpose else ("row", "column")
        place = f"{along} {row}" if column is None else f"{along} {row}, {across} {column}"
        return f"{place} of matrix {leading}" if leading else place


class RowReader:
    """The rows of an array laid out as R or as P: transposed, given their ones, and masked."""

    def __init__(
        self, array: StoredArray, batching: Batching, mask: NDArray[np.bool_] | None
    ) -> None:
        self.array, self.batching, self.mask = array, batching, mask
        self._stored_cols = array.shape[-2 if batching.reading.transpose else -1]

    def read(self, backend: Backend, rows: slice, cols: slice) -> NDArray[Any]:
        stored = slice(cols.start, min(cols.stop, self._stored_cols))
        height, width = rows.stop - rows.start, stored.stop - stored.start
        values = backend.empty_host((height, cols.stop - cols.start), self.array.dtype)
        if stored == cols and not self.batching.reading.transpose:
            self.array.read_into(values, rows.start, cols.start)
        else:
            values[:, width:] = 1
            pieces = _pieces(self.batching, rows, stored, self._stored_cols)
            for part, count, row, column in pieces if width else ():
                piece = values[part, :width].reshape(count, -1, width)
                if self.batching.reading.transpose:
                    piece = piece.mT
                buffer = np.empty((count * piece.shape[1], piece.shape[2]), values.dtype)
                self.array.read_into(buffer, row, column)
                piece[...] = buffer.reshape(piece.shape)
        if self.mask is not None:
            values[~self.mask[rows]] = 0  # Not a product, because padding may hold NaN.
        self.array.require_present(values, partial(self._in_table, rows.start, cols.start))
        return values

    def _in_table(self, top: int, left: int, row: int, column: int) -> tuple[int, int]:
        if not self.batching.reading.transpose:
            return top + row, left + column
        matrix, within = divmod(top + row, self.batching.row_shape[-1])
        return matrix * self._stored_cols + left + column, within

    def read_block(self, backend: Backend, block: Block) -> NDArray[Any]:
        everything = slice(0, self.batching.cols)
        return block.stacked(self.read(backend, slice(block.start, block.stop), everything))

    def facts(self, block: Block) -> dict[str, Any]:
        """What a `Stack` of this block knows besides its values."""
        batching = self.batching
        return {
            "real": self.real(block),
            "label": batching.label,
            "locate": partial(batching.locate, block),
            "first_row": lambda i: batching.first_row(block.first + i),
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
    for part, count, row, column in _pieces(batching, rows, cols, batching.cols):
        piece = P[part]
        if batching.reading.transpose:
            piece = np.ascontiguousarray(piece.reshape(count, -1, P.shape[1]).mT)
        sink.write(piece.reshape(-1, piece.shape[-1]), row, column)


def _pieces(
    batching: Batching, rows: slice, cols: slice, width: int
) -> Iterator[tuple[slice, int, int, int]]:
    """(a part of the rows, how many stored matrices it spans, its corner in the stored table)."""
    if not batching.reading.transpose:
        yield slice(None), 1, rows.start, cols.start
        return
    can_span = cols.stop - cols.start == width
    for part, count, matrix, within in rectangles(rows, batching.row_shape[-1], can_span):
        yield part, count, matrix * width + cols.start, within
