"""Labels for rows: lines of text, or an array of strings or numbers."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError, error_context
from precond_cli.formats.addresses import parse_address
from precond_cli.formats.base import UNNAMED, StoredArray, UnusableArray
from precond_cli.formats.registry import contents_of, is_text, open_unpacked
from precond_cli.formats.result_file import name_text
from precond_cli.formats.selection import Selection, Wanted, listed
from precond_cli.formats.storage.text import remaining_text, strings_of

Label = str | int | float


class StoredLabels(NamedTuple):
    values: NDArray[Any]
    name: str | None  # Of their array.
    empty_last_lines: int = 0  # Each may be an empty label, or no label.


def read_labels(text: str) -> StoredLabels:
    address = parse_address(text)
    with error_context(address.path), ExitStack() as cleanup:
        source = open_unpacked(address.path, cleanup)
        if address.pattern is None and is_text(source):
            lines = strings_of(piece.split("\n") for piece in remaining_text(source).pieces())
            filled = np.trim_zeros(lines != "", "b")
            return StoredLabels(lines, None, empty_last_lines=len(lines) - len(filled))
        selection = Selection(address, contents_of(source, cleanup), Wanted(min_dims=0))
        judged = selection.judged()
        if (first := next(judged, None)) is None:
            raise selection.nothing_usable([])
        name, values = first[0].name, _values(first[1])
        if others := [entry.name for entry, _ in judged]:
            raise InputError(
                f"one array of labels is needed, and there are several: {listed([name, *others])}",
                hint=f"choose one, as in {address.path}:{name or UNNAMED}",
            )
        return StoredLabels(values, name)


def _values(found: StoredArray | Exception) -> NDArray[Any]:
    if isinstance(found, StoredArray | UnusableArray) and found.read_text:
        words = found.read_text()
        return np.asarray(words, None if isinstance(words, np.ndarray) else object)
    if isinstance(found, Exception):
        raise found
    return found.read().astype(np.int64) if found.holds_integers else found.read()


def plain_label(value: Any) -> Label:
    """As JSON can hold it."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bytes):
        return name_text(value)
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value
