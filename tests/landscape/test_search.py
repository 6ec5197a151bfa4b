import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import sympy

from precond_cli import InputError, critical_points

CASES = json.loads((Path(__file__).parents[1] / "data/hessian-cases.json").read_text())
X, Y = sympy.symbols("x y")


def assert_points(result, expected, tolerance=1e-9):
    """`expected` is a list of (place, kind)."""
    assert len(result.points) == len(expected), result.points
    places = np.array([point.at for point in result.points])
    for place, kind in expected:
        distances = abs(places - place).max(axis=1)
        assert distances.min() < tolerance
        assert result.points[distances.argmin()].kind == kind


@pytest.mark.parametrize("case", [c for c in CASES if "points" in c], ids=lambda c: c["name"])
def test_known_losses(case):
    result = critical_points(case["loss"], variables=case["variables"], box=case["box"])
    assert_points(result, [(point["at"], point["kind"]) for point in case["points"]])
    assert result.complete == (case["name"] != "quartic-with-degenerate-origin")
    f = sympy.lambdify(case["variables"], sympy.sympify(case["loss"]))
    for point in result.points:
        assert (point.escape is not None) == (point.kind == "saddle")
        if point.escape:
            assert np.linalg.norm(point.escape) == pytest.approx(1)
            moved = np.add(point.at, np.multiply(point.escape, point.way_out.step))
            assert f(*moved) < f(*point.at)


@pytest.mark.parametrize(
    ("loss", "box", "expected"),
    [
        ("x^6/6 - x^2/2 - x + y^2", 5, [((1.16730397826, 0), "minimum")]),
        ("2*x^3/3 - 2*x^2 + 2*x", 5, [((1,), "saddle")]),
        ("1/(1+x)^2 + x^2", 2, [((0.38027756910,), "minimum"), ((-1.81917251340,), "minimum")]),
        ("(E-1)^2", 5, [((1,), "minimum")]),
        ("(x-1)^8 + y^2", 5, [((1, 0), "minimum")]),
        ("x^4 - 4x^3 + 6x^2 - 4x + y^2", 5, [((1, 0), "minimum")]),
        ("x - sin(x)", 7, [((k * 2 * np.pi,), "saddle") for k in (-1, 0, 1)]),
        ("x^5/5 - 4x^3/3 + 4x", 5, [((2**0.5,), "saddle"), ((-(2**0.5),), "saddle")]),
        ("(x - 5)^2 + (y + 5)^2", 5, [((5, -5), "minimum")]),
        ("x log(x)", 5, [((1 / np.e,), "minimum")]),
        ("tan(x) - 2x", 2, [((np.pi / 4,), "minimum"), ((-np.pi / 4,), "maximum")]),
        ("exp(-x^2 - y^2)", 1000, [((0, 0), "maximum")]),
        ("1e8(x + y - 1)^2 + 1e-12(x - y - 3)^2", 5, [((2, -1), "minimum")]),
        ("(y - (x + 0.8)^2 + 0.7)^2 - (x + 0.8)^8", 5, [((-0.8, -0.7), "saddle")]),
        ("(y - (x - √2)^2 - pi)^2 + (x - √2)^12", 5, [((2**0.5, np.pi), "minimum")]),
        ("cbrt(x)^2 + y^2", 5, [((0, 0), "minimum")]),
        ("abs(x) + y^2", 5, [((0, 0), "minimum")]),
        ("max(x, y) + x^2 + y^2", 5, [((-0.25, -0.25), "minimum")]),
        ("sqrt((x-1)^2 + y^2) + x/2", 5, [((1, 0), "minimum")]),
    ],
)
def test_awkward_losses(loss, box, expected):
    assert_points(critical_points(loss, box=(-box, box)), expected)


@pytest.mark.parametrize(
    "loss",
    [
        "tanh(20x) + y^2",
        "(1 - sigmoid(30x))^2 + y^2",
        "log(1 + exp(-200x))",
        "abs(x) + 2x",
        "(x - 5.0000001)^2",
        "x^3/3 + 1e-20x + y^2",
    ],
)
def test_the_absence_of_points_is_proven(loss):
    result = critical_points(loss, box=(-5, 5))
    assert (result.points, result.complete) == ((), True)


