"""An input's bytes: a file or a pipe, with a cursor for reading headers."""

import io
import os
import re
import select
import stat
import zlib
from types import SimpleNamespace
from typing import Any, NamedTuple

from precond_cli.errors import InputError, ResourceError, parameter
from precond_cli.formats.storage.files import PIECE, File, Readable, cut_short, widen_pipe
from precond_cli.formats.storage.scratch import Spool, scratch_file

_READ_AHEAD = 4096
_READ_AHEAD_IN_TEXT = 1 << 16
_NOT_SPACE = re.compile(rb"\S")
_FULL_SPOOL = 64 << 20
_LARGEST_PIPE_READ = 64 << 20


class MemoryLimit(NamedTuple):
    """For the few things that a reader has to hold whole."""

    size: int | None = None

    def require(self, needed: int, what: str) -> None:
        if self.size is not None and needed > self.size:
            raise ResourceError(
                f"{what} needs more memory than the {self.size >> 20}M that is allowed",
                hint=f"raise {parameter('max_memory')}, or save the array as .npy",
            )


class _Spools:
    """Arrays share a spool, since there may be thousands, and each spool may be an open file.

    When it is full, another is begun. The full one is freed with the last array that uses it.
    """

    def __init__(self) -> None:
        self._latest = Spool()

    def current(self) -> Spool:
        if self._latest.size >= _FULL_SPOOL:
            self._latest = Spool()
        return self._latest


