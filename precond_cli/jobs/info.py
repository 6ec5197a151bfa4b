"""`info`: what files hold, from their headers."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import NamedTuple

from precond_cli.errors import PrecondError, error_context
from precond_cli.formats.base import NO_SETTINGS, Scalar, StoredArray, UnusableArray
from precond_cli.formats.inputs import select
from precond_cli.formats.result_file import RECORDED_BY
from precond_cli.formats.selection import Wanted


class Held(NamedTuple):
    """One entry of a file. The shape and the type are None where the entry does not tell."""

    path: str
    name: str | None
    shape: tuple[int, ...] | None = None
    stored_type: str | None = None
    skipped: str | None = None  # Why the commands pass over it.
    refused: PrecondError | None = None  # The error that they would stop with.
    settings: Mapping[str, Scalar] = NO_SETTINGS  # Those that its file records.


def survey(address: str) -> Iterator[Held]:
    """Each entry at the address, or an error if there is none."""
    with ExitStack() as cleanup:
        selection = select(address, cleanup, Wanted())
        is_empty = True
        with error_context(selection.path):
            for entry, found in selection.loaded():
                is_empty = False
                yield _held(selection.path, entry.name, found, selection.contents.settings)
            if is_empty:
                raise selection.nothing_usable([])


def _held(
    path: str, name: str | None, found: StoredArray | PrecondError, settings: Mapping[str, Scalar]
) -> Held:
    if isinstance(found, StoredArray):
        return Held(
            path, name, found.shape, found.stored_type, refused=found.fault, settings=settings
        )
    if isinstance(found, UnusableArray):
        # A result's vectors and scalars are its diagnostics, not inputs that would be skipped.
        is_result = bool(settings) and RECORDED_BY not in settings
        skipped = None if is_result else found.kind
        return Held(path, name, found.shape, found.stored_type, skipped=skipped, settings=settings)
    return Held(path, name, refused=found, settings=settings)
