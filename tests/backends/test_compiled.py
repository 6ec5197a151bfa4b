"""The compiled kernels at every edge and on other processors."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import precond_cli
from precond_cli.backends.base import ChainSettings, Operand
from precond_cli.backends.compiled.catalogue import kernels_for
from precond_cli.backends.cpu import CPU
from precond_cli.devices.choice import cpu_for
from precond_cli.fisher.core import draft, invert
from precond_cli.fisher.method import Method
from precond_cli.fisher.stack import Stack
from precond_cli.fisher.update import sum_layer
from tests.truth import ROOT, gaussian, leave_one_out, worst_error

pytest.importorskip("numba")

FORCED = {"PRECOND_KERNELS": "compiled"}
EDGES = (*range(1, 19), 23, 24, 25, 31, 32, 33, 47, 48, 49, 65, 127, 129, 257)


@pytest.fixture
def compiled(monkeypatch):
    monkeypatch.setenv("PRECOND_KERNELS", "compiled")
    return cpu_for(0)


def with_only(stored, dtype):
    """A back end for these types alone, which takes a third of the time to compile."""
    from precond_cli.backends.compiled.backend import CompiledCpu
    from precond_cli.backends.compiled.cache import find_cache
    from precond_cli.backends.compiled.library import Library

    kernels = [kernel for kernel in kernels_for(stored, dtype) if kernel.function != "chain"]
    library = Library(find_cache(), kernels)
    if not library.is_complete():
        library.start_compiler().wait()
    assert library.is_complete(), library.log.read_text()
    return CompiledCpu(library)


def check_every_edge(backend, stored, dtype):
    close = {"rtol": 0, "atol": 200 * np.finfo(dtype).eps}
    for N in EDGES:
        for D in EDGES:
            # NaN surrounds R, so that a read past an edge shows.
            R = np.full((2, N + 1, D + 3), np.nan, stored)[:, :N, 1 : D + 1]
            R[...] = gaussian(2, N, D, seed=N) / max(N, D) ** 0.5
            X, operand = R.astype(float), Operand(backend, R, dtype, N <= D)
            K, mu = X @ X.mT if N <= D else X.mT @ X, np.array([[1.0], [2.0]])
            S = np.linalg.inv(K + mu[..., None] * np.eye(min(N, D)))
            Y = S @ X if N <= D else X @ S
            ours = {"K": np.array(found := backend.gram(operand))}
            ours["S"], W = backend.invert(found, mu)
            ours["Y"], sums = backend.apply(ours["S"], operand)
            ours["P"] = backend.scale_rows(ours["Y"], np.full((2, N), 0.5), stored)
            ours |= {"WᵀW": W.mT @ W, "sums": sums}
            ours["reach"] = backend.weighted_squares(ours["S"], np.ones(S.shape[:2]))
            ours["RᵀR"] = backend.transposed_product(X.astype(dtype), X[..., ::2].astype(dtype))
            truth = {"K": K, "S": S, "Y": Y, "P": (Y / 2).astype(stored), "WᵀW": S}
            truth |= {"sums": np.vecdot([X, X, Y], [X, Y, Y]), "reach": np.vecdot(S, S)}
            truth["RᵀR"] = X.mT @ X[..., ::2]
            for name, expected in truth.items():
                within = {"atol": 1e-7} if name == "P" and stored != dtype else {}
                if not np.allclose(ours[name], expected, **close | within):
                    raise AssertionError(f"{name} is wrong for {N}×{D}")


@pytest.mark.parametrize("types", ["ff", "fd", "dd"])
def test_every_edge(compiled, types):
    check_every_edge(compiled, *types)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 targets")
@pytest.mark.parametrize(
    ("name", "features", "types"), [("haswell", "+avx2,+fma", "fd"), ("generic", "", "ff")]
)
def test_every_edge_on_other_processors(name, features, types):
    own = pytest.importorskip("llvmlite.binding").get_host_cpu_features()
    if "avx2" in features and own["avx2"] and not own["avx512f"]:
        pytest.skip("this processor has the same tile, which test_every_edge covers")
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    code = f"from {__name__} import *; check_every_edge(with_only(*'{types}'), *'{types}')"
    paths = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, Path(__file__).parent)))}
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | target | paths)
    assert done.returncode == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "shape", [(2, 1), (9, 40), (40, 9), (33, 33), (70, 17), (24, 300), (300, 24)]
)
def test_the_chain_is_the_steps_with_their_error_estimate(compiled, shape, dtype):
    R = np.full((3, shape[0] + 1, shape[1] + 3), np.nan, np.float32)[::-1, 1:, 2:-1]
    R[...] = gaussian(3, *shape) * np.exp(gaussian(3, shape[0], 1, seed=1) / 2)
    P = np.empty(R.shape)
    settings = ChainSettings(alpha=2.0, lam=0.0, rescale=True, wants_errors=True)
    found = compiled.chain(Stack.of(compiled, R, dtype=dtype).whole, None, settings, P)
    tolerance = 1000 * np.finfo(dtype).eps
    assert worst_error(P, [leave_one_out(r, 2, rescale=True) for r in R]) < tolerance
    stack = Stack.of(CPU, R)
    S = invert(stack, stack.gram(), Method(2))
    _, weights = draft(S, stack.whole)
    expected = weights._asdict() | {"trace": S.trace, "mu": S.mu}
    expected["roundings"] = S.error(stack.whole.rows, weights) / S.rounding
    expected["roundings_by_norm"] = S.error_by_norm(weights) / S.rounding
    for name, values in expected.items():
        np.testing.assert_allclose(getattr(found, name), values, rtol=tolerance, err_msg=name)


@pytest.mark.parametrize("ill", [0, 1], ids=["inputs", "gradients"])
@pytest.mark.parametrize("shape", [(60, 90), (200, 30)])
def test_an_ill_conditioned_side_of_a_layer_leaves_float32(compiled, shape, ill):
    sides = [gaussian(1, *shape), gaussian(1, *shape, seed=1)]
    sides[ill] += 30
    method = Method(0.1, rescale=True, precision="single")
    found = sum_layer(*(Stack.of(compiled, R) for R in sides), method)
    A, B = (leave_one_out(R[0], rescale=True) for R in sides)
    assert worst_error((found.scale * found.product).ravel(), (B.T @ A).ravel()) < 1e-6


@pytest.mark.parametrize("options", [{}, {"lam": 0.3}, {"alpha": 1e-4, "rescale": True}])
def test_the_chain_counts_only_real_rows_and_hands_on_what_it_cannot_do(compiled, options):
    R, real = gaussian(4, 20, 12), np.arange(20) < np.array([[20], [7], [20], [15]])
    R[2, 3] *= 1e6
    P = precond_cli.precondition(R, mask=real, **options).P
    for found, r, rows in zip(P, R, real, strict=True):
        assert worst_error(found[rows], leave_one_out(r[rows], **options)) < 1e-6
        assert not found[~rows].any()


def test_threads_do_not_change_the_result(precond):
    np.save("R.npy", gaussian(300, 4000).astype(float))
    for threads in (1, 3):
        precond("precondition", "R.npy", "-o", f"{threads}.npy", "--threads", threads, env=FORCED)
    assert Path("1.npy").read_bytes() == Path("3.npy").read_bytes()
