"""Whether a table's first line is its header, and which columns are an index."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError
from precond_cli.formats.table.cells import (
    is_figures,
    is_fraction,
    is_missing,
    is_number,
    is_whole,
    is_word,
)
from precond_cli.formats.table.lines import Line, Lines

# An empty cell, or what pandas ("Unnamed: 0") and R ("...1") put in the place of one.
_NO_NAME = re.compile(r"(unnamed: \d+(\.\d+)?|\.\.\.\d+)?", re.I)
_YEARS = range(1900, 2101)


class Header(NamedTuple):
    names: list[str]  # One for each column, or none at all.
    data: range  # The columns after the index, and before any empty one that ends the lines.
    first_row: Line
    line: Line | None = None  # None if there are no names, or if they come from a comment.


def header_of(lines: Lines) -> Header:
    first, *below = lines.top
    names = _names_in(first, below, lines) if below else None
    if names is None:
        return Header(_commented_names(lines), data=range(lines.width), first_row=first)
    data = _data_columns(names, first, below, lines)
    return Header(names, data, first_row=below[0], line=first)


def _commented_names(lines: Lines) -> list[str]:
    """The names in a comment above the table, as np.savetxt writes them. Else none."""
    names = lines.uncommented_cells(lines.comment_above)
    return names if len(names) == lines.width and all(names) else []


def _names_in(line: Line, below: list[Line], lines: Lines) -> list[str] | None:
    """The columns' names, or None if the line is no header."""
    cells = lines.cells(line.text)
    if names := _names_after_hash(line, below, lines):
        return names
    if len(cells) == lines.width - 1:
        return ["", *cells] if _lacks_corner(line, below, lines) else None
    if len(cells) != lines.width:
        return None
    if _are_names(cells):
        return cells
    if _NO_NAME.fullmatch(cells[0]):
        return cells if _is_header_over_index(cells, below, lines) else None
    if all(map(is_whole, cells)) and _is_pandas_header(line, below, lines):
        return cells
    return None


def _is_header_over_index(cells: list[str], below: list[Line], lines: Lines) -> bool:
    """For a line whose first cell has no name. It could also be a row that lacks a value."""
    named = [cell for cell in cells if not _NO_NAME.fullmatch(cell)]
    if not named:
        return False
    has_placeholder = cells[0] != ""  # Such as "Unnamed: 0", which no row would hold.
    if has_placeholder or _are_positions(named) or _are_names(named):
        return True
    return _has_index(below, lines)


def _names_after_hash(line: Line, below: list[Line], lines: Lines) -> list[str] | None:
    """For a header of np.savetxt's that has the table's shape: #a,b or # 2019,2020."""
    text = line.text.lstrip()
    if not text.startswith("#"):
        return None
    names = lines.uncommented_cells(text)
    if len(names) != lines.width or not all(names):
        return None
    # If the rows have labels, this line could be a row whose label begins with #.
    last_row = lines.cells(below[-1].text)
    has_labels = not is_number(last_row[0])
    if text.startswith("# ") and not has_labels:
        return names
    return names if is_word(lines.cells(text)[0]) and _are_names(names) else None


def _lacks_corner(line: Line, below: list[Line], lines: Lines) -> bool:
    """Whether a line that is one cell short names the columns after an index, as R's does."""
    cells = lines.cells(line.text)
    labels = [lines.cells(row.text)[0] for row in below]
    is_quoted = below[0].text.startswith('"')
    has_empty_corner = line.text.startswith(" ") and not below[0].text.startswith(" ")
    are_names = _are_names(cells) or _are_positions(cells)
    if not (is_quoted or has_empty_corner):
        # A single name could be that of a column of words with a space in them.
        return are_names and len(cells) > 1 and _has_index(below, lines)
    fractions = [label for label in labels if is_fraction(label)]
    are_labels = len(fractions) < len(labels) / 2
    return (are_names and are_labels) or _has_index(below, lines)


def _are_names(cells: list[str]) -> bool:
    """Whether some of the cells are words, and none is a number."""
    # pandas calls the columns that have no names by their positions, as in 0,1,y.
    if cells[:2] == ["0", "1"]:
        cells = [cell for position, cell in enumerate(cells) if cell != str(position)]
    return not any(map(is_figures, cells)) and any(map(is_word, cells))


def _are_positions(cells: list[str]) -> bool:
    """Whether the cells are 0, 1, 2 and so on."""
    return bool(cells) and all(cell == str(position) for position, cell in enumerate(cells))


