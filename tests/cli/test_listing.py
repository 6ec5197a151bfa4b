"""Sorted and shortened tables, at any length, and reports that cannot be written."""

import io
import json
import random
import re
from contextlib import redirect_stdout

import numpy as np
import pytest

from precond_cli.cli.reports import table
from precond_cli.cli.reports.listing import Line, Listing
from precond_cli.cli.reports.report import Report
from tests.truth import gaussian


@pytest.mark.parametrize("top", [None, 1, 7, 500])
@pytest.mark.parametrize("sort", [None, "name", "beta"])
def test_json_follows_its_line(monkeypatch, sort, top):
    monkeypatch.setattr(table, "_LINES_BETWEEN_CUTS", 10)
    chance = random.Random(0)
    names = [f"step{n}.é\udcff" for n in chance.sample(range(2000), 200)]
    betas = {name: chance.choice([1.0, 2.0, chance.random(), np.inf]) for name in names}
    with redirect_stdout(io.StringIO()) as printed:
        lines = table.Table(Report(as_json=True, quiet=False), Listing(sort, top), ["beta"])
        for name in names:
            lines.begin_array()
            for block in range(2):
                lines.records([{"name": name, "block": block}])
            lines.add(Line("file", name, [], {}, {"beta": betas[name]}))
        lines.finish()
    if sort == "name":
        names.sort(key=lambda name: int(re.search(r"\d+", name)[0]))
    if sort == "beta":
        names.sort(key=betas.get, reverse=True)
    expected = [{"name": name, "block": block} for name in names[:top] for block in range(2)]
    assert list(map(json.loads, printed.getvalue().splitlines())) == expected


def test_sorted_json_stays_within_the_memory_limit(precond):
    np.save("many.npy", gaussian(40000, 4, 3))  # Its objects would take over 100 MB.
    command = "precondition", "many.npy", "--json", "--sort", "beta", "--max-memory", "20M"
    assert precond.peak_megabytes(*command) < 20 + 80


@pytest.mark.parametrize("form", ["", "--csv", "--json", "--json --sort beta"])
def test_a_full_standard_output_is_named(precond, form):
    np.save("A.npy", gaussian(6, 3))
    done = precond.shell(f"precond precondition A.npy {form} > /dev/full")
    assert done.returncode == 4
    assert done.stderr == "precond: error: standard output: no space left on device\n"
