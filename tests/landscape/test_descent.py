import numpy as np
import pytest

from precond_cli.landscape.descent import Descent, Path, Schedule, minibatches
from precond_cli.landscape.losses.formula_loss import formula_loss
from precond_cli.landscape.losses.network import Network


def descend(loss, start, lr=0.05, momentum=0, batch_size=None, steps=3000, escape=False):
    loss = formula_loss(loss, None, {}) if isinstance(loss, str) else loss
    schedule = Schedule(lr, momentum, batch_size, steps, tolerance=1e-8, escape=escape)
    rng = np.random.default_rng(0)
    return Descent(loss, loss.value_and_gradient, np.array(start, float), schedule, rng).run()


@pytest.mark.parametrize(
    ("formula", "start", "settings", "stopped", "kind", "at"),
    [
        ("x^2 - y^2", [1, 0], {}, "saddle", "saddle", [0, 0]),
        ("x^2 - y^2", [1, 0], {"escape": True}, "diverged", "not-critical", None),
        ("(x^2 - 1)^2", [0], {}, "maximum", "maximum", [0]),
        ("(x^2 - 1)^2", [0], {"escape": True}, "converged", "minimum", [1]),
        ("(x^2 - 1)^2", [1e-12], {}, "converged", "minimum", [1]),
        ("x^6 - x^4", [0], {"escape": True}, "converged", "minimum", [(2 / 3) ** 0.5]),
        ("x^3 + x^4", [0], {"escape": True}, "converged", "minimum", [-0.75]),
        ("(x - 1)^2 + y^2", [1 + 1e-10, 1e-10], {}, "converged", "minimum", [1, 0]),
        ("(x - 1000000)^2", [0], {}, "converged", "minimum", [1e6]),
        ("1e-12*x^2", [1], {"lr": 1e11}, "converged", "minimum", [0]),
        ("1e-12*x^2", [0.01], {}, "out-of-steps", "not-critical", None),
        ("x^2", [0.01], {"lr": 1e-30}, "stalled", "not-critical", [0.01]),
        ("x^2", [1], {"lr": 1}, "out-of-steps", "not-critical", [1]),
        ("exp(-x)", [0], {"lr": 25, "steps": 50}, "out-of-steps", "not-critical", None),
        ("exp(-x^2)", [40], {}, "stalled", "not-critical", [40]),
        ("sqrt(x^2 + y^2)", [0, 0], {}, "stalled", "minimum", [0, 0]),
        ("log(x)", [1], {}, "diverged", "not-critical", None),
        # The second step lands on the minimum, but momentum carries it past.
        (
            "x^2",
            [1],
            {"lr": 0.25, "momentum": 0.5, "steps": 9},
            "out-of-steps",
            "not-critical",
            None,
        ),
    ],
)
def test_why_it_stops(formula, start, settings, stopped, kind, at):
    outcome = descend(formula, start, **settings)
    assert (outcome.stopped, outcome.final.kind) == (stopped, kind)
    assert at is None or outcome.final.at == pytest.approx(at, rel=1e-12)


def test_it_escapes_one_point_after_another():
    outcome = descend("(x^2 - 1)^2 + (y^2 - 4)^2", [0, 0], lr=0.02, escape=True)
    left = [(point.kind, point.at) for _, point in outcome.escapes]
    assert left == [("maximum", (0, 0)), ("saddle", (0, 2))]
    assert outcome.final.at == (1, 2)


def test_small_batches_leave_a_point_where_only_the_mean_gradient_vanishes():
    loss = formula_loss("(w^2 - 1)^2 + a*w", None, {"a": [-0.1, 0.1]})
    assert descend(loss, [0]).stopped == "maximum"
    [w] = descend(loss, [0], batch_size=1, steps=200).final.at
    assert abs(w) == pytest.approx(1, abs=0.01)


def test_a_network_that_diverges_is_still_described():
    rng = np.random.default_rng(0)
    network = Network([2, 8, 1], "tanh", rng.normal(size=(20, 2)), rng.normal(size=20))
    for _ in range(5):
        assert descend(network, rng.normal(size=33), lr=1).stopped == "diverged"


def test_each_epoch_has_every_row_once_in_a_new_order():
    batches = minibatches(rows=10, size=4, rng=np.random.default_rng(0))
    epochs = [[next(batches) for _ in range(3)] for _ in range(4)]
    assert [len(batch) for batch in epochs[0]] == [4, 4, 2]
    orders = {tuple(np.concatenate(epoch)) for epoch in epochs}
    assert [sorted(order) for order in orders] == [list(range(10))] * 4


def test_a_long_path_is_thinned_evenly_and_keeps_its_ends():
    path = Path(0, most=10)
    for step in range(1, 500):
        path.add(step, step)
        assert path.points == path.steps
        assert (path.steps[0], path.steps[-1]) == (0, step)
        assert len(set(np.diff(path.steps[:-1]))) <= 1
        assert min(step, 5) < len(path.steps) <= 11
