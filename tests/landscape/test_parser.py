import math

import numpy as np
import pytest

from precond_cli import InputError, critical_points
from precond_cli.landscape.formula.grammar import MAX_DEPTH
from precond_cli.landscape.formula.parser import MAX_VARIABLES
from precond_cli.landscape.formula.tokens import MAX_LENGTH
from precond_cli.landscape.losses.formula_loss import formula_loss

A, B = 0.7, 1.3


def value(text):
    loss = formula_loss(text, None, {})
    point = np.array([A, B][: len(loss.variables)])
    return loss.variables, loss.value_at(point)


@pytest.mark.parametrize(
    ("text", "variables", "expected"),
    [
        ("x^2+y^2", "x y", A**2 + B**2),
        ("x**y**2", "x y", A ** (B**2)),
        ("2x", "x", 2 * A),
        ("2(x+1)", "x", 2 * (A + 1)),
        ("(x-1)(y+1)", "x y", (A - 1) * (B + 1)),
        ("w1*w2", "w1 w2", A * B),
        ("(1-w1w2)^2", "w1 w2", (1 - A * B) ** 2),
        ("x^2+3xy+y", "x y", A**2 + 3 * A * B + B),
        ("xy^2+x+y", "x y", A * B**2 + A + B),
        ("x^2y", "x y", A**2 * B),
        ("x(y+1)", "x y", A * (B + 1)),
        ("x²−y²", "x y", A**2 - B**2),
        ("x⁻¹⁰ × ½y", "x y", A**-10 * B / 2),
        ("w₁·w₂", "w1 w2", A * B),
        ("θ²+2πθ", "θ", A**2 + 2 * math.pi * A),
        ("√x + |y − 3|", "x y", A**0.5 + 3 - B),
        ("||x|-|y||", "x y", B - A),
        ("w10 - w2", "w2 w10", B - A),
        ("x[0] - x[1]", "x[0] x[1]", A - B),
        ("pi*x", "x", math.pi * A),
        ("e^x", "x", math.exp(A)),
        ("2e^-x", "x", 2 * math.exp(-A)),
        ("1e-3x + 2E+1", "x", 1e-3 * A + 20),
        ("ln(x)", "x", math.log(A)),
        ("-x^2", "x", -(A**2)),
        ("2^-x^2*y", "x y", 2 ** -(A**2) * B),
        ("x/y/2 - x - y", "x y", A / B / 2 - A - B),
        ("x/-y*2", "x y", -2 * A / B),
        ("sin^2(x) + cos²y", "x y", math.sin(A) ** 2 + math.cos(B) ** 2),
        ("sin 2x cos y", "x y", math.sin(2 * A) * math.cos(B)),
        ("sin(x)^2", "x", math.sin(A) ** 2),
        ("np.tanh(x) + ReLU(-y)", "x y", math.tanh(A)),
        ("max(x, y, 1) + min(x, y)", "x y", A + B),
        ("log(x, 2) + log10(y)", "x y", math.log2(A) + math.log10(B)),
        ("acos(x) + asinh(y)", "x y", math.acos(A) + math.asinh(B)),
        ("atanh(x) + gelu(y)", "x y", math.atanh(A) + B * (1 + math.erf(B / 2**0.5)) / 2),
        ("L(x, y) = x - y", "x y", A - B),
        (r"$\frac{1}{2}\left(w_{1} \cdot \theta\right)^{2}$", "theta w_1", (A * B) ** 2 / 2),
    ],
)
def test_formulas_mean_what_people_mean(text, variables, expected):
    assert value(text) == (tuple(variables.split()), pytest.approx(expected, rel=1e-14))


@pytest.mark.parametrize("name", ["E", "I", "S", "N", "beta", "gamma", "lambda", "class", "lr"])
def test_no_name_is_reserved(name):
    assert value(f"{name}^2") == ((name,), pytest.approx(A**2))


def test_doubtful_readings_are_echoed_and_can_be_overruled():
    assert "Euler" in critical_points("e^x - x").notes[0]
    assert critical_points("a*b + ab").notes == ("read as a*b + a*b",)
    assert critical_points("(e-1)^2", variables=["e"]).points[0].at == (1,)
    assert formula_loss("a*b + ab", ["ab", "b", "a"], {}).variables == ("ab", "b", "a")


def test_decimals_are_exact():
    (point,) = critical_points("(0.1 + 0.2 - 0.3)*x + x^4", at=[0]).points
    assert point.kind == "minimum"


@pytest.mark.parametrize(
    ("text", "cause", "column"),
    [
        ("x + * y", "unexpected '*'", 5),
        ("(x + y", "never closed", 1),
        ("x + y)", "unexpected ')'", 6),
        ("(x + y]", "unexpected ']'", 7),
        ("x^", "ends early", 3),
        ("x 2", "operator is missing", 3),
        ("x² + foo(x)", "unknown function", 6),
        ("sin + x", "needs an argument", 1),
        ("sin(x, y)", "one argument", 1),
        ("log^-1(x)", "ambiguous", 1),
        ("x; y", "unexpected ';'", 2),
        ("__import__('os')", "unexpected '_'", 1),
        ("x/0", "division by zero", 3),
        ("x + 9^9^9", "exponent", 9),
        ("x + 9^9999", "digits", 7),
        ("1e999999999 x", "outside", 1),
    ],
)
def test_errors_point_at_the_place(text, cause, column):
    with pytest.raises(InputError) as caught:
        formula_loss(text, None, {})
    assert cause in caught.value.cause
    assert caught.value.cause.endswith(f"column {column}")
    assert caught.value.hint.splitlines()[-1] == " " * (column + 1) + "^"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(" * 5000 + "x" + ")" * 5000, f"limit of {MAX_DEPTH}"),
        ("-" * 5000 + "x", f"limit of {MAX_DEPTH}"),
        ("sin " * 5000 + "x", f"limit of {MAX_DEPTH}"),
        ("x^" * 5000 + "x", f"limit of {MAX_DEPTH}"),
        (r"\frac " * 5000 + "x", f"limit of {MAX_DEPTH}"),
        ("x+" * MAX_LENGTH + "x", "characters"),
        ("+".join(f"x{i}" for i in range(MAX_VARIABLES + 1)), "variables"),
        ("x + exp(exp(exp(9)))", "too large"),
        ("x + log(-1)", "undefined"),
        ("2 + 2", "no variables"),
        (" ", "empty"),
    ],
    ids=lambda text: text[:12],
)
def test_limits_are_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        critical_points(text)


def test_a_sum_of_3000_terms_works():
    result = critical_points("+".join(f"(x-{i / 1000})^2" for i in range(3000)))
    assert result.complete
    assert [point.at for point in result.points] == [pytest.approx((1.4995,))]


def test_nesting_up_to_the_limit_works():
    depth = MAX_DEPTH - 2
    assert value("abs(" * depth + "x" + ")" * depth) == (("x",), A)
