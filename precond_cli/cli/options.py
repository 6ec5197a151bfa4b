"""The options that commands share, each declared once."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from precond_cli.cli.groups import OptionGroup
from precond_cli.cli.reports.report import Report
from precond_cli.errors import InputError

if TYPE_CHECKING:
    from precond_cli.jobs.runner.minibatches import Reading
    from precond_cli.jobs.runner.plan import Resources

# The headings of --help.
METHOD = "Method"
READING = "Reading"
OUTPUT = "Output"
REPORT = "Report"
RESOURCES = "Resources"
MANY = "Many files"


def option(*names: str, group: str, help: str, metavar: str = "", **more: Any) -> Any:
    """A flag has no metavar, where Typer would show its type."""
    if "|" in metavar and metavar.islower():  # Choices, not placeholders such as FILE|FRACTION.
        more["autocompletion"] = lambda: metavar.partition("[")[0].split("|")
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=group, **more)


def sort_by(*figures: str) -> Any:
    help = "Order the table of arrays by name."
    if figures:
        help = f"Order the table of arrays by name, or worst first by {', '.join(figures)}."
    keys = ["name", *figures]
    return option("--sort", group=REPORT, metavar="KEY", help=help, autocompletion=lambda: keys)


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

Alpha = Annotated[
    float | None,
    option("--alpha", group=METHOD, metavar="A", help="λ = A·trace(RᵀR)/(N·D). Default: 0.1."),
]

Shard = Annotated[
    str | None,
    option("--shard", group=MANY, metavar="I/N", help="Do share I of N. I counts from 0."),
]
KeepGoing = Annotated[bool, option("--keep-going", group=MANY, help="Go on after an input fails.")]


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


@dataclass(eq=False, repr=False)
class MethodOptions(OptionGroup):
    """Each has the name of its field in `Method`."""

    alpha: Alpha = None
    lam: Annotated[
        float | None, option("--lambda", group=METHOD, metavar="L", help="A fixed λ instead.")
    ] = None
    rescale: Annotated[
        bool, option("--rescale", group=METHOD, help="Scale P to the Frobenius norm of R.")
    ] = False
    per_row_lambda: Annotated[
        bool, option("--per-row-lambda", group=METHOD, help="Leave each row out of its own λ too.")
    ] = False


@dataclass(eq=False, repr=False)
class LayerReadingOptions(OptionGroup):
    """For `update`, which appends the ones by itself."""

    flatten: Annotated[
        bool,
        option(
            "--flatten", group=READING, help="Merge the leading axes into rows: (batch, time, D)."
        ),
    ] = False
    batch_size: Annotated[
        int | None,
        option(
            "--batch-size", group=READING, metavar="N", help="Each run of N rows is a minibatch."
        ),
    ] = None
    mask: Annotated[
        str | None,
        option("--mask", group=READING, metavar="ARRAY", help="Rows where it is 0 are padding."),
    ] = None
    padding_mask: Annotated[
        str | None,
        option(
            "--padding-mask",
            group=READING,
            metavar="ARRAY",
            help="Rows where it is true are padding.",
        ),
    ] = None
    feature_axis: Annotated[
        int | None,
        option(
            "--feature-axis",
            group=READING,
            metavar="K",
            help="The columns' axis; the others merge into rows. 1 for (N, C, H, W).",
        ),
    ] = None
    exclude: Annotated[
        list[str] | None,
        option(
            "--exclude",
            group=READING,
            metavar="NAME",
            help="Leave out arrays by name, group or glob. Repeatable.",
        ),
    ] = None
    transpose: Annotated[
        bool, option("--transpose", group=READING, help="The file has its samples in columns.")
    ] = False

    def reading(self) -> "Reading":
        from precond_cli.jobs.runner.minibatches import Reading

        settings: dict[str, Any] = vars(self) | {"exclude": "\n".join(self.exclude or ()) or None}
        if self.padding_mask is not None:
            if self.mask is not None:
                raise InputError("--mask and --padding-mask cannot both be given")
            settings |= {"mask": self.padding_mask, "padding_mask": True}
        return Reading(**settings)


@dataclass(eq=False, repr=False)
class ReadingOptions(LayerReadingOptions):
    append_ones: Annotated[
        bool, option("--append-ones", group=READING, help="Append the bias column of ones first.")
    ] = False


@dataclass(eq=False, repr=False)
class ResourceOptions(OptionGroup):
    device: Annotated[
        str,
        option(
            "--device",
            group=RESOURCES,
            metavar="auto|cpu|cuda[:N]",
            help="auto picks the faster and falls back to the CPU; cuda never falls back.",
        ),
    ] = "auto"
    threads: Annotated[
        int | None,
        option("--threads", group=RESOURCES, metavar="N", help="Default: the job's allocation."),
    ] = None
    max_memory: Annotated[
        str | None,
        option(
            "--max-memory",
            group=RESOURCES,
            metavar="SIZE",
            help="Bound the working set, as in 512M or 4G. Default: 60% of the job's allocation.",
        ),
    ] = None

    def resources(self) -> "Resources":
        from precond_cli.jobs.runner.plan import Resources, parse_size

        return Resources(self.device, self.threads, parse_size(self.max_memory))


@dataclass(eq=False, repr=False)
class ReportOptions(OptionGroup):
    as_json: Annotated[bool, option("--json", group=REPORT, help="Print JSON Lines.")] = False
    quiet: Annotated[bool, option("-q", "--quiet", group=REPORT, help="Print no report.")] = False

    def report(self, *, to_stderr: bool = False) -> Report:
        return Report(as_json=self.as_json, quiet=self.quiet, to_stderr=to_stderr)


@dataclass(eq=False, repr=False)
class TableOptions(ReportOptions):
    """--sort is not among them, since each command has its own keys."""

    as_csv: Annotated[bool, option("--csv", group=REPORT, help="Print the table as CSV.")] = False
    top: Annotated[
        int | None,
        option("--top", group=REPORT, metavar="K", help="Only the table's first K lines."),
    ] = None

    def report(self, *, to_stderr: bool = False) -> Report:
        form = {"as_json": self.as_json, "as_csv": self.as_csv}
        return Report(**form, quiet=self.quiet, to_stderr=to_stderr)


def require_one_stdin(*addresses: str | None) -> None:
    from precond_cli.formats.addresses import parse_address

    given = [parse_address(text) for text in addresses if text]
    from_stdin = [each for each in given if each.path == "-" and each.pattern is None]
    if len(from_stdin) > 1:
        raise InputError("standard input (-) can be read only once")
