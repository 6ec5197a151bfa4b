"""Trained networks against a Hessian that shares no code with the product."""

import numpy as np
import pytest

from tests.truth import ROOT

XOR = ROOT / "sample_data/xor.npz"
SINC = ROOT / "sample_data/sinc.csv"


def gradient(w, x, y, hidden, activation, criterion):
    """Backpropagation by hand, in complex numbers, so that a complex step differentiates it."""
    ones = np.ones((len(x), 1))
    split = hidden * (x.shape[1] + 1)
    first = w[:split].reshape(hidden, -1)
    second = w[split:].reshape(-1, hidden + 1)
    z = np.c_[x, ones] @ first.T
    if activation == "tanh":
        h = np.tanh(z)
        slope = np.cosh(z) ** -2
    else:
        h = np.where(z.real > 0, z, 0)
        slope = np.where(z.real > 0, 1, 0)
    out = np.c_[h, ones] @ second.T
    if criterion == "squared":
        error = 2 * (out - y[:, None])
    else:
        error = np.exp(out) / np.exp(out).sum(axis=1, keepdims=True) - np.eye(out.shape[1])[y]
    back = error @ second[:, :-1] * slope
    return np.r_[(back.T @ np.c_[x, ones]).ravel(), (error.T @ np.c_[h, ones]).ravel()] / len(x)


@pytest.mark.parametrize(
    ("model", "activation", "criterion", "training"),
    [
        ("2-8-1", "tanh", "squared", "--lr 0.1 --momentum 0.9"),
        ("2-6-1", "tanh", "squared", "--lr 0.2 --batch-size 8 --epochs 300"),
        ("2-5-3", "tanh", "cross-entropy", "--lr 0.2 --momentum 0.9 --steps 1500"),
        ("2-8-3", "relu", "cross-entropy", "--lr 0.1 --momentum 0.9 --steps 1000"),
        ("1-128-1", "relu", "squared", "--lr 0.02 --momentum 0.9 --stop-gradient 0.003"),
    ],
)
def test_eigenvalues_are_the_hessians_own(precond, model, activation, criterion, training):
    x, y = np.load(XOR).values()
    y = y.ravel()
    data = XOR
    if criterion == "cross-entropy":
        data = "classes.csv"
        y = np.digitize(y, [-0.3, 0.3])
        np.savetxt(data, np.c_[y, x], delimiter=",", header="y,a,b", comments="")
    if model == "1-128-1":
        data = SINC
        x, y = np.loadtxt(SINC, delimiter=",", skiprows=1, unpack=True)
        x = x[:, None]
    loss = f"--model {model} --activation {activation} --loss {criterion} {training}"
    [run] = precond.json("descend", "--data", data, *loss.split())
    w = np.array(run["end"])
    _, hidden, _ = map(int, model.split("-"))
    settings = (x, y, hidden, activation, criterion)
    H = np.array([gradient(w + 1e-40j * e, *settings).imag * 1e40 for e in np.eye(len(w))])
    truth = np.linalg.eigvalsh(H)[::-1]
    ours = np.array(run["final"]["eigenvalues"])
    np.testing.assert_allclose(ours, truth, rtol=0, atol=1e-12 * truth[0])
    signs = np.where(abs(truth) > 1e-13 * truth[0], np.sign(truth), 0)
    np.testing.assert_array_equal(np.sign(ours), signs)
    assert run["final"]["minimum_ratio"] == (signs > 0).mean()
    length = np.linalg.norm(gradient(w, *settings))
    assert run["final"]["gradient_norm"] == pytest.approx(length)
    if "--stop-gradient" in training:
        assert run["stopped"] == "small-gradient"
        assert length < 0.003


def test_held_out_rows_are_not_trained_on(precond):
    x, y = np.arange(10.0), np.arange(10.0) ** 2
    np.savez("train.npz", x=x[:6], y=y[:6])
    np.savez("test.npz", x=x[6:], y=y[6:])
    fit = "descend", "(y - w*x)^2", "--data"
    [run] = precond.json(*fit, "train.npz", "--held-out", "test.npz")
    w = x[:6] @ y[:6] / (x[:6] @ x[:6])
    assert run["held_out_loss"] == pytest.approx(np.mean((y[6:] - w * x[6:]) ** 2))
    [run] = precond.json(*fit, "train.npz", "--held-out", 0.34)
    whole = np.mean((y[:6] - run["end"][0] * x[:6]) ** 2)
    assert (4 * run["final"]["value"] + 2 * run["held_out_loss"]) / 6 == pytest.approx(whole)
    assert "leaves some" in precond(*fit, "train.npz", "--held-out", 1, code=2).stderr
