"""From a path and a format to an output that is published whole."""

import os
import string
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from precond_cli.errors import InputError, error_context
from precond_cli.formats.addresses import Address, refuse_command, specifier_of
from precond_cli.formats.base import Output, Writer
from precond_cli.formats.registry import OUTPUT_FORMATS, module
from precond_cli.formats.storage.atomic import Drafts
from precond_cli.formats.storage.files import Stream, Writable, copy, scratch_file
from precond_cli.formats.storage.targets import (
    inherited_descriptor,
    is_stream,
    refuse_terminal,
)

CONTAINERS = tuple(name for name, format in OUTPUT_FORMATS.items() if format.is_container)
_FORMATS = {suffix: name for name, format in OUTPUT_FORMATS.items() for suffix in format.suffixes}


class Target(NamedTuple):
    path: str
    format: str
    holds_primary: bool = True
    archive: str | None = None  # For a Kaldi script file: what it points into, of this format.


def targets_of(text: str, requested: str | None) -> list[Target]:
    """A file, or what one of Kaldi's specifiers names."""
    if not (specifier := specifier_of(text)):
        return [Target(text, output_format(text, requested))]
    address = Address(text.removeprefix(specifier), specifier=specifier)
    kinds = [word for word in address.words if word in ("ark", "scp")]
    modes = [word for word in address.words if word in ("t", "b")]
    format = "ark,t" if modes[-1:] == ["t"] else "ark"  # As in Kaldi, the last one counts.
    paths = address.path.split(",", 1) if "scp" in kinds else [address.path]
    if kinds not in (["ark"], ["ark", "scp"]) or len(paths) != len(kinds) or not all(paths):
        raise InputError(
            "Kaldi's outputs are ark:FILE, ark,t:FILE and ark,scp:ARCHIVE,SCRIPT", where=text
        )
    if requested not in (None, "ark", format):
        raise InputError(f"this is a Kaldi archive, and --format says {requested}", where=text)
    for path in paths:
        refuse_command(path)
        if path.endswith(".gz"):
            raise InputError("outputs are not compressed", where=path, hint="use -o ark:- | gzip")
    archive, *script = paths
    if script:
        _check_named_in_script(archive, text)
    return [Target(archive, format), *(Target(each, format, archive=archive) for each in script)]


def _check_named_in_script(archive: str, specifier: str) -> None:
    if is_stream(archive):
        raise InputError("a script file cannot point into a stream", where=specifier)
    if "\n" in archive or "\r" in archive or archive[0] in string.whitespace:
        raise InputError(
            f"a script file cannot point into {archive!r}",
            hint="choose a name without a line break, and without a space at its start",
        )


def output_format(path: str, requested: str | None) -> str:
    name = requested or os.path.splitext(path)[1].removeprefix(".")
    if format := _FORMATS.get(name.lower()):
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
    path = target.path
    if not is_stream(path):
        draft = drafts.add(path)
        yield from _drive(path, _writer(target, draft.disk, draft.folder))
        return
    stream = _open_stream(path)
    drafts.cleanup.callback(stream.raw.close)
    if target.format not in CONTAINERS and not target.archive:
        yield from _drive(path, _writer(target, stream, None))
        return
    file = drafts.cleanup.enter_context(closing(scratch_file()))
    yield from _drive(path, _writer(target, file, None))
    # Whoever reads a line of a script file will open the archive at once.
    steps = drafts.after_renaming if target.archive else drafts.before_renaming
    steps.append(lambda: copy(file, 0, file.size, stream))


def _drive(path: str, writer: Writer) -> Iterator[Output]:
    try:
        yield writer
        with error_context(path):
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


def _writer(target: Target, file: Writable, scratch_folder: str | None) -> Writer:
    format = OUTPUT_FORMATS[target.format]
    kind = getattr(module(format.module), format.writer)
    writer: Writer = kind(target.archive or target.path, file, scratch_folder)
    if target.archive:
        writer = module(format.module).ScriptWriter(target.path, file, writer)
    return writer
