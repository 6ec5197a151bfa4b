"""Outputs that appear whole or not at all.

The output NAME is drafted as `.NAME.partial/RANDOM`, synced, and renamed. The hidden folder's fixed
name lets a rerun find what a killed job left without a search. The draft's random name means that a
job can only ever publish its own draft, so racing jobs need no lock to be safe. A lock, where there
are locks, only tells a live draft from a dead one.
"""

import fcntl
import io
import os
import re
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from precond_cli.errors import InputError, PrecondError, error_context
from precond_cli.formats.storage.files import DurableFile
from precond_cli.formats.storage.renames import Rename, appeared, fresh_name, rename_all
from precond_cli.formats.storage.targets import (
    already_exists,
    final_path,
    status_of,
)
from precond_cli.process import exit_hooks, uninterrupted

_LONGEST_STEM = 200  # Bytes, of the 255 that a file's name may have.
_DRAFT_NAME = re.compile(r"[0-9a-f]{16}")
_ATTEMPTS = 100

# This process's drafts. No lock guards the set, since a signal handler could interrupt its holder.
_unfinished: set[str] = set()


class Draft:
    """An output in the making. Write through `file`, or by offset through `disk`."""

    def __init__(self, disk: DurableFile, name: str, target: str) -> None:
        self.disk = disk
        self.name = name  # The draft's own path. `disk.name` is the output as the user named it.
        self.target = target  # The path that it will be renamed to.
        self.folder = os.path.dirname(target) or "."
        self._file: io.BufferedRandom | None = None

    @property
    def file(self) -> io.BufferedRandom:
        if self._file is None:
            self._file = io.BufferedRandom(_NamedFile(self.disk))
        return self._file

    def close_file(self) -> None:
        if self._file is not None:
            self._file.close()

    def close(self) -> None:
        with suppress(OSError, PrecondError):
            self.close_file()
        with suppress(OSError):
            self.disk.close()


class _NamedFile(io.FileIO):
    """A handle that its user may close, and whose errors name the output."""

    def __init__(self, disk: DurableFile) -> None:
        super().__init__(disk.raw.fileno(), "r+", closefd=False)
        self._output = disk.name

    def write(self, data: Any) -> int:
        with error_context(self._output):
            return super().write(data)


class Drafts:
    """A job's outputs. If the `with` ends cleanly they are all synced, and only then renamed.

    With `may_be_retry`, an output that already holds the very same bytes is no obstacle. As
    `part_of` a larger set, they are handed over to it, and appear when it does.
    """

    def __init__(
        self, *, force: bool, may_be_retry: bool = False, part_of: "Drafts | None" = None
    ) -> None:
        self._force = force
        self._may_be_retry = may_be_retry
        self._part_of = part_of
        self._drafts: list[Draft] = []
        self.cleanup = ExitStack()
        self.before_renaming: list[Callable[[], None]] = []
        self.after_renaming: list[Callable[[], None]] = []

    def __enter__(self) -> "Drafts":
        return self

    def add(self, path: str) -> Draft:
        with error_context(path):
            target = final_path(path)
            old = status_of(target)
            if old and not stat.S_ISREG(old.st_mode):
                raise InputError("the output is not a regular file")
            if old and not (self._force or self._may_be_retry):
                raise already_exists(path)
            name = fresh_name(_draft_folder(target))
            self.cleanup.callback(_unfinished.discard, name)
            self.cleanup.callback(_remove, name)
            draft = Draft(DurableFile(_create(name), path), name, target)
            self.cleanup.callback(draft.close)  # Before removal, or NFS would keep a hidden copy.
            _lock(draft.disk.raw.fileno())
            if old:
                _copy_permissions(old, draft.disk.raw.fileno())
        self._drafts.append(draft)
        return draft

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        with self.cleanup:
            if failure:
                return
            if self._part_of:
                self._hand_over_to(self._part_of)
            else:
                self._publish()

    def _hand_over_to(self, whole: "Drafts") -> None:
        whole._drafts += self._drafts
        whole.before_renaming += self.before_renaming
        whole.after_renaming += self.after_renaming
        whole.cleanup.enter_context(self.cleanup.pop_all())

    def _publish(self) -> None:
        for draft in self._drafts:
            with error_context(draft.disk.name):
                draft.close_file()
                draft.disk.sync()
        for step in self.before_renaming:
            step()
        renames = [
            Rename(draft=draft.name, target=draft.target, label=draft.disk.name)
            for draft in self._drafts
            if self._is_needed(draft)
        ]
        rename_all(renames, force=self._force)
        for step in self.after_renaming:
            step()

    def _is_needed(self, draft: Draft) -> bool:
        """False if an earlier attempt has published the same bytes. Other bytes are an error."""
        if self._force or not os.path.lexists(draft.target):
            return True
        import filecmp

        with error_context(draft.disk.name):
            if self._may_be_retry and filecmp.cmp(draft.name, draft.target, shallow=False):
                return False
            raise appeared()


def _draft_folder(target: str) -> str:
    folder, name = os.path.split(target)
    encoded = os.fsencode(name)
    if len(encoded) > _LONGEST_STEM:
        import hashlib

        name = hashlib.sha256(encoded).hexdigest()
    return os.path.join(folder, f".{name}.partial")


def _create(name: str) -> int:
    folder = os.path.dirname(name)
    with uninterrupted():
        _unfinished.add(name)
        for _ in range(_ATTEMPTS):
            try:
                os.mkdir(folder)
            except FileExistsError:
                _remove_dead_drafts(folder)
            with suppress(FileNotFoundError):  # A racing job has just tidied the folder away.
                return os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        raise InputError(f"cannot create a temporary file in {folder}")


def _lock(descriptor: int) -> None:
    with suppress(OSError):  # Not every file system has locks.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _copy_permissions(old: os.stat_result, descriptor: int) -> None:
    """Give the draft the old output's group and mode, as far as that is allowed."""
    with suppress(OSError):
        os.fchown(descriptor, uid=-1, gid=old.st_gid)
    with suppress(OSError):
        os.fchmod(descriptor, old.st_mode & 0o777)


def _remove(name: str) -> None:
    with suppress(OSError):
        os.unlink(name)
    with suppress(OSError):  # It stays if another job's draft is in it.
        os.rmdir(os.path.dirname(name))


def _remove_dead_drafts(folder: str) -> None:
    """Without locks, every other job's draft counts as dead. A live one then fails, cleanly."""
    with suppress(OSError):
        for entry in os.listdir(folder):
            name = os.path.join(folder, entry)
            if _DRAFT_NAME.fullmatch(entry) and name not in _unfinished and not _is_locked(name):
                with suppress(OSError):
                    os.unlink(name)


def _is_locked(name: str) -> bool:
    try:
        with open(name, "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def remove_litter(path: str) -> None:
    """Remove what killed jobs left of this output. A new draft does so by itself."""
    folder = _draft_folder(final_path(path))
    _remove_dead_drafts(folder)
    with suppress(OSError):
        os.rmdir(folder)


def _discard_unfinished() -> None:
    for name in _unfinished.copy():
        _remove(name)


exit_hooks.append(_discard_unfinished)
