"""Nothing that a run reads is replaced, and nothing is published from a changing or failed run."""

import os
import resource
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.formats.test_hdf5 import make
from tests.truth import gaussian

X = gaussian(30, 5)


@pytest.fixture
def linked(precond):
    np.save("a.npy", X)
    make("source.h5", x=X, m=np.ones(30), y=X[:, :1])
    make("middle.h5", x=h5py.SoftLink("/far/x"), far=h5py.ExternalLink("source.h5", "/"))
    make("top.h5", x=h5py.ExternalLink("middle.h5", "x"), y=h5py.ExternalLink("middle.h5", "far/y"))
    make("mask.h5", m=h5py.ExternalLink("middle.h5", "far/m"))


@pytest.mark.usefixtures("linked")
@pytest.mark.parametrize("output", ["source.h5", "middle.h5"])
@pytest.mark.parametrize(
    "command",
    [
        ["precondition", "top.h5"],
        ["precondition", "a.npy", "--mask", "mask.h5:m"],
        ["update", "a.npy", "top.h5:x"],
        ["descend", "--model", "5-1", "--data", "top.h5"],
    ],
    ids=["input", "mask", "second input", "data"],
)
def test_no_file_behind_a_link_is_replaced(precond, command, output):
    before = Path(output).read_bytes()
    assert "would overwrite" in precond(*command, "-f", "-o", output, code=2).stderr
    assert Path(output).read_bytes() == before


@pytest.mark.parametrize("shard", [[], ["--shard", "0/2"]])
def test_one_task_cannot_replace_what_another_reads(precond, shard):
    np.save("a.npy", X)
    make("out/a.h5", x=X)
    make("b.h5", x=h5py.ExternalLink("out/a.h5", "x"))
    precond("precondition", "a.npy", "b.h5", "--out-dir", "out", "-f", *shard, code=2)
    with h5py.File("out/a.h5") as file:
        assert list(file) == ["x"]


@pytest.mark.usefixtures("linked")
def test_a_change_behind_the_masks_link_makes_the_output_stale(precond):
    command = ["precondition", "a.npy", "--mask", "mask.h5:m", "-o", "out.h5", "--skip-existing"]
    precond(*command)
    assert "Skipped" in precond(*command).stdout
    make("source.h5", m=np.arange(30) % 2)
    assert "stale" in precond(*command, code=2).stderr


@pytest.mark.parametrize("changed", ["R.npy", "mask.npy"])
def test_nothing_is_published_if_an_input_changes(precond, changed):
    """P goes to a pipe that is not read yet, which holds the run in its middle."""
    np.save("R.npy", gaussian(40000, 32))
    np.save("mask.npy", np.ones(40000))
    command = ["precondition", "R.npy", "--mask", "mask.npy", "-o", "-", "--diagnostics", "d.h5"]
    job = precond.start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    job.stdout.read(1)
    np.load(changed, mmap_mode="r+")[-1] = 3
    os.utime(changed)
    assert f"{changed}: the file changed" in job.communicate()[1].decode()
    assert (job.returncode, sorted(os.listdir())) == (2, ["R.npy", "mask.npy"])


@pytest.mark.parametrize("format", ["h5", "npz"])
def test_a_file_without_p_is_not_finished(precond, format):
    np.save("a.npy", X)
    precond("precondition", "a.npy", "--diagnostics", f"r.{format}")
    command = ["precondition", "a.npy", "-o", f"r.{format}", "--skip-existing"]
    assert "it has no P" in precond(*command, code=2).stderr
    precond(*command, "--force")
    precond("verify", "a.npy", f"r.{format}")


def test_both_outputs_are_complete_before_either_is_renamed(precond):
    np.save("R.npy", gaussian(20000, 1))
    precond("precondition", "R.npy", "-o", "size.npz")
    size = os.path.getsize("size.npz") - 300
    for name in ("P.npz", "d.h5"):
        Path(name).write_text("old")
    precond(
        *["precondition", "R.npy", "-o", "P.npz", "--diagnostics", "d.h5", "-f"],
        code=4,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
    )
    assert [Path(name).read_bytes() for name in ("P.npz", "d.h5")] == [b"old", b"old"]


@pytest.mark.parametrize(
    "command",
    [["precondition", "R.npy"], ["descend", "x^2", "--steps", "3"]],
    ids=lambda command: command[0],
)
def test_no_output_appears_if_the_plot_fails(precond, command):
    np.save("R.npy", X)
    Path("old.npz").write_text("old")
    Path(".a.png.partial").write_text("a file, where the picture's draft needs a folder")
    done = precond(*command, "-o", "old.npz", "--plot", "a.png", "-f", code=2)
    assert "a.png: " in done.stderr
    assert "Wrote" not in done.stdout
    assert Path("old.npz").read_text() == "old"
    assert sorted(os.listdir()) == [".a.png.partial", "R.npy", "old.npz"]
