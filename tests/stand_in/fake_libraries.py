"""NVIDIA's shared libraries, as ctypes sees them."""

import ctypes
import os
from types import SimpleNamespace


class Library(ctypes.CDLL):
    def __new__(cls, name, *arguments, **options):
        if name == "libcuda.so.1":
            return SimpleNamespace(
                cuInit=lambda flags: 0,
                cuDeviceGetCount=_count_devices,
                cuDevicePrimaryCtxRetain=lambda context, index: 0,
            )
        if name == "libcublas.so.13":
            from cupy._cublas import CUBLAS

            return CUBLAS
        return super().__new__(cls)


def _count_devices(count):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    ctypes.cast(count, ctypes.POINTER(ctypes.c_int))[0] = visible
    return 0
