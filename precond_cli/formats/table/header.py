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

_NO_NAME = re.compile(r"(unnamed: \d+(\.\d+)?|\.\.\.\d+)?", re.I)  # As pandas and R fill one in.
_INDEX_NAME = re.compile(r"index|idx|id|row|level_\d+|#", re.I)
_YEARS = range(1900, 2101)
_PAST_CHANCE = 5  # Rows.


class Header(NamedTuple):
    names: list[str]  # One for each column, or none at all.
    data: range  # The columns after the index, and before any empty one that ends the lines.
    first_row: Line
    line: Line | None = None  # None too where the names come from a comment.


def header_of(lines: Lines) -> Header:
    first, *below = lines.top
    names = _names_in(first, below, lines) if below else None
    if names is None:
        return Header(_commented_names(lines), range(lines.width), first_row=first)
    return Header(names, _data_columns(names, first, below, lines), below[0], line=first)


def _commented_names(lines: Lines) -> list[str]:
    """As np.savetxt writes them."""
    names = lines.uncommented_cells(lines.comment_above)
    return names if len(names) == lines.width and all(names) else []


def _names_in(line: Line, below: list[Line], lines: Lines) -> list[str] | None:
    """None if the line is no header."""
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
        # Numbers over an index, or a row whose first value is missing.
        named = [cell for cell in cells if not _NO_NAME.fullmatch(cell)]
        is_header = cells[0] or _are_positions(named) or _are_names(named)
        return cells if named and (is_header or _has_index(below, lines)) else None
    if all(map(is_whole, cells)) and _is_pandas_header(line, below, lines):
        return cells
    return None


def _names_after_hash(line: Line, below: list[Line], lines: Lines) -> list[str] | None:
    """For a header of np.savetxt's that has the table's shape: #a,b or # 2019,2020."""
    text = line.text.lstrip()
    if not text.startswith("#"):
        return None
    names = lines.uncommented_cells(text)
    if len(names) != lines.width or not all(names):
        return None
    has_labels = not is_number(lines.cells(below[-1].text)[0])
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
    are_labels = 2 * sum(map(is_fraction, labels)) < len(labels)
    return (are_names and are_labels) or _has_index(below, lines)


def _are_names(cells: list[str]) -> bool:
    """pandas calls the columns that have no names by their positions, as in 0,1,y."""
    if cells[:2] == ["0", "1"]:
        cells = [cell for position, cell in enumerate(cells) if cell != str(position)]
    return not any(map(is_figures, cells)) and any(map(is_word, cells))


def _are_positions(cells: list[str]) -> bool:
    return bool(cells) and all(cell == str(position) for position, cell in enumerate(cells))


def _has_index(rows: list[Line], lines: Lines) -> bool:
    """Whether the first column is plainly no data, whatever the line above it says."""
    labels = [lines.cells(row.text)[0] for row in rows]
    if all(map(is_whole, labels)):
        return bool(_counts_rows(np.array(labels, float)))
    no_values = [label for label in labels if not (is_number(label) or is_missing(label))]
    return 2 * len(no_values) > len(labels)


def _is_pandas_header(line: Line, below: list[Line], lines: Lines) -> bool:
    """For a first line of whole numbers. It is refused unless it is like the rows, or 0,1,2,…"""
    cells = lines.cells(line.text)
    rows = _cells_of_full_rows(below, lines)
    if not rows or len(set(cells)) < len(cells):
        return False
    is_whole_below = np.array([[*map(is_whole, row)] for row in rows])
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
    is_unlike_each_column = share_of_whole < 1 / 4 and not is_whole_below.all(axis=0).any()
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
    """The index is the columns without a name that come first."""
    named = [column for column, name in enumerate(names) if not _NO_NAME.fullmatch(name)]
    if not named:
        raise InputError(f"line {header.number} names an index, and no column of data")
    rows = _cells_of_full_rows(below, lines)
    for column in sorted({*range(1, len(names))} - {*named}):
        cells = [row[column] for row in rows]
        has_fractions = any(map(is_fraction, cells))
        is_index = column < named[0] and (not has_fractions or names[column].endswith(": 0"))
        is_line_end = column > named[-1] and not any(cells)
        if is_index or is_line_end:
            continue
        if _are_names(lines.cells(below[0].text)):
            raise InputError(
                f"lines {header.number} and {below[0].number} are both text",
                hint="a table has at most one line of names; remove a title",
            )
        raise InputError(
            f"line {header.number} gives column {column + 1} no name, so it could be an index, "
            "or data",
            hint="name the column or remove it; if the line is a title, remove that",
        )
    if named[0] > 0 and rows and not rows[0][0] and rows[-1][0]:
        raise InputError(
            f"line {below[0].number} has no index, so it could be a second header, or a row",
            hint="a table has at most one line of names",
        )
    return range(named[0], named[-1] + 1)


def refuse_numbering(header: Header, first_cells: list[str], values: NDArray[Any]) -> None:
    """A column of data that numbers the rows could be an index. `values` are the first rows'."""
    rows, columns = values.shape
    if columns == 1:
        return
    is_written_whole = np.array([is_whole(first_cells[column]) for column in header.data])
    has_fractions = bool((values != values.round()).any())
    is_suspect = _counts_rows(values) & (rows >= _PAST_CHANCE)
    first = values[:, 0]
    stands_out = (has_fractions and rows >= 2) or (bool(header.names) and rows >= 3)
    if stands_out and _counts_rows(first):
        is_suspect[0] = True
    # After a filter or a shuffle, an index is any distinct whole numbers.
    is_expected = np.zeros(columns, bool)
    is_expected[0] = header.data.start == 0 and has_fractions and rows >= _PAST_CHANCE
    for at, name in enumerate(header.names[header.data.start : header.data.stop]):
        is_expected[at] |= bool(_INDEX_NAME.fullmatch(name))
    for at in np.flatnonzero(is_expected & is_written_whole).tolist():
        is_suspect[at] |= _are_distinct_counts(values[:, at])
    for at in np.flatnonzero(is_suspect & is_written_whole).tolist():
        column = header.data[at]
        raise InputError(
            f"from line {header.first_row.number} on, column {column + 1} numbers the rows, "
            "so it could be an index, or data",
            hint=f"remove the column, or write its first cell as {first_cells[column]}.0",
        )


@np.errstate(all="ignore")
def _counts_rows(values: NDArray[Any]) -> Any:
    """For each column, whether it goes up by one from 0 or 1."""
    return np.isin(values[0], (0, 1)) & (np.diff(values, axis=0) == 1).all(axis=0)


def _are_distinct_counts(column: NDArray[Any]) -> bool:
    are_counts = (column >= 0).all() and (column == column.round()).all()
    return bool(are_counts) and len(set(column.tolist())) == len(column)
