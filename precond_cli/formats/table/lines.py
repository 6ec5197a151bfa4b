"""Which lines of a text are its table, and which are comments."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from typing import NamedTuple

from precond_cli.errors import InputError
from precond_cli.formats import refusals
from precond_cli.formats.storage.text import Text
from precond_cli.formats.table.cells import SPACES, is_fraction, is_number, split

_SEPARATORS = ("\t", ";", "|", ",", SPACES)  # A later one may stand inside the cells of an earlier.
_LINES_SAMPLED = 100
_FEWEST_SAMPLED = 3
_CHARACTERS_SAMPLED = 1 << 15
_EXCEL_SEPARATOR = re.compile(r"sep=.", re.I)
_OCTAVE_TYPE = re.compile(r"# type: (?:global )?(.+)")
_OCTAVE_TYPES_WITHOUT_ROWS = ("sparse", "diagonal", "permutation", "range")


class Line(NamedTuple):
    number: int
    text: str


class Run(NamedTuple):
    """Rows that follow one another."""

    first_number: int
    texts: list[str]

    def lines(self) -> Iterator[Line]:
        return (Line(*each) for each in enumerate(self.texts, self.first_number))


class Lines:
    """The table's shape is that of most of its first lines that don't begin with #."""

    def __init__(self, text: Text) -> None:
        self._text = text
        filled = (line for line in self._all() if line.text.strip())
        plain = [line.text for line in _sample(filterfalse(_may_be_comment, filled))]
        if not plain:
            raise InputError("this is text without a table of numbers")
        self.separator, self.width = _shape_of(plain)
        first_column = [self.cells(line)[0] for line in plain]
        self._has_text_labels = not all(map(is_number, first_column[1:] or first_column))
        # Where spaces separate, a comment such as "# 6 3" looks like a row with the label #.
        is_all_data = all(map(is_number, first_column)) and any(map(is_fraction, first_column))
        self._may_have_labels = self.separator != SPACES or not is_all_data
        self.comments = 0  # Those that have been met.
        self._last_comment = 0
        self.comment_above = ""  # The last one before the table.
        self.top = _sample(self._table_from_top())  # The header, if any, and the first rows.

    def cells(self, line: str) -> list[str]:
        return split(line, self.separator)

    def uncommented_cells(self, line: str) -> list[str]:
        return self.cells(line.lstrip().removeprefix("#").lstrip(" "))

    def rows(self, first_number: int) -> Iterator[Run]:
        """From this line on. They are one block: an empty line or a comment ends it."""
        number = 1
        end = None  # The first line after the block.
        for piece in self._text.pieces():
            texts = piece.split("\n")
            run = Run(max(number, first_number), texts[max(0, first_number - number) :])
            number += len(texts)
            if end is None and "#" not in piece and all(map(str.strip, texts)):
                rows = run.texts
            else:
                rows = []
                for line in run.lines():
                    if not self._is_in_table(line):
                        end = end or line
                    elif end:
                        raise _second_block(end, line)
                    else:
                        rows.append(line.text)
            if rows:
                yield Run(run.first_number, rows)

    def _all(self) -> Iterator[Line]:
        return (Line(*each) for each in enumerate(self._text.lines(), 1))

    def _table_from_top(self) -> Iterator[Line]:
        has_begun = False
        for line in self._all():
            if self._is_in_table(line):
                has_begun = True
                yield line
            elif not has_begun and _has_hash(line.text):
                _refuse_octave_without_rows(line.text)
                self.comment_above = line.text

    def _is_in_table(self, line: Line) -> bool:
        if not line.text.strip():
            return self.separator == "\t" and "\t" in line.text  # A row of empty cells.
        if _is_for_excel(line) or (_has_hash(line.text) and not self._has_table_shape(line.text)):
            if line.number > self._last_comment:  # The text may be read more than once.
                self.comments += 1
                self._last_comment = line.number
            return False
        return True

    def _has_table_shape(self, line: str) -> bool:
        """For a line that begins with #: whether it could be a row all the same."""
        cells = self.cells(line)
        hash_is_in_a_cell = line.lstrip().partition(" ")[0] != "#"  # As in ##ing or #DIV/0!.
        if len(cells) == self.width and (hash_is_in_a_cell or self._has_text_labels):
            return True
        is_label_and_numbers = len(cells) >= max(2, self.width) and all(map(is_number, cells[1:]))
        if is_label_and_numbers and (hash_is_in_a_cell or self._may_have_labels):
            return True
        uncommented = self.uncommented_cells(line)
        return len(uncommented) == self.width and all(map(is_number, uncommented))


def _has_hash(line: str) -> bool:
    return line.lstrip(" ").startswith("#")


def _is_for_excel(line: Line) -> bool:
    return line.number == 1 and bool(_EXCEL_SEPARATOR.fullmatch(line.text))


def _may_be_comment(line: Line) -> bool:
    return _has_hash(line.text) or _is_for_excel(line)


def _sample(lines: Iterable[Line]) -> list[Line]:
    sample: list[Line] = []
    characters = 0
    for line in lines:
        sample.append(line)
        characters += len(line.text)
        is_large = characters > _CHARACTERS_SAMPLED and len(sample) >= _FEWEST_SAMPLED
        if is_large or len(sample) == _LINES_SAMPLED:
            break
    return sample


def _shape_of(lines: list[str]) -> tuple[str, int]:
    """The separator that gives the most lines one number of cells, and that number."""
    shape, most_agreeing = (",", 1), 0
    for separator in _SEPARATORS:
        # In a tie the later lines win, since the first may be a title or a header.
        widths = Counter(len(split(line, separator)) for line in reversed(lines))
        [(width, agreeing)] = widths.most_common(1)
        if width > 1 and agreeing > most_agreeing:
            shape, most_agreeing = (separator, width), agreeing
        if most_agreeing == len(lines):
            break
    return shape


def _second_block(end: Line, row: Line) -> InputError:
    what = "a comment" if end.text.strip() else "empty"
    return InputError(
        f"line {end.number} is {what}, so line {row.number} could begin another table, "
        "or go on with this one",
        hint="remove what stands between the rows, or save each table in a file of its own",
    )


def _refuse_octave_without_rows(comment: str) -> None:
    declared = _OCTAVE_TYPE.fullmatch(comment.strip())
    if declared and any(word in declared[1] for word in _OCTAVE_TYPES_WITHOUT_ROWS):
        raise refusals.octave_without_rows(declared[1])
