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

# The earlier one wins a tie, since cells between semicolons may hold commas and spaces.
_SEPARATORS = ("\t", ";", "|", ",", SPACES)
_LINES_SAMPLED = 100
_FEWEST_SAMPLED = 3
_CHARACTERS_SAMPLED = 1 << 15
_EXCEL_SEPARATOR = re.compile(r"sep=.", re.I)
_OCTAVE_TYPE = re.compile(r"# type: (?:global )?(.+)")
_OCTAVE_TYPES_WITHOUT_ROWS = ("sparse", "diagonal", "permutation", "range")


class Line(NamedTuple):
    number: int  # From 1.
    text: str


class Stretch(NamedTuple):
    """Rows that follow one another."""

    first_number: int
    texts: list[str]

    def lines(self) -> Iterator[Line]:
        return _numbered(self.texts, self.first_number)

    def last_line(self) -> Line:
        return Line(self.first_number + len(self.texts) - 1, self.texts[-1])


class Lines:
    """A text's lines, sorted into the table's and the comments.

    The table's `separator` and `width` are those of most of the first lines that don't begin
    with #. A line that begins with # is a comment, unless it could be one of the table's.
    """

    def __init__(self, text: Text) -> None:
        self._text = text
        filled = (line for line in self._all() if line.text.strip())
        plain = [line.text for line in _sample(filterfalse(_may_be_comment, filled))]
        if not plain:
            raise InputError("this is text without a table of numbers")
        self.separator, self.width = _shape_of(plain)
        first_column = [self.cells(line)[0] for line in plain]
        below_header = first_column[1:] if len(first_column) > 1 else first_column
        self._has_text_labels = not all(map(is_number, below_header))
        # Where spaces separate, a comment such as "# 6 3" looks like a row with the label #.
        is_all_data = all(map(is_number, first_column)) and any(map(is_fraction, first_column))
        self._may_have_labels = self.separator != SPACES or not is_all_data
        self.comments = 0  # How many have been met so far.
        self._last_comment = 0  # Its line number.
        self.comment_above = ""  # The last one before the table.
        self.top = _sample(self._table_from_top())  # The header, if any, and the first rows.

    def cells(self, line: str) -> list[str]:
        return split(line, self.separator)

    def uncommented_cells(self, line: str) -> list[str]:
        return self.cells(line.lstrip().removeprefix("#").lstrip(" "))

    def rows(self, first_number: int) -> Iterator[Stretch]:
        """The rows from this line on. No row may follow an empty line or a comment."""
        end = None  # The first empty line or comment.
        for piece, stretch in self._pieces_from(first_number):
            has_only_rows = "#" not in piece and all(map(str.strip, stretch.texts))
            if end is None and has_only_rows:  # As is usual, so no line needs a closer look.
                rows = stretch.texts
            else:
                rows = []
                for line in stretch.lines():
                    if self._is_in_table(line):
                        if end is not None:
                            raise _second_table(end, line)
                        rows.append(line.text)
                    elif end is None:
                        end = line
            if rows:
                yield Stretch(stretch.first_number, rows)

    def _pieces_from(self, first_number: int) -> Iterator[tuple[str, Stretch]]:
        """Each piece of the text, with those of its lines that are not before this line."""
        number = 1  # Of the piece's first line.
        for piece in self._text.pieces():
            texts = piece.split("\n")
            skipped = max(0, first_number - number)
            yield piece, Stretch(number + skipped, texts[skipped:])
            number += len(texts)

    def _all(self) -> Iterator[Line]:
        return _numbered(self._text.lines(), first_number=1)

    def _table_from_top(self) -> Iterator[Line]:
        """The table's lines. On the way, it notes the last comment above them."""
        has_begun = False
        for line in self._all():
            if self._is_in_table(line):
                has_begun = True
                yield line
            elif not has_begun and _has_hash(line.text):
                _refuse_octave_without_rows(line.text)
                self.comment_above = line.text

    def _is_in_table(self, line: Line) -> bool:
        """It also counts the comments that it meets."""
        if not line.text.strip():
            return self.separator == "\t" and "\t" in line.text  # A row of empty cells.
        if not self._is_comment(line):
            return True
        if line.number > self._last_comment:  # The text may be read more than once.
            self.comments += 1
            self._last_comment = line.number
        return False

    def _is_comment(self, line: Line) -> bool:
        if _has_hash(line.text):
            return not self._has_table_shape(line.text)
        return _is_for_excel(line)

    def _has_table_shape(self, line: str) -> bool:
        """For a line that begins with #: whether it could be a row all the same."""
        cells = self.cells(line)
        first_word, _, _ = line.lstrip().partition(" ")
        hash_is_in_a_cell = first_word != "#"  # As in ##ing or #DIV/0!.
        if len(cells) == self.width and (hash_is_in_a_cell or self._has_text_labels):
            return True
        is_label_and_numbers = len(cells) >= max(2, self.width) and all(map(is_number, cells[1:]))
        if is_label_and_numbers and (hash_is_in_a_cell or self._may_have_labels):
            return True
        # It may also be a row that was commented out, or a header of numbers.
        uncommented = self.uncommented_cells(line)
        return len(uncommented) == self.width and all(map(is_number, uncommented))


def _numbered(texts: Iterable[str], first_number: int) -> Iterator[Line]:
    return (Line(number, text) for number, text in enumerate(texts, first_number))


def _has_hash(line: str) -> bool:
    return line.lstrip(" ").startswith("#")


def _is_for_excel(line: Line) -> bool:
    """Whether it is a first line such as sep=; which tells Excel the separator."""
    return line.number == 1 and bool(_EXCEL_SEPARATOR.fullmatch(line.text))


def _may_be_comment(line: Line) -> bool:
    return _has_hash(line.text) or _is_for_excel(line)


def _sample(lines: Iterable[Line]) -> list[Line]:
    """The first lines. They are fewer if they are long."""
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
    shape = (",", 1)  # A single column, unless some separator gives more.
    most_agreeing = 0
    for separator in _SEPARATORS:
        # In a tie the later lines win, since the first may be a title or a header.
        widths = Counter(len(split(line, separator)) for line in reversed(lines))
        [(width, agreeing)] = widths.most_common(1)
        if width > 1 and agreeing > most_agreeing:
            shape = (separator, width)
            most_agreeing = agreeing
        if most_agreeing == len(lines):
            break
    return shape


def _second_table(end: Line, row: Line) -> InputError:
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
