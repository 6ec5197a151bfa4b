"""The coarse primitives as loops over tiles. Each takes a stack, a matrix at a time.

A matrix is a pointer and the strides, in values, of its rows and of its stack. Those that the
kernels write are padded to whole tiles, and R is never read past its edges. `work` is scratch.
"""

import math
from typing import Any

from numba import njit

from precond_cli.backends.compiled.catalogue import COLS, ROWS
from precond_cli.backends.compiled.tile import (
    at,
    combine,
    copy_line,
    like,
    tile,
    transpose,
)

Pointer = Any
helper: Any = njit(
    fastmath={"contract", "reassoc"},
    error_model="numpy",
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
)


@helper
def _pack(Z: Pointer, X: Pointer, x_row: int, rows: int, cols: int) -> None:
    """X as strips of COLS columns, each in one piece. The last is padded with zeros."""
    whole = cols - cols % COLS
    for k in range(rows):
        source = at(X, k * x_row)
        for j in range(0, whole, COLS):
            copy_line(at(Z, j * rows + k * COLS), at(source, j))
        if whole < cols:
            line = at(Z, whole * rows + k * COLS)
            for c in range(COLS):
                line[c] = source[whole + c] if whole + c < cols else 0


@helper
def _pack_transposed(Z: Pointer, X: Pointer, x_row: int, rows: int, cols: int) -> None:
    """As `_pack`, for the matrix of these rows and columns whose transpose is X."""
    for j in range(0, cols + -cols % COLS, ROWS):
        strip = at(Z, (j - j % COLS) * rows + j % COLS)
        whole = rows - rows % ROWS if j + ROWS <= cols else 0
        for k in range(0, whole, ROWS):
            transpose(at(strip, k * COLS), COLS, at(X, j * x_row + k), x_row)
        for k in range(whole, rows):
            for c in range(ROWS):
                strip[k * COLS + c] = X[(j + c) * x_row + k] if j + c < cols else 0


@helper
def _mirror(M: Pointer, row: int, size: int) -> None:
    """Fill in what lies below the tiles of the upper triangle."""
    for i in range(COLS, size, ROWS):
        for j in range(0, i - i % COLS, ROWS):
            transpose(at(M, i * row + j), row, at(M, j * row + i), row)


def gram(
    K: Pointer,
    R: Pointer,
    work: Pointer,
    k_row: int,
    k_next: int,
    r_row: int,
    r_next: int,
    count: int,
    n: int,
    length: int,
    chunk: int,
    is_wide: int,
) -> None:
    size = n + -n % COLS
    for b in range(count):
        k, r = at(K, b * k_next), at(R, b * r_next)
        for start in range(0, length, chunk):
            steps = min(chunk, length - start)
            if is_wide:
                _pack_transposed(work, at(r, start), r_row, steps, n)
            else:
                _pack(work, at(r, start * r_row), r_row, steps, n)
            for j in range(0, size, COLS):
                strip = at(work, j * steps)
                for i in range(0, j + COLS, ROWS):
                    A = at(work, (i - i % COLS) * steps + i % COLS)
                    tile(at(k, i * k_row + j), k_row, A, 1, COLS, strip, COLS, steps, 1, start > 0)
        _mirror(k, k_row, size)


@helper
def _leaf(K: Pointer, W: Pointer, row: int) -> None:
    """W = inv(cholesky(K)) for one block of COLS, by the row operations that make K triangular."""
    for r in range(COLS):
        for c in range(COLS):
            W[r * row + c] = r == c
    for r in range(COLS):
        k, w = at(K, r * row), at(W, r * row)
        reciprocal = like(K, 1) / k[r]
        for below in range(1, COLS - r):
            factor = -k[r + below] * reciprocal
            combine(at(k, below * row), factor, k, True)
            combine(at(w, below * row), factor, w, True)
        combine(w, math.sqrt(reciprocal), w, False)


def invert(
    K: Pointer, W: Pointer, mu: Pointer, row: int, next: int, count: int, n: int, wants_S: int
) -> None:
    """With μI + K = UᵀU, a band of U and of W = U⁻ᵀ at a time. S = WᵀW then takes K's place.

    Sums run upwards, so that their largest terms come last and round only once.
    """
    size = n + -n % COLS
    for b in range(count):
        k, w = at(K, b * next), at(W, b * next)
        for i in range(size):
            k[i * row + i] = k[i * row + i] + mu[b] if i < n else 1
        for top in range(0, size, COLS):
            for j in range(0, size, COLS):
                for i in range(top, top + COLS, ROWS):
                    # Left of the diagonal this makes W's band, and from it on U's.
                    M, first = (w, j) if j < top else (k, 0)
                    A, B = at(k, (top - 1) * row + i), at(M, (top - 1) * row + j)
                    tile(at(M, i * row + j), row, A, 1, -row, B, -row, top - first, -1, j >= top)
            leaf = at(w, top * row + top)
            _leaf(at(k, top * row + top), leaf, row)
            for j in range(0, size, COLS):
                if j != top:
                    band = at(w if j < top else k, top * row + j)
                    for i in range(COLS - ROWS, -1, -ROWS):  # Upwards, since it is in place.
                        A = at(leaf, i * row)
                        tile(at(band, i * row), row, A, row, 1, band, row, i + ROWS, 1, False)
            for i in range(top, top + COLS):
                rest = at(w, i * row + top + COLS)
                for j in range(size - top - COLS):
                    rest[j] = 0
        if wants_S:
            for j in range(0, size, COLS):
                for i in range(0, j + COLS, ROWS):
                    A, B = at(w, (size - 1) * row + i), at(w, (size - 1) * row + j)
                    tile(at(k, i * row + j), row, A, 1, -row, B, -row, size - j, 1, False)
            _mirror(k, row, size)


