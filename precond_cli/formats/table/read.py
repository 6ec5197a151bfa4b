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
from precond_cli.formats.storage.files import PIECE, bytes_of
from precond_cli.formats.storage.scratch import Spool
from precond_cli.formats.storage.source import Source
from precond_cli.formats.storage.text import remaining_text, strings_of
from precond_cli.formats.table.cells import SPACES, is_whole, split_exactly
from precond_cli.formats.table.faults import first_fault, refuse_split_numbers, refuse_summary
from precond_cli.formats.table.header import header_of
from precond_cli.formats.table.lines import Lines, Stretch
from precond_cli.formats.table.numbering import refuse_numbering

_DOUBLE = element_of(np.dtype(np.float64))
_FEWEST_SUMMED = 2  # The rows that a line of totals needs above it.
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
        self._named_columns = self._header.data if self._header.names else range(0)

    def matrix(self) -> StoredArray:
        data = self._header.data
        spool = Spool()
        for values in self._values(data):
            spool.append(bytes_of(np.ascontiguousarray(values)))
        row_bytes = len(data) * _DOUBLE.dtype.itemsize
        rows = spool.size // row_bytes
        array = RawArray(spool, 0, (rows, len(data)), _DOUBLE)
        affordable_rows = max(PIECE // row_bytes, _FEWEST_ROWS_SAMPLED)
        top = np.empty((min(rows, affordable_rows, _ROWS_SAMPLED), len(data)))
        array.read_into(top, 0)
        refuse_numbering(self._header, self._first_cells, top)
        array.left_out = self._left_out()
        array.is_text_or_gzip = True
        return array

    def find(self, name: str) -> Entry | None:
        found = [column for column in self._named_columns if self._header.names[column] == name]
        if len(found) > 1:
            raise InputError(f"columns {found[0] + 1} and {found[1] + 1} are both called {name}")
        return self._entry(found[0], self._parsed_alone) if found else None

    def columns(self) -> list[Entry]:
        return [self._entry(column, self._parsed_with_the_others) for column in self._named_columns]

    def _entry(self, column: int, parse: Callable[[int], NDArray[Any]]) -> Entry:
        """The column is parsed only when its values are read, since words may serve as labels."""

        def load() -> StoredArray:
            array = MemoryArray((self._row_count,), _DOUBLE, partial(parse, column))
            array.read_text = lambda: strings_of(self._cells_of(column))
            array.left_out = self._left_out()
            return array

        return Entry(self._header.names[column], load)

    def _stretches(self) -> Iterator[Stretch]:
        return self._lines.rows(self._header.first_row.number)

    @cached_property
    def _row_count(self) -> int:
        return sum(len(stretch.texts) for stretch in self._stretches())

    def _left_out(self) -> str:
        header = self._header
        comments = self._lines.comments
        parts = []
        if header.line:
            parts.append(f"the header in line {header.line.number}")
        if header.data.start > 0:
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
        """All the columns, parsed in one pass. None if that fails, as when some hold words."""
        try:
            return np.concatenate(list(self._values(self._header.data)))
        except InputError:
            return None

    def _cells_of(self, column: int) -> Iterator[list[str]]:
        """A column's cells as they were typed, a stretch of rows at a time."""
        for stretch in self._stretches():
            found = []
            for line in stretch.lines():
                cells = split_exactly(line.text, self._lines.separator)
                if cells is None or len(cells) != self._lines.width:
                    alone = Stretch(line.number, [line.text])
                    no_columns = range(0)
                    raise first_fault(alone, no_columns, self._lines, self._header)
                found.append(cells[column])
            yield found

    def _values(self, wanted: range) -> Iterator[NDArray[Any]]:
        """The values of these columns, a stretch of rows at a time."""
        row_type = self._row_type(wanted)
        may_have_labels = wanted.start > 0
        # For a last line of totals, which is known by its label.
        sums = np.zeros(len(wanted))
        count = 0
        for stretch in self._stretches():
            rows = self._parse(stretch, wanted, row_type)
            values = rows["values"]
            if may_have_labels:
                with np.errstate(all="ignore"):
                    sums += values.sum(axis=0)
                count += len(values)
            yield values
        if may_have_labels and count > _FEWEST_SUMMED:
            refuse_summary(stretch.last_line(), self._lines, values[-1], sums=sums, count=count)

    def _row_type(self, wanted: range) -> np.dtype[Any]:
        """It takes every cell of a row, so that NumPy refuses a row with too many or too few.

        Of a cell that is not wanted it keeps one character, which tells whether the cell is empty.
        """
        return np.dtype(
            [
                ("before", "U1", (wanted.start,)),
                ("values", "f8", (len(wanted),)),
                ("after", "U1", (self._lines.width - wanted.stop,)),
            ]
        )

    def _parse(self, stretch: Stretch, wanted: range, row_type: np.dtype[Any]) -> NDArray[Any]:
        lines, header = self._lines, self._header
        if self._may_be_one_column_with_decimal_commas():
            refuse_split_numbers(stretch)
        delimiter = None if lines.separator == SPACES else lines.separator
        try:
            rows = np.loadtxt(
                stretch.texts, row_type, comments=None, delimiter=delimiter, quotechar='"', ndmin=1
            )
        except ValueError:
            raise first_fault(stretch, wanted, lines, header) from None
        if len(rows) != len(stretch.texts):  # A quote has joined lines.
            raise first_fault(stretch, wanted, lines, header)
        self._refuse_second_header(stretch, rows)
        unwanted_data_columns = header.data.stop - wanted.stop
        self._refuse_unnamed_values(
            stretch, past_the_names=rows["after"][:, unwanted_data_columns:]
        )
        return rows

    def _may_be_one_column_with_decimal_commas(self) -> bool:
        has_one_comma = self._lines.separator == "," and self._lines.width == 2
        return has_one_comma and not self._header.names and is_whole(self._first_cells[0])

    def _refuse_second_header(self, stretch: Stretch, rows: NDArray[Any]) -> None:
        """Where the names are numbers, the header of an appended table parses as a row."""
        header = self._header
        if header.line is None:
            return
        # The suspects are the same header again, and whole numbers without an index.
        suspects = []
        if header.line.text in stretch.texts:
            suspects.append(stretch.texts.index(header.line.text))
        has_index = header.data.start > 0 and self._first_cells[0] != ""
        if has_index:
            for at in np.flatnonzero(rows["before"][:, 0] == "").tolist():
                cells = self._lines.cells(stretch.texts[at])
                if all(is_whole(cells[column]) for column in header.data):
                    suspects.append(at)
        if suspects:
            number = stretch.first_number + min(suspects)
            raise InputError(
                f"line {number} could be the header of another table, or a row of this one",
                hint="remove the line, or write its numbers with a point",
            )

    def _refuse_unnamed_values(self, stretch: Stretch, past_the_names: NDArray[Any]) -> None:
        # A first character may be a space or a quote, so these lines are looked at in full.
        for at in np.flatnonzero((past_the_names != "").any(axis=1)):
            if any(self._lines.cells(stretch.texts[at])[self._header.data.stop :]):
                raise InputError(f"line {stretch.first_number + at} has a cell that has no name")


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
