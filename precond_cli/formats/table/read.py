"""The table is one unnamed matrix, and each column is an array under its header's name."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError
from precond_cli.formats.base import Contents, Entry, StoredArray
from precond_cli.formats.storage.arrays import MemoryArray, RawArray, element_of
from precond_cli.formats.storage.files import PIECE, Spool, bytes_of
from precond_cli.formats.storage.source import Source
from precond_cli.formats.storage.text import remaining_text, strings_of
from precond_cli.formats.table.cells import SPACES, is_whole, split_exactly
from precond_cli.formats.table.faults import first_fault, refuse_split_numbers, refuse_summary
from precond_cli.formats.table.header import header_of, refuse_numbering
from precond_cli.formats.table.lines import Lines, Run

_DOUBLE = element_of(np.dtype(np.float64))
_FEWEST_SUMMED = 2
_ROWS_SAMPLED = 1000
_FEWEST_ROWS_SAMPLED = 8


def contents(source: Source, cleanup: ExitStack) -> Contents:
    table = _Table(Lines(remaining_text(source)))
    return Contents([Entry(None, table.matrix)], find=table.find, columns=table.columns)


class _Table:
    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._header = header_of(lines)
        self._first_cells = lines.cells(self._header.first_row.text)
        self._named = self._header.data if self._header.names else range(0)

    def matrix(self) -> StoredArray:
        data, spool = self._header.data, Spool()
        for values in self._values(data):
            spool.append(bytes_of(np.ascontiguousarray(values)))
        row_bytes = len(data) * _DOUBLE.dtype.itemsize
        rows = spool.size // row_bytes
        array = RawArray(spool, 0, (rows, len(data)), _DOUBLE)
        sampled = min(rows, _ROWS_SAMPLED, max(PIECE // row_bytes, _FEWEST_ROWS_SAMPLED))
        top = np.empty((sampled, len(data)))
        array.read_into(top, 0)
        refuse_numbering(self._header, self._first_cells, top)
        array.left_out = self._left_out()
        array.is_text_or_gzip = True
        return array

    def find(self, name: str) -> Entry | None:
        found = [column for column in self._named if self._header.names[column] == name]
        if len(found) > 1:
            raise InputError(f"columns {found[0] + 1} and {found[1] + 1} are both called {name}")
        return self._entry(found[0], self._parsed_alone) if found else None

    def columns(self) -> list[Entry]:
        return [self._entry(column, self._parsed_with_the_others) for column in self._named]

    def _entry(self, column: int, parse: Callable[[int], NDArray[Any]]) -> Entry:
        """A column of words is a fault only for those who read it as numbers."""

        def load() -> StoredArray:
            array = MemoryArray((self._row_count,), _DOUBLE, partial(parse, column))
            array.read_text = lambda: strings_of(self._cells_of(column))
            array.left_out = self._left_out()
            return array

        return Entry(self._header.names[column], load)

    def _runs(self) -> Iterator[Run]:
        return self._lines.rows(self._header.first_row.number)

    @cached_property
    def _row_count(self) -> int:
        return sum(len(run.texts) for run in self._runs())

    def _left_out(self) -> str:
        header, comments = self._header, self._lines.comments
        parts = []
        if header.line:
            parts.append(f"the header in line {header.line.number}")
        if header.data.start:
            parts.append(_counted(header.data.start, "index column"))
        if header.data.stop < self._lines.width:
            parts.append(_counted(self._lines.width - header.data.stop, "empty column"))
        if comments:
            parts.append(_counted(comments, "comment"))
        return ", ".join(parts)

    def _parsed_alone(self, column: int) -> NDArray[Any]:
        return np.concatenate([values[:, 0] for values in self._values(range(column, column + 1))])

    def _parsed_with_the_others(self, column: int) -> NDArray[Any]:
        if self._all_values is None:
            return self._parsed_alone(column)
        return self._all_values[:, self._header.data.index(column)]

    @cached_property
    def _all_values(self) -> NDArray[Any] | None:
        """One pass serves every column, unless some hold words."""
        try:
            return np.concatenate(list(self._values(self._header.data)))
        except InputError:
            return None

    def _cells_of(self, column: int) -> Iterator[list[str]]:
        for run in self._runs():
            found = []
            for line in run.lines():
                cells = split_exactly(line.text, self._lines.separator)
                if cells is None or len(cells) != self._lines.width:
                    alone = Run(line.number, [line.text])
                    raise first_fault(alone, range(0), self._lines, self._header)
                found.append(cells[column])
            yield found

    def _values(self, wanted: range) -> Iterator[NDArray[Any]]:
        """These columns, a run of rows at a time. The others are only counted."""
        lines, header = self._lines, self._header
        # Of a cell that is not wanted, one character tells whether it is empty.
        row_type = np.dtype(
            [
                ("before", "U1", (wanted.start,)),
                ("values", "f8", (len(wanted),)),
                ("after", "U1", (lines.width - wanted.stop,)),
            ]
        )
        delimiter = None if lines.separator == SPACES else lines.separator
        begins_whole = is_whole(self._first_cells[0])
        may_be_split = delimiter == "," and lines.width == 2 and begins_whole and not header.names
        sums, count = np.zeros(len(wanted)), 0
        for run in self._runs():
            if may_be_split:
                refuse_split_numbers(run)
            try:
                rows = np.loadtxt(
                    run.texts, row_type, comments=None, delimiter=delimiter, quotechar='"', ndmin=1
                )
            except ValueError:
                raise first_fault(run, wanted, lines, header) from None
            if len(rows) != len(run.texts):  # A quote has joined lines.
                raise first_fault(run, wanted, lines, header)
            self._refuse_second_header(run, rows)
            self._refuse_unnamed_values(run, rows["after"][:, header.data.stop - wanted.stop :])
            if wanted.start:  # The rows may have labels.
                with np.errstate(all="ignore"):
                    sums += rows["values"].sum(axis=0)
                count += len(rows)
            yield rows["values"]
        if count > _FEWEST_SUMMED:
            *_, last = run.lines()
            refuse_summary(last, lines, rows["values"][-1], sums=sums, count=count)

    def _refuse_second_header(self, run: Run, rows: NDArray[Any]) -> None:
        """Where the names are numbers, the header of an appended table parses as a row."""
        header = self._header
        if header.line is None:
            return
        suspects = []
        if header.line.text in run.texts:
            suspects.append(run.texts.index(header.line.text))
        if header.data.start and self._first_cells[0]:
            for at in np.flatnonzero(rows["before"][:, 0] == "").tolist():
                cells = self._lines.cells(run.texts[at])
                if all(is_whole(cells[column]) for column in header.data):
                    suspects.append(at)
        if suspects:
            number = run.first_number + min(suspects)
            raise InputError(
                f"line {number} could be the header of another table, or a row of this one",
                hint="remove the line, or write its numbers with a point",
            )

    def _refuse_unnamed_values(self, run: Run, past_the_names: NDArray[Any]) -> None:
        for at in np.flatnonzero((past_the_names != "").any(axis=1)):
            if any(self._lines.cells(run.texts[at])[self._header.data.stop :]):
                raise InputError(f"line {run.first_number + at} has a cell that has no name")


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
