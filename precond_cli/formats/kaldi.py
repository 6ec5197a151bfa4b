"""Kaldi's matrices, alone or in an archive of `key matrix` pairs.

A binary matrix is NUL, "B", a token such as "FM ", its sizes, and its values, all little-endian.
A text matrix is rows of numbers between brackets. Names are only ever names: Kaldi's forms that
run commands or open other files are not understood.
"""

import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError, error_context
from precond_cli.formats.base import UNNAMED, Contents, Entry, StoredArray
from precond_cli.formats.result_file import name_bytes, name_text
from precond_cli.formats.storage.arrays import Element, MemoryArray, RawArray, element_of
from precond_cli.formats.storage.files import Writable, cut_short
from precond_cli.formats.storage.records import Records, SequenceWriter
from precond_cli.formats.storage.source import Source

Loader = Callable[[], StoredArray]

_LONGEST_START = 4096
_START = re.compile(
    rb"(?:\xef\xbb\xbf)?+\s*+(?:(?P<key>[^\0- ]++)\s++)??"
    rb"(?:(?P<binary>\0B)|\[(?=[\s\]])|(?<= )(?P<foreign>NPY[\x01-\x08]|PKL\x80|AUDIO[\x01-\x08]))"
)
_TOKEN = re.compile(rb"([FD][MV]|CM[23]?) |(?=.{4})", re.DOTALL)
_PLAIN = {b"FM": ("<f4", 2), b"DM": ("<f8", 2), b"FV": ("<f4", 1), b"DV": ("<f8", 1)}
_KNOTS = np.array([0, 64, 192, 255])
_SIZE = struct.Struct("<bi")  # An integer's width, and the integer.
_RANGE_AND_SHAPE = struct.Struct("<ffii")

_FLOAT32 = np.dtype(np.float32)
_TEXT = Element(
    "text", _FLOAT32, _FLOAT32, 5e-7 + 2.0**-24, 2.0**-149
)  # Seven digits, then float32.
_ONE_BYTE = Element(
    "8-bit compressed", _FLOAT32, _FLOAT32, 2.0**-8, step=0
)  # A header sets the step.
_TWO_BYTES = Element("16-bit compressed", _FLOAT32, _FLOAT32, 2.0**-16, step=0)


def begins(source: Source) -> bool:
    return source.match(_START, _LONGEST_START) is not None


def contents(source: Source, cleanup: ExitStack) -> Contents:
    return Contents(_entries(source))


def _entries(source: Source) -> Iterator[Entry]:
    is_first = True
    while _skip_space(source):
        start = source.match(_START, _LONGEST_START)
        if not start or not (start["key"] or is_first):
            where = f"byte {source.position:,}"
            raise InputError(f"truncated or damaged: no key and matrix begin at {where}")
        source.read(start.end())
        key = name_text(start["key"]) if start["key"] else None
        with error_context(f"{source.path}:{key}" if key else source.path):
            if start["foreign"]:
                kind = {b"NPY": "NumPy", b"PKL": "pickled"}.get(start["foreign"][:3], "audio")
                hint = "write the archive with kaldiio's default write_function"
                raise InputError(f"this is one of kaldiio's {kind} entries, not Kaldi's", hint=hint)
            load, unread = _binary(source) if start["binary"] else (_text(source), 0)
            end = source.position + unread
            yield Entry(key, load)
            source.advance_to(end)
        is_first = False


def _skip_space(source: Source) -> bool:
    """Whether anything follows."""
    while (following := source.peek(1)).isspace():
        source.read(1)
    return bool(following)


def _binary(source: Source) -> tuple[Loader, int]:
    """The matrix, and how many of its bytes are still ahead of the cursor."""
    if not (found := source.match(_TOKEN, 4)):
        raise cut_short()
    if not (token := found[1]):
        hint = "only float and double matrices and vectors can be read, compressed or not"
        raise InputError("this Kaldi object is not a matrix", hint=hint)
    source.read(found.end())
    if token not in _PLAIN:
        return _compressed(source, token), 0
    code, axes = _PLAIN[token]
    widths, shape = zip(*_SIZE.iter_unpack(source.read(axes * _SIZE.size)), strict=True)
    if set(widths) != {4} or min(shape) < 0:
        raise _damaged()
    element = element_of(np.dtype(code))
    size = math.prod(shape) * element.stored.itemsize
    source.require(size)
    return partial(RawArray, source.data, source.position, shape, element), size


