"""When the kernels are loaded or compiled, and their cache."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from precond_cli.backends.compiled.catalogue import ALL_KERNELS, Kernel
from precond_cli.devices.choice import cpu_for
from tests.truth import gaussian, leave_one_out, worst_error

pytest.importorskip("numba")

FORCED = {"PRECOND_KERNELS": "compiled"}
AUTO = {"PRECOND_KERNELS": "auto"}
QUICK = Kernel("scale_rows", "fdd")  # Every job runs it, and it compiles in a moment.
SHORT_JOB = ["precondition", "short.npy", "--threads", 1]


@pytest.fixture
def cache(precond, monkeypatch):
    """A full cache of the test's own, which its commands use."""
    from precond_cli.backends.compiled.cache import find_cache

    monkeypatch.setenv("PRECOND_KERNELS", "compiled")
    full = cpu_for(0).library.cache.folder
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(precond.folder / "cache"))
    precond.env["NUMBA_CACHE_DIR"] = "cache"
    own = find_cache()
    for kernel in ALL_KERNELS:
        shutil.copy(full / kernel.name, own.folder)
    np.save("tiny.npy", gaussian(128, 300))
    np.save("short.npy", np.broadcast_to(gaussian(32, 32), (4000, 32, 32)))
    return own


def imported(precond, *arguments, **options):
    done = precond(*arguments, env=AUTO | {"PYTHONPROFILEIMPORTTIME": "1"}, **options)
    return {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_a_short_job_with_room_loads_them_without_numba(precond, cache):
    assert "llvmlite" not in imported(precond, "precondition", "tiny.npy")
    assert "llvmlite" not in imported(precond, *SHORT_JOB, "--max-memory", "128M")
    assert imported(precond, *SHORT_JOB) & {"llvmlite", "numba"} == {"llvmlite"}


def test_a_pipe_gets_them_once_it_has_brought_enough(precond, cache):
    command, record = ["precondition", "-", "--threads", 1], Path("tiny.npy").read_text("latin-1")
    assert "llvmlite" not in imported(precond, *command, input=3 * record, encoding="latin-1")
    with open("long.npy", "wb") as file:
        file.write(200 * Path("tiny.npy").read_bytes())
    with subprocess.Popen(["cat", "long.npy"], stdout=subprocess.PIPE) as feeder:
        assert "llvmlite" in imported(precond, *command, stdin=feeder.stdout)


def test_reruns_are_identical_whatever_else_is_left_to_do(precond, cache):
    for name in "abc":
        np.save(f"{name}.npy", np.broadcast_to(gaussian(32, 32).astype(float), (1000, 32, 32)))
    assert "llvmlite" not in imported(precond, "precondition", "c.npy", "--threads", 1)
    command = ["precondition", "a.npy", "b.npy", "c.npy", "--threads", 1, "--out-dir", "out"]
    assert "llvmlite" in imported(precond, *command)
    first = Path("out/c.h5").read_bytes()
    Path("out/c.h5").unlink()
    precond(*command, "--skip-existing", env=AUTO)
    assert Path("out/c.h5").read_bytes() == first


def test_a_short_job_leaves_the_compiling_to_a_process_that_it_names(precond, cache):
    (cache.folder / QUICK.name).write_bytes(b"")
    assert not precond("precondition", "tiny.npy", env=AUTO).stderr
    assert not (cache.folder / "compiler.log").exists()

    reader, writer = os.pipe()
    done = precond(*SHORT_JOB, env=AUTO, pass_fds=[writer])
    os.close(writer)
    os.set_blocking(reader, False)
    assert os.read(reader, 1) == b""  # Nobody holds the pipeline's end.
    os.close(reader)
    assert re.fullmatch(r"precond: warning: process \d+ is compiling .*\n", done.stderr)
    assert not precond(*SHORT_JOB, env=AUTO).stderr  # One compiler is enough.
    while (cache.folder / "compiler.log").exists():
        assert not (cache.folder / "compiler.log").read_text()
        time.sleep(0.05)
    assert cache.read(QUICK)


def test_a_compiler_that_fails_costs_a_job_nothing(precond, cache):
    (cache.folder / QUICK.name).unlink()
    failing = "import sys\nif 'compiler.log' in str(sys.orig_argv): sys.modules['numba'] = None"
    Path("sitecustomize.py").write_text(failing)
    precond.env["PYTHONPATH"] += os.pathsep + os.getcwd()
    assert "compiler.log" in precond(*SHORT_JOB, env=FORCED, code=4).stderr
    assert "numba" in (cache.folder / "compiler.log").read_text()
    os.utime(cache.folder / "compiler.log", (0, time.time() - 3600))
    assert not precond(*SHORT_JOB, env=AUTO).stderr


def test_only_a_whole_private_entry_of_the_right_kernel_is_taken(cache):
    path = cache.folder / QUICK.name
    sound = path.read_bytes()
    foreign = (cache.folder / Kernel("scale_rows", "ddd").name).read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(len(sound))]
    for content in (b"", sound[:4], sound[:-1], sound + b"\0", foreign, *flipped[::7]):
        path.write_bytes(content)
        assert cache.read(QUICK) is None
    path.write_bytes(sound)
    assert cache.read(QUICK)
    path.chmod(0o620)
    assert cache.read(QUICK) is None


def test_an_entry_for_another_processor_or_version_is_not_taken(cache, monkeypatch):
    monkeypatch.setattr(sys.modules[type(cache).__module__], "_key", lambda: 1)
    assert cache.read(QUICK) is None


def test_a_folder_that_others_can_write_is_passed_over(cache, monkeypatch, tmp_path):
    from precond_cli.backends.compiled.cache import find_cache

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    assert find_cache().folder == cache.folder
    cache.folder.parent.chmod(0o770)
    assert find_cache().folder.is_relative_to(tmp_path / "home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "tiny.npy"))  # A file stops root too.
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    assert find_cache().folder.is_relative_to(tmp_path / "temporary")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tiny.npy"))
    assert find_cache() is None


def test_jobs_that_compile_together(precond, cache):
    (cache.folder / QUICK.name).write_bytes(b"damaged")
    np.save("R.npy", R := gaussian(40, 20))
    precond.env |= FORCED
    jobs = [precond.start("precondition", "R.npy", "-qo", f"{number}.npy") for number in range(2)]
    assert [job.wait() for job in jobs] == [0, 0]
    assert {path.name for path in cache.folder.iterdir()} == {kernel.name for kernel in ALL_KERNELS}
    for number in range(2):
        assert worst_error(np.load(f"{number}.npy"), leave_one_out(R)) < 1e-7


def test_an_llvm_that_does_not_load_leaves_numpy(precond, cache):
    Path("sitecustomize.py").write_text("import sys\nsys.modules['llvmlite.binding'] = None\n")
    precond.env["PYTHONPATH"] += os.pathsep + os.getcwd()
    assert not precond(*SHORT_JOB, env=AUTO).stderr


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
