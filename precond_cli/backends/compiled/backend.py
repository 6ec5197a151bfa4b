"""The coarse primitives through the compiled kernels. The rest, and large products, are NumPy's.

The matrices that the kernels make are views of padded buffers, which later kernels recognise.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from precond_cli.backends.base import Array, Chained, ChainSettings, Operand
from precond_cli.backends.compiled import layout
from precond_cli.backends.compiled.catalogue import COLS, HALF, LARGEST_SIDE, ROWS
from precond_cli.backends.compiled.layout import address, padded_row, rounded_up, strides
from precond_cli.backends.compiled.library import Library
from precond_cli.backends.cpu import Cpu
from precond_cli.backends.threads import side_by_side

LOADER_BYTES = 64 << 20  # The part of LLVM that loading the kernels brings in.
LARGEST_CHAINED = 1 << 20  # Values of one matrix. Past this, Y leaves the caches anyway.
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_VALUES_TO_A_THREAD = 1 << 20  # When rows are scaled.


class ChainLayout(NamedTuple):
    """What `chain.chain` needs for one shape. Strides and starts are in values, unless named."""

    N: int
    D: int
    p_next_bytes: int
    s_row: int
    y_row: int
    gram_chunk: int
    apply_chunk: int
    # The workspace holds S, then W, Y, the diagonal of K, and the room for packing.
    W_start: int
    Y_start: int
    vectors_start: int
    packing_start: int
    # The kernels' addresses.
    gram: int
    invert: int
    apply: int
    weighted_squares: int
    scale_rows: int


class _Chain(NamedTuple):
    call: Callable[..., object]
    layout: ChainLayout
    work_bytes: int


class CompiledCpu(Cpu):
    leaf_size = 512
    block_bytes = 3 << 20
    chained_block_bytes = 16 << 20

    def __init__(self, library: Library) -> None:
        super().__init__()
        self.library = library
        self._workspace = layout.Workspace()
        self._chain_for = lru_cache(maxsize=1024)(self._lay_out_chain)

    def usable_memory(self, limit: int) -> int:
        """Under a low limit the kernels run only on demand, and must not crowd out the work."""
        return limit - min(LOADER_BYTES, limit // 4)

    def _kernel(self, function: str, *pointees: np.dtype) -> Callable[..., object]:
        return self.library.linked(function, "".join([dtype.char for dtype in pointees])).call

    def gram(self, R: Operand) -> Array:
        count, N, D = R.stored.shape
        n, length = (N, D) if R.is_wide else (D, N)
        if n > LARGEST_SIDE:
            return super().gram(R)
        X, dtype = _readable(R), np.dtype(R.dtype)
        kernel = self._kernel("gram", dtype, X.dtype, dtype)
        chunk = layout.gram_chunk(length, dtype.itemsize)

        def of_part(part: slice) -> Array:
            K, work = self._square(count, n, dtype), self.empty((chunk * (n + COLS),), dtype)
            source = X[..., part] if R.is_wide else X[:, part]
            sizes = count, n, part.stop - part.start, chunk, R.is_wide
            kernel(*_addresses(K, source, work), *strides(K), *strides(X), *sizes)
            return K

        parts = layout.parts_for_threads(count, n, length, shortest=max(n, 512))
        terms = side_by_side(of_part, parts)
        K = next(terms)
        for term in terms:
            K += term
        return K

    def invert(self, K: Array, mu: Array) -> tuple[Array, Array]:
        if K.shape[1] > LARGEST_SIDE:
            return super().invert(K, mu)
        K = K if layout.is_padded(K) else self._symmetric(K)
        return K, self._factor(K, np.ascontiguousarray(mu, _DOUBLE), wants_S=True)

    def leaf_inverse_factor(self, A: Array, W: Array) -> None:
        W[...] = self._factor(self._symmetric(A), np.zeros(len(A)), wants_S=False)

    def _factor(self, K: Array, mu: Array, *, wants_S: bool) -> Array:
        count, n, _ = K.shape
        W = self._square(count, n, K.dtype)
        kernel = self._kernel("invert", K.dtype, K.dtype, _DOUBLE)
        kernel(*_addresses(K, W, mu), *strides(K), count, n, wants_S)
        return W

    def apply(self, S: Array, R: Operand, *, with_sums: bool = True) -> tuple[Array, Array | None]:
        n, dtype = S.shape[1], S.dtype
        is_wide = R.is_wide
        if n > LARGEST_SIDE or _is_mostly_padding(n, max(R.stored.shape[1:])):
            return super().apply(S, R, with_sums=with_sums)
        X = _readable(R)
        S = S if layout.is_padded(S) else self._copied(S)
        count, N, D = X.shape
        length = D if is_wide else N
        Y = self.empty((count, rounded_up(N, ROWS), rounded_up(D, HALF)), dtype)[:, :N, :D]
        kernel = self._kernel(_apply_name(is_wide), dtype, dtype, X.dtype, _DOUBLE, dtype)
        chunk = layout.apply_chunk(n, length, dtype.itemsize)
        all_strides = *strides(Y), *strides(S), *strides(X)

        def of_part(part: slice) -> Array:
            source, target = (X[..., part], Y[..., part]) if is_wide else (X[:, part], Y[:, part])
            _, rows, cols = source.shape
            sums = np.empty((3, count, rows))
            work = self.empty((_packing_to_apply(n, chunk, dtype),), dtype)
            apart = count * rows if with_sums else 0  # From one kind of sum to the next.
            sizes = count, rows, cols, chunk
            kernel(*_addresses(target, S, source, sums, work), *all_strides, apart, *sizes)
            return sums

        parts = layout.parts_for_threads(count, n, length, shortest=128)
        sums, *more = side_by_side(of_part, parts)
        if not with_sums:
            return Y, None
        if more:
            sums = sum(more, sums) if is_wide else np.concatenate([sums, *more], axis=2)
        return Y, sums

    def weighted_squares(self, S: Array, weights: Array) -> Array:
        out, weights = np.empty(S.shape[:2]), np.ascontiguousarray(weights, S.dtype)
        kernel = self._kernel("weighted_squares", _DOUBLE, S.dtype, S.dtype)
        kernel(*_addresses(out, S, weights), *strides(S), *out.shape)
        return out

    def scale_rows(
        self, Y: Array, factor: Array, dtype: DTypeLike, out: Array | None = None
    ) -> Array:
        P = self.empty(Y.shape, dtype) if out is None else out
        if P.dtype not in (_SINGLE, _DOUBLE) or not P.flags.c_contiguous:
            return super().scale_rows(Y, factor, dtype, P)
        kernel = self._kernel("scale_rows", P.dtype, Y.dtype, _DOUBLE)
        factor = np.ascontiguousarray(factor, _DOUBLE)
        count, N, D = Y.shape

        def of_part(rows: slice) -> None:
            addresses = _addresses(P[:, rows], Y[:, rows], factor[:, rows])
            kernel(*addresses, *strides(Y), count, rows.stop - rows.start, D)

        parts = N * D // _VALUES_TO_A_THREAD if count == 1 else 1
        for _ in side_by_side(of_part, layout.slices(N, parts)):
            pass
        return P

    def transposed_product(self, A: Array, B: Array) -> Array:
        count, N, a_cols = A.shape
        b_cols, dtype = B.shape[2], A.dtype
        if N * a_cols * b_cols > layout.PART_FLOPS // 4:  # BLAS's threads are then worth waking.
            return super().transposed_product(A, B)
        A, B = np.ascontiguousarray(A), np.ascontiguousarray(B)
        C = np.empty((count, rounded_up(a_cols, ROWS), rounded_up(b_cols, COLS)), dtype)
        chunk = layout.gram_chunk(N, dtype.itemsize)
        work = self._workspace.address(chunk * (a_cols + b_cols + 2 * COLS) * dtype.itemsize)
        kernel = self.library.linked("transposed_product", 4 * dtype.char).call
        addresses = address(C), address(A), address(B), work
        kernel(*addresses, *strides(C), count, N, a_cols, b_cols, chunk)
        return C[:, :a_cols, :b_cols]

    def can_chain(self, N: int, D: int) -> bool:
        n, length = (N, D) if N <= D else (D, N)
        is_worth_threads = n * n * length >= 2 * layout.PART_FLOPS
        return max(n, ROWS) * length <= LARGEST_CHAINED and not is_worth_threads

    def chain(
        self, R: Operand, real_rows: Array | None, settings: ChainSettings, P: Array
    ) -> Chained:
        X = _readable(R)
        count, N, D = X.shape
        chain = self._chain_for(N, D, X.dtype, np.dtype(R.dtype), P.dtype)
        by_row = 6 * count * N
        figures = np.empty(by_row + 4 * count)
        chain.call(
            self._workspace.address(chain.work_bytes),
            address(figures),
            None if real_rows is None else address(real_rows),
            address(P),
            address(X),
            X.strides[1] // X.itemsize,
            X.strides[0],
            count,
            real_rows is not None,
            *settings,
            *chain.layout,
        )
        # They are in the order that `chain.chain` documents.
        rows = figures[:by_row].reshape(6, count, N)
        matrices = figures[by_row:].reshape(4, count, 1)
        return Chained(
            rr=rows[0],
            h=rows[1],
            yy=rows[2],
            beta=rows[3],
            roundings=rows[4],
            trace=matrices[0],
            mu=matrices[1],
            scale=matrices[2],
            roundings_by_norm=matrices[3],
        )

    def _lay_out_chain(
        self, N: int, D: int, stored: np.dtype, dtype: np.dtype, result: np.dtype
    ) -> _Chain:
        n, length = min(N, D), max(N, D)
        w, r = (
            dtype.char,
            stored.char,
        )  # The working type and that of R, as `Kernel.types` has them.
        s_row, y_row = padded_row(n, dtype.itemsize), rounded_up(D, HALF)
        square = rounded_up(n, COLS) * s_row
        vectors_start = 2 * square + rounded_up(N, ROWS) * y_row
        packing_start = vectors_start + rounded_up(n, COLS)
        gram_chunk = layout.gram_chunk(length, dtype.itemsize)
        apply_chunk = layout.apply_chunk(n, length, dtype.itemsize)
        packing = max(gram_chunk * (n + COLS), _packing_to_apply(n, apply_chunk, dtype))
        linked = self.library.linked
        laid_out = ChainLayout(
            N=N,
            D=D,
            p_next_bytes=N * D * result.itemsize,
            s_row=s_row,
            y_row=y_row,
            gram_chunk=gram_chunk,
            apply_chunk=apply_chunk,
            W_start=square,
            Y_start=2 * square,
            vectors_start=vectors_start,
            packing_start=packing_start,
            gram=linked("gram", w + r + w).address,
            invert=linked("invert", w + w + "d").address,
            apply=linked(_apply_name(N <= D), w + w + r + "d" + w).address,
            weighted_squares=linked("weighted_squares", "d" + w + w).address,
            scale_rows=linked("scale_rows", result.char + w + "d").address,
        )
        work_bytes = (packing_start + packing) * dtype.itemsize
        return _Chain(linked("chain", w + "dd").call, laid_out, work_bytes)

    def _square(self, count: int, n: int, dtype: np.dtype) -> Array:
        shape = count, rounded_up(n, COLS), padded_row(n, dtype.itemsize)
        return self.empty(shape, dtype)[:, :n, :n]

    def _copied(self, M: Array) -> Array:
        count, n, _ = M.shape
        shape = count, rounded_up(n, COLS), padded_row(n, M.itemsize)
        padded = self.zeros(shape, M.dtype)[:, :n, :n]
        padded[...] = M
        return padded

    def _symmetric(self, lower: Array) -> Array:
        """The kernels read the upper triangle."""
        return self._copied(lower.mT)


def _apply_name(is_wide: bool) -> str:
    return "apply_to_wide" if is_wide else "apply_to_tall"


def _packing_to_apply(n: int, chunk: int, dtype: np.dtype) -> int:
    return chunk * padded_row(n, dtype.itemsize)


def _is_mostly_padding(n: int, length: int) -> bool:
    """Whether a long matrix is so thin that a padded Y would take far more memory than planned."""
    return n < 3 and length > 4 * COLS


def _readable(R: Operand) -> Array:
    """As stored, if its rows are runs of native floats."""
    X = R.stored
    is_plain = X.dtype in (_SINGLE, _DOUBLE) and X.strides[2] == X.itemsize and X.flags.aligned
    return X if is_plain else R.X


def _addresses(*arrays: Array) -> list[int]:
    return [array.ctypes.data for array in arrays]
