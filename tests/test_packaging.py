"""The project, installed outside its checkout. The dependencies are borrowed from this Python."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

import numpy as np
import pytest

from precond_cli.errors import EXTRAS, install_hint
from tests.truth import ROOT, gaussian, leave_one_out, worst_error

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "precond_cli", folder / "precond_cli")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def check_installed(requirement, folder):
    site = folder / "site"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, requirement], check=True)
    np.save(folder / "R.npy", gaussian(9, 4))
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    where = [sys.executable, "-c", "import precond_cli; print(precond_cli.__file__)"]
    assert subprocess.check_output(where, **options).startswith(str(site))
    subprocess.check_output(
        [site / "bin/precond", "precondition", "R.npy", "-o", "P.npy"], **options
    )
    assert worst_error(np.load(folder / "P.npy"), leave_one_out(gaussian(9, 4))) < 1e-7


def test_the_hints_name_the_extras_and_suit_a_python_without_pip(monkeypatch):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    del extras["dev"], extras["torch"]
    assert {name: [needed] for name, needed in EXTRAS.items()} == extras
    monkeypatch.setitem(sys.modules, "pip", None)
    assert install_hint("plot") == f"run uv pip install --python {sys.executable} 'matplotlib>=3.9'"


def test_from_a_wheel(source, tmp_path):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source], check=True)
    [wheel] = tmp_path.glob("precond_cli-*.whl")
    assert "precond_cli/backends/cuda/kernels.cu" in zipfile.ZipFile(wheel).namelist()
    check_installed(wheel, tmp_path)


def test_from_a_git_url(source, tmp_path):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy", "--no-gpg-sign"]):
        subprocess.run([*git, *step], check=True)
    check_installed(f"git+{source.as_uri()}", tmp_path)
