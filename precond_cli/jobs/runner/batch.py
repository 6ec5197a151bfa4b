"""Many inputs in one run: which tasks there are, which are still to do, and who does them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

from precond_cli.backends.threads import ordered_map
from precond_cli.errors import InputError, PrecondError, error_context
from precond_cli.formats.base import stem_of
from precond_cli.formats.inputs import files_behind, files_named, split_address
from precond_cli.formats.outputs import CONTAINERS, output_format
from precond_cli.formats.storage.atomic import remove_litter
from precond_cli.formats.storage.targets import InputFiles, check_target, is_stdout, is_stream
from precond_cli.jobs.runner.engine import Engine, file_size
from precond_cli.jobs.runner.masks import Mask
from precond_cli.jobs.runner.operation import Emit, Event, Operation, Task, TaskResult
from precond_cli.jobs.runner.pairing import pair_files
from precond_cli.jobs.runner.plan import Resources
from precond_cli.jobs.runner.provenance import Sources, why_stale
from precond_cli.jobs.runner.run import run_and_report
from precond_cli.jobs.runner.writer import Target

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
    scheduler: str | None = None

    @property
    def writes_to_stdout(self) -> bool:
        return any(is_stdout(target.path) for task in self.tasks[:1] for target in task.targets)


@dataclass(frozen=True)
class Destination:
    output: str | None = None
    diagnostics: str | None = None
    out_dir: str | None = None
    format: str | None = None
    force: bool = False

    def __post_init__(self) -> None:
        if self.out_dir is not None and (self.output, self.diagnostics) != (None, None):
            raise InputError("--out-dir cannot be combined with -o or --diagnostics")
        if self.format and self.output is None and self.out_dir is None:
            raise InputError("--format needs -o or --out-dir")
        if "" in (self.output, self.diagnostics, self.out_dir):
            raise InputError("the name of an output is empty")
        paths = [os.path.realpath(path) for path in (self.output, self.diagnostics) if path]
        if len(set(paths)) < len(paths):
            raise InputError("-o and --diagnostics name the same file")


def read_list(path: str) -> list[str]:
    """One input to a line."""
    with error_context(path), open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
        text = file.read().decode("utf-8-sig", "surrogateescape")
    if "\0" in text:
        raise InputError("not a list of inputs in UTF-8, one to a line", where=path)
    return [line for line in text.splitlines() if line.strip()]


def make_tasks(inputs: Sequence[str], to: Destination, shard: str | None) -> list[Task]:
    """A task per input file, or one for all if they share an output."""
    by_file: dict[str, list[str]] = {}
    for address in dict.fromkeys(inputs):
        by_file.setdefault(split_address(address)[0], []).append(address)
    mine = _shard_of(list(by_file), shard)
    if to.out_dir is not None:
        format = output_format(to.out_dir, to.format or "h5")
        # Named for all shards, so that collisions between them show.
        names = _output_names(list(by_file), to.out_dir, format)
        return [Task(tuple(by_file[f]), (Target(names[f], format),), to.force) for f in mine]
    targets = []
    if to.output:
        targets.append(Target(to.output, output_format(to.output, to.format)))
    if to.diagnostics:
        targets.append(
            Target(to.diagnostics, output_format(to.diagnostics, None), holds_primary=False)
        )
        if targets[-1].format not in CONTAINERS:
            raise InputError("--diagnostics must end in .h5, .hdf5 or .npz", where=to.diagnostics)
    if not targets or not mine:
        return [Task(tuple(by_file[file])) for file in mine]
    for path, format, _ in targets if len(mine) > 1 else ():
        if format in CONTAINERS or (format == "npy" and not is_stream(path)):
            cause = f"{len(mine):,} input files cannot share one output"
            raise InputError(cause, where=path, hint="use --out-dir, or -o - for a stream")
    chosen = set(mine)
    in_order = (address for address in inputs if split_address(address)[0] in chosen)
    return [Task(tuple(in_order), tuple(targets), to.force)]


def paired_tasks(
    first: str, second: str | None, to: Destination | None = None, shard: str | None = None
) -> list[Task]:
    """For two addresses, or for the files of two folders."""
    partners = pair_files(first, second)
    tasks = make_tasks(list(partners), to or Destination(), shard)
    if any(task.inputs[1:] for task in tasks):
        raise InputError("the files of a folder cannot share one output", hint="use --out-dir")
    return [task._replace(partner=partners[task.inputs[0]]) for task in tasks]


def _shard_of(files: list[str], shard: str | None) -> list[str]:
    """Every Nth file in sorted order, which neither the inputs' order nor the outputs change."""
    if shard is None:
        return files
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard must be I/N with I from 0 to N−1, not {shard!r}")
    return sorted(files)[int(match[1]) :: int(match[2])]


