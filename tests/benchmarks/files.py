"""Whole commands, from file to file, beside the scripts that users would write."""

import os
import shlex
import shutil
import sys
from functools import partial

import h5py
import numpy as np

from tests.benchmarks.harness import PEERS, PRECOND, Table, race, run
from tests.benchmarks.inputs import Truth, label, make, saved, timed

SCRIPT = [sys.executable, PEERS / "script.py"]
KALDI = ["kaldi", "kaldi-threads"] if "KALDI_PREFIX" in os.environ else []


def compare(title, folder, shapes, ours, peers):
    """`ours` maps a column's name to its options. Cells are seconds (worst row error)."""
    rivals = [peer for peer in peers if peer != "copy"]
    ratios = [f"best script / {name}" for name in ours] if rivals else []
    table = Table(f"{title}: seconds (row error)", "input", *ours, *peers, *ratios)
    for shape in shapes:
        source, target = saved(folder, shape), folder / "P.npy"
        commands = {
            **{
                name: [*PRECOND, "precondition", source, "-o", target, *ours[name]] for name in ours
            },
            **{peer: [*SCRIPT, peer, source, target] for peer in peers},
        }
        truth, errors, last = Truth(np.load(source, mmap_mode="r")), {}, []

        def tidy(name, truth=truth, errors=errors, last=last, target=target):
            if last:
                errors[last.pop()] = truth.error(np.load(target, mmap_mode="r"))
            last.append(name)
            target.unlink(missing_ok=True)
            os.sync()

        times = race({name: partial(run, *c) for name, c in commands.items()}, before=tidy)
        tidy(None)
        source.unlink()
        cells = [times[n] if n == "copy" else timed(times[n], errors[n]) for n in commands]
        best = [min(times[peer] for peer in rivals) / times[name] for name in ours if rivals]
        table.row(label(shape), *cells, *best)


def _compile_kernels(folder):
    """Otherwise the first runs would go without them, beside their compiler."""
    source = saved(folder, (2, 64, 32))
    run("env", "PRECOND_KERNELS=compiled", *PRECOND, "precondition", source, "--device", "cpu")


def cpu_files(folder):
    _compile_kernels(folder)
    shapes = [(40000, 64, 32), (2048, 128, 300), (512, 512, 300), (1500, 150, 400)]
    shapes += [(3000, 1500), (400000, 200)]
    ours = {"double": ["--device", "cpu"], "single": ["--device", "cpu", "--precision", "single"]}
    compare("CPU, file to file", folder, shapes, ours, ["numpy", *KALDI])


def gpu_files(folder, shapes=((1024, 512, 2000), (16384, 128, 300))):
    # The first run of each library compiles its kernels, which no later run repeats.
    for shape in ((16, 512, 2000), (256, 128, 300)):
        source = saved(folder, shape)
        run(*PRECOND, "precondition", source, "-o", os.devnull, "--device", "cuda")
        for library in ("cupy", "torch"):
            run(*SCRIPT, library, source, folder / "P.npy")
    compare("GPU, file to file", folder, shapes, {"precond": []}, ["cupy", "torch", "copy"])


def auto(folder):
    shapes = [(512, 2000), (64, 512, 2000), (256, 512, 2000), (4096, 128, 300), (65536, 64, 32)]
    shapes += [(4096, 4096), (8192, 8192), (1000000, 256)]
    for shape in ((2, 64, 32), (1, 9000, 256), (1, 1100, 1100)):  # To compile the kernels.
        run(*PRECOND, "precondition", saved(folder, shape), "-o", os.devnull, "--device", "cuda")
    ours = {device: ["--device", device] for device in ("cuda", "cpu", "auto")}
    compare("The choice of device", folder, shapes, ours, [])


def start(folder):
    source = saved(folder, (128, 300))
    command = [*PRECOND, "precondition", source, "-f", "-o"]
    contenders = {
        "import numpy, typer": partial(run, sys.executable, "-c", "import numpy, typer"),
        "precondition to .npy": partial(run, *command, folder / "P.npy"),
        "precondition to .h5": partial(run, *command, folder / "P.h5"),
        "verify": partial(run, *PRECOND, "verify", source, folder / "P.npy"),
        "NumPy script": partial(run, *SCRIPT, "numpy", source, folder / "P.npy"),
    }
    _relative("One 128×300 matrix, whole process", race(contenders, 21))


