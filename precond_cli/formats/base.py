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
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def stem_of(path: str) -> str:
    name = os.path.basename(path).removesuffix(".gz")
    return "stdin" if path == "-" else os.path.splitext(name)[0]


def label_of(path: str, name: str | None) -> str:
    return path if name is None else f"{path}:{name}"


def is_same_file(*paths: str) -> bool:
    return all(map(os.path.isfile, paths)) and os.path.samefile(*paths)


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
    may_lack_values = False  # If so they read as NaN, and `require_present` must see what is used.
    is_in_sequence = False  # Of records, which may have no end.
    is_text_or_gzip = False
    may_be_one_row = False  # For a vector, if its format writes a matrix of one row the same way.
    left_out = ""  # The parts of a table that are not values, as in "1 index column, 2 comments".
    read_text: Callable[[], Any] | None = None  # For a column of a table: its cells as typed.
    fault: PrecondError | None = None  # Why it cannot be read, though its shape and type are known.

    @property
    def label(self) -> str:
        return label_of(self.path, self.name)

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
        """What stands at this place of the table, if it is not a value."""
        return None

    def require_present(
        self, values: NDArray[Any], in_table: Callable[[int, int], tuple[int, int]]
    ) -> None:
        """`values` were read from here, and `in_table` says from where each one came."""
        if not (self.may_lack_values and (is_nan := np.isnan(values)).any()):
            return
        row, column = in_table(*divmod(int(is_nan.argmax()), values.shape[1]))
        if what := self.absence_at(row, column):
            *leading, row = (int(at) for at in np.unravel_index(row, self.shape[:-1] or 1))
            place = f"row {row}, column {column}" if len(self.shape) > 1 else f"position {column}"
            if leading:
                place += f" of matrix {leading}"
            raise InputError(
                f"{what} at {place}",
                where=self.label,
                hint="that is not data; rows that lack values can be left out with --mask",
            )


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
        self.shape = shape
        self.stored_type = stored_type
        self.read_text = read_text
        return self

    def plain(self) -> InputError:
        self.read_text = None  # It holds a file, and Dask pickles an error's context too.
        return InputError(self.cause, where=self.where, hint=self.hint)


class Entry(NamedTuple):
    """Something in a file. Loading it reads no more than it takes to know its shape and type."""

    name: str | None
    load: Callable[[], StoredArray]
    is_broken_link: bool = False

    @staticmethod
    def failing(name: str | None, error: InputError) -> "Entry":
        def fail() -> StoredArray:
            raise error

        return Entry(name, fail)


class Contents(NamedTuple):
    """What a reader finds in a file."""

    entries: Iterable[Entry]
    settings: Mapping[str, Scalar] = NO_SETTINGS
    find: Callable[[str], Entry | None] = lambda name: None  # A shortcut past `entries`.
    may_link: bool = False  # To other files.
    columns: Callable[[], Sequence[Entry]] = lambda: ()  # Of a table with a header.
    is_sequence: bool = False  # Of records, as against a container of named arrays.
    is_gzip: bool = False
    # A sequence's `entries` can be gone through once. Outside a pipe, this looks ahead.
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
    """A file of results. Unless it is a container, it takes one field a group, and no settings."""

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
        sink = self.create(group, field, values.shape, values.dtype)
        sink.write(np.ascontiguousarray(values).reshape(table_shape(values.shape)), 0)
        sink.finish()


class Writer(Output):
    """An output as `open_output` drives it: it calls one of these two, last."""

    @abstractmethod
    def complete(self) -> None:
        """Write whatever ends the file."""

    def abandon(self) -> None:
        """Let go of a file that will not be published."""
