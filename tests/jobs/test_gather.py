"""Small arrays that are computed together give what they give alone."""

import json

import numpy as np
import pytest

from precond_cli import InputError
from precond_cli.cli import app
from precond_cli.jobs.runner import gather
from tests.truth import gaussian, leave_one_out, worst_error

SHAPES = [(2, 12, 5)] * 4 + [(12, 7)] * 3 + [(2, 12, 5)] * 2


@pytest.fixture
def arrays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRECOND_KERNELS", "numpy")
    arrays = {f"a{i}": gaussian(*shape, seed=i) for i, shape in enumerate(SHAPES)}
    arrays["a2"][1, 3] = 0
    arrays["a5"][9] *= 1000
    np.savez("R.npz", **arrays)
    np.savez("G.npz", **{name: R[..., ::-1] for name, R in arrays.items()})
    return arrays


@pytest.mark.parametrize("reading", [[], ["--flatten"], ["--batch-size", "4"], ["--transpose"]])
def test_reports_and_results_are_the_same(arrays, monkeypatch, capsys, reading):
    def outcomes():
        for command in (
            ["precondition", "R.npz", "--eigs", "-fo", "P.npz"],
            ["verify", "R.npz", "P.npz"],
            ["verify", "R.npz", "P.npz", "--alpha", "0.2"],
            ["sweep", "R.npz"],
            ["update", "R.npz", "G.npz", "-fo", "delta.npz"],
        ):
            yield app.run([*command, *reading, "--json"]), capsys.readouterr()
        for path in ("P.npz", "delta.npz"):
            yield {name: values.tobytes() for name, values in np.load(path).items()}

    sizes, join = [], gather._joined
    monkeypatch.setattr(gather, "_joined", lambda items: sizes.append(len(items)) or join(items))
    together = list(outcomes())
    assert [size for size in sizes if size] == [4, 3, 2] * 5
    monkeypatch.setattr(gather, "MOST_GATHERED", 1)
    assert together == list(outcomes())
    if not reading:
        assert worst_error(np.load("P.npz")["a3/P"][1], leave_one_out(arrays["a3"][1])) < 1e-7


def test_an_error_names_its_own_array_after_the_earlier_ones_are_reported(arrays, capsys):
    arrays["a2"][1, 4, 2] = np.nan
    np.savez("R.npz", **arrays)
    with pytest.raises(InputError, match=r"R.npz:a2: NaN at row 4, column 2 of matrix \[1\]"):
        app.run(["precondition", "R.npz", "--json"])
    records = map(json.loads, capsys.readouterr().out.splitlines())
    assert [record["name"] for record in records] == ["a0", "a0", "a1", "a1"]
