"""The file object through which HDF5 and zipfile write."""

import os
from typing import Any

from precond_cli.formats.disk import Bytes, File

_HEAD = 1 << 17


class LibraryFile:
    """A file that never fails in a library's hands, and gathers its many tiny writes.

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
