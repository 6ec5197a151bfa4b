"""`precond info`."""

from typing import Annotated

import typer

from precond_cli.cli import options as shared
from precond_cli.cli.options import argument
from precond_cli.cli.reports.report import Report

EXAMPLE = "precond info dump.pt"


def info(
    inputs: Annotated[list[str], argument("INPUT", "FILE, FILE:NAME, a folder, or -.")],
    sort: Annotated[str | None, shared.sort_by("name")] = None,
    top: shared.Top = None,
    as_csv: shared.Csv = False,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """List what files hold, and how a result was made, without reading the values."""
    from precond_cli.cli.reports.info import show_info
    from precond_cli.cli.reports.listing import Listing
    from precond_cli.formats.addresses import files_of

    shared.require_one_stdin(*inputs)
    out = Report(as_json=as_json, as_csv=as_csv, quiet=quiet)
    raise typer.Exit(show_info(files_of(inputs), out, Listing(sort, top)))
