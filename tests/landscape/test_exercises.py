"""Exercises as students paste them, against answers that were worked out apart from the code."""

import math

import numpy as np
import pytest

from precond_cli import critical_points
from tests.landscape.test_search import assert_points
from tests.truth import ROOT

LINES = (ROOT / "tests/data/exercises.tsv").read_text("utf-8").splitlines()
KINDS = {"min": "minimum", "max": "maximum"}


def exercise(typed, answer, options=""):
    return typed, answer, options


EXERCISES = [exercise(*line.split("\t")) for line in LINES]


def value_of(text):
    return eval(text.replace("^", "**").replace("ln", "log"), vars(math).copy())


@pytest.mark.parametrize(("typed", "answer", "options"), EXERCISES)
def test_the_answer(typed, answer, options):
    flag, _, values = options.partition(" ")
    keywords = {flag.removeprefix("--"): value_of(values)} if flag else {}
    result = critical_points(typed, **keywords)
    parts = [part.split() for part in answer.split("; ") if part not in ("more", "none")]
    expected = [(value_of(at), KINDS.get(kind, kind)) for at, kind, *_ in parts]
    assert_points(result, expected, tolerance=1e-7)
    assert sum(not point.smooth for point in result.points) == answer.count("kink")
    assert (result.beyond == "more") == ("more" in answer)
    for point in result.points:
        if point.exact:
            np.testing.assert_allclose([value_of(x) for x in point.exact], point.at, rtol=1e-13)
