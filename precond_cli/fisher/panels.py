"""The steps of `core.py` with every row checked, in as few passes over R as its panels allow.

A whole stack is one panel. Otherwise the Gram matrix takes one pass and P another. A third comes
between them if P needs sums over all panels, as the scale does.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from precond_cli.backends.base import Array
from precond_cli.errors import NumericalError
from precond_cli.fisher.core import draft, finish, invert, rescaling, weigh
from precond_cli.fisher.diagnostics import Diagnostics, diagnose, smoothed_eigenvalues
from precond_cli.fisher.inverse import Inverse, Weights
from precond_cli.fisher.mend import (
    SINGLE_LENGTH,
    NeedsDouble,
    Redone,
    mend,
    patched,
    require_representable,
    unchanged_matrices,
)
from precond_cli.fisher.method import NEGLIGIBLE_TRACE, Method
from precond_cli.fisher.pilot import is_single_worth_trying
from precond_cli.fisher.stack import Indices, Panel, Stack

# It takes values on the host, and the row and the column of the first.
WritePanel = Callable[[Array, int, int], None]


class Measured(NamedTuple):
    """The mended weights of all rows. Y is kept if R is whole."""

    Y: Array | None
    weights: Weights
    redone: list[Redone]


class Solution(NamedTuple):
    """All that it takes to give any panel of P."""

    S: Inverse
    method: Method
    unchanged: Indices
    measured: Measured | None
    scale: Array
    eigenvalues: Array | None

    def panel_of_P(
        self, panel: Panel, dtype: DTypeLike, out: Array | None = None
    ) -> tuple[Array, Weights]:
        """Also gives the weights of the panel's rows."""
        S, measured = self.S, self.measured
        if measured is None:
            Y, weights = draft(S, panel)
            # A wide R's rows can be checked only after all its panels, as `stream` does.
            redone = [] if S.R.is_wide else self.mend(panel.rows, weights)
        else:
            if measured.Y is None:
                Y, _ = S.apply(panel, with_sums=False)
            else:
                Y = measured.Y
            weights = measured.weights.of(panel.rows)
            redone = measured.redone
        P = finish(S.R, patched(Y, panel, redone), weights, self.scale, dtype, out)
        if len(self.unchanged):
            P[self.unchanged] = S.R.backend.convert(panel.X[self.unchanged], dtype)
        return P, weights

    def without_weights(self) -> "Solution":
        """A tall R's panels can each find their own again, which saves 32 bytes a row."""
        R = self.S.R
        return self if R.is_whole or R.is_wide else self._replace(measured=None)

    def mend(self, rows: slice, weights: Weights) -> list[Redone]:
        return mend(self.S, rows, weights, self.method, self.unchanged)

    def scale_for(self, squares_of_U: Array) -> Array:
        """The scale that gives P the norm of R. It refuses norms that float64 cannot hold."""
        R = self.S.R
        scale = rescaling(self.S, squares_of_U)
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
        require_representable(self.S, weights, self.scale, self.unchanged, dtype)
        found = diagnose(self.S, weights, self.scale, self.method)
        return found._replace(eigenvalues=self.eigenvalues)


def prepare(R: Stack, method: Method, *, scale_later: bool = False) -> Solution:
    """With `scale_later` the scale is 1, and the caller applies `scale_for`. It saves a pass."""
    solution = _inverted(R, method)
    if method.rescale and not scale_later:
        return _rescaled(solution)
    if R.is_whole or R.is_wide:
        return solution._replace(measured=_measure(solution))
    return solution  # Each panel of a tall R holds whole rows, and is measured when its P is made.


def _inverted(R: Stack, method: Method) -> Solution:
    K = R.gram()
    eigenvalues = smoothed_eigenvalues(R, K, method) if method.eigs else None
    S = invert(R, K, method)
    unchanged = unchanged_matrices(S, method)
    ones = R.backend.xp.ones(S.trace.shape)
    return Solution(S, method, unchanged, measured=None, scale=ones, eigenvalues=eigenvalues)


def _rescaled(solution: Solution) -> Solution:
    R = solution.S.R
    measured: Measured | None
    if R.is_whole or R.is_wide:
        measured = _measure(solution)
        weights = measured.weights
    else:
        weights, is_any_redone = _weigh_tall_panels(solution)
        # Redone rows were not kept, so their panels have to be mended again when P is made.
        measured = None if is_any_redone else Measured(Y=None, weights=weights, redone=[])
    scale = solution.scale_for(weights.squares_of_U().sum(axis=1, keepdims=True))
    return solution._replace(measured=measured, scale=scale)


def _measure(solution: Solution) -> Measured:
    """For an R that is whole or wide."""
    S = solution.S
    R = S.R

    def sums_of(panel: Panel) -> Array:
        _, sums = S.apply(panel)
        assert sums is not None
        return sums

    if R.is_whole:
        Y, weights = draft(S, R.whole)
    else:
        Y = None
        weights = weigh(S, R.sum(sums_of))
    redone = solution.mend(slice(0, R.shape[1]), weights)
    return Measured(Y, weights, redone)


def _weigh_tall_panels(solution: Solution) -> tuple[Weights, bool]:
    """The mended weights, and whether any row was redone. Those may be too many to keep."""
    R = solution.S.R
    weights = Weights._make(R.backend.xp.empty((4, *R.shape[:2])))

    def weigh_and_mend(panel: Panel) -> int:
        _, part = draft(solution.S, panel)
        redone = solution.mend(panel.rows, part)
        weights.put(panel.rows, part)
        return len(redone)

    return weights, sum(R.map(weigh_and_mend)) > 0


def stream(R: Stack, method: Method, dtype: DTypeLike, write: WritePanel) -> Diagnostics:
    """Write each panel of one matrix's P, in order.

    A wide R, or any in single precision, is written on trust, and again if a row needs mending.
    """
    if is_single_worth_trying(R, method):
        with suppress(NeedsDouble):
            length = min(R.panel_length or SINGLE_LENGTH, SINGLE_LENGTH)
            return _stream(replace(R, dtype=np.float32, panel_length=length), method, dtype, write)
    return _stream(R, method, dtype, write)


def _stream(R: Stack, method: Method, dtype: DTypeLike, write: WritePanel) -> Diagnostics:
    solution = _inverted(R, method)
    if method.rescale:
        solution = _rescaled(solution)
    weights = _write_panels(solution, dtype, write)
    if R.is_wide and not solution.measured:  # It was written on trust.
        redone = solution.mend(slice(0, R.shape[1]), weights)
        if redone:
            measured = Measured(Y=None, weights=weights, redone=redone)
            _write_panels(solution._replace(measured=measured), dtype, write)
    return solution.diagnostics(weights, dtype)


def _write_panels(solution: Solution, dtype: DTypeLike, write: WritePanel) -> Weights:
    """Gives the weights of all rows."""
    R, measured = solution.S.R, solution.measured
    if measured is None:
        weights = Weights._make(R.backend.xp.zeros((4, *R.shape[:2])))
    else:
        weights = measured.weights

    def work(panel: Panel) -> tuple[Array, slice, slice, Weights]:
        P, part = solution.panel_of_P(panel, dtype)
        return R.backend.to_host(P)[0], panel.rows, panel.cols, part

    for P, rows, cols, part in R.map(work):
        write(P, rows.start, cols.start)
        if measured is None:  # A wide R's sums add up over its panels.
            weights.rr[:, rows] += part.rr
            weights.h[:, rows] += part.h
            weights.yy[:, rows] += part.yy
            weights.beta[:, rows] = part.beta
    return weights
