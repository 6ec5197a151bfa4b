"""Kaldi's compressed matrices, in which each value is a level: an integer of one or two bytes.

The header gives the lowest value, the span up to the highest, and the shape. What follows depends
on the token:

    CM2, CM3   Levels of two bytes or of one, row by row. They divide the span evenly.
    CM         Four quantiles of each column, and then levels of one byte, column by column.

The roundings here are Kaldi's, so that the values are the very ones that its tools see.
"""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError
from precond_cli.formats.base import StoredArray
from precond_cli.formats.storage.arrays import Element, MemoryArray
from precond_cli.formats.storage.files import PIECE, Readable, read_bytes
from precond_cli.formats.storage.source import Source

_HEADER = struct.Struct("<ffii")
_DECODING_BYTES = 12  # For each value, with NumPy's intermediate results.
_BYTE_LEVELS = 256
_QUANTILE_LEVELS = np.array([0, 64, 192, 255])  # The bytes that stand for a column's quantiles.
_QUANTILE_TYPE = np.dtype("<u2")
_QUANTILE_STEPS = 65535  # The quantiles themselves are two-byte levels of the whole span.

_FLOAT32 = np.dtype(np.float32)
# Each matrix's header sets its step.
_ONE_BYTE = Element("8-bit compressed", _FLOAT32, _FLOAT32, rounding=2.0**-8, step=0)
_TWO_BYTES = Element("16-bit compressed", _FLOAT32, _FLOAT32, rounding=2.0**-16, step=0)


def damaged_header() -> InputError:
    return InputError("the Kaldi matrix's header is damaged")


def compressed_matrix(
    source: Source, data: Readable, token: bytes
) -> tuple[Callable[[], StoredArray], int]:
    """What loads the matrix whose token has just been read, and the position of its end."""
    lowest, span, rows, columns = _HEADER.unpack(source.read(_HEADER.size))
    is_empty = rows == 0 and columns == 0
    if not is_empty and min(rows, columns) <= 0:
        raise damaged_header()
    level_type = np.dtype("<u2" if token == b"CM2" else "u1")
    element = _TWO_BYTES if token == b"CM2" else _ONE_BYTE
    size = rows * columns * level_type.itemsize
    source.require(size)

    def require_room_to_decode(values: int) -> None:
        what = f"a compressed matrix of {rows:,} × {columns:,}, which is decoded whole,"
        source.memory.require(_DECODING_BYTES * values, what)

    if token == b"CM":
        require_room_to_decode(_BYTE_LEVELS * columns)  # For the value of each byte in each column.
        quantiles = _read_quantiles(source, columns, lowest, span)
        step = _coarsest_step(quantiles, span)
    else:
        quantiles = None
        step = span * (1 / np.iinfo(level_type).max)

    start = source.position
    end = start + size
    if not data.seekable:
        require_room_to_decode(rows * columns)
        data, start = _spooled(source, size)

    @np.errstate(all="ignore")  # NaNs are reported later, with their position.
    def decode() -> NDArray[Any]:
        levels = np.frombuffer(read_bytes(data, start, size), level_type)
        if quantiles is None:
            return _decode_evenly(levels, lowest, np.float32(step))
        return _decode_by_quantiles(levels.reshape(columns, rows), quantiles).T

    def load() -> StoredArray:
        require_room_to_decode(rows * columns)
        return MemoryArray((rows, columns), element._replace(step=step), decode)

    return load, end


def _spooled(source: Source, size: int) -> tuple[Readable, int]:
    """Where a copy of a pipe's next bytes is, and its offset there."""
    spool = source.spool()
    start = spool.size
    for done in range(0, size, PIECE):
        spool.append(source.read(min(PIECE, size - done)))
    return spool, start


@np.errstate(all="ignore")
def _read_quantiles(source: Source, columns: int, lowest: float, span: float) -> NDArray[Any]:
    """A row of four values for each column."""
    per_column = len(_QUANTILE_LEVELS)
    stored = source.read(columns * per_column * _QUANTILE_TYPE.itemsize)
    levels = np.frombuffer(stored, _QUANTILE_TYPE).reshape(columns, per_column)
    return _decode_evenly(levels, lowest, np.float32(span) * np.float32(1 / _QUANTILE_STEPS))


@np.errstate(all="ignore")
def _coarsest_step(quantiles: NDArray[Any], span: float) -> float:
    """The widest gap between the values of two neighbouring levels, plus the quantiles' own."""
    gaps = np.diff(quantiles) / np.diff(_QUANTILE_LEVELS)
    return float(gaps.max(initial=0)) + span / _QUANTILE_STEPS


def _decode_evenly(levels: NDArray[Any], lowest: float, step: np.float32) -> NDArray[Any]:
    return levels.astype(np.float32) * step + np.float32(lowest)


def _decode_by_quantiles(levels: NDArray[Any], quantiles: NDArray[Any]) -> NDArray[Any]:
    """Both have a row for each column. A level's value is interpolated between two quantiles."""
    every_level = np.arange(_BYTE_LEVELS)
    below = np.searchsorted(_QUANTILE_LEVELS[1:], every_level)  # The quantile below each level.
    levels_above = (every_level - _QUANTILE_LEVELS[below]).astype(np.float32)
    share_per_level = (1 / np.diff(_QUANTILE_LEVELS))[below]
    rise = np.diff(quantiles)[:, below] * levels_above * share_per_level
    value_of_level = (quantiles[:, below] + rise).astype(np.float32)
    return np.take_along_axis(value_of_level, levels, axis=1)
