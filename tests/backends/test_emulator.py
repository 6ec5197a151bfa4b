"""Mistakes planted in kernels.cu are caught, by the tests of the kernels and on opening a GPU."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from precond_cli.backends.cuda import kernels
from precond_cli.cli import app
from precond_cli.devices import choice, opening
from precond_cli.errors import GpuError
from tests.backends import test_kernels
from tests.truth import ROOT, gaussian, leave_one_out, worst_error

NO_BARRIER_IN_THE_LEAF = "__syncthreads();\n      const T reciprocal", "const T reciprocal"
WRONG_INDEX_IN_THE_SUMS = "r = R[j], y = Y[j];", "r = R[j], y = Y[n * cols];"


@pytest.fixture
def plant(stand_in, monkeypatch):
    """Change one place in the source. Gives the GPU that was opened before the change."""
    from precond_cli.backends.cuda import gpu

    def plant(right, wrong):
        opened, source = opening.open_gpu(0), kernels.source()
        assert source.count(right) == 1
        monkeypatch.setattr(kernels, "source", lambda: source.replace(right, wrong))
        monkeypatch.setattr(gpu, "_kernel", cache(gpu._kernel.__wrapped__))
        monkeypatch.setattr(opening, "_open_gpu", opening._open_gpu.__wrapped__)
        return opened

    return plant


def the_leaf(gpu):
    test_kernels.test_the_leaf(gpu, n=16)


def the_row_passes(gpu):
    test_kernels.test_the_row_passes(gpu, cols=513)


@pytest.mark.parametrize(
    ("right", "wrong", "check"),
    [
        (*NO_BARRIER_IN_THE_LEAF, the_leaf),
        ("if (lanes > 32) __syncthreads();", "", the_row_passes),
        ("lines[step % 2]", "lines[0]", the_leaf),  # One buffer would need a second barrier.
        (*WRONG_INDEX_IN_THE_SUMS, the_row_passes),
    ],
    ids=["barrier of the leaf", "barrier of the sums", "one buffer", "index"],
)
def test_a_mistake_gives_wrong_values(plant, right, wrong, check):
    check(opening.open_gpu(0))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check(plant(right, wrong))


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("dots[s * rows + n] = sum", "dots[s * rows + n + 1] = sum", "a write outside"),
        ("if (first + 4 > size) {", "if (first >= size) {", "a read outside"),
        ("of_warp[s][warp] = sums", "of_warp[s][warp + 32] = sums", "a write outside"),
        ("(const Quad<In>*)(in + first)", "(const Quad<In>*)(in + first + 1)", "misaligned"),
        ("T sums[3] = {0, 0, 0};", "T sums[3] = {}; if (lane == 5) return;", "not all of the warp"),
    ],
    ids=["write", "read", "shared memory", "alignment", "shuffle"],
)
def test_a_mistake_stops_the_launch(plant, right, wrong, fault):
    with pytest.raises(GpuError, match=fault):
        the_row_passes(plant(right, wrong))


@pytest.mark.parametrize("mistake", [NO_BARRIER_IN_THE_LEAF, WRONG_INDEX_IN_THE_SUMS])
def test_a_gpu_that_computes_wrongly_is_not_used(plant, monkeypatch, tmp_path, capsys, mistake):
    plant(*mistake)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(choice, "CPU_FLOPS_PER_THREAD", 1)  # So that auto wants the GPU.
    np.save("R.npy", R := gaussian(50, 40))
    command = ["precondition", "R.npy", "-o", "P.npy", "--json"]
    with pytest.raises(GpuError, match="cuda:0 disagrees with the CPU") as caught:
        app.run([*command, "--device", "cuda"])
    assert caught.value.exit_code == 4
    assert not Path("P.npy").exists()

    assert app.run(command) == 0
    printed = capsys.readouterr()
    assert printed.err.startswith("precond: warning: using the CPU: cuda:0 disagrees with the CPU")
    assert json.loads(printed.out)["device"] == "cpu"
    assert worst_error(np.load("P.npy"), leave_one_out(R)) < 1e-7


def test_a_wrong_kernel_is_exit_4_under_the_stand_in(stand_in, precond):
    """The command runs from a copy of the package, since Python looks in its own folder first."""
    shutil.copytree(ROOT / "precond_cli", "precond_cli")
    source = Path("precond_cli/backends/cuda/kernels.cu")
    source.write_text(source.read_text().replace(*NO_BARRIER_IN_THE_LEAF))
    np.save("R.npy", gaussian(5, 3))
    done = precond("precondition", "R.npy", "--device", "cuda", code=4, env={})
    assert "cuda:0 disagrees with the CPU: its P for a 11×37 test matrix" in done.stderr


def test_the_readmes_example_under_the_stand_in(stand_in, precond):
    sample = ROOT / "sample_data/distilgpt2_block3_residual.npy"
    assert np.load(sample).size <= stand_in._kernels.MOST_VALUES_EMULATED  # No twin is used.
    options = "--alpha", 4, "--rescale"
    done = precond("precondition", sample, *options, "--eigs", "-o", "P.npy", "--device", "cuda")
    printed = done.stdout.replace("cuda:0", "cpu").splitlines()
    assert "cuda:0" in done.stdout
    assert "\n".join(printed[1:]) in (ROOT / "README.md").read_text(encoding="utf-8")
    precond("verify", sample, "P.npy", *options, "--rtol", 1e-7, "--device", "cpu")
