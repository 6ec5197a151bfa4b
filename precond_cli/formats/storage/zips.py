"""The members of a zip file, as bytes at offsets."""

import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from precond_cli.errors import InputError, PrecondError
from precond_cli.formats.storage.files import PIECE, File, Readable, bytes_of, cut_short
from precond_cli.formats.storage.scratch import Memory, scratch
from precond_cli.formats.storage.source import FileSource

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # It ends with the lengths of two fields that follow it.
_LOCAL_SIGNATURE = b"PK\x03\x04"
_END_SIGNATURE = b"PK\x05\x06"
_END_RECORD_SIZE = 22
_HAS_DESCRIPTOR = 0x08  # A flag: the member's checksum and sizes follow its data.
_DESCRIPTOR_SIZES = (12, 16, 20, 24)
_BEST_DEFLATE_RATIO = 1032
_SAVED_TWICE = (
    "several saves may have gone into one file, as in a .distcp checkpoint: "
    "save one dict of them all, or each to a file of its own"
)


@contextmanager
def _unzipping() -> Iterator[None]:
    """Damage comes out of zipfile and its decompressors as a dozen kinds of exception."""
    try:
        yield
    except (PrecondError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"the zip file is truncated or damaged ({error})") from error


class Archive:
    def __init__(self, source: FileSource) -> None:
        self.source = source
        self._lock = threading.Lock()  # ZipFile counts its open members without one.
        with _unzipping():
            self._zip = zipfile.ZipFile(source.data.raw)
        self._require_every_byte_listed()
        self.members = [member for member in self._zip.infolist() if not member.is_dir()]

    def _require_every_byte_listed(self) -> None:
        """zipfile reads the list at the file's end, and passes over whatever is not on it."""
        end = 0  # Of the member before.
        allowed_gaps = [0]
        for member in sorted(self._zip.infolist(), key=lambda member: member.header_offset):
            if member.header_offset - end not in allowed_gaps:
                raise _unlisted(end, member.header_offset)
            end = self.start_of(member) + member.compress_size
            allowed_gaps = [0, *_DESCRIPTOR_SIZES] if member.flag_bits & _HAS_DESCRIPTOR else [0]
        if self._zip.start_dir - end not in allowed_gaps:
            raise _unlisted(end, self._zip.start_dir)
        last_record = self.source.size - _END_RECORD_SIZE - len(self._zip.comment)
        if self.source.read_range(last_record, len(_END_SIGNATURE)) != _END_SIGNATURE:
            raise InputError("more data follows the end of the zip file", hint=_SAVED_TWICE)

    def start_of(self, member: zipfile.ZipInfo) -> int:
        """Where its data begins."""
        if not 0 <= member.header_offset <= self.source.size - _LOCAL_HEADER.size:
            raise cut_short()
        header = self.source.read_range(member.header_offset, _LOCAL_HEADER.size)
        signature, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        if signature != _LOCAL_SIGNATURE:
            raise InputError("the zip file is damaged: a member is not where its list says")
        return int(member.header_offset + _LOCAL_HEADER.size + name_length + extra_length)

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

    def could_hold(self, member: zipfile.ZipInfo) -> bool:
        """Whether the size that the member claims could be unpacked from the bytes it has."""
        return member.file_size <= min(member.compress_size, self.source.size) * _BEST_DEFLATE_RATIO

    def data(
        self, member: zipfile.ZipInfo, header_size: int = 0, *, has_checksum: bool = True
    ) -> Readable:
        """The member's bytes after its first `header_size`. A compressed one is always checked."""
        if member.compress_type == zipfile.ZIP_STORED:
            return _StoredMember(self, member, header_size, has_checksum)
        return _CompressedMember(self, member, header_size)


def _unlisted(start: int, stop: int) -> InputError:
    if stop < start:
        return InputError("the zip file is damaged: its members overlap")
    cause = f"bytes {start:,} to {stop:,} of the zip file belong to nothing that it lists"
    return InputError(cause, hint=_SAVED_TWICE)


def read_exactly(stream: IO[bytes], count: int) -> bytes:
    data = stream.read(count)
    if len(data) < count:
        raise cut_short()
    return data


class _StoredMember:
    """Values that are read in place. The first read also checks the whole member's checksum."""

    seekable = True

    def __init__(
        self, archive: Archive, member: zipfile.ZipInfo, header_size: int, has_checksum: bool
    ) -> None:
        source = archive.source
        self._start = archive.start_of(member)
        if self._start + member.file_size > source.size:
            raise cut_short()
        self._file = source.data
        self._member = member
        self._header_size = header_size
        self._needs_check = has_checksum
        self._checking = threading.Lock()

    def read_at(self, buffer: memoryview, offset: int) -> None:
        self._file.read_at(buffer, self._start + self._header_size + offset)
        with self._checking:
            if not self._needs_check:
                return
            if self._header_size + len(buffer) == self._member.file_size:
                # The buffer holds all the values, so only the header has to be read again.
                checksum = zlib.crc32(buffer, self._checksum(self._header_size))
            else:
                checksum = self._checksum(self._member.file_size)
            if checksum != self._member.CRC:
                raise InputError("damaged: its CRC-32 checksum is wrong")
            self._needs_check = False

    def _checksum(self, size: int) -> int:
        """Of the member's first `size` bytes."""
        buffer = bytes_of(np.empty(min(size, PIECE), np.uint8))
        checksum = 0
        for done in range(0, size, PIECE):
            piece = buffer[: size - done]
            self._file.read_at(piece, self._start + done)
            checksum = zlib.crc32(piece, checksum)
        return checksum


class _CompressedMember:
    """Values that are unpacked into the caller's memory if it wants them all, else into scratch."""

    seekable = True

    def __init__(self, archive: Archive, member: zipfile.ZipInfo, header_size: int) -> None:
        self._archive = archive
        self._member = member
        self._header_size = header_size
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
        """Each with its offset. With the last piece, zipfile checks the checksum."""
        with self._archive.open(self._member) as stream:
            read_exactly(stream, self._header_size)
            for start in range(0, self._size, PIECE):
                yield start, read_exactly(stream, min(PIECE, self._size - start))
