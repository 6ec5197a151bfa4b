"""The options that commands share, each declared once."""

from typing import Annotated, Any

import typer

METHOD, READING, OUTPUT, REPORT, RESOURCES = "Method", "Reading", "Output", "Report", "Resources"


def option(*names: str, group: str, help: str, metavar: str | None = None, **more: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=group, **more)


Json = Annotated[bool, option("--json", group=REPORT, help="Print JSON Lines.")]
Quiet = Annotated[bool, option("-q", "--quiet", group=REPORT, help="Print no report.")]
Force = Annotated[bool, option("-f", "--force", group=OUTPUT, help="Replace existing outputs.")]
Plot = Annotated[
    str | None,
    option("--plot", group=OUTPUT, metavar="FILE", help="Draw a picture: .png, .svg or .pdf."),
]
Device = Annotated[
    str,
    option(
        "--device",
        group=RESOURCES,
        metavar="auto|cpu|cuda[:N]",
        help="auto picks the faster and falls back to the CPU; cuda never falls back.",
    ),
]
