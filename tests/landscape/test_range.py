"""Losses whose parts overflow or underflow, and points that lie very far out."""

import math

import mpmath
import numpy as np
import pytest

from precond_cli import critical_points
from precond_cli.landscape.losses.formula_loss import formula_loss

LOG_SUM = "log(exp(w)+exp(2000-w))"
SCALING_LAW = (406.4 * 0.34 / (410.7 * 0.28 * 6e-21**0.28)) ** (1 / 0.62)


@pytest.mark.parametrize(
    ("loss", "box", "at", "kind"),
    [
        ("Log[2, x] - x", (1.1, 5), [1 / math.log(2)], "maximum"),
        (LOG_SUM, None, [1000], "minimum"),
        (LOG_SUM, (0, 2000), [1000], "minimum"),
        ("log(exp(-w) + exp(w - 2000))", None, [1000], "minimum"),
        ("log(exp(2w) + exp(3000 - w) + exp(w))", None, [1000 - math.log(2) / 3], "minimum"),
        ("log(e^x + e^(2000 - x) + e^y + e^(2000 - y))", (0, 2000), [1000, 1000], "minimum"),
        ("log(cosh(w) + cosh(w - 3000))", None, [1500], "minimum"),
        ("-log(2^w + 2^(5000 - w))", None, [2500], "maximum"),
        ("(x^400 + (x - 100)^400)^(1/400)", None, [50], "minimum"),
        ("406.4/n^0.34 + 410.7*(6n/1e21)^0.28", None, [SCALING_LAW], "minimum"),
        ("1/sqrt(N) + 1/sqrt(D) + N/2e18 + D/2e21", None, [1e14, 1e12], "minimum"),
        ("sqrt(n)/1e9 - log(n)", None, [4e18], "minimum"),
        ("n log(n) - 101n", None, [math.exp(100)], "minimum"),
    ],
)
def test_the_only_point_is_found_and_proven(loss, box, at, kind):
    result = critical_points(loss, box=box)
    assert [(point.at, point.kind) for point in result.points] == [(pytest.approx(at), kind)]
    assert result.complete


def test_a_shell_is_searched_though_the_middle_is_unproven():
    result = critical_points("abs(x - 3e11)")
    assert [(point.at, point.kind) for point in result.points] == [((3e11,), "minimum")]


def test_a_point_whose_loss_overflows_is_named():
    result = critical_points("exp(w) + exp(2000 - w)", box=(0, 2000))
    assert (result.points, result.complete) == ((), False)
    assert "the critical point at (1000) is not listed: its figures overflow" in result.notes


def test_a_search_that_overflows_says_so():
    result = critical_points("log(exp(exp(w)) + exp(exp(2000 - w)))", box=(0, 2000), budget=0.1)
    assert not result.complete
    assert "overflow" in result.notes[-1]


def test_a_box_that_nobody_gave_proves_no_absence(precond):
    result = critical_points("n log(n) - 300n")
    assert (result.points, result.complete, result.beyond) == ((), False, "unknown")
    report = precond("hessian", "n log(n) - 300n").stdout
    assert "there may be points beyond it" in report
    assert "Proven" not in report


def test_descent_passes_where_a_part_overflows(precond):
    [run] = precond.json("descend", LOG_SUM, "--start", 990, "--lr", 0.5)
    assert (run["stopped"], run["final"]["at"]) == ("converged", [1000])
    assert run["final"]["value"] == pytest.approx(1000 + math.log(2))


@pytest.mark.parametrize(
    "text",
    [
        "log(exp(x) + 3*exp(900 - x)) + exp(x)/(1 + exp(x))",
        "sinh(x)/cosh(x - 1) + log(sech(x))",
        "log(x**200 + (x - 7)**100) + (x/(x + 1))**17",
    ],
)
def test_rescaling_keeps_values_and_slopes(text):
    def truth(x):
        return eval(text, vars(mpmath) | {"x": x})

    loss = formula_loss(text, None, {}).rescaled
    for x in np.random.default_rng(0).normal(size=(6, 1)) * [[1], [1], [30], [30], [3000], [3000]]:
        value, [slope] = loss.value_and_gradient(x)
        assert value == pytest.approx(float(truth(mpmath.mpf(x[0]))), rel=1e-10)
        assert slope == pytest.approx(float(mpmath.diff(truth, mpmath.mpf(x[0]))), abs=1e-9)
