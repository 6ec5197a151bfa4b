"""The files that an HDF5 file leads through. The library follows links without saying where to."""

import os
from collections.abc import Iterator
from typing import Any

from h5py import h5f, h5l, h5o

from precond_cli.formats.hdf5.library import open_path


def with_prefix(variable: str, home: str) -> list[str]:
    """The folders that one of the library's environment variables names."""
    folders = filter(None, os.environ.get(variable, "").split(":"))
    origin = os.path.dirname(os.path.abspath(home))
    return [folder.replace("${ORIGIN}", origin + "/") for folder in folders]


def find_file(path: str, home: str, variable: str) -> str | None:
    """Look where the library does: at an absolute path, under the prefix, beside `home`, here."""
    relative = os.path.basename(path) if os.path.isabs(path) else path
    folders = os.path.dirname(home), "", os.path.dirname(os.path.realpath(home))
    places = [os.path.join(each, relative) for each in (*with_prefix(variable, home), *folders)]
    if os.path.isabs(path):
        places.insert(0, path)
    return next(filter(os.path.isfile, places), None)


def files_on_the_way(start: Any, name: bytes) -> Iterator[str]:
    """From a file or group to an object that is known to open, so that no link goes in a circle."""
    here = h5o.open(start, b"/" if name.startswith(b"/") else b".")
    for link in (part for part in name.split(b"/") if part not in (b"", b".")):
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
