"""The choice of device and the fallback. The GPU here is a fake that computes on the CPU."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from precond_cli.backends.cpu import CPU, Cpu
from precond_cli.cli import app
from precond_cli.devices import choice, opening
from precond_cli.errors import GpuError
from tests.truth import gaussian, leave_one_out, worst_error

LARGE = 1e13


class FakeGpu(Cpu):
    name = "cuda:0"
    is_host = False

    def __init__(self, flops=1e13, blocks_before_failing=10**9):
        super().__init__()
        self.rate, self.blocks_left = flops, blocks_before_failing

    def flops(self, is_single):
        return self.rate * (32 if is_single else 1)

    def scale_rows(self, *arguments):
        self.blocks_left -= 1
        if self.blocks_left < 0:
            raise GpuError("cuda:0 failed: out of memory")
        return super().scale_rows(*arguments)


@pytest.fixture
def install(monkeypatch):
    def install(gpu):
        monkeypatch.setattr(opening, "_driver", lambda: True)
        monkeypatch.setattr(choice, "open_gpu", lambda index: gpu)
        return gpu

    return install


def test_auto_weighs_the_work_against_the_start(install):
    gpu = install(FakeGpu())
    assert choice.Devices("auto", 4, print).pick(1e9) is CPU
    assert choice.Devices("auto", 4, print).pick(LARGE) is gpu
    assert choice.Devices("auto", 4, print).pick(1e9, times=1e4) is gpu
    assert choice.Devices("auto", 4, print).pick(LARGE, stored_bytes=LARGE) is CPU
    assert choice.Devices("auto", 4, print).pick(1e5, times=1e8) is CPU
    assert choice.Devices("cpu", 4, print).pick(LARGE) is CPU
    assert choice.Devices("cuda", 4, print).pick(1) is gpu


def test_a_long_stream_moves_to_the_gpu(install):
    gpu, devices = install(FakeGpu()), choice.Devices("auto", 4, print)
    picks = [devices.pick(1e10) for _ in range(100)]
    assert (picks[0], picks[-1]) == (CPU, gpu)


def test_auto_passes_over_a_gpu_with_slow_float64(install):
    install(FakeGpu(flops=1e11))
    assert choice.Devices("auto", 16, print).pick(LARGE) is CPU
    assert choice.Devices("auto", 16, print).pick(LARGE, is_single=True) is not CPU


def test_auto_counts_the_gpus_own_time(install):
    install(FakeGpu(flops=1e11))
    assert choice.Devices("auto", 4, print).pick(LARGE, stored_bytes=LARGE / 25) is CPU


def test_auto_says_once_why_the_gpu_is_unusable(monkeypatch):
    monkeypatch.setattr(opening, "_driver", lambda: True)
    monkeypatch.setattr(opening, "find_spec", lambda name: None)
    warnings = []
    devices = choice.Devices("auto", 4, warnings.append)
    monkeypatch.setattr(opening, "_open_gpu", opening._open_gpu.__wrapped__)
    assert [devices.pick(LARGE), devices.pick(LARGE)] == [CPU, CPU]
    assert [notice.text for notice in warnings] == ["using the CPU: CuPy is not installed"]


@pytest.mark.parametrize("shape", [(400, 60, 100), (30000, 30)], ids=["stack", "panels"])
def test_a_gpu_that_fails_midway(install, monkeypatch, tmp_path, capsys, shape):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(choice, "GPU_START_SECONDS", 0)
    monkeypatch.setattr(choice, "CPU_FLOPS_PER_THREAD", 1)
    R = gaussian(*shape)
    np.save("R.npy", R)
    command = ["precondition", "R.npy", "-o", "P.npz", "--max-memory", "8M", "--json"]
    install(FakeGpu(blocks_before_failing=2))
    with pytest.raises(GpuError):
        app.run([*command, "--device", "cuda"])
    assert os.listdir() == ["R.npy"]
    install(FakeGpu(blocks_before_failing=2))
    assert app.run(command) == 0
    printed = capsys.readouterr()
    assert printed.err == "precond: warning: using the CPU: cuda:0 failed: out of memory\n"
    assert json.loads(printed.out.splitlines()[-1])["device"] == "cpu"
    P = np.load("P.npz")["P"].reshape(-1, *shape[-2:])
    for i in (0, -1):
        expected = leave_one_out(R.reshape(P.shape)[i], rows=[0, shape[-2] - 1])
        assert worst_error(P[i, [0, -1]], expected) < 1e-7


def test_a_gpu_too_small_for_the_gram_matrix(install, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(choice, "CPU_FLOPS_PER_THREAD", 1)
    install(FakeGpu()).usable_memory = lambda limit: 1000
    np.save("R.npy", gaussian(50, 40))
    assert app.run(["precondition", "R.npy"]) == 0
    assert "using the CPU: the 40×40 Gram matrix" in capsys.readouterr().err


def test_cuda_never_falls_back(precond):
    np.save("R.npy", gaussian(5, 3))
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    done = precond("precondition", "R.npy", "-o", "P.npy", "--device", "cuda", code=4, env=hidden)
    assert done.stderr.startswith("precond: error: ")
    precond("precondition", "R.npy", "--device", "cuda:99", code=4)
    assert "--device must be" in precond("precondition", "R.npy", "--device", "tpu", code=2).stderr
    assert os.listdir() == ["R.npy"]


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["precondition", "R.npy", "-o", "P.npy"], {"cupy", "h5py", "rich", "mpmath"}),
        (["--help"], {"numpy"}),
        (["precondition", "--help"], {"numpy"}),
    ],
)
def test_small_jobs_import_little(precond, arguments, unwanted):
    np.save("R.npy", gaussian(128, 300))
    command = [sys.executable, "-X", "importtime", "-m", "precond_cli", *arguments]
    done = subprocess.run(command, env=precond.env, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & unwanted


@pytest.mark.gpu
def test_a_home_that_cannot_be_written(precond):
    np.save("R.npy", gaussian(20, 10))
    precond.env.pop("CUPY_CACHE_DIR", None)
    env = {"HOME": str(precond.folder / "R.npy" / "home"), "CUDA_VISIBLE_DEVICES": "0"}
    [record] = precond.json("precondition", "R.npy", "--device", "cuda:0", env=env)
    assert record["device"] == "cuda:0"


@pytest.mark.gpu
def test_a_real_gpu_out_of_memory(precond):
    np.save("R.npy", gaussian(48, 512, 2000))
    command = ["precondition", "R.npy", "-o", "P.npy", "--threads", "1"]
    env = {"CUPY_GPU_MEMORY_LIMIT": "20000000"}
    assert "Out of memory" in precond(*command, "--device", "cuda", env=env, code=4).stderr
    assert "using the CPU: cuda:0 failed" in precond(*command, env=env).stderr
    precond("verify", "R.npy", "P.npy", "--device", "cpu")
