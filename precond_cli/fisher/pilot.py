"""Whether single precision is likely to pass its checks, from a small sample of the work.

What fails them is done again in float64, which is slower than using that from the start. The
answer decides only the speed: whatever is tried is checked.
"""

import numpy as np

from precond_cli.backends.base import Array, all_along
from precond_cli.fisher.core import draft, invert
from precond_cli.fisher.mend import DOUBT_IN_SINGLE, is_in_range
from precond_cli.fisher.method import Method
from precond_cli.fisher.stack import Stack

LEAST_WORK = 1e7  # Operations. On less, the sample and the estimate cost what float32 saves.
LONG_STACK = 16  # From this many matrices on, the sample is some of them, whole.
SHARE_OF_STACK = 1 / 32
LEAST_PASSING = 0.75  # Of a sample's matrices.
SHRINKING = 4  # Of each side, when the sample is a corner of one matrix.
SHORTEST_SIDE, LONGEST_SIDE = 16, 4096


def is_single_worth_trying(R: Stack, method: Method) -> bool:
    if not method.tries_single:
        return False
    if not R.backend.is_host:  # Its float64 may be many times slower, and a sample makes it wait.
        return True
    count, N, D = R.shape
    if 3 * count * N * D * min(N, D) < LEAST_WORK:
        return False
    if count >= LONG_STACK:
        sample = R.fetch(slice(0, N), slice(0, D))[:: round(1 / SHARE_OF_STACK)]
        return bool(_passes(R, sample, method, growth=1).mean() >= LEAST_PASSING)
    rows, cols = _shrunk(N), _shrunk(D)
    corner = R.fetch(slice(0, rows), slice(0, cols))[:1]
    # Roundings add up as a root of squares.
    growth = (min(N, D) / min(rows, cols)) ** 0.5
    return bool(_passes(R, corner, method, growth=growth).all())


def _shrunk(side: int) -> int:
    return min(side, max(side // SHRINKING, SHORTEST_SIDE), LONGEST_SIDE)


def _passes(R: Stack, values: Array, method: Method, *, growth: float) -> Array:
    sample = Stack.of(R.backend, values, dtype=np.float32)
    S = invert(sample, sample.gram(), method)
    _, weights = draft(S, sample.whole)
    errors = growth * S.error(slice(None), weights)
    return all_along((errors <= DOUBT_IN_SINGLE) & is_in_range(S, method), axis=1)
