"""`verify` through the Python API, on both back ends."""

import numpy as np
import pytest

import precond_cli
from precond_cli.fisher import core, panels
from precond_cli.fisher.stack import Stack
from precond_cli.fisher.verify import certified
from tests.truth import (
    DUMPS,
    float32_formula,
    gaussian,
    hard_cases,
    kaldi_cases,
    leave_one_out,
    row_errors,
)

pytestmark = pytest.mark.filterwarnings("ignore::precond_cli.PrecondWarning")
HARD = hard_cases()
SHAPES = [(60, 25), (25, 60)]


@pytest.fixture
def verify(backend):
    def verify(R, P=None, **options):
        with backend.active():
            return precond_cli.verify(backend.to_device(R), P, **options)

    return verify


@pytest.mark.parametrize("name", HARD)
def test_errors_are_the_true_ones(verify, name):
    R = HARD[name]
    for options in (
        {"alpha": 1e-5},
        {"alpha": 4, "rescale": True},
        {"alpha": 0.1, "per_row_lambda": True},
    ):
        truth = leave_one_out(R, **options)
        assert verify(R, truth.astype(np.float32), **options)
        assert verify(R, **options)
        wrong = truth * (1 + 3e-5 * gaussian(*R.shape, seed=3))
        for method in ("certified", "direct"):
            found = verify(R, wrong, method=method, **options)
            np.testing.assert_allclose(found.errors, row_errors(wrong, truth), atol=1e-6)


@pytest.mark.parametrize("path", DUMPS, ids=lambda path: path.stem)
def test_real_dumps_pass_at_a_tiny_alpha_without_direct_solves(verify, path, monkeypatch):
    monkeypatch.delattr(certified, "direct_rows")
    R = np.load(path)
    found = verify(R, precond_cli.precondition(R, 1e-5).P, alpha=1e-5)
    assert found.passed
    assert found.max_error < 1e-7


@pytest.mark.parametrize("shape", [(3000, 200), (200, 3000)])
def test_low_rank_passes_without_direct_solves(verify, shape, monkeypatch):
    monkeypatch.delattr(certified, "direct_rows")
    R = gaussian(shape[0], 4) @ gaussian(4, shape[1], seed=1)
    assert verify(R, precond_cli.precondition(R, 1e-5).P, alpha=1e-5)


def test_one_row_among_thousands_is_found(verify):
    R = gaussian(5000, 64)
    P = precond_cli.precondition(R).P
    P[3210, 7] += 5e-4 * np.linalg.norm(P[3210])
    found = verify(R, P)
    assert (found.passed, found.worst_row, found.failed_rows) == (False, 3210, 1)
    assert found.max_error == pytest.approx(5e-4, rel=1e-3)
    assert found.explanation is None


def spoil(monkeypatch, owner, name, change):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: change(right(*arguments)))


PLANTS = {
    "shift": (core, "shift", lambda mu: 1.05 * mu),
    "beta": (core, "weigh", lambda weights: weights._replace(beta=weights.beta**1.01)),
    "gram": (Stack, "gram", lambda K: 1.001 * K),
    "scale": (panels, "rescaling", lambda scale: 1.001 * scale),
}


@pytest.mark.parametrize("plant", PLANTS)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_bug_in_the_fast_path_cannot_pass_itself(verify, shape, plant, monkeypatch):
    R = gaussian(*shape)
    spoil(monkeypatch, *PLANTS[plant])
    assert not verify(R, rescale=True)
    assert verify(R, leave_one_out(R, rescale=True), rescale=True)


@pytest.mark.parametrize("name", kaldi_cases())
def test_real_kaldi_passes_and_its_settings_are_recovered(verify, name):
    R, P, options = kaldi_cases()[name]
    assert verify(R, P, **options)
    assert verify(R, P, method="direct", **options)
    if len(R) == 1 or not R.any():
        return  # P is R whatever the settings.
    why = verify(R, P, alpha=0.7).explanation
    assert (why.cause, why.rescaled) == ("settings", options.get("rescale", False))
    setting = "lam" if "lam" in options else "alpha"
    assert getattr(why, setting) == pytest.approx(options[setting], rel=0.01)
    assert f"{options[setting]:g}" in why.message


@pytest.mark.parametrize("shape", SHAPES)
def test_the_usual_mistakes_are_recognised(verify, shape):
    R = gaussian(*shape)
    right = precond_cli.precondition(R, 2)
    Q = right.P / right.beta[:, None]
    holed = right.P.copy()
    holed[4, 4] = np.nan
    mistakes = [
        ("unchanged", R),
        ("missing-beta", Q),
        ("missing-beta", Q * np.linalg.norm(R) / np.linalg.norm(Q)),
        ("transposed", leave_one_out(R.T).T),
        ("scale", right.P / (len(R) - 1)),
        ("settings", leave_one_out(R, 0.3, per_row_lambda=True)),
        ("settings", leave_one_out(R, lam=123.456, rescale=True)),
        ("not-finite", holed),
    ]
    assert [verify(R, P).explanation.cause for _, P in mistakes] == [c for c, _ in mistakes]
    assert verify(R, holed, alpha=2).failed_rows == 1
    assert verify(R, gaussian(*shape, seed=9)).explanation is None


def test_a_transposed_square_result(verify):
    R = gaussian(20, 20)
    assert verify(R, leave_one_out(R).T).explanation.cause == "transposed"


def test_rounding_is_claimed_only_for_rounding(verify):
    R = np.load(DUMPS[0])
    assert verify(R, float32_formula(R, 1e-3), alpha=1e-3).explanation.cause == "rounding"
    P = precond_cli.precondition(R, 1e-3).P
    P[50] *= 1.001
    assert verify(R, P, alpha=1e-3).explanation is None
    nearby = precond_cli.precondition(R, 1.01e-3).P
    assert verify(R, nearby, alpha=1e-3).explanation.cause == "settings"


def test_a_row_that_points_backwards_fails_at_any_tolerance(verify):
    R = gaussian(30, 10)
    P = leave_one_out(R)
    P[3] *= -0.01
    assert verify(R, P, rtol=5).failed_rows == 1


def test_the_tolerance_follows_the_stored_type(verify):
    R = gaussian(30, 10)
    found = verify(R, leave_one_out(R).astype(np.float16))
    assert (found.passed, found.rtol) == (True, 4 * 2.0**-11)
