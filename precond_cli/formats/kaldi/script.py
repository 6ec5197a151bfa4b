"""Reading Kaldi's script files, whose lines are `key FILE[:OFFSET][[ROWS[,COLUMNS]]]`."""

import os
import re
import string
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any

from numpy.typing import NDArray

from precond_cli.errors import InputError, error_context
from precond_cli.formats.addresses import refuse_command
from precond_cli.formats.base import Contents, Entry, StoredArray
from precond_cli.formats.kaldi.read import key_at, matrix_at
from precond_cli.formats.storage.arrays import TypedArray, element_in_memory
from precond_cli.formats.storage.files import LinkedFile
from precond_cli.formats.storage.source import FileSource, Source, open_source
from precond_cli.formats.storage.text import Text, remaining_text

_SPACE = re.compile(r"\s+", re.ASCII)  # To Kaldi, Unicode's other spaces are parts of a key.
# FILE, and perhaps :OFFSET, and perhaps [RANGES]. It matches any line.
_PLACE = re.compile(r"(.+?)(?::([0-9]{1,18}))?(?:\[([^\[\]]*)\])?")
_RANGE = re.compile(r"([0-9]{1,9}):([0-9]{1,9})")
_ROWS_PAST_THE_END = 3  # Kaldi lets a segment overshoot by this much.


def contents(source: Source, cleanup: ExitStack) -> Contents:
    text = remaining_text(source)
    # Lines that follow one another mostly point into the same archive.
    open_file = lru_cache(maxsize=1)(partial(_open, script=source))
    return Contents(
        (Entry(key, partial(_load, place, open_file)) for key, place in _lines(text)),
        names=lambda: (key for key, _ in _lines(text)),
        may_link=True,
        is_sequence=True,
    )


def _lines(text: Text) -> Iterator[tuple[str, str]]:
    """Each line's key, and the place that it points to. Empty lines are skipped."""
    for number, line in enumerate(text.lines(errors="surrogateescape"), 1):
        match _SPACE.split(line.strip(string.whitespace), maxsplit=1):
            case [key, place]:
                yield key, place
            case [key] if key:
                raise InputError(f"line {number} has a key, and no file")


def _open(path: str, script: Source) -> FileSource:
    if path == "-" or not os.path.isfile(path):
        hint = "as in Kaldi, a relative path counts from the current folder"
        raise InputError(f"it points to {path}, which is not a file", hint=hint)
    with error_context(path):
        archive = open_source(path).whole_file()
    archive.share_memory_with(script)
    return archive


def _load(place: str, open_file: Callable[[str], FileSource]) -> StoredArray:
    parts = _PLACE.fullmatch(place)
    assert parts
    path, offset, ranges = parts.groups()
    refuse_command(path)
    source = open_file(path).at(int(offset or 0))
    if offset is None and (key := key_at(source)):
        raise InputError(
            f"its line has no offset, and {path} is an archive, not a single matrix",
            hint=f"read it as ark:{path}, or give an offset, as in {path}:{len(key) + 1}",
        )
    array = matrix_at(source, LinkedFile(path))
    if ranges is not None:
        array = _part_of(array, ranges)
    array.files = (path,)
    return array


def _part_of(whole: StoredArray, ranges: str) -> StoredArray:
    """For ranges such as "0:9", or "0:9,2:4" with columns. In Kaldi they include their ends."""
    if whole.may_be_one_row:
        whole.shape = (1, *whole.shape)
    fault = InputError(f"[{ranges}] is no range of a matrix of shape {whole.shape}")
    texts = ranges.split(",")
    if len(texts) > len(whole.shape):
        raise fault
    sides = [range(length) for length in whole.shape]
    for axis, text in enumerate(texts):
        if text == ":":
            continue
        found = _RANGE.fullmatch(text)
        if not found:
            raise fault
        first, last = int(found[1]), int(found[2])
        length = whole.shape[axis]
        overshoot = _ROWS_PAST_THE_END if axis == 0 else 0
        if first > last or first >= length or last >= length + overshoot:
            raise fault
        sides[axis] = sides[axis][first : last + 1]
    return _Part(whole, sides)


class _Part(TypedArray):
    """A range of a matrix or of a vector."""

    def __init__(self, whole: StoredArray, sides: list[range]) -> None:
        super().__init__(tuple(map(len, sides)), element_in_memory(whole))
        self._whole = whole
        self._top = sides[0].start if len(sides) == 2 else 0
        self._left = sides[-1].start

    def fill(self, out: NDArray[Any], rows: range, columns: range) -> None:
        assert isinstance(self._whole, TypedArray)
        top = self._top + rows.start
        left = self._left + columns.start
        self._whole.fill(out, range(top, top + len(rows)), range(left, left + len(columns)))
