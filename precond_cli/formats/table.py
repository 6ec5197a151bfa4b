"""Tables of numbers in text, as np.savetxt, pandas and spreadsheets write them.

The table is one unnamed matrix, and each column is an array under its header's name.
"""

import csv
import re
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError
from precond_cli.formats.base import Contents, Entry, StoredArray
from precond_cli.formats.storage.arrays import MemoryArray, UnreadableArray, element_of
from precond_cli.formats.storage.source import Source

_DOUBLE = element_of(np.dtype(np.float64))
_SEPARATORS = "\t;|,"  # The comma is last, because it may be a decimal mark among the others.
# A spreadsheet's errors, such as #DIV/0!, are no comments.
_NO_CELLS = re.compile(r'[\s,;|"]*$|\s*#(?!N/?[AVD]\b|[A-Z/0]+[!?]|#+[,;\t])|sep=.$')
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.I | re.ASCII)
_WHOLE = re.compile(r"[-+]?[0-9]+")
_NO_NAME = re.compile(
    r"[-+−(.$€£]*\d[\d\W]*(e[-+]?\d+)?|nan|-?inf|#?n/?a|null|none|#\w+.*[!?]", re.I
)
_DECIMAL_COMMA = re.compile(r"\d,\d")
_SPLIT_DECIMAL = re.compile(r"-0,\d+|-?\d+,0\d+")
_INDEX_NAMES = ("", "Unnamed: 0")
_ROWS_SAMPLED = 200
_NO_DATA = "remove the column if it is an index, or otherwise no data"
_PAST_CHANCE = 5  # Rows.


def contents(source: Source, cleanup: ExitStack) -> Contents:
    table = _Table(source.read_text())
    columns = [Entry(name, partial(table.column, i)) for i, name in table.named]
    return Contents(
        [Entry(None, table.matrix)],
        find=lambda name: next((entry for entry in columns if entry.name == name), None),
        columns=columns,
    )


