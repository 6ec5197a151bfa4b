"""The library as a guest in someone's program."""

import subprocess
import sys
import warnings

import numpy as np
import pytest

import precond_cli
from precond_cli import InputError, NumericalError, PrecondWarning
from tests.truth import gaussian, leave_one_out, worst_error

PADDED = gaussian(9, 4) * (np.arange(9) < 7)[:, None]
ODD = {
    "zero-rows": PADDED,
    "one-row": gaussian(1, 4),
    "trace-floor": gaussian(5, 4) * np.float32(1e-15),
}


@pytest.mark.parametrize("kind", ODD)
def test_every_command_and_function_gives_the_same_warning(precond, backend, device, kind):
    np.save("R.npy", ODD[kind])
    np.save("X.npy", gaussian(len(ODD[kind]), 3))
    [text] = precond.json("precondition", "R.npy", "--device", device)[0]["warnings"]
    for command in (["sweep"], ["verify"], ["update", "-o", "d.npy", "X.npy"]):
        done = precond(*command, "R.npy", "--json", "--device", device)
        assert f"precond: warning: R.npy: {text}\n" in done.stderr
        assert "warnings" in done.stdout
    for function in (precond_cli.precondition, precond_cli.verify):
        with backend.active(), pytest.warns(PrecondWarning) as caught:
            function(backend.to_device(ODD[kind]))
        [warning] = caught
        assert (str(warning.message), warning.message.kind) == (text.replace("--", ""), kind)
        assert warning.filename == __file__


def test_a_warning_from_worker_threads_points_at_the_caller():
    R = gaussian(3000, 40, 50)
    R[[1500, 2900], 3] = 0
    with pytest.warns(PrecondWarning, match=r"row 3; .* \(in R\[1500\] and 1 more\)") as caught:
        precond_cli.precondition(R)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_mask_leaves_padding_out(backend):
    R, mask = np.stack([PADDED, PADDED[::-1]]), np.arange(9) < 7
    R[0, 8], masks = np.nan, np.stack([mask, mask[::-1]])
    with backend.active(), warnings.catch_warnings(action="error"):
        result = precond_cli.precondition(backend.to_device(R), mask=backend.to_device(masks))
        P = backend.to_host(result.P)
        assert precond_cli.verify(backend.to_device(R), P, mask=masks)
    assert worst_error(P[0, :7], leave_one_out(PADDED[:7])) < 1e-7
    assert not P[~masks].any()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: precond_cli.precondition(PADDED, 1, lam=1), "alpha and lam cannot both"),
        (lambda: precond_cli.precondition(PADDED, lam=1, per_row_lambda=True), "per_row_lambda"),
        (lambda: precond_cli.precondition(PADDED, precision="half"), "precision must"),
        (lambda: precond_cli.precondition(PADDED, mask=[1, 0]), "mask has shape (2,)"),
        (lambda: precond_cli.precondition(np.ones((8, 5)), lam=1e-30), "raise alpha or lam"),
        (lambda: precond_cli.update(PADDED, PADDED[1:]), "one row per sample"),
        (lambda: precond_cli.update(PADDED, PADDED * np.nan), "NaN at gradients[0, 0]"),
        (lambda: precond_cli.sweep(PADDED, []), "at least one"),
        (lambda: precond_cli.verify(PADDED, rtol=0), "rtol must"),
        (lambda: precond_cli.verify(PADDED, method="guess"), "method must"),
        (lambda: precond_cli.critical_points("x*y", variables=["x"]), "variables: the formula"),
        (lambda: precond_cli.critical_points("log(x)", box=(-2, -1)), "change box"),
    ],
)
def test_errors_name_the_functions_own_parameters(call, words):
    with pytest.raises((InputError, NumericalError)) as caught:
        call()
    text = f"{caught.value} {caught.value.hint} {caught.value.args}"
    assert words in text
    assert "--" not in text
    assert text.isprintable()


@pytest.mark.skipif(sys.platform != "linux", reason="it asks glibc")
def test_the_callers_process_is_left_as_it_was(precond):
    """glibc serves a large allocation by a map of its own, until it has been taught otherwise."""
    program = """
import ctypes, gc, os, numpy as np
environment = dict(os.environ)
import precond_cli
precond_cli.precondition(np.eye(3) + 1)
class Info(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in "a b c maps e f g h i j".split()]
libc = ctypes.CDLL(None)
libc.mallinfo.restype = Info
before = libc.mallinfo().maps
large = np.empty(20 << 20, np.uint8)
print(libc.mallinfo().maps - before, gc.isenabled(), os.environ == environment)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], env=precond.env, text=True)
    assert printed.split() == ["1", "True", "True"]


@pytest.mark.parametrize("shape", [(9, 4), (2, 3, 6, 11), (700, 40, 30)])
@pytest.mark.parametrize("bias", [True, False])
def test_update_is_the_definition(backend, shape, bias):
    X, G = gaussian(*shape), gaussian(*shape[:-1], 5, seed=1)
    for mask in (None, np.arange(shape[-2]) > 1):
        with backend.active():
            arrays = backend.to_device(X), backend.to_device(G)
            result = precond_cli.update(*arrays, 4, lr=2, max_change=3, mask=mask, bias=bias)
            delta, factor = (backend.to_host(a) for a in (result.delta, result.factor))
        last = (*[-1] * (len(shape) - 2), ...)
        x, g = (R[last][0 if mask is None else 2 :] for R in (X, G))
        A = leave_one_out(np.c_[x, np.ones((len(x), int(bias)))], 4, rescale=True)
        B = leave_one_out(g, 4, rescale=True)
        c = 3 / (2 * np.linalg.norm(A, axis=1) @ np.linalg.norm(B, axis=1))
        assert isinstance(result, precond_cli.Update)
        assert factor[last] == pytest.approx(c)
        expected = np.c_[2 * c * B.T @ A, np.zeros((5, int(not bias)))]
        assert worst_error(delta[last], expected) < 1e-6


def test_sweep_is_the_commands(precond, backend):
    np.save("R.npy", R := gaussian(2, 9, 4))
    np.save("mask.npy", mask := np.arange(9) > 1)
    with backend.active():
        result = precond_cli.sweep(backend.to_device(R), [0.1, 4], mask=mask)
        beta, condition = backend.to_host(result.beta), backend.to_host(result.condition)
    *_, last = precond.json("sweep", "R.npy", "--alpha", "0.1,4", "--mask", "mask.npy")
    assert beta[1, :, 2] == pytest.approx([each["beta"]["max"] for each in last["sweep"]])
    G = 4 * np.mean(R[1, 2:] ** 2) * np.eye(4) + R[1, 2:].T @ R[1, 2:] / 6
    assert condition[1, 1] == pytest.approx(np.linalg.cond(G), rel=1e-5)
