"""The accuracy on real dumps, beside the peers'."""

import os

import numpy as np

import precond_cli
from tests.benchmarks.harness import Table
from tests.benchmarks.inputs import make
from tests.truth import DUMPS, float32_formula, leave_one_out, solve_in_row_span, worst_error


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
