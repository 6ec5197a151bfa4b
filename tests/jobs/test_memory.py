"""`--max-memory` bounds the working set of every command."""

import json
import subprocess

import h5py
import numpy as np
import pytest

from precond_cli import precondition
from tests.truth import gaussian, leave_one_out, worst_error

LIMIT = ["--max-memory", "32M"]
WITHOUT_EMULATING_PANELS = {"STAND_IN_MOST_VALUES": "5000"}
CEILING = 32 + 80  # Megabytes: the limit, and what the manual allows Python and its libraries.


def for_kernels(precond):
    """A limit this low has no room for them, so only these tests' demand loads them."""
    return 64 if precond.env["PRECOND_KERNELS"] == "compiled" else 0


@pytest.mark.parametrize("shape", [(400000, 64), (64, 400000)], ids=["tall", "wide"])
def test_a_matrix_larger_than_the_memory_limit(precond, device, shape, request):
    if "stand-in" in request.node.name:  # It is slow, and its memory says nothing of a GPU's.
        shape = tuple(min(side, 120000) for side in shape)
    R = gaussian(*shape)
    R[5] *= 1e4
    np.save("R.npy", R)
    precond.env |= WITHOUT_EMULATING_PANELS
    for command in (
        ["precondition", "R.npy", "--rescale", "-o", "P.h5"],
        ["verify", "R.npy", "P.h5"],
    ):
        peak = precond.peak_megabytes(*command, *LIMIT, "--device", device)
        assert device != "cpu" or peak < 180 + for_kernels(precond)  # R and P take 205 MB.
    with h5py.File("P.h5") as file:
        assert worst_error(file["P"], precondition(R, rescale=True).P) < 2e-7


@pytest.mark.parametrize("source", ["R.npy", "-"])
def test_a_long_stack_with_a_slow_reader_behind_it(precond, source):
    """Nothing is written until the input could have been read whole, so a queue would grow."""
    np.save("R.npy", np.broadcast_to(gaussian(16, 400), (6000, 16, 400)))
    with (
        subprocess.Popen(["cat", "R.npy"], stdout=subprocess.PIPE) as feeder,
        subprocess.Popen(["sh", "-c", "sleep 1.5; wc -c > size"], stdin=subprocess.PIPE) as reader,
    ):
        sink = reader.stdin.fileno()
        command = ["precondition", source, "-o", f"/dev/fd/{sink}", "--threads", 2, *LIMIT]
        peak = precond.peak_megabytes(*command, stdin=feeder.stdout, pass_fds=[sink])
    assert int((precond.folder / "size").read_text()) == (precond.folder / "R.npy").stat().st_size
    assert peak < CEILING  # R takes 154 MB.


def test_verify_keeps_little_for_each_of_millions_of_rows(precond):
    np.save("R.npy", gaussian(2000000, 3))
    precond("precondition", "R.npy", "--rescale", "-o", "P.h5")
    peak = precond.peak_megabytes("verify", "R.npy", "P.h5", "--threads", 1, *LIMIT)
    assert peak < CEILING + 2 * 32  # Bytes a row.


def test_update_streams_its_rows(precond, device):
    X, G = gaussian(300000, 40) + 1, gaussian(300000, 24, seed=1)
    X[70000] *= 1e5
    np.savez("layer.npz", x=X, g=G)
    precond.env |= WITHOUT_EMULATING_PANELS
    command = ["update", "layer.npz:x", "layer.npz:g", "-o", "d.npy", "--device", device]
    peak = precond.peak_megabytes(*command, *LIMIT)
    assert device != "cpu" or peak < CEILING + for_kernels(
        precond
    )  # The two sides take 156 MB in float64.
    sides = np.c_[X, np.ones(len(X))], G.astype(float)
    A, B = (precondition(R, rescale=True).P for R in sides)
    assert worst_error(np.load("d.npy"), B.T @ A) < 1e-6


def test_update_with_one_side_wide_and_the_other_in_panels(precond):
    X, G = gaussian(150, 160), gaussian(150, 20, seed=1)
    np.savez("layer.npz", x=X, g=G)
    command = ["update", "layer.npz:x", "layer.npz:g", "-o", "d.npy", "--max-memory"]
    message = precond(*command, "1M", code=4).stderr
    assert "one matrix needs 2M" in message
    precond(*command, "1.72M")
    A, B = (leave_one_out(R, rescale=True) for R in (np.c_[X, np.ones(150)], G))
    assert worst_error(np.load("d.npy"), B.T @ A) < 1e-6


def test_a_sweep_of_many_values(precond):
    np.save("R.npy", gaussian(300000, 8))
    command = ["sweep", "R.npy", "--alpha", ",".join(map(str, range(1, 101)))]
    assert precond.peak_megabytes(*command, *LIMIT) < CEILING  # All the β take 240 MB.
    [bounded], [free] = precond.json(*command, *LIMIT), precond.json(*command)
    for ours, theirs in zip(bounded["sweep"], free["sweep"], strict=True):
        assert ours.pop("beta") == pytest.approx(theirs.pop("beta"), rel=1e-12)
        assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize("D", [4096, 700])
def test_explaining_a_failure(precond, D):
    np.save("R.npy", gaussian(8, D))
    np.save("P.npy", precondition(gaussian(8, D)).P * (1 + 1e-3 * gaussian(8, D, seed=1)))
    assert precond.peak_megabytes("verify", "R.npy", "P.npy", *LIMIT, code=1) < CEILING


def test_a_long_stack_of_hessians(precond):
    np.save("H.npy", np.broadcast_to(np.eye(60), (4000, 60, 60)))
    command = ["hessian", "--matrix", "H.npy", "--expect", "minimum", "--threads", 2]
    assert precond.peak_megabytes(*command, *LIMIT) < CEILING  # The stack takes 115 MB.


def test_a_gram_matrix_that_cannot_fit_is_refused_with_its_need(precond):
    np.save("R.npy", gaussian(700, 600))
    message = precond("precondition", "R.npy", "--max-memory", "2M", code=4).stderr
    needed = message.split(" need ")[1].split()[0]
    assert json.loads(precond("precondition", "R.npy", "--max-memory", needed, "--json").stdout)
