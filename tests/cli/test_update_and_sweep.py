import os

import h5py
import numpy as np
import pytest

from tests.truth import gaussian, leave_one_out, worst_error


def angle(A, B):
    return np.degrees(np.arccos((A * B).sum() / np.linalg.norm(A) / np.linalg.norm(B)))


@pytest.mark.parametrize("outlier", [1, 1e6])
@pytest.mark.parametrize("N", [12, 90], ids=["wide", "tall"])
def test_update_against_literal_solves(precond, device, N, outlier):
    X, G = gaussian(N, 30), gaussian(N, 20, seed=1)
    X[2], G[5] = X[2] * outlier, G[5] * outlier
    np.savez("layer.npz", x=X, g=G)
    ones = np.c_[X, np.ones(N)]
    A, B = (leave_one_out(R, 4, rescale=True) for R in (ones, G))
    change = 0.5 * np.linalg.norm(A, axis=1) @ np.linalg.norm(B, axis=1)
    command = [
        "update",
        "layer.npz:x",
        "layer.npz:g",
        "--alpha",
        4,
        "--lr",
        0.5,
        "--device",
        device,
    ]
    [record] = precond.json(*command, "-o", "delta.npy", "--max-change", change / 4)
    assert worst_error(np.load("delta.npy"), 0.25 * 0.5 * B.T @ A) < 1e-6
    assert record["factor"] == pytest.approx(0.25)
    assert record["angle"] == pytest.approx(angle(B.T @ A, G.T @ ones))


def test_update_of_masked_minibatches_into_a_container(precond):
    X, G, mask = gaussian(2, 10, 3), gaussian(2, 10, 4, seed=1), np.arange(10) < 8
    np.savez("layer.npz", x=X, g=G, mask=mask)
    options = ["--flatten", "--batch-size", 12, "--mask", "layer.npz:mask", "--max-change", 1e9]
    assert (
        "2 updates of 4×4"
        in precond("update", "layer.npz:x", "layer.npz:g", "-o", "d.h5", *options).stdout
    )
    rows = np.c_[X[1, 2:8], np.ones(6)], G[1, 2:8]
    A, B = (leave_one_out(R, rescale=True) for R in rows)
    with h5py.File("d.h5") as file:
        assert worst_error(file["delta"][1], B.T @ A) < 1e-6
        assert file["factor"][:].tolist() == [1, 1]


def test_update_with_zero_gradients_and_bad_input(precond):
    np.savez("a.npz", x=gaussian(9, 3), zero=np.zeros((9, 2)), short=gaussian(8, 2))
    assert (
        "9 rows, but" in precond("update", "a.npz:x", "a.npz:short", "-o", "d.npy", code=2).stderr
    )
    precond("update", "a.npz:x", "a.npz:zero", "-o", "d.npy", "--lr", 0, code=2)
    assert os.listdir() == ["a.npz"]
    [record] = precond.json("update", "a.npz:x", "a.npz:zero", "-o", "d.npy")
    assert (record["angle"], record["factor"], np.load("d.npy").any()) == (None, 1, False)


@pytest.mark.parametrize("shape", [(50, 12), (12, 50)])
def test_sweep_against_literal_solves(precond, device, shape):
    (N, D), R = shape, gaussian(*shape).astype(float)
    R[1] *= 1e3
    np.save("R.npy", np.r_[R, np.ones((3, D))])
    np.save("mask.npy", np.arange(N + 3) < N)
    options = ["--alpha", "0.001,0.1,4", "--mask", "mask.npy", "--device", device]
    [record] = precond.json("sweep", "R.npy", *options)
    fisher = np.linalg.svd(R, compute_uv=False) ** 2 / (N - 1)
    for alpha, found in zip((0.001, 0.1, 4), record["sweep"], strict=True):
        lam, P = alpha * (R**2).mean(), leave_one_out(R, alpha)
        beta = np.quantile(1 + np.vecdot(R, P) / (N - 1), [0, 0.5, 1])
        assert list(found.pop("beta").values()) == pytest.approx(beta)
        assert found == pytest.approx(
            {
                "alpha": alpha,
                "lambda": lam,
                "condition": (lam + fisher[0]) / (lam + fisher[-1]),
                "effective_rank": (fisher / (fisher + lam)).sum(),
                "angle": angle(P, R),
            }
        )


def test_sweep_table_and_plot(precond):
    np.save("R.npy", gaussian(30, 20, 8))
    lines = precond("sweep", "R.npy", "--alpha", "4,0.1", "--plot", "sweep.png").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["R.npy:", "α", "4", "0.1", "Wrote"]
    assert (precond.folder / "sweep.png").read_bytes().startswith(b"\x89PNG")
    precond("sweep", "R.npy", "--alpha", "1e308", code=3)
    for bad in ("1,,2", "1,-2"):
        assert "--alpha" in precond("sweep", "R.npy", "--alpha", bad, code=2).stderr
