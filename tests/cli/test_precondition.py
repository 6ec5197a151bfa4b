import json
import os
import pty
import subprocess

import h5py
import numpy as np
import pytest

from tests.truth import DUMPS, KALDI_CASES, flags, gaussian, kaldi_cases, leave_one_out, worst_error


def test_every_kaldi_case_through_the_command(precond, device):
    by_options = {}
    for name, (_, P, options) in kaldi_cases().items():
        by_options.setdefault(tuple(flags(**options)), {})[name] = P
    for options, cases in by_options.items():
        inputs = [f"{KALDI_CASES}:/{name}/R" for name in cases]
        precond("precondition", *inputs, *options, "-fo", "out.h5", "--device", device)
        with h5py.File("out.h5") as out:
            for name, P in cases.items():
                assert worst_error(out[f"{name}/R/P"], P) < 1e-5


def test_a_stack_streams_into_every_field(precond, device):
    R = gaussian(5, 120, 30, 70)
    np.save("R.npy", R)
    options = ["--alpha", 4, "--rescale", "--eigs", "--max-memory", "16M", "--device", device]
    records = precond.json(
        "precondition", "R.npy", "-o", "out.h5", "--diagnostics", "d.npz", *options
    )
    assert [record["index"] for record in records] == [list(at) for at in np.ndindex(5, 120)]
    with h5py.File("out.h5") as out, np.load("d.npz") as diagnostics:
        assert (out.attrs["format_version"], out.attrs["alpha"], out.attrs["rescale"]) == (
            1,
            4,
            True,
        )
        assert out["P"].dtype == np.float32
        assert "P" not in diagnostics
        for name in ("gamma", "beta", "lambda", "scale", "eigenvalues"):
            assert (out[name][()] == diagnostics[name]).all()
        for at in ((0, 0), (2, 77), (4, 119)):
            record, beta = records[at[0] * 120 + at[1]], out["beta"][at]
            assert worst_error(out["P"][at], leave_one_out(R[at], 4, rescale=True)) < 1e-7
            assert record["lambda"] == pytest.approx(4 * (R[at].astype(float) ** 2).mean())
            assert list(record["beta"].values()) == pytest.approx(np.quantile(beta, [0, 0.5, 1]))
            assert record["eigenvalues"] == out["eigenvalues"][at].tolist()
            assert record["condition"] == record["eigenvalues"][0] / record["eigenvalues"][-1]
            assert (record["rows"], record["cols"], record["scale"]) == (30, 70, out["scale"][at])
            assert record["device"].startswith(device)


@pytest.mark.parametrize(("stored", "written"), [("f8", "f8"), ("f2", "f4"), ("i8", "f4")])
def test_the_type_of_P(precond, stored, written):
    R = (gaussian(9, 4) * 100).astype(stored)
    np.save("R.npy", R)
    precond("precondition", "R.npy", "-o", "P.npy")
    assert np.load("P.npy").dtype == written
    assert worst_error(np.load("P.npy"), leave_one_out(R)) < (1e-13 if written == "f8" else 1e-7)


def test_the_report(precond):
    lines = precond("precondition", DUMPS[0], "--eigs").stdout
    for part in ("128 rows × 768 columns", "3.559 (α = 0.1)", "row 0 (2983)", "6053", "█", "86.0%"):
        assert part in lines
    assert precond("precondition", DUMPS[0], "-q").stdout == ""
    assert os.listdir() == []


def test_many_matrices_get_a_summary(precond):
    np.savez("R.npz", **{f"layer{n}": np.zeros((40, 6, 3)) for n in range(60)})
    done = precond("precondition", "R.npz")
    assert "60 arrays, 2,400 matrices" in done.stdout
    assert len(done.stdout.splitlines()) == 63
    assert done.stderr.splitlines()[3:] == ["precond: warning: and 2,397 more like these"]


def test_warnings_reach_stderr_and_json(precond):
    padded = gaussian(9, 4) * (np.arange(9) < 7)[:, None]
    np.savez("R.npz", one=gaussian(1, 4), tiny=gaussian(5, 4) * 1e-15, padded=padded)
    done = precond("precondition", "R.npz", "--json")
    records = [json.loads(line) for line in done.stdout.splitlines()]
    for record, words in zip(records, ("P is R", "floor", "only zeros in rows 7, 8"), strict=True):
        assert words in record["warnings"][0]
        assert f"R.npz:{record['name']}: {record['warnings'][0]}" in done.stderr


