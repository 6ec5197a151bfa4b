"""A right P passes in any type, a wrong one never does, and a cause that is named is the cause."""

import numpy as np
import pytest

import precond_cli
from tests.formats.forms import read_one
from tests.truth import DUMPS, ROOT, float32_formula, gaussian, leave_one_out

ml_dtypes = pytest.importorskip("ml_dtypes")

R = gaussian(64, 16)
RIGHT = leave_one_out(R)


def why(precond, P, *options, R=R):
    np.save("R.npy", R)
    np.save("P.npy", P)
    [record] = precond.json("verify", "R.npy", "P.npy", *options, code=1)
    return record["explanation"] and (
        record["explanation"]["cause"],
        record["explanation"]["message"],
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.int16])
def test_a_correctly_rounded_p_passes_subnormals_included(precond, dtype):
    gradients = np.load(ROOT / "sample_data/whisper_tiny_enc2_fc1_output_grads.npy")
    gradients *= 1e4 if dtype == np.int16 else 1
    exact = precond_cli.precondition(gradients.astype(float), 4, True).P
    P = (exact.round() if dtype == np.int16 else exact).astype(dtype)
    np.savez("pair.npz", R=gradients, P=P)
    command = ["verify", "pair.npz:R", "pair.npz:P", "--alpha", 4, "--rescale"]
    [record], found = precond.json(*command), precond_cli.verify(gradients, P, 4, True)
    assert (found.passed, found.rtol) == (True, record["rtol"])
    assert precond_cli.verify(
        gradients[:9, :50], precond_cli.precondition(gradients[:9, :50], 4, True)
    )
    assert not precond_cli.verify(gradients, (1.1 * exact).astype(dtype), 4, True)


@pytest.mark.parametrize("name", ["compressed", "compressed-1byte"])
def test_kaldis_compression_of_a_right_p_passes(precond, name):
    """With a huge α, the rescaled P is R, so the archive's source serves as the input."""
    folder = ROOT / "tests/data/ark"
    np.save("R.npy", read_one(f"{folder}/float.ark:utt1"))
    pair = ["R.npy", f"{folder}/{name}.ark:utt1", "--rescale", "--rtol", "1e-5"]
    precond("verify", *pair, "--alpha", "1e9")
    precond("verify", *pair, code=1)


def test_zeros_never_pass(precond):
    zeros = np.zeros(R.shape)
    assert why(precond, zeros, "--rescale", R=R.astype(float) * 1e-170)[0] == "zero"
    assert why(precond, zeros.astype(np.float16), "--rescale", R=R * 1e-12)[0] == "zero"
    assert why(precond, zeros, "--rtol", 2)[0] == "zero"


@pytest.mark.parametrize("factor", [2, -1, 1 / 63])
def test_a_multiple_is_reported_of_the_flags_given(precond, factor):
    P = factor * leave_one_out(R, 4, rescale=True)
    message = f"P is {factor:.6g} times the result of --alpha 4 --rescale."
    assert why(precond, P, "--alpha", 4, "--rescale") == ("scale", message)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_values_that_were_rounded_and_stored_wider(precond, dtype):
    cause, message = why(precond, RIGHT.astype(dtype).astype(np.float32))
    assert cause == "rounding"
    assert f"rounded to {np.dtype(dtype).name}" in message
    cause, message = why(precond, leave_one_out(R, 4, rescale=True).astype(dtype).astype(float))
    assert cause == "settings"
    assert "--alpha 4 --rescale" in message


@pytest.mark.parametrize("shape", [(64, 16), (16, 64)])
@pytest.mark.parametrize(
    ("in_G", "in_beta", "place"),
    [(0, 0, "throughout"), (0, 1, "in the smoothed matrix"), (1, 0, "in β")],
)
def test_n_for_n_minus_one(shape, in_G, in_beta, place):
    X, (N, D) = gaussian(*shape).astype(float), shape
    Q = X @ np.linalg.inv(4 * (X**2).mean() * np.eye(D) + X.T @ X / (N - in_G))
    gamma = np.vecdot(X, Q)[:, None]
    found = precond_cli.verify(X, Q * (1 + gamma / (N - in_beta - gamma)), 4).explanation
    assert (found.cause, found.message.endswith(f"{place}.")) == ("n-for-n-1", True)


def test_padding_that_is_not_zero_is_the_cause_only_if_it_is_all(precond):
    np.save("mask.npy", np.arange(64) < 50)
    for alpha, expected in ((0.1, "padding"), (4, None)):
        found = why(precond, np.r_[leave_one_out(R[:50], alpha), R[50:]], "--mask", "mask.npy")
        assert (found and found[0]) == expected


@pytest.mark.parametrize("path", DUMPS, ids=lambda path: path.stem)
def test_float32_rounding_is_recognised_however_long_the_rows(path):
    X = np.load(path)
    assert precond_cli.verify(X, float32_formula(X, 0.01), 0.01).explanation.cause == "rounding"


def test_noise_well_above_float32s_is_not_called_rounding():
    X = gaussian(128, 768)
    noisy = precond_cli.precondition(X).P * (1 + 1e-3 * gaussian(128, 768, seed=1))
    assert precond_cli.verify(X, noisy).explanation is None


def test_a_summary_of_many_shapes_gives_none(precond):
    np.savez("R.npz", a=gaussian(9, 4), b=gaussian(5, 7))
    assert "columns" not in precond("verify", "R.npz").stdout


@pytest.mark.parametrize("lr", [1e-20, 1e-300])
def test_an_update_that_underflows_is_refused(precond, lr):
    np.savez("layer.npz", x=R, g=R * np.float32(1e-30))
    done = precond("update", "layer.npz:x", "layer.npz:g", "--lr", lr, "-o", "d.npy", code=3)
    assert "outside the range of float32" in done.stderr
