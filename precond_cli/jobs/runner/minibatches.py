"""How the rows of a stored array become minibatches, and how results go back into its shape.

Rows are numbered through the whole array. A *group* is the rows of one stored matrix, or all rows
with --flatten, and --batch-size cuts each group into minibatches. Where arrays are gathered into
one block, the minibatches of each later one are numbered on from those of the first.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import divided_up
from precond_cli.errors import InputError
from precond_cli.fisher.method import result_dtype
from precond_cli.formats.base import StoredArray, label_of
from precond_cli.formats.result_file import RECORDED_BY


@dataclass(frozen=True)
class Reading:
    """The settings that decide which matrices an array holds."""

    flatten: bool = False
    batch_size: int | None = None
    mask: str | None = None
    append_ones: bool = False
    transpose: bool = False
    feature_axis: int | None = None
    padding_mask: bool | None = None  # Whether the mask marks the padding.
    exclude: str | None = None  # Names or globs, one to a line.

    @property
    def excluded(self) -> list[str]:
        return self.exclude.split("\n") if self.exclude else []

    @property
    def merges_rows(self) -> bool:
        return self.flatten or self.feature_axis is not None

    def __post_init__(self) -> None:
        if self.transpose and self.feature_axis is not None:
            raise InputError("--transpose and --feature-axis both say where the columns are")
        if self.batch_size is not None and not 0 < self.batch_size < 2**63:
            raise InputError(f"--batch-size must be from 1 to 2⁶³ − 1, not {self.batch_size}")


@dataclass(frozen=True)
class Block:
    """Neighbouring minibatches: whole groups, or a part of one. Short ones get rows of zeros."""

    first: int  # The number of its first minibatch.
    count: int
    batch: int  # The rows of each minibatch, with padding.
    start: int  # The number of its first row.
    stop: int
    groups: int = 1

    def stacked(self, rows: NDArray[Any]) -> NDArray[Any]:
        """(stop − start, …) → (count, batch, …)."""
        rest = rows.shape[1:]
        if len(rows) != self.count * self.batch:
            padded_rows_per_group = self.count // self.groups * self.batch
            padded = np.zeros((self.groups, padded_rows_per_group, *rest), rows.dtype)
            padded[:, : len(rows) // self.groups] = rows.reshape(self.groups, -1, *rest)
            rows = padded
        return rows.reshape(self.count, self.batch, *rest)

    def unstacked(self, stack: NDArray[Any]) -> NDArray[Any]:
        """(count, batch, …) → (stop − start, …)."""
        rest = stack.shape[2:]
        rows_per_group = (self.stop - self.start) // self.groups
        rows = stack.reshape(self.groups, -1, *rest)[:, :rows_per_group]
        return np.ascontiguousarray(rows).reshape(-1, *rest)


@dataclass(frozen=True)
class Batching:
    """The reading of one array. It holds no open file, so it can travel between processes."""

    path: str
    name: str | None
    shape: tuple[int, ...]
    stored_type: str
    reading: Reading
    left_out: str = ""  # Of a table in text.

    @staticmethod
    def of(array: StoredArray, reading: Reading) -> "Batching":
        dims, axis = len(array.shape), reading.feature_axis or 0
        if not -dims <= axis < dims:
            cause = f"its shape {array.shape} has no --feature-axis {reading.feature_axis}"
            raise InputError(cause, where=array.label, hint="leave it out with --exclude")
        if RECORDED_BY in array.settings:
            reading = replace(reading, flatten=True)
        return Batching(
            path=array.path,
            name=array.name,
            shape=array.shape,
            stored_type=array.stored_type,
            reading=reading,
            left_out=array.left_out,
        )

    @property
    def label(self) -> str:
        return label_of(self.path, self.name)

    @cached_property
    def axis(self) -> int:
        """The stored axis that holds the columns."""
        if self.reading.feature_axis is not None:
            return self.reading.feature_axis % len(self.shape)
        return (-2 if self.reading.transpose else -1) % len(self.shape)

    @cached_property
    def is_transposed(self) -> bool:
        """Then the array is stored as matrices of `cols` × `run`, in which a row is a column."""
        return self.axis < len(self.shape) - 1

    @cached_property
    def run(self) -> int:
        """How many neighbouring rows lie side by side in the stored array, as its columns."""
        return math.prod(self.shape[self.axis + 1 :])

    @cached_property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of γ, β and a mask."""
        return *self.shape[: self.axis], *self.shape[self.axis + 1 :]

    @cached_property
    def cols(self) -> int:
        stored = self.shape[self.axis]
        return stored + 1 if self.reading.append_ones else stored

    @property
    def result_shape(self) -> tuple[int, ...]:
        return *self.shape[: self.axis], self.cols, *self.shape[self.axis + 1 :]

    @property
    def result_dtype(self) -> np.dtype[Any]:
        return result_dtype(self.stored_type)

    @cached_property
    def group_rows(self) -> int:
        return math.prod(self.row_shape) if self.reading.merges_rows else self.row_shape[-1]

    @cached_property
    def batch(self) -> int:
        return min(self.reading.batch_size or self.group_rows, self.group_rows)

    @cached_property
    def batches_per_group(self) -> int:
        return divided_up(self.group_rows, self.batch)

    @cached_property
    def index_shape(self) -> tuple[int, ...]:
        """The shape of λ and the scale."""
        leading = () if self.reading.merges_rows else self.shape[:-2]
        return (*leading, self.batches_per_group) if self.reading.batch_size else leading

    @cached_property
    def count(self) -> int:
        return math.prod(self.index_shape)

    @property
    def splits_stored_rows(self) -> bool:
        """Whether a block can be a part of each stored row, which a pipe cannot give or take."""
        return self.is_transposed and self.batches_per_group > 1

    def indices(self, first: int, count: int) -> list[list[int]]:
        """Where each of these minibatches is in `index_shape`."""
        if not self.index_shape:
            return [[]]
        at = np.unravel_index(np.arange(first, first + count) % self.count, self.index_shape)
        indices: list[list[int]] = np.transpose(at).tolist()
        return indices

    def first_row(self, ordinal: Any) -> Any:
        """Where this minibatch begins in its group. Reports number rows that way."""
        return ordinal % self.batches_per_group * self.batch

    def number(self, ordinal: Any, row: Any) -> Any:
        """Of a minibatch's row, through the whole array. Both may be arrays."""
        group = ordinal % self.count // self.batches_per_group
        return group * self.group_rows + self.first_row(ordinal) + row

    def place(self, number: int) -> list[int]:
        """Of a row, along the stored axes."""
        return [int(at) for at in np.unravel_index(number, self.row_shape)]

    def spell_row(self, ordinal: int, row: int) -> str:
        """Its number in its stored matrix, or its place where those were merged."""
        place = self.place(self.number(ordinal, row))
        return str(place if self.reading.merges_rows and len(place) > 1 else place[-1])

    def blocks(self, most: int) -> Iterator[Block]:
        """The array in order, in blocks of at most this many minibatches."""
        per_group = self.batches_per_group
        rows = self.group_rows
        batch = self.batch
        groups = self.count // per_group
        if most >= per_group:
            for group in range(0, groups, most // per_group):
                taken = min(most // per_group, groups - group)
                start, stop = group * rows, (group + taken) * rows
                yield Block(
                    first=group * per_group,
                    count=taken * per_group,
                    batch=batch,
                    start=start,
                    stop=stop,
                    groups=taken,
                )
            return
        for group in range(groups):
            for first in range(0, per_group, most):
                start, stop = first * batch, min((first + most) * batch, rows)
                yield Block(
                    first=group * per_group + first,
                    count=min(most, per_group - first),
                    batch=min(batch, stop - start),
                    start=group * rows + start,
                    stop=group * rows + stop,
                )

    def locate(self, block: Block, i: int, row: int | None, column: int | None) -> str:
        """A place in a block, in the terms of the file."""
        if row is None:
            if not self.index_shape:
                return "the matrix"
            [index] = self.indices(block.first + i, count=1)
            return f"matrix {index}"
        *leading, row = self.place(self.number(block.first + i, row))
        if self.reading.feature_axis is not None:
            place = f"row {[*leading, row]}"
            return place if column is None else f"{place}, feature {column}"
        along, across = ("column", "row") if self.reading.transpose else ("row", "column")
        place = f"{along} {row}" if column is None else f"{along} {row}, {across} {column}"
        return f"{place} of matrix {leading}" if leading else place
