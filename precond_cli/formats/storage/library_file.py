"""An output as the file object that h5py and zipfile write to."""

import os
from typing import Any

from precond_cli.formats.storage.files import Bytes, File

_HEAD = 1 << 17  # Bytes.


class LibraryFile:
    """It hides failed writes from the library, and joins tiny ones.

    After a failed write these libraries cannot be closed: they try again, complain as they are
    collected, and HDF5 may crash at exit. So the first failure is kept for `check`, and later
    writes vanish. The head of the file, which is all of a small one, stays in memory to the end.
    """

    seekable = True

    def __init__(self, file: File) -> None:
        self._file = file
        self._head = memoryview(bytearray(_HEAD))
        self._position = 0
        self._size = 0
        self._failure: Exception | None = None

    def write_at(self, data: Bytes, offset: int) -> None:
        """For our own writes, from any thread. Unlike `write`, it raises its errors."""
        in_head = max(0, min(len(data), _HEAD - offset))
        self._head[offset : offset + in_head] = data[:in_head]
        if in_head < len(data):
            self._file.write_at(memoryview(data)[in_head:], offset + in_head)

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def complete(self) -> None:
        self.check()
        self._file.write_at(self._head[: self._size], 0)
        if self._size > _HEAD:
            self._file.raw.truncate(self._size)

    def abandon(self) -> None:
        """Make the library's later writes vanish."""
        if not self._failure:
            self._failure = RuntimeError(f"{self._file.name} was abandoned")

    # The libraries call the methods below.

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._size
        self._position = offset
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        from_head = self._head[self._position : self._position + len(view)]
        filled = len(from_head)
        view[:filled] = from_head
        filled += os.preadv(self._file.raw.fileno(), [view[filled:]], self._position + filled)
        view[filled:] = bytes(len(view) - filled)  # What has not been written yet reads as zeros.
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
