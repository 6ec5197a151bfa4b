from pathlib import Path

import h5py
import numpy as np
import pytest

SAMPLES = Path(__file__).parents[2] / "sample_data"
LECTURE = "(1 - w1*w2)^2"


def test_the_lecture_example_reads_well_and_repeats(precond):
    text = precond("hessian", LECTURE).stdout
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert "saddle (0, 0) 1 2, -2 0.5 (0.707, 0.707)" in rows
    assert "curve of minima (1, 1) 0 4, 0 0.5" in rows
    assert "Search only" in text
    assert precond("hessian", LECTURE).stdout == text


def test_json(precond):
    (result,) = precond.json("hessian", "x^2 - y^2 + 2y", "--vars", "y,x")
    (point,) = result["points"]
    assert (result["loss"], result["variables"]) == ("x^2 - y^2 + 2y", ["y", "x"])
    assert result["complete"] is True
    expected = {
        "at": [1, 0],
        "value": 1,
        "gradient_norm": 0,
        "eigenvalues": [2, -2],
        "kind": "saddle",
        "degenerate": False,
        "basis": "second-order",
        "minimum_ratio": 0.5,
        "escape": [1, 0],
        "continuum": 0,
    }
    assert {name: point[name] for name in expected} == expected


@pytest.mark.parametrize("formula", ["-x^2", "-exp(-h^2 - f^2 - q^2)", "-(x)^2", "-2x^2"])
def test_a_formula_may_begin_with_a_minus(precond, formula):
    (result,) = precond.json("hessian", "-f", formula)
    assert (result["loss"], len(result["points"])) == (formula, 1)


@pytest.mark.parametrize("at", ["-1,2", "y=2, x=-1", "(-1, 2)", "cos(pi),4/2", "at.npy"])
def test_ways_to_name_a_point(precond, at):
    np.save("at.npy", [-1.0, 2])
    (result,) = precond.json("hessian", "(x + 1)^2 + (y - 2)^4", "--at", at)
    assert [(p["at"], p["kind"]) for p in result["points"]] == [([-1, 2], "minimum")]


def test_one_point_in_words(precond):
    text = " ".join(precond("hessian", "x^3/3 - 2x + y^2", "--at", "1.41,0").stdout.split())
    assert "Hessian [2.82 0] [ 0 2]" in text
    assert "verdict not-critical" in text
    assert "next to it minimum at (1.4142135623731, 0)" in text


def test_boxes(precond):
    arguments = ["sin(x) + sin(y)", "--box", "x=0,pi", "--box", "-2,2"]
    (result,) = precond.json("hessian", *arguments)
    assert result["box"] == [[0, np.pi], [-2, 2]]
    assert [point["kind"] for point in result["points"]] == ["saddle", "maximum"]
    assert "No critical points." in precond("hessian", "x^2", "--box", "1,2").stdout


def test_expect(precond):
    assert not precond("hessian", LECTURE, "--at", "0,0", "--expect", "saddle", "-q").stdout
    done = precond("hessian", "x^3 - x", "--expect", "minimum", code=1)
    assert "found 1 minimum, 1 maximum" in done.stderr
    assert "found no point" in precond("hessian", "x", "--expect", "minimum", code=1).stderr


def test_data_from_npz_and_hdf5(precond):
    data = np.load(SAMPLES / "line.npz")
    with h5py.File("run.h5", "w") as file:
        file["train/x"] = data["x"]
        file["train/y"] = data["y"]
        file["test/x"] = [1.0]
    slope = data["x"] @ data["y"] / (data["x"] @ data["x"])
    for address in (SAMPLES / "line.npz", "run.h5:train"):
        (result,) = precond.json("hessian", "(y - w1*w2*x)^2", "--data", address)
        assert [p["kind"] for p in result["points"]] == ["minimum", "minimum", "saddle"]
        assert np.prod(result["points"][0]["at"]) == pytest.approx(slope)
    assert "several arrays" in precond("hessian", "w*x", "--data", "run.h5", code=2).stderr


