"""From a kernel and its types to a C function, which runs without the GIL."""

import ctypes
import threading
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite.binding import get_host_cpu_name

from precond_cli.backends import base
from precond_cli.backends.compiled import kernels, tile

_compiling = threading.Lock()


@cache
def _stamp() -> str:
    """What Numba's cache does not tell apart by the names of its files."""
    target = f"{numba.config.CPU_NAME or get_host_cpu_name()} {tile.FEATURES} {numba.__version__}"
    sources = (Path(str(module.__file__)).read_bytes() for module in (base, kernels, tile))
    return f"{zlib.crc32(b''.join([target.encode(), *sources])):08x}"


@cache
def can_cache() -> bool:
    try:
        numba.njit(cache=True)(kernels.gram)
    except RuntimeError:  # No folder is writable.
        return False
    return True


@cache
def compiled(kernel: Callable[..., None], *pointees: np.dtype[Any]) -> Any:
    """The kernel for pointers to these types. Its other arguments are integers."""
    with _compiling:
        return _compile(kernel, pointees)[1]


@cache
def _compile(kernel: Callable[..., None], pointees: tuple[np.dtype[Any], ...]) -> tuple[Any, Any]:
    # Each variant has cache files of its own. Jobs that race to add two variants to one index can
    # leave it pointing at the other's code.
    variant = FunctionType(kernel.__code__, kernel.__globals__)
    variant.__qualname__ = f"{kernel.__name__}_{''.join(t.char for t in pointees)}_{_stamp()}"
    integers = kernel.__code__.co_argcount - len(pointees)
    pointers = [numba.types.CPointer(numba.from_dtype(pointee)) for pointee in pointees]
    signature = numba.types.void(*pointers, *[numba.types.intp] * integers)
    try:
        function = numba.cfunc(signature, cache=can_cache(), **kernels.OPTIONS)(variant)
    except OSError:  # The cache's disk is full.
        function = numba.cfunc(signature, **kernels.OPTIONS)(variant)
    arguments = [ctypes.c_void_p] * len(pointees) + [ctypes.c_ssize_t] * integers
    caller = ctypes.CFUNCTYPE(None, *arguments)(function.address)
    return function, caller  # The first owns the code.
