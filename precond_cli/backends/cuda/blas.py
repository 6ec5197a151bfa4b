"""cuBLAS's batched product, called directly.

cupy.matmul copies strided views, and CuPy's own binding refuses to be recorded in a CUDA graph.
"""

import ctypes
from ctypes import c_int, c_longlong, c_void_p
from typing import NamedTuple

import cupy
from cupy.cuda import cublas  # This loads the library, wherever CuPy finds it.

from precond_cli.backends.base import Array

Error = cublas.CUBLASError

_AS_IS, _TRANSPOSED = 0, 1  # cublasOperation_t.


class _Memory(NamedTuple):
    """A stack, as the three arguments that cuBLAS takes for it. Distances count values."""

    pointer: int
    leading_dimension: int
    batch_stride: int


_MEMORY_TYPES = c_void_p, c_int, c_longlong
_GEMM_TYPES = (
    c_void_p,  # The handle.
    *(c_int, c_int),  # Each operand's operation.
    *(c_int, c_int, c_int),  # m, n and k.
    c_void_p,  # The product's factor.
    *_MEMORY_TYPES,
    *_MEMORY_TYPES,
    c_void_p,  # The factor of what the output held.
    *_MEMORY_TYPES,
    c_int,  # The number of matrices.
)

_LIBRARY = ctypes.CDLL(f"libcublas.so.{cupy.cuda.runtime.runtimeGetVersion() // 1000}")
_LIBRARY.cublasSetStream_v2.argtypes = c_void_p, c_void_p
# These two are by the size of a value in bytes.
_GEMM = {4: _LIBRARY.cublasSgemmStridedBatched, 8: _LIBRARY.cublasDgemmStridedBatched}
_FACTORS = {
    size: {value: ctypes.pointer(kind(value)) for value in (-1, 0, 1)}
    for size, kind in ((4, ctypes.c_float), (8, ctypes.c_double))
}
for _gemm in _GEMM.values():
    _gemm.argtypes = _GEMM_TYPES


def multiply(a: Array, b: Array, out: Array, *, sign: int, add: bool) -> None:
    """sign · a @ b, stored in `out` or added to it, on CuPy's current stream."""
    count, rows, inner = a.shape
    columns = b.shape[2]
    a_operation, a_memory = _describe(a)
    b_operation, b_memory = _describe(b)
    _, out_memory = _describe(out)
    factors = _FACTORS[a.itemsize]
    handle = cupy.cuda.device.get_cublas_handle()
    _check(_LIBRARY.cublasSetStream_v2(handle, cupy.cuda.get_current_stream().ptr))
    # cuBLAS is column-major, so it computes out.T = b.T @ a.T.
    status = _GEMM[a.itemsize](
        handle,
        *(b_operation, a_operation),
        *(columns, rows, inner),
        factors[sign],
        *b_memory,
        *a_memory,
        factors[1 if add else 0],
        *out_memory,
        count,
    )
    _check(status)


def device_address(a: cupy.ndarray) -> int:
    return a.data.ptr


def _check(status: int) -> None:
    if status:
        raise Error(status)


def _describe(a: Array) -> tuple[int, _Memory]:
    """A 3-D view's operation and memory. Along an axis of length 1, any stride will do."""
    _, rows, columns = a.shape
    batch_stride, row_stride, column_stride = (stride // a.itemsize for stride in a.strides)
    has_whole_rows = column_stride == 1 or columns == 1
    if has_whole_rows and (row_stride >= columns or rows == 1):
        return _AS_IS, _Memory(device_address(a), max(row_stride, columns), batch_stride)
    return _TRANSPOSED, _Memory(device_address(a), max(column_stride, rows), batch_stride)