@pytest.mark.parametrize(
    ("loss", "exact", "beyond"),
    [
        ("(x - 5.0000001)^2", [None], "none"),
        ("(3x - 4000)^2 + (y^2 - 2)^2 - (y - 1)^2 + y^2 - 2y", [("4000/3", "0")], "none"),
        ("x^3 - 600x", [("10*sqrt(2)",), ("-10*sqrt(2)",)], "none"),
        ("x log(x)", [("e^(-1)",)], "none"),
        ("sin(x)", [("-pi/2",), ("3*pi/2",), ("-3*pi/2",), ("pi/2",)], "more"),
        ("(1 - x y)^2", [("-1", "-1"), ("1", "1"), ("0", "0")], "unknown"),
        ("(3x - 4.0000000000000001)^2", [None], "none"),
    ],
)
def test_the_search_goes_outwards_and_spells_what_it_confirms(loss, exact, beyond):
    result = critical_points(loss)
    assert [point.exact for point in result.points][-len(exact) :] == exact
    assert (result.beyond, result.complete) == (beyond, beyond == "none")


def test_hundreds_of_points_and_an_empty_shell():
    ackley = "-20exp(-0.2sqrt(0.5(x^2+y^2))) - exp(0.5(cos(2pi x) + cos(2pi y)))"
    lowest = critical_points(ackley).points[0]
    assert (lowest.at, lowest.kind, lowest.smooth) == ((0, 0), "minimum", False)


def test_points_a_millionth_apart_are_told_apart():
    result = critical_points("(x - 1)^2 (x - 1.000001)^2")
    expected = [((1,), "minimum"), ((1.0000005,), "maximum"), ((1.000001,), "minimum")]
    assert_points(result, expected, tolerance=1e-12)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("(1 - w1*w2)^2", {("minimum", 1): 2, ("saddle", 0): 1}),
        ("x^2*(y^2 + z^2)", {("minimum", 2): 1, ("minimum", 1): 1}),
        (
            "(x + y + 1.4)^2 ((y - x + 0.2)^2 + (x + z + 0.6)^2)",
            {("minimum", 2): 1, ("minimum", 1): 1},
        ),
        ("x^2 y^2 + y^2 z^2 + z^2 x^2", {("minimum", 1): 1}),
        ("(y^2 - x^3)^2", {("minimum", 1): 1}),
        ("(x^2 - y)^4", {("minimum", 1): 1}),
        ("x^8 - 4x^6 y + 6x^4 y^2 - 4x^2 y^3 + y^4", {("minimum", 1): 1}),
        ("(x^2 - y)^3", {("saddle", 1): 1}),
        ("(x^2 + y^2 + z^2 - 1)^2", {("minimum", 2): 1, ("maximum", 0): 1}),
        ("sin(x + y)", {("minimum", 1): 3, ("maximum", 1): 3}),
        ("x^2 y", {("minimum", 1): 1, ("maximum", 1): 1, ("saddle", 0): 1}),
        ("abs(x) y", {("minimum", 1): 1, ("maximum", 1): 1, ("saddle", 0): 1}),
        ("(x - y) abs(x - y)", {("saddle", 1): 1}),
        ("(1 - a*b*c)^2", {("minimum", 2): 4, ("saddle", 1): 1}),
        ("((x + y)(x - y^2))^2", {("minimum", 1): 1, ("maximum", 0): 1}),
        ("(x - y^2)^3 (x + y/3)", {("saddle", 1): 1, ("minimum", 0): 1}),
        ("abs(x - y)", {("minimum", 1): 1}),
    ],
)
def test_each_branch_of_a_continuum_is_reported_once(loss, expected):
    result = critical_points(loss)
    assert Counter((point.kind, point.continuum) for point in result.points) == expected
    assert not result.complete


def real_roots(polynomial, *, within):
    lower_ends = (low for (low, _high), _count in sympy.Poly(polynomial).intervals(eps=1e-13))
    return [float(low) for low in lower_ends if abs(low) < within]


@pytest.mark.parametrize("seed", range(12))
def test_random_polynomials_against_elimination(seed):
    rng = random.Random(seed)
    terms = (rng.randint(-9, 9) * X**i * Y**j for i in range(5) for j in range(5 - i))
    f = sum(terms) + X**4 / 7 + Y**4 / 3 + X / 11 + Y / 13
    gradient = [sympy.Poly(f.diff(v), X, Y) for v in (X, Y)]
    xs = real_roots(sympy.resultant(*gradient, Y), within=3)
    ys = real_roots(sympy.resultant(*gradient, X), within=3)
    truth = [(x, y) for x in xs for y in ys if max(abs(g(x, y)) for g in gradient) < 1e-7]
    hessian = sympy.lambdify([X, Y], sympy.hessian(f, [X, Y]))
    by_positive_eigenvalues = {0: "maximum", 1: "saddle", 2: "minimum"}
    kinds = [by_positive_eigenvalues[sum(np.linalg.eigvalsh(hessian(*p)) > 0)] for p in truth]
    result = critical_points(str(f), box=(-3, 3))
    assert result.complete
    assert_points(result, list(zip(truth, kinds, strict=True)))


