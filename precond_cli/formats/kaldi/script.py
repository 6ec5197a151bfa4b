"""Reading Kaldi's script files, whose lines are `key FILE[:OFFSET][[ROWS[,COLUMNS]]]`."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import lru_cache, partial

from precond_cli.errors import InputError, error_context
from precond_cli.formats.addresses import refuse_command
from precond_cli.formats.base import Contents, Entry, StoredArray
from precond_cli.formats.kaldi.read import matrix_at
from precond_cli.formats.storage.arrays import MemoryArray, element_in_memory
from precond_cli.formats.storage.files import LinkedFile
from precond_cli.formats.storage.source import FileSource, Source, open_source

_PLACE = re.compile(r"(.+?)(?::([0-9]{1,18}))?(?:\[([^\[\]]*)\])?")
_RANGE = re.compile(r"([0-9]{1,9}):([0-9]{1,9})|:")
_ROWS_PAST_THE_END = 2  # Kaldi lets a segment overshoot by this much.


def contents(source: Source, cleanup: ExitStack) -> Contents:
    entries = _entries(source.read_text(), lru_cache(maxsize=1)(_open))
    return Contents(entries, may_link=True, is_sequence=True)


def _entries(text: str, open_file: Callable[[str], FileSource]) -> Iterator[Entry]:
    for number, line in enumerate(text.split("\n"), 1):
        match line.strip().split(maxsplit=1):
            case [key, place]:
                yield Entry(key, partial(_load, place, open_file))
            case [_]:
                raise InputError(f"line {number} has a key, and no file")


def _open(path: str) -> FileSource:
    if path == "-" or not os.path.isfile(path):
        hint = "as in Kaldi, a relative path counts from the current folder"
        raise InputError(f"it points to {path}, which is not a file", hint=hint)
    with error_context(path):
        return open_source(path).whole_file()


def _load(place: str, open_file: Callable[[str], FileSource]) -> StoredArray:
    parts = _PLACE.fullmatch(place)
    assert parts
    path, offset, ranges = parts.groups()
    refuse_command(path)
    array = matrix_at(open_file(path).at(int(offset or 0)), LinkedFile(path))
    if ranges is not None:
        array = _part_of(array, ranges)
    array.files = (path,)
    return array


def _part_of(whole: StoredArray, ranges: str) -> StoredArray:
    """Kaldi's ranges include their ends."""
    fault = InputError(f"[{ranges}] is no range of a matrix of shape {whole.shape}")
    texts = ranges.split(",")
    if len(texts) > len(whole.shape):
        raise fault
    sides = [range(length) for length in whole.shape]
    for axis, text in enumerate(texts):
        if not (found := _RANGE.fullmatch(text)):
            raise fault
        if found[1]:
            first, last = int(found[1]), int(found[2])
            length = len(sides[axis])
            if not first < length or not first <= last < length + _ROWS_PAST_THE_END * (not axis):
                raise fault
            sides[axis] = sides[axis][first : last + 1]
    box = tuple(slice(side.start, side.stop) for side in sides)
    shape = tuple(map(len, sides))
    return MemoryArray(shape, element_in_memory(whole), lambda: whole.read()[box])
