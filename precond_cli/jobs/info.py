"""`info`: what files hold, from their headers."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import NamedTuple

from precond_cli.errors import PrecondError, error_context
from precond_cli.formats.base import Scalar, StoredArray, UnusableArray
from precond_cli.formats.inputs import select
from precond_cli.formats.result_file import RECORDED_BY
from precond_cli.formats.selection import Wanted


class Held(NamedTuple):
    """The shape and the type are None where the entry does not tell."""

    path: str
    name: str | None
    shape: tuple[int, ...] | None
    stored_type: str | None
    skipped: str | None  # Why the commands pass over it.
    refused: PrecondError | None
    settings: Mapping[str, Scalar]


def survey(address: str) -> Iterator[Held]:
    """At least one."""
    with ExitStack() as cleanup:
        selection = select(address, cleanup, Wanted())
        settings, is_empty = selection.contents.settings, True
        is_result = bool(settings) and RECORDED_BY not in settings
        with error_context(selection.path):
            for entry, found in selection.judged():
                is_empty = False
                shape, stored_type = (
                    getattr(found, "shape", None),
                    getattr(found, "stored_type", None),
                )
                skipped = found.kind if isinstance(found, UnusableArray) and not is_result else None
                refused = (
                    found.fault
                    if isinstance(found, StoredArray)
                    else None
                    if isinstance(found, UnusableArray)
                    else found
                )
                yield Held(
                    selection.path, entry.name, shape, stored_type, skipped, refused, settings
                )
            if is_empty:
                raise selection.nothing_usable([])
