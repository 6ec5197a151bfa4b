"""The Python API on the CPU, beside Kaldi, PyTorch and the machine's own limit."""

import os
import subprocess
import sys
import timeit
from functools import partial
from importlib.util import find_spec

import numpy as np
from threadpoolctl import threadpool_limits

import precond_cli
from tests.benchmarks.harness import ENV, ROOT, Table, race
from tests.benchmarks.inputs import Truth, label, make
from tests.benchmarks.peers import formula

STACKS = (8192, 64, 32), (256, 128, 300), (32, 512, 300), (80, 200, 441), (32, 128, 3000)
MATRICES = (1, 60000, 200), (1, 2000, 2000)


def cpu_arrays(folder):
    """Libraries read the number of threads as they start, so each number has its own process."""
    if "BENCH_THREADS" in os.environ:
        _against_peers(int(os.environ["BENCH_THREADS"]))
        return
    for threads in sorted({1, len(os.sched_getaffinity(0))}):
        names = "BENCH_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"
        command = sys.executable, "-m", __package__, "cpu_arrays"
        subprocess.run(command, env=ENV | dict.fromkeys(names, str(threads)), cwd=ROOT, check=True)


def _ours(R, kernels="compiled", **settings):
    os.environ["PRECOND_KERNELS"] = kernels
    return precond_cli.precondition(R, **settings).P


def _kaldi(R, threads):
    """At its fastest: a matrix to a thread, or BLAS's threads for a single matrix."""
    from tests.benchmarks.peers.kaldi import with_kaldi

    with threadpool_limits(1 if len(R) > 1 else threads):
        return with_kaldi(R, formula.ALPHA, min(threads, len(R)))


def _torch(R):
    import torch

    P, length = torch.empty(R.shape), max(1, (4 << 20) // R[0].nbytes)
    for source, target in zip(torch.from_numpy(R).split(length), P.split(length), strict=True):
        target.copy_(formula.with_torch(source.double()))
    return P.numpy()


def _against_peers(threads):
    ways = {"double": _ours, "single": partial(_ours, precision="single")}
    ways["no Numba"] = partial(_ours, kernels="numpy")
    if "KALDI_PREFIX" in os.environ:
        ways["Kaldi"] = partial(_kaldi, threads=threads)
    if find_spec("torch"):
        ways["PyTorch"] = _torch
    ratios = [("Kaldi", "double"), ("Kaldi", "single"), ("Kaldi", "no Numba")]
    ratios = [pair for pair in (*ratios, ("PyTorch", "double")) if pair[0] in ways]
    headers = "input", "ms", "limit, GFLOP/s", "share", *map(" / ".join, ratios), "row errors"
    table, square = Table(f"In memory, {threads} threads", *headers), np.ones((1500, 1500))
    for shape in (*STACKS, *MATRICES):
        R, (n, m) = make(shape), sorted(shape[1:])
        truth = Truth(R)
        errors = {name: truth.error(way(R)) for name, way in ways.items()}
        assert max(errors.values()) < 1e-2, errors
        contenders = {name: partial(way, R) for name, way in ways.items()}
        times = _best_times(contenders | {"limit": lambda: square @ square})
        limit = 2 * len(square) ** 3 / times["limit"]
        share = len(R) * (3 * n * n * m + n**3) / limit / times["double"]
        cells = times["double"] * 1e3, limit / 1e9, f"{share:.0%}"
        cells += tuple(times[peer] / times[ours] for peer, ours in ratios)
        table.row(label(shape), *cells, f"{errors['double']:.0e}, {errors['single']:.0e}")


def _best_times(contenders):
    """Not medians: a virtual machine may keep two new threads on one core for a tenth of a second.

    An untimed call comes first. Otherwise one contender pays for another's spinning threads.
    """
    repeats = int(os.environ.get("BENCH_REPEATS", 3))
    rounds = [race(contenders, 1, before=lambda name: contenders[name]()) for _ in range(repeats)]
    return {name: min(times[name] for times in rounds) for name in contenders}


def cpu_calls(folder):
    table = Table("One call: microseconds", "input", "with Numba", "without")
    for shape in ((64, 32), (128, 300)):
        calls = [partial(_ours, make(shape), kernels) for kernels in ("compiled", "numpy")]
        times = (min(timeit.repeat(call, number=200, repeat=9)) / 200 for call in calls)
        table.row(label(shape), *(seconds * 1e6 for seconds in times))


def cpu_features(folder):
    os.environ["PRECOND_KERNELS"] = "compiled"
    ways = {
        "precondition": lambda R, P: precond_cli.precondition(R),
        "verify": precond_cli.verify,
        "eigs": lambda R, P: precond_cli.precondition(R, eigs=True),
        "per_row_lambda": lambda R, P: precond_cli.precondition(R, per_row_lambda=True),
        "sweep of 20": lambda R, P: precond_cli.sweep(R, np.geomspace(1e-3, 10, 20)),
        "update": precond_cli.update,
    }
    table = Table("The API's other work: ms", "input", *ways)
    for shape in ((100000, 5, 3), (1500, 50, 90), (60, 333, 257), (1, 60000, 170), (1, 900, 1900)):
        R = make(shape)
        P = _ours(R)
        times = _best_times({name: partial(way, R, P) for name, way in ways.items()})
        table.row(label(shape), *(seconds * 1e3 for seconds in times.values()))