def test_names_stay_text_on_a_terminal(precond):
    np.savez("R.npz", **{"[bold]a\x1b[2J": gaussian(5, 3), "b": gaussian(5, 3)})
    leader, follower = pty.openpty()
    job = precond.start("precondition", "R.npz", stdout=follower, stderr=subprocess.DEVNULL)
    assert job.wait() == 0
    shown = os.read(leader, 1 << 16).decode()
    assert r"[bold]a\x1b[2J" in shown
    assert "\x1b[2J" not in shown


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nan.npy"], "nan.npy: NaN at row 3, column 2 of matrix [700]"),
        (["nan.npy", "--flatten", "--batch-size", "7"], "NaN at row 3, column 2 of matrix [700]"),
        (["nan.npy", "--transpose"], "NaN at column 2, row 3 of matrix [700]"),
        (["bad.npz:empty"], "empty"),
        (["bad.npz:vector"], "1-D"),
        (["bad.npz:complex"], "complex"),
        (["bad.npz:text"], "the array is"),
        (["bad.npz:absent"], "empty, vector, complex, text"),
        (["cut.npy"], "truncated"),
        (["nowhere.npy"], "nowhere.npy: no such file"),
        (["R.npy", "--alpha", "0"], "--alpha must be positive and finite"),
        (["R.npy", "--alpha", "nan"], "--alpha must be positive and finite"),
        (["R.npy", "--lambda", "inf"], "--lambda must be positive and finite"),
        (["R.npy", "--alpha", "1", "--lambda", "1"], "cannot both"),
        (["R.npy", "--alpha", "much"], "--alpha"),
        (["R.npy", "--max-memory", "lots"], "--max-memory"),
        (["R.npy", "--batch-size", "9" * 30], "--batch-size"),
        (["bad.npz:square", "--mask", "bad.npz:square"], "the mask is the only array"),
        (["R.npy", "--threads", "0"], "--threads"),
        (["R.npy", "--bogus"], "--bogus"),
        (["R.npy", "nan.npy"], "cannot share one output"),
        ([], "no input"),
    ],
)
def test_bad_input(precond, arguments, cause):
    R = gaussian(900, 30, 20)
    np.save("R.npy", R[0])
    R[700, 3, 2] = np.nan
    np.save("nan.npy", R)
    bad = {"empty": R[0, :0], "vector": R[0, 0], "complex": R[0] * 1j, "text": [["a"]]}
    np.savez("bad.npz", **bad, square=np.ones((3, 3)))
    (precond.folder / "cut.npy").write_bytes((precond.folder / "R.npy").read_bytes()[:-9])
    before = sorted(os.listdir())
    done = precond("precondition", *arguments, "-o", "P.h5", code=2)
    first, *hints = done.stderr.splitlines()
    assert first.startswith("precond: error: ")
    assert cause in first
    assert all(line.startswith("  ") for line in hints)
    assert sorted(os.listdir()) == before


def test_closed_streams(precond):
    np.save("R.npy", gaussian(5, 3))
    assert precond.shell("precond precondition R.npy -o P.npy <&- >&- 2>&-").returncode == 0
    assert worst_error(np.load("P.npy"), leave_one_out(gaussian(5, 3))) < 1e-7
    assert precond.shell("precond precondition R.npy -o - >&-").returncode == 2
    reader, writer = os.pipe()
    os.close(reader)
    assert precond.start("--help", stdout=writer).wait() == 141


def test_breakdown_is_exit_3(precond):
    np.save("R.npy", gaussian(2, 5)[[0, 1] * 4])
    assert (
        "row 0" in precond("precondition", "R.npy", "--lambda", 1e-30, "-o", "P.npy", code=3).stderr
    )
    assert os.listdir() == ["R.npy"]


def test_nothing_is_overwritten_unasked(precond):
    np.save("R.npy", gaussian(5, 3))
    np.save("mask.npy", np.ones(5))
    (precond.folder / "P.npy").write_text("precious")
    assert "--force" in precond("precondition", "R.npy", "-o", "P.npy", code=2).stderr
    assert (precond.folder / "P.npy").read_text() == "precious"
    for target in ("./R.npy", "mask.npy"):
        precond("precondition", "R.npy", "--mask", "mask.npy", "-fo", target, code=2)
    with h5py.File("data.h5", "w") as data, h5py.File("link.h5", "w") as link:
        data["R"], link["R"] = gaussian(5, 3), h5py.ExternalLink("data.h5", "R")
    assert "overwrite" in precond("precondition", "link.h5", "-fo", "data.h5", code=2).stderr
    precond("precondition", "R.npy", "-fo", "P.npy")
    assert np.load("P.npy").shape == (5, 3)
