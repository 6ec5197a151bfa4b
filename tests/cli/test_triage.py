"""Many layers at a glance: `info`, the table, outliers, labels, axes and masks."""

import csv
import os
import pty
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.formats.forms import read_one
from tests.truth import ROOT, gaussian, leave_one_out, solve_in_row_span, worst_error

IDS = np.arange(100, 112).reshape(2, 6)
REAL = np.array([[1] * 6, [1] * 4 + [0] * 2])


def layers(count=12):
    """The outlier at [1, 2] is largest in the last layer but one."""
    arrays = {}
    for n in range(count):
        X = gaussian(2, 6, 3, seed=n)
        X[1, 2] = 30 if n == count - 2 else 5
        arrays |= {f"step{n}.input": X, f"step{n}.grad": gaussian(2, 6, 2, seed=n + 100)}
    return arrays


@pytest.fixture(autouse=True)
def dump(precond):
    np.savez("d.npz", input_ids=IDS, attention_mask=REAL, **layers())


def table(precond, *arguments, **options):
    return list(csv.DictReader(precond(*arguments, "--csv", **options).stdout.splitlines()))


def betas(R, alpha=0.1):
    R = R.astype(float)
    K = alpha * (R**2).mean() * (len(R) - 1) * np.eye(R.shape[1]) + R.T @ R
    return 1 / (1 - np.einsum("nd,dn->n", R, np.linalg.solve(K, R.T)))


def test_info(precond):
    precond("precondition", "d.npz:step1.*", "--alpha", 4, "-o", "P.h5")
    with h5py.File("odd.h5", "w") as file:
        file["words"], file["complex"] = ["a", "b"], np.ones((2, 3), complex)
        file.create_dataset("unwritten", (4, 5), "f4")
    done = precond.json("info", "missing.npy", "d.npz", "odd.h5", "P.h5", code=2)
    found = {each["name"]: each for each in done}
    assert (
        found["step3.grad"].items()
        >= {"input": "d.npz", "shape": [2, 6, 2], "dtype": "float32"}.items()
    )
    assert found["input_ids"]["skipped"] == "integers beside floats"
    assert (found["/complex"]["shape"], found["/words"]["dtype"]) == ([2, 3], "text")
    assert "never written" in found["/unwritten"]["refused"]
    assert found["/step1.input/P"]["settings"]["alpha"] == 4
    assert "alpha" in precond("info", "P.h5").stdout


def test_sorting_and_csv(precond):
    rows = table(precond, "precondition", "d.npz", "--flatten", "--sort", "beta")
    truth = {name: betas(X.reshape(12, -1)).max() for name, X in layers().items()}
    assert [row["name"] for row in rows] == sorted(truth, key=truth.get, reverse=True)
    assert {row["name"]: float(row["beta_max"]) for row in rows} == pytest.approx(truth)
    assert (rows[0]["input"], rows[0]["outlier_index"]) == ("d.npz", "[1, 2]")
    by_name = precond.json("precondition", "d.npz:*.input", "--sort", "name", "--top", 3)
    assert [each["name"] for each in by_name[::2]] == ["step0.input", "step1.input", "step2.input"]
    rows = table(precond, "precondition", "d.npz", "--sort", "condition", "--top", 1)
    assert [row["name"] for row in rows] == ["step10.input"]
    assert "by name, error" in precond("verify", "d.npz", "--sort", "beta", code=2).stderr


def test_names_in_csv_stay_text(precond):
    np.savez("a.npz", **dict.fromkeys(["=1+1", "@a", 'b,"c"\x1b'], np.eye(2)))
    names = [row["name"] for row in table(precond, "precondition", "a.npz")]
    assert names == ["'=1+1", "'@a", 'b,"c"\\x1b']


def test_a_terminal_keeps_the_worst_lines(precond):
    np.savez("d.npz", **layers(80))
    terminal, stdout = pty.openpty()
    precond.env |= {"NO_COLOR": "1", "COLUMNS": "150", "TERM": "xterm"}
    process, shown = precond.start("precondition", "d.npz", "--flatten", stdout=stdout), b""
    os.close(stdout)
    with suppress(OSError):
        while more := os.read(terminal, 1 << 16):
            shown += more
    assert process.wait() == 0
    lines = [line for line in shown.decode().splitlines() if line.lstrip().startswith("step")]
    assert (len(lines), lines[0].split()[0]) == (50, "step78.input")
    assert "--top 160 or --csv" in shown.decode()


