"""From a path and a format to an output that is published whole."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from precond_cli.errors import InputError, error_context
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
def open_output(path: str, format: str, drafts: Drafts) -> Iterator[Output]:
    """A file appears with the other `drafts`. A stream gets a format's records as they come."""
    if not is_stream(path):
        draft = drafts.add(path)
        yield from _drive(path, _writer(path, format, draft.disk, draft.folder))
        return
    stream = _open_stream(path)
    drafts.cleanup.callback(stream.raw.close)
    if format not in CONTAINERS:
        yield from _drive(path, _writer(path, format, stream, None))
        return
    file = drafts.cleanup.enter_context(closing(scratch_file()))
    yield from _drive(path, _writer(path, format, file, None))
    drafts.last_steps.append(lambda: copy(file, 0, file.size, stream))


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


def _writer(path: str, format: str, target: Writable, scratch_folder: str | None) -> Writer:
    writer: Writer = module(OUTPUT_FORMATS[format].module).writer(path, target, scratch_folder)
    return writer
