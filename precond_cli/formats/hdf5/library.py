"""Opening files with the HDF5 library, and putting its failures into words."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from h5py import h5f, h5fd, h5p, h5z

from precond_cli.errors import InputError, PrecondError, ResourceError, install_hint
from precond_cli.formats.result_file import name_text
from precond_cli.formats.storage.source import FileSource

# h5py maps the library's error codes to all of these.
LIBRARY_ERRORS = (OSError, LookupError, ValueError, TypeError, RuntimeError, ArithmeticError)


def _access() -> Any:
    """The library's settings for opening a file."""
    access = h5p.create(h5p.FILE_ACCESS)
    access.set_file_locking(False, ignore_when_disabled=True)  # Clusters' disks often have none.
    return access


_ACCESS = _access()


@contextmanager
def translating_errors() -> Iterator[None]:
    """Turn the library's errors into ours."""
    try:
        yield
    except PrecondError:
        raise
    except LIBRARY_ERRORS as error:
        message = " ".join(str(error.args[-1] if error.args else error).split())
        if "truncated file" in message:
            raise InputError("truncated: the HDF5 file is shorter than its header says") from error
        if "already open for write" in message:
            hint = "wait for the program that writes it; if that has died, run h5clear -s on it"
            raise InputError("the HDF5 file is marked as open for writing", hint=hint) from error
        in_brackets = re.search(r"\((.*)\)$", message)  # As in "Unable to open file (THE CAUSE)".
        detail = in_brackets[1] if in_brackets else message
        raise InputError(f"the HDF5 file is damaged or unreadable ({detail})") from error


def open_path(path: str) -> Any:
    try:
        return h5f.open(os.fsencode(path), h5f.ACC_RDONLY, _ACCESS)
    except OSError as error:
        if "locking" not in str(error):
            raise
    # This process has the file open already, and the library insists on the same settings.
    return h5f.open(os.fsencode(path), h5f.ACC_RDONLY)


class OpenFile:
    def __init__(self, source: FileSource, file_id: Any) -> None:
        self.source = source
        self.id = file_id
        self.name = h5f.get_name(file_id)

    def require_path(self, what: str) -> None:
        """Refuse links from a piped file: the library would take the pipe for their targets."""
        if not self.source.reachable_by_path:
            raise InputError(f"it {what}, which a pipe cannot bring", hint="name the file itself")

    def close(self) -> None:
        with suppress(*LIBRARY_ERRORS):
            self.id.close()


def open_file(source: FileSource) -> OpenFile:
    if source.reachable_by_path:
        return OpenFile(source, open_path(source.path))
    access = _access()
    access.set_fileobj_driver(h5fd.fileobj_driver, source.data.raw)
    return OpenFile(source, h5f.open(b"-", h5f.ACC_RDONLY, access))


def require_filters(creation: Any) -> None:
    """Refuse a dataset with these creation properties unless the library can unpack it."""
    for index in range(creation.get_nfilters()):
        code, _flags, _options, label = creation.get_filter(index)
        if h5z.filter_avail(code):
            continue
        name = re.split(r"[;,]", name_text(label))[0] or "unknown"
        cause = f"it is compressed with HDF5 filter {code} ({name})"
        try:
            import hdf5plugin  # noqa: F401  (Importing it registers its filters.)
        except ImportError:
            hint = install_hint("hdf5plugin")
            raise ResourceError(f"{cause}, which needs hdf5plugin", hint=hint) from None
        if not h5z.filter_avail(code):
            hint = "point HDF5_PLUGIN_PATH at the folder that holds the filter"
            raise ResourceError(f"{cause}, which hdf5plugin does not have", hint=hint)
