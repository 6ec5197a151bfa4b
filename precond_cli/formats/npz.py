"""NumPy's .npz: a zip file of .npy records. Results are written uncompressed, as by np.savez."""

import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any, cast

import numpy as np

from precond_cli.errors import InputError, PrecondError
from precond_cli.formats import npy, refusals
from precond_cli.formats.base import (
    ArraySink,
    Contents,
    Entry,
    Scalar,
    StoredArray,
    UnusableArray,
    Writer,
)
from precond_cli.formats.result_file import FIELDS, SIGNATURE_KEY, STAMP, Names, recorded_settings
from precond_cli.formats.storage.files import (
    PIECE,
    Bytes,
    File,
    LibraryFile,
    Memory,
    bytes_of,
    copy,
    cut_short,
    scratch,
)
from precond_cli.formats.storage.records import RecordSink
from precond_cli.formats.storage.source import FileSource

SETTING_SUFFIX = "_setting"  # For a setting that has the name of a field.
_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of two fields that follow it.
_BEST_DEFLATE_RATIO = 1032


@contextmanager
def _unzipping() -> Iterator[None]:
    """Damage comes out of zipfile and its decompressors as a dozen kinds of exception."""
    try:
        yield
    except (PrecondError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"the .npz file is truncated or damaged ({error})") from error


