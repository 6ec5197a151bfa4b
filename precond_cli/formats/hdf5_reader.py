"""Reading HDF5 files: their groups, links and settings."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o

from precond_cli.errors import InputError
from precond_cli.formats.base import NO_SETTINGS, Contents, Entry, Setting, UnusableArray
from precond_cli.formats.hdf5_datasets import load_dataset
from precond_cli.formats.hdf5_library import LIBRARY_ERRORS, OpenFile, open_file, reading
from precond_cli.formats.layout import (
    SIGNATURE_KEY,
    name_bytes,
    name_text,
    recorded_settings,
)
from precond_cli.formats.source import FileSource

_MATLAB_INTERNALS = ("/#refs#", "/#subsystem#")


def contents(source: FileSource, cleanup: ExitStack) -> Contents:
    with reading():
        file = open_file(source)
        cleanup.callback(file.close)
        return Contents(_entries(file), _settings(file), partial(_find, file))


def _settings(file: OpenFile) -> Mapping[str, Setting]:
    if not h5a.exists(file.id, SIGNATURE_KEY.encode()):
        return NO_SETTINGS
    keys: list[bytes] = []
    h5a.iterate(file.id, keys.append)
    return recorded_settings({name_text(key): _scalar(h5a.open(file.id, key)) for key in keys})


def _scalar(attribute: Any) -> object:
    """Strings of variable length are left alone: if their heap is damaged, HDF5 never returns."""
    try:
        dtype = attribute.dtype
    except TypeError:
        return None
    if attribute.shape != () or dtype.kind not in "biufS":
        return None
    value = np.empty((), dtype)
    attribute.read(value)
    return name_text(value.item()) if dtype.kind == "S" else value.item()


def _find(file: OpenFile, name: str) -> Entry | None:
    if not file.source.reachable_by_path:
        return None  # Each link on the way must be looked at.
    name = "/" + name.strip("/")
    try:
        found = h5o.open(file.id, name_bytes(name))
    except LIBRARY_ERRORS:
        return None
    return _dataset_entry(file, name) if isinstance(found, h5d.DatasetID) else None


def _dataset_entry(file: OpenFile, name: str) -> Entry:
    """It keeps the name, since an open dataset would keep a linked file open too."""
    return Entry(name, partial(load_dataset, file, name))


def _entries(file: OpenFile) -> Iterator[Entry]:
    with reading():
        yield from _walk(file, h5g.open(file.id, b"/"), "", ())


def _walk(file: OpenFile, group: Any, prefix: str, above: tuple[Any, ...]) -> Iterator[Entry]:
    """Follow every link, which h5py's `visit` does not, except those that lead in a circle."""
    if group in above:
        return
    links: list[bytes] = []
    group.links.iterate(links.append)
    for link in links:
        name = f"{prefix}/{name_text(link)}"
        if name in _MATLAB_INTERNALS:
            yield Entry(name, partial(_fail, UnusableArray("part of MATLAB's cells and objects")))
            continue
        try:
            child = _follow(file, group, link)
        except InputError as error:
            yield Entry(name, partial(_fail, error), is_broken_link=True)
            continue
        if isinstance(child, h5g.GroupID):
            yield from _walk(file, child, name, (*above, group))
        elif isinstance(child, h5d.DatasetID):
            yield _dataset_entry(file, name)


def _follow(file: OpenFile, group: Any, link: bytes) -> Any:
    kind = group.links.get_info(link).type
    if kind == h5l.TYPE_HARD:
        with reading():
            return h5o.open(group, link)
    target = group.links.get_val(link)
    if kind == h5l.TYPE_EXTERNAL:
        file.require_path("links to another file")
        target = b":".join(target)
    try:
        return h5o.open(group, link)
    except LIBRARY_ERRORS:
        hint = "restore what it leads to, or choose the other arrays with FILE:NAME"
        raise InputError(f"a broken link to {os.fsdecode(target)}", hint=hint) from None


def _fail(error: InputError) -> NoReturn:
    raise error
