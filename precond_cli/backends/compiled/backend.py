"""The coarse primitives through the compiled kernels. The rest, and large products, are NumPy's.

The matrices that the kernels make are views of padded buffers, which later kernels recognise.
"""

import ctypes
import threading
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from precond_cli.backends.base import Array, LayerSums, Operand
from precond_cli.backends.compiled import kernels, layer
from precond_cli.backends.compiled.loading import compiled
from precond_cli.backends.compiled.tile import COLS, ROWS
from precond_cli.backends.cpu import Cpu
from precond_cli.backends.host import KERNEL_BYTES, LEAST_MEMORY
from precond_cli.backends.scratch import LARGEST
from precond_cli.backends.threads import free_threads, side_by_side

LARGEST_SIDE = 1024  # Past this K leaves the caches, and BLAS's blocking is as good.
GRAM_CHUNK_BYTES = 1024  # Of each column, so that a strip of a chunk stays in the first cache.
APPLY_CHUNK_BYTES = 256 << 10
PART_FLOPS = 1 << 27  # One matrix is shared among threads in parts of at least this much work.
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


class CompiledCpu(Cpu):
    leaf_size = 512
    block_bytes = 3 << 20

    def usable_memory(self, limit: int) -> int:
        return limit - min(KERNEL_BYTES, limit * KERNEL_BYTES // LEAST_MEMORY)

    def gram(self, R: Operand) -> Array:
        count, N, D = R.stored.shape
        n, length = (N, D) if R.is_wide else (D, N)
        if n > LARGEST_SIDE:
            return super().gram(R)
        X, dtype = _readable(R), np.dtype(R.dtype)
        kernel = compiled(kernels.gram, dtype, X.dtype, dtype)
        chunk = _even_chunks(length, GRAM_CHUNK_BYTES // dtype.itemsize, ROWS)

        def of_part(part: slice) -> Array:
            K, work = self._square(count, n, dtype), self.empty((chunk * (n + COLS),), dtype)
            source = X[..., part] if R.is_wide else X[:, part]
            sizes = count, n, part.stop - part.start, chunk, R.is_wide
            kernel(*_addresses(K, source, work), *_strides(K), *_strides(X), *sizes)
            return K

        if len(parts := _parts(count, n, length, max(n, 512))) == 1:
            return of_part(parts[0])
        terms = side_by_side(of_part, parts)
        K = next(terms)
        for term in terms:
            K += term
        return K

    def invert(self, K: Array, mu: Array) -> tuple[Array, Array]:
        if K.shape[1] > LARGEST_SIDE:
            return super().invert(K, mu)
        K = K if _is_padded(K) else self._symmetric(K)
        return K, self._factor(K, np.ascontiguousarray(mu, _DOUBLE), wants_S=True)

    def leaf_inverse_factor(self, A: Array, W: Array) -> None:
        W[...] = self._factor(self._symmetric(A), np.zeros(len(A)), wants_S=False)

    def _factor(self, K: Array, mu: Array, *, wants_S: bool) -> Array:
        count, n, _ = K.shape
        W = self._square(count, n, K.dtype)
        kernel = compiled(kernels.invert, K.dtype, K.dtype, _DOUBLE)
        kernel(*_addresses(K, W, mu), *_strides(K), count, n, wants_S)
        return W

    def apply(self, S: Array, R: Operand, *, with_sums: bool = True) -> tuple[Array, Array]:
        n, dtype, is_wide = S.shape[1], S.dtype, R.is_wide
        is_mostly_padding = n < ROWS and max(R.stored.shape[1:]) > 4 * COLS
        if n > LARGEST_SIDE or is_mostly_padding:
            return super().apply(S, R, with_sums=with_sums)
        X, S = _readable(R), S if _is_padded(S) else self._copied(S)
        count, N, D = X.shape
        Y = self.empty((count, _whole(N, ROWS), _whole(D, COLS)), dtype)[:, :N, :D]
        function = kernels.apply_to_wide if is_wide else kernels.apply_to_tall
        kernel = compiled(function, dtype, dtype, X.dtype, _DOUBLE, dtype)
        most = max(64, APPLY_CHUNK_BYTES // (n * dtype.itemsize))
        chunk = _even_chunks(D if is_wide else N, most, COLS)
        strides = *_strides(Y), *_strides(S), *_strides(X)

        def of_part(part: slice) -> Array:
            source, target = (X[..., part], Y[..., part]) if is_wide else (X[:, part], Y[:, part])
            _, rows, cols = source.shape
            sums, work = np.empty((3, count, rows)), self.empty((chunk * (n + 2 * COLS),), dtype)
            sizes = count * rows * with_sums, count, rows, cols, chunk
            kernel(*_addresses(target, S, source, sums, work), *strides, *sizes)
            return sums

        sums, *more = side_by_side(of_part, _parts(count, n, D if is_wide else N, 128))
        if more and with_sums:
            sums = sum(more, sums) if is_wide else np.concatenate([sums, *more], axis=2)
        return Y, sums if with_sums else None

    def layer_sums(
        self, X: Array, G: Array, shifts: tuple[float, float], dtype: type
    ) -> LayerSums | None:
        (count, N, inputs), outputs = X.shape, G.shape[2]
        stored = X.dtype if X.dtype == G.dtype == _SINGLE else _DOUBLE
        kernel, rows, work_bytes, flops = _layer_plan(N, inputs, outputs, stored, dtype)
        if kernel is None or (flops > 2 * PART_FLOPS and free_threads() > 1):
            return None
        X, G = np.ascontiguousarray(X, stored), np.ascontiguousarray(G, stored)
        product = np.empty((count, _whole(outputs, ROWS), rows[0]), dtype)
        figures = np.empty(count * layer.FIGURES + 6 * N + 2)
        figures[-2], figures[-1] = shifts
        addresses = map(_address, (product, figures, X, G))
        kernel(*addresses, _WORK.address(work_bytes), count, N, inputs, outputs, *rows)
        by_matrix = np.ndarray((count, layer.FIGURES), _DOUBLE, figures)
        return LayerSums(product[:, :outputs, :inputs], by_matrix)

    def weighted_squares(self, S: Array, weights: Array) -> Array:
        out, weights = np.empty(S.shape[:2]), np.ascontiguousarray(weights, S.dtype)
        kernel = compiled(kernels.weighted_squares, _DOUBLE, S.dtype, S.dtype)
        kernel(*_addresses(out, S, weights), *_strides(S), *out.shape)
        return out

    def scale_rows(self, Y: Array, factor: Array, dtype: DTypeLike, out: Array = None) -> Array:
        P = self.empty(Y.shape, dtype) if out is None else out
        if P.dtype not in (_SINGLE, _DOUBLE) or not P.flags.c_contiguous:
            return super().scale_rows(Y, factor, dtype, P)
        kernel = compiled(kernels.scale_rows, P.dtype, Y.dtype, _DOUBLE)
        factor, (count, N, D) = np.ascontiguousarray(factor, _DOUBLE), Y.shape

        def of_part(rows: slice) -> None:
            addresses = _addresses(P[:, rows], Y[:, rows], factor[:, rows])
            kernel(*addresses, *_strides(Y), count, rows.stop - rows.start, D)

        for _ in side_by_side(of_part, _slices(N, 1 if count > 1 else N * D >> 20)):
            pass
        return P

    def _square(self, count: int, n: int, dtype: np.dtype[Any]) -> Array:
        size = _whole(n, COLS)
        return self.empty((count, size, _padded_row(n, dtype.itemsize)), dtype)[:, :n, :n]

    def _copied(self, M: Array) -> Array:
        count, n, _ = M.shape
        size = _whole(n, COLS)
        padded = self.zeros((count, size, _padded_row(n, M.itemsize)), M.dtype)[:, :n, :n]
        padded[...] = M
        return padded

    def _symmetric(self, lower: Array) -> Array:
        """The kernels read the upper triangle."""
        return self._copied(lower.mT)


class _Work(threading.local):
    """Each thread's layers share one buffer, which then stays in the cache."""

    size = start = 0

    def address(self, size: int) -> int:
        if size > self.size:
            self._bytes, self.size = np.empty(size + 64, np.uint8), size
            self.start = _whole(_address(self._bytes), 64)
        return self.start


_WORK = _Work()


def _address(array: Array) -> int:
    """`array.ctypes` takes several times as long, but serves any array."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except TypeError:  # It is read-only.
        return int(array.ctypes.data)


@lru_cache(maxsize=1024)
def _layer_plan(
    N: int, inputs: int, outputs: int, stored: np.dtype[Any], dtype: DTypeLike
) -> tuple[Any, list[int], int, int]:
    """The kernel, the lengths of its buffers' rows, its bytes of scratch space and its work."""
    dtype, sides = np.dtype(dtype), (min(N, inputs), min(N, outputs))
    rows = [_padded_row(n, dtype.itemsize) for n in (inputs, outputs, *sides)]
    squares = (2 * _whole(max(sides), COLS) + layer.CHUNK) * (max(rows[2:]) + COLS)
    size = (_whole(N, ROWS) * sum(rows[:2]) + squares) * dtype.itemsize
    if max(sides) > LARGEST_SIDE // 2 or size > LARGEST:
        return None, rows, 0, 0
    kernel = compiled(layer.layer_sums, dtype, _DOUBLE, stored, stored, dtype)
    flops = N * (3 * (sides[0] * inputs + sides[1] * outputs) + 2 * inputs * outputs)
    return kernel, rows, size, flops


def _whole(length: int, step: int) -> int:
    return length + -length % step


@cache
def _padded_row(n: int, itemsize: int) -> int:
    """An odd number of cache lines, so that a column does not fall into few of the cache's sets."""
    return ((_whole(n + 1, COLS) if n % COLS else n + 1) * itemsize + 63 >> 6 | 1) * 64 // itemsize


def _is_padded(M: Array) -> bool:
    return bool(M.strides[1] == _padded_row(M.shape[1], M.itemsize) * M.itemsize)


def _readable(R: Operand) -> Array:
    """As stored, if its rows are runs of native floats."""
    X = R.stored
    is_plain = X.dtype in (_SINGLE, _DOUBLE) and X.strides[2] == X.itemsize and X.flags.aligned
    return X if is_plain else R.X


def _addresses(*arrays: Array) -> list[int]:
    return [array.ctypes.data for array in arrays]


def _strides(M: Array) -> tuple[int, int]:
    return M.strides[1] // M.itemsize, M.strides[0] // M.itemsize


@cache
def _even_chunks(length: int, most: int, step: int) -> int:
    return _whole(-(-length // -(-length // most)), step)


def _parts(count: int, n: int, length: int, shortest: int) -> list[slice]:
    """Of the long side. They depend on the shape alone, so the threads do not change the result."""
    for_threads = min(count * n * n * length // PART_FLOPS, length // shortest, 32)
    return _slices(length, for_threads // 2 * 2)


def _slices(length: int, count: int) -> list[slice]:
    if count < 2:
        return [slice(0, length)]
    step = _whole(-(-length // count), COLS)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


COMPILED_CPU = CompiledCpu()
