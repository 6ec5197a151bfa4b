"""Writing arrays as records: a header and then values. Every writer hands out a `RecordSink`."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.formats.base import ArraySink, FormatWriter, Scalar, table_shape
from precond_cli.formats.storage.arrays import write_box
from precond_cli.formats.storage.files import Bytes, Writable, copy
from precond_cli.formats.storage.scratch import scratch

_WORTH_JOINING = 1 << 16  # A record of fewer bytes is cheaper to copy than to write by itself.


class Records:
    """An array as `count` records of one size, each a header and then its share of the rows.

    A stack in a Kaldi archive has a record for each matrix. Anything else is one record.
    `header` gives a record's header from its index. Sizes are in bytes.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        header: Callable[[int], bytes] = lambda index: b"",
        count: int = 1,
    ) -> None:
        self.height, self.width = table_shape(shape)
        self.count = count
        self.dtype = np.dtype(dtype)
        self.header = header
        self.rows_each = self.height // max(count, 1)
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
        self._check(block, row, column)
        records = self._records
        can_join = block.shape[1] == records.width and records.size_each < _WORTH_JOINING
        while block.size:
            index, row_in_record = divmod(row, records.rows_each)
            whole_records = len(block) // records.rows_each
            if can_join and row_in_record == 0 and whole_records > 0:
                taken = whole_records * records.rows_each
                self._write_joined(index, block[:taken].reshape(whole_records, -1))
            else:
                taken = min(len(block), records.rows_each - row_in_record)
                self._write_part(index, block[:taken], row_in_record, column)
            block = block[taken:]
            row += taken

    def _check(self, block: NDArray[Any], row: int, column: int) -> None:
        records = self._records
        rows, columns = block.shape
        if min(row, column) < 0 or row + rows > records.height or column + columns > records.width:
            table = (records.height, records.width)
            raise IndexError(f"{block.shape} at {row, column} lies outside {table}")
        if block.dtype != records.dtype:
            raise TypeError(f"a block of {block.dtype} for an array of {records.dtype}")

    def _write_joined(self, first: int, values_by_record: NDArray[Any]) -> None:
        """Write whole records, from the one at index `first`, in one call."""
        pieces: list[Bytes] = []
        for index, values in enumerate(values_by_record, first):
            pieces.append(self._records.header(index))
            pieces.append(np.ascontiguousarray(values).data)
        self._target.write_at(b"".join(pieces), self._offset + first * self._records.size_each)

    def _write_part(self, index: int, block: NDArray[Any], row: int, column: int) -> None:
        """Write a block that lies within one record, at this corner of that record."""
        records = self._records
        start = self._offset + index * records.size_each
        if row == 0 and column == 0 and records.header_size > 0:
            self._target.write_at(records.header(index), start)
        box = slice(row, row + len(block)), slice(column, column + block.shape[1])
        shape = records.rows_each, records.width
        write_box(self._target, start + records.header_size, shape, box, block)

    def finish(self) -> None:
        records = self._records
        is_empty = records.height == 0 or records.width == 0
        if is_empty and records.size > 0:  # No values came, so the header is still to be written.
            self._target.write_at(records.header(0), self._offset)
        self._on_finish()


class SequenceWriter(FormatWriter):
    """For a format that is nothing but records, one after another."""

    is_container = False

    def __init__(self, path: str, target: Writable, scratch_folder: str | None) -> None:
        self.path = path
        self.target = target
        self._scratch_folder = scratch_folder
        self.size = 0  # The bytes that have been given out to arrays.

    @abstractmethod
    def records(self, name: str | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Records:
        """How the format lays out the next array."""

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
        offset = self.size
        self.size += records.size
        if in_order or self.target.seekable:
            return RecordSink(self.target, offset, records)
        # A stream takes its bytes in order, so the array is gathered in scratch space first.
        store = scratch(records.size, self._scratch_folder)

        def send() -> None:
            copy(store, self.target, size=records.size, target_offset=offset)

        return RecordSink(store, 0, records, on_finish=send)

    def record_settings(self, settings: Mapping[str, Scalar]) -> None:
        pass

    def complete(self) -> None:
        pass
