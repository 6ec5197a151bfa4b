"""cuBLAS's batched product, called directly.

cupy.matmul copies strided views, and CuPy's own binding refuses to be recorded in a CUDA graph.
"""

import ctypes
from ctypes import c_int, c_longlong, c_void_p

import cupy
from cupy.cuda import cublas  # This loads the library, wherever CuPy finds it.

from precond_cli.backends.base import Array

Error = cublas.CUBLASError

_LIBRARY = ctypes.CDLL(f"libcublas.so.{cupy.cuda.runtime.runtimeGetVersion() // 1000}")
_LIBRARY.cublasSetStream_v2.argtypes = c_void_p, c_void_p
_GEMM = {4: _LIBRARY.cublasSgemmStridedBatched, 8: _LIBRARY.cublasDgemmStridedBatched}
_MATRIX = c_void_p, c_int, c_longlong
for _gemm in _GEMM.values():
    _gemm.argtypes = c_void_p, *[c_int] * 5, c_void_p, *_MATRIX * 2, c_void_p, *_MATRIX, c_int
_SCALARS = {
    size: {value: ctypes.pointer(kind(value)) for value in (-1, 0, 1)}
    for size, kind in ((4, ctypes.c_float), (8, ctypes.c_double))
}


def multiply(a: Array, b: Array, out: Array, sign: int, add: bool) -> None:
    """out = sign · a @ b + add · out, on CuPy's current stream."""
    (count, m, k), n = a.shape, b.shape[2]
    (ta, *A), (tb, *B), (_, *C) = _operand(a), _operand(b), _operand(out)
    handle, scalars = cupy.cuda.device.get_cublas_handle(), _SCALARS[a.itemsize]
    status = _LIBRARY.cublasSetStream_v2(handle, cupy.cuda.get_current_stream().ptr)
    # cuBLAS is column-major, so it computes out.T = b.T @ a.T.
    status = status or _GEMM[a.itemsize](
        handle, tb, ta, n, m, k, scalars[sign], *B, *A, scalars[add], *C, count
    )
    if status:
        raise Error(status)


def _operand(a: Array) -> tuple[int, int, int, int]:
    """cuBLAS's (transposed, pointer, leading dimension, batch stride) for a 3-D view."""
    size, (batch, row, column), (_, rows, columns) = a.itemsize, a.strides, a.shape
    if (column == size or columns == 1) and (row >= columns * size or rows == 1):
        return 0, a.data.ptr, max(row // size, columns), batch // size
    return 1, a.data.ptr, max(column // size, rows), batch // size
