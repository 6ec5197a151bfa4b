"""Labels for rows: lines of text, or an array of strings or numbers."""

from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError, error_context
from precond_cli.formats.addresses import parse_address
from precond_cli.formats.base import UNNAMED, StoredArray, UnusableArray
from precond_cli.formats.registry import contents_of, is_text, open_unpacked
from precond_cli.formats.result_file import name_text
from precond_cli.formats.selection import Selection, Wanted, listed

Label = str | int | float


def read_labels(text: str) -> tuple[NDArray[Any], str | None]:
    """With the name of their array."""
    address = parse_address(text)
    with error_context(address.path), ExitStack() as cleanup:
        source = open_unpacked(address.path, cleanup)
        if address.pattern is None and is_text(source):
            return np.array(source.read_text().rstrip("\n").split("\n"), object), None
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
        return values, name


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
