"""Rounding that the stored type hides cannot decide a verdict, and typed matrices are exact."""

import numpy as np
import pytest

from precond_cli.backends.cpu import CPU
from precond_cli.landscape.classify.matrix import Storage, Tolerances, classify_matrices

ml_dtypes = pytest.importorskip("ml_dtypes")


def printed(form):
    return lambda H: np.char.mod(form, H).astype(float)


def bfloat16(H):
    return H.astype(ml_dtypes.bfloat16).astype(np.float32)


ROUNDINGS = {
    **{form: printed(form) for form in ("%.2f", "%.3f", "%.5f", "%.2g", "%.3g", "%.4e")},
    "decimals in float32": lambda H: H.round(3).astype(np.float32),
    "decimals through float32": lambda H: H.round(3).astype(np.float32).astype(float),
    "large and whole": lambda H: (1000 * H).round(),
    "bfloat16": bfloat16,
    "large bfloat16": lambda H: bfloat16(1e6 * H).astype(float),
    "printed bfloat16": lambda H: printed("%.6f")(bfloat16(H)),
    "bfloat16 from pandas": lambda H: bfloat16(H).astype(str).astype(float),
    "float16": lambda H: H.astype(np.float16).astype(float),
    "subnormal float16": lambda H: (1e-6 * H).astype(np.float16),
    "subnormal float16, wider": lambda H: (1e-6 * H).astype(np.float16).astype(np.float32),
}


def classified(stack):
    facts = np.finfo(stack.dtype)
    storage = Storage(float(facts.eps) / 2, float(facts.smallest_subnormal), may_hide_rounding=True)
    return list(classify_matrices(stack, None, storage, Tolerances(), CPU))


@pytest.mark.parametrize("size", [4, 6, 30])
@pytest.mark.parametrize("name", ROUNDINGS)
def test_rounding_neither_makes_a_verdict_nor_hides_a_clear_one(name, size):
    rounded, rank = ROUNDINGS[name], size // 2
    A = np.random.default_rng(size).normal(size=(5, size, rank))
    singular, shift = A @ A.mT, size * np.eye(size) / 2
    for point in classified(rounded(singular)):
        assert point.kind == "undecided"
        assert point.signs[1] == 0
        assert point.too_small >= size - rank
    assert {point.kind for point in classified(rounded(singular + shift))} == {"minimum"}
    assert {point.kind for point in classified(rounded(singular - shift / 2))} == {"saddle"}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("H", "kind"),
    [
        ([[2, 3], [3, 4]], "saddle"),
        ([[802, -400], [-400, 200]], "minimum"),
        ([[101, 100], [100, 99.5]], "minimum"),
        ([[10, 7, 8, 7], [7, 5, 6, 5], [8, 6, 10, 9], [7, 5, 9, 10]], "minimum"),
        ([[1, 1], [1, 1.001]], "minimum"),
        ([[1, 1], [1, 0.999]], "saddle"),
        ([[1, 0.999], [0.999, 1]], "minimum"),
        ([[2, 0], [0, -0.001]], "saddle"),
        ([[0.1, 0.2], [0.2, 0.3]], "saddle"),
        ([[0.25, 0.35], [0.35, 0.5]], "minimum"),
        ([[4.25, 5.25], [5.25, 6.5]], "minimum"),
        ([[1, 1], [1, 1 + 2**-10]], "minimum"),
        ([[2.5, 1.2, 0.3], [1.2, 1.8, 0.7], [0.3, 0.7, 0.3]], "minimum"),
        (np.diag(np.arange(1, 13) / 10), "minimum"),
        (0.2 * np.eye(12) - 0.1 * (np.eye(12, k=1) + np.eye(12, k=-1)), "minimum"),
    ],
)
def test_typed_matrices_are_exact(H, kind, dtype):
    [point] = classified(np.array([H], dtype))
    assert (point.kind, point.too_small) == (kind, 0)
