"""Files that real PyTorch wrote, and indexes that it never would."""

import os
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from precond_cli.errors import InputError
from precond_cli.formats.pytorch.unpickle import structure
from precond_cli.formats.storage.arrays import element_of
from precond_cli.formats.storage.grains import StridedArray
from precond_cli.formats.storage.scratch import Memory
from tests.formats.forms import DATA, piped, read_all, read_one

FILES = DATA / "pytorch"


def with_index(index, compression=zipfile.ZIP_STORED):
    with (
        zipfile.ZipFile(FILES / "views.pt") as real,
        zipfile.ZipFile("a.pt", "w", compression) as new,
    ):
        for name in real.namelist():
            new.writestr(name, index if name.endswith("data.pkl") and index else real.read(name))
    return "a.pt"


@pytest.mark.parametrize("name", ["dump", "views"])
def test_the_values_are_pytorchs(name):
    for key, values in np.load(FILES / f"{name}-expected.npz").items():
        assert_array_equal(read_one(f"{FILES}/{name}.pt:{key}"), values, err_msg=key)


def test_a_bare_file_a_pipe_and_a_file_zipped_again_agree():
    expected, skipped = dict(np.load(FILES / "views-expected.npz")), []
    with piped((FILES / "views.pt").read_bytes()) as pipe:
        for address in (FILES / "views.pt", pipe, with_index(None, zipfile.ZIP_DEFLATED)):
            found = read_all(address, skipped)
            assert found.keys() == expected.keys() - {"ids", "uint16"}
            for key, values in found.items():
                assert_array_equal(values, expected[key])
    for words in ("ids (integers", "argparse.Namespace", "negated (a view", "float8_e4m3fn"):
        assert words in skipped[0]
    assert_array_equal(read_one(FILES / "single.pt"), expected["plain"][0])


@pytest.mark.parametrize("protocol", range(6))
def test_nothing_that_is_named_is_imported_or_called(protocol):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("called",)

    with pytest.raises(InputError, match="mkdir, which is never loaded"):
        read_all(with_index(pickle.dumps({"a": Trap()}, protocol)))
    with pytest.raises(InputError, match=r"antigravity\.fly"):
        read_all(with_index(b"cantigravity\nfly\n)R."))
    assert not Path("called").exists()
    assert "antigravity" not in sys.modules


def test_size_and_nesting_are_bounded():
    circle, doubling = [], [[]]
    circle.append(circle)
    for _ in range(30):
        doubling = [doubling, doubling]
    for index in (pickle.dumps(circle), pickle.dumps(doubling), b")" + b"\x85" * 100_000 + b"."):
        with pytest.raises(InputError, match="nesting of a PyTorch file is limited"):
            read_all(with_index(index))
    with pytest.raises(InputError, match="16 MB"):
        read_all(with_index(bytes(17 << 20), zipfile.ZIP_DEFLATED))


INDEX = zipfile.ZipFile(FILES / "views.pt").read("views/data.pkl")


@settings(max_examples=250)
@given(st.randoms(use_true_random=False))
def test_a_damaged_index_is_refused_or_read(chance):
    """With a right checksum, so that the damage reaches the reader."""
    index = bytearray(INDEX)
    for _ in range(chance.randint(1, 3)):
        at, other = chance.randrange(len(index)), chance.randrange(len(index))
        index[at : at + chance.randint(0, 2)] = chance.choice(
            [bytes([chance.randrange(256)]), INDEX[other : other + 4], b""]
        )
    try:
        found = read_all(with_index(bytes(index)), [])
    except InputError:
        return
    assert sum(values.size for values in found.values()) < 1 << 25


@given(
    st.recursive(
        st.none() | st.integers() | st.text(),
        lambda inner: st.lists(inner) | st.tuples(inner, inner),
    ),
    st.integers(2, 5),
)
def test_plain_data_is_what_pickle_gives(value, protocol):
    assert structure(pickle.dumps(value, protocol)) == value


@given(st.data())
def test_any_block_of_any_view(data):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=2, max_size=4).map(tuple))
    strides = tuple(data.draw(st.sampled_from([0, 1, 2, 7, 40, 900])) for _ in shape)
    values = np.arange(20_000, dtype=np.float32)
    store = Memory(values.nbytes)
    store.write_at(values.tobytes(), 0)
    view = np.lib.stride_tricks.as_strided(values[3:], shape, [4 * step for step in strides])
    table = view.reshape(-1, shape[-1])
    row, column = (data.draw(st.integers(0, length - 1)) for length in table.shape)
    block = np.empty((data.draw(st.integers(1, len(table) - row)), shape[-1] - column), "f4")
    StridedArray(store, 12, shape, element_of(values.dtype), strides).read_into(block, row, column)
    assert_array_equal(block, table[row : row + len(block), column:])
