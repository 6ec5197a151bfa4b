"""Kaldi's specifiers, against files that real Kaldi wrote, and real Kaldi if it is installed."""

import gzip
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from precond_cli.errors import InputError
from precond_cli.formats.outputs import targets_of
from tests.formats.forms import ARK, kaldi_binary, read_all, read_one
from tests.truth import gaussian, leave_one_out, worst_error

COPY_MATRIX = shutil.which("copy-matrix", path=f"{os.environ.get('KALDI_PREFIX')}/bin")


@pytest.fixture(autouse=True)
def archives(precond):
    shutil.copytree(ARK, ".", dirs_exist_ok=True)


def test_script_files_and_offsets():
    expected = read_all("listed.ark")
    for address in ("scp:listed.scp", "listed.scp", "scp,s,cs:listed.scp", "ark,t:listed.ark"):
        found = read_all(address)
        assert list(found) == list(expected)
        for key, values in found.items():
            assert_array_equal(values, expected[key])
    for key, place in map(str.split, Path("listed.scp").read_text().splitlines()):
        assert_array_equal(read_one(place), expected[key])
        assert_array_equal(read_one(f"scp:listed.scp:{key}"), expected[key])
    Path("a.scp").write_bytes(
        "\ufeffpart listed.ark:5[1:2,0:1]\r\n\r\nwhole single.mat\r\n".encode()
    )
    found = read_all("scp:a.scp")
    assert_array_equal(found["part"], expected["utt1"][1:3, :2])
    assert_array_equal(found["whole"], np.load("single.npy"))


def test_a_number_that_is_a_key_and_an_offset_is_refused():
    Path("a.ark").write_bytes(kaldi_binary("1", np.eye(2)) + kaldi_binary("2", np.eye(3)))
    with pytest.raises(InputError, match="a key, and also the offset of 1"):
        read_one("a.ark:2")
    assert [len(read_one(f"a.ark:{name}")) for name in ("02", "[2]", "1")] == [2, 3, 2]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("utt touch ran |", "is a command, and is never run"),
        ("utt | touch ran", "is a command, and is never run"),
        ("utt -", "not a file"),
        ("utt listed.ark:1", "no matrix begins at byte 1"),
        ("utt single.mat[3:99]", "is no range"),
        ("utt", "line 1 has a key, and no file"),
    ],
)
def test_bad_lines(precond, line, cause):
    Path("a.scp").write_text(line + "\n")
    assert cause in precond("precondition", "scp:a.scp", code=2).stderr
    assert not Path("ran").exists()


@pytest.mark.parametrize("specifier", ["ark,scp:P.ark,P.scp", "ark,t,scp:P.ark,P.scp"])
def test_outputs(precond, specifier):
    R = {"one": gaussian(9, 4), "stack": gaussian(2, 5, 3)}
    np.savez("R.npz", **R)
    precond("precondition", "R.npz", "-o", specifier)
    assert Path("P.ark").read_bytes().isascii() == (",t" in specifier)
    expected = {"one": R["one"], "stack-0": R["stack"][0], "stack-1": R["stack"][1]}
    found = [read_all("ark:P.ark"), read_all("scp:P.scp")]
    if COPY_MATRIX:
        for source in ("ark:P.ark", "scp:P.scp"):
            subprocess.run([COPY_MATRIX, source, "ark:copy.ark"], check=True, capture_output=True)
            found.append(read_all("copy.ark"))
    for each in found:
        assert list(each) == list(expected)
        assert max(worst_error(each[key], leave_one_out(R)) for key, R in expected.items()) < 1e-6
    precond("verify", "R.npz", "scp:P.scp")


def test_text_in_panels_and_through_a_pipe(precond):
    np.save("R.npy", gaussian(6, 40_000))
    precond("precondition", "R.npy", "-o", "P.npy")
    done = precond.shell("precond precondition R.npy --max-memory 2M -o ark,t:- | cat > P.txt")
    assert done.returncode == 0, done.stderr
    assert_allclose(read_one("P.txt"), np.load("P.npy"), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    "output",
    ["scp:P.scp", "ark,scp:P.ark", "ark,scp:-,P.scp", "ark:| cat > P", "ark,scp:P,P", "ark:P.gz"],
)
def test_bad_outputs_make_no_file(precond, output):
    before = set(os.listdir())
    precond("precondition", "float.ark", "-o", output, code=2)
    assert set(os.listdir()) == before


@pytest.mark.parametrize("source", ["scp:listed.scp", "scp:- < <(cat listed.scp)"])
def test_an_archive_behind_a_script_is_never_replaced(precond, source):
    done = precond.shell(f"precond precondition -f -o ark:listed.ark {source}")
    assert "would overwrite" in done.stderr
    assert Path("listed.ark").read_bytes() == (ARK / "listed.ark").read_bytes()