def test_outliers_and_labels(precond, device):
    words = np.array([f"w{n}" for n in IDS.ravel()]).reshape(IDS.shape)
    Path("words.txt").write_text("\ufeff" + "\r\n".join(words.ravel()) + "\r\n\r\n")
    Path("words.csv").write_text("n,word\n" + "".join(f"0.5,{w}\n" for w in words.ravel()))
    np.save("words.npy", words)
    with h5py.File("words.h5", "w") as file:
        file["words"] = words.astype(object)
    truth = np.zeros(IDS.shape)
    truth[REAL > 0] = betas(layers()["step10.input"][REAL > 0])
    order = np.argsort(-truth.ravel())[:10].tolist()
    options = f"--flatten --mask d.npz:attention_mask --outliers 20 --device {device}".split()
    sources = ["words.txt", "words.csv:word", "words.npy", "words.h5"] * (device == "cpu")
    for source in ["d.npz:input_ids", *sources]:
        [found] = precond.json("precondition", "d.npz:step10.input", *options, "--labels", source)
        labels = (IDS if "ids" in source else words).ravel()
        assert found["largest_beta"] == [
            {
                "row": n,
                "index": [n // 6, n % 6],
                "beta": pytest.approx(truth.flat[n]),
                "label": labels[n],
            }
            for n in order
        ]


def test_outliers_of_a_stack_in_minibatches(precond):
    found = precond.json("precondition", "d.npz:step10.input", "--batch-size", 4, "--outliers", 1)
    assert [len(each["largest_beta"]) for each in found] == [1] * 4
    assert found[2]["largest_beta"][0].items() >= {"row": 2, "index": [1, 2]}.items()
    assert found[3]["largest_beta"][0]["index"] in ([1, 4], [1, 5])
    card = precond("precondition", "d.npz:step10.input", "--labels", "d.npz:input_ids").stdout
    assert "largest β    [1, 2] 108" in card
    Path("few.txt").write_text("a\nb\n")
    assert "do not fit" in precond("precondition", "d.npz", "--labels", "few.txt", code=2).stderr


def test_integers_beside_floats_are_skipped(precond):
    done = precond("precondition", "d.npz", "--mask", "d.npz:attention_mask", "-o", "P.h5")
    assert "skipped input_ids (integers beside floats)\n" in done.stderr
    assert len(table(precond, "verify", "d.npz", "P.h5")) == 24
    precond("precondition", "d.npz:*", "-o", "all.h5")
    assert len(table(precond, "verify", "d.npz", "all.h5")) == 26
    np.savez("whole.npz", a=IDS, b=REAL)
    assert len(table(precond, "precondition", "whole.npz")) == 2


def test_a_mask_names_the_arrays_that_it_does_not_fit(precond):
    np.savez("d.npz", mask=REAL, **layers(2), **{"the pooler": np.eye(2), "head": np.eye(2)})
    command = "precond precondition d.npz --mask d.npz:mask -o P.h5"
    error, hint = precond.shell(command).stderr.splitlines()
    assert "fits 4 of 6 arrays, but not the rows of the pooler (2,), head (2,)" in error
    advice = hint.partition("with ")[2].partition(", or")[0]
    assert precond.shell(f"{command} {advice}").returncode == 0
    precond("verify", "d.npz", "P.h5")
    np.savez("d.npz", mask=REAL, **layers(2), **{"head.input": np.eye(2), "head.grad": np.eye(2)})
    command = "update", "d.npz:*.input", "d.npz:*.grad", "--mask", "d.npz:mask"
    assert "with --exclude 'head.*', or" in precond(*command, code=2).stderr
    precond(*command, "--exclude", "head.*")


@pytest.mark.parametrize("mask", [REAL == 0, np.where(REAL, 0, -np.inf)])
def test_a_padding_mask(precond, mask):
    np.save("pad.npy", mask)
    precond(
        "precondition", "d.npz:step0.input", "--flatten", "--padding-mask", "pad.npy", "-o", "P.h5"
    )
    P, R = read_one("P.h5:*/P"), layers()["step0.input"]
    assert worst_error(P[REAL > 0], leave_one_out(R[REAL > 0])) < 1e-6
    assert not P[REAL == 0].any()
    precond("verify", "d.npz:step0.input", "P.h5")


@pytest.mark.parametrize(
    ("shape", "axis", "batch", "memory"),
    [
        ((3, 4, 5, 2), 1, None, "1G"),
        ((3, 4, 5, 2), 0, 7, "1G"),
        ((3, 4, 5, 2), -1, 7, "1G"),
        ((2, 3, 4, 5, 2), 1, 11, "1G"),
        ((7, 6, 50, 40), 1, None, "1M"),
        ((2, 9000, 3, 2), 1, None, "1M"),
    ],
)
def test_a_feature_axis(precond, shape, axis, batch, memory):
    np.save("R.npy", R := gaussian(*shape))
    options = f"--feature-axis {axis} --max-memory {memory}" + f" --batch-size {batch}" * bool(
        batch
    )
    piped = f"cat R.npy | precond precondition - {options} -o - | cat > P.npy"
    done = precond.shell(
        f"{piped} && precond precondition R.npy {options} -o P.h5 && precond verify R.npy P.h5"
    )
    assert done.returncode == 0, done.stderr
    assert read_one("P.h5:gamma", min_dims=1).shape == np.moveaxis(R, axis, -1).shape[:-1]
    np.testing.assert_array_equal(np.load("P.npy"), read_one("P.h5:P"))
    R, P = (np.moveaxis(a, axis, -1).reshape(-1, shape[axis]) for a in (R, np.load("P.npy")))
    if shape[axis] > 1000:
        assert worst_error(P, solve_in_row_span(R, 0.1)) < 1e-6
        return
    for start in range(0, len(R), size := batch or len(R)):
        part = R[start : start + size]
        rows = [0, len(part) // 2, len(part) - 1]
        assert worst_error(P[start:][rows], leave_one_out(part, rows=rows)) < 1e-6


def test_folders_of_dumps(precond):
    os.mkdir("dumps")
    for stem in "abc":
        np.savez(f"dumps/{stem}.npz", **layers(2))
    assert len(table(precond, "update", "dumps:*.input", "dumps:*.grad", "--sort", "angle")) == 6
    swept = table(precond, "sweep", "dumps", "--alpha", "0.1,4", "--flatten", "--sort", "beta")
    assert len(swept) == 12
    assert float(swept[0]["beta@4.0"]) == pytest.approx(
        betas(layers(2)["step0.input"].reshape(12, 3), 4).max()
    )
    precond("precondition", "dumps", "--out-dir", "results")
    os.remove("results/b.h5")
    with h5py.File("results/c.h5", "r+") as file:
        file["step1.grad/P"][0, 3] *= 2
    assert "goes with dumps/b.npz" in precond("verify", "dumps", "results", code=2).stderr
    rows = table(precond, "verify", "dumps", "results", "--keep-going", "--sort", "error", code=2)
    assert [row["result"] for row in rows] == ["FAIL"] + ["PASS"] * 7
    assert (rows[0]["input"], rows[0]["worst_index"]) == ("dumps/c.npz", "[0, 3]")
    for shard, code in enumerate([0, 2, 1, 0]):
        precond("verify", "dumps", "results", "--shard", f"{shard}/4", code=code)


def test_a_recorded_dump_is_its_own_pair(precond):
    os.mkdir("dumps")
    dump = shutil.copy(ROOT / "sample_data/minilm.h5", "dumps")
    precond("update", f"{dump}:*.input", f"{dump}:*.grad", "-o", "paired.npz")
    precond("update", "dumps", "--out-dir", "alone", "--format", "npz")
    paired, alone = np.load("paired.npz"), np.load("alone/minilm.npz")
    deltas = [name for name in paired if name.endswith("delta")]
    assert len(deltas) == 6
    assert all((alone[name] == paired[name]).all() for name in deltas)
    layer = "layer.2.attention.output.dense"
    precond("update", f"{dump}:{layer}", "-o", "one.npy")
    np.testing.assert_allclose(np.load("one.npy"), paired[f"{layer}/delta"], rtol=1e-6)
    assert "GRADIENTS is missing" in precond("update", "d.npz", code=2).stderr
    assert "read twice" in precond("update", "-", code=2, input="").stderr


@pytest.mark.parametrize("address", ["d.npz", "d.npz:step10.input"])
def test_the_plot_names_the_outlier_and_changes_no_output(precond, address):
    precond(
        "precondition", address, "--labels", "d.npz:input_ids", "--plot", "a.svg", "-o", "P.npz"
    )
    assert "[1, 2] 108" in Path("a.svg").read_text()
    assert not any("eigenvalues" in name for name in np.load("P.npz"))


def test_shell_completion(precond):
    def completions(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(len(line.split(" ")) - 1)}
        return precond(env={"_PRECOND_COMPLETE": "complete_bash", **words}).stdout.split()

    assert completions("precond pre") == ["precondition"]
    assert completions("precond verify --ke") == ["--keep-going"]
    assert completions("precond verify --sort e") == ["error"]
    assert completions("precond descend --held-out F") == []
    script = precond.shell("precond --show-completion; true").stdout
    assert "complete -o default" in script
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
