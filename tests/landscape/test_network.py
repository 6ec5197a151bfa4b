import numpy as np
import pytest

from precond_cli import critical_points
from precond_cli.landscape.losses.formula_loss import formula_loss
from precond_cli.landscape.losses.network import Network

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (20, 2))
Y = np.column_stack([np.tanh(4 * X[:, 0] * X[:, 1]), X[:, 0] ** 2])


def weighted_sum(layer, unit, signals):
    products = [f"w{layer}_{unit}_{j}*({a})" for j, a in enumerate(signals, 1)]
    return "+".join([*products, f"b{layer}_{unit}"])


def written_out(network):
    """The same loss as a formula, whose derivatives come from the graph."""
    signals = ["x1", "x2"]
    for layer, size in enumerate(network.sizes[1:], 1):
        signals = [weighted_sum(layer, unit, signals) for unit in range(1, size + 1)]
        if layer < len(network.shapes) and network.activation != "linear":
            signals = [f"{network.activation}({z})" for z in signals]
    text = "+".join(f"({z} - y{i})^2" for i, z in enumerate(signals, 1))
    return formula_loss(text, network.variables, {"x": network.x, "y": network.y})


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "linear"])
@pytest.mark.parametrize("sizes", [(2, 2), (2, 3, 2), (2, 3, 2, 2)])
def test_derivatives_match_the_formula(sizes, activation):
    network = Network(sizes, activation, X, Y)
    formula = written_out(network)
    points = np.random.default_rng(1).normal(size=(3, len(network.variables)))
    np.testing.assert_allclose(network.values(points), formula.values(points))
    for ours, theirs in zip(
        network.linearize(points), formula.slopes.linearize(points), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11)
    rows = np.array([3, 0, 7])
    value, gradient = formula.value_and_gradient(points[0], rows)
    np.testing.assert_allclose(network.value_and_gradient(points[0], rows)[1], gradient)
    ours, layers = network.signals(points[0], rows)
    updates = [d.T @ np.column_stack([a, np.ones(3)]) / 3 for a, d in layers]
    np.testing.assert_allclose(np.concatenate(updates, axis=None), gradient)
    assert ours == pytest.approx(value)


def test_every_point_found_is_critical_and_of_its_kind():
    network = Network((2, 3, 1), "tanh", X, Y[:, :1])
    formula = written_out(network)
    result = critical_points(network, budget=1)
    assert not result.complete
    assert len(result.points) >= 4
    for point in result.points:
        gradient, hessian = formula.gradient_and_hessian(np.array(point.at))
        assert abs(gradient).max() < 1e-9
        np.testing.assert_allclose(point.eigenvalues, np.linalg.eigvalsh(hessian)[::-1], atol=1e-4)
        if point.kind == "saddle":
            moved = np.add(point.at, np.multiply(point.escape, point.way_out.step))
            assert formula.value_at(moved) < point.value
        if point.kind == "minimum":
            assert np.linalg.eigvalsh(hessian)[0] > -1e-9


def test_a_loss_that_falls_for_ever_is_mentioned():
    """tanh fits a straight line only in the limit of an infinite output weight."""
    x = np.linspace(-1, 1, 20)
    result = critical_points(Network((1, 1, 1), "tanh", x, x), budget=0.5)
    assert "minimum" not in {point.kind for point in result.points}
    assert "without coming to rest" in result.notes[-1]
    reached = critical_points(Network((1, 1, 1), "tanh", x, np.tanh(2 * x)), budget=0.5)
    assert reached.points[0].kind == "minimum"
    assert "without coming to rest" not in reached.notes[-1]


def test_a_linear_network_reaches_least_squares():
    lowest = critical_points(Network((2, 1, 1), "linear", X, Y[:, 0]), budget=0.5).points[0]
    _, [residual], _, _ = np.linalg.lstsq(np.column_stack([X, np.ones(20)]), Y[:, 0])
    assert (lowest.kind, lowest.continuum) == ("minimum", 2)
    assert lowest.value == pytest.approx(residual / 20)


@pytest.mark.parametrize("depth", [2, 3, 4, 6, 9])
def test_the_origin_of_a_deep_linear_network_is_never_a_minimum(depth):
    x = X[:, 0] - X[:, 0].mean()
    network = Network((1,) * (depth + 1), "linear", x, x)
    (point,) = critical_points(network, at=np.zeros(2 * depth)).points
    if depth <= 4:
        assert point.kind == "saddle"
    else:
        assert point.kind in ("saddle", "undecided")


def test_saturation_is_no_critical_point():
    x = np.array([-2000.0, -1000, 1000, 2000])
    network = Network((1, 1, 1), "tanh", x, np.array([-3.0, -1, 1, 3]))
    assert critical_points(network, at=[1, 0, 2, 0]).points[0].kind == "not-critical"
