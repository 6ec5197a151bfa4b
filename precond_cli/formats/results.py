"""Recognising our own result files."""

import os
from contextlib import ExitStack

from precond_cli.errors import error_context
from precond_cli.formats.base import Scalar
from precond_cli.formats.detect import open_contents


def read_settings(path: str) -> dict[str, Scalar] | None:
    """The recorded settings and `format_version`, or None for any other array file.

    A pipe is left unread and gives None; its arrays carry the settings. Damage is an error.
    """
    if path == "-" or not os.path.isfile(path):
        return None
    with error_context(path), ExitStack() as cleanup:
        return dict(open_contents(path, cleanup).settings) or None
