"""The definition, literally: one D×D solve per row. It shares no arithmetic with the fast path."""

from precond_cli.backends.array_module import Array, ArrayModule
from precond_cli.errors import NumericalError, ResourceError, parameter
from precond_cli.fisher.method import TRACE_FLOOR, Method
from precond_cli.fisher.stack import Indices, Stack

RUN = 64  # Rows.


def is_unchanged(N: int, trace: float, method: Method) -> bool:
    """Whether P is R: with one row, or rescaled from rows that are nothing beside λ."""
    return N < 2 or (method.rescale and trace < method.negligible_trace)


def direct_rows(R: Stack, rows: Indices, method: Method, accuracy: float) -> Array:
    """p_n, not rescaled, for these rows of a stack of one matrix that has at least two rows."""
    xp = R.backend.xp
    N = int(R.real_rows[0])
    D = R.shape[2]
    needed = 8 * D * (4 * D + len(rows))
    if R.is_wide:  # It is read whole.
        needed += 8 * D * R.shape[1]
    if needed > R.spare_bytes:
        raise ResourceError(
            f"a direct solve with {D:,} columns needs {needed / 2**20:,.0f}M of memory",
            hint=f"raise {parameter('max_memory')}",
        )
    P = xp.empty((len(rows), D))
    worst_condition = accuracy / 2.0**-53  # That still gives this accuracy.
    for start in range(0, len(rows), RUN):
        # The rows outside a run are summed once for all of it. Nothing is ever subtracted.
        run = rows[start : start + RUN]
        inside, outside = R.take(run), _sum_outside(R, run)
        for k, r in enumerate(inside):
            others = xp.concatenate([inside[:k], inside[k + 1 :]])
            A = outside + others.T @ others
            trace = float(A.trace())
            lam = _lambda(method, trace_of_others=trace, own=float(r @ r), N=N, D=D)
            A /= N - 1
            A += lam * xp.eye(D)
            p: Array | None
            if trace / (N - 1) <= worst_condition * lam:  # The trace bounds every eigenvalue.
                p = xp.linalg.solve(A, r)
            else:
                p = _solve_if_accurate(xp, A, r, worst_condition)
            if p is None:
                raise NumericalError(
                    f"no trustworthy reference for {R.locate(0, int(run[k]), None)}: "
                    "the smoothed matrix is too ill-conditioned for a direct solve in float64"
                )
            P[start + k] = p
    return P


def _sum_outside(R: Stack, run: Indices) -> Array:
    """Σ r_m r_mᵀ over the rows that are not in the run."""
    xp = R.backend.xp
    _, N, D = R.shape
    keep = xp.ones(N, bool)
    keep[run] = False
    total = xp.zeros((D, D))
    # A wide R's panels are columns, and this sum needs whole rows.
    panels = [(slice(None), slice(None), R.whole.X)] if R.is_wide else R
    for rows, _, X in panels:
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


def _solve_if_accurate(xp: ArrayModule, A: Array, r: Array, worst_condition: float) -> Array | None:
    """Solve with A scaled to a unit diagonal. None if roundings may grow past `worst_condition`."""
    sizes = A.diagonal() ** 0.5
    A = A / sizes / sizes[:, None]
    least, greatest = xp.linalg.eigvalsh(A)[[0, -1]]
    if not greatest < worst_condition * least:
        return None
    z = xp.linalg.solve(A, r / sizes)
    p = z / sizes
    # Undoing the scaling can magnify the error of z further.
    if greatest * abs(z).max() <= worst_condition * least * sizes.min() * abs(p).max():
        return p
    return None
