"""What is wrong with rows that did not read, and with some that read but may be no data."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError
from precond_cli.formats.table.cells import is_number, is_word, split_exactly
from precond_cli.formats.table.header import Header
from precond_cli.formats.table.lines import Line, Lines, Stretch

_DECIMAL_COMMA = re.compile(r"\d,\d")
_SPACE_BETWEEN_DIGITS = re.compile(r"\d+\s+-?\d+")
_FORTRAN_EXPONENT = re.compile(r"[-+]?\d*\.?\d+\.?(d[-+]?\d+|[-+]\d{3})", re.I)
# A line such as -0,5 or 3,07. Nobody writes the whole numbers -0 and 07.
_SPLIT_NUMBER = re.compile(r"^ *(-0,\d+|-?\d+,0\d+(\.\d+)?) *$", re.MULTILINE)
_SUMMARY_LABEL = re.compile(r"((grand )?totals?|sum|all|mean|average):?", re.I)
_SHOWN = 40  # Characters.


def first_fault(stretch: Stretch, wanted: range, lines: Lines, header: Header) -> InputError:
    """Why these rows did not parse. Only the `wanted` columns have to be numbers."""
    for line in stretch.lines():
        if fault := _fault_of_line(line, lines, header):
            return fault
        if fault := _fault_of_cells(line, wanted, lines, header):
            return fault
    last = stretch.last_line().number
    return InputError(f"lines {stretch.first_number} to {last} are not a table of numbers")


def refuse_split_numbers(stretch: Stretch) -> None:
    """One column with decimal commas parses as two of whole numbers. Only zeros give it away."""
    text = "\n".join(stretch.texts)
    if found := _SPLIT_NUMBER.search(text):
        number = stretch.first_number + text.count("\n", 0, found.start())
        raise _decimal_comma(f"line {number}", found[1])


@np.errstate(all="ignore")
def refuse_summary(
    last: Line, lines: Lines, values: NDArray[Any], *, sums: NDArray[Any], count: int
) -> None:
    """Refuse a last line that is labelled as a total or a mean, and whose `values` are that.

    `sums` are the columns' sums over all `count` rows, this line included.
    """
    label = lines.cells(last.text)[0]
    if not _SUMMARY_LABEL.fullmatch(label):
        return
    totals = sums - values
    means = totals / (count - 1)
    for summary in (totals, means):
        if np.allclose(values, summary, rtol=0.01, atol=0.01):  # It may have been rounded.
            raise InputError(
                f"line {last.number}, {label}, could be a row, or a summary of the others",
                hint="remove the line, or give it another label",
            )


def _fault_of_line(line: Line, lines: Lines, header: Header) -> InputError | None:
    cells = lines.cells(line.text)
    filled = [cell for cell in cells if cell]
    place = f"line {line.number}"
    has_odd_quotes = line.text.count('"') % 2 == 1
    if has_odd_quotes and split_exactly(line.text, lines.separator) is None:
        return InputError(
            f"{place} opens a quote, and does not close it",
            hint='a cell cannot hold a line break, and a quote by itself is written """"',
        )
    if not filled and len(cells) > 1:
        return InputError(
            f"{place} has only empty cells, so it could be a row of missing values, or no row",
            hint="remove the line, or fill it in",
        )
    if lines.width == 2 and not header.names and len(cells) == 1 and is_word(cells[0]):
        hint = "remove a title, or save decimal commas as points"
        return InputError(f"{place} has one cell, and the table two", hint=hint)
    if line.text.lstrip().startswith("# ") and header.data.start == 0:
        hint = "remove the line, or its #"
        return InputError(f"{place} could be a comment, or a row of the table", hint=hint)
    if filled and all(map(is_word, filled)):
        return InputError(
            f"{place} is text, not numbers: {line.text.strip()[:_SHOWN]!r}",
            hint="a table has at most one line of names; remove a title or a note, "
            "or begin it with # and a space",
        )
    if len(cells) != lines.width:
        return InputError(f"{place} has {len(cells):,} cells, and the table {lines.width:,}")
    return None


def _fault_of_cells(line: Line, wanted: range, lines: Lines, header: Header) -> InputError | None:
    cells = lines.cells(line.text)
    for column in wanted:
        cell = cells[column]
        if is_number(cell):
            continue
        place = f"line {line.number}, column {column + 1}"
        if not cell:
            is_last = column == lines.width - 1
            hint = "fill it in, or remove the separators that end the lines" if is_last else None
            return InputError(f"{place} is an empty cell", hint=hint)
        if _DECIMAL_COMMA.search(cell):
            return _decimal_comma(place, cell)
        if _SPACE_BETWEEN_DIGITS.fullmatch(cell) and lines.separator == "," and len(cells) > 1:
            # As in "1,5 2,5", which commas split into 1, "5 2" and 5.
            return _decimal_comma(f"line {line.number}", line.text.split()[0])
        if _FORTRAN_EXPONENT.fullmatch(cell):
            hint = "write exponents with E, as in 1.5E+00"
            return InputError(f"{place} has Fortran's exponent: {cell[:_SHOWN]!r}", hint=hint)
        hint = None
        if line.number == header.first_row.number:
            hint = "remove the column; or, if it is an index, its name in the header"
        return InputError(f"{place} is not a number: {cell[:_SHOWN]!r}", hint=hint)
    return None


def _decimal_comma(place: str, text: str) -> InputError:
    return InputError(
        f"{place} has {text[:_SHOWN]}, whose comma could be a decimal comma, or a separator",
        hint="save the numbers with a decimal point, and without thousands separators",
    )
