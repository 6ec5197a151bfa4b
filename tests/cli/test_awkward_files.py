"""Stored values that are not plainly the data are decoded or refused, never misread."""

import os

import h5py
import numpy as np
import pytest

from tests.formats.forms import read_one
from tests.truth import ROOT, gaussian, leave_one_out, worst_error

AWKWARD = ROOT / "tests/data/awkward"


def result(precond, *arguments):
    precond("precondition", *arguments, "-qfo", "P.npy")
    return np.load("P.npy")


def test_packed_integers_are_decoded(precond):
    decoded = result(precond, AWKWARD / "packed-decoded.npy")
    np.testing.assert_array_equal(result(precond, AWKWARD / "packed.nc"), decoded, strict=True)


def test_unsigned_packed_bytes_with_a_missing_value(precond):
    with h5py.File("R.nc", "w") as file:
        file["R"] = np.array([[1, 200], [130, 7]], np.uint8).view(np.int8)
        file["R"].attrs.update(_Unsigned="true", scale_factor=np.float32(0.5))
    np.testing.assert_array_equal(
        read_one("R.nc"), np.float32([[0.5, 100], [65, 3.5]]), strict=True
    )
    with h5py.File("R.nc", "a") as file:
        file["R"].attrs["missing_value"] = np.int8([3, 7])
    assert "fill value 7 at row 1, column 1" in precond("precondition", "R.nc", code=2).stderr


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("fill.nc", "the fill value -9999 at row 3, column 2"),
        ("unwritten-rows.nc", "the fill value 9.96921e+36 at row 10, column 0"),
        ("pandas-mixed.h5", "pandas frame"),
        ("sparse-bsr.npz", "sparse matrix"),
        ("classic.nc", "NetCDF-3"),
        ("float8.npy", "8-bit floats"),
        ("kaldiio-numpy.ark", "NumPy entries"),
    ],
)
def test_a_refusal_names_the_cause(precond, name, cause):
    message = precond("precondition", AWKWARD / name, "-o", "P.h5", code=2).stderr
    assert cause in message
    assert "hint:" in message
    assert os.listdir() == []


@pytest.mark.parametrize(("name", "absent"), [("fill.nc", [3]), ("unwritten-rows.nc", [10, 11])])
def test_masked_rows_may_lack_values(precond, name, absent):
    real = ~np.isin(np.arange(12), absent)
    np.save("mask.npy", real)
    with h5py.File(AWKWARD / name) as file:
        expected = leave_one_out(file["R"][:][real])
    assert worst_error(result(precond, AWKWARD / name, "--mask", "mask.npy")[real], expected) < 1e-7


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("fill", [0, -999])
def test_unwritten_chunks(precond, transposed, fill):
    R, real = gaussian(2, 30, 8), np.arange(30) < 20
    turn = (lambda a: a.mT) if transposed else (lambda a: a)
    with h5py.File("R.h5", "w") as file:
        chunks = turn(np.empty((1, 10, 8))).shape
        stored = file.create_dataset("x", turn(R).shape, "f4", chunks=chunks, fillvalue=fill)
        stored[0] = turn(R)[0]
        stored[(1, slice(None), slice(20)) if transposed else (1, slice(20))] = turn(R[1, :20])
    np.save("mask.npy", real)
    options = ["R.h5", *["--transpose"] * transposed]
    place = "row 0, column 20" if transposed else "row 20, column 0"
    message = precond("precondition", *options, code=2).stderr
    assert f"never written at {place} of matrix [1]" in message
    P = turn(result(precond, *options, "--mask", "mask.npy"))
    assert worst_error(P[1, :20], leave_one_out(R[1, :20])) < 1e-7


def test_a_virtual_dataset_answers_for_its_sources(precond, monkeypatch):
    os.mkdir("far")
    with h5py.File("far/source.h5", "w") as file:
        file.create_dataset("R", (20, 4), "f4", chunks=(5, 4))[:10] = gaussian(10, 4)
    with h5py.File("V.h5", "w") as file:
        for name, rows in (("written", 10), ("beyond", 12)):
            layout = h5py.VirtualLayout((rows, 4), "f4")
            layout[:] = h5py.VirtualSource("source.h5", "R", (20, 4))[:rows]
            file.create_virtual_dataset(name, layout)
    precond("precondition", "V.h5:written", code=2)
    precond.env["HDF5_VDS_PREFIX"] = "${ORIGIN}/far"
    assert worst_error(result(precond, "V.h5:written"), leave_one_out(gaussian(10, 4))) < 1e-7
    assert "never written at [10, 0]" in precond("precondition", "V.h5:beyond", code=2).stderr


def test_an_array_that_is_skipped_cannot_fail_its_file(precond):
    with h5py.File(AWKWARD / "plain.nc") as file:
        assert worst_error(result(precond, AWKWARD / "plain.nc"), leave_one_out(file["R"])) < 1e-7
    precond("verify", AWKWARD / "plain.nc", "P.npy")


@pytest.mark.parametrize("parts", [("data", "indices", "indptr"), ("data", "ir", "jc")])
def test_sparse_groups_of_anndata_and_matlab(precond, parts):
    with h5py.File("cells.h5", "w") as file:
        file.update({f"X/{part}": np.arange(4) for part in parts} | {"dense": gaussian(5, 3)})
        if "jc" in parts:
            file["X"].attrs["MATLAB_sparse"] = 4
    for address in ("cells.h5", "cells.h5:X"):
        assert "X: this is a sparse matrix" in precond("precondition", address, code=2).stderr
    precond("precondition", "cells.h5:dense")


def test_pytables_booleans_serve_as_a_mask(precond):
    address = f"{AWKWARD}/pytables-mask.h5:mask"
    flags, R = read_one(address) != 0, gaussian(40, 6, 3)
    assert 0 < flags.sum() < flags.size
    np.save("R.npy", R)
    assert (result(precond, "R.npy", "--mask", address).any(axis=-1) == flags).all()
    assert "mask (boolean)" in precond("precondition", AWKWARD / "pytables-mask.h5").stderr


def test_the_other_8_bit_float(precond):
    np.save("R.npy", gaussian(5, 3).astype(pytest.importorskip("ml_dtypes").float8_e5m2))
    assert "8-bit floats" in precond("precondition", "R.npy", code=2).stderr


@pytest.mark.parametrize("precision", ["double", "single"])
def test_a_subnormal_row(precond, device, precision):
    path, options = AWKWARD / "subnormal-row.npy", ["--device", device, "--precision", precision]
    expected = leave_one_out(np.load(path))
    assert worst_error(result(precond, path, *options), expected) < (
        1e-6 if precision == "double" else 1e-4
    )
    precond("verify", path, "P.npy", "--device", device)
