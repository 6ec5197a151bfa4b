"""CuPy's primitives: batched cuBLAS products, and the kernels of kernels.cu."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial

import cupy
import cupyx
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from precond_cli.backends.base import Array, Backend, T
from precond_cli.backends.cuda import blas, kernels
from precond_cli.backends.cuda.graphs import Recordings
from precond_cli.backends.cuda.kernels import C_TYPES
from precond_cli.backends.tensors import torch_of
from precond_cli.errors import GpuError

_THREADS = 256
_JACOBI_SIZE = 128  # CuPy gives any stack to batched Jacobi, which is meant for small matrices.
_JACOBI_BATCH = 1 << 14  # Its workspace is counted in an int32.
_CORES_PER_SM = {"60": 64, "70": 64, "72": 64, "75": 64, "80": 64}  # Any other has 128.
_FAILURES = (
    cupy.cuda.memory.OutOfMemoryError,
    cupy.cuda.runtime.CUDARuntimeError,
    cupy.cuda.driver.CUDADriverError,
    cupy.cuda.compiler.CompileException,
    blas.Error,
    ImportError,  # Of a CUDA library that CuPy loads on first use.
)


class Gpu(Backend):
    is_host = False
    xp = cupy
    leaf_size = 128
    eigen_workspace_bytes = 8 * 1100
    block_bytes = 64 << 20

    def __init__(self, index: int) -> None:
        self.name = f"cuda:{index}"
        self._index = index
        self._thread = ThreadPoolExecutor(1)  # cuBLAS handles are per thread, and slow to make.
        self._recordings = Recordings()

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with cupy.cuda.Device(self._index), np.errstate(all="ignore"):
                yield
        except Exception as error:
            # Naming cuSOLVER's error class would load that library, which most runs never need.
            if not (isinstance(error, _FAILURES) or type(error).__name__ == "CUSOLVERError"):
                raise
            raise GpuError(f"{self.name} failed: {error}") from error

    def run(self, work: Callable[[], T]) -> T:
        return self._thread.submit(partial(super().run, work)).result()

    def run_recurring(
        self, key: Hashable, work: Callable[[Array], dict[str, Array]], R: Array
    ) -> dict[str, Array]:
        return self._recordings.run(key, work, R)

    def flops(self, *, is_single: bool) -> float:
        """Roughly the operations per second. Graphics cards have few float64 units."""
        device = cupy.cuda.Device(self._index)
        facts = device.attributes
        cores = _CORES_PER_SM.get(device.compute_capability, 128)
        single = facts["MultiProcessorCount"] * cores * 1.5e9  # Half of the peak, at 1.5 GHz.
        if is_single:
            return float(single)
        return float(single / facts["SingleToDoublePrecisionPerfRatio"])

    def usable_memory(self, limit: int) -> int:
        with self.active():
            free = cupy.cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes()
        return min(limit, int(0.8 * free))

    def empty_host(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        if np.prod(shape) * 8 > 2 * self.block_bytes:  # Pinning pays only if the memory is reused.
            return np.empty(shape, dtype)
        with self.active():
            pinned: Array = cupyx.empty_pinned(shape, dtype)
        return pinned

    def to_device(self, a: ArrayLike) -> Array:
        if isinstance(a, cupy.ndarray):
            return a
        if not isinstance(a, np.ndarray):
            return self._borrow(a)
        on_device = cupy.empty(a.shape, a.dtype)
        on_device.set(np.asarray(a, order="C"))  # cupy.asarray would stage a pinned copy first.
        # From pinned memory the copy is only queued, and `a` may soon be reused for other rows.
        cupy.cuda.get_current_stream().synchronize()
        return on_device

    def _borrow(self, foreign: object) -> Array:
        """Another library's array on this device, without a copy."""
        torch = torch_of(foreign)
        if torch is None:
            return cupy.from_dlpack(foreign)
        # PyTorch exports only from the device that it takes to be current. On leaving, it may make
        # its earlier one current for CuPy too, which the outer block undoes.
        with cupy.cuda.Device(self._index), torch.cuda.device(self._index):
            return cupy.from_dlpack(foreign)

    def to_host(self, a: Array, out: Array | None = None) -> Array:
        fits = out is not None and (out.shape, out.dtype) == (a.shape, a.dtype)
        on_host: Array = cupy.asnumpy(a, out=out if fits else None)
        return on_host

    def convert(self, a: Array, dtype: DTypeLike) -> Array:
        if a.dtype == dtype or not (a.dtype.kind == "f" and a.itemsize in C_TYPES):
            return a.astype(dtype, order="C", copy=False)
        # CuPy's own casts flush subnormal floats to zero.
        aligned = a.flags.c_contiguous and blas.device_address(a) % (4 * a.itemsize) == 0
        return self.scale_rows(a if aligned else a.copy(order="C"), None, dtype)

    def matmul(
        self, a: Array, b: Array, out: Array | None = None, *, sign: int = 1, add: bool = False
    ) -> Array:
        if out is None:
            out = cupy.empty((*a.shape[:2], b.shape[2]), a.dtype)
        blas.multiply(a, b, out, sign=sign, add=add)
        return out

    def times_own_transpose(self, X: Array) -> Array:
        count, n, length = X.shape
        # One small product over a long axis would occupy few cores, so that axis becomes a batch.
        parts = min(length // max(n, 1024), (1 << 24) // (n * n), 1024)
        if count > 1 or parts < 4:
            return self._banded_gram(X)
        whole = length - length % parts
        K = self._banded_gram(X[0, :, :whole].reshape(n, parts, -1).transpose(1, 0, 2))
        K = K.sum(axis=0, keepdims=True)
        if whole < length:
            self.matmul(X[..., whole:], X[..., whole:].mT, out=K, add=True)
        return K

    def _banded_gram(self, X: Array) -> Array:
        """The lower triangle in bands, because cuBLAS has no batched syrk."""
        count, n, _ = X.shape
        narrowest = 128 if count * n > 8192 else 1024
        band = max(narrowest, n // 1024 * 128)  # About an eighth of n.
        if n <= band:
            return self.matmul(X, X.mT)
        K = cupy.zeros((count, n, n), X.dtype)
        for top in range(0, n, band):
            end = top + band
            self.matmul(X[:, top:end], X[:, :end].mT, out=K[:, top:end, :end])
        return K

    def leaf_inverse_factor(self, A: Array, W: Array) -> None:
        count, n, _ = A.shape
        side, tile = next((side, tile) for side, tile in kernels.LEAF_SHAPES if side * tile >= n)
        kernel = _kernel(self._index, "leaf_inverse_factor", C_TYPES[A.itemsize], side, tile)
        stride, row_stride, _ = (each // A.itemsize for each in A.strides)
        kernel((count,), (side * side,), (A, W, np.int32(n), row_stride, stride))

    def eigenvalues(self, K: Array) -> Array:
        return _joined(K, list(map(super().eigenvalues, _batches(K))))

    def eigenpairs(self, K: Array) -> tuple[Array, Array]:
        values, vectors = zip(*map(super().eigenpairs, _batches(K)), strict=True)
        return _joined(K, values), _joined(K, vectors)

    def row_dots(self, R: Array, Y: Array) -> Array:
        count, n, cols = R.shape
        rows = count * n
        lanes = _lanes_for(cols)
        dots = cupy.empty((3, count, n))
        kernel = _kernel(self._index, "row_dots", C_TYPES[R.itemsize])
        kernel(_blocks(rows * lanes), (_THREADS,), (R, Y, dots, rows, cols, np.int32(lanes)))
        return dots

    def scale_rows(
        self, Y: Array, factor: Array | None, dtype: DTypeLike, out: Array | None = None
    ) -> Array:
        """Without a factor, it only converts."""
        P = cupy.empty(Y.shape, dtype)
        factors = 0 if factor is None else cupy.ascontiguousarray(factor)
        kernel = _kernel(self._index, "scale_rows", C_TYPES[Y.itemsize], C_TYPES[P.itemsize])
        kernel(_blocks(math.ceil(Y.size / 4)), (_THREADS,), (Y, factors, P, Y.size, Y.shape[-1]))
        return P


def _batches(K: Array) -> list[Array]:
    if K.shape[-1] > _JACOBI_SIZE:
        return list(K)
    return [K[first : first + _JACOBI_BATCH] for first in range(0, len(K), _JACOBI_BATCH)]


def _joined(K: Array, parts: Sequence[Array]) -> Array:
    return cupy.stack(parts) if K.shape[-1] > _JACOBI_SIZE else cupy.concatenate(parts)


def _lanes_for(cols: int) -> int:
    """The threads that share a row: one for each 8 to 16 values, but up to 8 for a short row."""
    for_its_length = min(_THREADS, _power_of_two_over(cols // 16))
    return max(for_its_length, min(8, _power_of_two_over(cols - 1)))


def _power_of_two_over(number: int) -> int:
    return 1 << number.bit_length()


def _blocks(threads: int) -> tuple[int]:
    return (math.ceil(threads / _THREADS),)


@cache
def _kernel(device_index: int, name: str, *parameters: object) -> Callable[..., None]:
    """A kernel template's instance for one device. CuPy compiles it once, and keeps it on disk."""
    instance = kernels.instance(name, *parameters)
    module = cupy.RawModule(code=kernels.source(), name_expressions=[instance])
    return module.get_function(instance)
