"""Inputs on which the time or the memory could grow out of proportion."""

import sys
from functools import partial

import h5py
import numpy as np

import precond_cli
from tests.benchmarks.harness import PEERS, PRECOND, Table, race, run
from tests.benchmarks.inputs import label, make, saved


def ill_conditioned(folder):
    table = Table("Rows without their mean, at λ = 1e-5: ms", "input", "precondition", "verify")
    for rows in (2000, 20000, 200000):
        R = make((rows, 100)) * np.float32(100)
        R -= R.mean(axis=1, keepdims=True)
        solve = partial(precond_cli.precondition, R, lam=1e-5)
        times = race({"precondition": solve, "verify": partial(precond_cli.verify, R, solve())})
        table.row(label(R.shape), *(seconds * 1e3 for seconds in times.values()))


def many_arrays(folder):
    table = Table("Many small matrices", "work", "seconds", "peak, MB", "CPU seconds")
    measure, container = [sys.executable, PEERS / "measure.py"], folder / "many.h5"
    with h5py.File(container, "w") as file:
        for number, R in enumerate(make((100000, 8, 4))):
            file[str(number)] = R
    stack = [*PRECOND, "precondition", saved(folder, (1000000, 4, 4))]
    commands = {
        "1000000×4×4": stack,
        "the same with --json": [*stack, "--json"],
        "100,000 datasets to .h5": [*PRECOND, "precondition", container, "-o", folder / "P.h5"],
        "h5py, copying alone": [sys.executable, PEERS / "copy_datasets.py", container],
    }
    for name, command in commands.items():
        table.row(name, *map(float, run(*measure, *command).split()))
