"""NumPy's .npy: one record, or several appended by repeated calls of np.save."""

import io
import itertools
import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from precond_cli.errors import InputError
from precond_cli.formats.base import Contents, Entry, UnusableArray
from precond_cli.formats.storage.arrays import TypedArray, eight_bit_floats, element_of
from precond_cli.formats.storage.files import Readable, read_bytes
from precond_cli.formats.storage.grains import laid_out
from precond_cli.formats.storage.records import Records, SequenceWriter
from precond_cli.formats.storage.source import Source

MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 1 << 20
_MOST_AXES = 64

# NumPy reads the header with ast.literal_eval, which is slow, warns about damaged text, and in
# Python 3.11 can fail when several threads call it at once.
_TYPE = re.compile(r"""["']descr["']\s*:\s*(?:\[|["']([<>|=]?[biufcSUVMmO]\d*(?:\[\w+\])?)["'])""")
_ORDER = re.compile(r"""["']fortran_order["']\s*:\s*(True|False)\b""")
_SHAPE = re.compile(r"""["']shape["']\s*:\s*\(\s*((?:\d{1,19}L?\s*(?:,\s*|(?=\))))*)\)""")


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran: bool
    size: int  # Of the header itself, in bytes.

    @property
    def data_size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def array(self, data: Readable, offset: int) -> TypedArray:
        """The array whose values begin at `offset`."""
        try:
            element = element_of(self.dtype)
        except UnusableArray as reason:
            if self.dtype.kind in "SU" and self.data_size:  # Strings, which may serve as labels.
                read_text = partial(self._text, data, offset)
                raise reason.described(self.shape, "text", read_text) from None
            raise reason.described(self.shape, self.dtype.name) from None
        return laid_out(data, offset, self.shape, element, fortran=self.fortran)

    def _text(self, data: Readable, offset: int) -> Any:
        values = np.frombuffer(read_bytes(data, offset, self.data_size), self.dtype)
        return values.reshape(self.shape, order="F" if self.fortran else "C")


def read_header(read: Callable[[int], bytes]) -> Header:
    """`read` gives exactly as many bytes as it is asked for."""
    lead = read(len(MAGIC) + 2)
    if not lead.startswith(MAGIC):
        raise _damaged()
    version, _minor_version = lead.removeprefix(MAGIC)
    if version not in (1, 2, 3):
        raise InputError(f"unknown .npy version {version}")
    length_bytes = read(2 if version == 1 else 4)
    length = int.from_bytes(length_bytes, "little")
    if length > _LONGEST_HEADER:
        raise _damaged()
    text = read(length).decode("latin-1")
    return _parse(text, size=len(lead) + len(length_bytes) + length)


def _parse(text: str, size: int) -> Header:
    type_match = _TYPE.search(text)
    order_match = _ORDER.search(text)
    shape_match = _SHAPE.search(text)
    if not (type_match and order_match and shape_match):
        raise _damaged()
    # A damaged length would shift every value. It shows as more than padding after the brace.
    if not text.rstrip(" \n").endswith("}"):
        raise _damaged()
    dtype = _dtype_of(type_match[1])
    shape = tuple(map(int, re.findall(r"\d+", shape_match[1])))
    if len(shape) > _MOST_AXES:
        raise _damaged()
    return Header(shape, dtype, fortran=order_match[1] == "True", size=size)


def _dtype_of(code: str | None) -> np.dtype[Any]:
    """For a code such as "<f4". It is None where the header has a list of fields instead."""
    if code is None:
        raise UnusableArray("structured, not numeric", hint="save the field that holds the values")
    if "O" in code:
        hint = "save plain numbers: np.save('R.npy', np.asarray(R, dtype=np.float32))"
        raise UnusableArray("pickled Python objects, which are never loaded", hint=hint)
    if code.endswith("f1"):
        raise eight_bit_floats()
    try:
        return np.dtype(code)
    except (TypeError, ValueError):
        raise UnusableArray(f"of the unknown type {code}", hint="save it as float32") from None


def _damaged() -> InputError:
    return InputError("the .npy header is damaged")


def contents(source: Source, cleanup: ExitStack) -> Contents:
    return Contents(_entries(source), is_sequence=True)


def _entries(source: Source) -> Iterator[Entry]:
    for index in itertools.count():
        header = read_header(source.read)
        start = source.position
        source.require(header.data_size)
        name = None if index == 0 else f"arr_{index}"
        yield Entry(name, partial(header.array, source.data, start))
        source.advance_to(start + header.data_size)
        following = source.peek(len(MAGIC))
        if not following:
            return
        if not MAGIC.startswith(following):  # A part of it is left to be refused as truncated.
            raise InputError(
                f"the bytes after the array of shape {header.shape} are not another .npy record",
                hint="the file is damaged, or its header doesn't describe all of its data",
            )


@lru_cache(maxsize=256)
def _header_bytes(shape: tuple[int, ...], code: str) -> bytes:
    header = io.BytesIO()
    fields = {"descr": code, "fortran_order": False, "shape": tuple(map(int, shape))}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def record(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Records:
    header = _header_bytes(shape, np.dtype(dtype).str)
    return Records(shape, dtype, lambda index: header)


class NpyWriter(SequenceWriter):
    def records(self, name: str | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Records:
        if self.size > 0 and self.target.seekable:  # Only a stream takes several records.
            raise InputError(
                "a .npy file holds one array, and the input has several",
                where=self.path,
                hint="write to a .h5 or .npz file, or choose one array with FILE:NAME",
            )
        return record(shape, dtype)
