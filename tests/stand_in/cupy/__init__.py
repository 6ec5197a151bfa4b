"""A stand-in for CuPy: see ../README.md."""

from types import SimpleNamespace

import numpy as np

from cupy import _device, cuda
from cupy._arrays import aligned, ndarray, on_device
from cupy._kernels import RawModule

__all__ = ["RawModule", "cuda", "ndarray"]

for _name in (
    *("arange", "arctan2", "ascontiguousarray", "broadcast_to", "concatenate", "degrees", "eye"),
    *("full", "isfinite", "isnan", "maximum", "median", "minimum", "nan_to_num", "ones", "sqrt"),
    *("stack", "trace", "where", "zeros", "zeros_like"),
    *("add", "subtract", "multiply", "divide", "less", "less_equal", "greater", "greater_equal"),
):
    globals()[_name] = on_device(getattr(np, _name))


def _without_checks(solver):
    """By default CuPy does not wait to hear of a singular matrix."""

    def solve(*arrays):
        try:
            return solver(*arrays)
        except np.linalg.LinAlgError:
            return np.full_like(arrays[-1], np.nan)

    return solve


linalg = SimpleNamespace(
    eigh=on_device(np.linalg.eigh, recordable=False),
    eigvalsh=on_device(np.linalg.eigvalsh, recordable=False),
    inv=on_device(_without_checks(np.linalg.inv), recordable=False),
    solve=on_device(_without_checks(np.linalg.solve), recordable=False),
)
get_default_memory_pool = cuda.MemoryPool


def empty(shape, dtype=float):
    memory = aligned(shape, dtype)
    _device.record(lambda: memory)  # A graph keeps its memory.
    return ndarray(memory)


def asarray(values):
    if isinstance(values, ndarray):
        return values
    values = np.array(values)
    array = empty(values.shape, values.dtype)
    array.set(values)
    return array


def from_dlpack(foreign):
    """The stand-in's device memory is the host's, so that is what it takes."""
    return ndarray(np.from_dlpack(foreign))


def asnumpy(array, out=None):
    return array.get(out=out) if isinstance(array, ndarray) else np.asarray(array)
