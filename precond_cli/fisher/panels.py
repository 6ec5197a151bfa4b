"""The steps of `core.py` with every row checked, in as few passes over R as its panels allow.

A whole stack is one panel. Otherwise the Gram matrix takes one pass and P another. A third comes
between them if P needs sums over all panels: a wide R's weights, or the scale.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import DTypeLike, NDArray

from precond_cli.backends.base import Array
from precond_cli.errors import NumericalError
from precond_cli.fisher.core import draft, finish, invert, rescaling, weigh
from precond_cli.fisher.diagnostics import Diagnostics, diagnose, smoothed_eigenvalues
from precond_cli.fisher.inverse import Inverse, Weights
from precond_cli.fisher.mend import Redone, mend, patched, require_fit, unchanged_matrices
from precond_cli.fisher.method import NEGLIGIBLE_TRACE, Method
from precond_cli.fisher.stack import Panel, Rows, Stack


class Measured(NamedTuple):
    """The mended weights of all rows. Y is kept if R is whole."""

    Y: Array | None
    weights: Weights
    redone: list[Redone]


class Solution(NamedTuple):
    """All that it takes to give any panel of P."""

    S: Inverse
    method: Method
    unchanged: Rows
    measured: Measured | None
    scale: Array
    eigenvalues: Array | None

    def panel_of_P(self, panel: Panel, dtype: DTypeLike) -> tuple[Array, Weights]:
        S, known = self.S, self.measured
        if known:
            Y = S.apply(panel, with_sums=False)[0] if known.Y is None else known.Y
            weights, redone = known.weights.of(panel.rows), known.redone
        else:
            Y, weights = draft(S, panel)
            redone = mend(S, panel.rows, weights, self.method, self.unchanged)
        P = finish(S.R, patched(Y, panel, redone), weights, self.scale, dtype)
        if len(self.unchanged):
            P[self.unchanged] = S.R.backend.convert(panel.X[self.unchanged], dtype)
        return P, weights

    def scale_for(self, squares_of_U: Array) -> Array:
        R, scale = self.S.R, rescaling(self.S, squares_of_U)
        least = R.backend.xp.minimum(squares_of_U, self.S.trace)
        usable = R.backend.to_host((least >= NEGLIGIBLE_TRACE) & (scale > 0))[:, 0]
        usable[self.unchanged] = True
        if not usable.all():
            cause = f"the norms of {R.locate(int(usable.argmin()), None, None)} and of its result"
            raise NumericalError(
                f"{cause} are outside the range of float64", hint="scale the input"
            )
        if len(self.unchanged):
            scale[self.unchanged] = 1
        return scale

    def diagnostics(self, weights: Weights, dtype: DTypeLike) -> Diagnostics:
        """From the weights of all rows. Also checks that P fits `dtype`."""
        require_fit(self.S, weights, self.scale, self.unchanged, dtype)
        found = diagnose(self.S, weights, self.scale, self.method)
        return found._replace(eigenvalues=self.eigenvalues)


def prepare(R: Stack, method: Method, *, scale_later: bool = False) -> Solution:
    """With `scale_later` the scale is 1, and the caller applies `scale_for`. It saves a pass."""
    K = R.gram()
    eigenvalues = smoothed_eigenvalues(R, K, method) if method.eigs else None
    S = invert(R, K, method)
    unchanged, scale_now = unchanged_matrices(S, method), method.rescale and not scale_later
    measured = _measure(S, method, unchanged) if R.is_whole or R.is_wide or scale_now else None
    ones = R.backend.xp.ones(S.trace.shape)
    solution = Solution(S, method, unchanged, measured, ones, eigenvalues)
    if not (measured and scale_now):
        return solution
    squares_of_U = measured.weights.squares_of_U().sum(axis=1, keepdims=True)
    return solution._replace(scale=solution.scale_for(squares_of_U))


def _measure(S: Inverse, method: Method, unchanged: Rows) -> Measured:
    R = S.R
    if R.is_whole:
        Y, weights = draft(S, R.whole)
    else:
        sums = R.backend.xp.zeros((3, *R.shape[:2]))
        for rows, part in R.map(lambda panel: (panel.rows, S.apply(panel)[1])):
            sums[..., rows] += part
        Y, weights = None, weigh(S, sums)
    return Measured(Y, weights, mend(S, slice(0, R.shape[1]), weights, method, unchanged))


def stream(
    R: Stack, method: Method, dtype: DTypeLike, write: Callable[[NDArray[Any], int, int], None]
) -> Diagnostics:
    """Call write(P, row, column) for each panel of one matrix, in order."""
    solution, backend = prepare(R, method), R.backend
    known = solution.measured
    everything = known.weights if known else Weights(*backend.xp.empty((4, *R.shape[:2])))

    def work(panel: Panel) -> tuple[NDArray[Any], int, int]:
        P, weights = solution.panel_of_P(panel, dtype)
        for whole, part in () if known else zip(everything, weights, strict=True):
            whole[:, panel.rows] = part
        return backend.to_host(P)[0], panel.rows.start, panel.cols.start

    for P, row, column in R.map(work):
        write(P, row, column)
    return solution.diagnostics(everything, dtype)
