"""Scratch space, in memory or in a temporary file."""

import os

from precond_cli.errors import error_context
from precond_cli.formats.storage.files import PIECE, Bytes, File

_SPOOLED_IN_MEMORY = 4 << 20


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
        """Only one thread may append. Others may read meanwhile."""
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
        store = self._store  # Looked up once, since `append` may replace it.
        if isinstance(store, bytearray):
            buffer[:] = store[offset : offset + len(buffer)]
        else:
            store.read_at(buffer, offset)

    def close(self) -> None:
        if isinstance(self._store, File):
            self._store.close()


def scratch_file(folder: str | None = None) -> File:
    """A file without a name, which vanishes with the object or the process."""
    import tempfile

    with error_context(folder or "the temporary folder"):
        folder = folder or tempfile.gettempdir()
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            return File(os.dup(file.fileno()), f"a temporary file in {folder}")


def scratch(size: int, folder: str | None = None) -> File | Memory:
    """Scratch space of a size that is known in advance."""
    return Memory(size) if size <= PIECE else scratch_file(folder)
