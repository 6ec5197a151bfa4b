"""`--max-memory` bounds the working set of every command."""

import json
import subprocess

import h5py
import numpy as np
import pytest

from precond_cli import precondition
from tests.truth import gaussian, worst_error

LIMIT = ["--max-memory", "32M"]
CEILING = 32 + 80  # Megabytes: the limit, and what the manual allows Python and its libraries.


@pytest.mark.parametrize("shape", [(400000, 64), (64, 400000)], ids=["tall", "wide"])
def test_a_matrix_larger_than_the_memory_limit(precond, device, shape):
    R = gaussian(*shape)
    R[5] *= 1e4
    np.save("R.npy", R)
    for command in (
        ["precondition", "R.npy", "--rescale", "-o", "P.h5"],
        ["verify", "R.npy", "P.h5"],
    ):
        peak = precond.peak_megabytes(*command, *LIMIT, "--device", device)
        assert device != "cpu" or peak < 180  # R and P alone take 205 MB.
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


def test_a_gram_matrix_that_cannot_fit_is_refused_with_its_need(precond):
    np.save("R.npy", gaussian(700, 600))
    message = precond("precondition", "R.npy", "--max-memory", "2M", code=4).stderr
    needed = message.split(" need ")[1].split()[0]
    assert json.loads(precond("precondition", "R.npy", "--max-memory", needed, "--json").stdout)
