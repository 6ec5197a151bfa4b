"""Reading Kaldi's matrices.

A binary matrix is NUL, "B", a token such as "FM ", its sizes, and its values, all little-endian.
A text matrix is rows of numbers between brackets.
"""

import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError, error_context
from precond_cli.formats.base import Contents, Entry, StoredArray, label_of
from precond_cli.formats.result_file import name_text
from precond_cli.formats.storage.arrays import Element, MemoryArray, RawArray, element_of
from precond_cli.formats.storage.files import PIECE, Readable, bytes_of, cut_short, read_bytes
from precond_cli.formats.storage.source import FileSource, Source
from precond_cli.formats.storage.text import Text, text_before

Loader = Callable[[], StoredArray]

_LONGEST_START = 4096
_START = re.compile(
    rb"(?:\xef\xbb\xbf)?+\s*+(?:(?P<key>[^\0- ]++)\s++)??"
    rb"(?:(?P<binary>\0B)|\[(?=[\s\]])|(?<= )(?P<foreign>NPY[\x01-\x08]|PKL\x80|AUDIO[\x01-\x08]))"
)
_TOKEN = re.compile(rb"([FD][MV]|CM[23]?) |(?=.{4})", re.DOTALL)
_PLAIN = {b"FM": ("<f4", 2), b"DM": ("<f8", 2), b"FV": ("<f4", 1), b"DV": ("<f8", 1)}
_LEVELS = 256
_DECODING_BYTES = 12  # For each value, with NumPy's intermediate results.
_KNOTS = np.array([0, 64, 192, 255])
SIZE = struct.Struct("<bi")  # An integer's width, and the integer.
_RANGE_AND_SHAPE = struct.Struct("<ffii")

_FLOAT32 = np.dtype(np.float32)
# Seven digits, and then float32.
_TEXT = Element("text", _FLOAT32, _FLOAT32, rounding=5e-7 + 2.0**-24, step=2.0**-149)
# A compressed matrix's header sets its step.
_ONE_BYTE = Element("8-bit compressed", _FLOAT32, _FLOAT32, 2.0**-8, step=0)
_TWO_BYTES = Element("16-bit compressed", _FLOAT32, _FLOAT32, 2.0**-16, step=0)


def begins(source: Source) -> bool:
    return source.match(_START, _LONGEST_START) is not None


def contents(source: Source, cleanup: ExitStack) -> Contents:
    entries = (entry for entry, _ in _entries(source))
    find, names = partial(_find_offset, source), partial(_keys, source)
    return Contents(entries, find=find, names=names, is_sequence=True)


def _keys(source: Source) -> Iterator[str | None]:
    if isinstance(source, FileSource):
        for entry, _ in _entries(source.at(0)):
            yield entry.name


def _entries(source: Source) -> Iterator[tuple[Entry, int]]:
    """Each with the offset that a script file gives for it: just past its key and one space."""
    is_first = True
    while source.skip_space():
        start = source.match(_START, _LONGEST_START)
        if not start or not (start["key"] or is_first):
            where = f"byte {source.position:,}"
            raise InputError(f"truncated or damaged: no key and matrix begin at {where}")
        key = name_text(start["key"]) if start["key"] else None
        offset = source.position + start.end("key") + 1
        with error_context(label_of(source.path, key)):
            load, end = _matrix(source, source.data, start)
            yield Entry(key, load), offset
            source.advance_to(end)
        is_first = False


def _find_offset(source: Source, name: str) -> Entry | None:
    """The entry at FILE:OFFSET. A number may be a key too."""
    if not (isinstance(source, FileSource) and re.fullmatch(r"[0-9]{1,18}", name)):
        return None
    found, is_key = None, False
    with suppress(InputError):  # Damage elsewhere is for those who read there.
        for entry, offset in _entries(source.at(0)):
            if offset == int(name):
                found = entry
            else:
                is_key |= entry.name == name
    if found and is_key:
        raise InputError(
            f"{name} is a key, and also the offset of {found.name}",
            hint=f"write :0{name} for the offset, or ':[{name[0]}]{name[1:]}' for the key",
        )
    return found


def key_at(source: Source) -> bytes | None:
    """The key at the cursor, if an entry of an archive begins there."""
    start = source.match(_START, _LONGEST_START)
    return start["key"] if start else None


def matrix_at(source: Source, data: Readable) -> StoredArray:
    """The matrix at the cursor, whose values will be read from `data`."""
    offset, start = source.position, source.match(_START, _LONGEST_START)
    if not start or start["key"]:
        hint = "the archive may have changed since the script file was written"
        raise InputError(f"no matrix begins at byte {offset} of {source.path}", hint=hint)
    return _matrix(source, data, start)[0]()


def _matrix(source: Source, data: Readable, start: re.Match[bytes]) -> tuple[Loader, int]:
    """With the position of its end."""
    source.read(start.end())
    if start["foreign"]:
        kind = {b"NPY": "NumPy", b"PKL": "pickled"}.get(start["foreign"][:3], "audio")
        hint = "write the archive with kaldiio's default write_function"
        raise InputError(f"this is one of kaldiio's {kind} entries, not Kaldi's", hint=hint)
    if not start["binary"]:
        return _text(source), source.position
    load, unread = _binary(source, data)
    source.require(unread)
    return load, source.position + unread


