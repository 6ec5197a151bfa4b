"""The definition, literally: one D×D solve per row. It shares no arithmetic with the fast path."""

from precond_cli.backends.base import Array
from precond_cli.errors import NumericalError, ResourceError, parameter
from precond_cli.fisher.method import TRACE_FLOOR, Method
from precond_cli.fisher.stack import Rows, Stack

RUN = 64
MAX_CONDITION = 1e11


def direct_rows(R: Stack, rows: Rows, method: Method) -> Array:
    """p_n, not rescaled, for these rows of a stack of one matrix that has at least two rows."""
    xp, N, D = R.backend.xp, int(R.real_rows[0]), R.shape[2]
    needed = 8 * D * (4 * D + len(rows) + (R.shape[1] if R.is_wide else 0))
    if needed > R.spare_bytes:
        raise ResourceError(
            f"a direct solve with {D:,} columns needs {needed / 2**20:,.0f}M of memory",
            hint=f"raise {parameter('max_memory')}",
        )
    P = xp.empty((len(rows), D))
    for start in range(0, len(rows), RUN):
        # The rows outside a run are summed once for all of it. Nothing is ever subtracted.
        run = rows[start : start + RUN]
        inside, outside = R.take(run), _sum_outside(R, run)
        for k, r in enumerate(inside):
            others = xp.concatenate([inside[:k], inside[k + 1 :]])
            A = outside + others.T @ others
            trace = float(A.trace())
            lam = _lambda(method, trace, float(r @ r), N, D)
            A /= N - 1
            A += lam * xp.eye(D)
            if trace / (N - 1) > MAX_CONDITION * lam and not _is_solvable(xp, A):
                raise NumericalError(
                    f"no trustworthy reference for {R.locate(0, int(run[k]), None)}: "
                    "the smoothed matrix is too ill-conditioned for a direct solve in float64"
                )
            P[start + k] = xp.linalg.solve(A, r)
    return P


def _sum_outside(R: Stack, run: Rows) -> Array:
    """Σ r_m r_mᵀ over the rows that are not in the run."""
    xp, (_, N, D) = R.backend.xp, R.shape
    keep = xp.ones(N, bool)
    keep[run] = False
    total = xp.zeros((D, D))
    for rows, _, X in [(slice(None), None, R.whole.X)] if R.is_wide else R:
        kept = X[0, keep[rows]]
        total += kept.T @ kept
    return total


def _lambda(method: Method, trace_of_others: float, own: float, N: int, D: int) -> float:
    if method.alpha is None:
        assert method.lam is not None
        return method.lam
    if method.per_row_lambda:
        return method.alpha * max(trace_of_others, TRACE_FLOOR) / ((N - 1) * D)
    return method.alpha * max(trace_of_others + own, TRACE_FLOOR) / (N * D)


def _is_solvable(xp: Array, A: Array) -> bool:
    eigenvalues = xp.linalg.eigvalsh(A)
    return bool(eigenvalues[-1] < MAX_CONDITION * eigenvalues[0])
