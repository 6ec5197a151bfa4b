"""Writing results to .npz, uncompressed, as np.savez does."""

import zipfile
from collections.abc import Mapping
from typing import IO, Any, cast

import numpy as np

from precond_cli.formats import npy
from precond_cli.formats.base import ArraySink, Setting, Writer
from precond_cli.formats.disk import PIECE, Bytes, File, Memory, copy, scratch
from precond_cli.formats.layout import FIELDS, STAMP, Names
from precond_cli.formats.library_file import LibraryFile
from precond_cli.formats.npz_reader import SETTING_SUFFIX
from precond_cli.formats.sinks import RecordSink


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

    def record_settings(self, settings: Mapping[str, Setting]) -> None:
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
