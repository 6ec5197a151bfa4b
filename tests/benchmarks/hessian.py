"""`precond hessian` beside a script that calls SymPy's `solve`, each as a whole process."""

import json
import sys
from functools import partial

from tests.benchmarks.harness import PEERS, PRECOND, ROOT, Table, race, run

# Two branches of minima, and a saddle.
LECTURE = {"name": "lecture", "loss": "(1 - w1*w2)**2", "box": [-5, 5], "points": [None] * 3}


def hessian(folder):
    cases = json.loads((ROOT / "tests/data/hessian-cases.json").read_text())
    headers = [
        "true points",
        "precond s",
        "points",
        "proven",
        "SymPy s",
        "points",
        "SymPy / precond",
    ]
    table = Table("Critical points, whole process", "loss", *headers)
    for case in [LECTURE, *(case for case in cases if "points" in case)]:
        table.row(case["name"], len(case["points"]), *compare(case["loss"], *case["box"]))


def compare(loss, low, high):
    ours = partial(run, *PRECOND, "hessian", loss, "--box", f"{low},{high}")
    theirs = partial(run, sys.executable, PEERS / "sympy_solve.py", loss, low, high)
    result, printed = json.loads(ours("--json")), theirs().splitlines()
    gave_up = next((line for line in printed if line.startswith("gave up")), None)
    times = race({"ours": ours} if gave_up else {"ours": ours, "theirs": theirs})
    cells = [times["ours"], len(result["points"]), "yes" if result["complete"] else "no"]
    if gave_up:
        return [*cells, gave_up, 0, "-"]
    families = sum(line.startswith("family") for line in printed)  # Perhaps without real points.
    count = f"{len(printed) - families} + {families} parametric" if families else len(printed)
    return [*cells, times["theirs"], count, times["theirs"] / times["ours"]]
