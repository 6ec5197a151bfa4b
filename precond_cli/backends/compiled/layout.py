"""How matrices lie in memory for the kernels, and how a long side is cut up for them."""

import ctypes
import threading
from functools import lru_cache

import numpy as np

from precond_cli.backends.base import Array, divided_up
from precond_cli.backends.compiled.catalogue import COLS, ROWS
from precond_cli.backends.scratch import CACHE_LINE

GRAM_CHUNK_BYTES = 1024  # Of each column, so that a strip of a chunk stays in the first cache.
APPLY_CHUNK_BYTES = 256 << 10
PART_FLOPS = 1 << 27  # One matrix is shared among threads in parts of at least this much work.
MOST_PARTS = 32


def rounded_up(length: int, step: int) -> int:
    return divided_up(length, step) * step


@lru_cache(maxsize=1024)
def padded_row(n: int, itemsize: int) -> int:
    """The stride, in values, of the rows of an n×n matrix that the kernels make.

    It is always more than n, by which such a matrix is recognised. And it is an odd number of
    cache lines, so that a column does not fall into few of the cache's sets.
    """
    values = max(rounded_up(n, COLS), n + 1)
    lines = rounded_up(values * itemsize, CACHE_LINE) // CACHE_LINE
    if lines % 2 == 0:
        lines += 1
    return lines * CACHE_LINE // itemsize


def is_padded(M: Array) -> bool:
    return bool(M.strides[1] == padded_row(M.shape[1], M.itemsize) * M.itemsize)


def strides(M: Array) -> tuple[int, int]:
    """In values: from row to row, and from matrix to matrix."""
    return M.strides[1] // M.itemsize, M.strides[0] // M.itemsize


def address(array: Array) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except TypeError:  # It is read-only or strided. This way takes several times as long.
        return int(array.ctypes.data)


def gram_chunk(length: int, itemsize: int) -> int:
    return _even_chunk(length, most=GRAM_CHUNK_BYTES // itemsize, step=ROWS)


def apply_chunk(n: int, length: int, itemsize: int) -> int:
    return _even_chunk(length, most=max(64, APPLY_CHUNK_BYTES // (n * itemsize)), step=COLS)


def _even_chunk(length: int, *, most: int, step: int) -> int:
    """Chunks of about one length, so that the last is not a sliver."""
    chunks = divided_up(length, most)
    return rounded_up(divided_up(length, chunks), step)


def parts_for_threads(count: int, n: int, length: int, *, shortest: int) -> list[slice]:
    """Of the long side. They depend on the shape alone, so the threads do not change the result."""
    parts = min(count * n * n * length // PART_FLOPS, length // shortest, MOST_PARTS)
    return slices(length, parts - parts % 2)  # An even number keeps two threads equally busy.


def slices(length: int, count: int) -> list[slice]:
    if count < 2:
        return [slice(0, length)]
    step = rounded_up(divided_up(length, count), COLS)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


class Workspace(threading.local):
    """A buffer for each thread, which serves one call after another and so stays in the cache."""

    _size = _start = 0

    def address(self, size: int) -> int:
        if size > self._size:
            self._bytes = np.empty(size + CACHE_LINE, np.uint8)
            self._size = size
            self._start = rounded_up(address(self._bytes), CACHE_LINE)
        return self._start
