"""Labels for rows: lines of text, or an array of strings or numbers."""

from contextlib import ExitStack
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError, error_context
from precond_cli.formats.addresses import parse_address
from precond_cli.formats.base import UNNAMED, StoredArray, UnusableArray
from precond_cli.formats.registry import contents_of, is_text, open_unpacked
from precond_cli.formats.result_file import name_text
from precond_cli.formats.selection import Selection, Wanted, listed
from precond_cli.formats.storage.source import Source
from precond_cli.formats.storage.text import remaining_text, strings_of

Label = str | int | float

_EXACT_BELOW = 2**53  # Arrays are read as floats, and float64 rounds larger integers.


class StoredLabels(NamedTuple):
    values: NDArray[Any]
    name: str | None  # Of their array.
    empty_last_lines: int = 0  # Each may be an empty label, or no label.


def read_labels(text: str) -> StoredLabels:
    address = parse_address(text)
    with error_context(address.path), ExitStack() as cleanup:
        source = open_unpacked(address.path, cleanup)
        if address.pattern is None and is_text(source):
            return _one_to_a_line(source)
        return _only_array(Selection(address, contents_of(source, cleanup), Wanted(min_dims=0)))


def _one_to_a_line(source: Source) -> StoredLabels:
    lines = strings_of(piece.split("\n") for piece in remaining_text(source).pieces())
    up_to_last_label = np.trim_zeros(lines != "", trim="b")
    return StoredLabels(lines, name=None, empty_last_lines=len(lines) - len(up_to_last_label))


def _only_array(selection: Selection) -> StoredLabels:
    loaded = selection.loaded()
    first = next(loaded, None)
    if first is None:
        raise selection.nothing_usable([])
    entry, found = first
    labels = StoredLabels(_values(found), entry.name)  # Before a pipe moves on.
    if others := [other.name for other, _ in loaded]:
        names = listed([entry.name, *others])
        raise InputError(
            f"one array of labels is needed, and there are several: {names}",
            hint=f"choose one, as in {selection.path}:{entry.name or UNNAMED}",
        )
    return labels


def _values(found: StoredArray | Exception) -> NDArray[Any]:
    if isinstance(found, StoredArray | UnusableArray) and found.read_text:
        words = found.read_text()
        return words if isinstance(words, np.ndarray) else np.asarray(words, dtype=object)
    if isinstance(found, Exception):
        raise found
    values = found.read()
    if not found.holds_integers:
        return values
    if np.abs(values).max() >= _EXACT_BELOW:
        raise InputError(
            "integer labels of 2⁵³ or more cannot be read exactly",
            where=found.label,
            hint="save them as text, as with labels.astype(str)",
        )
    return values.astype(np.int64)


def plain_label(value: Any) -> Label:
    """The label as a value that JSON can hold."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bytes):
        return name_text(value)
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)
    return cast(Label, value)
