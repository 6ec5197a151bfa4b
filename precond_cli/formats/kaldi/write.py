"""Writing Kaldi's archives, and script files that point into them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError
from precond_cli.formats.base import UNNAMED, ArraySink, table_shape
from precond_cli.formats.kaldi.keys import key_in_stack, key_of
from precond_cli.formats.kaldi.read import INTEGER, INTEGER_WIDTH
from precond_cli.formats.result_file import name_bytes
from precond_cli.formats.storage.boxes import Shape
from precond_cli.formats.storage.files import PIECE, Writable
from precond_cli.formats.storage.records import Records, SequenceWriter

# Text, by the bytes of a value. These digits keep all its bits. All cells have one width, and so
# have both endings, so that blocks can be written in any order.
_CELL_FORMATS = {4: b"%16.8e", 8: b"%25.16e"}
_CELL_WIDTHS = {itemsize: len(cell % 0.0) for itemsize, cell in _CELL_FORMATS.items()}
_ROW_END = b"  \n"
_MATRIX_END = b" ]\n"
_CELLS_AT_ONCE = PIECE // 32  # A Python float in a list takes 32 bytes.


class ArchiveWriter(SequenceWriter):
    """A matrix's key is its name. Those of a stack are NAME-00, NAME-01 and so on."""

    def __init__(self, path: str, target: Writable, scratch_folder: str | None) -> None:
        super().__init__(path, target, scratch_folder)
        self._matrix_names: dict[str, str | None] = {}  # By their keys.
        self._stack_names: dict[str, str | None] = {}  # By their keys, without the numbers.
        self._numbered_stems: set[str] = set()  # KEY, for each matrix whose own key is like KEY-07.

    def records(self, name: str | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Records:
        key = key_of(name)
        leading = shape[:-2]
        rows, columns = table_shape(shape[-2:])
        if max(rows, columns) >= 2**31:
            cause = "Kaldi's matrices have fewer than 2³¹ rows and columns"
            raise InputError(cause, where=self.path, hint="write to a .h5 or .npy file")
        tail = self._after_key(rows, columns, dtype)
        if not leading:
            self._claim_for_matrix(key, name)
            return Records(shape, dtype, lambda index: name_bytes(key) + tail)
        self._claim_for_stack(key, name)
        count = math.prod(leading)

        def header(index: int) -> bytes:
            return name_bytes(key_in_stack(key, index, count)) + tail

        return Records(shape, dtype, header, count)

    def _after_key(self, rows: int, columns: int, dtype: np.dtype[Any]) -> bytes:
        token = {"<f4": b"FM", "<f8": b"DM"}[np.dtype(dtype).str]
        sizes = INTEGER.pack(INTEGER_WIDTH, rows) + INTEGER.pack(INTEGER_WIDTH, columns)
        return b" \0B" + token + b" " + sizes

    def _claim_for_matrix(self, key: str, name: str | None) -> None:
        """An archive may repeat a key, but two different names must not come to share one."""
        if self._matrix_names.setdefault(key, name) != name:
            raise self._collision(name)
        stem, _, number = key.rpartition("-")
        if number.isdigit():  # A stack called `stem` would get keys like this one.
            if stem in self._stack_names:
                raise self._collision(name)
            self._numbered_stems.add(stem)

    def _claim_for_stack(self, key: str, name: str | None) -> None:
        if key in self._numbered_stems:
            raise self._collision(name)
        if self._stack_names.setdefault(key, name) != name:
            raise self._collision(name)

    def _collision(self, name: str | None) -> InputError:
        return InputError(
            f"the Kaldi keys of {name or UNNAMED} would collide with another array's",
            where=self.path,
            hint="choose arrays with FILE:NAME, or write to a .h5 or .npz file",
        )


class TextArchiveWriter(ArchiveWriter):
    """It writes each array as an array of characters, with a line of text for each row."""

    def _after_key(self, rows: int, columns: int, dtype: np.dtype[Any]) -> bytes:
        return b"  [\n"

    def records(self, name: str | None, shape: Shape, dtype: np.dtype[Any]) -> Records:
        line_length = shape[-1] * _CELL_WIDTHS[dtype.itemsize] + len(_ROW_END)
        return super().records(name, (*shape[:-1], line_length), np.dtype(np.uint8))

    def create(
        self,
        group: str | None,
        field: str,
        shape: Shape,
        dtype: np.dtype[Any],
        *,
        in_order: bool = True,
    ) -> ArraySink:
        characters = super().create(group, field, shape, dtype, in_order=in_order)
        return _TextSink(characters, shape)


class _TextSink(ArraySink):
    """It turns blocks of values into blocks of characters."""

    def __init__(self, characters: ArraySink, shape: Shape) -> None:
        self._characters = characters
        self.seekable = characters.seekable
        self._rows, self._columns = table_shape(shape[-2:])  # Of one matrix.

    def write(self, block: NDArray[Any], row: int, column: int = 0) -> None:
        width = block.shape[1]
        line_format = _CELL_FORMATS[block.itemsize] * width
        first_character = column * _CELL_WIDTHS[block.itemsize]
        ends_its_rows = column + width == self._columns
        step = max(1, _CELLS_AT_ONCE // width)
        for start in range(0, len(block), step):
            lines = [line_format % tuple(values) for values in block[start : start + step].tolist()]
            if ends_its_rows:
                lines = self._with_endings(lines, first_row=row + start)
            table = np.frombuffer(b"".join(lines), np.uint8).reshape(len(lines), -1)
            self._characters.write(table, row + start, first_character)

    def _with_endings(self, lines: list[bytes], first_row: int) -> list[bytes]:
        last_row = self._rows - 1
        return [
            line + (_MATRIX_END if row % self._rows == last_row else _ROW_END)
            for row, line in enumerate(lines, first_row)
        ]

    def finish(self) -> None:
        self._characters.finish()


class ScriptWriter(SequenceWriter):
    """It writes a line `KEY ARCHIVE:OFFSET` for each matrix of an archive.

    Another writer writes the archive. To know the keys and offsets, this one lays out the same
    arrays in `twin`, a writer of the archive's kind that never writes.
    """

    def __init__(self, path: str, target: Writable, twin: SequenceWriter) -> None:
        super().__init__(path, target, scratch_folder=None)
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
        records = self.records(group, shape, dtype)
        start = self._twin.size
        self._twin.size += records.size
        archive = name_bytes(self._twin.path)

        def write_lines() -> None:
            for index in range(records.count):
                key, _, _ = records.header(index).partition(b" ")
                offset = start + index * records.size_each + len(key) + 1
                line = b"%b %b:%d\n" % (key, archive, offset)
                self.target.write_at(line, self.size)
                self.size += len(line)

        return _Discarding(on_finish=write_lines)


class _Discarding(ArraySink):
    seekable = True

    def __init__(self, on_finish: Callable[[], None]) -> None:
        self._on_finish = on_finish

    def write(self, block: NDArray[Any], row: int, column: int = 0) -> None:
        """The values go to the archive."""

    def finish(self) -> None:
        self._on_finish()