def test_gzip(precond):
    packed = gzip.compress(Path("float.ark").read_bytes())
    Path("feats.ark.gz").write_bytes(packed)
    precond("precondition", "ark:feats.ark.gz:*", "--out-dir", "out")
    precond("verify", "float.ark", "out/feats.h5")
    Path("cut.gz").write_bytes(packed[:-6])
    assert (
        "gzip file is truncated" in precond("precondition", "cut.gz", "-o", "P.h5", code=2).stderr
    )
    assert not Path("P.h5").exists()


def copied_by_kaldi(source):
    """None if Kaldi refuses it."""
    done = subprocess.run([COPY_MATRIX, source, "ark:copy.ark"], capture_output=True, check=False)
    return read_all("copy.ark") if done.returncode == 0 else None


@pytest.mark.parametrize(
    ("ranges", "part"),
    [
        ("2:8", np.s_[2:]),
        ("5:5,2:2", np.s_[5:, 2:]),
        (":,1:2", np.s_[:, 1:]),
        ("1:7,:", np.s_[1:]),
        *[(ranges, None) for ranges in ("2:9", "7:8", "3:2", "0:1,0:3", "2:", "2", "0:1,:,:")],
    ],
)
def test_ranges_as_in_kaldi(ranges, part):
    R = gaussian(6, 3)
    Path("f.ark").write_bytes(kaldi_binary("u", R))
    Path("range.scp").write_text(f"segment f.ark:2[{ranges}]\n")
    if part is None:
        with pytest.raises(InputError, match="is no range"):
            read_all("scp:range.scp")
        assert not COPY_MATRIX or copied_by_kaldi("scp:range.scp") is None
    else:
        assert_array_equal(read_one("scp:range.scp"), R[part])
        if COPY_MATRIX:
            assert_array_equal(copied_by_kaldi("scp:range.scp")["segment"], R[part])


def test_keys_with_any_characters_read_back(precond):
    kept = ["b\u3000c", "\u00a0", "d\x85e\u2028", "f[0]", "g,h#"]
    encoded = {"\ufeffa": "%EF%BB%BFa", "i j\n": "i%20j%0A", "k\x1c": "k%1C", "[": "%5B"}
    names = [*encoded, *kept]
    np.savez("R.npz", **{name: gaussian(4, 3, seed=seed) for seed, name in enumerate(names)})
    precond("precondition", "R.npz", "-o", "ark,scp:P.ark,P.scp")
    for source in ("ark:P.ark", "scp:P.scp"):
        assert list(read_all(source)) == [*encoded.values(), *kept]
        assert not COPY_MATRIX or list(copied_by_kaldi(source)) == [*encoded.values(), *kept]
    assert len(precond.json("verify", "R.npz", "scp:P.scp")) == len(names)


def test_a_line_without_an_offset_into_an_archive():
    Path("whole.scp").write_text("u listed.ark\n")
    with pytest.raises(InputError, match="has no offset") as caught:
        read_all("scp:whole.scp")
    assert "listed.ark:5" in caught.value.hint


def test_a_text_matrix_on_one_line():
    Path("row.ark").write_text("u [ 1 2 3 ]\n")
    Path("row.scp").write_text("u row.ark:2[0:0,0:2]\n")
    for source in ("ark:row.ark", "scp:row.scp"):
        assert read_one(source).tolist() == [[1, 2, 3]]
        assert not COPY_MATRIX or copied_by_kaldi(source)["u"].tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("options", "is_text"), [("ark,t,b", False), ("b,ark,t", True), ("t,b,t,ark,f", True)]
)
def test_the_last_of_text_and_binary_counts(options, is_text):
    [target] = targets_of(f"{options}:P.ark", None)
    assert target.format == ("ark,t" if is_text else "ark")
    if COPY_MATRIX:
        command = [COPY_MATRIX, "ark:float.ark", f"{options}:P.ark"]
        subprocess.run(command, check=True, capture_output=True)
        assert Path("P.ark").read_bytes().isascii() == is_text


@pytest.mark.parametrize("archive", ["a\nb.ark", "a\r.ark", " a.ark"])
def test_an_archive_that_no_script_file_could_name(archive):
    with pytest.raises(InputError, match="a script file cannot point into"):
        targets_of(f"ark,scp:{archive},P.scp", None)


def test_a_piped_script_file_waits_for_its_archive(precond):
    np.save("R.npy", gaussian(2, 2, 2))
    np.savez("bad.npz", first=gaussian(4, 3), second=np.full((4, 3), np.nan))
    assert precond("precondition", "bad.npz", "-o", "ark,scp:a.ark,-", code=2).stdout == ""
    script = "precond precondition R.npy -o ark,scp:a.ark,- | precond verify R.npy scp:-"
    done = precond.shell(script)
    assert done.returncode == 0, done.stderr
