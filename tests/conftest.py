import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from precond_cli.backends.choice import open_gpu
from precond_cli.backends.cpu import CPU
from precond_cli.errors import ResourceError

ROOT = Path(__file__).parents[1]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


class Command:
    """The real `precond`, run in a folder of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.argv = [sys.executable, "-m", "precond_cli"]
        # Users' Pythons buffer their output and cache their byte code.
        unusual = ("PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE")
        self.env = {name: value for name, value in os.environ.items() if name not in unusual}
        paths = [str(ROOT), os.environ.get("PYTHONPATH")]
        self.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def __call__(self, *arguments, code=0, env=None, text=True, **options):
        """Run to the end, and check the exit code."""
        done = subprocess.run(
            [*self.argv, *map(str, arguments)],
            cwd=self.folder,
            env=self.env | (env or {}),
            capture_output=True,
            text=text,
            check=False,
            **options,
        )
        assert done.returncode == code, (done.stdout, done.stderr)
        return done

    def json(self, *arguments, **options):
        return [
            json.loads(line) for line in self(*arguments, "--json", **options).stdout.splitlines()
        ]

    def start(self, *arguments, **options):
        command = [*self.argv, *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.folder, env=self.env, **options)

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
def precond(tmp_path, monkeypatch):
    """The command. The test runs in the same folder, so plain file names work."""
    monkeypatch.chdir(tmp_path)
    return Command(tmp_path)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def be(device):
    return CPU if device == "cpu" else open_gpu(0)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail when there is no GPU")


def pytest_configure(config):
    if config.getoption("--require-gpu") and (reason := why_no_gpu()):
        pytest.exit(f"no usable GPU: {reason}", returncode=1)


def pytest_collection_modifyitems(items):
    needy = [item for item in items if item.get_closest_marker("gpu")]
    if needy and (reason := why_no_gpu()):
        for item in needy:
            item.add_marker(pytest.mark.skip(reason=f"no usable GPU: {reason}"))


def why_no_gpu():
    try:
        open_gpu(0)
    except ResourceError as error:
        return error.cause
    return None