def test_all_2187_points_in_seven_dimensions():
    result = critical_points("+".join(f"x{i}^4 - 16x{i}^2 + 5x{i}" for i in range(7)))
    assert result.complete
    assert Counter(p.kind for p in result.points) == {"minimum": 128, "maximum": 1, "saddle": 2058}


def test_the_floor_of_a_long_valley_is_found():
    rosenbrock = "+".join(f"100(x{i + 1} - x{i}^2)^2 + (1 - x{i})^2" for i in range(1, 100))
    lowest = critical_points(rosenbrock).points[0]
    assert (lowest.kind, lowest.at) == ("minimum", pytest.approx([1] * 100))


def test_minima_are_not_crowded_out_by_saddles():
    points = critical_points("(1 - a*b*c*d*f*g*h*i*j*k)^2").points
    assert {(p.kind, p.value, p.continuum) for p in points} == {("minimum", 0, 9), ("saddle", 1, 8)}


def test_a_flat_minimum_in_many_variables_at_places_that_no_float_holds():
    result = critical_points("+".join(f"(x{i} - {i}/50)^4" for i in range(30)))
    assert_points(result, [(np.arange(30) / 50, "minimum")])


def test_a_cusp_lies_on_its_continuum_and_a_point_beside_one_does_not():
    assert critical_points("(y^2 - x^3)^2", at=[0, 0]).points[0].continuum == 1
    assert critical_points("(x^4 + y^6)(x + 0.001)^2", at=[0, 0]).points[0].continuum == 0


def test_branches_are_told_apart_over_many_rows():
    x = np.linspace(-2, 2, 200)
    data = {"x": x, "y": np.tanh(2 * x) + np.cos(9 * x) / 10}
    points = critical_points("(y - tanh(a*b*x))^2", data=data, budget=2).points
    minima = [point for point in points if point.kind == "minimum"]
    assert [(np.sign(p.at[0]), p.continuum) for p in minima] == [(-1, 1), (1, 1)]
    assert [np.prod(p.at) for p in minima] == pytest.approx([2, 2])


def test_a_spent_budget_is_never_called_complete():
    result = critical_points("sin(9x) sin(9y) sin(9z) + x*y*z", budget=0.05)
    assert not result.complete
    assert result.points
    assert max(point.gradient_norm for point in result.points) < 1e-10


def test_infinitely_many_points_are_never_called_complete():
    assert not critical_points("sin(1/x)", budget=0.05).complete


@pytest.mark.parametrize("rows", [30, 3000])
def test_a_fit_to_data(rows):
    x = np.random.default_rng(0).normal(size=rows)
    result = critical_points(
        "(y - a tanh(b x))^2", data={"x": x, "y": 2 * np.tanh(x / 2)}, budget=1
    )
    assert_points(result, [((2, 0.5), "minimum"), ((-2, -0.5), "minimum"), ((0, 0), "saddle")])


def test_least_squares_and_proportional_columns():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(500, 2)), rng.normal(size=500)
    result = critical_points("(y - a*x1 - b*x2)^2", data={"x": x, "y": y})
    assert result.complete
    assert_points(result, [(np.linalg.lstsq(x, y)[0], "minimum")])
    x[:, 1] = 0.3 * x[:, 0]
    (point,) = critical_points("(y - a*x1 - b*x2)^2", data={"x": x, "y": y}).points
    assert (point.kind, point.continuum) == ("minimum", 1)


def test_underflow_in_the_data_is_no_critical_point():
    x = np.linspace(900, 1000, 100)
    result = critical_points("exp(-x*a) + exp(-2x*a)", data={"x": x}, box=(1, 5), budget=0.2)
    assert not result.points


@pytest.mark.parametrize("box", [(1, 1), (2, 1), (0, np.inf), (np.nan, 1), {"z": (0, 1)}, (-5, -1)])
def test_bad_boxes(box):
    with pytest.raises(InputError, match="box"):
        critical_points("log(x)", box=box)
