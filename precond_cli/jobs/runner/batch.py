"""Many inputs in one run: which tasks there are, which are still to do, and who does them."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from precond_cli.backends.threads import ordered_map
from precond_cli.errors import InputError, PrecondError, error_context
from precond_cli.fisher.settings import Settings
from precond_cli.formats.inputs import files_named, split_address
from precond_cli.formats.outputs import CONTAINERS, is_stream, output_format
from precond_cli.formats.storage.atomic import InputFiles, check_target, remove_litter
from precond_cli.jobs.precondition import Target, Task, run_task
from precond_cli.jobs.runner.engine import Engine, file_size
from precond_cli.jobs.runner.masks import Mask
from precond_cli.jobs.runner.provenance import why_stale
from precond_cli.jobs.summary import Summary

TINY_FILE = 64 << 10
SMALL_FILE = 16 << 20
FOOTPRINT_OF_FILE = 32  # At most, as a multiple of its size, unless it is compressed.


class TaskResult(NamedTuple):
    task: Task
    error: PrecondError | None = None
    skipped: bool = False


Event = Summary | TaskResult | str  # A text is a warning.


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
        names = _output_names(
            list(by_file), to.out_dir, format
        )  # Of all shards, to see collisions.
        return [Task(tuple(by_file[f]), (Target(names[f], format),), to.force) for f in mine]
    targets = []
    if to.output:
        targets.append(Target(to.output, output_format(to.output, to.format)))
    if to.diagnostics:
        targets.append(Target(to.diagnostics, output_format(to.diagnostics, None), holds_P=False))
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
        stem = "stdin" if file == "-" else os.path.splitext(os.path.basename(file))[0]
        output = os.path.join(folder, f"{stem}.{format}")
        if owners.setdefault(output, file) != file:
            raise InputError(
                f"{owners[output]} and {file} would both be written here",
                where=output,
                hint="rename one, or give each folder its own --out-dir",
            )
    return {file: output for output, file in owners.items()}


def triage(
    tasks: list[Task],
    settings: Settings,
    everything: Sequence[str],
    emit: Callable[[Event], None],
    *,
    skip_existing: bool,
) -> list[Task]:
    """Before any work: the tasks that are to be done. The others get their outcomes at once."""
    protected = InputFiles(files_named(*everything))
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
            for target in task.targets:
                check_target(target.path, force=task.force or skip_existing, inputs=protected)
            verdict = _unless_done(task, settings) if skip_existing else task
        except PrecondError as error:
            verdict = TaskResult(task, error)
        if isinstance(verdict, Task):
            to_do.append(verdict)
        else:
            emit(verdict)
    return to_do


def _unless_done(task: Task, settings: Settings) -> Task | TaskResult:
    existing = [target.path for target in task.targets if os.path.exists(target.path)]
    for path in existing:
        if reason := why_stale(path, task.inputs, settings):
            if task.force:
                return task
            hint = "add --force to redo the stale outputs, and only those"
            raise InputError(f"the output is stale: {reason}", where=path, hint=hint)
    for path in existing:
        remove_litter(path)
    missing = tuple(target for target in task.targets if target.path not in existing)
    return replace(task, targets=missing) if missing else TaskResult(task, skipped=True)


def run_here(
    tasks: list[Task],
    settings: Settings,
    engine: Engine,
    emit: Callable[[Event], None],
) -> None:
    """A large file gets all the threads, and small files get one each."""
    mask = Mask.load(settings.mask, emit)
    sizes = [sum(map(file_size, files_named(*task.inputs))) for task in tasks]
    small = min(SMALL_FILE, engine.memory // (FOOTPRINT_OF_FILE * engine.threads))

    def alone(task: Task) -> list[Event]:
        events: list[Event] = []
        own = engine.for_one_thread(events.append)
        attempt(task, settings, mask, own, events.append)
        return events

    engine.bytes_ahead = sum(sizes)
    with engine.limiting_blas():
        for is_small, run in groupby(zip(tasks, sizes, strict=True), lambda t: 0 < t[1] <= small):
            alike = list(run)
            if is_small and len(alike) >= max(2, engine.threads):
                # Tiny files are mostly Python. A second thread hides the disk, and more only queue.
                are_tiny = max(size for _, size in alike) < TINY_FILE
                workers = min(2, engine.threads) if are_tiny else engine.threads
                for events in ordered_map(alone, (task for task, _ in alike), workers):
                    for event in events:
                        emit(event)
            else:
                for task, _ in alike:
                    attempt(task, settings, mask, engine, emit)
            engine.bytes_ahead -= sum(size for _, size in alike)


def attempt(
    task: Task,
    settings: Settings,
    mask: Mask | None,
    engine: Engine,
    emit: Callable[[Event], None],
) -> None:
    """Run a task, and end its events with its outcome."""
    try:
        with error_context(task.inputs[0]):
            run_task(task, settings, mask, engine, emit)
    except PrecondError as error:
        emit(TaskResult(task, error.with_traceback(None)))
    else:
        emit(TaskResult(task))
