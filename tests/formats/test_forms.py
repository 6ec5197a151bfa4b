"""Every form of an array reads as the clean one does: whole, in blocks, and through a pipe."""

import io
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from precond_cli.formats.inputs import open_array, open_arrays, spooled
from precond_cli.formats.storage import grains
from tests.formats.forms import FORMS, STACK_FORMS, clean, npy, piped, read_one


def block(array, rows, columns):
    out = np.empty((len(rows), len(columns)), array.dtype)
    array.read_into(out, rows.start, columns.start)
    return out


@pytest.mark.parametrize("form", FORMS)
def test_a_matrix_reads_as_the_clean_one_whatever_the_suffix(form):
    R = clean(7, 5)
    FORMS[form]("dump.txt", R)
    assert_array_equal(read_one("dump.txt"), R)
    with piped(Path("dump.txt").read_bytes()) as pipe:
        assert_array_equal(read_one(pipe), R)


@pytest.mark.parametrize("form", STACK_FORMS)
def test_any_block_of_a_stack_reads_from_any_thread(form):
    R = clean(3, 4, 6, 5)
    STACK_FORMS[form]("dump", R)
    corners = [
        (range(first, last), range(left, right))
        for first, last in [(0, 72), (0, 1), (5, 7), (6, 12), (3, 59), (24, 48), (71, 72)]
        for left, right in [(0, 5), (1, 3), (4, 5)]
    ]
    with open_array("dump", notify=pytest.fail) as array, ThreadPoolExecutor(4) as pool:
        assert array.shape == R.shape
        blocks = list(pool.map(lambda corner: block(array, *corner), corners))
    for (rows, columns), values in zip(corners, blocks, strict=True):
        assert_array_equal(values, R.reshape(72, 5)[np.ix_(rows, columns)])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.data())
def test_blocks_are_right_for_any_shape_of_array_chunk_and_tile(monkeypatch, data):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=2, max_size=4))
    chunks = tuple(data.draw(st.integers(1, length)) for length in shape)
    monkeypatch.setattr(grains, "_TILE_BYTES", data.draw(st.sampled_from([4, 40, 400])))
    monkeypatch.setattr(grains, "_SHORTEST_RUN", data.draw(st.sampled_from([1, 3, 20])))
    R = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    form = data.draw(st.sampled_from(["npy-fortran", "hdf5", "matlab"]))
    options = {"hdf5": {"chunks": chunks}, "matlab": {"chunks": chunks[::-1]}}.get(form, {})
    FORMS[form]("dump", R, **options)
    table = R.reshape(-1, shape[-1])
    with open_array("dump", notify=pytest.fail) as array:
        for _ in range(3):
            starts = [data.draw(st.integers(0, length - 1)) for length in table.shape]
            rows, columns = (
                range(start, data.draw(st.integers(start + 1, length)))
                for start, length in zip(starts, table.shape, strict=True)
            )
            assert_array_equal(block(array, rows, columns), table[np.ix_(rows, columns)])


@pytest.mark.parametrize(
    ("form", "stored_type", "dtype", "rounding"),
    [
        ("npy", "float32", np.float32, 2.0**-24),
        ("npy-big-endian", "float32", np.float32, 2.0**-24),
        ("npy-float64", "float64", np.float64, 2.0**-53),
        ("npy-float16", "float16", np.float32, 2.0**-11),
        ("npy-bfloat16", "bfloat16", np.float32, 2.0**-8),
        ("hdf5-native-bfloat16", "bfloat16", np.float32, 2.0**-8),
        ("npy-int8", "int8", np.float32, 0),
        ("npy-int64", "int64", np.float64, 0),
        ("kaldi-double", "float64", np.float64, 2.0**-53),
    ],
)
def test_the_stored_type_is_described(form, stored_type, dtype, rounding):
    FORMS[form]("dump", clean(3, 2))
    with open_array("dump", notify=pytest.fail) as array:
        assert (array.stored_type, array.dtype, array.rounding) == (stored_type, dtype, rounding)


@pytest.mark.parametrize(
    "form", ["npy", "npy-fortran", "npy-float16", "npz", "npz-compressed", "hdf5-lzf", "matlab"]
)
def test_panels_of_a_large_matrix_take_little_memory(form, monkeypatch):
    monkeypatch.setattr(grains, "_TILE_BYTES", 1 << 20)
    R = np.tile(clean(100, 100), (20, 20))
    FORMS[form]("dump", R)
    with open_array("dump", notify=pytest.fail) as array:
        tracemalloc.start()
        try:
            panel = block(array, range(2000), range(700, 720))
            rows = block(array, range(1500, 1520), range(2000))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert_array_equal(panel, R[:, 700:720])
    assert_array_equal(rows, R[1500:1520])
    assert peak < R.nbytes / 3


def test_short_reads_are_continued(monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, parts, at: preadv(fd, [parts[0][:7]], at))
    npy("R.npy", clean(9, 4))
    assert_array_equal(read_one("R.npy"), clean(9, 4))


def test_a_block_outside_the_array_is_a_bug_and_not_the_next_record():
    npy("two.npy", clean(3, 2), clean(3, 2))
    with open_array("two.npy:arr_0", notify=pytest.fail) as array, pytest.raises(IndexError):
        block(array, range(2, 4), range(2))


@pytest.mark.parametrize("shape", [(), (5,), (3, 4, 5), (700, 500), (2, 300_000)])
def test_an_array_from_a_pipe_can_be_made_seekable(shape):
    R, record = clean(*shape), io.BytesIO()
    np.save(record, R.astype(np.float16))
    with (
        piped(record.getvalue()) as pipe,
        open_arrays(pipe, min_dims=0, notify=pytest.fail) as found,
    ):
        array = next(found)
        with spooled(array) as copy:
            assert (array.seekable, copy.seekable) == (False, True)
            assert (copy.label, copy.stored_type, copy.rounding) == (pipe, "float16", 2.0**-11)
            assert_array_equal(copy.read(), R)
            assert_array_equal(copy.read(), R)
