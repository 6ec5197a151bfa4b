"""Bytes at offsets, in files and in pipes."""

import fcntl
import io
import os
import select
import threading
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError, error_context

Bytes = bytes | bytearray | memoryview
PIECE = 1 << 20  # Copies go in pieces that stay in the processor's cache.
_LARGEST_CALL = 1 << 30  # macOS refuses to move 2 GiB at once.
_WRITE_BACK_EVERY = 32 << 20
_SPOOLED_IN_MEMORY = 4 << 20


class Readable(Protocol):
    seekable: bool

    def read_at(self, buffer: memoryview, offset: int) -> None: ...


class Writable(Protocol):
    seekable: bool

    def write_at(self, data: Bytes, offset: int) -> None: ...


def bytes_of(array: NDArray[Any]) -> memoryview:
    """The array's own memory. NumPy refuses if that is not contiguous."""
    return np.frombuffer(array.data, np.uint8).data


def read_bytes(data: Readable, offset: int, count: int) -> bytearray:
    data.read_at(memoryview(found := bytearray(count)), offset)
    return found


def cut_short() -> InputError:
    return InputError("truncated: the data ends before its header says it should")


class File:
    """An open regular file, for any number of threads."""

    seekable = True

    def __init__(self, descriptor: int, name: str) -> None:
        # Once closed this object refuses, where a bare number could come to mean another file.
        self.raw = io.FileIO(descriptor, "r+")
        self.name = name

    @property
    def size(self) -> int:
        return os.fstat(self.raw.fileno()).st_size

    def read_at(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            count = os.preadv(self.raw.fileno(), [buffer[:_LARGEST_CALL]], offset)
            if not count:
                raise cut_short()
            buffer, offset = buffer[count:], offset + count

    def write_at(self, data: Bytes, offset: int) -> None:
        rest = memoryview(data)
        with error_context(self.name):
            while rest:
                count = os.pwrite(self.raw.fileno(), rest[:_LARGEST_CALL], offset)
                rest, offset = rest[count:], offset + count

    def close(self) -> None:
        self.raw.close()

    def __del__(self) -> None:
        with suppress(AttributeError, OSError):
            self.raw.close()


class LinkedFile:
    """Opened for each read, since one file can link to more than a process may hold open."""

    seekable = True

    def __init__(self, path: str) -> None:
        self._path = path

    def read_at(self, buffer: memoryview, offset: int) -> None:
        File(os.open(self._path, os.O_RDONLY), self._path).read_at(buffer, offset)


class DurableFile(File):
    """A file that goes to the disk while it is written, so that the last fsync is short."""

    def __init__(self, descriptor: int, name: str) -> None:
        super().__init__(descriptor, name)
        self._unsynced = 0
        self._syncing = threading.Lock()
        self._failure: OSError | None = None

    def write_at(self, data: Bytes, offset: int) -> None:
        rest = memoryview(data)
        for start in range(0, len(rest), _WRITE_BACK_EVERY):
            piece = rest[start : start + _WRITE_BACK_EVERY]
            super().write_at(piece, offset + start)
            self._unsynced += len(piece)
            if self._unsynced >= _WRITE_BACK_EVERY and self._syncing.acquire(blocking=False):
                self._unsynced = 0
                threading.Thread(target=self._write_back, daemon=True).start()

    def _write_back(self) -> None:
        try:
            os.fsync(self.raw.fileno())
        except OSError as error:
            self._failure = error  # The kernel reports a lost write only once.
        except ValueError:
            pass  # The file was abandoned and closed.
        finally:
            self._syncing.release()

    def sync(self) -> None:
        with self._syncing:
            if self._failure:
                raise self._failure
            os.fsync(self.raw.fileno())


class Memory:
    """Scratch space that is too small to be worth a temporary file."""

    seekable = True

    def __init__(self, size: int) -> None:
        self._bytes = memoryview(bytearray(size))

    def read_at(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self._bytes[offset : offset + len(buffer)]

    def write_at(self, data: Bytes, offset: int) -> None:
        self._bytes[offset : offset + len(data)] = data

    def close(self) -> None:
        pass


class Spool:
    """Scratch space that grows: in memory while it is small, and then in a temporary file."""

    seekable = True

    def __init__(self) -> None:
        self.size = 0
        self._store: bytearray | File = bytearray()

    def append(self, data: Bytes) -> None:
        """From one thread. Others may read meanwhile."""
        if isinstance(self._store, bytearray) and self.size + len(data) > _SPOOLED_IN_MEMORY:
            file = scratch_file()
            file.write_at(self._store, 0)
            self._store = file
        if isinstance(self._store, bytearray):
            self._store += data
        else:
            self._store.write_at(data, self.size)
        self.size += len(data)

    def read_at(self, buffer: memoryview, offset: int) -> None:
        store = self._store
        if isinstance(store, bytearray):
            buffer[:] = store[offset : offset + len(buffer)]
        else:
            store.read_at(buffer, offset)

    def close(self) -> None:
        if isinstance(self._store, File):
            self._store.close()


class Stream:
    """A pipe or a device, written in order."""

    seekable = False

    def __init__(self, descriptor: int, name: str) -> None:
        self.raw = io.FileIO(descriptor, "w")
        self.name = name
        self._position = 0
        widen_pipe(descriptor)

    def write_at(self, data: Bytes, offset: int) -> None:
        if offset != self._position:
            raise RuntimeError(f"{self.name} is a stream, and must be written in order")
        rest = memoryview(data)
        self._position += len(rest)
        with error_context(self.name):
            while rest:
                count = self.raw.write(rest[:_LARGEST_CALL])
                if count is None:  # Some parents hand down non-blocking pipes.
                    select.select([], [self.raw], [])
                rest = rest[count:]


def widen_pipe(descriptor: int) -> None:
    """Ask for 1 MiB in place of 64 KiB, which saves most of the switches between processes."""
    with suppress(AttributeError, OSError):  # Only on Linux, and only for pipes.
        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, PIECE)


def scratch_file(folder: str | None = None) -> File:
    """A file without a name, which vanishes with the object or the process."""
    import tempfile

    with error_context(folder or "the temporary folder"):
        folder = folder or tempfile.gettempdir()
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            return File(os.dup(file.fileno()), f"a temporary file in {folder}")


def scratch(size: int, folder: str | None = None) -> File | Memory:
    return Memory(size) if size <= PIECE else scratch_file(folder)


def copy(source: Readable, start: int, size: int, target: Writable, offset: int = 0) -> None:
    buffer = memoryview(bytearray(min(size, PIECE)))
    for done in range(0, size, PIECE):
        piece = buffer[: size - done]
        source.read_at(piece, start + done)
        target.write_at(piece, offset + done)


_HEAD = 1 << 17


class LibraryFile:
    """The file object for HDF5 and zipfile. It hides failed writes from them, and joins tiny ones.

    After a failed write these libraries cannot be closed: they try again, complain as they are
    collected, and HDF5 may crash at exit. So the first failure is kept for `check`, and later
    writes vanish. The head of the file, which is all of a small one, stays in memory to the end.
    """

    seekable = True

    def __init__(self, file: File) -> None:
        self._file = file
        self._head = memoryview(bytearray(_HEAD))
        self._position = self._size = 0
        self._failure: Exception | None = None

    def write_at(self, data: Bytes, offset: int) -> None:
        """Write values, past the library and from any thread. This does fail."""
        near = max(0, min(len(data), _HEAD - offset))
        self._head[offset : offset + near] = data[:near]
        if near < len(data):
            self._file.write_at(memoryview(data)[near:], offset + near)

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def complete(self) -> None:
        self.check()
        self._file.write_at(self._head[: self._size], 0)
        if self._size > _HEAD:
            self._file.raw.truncate(self._size)

    def abandon(self) -> None:
        self._failure = self._failure or RuntimeError(f"{self._file.name} was abandoned")

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, view = self._position, memoryview(buffer).cast("B")
        near = self._head[start : start + len(view)]
        view[: len(near)] = near
        rest = view[len(near) :]
        filled = len(near) + os.preadv(self._file.raw.fileno(), [rest], start + len(near))
        view[filled:] = bytes(len(view) - filled)  # Allocated, and not written yet.
        self._position += len(view)
        return len(view)

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        if not self._failure:
            try:
                self.write_at(view, self._position)
            except Exception as error:
                self._failure = error
        self._position += len(view)
        self._size = max(self._size, self._position)
        return len(view)

    def flush(self) -> None:
        pass

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        return self._size
