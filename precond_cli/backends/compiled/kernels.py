"""The coarse primitives as loops over tiles. Each takes a stack, a matrix at a time.

A matrix is a pointer and the strides, in values, of its rows and of its stack. Those that the
kernels write are padded to whole tiles, and R is never read past its edges. `work` is scratch.

A tile is halved where its other columns are padding, or lie below a diagonal.
"""

import math
from typing import Any

from numba import njit

from precond_cli.backends.compiled.catalogue import COLS, HALF, ROWS
from precond_cli.backends.compiled.tile import (
    at,
    copy_line,
    eliminate,
    in_type_of,
    is_single,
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
def _packed_column(Z: Pointer, column: int, rows: int) -> Pointer:
    within = column % COLS
    return at(Z, (column - within) * rows + within)


@helper
def _mirror(M: Pointer, row: int, n: int) -> None:
    """Fill in what lies below the upper triangle's blocks of ROWS × ROWS."""
    for i in range(ROWS, n, ROWS):
        for j in range(0, i, ROWS):
            transpose(at(M, i * row + j), row, at(M, j * row + i), row)


@helper
def _upper_tile(i: int, j: int, n: int) -> tuple[int, bool]:
    """For rows from i, in the strip from column j: their first column, and whether to halve."""
    first = max(i, j)
    return first, first > j or n - j <= HALF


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
    for b in range(count):
        k, r = at(K, b * k_next), at(R, b * r_next)
        for start in range(0, length, chunk):
            steps = min(chunk, length - start)
            if is_wide:
                _pack_transposed(work, at(r, start), r_row, steps, n)
            else:
                _pack(work, at(r, start * r_row), r_row, steps, n)
            for j in range(0, n, COLS):
                for i in range(0, min(j + COLS, n), ROWS):
                    first, is_half = _upper_tile(i, j, n)
                    C = at(k, i * k_row + first)
                    A, B = _packed_column(work, i, steps), _packed_column(work, first, steps)
                    tile(C, k_row, A, 1, COLS, B, COLS, steps, 1, start > 0, is_half)
        _mirror(k, k_row, n)


@helper
def _leaf(K: Pointer, W: Pointer, row: int, n: int) -> None:
    """W = inv(cholesky(K)) for a block of COLS, by the row operations that make K triangular.

    Each column that they clear in K takes what they make of that column of the identity. Rows from
    n on are padding.
    """
    for r in range(n):
        k, w = at(K, r * row), at(W, r * row)
        reciprocal = in_type_of(K, 1) / k[r]
        for below in range(r + 1, n):
            eliminate(at(K, below * row), -k[below] * reciprocal, k, r)
        scale = math.sqrt(reciprocal)
        for c in range(COLS):
            w[c] = scale * k[c] if c < r else in_type_of(K, 0)
        w[r] = scale
    for r in range(n, COLS):
        for c in range(COLS):
            W[r * row + c] = 0


def invert(
    K: Pointer, W: Pointer, mu: Pointer, row: int, next: int, count: int, n: int, wants_S: int
) -> None:
    """With μI + K = UᵀU, a band of U and of W = U⁻ᵀ at a time. S = WᵀW then takes K's place.

    Sums run upwards, so that their largest terms come last and round only once.
    """
    for b in range(count):
        k, w = at(K, b * next), at(W, b * next)
        for i in range(n):
            k[i * row + i] += mu[b]
        for top in range(0, n, COLS):
            bottom = min(top + COLS, n)
            _subtract_earlier_bands(k, w, row, top, n)
            leaf = at(w, top * row + top)
            _leaf(at(k, top * row + top), leaf, row, bottom - top)
            # The leaf solves for W's band, left of the diagonal, and for U's, right of it.
            for j in range(0, n, COLS):
                if j == top:
                    continue
                band = at(w if j < top else k, top * row + j)
                for i in range((bottom - top - 1) // ROWS * ROWS, -1, -ROWS):  # Upwards: in place.
                    C, A = at(band, i * row), at(leaf, i * row)
                    steps = min(i + ROWS, bottom - top)
                    tile(C, row, A, row, 1, band, row, steps, 1, False, n - j <= HALF)
            for i in range(top, bottom):
                right_of_leaf = at(w, i * row + bottom)
                for j in range(n - bottom):
                    right_of_leaf[j] = 0
        if wants_S:
            last_row = at(w, (n - 1) * row)
            for j in range(0, n, COLS):
                for i in range(0, min(j + COLS, n), ROWS):
                    first, is_half = _upper_tile(i, j, n)
                    C = at(k, i * row + first)
                    A, B = at(last_row, i), at(last_row, first)
                    tile(C, row, A, 1, -row, B, -row, n - first, 1, False, is_half)
            _mirror(k, row, n)


@helper
def _subtract_earlier_bands(K: Pointer, W: Pointer, row: int, top: int, n: int) -> None:
    """From the band of COLS rows at `top`: of W left of the diagonal, and of K from it on."""
    if top == 0:
        return
    row_above = (top - 1) * row
    for j in range(0, n, COLS):
        for i in range(top, min(top + COLS, n), ROWS):
            if j < top:
                first, is_half = j, False
                M, steps = W, top - j
            else:
                first, is_half = _upper_tile(i, j, n)
                M, steps = K, top
            C = at(M, i * row + first)
            A, B = at(K, row_above + i), at(M, row_above + first)
            tile(C, row, A, 1, -row, B, -row, steps, -1, j >= top, is_half)


@helper
def _product(
    C: Pointer,
    c_row: int,
    A: Pointer,
    a_row: int,
    B: Pointer,
    b_row: int,
    steps: int,
    past_diagonal: int,
    is_half: bool,
) -> None:
    """A tile of Y. In float32 the terms past S's large diagonal are summed apart, to round less."""
    cut = min(past_diagonal, steps) if is_single(C) else steps
    tile(C, c_row, A, a_row, 1, B, b_row, cut, 1, False, is_half)
    if cut < steps:
        A, B = at(A, cut), at(B, cut * b_row)
        tile(C, c_row, A, a_row, 1, B, b_row, steps - cut, 1, True, is_half)


@helper
def _add_sums(sums: Pointer, apart: int, r: Pointer, y: Pointer, length: int, keep: bool) -> None:
    rr = ry = yy = in_type_of(y, 0)
    for j in range(length):
        value = in_type_of(y, r[j])
        rr += value * value
        ry += value * y[j]
        yy += y[j] * y[j]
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
        y = at(Y, b * y_next)
        s, r = at(S, b * s_next), at(R, b * r_next)
        for start in range(0, D, chunk):
            cols = min(chunk, D - start)
            _pack(work, at(r, start), r_row, N, cols)
            for i in range(0, N, ROWS):
                for j in range(0, cols, COLS):
                    C = at(y, i * y_row + start + j)
                    A, B = at(s, i * s_row), at(work, j * N)
                    _product(C, y_row, A, s_row, B, COLS, N, i + ROWS, cols - j <= HALF)
                if not apart:
                    continue
                for n in range(i, min(i + ROWS, N)):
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
        y = at(Y, b * y_next)
        s, r = at(S, b * s_next), at(R, b * r_next)
        for start in range(0, N, chunk):
            rows = min(chunk, N - start)
            for n in range(rows + -rows % ROWS):
                line, source = at(work, n * s_row), at(r, (start + min(n, rows - 1)) * r_row)
                for j in range(D):
                    line[j] = source[j]
            for j in range(0, D, COLS):
                for i in range(0, rows, ROWS):
                    C, A = at(y, (start + i) * y_row + j), at(work, i * s_row)
                    _product(C, y_row, A, s_row, at(s, j), s_row, D, j + COLS, D - j <= HALF)
            if not apart:
                continue
            for n in range(rows):
                r_n, y_n = at(work, n * s_row), at(y, (start + n) * y_row)
                _add_sums(at(sums, b * N + start + n), apart, r_n, y_n, D, False)


def scale_rows(
    P: Pointer, Y: Pointer, factor: Pointer, y_row: int, y_next: int, count: int, N: int, D: int
) -> None:
    for b in range(count):
        for n in range(N):
            p, y = at(P, (b * N + n) * D), at(Y, b * y_next + n * y_row)
            scale = in_type_of(Y, factor[b * N + n])
            for j in range(D):
                p[j] = y[j] * scale


def weighted_squares(
    out: Pointer, S: Pointer, weights: Pointer, s_row: int, s_next: int, count: int, n: int
) -> None:
    for b in range(count):
        weight = at(weights, b * n)
        for i in range(n):
            s, total = at(S, b * s_next + i * s_row), in_type_of(S, 0)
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
                    target, left = at(c, i * c_row + j), _packed_column(work, i, steps)
                    is_half = b_cols - j <= HALF
                    tile(target, c_row, left, 1, COLS, strip, COLS, steps, 1, start > 0, is_half)
