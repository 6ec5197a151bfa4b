"""The report tells the truth about what ran."""

import subprocess
import sys
import time

import pytest

from tests import gpu_report
from tests.truth import ROOT

TESTS = """
import os, pytest
pytestmark = pytest.mark.gpu
def test_good(): pass
def test_bad(): assert 0
def test_skipped(): pytest.skip()
def test_crash(): os._exit(1)
"""


def report(precond, *options, env=None):
    command = [sys.executable, "-m", "tests.gpu_report", "-o", precond.folder / "page.md", *options]
    environment = precond.env | (env or {})
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_without_a_gpu_there_is_no_page(precond):
    done = report(precond, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("There is no usable GPU: ")
    assert not (precond.folder / "page.md").exists()


def test_the_stand_in_is_never_reported_as_a_gpu(stand_in, precond, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", precond.env["PYTHONPATH"])
    monkeypatch.setattr(sys, "argv", ["report", "-o", "page.md", "--commit", "abc1234"])
    monkeypatch.setattr(gpu_report, "SHARE_OF_TESTS", 0)
    monkeypatch.setattr(gpu_report, "BENCHMARKS", ["no_such_section"])
    with pytest.raises(SystemExit, match="Something failed or did not finish"):
        gpu_report.main()
    page = (precond.folder / "page.md").read_text(encoding="utf-8")
    assert "- **Commit:** abc1234\n" in page
    assert "- **GPU:** NOT A GPU" in page
    assert "`no_such_section` failed" in page


def test_every_test_is_accounted_for(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_report, "ROOT", tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_some.py").write_text(TESTS)
    (tmp_path / "tests/test_unreadable.py").write_text("import no_such_library")
    section = gpu_report.gpu_tests(time.monotonic() + 200, tmp_path / "log")
    assert not section.is_good
    assert section.text.splitlines() == [
        "1 passed, 1 failed, 1 skipped and 1 unfinished. The whole output is in `log`.",
        "",
        "- Failed: `tests/test_some.py::test_bad`",
        "- Could not be imported: `tests/test_unreadable.py`",
    ]


def test_the_deadline_ends_a_command_and_keeps_its_output():
    ran = gpu_report.run_until(time.monotonic() + 1, "sh", "-c", "echo so far; exec sleep 100")
    assert ran == ("so far\n", None)
