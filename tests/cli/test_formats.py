"""Dumps as people save them give the clean file's result, through the real command."""

import io
import json
import os
import pickle
import random
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.formats.forms import ARK, DATA, FORMS, STACK_FORMS, clean, npy, read_all, read_one
from tests.truth import worst_error

R = clean(12, 5)


def P_of(precond, values):
    np.save("clean.npy", values)
    precond("precondition", "clean.npy", "-o", "clean-P.npy", "-f", "-q")
    return np.load("clean-P.npy")


def assert_same_rows(P, expected):
    """Equal, but for one rounding to float32."""
    assert worst_error(P, expected) <= 2.0**-23


@pytest.mark.parametrize(
    ("forms", "values"), [(FORMS, R), (STACK_FORMS, clean(2, 3, 4, 9))], ids=["matrix", "stack"]
)
def test_every_form_gives_the_clean_result(precond, forms, values):
    expected = P_of(precond, values)
    for name, save in forms.items():
        save(f"{name}.dump", values)
    dumps = [f"{name}.dump" for name in forms]
    done = precond("precondition", *dumps, "--out-dir", "out", "--format", "npy", "-q")
    assert done.stderr == ""
    doubles = {"npy-float64", "npy-fortran-big-endian", "kaldi-double"}
    for name in forms:
        P = np.load(f"out/{name}.npy")
        assert P.dtype == (np.float64 if name in doubles else np.float32), name
        assert_same_rows(P, expected)


def test_float16_whose_gram_matrix_would_overflow(precond):
    large = (256 * R).astype(np.float16)
    assert_same_rows(P_of(precond, large), P_of(precond, large.astype(np.float32)))


def test_appended_records_are_all_preconditioned(precond):
    npy("log.npy", R, R.T)
    precond("precondition", "log.npy", "-o", "out.h5")
    with h5py.File("out.h5") as file:
        assert_array_equal(file["P"], P_of(precond, R))
        assert_same_rows(file["arr_1/P"][()], P_of(precond, R.T.copy()))
    assert len(precond.json("verify", "log.npy", "out.h5")) == 2
    assert "holds one array" in precond("precondition", "log.npy", "-o", "P.npy", code=2).stderr
    assert not Path("P.npy").exists()


@pytest.mark.parametrize("name", ["text", "compressed", "compressed-1byte"])
def test_kaldi_archives_keep_their_keys(precond, name):
    precond("precondition", ARK / f"{name}.ark", "-o", "P.ark")
    precond("precondition", ARK / f"{name}.npz", "-o", "clean.ark")
    assert list(read_all("P.ark")) == ["utt1", "utt2", "utt3"]
    assert Path("P.ark").read_bytes() == Path("clean.ark").read_bytes()


def test_links_are_followed_protected_and_never_silently_broken(precond):
    FORMS["hdf5"]("other.h5", R)
    with h5py.File("run.h5", "w") as file:
        file.update(far=h5py.ExternalLink("other.h5", "/layer"), bias=R[0])
    done = precond("precondition", "run.h5", "-o", "out.npz")
    assert "skipped /bias (1-D)" in done.stderr
    assert_array_equal(read_one("out.npz:far/R/P"), P_of(precond, R))
    assert "overwrite" in precond("precondition", "run.h5", "-fo", "other.h5", code=2).stderr
    assert_array_equal(read_one("other.h5"), R)
    os.remove("other.h5")
    assert "broken link to other.h5" in precond("precondition", "run.h5", code=2).stderr


def test_a_pickle_is_refused_with_the_line_that_converts_it(precond):
    Path("R.pkl").write_bytes(pickle.dumps(R))
    done = precond("precondition", "R.pkl", "-o", "P.npy", code=2)
    assert done.stderr.startswith("precond: error: R.pkl: ")
    assert "pickle.load(" in done.stderr
    assert not Path("P.npy").exists()


def test_awkward_paths_and_names(precond):
    path, name = "run 1: [é].h5", "/dense [red]/kernel:0"
    with h5py.File(path, "w") as file:
        file.update({name: R, "other": R})
    done = precond("precondition", f"{path}:{name}", "-o", "out: [é].h5")
    assert f"{path}:{name}" in done.stdout
    assert_array_equal(read_one(f"out: [é].h5:{name}/P"), P_of(precond, R))
    precond("verify", f"{path}:{name}", "out: [é].h5")


@pytest.mark.parametrize("format", ["npz", "h5", "npy"])
def test_a_name_from_a_file_cannot_escape_the_folder(precond, format):
    record = io.BytesIO()
    np.save(record, R)
    with zipfile.ZipFile("run.npz", "w") as archive:
        archive.writestr("../../escaped.npy", record.getvalue())
    precond("precondition", "run.npz", "--out-dir", "a/b", "--format", format)
    files = {str(path) for path in Path().rglob("*") if path.is_file()}
    assert files == {"run.npz", f"a/b/run.{format}"}
    assert not any(".." in (name or "") for name in read_all(f"a/b/run.{format}", []))


def test_damaged_files_fail_one_by_one_and_leave_no_output(precond):
    chance, inputs = random.Random(0), []
    for name, save in FORMS.items():
        save("intact", R)
        data = Path("intact").read_bytes()
        for trial in range(6):
            damaged = bytearray(data[: chance.randrange(len(data) - 1)] if trial < 2 else data)
            if trial >= 2:
                damaged[chance.randrange(min(len(data), 10**trial))] ^= 1 << chance.randrange(8)
            inputs.append(f"{name}-{trial}")
            Path(inputs[-1]).write_bytes(damaged)
    done = precond.shell(
        f"precond precondition {' '.join(inputs)} --out-dir out --keep-going --json"
    )
    records = map(json.loads, done.stdout.splitlines())
    failed = {record["input"]: record["exit"] for record in records if "error" in record}
    # A flipped exponent is a valid read of a value that can be too extreme to work with.
    assert done.returncode in (2, 3)
    assert set(failed.values()) <= {2, 3}
    assert all(failed[name] == 2 for name in inputs if name.endswith(("-0", "-1")))
    assert set(os.listdir("out")) == {f"{name}.h5" for name in inputs if name not in failed}


@pytest.mark.parametrize("format", ["h5", "npz"])
def test_the_layout_of_a_result_file(precond, format):
    np.savez("run.npz", **{"layer1/R": clean(2, 6, 4), "x": R})
    precond("precondition", "run.npz", "--eigs", "--lambda", 2, "-o", f"out.{format}")
    with (h5py.File if format == "h5" else np.load)(f"out.{format}") as file:
        fields = ("P", "gamma", "beta", "lambda", "scale", "eigenvalues")
        shapes = {name: [file[f"{name}/{f}"].shape for f in fields] for name in ("layer1/R", "x")}
        settings = file.attrs if format == "h5" else file
        assert (settings["format_version"], settings["fixed_lambda"]) == (1, 2)
        assert_allclose(file["layer1/R/lambda"], [2, 2], rtol=0)
    assert shapes == {
        "layer1/R": [(2, 6, 4), (2, 6), (2, 6), (2,), (2,), (2, 4)],
        "x": [(12, 5), (12,), (12,), (), (), (5,)],
    }


@pytest.mark.parametrize("format", ["h5", "npz"])
def test_results_of_format_version_1_still_verify_under_their_own_settings(precond, format):
    (record,) = precond.json("verify", ARK / "single.npy", DATA / f"result-v1.{format}")
    assert record["passed"]
    assert record["max_error"] < 1e-6
