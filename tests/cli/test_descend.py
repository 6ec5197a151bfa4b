import io
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

from precond_cli.cli import app
from precond_cli.cli.reports.report import flag
from precond_cli.errors import InputError

ROOT = Path(__file__).parents[2]
LINE = ["--data", str(ROOT / "sample_data" / "line.npz")]


def test_stuck_at_the_lectures_saddle_unless_it_may_escape(precond):
    command = ["descend", "(1 - w1*w2)^2", "--start", "0,0"]
    (stuck,) = precond.json(*command)
    assert (stuck["stopped"], stuck["steps"], stuck["sharpness"]) == ("saddle", 0, 2)
    assert stuck["final"]["minimum_ratio"] == 0.5
    (free,) = precond.json(*command, "--escape")
    assert (free["stopped"], free["final"]["kind"]) == ("converged", "minimum")
    assert (1 - np.prod(free["end"])) ** 2 < 1e-8
    assert free["escapes"] == [{"step": 0, "kind": "saddle", "at": [0, 0], "value": 1}]


def test_momentum_matches_its_closed_form(precond):
    """Each coordinate obeys x″ = (1 + μ − lr·h)·x′ − μ·x, so it is a sum of two powers."""
    settings = ["--start", "3,-1", "--lr", "0.03", "--momentum", "0,0.9", "--steps", "60"]
    precond("descend", "x^2 + 10y^2", *settings, "-o", "paths.h5")
    with h5py.File("paths.h5") as file:
        for run, mu in ((file["run1"], 0), (file["run2"], 0.9)):
            assert run["momentum"][()] == mu
            assert list(run["step"]) == list(range(61))
            for x, h, start in zip(run["path"][:].T, (2, 20), (3, -1), strict=True):
                r, s = np.roots([1, -(1 + mu - 0.03 * h), mu])
                share = (1 - 0.03 * h - s) / (r - s)
                t = np.arange(61)
                expected = start * (share * r**t + (1 - share) * s**t)
                np.testing.assert_allclose(x, expected.real, rtol=0, atol=1e-13)
            np.testing.assert_allclose(run["loss"], run["path"][:] ** 2 @ [1, 10], rtol=1e-14)


def leave_one_out(R, alpha):
    N, D = R.shape
    smoothing = alpha * (R**2).sum() / (N * D) * np.eye(D)
    P = np.array([np.linalg.solve(smoothing + (R.T @ R - np.outer(r, r)) / (N - 1), r) for r in R])
    return P * np.linalg.norm(R) / np.linalg.norm(P)


@pytest.mark.parametrize("rows", [3, 20])
def test_a_preconditioned_step_matches_literal_solves(precond, rows):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(rows, 3)) * [10, 1, 0.1], rng.normal(size=(rows, 2))
    W1, W2 = rng.normal(size=(4, 4)) / 5, rng.normal(size=(2, 5))
    np.savez("xy.npz", x=x, y=y)
    np.save("start.npy", np.append(W1, W2))
    model = ["--model", "3-4-2", "--data", "xy.npz", "--start", "start.npy", "--steps", "1"]
    runs = precond.json("descend", *model, "--precondition", "--alpha", "off,0.3", "--lr", "0.1")
    A1 = np.column_stack([x, np.ones(rows)])
    A2 = np.column_stack([np.tanh(A1 @ W1.T), np.ones(rows)])
    B2 = 2 * (A2 @ W2.T - y)
    B1 = B2 @ W2[:, :-1] * (1 - A2[:, :-1] ** 2)
    for run, side in zip(runs, [np.copy, lambda R: leave_one_out(R, 0.3)], strict=True):
        step = -0.1 / rows * np.append(side(B1).T @ side(A1), side(B2).T @ side(A2))
        np.testing.assert_allclose(np.subtract(run["end"], run["start"]), step, atol=1e-11)


def test_a_full_batch_reaches_the_least_squares_line(precond):
    (run,) = precond.json("descend", "(y - a*x - b)^2", *LINE, "--lr", "0.1")
    data = np.load(LINE[1])
    assert (run["stopped"], run["final"]["kind"]) == ("converged", "minimum")
    assert run["final"]["at"] == pytest.approx(np.polyfit(data["x"], data["y"], 1), rel=1e-12)


