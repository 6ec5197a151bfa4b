"""A user's script from file to file: script.py LIBRARY IN.npy OUT.npy. It flushes, as we do."""

import os
import sys

import formula

library, source, target = sys.argv[1:]
if library == "kaldi-threads":
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
if library.startswith("kaldi"):
    from kaldi import with_kaldi

import numpy as np  # noqa: E402


def in_place(R, compute, chunk_bytes):
    stack = R.reshape(-1, *R.shape[-2:])
    length = max(1, chunk_bytes // stack[0].nbytes)
    for start in range(0, len(stack), length):
        compute(stack[start : start + length])


def by_numpy(chunk):
    chunk[...] = formula.with_numpy(chunk, np)


def by_cupy(chunk):
    import cupy

    formula.with_numpy(cupy.asarray(chunk), cupy).get(out=chunk)


def by_torch(chunk):
    import torch

    host = torch.from_numpy(chunk)
    host.copy_(formula.with_torch(host.cuda()))


R = np.load(source)
if library.startswith("kaldi"):
    threads = len(os.sched_getaffinity(0)) if library == "kaldi-threads" else 1
    R = with_kaldi(R, formula.ALPHA, threads)
elif library == "numpy":
    in_place(R, by_numpy, 8 << 20)
elif library != "copy":
    in_place(R, {"cupy": by_cupy, "torch": by_torch}[library], 512 << 20)
with open(target, "wb") as file:
    np.save(file, R)
    file.flush()
    os.fsync(file.fileno())
