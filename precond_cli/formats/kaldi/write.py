"""Writing Kaldi's archives, and script files that point into them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError
from precond_cli.formats.base import UNNAMED, ArraySink
from precond_cli.formats.kaldi.keys import key_in_stack, key_of
from precond_cli.formats.kaldi.read import SIZE
from precond_cli.formats.result_file import name_bytes
from precond_cli.formats.storage.boxes import Shape
from precond_cli.formats.storage.files import PIECE, Writable
from precond_cli.formats.storage.records import Records, SequenceWriter

# Each value keeps all its bits. Cells of one width can be written in any order.
_CELLS = {4: b"%16.8e", 8: b"%25.16e"}
_ROW_END, _MATRIX_END = b"  \n", b" ]\n"


class ArchiveWriter(SequenceWriter):
    """A matrix's key is its name. Those of a stack are NAME-00, NAME-01 and so on."""

    def __init__(self, path: str, target: Writable, scratch_folder: str | None) -> None:
        super().__init__(path, target, scratch_folder)
        self._owners: dict[str, tuple[str | None, bool]] = {}

    def records(self, name: str | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Records:
        key = key_of(name)
        *leading, rows, columns = (1,) * (2 - len(shape)) + shape
        if max(rows, columns) >= 2**31:
            cause = "Kaldi's matrices have fewer than 2³¹ rows and columns"
            raise InputError(cause, where=self.path, hint="write to a .h5 or .npy file")
        self._claim(key, name, is_stack=bool(leading))
        tail = self._after_key(rows, columns, dtype)
        if not leading:
            return Records(shape, dtype, lambda index: name_bytes(key) + tail)
        count = math.prod(leading)

        def header(index: int) -> bytes:
            return name_bytes(key_in_stack(key, index, count)) + tail

        return Records(shape, dtype, header, count)

    def _after_key(self, rows: int, columns: int, dtype: np.dtype[Any]) -> bytes:
        token = {"<f4": b"FM", "<f8": b"DM"}[np.dtype(dtype).str]
        return b" \0B%b %b%b" % (token, SIZE.pack(4, rows), SIZE.pack(4, columns))

    def _claim(self, key: str, name: str | None, *, is_stack: bool) -> None:
        """An archive may repeat a key, but two different names must not come to share one."""
        stem, _, index = key.rpartition("-")
        claims = {key + " stack": (name, True)} if is_stack else {key: (name, False)}
        if index.isdigit() and not is_stack:
            claims[stem + " stack"] = (None, False)
        for claim, owner in claims.items():
            if self._owners.setdefault(claim, owner) != owner:
                raise InputError(
                    f"the Kaldi keys of {name or UNNAMED} would collide with another array's",
                    where=self.path,
                    hint="choose arrays with FILE:NAME, or write to a .h5 or .npz file",
                )


class TextArchiveWriter(ArchiveWriter):
    """Its records are tables of bytes, with a line for each row."""

    def _after_key(self, rows: int, columns: int, dtype: np.dtype[Any]) -> bytes:
        return b"  [\n"

    def records(self, name: str | None, shape: Shape, dtype: np.dtype[Any]) -> Records:
        line = shape[-1] * len(_CELLS[dtype.itemsize] % 0) + len(_ROW_END)
        return super().records(name, (*shape[:-1], line), np.dtype(np.uint8))

    def create(
        self,
        group: str | None,
        field: str,
        shape: Shape,
        dtype: np.dtype[Any],
        *,
        in_order: bool = True,
    ) -> ArraySink:
        return _TextSink(super().create(group, field, shape, dtype, in_order=in_order), shape)


class _TextSink(ArraySink):
    def __init__(self, lines: ArraySink, shape: Shape) -> None:
        self._lines, self.seekable = lines, lines.seekable
        *_, self._rows, self._columns = (1, *shape)

    def write(self, block: NDArray[Any], row: int, column: int = 0) -> None:
        cell, width = _CELLS[block.itemsize], block.shape[1]
        line, step = cell * width, max(1, PIECE // (32 * width))
        for start in range(0, len(block), step):
            lines = [line % tuple(values) for values in block[start : start + step].tolist()]
            if column + width == self._columns:
                numbered = enumerate(lines, row + start + 1)
                lines = [
                    text + (_ROW_END if n % self._rows else _MATRIX_END) for n, text in numbered
                ]
            table = np.frombuffer(b"".join(lines), np.uint8).reshape(len(lines), -1)
            self._lines.write(table, row + start, column * len(cell % 0))

    def finish(self) -> None:
        self._lines.finish()


class ScriptWriter(SequenceWriter):
    """It lays out a twin of the archive, which is never written, to know the keys and offsets."""

    def __init__(self, path: str, target: Writable, twin: SequenceWriter) -> None:
        super().__init__(path, target, None)
        self._twin = twin

    def records(self, name: str | None, shape: Shape, dtype: np.dtype[Any]) -> Records:
        return self._twin.records(name, shape, dtype)

    def create(
        self,
        group: str | None,
        field: str,
        shape: Shape,
        dtype: np.dtype[Any],
        *,
        in_order: bool = True,
    ) -> ArraySink:
        twin, records = self._twin, self.records(group, shape, dtype)
        start, twin.size = twin.size, twin.size + records.size

        def write_lines() -> None:
            for index in range(records.size // records.size_each):
                key = records.header(index).partition(b" ")[0]
                offset = start + index * records.size_each + len(key) + 1
                line = b"%b %b:%d\n" % (key, name_bytes(twin.path), offset)
                self.target.write_at(line, self.size)
                self.size += len(line)

        return _Discarding(write_lines)


class _Discarding(ArraySink):
    seekable = True

    def __init__(self, on_finish: Callable[[], None]) -> None:
        self._on_finish = on_finish

    def write(self, block: NDArray[Any], row: int, column: int = 0) -> None:
        """The values go to the archive."""

    def finish(self) -> None:
        self._on_finish()
