"""Many tasks in one run: which are still to do, and who does them."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from precond_cli.backends.threads import ordered_map
from precond_cli.errors import InputError, PrecondError, error_context
from precond_cli.formats.addresses import files_named
from precond_cli.formats.inputs import files_behind
from precond_cli.formats.outputs import CONTAINERS
from precond_cli.formats.storage.atomic import Drafts, remove_litter
from precond_cli.formats.storage.targets import InputFiles, check_target, is_stdout, is_stream
from precond_cli.jobs.runner.engine import Engine, file_size
from precond_cli.jobs.runner.masks import Mask
from precond_cli.jobs.runner.operation import Emit, Event, Operation, Task, TaskResult
from precond_cli.jobs.runner.plan import Resources
from precond_cli.jobs.runner.provenance import Sources, why_stale
from precond_cli.jobs.runner.run import run_task

TINY_FILE = 64 << 10
SMALL_FILE = 16 << 20
FOOTPRINT_OF_FILE = 32  # At most, as a multiple of its size, unless it is compressed.


class Job(NamedTuple):
    """A run of a command."""

    operation: Operation[Any]
    tasks: list[Task]
    resources: Resources
    protected: Sequence[str] = ()  # Further files that no output may replace: other shards' inputs.
    out_dir: str | None = None
    skip_existing: bool = False
    keep_going: bool = False  # After a task has failed.
    scheduler: str | None = None

    @property
    def writes_to_stdout(self) -> bool:
        if not self.tasks:
            return False
        return any(is_stdout(target.path) for target in self.tasks[0].targets)


class Listener(Protocol):
    """Whoever reports on a job."""

    def following(self, job: Job) -> AbstractContextManager[None]: ...

    def receive(self, event: Event) -> None:
        """It ends the job by raising, as it does for a task's error without `keep_going`."""


def run_job(job: Job, listener: Listener, part_of: Drafts | None = None) -> None:
    """Run the tasks that are still to do, here or on a cluster, and tell the listener of them.

    The outputs of a job's only task, run here, are published with `part_of`, such as its plot.
    Of many tasks, each one's outputs appear as it ends, so that a rerun can skip them.
    """
    addresses = (address for task in job.tasks for address in task.inputs)
    job_bytes = sum(map(file_size, files_named(*addresses)))
    job = job._replace(resources=replace(job.resources, job_bytes=job_bytes))
    emit = listener.receive
    with listener.following(job):
        if job.scheduler:
            from precond_cli.jobs.runner.cluster import run_on_cluster

            tasks = _tasks_to_do(job, emit)
            run_on_cluster(job.scheduler, job.operation, tasks, job.resources, emit)
            return
        engine = Engine(job.resources, emit)
        tasks = _tasks_to_do(job, emit)
        if len(job.tasks) != 1:
            part_of = None
        _share_out_tasks(job.operation, tasks, engine, emit, part_of)


def _tasks_to_do(job: Job, emit: Emit) -> list[Task]:
    """Before any work. The others, which are skipped or refused, get their results at once."""
    if job.out_dir:
        with error_context(job.out_dir):
            os.makedirs(job.out_dir, exist_ok=True)
    addresses = [address for task in job.tasks for address in (*task.inputs, task.partner)]
    labels = job.operation.labels
    addresses += [job.operation.reading.mask, labels.address if labels else None, *job.protected]
    # Links are followed only once an output is found to exist, since only that could be an input.
    protected = cache(lambda: InputFiles(files_behind(addresses)))
    if job.skip_existing:
        for task in job.tasks:
            _require_outputs_with_records(task)
    to_do = []
    for task in job.tasks:
        try:
            if task.fault:
                raise task.fault
            decision = _what_is_left_of(task, job.operation) if job.skip_existing else task
            if isinstance(decision, Task):
                for target in decision.targets:
                    could_be_input = target.path == "-" or os.path.exists(target.path)
                    inputs = protected() if could_be_input else ()
                    check_target(target.path, force=task.force, inputs=inputs)
        except PrecondError as error:
            decision = TaskResult(task, error)
        if isinstance(decision, Task):
            to_do.append(decision)
        else:
            emit(decision)
    return to_do


def _require_outputs_with_records(task: Task) -> None:
    if not task.targets:
        raise InputError("--skip-existing needs -o or --out-dir")
    for target in task.targets:
        if target.format not in CONTAINERS or is_stream(target.path):
            raise InputError(
                f"--skip-existing cannot be used here: {target.format} output cannot record "
                "the input and the settings that it was made from",
                where=target.path,
                hint="write .h5 or .npz files",
            )


def _what_is_left_of(task: Task, operation: Operation[Any]) -> Task | TaskResult:
    """The task, with only its missing outputs. If it lacks none, the result that it is skipped."""
    existing = [target for target in task.targets if os.path.exists(target.path)]
    for target in existing:
        sources = Sources(task.inputs, task.partner, operation.reading.mask)
        needed_field = operation.primary if target.holds_primary else ""
        if reason := why_stale(target.path, needed_field, sources, operation.record()):
            if task.force:
                return task
            hint = "add --force to redo the stale outputs, and only those"
            raise InputError(f"the output is stale: {reason}", where=target.path, hint=hint)
    for target in existing:
        remove_litter(target.path)
    missing = tuple(target for target in task.targets if target not in existing)
    return task._replace(targets=missing) if missing else TaskResult(task, skipped=True)


def _share_out_tasks(
    operation: Operation[Any], tasks: list[Task], engine: Engine, emit: Emit, part_of: Drafts | None
) -> None:
    """A large file gets all the threads, and small files get one each."""
    mask = Mask.load(operation.reading, emit)
    sizes = {task: sum(map(file_size, files_named(*task.inputs))) for task in tasks}
    largest_small = min(SMALL_FILE, engine.memory // (FOOTPRINT_OF_FILE * engine.threads))

    def is_small(task: Task) -> bool:
        return 0 < sizes[task] <= largest_small  # A pipe's size is 0.

    def on_one_thread(task: Task) -> list[Event]:
        events: list[Event] = []
        run_task(operation, task, mask, engine.for_one_thread(), events.append)
        return events

    engine.bytes_ahead = sum(sizes.values())
    with engine.limiting_blas():
        for are_small, neighbours in groupby(tasks, is_small):
            alike = list(neighbours)
            if are_small and len(alike) >= max(2, engine.threads):
                # Tiny files are bound by the GIL. A second thread only hides waits for the disk.
                are_tiny = all(sizes[task] < TINY_FILE for task in alike)
                workers = min(2, engine.threads) if are_tiny else engine.threads
                for events in ordered_map(on_one_thread, alike, workers):
                    for event in events:
                        emit(event)
            else:
                for task in alike:
                    run_task(operation, task, mask, engine, emit, part_of)
            engine.bytes_ahead -= sum(sizes[task] for task in alike)
