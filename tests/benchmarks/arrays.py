"""The Python API on arrays that are already on the GPU, and its accuracy."""

import os
from functools import partial

import numpy as np

import precond_cli
from tests.benchmarks.harness import Table, race
from tests.benchmarks.inputs import Truth, label, make, timed
from tests.benchmarks.peers import formula
from tests.truth import DUMPS, float32_formula, leave_one_out, solve_in_row_span, worst_error


def gpu_arrays(folder):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false"
    )  # Far quicker to compile.
    import cupy
    import jax
    import torch

    def finished(P):
        cupy.cuda.runtime.deviceSynchronize()
        return P

    def by_jax(function):
        return lambda R: function(R["jax"]).block_until_ready()

    ways = {
        "precond": lambda R: finished(precond_cli.precondition(R["cupy"]).P),
        "torch f32": lambda R: finished(formula.with_torch(R["torch"])),
    }
    for dtype in ("float32", "float64"):
        for explicit in (False, True):
            ways[dtype, explicit] = by_jax(formula.with_jax(dtype, explicit))
    headers = "precond", "PyTorch f32", "JAX f32", "JAX f64", "JAX f32 / ours", "JAX f64 / ours"
    table = Table("GPU, float32 data on the device: ms (row error)", "input", *headers)
    shapes = [(16384, 64, 32), (2048, 128, 300), (512, 512, 300), (128, 512, 2000), (700, 200, 441)]
    shapes += [(1, 512, 2000), (1, 2048, 2048), (1, 3000, 700), (1, 8192, 8192), (1, 1000000, 256)]
    for shape in shapes:
        data = cupy.random.default_rng(0).standard_normal(shape, np.float32)
        R = {"cupy": data, "torch": torch.from_dlpack(data), "jax": jax.dlpack.from_dlpack(data)}
        truth = Truth(data, cupy)
        errors = {name: truth.error(cupy.from_dlpack(way(R))) for name, way in ways.items()}
        times = race({name: partial(way, R) for name, way in ways.items()}, 11)
        # JAX counts at its best, with or without an explicit inverse.
        best = [min(((d, False), (d, True)), key=times.get) for d in ("float32", "float64")]
        cells = [timed(times[name], errors[name], 1e3) for name in ("precond", "torch f32", *best)]
        table.row(label(shape), *cells, *(times[name] / times["precond"] for name in best))
        cupy.get_default_memory_pool().free_all_blocks()
        torch.cuda.empty_cache()


def accuracy(folder):
    outlier = make((512, 300))
    outlier[7] *= 1000
    inputs = {path.stem: np.load(path) for path in DUMPS} | {"512×300, one row ×1000": outlier}
    ways = {"precond": lambda R, alpha: precond_cli.precondition(R, alpha).P}
    ways["float32 formula"] = float32_formula
    if "KALDI_PREFIX" in os.environ:
        from tests.benchmarks.peers.kaldi import with_kaldi

        ways["Kaldi"] = with_kaldi
    table = Table("The worst row's error, against a float64 solve per row", "input", "α", *ways)
    for name, R in inputs.items():
        for alpha in (4, 0.1):
            truth = leave_one_out(R, alpha) if R.shape[1] < 400 else solve_in_row_span(R, alpha)
            errors = (worst_error(way(R, alpha), truth) for way in ways.values())
            table.row(name, alpha, *(f"{error:.0e}" for error in errors))
