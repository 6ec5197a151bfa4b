"""Every byte of a container is accounted for, and an exact name wins over a glob."""

import gzip
import io
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from precond_cli.errors import InputError
from tests.formats.forms import DATA, FORMS, clean, kaldi_binary, piped, read_all, read_one

R = clean(4, 3)
TENSOR = (DATA / "pytorch/single.pt").read_bytes()


def saved(form):
    if form == "pytorch":
        return TENSOR
    FORMS[form]("saved", R)
    return Path("saved").read_bytes()


@pytest.mark.parametrize(
    "form", ["pytorch", "npz", "npz-compressed", "hdf5", "hdf5-latest", "matlab", "safetensors"]
)
def test_nothing_may_follow_a_container(form):
    for more in (saved(form), saved("npy"), saved("npz"), b"x"):
        for data in (saved(form) + more, gzip.compress(saved(form) + more)):
            Path("two").write_bytes(data)
            with pytest.raises(InputError, match=r"belong to nothing that it lists|more data"):
                read_all("two")


def test_zeros_may_pad_an_hdf5_file():
    Path("padded").write_bytes(saved("hdf5") + bytes(5000))
    assert_array_equal(read_one("padded"), R)


def test_a_member_that_the_zip_does_not_list():
    with zipfile.ZipFile("a.npz", "w") as file:
        for name in "abc":
            file.writestr(f"{name}.npy", saved("npy"))
        del file.filelist[1]
    with pytest.raises(InputError, match="belong to nothing"):
        read_all("a.npz")


def test_folders_and_a_comment_are_no_arrays_but_an_empty_member_is_damage():
    with zipfile.ZipFile("a.npz", "w") as file:
        file.mkdir("layer")
        file.writestr("layer/a.npy", saved("npy"))
        file.comment = b"made today"
    assert list(read_all("a.npz")) == ["layer/a"]
    with zipfile.ZipFile("a.npz", "a") as file:
        file.writestr("b.npy", b"")
    with pytest.raises(InputError, match="b: truncated"):
        read_all("a.npz")


def test_two_pytorch_saves_in_one_zip():
    with zipfile.ZipFile(io.BytesIO(TENSOR)) as one, zipfile.ZipFile("two.pt", "w") as two:
        for name in one.namelist():
            for folder in "ab":
                two.writestr(folder + name, one.read(name))
    with pytest.raises(InputError, match="more than one PyTorch save"):
        read_all("two.pt")


def test_a_flipped_bit_in_a_tensor():
    values = read_one(DATA / "pytorch/single.pt")
    damaged = bytearray(TENSOR)
    damaged[TENSOR.index(values.tobytes()[:8])] ^= 1
    Path("damaged.pt").write_bytes(damaged)
    with pytest.raises(InputError, match="CRC-32"):
        read_all("damaged.pt")


@pytest.mark.parametrize("name", ["out[0]", "out?", "out*"])
@pytest.mark.parametrize("suffix", ["", "/x"], ids=["array", "group"])
def test_an_exact_name_wins_over_a_glob(name, suffix):
    other, exact = f"out0{suffix}", f"{name}{suffix}"
    np.savez("a.npz", **{other: R, exact: R})
    with h5py.File("a.h5", "w") as file:
        file.update({other: R, exact: R})
    Path("a.ark").write_bytes(kaldi_binary(other, R) + kaldi_binary(exact, R))
    Path("one.mat").write_bytes(kaldi_binary("", R)[1:])
    Path("a.scp").write_text(f"{other} one.mat\n{exact} one.mat\n")
    for path in ("a.npz", "a.h5", "a.ark", "scp:a.scp"):
        assert [key.strip("/") for key in read_all(f"{path}:{name}")] == [exact]
        assert [key.strip("/") for key in read_all(path, excluded=[name])] == [other]
        assert len(read_all(f"{path}:ou*")) == 2
        assert len(read_all(f"{path}:{other}", excluded=[name])) == 1


def test_in_a_pipe_an_exact_name_wins_unless_it_comes_too_late():
    exact, other = kaldi_binary("out[0]", R), kaldi_binary("out0", R)
    with piped(exact + other) as pipe:
        assert list(read_all(f"{pipe}:out[0]")) == ["out[0]"]
    with piped(other + exact) as pipe, pytest.raises(InputError, match="was taken for a glob"):
        read_all(pipe, excluded=["out[0]"])