def test_the_seed_decides_the_start_and_the_order_of_the_rows(precond):
    command = ["descend", "(y - a*x - b)^2", *LINE, "--batch-size", "5,full", "--epochs", "2"]
    both = precond.json(*command, "--repeats", "2")
    second = precond.json(*command, "--seed", "1")
    assert [(run["steps"], run["updates_per_epoch"]) for run in second] == [(14, 7), (2, 1)]
    assert [run["end"] for run in both[1::2]] == [run["end"] for run in second]
    assert both[0]["start"] == both[2]["start"] != both[1]["start"]
    ends = [run["end"] for run in precond.json(*command, "--start", "0,0", "--repeats", "2")]
    assert ends[0] != ends[1]
    assert ends[2] == ends[3]


def test_best_passes_over_rates_that_diverge_or_are_slow(precond):
    (run,) = precond.json("descend", "x^2", "--start", "1", "--lr", "0.1,0.4,2", "--best")
    assert run["lr"] == 0.4


@pytest.mark.parametrize("formula", ["exp(x^2)", "log(x) + y^4"])
def test_a_run_that_diverges_gives_strict_json_and_a_picture(precond, formula):
    done = precond("descend", formula, "--lr", "10,1e308", "--json", "--plot", "paths.svg")
    assert done.stdout.count('"stopped": "diverged"') == 2
    assert not re.search("NaN|Infinity", done.stdout)
    assert done.stderr == ""
    assert Path("paths.svg").read_text().rstrip().endswith("</svg>")


def test_a_path_on_standard_output_moves_the_report_aside(precond):
    done = precond(
        "descend", "-x^2", "--start", "1", "--lr", ".5", "--steps", 2, "-o", "-", text=False
    )
    assert np.load(io.BytesIO(done.stdout)).tolist() == [[1], [2], [4]]
    assert b"Out of steps" in done.stderr


def test_an_output_is_replaced_only_by_force(precond):
    Path("path.npz").write_text("mine")
    precond("descend", "x^2", "-o", "path.npz", code=2)
    assert Path("path.npz").read_text() == "mine"
    assert precond("descend", "x^2", "-o", "path.npz", "-qf").stdout == ""
    assert np.load("path.npz")["loss"][-1] < 1e-15


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["x^2", "--lr", "0"], "--lr must be positive"),
        (["x^2", "--lr", "0.1,fast"], "--lr takes numbers"),
        (["x^2", "--momentum", "0,1"], "--momentum must be at least 0 and under 1"),
        (["x^2", "--tolerance", "nan"], "--tolerance must be"),
        (["x^2", "--batch-size", "4"], "--batch-size needs --data"),
        (["(y - a*x)^2", *LINE, "--batch-size", "2.5"], "whole numbers or full"),
        (["(y - a*x)^2", *LINE, "--batch-size", "0"], "--batch-size must be positive"),
        (["x^2", "--precondition"], "--precondition needs --model"),
        (["x^2", "--alpha", "4"], "--alpha applies only to --precondition"),
        (["x^2", "--steps", "5", "--epochs", "5"], "cannot both be given"),
        (["x^2", "--steps", "99999999"], "over the limit"),
        (["x^2", "--repeats", "501"], "over the limit"),
        (["x^2", "--start", "1,2"], "2 values for 1 variable"),
        (["log(x)", "--start", "-1"], "undefined, or far too large, at the start"),
        (["log(x - 100)"], "undefined at every random start"),
        (["x^2", "--lr", "0.1,0.2", "-o", "paths.npy"], "holds one path, not 2"),
        (["x^2", "--momentun", "0.9"], "no such option: --momentun"),
    ],
)
def test_bad_input_is_named(precond, arguments, cause):
    with pytest.raises(InputError) as caught:
        app.run(["descend", *arguments])
    assert re.search(cause, caught.value.worded(flag)[0])


def test_every_option_and_field_is_documented(precond):
    page = (ROOT / "docs" / "descend.md").read_text()
    (run,) = precond.json("descend", "x^2", "-o", "path.npz")
    flags = [p.opts[0] for p in app.build().commands["descend"].params[1:] if not p.hidden]
    names = {*flags, *run, *np.load("path.npz")} - {"created_by", "format_version"}
    assert [name for name in names if not re.search(f"`{name}[ `]", page)] == []
