"""Memory for temporary arrays, kept for reuse once the last view of an array has gone.

glibc hands large arrays back to the kernel, and faulting them in again takes as long as the
arithmetic. The command tunes glibc instead, which a library may not do to its caller.
"""

import math
import weakref

import numpy as np
from numpy.typing import DTypeLike

from precond_cli.backends.base import Array

SMALLEST, LARGEST = 64 << 10, 32 << 20
MOST_IDLE_BYTES = 64 << 20
CACHE_LINE = 64


class Scratch:
    """For any number of threads. It takes no lock, since an array can go at any moment."""

    def __init__(self) -> None:
        sizes = (1 << bits for bits in range(LARGEST.bit_length()))
        self._idle: dict[int, list[memoryview]] = {size: [] for size in sizes if size >= SMALLEST}

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        count = math.prod(shape)
        needed = count * np.dtype(dtype).itemsize
        if not SMALLEST <= needed <= LARGEST:
            return np.empty(shape, dtype)
        size = 1 << (needed - 1).bit_length()  # Rounded up to a power of two.
        try:
            memory = self._idle[size].pop()
        except IndexError:
            raw = np.empty(size + CACHE_LINE, np.uint8)
            start = -raw.ctypes.data % CACHE_LINE  # Where the first whole cache line begins.
            memory = raw[start : start + size].data
        owner = np.frombuffer(memory, dtype, count)  # Every view of it keeps it as its base.
        weakref.finalize(owner, self._keep, memory).atexit = False
        return owner.reshape(shape)

    def _keep(self, memory: memoryview) -> None:
        idle = sum(size * len(kept) for size, kept in self._idle.items())
        if idle + len(memory) > MOST_IDLE_BYTES:  # Start afresh, in case the sizes have changed.
            for kept in self._idle.values():
                kept.clear()
        self._idle[len(memory)].append(memory)
