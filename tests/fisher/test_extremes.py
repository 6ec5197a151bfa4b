"""Within 1e-6 or an error, whatever α and however the rows lie, and `verify` agrees."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import precond_cli
from precond_cli import NumericalError
from precond_cli.fisher.stack import Stack
from tests.truth import exactly, gaussian, leave_one_out, worst_error

pytestmark = pytest.mark.filterwarnings("ignore::precond_cli.PrecondWarning")

TWO_ROWS = np.array(
    [
        [-0.5439878282207486, -0.8358316995806729, 0.7702538821129322, 0.0894576274986265],
        [-1.0555415272915192, -1.62182869352002, 1.4945829979081429, 0.17358153226814138],
    ]
)


def nearly_collinear(seed):
    random = np.random.default_rng(seed)
    N, D, rank = random.integers(2, 9), random.integers(2, 9), random.integers(1, 4)
    R = random.standard_normal((N, rank)) @ random.standard_normal((rank, D))
    R += 10 ** random.uniform(-17, -2) * random.standard_normal((N, D))
    return R * 10 ** (random.choice([0, 0, 3]) * random.uniform(-1, 1, (N, 1)))


def check(backend, R, alpha):
    truth = exactly(R, alpha=alpha)
    with backend.active():
        on_device = backend.to_device(R)
        try:
            P = backend.to_host(precond_cli.precondition(on_device, alpha).P)
        except NumericalError:
            assert alpha < 1e-6
        else:
            assert worst_error(P, truth) < 1e-6
        for method in ("certified", "direct"):
            with suppress(NumericalError):
                assert precond_cli.verify(on_device, truth, alpha, method=method)
                assert not precond_cli.verify(on_device, truth * 1.0003, alpha, method=method)


@settings(max_examples=150)
@given(R=st.integers(0, 10**6).map(nearly_collinear), digits=st.floats(3, 16))
@example(R=TWO_ROWS, digits=13)
def test_nearly_collinear_rows(backend, R, digits):
    check(backend, R, 10**-digits)


@pytest.mark.parametrize("alpha", [1e30, 1e140, 1e155, 1e160, 1e200, 1e307])
@pytest.mark.parametrize("rescale", [False, True])
def test_a_huge_alpha(alpha, rescale):
    R = gaussian(7, 4).astype(float)
    try:
        P = precond_cli.precondition(R, alpha, rescale).P
    except NumericalError:
        assert alpha > 1e140
        return
    assert worst_error(P if rescale else P * alpha * (R**2).mean(), R) < 1e-6
    assert precond_cli.verify(R, P, alpha, rescale)
    assert not precond_cli.verify(R, 1.001 * P, alpha, rescale)


@pytest.mark.parametrize("shape", [(9, 4), (4, 9)])
@pytest.mark.parametrize("method", ["certified", "direct"])
def test_rows_too_small_to_be_squared_are_judged(backend, shape, method):
    def passes(R, P, **options):
        with backend.active():
            return precond_cli.verify(backend.to_device(R), P, method=method, **options).passed

    R = gaussian(*shape).astype(float) * 1e-170
    for rescale, P in ((True, R), (False, R * R.size / 1e-21)):
        verdicts = [passes(R, factor * P, rescale=rescale) for factor in (1, 0, 1.001)]
        assert verdicts == [True, False, False]
    R *= np.where(np.arange(len(R)) == 2, 1, 1e170)[:, None]
    P = leave_one_out(R)
    assert passes(R, P)
    P[2] *= 1.001
    assert not passes(R, P)


def test_ill_conditioned_rows_are_refined_without_a_pass_over_R_each(monkeypatch):
    """Such passes would make the time quadratic in N."""
    R = 100 * gaussian(6000, 40)
    R -= R.mean(axis=1, keepdims=True)
    vectors, dot = [], Stack.dot
    monkeypatch.setattr(Stack, "dot", lambda R, V: vectors.append(len(V)) or dot(R, V))
    result = precond_cli.precondition(R, lam=1e-5)
    assert precond_cli.verify(R, result)
    assert sum(vectors) < 100
    rows = [0, 77, 5999]
    assert worst_error(result.P[rows], leave_one_out(R, lam=1e-5, rows=rows)) < 1e-6
