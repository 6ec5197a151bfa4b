"""The contract of the solver, on both back ends, against a solve per row."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import precond_cli
from precond_cli import InputError, NumericalError
from precond_cli.backends.cpu import CPU
from precond_cli.fisher import solve
from precond_cli.fisher.method import Method
from precond_cli.fisher.panels import stream
from precond_cli.fisher.stack import Stack
from tests.truth import (
    DUMPS,
    exactly,
    gaussian,
    hard_cases,
    kaldi_cases,
    leave_one_out,
    solve_in_row_span,
    worst_error,
)

pytestmark = pytest.mark.filterwarnings("ignore::precond_cli.PrecondWarning")
HARD = hard_cases()
ALPHAS = [4, 0.1, 1e-3, 1e-5]


@pytest.fixture(scope="module")
def run(backend):
    """The Python API on this back end, with host arrays in and out."""

    def run(R, *arguments, **options):
        with backend.active():
            result = precond_cli.precondition(backend.to_device(R), *arguments, **options)
            assert isinstance(result.P, backend.xp.ndarray)
            arrays = {k: a for k, a in vars(result).items() if hasattr(a, "shape")}
            arrays = {name: backend.to_host(array) for name, array in arrays.items()}
        return replace(result, **arrays)

    return run


@pytest.fixture
def always_trying_single(monkeypatch):
    """The checks must hold by themselves, whatever a sample has foretold."""
    monkeypatch.setattr(solve, "is_single_worth_trying", lambda R, method: method.tries_single)


def in_panels(backend, R, length, **options):
    P = np.empty(R.shape)

    def write(panel, row, column):
        P[row : row + panel.shape[0], column : column + panel.shape[1]] = panel

    with backend.active():
        stream(Stack.of(backend, R[None], panel_length=length), Method(**options), float, write)
    return P


@pytest.mark.parametrize("name", kaldi_cases())
def test_matches_real_kaldi(run, name):
    R, expected, options = kaldi_cases()[name]
    assert worst_error(run(R, **options).P, expected) < 1e-5


@cache
def solved_dump(path, alpha):
    """A solve per row."""
    R = np.load(path).astype(np.float64)
    N, D = R.shape
    if N > D:
        K, mu = R.T @ R, alpha * (R**2).sum() * (N - 1) / (N * D)
        return (N - 1) * np.array(
            [np.linalg.solve(mu * np.eye(D) + K - np.outer(r, r), r) for r in R]
        )
    return solve_in_row_span(R, alpha)


@pytest.mark.parametrize("alpha", ALPHAS)
@pytest.mark.parametrize("path", DUMPS, ids=lambda path: path.stem)
def test_real_dumps(run, path, alpha):
    assert worst_error(run(np.load(path), alpha).P, solved_dump(path, alpha)) < 1e-6


@pytest.mark.parametrize("per_row_lambda", [False, True])
@pytest.mark.parametrize("name", HARD)
def test_hard_cases_whole_and_in_panels(backend, run, name, per_row_lambda):
    for alpha in ALPHAS:
        options = {"alpha": alpha, "per_row_lambda": per_row_lambda, "rescale": alpha in (4, 1e-5)}
        expected = leave_one_out(HARD[name], **options)
        assert worst_error(run(HARD[name], **options).P, expected) < 1e-6
        assert worst_error(in_panels(backend, HARD[name], 29, **options), expected) < 1e-6


@pytest.mark.parametrize("shape", [(700, 300), (300, 700), (131, 129), (9000, 70), (70, 9000)])
def test_sizes_past_the_leaves_and_bands(run, shape):
    R = gaussian(*shape)
    R[3] *= 1e6
    rows = [0, 3, len(R) - 1]
    expected = (solve_in_row_span if shape[1] > 1000 else leave_one_out)(R, 1e-3, rows=rows)
    assert worst_error(run(R, 1e-3).P[rows], expected) < 1e-6


@pytest.mark.parametrize("name", [n for n in hard_cases(((9, 6), (6, 9))) if "x" in n])
def test_a_tiny_lambda_gives_a_right_result_or_none(run, name):
    R = hard_cases(((9, 6), (6, 9)))[name].astype(np.float64)
    for lam in (1e-3, 1e-9, 1e-14, 1e-20):
        try:
            P = run(R, lam=lam).P
        except NumericalError:
            assert lam < 1e-3 or name.startswith("near-1e20")
            assert not name.startswith("plain")
        else:
            assert worst_error(P, exactly(R, lam)) < 1e-6


def test_breakdown_names_the_row(run):
    with pytest.raises(NumericalError, match=r"no trustworthy result for R\[1, 0\]"):
        run(np.stack([gaussian(8, 5), gaussian(8, 5)[[0, 1] * 4]]), lam=1e-30)


@pytest.mark.parametrize("name", HARD)
def test_single_precision_keeps_its_promise(run, always_trying_single, name):
    for alpha in ALPHAS:
        stack = np.stack([gaussian(*HARD[name].shape, seed=5), HARD[name]])
        found = run(stack, alpha, rescale=alpha == 4, precision="single")
        for P, R in zip(found.P, stack, strict=True):
            assert worst_error(P, leave_one_out(R, alpha, rescale=alpha == 4)) < 1e-4


@pytest.mark.parametrize("alpha", ALPHAS)
@pytest.mark.parametrize("path", DUMPS, ids=lambda path: path.stem)
def test_single_precision_on_real_dumps(run, always_trying_single, path, alpha):
    found = run(np.load(path), alpha, precision="single")
    assert worst_error(found.P, solved_dump(path, alpha)) < 1e-4


@pytest.mark.parametrize(
    "shape", [(260, 200), (530, 740), (18, 254), (3, 190), (890, 54), (4, 65536), (2, 600000)]
)
def test_single_precision_where_roundings_do_not_average_out(run, always_trying_single, shape):
    """Nearly equal terms round the same way, and a huge row makes r·y cancel."""
    near_constant = gaussian(*shape) + 3000
    with_outlier = near_constant * np.where(np.arange(shape[0]) == 1, 40, 1)[:, None]
    stack = np.array([near_constant, with_outlier, 0.7 * np.sign(near_constant - 2997)], np.float32)
    for alpha in (4, 0.1):
        single, double = run(stack, alpha, precision="single"), run(stack.astype(float), alpha)
        assert worst_error(single.P, double.P) < 1e-4
        np.testing.assert_allclose(single.gamma, double.gamma, rtol=1e-4)


def test_single_precision_is_used_where_it_is_safe(run):
    R = gaussian(128, 300)
    assert 2e-7 < worst_error(run(R, precision="single").P, solve_in_row_span(R, 0.1)) < 1e-5


@pytest.mark.parametrize(
    ("shape", "mean", "alpha", "is_worth_it"),
    [
        ((1, 600, 600), 0, 4, True),
        ((1, 600, 600), 0, 0.1, False),
        ((1, 200, 900), 30, 0.1, False),
        ((400, 40, 20), 0, 0.1, True),
        ((400, 40, 20), 30, 0.001, False),
    ],
)
def test_a_sample_foretells_whether_single_precision_passes(shape, mean, alpha, is_worth_it):
    R, method = Stack.of(CPU, gaussian(*shape) + mean), Method(alpha, precision="single")
    with CPU.active():
        assert solve.is_single_worth_trying(R, method) == is_worth_it
        assert (solve.attempt(R.in_single(), method, np.float32).trusted == is_worth_it).all()


@pytest.mark.parametrize("shape", [(30, 8), (8, 30)])
def test_diagnostics(run, shape):
    R, (N, D) = gaussian(*shape).astype(float), shape
    found = run(R, 0.5, rescale=True, eigs=True)
    lam = 0.5 * (R**2).sum() / (N * D)
    G = lam * np.eye(D) + R.T @ R / (N - 1)
    gamma = np.vecdot(R, R @ np.linalg.inv(G))
    np.testing.assert_allclose(found.lam, lam)
    np.testing.assert_allclose(found.gamma, gamma)
    np.testing.assert_allclose(found.beta, 1 + gamma / (N - 1 - gamma))
    np.testing.assert_allclose(found.scale * leave_one_out(R, 0.5), found.P)
    np.testing.assert_allclose(found.eigenvalues, np.linalg.eigvalsh(G)[::-1][: min(N, D)])


@pytest.mark.parametrize("options", [{}, {"lam": 2}, {"rescale": True}, {"per_row_lambda": True}])
def test_one_row_is_returned_unchanged(run, options):
    with pytest.warns(UserWarning, match="single row"):
        found = run(gaussian(1, 5), **options)
    assert (gaussian(1, 5) == found.P).all()
    assert (found.gamma, found.beta, found.scale) == (0, 1, 1)


def test_the_floor_on_the_trace(run):
    R = gaussian(6, 4) * np.float32(1e-15)
    with pytest.warns(UserWarning, match="floor"):
        plain, rescaled, zeros = run(R), run(R, rescale=True), run(0 * R, rescale=True)
    np.testing.assert_allclose(plain.lam, 0.1 * 1e-20 / 24)
    assert worst_error(plain.P, leave_one_out(R)) < 1e-6
    assert worst_error(rescaled.P, leave_one_out(R, rescale=True)) < 1e-6
    assert not zeros.P.any()


@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("options", [{}, {"eigs": True}, {"precision": "single"}])
def test_a_value_that_is_not_finite_is_located(run, always_trying_single, value, name, options):
    R = gaussian(2, 3, 20, 30)
    R[1, 2, 7, 9] = value
    with pytest.raises(InputError, match=rf"{name} at R\[1, 2, 7, 9\]"):
        run(R, **options)


def test_results_that_do_not_fit_are_refused(run):
    with pytest.raises(NumericalError, match="overflow float64"):
        run(gaussian(6, 4).astype(float) * 1e200)
    with pytest.raises(NumericalError, match="range of float32"):
        run(gaussian(4, 6), lam=1e-45)
    with pytest.raises(NumericalError, match="range of float32"):
        run(gaussian(4, 6), lam=1e50)


@pytest.mark.parametrize("dtype", [np.float16, np.int32, np.float32, np.float64])
def test_types_and_strides(run, backend, dtype):
    R = (gaussian(40, 30) * 100).astype(dtype)
    with backend.active():
        P = backend.to_host(precond_cli.precondition(backend.to_device(R)[1::2, ::-1].T).P)
    assert P.dtype == (np.float64 if dtype == np.float64 else np.float32)
    assert worst_error(P, leave_one_out(R[1::2, ::-1].T)) < 1e-7


def test_a_long_stack_equals_its_matrices(run):
    R = gaussian(3, 300, 40, 50)
    found = run(R, rescale=True)
    assert (found.gamma.shape, found.lam.shape) == ((3, 300, 40), (3, 300))
    for at in ((0, 0), (1, 150), (2, 299)):
        assert worst_error(found.P[at], leave_one_out(R[at], rescale=True)) < 1e-7


@given(st.integers(2, 45), st.integers(1, 45), st.sampled_from(ALPHAS), st.integers(0, 10**6))
def test_any_shape_and_the_invariants(run, N, D, alpha, seed):
    random = np.random.default_rng(seed)
    R = random.standard_normal((N, D)) * np.exp(2 * random.standard_normal((N, 1)))
    P = run(R, alpha).P
    order, rotation = random.permutation(N), np.linalg.qr(random.standard_normal((D, D)))[0]
    assert worst_error(P, leave_one_out(R, alpha)) < 1e-7
    assert worst_error(run(R[order], alpha).P, P[order]) < 1e-7
    assert worst_error(run(R @ rotation, alpha).P, P @ rotation) < 1e-7
    assert worst_error(run(R * 1e5, alpha).P, P / 1e5) < 1e-7
    assert (np.vecdot(P, R) >= 0).all()


@pytest.mark.parametrize(
    ("R", "options", "cause"),
    [
        (np.ones(3), {}, "real matrix"),
        (np.ones((0, 3)), {}, "real matrix"),
        (np.ones((2, 3), complex), {}, "real matrix"),
        ([["a", "b"]], {}, "real matrix"),
        (np.ma.masked_equal(np.eye(2), 1), {}, "masked"),
        (np.eye(2), {"alpha": 0}, "positive and finite"),
        (np.eye(2), {"lam": np.nan}, "positive and finite"),
        (np.eye(2), {"alpha": 1, "lam": 1}, "both"),
    ],
)
def test_bad_arguments(R, options, cause):
    with pytest.raises(InputError, match=cause):
        precond_cli.precondition(R, **options)


@pytest.mark.parametrize("shape", [(200, 300), (3, 40, 20), (5000, 30)])
@pytest.mark.parametrize("rescale", [False, True])
def test_repeated_calls_as_in_a_training_loop(backend, shape, rescale):
    """A GPU records the work and replays it. Earlier results must survive, and faults show."""
    inputs = [gaussian(*shape, seed=seed) for seed in range(5)]
    with backend.active():
        results = [precond_cli.precondition(backend.to_device(R), 4, rescale) for R in inputs]
        for R, found in zip(inputs, results, strict=True):
            assert precond_cli.verify(R, backend.to_host(found.P), 4, rescale, rtol=1e-7)
            np.testing.assert_allclose(
                backend.to_host(found.lam), 4 * (R**2).mean((-2, -1)), rtol=1e-5
            )
        with pytest.raises(InputError, match="NaN"):
            precond_cli.precondition(backend.to_device(inputs[0] * np.nan), 4, rescale)


def test_the_input_is_left_alone(backend):
    with backend.active():
        R = backend.to_device(gaussian(20, 30).astype(float))
        precond_cli.precondition(R, rescale=True)
        assert (backend.to_host(R) == gaussian(20, 30)).all()


@pytest.mark.gpu
def test_a_torch_tensor_stays_on_its_device():
    torch = pytest.importorskip("torch")
    R = gaussian(50, 20)
    P = torch.from_dlpack(precond_cli.precondition(torch.from_numpy(R).cuda()).P)
    assert P.is_cuda
    assert worst_error(P.cpu().numpy(), leave_one_out(R)) < 1e-7
