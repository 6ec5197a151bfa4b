"""Writers, checked by reading their files with NumPy and h5py."""

import io
import os
import pty
import stat
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from precond_cli.errors import InputError
from precond_cli.formats.inputs import open_array, read_settings
from precond_cli.formats.outputs import output_format
from precond_cli.formats.storage.targets import is_stdout
from tests.formats.forms import clean, npy, open_output, piped, read_all

FORMATS = ["npy", "npz", "h5", "ark"]
CONTAINERS = ["npz", "h5"]
SETTINGS = {"lambda": 0.5, "rescale": True, "batch_size": 3, "mask": "é \udce9.npy", "note": ""}
R = clean(4, 3)


def load(path, format, name="P"):
    if format == "h5":
        with h5py.File(path) as file:
            return file[name][()]
    if format == "npz":
        with np.load(path) as file:
            return file[name]
    return np.load(path) if format == "npy" else np.array(list(read_all(path).values()))


def write(path, format, *arrays):
    with open_output(path, format, force=True) as output:
        output.record_settings(SETTINGS)
        for group, field, values in arrays:
            output.put(group, field, values)


@contextmanager
def pipe_into(path):
    """A named pipe whose bytes end up in `path`."""
    os.mkfifo("pipe")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(Path("pipe").read_bytes)
        yield "pipe"
        Path(path).write_bytes(received.result())
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)


def test_the_format_comes_from_the_flag_the_suffix_or_the_kind_of_file():
    os.mkfifo("pipe")
    paths = ["P.npy", "a.b.NPZ", "P.h5", "P.hdf5", "P.ark", "-", "/dev/null", "/dev/stdout", "pipe"]
    formats = ["npy", "npz", "h5", "h5", "ark", "npy", "npy", "npy", "npy"]
    assert [output_format(path, None) for path in paths] == formats
    assert output_format("P.txt", "ark") == "ark"
    for path, requested in (("P.txt", None), ("P", None), (".", None), ("P.npy", "csv")):
        with pytest.raises(InputError):
            output_format(path, requested)


def test_the_spellings_of_standard_output():
    os.symlink("/dev/stdout", "link")
    assert all(map(is_stdout, ["-", "/dev/stdout", "/dev/fd/1", "link"]))
    assert not any(map(is_stdout, ["./-", "/dev/null", "/dev/fd/12", "P.npy"]))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(5, 4, 3), (3, 200, 500)])
@pytest.mark.parametrize("to_pipe", [False, True])
@pytest.mark.parametrize("in_order", [False, True])
def test_fields_written_in_interleaved_blocks(format, shape, to_pipe, in_order):
    P = clean(*shape)
    table, gamma = P.reshape(-1, shape[-1]), P[..., 0].astype(np.float64)
    step = shape[1] * 3 // 2
    corners = [(row, 0, shape[-1]) for row in range(0, len(table), step)]
    if not in_order:
        corners = [(row, *sides) for row, _, end in corners[::-1] for sides in ((2, end), (0, 2))]

    def send(path):
        with open_output(path, format, force=False) as output:
            sink = output.create(None, "P", shape, P.dtype, in_order=in_order)
            fields = ["gamma"] if output.is_container else []
            sides = [output.create(None, field, gamma.shape, gamma.dtype) for field in fields]
            assert in_order or sink.seekable

            def send_block(corner):
                row, left, right = corner
                sink.write(table[row : row + step, left:right].copy(), row, left)

            for side in sides:
                side.write(gamma[:1], 0)
            with ThreadPoolExecutor(3 if sink.seekable else 1) as pool:
                list(pool.map(send_block, corners))
            for side in sides:
                side.write(gamma[1:], 1)
                side.finish()
            sink.finish()

    if to_pipe:
        with pipe_into("out") as pipe:
            send(pipe)
    else:
        send("out")
    assert_array_equal(load("out", format), P, strict=True)
    if format in CONTAINERS:
        assert_array_equal(load("out", format, "gamma"), gamma, strict=True)


def test_npy_output_is_what_numpy_writes_even_with_short_writes(monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: pwrite(fd, data[:7], at))
    write("P.npy", "npy", ("named", "P", R))
    npy("R.npy", R)
    assert Path("P.npy").read_bytes() == Path("R.npy").read_bytes()


def test_a_npy_file_takes_exactly_one_array():
    with pytest.raises(InputError, match="holds one array"):
        write("P.npy", "npy", ("a", "P", R), ("b", "P", R))
    assert os.listdir() == []


