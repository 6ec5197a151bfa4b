"""Random formulas in every arithmetic, against SymPy and mpmath."""

import random
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import sympy

from precond_cli.landscape.arithmetic.budget import Budget
from precond_cli.landscape.arithmetic.intervals import Interval, enclose
from precond_cli.landscape.arithmetic.precise import Precise, evaluate_precisely, exact, floats
from precond_cli.landscape.arithmetic.series import SeriesAlgebra
from precond_cli.landscape.losses.formula_loss import formula_loss

X, Y = sympy.symbols("x y", real=True)
NAMES = {
    "x": X,
    "y": Y,
    "sigmoid": lambda u: 1 / (1 + sympy.exp(-u)),
    "softplus": lambda u: sympy.log(1 + sympy.exp(u)),
    "relu": lambda u: (u + sympy.sqrt(u**2, evaluate=False)) / 2,
    "abs": lambda u: sympy.sqrt(u**2, evaluate=False),
}
SMOOTH = [
    *(f"{name}({{}})" for name in ("sin", "cos", "tanh", "atan", "erf", "sigmoid", "softplus")),
    *("exp(sin({}))", "sinh(cos({}))", "cosh(sin({}))", "sech({})", "asin(sin({})/2)"),
    *("log(2 + ({})**2)", "sqrt(1 + ({})**2)", "1/(1 + ({})**2)", "({})**3", "tan(tanh({}))"),
]
ROUGH = ["tan({})", "log({})", "sqrt({})", "1/({})", "({})**-2", "({})**1.3", "exp({})", "asin({})"]


def random_formula(rng, shapes, depth=3):
    if depth == 0:
        return rng.choice(["x", "y", "x*y", "(x - 0.3)", "(0.7 - 2*y)"])
    inner = random_formula(rng, shapes, depth - 1)
    if rng.random() < 0.5:
        return rng.choice(shapes).format(inner)
    return f"({inner} {rng.choice('+-*')} {random_formula(rng, shapes, rng.randrange(depth))})"


def oracle(text):
    """The value, the gradient and the Hessian, flattened, as a function over mpmath."""
    f = sympy.sympify(text, NAMES, rational=True)
    gradient = [f.diff(X), f.diff(Y)]
    hessian = [g.diff(v) for g in gradient for v in (X, Y)]
    return sympy.lambdify([X, Y], [f, *gradient, *hessian], "mpmath", cse=True)


@pytest.mark.parametrize("seed", range(40))
def test_derivatives_match_sympy(seed):
    rng = random.Random(seed)
    text = f"{SMOOTH[seed % len(SMOOTH)].format('x - y/2')} * {random_formula(rng, SMOOTH)}"
    loss = formula_loss(text, "xy", {})
    point = np.array([rng.uniform(-2, 2) for _ in "xy"])
    with mpmath.workprec(400):
        truth = oracle(text)(*map(mpmath.mpf, point))
        precise = evaluate_precisely(loss.slopes.with_jacobian, exact(point))
        for ours, theirs in zip(precise, truth[1:], strict=True):
            assert abs(mpmath.mpf(ours.raw) - theirs) < 1e-100
    value, gradient = loss.value_and_gradient(point)
    _, hessian = loss.gradient_and_hessian(point)
    ours = [value, *gradient, *hessian.ravel()]
    np.testing.assert_allclose(ours, np.array(truth, dtype=float), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("seed", range(60))
def test_intervals_enclose_sampled_values(seed):
    rng = random.Random(seed)
    draws = np.random.default_rng(seed)
    text = random_formula(rng, SMOOTH + 2 * ROUGH + ["abs({})", "relu({})"] * 2)
    loss = formula_loss(text, "xy", {})
    low = draws.uniform(-3, 3, (12, 2))
    boxes = Interval(low, low + 10 ** draws.uniform(-16, 1, (12, 2)))
    for program in (loss.value_program, loss.slopes.with_jacobian):
        bounds = enclose(program, boxes)
        assert not np.isnan(bounds).any()
        for i in range(12):
            for point in (boxes.low[i], boxes.high[i], draws.uniform(*boxes.pick(i))):
                if not np.isfinite(loss.value_at(point)):
                    continue
                # In high precision, so that an error of one rounding would show.
                values = evaluate_precisely(program, exact(np.clip(point, *boxes.pick(i))))
                for value, low, high in zip(values, *bounds.pick(i), strict=True):
                    assert float(low) <= mpmath.mp.make_mpf(value.raw) <= float(high), text


@pytest.mark.parametrize("shape", SMOOTH)
def test_taylor_series_match_mpmath(shape):
    text = shape.format("0.4 + x - x**2")
    algebra = SeriesAlgebra(variables=1, order=8, budget=Budget(seconds=100))
    start = algebra.lift(Precise.of(Fraction(1, 4))) + algebra.unknown(0)
    series = formula_loss(text, None, {}).value_program.run(algebra, [start])[0]
    f = sympy.lambdify(X, sympy.sympify(text, NAMES, rational=True), "mpmath")
    with mpmath.workdps(40):
        truth = np.array(mpmath.taylor(f, 0.25, 8), dtype=float)
    ours = floats([series.terms.get((k,), 0) for k in range(9)])
    np.testing.assert_allclose(ours, truth, rtol=1e-13, atol=1e-25)


@pytest.mark.parametrize("text", ["(y - a*b*x - a*x^2)^2", "(y - a*tanh(b*x))^2", "x*a^2/b + y"])
def test_a_loss_over_data_is_the_mean_of_its_rows(text):
    x, y = np.random.default_rng(0).normal(size=(2, 7)) * [[1e3], [1e-3]]
    loss = formula_loss(text, None, {"x": x, "y": y})
    point = np.array([0.3, -0.002])
    rows = [
        formula_loss(text.replace("x", f"({p})").replace("y", f"({q})"), None, {})
        for p, q in zip(x, y, strict=True)
    ]
    gradient, hessian = loss.gradient_and_hessian(point)
    gradients, hessians = zip(*(row.gradient_and_hessian(point) for row in rows), strict=True)
    np.testing.assert_allclose(gradient, np.mean(gradients, axis=0), rtol=1e-11)
    np.testing.assert_allclose(hessian, np.mean(hessians, axis=0), rtol=1e-11)
    value, gradient = loss.value_and_gradient(point, np.array([1, 4]))
    first_value, first_gradient = rows[1].value_and_gradient(point)
    second_value, second_gradient = rows[4].value_and_gradient(point)
    assert value == pytest.approx((first_value + second_value) / 2)
    np.testing.assert_allclose(gradient, (first_gradient + second_gradient) / 2)
    bounds = enclose(loss.value_program, Interval(point[None], point[None]), loss.columns)
    truth = float(loss.precise_value(exact(point)))
    assert bounds.low[0, 0] <= truth <= bounds.high[0, 0]
