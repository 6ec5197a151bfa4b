"""From a command's inputs, folders and outputs to its tasks."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from precond_cli.errors import InputError, error_context
from precond_cli.formats.addresses import files_of, is_folder, parse_address
from precond_cli.formats.base import stem_of
from precond_cli.formats.outputs import CONTAINERS, Target, output_format, targets_of
from precond_cli.formats.selection import listed
from precond_cli.formats.storage.targets import is_stream
from precond_cli.jobs.runner.operation import Task


@dataclass(frozen=True)
class Destination:
    """The options that say where results go."""

    output: str | None = None
    diagnostics: str | None = None
    out_dir: str | None = None
    format: str | None = None
    force: bool = False

    def __post_init__(self) -> None:
        names_a_file = self.output is not None or self.diagnostics is not None
        if self.out_dir is not None and names_a_file:
            raise InputError("--out-dir cannot be combined with -o or --diagnostics")
        if self.format and self.output is None and self.out_dir is None:
            raise InputError("--format needs -o or --out-dir")
        if "" in (self.output, self.diagnostics, self.out_dir):
            raise InputError("the name of an output is empty")


def read_list(path: str) -> list[str]:
    """The inputs that a file lists, one to a line."""
    is_stdin = path == "-"
    with error_context(path), open(0 if is_stdin else path, "rb", closefd=not is_stdin) as file:
        text = file.read().decode("utf-8-sig", "surrogateescape")
    if "\0" in text:
        raise InputError("not a list of inputs in UTF-8, one to a line", where=path)
    return [line for line in text.splitlines() if line.strip()]


def make_tasks(inputs: Sequence[str], to: Destination, shard: str | None) -> list[Task]:
    """A task per input file, or one for all if they share an output."""
    addresses_by_file: dict[str, list[str]] = {}
    for address in dict.fromkeys(inputs):
        addresses_by_file.setdefault(parse_address(address).path, []).append(address)
    all_files = list(addresses_by_file)
    files = _shard_of(all_files, shard)

    if to.out_dir is not None:
        format = output_format(to.out_dir, to.format or "h5")
        # The files of all shards get their names, so that collisions between shards show.
        outputs = _output_names(all_files, to.out_dir, format)
        return [
            Task(tuple(addresses_by_file[file]), (Target(outputs[file], format),), force=to.force)
            for file in files
        ]

    targets = _named_targets(to)
    if not targets or not files:
        return [Task(tuple(addresses_by_file[file])) for file in files]
    if len(files) > 1:
        _refuse_unless_shareable(targets, file_count=len(files))
    chosen = set(files)
    in_order = [address for address in inputs if parse_address(address).path in chosen]
    return [Task(tuple(in_order), tuple(targets), force=to.force)]


def _named_targets(to: Destination) -> list[Target]:
    """Those of -o and --diagnostics."""
    targets = targets_of(to.output, to.format) if to.output else []
    if to.diagnostics:
        format = output_format(to.diagnostics, requested=None)
        if format not in CONTAINERS:
            raise InputError("--diagnostics must end in .h5, .hdf5 or .npz", where=to.diagnostics)
        targets.append(Target(to.diagnostics, format, holds_primary=False))
    distinct_files = {os.path.realpath(target.path) for target in targets}
    if len(distinct_files) < len(targets):
        raise InputError("two outputs name the same file", where=targets[-1].path)
    return targets


def _refuse_unless_shareable(targets: list[Target], file_count: int) -> None:
    """Only Kaldi's outputs and a stream of .npy records take the results of several files."""
    for target in targets:
        is_npy_file = target.format == "npy" and not is_stream(target.path)
        if target.format in CONTAINERS or is_npy_file:
            cause = f"{file_count:,} input files cannot share one output"
            raise InputError(cause, where=target.path, hint="use --out-dir, or -o - for a stream")


def paired_tasks(
    first: str,
    second: str | None,
    to: Destination | None = None,
    shard: str | None = None,
    *,
    keep_going: bool = False,
) -> list[Task]:
    """A task for two addresses, or one for each two files of two folders that share a stem.

    A file without a partner is an error. With `keep_going`, it is a task that fails.
    """
    pairs = _pair_files(first, second)
    tasks = make_tasks(list(pairs.partner_of), to or Destination(), shard)
    if any(len(task.inputs) > 1 for task in tasks):
        raise InputError("the files of a folder cannot share one output", hint="use --out-dir")
    if not keep_going:
        pairs.refuse_unpaired([task.inputs[0] for task in tasks])
    return [pairs.completed(task) for task in tasks]


class _FilePairs(NamedTuple):
    partner_of: dict[str, str | None]  # For every file that gets a task.
    missing_from: dict[str, str]  # For a file without a partner: the folder that lacks one.

    def refuse_unpaired(self, files: list[str]) -> None:
        """The error names the first file without a partner, and the others of its folder."""
        unpaired = [file for file in files if file in self.missing_from]
        if unpaired:
            folder = self.missing_from[unpaired[0]]
            alike = [file for file in unpaired if self.missing_from[file] == folder]
            raise _unpaired(alike, folder)

    def completed(self, task: Task) -> Task:
        """The task with its partner, or with the fault that it has none."""
        [file] = task.inputs
        if file in self.missing_from:
            return task._replace(fault=_unpaired([file], self.missing_from[file]))
        return task._replace(partner=self.partner_of[file])


def _pair_files(first: str, second: str | None) -> _FilePairs:
    if second is None:
        return _FilePairs(dict.fromkeys(files_of([first])), missing_from={})
    if not is_folder(second):
        if is_folder(first):
            raise InputError(f"it is a folder, and {second} is not", where=first)
        return _FilePairs({first: second}, missing_from={})
    firsts = _by_stem(first)
    seconds = _by_stem(second)
    partner_of = {file: seconds.get(stem) for stem, file in firsts.items()}
    missing_from = {file: second for stem, file in firsts.items() if stem not in seconds}
    if is_folder(first):  # A single file may take its partner from a folder that holds more.
        for stem, file in seconds.items():
            if stem not in firsts:
                partner_of[file] = None
                missing_from[file] = first
    return _FilePairs(partner_of, missing_from)


def _unpaired(files: list[str], folder: str) -> InputError:
    hint = "the files of two folders pair by their names, without the suffix"
    return InputError(f"nothing in {folder} goes with {listed(files)}", hint=hint)


def _by_stem(address: str) -> dict[str, str]:
    files: dict[str, str] = {}
    for file in files_of([address]):
        stem = stem_of(parse_address(file).path)
        if stem in files:
            raise InputError(f"{files[stem]} and {file} have the same stem", where=address)
        files[stem] = file
    return files


def _shard_of(files: list[str], shard: str | None) -> list[str]:
    """Every Nth file in sorted order, which neither the inputs' order nor the outputs change."""
    if shard is None:
        return files
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", shard)
    if match:
        index, count = int(match[1]), int(match[2])
        if index < count:
            return sorted(files)[index::count]
    raise InputError(f"--shard must be I/N with I from 0 to N−1, not {shard!r}")


def _output_names(files: list[str], folder: str, format: str) -> dict[str, str]:
    """Each file's output in the folder."""
    owners: dict[str, str] = {}
    for file in files:
        output = os.path.join(folder, f"{stem_of(file)}.{format}")
        if output in owners:
            raise InputError(
                f"{owners[output]} and {file} would both be written here",
                where=output,
                hint="rename one, or give each folder its own --out-dir",
            )
        owners[output] = file
    return {file: output for output, file in owners.items()}
