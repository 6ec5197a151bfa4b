"""Streams, devices, memory and errors."""

from contextlib import nullcontext
from types import SimpleNamespace

from cupy import _device


class Stream(nullcontext):
    ptr = 0

    def __init__(self, non_blocking=False):
        super().__init__()

    def synchronize(self):
        _device.wait()

    def begin_capture(self):
        _device.this_thread.graph = _device.Graph()

    def end_capture(self):
        graph, _device.this_thread.graph = _device.this_thread.graph, None
        return graph


class Device(nullcontext):
    compute_capability = "90"

    @property
    def attributes(self):
        return {"MultiProcessorCount": 132, "SingleToDoublePrecisionPerfRatio": 2}


class MemoryPool:
    malloc = None

    def free_bytes(self):
        return 0

    def free_all_blocks(self):
        pass


def _cublas_handle():
    if not _device.this_thread.has_handle:
        _device.refuse_while_recording("a new cuBLAS handle")
        _device.this_thread.has_handle = True
    return 1


def _errors(*names, base=RuntimeError):
    return SimpleNamespace(**{name: type(name, (base,), {}) for name in names})


get_current_stream = Stream
using_allocator = nullcontext
device = SimpleNamespace(get_cublas_handle=_cublas_handle)
runtime = SimpleNamespace(
    CUDARuntimeError=_device.CUDARuntimeError,
    runtimeGetVersion=lambda: 13000,
    driverGetVersion=lambda: 13000,
    deviceSynchronize=_device.wait,
    getDeviceProperties=lambda index: {
        "name": b"NOT A GPU: the stand-in for CuPy",
        "totalGlobalMem": 16 << 30,
        "major": 9,
        "minor": 0,
    },
    memGetInfo=lambda: (16 << 30, 16 << 30),
)
memory = _errors("OutOfMemoryError", base=MemoryError)
driver = _errors("CUDADriverError")
compiler = _errors("CompileException", base=Exception)
cublas = _errors("CUBLASError")
