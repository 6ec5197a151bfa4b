"""Kaldi's files, against what real Kaldi wrote and read back."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from precond_cli.errors import InputError
from precond_cli.formats.inputs import open_array
from tests.formats.forms import ARK, clean, kaldi_binary, open_output, piped, read_all, read_one

R = clean(2, 3)


@pytest.mark.parametrize("name", ["float", "double", "text", "compressed", "compressed-1byte"])
def test_archives_read_as_kaldi_reads_them(name):
    path, expected = ARK / f"{name}.ark", dict(np.load(ARK / f"{name}.npz"))
    with piped(path.read_bytes()) as pipe:
        for found in (read_all(path), read_all(pipe)):
            assert list(found) == list(expected)
            for key, values in expected.items():
                assert found[key].dtype == values.dtype
                assert_array_equal(found[key], values)


@pytest.mark.parametrize("name", ["single.mat", "single-text.mat"])
def test_a_matrix_without_a_key(name):
    with open_array(str(ARK / name), notify=pytest.fail) as array:
        assert array.name is None
        assert array.rounding < 1e-6
        assert_allclose(array.read(), np.load(ARK / "single.npy"), rtol=array.rounding)


@pytest.mark.parametrize("name", ["float", "double"])
def test_archives_are_written_as_kaldi_writes_them(name):
    with open_output("out.ark", "ark", force=False) as output:
        for key, values in read_all(ARK / f"{name}.ark").items():
            output.put(key, "P", values)
    assert Path("out.ark").read_bytes() == (ARK / f"{name}.ark").read_bytes()


@pytest.mark.parametrize(
    "text",
    [
        b"u [\r\n 1 2.5 -3\r\n 4 5 6e2 ]\r\n",
        b"\xef\xbb\xbfu\t[\n1\t2.5\t-3\n\n4 5 6E+2\n]\n\n\n",
        b"\n\nu\n[ 1 2.5 -3 ; +4 5. 600]",
    ],
)
def test_text_as_people_type_it(text):
    Path("typed").write_bytes(text)
    assert_array_equal(read_one("typed:u"), [[1, 2.5, -3], [4, 5, 600]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"u [\n 1 2\n 3 ]", "number of columns changed"),
        (b"u [\n 1,5 2\n 3 4 ]", "1,5"),
        (b"u [\n 1 2\n 3 4", "no closing"),
        (b"u [\n 1 2\nv [\n 3 4 ]", "bad text matrix"),
        (b"u [\n 1 2 ]\n 3 4", "no key and matrix"),
        (b"u \0B\4\1\0\0\0\4\7\0\0\0", "not a matrix"),
        (b"\0B<Nnet> ", "not a matrix"),
    ],
)
def test_bad_archives_name_the_cause(text, cause):
    Path("typed").write_bytes(text)
    with pytest.raises(InputError, match=cause):
        read_all("typed")


def test_vectors_and_empty_matrices_are_skipped():
    vector = b"v \0BFV \4\3\0\0\0" + R[0].tobytes()
    empty = kaldi_binary("e", R[:0, :0])
    Path("mixed").write_bytes(vector + b"w  [ 1 0 1 ]\nf  [ ]\n" + empty + kaldi_binary("m", R))
    warnings = []
    assert list(read_all("mixed", warnings)) == ["w", "m"]
    assert "v (1-D), f (empty" in warnings[0]
    assert_array_equal(read_one("mixed:w"), np.float32([[1, 0, 1]]), strict=True)
    assert_array_equal(read_one("mixed:v", min_dims=1), R[0])
    assert_array_equal(read_one("mixed:w", min_dims=1), np.float32([1, 0, 1]), strict=True)


def test_keys_of_unnamed_matrices_stacks_and_awkward_names():
    stack = clean(3, 4, 2, 3)
    with open_output("out.ark", "ark", force=False) as output:
        for name, values in [(None, R), ("/my layer/é", R), ("s", stack), ("u", R), ("u", R)]:
            output.put(name, "P", values)
    found, keys = read_all("out.ark"), [f"s-{index:02}" for index in range(12)]
    assert list(found) == ["arr_0", "/my%20layer/é", *keys, "u"]
    assert_array_equal([found[key] for key in keys], stack.reshape(12, 2, 3))


@pytest.mark.parametrize(
    "arrays",
    [
        {"a b": R, "a%20b": R},
        {"s": clean(2, 2, 2), "s-1": R},
        {"s-1": R, "s": clean(2, 2, 2)},
    ],
)
def test_different_names_never_share_a_key(arrays):
    def write():
        with open_output("out.ark", "ark", force=False) as output:
            for name, values in arrays.items():
                output.put(name, "P", values)

    with pytest.raises(InputError, match="collide"):
        write()
