"""Writing arrays as records: a header and then values. Every writer hands out a `RecordSink`."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.formats.base import ArraySink, Scalar, Writer, table_shape
from precond_cli.formats.storage.arrays import write_box
from precond_cli.formats.storage.files import Bytes, Writable, copy, scratch

_WORTH_JOINING = 1 << 16  # A record of fewer bytes is cheaper to copy than to write by itself.


class Records:
    """An array as equal records, each a header and then its share of the rows in C order."""

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        header: Callable[[int], bytes] = lambda index: b"",
        count: int = 1,
    ) -> None:
        self.table = table_shape(shape)
        self.dtype = np.dtype(dtype)
        self.header = header
        self.rows_each = self.table[0] // max(count, 1)
        self.header_size = len(header(0))
        self.size = count * self.header_size + math.prod(shape) * self.dtype.itemsize
        self.size_each = self.size // max(count, 1)


class RecordSink(ArraySink):
    """Each header goes out with its first values, so a job that fails early has sent nothing."""

    def __init__(
        self,
        target: Writable,
        offset: int,
        records: Records,
        on_finish: Callable[[], None] = lambda: None,
    ) -> None:
        self._target = target
        self._offset = offset
        self._records = records
        self._on_finish = on_finish
        self.seekable = target.seekable

    def write(self, block: NDArray[Any], row: int, column: int = 0) -> None:
        records = self._records
        (height, width), rows_each = records.table, records.rows_each
        if min(row, column) < 0 or row + len(block) > height or column + block.shape[1] > width:
            raise IndexError(f"{block.shape} at {row, column} lies outside {records.table}")
        if block.dtype != records.dtype:
            raise TypeError(f"a block of {block.dtype} for an array of {records.dtype}")
        joinable = block.shape[1] == width and records.size_each < _WORTH_JOINING
        while block.size:
            index, within = divmod(row, rows_each)
            if joinable and within == 0 and (count := len(block) // rows_each):
                taken = count * rows_each
                self._write_whole(index, block[:taken].reshape(count, -1))
            else:
                taken = min(len(block), rows_each - within)
                self._write_part(index, block[:taken], within, column)
            block, row = block[taken:], row + taken

    def _write_whole(self, first: int, records: NDArray[Any]) -> None:
        pieces: list[Bytes] = []
        for index, values in enumerate(records, first):
            pieces += self._records.header(index), np.ascontiguousarray(values).data
        self._target.write_at(b"".join(pieces), self._offset + first * self._records.size_each)

    def _write_part(self, index: int, block: NDArray[Any], row: int, column: int) -> None:
        records = self._records
        start = self._offset + index * records.size_each
        if row == column == 0 and records.header_size:
            self._target.write_at(records.header(index), start)
        box = slice(row, row + len(block)), slice(column, column + block.shape[1])
        shape = records.rows_each, records.table[1]
        write_box(self._target, start + records.header_size, shape, box, block)

    def finish(self) -> None:
        if self._records.size and 0 in self._records.table:
            self._target.write_at(self._records.header(0), self._offset)
        self._on_finish()


class SequenceWriter(Writer):
    is_container = False

    def __init__(self, path: str, target: Writable, scratch_folder: str | None) -> None:
        self.path = path
        self.target = target
        self._scratch_folder = scratch_folder
        self.size = 0

    @abstractmethod
    def records(
        self, name: str | None, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Records: ...

    def create(
        self,
        group: str | None,
        field: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        *,
        in_order: bool = True,
    ) -> ArraySink:
        records = self.records(group, shape, dtype)
        offset, self.size = self.size, self.size + records.size
        if in_order or self.target.seekable:
            return RecordSink(self.target, offset, records)
        store = scratch(records.size, self._scratch_folder)
        return RecordSink(
            store, 0, records, on_finish=lambda: copy(store, 0, records.size, self.target, offset)
        )

    def record_settings(self, settings: Mapping[str, Scalar]) -> None:
        pass

    def complete(self) -> None:
        pass
