"""The options that commands share, each declared once."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from precond_cli.errors import InputError

if TYPE_CHECKING:
    from precond_cli.jobs.runner.plan import Resources

METHOD, READING, OUTPUT, REPORT, RESOURCES = "Method", "Reading", "Output", "Report", "Resources"


def option(*names: str, group: str, help: str, metavar: str = "", **more: Any) -> Any:
    """A flag has no metavar, where Typer would show its type."""
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=group, **more)


Json = Annotated[bool, option("--json", group=REPORT, help="Print JSON Lines.")]
Quiet = Annotated[bool, option("-q", "--quiet", group=REPORT, help="Print no report.")]
Force = Annotated[bool, option("-f", "--force", group=OUTPUT, help="Replace existing outputs.")]
Format = Annotated[
    str | None,
    option("--format", group=OUTPUT, metavar="npy|npz|h5|ark", help="Default: by the suffix."),
]
OutDir = Annotated[
    str | None,
    option("--out-dir", group=OUTPUT, metavar="DIR", help="Write DIR/STEM.h5 for each input."),
]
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
Threads = Annotated[
    int | None,
    option("--threads", group=RESOURCES, metavar="N", help="Default: the job's allocation."),
]
MaxMemory = Annotated[
    str | None,
    option(
        "--max-memory",
        group=RESOURCES,
        metavar="SIZE",
        help="Bound the working set, as in 512M or 4G. Default: 60% of the job's allocation.",
    ),
]

Alpha = Annotated[
    float | None,
    option("--alpha", group=METHOD, metavar="A", help="λ = A·trace(RᵀR)/(N·D). Default: 0.1."),
]
Lambda = Annotated[
    float | None, option("--lambda", group=METHOD, metavar="L", help="A fixed λ instead.")
]
Rescale = Annotated[
    bool, option("--rescale", group=METHOD, help="Scale P to the Frobenius norm of R.")
]
PerRowLambda = Annotated[
    bool, option("--per-row-lambda", group=METHOD, help="Leave each row out of its own λ too.")
]

Flatten = Annotated[
    bool,
    option("--flatten", group=READING, help="Merge the leading axes into rows: (batch, time, D)."),
]
BatchSize = Annotated[
    int | None,
    option("--batch-size", group=READING, metavar="N", help="Each run of N rows is a minibatch."),
]
Mask = Annotated[
    str | None,
    option("--mask", group=READING, metavar="ARRAY", help="Rows where it is 0 are padding."),
]
AppendOnes = Annotated[
    bool, option("--append-ones", group=READING, help="Append the bias column of ones first.")
]
Transpose = Annotated[
    bool, option("--transpose", group=READING, help="The file has its samples in columns.")
]


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


def resources(device: str, threads: int | None, max_memory: str | None) -> "Resources":
    from precond_cli.jobs.runner.plan import Resources, parse_size

    return Resources(device, threads, parse_size(max_memory))


def require_one_stdin(*addresses: str | None) -> None:
    if addresses.count("-") > 1:
        raise InputError("standard input (-) can be read only once")