def test_an_empty_result_says_what_was_left_out(precond):
    text = precond("hessian", "sqrt(x) + x + y^2", "--box", "1,2").stdout
    assert "no critical point where the loss is smooth" in text
    assert "--box" in text


def test_quiet_and_force_join(precond):
    Path("old.svg").write_text("old")
    assert precond("hessian", "-x^2", "--plot", "old.svg", "-qf").stdout == ""
    assert "maximum" in Path("old.svg").read_text()


def test_a_model_is_summarised(precond):
    model = ["--model", "2-3-1", "--data", SAMPLES / "xor.npz", "--budget", "0.5"]
    text = precond("hessian", *model, "--plot", "ratios.svg").stdout
    variance = np.load(SAMPLES / "xor.npz")["y"].var()  # The loss of a constant output.
    assert "min ratio" in text
    assert f"{variance:.6g}" in text
    assert "minimum ratio" in Path("ratios.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "a formula is needed"),
        (["x^2", "--jsno"], "no such option: --jsno"),
        (["x^2", "-z"], "no such option: -z"),
        (["x^2", "+", "y^2"], "in quotes"),
        (["x +\x1b[31m"], r"unexpected '\x1b' at column 4"),
        (["x*y", "--at", "1"], "1 value for 2 variables"),
        (["x*y", "--at", "x=1,z=2"], "'z' is not one of the variables"),
        (["x*y", "--at", "1,nan"], "'nan' is not a number"),
        (["x*y", "--vars", "x"], "also has y"),
        (["x*y", "--box", "3,1"], "LO < HI"),
        (["x*y", "--budget", "0"], "positive"),
        (["x*y", "--expect", "valley"], "--expect must be one of"),
        (["x*y", "--plot", "a.txt"], ".png, .svg or .pdf"),
        (["a*b", "--data", "data.npz"], "uses none of its arrays"),
        (["a*x*short", "--data", "data.npz"], "numbers of rows"),
        (["a*holed", "--data", "data.npz"], "NaN"),
        (["--model", "1-1"], "needs --data"),
        (["--model", "2-x", "--data", "data.npz"], "layer sizes"),
        (["--model", "2-4-1", "--data", "data.npz"], "x of shape (3, 2)"),
        (["--model", "1-999-1", "--data", "data.npz"], "over the limit"),
        (["x^2", "--matrix", "data.npz"], "takes the place"),
    ],
)
def test_bad_input(precond, arguments, cause):
    np.savez("data.npz", x=np.ones(3), y=np.ones(3), short=np.ones(2), holed=[1, np.nan, 3])
    done = precond("hessian", *arguments, code=2)
    assert cause in done.stderr
    assert not done.stdout


@pytest.mark.parametrize(
    ("arguments", "drawn"),
    [
        (["$x^3 - x + 1/(x - 3)$"], "maximum"),
        ([LECTURE], "saddle"),
        (["log(x) + y"], "log(x) + y"),
        (["x*y*z", "--at", "1,1,1"], "eigenvalue"),
    ],
)
def test_plots(precond, arguments, drawn):
    assert not precond("hessian", *arguments, "--plot", "a.svg").stderr
    assert drawn in Path("a.svg").read_text()


def test_a_picture_is_replaced_only_by_force(precond):
    Path("a.png").write_text("mine")
    assert not precond("hessian", "x^2", "--plot", "a.png", code=2).stdout
    assert Path("a.png").read_text() == "mine"
    precond("hessian", "x^2", "--plot", "a.png", "--force")
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_plotting_without_matplotlib(precond, tmp_path):
    Path("sitecustomize.py").write_text("import sys; sys.modules['matplotlib'] = None")
    path = f"{tmp_path}:{precond.env['PYTHONPATH']}"
    done = precond("hessian", "x^2", "--plot", "a.png", env={"PYTHONPATH": path}, code=4)
    assert "-m pip install 'matplotlib>" in done.stderr
