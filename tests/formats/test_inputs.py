"""Addresses, the choice of arrays, and what is refused."""

import bz2
import io
import os
import pickle
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from precond_cli.errors import InputError
from precond_cli.formats.addresses import parse_address
from precond_cli.formats.inputs import open_array, open_arrays
from tests.formats.forms import (
    FORMS,
    clean,
    kaldi_binary,
    kaldi_text,
    npy,
    piped,
    read_all,
    read_one,
    run_python,
    safetensors_by_hand,
)

R = clean(4, 3)


def refusal(address, **options):
    with pytest.raises(InputError) as caught:
        read_all(address, **options)
    return caught.value


def test_the_longest_path_that_exists_wins():
    Path("a").touch()
    Path("a:b [é].h5").touch()
    assert parse_address("a:b [é].h5")[:2] == ("a:b [é].h5", None)
    assert parse_address("a:b [é].h5:/dense/kernel:0")[:2] == ("a:b [é].h5", "/dense/kernel:0")
    assert parse_address("a:x")[:2] == ("a", "x")
    assert parse_address("-:utt*")[:2] == ("-", "utt*")
    assert parse_address("missing:x")[:2] == ("missing:x", None)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("x1", ["x1"]),
        ("x[1]", ["x[1]"]),
        ("x[12]", ["x1", "x2"]),
        ("layer1", ["layer1/R"]),
        ("/layer1/R", ["layer1/R"]),
        ("*/R", ["layer1/R", "layer10/R"]),
        ("layer?", ["layer1/R"]),
    ],
)
def test_names_globs_and_groups(pattern, names):
    np.savez("run.npz", **dict.fromkeys(["x1", "x2", "x[1]", "layer1/R", "layer10/R"], R))
    assert list(read_all(f"run.npz:{pattern}")) == names


def test_a_bare_container_says_what_it_skips():
    others = {"b": R[0], "z": R * 1j, "s": "text", "o": np.array([{}]), "e": R[:0], "m": R > 0}
    np.savez("run.npz", R=R, **others)
    warnings = []
    assert list(read_all("run.npz", warnings)) == ["R"]
    (line,) = warnings
    assert line.startswith("run.npz: skipped b (1-D), z (complex), s (text")
    assert all(part in line for part in ("o (pickled", "e (empty", "m (boolean)"))
    assert_array_equal(read_one("run.npz:m"), R > 0)
    assert_array_equal(read_one("run.npz:b", min_dims=1), R[0])


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (R[0], "1-D"),
        (R[0, 0], "0-D"),
        (R[:0], "empty"),
        (R * 1j, "complex"),
        (R.astype(str), "not numeric"),
        (R.astype("M8[s]"), "not numeric"),
        (np.zeros((2, 2), [("shape", "f4")]), "structured"),
        (R.astype(object), "pickled"),
    ],
)
def test_an_unusable_array_is_an_error_alone_or_by_name(values, cause):
    np.save("bad.npy", values)
    np.savez("run.npz", good=R, bad=values)
    for address in ("bad.npy", "run.npz:bad"):
        error = refusal(address)
        assert error.where == address
        assert cause in error.cause
        assert pickle.loads(pickle.dumps(error)).cause == error.cause


def test_what_is_there_is_listed():
    np.savez("run.npz", a=R[0], b=R[0])
    assert "the file has a, b" in refusal("run.npz:c").cause
    assert "a (1-D), b (1-D)" in refusal("run.npz").cause
    np.savez("none.npz")
    assert "no arrays" in refusal("none.npz").cause


def test_one_array_means_exactly_one():
    np.savez("run.npz", a=R, b=R)
    with (
        pytest.raises(InputError, match="several: a, b"),
        open_array("run.npz", notify=pytest.fail),
    ):
        pass


def test_appended_records_have_the_same_names_in_files_and_pipes():
    npy("log.npy", R, R[0], np.asfortranarray(2 * R), 3 * R)
    data = Path("log.npy").read_bytes()
    with piped(data) as pipe:
        for address in ("log.npy", pipe):
            warnings = []
            found = read_all(address, warnings)
            assert list(found) == [None, "arr_2", "arr_3"]
            assert_array_equal(list(found.values()), [R, 2 * R, 3 * R])
            assert warnings == [f"{address}: skipped arr_1 (1-D)"]
    assert_array_equal(read_one("log.npy:arr_0"), R)
    with piped(data) as pipe:
        assert_array_equal(read_one(f"{pipe}:arr_3"), 3 * R)


@pytest.mark.parametrize("kind", ["npy", "kaldi-binary", "kaldi-text"])
def test_a_pipe_gives_each_array_without_waiting_for_the_next(kind):
    npy("R.npy", R)
    records = {"kaldi-binary": kaldi_binary("u", R), "kaldi-text": kaldi_text("u", R)}
    record = records.get(kind, Path("R.npy").read_bytes())
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb", buffering=0) as pipe:
        pipe.write(record)
        with open_arrays(f"/dev/fd/{reader}", notify=pytest.fail) as arrays:
            assert_array_equal(next(arrays).read(), R)
            pipe.write(record)
            assert_array_equal(next(arrays).read(), R)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_npy_version(version):
    with open("R.npy", "wb") as file:
        np.lib.format.write_array(file, R, version)
    assert_array_equal(read_one("R.npy"), R)