class Source:
    """Headers are read at the cursor. Values are read from `data`, by offset."""

    data: Readable

    def __init__(self, path: str) -> None:
        self.path = path
        self.position = 0
        self.memory = MemoryLimit()
        self._spools = _Spools()
        self._ahead = bytearray()  # The bytes from the cursor on that have been read already.

    def spool(self) -> Spool:
        """The place for what is copied or decoded from this input."""
        return self._spools.current()

    def share_memory_with(self, other: "Source") -> None:
        """Use the other's limit and spools, since both are parts of one input."""
        self.memory = other.memory
        self._spools = other._spools

    def _fetch(self, count: int) -> bytes:
        """Up to `count` bytes that follow those read ahead; none at the end."""
        raise NotImplementedError

    def advance_to(self, position: int) -> None:
        """Move the cursor forward, past data that must exist."""
        raise NotImplementedError

    def require(self, count: int) -> None:
        """Refuse a header that claims more than is left, where that can be known."""

    def whole_file(self) -> "FileSource":
        """The same input with random access. Call it before moving the cursor."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def _read_ahead(self, count: int = 0) -> bool:
        """Fetch some more bytes, `count` if possible. False at the end of the input."""
        # Doubling what is held keeps a long search to few reads.
        wanted = max(count, _READ_AHEAD, len(self._ahead))
        more = self._fetch(min(wanted, PIECE))
        self._ahead += more
        return bool(more)

    def _drop(self, count: int) -> None:
        del self._ahead[:count]
        self.position += count

    def peek(self, count: int) -> bytes:
        """The next `count` bytes, or fewer at the end."""
        while len(self._ahead) < count:
            if not self._read_ahead(count - len(self._ahead)):
                break
        return bytes(self._ahead[:count])

    def read(self, count: int) -> bytes:
        self.require(count)
        data = self.peek(count)
        if len(data) < count:
            raise cut_short()
        self._drop(count)
        return data

    def read_up_to(self, count: int) -> bytes:
        return self.read(len(self.peek(count)))

    def skip_space(self) -> bool:
        """Move the cursor past white space, and say whether anything follows."""
        while self.peek(1).isspace():
            other = _NOT_SPACE.search(self._ahead)
            self._drop(other.start() if other else len(self._ahead))
        return bool(self._ahead)

    def match(self, pattern: re.Pattern[bytes], limit: int) -> re.Match[bytes] | None:
        """Match at the cursor, without waiting for a pipe to give more than it takes."""
        while True:
            if found := pattern.match(bytes(self._ahead[:limit])):
                return found
            if len(self._ahead) >= limit:
                return None
            if not self._read_ahead():
                return None

    def read_through(self, mark: bytes) -> bytes:
        """The next bytes, as far as the first `mark` at most. Empty at the end."""
        if not self._ahead:
            self._read_ahead(_READ_AHEAD_IN_TEXT)
        at = self._ahead.find(mark)
        return self.read(len(self._ahead) if at < 0 else at + 1)


class FileSource(Source):
    data: File

    def __init__(self, path: str, file: File, *, reachable_by_path: bool) -> None:
        super().__init__(path)
        self.data = file
        self.size = file.size
        self.reachable_by_path = reachable_by_path  # Whether a library could open `path` itself.

    def at(self, position: int) -> "FileSource":
        """Another cursor in the same file."""
        other = FileSource(self.path, self.data, reachable_by_path=self.reachable_by_path)
        other.position = position
        other.share_memory_with(self)
        return other

    def read_range(self, offset: int, count: int) -> bytes:
        return os.pread(self.data.raw.fileno(), count, offset)

    def _fetch(self, count: int) -> bytes:
        offset = self.position + len(self._ahead)
        return self.read_range(offset, count) if offset < self.size else b""

    def require(self, count: int) -> None:
        left = self.size - self.position
        if count > left:
            raise InputError(f"truncated: a header promises {count:,} bytes, and {left:,} follow")

    def advance_to(self, position: int) -> None:
        self.require(position - self.position)
        self._drop(position - self.position)

    def whole_file(self) -> "FileSource":
        return self

    def close(self) -> None:
        self.data.close()


class StreamSource(Source):
    """An input that can be read only once, in order. It is its own `data`."""

    seekable = False

    @property
    def data(self) -> Readable:  # type: ignore[override]
        return self

    def _receive(self, buffer: memoryview) -> int:
        """Fill some of the buffer, and give the number of bytes. It is 0 only at the end."""
        raise NotImplementedError

    def _fetch(self, count: int) -> bytes:
        buffer = memoryview(bytearray(count))
        received = self._receive(buffer)
        return bytes(buffer[:received])

    def advance_to(self, position: int) -> None:
        if position < self.position:
            raise RuntimeError(f"{self.path} is a pipe, and must be read in order")
        while self.position < position:
            self.read(min(position - self.position, PIECE))

    def read_at(self, buffer: memoryview, offset: int) -> None:
        self.advance_to(offset)
        filled = min(len(buffer), len(self._ahead))
        buffer[:filled] = self.read(filled)
        while filled < len(buffer):
            count = self._receive(buffer[filled:])
            if count == 0:
                raise cut_short()
            filled += count
            self.position += count

    def whole_file(self) -> FileSource:
        file = scratch_file()
        if not self._ahead:
            self._read_ahead(PIECE)
        while self._ahead:
            file.write_at(self._ahead, self.position)
            self._drop(len(self._ahead))
            self._read_ahead(PIECE)
        copy = FileSource(self.path, file, reachable_by_path=False)
        copy.share_memory_with(self)
        return copy


class PipeSource(StreamSource):
    def __init__(self, path: str, descriptor: int) -> None:
        super().__init__(path)
        self._pipe = io.FileIO(descriptor)
        widen_pipe(descriptor)

    def _receive(self, buffer: memoryview) -> int:
        while True:
            count = self._pipe.readinto(buffer[:_LARGEST_PIPE_READ])
            if count is not None:
                return count
            select.select([self._pipe], [], [])  # Some parents hand down non-blocking pipes.

    def close(self) -> None:
        self._pipe.close()


class GzipSource(StreamSource):
    def __init__(self, packed: Source) -> None:
        import gzip

        super().__init__(packed.path)
        self.share_memory_with(packed)
        file: Any = SimpleNamespace(read=packed.read_up_to)
        self._unpacked = gzip.GzipFile(fileobj=file, mode="rb")

    def _receive(self, buffer: memoryview) -> int:
        try:
            return self._unpacked.readinto1(buffer[:PIECE])
        except (EOFError, OSError, zlib.error) as error:
            raise InputError(f"the gzip file is truncated or damaged ({error})") from error

    def close(self) -> None:
        """The packed source is closed by whoever opened it."""


def open_source(path: str) -> Source:
    descriptor = os.dup(0) if path == "-" else os.open(path, os.O_RDONLY)
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISDIR(mode):
        os.close(descriptor)
        raise InputError("is a directory", hint="name the files in it, such as DIR/*.npy")
    if stat.S_ISREG(mode):
        # Standard input may be a file of which another program has read a part. The rest is a pipe.
        is_partly_read = path == "-" and os.lseek(descriptor, 0, os.SEEK_CUR) > 0
        if not is_partly_read:
            is_descriptor = path in ("-", "/dev/stdin") or path.startswith("/dev/fd/")
            return FileSource(path, File(descriptor, path), reachable_by_path=not is_descriptor)
    if os.isatty(descriptor):
        os.close(descriptor)
        raise InputError("is a terminal", hint="pipe an array in, or name a file")
    return PipeSource(path, descriptor)
