"""Why a P fails. A cause is named only after P has been compared with what that cause predicts."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from precond_cli.backends.base import Array
from precond_cli.errors import NumericalError
from precond_cli.fisher.diagnostics import smoothed_eigenvalues
from precond_cli.fisher.method import TRACE_FLOOR, Method
from precond_cli.fisher.panels import prepare
from precond_cli.fisher.refine import dots, norms
from precond_cli.fisher.stack import Stack

FIT_STEPS = 10
LIKE_FLOAT32 = 30  # Two float32 programs' errors on one matrix can differ by this factor.


@dataclass(frozen=True)
class Explanation:
    cause: str
    message: str
    alpha: float | None = None
    lam: float | None = None
    rescaled: bool | None = None


def explain(R: Stack, P: Array, method: Method, rtol: float) -> Explanation | None:
    """R holds one matrix, whole and without padding, and P is 2-D."""
    if not R.backend.xp.isfinite(P).all():
        return Explanation("not-finite", "P holds a NaN or an infinity.")
    if R.shape[1] < 2 or not R.whole.X.any():
        return None
    plain = Method(method.alpha, method.lam, method.rescale, method.per_row_lambda)
    with suppress(NumericalError):
        return next(_Diagnosis(R, P, plain, rtol).explanations(), None)
    return None


class _Diagnosis:
    def __init__(self, R: Stack, P: Array, method: Method, rtol: float) -> None:
        self.R, self.X, self.method, self.rtol = R, R.whole.X[0], method, rtol
        self.P, self.xp = P.astype(np.float64), R.backend.xp
        self.trace = float(dots(self.X, self.X).sum())
        self.lam_per_alpha = max(self.trace, TRACE_FLOOR) / self.X.size
        self.alpha = method.alpha or self._lambda_of(method) / self.lam_per_alpha

    def _lambda_of(self, method: Method) -> float:
        return method.lam or (method.alpha or 0) * self.lam_per_alpha

    def explanations(self) -> Iterator[Explanation]:
        """The simplest first."""
        if self._matches(self.X):
            yield Explanation("unchanged", "P is R itself: it was not preconditioned.")
        expected = self._predict(self.method)
        if self.X.shape[0] == self.X.shape[1] and self._matches(expected.T):
            yield Explanation("transposed", "P is the transpose of the right result.")
        with suppress(NumericalError):
            if self._matches(
                self._predict(self.method, R=Stack.of(self.R.backend, self.X.T[None])).T
            ):
                yield Explanation(
                    "transposed",
                    "P was made with the samples along the other axis. Toggle --transpose.",
                )
        if self._matches(self._predict(self.method, with_beta=False)):
            yield self._missing_beta(self.method)
        if self._is_float32_rounding(self.method, expected):
            yield Explanation("rounding", self._rounding_message(self.method))
        for with_beta, per_row in ((True, False), (True, True), (False, False)):
            with suppress(NumericalError):
                yield from self._other_settings(with_beta, per_row)

    def _predict(self, method: Method, with_beta: bool = True, R: Stack | None = None) -> Array:
        R = R or self.R
        (P,), weights = prepare(R, replace(method, rescale=False)).panel_of_P(R.whole, np.float64)
        if not with_beta:
            P /= weights.beta[0, :, None]
        return self._rescaled(P) if method.rescale else P

    def _rescaled(self, P: Array) -> Array:
        return P * (self.trace / dots(P, P).sum()) ** 0.5

    def _errors(self, P: Array, expected: Array) -> Array:
        return norms(P - expected) / (norms(expected) + np.finfo(float).tiny)

    def _matches(self, expected: Array) -> bool:
        return bool(self._errors(self.P, expected).max() <= self.rtol)

    def _other_settings(self, with_beta: bool, per_row: bool) -> Iterator[Explanation]:
        alpha, scale, fitted = self._fit(with_beta, per_row)
        if not self._errors(self.P, fitted).mean() < max(0.1, self.rtol):
            return
        candidates = [
            (method, self._predict(method, with_beta)) for method in self._spellings(alpha, per_row)
        ]
        for (method, P), rescale in product(candidates, (False, True)):
            method = replace(method, rescale=rescale)
            if self._matches(self._rescaled(P) if rescale else P):
                yield self._made_with(method) if with_beta else self._missing_beta(method)
        if not with_beta:
            return
        for (method, P), rescale in product(candidates[:2], (False, True)):
            method = replace(method, rescale=rescale)
            # Rounding alone can move the fitted α this far from the given one.
            is_as_given = abs(alpha / self.alpha - 1) < 0.02 and rescale == self.method.rescale
            if is_as_given and not self.method.per_row_lambda:
                continue
            if self._is_float32_rounding(method, self._rescaled(P) if rescale else P):
                message = (
                    f"P was made with {_flags(method)}, and fails with those too. "
                    + self._rounding_message(method)
                )
                yield self._with_settings("settings", message, method)
        for method, P in candidates:
            if scale != 0 and self._matches(scale * P):
                message = f"P is {scale:.6g} times the result of {_flags(method)}."
                yield self._with_settings("scale", message, method)

    def _fit(self, with_beta: bool, per_row: bool) -> tuple[float, float, Array]:
        """The α and the scale that bring the prediction nearest to P, and that prediction."""
        xp, step = self.xp, 1e-3
        alpha = self._first_guess(with_beta)
        for _ in range(FIT_STEPS):
            here, near = (
                self._predict(Method(a, per_row_lambda=per_row), with_beta)
                for a in (alpha, alpha * (1 + step))
            )
            # Gauss–Newton in log α, on the rows' relative errors, which rounding hardly biases.
            weight = 1 / xp.where(norms(here) > 0, norms(here), np.inf)[:, None]
            slope = (near - here) / np.log1p(step)
            scale, change = self._regress(self.P * weight, here * weight, slope * weight)
            change = change / scale if scale > 0 else 0.0
            if not abs(change) > 1e-7:
                break
            alpha *= float(np.exp(np.clip(change, -3, 3)))
        return alpha, scale, scale * here

    def _first_guess(self, with_beta: bool) -> float:
        """The definition's residual, λ p + F p − scale · r, is linear in λ and the scale."""
        X, P = self.X, self.P
        FP = (P @ X.T) @ X if self.R.is_wide else P @ (X.T @ X)
        if with_beta:
            FP -= X * dots(X, P)
        _, lam = self._regress(FP / (len(X) - 1), X, -P)
        return lam / self.lam_per_alpha if 1e-9 < lam / self.lam_per_alpha < 1e9 else self.alpha

    def _regress(self, target: Array, *terms: Array) -> tuple[float, float]:
        """Least squares for target ≈ a · terms[0] + b · terms[1]."""
        sizes = np.array([float(dots(term, term).sum()) ** 0.5 or 1 for term in terms])
        inner = np.array([[float(dots(u, v).sum()) for v in (*terms, target)] for u in terms])
        if not np.isfinite(inner).all():
            return 0, 0
        inner /= sizes[:, None]
        a, b = np.linalg.lstsq(inner[:, :2] / sizes, inner[:, 2])[0] / sizes
        return float(a), float(b)

    def _spellings(self, alpha: float, per_row: bool) -> list[Method]:
        """The fitted value as --alpha and as --lambda, the roundest and nearest first."""
        ranked = []
        for digits in (2, 4, 7):
            for name, value in (("alpha", alpha), ("lam", alpha * self.lam_per_alpha)):
                rounded = float(f"{value:.{digits}g}")
                if name == "alpha" or not per_row:
                    spelt = Method(rounded) if name == "alpha" else Method(lam=rounded)
                    distance = abs(rounded / value - 1)
                    ranked.append((digits, distance, replace(spelt, per_row_lambda=per_row)))
        return list(dict.fromkeys(spelt for *_, spelt in sorted(ranked, key=lambda r: r[:2])))

    def _is_float32_rounding(self, method: Method, expected: Array) -> bool:
        """Does the textbook formula in float32 err as much as P does, and on the same rows?"""
        if method.per_row_lambda:
            return False
        xp, errors = self.xp, self._errors(self.P, expected)
        N, D = self.X.shape
        lam = self._lambda_of(method)
        trials = []
        for by_rows, seed in product({N <= D, N <= D and D > 4096}, range(3)):  # Both usual sides.
            P = self._float32_formula(lam, by_rows, seed)
            trials.append(self._errors(self._rescaled(P) if method.rescale else P, expected))
        ours = xp.nan_to_num(xp.stack(trials), nan=1)  # A breakdown is an error of any size.
        worst = ours.max(axis=0)
        ceiling = xp.maximum(LIKE_FLOAT32 * xp.maximum(worst, xp.median(worst)), self.rtol)
        return bool(
            (errors <= ceiling).all()
            and xp.median(ours, axis=1).min() / LIKE_FLOAT32 <= xp.median(errors) < 0.5
            and not self._is_smooth_deviation(errors)
        )

    def _is_smooth_deviation(self, errors: Array) -> bool:
        """Whether a fit removes most of the error, which shows other settings and not rounding."""
        _, _, fitted = self._fit(with_beta=True, per_row=False)
        return bool(self.xp.median(self._errors(self.P, fitted)) < self.xp.median(errors) / 5)

    def _float32_formula(self, lam: float, by_rows: bool, seed: int) -> Array:
        xp, (N, D) = self.xp, self.X.shape
        # Shuffling changes the order of the sums, and so draws other roundings.
        shuffle = np.random.default_rng(seed).permutation
        rows, cols = xp.asarray(shuffle(N))[:, None], xp.asarray(shuffle(D))
        X = self.X[rows, cols].astype(np.float32)
        K = X @ X.T if by_rows else X.T @ X
        P = xp.full((N, D), np.nan)
        with suppress(np.linalg.LinAlgError):
            S = xp.linalg.inv(np.float32(lam) * xp.eye(len(K), dtype=np.float32) + K / (N - 1))
            Q = S @ X if by_rows else X @ S
            gamma = dots(X, Q)
            P[rows, cols] = Q * (1 + gamma / (N - 1 - gamma))
        return P

    def _rounding_message(self, method: Method) -> str:
        eigenvalues = smoothed_eigenvalues(self.R, self.R.gram(), method)
        return (
            f"Rounding: at condition number {eigenvalues[0, 0] / eigenvalues[0, -1]:.2g}, "
            "the textbook formula errs this much in float32."
        )

    def _made_with(self, method: Method) -> Explanation:
        message = f"P was made with other settings. It passes with: {_flags(method)}"
        return self._with_settings("settings", message, method)

    def _missing_beta(self, method: Method) -> Explanation:
        message = (
            f"P is Q = R (λI + RᵀR/(N−1))⁻¹ for {_flags(method)}: "
            "its rows lack the leave-one-out factor β."
        )
        return self._with_settings("missing-beta", message, method)

    def _with_settings(self, cause: str, message: str, method: Method) -> Explanation:
        lam = self._lambda_of(method)
        alpha = method.alpha or lam / self.lam_per_alpha
        return Explanation(cause, message, alpha, lam, method.rescale)


def _flags(method: Method) -> str:
    shift = f"--alpha {method.alpha:.7g}" if method.alpha else f"--lambda {method.lam:.7g}"
    return shift + " --rescale" * method.rescale + " --per-row-lambda" * method.per_row_lambda
