"""Many files, reruns, and runs that are killed."""

import os
import random
import resource
import signal
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.truth import gaussian, leave_one_out, worst_error


def make_inputs(count, shape=(12, 5)):
    os.makedirs("in", exist_ok=True)
    paths = [f"in/{n}.npy" for n in range(count)]
    for n, path in enumerate(paths):
        np.save(path, gaussian(*shape, seed=n))
    return paths


def contents(folder):
    """Hidden litter counts too."""
    return {path.name: path.is_file() and path.read_bytes() for path in Path(folder).iterdir()}


def redone(precond, *arguments, **options):
    return [record["input"] for record in precond.json("precondition", *arguments, **options)]


def test_out_dir_and_a_list_as_windows_saves_it(precond):
    paths = make_inputs(9)
    Path("list.txt").write_bytes("\r\n".join([*paths[2:], "", ""]).encode("utf-8-sig"))
    assert redone(precond, *paths[:3], "--from-list", "list.txt", "--out-dir", "a/b") == paths
    for n, path in enumerate(paths):
        with h5py.File(f"a/b/{n}.h5") as file:
            assert worst_error(file["P"], leave_one_out(np.load(path))) < 1e-7


def test_collisions_and_existing_outputs_are_refused_up_front(precond):
    paths = make_inputs(3)
    np.savez("0.npz", x=gaussian(4, 3))
    done = precond("precondition", *paths, "0.npz", "--out-dir", "out", "--shard", "1/4", code=2)
    assert "in/0.npy and 0.npz would both" in done.stderr
    os.mkdir("out")
    Path("out/2.h5").touch()
    assert "already exists" in precond("precondition", *paths, "--out-dir", "out", code=2).stderr
    assert os.listdir("out") == ["2.h5"]
    precond("precondition", *paths, "--out-dir", "in", "--format", "npy", "--force", code=2)


def test_a_stream_of_more_files_than_may_be_open(precond):
    make_inputs(100)
    done = precond.shell("ulimit -n 40; precond precondition in/*.npy -o - > all.npy")
    assert "100 arrays" in done.stderr, done.stderr


def test_keep_going(precond):
    paths = make_inputs(6)
    np.save(paths[1], np.full((3, 3), np.nan))
    os.remove(paths[4])
    precond("precondition", *paths, "--out-dir", "stops", code=2)
    records = precond.json("precondition", *paths, "--out-dir", "out", "--keep-going", code=2)
    failures = {record["input"]: record["error"] for record in records if "error" in record}
    assert list(failures) == [paths[1], paths[4]]
    assert "NaN" in failures[paths[1]]
    assert sorted(os.listdir("out")) == ["0.h5", "2.h5", "3.h5", "5.h5"]


@pytest.mark.parametrize("format", ["h5", "npz"])
def test_a_rerun_does_only_what_is_missing_or_stale(precond, format):
    paths = make_inputs(5)
    np.save("mask.npy", np.ones(12))
    command = [*paths, "--out-dir", "out", "--format", format, "--mask", "mask.npy"]
    command.append("--skip-existing")
    assert redone(precond, *command) == paths
    os.remove(f"out/1.{format}")
    os.utime(paths[0])
    assert redone(precond, *command) == [paths[1]]
    old = os.stat(paths[2])
    np.save(paths[2], gaussian(12, 5, seed=99))
    os.utime(paths[2], ns=(old.st_atime_ns, old.st_mtime_ns))
    os.truncate(f"out/3.{format}", 900)
    assert "stale" in precond("precondition", *command, code=2).stderr
    assert redone(precond, *command, "--force") == paths[2:4]
    assert "--alpha" in precond("precondition", *command, "--alpha", 4, code=2).stderr
    np.save("mask.npy", np.arange(12))
    assert redone(precond, *command, "--force") == paths


def test_a_change_behind_a_link_makes_the_output_stale(precond):
    with h5py.File("data.h5", "w") as data, h5py.File("link.h5", "w") as link:
        data["R"], link["R"] = gaussian(5, 3), h5py.ExternalLink("data.h5", "R")
    command = ["link.h5", "-o", "out.h5", "--skip-existing"]
    assert [redone(precond, *command), redone(precond, *command)] == [["link.h5"], []]
    with h5py.File("data.h5", "r+") as data:
        data["R"][0, 0] = 7
    precond("precondition", *command, code=2)


def test_npy_cannot_be_skipped(precond):
    command = [*make_inputs(1), "--out-dir", "out", "--format", "npy", "--skip-existing"]
    assert "npy output cannot record" in precond("precondition", *command, code=2).stderr


@pytest.mark.parametrize("shards", [1, 3, 8])
def test_the_shards_cover_each_input_once(precond, shards):
    paths, covered = make_inputs(7), []
    for shard in range(shards):
        random.Random(shard).shuffle(paths)
        covered += redone(precond, *paths, "--shard", f"{shard}/{shards}", "--out-dir", "out")
    assert sorted(covered) == sorted(paths)
    precond("precondition", *paths, "--shard", f"{shards}/{shards}", code=2)


def wait_for(condition, job):
    while not condition() and job.poll() is None:
        time.sleep(0.0005)


def drafts():
    return [name for name in os.listdir("out") if name.startswith(".")]


def results():
    return [name for name in os.listdir("out") if not name.startswith(".")]


@pytest.mark.parametrize(
    "stop", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT], ids=lambda s: s.name
)
def test_killed_runs_lose_nothing_and_leave_nothing(precond, stop):
    paths = make_inputs(12, (30, 64, 100))
    np.save(paths[0], gaussian(700, 64, 100))  # A large file takes the other path.
    command = ["precondition", *paths, "--skip-existing", "-q", "--device", "cpu", "--out-dir"]
    precond(*command, "undisturbed")
    expected, delays, interrupted = contents("undisturbed"), random.Random(0), 0
    os.mkdir("out")
    for moment in range(12 if stop != signal.SIGINT else 2):
        if moment % 4 == 0:
            for name in results():
                os.remove(f"out/{name}")
        job, before = precond.start(*command, "out", stderr=subprocess.PIPE), len(results())
        wait_for(lambda n=before + moment % 4: drafts() and len(results()) >= n, job)
        time.sleep(delays.uniform(0, 0.02) * (moment > 0))
        job.send_signal(stop)
        assert job.communicate()[1] == b""
        assert job.returncode in (0, -stop if stop == signal.SIGKILL else 128 + stop)
        interrupted += job.returncode != 0
        assert stop == signal.SIGKILL or not drafts()
        assert all(Path("out", name).read_bytes() == expected[name] for name in results())
    assert interrupted
    precond(*command, "out")
    assert contents("out") == expected


def test_jobs_that_race_leave_one_whole_result(precond):
    np.save("R.npy", gaussian(300, 64, 100))
    jobs = [
        precond.start("precondition", "R.npy", "-qfo", "out.h5", "--alpha", a) for a in (1, 2, 3)
    ]
    assert [job.wait() for job in jobs] == [0, 0, 0]
    precond("verify", "R.npy", "out.h5")
    assert sorted(os.listdir()) == ["R.npy", "out.h5"]


def test_no_room_for_the_output_leaves_the_old_one(precond):
    np.save("R.npy", gaussian(300, 64, 100))
    Path("out.h5").write_text("old")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    precond("precondition", "R.npy", "-fo", "out.h5", code=4, preexec_fn=limit)
    assert Path("out.h5").read_text() == "old"
    assert sorted(os.listdir()) == ["R.npy", "out.h5"]
