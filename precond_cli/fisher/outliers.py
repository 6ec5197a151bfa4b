"""Rows that are far longer than the others, from each row's ‖r_n‖² of shape (B, N), on the host."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

HANDFUL = 5
MOST_DOMINANT_ROWS = 1000  # In a long matrix, up to a fiftieth of the rows count as a handful.
FEWEST_ROWS_JUDGED = 8
# Their mean ‖r_n‖² over the others'. It is what one row among eight needs to hold half the trace.
LEAST_CONTRAST = 7


class LongestRows(NamedTuple):
    """For each matrix: its longest row, and that norm over the median of the nonzero rows'."""

    rows: NDArray[np.intp]
    ratios: NDArray[Any]  # NaN if every row is zero.


class Dominance(NamedTuple):
    matrix: int
    rows: int  # How many of its longest.
    share: float  # Of the trace.


def longest_rows(squares: NDArray[Any]) -> LongestRows:
    """Padding is zero, so it counts no more than other rows of zeros do."""
    count, length = squares.shape
    rising = np.sort(squares, axis=1)
    zeros = length - np.count_nonzero(rising, axis=1)
    middle = np.minimum((zeros + length - 1) / 2, length - 1)  # It may lie between two rows.
    each = np.arange(count)
    below = np.sqrt(rising[each, np.floor(middle).astype(int)])
    above = np.sqrt(rising[each, np.ceil(middle).astype(int)])
    with np.errstate(invalid="ignore", over="ignore"):
        ratios = np.sqrt(rising[:, -1]) / ((below + above) / 2)
    return LongestRows(squares.argmax(axis=1), ratios)


def dominant_rows(squares: NDArray[Any], real_rows: NDArray[Any]) -> list[Dominance]:
    """The matrices in which a handful of rows stand out, and hold over half of the trace."""
    handful = np.clip(real_rows // 50, HANDFUL, MOST_DOMINANT_ROWS)
    handful = np.minimum(handful, (real_rows - 1) // 2)
    trace = squares.sum(axis=1)
    could_be = (real_rows >= FEWEST_ROWS_JUDGED) & (handful * squares.max(axis=1) > trace / 2)
    if not could_be.any():
        return []
    matrices = np.flatnonzero(could_be)
    handful, real_rows = handful[matrices, None], real_rows[matrices, None]

    # Column k − 1 of each array below is about the k longest rows.
    counts = np.arange(1, handful.max() + 1)
    falling = np.sort(squares[matrices], axis=1)[:, ::-1]
    own_shares = falling[:, : len(counts)] / trace[matrices, None]
    shares = own_shares.cumsum(axis=1)
    rest = 1 - shares
    stand_out = shares * (real_rows - counts) >= LEAST_CONTRAST * rest * counts
    # The last of them is needed to pass a half, or it outweighs all the shorter rows together.
    last_matters = (shares - own_shares <= 0.5) | (own_shares > np.maximum(rest, 1e-12))
    dominate = (counts <= handful) & (shares > 0.5) & stand_out & last_matters
    most = np.where(dominate, counts, 0).max(axis=1)
    return [
        Dominance(int(matrices[i]), int(most[i]), float(shares[i, most[i] - 1]))
        for i in np.flatnonzero(most)
    ]
