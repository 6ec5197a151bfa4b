"""From a path and a format to an output that is published whole."""

import os
import string
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple, cast

from precond_cli.errors import InputError, error_context
from precond_cli.formats.addresses import Address, refuse_command, specifier_of
from precond_cli.formats.base import FormatWriter, Output
from precond_cli.formats.registry import OUTPUT_FORMATS, format_module
from precond_cli.formats.storage.atomic import Drafts
from precond_cli.formats.storage.files import Stream, Writable, copy
from precond_cli.formats.storage.scratch import scratch_file
from precond_cli.formats.storage.targets import (
    inherited_descriptor,
    is_stream,
    refuse_terminal,
)

CONTAINERS = tuple(name for name, format in OUTPUT_FORMATS.items() if format.is_container)
_FORMAT_OF_SUFFIX = {
    suffix: name for name, format in OUTPUT_FORMATS.items() for suffix in format.suffixes
}


class Target(NamedTuple):
    """One file or stream to write."""

    path: str
    format: str
    holds_primary: bool = True  # False for --diagnostics, which gets all but the main result.
    # For a Kaldi script file: the archive that it points into. `format` is then the archive's.
    archive: str | None = None


def targets_of(text: str, requested: str | None) -> list[Target]:
    """What `-o TEXT --format REQUESTED` stands for: a file, or those of a Kaldi specifier."""
    specifier = specifier_of(text)
    if not specifier:
        return [Target(text, output_format(text, requested))]
    address = Address(text.removeprefix(specifier), specifier=specifier)
    paths = _paths_after_specifier(address)
    format = _archive_format(address)
    if requested not in (None, "ark", format):
        raise InputError(f"this is a Kaldi archive, and --format says {requested}", where=text)
    for path in paths:
        refuse_command(path)
        if path.endswith(".gz"):
            raise InputError("outputs are not compressed", where=path, hint="use -o ark:- | gzip")
    if len(paths) == 1:
        return [Target(paths[0], format)]
    archive, script = paths
    _check_named_in_script(archive, text)
    return [Target(archive, format), Target(script, format, archive=archive)]


def _paths_after_specifier(address: Address) -> list[str]:
    """The archive's path, and then the script file's if there is one."""
    kinds = [word for word in address.words if word in ("ark", "scp")]
    paths = address.path.split(",", maxsplit=1) if "scp" in kinds else [address.path]
    if kinds not in (["ark"], ["ark", "scp"]) or len(paths) != len(kinds) or "" in paths:
        raise InputError(
            "Kaldi's outputs are ark:FILE, ark,t:FILE and ark,scp:ARCHIVE,SCRIPT",
            where=str(address),
        )
    return paths


def _archive_format(address: Address) -> str:
    """As in Kaldi, the last of `t` (text) and `b` (binary) counts."""
    modes = [word for word in address.words if word in ("t", "b")]
    return "ark,t" if modes and modes[-1] == "t" else "ark"


def _check_named_in_script(archive: str, specifier: str) -> None:
    if is_stream(archive):
        raise InputError("a script file cannot point into a stream", where=specifier)
    if "\n" in archive or "\r" in archive or archive[0] in string.whitespace:
        raise InputError(
            f"a script file cannot point into {archive!r}",
            hint="choose a name without a line break, and without a space at its start",
        )


def output_format(path: str, requested: str | None) -> str:
    _, suffix = os.path.splitext(path)
    name = requested or suffix.removeprefix(".")
    if format := _FORMAT_OF_SUFFIX.get(name.lower()):
        return format
    if requested:
        raise InputError(f"unknown format {requested}", hint="choose npy, npz, h5 or ark")
    if is_stream(path):
        return "npy"
    if path.endswith("/") or os.path.isdir(path):
        raise InputError("the output is a directory", where=path, hint="use --out-dir for that")
    raise InputError(
        "the output's name does not tell its format",
        where=path,
        hint="end it in .npy, .npz, .h5, .hdf5 or .ark, or pass --format",
    )


@contextmanager
def open_output(target: Target, drafts: Drafts) -> Iterator[Output]:
    """A file appears with the other `drafts`. A stream gets a format's records as they come."""
    if not is_stream(target.path):
        draft = drafts.add(target.path)
        with _writing(target, draft.disk, scratch_folder=draft.folder) as output:
            yield output
        return
    stream = _open_stream(target.path)
    drafts.cleanup.callback(stream.raw.close)
    if target.format not in CONTAINERS and not target.archive:
        with _writing(target, stream) as output:
            yield output
        return
    # A container is not written in order, and a script file must wait for its archive. So both
    # go to a temporary file first.
    file = drafts.cleanup.enter_context(closing(scratch_file()))
    with _writing(target, file) as output:
        yield output

    def send() -> None:
        copy(file, stream, size=file.size)

    if target.archive:  # Whoever reads a line of the script file will open the archive at once.
        drafts.after_renaming.append(send)
    else:
        drafts.before_renaming.append(send)


@contextmanager
def _writing(target: Target, file: Writable, scratch_folder: str | None = None) -> Iterator[Output]:
    """The target's format, written to `file`. It is completed unless there is an error."""
    writer = _new_writer(target, file, scratch_folder)
    try:
        yield writer
        with error_context(target.path):
            writer.complete()
    except BaseException:
        writer.abandon()
        raise


def _open_stream(path: str) -> Stream:
    with error_context(path):
        # Opening /dev/stdout anew would lose the position of a file that the shell appends to.
        inherited = inherited_descriptor(path)
        descriptor = os.open(path, os.O_WRONLY) if inherited is None else os.dup(inherited)
        try:
            refuse_terminal(descriptor)
        except InputError:
            os.close(descriptor)
            raise
        return Stream(descriptor, path)


def _new_writer(target: Target, file: Writable, scratch_folder: str | None) -> FormatWriter:
    format = OUTPUT_FORMATS[target.format]
    module = format_module(format.module)
    writer_class = getattr(module, format.writer)
    if not target.archive:
        return cast(FormatWriter, writer_class(target.path, file, scratch_folder))
    archive_writer = writer_class(target.archive, file, scratch_folder)
    return cast(FormatWriter, module.ScriptWriter(target.path, file, twin=archive_writer))
