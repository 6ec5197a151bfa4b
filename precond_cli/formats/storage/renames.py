"""Giving finished drafts their names, so that new outputs never stand beside old ones.

No system renames two files at once. So a signal waits for the last rename, and a failure undoes
the earlier ones. SIGKILL allows neither. Because of it, every old output except the first is moved
aside before the first is replaced. Whenever the job is killed, the files that are there then all
come from one run.
"""

import errno
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from precond_cli.errors import InputError, error_context
from precond_cli.process import uninterrupted

_NO_HARD_LINKS = {errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV}


class Rename(NamedTuple):
    draft: str
    target: str
    label: str  # The output as the user named it.


def fresh_name(folder: str) -> str:
    return os.path.join(folder, os.urandom(8).hex())


def appeared() -> InputError:
    cause = "the output appeared while this job was running"
    return InputError(cause, hint="pass --force to replace it")


def rename_all(renames: Sequence[Rename], *, force: bool) -> None:
    if len(renames) == 1:
        _rename(renames[0], force=force)
        return
    with uninterrupted(), ExitStack() as cleanup, ExitStack() as undo:
        for rename in renames:
            if force and os.path.lexists(rename.target):
                old = fresh_name(os.path.dirname(rename.draft))
                with error_context(rename.label):
                    _back_up(rename.target, old, leave_in_place=rename is renames[0])
                undo.callback(_put_back, old, rename.target)
                cleanup.callback(_unlink, old)
        for rename in renames:
            _rename(rename, force=force)
            undo.callback(_unlink, rename.target)
        undo.pop_all()  # All went well, so nothing is undone.


def _back_up(target: str, old: str, *, leave_in_place: bool) -> None:
    if os.path.isdir(target):
        raise InputError("the output is a directory")
    if leave_in_place:
        with suppress(OSError):  # Without hard links, it is moved like the others.
            os.link(target, old)
            return
    os.rename(target, old)


def _put_back(old: str, target: str) -> None:
    with suppress(OSError):
        os.replace(old, target)


def _unlink(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _rename(rename: Rename, *, force: bool) -> None:
    with error_context(rename.label):
        try:
            if force:
                os.replace(rename.draft, rename.target)
            else:
                _rename_if_absent(rename.draft, rename.target)
        except FileExistsError:
            raise appeared() from None
        except FileNotFoundError:
            cause = "the temporary file was removed, perhaps by another job with the same output"
            raise InputError(cause) from None


def _rename_if_absent(draft: str, target: str) -> None:
    try:
        os.link(draft, target)  # Unlike a rename, this refuses to replace.
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        if os.path.lexists(target):
            raise FileExistsError from None
        os.rename(draft, target)