def _output_names(files: list[str], folder: str, format: str) -> dict[str, str]:
    owners: dict[str, str] = {}
    for file in files:
        output = os.path.join(folder, f"{stem_of(file)}.{format}")
        if owners.setdefault(output, file) != file:
            raise InputError(
                f"{owners[output]} and {file} would both be written here",
                where=output,
                hint="rename one, or give each folder its own --out-dir",
            )
    return {file: output for output, file in owners.items()}


def run_job(job: Job, emit: Emit) -> None:
    addresses = (address for task in job.tasks for address in task.inputs)
    job_bytes = sum(map(file_size, files_named(*addresses)))
    job = job._replace(resources=replace(job.resources, job_bytes=job_bytes))
    engine = None if job.scheduler else Engine(job.resources, emit)
    if job.out_dir:
        with error_context(job.out_dir):
            os.makedirs(job.out_dir, exist_ok=True)
    to_do = _triage(job, emit)
    if engine:
        _run_here(job.operation, to_do, engine, emit)
    else:
        from precond_cli.jobs.runner.cluster import run_on_cluster

        run_on_cluster(job._replace(tasks=to_do), emit)


def _triage(job: Job, emit: Emit) -> list[Task]:
    """Before any work: the tasks that are to be done. The others get their results at once."""
    tasks, skip_existing = job.tasks, job.skip_existing
    addresses = [address for task in tasks for address in (*task.inputs, task.partner)]
    addresses += [job.operation.reading.mask, *job.protected]
    # Links are followed only once an output is found to exist, since only that could be an input.
    protected = cache(lambda: InputFiles(files_behind(addresses)))
    for task in tasks if skip_existing else ():
        if not task.targets:
            raise InputError("--skip-existing needs -o or --out-dir")
        for path, format, _ in task.targets:
            if format not in CONTAINERS or is_stream(path):
                raise InputError(
                    f"--skip-existing cannot be used here: {format} output cannot record "
                    "the input and the settings that it was made from",
                    where=path,
                    hint="write .h5 or .npz files",
                )
    to_do = []
    for task in tasks:
        try:
            decision = _unless_done(task, job.operation) if skip_existing else task
            for path, *_ in decision.targets if isinstance(decision, Task) else ():
                at_risk = path == "-" or os.path.exists(path)
                check_target(path, force=task.force, inputs=protected() if at_risk else ())
        except PrecondError as error:
            decision = TaskResult(task, error)
        if isinstance(decision, Task):
            to_do.append(decision)
        else:
            emit(decision)
    return to_do


def _unless_done(task: Task, operation: Operation[Any]) -> Task | TaskResult:
    existing = [target for target in task.targets if os.path.exists(target.path)]
    for path, _, holds_primary in existing:
        sources = Sources(task.inputs, task.partner, operation.reading.mask)
        if reason := why_stale(
            path, operation.primary * holds_primary, sources, operation.record()
        ):
            if task.force:
                return task
            hint = "add --force to redo the stale outputs, and only those"
            raise InputError(f"the output is stale: {reason}", where=path, hint=hint)
    for target in existing:
        remove_litter(target.path)
    missing = tuple(target for target in task.targets if target not in existing)
    return task._replace(targets=missing) if missing else TaskResult(task, skipped=True)


def _run_here(operation: Operation[Any], tasks: list[Task], engine: Engine, emit: Emit) -> None:
    """A large file gets all the threads, and small files get one each."""
    mask = Mask.load(operation.reading.mask, emit)
    sizes = [sum(map(file_size, files_named(*task.inputs))) for task in tasks]
    small = min(SMALL_FILE, engine.memory // (FOOTPRINT_OF_FILE * engine.threads))

    def alone(task: Task) -> list[Event]:
        events: list[Event] = []
        run_and_report(operation, task, mask, engine.for_one_thread(), events.append)
        return events

    engine.bytes_ahead = sum(sizes)
    with engine.limiting_blas():
        for is_small, run in groupby(zip(tasks, sizes, strict=True), lambda t: 0 < t[1] <= small):
            alike = list(run)
            if is_small and len(alike) >= max(2, engine.threads):
                # Tiny files are bound by the GIL. A second thread only hides waits for the disk.
                are_tiny = max(size for _, size in alike) < TINY_FILE
                workers = min(2, engine.threads) if are_tiny else engine.threads
                for events in ordered_map(alone, (task for task, _ in alike), workers):
                    for event in events:
                        emit(event)
            else:
                for task, _ in alike:
                    run_and_report(operation, task, mask, engine, emit)
            engine.bytes_ahead -= sum(size for _, size in alike)
