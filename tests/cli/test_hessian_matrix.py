import shutil
from pathlib import Path

import numpy as np
import pytest

from precond_cli import InputError
from precond_cli.formats.storage.arrays import MemoryArray, element_of
from precond_cli.jobs.nested import with_blocks_joined
from tests.formats.forms import read_one

SAMPLES = Path(__file__).parents[2] / "sample_data"
DUMPS = Path(__file__).parents[1] / "data" / "hessians"


def with_spectrum(eigenvalues, dtype=np.float64):
    """Multiplied out in `dtype`, so that it is asymmetric and singular only up to rounding."""
    Q = np.linalg.qr(np.random.default_rng(0).normal(size=(len(eigenvalues),) * 2))[0]
    return (Q * eigenvalues).astype(dtype) @ Q.T.astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_stack(precond, device, dtype):
    ramp = np.linspace(3, 1, 40)
    spectra = np.array([ramp, -ramp[::-1], ramp - 1.51, ramp * (ramp > 2), 1e-30 * ramp, 0 * ramp])
    stack = np.array([with_spectrum(spectrum, dtype) for spectrum in spectra])
    np.save("H.npy", stack.reshape(2, 3, 40, 40))
    points = precond.json("hessian", "--matrix", "H.npy", "--device", device)
    kinds = ["minimum", "maximum", "saddle", "undecided", "minimum", "undecided"]
    assert [point["kind"] for point in points] == kinds
    assert [point["index"] for point in points] == [[i, j] for i in (0, 1) for j in (0, 1, 2)]
    for point, spectrum in zip(points, spectra, strict=True):
        tolerance = 100 * np.finfo(dtype).eps * abs(spectrum).max()
        np.testing.assert_allclose(point["eigenvalues"], spectrum, rtol=0, atol=tolerance)
        assert point["minimum_ratio"] == (spectrum > 0).mean()
        assert point["degenerate"] == (not spectrum.all())
        assert point["device"].startswith(device)
    escape = np.array(points[2]["escape"])
    assert escape @ stack[2] @ escape == pytest.approx(-0.51, rel=1e-5)


def test_noise_cannot_decide_unless_every_digit_is_trusted(precond):
    H = with_spectrum([1, -1e-10])
    np.savez("H.npz", double=H, single=H.astype(np.float32), huge=1e300 * H, whole=[[2, 1], [1, 2]])
    for options, of_doubles in [((), "undecided"), (("--zero-tolerance", 0), "saddle")]:
        points = precond.json("hessian", "--matrix", "H.npz", *options)
        assert [p["kind"] for p in points] == [of_doubles, "undecided", of_doubles, "minimum"]
        assert points[0]["eigenvalues"] == pytest.approx([1, -1e-10], rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "kinds", "size"),
    [
        ("steps-H.npz --gradient steps-g.h5", ["not-critical", "minimum"], 2),
        ("unconverged.npz:H --gradient unconverged.npz:g", ["not-critical"], 2),
        ("unconverged.npz:H --gradient unconverged.npz:g --gradient-tolerance 2", ["minimum"], 2),
        ("converged.npz:H --gradient converged.npz:g", ["minimum"], 4),
        ("water.npy", ["undecided"], 9),
        ("softmax.npy", ["undecided"] * 6, 3),
        ("finite-difference.npy", ["undecided"], 39),
        ("badly-scaled.npy", ["minimum"], 3),
        ("autodiff-3x2.npy", ["minimum"], 6),
        ("water-blocks.npy", ["undecided"], 9),
        ("h2-blocks.npy --layout blocks", ["undecided"], 6),
    ],
)
def test_real_dumps(precond, arguments, kinds, size):
    shutil.copytree(DUMPS, ".", dirs_exist_ok=True)
    points = precond.json("hessian", "--matrix", *arguments.split())
    assert [(p["kind"], len(p["eigenvalues"])) for p in points] == [(k, size) for k in kinds]
    for point in points:
        assert point["kind"] != "undecided" or "As noise, that leaves" in point["reason"]
    if "converged" in arguments:
        dump = np.load(arguments.partition(":")[0])
        step = np.linalg.solve(dump["H"].astype(float), dump["g"])
        assert points[0]["distance"] == pytest.approx(np.linalg.norm(step), rel=1e-4)


def test_two_layouts_are_not_chosen_between(precond):
    refusal = precond("hessian", "--matrix", DUMPS / "h2-blocks.npy", code=2).stderr
    assert "stack and blocks" in refusal
    assert "--layout" in refusal


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_trained_network_is_a_minimum(precond, dtype):
    np.save("H.npy", with_spectrum(np.geomspace(3e-5, 0.5, 20), dtype))
    np.save("g.npy", np.full(20, 4e-5 / 20**0.5, dtype))
    precond("hessian", "--matrix", "H.npy", "--gradient", "g.npy", "--expect", "minimum")


