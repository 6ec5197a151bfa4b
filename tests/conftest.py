import ctypes
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

from precond_cli.devices import opening
from precond_cli.devices.choice import cpu_for
from precond_cli.devices.opening import open_gpu
from precond_cli.errors import ResourceError
from tests.warm_start import WarmStarter

ROOT = Path(__file__).parents[1]
STAND_IN = ROOT / "tests/stand_in"
GPUS = [pytest.param("cuda", marks=pytest.mark.gpu), "stand-in"]

collect_ignore = [] if find_spec("torch") else ["torch"]
os.environ["PRECOND_KERNELS"] = "numpy"  # Each test says which back end it wants.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


AT_START = dict(os.environ)
READ_BY_EACH_RUN = ("PRECOND_KERNELS", "PYTEST_CURRENT_TEST")


def users_environment(variables, with_stand_in):
    """Users' Pythons buffer their output and cache their byte code."""
    unusual = ("PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE")
    env = {name: value for name, value in variables.items() if name not in unusual}
    paths = [str(ROOT), with_stand_in and str(STAND_IN), variables.get("PYTHONPATH")]
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


@cache
def warm_starter(with_stand_in):
    return WarmStarter(users_environment(AT_START, with_stand_in))


class Command:
    """The real `precond`, run in a folder of its own."""

    def __init__(self, folder, with_stand_in=False):
        self.folder = folder
        self.argv = [sys.executable, "-m", "precond_cli"]
        self.env = users_environment(os.environ, with_stand_in)
        self._with_stand_in = with_stand_in

    def __call__(self, *arguments, code=0, env=None, text=True, **options):
        """Run to the end, and check the exit code. Any `env` or option starts a new Python."""
        arguments = list(map(str, arguments))
        if env is None and not options and self._has_usual_environment():
            starter = warm_starter(self._with_stand_in)
            done = starter.run(arguments, cwd=self.folder, env=self.env, text=text)
        else:
            done = subprocess.run(
                [*self.argv, *arguments],
                cwd=self.folder,
                env=self.env | (env or {}),
                capture_output=True,
                text=text,
                check=False,
                **options,
            )
        assert done.returncode == code, (done.stdout, done.stderr)
        return done

    def _has_usual_environment(self):
        usual = users_environment(AT_START, self._with_stand_in)
        changes = self.env.items() ^ usual.items()
        return all(name in READ_BY_EACH_RUN for name, _ in changes)

    def json(self, *arguments, **options):
        return [
            json.loads(line) for line in self(*arguments, "--json", **options).stdout.splitlines()
        ]

    def start(self, *arguments, **options):
        command = [*self.argv, *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.folder, env=self.env, **options)

    def peak_megabytes(self, *arguments, code=0, **options):
        """Run to the end, check the exit code, and give the peak resident memory."""
        measure = [sys.executable, ROOT / "tests/benchmarks/peers/measure.py"]
        command = [*measure, *self.argv, *map(str, arguments)]
        options |= {"cwd": self.folder, "env": self.env, "stdout": subprocess.PIPE}
        done = subprocess.run(command, check=False, **options)
        assert done.returncode == code
        return float(done.stdout.split()[1])

    def shell(self, script):
        """Run a bash script in which `precond` is this command."""
        prelude = f'set -o pipefail; precond() {{ "{sys.executable}" -m precond_cli "$@"; }}\n'
        return subprocess.run(
            ["bash", "-c", prelude + script],
            cwd=self.folder,
            env=self.env,
            capture_output=True,
            text=True,
            check=False,
        )


@pytest.fixture
def precond(tmp_path, monkeypatch, request):
    """The command. The test runs in the same folder, so plain file names work."""
    monkeypatch.chdir(tmp_path)
    if "compiled" not in request.node.name:  # The module's `device` may still be set up.
        monkeypatch.setenv("PRECOND_KERNELS", "numpy")
    return Command(tmp_path, with_stand_in="stand-in" in request.node.name.replace("_", "-"))


@contextmanager
def stand_in_installed():
    if not why_no_gpu():
        pytest.skip("a process holds one CuPy, and this one has the real one")
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed, and the stand-in compiles the CUDA kernels with it")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(STAND_IN)
        patch.setattr(ctypes, "CDLL", import_module("fake_libraries").Library)
        patch.setattr(opening, "_driver", cache(opening._driver.__wrapped__))
        patch.setattr(opening, "_open_gpu", cache(opening._open_gpu.__wrapped__))
        yield


@contextmanager
def kernels_compiled():
    pytest.importorskip("numba")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRECOND_KERNELS", "compiled")
        cpu_for(0)  # Any compiling is done now, and not in a command whose output is checked.
        yield


@pytest.fixture(scope="module", params=["cpu", "compiled", *GPUS])
def device(request):
    """The value of --device."""
    installed = {"stand-in": stand_in_installed, "compiled": kernels_compiled}
    with installed.get(request.param, nullcontext)():
        yield "cpu" if request.param in ("cpu", "compiled") else "cuda"


@pytest.fixture(params=GPUS)
def gpu(request):
    with stand_in_installed() if request.param == "stand-in" else nullcontext():
        yield open_gpu(0)


@pytest.fixture
def stand_in():
    """The stand-in's `cupy`."""
    with stand_in_installed():
        yield open_gpu(0).xp


@pytest.fixture(scope="module")
def backend(device):
    return cpu_for(0) if device == "cpu" else open_gpu(0)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail when there is no GPU")


def pytest_configure(config):
    reason = why_no_gpu()  # Asked now, before the stand-in can answer.
    if reason and config.getoption("--require-gpu"):
        pytest.exit(f"no usable GPU: {reason}", returncode=1)


def pytest_collection_modifyitems(items):
    needy = [item for item in items if item.get_closest_marker("gpu")]
    if needy and (reason := why_no_gpu()):
        for item in needy:
            item.add_marker(pytest.mark.skip(reason=f"no usable GPU: {reason}"))


@cache
def why_no_gpu():
    try:
        open_gpu(0)
    except ResourceError as error:
        return error.cause
    return None
