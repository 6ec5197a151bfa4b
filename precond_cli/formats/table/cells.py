"""A line's cells, and what each looks like."""

import csv
import re

from precond_cli.errors import InputError

SPACES = " "  # As a separator, it stands for any run of spaces and tabs.

_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.I | re.ASCII)
_WHOLE = re.compile(r"[-+]?[0-9]+")
# Digits among signs and separators of any kind, and perhaps an exponent.
_FIGURES = re.compile(r"\W*\d[\d\W]*([de][-+]?\d+)?", re.I)
# What programs write for a missing value. The last kind is a spreadsheet's, such as #REF!.
_NO_VALUE = re.compile(r"[-+]?(nan|inf|infinity)|#?n/?a|#nv|<na>|null|none|#\w+.*[!?]", re.I)
_BETWEEN_SPACES = re.compile(r"[^ \t]+")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def is_whole(cell: str) -> bool:
    """Whether it is written without a point or an exponent."""
    return bool(_WHOLE.fullmatch(cell))


def is_fraction(cell: str) -> bool:
    """Whether it is a finite number, written with a point or an exponent."""
    return is_number(cell) and is_figures(cell) and not is_whole(cell)


def is_missing(cell: str) -> bool:
    """Whether it stands where a value is lacking, as NA and #DIV/0! do."""
    return not cell or bool(_NO_VALUE.fullmatch(cell))


def is_figures(cell: str) -> bool:
    """Whether it is a number in anyone's spelling, such as 1.5, 1,5, $5 or 1.5D+00."""
    return bool(_FIGURES.fullmatch(cell))


def is_word(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and not is_figures(cell) and not is_missing(cell)


def split(line: str, separator: str) -> list[str]:
    """The cells, without their quotes and the spaces around them."""
    if '"' not in line:
        if separator == SPACES:
            return _BETWEEN_SPACES.findall(line)
        return [cell.strip() for cell in line.split(separator)]
    if separator == SPACES:
        line = line.replace("\t", " ")
    try:
        [cells] = csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True)
    except csv.Error as error:
        raise InputError(f"this is not a table of numbers: {error}") from None
    return [cell.strip() for cell in cells]


def split_exactly(line: str, separator: str) -> list[str] | None:
    """The cells with their spaces, which a label may need. None if the quotes don't match."""
    if '"' not in line:
        return split(line, separator) if separator == SPACES else line.split(separator)
    skips_spaces = separator == SPACES
    if skips_spaces:
        line = line.strip(" ")
    try:
        [cells] = csv.reader(
            [line], delimiter=separator, skipinitialspace=skips_spaces, strict=True
        )
    except csv.Error:
        return None
    return cells
