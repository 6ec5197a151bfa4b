"""Tensors through the Python functions, and dumps through the commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import precond_cli
from precond_cli.torch import record
from tests.formats.forms import read_one
from tests.truth import ROOT, gaussian, leave_one_out, worst_error


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_tensor_gives_tensors(device, dtype):
    R = torch.tensor(gaussian(5, 12), dtype=dtype, device=device, requires_grad=True).T
    mask = torch.arange(12, device=device) < 10
    result = precond_cli.precondition(R, 4, True, mask=mask)
    truth = leave_one_out(R.detach().double().cpu()[:10].numpy(), 4, rescale=True)
    assert worst_error(result.P[:10].cpu().numpy(), truth) < 1e-6
    assert precond_cli.verify(R, result)
    assert precond_cli.verify(R, result.P.to(dtype), 4, True, mask=mask)
    others = precond_cli.update(R, 2 * R, mask=mask).delta, precond_cli.sweep(R, [1, 4]).condition
    assert {t.device for t in (result.P, result.beta, result.lam, *others)} == {R.device}


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_a_tensor_on_a_gpu_that_is_not_current():
    R = gaussian(12, 5)
    with torch.cuda.device(0):
        P = precond_cli.precondition(torch.tensor(R, device="cuda:1")).P
        assert torch.cuda.current_device() == 0
    assert P.device == torch.device("cuda:1")
    assert worst_error(P.cpu().numpy(), leave_one_out(R)) < 1e-6


@pytest.mark.parametrize("R", [torch.eye(3).to_sparse(), torch.eye(3) * 1j, torch.ones(3)])
def test_other_tensors_are_refused(R):
    with pytest.raises(precond_cli.InputError):
        precond_cli.precondition(R)


@pytest.mark.parametrize("path", ["d.h5", "d.npz"])
def test_a_dump_keeps_its_axes_and_is_read_as_it_is(precond, path):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.rand(2, 5, 3)
    x[1, 3, 0] = 50
    with record(model, Path(path), layers="0") as dump:
        dump["tokens"], dump["mask"] = [list("abcde"), list("fghéj")], torch.ones(2, 5, dtype=bool)
        model(x).sum().backward()
    assert not model[0]._forward_hooks
    np.testing.assert_array_equal(read_one(f"{path}:0.input"), x)
    options = "--labels", f"{path}:tokens", "--mask", f"{path}:mask", "--sort", "beta"
    worst, _ = precond.json("precondition", path, *options, "-o", "P.h5")
    assert worst["rows"] == 10
    assert worst["largest_beta"][0].items() >= {"index": [1, 3], "label": "é"}.items()
    precond("verify", path, "P.h5")


def test_record_writes_all_or_nothing(precond):
    model = nn.Linear(2, 2)
    with pytest.raises(precond_cli.InputError, match="got a gradient"), record(model, "d.h5"):
        model(torch.ones(2))
    assert os.listdir() == []
    Path("d.h5").write_text("precious")
    with pytest.raises(precond_cli.InputError, match="already exists") as caught:
        record(model, "d.h5").__enter__()
    assert caught.value.hint == "pass force to replace it"


def test_the_examples_of_the_docs_run(precond):
    for code in re.findall(r"```py\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.S):
        subprocess.run([sys.executable, "-c", code], env=precond.env, check=True)
