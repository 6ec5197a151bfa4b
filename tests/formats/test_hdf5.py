"""What is particular to HDF5 input: links, virtual datasets, chunks and MATLAB."""

import fcntl
import os
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from precond_cli.errors import InputError
from precond_cli.formats.hdf5 import datasets
from precond_cli.formats.inputs import open_array
from tests.formats.forms import clean, hdf5, matlab, piped, read_all, read_one, run_python

R = clean(6, 4)


def make(path, **members):
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(members)


def virtual(path, sources, rows=None, part=...):
    layout = h5py.VirtualLayout((rows or len(sources), *R.shape), np.float32)
    for index, source in enumerate(sources):
        layout[index] = h5py.VirtualSource(source, "layer/R", R.shape)[part]
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("V", layout)


def files_of(address):
    with open_array(address, notify=pytest.fail) as array:
        return {os.path.relpath(path) for path in array.files}


def test_nested_names_are_selected_with_or_without_the_slash():
    make("run.h5", **{"a/b/R": R, "a/é [0]": 2 * R, "c": 3 * R})
    assert list(read_all("run.h5")) == ["/a/b/R", "/a/é [0]", "/c"]
    assert list(read_all("run.h5:a/b/R")) == list(read_all("run.h5:/*/R")) == ["/a/b/R"]
    assert list(read_all("run.h5:/a")) == ["/a/b/R", "/a/é [0]"]
    assert_array_equal(read_one("run.h5:/a/é [0]"), 2 * R)
    with pytest.raises(InputError, match=r"the file has /a/b/R, /a/é \[0\], /c"):
        read_all("run.h5:/a/R")


def test_other_datasets_are_skipped_by_name():
    table = np.zeros((2, 2), [("a", "f4"), ("b", "i4")])
    others = {"null": h5py.Empty("f4"), "step": 3, "table": table, "text": "hello", "z": R * 1j}
    make("run.h5", R=R, kind=np.dtype("f4"), none=R[:0], **others)
    warnings = []
    assert list(read_all("run.h5", warnings)) == ["/R"]
    assert warnings == [
        "run.h5: skipped /none (empty), /null (empty), /step (0-D), /table (not numeric),"
        " /text (not numeric), /z (complex)"
    ]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_links_are_followed_from_any_folder_but_not_in_circles(compression):
    external = h5py.ExternalLink("other.h5", "/layer")
    links = {"g/loop": h5py.SoftLink("/g"), "soft": h5py.SoftLink("/g/R"), "far": external}
    make("dumps/run.h5", **{"g/R": R}, **links)
    hdf5("dumps/other.h5", 2 * R, compression=compression)
    found = read_all("dumps/run.h5")
    assert list(found) == ["/far/R", "/g/R", "/soft"]
    assert_array_equal(list(found.values()), [2 * R, R, R])
    assert files_of("dumps/run.h5:/far/R") == {"dumps/run.h5", "dumps/other.h5"}
    assert files_of("dumps/run.h5:/soft") == {"dumps/run.h5"}


def test_a_circle_of_external_links_ends():
    make("a.h5", R=R, b=h5py.ExternalLink("b.h5", "/"))
    make("b.h5", S=R, a=h5py.ExternalLink("a.h5", "/"))
    assert list(read_all("a.h5")) == ["/R", "/b/S"]


@pytest.mark.parametrize("link", [h5py.SoftLink("/gone"), h5py.ExternalLink("gone.h5", "/")])
def test_a_broken_link_is_an_error_wherever_it_could_hide_an_array(link):
    make("run.h5", **{"layer1/R": R, "layer2": link})
    for address in ("run.h5", "run.h5:layer2", "run.h5:layer2/R", "run.h5:layer*/R"):
        with pytest.raises(InputError, match=r"run.h5:/layer2: a broken link to .*gone"):
            read_all(address)
    assert_array_equal(read_one("run.h5:layer1/*"), R)


def test_a_pipe_cannot_bring_other_files():
    hdf5("other.h5", R)
    make("run.h5", **{"layer/R": 2 * R, "far": h5py.ExternalLink("other.h5", "/layer/R")})
    virtual("virtual.h5", ["other.h5"])
    for path, name in (("run.h5", "far"), ("virtual.h5", "V")):
        with piped(Path(path).read_bytes()) as pipe, pytest.raises(InputError, match="a pipe"):
            read_all(f"{pipe}:{name}")


@pytest.mark.parametrize("part", [..., np.s_[0:6, 0:4]])
def test_a_virtual_dataset_is_read_from_its_sources(part):
    os.mkdir("dumps")
    for scale, name in enumerate(("a.h5", "b.h5", "run.h5"), 1):
        hdf5(f"dumps/{name}", scale * R, compression="gzip" if scale == 1 else None)
    virtual("dumps/run.h5", ["a.h5", os.path.abspath("dumps/b.h5"), "."], part=part)
    assert_array_equal(read_one("dumps/run.h5:V"), [R, 2 * R, 3 * R])
    assert files_of("dumps/run.h5:V") == {"dumps/run.h5", "dumps/a.h5", "dumps/b.h5"}


@pytest.mark.parametrize("part", [..., np.s_[0:6, 0:4]])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (os.remove, "missing"),
        (lambda path: make(path, other=R), "missing"),
        (lambda path: os.truncate(path, 100), "unreadable"),
        (lambda path: hdf5(path, R[:3]), "too small"),
    ],
)
def test_a_virtual_dataset_without_its_source_is_refused(spoil, cause, part):
    hdf5("a.h5", R)
    hdf5("b.h5", R)
    virtual("run.h5", ["a.h5", "b.h5"], part=part)
    spoil("b.h5")
    with pytest.raises(InputError, match=f"b.h5:/?layer/R is.* {cause}"):
        read_all("run.h5")