def test_the_gradient_is_assumed_zero_unless_given(precond):
    np.save("H.npy", 1e-12 * np.eye(2))
    np.save("g.npy", [1e-12, 0])
    assert "assumed zero" in precond("hessian", "--matrix", "H.npy", "--expect", "minimum").stdout
    given = precond("hessian", "--matrix", "H.npy", "--gradient", "g.npy").stdout
    assert "not-critical" in given
    assert "assumed" not in given


def test_the_samples_from_a_pipe(precond):
    done = precond.shell(
        f"cat '{SAMPLES}/hessians.npy' | precond hessian --matrix - --plot spectra.svg"
        f" --gradient '{SAMPLES}/hessian_gradients.npy'"
    )
    assert "Found 1 minimum, 2 saddles, 1 not-critical." in done.stdout, done.stderr
    assert "eigenvalue" in Path("spectra.svg").read_text()


@pytest.mark.parametrize(
    ("H", "g", "cause"),
    [
        ([[1, 0.5], [0, 1]], [0, 0], "H.npy: the matrix is not symmetric"),
        (np.ones((2, 3)), [0, 0], "H.npy: a Hessian is square"),
        ([np.eye(2), np.full((2, 2), np.nan)], np.zeros((2, 2)), "H.npy[1]: the matrix holds NaN"),
        (np.eye(2), [0, 0, 0], "g.npy: the gradient has shape (3,)"),
        (np.eye(2), [0, np.inf], "g.npy: the gradient holds NaN"),
    ],
)
def test_refusals(precond, H, g, cause):
    np.save("H.npy", H)
    np.save("g.npy", g)
    assert cause in precond("hessian", "--matrix", "H.npy", "--gradient", "g.npy", code=2).stderr


def test_a_tuple_of_blocks_is_one_saddle(precond):
    [point] = precond.json(
        "hessian", "--matrix", DUMPS / "blocks.pt", "--expect", "minimum", code=1
    )
    assert (point["kind"], point["eigenvalues"]) == ("saddle", pytest.approx([5, 5, -1, -1]))


def test_nested_hessians_and_gradients_are_pytorchs_flat_ones(precond):
    dump = DUMPS / "nested.pt"
    H, g = (read_one(f"{dump}:{name}/flat", min_dims=1).astype(float) for name in "Hg")
    points = precond.json("hessian", "--matrix", f"{dump}:H", "--gradient", f"{dump}:g")
    assert [point["name"] for point in points] == ["H/dict", "H/tuple", "H/flat", *["H/vmap"] * 2]
    points[-1:] = precond.json(
        "hessian", "--matrix", f"{dump}:H/flat", "--gradient", f"{dump}:g/tuple"
    )
    for point in points:
        spectrum = np.linalg.eigvalsh(H)[::-1]
        assert point["eigenvalues"] == pytest.approx(spectrum, abs=1e-6)
        assert point["distance"] == pytest.approx(np.linalg.norm(np.linalg.solve(H, g)), rel=1e-4)
        # It is not at rest, and still has its way down.
        assert (point["kind"], point["minimum_ratio"]) == ("not-critical", (spectrum > 0).mean())
        assert f"the gradient's length is {np.linalg.norm(g):.3g}" in point["reason"]
        assert point["escape"] @ H @ point["escape"] == pytest.approx(spectrum[-1], rel=1e-5)
        assert point["escape"] @ g < 0


def grid(**changes):
    blocks = {"0/0": 2, "0/1": 3, "1/0": 3, "1/1": 2} | changes
    return [
        named(name, factor * np.eye(2)) for name, factor in blocks.items() if factor is not None
    ]


def named(name, values):
    array = MemoryArray.of(values, element_of(values.dtype))
    array.path, array.name = "H.npz", name
    return array


@pytest.mark.parametrize(
    ("changes", "layout", "sizes"),
    [
        ({}, None, [4]),
        ({"other": 1}, None, [4, 2]),
        ({}, "stack", [2] * 4),
        ({"1/0": 1}, None, [2] * 4),
        ({"2/0": 3, "2/1": 3}, None, [2] * 6),
        ({"0/1": None, "1/0": None}, None, [2] * 2),
        ({"1/0": 3.01}, "autodiff", [4]),
    ],
)
def test_only_blocks_are_joined(changes, layout, sizes):
    assert [H.shape[0] for H in with_blocks_joined(grid(**changes), layout)] == sizes


@pytest.mark.parametrize(
    ("changes", "cause"), [({"1/0": None}, "1/0 is missing"), ({"1/0": 3.01}, "or separate")]
)
def test_doubtful_blocks_are_refused(changes, cause):
    with pytest.raises(InputError, match=cause):
        with_blocks_joined(grid(**changes), None)


def test_printed_decimals_make_no_saddle(precond):
    A = np.random.default_rng(1).normal(size=(6, 3)).round(4)
    np.savetxt("printed.csv", A @ A.T, fmt="%.3f", delimiter=",")
    report = precond("hessian", "--matrix", "printed.csv", "--expect", "undecided").stdout
    assert "0.5 (+ / 0 / -: 3 / 3 / 0); 3 too small to decide anything" in report
    assert "rounded to 3 decimals" in report
    precond("hessian", "--matrix", "printed.csv", "--zero-tolerance", 0, "--expect", "saddle")
