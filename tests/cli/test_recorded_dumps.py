"""Dumps of the first release with `record`, which every later one must open, and their padding."""

import h5py
import numpy as np
import pytest

from tests.formats.forms import read_all, read_one
from tests.truth import ROOT, gaussian, leave_one_out

RELEASED = ROOT / "tests/data/released"


def true_signals():
    """Those of Linear(4, 5, bias=False), Tanh and Linear(5, 3), under a masked sum of sines."""
    start = f"{RELEASED}/start.pt"
    x, mask = read_one(f"{start}:x"), np.arange(6) < np.array([[6], [4]])
    first, second = read_one(f"{start}:model/0.weight"), read_one(f"{start}:model/2.weight")
    hidden = np.tanh(x @ first.T)
    output = hidden @ second.T + read_one(f"{start}:model/2.bias", min_dims=1)
    of_output = np.cos(output) * mask[..., None]
    of_hidden = of_output @ second * (1 - hidden**2)
    return {"0.input": x, "0.grad": of_hidden, "2.input": hidden, "2.grad": of_output}, mask


def true_delta(X, G):
    return leave_one_out(G, 4, rescale=True).T @ leave_one_out(X, 4, rescale=True)


@pytest.mark.parametrize("suffix", ["h5", "npz"])
def test_a_released_dump_opens_whole(precond, suffix):
    dump, (signals, real) = f"{RELEASED}/dump.{suffix}", true_signals()
    for name, values in signals.items():
        np.testing.assert_allclose(read_one(f"{dump}:{name}"), values, atol=1e-14)
    np.testing.assert_array_equal(read_one(f"{dump}:mask"), real)
    extras = "--mask", f"{dump}:mask", "--labels", f"{dump}:tokens"
    [found] = precond.json("precondition", f"{dump}:0.input", *extras)
    for row in found["largest_beta"]:
        assert row["label"] == "abcdéfghij__"[row["row"]]

    done = precond("update", f"{dump}:*.input", f"{dump}:*.grad", "--alpha", 4, "-o", "d.npz")
    assert "warning" not in done.stderr
    first, second = (delta for _, delta in sorted(read_all("d.npz:*delta").items()))
    without_bias = true_delta(signals["0.input"][real], signals["0.grad"][real])
    np.testing.assert_allclose(first, np.c_[without_bias, np.zeros(5)], atol=1e-12)
    with_ones = np.c_[signals["2.input"][real], np.ones(10)]
    np.testing.assert_allclose(second, true_delta(with_ones, signals["2.grad"][real]), atol=1e-12)


def test_zero_gradients_are_padding_beside_a_mask_and_in_panels(precond, device):
    X, G = gaussian(60_000, 7), gaussian(60_000, 5, seed=1)
    G[100:] = 0
    G[-20:] = gaussian(20, 5, seed=2)
    mask = np.arange(len(X)) % 3 > 0
    with h5py.File(RELEASED / "dump.h5") as released, h5py.File("d.h5", "w") as dump:
        dump.attrs.update(released.attrs)
        dump.update({"a.input": X, "a.grad": G, "mask": mask})
    options = "--alpha", 4, "--mask", "d.h5:mask", "--device", device, "--max-memory", "16M"
    precond("update", "d.h5:a.input", "d.h5:a.grad", *options, "-o", "delta.npy")
    real = mask & G.any(axis=1)
    expected = true_delta(np.c_[X[real], np.ones(real.sum())], G[real])
    np.testing.assert_allclose(np.load("delta.npy"), expected, atol=1e-10)