class _Archive:
    def __init__(self, source: FileSource) -> None:
        self.source = source
        self._lock = threading.Lock()  # ZipFile counts its open members without one.
        with _unzipping():
            self._zip = zipfile.ZipFile(source.data.raw)
        self.members = [member for member in self._zip.infolist() if member.file_size]

    @contextmanager
    def open(self, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
        with _unzipping():
            with self._lock:
                stream = self._zip.open(member)
            try:
                yield stream
            finally:
                with self._lock:
                    stream.close()

    def header(self, member: zipfile.ZipInfo) -> npy.Header:
        with self.open(member) as stream:
            if not member.filename.endswith(".npy"):
                raise UnusableArray("not a .npy record")
            header = npy.read_header(partial(_read_exactly, stream))
        most = min(member.compress_size, self.source.size) * _BEST_DEFLATE_RATIO
        if header.size + header.data_size != member.file_size or member.file_size > most:
            raise InputError("truncated or damaged: its size is not what its header promises")
        return header

    def array(self, member: zipfile.ZipInfo) -> StoredArray:
        header = self.header(member)
        stored = member.compress_type == zipfile.ZIP_STORED
        kind = _StoredMember if stored else _CompressedMember
        return header.array(kind(self, member, header.size), 0)

    def scalar(self, member: zipfile.ZipInfo) -> object:
        """The value of a 0-d array, or None."""
        try:
            header = self.header(member)
        except UnusableArray:
            return None
        if header.shape or not header.data_size:
            return None
        with self.open(member) as stream:
            return np.frombuffer(stream.read(), header.dtype, offset=header.size).item()


def _read_exactly(stream: IO[bytes], count: int) -> bytes:
    if len(data := stream.read(count)) < count:
        raise cut_short()
    return data


class _StoredMember:
    """Values that are read in place, once the member's checksum has been seen to hold."""

    seekable = True

    def __init__(self, archive: _Archive, member: zipfile.ZipInfo, header_size: int) -> None:
        source = archive.source
        lengths = _LOCAL_HEADER.unpack(source.read_range(member.header_offset, _LOCAL_HEADER.size))
        self._start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if self._start + member.file_size > source.size:
            raise cut_short()
        self._file, self._member, self._header_size = source.data, member, header_size
        self._checked = False
        self._checking = threading.Lock()

    def read_at(self, buffer: memoryview, offset: int) -> None:
        self._file.read_at(buffer, self._start + self._header_size + offset)
        with self._checking:
            if self._checked:
                return
            if self._header_size + len(buffer) == self._member.file_size:
                checksum = zlib.crc32(buffer, self._checksum(self._header_size))
            else:
                checksum = self._checksum(self._member.file_size)
            if checksum != self._member.CRC:
                raise InputError("damaged: its CRC-32 checksum is wrong")
            self._checked = True

    def _checksum(self, size: int) -> int:
        buffer, checksum = bytes_of(np.empty(min(size, PIECE), np.uint8)), 0
        for done in range(0, size, PIECE):
            piece = buffer[: size - done]
            self._file.read_at(piece, self._start + done)
            checksum = zlib.crc32(piece, checksum)
        return checksum


class _CompressedMember:
    """Values that are unpacked once: into the caller's memory if it wants them all."""

    seekable = True

    def __init__(self, archive: _Archive, member: zipfile.ZipInfo, header_size: int) -> None:
        self._archive, self._member, self._header_size = archive, member, header_size
        self._size = member.file_size - header_size
        self._unpacked: File | Memory | None = None
        self._unpacking = threading.Lock()

    def read_at(self, buffer: memoryview, offset: int) -> None:
        if len(buffer) == self._size and not self._unpacked:
            for start, piece in self._pieces():
                buffer[start : start + len(piece)] = piece
            return
        with self._unpacking:
            if not self._unpacked:
                store = scratch(self._size)
                for start, piece in self._pieces():
                    store.write_at(piece, start)
                self._unpacked = store
        self._unpacked.read_at(buffer, offset)

    def _pieces(self) -> Iterator[tuple[int, bytes]]:
        """With the last piece, zipfile checks the checksum."""
        with self._archive.open(self._member) as stream:
            _read_exactly(stream, self._header_size)
            for start in range(0, self._size, PIECE):
                yield start, _read_exactly(stream, min(PIECE, self._size - start))


def _key(member: zipfile.ZipInfo) -> str:
    return member.filename.removesuffix(".npy")


def _settings(archive: _Archive) -> dict[str, object]:
    """By their members' keys: the 0-d arrays at the top of a result file that are no fields."""
    top = {_key(member): member for member in archive.members if "/" not in member.filename}
    if SIGNATURE_KEY not in top:
        return {}
    found = {key: archive.scalar(member) for key, member in top.items() if key not in FIELDS}
    return {key: value for key, value in found.items() if value is not None}


def contents(source: FileSource, cleanup: ExitStack) -> Contents:
    archive = _Archive(source)
    members = archive.members
    if any(member.filename.rpartition("/")[2] == "data.pkl" for member in members):
        raise refusals.pytorch(source.path)
    keys = set(map(_key, members))
    if {"format", "shape", "data"} <= keys and keys & {"indptr", "row", "coords", "offsets"}:
        raise refusals.scipy_sparse(source.path)
    scalars = _settings(archive)
    settings = recorded_settings({k.removesuffix(SETTING_SUFFIX): v for k, v in scalars.items()})
    entries = [Entry(_key(member), partial(archive.array, member)) for member in members]
    hidden = {entry.name: entry for entry in entries if settings and entry.name in scalars}
    return Contents([entry for entry in entries if entry.name not in hidden], settings, hidden.get)


class _Member:
    """The one member of the zip file that is open."""

    seekable = False

    def __init__(self, stream: IO[bytes], file: LibraryFile) -> None:
        self.stream, self._file = stream, file
        self._position = 0

    def write_at(self, data: Bytes, offset: int) -> None:
        if offset != self._position:
            raise RuntimeError("a member of a zip file must be written in order")
        self._position += self.stream.write(data)
        self._file.check()


class NpzWriter(Writer):
    """Members follow one another. One large array streams in, and the others wait their turn."""

    is_container = True

    def __init__(self, path: str, file: File, scratch_folder: str | None) -> None:
        self._file = LibraryFile(file)
        self._zip = zipfile.ZipFile(cast(IO[bytes], self._file), "w")
        self._names = Names(path)
        self._scratch_folder = scratch_folder
        self._settings = dict(STAMP)
        self._open: _Member | None = None
        self._waiting: list[tuple[str, File | Memory, int]] = []

    def create(
        self,
        group: str | None,
        field: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        *,
        in_order: bool = True,
    ) -> ArraySink:
        name, record = self._names.claim(group, field), npy.record(shape, dtype)
        if in_order and not self._open and record.size > PIECE:
            return RecordSink(self._begin(name, record.size), 0, record, self._end_and_catch_up)
        store = scratch(record.size, self._scratch_folder)

        def enqueue() -> None:
            self._waiting.append((name, store, record.size))
            self._catch_up()

        return RecordSink(store, 0, record, enqueue)

    def _begin(self, name: str, size: int) -> _Member:
        member = zipfile.ZipInfo(f"{name}.npy")
        member.file_size = size  # From this, zipfile knows when it needs zip64.
        member.external_attr = 0o644 << 16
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
            name, store, size = self._waiting.pop(0)
            copy(store, 0, size, self._begin(name, size))
            self._end()
            store.close()

    def record_settings(self, settings: Mapping[str, Scalar]) -> None:
        self._settings.update(settings)

    def complete(self) -> None:
        for key, value in self._settings.items():
            name, values = key + SETTING_SUFFIX if key in FIELDS else key, np.asarray(value)
            data = npy.record((), values.dtype).header(0) + values.tobytes()
            self._begin(name, len(data)).write_at(data, 0)
            self._end()
        self._zip.close()
        self._file.complete()

    def abandon(self) -> None:
        self._file.abandon()
        self._end()
        self._zip.close()


writer = NpzWriter
