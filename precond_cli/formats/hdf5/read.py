"""Reading HDF5: its groups, links and settings. `datasets` makes an array of each dataset."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o

from precond_cli.errors import InputError
from precond_cli.formats import refusals
from precond_cli.formats.base import NO_SETTINGS, Contents, Entry, Scalar, UnusableArray
from precond_cli.formats.hdf5.datasets import load_dataset
from precond_cli.formats.hdf5.library import LIBRARY_ERRORS, OpenFile, open_file, translating_errors
from precond_cli.formats.result_file import SIGNATURE_KEY, name_bytes, name_text, recorded_settings
from precond_cli.formats.storage.source import FileSource

_MATLAB_INTERNALS = ("/#refs#", "/#subsystem#")
_SPARSE_PARTS = {b"data", b"indices", b"indptr"}


def contents(source: FileSource, cleanup: ExitStack) -> Contents:
    with translating_errors():
        file = open_file(source)
        cleanup.callback(file.close)
        return Contents(_entries(file), _settings(file), find=partial(_find, file), may_link=True)


def _settings(file: OpenFile) -> Mapping[str, Scalar]:
    if not h5a.exists(file.id, SIGNATURE_KEY.encode()):
        return NO_SETTINGS
    keys: list[bytes] = []
    h5a.iterate(file.id, keys.append)
    return recorded_settings({name_text(key): _scalar(h5a.open(file.id, key)) for key in keys})


def _scalar(attribute: Any) -> object:
    """The value of an attribute that is one number or one string of fixed length, or None.

    Strings of variable length are left alone: if their heap is damaged, HDF5 never returns.
    """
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
        return None  # Only the full walk refuses the external links of a piped file.
    name = "/" + name.strip("/")
    try:
        found = h5o.open(file.id, name_bytes(name))
    except LIBRARY_ERRORS:
        return None
    return _dataset_entry(file, name) if isinstance(found, h5d.DatasetID) else None


def _dataset_entry(file: OpenFile, name: str) -> Entry:
    """The entry holds a name, because an open dataset would keep a linked file open."""
    return Entry(name, partial(load_dataset, file, name))


def _entries(file: OpenFile) -> Iterator[Entry]:
    with translating_errors():
        yield from _walk(file, h5g.open(file.id, b"/"), prefix="", above=())


def _walk(file: OpenFile, group: Any, prefix: str, above: tuple[Any, ...]) -> Iterator[Entry]:
    """Follow every link, which h5py's `visit` does not, except those that lead in a circle."""
    if group in above:
        return
    links: list[bytes] = []
    group.links.iterate(links.append)
    if refusal := _refusal_of_group(file, group, prefix, links):
        yield Entry.failing(prefix or "/", refusal)
        return
    for link in links:
        name = f"{prefix}/{name_text(link)}"
        if name in _MATLAB_INTERNALS:
            yield Entry.failing(name, UnusableArray("part of MATLAB's cells and objects"))
            continue
        try:
            child = _follow(file, group, link)
        except InputError as error:
            yield Entry.failing(name, error)._replace(is_broken_link=True)
            continue
        if isinstance(child, h5g.GroupID):
            yield from _walk(file, child, prefix=name, above=(*above, group))
        elif isinstance(child, h5d.DatasetID):
            yield _dataset_entry(file, name)


def _refusal_of_group(
    file: OpenFile, group: Any, name: str, links: list[bytes]
) -> InputError | None:
    """For a group whose datasets are the parts of one matrix, and mean nothing apart."""
    if _SPARSE_PARTS.issubset(links) or h5a.exists(group, b"MATLAB_sparse"):
        return refusals.sparse("save it dense, or choose other arrays with FILE:NAME")
    if h5a.exists(group, b"pandas_type"):
        pandas_type = str(_scalar(h5a.open(group, b"pandas_type")))
        if not pandas_type.startswith("series"):
            return refusals.pandas_frame(file.source.path, name or "/")
    return None


def _follow(file: OpenFile, group: Any, link: bytes) -> Any:
    kind = group.links.get_info(link).type
    if kind == h5l.TYPE_HARD:
        with translating_errors():
            return h5o.open(group, link)
    target = group.links.get_val(link)
    if kind == h5l.TYPE_EXTERNAL:
        file.require_path("links to another file")
        target = b":".join(target)  # The file, and the name in it.
    try:
        return h5o.open(group, link)
    except LIBRARY_ERRORS:
        hint = "restore what it leads to, or choose the other arrays with FILE:NAME"
        raise InputError(f"a broken link to {os.fsdecode(target)}", hint=hint) from None
