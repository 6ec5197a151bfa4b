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
from precond_cli.formats.storage.arrays import TypedArray, eight_bit_floats, element_of, laid_out
from precond_cli.formats.storage.files import Readable, read_bytes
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
    size: int

    @property
    def data_size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def array(self, data: Readable, offset: int) -> TypedArray:
        try:
            element = element_of(self.dtype)
        except UnusableArray as reason:
            if self.dtype.kind in "SU" and self.data_size:
                raise reason.described(
                    self.shape, "text", partial(self._text, data, offset)
                ) from None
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
    if (version := lead[-2]) not in (1, 2, 3):
        raise InputError(f"unknown .npy version {version}")
    width = 2 if version == 1 else 4
    length = int.from_bytes(read(width), "little")
    if length > _LONGEST_HEADER:
        raise _damaged()
    return _parse(read(length).decode("latin-1"), len(lead) + width + length)


def _parse(text: str, size: int) -> Header:
    code = _TYPE.search(text)
    order = _ORDER.search(text)
    shape = _SHAPE.search(text)
    # A wrong length would shift every value, but it leaves more than padding after the brace.
    if not (code and order and shape and text.rstrip(" \n").endswith("}")):
        raise _damaged()
    if code[1] is None:
        raise UnusableArray("structured, not numeric", hint="save the field that holds the values")
    if "O" in code[1]:
        hint = "save plain numbers: np.save('R.npy', np.asarray(R, dtype=np.float32))"
        raise UnusableArray("pickled Python objects, which are never loaded", hint=hint)
    if code[1].endswith("f1"):
        raise eight_bit_floats()
    try:
        dtype = np.dtype(code[1])
    except (TypeError, ValueError):
        raise UnusableArray(f"of the unknown type {code[1]}", hint="save it as float32") from None
    lengths = tuple(map(int, re.findall(r"\d+", shape[1])))
    if len(lengths) > _MOST_AXES:
        raise _damaged()
    return Header(lengths, dtype, order[1] == "True", size)


def _damaged() -> InputError:
    return InputError("the .npy header is damaged")


def contents(source: Source, cleanup: ExitStack) -> Contents:
    return Contents(_entries(source), is_sequence=True)


def _entries(source: Source) -> Iterator[Entry]:
    for index in itertools.count():
        header = read_header(source.read)
        start = source.position
        source.require(header.data_size)
        yield Entry(f"arr_{index}" if index else None, partial(header.array, source.data, start))
        source.advance_to(start + header.data_size)
        if not (following := source.peek(len(MAGIC))):
            return
        if not MAGIC.startswith(following):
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
        if self.size and self.target.seekable:
            raise InputError(
                "a .npy file holds one array, and the input has several",
                where=self.path,
                hint="write to a .h5 or .npz file, or choose one array with FILE:NAME",
            )
        return record(shape, dtype)
