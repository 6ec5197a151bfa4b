"""What every format provides.

An array of any shape is read and written as a table: its last axis gives the columns, and all
its other axes, in C order, give the rows. A 1-D array is one row, and a 0-D array one cell.
"""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError, PrecondError

Scalar = bool | int | float | str
NO_SETTINGS: Mapping[str, Scalar] = MappingProxyType({})
UNNAMED = "arr_0"  # Stands for an unnamed array where a name is needed, as in np.savez.


def table_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and the columns of an array's table."""
    if not shape:
        return 1, 1
    return math.prod(shape[:-1]), shape[-1]


def stem_of(path: str) -> str:
    """The file's name without its folder and suffix: R for dumps/R.npy.gz."""
    if path == "-":
        return "stdin"
    name = os.path.basename(path).removesuffix(".gz")
    stem, _ = os.path.splitext(name)
    return stem


def label_of(path: str, name: str | None) -> str:
    return path if name is None else f"{path}:{name}"


def is_same_file(path: str, other: str) -> bool:
    return os.path.isfile(path) and os.path.isfile(other) and os.path.samefile(path, other)


class StoredArray(ABC):
    """A real array in a file or a stream, whose values are read on demand."""

    path: str  # The file as the user named it; "-" is standard input.
    name: str | None  # None for the only array of a format without names.
    shape: tuple[int, ...]
    stored_type: str  # As reports show it: "float32", "bfloat16", "int64".
    dtype: np.dtype[Any]  # float32 if that holds every stored value exactly, else float64.
    rounding: float  # The stored type's unit roundoff: 2**-24 for float32, 0 for integers.
    step: float  # The spacing of its values near zero: 2**-149 for float32, 1 for integers.
    seekable: bool  # False in a pipe: read whole rows, in order, before asking for the next array.
    files: tuple[str, ...] = ()  # The file itself, and those that it links to for these values.
    settings = NO_SETTINGS  # What a result file records.
    may_lack_values = False  # Missing values read as NaN. Pass what is used to `require_present`.
    is_in_sequence = False  # Whether its file is a sequence: see `Contents.is_sequence`.
    is_text_or_gzip = False  # If so, a small file may hold a very large array.
    may_be_one_row = False  # A vector, in a format that writes a matrix of one row the same way.
    left_out = ""  # The parts of a table that are not values, as in "1 index column, 2 comments".
    read_text: Callable[[], Any] | None = None  # For a column of a table: its cells as typed.
    fault: PrecondError | None = None  # Why it cannot be read, though its shape and type are known.

    @property
    def label(self) -> str:
        return label_of(self.path, self.name)

    @property
    def linked_files(self) -> tuple[str, ...]:
        """Its `files` without the first, which is the file itself."""
        return self.files[1:]

    @property
    def holds_integers(self) -> bool:
        return self.stored_type.startswith(("int", "uint"))

    def is_same_as(self, other: "StoredArray") -> bool:
        """Whether both are one array of one file, however its path is spelt."""
        return self.name == other.name and is_same_file(self.path, other.path)

    @abstractmethod
    def read_into(self, out: NDArray[Any], row: int, column: int = 0) -> None:
        """Fill `out` (2-D, C order, of `dtype`) from this corner. Thread-safe if `seekable`."""

    def read(self) -> NDArray[Any]:
        out = np.empty(table_shape(self.shape), self.dtype)
        self.read_into(out, 0)
        self.require_present(out, lambda row, column: (row, column))
        return out.reshape(self.shape)

    def absence_at(self, row: int, column: int) -> str | None:
        """If the value at this place of the table is missing, a phrase for what stands there."""
        return None

    def require_present(
        self, values: NDArray[Any], in_table: Callable[[int, int], tuple[int, int]]
    ) -> None:
        """Refuse `values`, which were read from this array, if their first NaN is a missing value.

        `in_table` turns a row and a column of `values` into those of this array's table.
        """
        if not self.may_lack_values:
            return
        is_nan = np.isnan(values)
        if not is_nan.any():
            return
        row, column = divmod(int(is_nan.argmax()), values.shape[1])
        row, column = in_table(row, column)
        if absence := self.absence_at(row, column):
            raise InputError(
                f"{absence} at {self._place_in_words(row, column)}",
                where=self.label,
                hint="that is not data; rows that lack values can be left out with --mask",
            )

    def _place_in_words(self, row: int, column: int) -> str:
        if len(self.shape) < 2:
            return f"position {column}"
        *matrix, row_in_matrix = (int(index) for index in np.unravel_index(row, self.shape[:-1]))
        place = f"row {row_in_matrix}, column {column}"
        return f"{place} of matrix {matrix}" if matrix else place