def test_a_stream_gets_each_record_as_it_is_finished():
    reader, writer = os.pipe()
    with (
        open(reader, "rb", buffering=0) as pipe,
        open(writer, "wb"),
        open_output(f"/dev/fd/{writer}", "npy", force=False) as output,
    ):
        for name, values in (("a", R), ("b", 2 * R)):
            output.put(name, "P", values)
            assert_array_equal(np.load(io.BytesIO(pipe.read(4096))), values)


def test_a_descriptor_that_appends_to_a_file_keeps_what_is_there():
    npy("log.npy", R)
    with open("log.npy", "ab") as file:
        write(f"/dev/fd/{file.fileno()}", "npy", (None, "P", 2 * R))
    assert_array_equal(list(read_all("log.npy").values()), [R, 2 * R])


def test_a_terminal_is_refused():
    controller, terminal = pty.openpty()
    with open(controller), open(terminal):
        for path in (f"/dev/fd/{terminal}", os.ttyname(terminal)):
            with pytest.raises(InputError, match="terminal"):
                write(path, "npy", (None, "P", R))


@pytest.mark.parametrize("format", CONTAINERS)
def test_settings_and_scalars_come_back(format):
    write("out", format, (None, "lambda", np.array(2.0)), ("/layer/é", "P", R))
    expected = SETTINGS | {"format_version": 1}
    settings = read_settings("out")
    assert settings == expected
    assert {key: type(value) for key, value in settings.items()} == {
        key: type(value) for key, value in expected.items()
    }
    assert_array_equal(load("out", format, "lambda"), np.array(2.0), strict=True)
    assert_array_equal(load("out", format, "layer/é/P"), R)
    assert {name.lstrip("/") for name in read_all("out", min_dims=0)} == {"lambda", "layer/é/P"}
    with piped(Path("out").read_bytes()) as pipe, open_array(f"{pipe}:*P", notify=print) as array:
        assert array.settings == expected


def test_other_programs_files_have_no_settings():
    npy("R.npy", R)
    np.savez("R.npz", P=R, format_version=7, created_by="another")
    with h5py.File("R.h5", "w") as file:
        file.attrs.update(format_version=7, created_by=["a", "b"])
    assert [read_settings(path) for path in ("R.npy", "R.npz", "R.h5", "-")] == [None] * 4
    assert list(read_all("R.npz", [])) == ["P"]


@pytest.mark.parametrize("format", CONTAINERS)
def test_a_newer_format_version_is_refused(format):
    with open_output("out", format, force=False) as output:
        output.record_settings({"format_version": 2})
    with pytest.raises(InputError, match="out: the result file has format_version 2"):
        read_settings("out")


@pytest.mark.parametrize("format", CONTAINERS)
@pytest.mark.parametrize("groups", [("a", "/a"), ("a", "a/P"), ("a/P", "a"), (None, "P")])
def test_colliding_names_are_refused(format, groups):
    with pytest.raises(InputError, match="both be stored"):
        write("out", format, *[(group, "P", R) for group in groups])
    assert os.listdir() == []


@pytest.mark.parametrize("format", CONTAINERS)
def test_names_cannot_lead_out_of_a_folder(format):
    spellings = {
        "../../x": "%2E%2E/%2E%2E/x",
        "..\\y": "..%5Cy",
        "a\0\udce9": "a%00%E9",
        ".": "%2E",
    }
    write("out", format, *[(group, "P", R) for group in spellings])
    assert {name.lstrip("/") for name in read_all("out")} == {f"{s}/P" for s in spellings.values()}


@pytest.mark.parametrize("format", FORMATS)
def test_memory_does_not_grow_with_the_length(format):
    write("warm", format, (None, "P", R))
    block = clean(4096, 8)
    tracemalloc.start()
    try:
        with open_output("out", format, force=False) as output:
            fields = ["P", "gamma"] if output.is_container else ["P"]
            sinks = [output.create(None, f, (320, 4096, 8), block.dtype) for f in fields]
            for index in range(320):
                for sink in sinks:
                    sink.write(block, index * 4096)
            for sink in sinks:
                sink.finish()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 << 20
    assert_array_equal(load("out", format)[-1], block)
    os.remove("out")


def test_large_npz_members_use_zip64(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1000)
    P = clean(600, 500)
    write("out", "npz", ("a", "P", P), ("b", "P", P))
    assert b"PK\6\6" in Path("out").read_bytes()
    assert_array_equal(load("out", "npz", "b/P"), P)
    assert_array_equal(read_all("out")["b/P"], P)


def test_an_hdf5_file_with_more_groups_than_the_library_caches():
    write("out", "h5", *[(f"utt{index * 7919 % 6000}", "P", R + index) for index in range(6000)])
    with h5py.File("out") as file:
        assert len(file) == 6000
        for index in range(0, 6000, 97):
            assert_array_equal(file[f"utt{index * 7919 % 6000}/P"], R + index)
