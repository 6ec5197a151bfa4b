"""The Python API on arrays that are already on the GPU, and what opening a GPU takes."""

import os
import statistics
import sys
from functools import partial
from importlib.util import find_spec

import precond_cli
from tests.benchmarks.files import compare
from tests.benchmarks.harness import PRECOND, Table, race, run
from tests.benchmarks.inputs import Truth, label, make, saved, timed
from tests.benchmarks.peers import formula

QUICK_SHAPES = [(16384, 64, 32), (2048, 128, 300), (512, 512, 300), (1, 512, 2000), (1, 2048, 2048)]
MORE_SHAPES = [(128, 512, 2000), (700, 200, 441), (1, 3000, 700), (1, 8192, 8192), (1, 10**6, 256)]

FIRST_MATRIX = """
import sys, time
import numpy as np
import precond_cli.api.functions
from precond_cli.devices import opening

if sys.argv[1] == "unchecked":
    opening.require_agreement_with_cpu = lambda gpu: None
start = time.perf_counter()
gpu = opening.open_gpu(0)
R = np.sin(np.arange(128 * 300, dtype=np.float32) ** 2).reshape(128, 300)
gpu.run(lambda: gpu.to_host(precond_cli.precondition(gpu.to_device(R)).P))
print(time.perf_counter() - start)
"""


def gpu_opening(folder):
    """The check loads kernels that the first matrix needs anyway, so both are timed together."""
    seconds = {"checked": [], "unchecked": []}
    run(sys.executable, "-c", FIRST_MATRIX, "checked")  # To compile the kernels.
    for _ in range(5):
        for way, times in seconds.items():
            times.append(float(run(sys.executable, "-c", FIRST_MATRIX, way)))
    checked, unchecked = map(statistics.median, seconds.values())
    title = "Opening the GPU and one 128×300 matrix: seconds"
    table = Table(title, "with the check against the CPU", "without", "the check adds")
    table.row(checked, unchecked, checked - unchecked)


def gpu_arrays(folder):
    on_the_device(QUICK_SHAPES + MORE_SHAPES, repeats=11)


def gpu_quick(folder):
    """A part of `gpu_files` and `gpu_arrays` that suits a small GPU too."""
    warm_up = saved(folder, (16, 512, 2000))
    run(*PRECOND, "precondition", warm_up, "-o", os.devnull, "--device", "cuda")
    on_the_device(QUICK_SHAPES, repeats=None)
    ours = {"precond": ["--device", "cuda"]}
    compare("GPU, file to file", folder, [(256, 512, 2000)], ours, ["cupy", "copy"])


def on_the_device(shapes, repeats):
    import cupy

    contenders = installed_contenders(cupy)
    title = "GPU, float32 data on the device: ms (row error), and each peer's time over ours"
    table = Table(title, "input", *contenders)
    for shape in shapes:
        R = make(shape)
        truth, on_gpu = Truth(R), cupy.asarray(R)
        calls = {
            (name, number): prepare(on_gpu)
            for name, formulations in contenders.items()
            for number, prepare in enumerate(formulations)
        }
        errors = {key: truth.error(last_on_host(cupy, call())) for key, call in calls.items()}
        for _ in range(3):  # A small call is recorded as a graph the third time.
            calls["precond", 0]()
        times = race(calls, repeats)
        cells = []
        for name in contenders:
            best = min((key for key in calls if key[0] == name), key=times.get)
            ratio = "" if name == "precond" else f", {times[best] / times['precond', 0]:.2f}×"
            cells.append(timed(times[best], errors[best], 1e3) + ratio)
        table.row(label(shape), *cells)
        del calls, on_gpu
        cupy.get_default_memory_pool().free_all_blocks()
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()


def last_on_host(cupy, P):
    on_gpu = P if isinstance(P, cupy.ndarray) else cupy.from_dlpack(P)
    return on_gpu[-1].get()


def installed_contenders(cupy):
    """Each one's formulations, of which the best counts. Given R, one makes the call to time."""

    def finished(compute, R):
        P = compute(R)
        cupy.cuda.runtime.deviceSynchronize()
        return P

    def way(compute, convert=lambda R: R):
        return lambda R: partial(finished, compute, convert(R))

    contenders = {
        "precond": [way(lambda R: precond_cli.precondition(R).P)],
        "CuPy f32": [way(partial(formula.with_numpy, xp=cupy))],
    }
    if find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            contenders["PyTorch f32"] = [way(formula.with_torch, torch.from_dlpack)]
    if find_spec("jax"):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        # Without Triton's products it compiles far sooner.
        os.environ.setdefault("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false")
        import jax

        def by_jax(dtype, explicit_inverse):
            compiled = formula.with_jax(dtype, explicit_inverse)
            return lambda R: partial(until_ready, compiled, jax.dlpack.from_dlpack(R))

        if jax.default_backend() == "gpu":
            contenders["JAX f32"] = [by_jax("float32", False), by_jax("float32", True)]
            contenders["JAX f64"] = [by_jax("float64", False), by_jax("float64", True)]
    return contenders


def until_ready(compiled, R):
    return compiled(R).block_until_ready()
