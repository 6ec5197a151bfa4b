import json
import random
from pathlib import Path

import numpy as np
import pytest
import sympy

from precond_cli import InputError, NumericalError, critical_points

CASES = json.loads((Path(__file__).parents[1] / "data/hessian-cases.json").read_text())
HIMMELBLAU = "(x^2 + y - 11)^2 + (x + y^2 - 7)^2"
X, Y, U, V = sympy.symbols("x y u v")


def examine(loss, at, **options):
    (point,) = critical_points(loss, at=at, **options).points
    return point


def assert_escapes(loss, variables, at, point):
    def height(step):
        moved = [
            sympy.sympify(a) + sympy.Rational(step * d)
            for a, d in zip(at, point.escape, strict=True)
        ]
        return loss.subs(dict(zip(variables, moved, strict=True))).evalf(150)

    assert np.linalg.norm(point.escape) == pytest.approx(1)
    drop = height(0) - height(point.way_out.step)
    assert drop > 0
    assert float(drop) == pytest.approx(point.way_out.drop, rel=1e-9, abs=0)


@pytest.mark.parametrize("case", [c for c in CASES if "at" in c], ids=lambda c: c["name"])
def test_known_points(case):
    point = examine(case["loss"], case["at"], variables=case["variables"])
    assert (point.kind, point.degenerate) == (case["kind"], case["degenerate"])
    loss = sympy.sympify(case["loss"], rational=True)
    variables = sympy.symbols(case["variables"])
    hessian = sympy.hessian(loss, variables).subs(dict(zip(variables, case["at"], strict=True)))
    truth = np.linalg.eigvalsh(np.array(hessian, dtype=float))[::-1]
    around_zero = 1e-15 if point.degenerate else 0
    np.testing.assert_allclose(point.eigenvalues, truth, rtol=1e-12, atol=around_zero)
    if point.kind == "saddle":
        assert_escapes(loss, variables, case["at"], point)


@pytest.mark.parametrize("irrational", [False, True])
@pytest.mark.parametrize(
    ("germ", "kind"),
    [
        ("u**2 + v**4", "minimum"),
        ("u**2 - v**4", "saddle"),
        ("u**2 + v**5", "saddle"),
        ("-u**2 - v**8", "maximum"),
        ("u**2 - v**14", "saddle"),
        ("u**3", "saddle"),
        ("-u**4", "maximum"),
        ("u**4 + v**6", "minimum"),
        ("u**4 - v**10", "saddle"),
        ("u**2*v", "saddle"),
        ("u**2*v**2", "minimum"),
        ("u**2*v**2 + u**6 - v**6", "saddle"),
        ("u**4 + v**4 - 2.001*u**2*v**2", "saddle"),
        ("u**4 + v**4 - 1.999*u**2*v**2", "minimum"),
        ("(u**2 - v**3)**2 - v**7", "saddle"),
    ],
)
def test_a_degenerate_point_keeps_its_kind_in_bent_coordinates(germ, kind, irrational):
    rng = random.Random(germ)
    at = ["sqrt(2)" if irrational else "1", "-1/2"]
    dx, dy = X - sympy.sympify(at[0]), Y - sympy.sympify(at[1])
    bend = 1 - sympy.cos(dy) if irrational else dy**2
    coordinates = {U: rng.choice([1, 2]) * dx + dy + bend, V: rng.choice([1, 3]) * dy - dx}
    loss = sympy.sympify(germ, rational=True).subs(coordinates) + 3
    loss = loss if irrational else loss.expand()
    point = examine(str(loss), at)
    assert (point.kind, point.degenerate) == (kind, True)
    if kind == "saddle":
        assert_escapes(loss, [X, Y], at, point)


@pytest.mark.parametrize(
    ("loss", "kind", "basis"),
    [
        ("x^2 + 1e-10*y^2", "minimum", "second-order"),
        ("1e8(x + y)^2 - 1e-12(x - y)^2", "saddle", "second-order"),
        ("1e-200(x^2 + y^2)", "minimum", "second-order"),
        ("x^1*y^1 + x^0", "saddle", "second-order"),
        ("x^4 - 1e-30y^4", "saddle", "higher-order"),
        ("x^2 + y^4 - 1e12y^5", "minimum", "higher-order"),
        ("x^4 + y^6 - 1000y^7", "minimum", "higher-order"),
        ("cos(x) + cosh(x) + y^2", "minimum", "higher-order"),
        ("x^13 + y^2", "saddle", "numerical"),
        ("(x - sin(y))^4 - y^22", "saddle", "numerical"),
        ("(x^2 - y)^4", "minimum", "numerical"),
    ],
)
def test_verdicts_at_the_origin_need_no_scale(loss, kind, basis):
    point = examine(loss, [0, 0])
    assert (point.kind, point.basis) == (kind, basis)


@pytest.mark.parametrize(
    ("loss", "kind", "smooth"),
    [
        ("abs(x) + y", "not-differentiable", False),
        ("sqrt(x) + y", "not-differentiable", False),
        ("relu(x) + y^2", "minimum", False),
        ("-abs(x) - abs(y)", "maximum", False),
        ("hypot(x, y)^2", "minimum", True),
    ],
)
def test_kinks(loss, kind, smooth):
    point = examine(loss, [0, 0])
    assert (point.kind, point.smooth) == (kind, smooth)
    json.dumps(point.as_json(), allow_nan=False)
    assert examine(loss, [1, 1]).kind == "not-critical"


def test_a_point_typed_with_few_digits_is_not_critical_but_names_its_neighbour():
    point = examine(HIMMELBLAU, ["3.584", "-1.848"])
    assert (point.kind, point.nearby.kind) == ("not-critical", "minimum")
    assert point.nearby.at == pytest.approx((3.58442834033049, -1.8481265269644), rel=1e-13)
    assert examine("x - sin(x)", ["6.28"]).nearby.kind == "saddle"
    assert examine(HIMMELBLAU, [1, 1]).nearby is None


@pytest.mark.parametrize(
    "loss", [HIMMELBLAU, "x - sin(x)", "(x^2 + y^2 - 3)^2", "x^4 - 6x^2 y^2 + 9y^4 + 2x^2 - 6y^2"]
)
def test_a_point_copied_from_a_result_is_critical(loss):
    for found in critical_points(loss, box=(-7, 7)).points:
        assert examine(loss, found.at).kind == found.kind


def test_a_gradient_that_underflows_is_not_zero():
    assert examine("exp(-x^2)", [40]).kind == "not-critical"


def test_points_without_a_verdict():
    with pytest.raises(InputError, match="undefined"):
        examine("log(x)", [0])
    with pytest.raises(NumericalError, match="overflow"):
        examine("exp(x^2)", [40])
