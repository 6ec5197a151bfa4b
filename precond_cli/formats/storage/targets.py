"""What an output's path stands for, and whether it may be written."""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence

from precond_cli.errors import InputError, error_context, parameter

_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d+)")
_STANDARD = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
_MOST_LINKS = 40


def inherited_descriptor(path: str) -> int | None:
    """The open descriptor that a path such as `-`, /dev/stdout or /dev/fd/63 stands for."""
    if path == "-":
        return 1
    for _ in range(_MOST_LINKS):
        absolute = os.path.abspath(path)
        if absolute in _STANDARD:
            return _STANDARD[absolute]
        if found := _DESCRIPTOR.fullmatch(absolute):
            return int(found[1])
        if not os.path.islink(path):
            break
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return None


def is_stdout(path: str) -> bool:
    return inherited_descriptor(path) == 1


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_stream(path: str) -> bool:
    """Whether the path is written to, and never replaced: a pipe, a device or a descriptor."""
    if inherited_descriptor(path) is not None:
        return True
    with error_context(path):
        status = status_of(path)
    return status is not None and not stat.S_ISREG(status.st_mode) and not os.path.isdir(path)


def final_path(path: str) -> str:
    """The file to replace. If the path is a link, that is the file that the link leads to."""
    return os.path.realpath(path) if os.path.islink(path) else path


def already_exists(path: str) -> InputError:
    return InputError(
        "the output already exists", where=path, hint=f"pass {parameter('force')} to replace it"
    )


def refuse_terminal(descriptor: int) -> None:
    if os.isatty(descriptor):
        hint = "redirect it, pipe it, or name a file with -o"
        raise InputError("binary output is never written to a terminal", hint=hint)


class InputFiles:
    """The inputs by device and inode, so that no spelling or link hides one."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._paths: dict[tuple[int, int], str] = {}
        self.update(paths)

    def update(self, paths: Iterable[str]) -> None:
        for path in paths:
            try:
                status = os.fstat(0) if path == "-" else os.stat(path)
            except OSError:
                continue  # Reading it will say what is wrong.
            if stat.S_ISREG(status.st_mode) or stat.S_ISFIFO(status.st_mode):
                self._paths.setdefault((status.st_dev, status.st_ino), path)

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths.values())

    def refuse(self, status: os.stat_result) -> None:
        """Refuse the output that has this status, if it is one of the inputs."""
        if path := self._paths.get((status.st_dev, status.st_ino)):
            what = "standard input" if path == "-" else f"the input {path}"
            raise InputError(f"the output would overwrite {what}", hint="choose another output")


def refuse_inputs(outputs: Iterable[str], inputs: Sequence[str]) -> None:
    if not inputs:
        return
    for path in outputs:
        with error_context(path):
            if is_stream(path):
                continue
            if status := status_of(path):
                InputFiles(inputs).refuse(status)


def check_target(path: str, *, force: bool, inputs: Iterable[str]) -> None:
    """Refuse an output that cannot or must not be written.

    To check many outputs, pass the same `InputFiles` each time, which looks at the inputs once.
    """
    with error_context(path):
        descriptor = inherited_descriptor(path)
        status = status_of(path) if descriptor is None else os.fstat(descriptor)
        if status:
            input_files = inputs if isinstance(inputs, InputFiles) else InputFiles(inputs)
            input_files.refuse(status)
        if descriptor is not None:
            refuse_terminal(descriptor)
            return
        if path.endswith("/") or (status and stat.S_ISDIR(status.st_mode)):
            raise InputError("the output is a directory", hint="name a file, or use --out-dir")
        if status and not stat.S_ISREG(status.st_mode):
            return  # A pipe or a device is written to, not replaced.
        if status and not force:
            raise already_exists(path)
        _check_folder(os.path.dirname(final_path(path)) or ".")


def _check_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        raise InputError(f"the folder {folder} does not exist")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"the folder {folder} is not writable")
