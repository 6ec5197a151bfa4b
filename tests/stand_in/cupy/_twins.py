"""NumPy twins of cuBLAS's product and of kernels.cu. Like those, they see only bare memory."""

import ctypes
import math
import re
from functools import partial
from types import SimpleNamespace

import numpy as np

from cupy import _device
from cupy._arrays import ndarray

_TYPES = {"float": np.dtype(np.float32), "double": np.dtype(np.float64)}
_INVALID_VALUE = 7


def _memory(pointer, dtype, shape, strides=None):
    strides = strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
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
    cublasSgemmStridedBatched=partial(_gemm, _TYPES["float"]),
    cublasDgemmStridedBatched=partial(_gemm, _TYPES["double"]),
)


def _leaf_inverse_factor(T, side, tile, blocks, threads, A, W, n, row_stride, stride):
    assert threads == side * side
    assert n <= side * tile
    A, W = (_memory(at, T, (blocks, n, n), (stride, row_stride, 1)) for at in (A, W))
    lower = np.tri(n, dtype=bool)
    for a, w in zip(A, W, strict=True):
        try:
            np.copyto(w, np.linalg.inv(np.linalg.cholesky(a).T).T, where=lower)
        except np.linalg.LinAlgError:
            w[lower] = np.nan


def _scale_rows(In, Out, blocks, threads, source, factor, out, size, cols):
    assert 4 * blocks * threads >= size
    if source % (4 * In.itemsize) or out % (4 * Out.itemsize):
        raise _device.CUDARuntimeError("cudaErrorMisalignedAddress")
    shape = size // cols, cols
    factors = _memory(factor, _TYPES["double"], (shape[0], 1)) if factor else np.ones(1)
    _memory(out, Out, shape)[...] = _memory(source, In, shape) * factors


def _row_dots(T, blocks, threads, R, Y, dots, rows, cols, lanes):
    assert blocks * threads >= rows * lanes
    assert lanes <= threads
    assert lanes & (lanes - 1) == 0
    R, Y = (_memory(at, T, (rows, cols)) for at in (R, Y))
    sums = np.vecdot(R, R), np.vecdot(R, Y), np.vecdot(Y, Y)
    _memory(dots, _TYPES["double"], (3, rows))[...] = sums


_TWINS = {
    "leaf_inverse_factor": _leaf_inverse_factor,
    "scale_rows": _scale_rows,
    "row_dots": _row_dots,
}
_C_TYPES_PASSED = {int: "long long", np.int32: "int"}


class RawModule:
    def __init__(self, *, code, name_expressions):
        self._code = code

    def get_function(self, instance):
        _device.refuse_while_recording("a new kernel")
        name, listed = re.fullmatch(r"(\w+)<(.*)>", instance).groups()
        parameters = [_TYPES[p] if p in _TYPES else int(p) for p in listed.split(", ")]
        template, declared = re.search(
            rf"template <([^>]*)>\s+__global__[^{{]*\b{name}\(([^)]*)\)", self._code
        ).groups()
        names = [part.split()[-1] for part in template.split(",")]
        types = _TYPES | dict(zip(names, parameters, strict=True))

        def kernel(grid, block, arguments):
            pairs = zip(declared.split(","), arguments, strict=True)
            values = [_passed(declaration, value, types) for declaration, value in pairs]
            _device.launch(partial(_TWINS[name], *parameters, *grid, *block, *values))

        return kernel


def _passed(declaration, value, types):
    """CuPy passes what it is given, unchecked. A mismatch with the C source would be garbage."""
    kind = declaration.replace("const ", "").strip().rpartition(" ")[0]
    if isinstance(value, ndarray):
        assert types[kind.removesuffix("*")] == value.dtype, declaration
        return value.data.ptr
    assert kind == _C_TYPES_PASSED[type(value)] or ("*" in kind and value == 0), declaration
    return int(value)
