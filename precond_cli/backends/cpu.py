"""NumPy's primitives. All release the GIL, so threads can each take a part of a stack."""

from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from precond_cli.backends.base import Array, Backend, Triangular
from precond_cli.backends.scratch import Scratch

BAND = 256  # A narrower one would skip more zeros, in slower products.


class Cpu(Backend):
    name = "cpu"
    is_host = True
    xp = np
    leaf_size = 16
    block_bytes = 8 << 20
    overhead_values = 512

    def __init__(self) -> None:
        self._scratch = Scratch()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self._scratch.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        array = self.empty(shape, dtype)
        array.fill(0)
        return array

    def active(self) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")

    def usable_memory(self, limit: int) -> int:
        return limit

    def empty_host(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return np.empty(shape, dtype)

    def to_device(self, a: ArrayLike) -> Array:
        return np.asarray(a)

    def to_host(self, a: Array, out: Array | None = None) -> Array:
        return np.asarray(a)

    def convert(self, a: Array, dtype: DTypeLike) -> Array:
        if a.dtype == dtype and a.flags.c_contiguous:
            return a
        converted = self.empty(a.shape, dtype)
        converted[...] = a
        return converted

    def matmul(
        self, a: Array, b: Array, out: Array | None = None, *, sign: int = 1, add: bool = False
    ) -> Array:
        if add:
            assert out is not None
            combine = np.add if sign > 0 else np.subtract
            return combine(out, self.matmul(a, b), out=out)
        if out is None:
            out = self.empty((*a.shape[:2], b.shape[2]), a.dtype)
        return np.matmul(a if sign > 0 else -a, b, out=out)

    def matmul_of(
        self, which: Triangular, a: Array, b: Array, out: Array | None = None, *, sign: int = 1
    ) -> Array:
        n = a.shape[2]
        if n <= 2 * BAND:
            return self.matmul(a, b, out, sign=sign)
        if out is None:
            out = self.empty((*a.shape[:2], b.shape[2]), a.dtype)
        for start in range(0, n, BAND):
            band = slice(start, start + BAND)
            before = slice(start + BAND)
            after = slice(start, n)
            match which:
                case Triangular.LOWER_LEFT:
                    self.matmul(a[:, band, before], b[:, before], out[:, band], sign=sign)
                case Triangular.LOWER_RIGHT:
                    self.matmul(a[..., after], b[:, after, band], out[..., band], sign=sign)
                case Triangular.UPPER_RIGHT:
                    self.matmul(a[..., before], b[:, before, band], out[..., band], sign=sign)
                case Triangular.BOTH:
                    self.matmul(a[:, band, after], b[:, after, before], out[:, band, before])
                    out[:, :start, band] = out[:, band, :start].mT
        return out

    def times_own_transpose(self, X: Array) -> Array:
        return self.matmul(X, X.mT)  # NumPy calls syrk when both operands are the same memory.

    def leaf_inverse_factor(self, A: Array, W: Array) -> None:
        try:
            # An upper triangle is inverted without row swaps, which would mix rows of all sizes.
            W[...] = np.linalg.inv(np.linalg.cholesky(A).mT).mT
        except np.linalg.LinAlgError:
            if len(A) == 1:
                W[...] = np.nan
                return
            for half in (slice(len(A) // 2), slice(len(A) // 2, None)):  # Which ones failed?
                self.leaf_inverse_factor(A[half], W[half])

    def row_dots(self, R: Array, Y: Array) -> Array:
        return np.array([np.vecdot(R, R), np.vecdot(R, Y), np.vecdot(Y, Y)], np.float64)

    def scale_rows(
        self, Y: Array, factor: Array, dtype: DTypeLike, out: Array | None = None
    ) -> Array:
        P = np.empty(Y.shape, dtype) if out is None else out
        return np.multiply(Y, factor.astype(Y.dtype)[..., None], out=P)


CPU = Cpu()
