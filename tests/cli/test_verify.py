import h5py
import numpy as np
import pytest

from tests.truth import DUMPS, KALDI_CASES, float32_formula, gaussian, leave_one_out


def test_one_bad_row_in_a_stack_is_named(precond, device):
    np.save("R.npy", gaussian(40, 100, 30))
    precond("precondition", "R.npy", "-o", "P.npy")
    P = np.load("P.npy")
    P[17, 63] *= 1 + 5e-4
    P[30, 2, 5] = np.nan
    np.save("P.npy", P)
    records = precond.json("verify", "R.npy", "P.npy", "--device", device, code=1)
    failed = [(r["index"], r["worst_row"], r["failed_rows"]) for r in records if not r["passed"]]
    assert failed == [([17], 63, 1), ([30], 2, 1)]
    assert records[17]["max_error"] == pytest.approx(5e-4, rel=1e-3)
    assert (records[30]["max_error"], records[17]["explanation"]) == (None, None)
    assert "2 of 40 matrices, 2 of 4,000 rows" in precond("verify", "R.npy", "P.npy", code=1).stdout
    for method in ("certified", "direct"):
        command = ["verify", "R.npy", "P.npy", "--method", method, "--rows"]
        assert precond.json(*command, "0,5,10:63")[0]["checked_rows"] == 55
        precond(*command, "60:", code=1)


def test_the_float32_formula_fails_from_rounding(precond):
    np.save("P.npy", float32_formula(np.load(DUMPS[0]), 1e-3))
    [record] = precond.json("verify", DUMPS[0], "P.npy", "--alpha", 0.001, code=1)
    assert record["explanation"]["cause"] == "rounding"


def test_the_flags_that_it_prints_do_pass(precond):
    pair = [f"{KALDI_CASES}:/07_relu_48x96_alpha-rescaled/{name}" for name in "RP"]
    [record] = precond.json("verify", *pair, code=1)
    why = record["explanation"]
    assert (why["cause"], why["alpha"], why["rescaled"]) == ("settings", 4, True)
    precond("verify", *pair, *why["message"].split("It passes with: ")[1].split())


def test_arrays_are_paired_by_name(precond):
    a, b = gaussian(9, 4), gaussian(9, 4, seed=1)
    np.savez("R.npz", a=a, b=b)
    with h5py.File("P.h5", "w", track_order=True) as file:
        file["b"], file["a"] = leave_one_out(b), leave_one_out(a)
    assert [record["name"] for record in precond.json("verify", "R.npz", "P.h5")] == ["a", "b"]
    precond("verify", "R.npz:b", "P.h5:b")
    precond("verify", "R.npz:b", "P.h5:a", code=1)
    rescaled = f"{KALDI_CASES}:*_alpha-rescaled"
    for results in (rescaled, f"{rescaled}/P"):
        assert len(precond.json("verify", f"{rescaled}/R", results, "--alpha", 4, "--rescale")) == 6
    for format in ("npy", "ark", "h5"):
        piped = f"precond precondition R.npz -qo - --format {format} | precond verify R.npz -"
        assert "all 2 matrices" in precond.shell(piped).stdout


def test_our_own_archives_of_stacks_and_records(precond):
    with open("R.npy", "wb") as file:
        for shape in ((9, 4), (3, 4, 9, 4), (5, 6)):
            np.save(file, gaussian(*shape))
    np.savez("R.npz", **{"my layer": gaussian(14, 9, 4)})
    for source in ("R.npy", "R.npz"):
        piped = f"precond precondition {source} -qo - --format ark | tee P.ark"
        assert "all 14 matrices" in precond.shell(f"{piped} | precond verify {source} -").stdout
        assert "all 14 matrices" in precond("verify", source, "P.ark").stdout


@pytest.mark.parametrize("field", ["gamma", "beta"])
def test_recorded_settings_apply_and_stored_fields_are_checked(precond, field):
    np.savez("R.npz", x=gaussian(3, 20, 8))
    precond("precondition", "R.npz", "-o", "out.h5", "--lambda", 3, "--rescale", "--batch-size", 7)
    assert len(precond.json("verify", "R.npz", "out.h5")) == 9
    with h5py.File("out.h5", "r+") as file:
        file[f"x/{field}"][2, 15] *= 1.001
    records = precond.json("verify", "R.npz", "out.h5", code=1)
    assert [record["faults"] for record in records] == [{}] * 8 + [{field: 1}]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["R.npy", "T.npy"], "P looks transposed"),
        (["ab.npz", "a.npz"], "ab.npz:b: nothing in a.npz goes with this array"),
        (["a.npz", "ab.npz"], "ab.npz:b: nothing in a.npz goes with this array"),
        (["ab.npz", "R.npy"], "ab.npz:b: nothing in R.npy"),
        (["R.npy", "ab.npz"], "it has a, b"),
        (["R.npy", "diagnostics.h5"], "nothing in diagnostics.h5"),
        (["nan.npy", "R.npy"], "NaN at row 0, column 0"),
        (["nan.npy", "R.npy", "--method", "direct"], "NaN at row 0, column 0"),
        (["R.npy", "--rows", "9"], "the last is 8"),
        (["R.npy", "--rows", "5:5"], "--rows must be"),
        (["R.npy", "--rtol", "-1"], "--rtol"),
        (["R.npy", "--method", "guess"], "--method"),
        (["-", "-"], "only once"),
    ],
)
def test_bad_input_is_exit_2(precond, arguments, cause):
    R = gaussian(9, 4)
    for name, array in {"R": R, "T": R.T, "nan": R * np.nan}.items():
        np.save(name, array)
    np.savez("a.npz", a=R)
    np.savez("ab.npz", a=R, b=R)
    if "diagnostics.h5" in arguments:
        precond("precondition", "R.npy", "--diagnostics", "diagnostics.h5")
    assert cause in precond("verify", *arguments, code=2).stderr
