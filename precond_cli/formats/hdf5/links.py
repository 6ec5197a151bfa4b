"""The files that an HDF5 file leads through. The library follows links without saying where to."""

import os
from collections.abc import Iterator
from typing import Any

from h5py import h5f, h5l, h5o

from precond_cli.formats.hdf5.library import open_path


def prefix_folders(variable: str, home: str) -> list[str]:
    """The folders in one of the library's environment variables. `home` is the linking file."""
    folders = filter(None, os.environ.get(variable, "").split(":"))
    origin = os.path.dirname(os.path.abspath(home))
    return [folder.replace("${ORIGIN}", origin + "/") for folder in folders]


def find_file(path: str, home: str, variable: str) -> str | None:
    """Where the library finds the file that `home` links to. It looks in this order."""
    if os.path.isabs(path):
        if os.path.isfile(path):
            return path
        path = os.path.basename(path)
    folders = [
        *prefix_folders(variable, home),
        os.path.dirname(home),
        "",  # The current folder.
        os.path.dirname(os.path.realpath(home)),
    ]
    for folder in folders:
        place = os.path.join(folder, path)
        if os.path.isfile(place):
            return place
    return None


def files_on_the_way(start: Any, name: bytes) -> Iterator[str]:
    """The files that external links lead through, from a file or a group to the object `name`.

    The object must be known to open. Otherwise the links could go in a circle.
    """
    here = h5o.open(start, b"/" if name.startswith(b"/") else b".")
    for link in name.split(b"/"):
        if link in (b"", b"."):
            continue
        kind = here.links.get_info(link).type
        if kind == h5l.TYPE_SOFT:
            yield from files_on_the_way(here, here.links.get_val(link))
        elif kind == h5l.TYPE_EXTERNAL:
            file, inner = here.links.get_val(link)
            home = os.fsdecode(h5f.get_name(here))
            if path := find_file(os.fsdecode(file), home, "HDF5_EXT_PREFIX"):
                yield path
                yield from files_on_the_way(open_path(path), b"/" + inner)
        here = h5o.open(here, link)
