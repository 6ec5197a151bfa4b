"""The compiled kernels at every edge and on other processors, and when they are loaded."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from precond_cli.backends.base import Operand
from tests.truth import ROOT, gaussian, leave_one_out, worst_error

pytest.importorskip("numba")

FORCED = {"PRECOND_KERNELS": "compiled"}
AUTO = {"PRECOND_KERNELS": "auto"}
EDGES = (*range(1, 19), 23, 24, 25, 31, 32, 33, 47, 48, 49, 65, 127, 129, 257)


def check_every_edge(stored, dtype):
    from precond_cli.backends.compiled.backend import COMPILED_CPU as backend

    close = {"rtol": 0, "atol": 200 * np.finfo(dtype).eps}
    for N in EDGES:
        for D in EDGES:
            # NaN surrounds R, so that a read past an edge shows.
            R = np.full((2, N + 1, D + 3), np.nan, stored)[:, :N, 1 : D + 1]
            R[...] = gaussian(2, N, D, seed=N) / max(N, D) ** 0.5
            X, operand = R.astype(float), Operand(backend, R, dtype, N <= D)
            K, mu = X @ X.mT if N <= D else X.mT @ X, np.array([[1.0], [2.0]])
            S = np.linalg.inv(K + mu[..., None] * np.eye(min(N, D)))
            Y = S @ X if N <= D else X @ S
            ours = {"K": np.array(found := backend.gram(operand))}
            ours["S"], W = backend.invert(found, mu)
            ours["Y"], sums = backend.apply(ours["S"], operand)
            ours["P"] = backend.scale_rows(ours["Y"], np.full((2, N), 0.5), stored)
            ours |= {"WᵀW": W.mT @ W, "sums": sums}
            ours["reach"] = backend.weighted_squares(ours["S"], np.ones(S.shape[:2]))
            truth = {"K": K, "S": S, "Y": Y, "P": (Y / 2).astype(stored), "WᵀW": S}
            truth |= {"sums": np.vecdot([X, X, Y], [X, Y, Y]), "reach": np.vecdot(S, S)}
            for name, expected in truth.items():
                within = {"atol": 1e-7} if name == "P" and stored != dtype else {}
                if not np.allclose(ours[name], expected, **close | within):
                    raise AssertionError(f"{name} is wrong for {N}×{D}")


@pytest.mark.parametrize("types", ["ff", "fd", "dd"])
def test_every_edge(types):
    check_every_edge(*types)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 targets")
@pytest.mark.parametrize(
    ("name", "features", "types"), [("haswell", "+avx2,+fma", "fd"), ("generic", "", "ff")]
)
def test_every_edge_on_other_processors(name, features, types):
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    code = f"from {__name__} import check_every_edge as check; check(*'{types}')"
    paths = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, Path(__file__).parent)))}
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | target | paths)
    assert done.returncode == 0


def imports_numba(precond, *arguments):
    done = precond("precondition", *arguments, env=AUTO | {"PYTHONPROFILEIMPORTTIME": "1"})
    return " numba.core" in done.stderr


def test_only_a_long_job_with_room_loads_them(precond):
    np.save("small.npy", gaussian(128, 300))
    np.save("long.npy", np.broadcast_to(gaussian(32, 32), (30000, 32, 32)))
    long = ["long.npy", "--threads", 1]
    assert not imports_numba(precond, "small.npy")
    assert not imports_numba(precond, *long, "--max-memory", "256M")
    assert imports_numba(precond, *long)


def test_reruns_are_identical_whatever_else_is_left_to_do(precond):
    for name in "abc":
        np.save(f"{name}.npy", np.broadcast_to(gaussian(32, 32).astype(float), (9000, 32, 32)))
    command = ["precondition", "a.npy", "b.npy", "c.npy", "--threads", 1, "--out-dir", "out"]
    assert imports_numba(precond, *command[1:])
    first = Path("out/c.h5").read_bytes()
    Path("out/c.h5").unlink()
    precond(*command, "--skip-existing", env=AUTO)
    assert Path("out/c.h5").read_bytes() == first


def test_threads_do_not_change_the_result(precond):
    np.save("R.npy", gaussian(300, 4000).astype(float))
    for threads in (1, 3):
        precond("precondition", "R.npy", "-o", f"{threads}.npy", "--threads", threads, env=FORCED)
    assert Path("1.npy").read_bytes() == Path("3.npy").read_bytes()


def test_without_numba_a_long_job_says_so_once(precond):
    Path("sitecustomize.py").write_text("import sys\nsys.modules['numba'] = None\n")
    hidden = {"PYTHONPATH": os.pathsep.join([os.getcwd(), precond.env["PYTHONPATH"]])}
    np.save("small.npy", gaussian(128, 300))
    for name in "ab":  # The NaN ends each at once.
        np.lib.format.open_memmap(f"{name}.npy", "w+", "f4", (100000, 32, 32))[0] = np.nan
    assert not precond("precondition", "small.npy", env=hidden | AUTO).stderr
    long = ["precondition", "a.npy", "b.npy", "--threads", 1, "--keep-going"]
    done = precond(*long, env=hidden | AUTO, code=2)
    assert done.stderr.count("with Numba") == 1
    assert "pip install" in precond("precondition", "small.npy", env=hidden | FORCED, code=4).stderr


def test_jobs_that_start_together_with_and_without_a_cache(precond):
    """Files stand where the cache's folders would go, which stops root too."""
    shutil.copytree(ROOT / "precond_cli", "precond_cli", ignore=lambda *_: ["__pycache__"])
    Path("precond_cli/backends/compiled/__pycache__").touch()
    np.save("R.npy", R := gaussian(40, 20))
    precond.env |= FORCED | {"HOME": "/dev/null", "XDG_CACHE_HOME": "/dev/null/cache"}
    jobs = []
    for number, cache in enumerate(("", "shared", "shared")):
        precond.env["NUMBA_CACHE_DIR"] = cache
        jobs.append(precond.start("precondition", "R.npy", "-qo", f"{number}.npy"))
    assert [job.wait() for job in jobs] == [0, 0, 0]
    precond("precondition", "R.npy", "-o", "3.npy")
    assert len(list(Path().rglob("*.nbi"))) == len(list(Path("shared").rglob("*.nbi"))) > 0
    for number in range(4):
        assert worst_error(np.load(f"{number}.npy"), leave_one_out(R)) < 1e-7
