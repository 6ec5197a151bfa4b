"""The options for reading rows, alone and together, at every size of block and panel."""

import itertools
import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from precond_cli.cli import app
from precond_cli.jobs.runner import engine
from precond_cli.jobs.runner.plan import make_plan
from tests.truth import gaussian, leave_one_out, worst_error


def expected_P(R, mask, *, flatten, batch_size, append_ones, transpose, **method):
    R = R.mT if transpose else R
    R = np.concatenate([R, np.ones((*R.shape[:-1], 1))], axis=-1) if append_ones else R
    groups = R.reshape(1 if flatten else -1, *((-1,) if flatten else R.shape[-2:-1]), R.shape[-1])
    P, real = np.zeros(groups.shape), mask.reshape(groups.shape[:2])
    length = batch_size or groups.shape[1]
    for group, start in itertools.product(range(len(groups)), range(0, groups.shape[1], length)):
        rows = start + np.flatnonzero(real[group, start : start + length])
        if len(rows):
            P[group, rows] = leave_one_out(groups[group, rows], **method)
    return P.reshape(R.shape)


SWITCHES = ("flatten", "append_ones", "transpose", "rescale", "per_row_lambda")


@settings(max_examples=80)
@given(
    leading=st.sampled_from([(), (3,), (2, 2)]),
    N=st.integers(1, 14),
    D=st.integers(1, 14),
    batch_size=st.none() | st.integers(1, 16),
    switches=st.fixed_dictionaries(dict.fromkeys(SWITCHES, st.booleans())),
    masked=st.booleans(),
    portion=st.sampled_from([{}, {"per_block": 1}, {"per_block": 2}, {"panel_length": 3}]),
    suffix=st.sampled_from(["npz", "npz", "h5"]),
    eigs=st.booleans(),
)
def test_any_combination(
    device, tmp_path_factory, leading, N, D, batch_size, switches, masked, portion, suffix, eigs
):
    mask = gaussian(*leading, N, seed=1) > (-0.5 if masked else -99)
    R = np.where(mask[..., None], gaussian(*leading, N, D), np.nan)
    R = R.mT if switches["transpose"] else R
    options = [f"--{name.replace('_', '-')}" for name, is_on in switches.items() if is_on]
    options += ["--batch-size", str(batch_size)] * bool(batch_size) + [
        "--mask",
        "mask.npy",
    ] * masked
    common = ["-q", "--device", device]
    if "panel_length" in portion:
        portion = {**portion, "per_block": 1, "block_threads": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("rows"))
        patch.setattr(engine, "make_plan", lambda *a, **k: make_plan(*a, **k)._replace(**portion))
        np.save("R.npy", R)
        np.save("mask.npy", mask)
        for output in ("P.npy", f"out.{suffix}"):
            command = ["precondition", "R.npy", "-o", output, *["--eigs"] * eigs]
            assert app.run([*command, *options, *common]) == 0
        P = np.load("P.npy")
        expected = expected_P(R, mask, batch_size=batch_size, **switches)
        assert worst_error(P.mT if switches["transpose"] else P, expected) < 1e-7
        assert app.run(["verify", "R.npy", "P.npy", *options, *common]) == 0
        assert app.run(["verify", "R.npy", *options, *common]) == 0
        os.remove("mask.npy")
        for method in ("certified", "direct"):
            assert app.run(["verify", "R.npy", f"out.{suffix}", "--method", method, *common]) == 0


def test_through_the_command_with_the_mask_among_the_inputs(precond):
    R, mask = gaussian(3, 10, 4), (gaussian(3, 10, seed=1) > -0.5).astype(int)
    np.savez("run.npz", x=R, attention_mask=mask)
    options = ["--flatten", "--batch-size", 8, "--append-ones", "--mask", "run.npz:attention_mask"]
    records = precond.json("precondition", "run.npz", "-o", "out.npz", "--eigs", *options)
    counts = [int(mask.flat[start : start + 8].sum()) for start in range(0, 30, 8)]
    assert [(r["index"], r["rows"]) for r in records] == [([n], c) for n, c in enumerate(counts)]
    assert [len(record["eigenvalues"]) for record in records] == [min(c, 5) for c in counts]
    reading = {"flatten": True, "batch_size": 8, "append_ones": True, "transpose": False}
    assert worst_error(np.load("out.npz")["x/P"], expected_P(R, mask != 0, **reading)) < 1e-7
    assert "all 4 matrices" in precond("verify", "run.npz", "out.npz").stdout


def test_transposed_minibatches_through_pipes(precond):
    np.save("R.npy", gaussian(3, 4, 50))
    options = "--transpose --batch-size 8 --json"
    piped = f"cat R.npy | precond precondition - -o - {options} | precond verify R.npy - {options}"
    done = precond.shell(piped)
    assert [json.loads(line)["passed"] for line in done.stdout.splitlines()] == [True] * 21


@pytest.mark.parametrize(
    ("mask", "cause"), [(np.ones(4), "has shape (4,)"), ([0, 0, 0, 0, -1e9], "negative")]
)
def test_bad_masks(precond, mask, cause):
    np.save("R.npy", gaussian(5, 4))
    np.save("mask.npy", mask)
    assert cause in precond("precondition", "R.npy", "--mask", "mask.npy", code=2).stderr