class _Table:
    def __init__(self, text: str) -> None:
        lines = text.split("\n")
        self._numbers = [n for n, line in enumerate(lines, 1) if not _NO_CELLS.match(line)]
        self._lines = [lines[n - 1] for n in self._numbers]
        if not self._lines:
            raise InputError("this is text without a table of numbers")
        typical = self._lines[len(self._lines) * 2 // 3]  # Past any title, and before any footer.
        unquoted = re.sub(r'"[^"]*"', "", typical)
        self._separator = next((mark for mark in _SEPARATORS if mark in unquoted), None)
        if self._separator and all(line.rstrip(" ")[-1] == self._separator for line in self._lines):
            self._lines = [line.rstrip(" ")[:-1] for line in self._lines]
            typical = typical.rstrip(" ")[:-1]
        self._width = len(self._cells(typical))
        above = lines[self._numbers[0] - 2].lstrip() if self._numbers[0] > 1 else ""
        self._header = self._take_header() or self._commented_header(above)
        self._has_index = bool(self._header) and self._header[0] in _INDEX_NAMES

    def _cells(self, line: str) -> list[str]:
        if self._separator is None and '"' not in line:
            return line.split()
        mark = self._separator or " "
        try:
            cells = next(csv.reader([line.strip(" ")], delimiter=mark, skipinitialspace=True), [""])
        except csv.Error as error:
            raise InputError(f"this is not a table of numbers: {error}") from None
        return [cell.strip() for cell in cells]

    def _take_header(self) -> list[str]:
        first, *rest = map(self._cells, self._lines[:_ROWS_SAMPLED])
        if len(first) == self._width - 1 > 1 and not any(map(_NO_NAME.fullmatch, first)):
            first = ["", *first]  # R leaves out the cell above its row names.
        has_index = first[0] in _INDEX_NAMES
        names = first[has_index:]
        numbers = [i for i, name in enumerate(names) if _NO_NAME.fullmatch(name)]
        # pandas numbers the columns that have no names.
        if not rest or len(first) != self._width or any(names[i] != str(i) for i in numbers):
            return []
        if numbers[:1] not in ([], [0]) or numbers == [0]:
            return []
        if (numbers or has_index) and not all(names):
            return []
        # It writes every float with a point, which a row of data would then have too.
        below = (row[i] for row in rest for i in numbers if i < len(row))
        if not has_index and any(map(_WHOLE.fullmatch, below)):
            raise InputError(
                f"line {self._numbers[0]} could be the columns' numbers, or a row of data",
                hint="remove the line, or write its first cell as 0.0",
            )
        del self._lines[0], self._numbers[0]
        return first

    def _commented_header(self, line: str) -> list[str]:
        """As np.savetxt writes it."""
        names = self._cells(line.lstrip("# ")) if line.startswith("#") else []
        return names if len(names) == self._width and all(names) else []

    @property
    def named(self) -> Iterator[tuple[int, str]]:
        return (item for item in list(enumerate(self._header))[self._has_index :] if item[1])

    def matrix(self) -> StoredArray:
        values = self._parse(range(self._has_index, self._width))
        if self._width > 1 and not self._has_index and self._may_be_index(values):
            first = self._cells(self._lines[0])[0]
            raise InputError(
                "the first column numbers the rows, so it could be an index, or data",
                hint=f"remove the column, or write its first cell as {first}.0",
            )
        return MemoryArray.of(values, _DOUBLE)

    def _may_be_index(self, values: NDArray[Any]) -> bool:
        """It counts the rows, or has a number for each, as after a filter or a shuffle."""
        if not all(_WHOLE.fullmatch(self._cells(line)[0]) for line in self._lines[:_ROWS_SAMPLED]):
            return False
        column, rows = values[:, 0], len(values)
        has_fractions = bool((values != values.round()).any())
        if column[0] in (0, 1) and (np.diff(column) == 1).all():
            return rows >= (2 if has_fractions else _PAST_CHANCE)
        is_named_so = bool(self._header) and self._header[0].lower() in (
            "index",
            "idx",
            "id",
            "row",
        )
        is_likely = is_named_so or (has_fractions and rows >= _PAST_CHANCE)
        return is_likely and column.min() >= 0 and len(np.unique(column)) == rows

    def column(self, index: int) -> StoredArray:
        """A column of words is a fault only for those who read it as numbers."""
        array: StoredArray
        try:
            if self._all_numbers is None:
                values = self._parse(range(index, index + 1))[:, 0]
            else:
                values = self._all_numbers[:, index - self._has_index]
            array = MemoryArray.of(values, _DOUBLE)
        except InputError as fault:
            array = UnreadableArray((len(self._lines),), _DOUBLE, fault)
        array.read_text = lambda: [self._cell(line, index) for line in self._lines]
        return array

    @cached_property
    def _all_numbers(self) -> NDArray[Any] | None:
        """One pass serves every column, unless some hold words."""
        try:
            return self._parse(range(self._has_index, self._width))
        except InputError:
            return None

    def _cell(self, line: str, index: int) -> str:
        if len(cells := self._cells(line)) != self._width:
            raise self._fault(range(0))
        return cells[index]

    def _parse(self, wanted: range) -> NDArray[Any]:
        self._refuse_split_decimals()
        unread: Any = {i: lambda cell: 0.0 for i in range(self._width) if i not in wanted}
        options: dict[str, Any] = {"delimiter": self._separator, "quotechar": '"', "ndmin": 2}
        try:
            values = np.loadtxt(self._lines, comments=None, converters=unread, **options)
        except ValueError:
            raise self._fault(wanted) from None
        if values.shape != (len(self._lines), self._width):
            raise self._fault(wanted)
        return values[:, wanted.start : wanted.stop]

    def _refuse_split_decimals(self) -> None:
        """One column with decimal commas looks like two of whole numbers, but for its zeros."""
        if self._width == 2 and not self._header:
            for number, line in zip(self._numbers, self._lines, strict=True):
                if _SPLIT_DECIMAL.fullmatch(line.strip()):
                    raise _decimal_comma(f"line {number}", line.strip())

    def _fault(self, wanted: range) -> InputError:
        """The first thing that is not part of a table of numbers."""
        for row, (number, line) in enumerate(zip(self._numbers, self._lines, strict=True)):
            cells = self._cells(line)
            words = [cell for cell in cells if cell and not _NO_NAME.fullmatch(cell)]
            if self._width == 2 and not self._header and (len(cells), len(words)) == (1, 1):
                hint = "remove a title, or save decimal commas as points"
                return InputError(f"line {number} has one cell, and the table two", hint=hint)
            if words and len(words) == sum(map(bool, cells)) and (row < 5 or not self._header):
                return InputError(
                    f"line {number} is text, not numbers: {line.strip()[:40]!r}",
                    hint="a table has at most one line of names; remove a title or a note, "
                    "or begin it with #",
                )
            if len(cells) != self._width:
                cause = f"line {number} has {len(cells):,} cells, and the table {self._width:,}"
                return InputError(cause)
            for i in wanted:
                place = f"line {number}, column {i + 1}"
                if not cells[i]:
                    return InputError(f"{place} is an empty cell")
                if _DECIMAL_COMMA.search(cells[i]):
                    return _decimal_comma(place, cells[i])
                if re.fullmatch(r"\d+\s+-?\d+", cells[i]) and self._separator == ",":
                    return _decimal_comma(f"line {number}", line.split()[0])
                if not _NUMBER.fullmatch(cells[i]):
                    cause = f"{place} is not a number: {cells[i][:40]!r}"
                    return InputError(cause, hint=None if row else _NO_DATA)
        return InputError("this is not a table of numbers")


def _decimal_comma(place: str, text: str) -> InputError:
    return InputError(
        f"{place} has {text[:40]}, whose comma could be a decimal comma, or a separator",
        hint="save the numbers with a decimal point, and without thousands separators",
    )
