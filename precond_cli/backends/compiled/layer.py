"""The kernels chained for a whole layer. For a small one, calling each would take longer."""

import math

from precond_cli.backends.base import leave_one_out_factor
from precond_cli.backends.compiled import kernels
from precond_cli.backends.compiled.kernels import Pointer, helper
from precond_cli.backends.compiled.tile import COLS, ROWS, at, like, tile

CHUNK = 144  # Of the long side. A side of 128 with its column of ones is one chunk.
FIGURES = 6  # As in `LayerSums`.

_gram, _invert = helper(kernels.gram), helper(kernels.invert)
_to_wide, _to_tall = helper(kernels.apply_to_wide), helper(kernels.apply_to_tall)
_beta = helper(leave_one_out_factor)


@helper
def _side(
    Y: Pointer,
    R: Pointer,
    work: Pointer,
    figures: Pointer,
    sums: Pointer,
    share: float,
    y_row: int,
    row: int,
    N: int,
    D: int,
) -> float:
    """Leaves r·r, β and ‖u‖² in `sums`, and gives how much roundings are magnified."""
    n, is_wide = min(N, D), N <= D
    size = n + -n % COLS
    S, W, rest, mu = work, at(work, size * row), at(work, 2 * size * row), figures
    _gram(S, R, rest, row, 0, D, 0, 1, n, max(N, D), CHUNK, is_wide)
    trace = 0.0
    for i in range(n):
        trace += S[i * row + i]
    mu[0] = share * trace
    _invert(S, W, mu, row, 0, 1, n, 1)
    if is_wide:
        _to_wide(Y, S, R, sums, rest, y_row, 0, row, 0, D, 0, N, 1, N, D, CHUNK)
    else:
        _to_tall(Y, S, R, sums, rest, y_row, 0, row, 0, D, 0, N, 1, N, D, CHUNK)
    of_Y = of_U = of_beta = 0.0
    for i in range(N):
        beta = _beta(sums[N + i], mu[0], S[i * row + i] if is_wide else 0, is_wide)
        of_Y += sums[2 * N + i]
        sums[N + i], sums[2 * N + i] = beta, beta * beta * sums[2 * N + i]
        of_U += sums[2 * N + i]
        of_beta += sums[2 * N + i] * (1 if is_wide else beta * beta)
    through_S = math.sqrt(trace / of_Y) / mu[0]
    figures[0], figures[2] = trace, of_U
    # Y = S R errs by ε‖S‖‖R‖, where ‖S‖ ≤ 1/μ. In a tall R, 1 − h cancels as well.
    return max(through_S, math.sqrt(of_beta / of_U))


def layer_sums(
    product: Pointer,
    figures: Pointer,
    X: Pointer,
    G: Pointer,
    work: Pointer,
    count: int,
    N: int,
    inputs: int,
    outputs: int,
    x_row: int,
    g_row: int,
    x_square_row: int,
    g_square_row: int,
) -> None:
    """X and G are in C order. The product's rows are `x_row` apart, and padded to whole tiles.

    After the matrices' figures come 6·N places to work in, and then the two shifts' shares.
    """
    of_A = at(figures, count * FIGURES)
    of_B, shares = at(of_A, 3 * N), at(of_A, 6 * N)
    rows, height = N + -N % ROWS, outputs + -outputs % ROWS
    A, B, rest = work, at(work, rows * x_row), at(work, rows * (x_row + g_row))
    for b in range(count):
        own = at(figures, b * FIGURES)
        x, g = at(X, b * N * inputs), at(G, b * N * outputs)
        own[1] = _side(A, x, rest, at(own, 2), of_A, shares[0], x_row, x_square_row, N, inputs)
        own[1] += _side(B, g, rest, at(own, 3), of_B, shares[1], g_row, g_square_row, N, outputs)
        own[0] = 0
        for n in range(N):
            own[0] += math.sqrt(of_A[2 * N + n] * of_B[2 * N + n])
            weight, line = like(B, of_A[N + n] * of_B[N + n]), at(B, n * g_row)
            for j in range(outputs):
                line[j] *= weight
        for start in range(0, N, CHUNK):
            steps, top_of_A = min(CHUNK, N - start), at(A, start * x_row)
            for i in range(0, height, ROWS):
                left = at(B, start * g_row + i)
                for j in range(0, inputs, COLS):
                    C = at(product, (b * height + i) * x_row + j)
                    tile(C, x_row, left, 1, g_row, at(top_of_A, j), x_row, steps, 1, start > 0)
