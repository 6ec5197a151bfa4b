"""Why a P fails. A cause is named only after P has been compared with what that cause predicts.

A sample of rows rules out most causes cheaply, so only a few are tried on the whole matrix.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.backends.base import Array, Backend, divided_up
from precond_cli.errors import NumericalError
from precond_cli.fisher.inverse import Weights
from precond_cli.fisher.method import TRACE_FLOOR, Method
from precond_cli.fisher.panels import prepare
from precond_cli.fisher.refine import directions, dots, norms
from precond_cli.fisher.stack import Stack
from precond_cli.fisher.verify.comparison import Tolerance
from precond_cli.fisher.verify.fit import Sample, Variant, beta_of
from precond_cli.fisher.verify.rounding import float32_results, narrow_type

LIKE_FLOAT32 = 30  # Two float32 programs' errors on one row can differ by this factor,
LIKE_FLOAT32_TYPICALLY = 8  # and their medians by this.
_MISCOUNTS = {
    Variant(n_in_G=True, n_in_beta=True): "throughout",
    Variant(n_in_G=True): "in the smoothed matrix",
    Variant(n_in_beta=True): "in β",
}


@dataclass(frozen=True)
class Explanation:
    cause: str
    message: str
    alpha: float | None = None
    lam: float | None = None
    rescaled: bool | None = None


class _Spelling(NamedTuple):
    """A way in which a user may have given a fitted value."""

    method: Method
    digits: int
    distance: float  # Relative, from the fitted value.


def bytes_to_explain(N: int, D: int) -> int:
    return 96 * N * D + 64 * min(N, D) ** 2


def explain(
    backend: Backend,
    R: Array,
    P: Array,
    real: NDArray[np.bool_] | None,
    method: Method,
    tolerance: Tolerance,
    spare_bytes: int = 1 << 62,
) -> Explanation | None:
    """For one matrix, whose rows are padding unless they are `real`."""
    R = backend.to_device(R)
    [P] = backend.convert(backend.to_device(P)[None], np.float64)
    is_padding_wrong = False
    if real is not None:
        is_padding_wrong = bool(P[np.flatnonzero(~real)].any())
        R, P = R[np.flatnonzero(real)], P[np.flatnonzero(real)]
    if not backend.xp.isfinite(P).all():
        return Explanation("not-finite", "P holds a NaN or an infinity.")
    if len(R) < 2 or not R.any():
        return None
    if not P.any():
        return Explanation("zero", "P is all zeros.")
    stack = Stack.of(backend, R[None], spare_bytes=spare_bytes)
    with suppress(NumericalError):
        finder = _CauseFinder(stack, P, method.definition, tolerance)
        if not finder.matches(finder.expected):
            return None if is_padding_wrong else next(finder.explanations(), None)
        if is_padding_wrong:
            return Explanation("padding", "The real rows are right, but P is not 0 in masked rows.")
    return None


class _CauseFinder:
    """It tries causes on one matrix. `unscaled` is always the right P before any rescaling."""

    def __init__(self, R: Stack, P: Array, given: Method, tolerance: Tolerance) -> None:
        self.R = R
        self.X = R.whole.X[0]
        self.P = P
        self.xp = R.backend.xp
        self.given, self.tolerance = given, tolerance
        self.unscaled, self.weights = self._solve(R, given)
        self.trace = float(self.weights.rr.sum())
        self.lam_per_alpha: float = max(self.trace, TRACE_FLOOR) / self.X.size
        self.alpha = given.alpha or self._lambda_of(given) / self.lam_per_alpha
        self.expected = self._scaled(self.unscaled, given.rescale)
        self.narrow = narrow_type(R.backend, P, tolerance)

    def explanations(self) -> Iterator[Explanation]:
        """The simplest first."""
        given = self.given
        N, D = self.X.shape
        if self.matches(self.X):
            yield Explanation("unchanged", "P is R itself: it was not preconditioned.")
        if N == D and self.matches(self.expected.T):
            yield Explanation("transposed", "P is the transpose of the right result.")
        if self.narrow and self.matches(self.expected, self.narrow.tolerance):
            yield Explanation("rounding", self._narrow_message())
        yield from self._rescaled_or_not(given, self.unscaled)
        yield from self._multiple(given, self.unscaled)
        yield from self._without_beta(given, self.unscaled, self.weights)
        if self.trace < 1e-200:  # Too small for the fits.
            return
        sample = Sample(self.R, self.P, self.weights.rr[0])
        fit = cache(partial(sample.fit, given_alpha=self.alpha))
        if not given.per_row_lambda:
            yield from self._miscounts(sample)
        # Other settings can be off by no more than rounding is, but a fit removes their error.
        at_given = np.median(sample.errors(self.alpha, Variant()))
        is_fit_no_better = np.median(fit(Variant()).errors) >= at_given / 5
        if is_fit_no_better and self._is_rounding(given, self.expected):
            yield Explanation("rounding", self._rounding_message(given, sample))
        for variant in (Variant(), Variant(per_row_lambda=True), Variant(with_beta=False)):
            with suppress(NumericalError):
                yield from self._other_settings(sample, variant, fit(variant).alpha)
        if fit(Variant()).errors.mean() < 0.1:
            with suppress(NumericalError):
                yield from self._other_settings_and_rounding(sample, fit(Variant()).alpha)
        with suppress(NumericalError):
            other, _ = self._solve(Stack.of(self.R.backend, self.X.T[None]), given)
            if self.matches(self._scaled(other.T, given.rescale)):
                message = "P was made with the samples along the other axis. Toggle --transpose."
                yield Explanation("transposed", message)

    def matches(self, expected: Array, tolerance: Tolerance | None = None) -> bool:
        tolerance = tolerance or self.tolerance
        few = _evenly_spaced(len(expected), most=8)  # These nearly always settle it.
        for rows in (few, slice(None)):
            errors = self._errors(self.P[rows], expected[rows], tolerance)
            if not errors.max() <= tolerance.limit:
                return False
        return True

    def _errors(self, P: Array, expected: Array, tolerance: Tolerance) -> Array:
        peak = abs(expected).max(axis=1, keepdims=True).clip(1e-300, None)
        off = norms(tolerance.beyond_steps(P - expected) / peak)
        return off / norms(expected / peak).clip(1e-300, None)

    def _could_match(self, sampled_errors: Array) -> bool:
        """A sample is measured at its best scale, and without allowing for steps."""
        tolerance = self.narrow.tolerance if self.narrow else self.tolerance
        return bool(np.median(sampled_errors) <= 2 * tolerance.limit + 1e-6)

    def _solve(self, R: Stack, method: Method) -> tuple[Array, Weights]:
        solution = prepare(R, replace(method, rescale=False))
        [P], weights = solution.panel_of_P(R.whole, np.float64)
        return P, weights

    def _scaled(self, P: Array, rescale: bool) -> Array:
        if not rescale:
            return P
        if self.trace < 1e-250:
            return self.X
        squares = dots(P, P).sum()
        if not squares > 1e-250:
            P = P / abs(P).max()
            squares = dots(P, P).sum()
        return P * (self.trace / squares) ** 0.5

    def _lambda_of(self, method: Method) -> float:
        if method.alpha is not None:
            return method.alpha * self.lam_per_alpha
        assert method.lam is not None
        return method.lam

    def _rescaled_or_not(self, method: Method, unscaled: Array) -> Iterator[Explanation]:
        for each in (replace(method, rescale=False), replace(method, rescale=True)):
            P = self._scaled(unscaled, each.rescale)
            if self.matches(P):
                message = f"P was made with other settings. It passes with: {each.flags}"
                yield self._with_settings("settings", message, each)
            if self.narrow and self.matches(P, self.narrow.tolerance):
                message = f"P was made with {each.flags}. {self._narrow_message()}"
                yield self._with_settings("settings", message, each)

    def _multiple(self, method: Method, unscaled: Array) -> Iterator[Explanation]:
        method = replace(method, rescale=self.given.rescale)
        P = self._scaled(unscaled, method.rescale)
        few = _evenly_spaced(len(P), most=256)
        unit = directions(P[few])
        ratios = self.R.backend.to_host(dots(self.P[few], unit) / dots(P[few], unit))
        ratios = ratios[np.isfinite(ratios)]
        scale = float(np.median(ratios)) if len(ratios) else 0
        if scale and self.matches(scale * P):
            message = f"P is {scale:.6g} times the result of {method.flags}."
            yield self._with_settings("scale", message, method)

    def _without_beta(
        self, method: Method, unscaled: Array, weights: Weights
    ) -> Iterator[Explanation]:
        Q = unscaled / weights.beta[0, :, None]
        for each in (replace(method, rescale=False), replace(method, rescale=True)):
            if self.matches(self._scaled(Q, each.rescale)):
                message = (
                    f"P is Q = R (λI + RᵀR/(N−1))⁻¹ for {each.flags}: "
                    "its rows lack the leave-one-out factor β."
                )
                yield self._with_settings("missing-beta", message, each)

    def _miscounts(self, sample: Sample) -> Iterator[Explanation]:
        for variant, place in _MISCOUNTS.items():
            if self._could_match(sample.errors(self.alpha, variant)) and self._miscounted(variant):
                message = f"P is the result of {self.given.flags}, but with N for N−1 {place}."
                yield self._with_settings("n-for-n-1", message, self.given)

    def _miscounted(self, variant: Variant) -> bool:
        N = len(self.X)
        stretch = N / (N - 1) if variant.n_in_G else 1
        P, weights = self._solve(self.R, Method(lam=stretch * self._lambda_of(self.given)))
        beta = weights.beta[0, :, None]
        P *= stretch * beta_of(1 / beta, N, variant) / beta
        return self.matches(self._scaled(P, self.given.rescale))

    def _other_settings(
        self, sample: Sample, variant: Variant, alpha: float
    ) -> Iterator[Explanation]:
        multiples = []  # A spelling that is slightly off can pass for a multiple, so these go last.
        for method in self._spellings(alpha, variant.per_row_lambda):
            spelt_alpha = self._lambda_of(method) / self.lam_per_alpha
            if not self._could_match(sample.errors(spelt_alpha, variant)):
                continue
            unscaled, weights = self._solve(self.R, method)
            if variant.with_beta:
                yield from self._rescaled_or_not(method, unscaled)
                multiples += list(self._multiple(method, unscaled))
            else:
                yield from self._without_beta(method, unscaled, weights)
        yield from multiples

    def _other_settings_and_rounding(self, sample: Sample, alpha: float) -> Iterator[Explanation]:
        method = self._spellings(alpha, per_row=False)[0]
        unscaled, _ = self._solve(self.R, method)
        off_unscaled = float(norms(unscaled - self.P).sum())
        off_rescaled = float(norms(self._scaled(unscaled, rescale=True) - self.P).sum())
        method = replace(method, rescale=off_rescaled < off_unscaled)
        # Rounding alone can move the fitted α this far from the given one.
        is_as_given = abs(alpha / self.alpha - 1) < 0.02 and method.rescale == self.given.rescale
        if is_as_given and not self.given.per_row_lambda:
            return
        if self._is_rounding(method, self._scaled(unscaled, method.rescale)):
            message = f"P was made with {method.flags}, and fails with those too. "
            yield self._with_settings(
                "settings", message + self._rounding_message(method, sample), method
            )

    def _spellings(self, alpha: float, per_row: bool) -> list[Method]:
        """The fitted value as --alpha and as --lambda, the roundest and nearest first."""
        fitted = {"alpha": alpha}
        if not per_row:
            fitted["lam"] = alpha * self.lam_per_alpha
        spellings = []
        for digits in (2, 4, 7):
            for name, value in fitted.items():
                rounded = float(f"{value:.{digits}g}")
                if 0 < rounded < np.inf:
                    method = Method(alpha=rounded) if name == "alpha" else Method(lam=rounded)
                    method = replace(method, per_row_lambda=per_row)
                    spellings.append(_Spelling(method, digits, distance=abs(rounded / value - 1)))
        spellings.sort(key=attrgetter("digits", "distance"))
        return list(dict.fromkeys(spelling.method for spelling in spellings))

    def _is_rounding(self, method: Method, expected: Array) -> bool:
        """Does the textbook formula in float32 err as much as P does, and on the same rows?"""
        xp, errors = self.xp, self._errors(self.P, expected, self.tolerance)
        if method.per_row_lambda or not xp.median(errors) < 0.5:
            return False
        trials = [
            self._errors(self._scaled(P, method.rescale), expected, self.tolerance)
            for P in float32_results(self.R, self._lambda_of(method))
        ]
        ours = xp.nan_to_num(xp.stack(trials), nan=1)  # A breakdown is an error of any size.
        worst = ours.max(axis=0)
        ceiling = LIKE_FLOAT32 * xp.maximum(worst, xp.median(worst))
        ceiling = ceiling.clip(self.tolerance.limit, None)
        typical, theirs = xp.median(ours, axis=1), xp.median(errors)
        is_alike = typical.min() / LIKE_FLOAT32 <= theirs <= LIKE_FLOAT32_TYPICALLY * typical.max()
        return bool((errors <= ceiling).all() and is_alike)

    def _rounding_message(self, method: Method, sample: Sample) -> str:
        condition = sample.condition_at((len(self.X) - 1) * self._lambda_of(method))
        return (
            f"Rounding: at condition number {condition:.2g}, "
            "the textbook formula errs this much in float32."
        )

    def _narrow_message(self) -> str:
        assert self.narrow
        return (
            f"Rounding: P's values were rounded to {self.narrow.name}, and are right for that type."
        )

    def _with_settings(self, cause: str, message: str, method: Method) -> Explanation:
        lam = self._lambda_of(method)
        alpha = method.alpha or lam / self.lam_per_alpha
        return Explanation(cause, message, alpha=alpha, lam=lam, rescaled=method.rescale)


def _evenly_spaced(rows: int, *, most: int) -> slice:
    return slice(None, None, divided_up(rows, most))
