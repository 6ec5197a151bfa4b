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


class Readable(Protocol):
    seekable: bool

    def read_at(self, buffer: memoryview, offset: int) -> None:
        """Fill the whole buffer. Unless it is `seekable`, offsets must not go back."""


class Writable(Protocol):
    seekable: bool

    def write_at(self, data: Bytes, offset: int) -> None:
        """Write all the data. Unless it is `seekable`, each write begins where the last ended."""


def bytes_of(array: NDArray[Any]) -> memoryview:
    """The array's own memory. NumPy refuses if that is not contiguous."""
    return np.frombuffer(array.data, np.uint8).data


def read_bytes(data: Readable, offset: int, count: int) -> bytearray:
    found = bytearray(count)
    data.read_at(memoryview(found), offset)
    return found


def cut_short() -> InputError:
    return InputError("truncated: the data ends before its header says it should")


class File:
    """An open regular file, for any number of threads."""

    seekable = True

    def __init__(self, descriptor: int, name: str) -> None:
        # Once closed, a FileIO raises errors. A bare descriptor could come to mean another file.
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
            buffer = buffer[count:]
            offset += count

    def write_at(self, data: Bytes, offset: int) -> None:
        rest = memoryview(data)
        with error_context(self.name):
            while rest:
                count = os.pwrite(self.raw.fileno(), rest[:_LARGEST_CALL], offset)
                rest = rest[count:]
                offset += count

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
        file = File(os.open(self._path, os.O_RDONLY), self._path)  # It closes when it is dropped.
        file.read_at(buffer, offset)


class DurableFile(File):
    """A file that goes to the disk while it is written, so that the last fsync is short."""

    def __init__(self, descriptor: int, name: str) -> None:
        super().__init__(descriptor, name)
        self._unsynced = 0
        self._syncing = threading.Lock()
        self._failure: OSError | None = None

    def write_at(self, data: Bytes, offset: int) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _WRITE_BACK_EVERY):
            piece = view[start : start + _WRITE_BACK_EVERY]
            super().write_at(piece, offset + start)
            self._unsynced += len(piece)
            if self._unsynced >= _WRITE_BACK_EVERY:
                self._start_write_back()

    def _start_write_back(self) -> None:
        """Do nothing if one is under way. The new thread releases the lock."""
        if self._syncing.acquire(blocking=False):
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
                else:
                    rest = rest[count:]


def widen_pipe(descriptor: int) -> None:
    """Ask for 1 MiB in place of 64 KiB, which saves most of the switches between processes."""
    with suppress(AttributeError, OSError):  # Only on Linux, and only for pipes.
        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, PIECE)


def copy(
    source: Readable, target: Writable, *, size: int, source_offset: int = 0, target_offset: int = 0
) -> None:
    buffer = memoryview(bytearray(min(size, PIECE)))
    for done in range(0, size, PIECE):
        piece = buffer[: size - done]
        source.read_at(piece, source_offset + done)
        target.write_at(piece, target_offset + done)
