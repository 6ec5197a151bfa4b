"""What every `--plot` shares: the checks before any work."""

import os
from collections.abc import Iterable, Sequence

from precond_cli.display.pictures import require_drawable
from precond_cli.errors import InputError


def check_plot(
    path: str | None,
    *,
    force: bool,
    inputs: Sequence[str | None],
    outputs: Iterable[str | None] = (),
) -> None:
    """Refuse a `--plot` that could not be saved, or would replace a file behind these addresses."""
    if path is None:
        return
    from precond_cli.formats.inputs import files_behind
    from precond_cli.formats.storage.targets import check_target

    require_drawable(path)
    if os.path.realpath(path) in map(os.path.realpath, filter(None, outputs)):
        raise InputError("-o and --plot name the same file", where=path)
    check_target(path, force=force, inputs=files_behind(inputs))
