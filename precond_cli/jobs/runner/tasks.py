"""From a command's inputs, folders and outputs to its tasks."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from precond_cli.errors import InputError, error_context
from precond_cli.formats.addresses import files_of, is_folder, parse_address
from precond_cli.formats.base import stem_of
from precond_cli.formats.outputs import CONTAINERS, Target, output_format, targets_of
from precond_cli.formats.selection import listed
from precond_cli.formats.storage.targets import is_stream
from precond_cli.jobs.runner.operation import Task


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
        by_file.setdefault(parse_address(address).path, []).append(address)
    mine = _shard_of(list(by_file), shard)
    if to.out_dir is not None:
        format = output_format(to.out_dir, to.format or "h5")
        # Named for all shards, so that collisions between them show.
        names = _output_names(list(by_file), to.out_dir, format)
        return [Task(tuple(by_file[f]), (Target(names[f], format),), to.force) for f in mine]
    targets = targets_of(to.output, to.format) if to.output else []
    if to.diagnostics:
        targets.append(
            Target(to.diagnostics, output_format(to.diagnostics, None), holds_primary=False)
        )
        if targets[-1].format not in CONTAINERS:
            raise InputError("--diagnostics must end in .h5, .hdf5 or .npz", where=to.diagnostics)
    if len({os.path.realpath(target.path) for target in targets}) < len(targets):
        raise InputError("two outputs name the same file", where=targets[-1].path)
    if not targets or not mine:
        return [Task(tuple(by_file[file])) for file in mine]
    for path, format, *_ in targets if len(mine) > 1 else ():
        if format in CONTAINERS or (format == "npy" and not is_stream(path)):
            cause = f"{len(mine):,} input files cannot share one output"
            raise InputError(cause, where=path, hint="use --out-dir, or -o - for a stream")
    chosen = set(mine)
    in_order = (address for address in inputs if parse_address(address).path in chosen)
    return [Task(tuple(in_order), tuple(targets), to.force)]


def paired_tasks(
    first: str,
    second: str | None,
    to: Destination | None = None,
    shard: str | None = None,
    *,
    keep_going: bool = False,
) -> list[Task]:
    """For two addresses, or for the files of folders, by their stems."""
    to = to or Destination()
    if second is None or not is_folder(second):
        if second is not None and is_folder(first):
            raise InputError(f"it is a folder, and {second} is not", where=first)
        partners = dict.fromkeys(files_of([first]), second)
        faults: dict[str, str] = {}
    else:
        partners, faults = _pair_files(first, second)
    tasks = make_tasks(list(partners), to, shard)
    if any(task.inputs[1:] for task in tasks):
        raise InputError("the files of a folder cannot share one output", hint="use --out-dir")
    if not keep_going and (left := [t.inputs[0] for t in tasks if t.inputs[0] in faults]):
        raise _unpaired([file for file in left if faults[file] == faults[left[0]]], faults[left[0]])
    return [
        task._replace(fault=_unpaired([file], faults[file]))
        if (file := task.inputs[0]) in faults
        else task._replace(partner=partners[file])
        for task in tasks
    ]


def _pair_files(first: str, second: str) -> tuple[dict[str, str | None], dict[str, str]]:
    """Each file's partner. For one that has none, also the folder that lacks it."""
    ours, theirs = _by_stem(first), _by_stem(second)
    faults = {file: second for stem, file in ours.items() if stem not in theirs}
    if is_folder(first):
        faults |= {file: first for stem, file in theirs.items() if stem not in ours}
    return {file: theirs.get(stem) for stem, file in ours.items()} | dict.fromkeys(faults), faults


def _unpaired(files: list[str], folder: str) -> InputError:
    hint = "the files of two folders pair by their names, without the suffix"
    return InputError(f"nothing in {folder} goes with {listed(files)}", hint=hint)


def _by_stem(address: str) -> dict[str, str]:
    files: dict[str, str] = {}
    for file in files_of([address]):
        if (other := files.setdefault(stem_of(parse_address(file).path), file)) != file:
            raise InputError(f"{other} and {file} have the same stem", where=address)
    return files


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
