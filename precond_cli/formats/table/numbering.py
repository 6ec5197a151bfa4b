"""Columns of data that number the rows, and so could be an index."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError
from precond_cli.formats.table.cells import is_whole
from precond_cli.formats.table.header import Header, counts_rows

_INDEX_NAME = re.compile(r"index|idx|id|row|level_\d+|#", re.I)
_PAST_CHANCE = 5  # With this many rows, data would hardly look like an index by chance.


def refuse_numbering(header: Header, first_cells: list[str], values: NDArray[Any]) -> None:
    """`first_cells` are all those of the first row, and `values` are the first rows' data."""
    rows, columns = values.shape
    if columns == 1:
        return
    has_fractions = bool((values != values.round()).any())

    # Any column is suspect if it counts enough rows. The first needs fewer, if it stands out.
    is_counting = counts_rows(values)
    fewest_rows = np.full(columns, _PAST_CHANCE)
    if has_fractions:
        fewest_rows[0] = 2
    elif header.names:
        fewest_rows[0] = 3
    is_suspect = is_counting & (rows >= fewest_rows)

    # After a filter or a shuffle, an index is any distinct whole numbers. They are suspect only
    # where an index is expected: under a name such as "id", or in front of fractions.
    names = header.names[header.data.start : header.data.stop]
    expected = {at for at, name in enumerate(names) if _INDEX_NAME.fullmatch(name)}
    if header.data.start == 0 and has_fractions and rows >= _PAST_CHANCE:
        expected.add(0)
    for at in expected:
        if _are_distinct_counts(values[:, at]):
            is_suspect[at] = True

    for at in np.flatnonzero(is_suspect).tolist():
        column = header.data[at]
        if is_whole(first_cells[column]):  # Written with a point, it is data.
            raise InputError(
                f"from line {header.first_row.number} on, column {column + 1} numbers the rows, "
                "so it could be an index, or data",
                hint=f"remove the column, or write its first cell as {first_cells[column]}.0",
            )


def _are_distinct_counts(column: NDArray[Any]) -> bool:
    are_counts = (column >= 0).all() and (column == column.round()).all()
    return bool(are_counts) and len(set(column.tolist())) == len(column)