def _has_index(rows: list[Line], lines: Lines) -> bool:
    """Whether the first column is plainly no data, whatever the line above it says."""
    labels = [lines.cells(row.text)[0] for row in rows]
    if all(map(is_whole, labels)):
        return bool(counts_rows(np.array(labels, float)))
    no_values = [label for label in labels if not (is_number(label) or is_missing(label))]
    return len(no_values) > len(labels) / 2


def _is_pandas_header(line: Line, below: list[Line], lines: Lines) -> bool:
    """For a first line of whole numbers.

    It is a header if it is 0,1,2,… over floats, and a row if it is like the rows below. Anything
    else could be either, and is refused.
    """
    cells = lines.cells(line.text)
    rows = _cells_of_full_rows(below, lines)
    has_repeats = len(set(cells)) < len(cells)
    if not rows or has_repeats:
        return False
    is_whole_below = np.array([[is_whole(cell) for cell in row] for row in rows])
    if cells == ["0"] and all(row in (["0"], ["1"]) for row in rows):
        return False  # A mask.
    if _are_positions(cells):
        # pandas writes every float with a point. But a column may well begin at 0, and so may
        # a curve at (0, 1).
        is_curve = len(cells) == 2 and _rises([row[0] for row in (cells, *rows)])
        if len(cells) > 1 and not is_curve and not is_whole_below.any():
            return True
        raise _header_or_row(line, "the columns' numbers", cells)
    share_of_whole = is_whole_below.mean()
    has_whole_column = is_whole_below.all(axis=0).any()
    is_unlike_each_column = share_of_whole < 1 / 4 and not has_whole_column
    is_sorted_over_fractions = share_of_whole < 1 / 2 and len(cells) > 1 and _rises(cells)
    are_years = all(map(_is_year, cells)) and not all(map(_is_year, rows[0]))
    if is_unlike_each_column or is_sorted_over_fractions or are_years:
        raise _header_or_row(line, "the columns' names", cells)
    return False


def _cells_of_full_rows(rows: list[Line], lines: Lines) -> list[list[str]]:
    split = (lines.cells(row.text) for row in rows)
    return [cells for cells in split if len(cells) == lines.width]


def _rises(cells: Sequence[str]) -> bool:
    return all(map(is_number, cells)) and all(a < b for a, b in pairwise(map(float, cells)))


def _is_year(cell: str) -> bool:
    return len(cell) == 4 and is_whole(cell) and int(cell) in _YEARS


def _header_or_row(line: Line, meaning: str, cells: list[str]) -> InputError:
    return InputError(
        f"line {line.number} could be {meaning}, or a row of data",
        hint=f"remove the line, or write its first cell as {cells[0]}.0",
    )


def _data_columns(names: list[str], header: Line, below: list[Line], lines: Lines) -> range:
    """The columns from the first name to the last.

    Those without a name must be an index before them, or be empty and after them.
    """
    named = [column for column, name in enumerate(names) if not _NO_NAME.fullmatch(name)]
    if not named:
        raise InputError(f"line {header.number} names an index, and no column of data")
    data = range(named[0], named[-1] + 1)
    rows = _cells_of_full_rows(below, lines)
    unnamed = set(range(len(names))) - set(named)
    for column in sorted(unnamed):
        cells = [row[column] for row in rows]
        is_index = column < data.start and _could_be_index(column, names[column], cells)
        is_line_end = column >= data.stop and not any(cells)
        if not (is_index or is_line_end):
            raise _unnamed_column(column, header, below[0], lines)
    if data.start > 0 and rows:
        first_label, last_label = rows[0][0], rows[-1][0]
        if last_label and not first_label:
            raise InputError(
                f"line {below[0].number} has no index, so it could be a second header, or a row",
                hint="a table has at most one line of names",
            )
    return data


def _could_be_index(column: int, name: str, cells: list[str]) -> bool:
    """For a column without a name that comes before all those with one."""
    is_former_index = name.endswith(": 0")  # pandas' "Unnamed: 0", from a table saved twice.
    return column == 0 or is_former_index or not any(map(is_fraction, cells))


def _unnamed_column(column: int, header: Line, first_row: Line, lines: Lines) -> InputError:
    if _are_names(lines.cells(first_row.text)):
        return InputError(
            f"lines {header.number} and {first_row.number} are both text",
            hint="a table has at most one line of names; remove a title",
        )
    return InputError(
        f"line {header.number} gives column {column + 1} no name, so it could be an index, or data",
        hint="name the column or remove it; if the line is a title, remove that",
    )


@np.errstate(all="ignore")
def counts_rows(values: NDArray[Any]) -> Any:
    """For each column, whether it goes up by one from 0 or 1."""
    return np.isin(values[0], (0, 1)) & (np.diff(values, axis=0) == 1).all(axis=0)
