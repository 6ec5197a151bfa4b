"""The options that commands share, each declared once."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from precond_cli.errors import InputError

if TYPE_CHECKING:
    from precond_cli.jobs.runner.minibatches import Reading
    from precond_cli.jobs.runner.plan import Resources

METHOD, READING, OUTPUT, REPORT, RESOURCES = "Method", "Reading", "Output", "Report", "Resources"
MANY = "Many files"


def option(*names: str, group: str, help: str, metavar: str = "", **more: Any) -> Any:
    """A flag has no metavar, where Typer would show its type."""
    if "|" in metavar and metavar.islower():  # Choices, not placeholders such as FILE|FRACTION.
        more["autocompletion"] = lambda: metavar.partition("[")[0].split("|")
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=group, **more)


def sort_by(keys: str) -> Any:
    help = "Order the table of arrays." + " Figures go worst first." * ("|" in keys)
    return option("--sort", group=REPORT, metavar=keys, help=help)


Top = Annotated[
    int | None, option("--top", group=REPORT, metavar="K", help="Only the table's first K lines.")
]
Csv = Annotated[bool, option("--csv", group=REPORT, help="Print the table as CSV.")]
Json = Annotated[bool, option("--json", group=REPORT, help="Print JSON Lines.")]
Quiet = Annotated[bool, option("-q", "--quiet", group=REPORT, help="Print no report.")]
Force = Annotated[bool, option("-f", "--force", group=OUTPUT, help="Replace existing outputs.")]
Format = Annotated[
    str | None,
    option(
        "--format",
        group=OUTPUT,
        metavar="npy|npz|h5|ark",
        help="Default: by the suffix, and npy for -. To pipe an archive to -, say ark.",
    ),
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
PaddingMask = Annotated[
    str | None,
    option(
        "--padding-mask", group=READING, metavar="ARRAY", help="Rows where it is true are padding."
    ),
]
FeatureAxis = Annotated[
    int | None,
    option(
        "--feature-axis",
        group=READING,
        metavar="K",
        help="The columns' axis; the others merge into rows. 1 for (N, C, H, W).",
    ),
]
Exclude = Annotated[
    list[str] | None,
    option(
        "--exclude",
        group=READING,
        metavar="NAME",
        help="Leave out arrays by name, group or glob. Repeatable.",
    ),
]
AppendOnes = Annotated[
    bool, option("--append-ones", group=READING, help="Append the bias column of ones first.")
]
Transpose = Annotated[
    bool, option("--transpose", group=READING, help="The file has its samples in columns.")
]
Shard = Annotated[
    str | None,
    option("--shard", group=MANY, metavar="I/N", help="Do share I of N. I counts from 0."),
]
KeepGoing = Annotated[bool, option("--keep-going", group=MANY, help="Go on after an input fails.")]


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


def resources(device: str, threads: int | None, max_memory: str | None) -> "Resources":
    from precond_cli.jobs.runner.plan import Resources, parse_size

    return Resources(device, threads, parse_size(max_memory))


def reading(context: typer.Context) -> "Reading":
    """From those of the reading options that the command has."""
    from precond_cli.jobs.runner.minibatches import Reading

    given = {name: value for name, value in context.params.items() if name in vars(Reading())}
    if (padding_mask := given.pop("padding_mask")) is not None:
        if given["mask"] is not None:
            raise InputError("--mask and --padding-mask cannot both be given")
        given |= {"mask": padding_mask, "padding_mask": True}
    given["exclude"] = "\n".join(given["exclude"] or ()) or None
    return Reading(**given)


def require_one_stdin(*addresses: str | None) -> None:
    from precond_cli.formats.addresses import parse_address

    if [parse_address(text)[:2] for text in addresses if text].count(("-", None)) > 1:
        raise InputError("standard input (-) can be read only once")
