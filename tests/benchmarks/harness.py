"""Interleaved timing, and the tables that the benchmarks print."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PEERS = Path(__file__).with_name("peers")
PRECOND = [sys.executable, "-m", "precond_cli"]

# As on users' machines: cached byte code, buffered output, and BLAS's own choice of kernels.
UNUSUAL = ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
ENV = {name: value for name, value in os.environ.items() if name not in UNUSUAL}
ENV["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), ENV.get("PYTHONPATH")]))


def run(*command, codes=(0,)):
    """Run a command to its end, and return what it printed."""
    done = subprocess.run(list(map(str, command)), env=ENV, capture_output=True, check=False)
    if done.returncode not in codes:
        raise RuntimeError(f"{command} gave exit {done.returncode}: {done.stderr.decode()[-2000:]}")
    return done.stdout.decode()


def race(contenders, repeats=None, before=lambda name: None):
    """Each contender's median seconds. They take turns, so that drift affects all alike."""
    times = {name: [] for name in contenders}
    for _ in range(int(os.environ.get("BENCH_REPEATS", 3)) if repeats is None else repeats):
        for name, contender in contenders.items():
            before(name)
            start = time.perf_counter()
            contender()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


class Table:
    """A Markdown table, printed a row at a time."""

    def __init__(self, title, *headers):
        print(f"\n{title}\n")
        self.row(*headers)
        self.row(*["---"] * len(headers))

    def row(self, *cells):
        texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
        print(f"| {' | '.join(texts)} |", flush=True)