def test_more_sources_than_open_files_are_never_read_as_zeros():
    sources = [f"{index}.h5" for index in range(80)]
    for source in sources:
        hdf5(source, R)
    virtual("virtual.h5", sources)
    make("links.h5", **{source: h5py.ExternalLink(source, "layer/R") for source in sources})
    script = """if True:
        from resource import RLIMIT_NOFILE, setrlimit
        from tests.formats.forms import read_all, read_one
        setrlimit(RLIMIT_NOFILE, (50, 200))
        print(len(read_all("links.h5:*.h5")))
        print(read_one("virtual.h5").any(axis=(1, 2)).sum())
        setrlimit(RLIMIT_NOFILE, (50, 50))
        try:
            read_one("virtual.h5")
        except RuntimeError as error:
            print(error.hint)
    """
    links, read, hint = run_python(script).splitlines()
    assert (links, read) == ("80", "80")
    assert "ulimit -n" in hint


def test_values_that_were_never_written_are_not_silent_zeros():
    hdf5("a.h5", R)
    virtual("run.h5", ["a.h5"], rows=2)
    with h5py.File("run.h5", "a") as file:
        file.create_dataset("blank", (6, 4), "f4")
        file.create_dataset("vast", (10**6, 10**6), "f4", chunks=(6, 4))[:6, :4] = R
        file.create_dataset("half", (12, 4), "f4", chunks=(6, 4))[:6] = R
    for name in ("blank", "vast"):
        with pytest.raises(InputError, match="never written"):
            read_all(f"run.h5:{name}")
    for name, absence in (
        ("half", "never written at row 6, column 0"),
        ("V", r"without a source at row 0, column 0 of matrix \[1\]"),
    ):
        with pytest.raises(InputError, match=absence):
            read_all(f"run.h5:{name}")


def test_values_in_a_raw_external_file():
    Path("values.bin").touch()
    hdf5("run.h5", R, external=[("values.bin", 0, h5py.h5f.UNLIMITED)])
    assert_array_equal(read_one("run.h5"), R)
    assert files_of("run.h5") == {"run.h5", "values.bin"}
    os.truncate("values.bin", 10)
    with pytest.raises(InputError, match="missing or truncated"):
        read_all("run.h5")


@pytest.mark.parametrize("chunks", [(64, 16, 8), (1, 32, 32), (8, 1, 32)])
@pytest.mark.parametrize("rows", [3, 32, 80])
def test_reading_in_blocks_does_not_unpack_chunks_over_and_over(chunks, rows, monkeypatch):
    stack = clean(64, 32, 32)
    hdf5("run.h5", stack, chunks=chunks, compression="gzip")
    unpacked, read_box = [], datasets._LibraryArray.read_box

    def counting(self, box):
        spans = zip(box, chunks, strict=True)
        unpacked.append(np.prod([-(-s.stop // step) - s.start // step for s, step in spans]))
        return read_box(self, box)

    monkeypatch.setattr(datasets._LibraryArray, "read_box", counting)
    table = np.empty((64 * 32, 32), np.float32)
    with open_array("run.h5", notify=pytest.fail) as array:
        for row in range(0, len(table), rows):
            array.read_into(table[row : row + rows], row)
    assert_array_equal(table.reshape(stack.shape), stack)
    assert sum(unpacked) <= 2 * stack.size / np.prod(chunks)


def test_matlab_text_and_empty_arrays_are_not_taken_for_numbers():
    matlab("run.mat", R)
    with h5py.File("run.mat", "a") as file:
        file["#refs#/a"] = R
        file["name"], file["none"] = np.ones((5, 1), "u2"), np.zeros(2, "u8")
        file["name"].attrs["MATLAB_class"] = np.bytes_("char")
        file["none"].attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_empty=1)
    warnings = []
    assert_array_equal(read_one("run.mat", warnings=warnings), R)
    assert "/name (a MATLAB char, not numeric), /none (empty)" in warnings[0]


def test_no_lock_is_needed():
    hdf5("run.h5", R, compression="gzip")
    virtual("virtual.h5", ["run.h5"])
    with open("run.h5") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert_array_equal(read_one("run.h5"), R)
        assert_array_equal(read_one("virtual.h5"), [R])  # Zeros, with h5py before 3.12.


def test_a_file_that_this_process_has_open():
    hdf5("run.h5", R)
    with h5py.File("run.h5") as file:
        assert_array_equal(read_one("run.h5"), R)
        assert_array_equal(file["layer/R"], R)


def test_a_plugin_filter_is_loaded_on_demand_and_named_when_missing():
    hdf5plugin = pytest.importorskip("hdf5plugin")
    hdf5("run.h5", np.ones((64, 64), np.float32), **hdf5plugin.Zstd())
    script = """if True:
        import sys
        from tests.formats.forms import read_one
        sys.modules["hdf5plugin"] = None
        try:
            read_one("run.h5")
        except RuntimeError as error:
            print(error, error.hint)
        del sys.modules["hdf5plugin"]
        print(read_one("run.h5").sum())
    """
    missing, total = run_python(script, HDF5_PLUGIN_PATH=".").splitlines()
    assert "filter 32015" in missing
    assert "install 'hdf5plugin>" in missing
    assert float(total) == 64 * 64
