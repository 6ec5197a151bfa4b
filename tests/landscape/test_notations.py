"""Exercises as students paste them. Each is read as Python reads its plain form, or is refused."""

import math

import numpy as np
import pytest

from precond_cli import InputError, critical_points
from precond_cli.landscape.losses.formula_loss import formula_loss
from tests.truth import ROOT

LINES = (ROOT / "tests/data/formulas.tsv").read_text("utf-8").splitlines()
EXERCISES = [line.split("\t") for line in LINES]
BUILT_IN = vars(math) | {"abs": abs, "max": max}


def is_refusal(meaning):
    """A refusal is given as words of its message, and a meaning as Python."""
    return meaning.replace(" ", "").isalpha()


READINGS = [(typed, meaning) for typed, meaning in EXERCISES if not is_refusal(meaning)]
REFUSALS = [(typed, meaning) for typed, meaning in EXERCISES if is_refusal(meaning)]


@pytest.mark.parametrize(("typed", "plain"), READINGS)
def test_the_meaning_and_the_text_as_read(typed, plain):
    loss = formula_loss(typed, None, {})
    code = compile(plain, "", "eval")
    assert set(loss.variables) == set(code.co_names) - set(BUILT_IN)
    points = np.random.default_rng(0).uniform(0.2, 1.8, (4, len(loss.variables)))
    expected = [eval(code, BUILT_IN | dict(zip(loss.variables, p, strict=True))) for p in points]
    as_read = [note.removeprefix("read as ") for note in loss.notes if note.startswith("read as")]
    for each in (loss, *(formula_loss(text, loss.variables, {}) for text in as_read)):
        np.testing.assert_allclose(each.values(points), expected, rtol=1e-12)


@pytest.mark.parametrize(("typed", "cause"), REFUSALS)
def test_refusals(typed, cause):
    with pytest.raises(InputError, match=cause):
        formula_loss(typed, None, {})


@pytest.mark.parametrize(
    ("typed", "variables"),
    [
        ("f(y, x) = x - y", ("y", "x")),
        ("f(x, y) = x^2", ("x", "y")),
        ("L(w, b) = (w_2 + w_1 + b)^2", ("w_1", "w_2", "b")),
        ("lambda v: v[1] * v[0]", ("v[0]", "v[1]")),
        ("f(vx, e) = vx^2 + e", ("vx", "e")),
    ],
)
def test_arguments_fix_the_variables(typed, variables):
    assert formula_loss(typed, None, {}).variables == variables


def test_the_data_is_not_an_argument():
    data = {"x": np.array([1.0, 2.0]), "y": np.array([2.0, 4.0])}
    for typed in ("L(w) = (y - wx)^2", "f(x) = (y - wx)^2"):
        assert formula_loss(typed, None, data).values(np.array([[1.0]])) == [2.5]


@pytest.mark.parametrize("column", ["y", "yhat", "ŷ"])
def test_a_hat_does_not_quietly_turn_data_into_a_variable(column):
    data = {"x": np.array([1.0, 2.0]), column: np.array([2.0, 4.0])}
    with pytest.raises(InputError, match=f"y_hat could be a variable, or the data's {column}"):
        formula_loss(r"(\hat{y} - wx)^2", None, data)
    assert formula_loss(r"(\hat{y} - wx)^2", ["w", r"\hat{y}"], data).variables == ("w", "y_hat")
    data["y_hat"] = data.pop(column)
    assert formula_loss(r"(\hat{y} - wx)^2", None, data).values(np.array([[1.0]])) == [2.5]


def test_a_declared_sigma_stays_a_variable():
    assert formula_loss(r"\sigma(w - 1)", ["sigma", "w"], {}).values(np.array([[2.0, 4.0]])) == [6]


def test_an_odd_root_has_its_negative_side():
    found = critical_points("2x - 6x^(1/3)").points
    smooth = {round(point.at[0], 9): point.kind for point in found if point.at[0]}
    assert smooth == {-1: "maximum", 1: "minimum"}


def test_the_command_shows_its_reading(precond):
    report = precond("hessian", "f(x) = xe^{-x}").stdout
    assert "Variables: x\n" in report
    assert "read as x*e^(-x)" in report
    assert "Found 1 maximum" in report
