"""The forms in which people save an array, and a reader of what an address stands for."""

import gzip
import json
import os
import struct
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py
import numpy as np
import pytest

from precond_cli.formats import outputs
from precond_cli.formats.inputs import open_arrays
from precond_cli.formats.storage.atomic import Drafts

DATA = Path(__file__).parents[1] / "data"
ARK = DATA / "ark"
ENV = os.environ | {"PYTHONPATH": str(DATA.parents[1])}


def as_safetensors(path, R):
    """Imported late, so that the GPU tests can use this module where the library is missing."""
    pytest.importorskip("safetensors.numpy").save_file({"R": R}, path)


def clean(*shape, seed=0):
    """Small whole numbers, which every stored type holds exactly."""
    return np.random.default_rng(seed).integers(-100, 100, shape).astype(np.float32)


def bfloat16(values):
    """The bytes that ml_dtypes stores."""
    return (values.view(np.uint32) >> 16).astype("<u2").view("V2")


def npy(path, *arrays):
    with open(path, "wb") as file:
        for values in arrays:
            np.save(file, values)


def npz(path, values, save=np.savez):
    with open(path, "wb") as file:
        save(file, R=values)


def hdf5(path, values, libver=None, **options):
    with h5py.File(path, "w", libver=libver) as file:
        file.create_dataset("layer/R", data=values, **options)


def hdf5_native_bfloat16(path, values):
    kind = h5py.h5t.IEEE_F32LE.copy()
    kind.set_fields(15, 7, 8, 0, 7)
    kind.set_precision(16)
    kind.set_size(2)
    with h5py.File(path, "w") as file:
        dataset = h5py.h5d.create(file.id, b"R", kind, h5py.h5s.create_simple(values.shape))
        dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, values)


def hdf5_compact(path, values):
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_layout(h5py.h5d.COMPACT)
    hdf5(path, values, dcpl=creation)


def matlab(path, values, **options):
    with h5py.File(path, "w", userblock_size=512) as file:
        dataset = file.create_dataset("R", data=values.T, **options)
        dataset.attrs["MATLAB_class"] = np.bytes_("single")
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file, Platform: GLNXA64".ljust(124) + b"\0\2IM")


def safetensors_by_hand(path, header, data):
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)


def safetensors_bfloat16(path, values):
    data = bfloat16(values).tobytes()
    tensor = {"dtype": "BF16", "shape": values.shape, "data_offsets": [0, len(data)]}
    safetensors_by_hand(path, {"__metadata__": {"format": "pt"}, "R": tensor}, data)


def kaldi_binary(key, values):
    token = b"FM" if values.dtype == np.float32 else b"DM"
    sizes = struct.pack("<bibi", 4, len(values), 4, values.shape[1])
    return b"%b \0B%b %b%b" % (key.encode(), token, sizes, values.tobytes())


def kaldi_text(key, values):
    rows = "".join("\n  " + " ".join(f"{value:g}" for value in row) + " " for row in values)
    return f"{key}  [{rows}]\n".encode()


def gzipped(save):
    def save_packed(path, values):
        save(path, values)
        Path(path).write_bytes(gzip.compress(Path(path).read_bytes(), mtime=0))

    return save_packed


STACK_FORMS = {
    "gzip-npy": gzipped(npy),
    "gzip-hdf5": gzipped(hdf5),
    "npy": npy,
    "npy-fortran": lambda path, R: npy(path, np.asfortranarray(R)),
    "npy-big-endian": lambda path, R: npy(path, R.astype(">f4")),
    "npy-fortran-big-endian": lambda path, R: npy(path, np.asfortranarray(R, ">f8")),
    "npy-float64": lambda path, R: npy(path, R.astype("f8")),
    "npy-float16": lambda path, R: npy(path, R.astype("f2")),
    "npy-int8": lambda path, R: npy(path, R.astype("i1")),
    "npy-int64": lambda path, R: npy(path, R.astype("i8")),
    "npy-bfloat16": lambda path, R: npy(path, bfloat16(R)),
    "npy-fortran-bfloat16": lambda path, R: npy(path, np.asfortranarray(bfloat16(R))),
    "npz": npz,
    "npz-fortran": lambda path, R: npz(path, np.asfortranarray(R)),
    "npz-compressed": lambda path, R: npz(path, R, np.savez_compressed),
    "npz-compressed-float16": lambda path, R: npz(path, R.astype("f2"), np.savez_compressed),
    "safetensors": lambda path, R: as_safetensors(path, R),
    "safetensors-float16": lambda path, R: as_safetensors(path, R.astype("f2")),
    "safetensors-bfloat16": safetensors_bfloat16,
    "hdf5": hdf5,
    "hdf5-latest": lambda path, R: hdf5(path, R, libver="latest"),
    "hdf5-compact": hdf5_compact,
    "hdf5-big-endian": lambda path, R: hdf5(path, R.astype(">f4")),
    "hdf5-float16": lambda path, R: hdf5(path, R.astype("f2")),
    "hdf5-bfloat16": lambda path, R: hdf5(path, bfloat16(R)),
    "hdf5-bfloat16-gzip": lambda path, R: hdf5(path, bfloat16(R), compression="gzip"),
    "hdf5-native-bfloat16": hdf5_native_bfloat16,
    "hdf5-chunked": lambda path, R: hdf5(path, R, chunks=(2,) * R.ndim, maxshape=(None,) * R.ndim),
    "hdf5-gzip": lambda path, R: hdf5(path, R.astype(">i2"), compression="gzip", shuffle=True),
    "hdf5-lzf": lambda path, R: hdf5(path, R, compression="lzf"),
    "matlab": matlab,
    "matlab-compressed": lambda path, R: matlab(path, R, compression="gzip"),
}
FORMS = STACK_FORMS | {
    "kaldi-float": lambda path, R: Path(path).write_bytes(kaldi_binary("utt", R)),
    "kaldi-double": lambda path, R: Path(path).write_bytes(kaldi_binary("utt", R.astype("f8"))),
    "kaldi-text": lambda path, R: Path(path).write_bytes(kaldi_text("utt", R)),
}


@contextmanager
def replacing(path, *, force):
    with Drafts(force=force) as drafts:
        yield drafts.add(path)


@contextmanager
def open_output(path, format, *, force):
    with (
        Drafts(force=force) as drafts,
        outputs.open_output(outputs.Target(path, format), drafts) as output,
    ):
        yield output


def read_all(address, warnings=None, **options):
    """The arrays by name. A warning fails the test unless there is a list to take it."""

    def notify(message):
        assert warnings is not None, message
        warnings.append(message.text)

    with open_arrays(str(address), notify=notify, **options) as arrays:
        return {array.name: array.read() for array in arrays}


def read_one(address, **options):
    (values,) = read_all(address, **options).values()
    return values


@contextmanager
def piped(data):
    """The path of a real pipe that gives these bytes."""
    reader, writer = os.pipe()

    def feed():
        with suppress(BrokenPipeError), open(writer, "wb") as pipe:
            pipe.write(data)

    feeder = threading.Thread(target=feed)
    feeder.start()
    try:
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)
        feeder.join()


def run_python(script, **variables):
    return subprocess.check_output([sys.executable, "-c", script], env=ENV | variables, text=True)