def interfaces(folder):
    shape = (2048, 128, 300)
    source, flat, container = saved(folder, shape), folder / "flat.npy", folder / "R.h5"
    np.save(flat, make(shape).reshape(-1, shape[-1]))
    with h5py.File(container, "w") as file:
        file["R"] = make(shape)
    command, npy = [*PRECOND, "precondition", "-f"], ["-o", folder / "P.npy"]
    piped = shlex.join(map(str, command))
    target = shlex.quote(str(folder / "piped.npy"))
    pipeline = f"cat {shlex.quote(str(source))} | {piped} - -o - | cat > {target} && sync {target}"
    contenders = {
        ".npy": partial(run, *command, source, *npy),
        "HDF5": partial(run, *command, container, "-o", folder / "P.h5"),
        "pipes": partial(run, "bash", "-o", "pipefail", "-c", pipeline),
        "--batch-size": partial(run, *command, flat, "--batch-size", shape[1], *npy),
    }

    def tidy(name):
        for output in ("P.npy", "P.h5", "piped.npy"):
            (folder / output).unlink(missing_ok=True)
        os.sync()

    _relative(f"{label(shape)} through each interface", race(contenders, 5, tidy))


def many_files(folder):
    sources, results = folder / "small", folder / "results"
    sources.mkdir()
    for number, R in enumerate(make((200, 64, 32))):
        np.save(sources / f"{number}.npy", R)
    command = [*PRECOND, "precondition", *sorted(sources.iterdir()), "--out-dir", results]
    script = shlex.join(map(str, [*SCRIPT, "numpy"]))
    loop = f'for f in "$0"/*.npy; do {script} "$f" "$1/${{f##*/}}" || exit; done'

    def tidy(name):
        shutil.rmtree(results, ignore_errors=True)
        results.mkdir()
        os.sync()

    looped = race({"loop": partial(run, "bash", "-c", loop, sources, results)}, 1, tidy)["loop"]
    times = race({f: partial(run, *command, "--format", f) for f in ("npy", "h5")}, 3, tidy)
    table = Table("200 files of 64×32", "way", "seconds", "loop / this")
    table.row("a shell loop over the NumPy script", looped, 1.0)
    for format, seconds in times.items():
        table.row(f"--out-dir, --format {format}", seconds, looped / seconds)


def verify(folder):
    table = Table("verify: seconds", "input", "verify", "against", "its time", "verify / it")
    target = folder / "P.npy"
    for shape in ((1024, 768), (4096, 2048), (256, 512, 300)):
        source = saved(folder, shape)
        contenders = {
            "precondition": partial(run, *PRECOND, "precondition", source, "-f", "-o", target),
            "verify": partial(run, *PRECOND, "verify", source, target),
        }
        times = race(contenders)
        if shape == (1024, 768):
            check = partial(run, sys.executable, PEERS / "solve_per_row.py", source, target)
            times |= race({"a solve per row": check}, 1)
        ours = times.pop("verify")
        for name, seconds in times.items():
            table.row(label(shape), ours, name, seconds, ours / seconds)


def memory(folder):
    headers = "input", "precondition", "verify"
    table = Table("One matrix with --max-memory 256M --rescale: peak resident MB", *headers)
    for shape in ((1000000, 256), (256, 1000000), (4000000, 64)):
        source, target = saved(folder, shape), folder / "P.h5"
        limits = ["--max-memory", "256M", "--device", "cpu"]
        cells = []
        for command in (
            ["precondition", source, "-f", "-o", target, "--rescale"],
            ["verify", source, target],
        ):
            measured = run(sys.executable, PEERS / "measure.py", *PRECOND, *command, *limits)
            _, peak, _ = map(float, measured.split())
            cells.append(peak)
        table.row(label(shape), *cells)
        source.unlink()


def _relative(title, times):
    table = Table(title, "way", "seconds", "as a multiple of the first")
    for name, seconds in times.items():
        table.row(name, seconds, seconds / next(iter(times.values())))