def _binary(source: Source, data: Readable) -> tuple[Loader, int]:
    """The matrix, and how many of its bytes are still ahead of the cursor."""
    if not (found := source.match(_TOKEN, 4)):
        raise cut_short()
    if not (token := found[1]):
        hint = "only float and double matrices and vectors can be read, compressed or not"
        raise InputError("this Kaldi object is not a matrix", hint=hint)
    source.read(found.end())
    if token not in _PLAIN:
        return _compressed(source, data, token)
    code, axes = _PLAIN[token]
    widths, shape = zip(*SIZE.iter_unpack(source.read(axes * SIZE.size)), strict=True)
    if set(widths) != {4} or min(shape) < 0:
        raise _damaged()
    element = element_of(np.dtype(code))
    size = math.prod(shape) * element.stored.itemsize
    return partial(RawArray, data, source.position, shape, element), size


def _compressed(source: Source, data: Readable, token: bytes) -> tuple[Loader, int]:
    low, span, rows, columns = _RANGE_AND_SHAPE.unpack(source.read(_RANGE_AND_SHAPE.size))
    if min(rows, columns) < 0 or (rows == 0) != (columns == 0):
        raise _damaged()
    code, element = ("<u2", _TWO_BYTES) if token == b"CM2" else ("u1", _ONE_BYTE)
    size = rows * columns * np.dtype(code).itemsize
    source.require(size)
    what = f"a compressed matrix of {rows:,} × {columns:,}, which is decoded whole,"
    if token == b"CM":
        source.memory.require(_DECODING_BYTES * _LEVELS * columns, what)
    quantiles = np.frombuffer(source.read(8 * columns if token == b"CM" else 0), "<u2")
    start, unread = source.position, size
    if not data.seekable:
        source.memory.require(_DECODING_BYTES * rows * columns, what)
        data = spool = source.spool()
        start, unread = spool.size, 0
        for done in range(0, size, PIECE):
            spool.append(source.read(min(PIECE, size - done)))
    step = span * (1 / np.iinfo(code).max)
    if token == b"CM":
        with np.errstate(all="ignore"):
            unit = np.float32(span) * np.float32(1 / 65535)
            anchors = _spread(quantiles, low, unit).reshape(columns, 4)
            step = float((np.diff(anchors) / np.diff(_KNOTS)).max(initial=0)) + span / 65535

    @np.errstate(all="ignore")  # NaNs are reported later, with their position.
    def decode() -> NDArray[Any]:
        levels = np.frombuffer(read_bytes(data, start, size), code)
        if token == b"CM":
            return _between(anchors, levels.reshape(columns, rows)).T
        return _spread(levels, low, np.float32(step))

    def load() -> StoredArray:
        source.memory.require(_DECODING_BYTES * rows * columns, what)
        return MemoryArray((rows, columns), element._replace(step=step), decode)

    return load, unread


def _spread(levels: NDArray[Any], low: float, step: np.float32) -> NDArray[Any]:
    return levels.astype(np.float32) * step + np.float32(low)


def _between(anchors: NDArray[Any], levels: NDArray[Any]) -> NDArray[Any]:
    """Bytes 0, 64, 192 and 255 are a column's four anchors, and the others lie evenly between.

    The roundings are Kaldi's, so that the values are the very ones that its tools see.
    """
    knots, byte = _KNOTS, np.arange(_LEVELS)
    below = np.searchsorted(knots[1:], byte)
    rise = np.diff(anchors)[:, below] * (byte - knots[below]).astype(np.float32)
    values = (anchors[:, below] + rise * (1 / np.diff(knots))[below]).astype(np.float32)
    return np.take_along_axis(values, levels, axis=1)


def _text(source: Source) -> Loader:
    if (text := text_before(source, b"]")) is None:
        raise InputError("truncated: the text matrix has no closing ]")
    return partial(_parse_text, text, source)


def _parse_text(text: Text, source: Source) -> StoredArray:
    spool = source.spool()
    start = spool.size
    lines = rows = columns = 0
    for piece in text.pieces(errors="replace"):
        in_piece = piece.replace(";", "\n").split("\n")
        lines += len(in_piece)
        filled = [line for line in in_piece if line.strip()]
        if not filled:
            continue
        values = _parse_rows(filled, rows_before=rows)
        if rows and values.shape[1] != columns:
            cause = f"the number of columns changed from {columns} to {values.shape[1]}"
            raise InputError(f"bad text matrix: {cause} at row {rows + 1}")
        rows, columns = rows + len(values), values.shape[1]
        spool.append(bytes_of(values))
    # Kaldi writes a vector on the line of its bracket, and reads that line as a matrix too.
    is_vector = lines == rows == 1
    array = RawArray(spool, start, (columns,) if is_vector else (rows, columns), _TEXT)
    array.may_be_one_row = is_vector
    array.is_text_or_gzip = True
    return array


def _parse_rows(lines: list[str], rows_before: int) -> NDArray[Any]:
    try:
        with np.errstate(all="ignore"):
            return np.loadtxt(lines, np.float32, comments=None, ndmin=2)
    except ValueError as error:
        cause = str(error).partition(";")[0].rstrip(".")
        cause = re.sub(r"(?<= at row )\d+", lambda row: str(int(row[0]) + rows_before), cause)
        raise InputError(f"bad text matrix: {cause}") from None


def _damaged() -> InputError:
    return InputError("the Kaldi matrix's header is damaged")