@helper
def _add_sums(sums: Pointer, apart: int, r: Pointer, y: Pointer, length: int, keep: bool) -> None:
    rr = ry = yy = like(y, 0)
    for j in range(length):
        value = like(y, r[j])
        rr, ry, yy = rr + value * value, ry + value * y[j], yy + y[j] * y[j]
    for place, total in ((0, rr), (apart, ry), (2 * apart, yy)):
        sums[place] = sums[place] + total if keep else total


def apply_to_wide(
    Y: Pointer,
    S: Pointer,
    R: Pointer,
    sums: Pointer,
    work: Pointer,
    y_row: int,
    y_next: int,
    s_row: int,
    s_next: int,
    r_row: int,
    r_next: int,
    apart: int,
    count: int,
    N: int,
    D: int,
    chunk: int,
) -> None:
    """Y = S R. Each row's three sums lie `apart`, and none are wanted if that is 0."""
    for b in range(count):
        y, s, r = at(Y, b * y_next), at(S, b * s_next), at(R, b * r_next)
        for start in range(0, D, chunk):
            cols = min(chunk, D - start)
            _pack(work, at(r, start), r_row, N, cols)
            for i in range(0, N, ROWS):
                for j in range(0, cols, COLS):
                    C, A = at(y, i * y_row + start + j), at(s, i * s_row)
                    # The terms past S's large diagonal are summed apart, and so round less.
                    B, cut = at(work, j * N), min(i + ROWS, N)
                    tile(C, y_row, A, s_row, 1, B, COLS, cut, 1, False)
                    tile(C, y_row, at(A, cut), s_row, 1, at(B, cut * COLS), COLS, N - cut, 1, True)
                for n in range(i, min(i + ROWS, N) if apart else i):
                    r_n, y_n = at(r, n * r_row + start), at(y, n * y_row + start)
                    _add_sums(at(sums, b * N + n), apart, r_n, y_n, cols, start > 0)


def apply_to_tall(
    Y: Pointer,
    S: Pointer,
    R: Pointer,
    sums: Pointer,
    work: Pointer,
    y_row: int,
    y_next: int,
    s_row: int,
    s_next: int,
    r_row: int,
    r_next: int,
    apart: int,
    count: int,
    N: int,
    D: int,
    chunk: int,
) -> None:
    """Y = R S. The arguments are those of `apply_to_wide`."""
    for b in range(count):
        y, s, r = at(Y, b * y_next), at(S, b * s_next), at(R, b * r_next)
        for start in range(0, N, chunk):
            rows = min(chunk, N - start)
            for n in range(rows + -rows % ROWS):
                line, source = at(work, n * s_row), at(r, (start + min(n, rows - 1)) * r_row)
                for j in range(D):
                    line[j] = source[j]
            for j in range(0, D, COLS):
                for i in range(0, rows, ROWS):
                    C, A = at(y, (start + i) * y_row + j), at(work, i * s_row)
                    B, cut = at(s, j), min(j + COLS, D)
                    tile(C, y_row, A, s_row, 1, B, s_row, cut, 1, False)
                    tile(
                        C, y_row, at(A, cut), s_row, 1, at(B, cut * s_row), s_row, D - cut, 1, True
                    )
            for n in range(rows if apart else 0):
                r_n, y_n = at(work, n * s_row), at(y, (start + n) * y_row)
                _add_sums(at(sums, b * N + start + n), apart, r_n, y_n, D, False)


def scale_rows(
    P: Pointer, Y: Pointer, factor: Pointer, y_row: int, y_next: int, count: int, N: int, D: int
) -> None:
    for b in range(count):
        for n in range(N):
            p, y = at(P, (b * N + n) * D), at(Y, b * y_next + n * y_row)
            scale = like(Y, factor[b * N + n])
            for j in range(D):
                p[j] = y[j] * scale


def weighted_squares(
    out: Pointer, S: Pointer, weights: Pointer, s_row: int, s_next: int, count: int, n: int
) -> None:
    for b in range(count):
        weight = at(weights, b * n)
        for i in range(n):
            s, total = at(S, b * s_next + i * s_row), like(S, 0)
            for j in range(n):
                total += s[j] * weight[j] * s[j]
            out[b * n + i] = total


def transposed_product(
    C: Pointer,
    A: Pointer,
    B: Pointer,
    work: Pointer,
    c_row: int,
    c_next: int,
    count: int,
    N: int,
    a_cols: int,
    b_cols: int,
    chunk: int,
) -> None:
    """C = AᵀB, where A and B are in C order and have N rows."""
    packed_B = at(work, chunk * (a_cols + -a_cols % COLS))
    for b in range(count):
        c = at(C, b * c_next)
        for start in range(0, N, chunk):
            steps, first_row = min(chunk, N - start), b * N + start
            _pack(work, at(A, first_row * a_cols), a_cols, steps, a_cols)
            _pack(packed_B, at(B, first_row * b_cols), b_cols, steps, b_cols)
            for j in range(0, b_cols, COLS):
                strip = at(packed_B, j * steps)
                for i in range(0, a_cols, ROWS):
                    left = at(work, (i - i % COLS) * steps + i % COLS)
                    target = at(c, i * c_row + j)
                    tile(target, c_row, left, 1, COLS, strip, COLS, steps, 1, start > 0)
