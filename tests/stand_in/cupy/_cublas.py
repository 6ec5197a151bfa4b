"""cuBLAS's batched product, in NumPy. Like the real one, it sees only bare memory."""

import ctypes
from functools import partial
from types import SimpleNamespace

import numpy as np

from cupy import _device

_INVALID_VALUE = 7


def _memory(pointer, dtype, shape, strides):
    span = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    buffer = (ctypes.c_char * (span * dtype.itemsize)).from_address(pointer)
    return np.ndarray(shape, dtype, buffer, strides=[s * dtype.itemsize for s in strides])


def _gemm(dtype, handle, ta, tb, m, n, k, alpha, *rest):
    """C = alpha op(A) op(B) + beta C, in column-major order."""
    A, B, beta, C, count = rest[:3], rest[3:6], rest[6][0], rest[7:10], rest[10]
    matrices = []
    for (pointer, leading, stride), is_transposed, shape in (
        (A, ta, (m, k)),
        (B, tb, (k, n)),
        (C, False, (m, n)),
    ):
        if leading < shape[bool(is_transposed)]:
            return _INVALID_VALUE
        steps = (leading, 1) if is_transposed else (1, leading)
        matrices.append(_memory(pointer, dtype, (count, *shape), (stride, *steps)))
    a, b, c = matrices
    _device.launch(lambda: np.copyto(c, alpha[0] * (a @ b) + (beta * c if beta else 0)))
    return 0


CUBLAS = SimpleNamespace(
    cublasSetStream_v2=lambda handle, stream: 0,
    cublasSgemmStridedBatched=partial(_gemm, np.dtype(np.float32)),
    cublasDgemmStridedBatched=partial(_gemm, np.dtype(np.float64)),
)
