"""NumPy's .npz: a zip file of .npy records. Results are written uncompressed, as by np.savez."""

import posixpath
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import IO, Any, NamedTuple, cast

import numpy as np

from precond_cli.errors import InputError
from precond_cli.formats import npy, refusals
from precond_cli.formats.base import (
    ArraySink,
    Contents,
    Entry,
    FormatWriter,
    Scalar,
    StoredArray,
    UnusableArray,
)
from precond_cli.formats.result_file import FIELDS, SIGNATURE_KEY, STAMP, Names, recorded_settings
from precond_cli.formats.storage.files import PIECE, Bytes, File, copy
from precond_cli.formats.storage.library_file import LibraryFile
from precond_cli.formats.storage.records import RecordSink
from precond_cli.formats.storage.scratch import Memory, scratch
from precond_cli.formats.storage.source import FileSource
from precond_cli.formats.storage.zips import Archive, read_exactly

SETTING_SUFFIX = "_setting"  # For a setting that has the name of a field.


def _header(archive: Archive, member: zipfile.ZipInfo) -> npy.Header:
    with archive.open(member) as stream:
        if not member.filename.endswith(".npy"):
            raise UnusableArray("not a .npy record")
        header = npy.read_header(partial(read_exactly, stream))
    if header.size + header.data_size != member.file_size or not archive.could_hold(member):
        raise InputError("truncated or damaged: its size is not what its header promises")
    return header


def _array(archive: Archive, member: zipfile.ZipInfo) -> StoredArray:
    header = _header(archive, member)
    return header.array(archive.data(member, header.size), offset=0)


def _scalar(archive: Archive, member: zipfile.ZipInfo) -> object:
    """The value of a 0-d array, or None."""
    try:
        header = _header(archive, member)
    except UnusableArray:
        return None
    if header.shape != () or header.data_size == 0:
        return None
    with archive.open(member) as stream:
        return np.frombuffer(stream.read(), header.dtype, offset=header.size).item()


def _key(member: zipfile.ZipInfo) -> str:
    return member.filename.removesuffix(".npy")


def _settings(archive: Archive) -> dict[str, object]:
    """A result file keeps its settings as 0-d arrays outside any group. These, by their keys."""
    top = {_key(member): member for member in archive.members if "/" not in member.filename}
    if SIGNATURE_KEY not in top:
        return {}
    found = {key: _scalar(archive, member) for key, member in top.items() if key not in FIELDS}
    return {key: value for key, value in found.items() if value is not None}


def _is_scipy_sparse(archive: Archive) -> bool:
    keys = set(map(_key, archive.members))
    has_indices = not keys.isdisjoint({"indptr", "row", "coords", "offsets"})
    return has_indices and keys.issuperset({"format", "shape", "data"})


def contents(source: FileSource, cleanup: ExitStack) -> Contents:
    archive = Archive(source)
    if any(posixpath.basename(member.filename) == "data.pkl" for member in archive.members):
        from precond_cli.formats.pytorch.read import tensors

        return tensors(archive)
    if _is_scipy_sparse(archive):
        raise refusals.scipy_sparse(source.path)
    scalars = _settings(archive)
    settings = recorded_settings(
        {key.removesuffix(SETTING_SUFFIX): value for key, value in scalars.items()}
    )
    entries = [Entry(_key(member), partial(_array, archive, member)) for member in archive.members]
    if not settings:
        return Contents(entries)
    # Settings are not listed among the arrays, but can be asked for by name.
    arrays = [entry for entry in entries if entry.name not in scalars]
    unlisted = {entry.name: entry for entry in entries if entry.name in scalars}
    return Contents(arrays, settings, find=unlisted.get)


class _Member:
    """The one member of the zip file that is open."""

    seekable = False

    def __init__(self, stream: IO[bytes], file: LibraryFile) -> None:
        self.stream = stream
        self._file = file
        self._position = 0

    def write_at(self, data: Bytes, offset: int) -> None:
        if offset != self._position:
            raise RuntimeError("a member of a zip file must be written in order")
        self._position += self.stream.write(data)
        self._file.check()


class _Waiting(NamedTuple):
    """A finished record in scratch space."""

    name: str
    store: File | Memory
    size: int


class NpzWriter(FormatWriter):
    """A zip file is written one member at a time.

    So one large array goes straight in. The others are gathered in scratch space, and are copied
    in when no member is open.
    """

    is_container = True

    def __init__(self, path: str, file: File, scratch_folder: str | None) -> None:
        self._file = LibraryFile(file)
        self._zip = zipfile.ZipFile(cast(IO[bytes], self._file), "w")
        self._names = Names(path)
        self._scratch_folder = scratch_folder
        self._settings = dict(STAMP)
        self._open: _Member | None = None
        self._waiting: list[_Waiting] = []

    def create(
        self,
        group: str | None,
        field: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        *,
        in_order: bool = True,
    ) -> ArraySink:
        name = self._names.claim(group, field)
        record = npy.record(shape, dtype)
        if in_order and not self._open and record.size > PIECE:
            member = self._begin(name, record.size)
            return RecordSink(member, 0, record, on_finish=self._end_and_catch_up)
        store = scratch(record.size, self._scratch_folder)

        def enqueue() -> None:
            self._waiting.append(_Waiting(name, store, record.size))
            self._catch_up()

        return RecordSink(store, 0, record, on_finish=enqueue)

    def _begin(self, name: str, size: int) -> _Member:
        member = zipfile.ZipInfo(f"{name}.npy")
        member.file_size = size  # From this, zipfile knows when it needs zip64.
        member.external_attr = 0o644 << 16  # The upper half holds Unix permissions.
        self._open = _Member(self._zip.open(member, "w"), self._file)
        return self._open

    def _end(self) -> None:
        if self._open:
            self._open.stream.close()
            self._open = None

    def _end_and_catch_up(self) -> None:
        self._end()
        self._catch_up()

    def _catch_up(self) -> None:
        while self._waiting and not self._open:
            waiting = self._waiting.pop(0)
            member = self._begin(waiting.name, waiting.size)
            copy(waiting.store, member, size=waiting.size)
            self._end()
            waiting.store.close()

    def record_settings(self, settings: Mapping[str, Scalar]) -> None:
        self._settings.update(settings)

    def complete(self) -> None:
        for key, value in self._settings.items():
            name = key + SETTING_SUFFIX if key in FIELDS else key
            scalar = np.asarray(value)
            data = npy.record(scalar.shape, scalar.dtype).header(0) + scalar.tobytes()
            self._begin(name, len(data)).write_at(data, 0)
            self._end()
        self._zip.close()
        self._file.complete()

    def abandon(self) -> None:
        self._file.abandon()
        self._end()
        self._zip.close()
