"""The cores and memory that this job may use, which can be far less than the node has."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
MEGABYTE = 1 << 20


def allotted_threads() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    limits += _slurm_cpus()
    limits += _variables("OMP_NUM_THREADS")
    for folder in _cgroups("cpu"):
        numbers = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(numbers) == 2:  # Without a quota, there is only the period.
            quota, period = numbers
            limits.append(math.ceil(quota / period))
    return min(limits)


def allotted_memory() -> int:
    """In bytes. The tasks that srun starts on a node share what is limited for them all."""
    shared = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    shared += [megabytes * MEGABYTE for megabytes in _variables("SLURM_MEM_PER_NODE")]
    [gpus] = _variables("SLURM_GPUS_ON_NODE") or [1]
    [cpus] = _slurm_cpus() or [1]
    shared += [gpus * megabytes * MEGABYTE for megabytes in _variables("SLURM_MEM_PER_GPU")]
    for folder in _cgroups("memory"):
        shared += _numbers(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
    own = [cpus * megabytes * MEGABYTE for megabytes in _variables("SLURM_MEM_PER_CPU")]
    return min([min(shared) // _tasks_on_node(), *own])


def _slurm_cpus() -> list[int]:
    on_node = _variables("SLURM_CPUS_ON_NODE")
    return _variables("SLURM_CPUS_PER_TASK") or [max(1, n // _tasks_on_node()) for n in on_node]


def _tasks_on_node() -> int:
    """From a list by node, such as 2(x3),1. Only srun sets it, so a batch script is one task."""
    [node] = _variables("SLURM_NODEID") or [0]
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    nodes_so_far = 0
    for tasks, repeats in re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", listed):
        nodes_so_far += int(repeats or 1)
        if node < nodes_so_far:
            return max(1, int(tasks))
    return 1


def _variables(name: str) -> list[int]:
    """The limit that an environment variable sets, as a list of one or of none."""
    return _positive(os.environ.get(name, ""))[:1]


def _positive(text: str) -> list[int]:
    """The limits in a text. "max", -1 and 0 all stand for no limit."""
    return [int(word) for word in text.split() if word.isdecimal() and int(word) > 0]


def _numbers(folder: Path, *names: str) -> list[int]:
    return [number for name in names for number in _positive(_text(folder / name))]


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text()
    return ""


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, whose limits all apply, in versions 1 and 2."""
    for line in _text(CGROUP_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / folder for folder in (path, *path.parents))
