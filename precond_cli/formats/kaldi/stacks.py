"""A stack of matrices, read back from the entries that an archive holds for it."""

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from precond_cli.errors import InputError
from precond_cli.formats.base import StoredArray
from precond_cli.formats.storage.runs import rectangles


class JoinedStack(StoredArray):
    """From one entry for each matrix. A pipe's entries are taken only as their rows are read."""

    def __init__(self, entries: Iterator[StoredArray], leading_shape: tuple[int, ...]) -> None:
        first = next(entries)
        self.path = first.path
        self.name = first.name
        self.shape = (*leading_shape, *first.shape)
        self.stored_type = first.stored_type
        self.dtype = first.dtype
        self.rounding = first.rounding
        self.seekable = first.seekable
        self._unseen = entries
        self._entries = [first]
        if first.seekable:
            self._entries.extend(entries)
        self.step = max(entry.step for entry in self._entries)

    def read_into(self, out: NDArray[Any], row: int, column: int = 0) -> None:
        # Think of a table with a row for each matrix, whose cells are that matrix's rows.
        wanted_rows = slice(row, row + len(out))
        for rectangle in rectangles(wanted_rows, width=self.shape[-2], can_span=False):
            entry = self._entry(rectangle.row)
            entry.read_into(out[rectangle.part], row=rectangle.column, column=column)

    def _entry(self, index: int) -> StoredArray:
        if index == len(self._entries):
            self._entries.append(next(self._unseen))
        entry = self._entries[index]
        first = self._entries[0]
        if entry.shape != first.shape or entry.dtype != first.dtype:
            raise InputError(f"its shape or type is not that of {first.name}", where=entry.label)
        return entry
