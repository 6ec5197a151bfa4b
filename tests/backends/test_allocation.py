import os

import pytest

from precond_cli.backends import allocation


@pytest.fixture
def node(monkeypatch, tmp_path):
    """A node of 64 cores, whose cgroup files the test writes."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OMP_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(allocation, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(allocation, "CGROUP_MEMBERSHIP", tmp_path / "membership")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return write


def test_slurm(node, monkeypatch):
    assert allocation.allotted_threads() == 64
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    assert (allocation.allotted_threads(), allocation.allotted_memory()) == (3, 300 << 20)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "200")
    assert allocation.allotted_memory() == 200 << 20


def test_the_tasks_of_one_srun_share_their_node(node, monkeypatch):
    node({"membership": "0::/job", "job/memory.max": "max", "job/memory.high": str(6400 << 20)})
    step = {"STEP_TASKS_PER_NODE": "4(x2),8", "NODEID": "2", "CPUS_ON_NODE": "16"}
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert (allocation.allotted_threads(), allocation.allotted_memory()) == (2, 800 << 20)
    monkeypatch.setenv("SLURM_NODEID", "1")
    monkeypatch.setenv("SLURM_MEM_PER_GPU", "1000")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "2")
    assert (allocation.allotted_threads(), allocation.allotted_memory()) == (4, 500 << 20)


def test_cgroup_version_2_with_the_limit_on_an_ancestor(node):
    node({"membership": "0::/job/step", "job/cpu.max": "250000 100000", "job/memory.max": "5000"})
    node({"job/step/cpu.max": "max 100000", "job/step/memory.max": "max"})
    assert (allocation.allotted_threads(), allocation.allotted_memory()) == (3, 5000)


def test_cgroup_version_1(node):
    node({"membership": "4:memory:/job\n2:cpu,cpuacct:/job"})
    node({"memory/job/memory.limit_in_bytes": "7000", "cpu,cpuacct/cpu.cfs_quota_us": "-1"})
    node(
        {
            "cpu,cpuacct/job/cpu.cfs_quota_us": "200000",
            "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
        }
    )
    assert (allocation.allotted_threads(), allocation.allotted_memory()) == (2, 7000)
