"""The kernels chained for a whole stack, a matrix at a time, while that is in the caches.

The steps are those of `fisher/core.py`. Nothing is checked here. The chain calls the kernels by
their addresses, so it is compiled neither with them nor for each type of R and of P. Each
call is for a stack of one, so its strides from matrix to matrix are 0.
"""

import math

from precond_cli.backends import formulas
from precond_cli.backends.compiled import scalars
from precond_cli.backends.compiled.kernels import Pointer, helper
from precond_cli.backends.compiled.tile import at, call

_shift_from_alpha = helper(formulas.shift_from_alpha)
_leave_one_out_factor = helper(formulas.leave_one_out_factor)
_square_of_u = helper(formulas.square_of_u)
_rescaling = helper(formulas.rescaling)
_row_factor = helper(formulas.row_factor)
_roundings_in_sums = helper(formulas.roundings_in_sums)
_squared_error_of_u = helper(formulas.squared_error_of_u)
_length_of_y = helper(formulas.length_of_y)
_tall_row_error = helper(formulas.tall_row_error)
_wide_row_error = helper(formulas.wide_row_error)


def chain(
    work: Pointer,
    figures: Pointer,
    real_rows: Pointer,
    P: int,
    R: int,
    r_row: int,
    r_next_bytes: int,
    count: int,
    has_padding: int,
    alpha: float,
    lam: float,
    rescale: int,
    wants_errors: int,
    N: int,
    D: int,
    p_next_bytes: int,
    s_row: int,
    y_row: int,
    gram_chunk: int,
    apply_chunk: int,
    W_start: int,
    Y_start: int,
    vectors_start: int,
    packing_start: int,
    gram: int,
    invert: int,
    apply: int,
    weighted_squares: int,
    scale_rows: int,
) -> None:
    """`alpha` is 0 if λ is fixed. The arguments from N on are those of `backend.ChainLayout`.

    `figures` takes six arrays of shape (count, N): r·r, h, y·y, β, the error and a scratch row.
    After them come four of length `count`: the trace, μ, the scale and the error by norm.
    """
    n, is_wide = min(N, D), N <= D
    apart = count * N
    S = work
    W, Y = at(work, W_start), at(work, Y_start)
    K_diagonal, packing = at(work, vectors_start), at(work, packing_start)
    traces = at(figures, 6 * apart)
    shifts, scales = at(traces, count), at(traces, 2 * count)
    errors_by_norm = at(traces, 3 * count)
    spare = at(figures, 5 * apart)
    for b in range(count):
        r, p = R + b * r_next_bytes, P + b * p_next_bytes
        rr = at(figures, b * N)
        h, yy = at(rr, apart), at(rr, 2 * apart)
        beta, errors = at(rr, 3 * apart), at(rr, 4 * apart)
        rows = real_rows[b] if has_padding else float(N)

        call(gram, (S, r, packing, s_row, 0, r_row, 0, 1, n, max(N, D), gram_chunk, is_wide))
        trace = 0.0
        for i in range(n):
            K_diagonal[i] = S[i * s_row + i]
            trace += K_diagonal[i]
        mu = _shift_from_alpha(scalars, trace, alpha, rows, D) if alpha else lam * (rows - 1)
        traces[b], shifts[b] = trace, mu

        call(invert, (S, W, at(shifts, b), s_row, 0, 1, n, True))
        call(
            apply, (Y, S, r, rr, packing, y_row, 0, s_row, 0, r_row, 0, apart, 1, N, D, apply_chunk)
        )
        squares_of_U = _weigh(beta, h, yy, S, s_row, mu, N, is_wide)

        if wants_errors:
            call(weighted_squares, (spare, S, K_diagonal, s_row, 0, 1, n))
            if is_wide:
                _wide_errors(errors, rr, h, yy, beta, spare, S, s_row, N, D)
            else:
                _tall_errors(errors, rr, yy, beta, spare, K_diagonal, S, s_row, N, D)
            total = 0.0
            for i in range(N):
                total += _squared_error_of_u(scalars, errors[i], _square_of_u(beta[i], yy[i]))
            errors_by_norm[b] = math.sqrt(total / squares_of_U)

        scale = _rescaling(trace, squares_of_U, rows) if rescale else 1.0
        scales[b] = scale
        for i in range(N):
            spare[i] = _row_factor(beta[i], scale, rows)
        call(scale_rows, (p, Y, spare, y_row, 0, 1, N, D))


@helper
def _weigh(
    beta: Pointer, h: Pointer, yy: Pointer, S: Pointer, s_row: int, mu: float, N: int, is_wide: bool
) -> float:
    """Fills in β, and gives Σ ‖u_n‖²."""
    squares_of_U = 0.0
    for i in range(N):
        S_nn = S[i * s_row + i] if is_wide else 0.0
        beta[i] = _leave_one_out_factor(h[i], mu, S_nn, is_wide)
        squares_of_U += _square_of_u(beta[i], yy[i])
    return squares_of_U


@helper
def _wide_errors(
    errors: Pointer,
    rr: Pointer,
    h: Pointer,
    yy: Pointer,
    beta: Pointer,
    reach: Pointer,
    S: Pointer,
    s_row: int,
    N: int,
    D: int,
) -> None:
    total = 0.0
    for i in range(N):
        total += rr[i] * yy[i]
    from_K, in_sums = math.sqrt(total), _roundings_in_sums(N, D)
    for i in range(N):
        length, S_nn = _length_of_y(scalars, yy[i]), S[i * s_row + i]
        errors[i] = _wide_row_error(
            scalars, rr[i], h[i], beta[i], length, from_K, reach[i], S_nn, in_sums
        )


@helper
def _tall_errors(
    errors: Pointer,
    rr: Pointer,
    yy: Pointer,
    beta: Pointer,
    reach: Pointer,
    K_diagonal: Pointer,
    S: Pointer,
    s_row: int,
    N: int,
    D: int,
) -> None:
    total_reach = largest_K_nn = largest_S_nn = 0.0
    for i in range(D):
        total_reach += reach[i]
        largest_K_nn = max(largest_K_nn, K_diagonal[i])
        largest_S_nn = max(largest_S_nn, S[i * s_row + i])
    from_K, in_sums = math.sqrt(total_reach * largest_K_nn), _roundings_in_sums(N, D)
    for i in range(N):
        length = _length_of_y(scalars, yy[i])
        errors[i] = _tall_row_error(scalars, rr[i], beta[i], length, from_K, largest_S_nn, in_sums)
