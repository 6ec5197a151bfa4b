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
                shape, stored_type, skipped, refused = None, None, None, None
                if isinstance(found, StoredArray):
                    shape, stored_type, refused = found.shape, found.stored_type, found.fault
                elif isinstance(found, UnusableArray):
                    shape, stored_type = found.shape, found.stored_type
                    skipped = None if is_result else found.kind
                else:
                    refused = found
                yield Held(
                    selection.path, entry.name, shape, stored_type, skipped, refused, settings
                )
            if is_empty:
                raise selection.nothing_usable([])
