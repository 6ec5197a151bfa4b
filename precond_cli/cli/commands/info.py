"""`precond info`."""

from typing import Annotated

import typer

from precond_cli.cli import options as shared
from precond_cli.cli.options import argument

EXAMPLE = "precond info dump.pt"


def info(
    *,
    inputs: Annotated[list[str], argument("INPUT", "FILE, FILE:NAME, a folder, or -.")],
    sort: Annotated[str | None, shared.sort_by()] = None,
    table_options: shared.TableOptions,
) -> None:
    """List what files hold, and how a result was made, without reading the values."""
    from precond_cli.cli.reports.info import show_info
    from precond_cli.cli.reports.listing import Listing
    from precond_cli.formats.addresses import files_of

    shared.require_one_stdin(*inputs)
    out = table_options.report()
    raise typer.Exit(show_info(files_of(inputs), out, Listing(sort, table_options.top)))
