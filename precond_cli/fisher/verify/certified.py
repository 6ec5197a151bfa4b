"""Compare P with a float64 reference whose own error is bounded by the definition's residual.

For any u, ‖u − u_n‖ ≤ ‖r_n − A_n u‖ / μ, because A_n − μI is positive semidefinite. The fast path
proposes the reference. Its shift, Gram matrix and products are not reused to judge it, so a bug
there leaves the bound loose, and the rows are then solved directly.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from precond_cli.backends.base import Array, diagonal
from precond_cli.fisher.method import NEGLIGIBLE_TRACE, TRACE_FLOOR
from precond_cli.fisher.panels import Solution
from precond_cli.fisher.refine import (
    SMALL_SQUARE,
    approximate_solver,
    cheaply_refined,
    dots,
    iterate,
    norms,
    rounding_noise,
    times_definition,
)
from precond_cli.fisher.stack import Indices, Panel, Stack
from precond_cli.fisher.verify.comparison import Comparison, RowSums, Tolerance
from precond_cli.fisher.verify.direct import direct_rows, is_unchanged

CERTAIN = 1e-6  # No reference row may have a looser bound.
ROUNDING = 2.0**-53

Take = Callable[[int, Indices], tuple[Array, Array]]  # Rows of matrix i, from R and from P.


def compare_certified(solution: Solution, P: Stack, tolerance: Tolerance) -> Comparison:
    return _Certifier(solution, P, tolerance).run()


class _Certifier:
    def __init__(self, solution: Solution, P: Stack, tolerance: Tolerance) -> None:
        self.solution = solution
        self.P = P
        self.rtol = tolerance.limit
        self.R = R = solution.S.R
        self.method = method = solution.method
        self.xp = xp = R.backend.xp
        self.comparison = Comparison(R, tolerance)
        self.K = None if R.is_wide else R.sum(lambda panel: panel.X.mT @ panel.X)
        if self.K is None or method.per_row_lambda:
            self.squares = xp.zeros(R.shape[:2])
            for rows, _, X in R:
                self.squares[:, rows] += dots(X, X)[..., 0]
        terms_of_trace = self.squares if self.K is None else diagonal(self.K)
        self.trace = terms_of_trace.sum(axis=1, keepdims=True)
        self.mu = xp.broadcast_to(self._shift(), R.shape[:2])
        self.unit = solution.scale * (R.N - 1)  # The reference is q = unit · u.
        traces = R.backend.to_host(self.trace)[:, 0]
        suspects = np.flatnonzero((R.real_rows < 2) | (traces < NEGLIGIBLE_TRACE))
        confirmed = [is_unchanged(R.real_rows[i], traces[i], method) for i in suspects]
        self.unchanged = suspects[confirmed]

    def _shift(self) -> Array:
        """μ, worked out afresh: `core.shift` is part of what is being checked."""
        xp = self.xp
        method = self.method
        N = self.R.N
        D = self.R.shape[2]
        if method.alpha is None:
            assert method.lam is not None
            return xp.asarray((N - 1) * method.lam)
        if not method.per_row_lambda:
            return (N - 1) * method.alpha * xp.maximum(self.trace, TRACE_FLOOR) / (N * D)
        others = xp.zeros_like(self.squares)
        others[:, 1:] = self.squares[:, :-1].cumsum(axis=1)  # The rows before each,
        from_the_end = self.squares[:, :0:-1].cumsum(axis=1)
        others[:, :-1] += from_the_end[:, ::-1]  # and the rows after it.
        return method.alpha * xp.maximum(others, TRACE_FLOOR) / D

    def run(self) -> Comparison:
        if self.R.is_wide:
            self._check_wide()
        else:
            for _ in self.R.map(self._check_rows):
                pass
        if self.method.rescale:
            self.comparison.rescale(self.R.backend.to_host(self.trace)[:, 0])
        return self.comparison

    def _reference(self, panel: Panel) -> Array:
        Q, _ = self.solution.panel_of_P(panel, np.float64)
        if len(self.unchanged):
            Q[self.unchanged] = panel.X[self.unchanged]
        return Q

    def _given(self, panel: Panel) -> Array:
        return Panel(self.P, panel.rows, panel.cols).X

    def _check_rows(self, panel: Panel) -> None:
        """A panel of a tall R, where A_n q = μ q + K q − r (r·q)."""
        rows, X = panel.rows, panel.X
        Q, P = self._reference(panel), self._given(panel)
        assert self.K is not None
        residual = Q @ self.K
        residual += self.mu[:, rows, None] * Q
        residual -= X * (dots(X, Q) + self.unit[..., None])

        def take(i: int, run: Indices) -> tuple[Array, Array]:
            return X[i, run - rows.start], P[i, run - rows.start]

        self._record(rows, self.comparison.row_sums(X, P, Q), norms(residual), take)

    def _check_wide(self) -> None:
        """Here A_n q − unit · r_n = μ q + c_n R, with c_nm = r_m·q off the diagonal."""
        R = self.R
        kept = self._reference(R.whole) if R.is_whole else None

        def reference(panel: Panel) -> Array:
            return self._reference(panel) if kept is None else kept

        C = R.sum(lambda panel: reference(panel) @ panel.X.mT)
        diagonal(C)[...] = -self.unit

        def measure(panel: Panel) -> Array:
            Q = reference(panel)
            residual = C @ panel.X
            residual += self.mu[..., None] * Q
            sums = self.comparison.row_sums(panel.X, self._given(panel), Q)
            return self.xp.stack([*sums, dots(residual, residual)[..., 0]])

        def take(i: int, run: Indices) -> tuple[Array, Array]:
            return R.matrix(i).take(run), self.P.matrix(i).take(run)

        totals = R.sum(measure)
        sums, squared_residuals = totals[:-1], totals[-1]
        self._record(slice(0, R.shape[1]), sums, squared_residuals**0.5, take)

    def _record(self, rows: slice, sums: Array, residual: Array, take: Take) -> None:
        """Record a run of rows, after replacing the references that are not certain enough."""
        loose, floor = self._loose_rows(rows, RowSums._make(sums), residual)
        for i in np.flatnonzero(loose.any(axis=1)).tolist():
            chosen = np.flatnonzero(loose[i])
            rounding_of_K = ROUNDING * self.trace[i] / floor[i, chosen].min()
            through_K = self.K is not None and bool(rounding_of_K <= CERTAIN / 4)
            if not through_K and i not in self.unchanged:
                chosen = self._settle_cheaply(i, rows, chosen, sums, take)
            runs = [chosen] if through_K else self.R.runs(chosen)
            for run in runs:
                r, p = take(i, rows.start + run)
                if i in self.unchanged:
                    q = r
                else:
                    q = self._certain_rows(i, rows.start + run, r, floor[i, run], through_K)
                    q *= self.unit[i]
                sums[:, i, run] = self.comparison.whole_row_sums(r, p, q)
        unit = self.unit.copy()
        unit[self.unchanged] = np.inf  # γ = 0 and β = 1.
        self.comparison.record(rows, sums, unit)

    def _loose_rows(self, rows: slice, sums: RowSums, residual: Array) -> tuple[Array, Array]:
        """Whose references are not certain enough, on the host, and the floor that was used.

        The *floor* of a row is a lower bound on the eigenvalues of its A_n.
        """
        to_host = self.R.backend.to_host
        size = sums.qq**0.5

        def is_loose(floor: Array) -> Array:
            bound = (residual / size + ROUNDING * self.trace) / floor
            could_flip = abs(sums.dd**0.5 / size - self.rtol) < bound  # Between pass and fail.
            is_uncertain = ~(bound <= CERTAIN) | could_flip | (sums.qq < SMALL_SQUARE)
            is_nonzero = (sums.rr > 0) | (size != 0)
            return is_uncertain & is_nonzero

        floor = self.mu[:, rows]
        loose = is_loose(floor)
        if not self.R.is_wide and loose.any():
            # Taking r_n r_nᵀ from K lowers no eigenvalue by more than ‖r_n‖².
            floor = floor + self.xp.maximum(self._least_eigenvalue - sums.rr, 0)
            loose = is_loose(floor)
        loose = to_host(loose)
        # Where P is R the reference is exact, and only rows too small to square are measured again.
        loose[self.unchanged] = to_host(sums.qq < SMALL_SQUARE)[self.unchanged]
        return loose, floor

    def _settle_cheaply(
        self, i: int, rows: slice, chosen: Indices, sums: Array, take: Take
    ) -> Indices:
        """Gives the rows that are left. The basis comes from the fast path, but any would do."""
        run, R = rows.start + chosen, self.R.matrix(i)
        u, _, left = cheaply_refined(self.solution.S, i, R, run, self.mu[i, run][:, None], CERTAIN)
        if len(left) < len(chosen):
            r, p = take(i, run)
            sums[:, i, chosen] = self.comparison.row_sums(r, p, self.unit[i] * u)
        return chosen[left]

    @cached_property
    def _least_eigenvalue(self) -> Array:
        """Of K, less a margin for rounding."""
        assert self.K is not None
        return self.R.backend.eigenvalues(self.K)[:, :1] - 64 * ROUNDING * self.trace

    def _certain_rows(
        self, i: int, rows: Indices, r: Array, floor: Array, through_K: bool
    ) -> Array:
        """u_n, refined and certified, or else solved directly."""
        R, mu = self.R.matrix(i), self.mu[i, rows][:, None]

        def times_through_K(V: Array) -> Array:
            assert self.K is not None
            return mu * V + V @ self.K[i] - r * dots(r, V)

        times_A = times_through_K if through_K else partial(times_definition, R, rows, mu)
        solver = approximate_solver(self.solution.S, i, R, rows, r)
        u, _ = iterate(times_A, solver, r)
        # For any d, the error of u is d plus A_n⁻¹ of what d leaves of the residual.
        residual = r - times_A(u)
        d = solver(residual)
        bound = norms(d) + norms(residual - times_A(d)) / floor
        if not through_K:  # Through K, the caller has bounded the rounding.
            bound = bound + rounding_noise(R, rows, solver, r, u)
        bound = bound / norms(u)
        bound[dots(u, u)[:, 0] < SMALL_SQUARE] = np.nan  # A row too small to square has no bound.
        left = np.flatnonzero(~R.backend.to_host(bound <= CERTAIN))
        if len(left):
            plain = replace(self.method, rescale=False)
            u[left] = direct_rows(R, rows[left], plain, CERTAIN) / (R.real_rows[0] - 1)
        return u