class UnusableArray(InputError):
    """A sound entry that is not a real array: an error if asked for by name, else skipped."""

    shape: tuple[int, ...] | None = None
    stored_type: str | None = None
    read_text: Callable[[], Any] | None = None  # For an array of strings, which may be labels.

    def __init__(self, kind: str, *, where: str | None = None, hint: str | None = None) -> None:
        super().__init__(f"the array is {kind}", where=where, hint=hint)
        self.kind = kind

    def described(
        self,
        shape: tuple[int, ...] | None,
        stored_type: str,
        read_text: Callable[[], Any] | None = None,
    ) -> "UnusableArray":
        """Add what is known of the entry, for `info` and for labels."""
        self.shape = shape
        self.stored_type = stored_type
        self.read_text = read_text
        return self

    def as_input_error(self) -> InputError:
        """The same message, as an error that can be pickled."""
        # Dask also pickles this error, as the new one's context, and `read_text` holds a file.
        self.read_text = None
        return InputError(self.cause, where=self.where, hint=self.hint)


class Entry(NamedTuple):
    """Something in a file. Loading it reads no more than it takes to know its shape and type."""

    name: str | None
    load: Callable[[], StoredArray]
    is_broken_link: bool = False

    @staticmethod
    def failing(name: str | None, error: InputError) -> "Entry":
        """An entry that raises this error when it is loaded."""

        def fail() -> StoredArray:
            raise error

        return Entry(name, fail)


class Contents(NamedTuple):
    """What a reader finds in a file."""

    entries: Iterable[Entry]
    settings: Mapping[str, Scalar] = NO_SETTINGS
    # The entry of this exact name. After None, `entries` are searched.
    find: Callable[[str], Entry | None] = lambda name: None
    may_link: bool = False  # Whether entries may keep their values in other files.
    columns: Callable[[], Sequence[Entry]] = lambda: ()  # For a text table: its named columns.
    # A sequence (.npy, Kaldi) is one record after another, perhaps without end, and its `entries`
    # can be gone through only once. Any other file is a container of named arrays.
    is_sequence: bool = False
    is_gzip: bool = False
    # For a sequence: its names, without using up `entries`. A pipe cannot tell, and gives none.
    names: Callable[[], Iterable[str | None]] = lambda: ()


class ArraySink(ABC):
    """An array of an output, written in blocks."""

    seekable: bool  # If False, write whole rows, in order.

    @abstractmethod
    def write(self, block: NDArray[Any], row: int, column: int = 0) -> None:
        """Write `block` (2-D, C order, of the sink's dtype) at this corner.

        Thread-safe if `seekable`. The caller may reuse `block` as soon as this returns.
        """

    @abstractmethod
    def finish(self) -> None:
        """Every cell has been written."""


class Output(ABC):
    """A file of results.

    A container (HDF5, .npz) takes any fields, and settings. Any other format takes one field for
    each group, and drops the settings.
    """

    is_container: bool

    @abstractmethod
    def create(
        self,
        group: str | None,
        field: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        *,
        in_order: bool = True,
    ) -> ArraySink:
        """Begin the array `group/field`. Without `in_order`, the sink is always seekable."""

    @abstractmethod
    def record_settings(self, settings: Mapping[str, Scalar]) -> None:
        """Store the settings that apply to the whole file."""

    def put(self, group: str | None, field: str, values: NDArray[Any]) -> None:
        """Write a whole array at once."""
        sink = self.create(group, field, values.shape, values.dtype)
        sink.write(np.ascontiguousarray(values).reshape(table_shape(values.shape)), 0)
        sink.finish()


class FormatWriter(Output):
    """A format's `Output`. At the end, `open_output` calls `complete`, or else `abandon`."""

    @abstractmethod
    def complete(self) -> None:
        """Write whatever ends the file."""

    def abandon(self) -> None:
        """Let go of a file that will not be published."""