def _compressed(source: Source, token: bytes) -> Loader:
    low, span, rows, columns = _RANGE_AND_SHAPE.unpack(source.read(_RANGE_AND_SHAPE.size))
    if min(rows, columns) < 0 or (rows == 0) != (columns == 0):
        raise _damaged()
    code, element = ("<u2", _TWO_BYTES) if token == b"CM2" else ("u1", _ONE_BYTE)
    quantiles = np.frombuffer(source.read(8 * columns if token == b"CM" else 0), "<u2")
    levels = np.frombuffer(source.read(rows * columns * np.dtype(code).itemsize), code)

    def load() -> StoredArray:
        with np.errstate(all="ignore"):  # NaNs are reported later, with their position.
            if token == b"CM":
                anchors = _spread(quantiles, low, np.float32(span) * np.float32(1 / 65535))
                values = _between(anchors.reshape(columns, 4), levels.reshape(columns, rows)).T
                steps = np.diff(anchors.reshape(columns, 4)) / np.diff(_KNOTS)
                step = float(steps.max(initial=0)) + span / 65535
            else:
                step = span * (1 / np.iinfo(code).max)
                values = _spread(levels, low, np.float32(step))
        return MemoryArray(values.reshape(rows, columns), element._replace(step=step))

    return load


def _spread(levels: NDArray[Any], low: float, step: np.float32) -> NDArray[Any]:
    return levels.astype(np.float32) * step + np.float32(low)


def _between(anchors: NDArray[Any], levels: NDArray[Any]) -> NDArray[Any]:
    """Bytes 0, 64, 192 and 255 are a column's four anchors, and the others lie evenly between.

    The roundings are Kaldi's, so that the values are the very ones that its tools see.
    """
    knots, byte = _KNOTS, np.arange(256)
    below = np.searchsorted(knots[1:], byte)
    rise = np.diff(anchors)[:, below] * (byte - knots[below]).astype(np.float32)
    values = (anchors[:, below] + rise * (1 / np.diff(knots))[below]).astype(np.float32)
    return np.take_along_axis(values, levels, axis=1)


def _text(source: Source) -> Loader:
    if (body := source.read_through(b"]")) is None:
        raise InputError("truncated: the text matrix has no closing ]")
    return partial(_parse_text, body)


def _parse_text(body: bytes) -> StoredArray:
    lines = body.replace(b";", b"\n").splitlines()
    rows = [line.decode("latin-1") for line in lines if line.strip()]
    if not rows:
        return MemoryArray(np.empty((0, 0), np.float32), _TEXT)
    try:
        with np.errstate(all="ignore"):
            values = np.loadtxt(rows, np.float32, comments=None, ndmin=2)
    except ValueError as error:
        raise InputError(f"bad text matrix: {str(error).partition(';')[0].rstrip('.')}") from None
    # Kaldi writes a vector on the line of its bracket, and a matrix below it.
    return MemoryArray(values[0] if len(lines) == 1 else values, _TEXT)


def _damaged() -> InputError:
    return InputError("the Kaldi matrix's header is damaged")


class ArchiveWriter(SequenceWriter):
    """A matrix's key is its name. Those of a stack are NAME-00, NAME-01 and so on."""

    def __init__(self, path: str, target: Writable, scratch_folder: str | None) -> None:
        super().__init__(path, target, scratch_folder)
        self._owners: dict[bytes, tuple[str | None, bool]] = {}

    def records(self, name: str | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Records:
        key = re.sub(rb"[\0- \x7f\xff]", lambda c: b"%%%02X" % c[0][0], name_bytes(name or UNNAMED))
        *leading, rows, columns = (1,) * (2 - len(shape)) + shape
        if max(rows, columns) >= 2**31:
            cause = "Kaldi's matrices have fewer than 2³¹ rows and columns"
            raise InputError(cause, where=self.path, hint="write to a .h5 or .npy file")
        self._claim(key, name, is_stack=bool(leading))
        token = {"<f4": b"FM", "<f8": b"DM"}[np.dtype(dtype).str]
        tail = b" \0B%b %b%b" % (token, _SIZE.pack(4, rows), _SIZE.pack(4, columns))
        if not leading:
            return Records(shape, dtype, lambda index: key + tail)
        count = math.prod(leading)
        digits = len(str(count - 1))  # Padded, the keys are sorted and the records equal in size.
        return Records(shape, dtype, lambda index: b"%b-%0*d%b" % (key, digits, index, tail), count)

    def _claim(self, key: bytes, name: str | None, *, is_stack: bool) -> None:
        """An archive may repeat a key, but two different names must not come to share one."""
        stem, _, index = key.rpartition(b"-")
        claims = {key + b" stack": (name, True)} if is_stack else {key: (name, False)}
        if index.isdigit() and not is_stack:
            claims[stem + b" stack"] = (None, False)
        for claim, owner in claims.items():
            if self._owners.setdefault(claim, owner) != owner:
                raise InputError(
                    f"the Kaldi keys of {name or UNNAMED} would collide with another array's",
                    where=self.path,
                    hint="choose arrays with FILE:NAME, or write to a .h5 or .npz file",
                )


writer = ArchiveWriter