@pytest.mark.parametrize(
    "text",
    [
        "{'descr': '<f4', 'fortran_order': False, 'shape': (4L, 3L), }",
        '{"shape":(4,3,),"fortran_order":False,"descr":"<f4"}',
    ],
)
def test_npy_headers_of_other_writers(text):
    header = text.encode() + b"\n"
    Path("R.npy").write_bytes(b"\x93NUMPY\1\0" + bytes([len(header), 0]) + header + R.tobytes())
    assert_array_equal(read_one("R.npy"), R)


def test_rows_appended_without_a_header_are_not_ignored():
    npy("R.npy", R)
    with open("R.npy", "ab") as file:
        file.write(R.tobytes())
    assert "not another .npy record" in refusal("R.npy").cause


def test_a_header_that_claims_too_much_is_refused_before_any_array_is_given():
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(header, fields)
    Path("npy").write_bytes(header.getvalue() + R.tobytes())
    with zipfile.ZipFile("npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("npy", "R.npy")
    tensor = {"dtype": "F32", "shape": [10**6, 10**6], "data_offsets": [0, 4 * 10**12]}
    safetensors_by_hand("safetensors", {"R": tensor}, R.tobytes())
    Path("ark").write_bytes(b"u \0BFM " + 2 * b"\4\xff\xff\xff\x7f" + R.tobytes())
    Path("cm").write_bytes(b"u \0BCM2 " + bytes(8) + 2 * b"\xff\xff\xff\x7f" + R.tobytes())
    for path in ("npy", "npz", "safetensors", "ark", "cm"):
        with (
            pytest.raises(InputError, match="truncated"),
            open_arrays(path, notify=print) as arrays,
        ):
            next(arrays)


@pytest.mark.parametrize("rows", [1, 600])
def test_a_flipped_bit_in_a_stored_npz_member_is_caught_by_the_first_read(rows):
    FORMS["npz"]("run.npz", clean(600, 500))
    data = bytearray(Path("run.npz").read_bytes())
    data[-1000] ^= 1
    Path("run.npz").write_bytes(data)
    with open_array("run.npz", notify=pytest.fail) as array, pytest.raises(InputError, match="CRC"):
        array.read_into(np.empty((rows, 500), np.float32), 0)


def test_eight_bit_floats_are_named():
    tensor = {"dtype": "F8_E4M3", "shape": [2, 2], "data_offsets": [0, 4]}
    safetensors_by_hand("w.safetensors", {"w": tensor}, bytes(4))
    assert "F8_E4M3" in refusal("w.safetensors").cause


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_pickles_are_never_loaded():
    Path("a.pkl").write_bytes(pickle.dumps(Trap()))
    np.save("a.npy", np.array([[Trap()]]))
    np.savez("a.npz", a=np.array([[Trap()]]))
    with zipfile.ZipFile("a.pt", "w") as archive:
        archive.write("a.pkl", "a/data.pkl")
        archive.writestr("a/data/0", R.tobytes())
    Path("old.pt").write_bytes(pickle.dumps(0x1950A86A20F9469CFC6C, 2) + pickle.dumps(Trap()))
    for path in ("a.pkl", "a.npy", "a.npz", "a.pt", "old.pt"):
        error = refusal(path)
        assert "pickle" in error.cause
        assert ("torch.load" in error.hint) == (path == "old.pt")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("path", ["my R.pkl", "it's $HOME.pkl"])
def test_the_line_in_the_hint_converts_the_file(path):
    Path(path).write_bytes(pickle.dumps(R))
    line = refusal(path).hint.partition("convert it: python")[2]
    subprocess.run(shlex.quote(sys.executable) + line, shell=True, check=True)
    assert_array_equal(read_one("R.npy"), R)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (bz2.compress(b"\x93NUMPY"), "bzip2 -dc"),
        (b"MATLAB 5.0 MAT-file, Platform: GLNXA64", "-v7.3"),
        (b"utt1 /data/feats.ark:5\n", "points to /data/feats.ark"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (R.tobytes(), "unknown format"),
    ],
    ids=["empty", "bzip2", "matlab", "scp", "lfs", "raw"],
)
def test_other_files_are_told_apart(content, words):
    Path("dump").write_bytes(content)
    error = refusal("dump")
    assert words in f"{error} {error.hint}"


def test_paths_that_are_not_files():
    assert "no such file" in refusal("missing.npy").cause
    assert "directory" in refusal(".").cause
    assert str(refusal("ark:feats.ark")).startswith("feats.ark: no such file")
    assert "is a command" in refusal("touch ran |").cause
    assert not Path("ran").exists()
    assert "unknown format" in refusal("/dev/zero").cause


def test_libraries_are_imported_only_for_their_format():
    npy("R.npy", R)
    script = """if True:
        import sys
        before = set(sys.modules)
        from precond_cli.formats import inputs, outputs
        with inputs.open_array("R.npy", notify=print) as R:
            drafts = outputs.Drafts(force=False)
            with drafts, outputs.open_output(outputs.Target("P.npy", "npy"), drafts) as output:
                output.put(None, "P", R.read())
        print(*set(sys.modules) - before)
    """
    loaded = run_python(script).split()
    assert "precond_cli.formats.npy" in loaded
    assert {"h5py", "zipfile", "tempfile", "rich", "typer"}.isdisjoint(loaded)
