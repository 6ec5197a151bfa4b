"""`--scheduler`, on a real Dask cluster of worker processes on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from precond_cli.fisher.method import Method
from precond_cli.jobs.precondition import Precondition
from precond_cli.jobs.runner.cluster import run_on_cluster
from precond_cli.jobs.runner.minibatches import Reading
from precond_cli.jobs.runner.operation import Task, TaskResult
from precond_cli.jobs.runner.plan import Resources
from precond_cli.jobs.runner.writer import Target
from tests.jobs.test_batch import contents, drafts, make_inputs, wait_for
from tests.truth import ROOT, gaussian

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    options |= {"n_workers": 2, "threads_per_worker": 1, "env": {"PYTHONPATH": str(ROOT)}}
    with distributed.LocalCluster(**options) as cluster, cluster.get_client() as client:
        yield client


def test_the_cluster_gives_what_one_process_gives(precond, client):
    paths = make_inputs(6)
    np.save(paths[2], np.full((3, 3), np.inf))
    np.save("mask.npy", np.arange(12))
    command = ["precondition", *paths, "--keep-going", "--mask", "mask.npy", "--out-dir"]
    here = precond.json(*command, "here", code=2)
    there = precond.json(*command, "out", "--scheduler", client.scheduler.address, code=2)
    assert [r for r in there if "error" not in r] == [r for r in here if "error" not in r]
    assert [record["input"] for record in there if "error" in record] == [paths[2]]
    assert contents("out") == contents("here")


def test_a_worker_is_killed_during_a_job(precond, client):
    paths = make_inputs(6, (400, 64, 100))
    command = ["precondition", *paths, "--json", "--device", "cpu", "--threads", "1", "--out-dir"]
    precond(*command, "undisturbed")
    os.mkdir("out")
    workers = set(client.run(os.getpid).values())
    job = precond.start(
        *command, "out", "--scheduler", client.scheduler.address, stdout=subprocess.PIPE
    )
    wait_for(lambda: len(drafts()) == 2, job)
    assert job.poll() is None
    os.kill(min(workers), signal.SIGKILL)
    records = [json.loads(line) for line in job.communicate()[0].splitlines()]
    assert (job.returncode, len(records)) == (0, 6 * 400)
    assert contents("out") == contents("undisturbed")


def test_an_output_that_appears_meanwhile_is_kept_unless_it_is_the_same(precond, client):
    [path] = make_inputs(1)
    precond("precondition", path, "-o", "same.npy")
    Path("other.npy").write_text("another job's")
    operation = Precondition(Method(), Reading())
    tasks = [Task((path,), (Target(name, "npy"),)) for name in ("same.npy", "other.npy")]
    events = []
    run_on_cluster(client.scheduler.address, operation, tasks, Resources(), events.append)
    results = [event.error for event in events if isinstance(event, TaskResult)]
    assert results[0] is None
    assert "appeared" in results[1].cause
    assert Path("other.npy").read_text() == "another job's"


def test_the_scheduler_needs_no_precond(precond):
    hidden = "import sys; sys.modules['precond_cli'] = None; from dask.__main__ import main; main()"
    places = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    places += ["--scheduler-file", "scheduler.json"]
    commands = (
        [sys.executable, "-c", hidden, "scheduler", "--port", "0", *places],
        [sys.executable, "-m", "dask", "worker", "--no-nanny", *places],
    )
    servers = [subprocess.Popen(c, env=precond.env, stderr=subprocess.DEVNULL) for c in commands]
    try:
        with distributed.Client(scheduler_file="scheduler.json", set_as_default=False) as client:
            address = client.scheduler.address
        assert len(precond.json("precondition", *make_inputs(2), "--scheduler", address)) == 2
    finally:
        for server in servers:
            server.kill()
            server.wait()


def test_no_scheduler_and_pipes(precond):
    np.save("R.npy", gaussian(4, 3))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        scheduler = ["--scheduler", f"tcp://127.0.0.1:{closed.getsockname()[1]}"]
        env = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "0.2s"}
        done = precond("precondition", "R.npy", *scheduler, env=env, code=4)
        assert "no Dask scheduler answers" in done.stderr
        assert "not on pipes" in precond("precondition", "-", *scheduler, code=2).stderr
