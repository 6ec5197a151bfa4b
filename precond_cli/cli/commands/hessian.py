"""`precond hessian`: critical points of a loss, or the verdict on a dumped Hessian."""

import sys
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from precond_cli.cli import loss_options, options
from precond_cli.cli.loss_options import CONTEXT_SETTINGS
from precond_cli.cli.options import METHOD, REPORT, option
from precond_cli.cli.plots import figures
from precond_cli.cli.reports.report import Report, notify, printable
from precond_cli.display.pictures import drawing
from precond_cli.errors import ExitCode, InputError, error_context

if TYPE_CHECKING:
    from precond_cli.jobs.losses import LossSource
    from precond_cli.jobs.runner.batch import Job
    from precond_cli.landscape.point import Kind

__all__ = ["CONTEXT_SETTINGS", "EXAMPLE", "hessian"]

EXAMPLE = 'precond hessian "(1 - w1*w2)^2"'
_DUMPS = "Dumped Hessians"

At = Annotated[
    str | None,
    option(
        "--at",
        group=METHOD,
        metavar="POINT",
        help="Classify only this point: 0,1 or x=0,y=pi/2 or an array's file.",
    ),
]
Box = Annotated[
    list[str] | None,
    option(
        "--box",
        group=METHOD,
        metavar="LO,HI",
        help="Where to search; x=LO,HI for one variable. Repeatable. Default: outwards.",
    ),
]
Budget = Annotated[
    float | None,
    option(
        "--budget",
        group=METHOD,
        metavar="SECONDS",
        help="Roughly how long to search. It counts work, so results repeat. Default: 5.",
    ),
]
Matrix = Annotated[
    str | None,
    option("--matrix", group=_DUMPS, metavar="ARRAY", help="A Hessian, or a stack of them."),
]
Gradient = Annotated[
    str | None,
    option("--gradient", group=_DUMPS, metavar="ARRAY", help="Its gradient. Default: zero."),
]
Layout = Annotated[
    str | None,
    option(
        "--layout",
        group=_DUMPS,
        metavar="stack|autodiff|blocks",
        help="A 4-D array is a stack, one (m, n, m, n), or one (atoms, atoms, 3, 3). "
        "With stack, nested blocks are not joined.",
    ),
]
ZeroTolerance = Annotated[
    float | None,
    option(
        "--zero-tolerance",
        group=_DUMPS,
        metavar="T",
        help="An eigenvalue under T times the largest cannot decide. Default: 2e-5 to 1e-4.",
    ),
]
GradientTolerance = Annotated[
    float | None,
    option(
        "--gradient-tolerance",
        group=METHOD,
        metavar="G",
        help="For --at and --matrix: a gradient shorter than this counts as zero.",
    ),
]
Expect = Annotated[
    str | None,
    option(
        "--expect",
        group=REPORT,
        metavar="KIND",
        help="Exit 1 unless there are points and all are of this kind: minimum, saddle, ...",
    ),
]


def hessian(
    context: typer.Context,
    *,
    loss_group: loss_options.LossOptions,
    at: At = None,
    gradient_tolerance: GradientTolerance = None,
    box: Box = None,
    budget: Budget = None,
    seed: loss_options.Seed = 0,
    matrix: Matrix = None,
    gradient: Gradient = None,
    layout: Layout = None,
    zero_tolerance: ZeroTolerance = None,
    resource_options: options.ResourceOptions,
    plot: options.Plot = None,
    force: options.Force = False,
    expect: Expect = None,
    report_options: options.ReportOptions,
) -> None:
    """Find and classify the critical points of a loss, or classify dumped Hessians."""
    from precond_cli.landscape.point import Kind

    source = loss_group.source(context)
    if expect not in (None, *Kind):
        raise InputError(f"--expect must be one of {', '.join(Kind)}, not {expect!r}")
    figures.check_plot(plot, force=force, inputs=[source.data, matrix, gradient, at])
    report = report_options.report()
    if matrix is not None:
        has_loss = any(vars(source).values())
        if has_loss or at or box or budget:
            raise InputError("--matrix takes the place of a loss and of its options")
        job = _dump_job(
            matrix,
            gradient,
            resource_options,
            layout=layout,
            zero_tolerance=zero_tolerance,
            gradient_tolerance=gradient_tolerance,
        )
        kinds = _classify_dumps(job, report, title=matrix, plot=plot, force=force)
    else:
        _refuse_dump_options([gradient, layout, zero_tolerance], resource_options)
        kinds = _classify_loss(
            source,
            report,
            at=at,
            box=box,
            budget=budget,
            seed=seed,
            gradient_tolerance=gradient_tolerance,
            plot=plot,
            force=force,
        )
    if expect is not None:
        _require_only(expect, kinds)


def _refuse_dump_options(values: list[object], resource_options: options.ResourceOptions) -> None:
    limits = [resource_options.threads, resource_options.max_memory]
    wants_gpu = resource_options.device not in ("auto", "cpu")
    if wants_gpu or any(value is not None for value in (*values, *limits)):
        flags = "--gradient, --layout, --zero-tolerance, --device, --threads and --max-memory"
        raise InputError(f"{flags} apply only to --matrix")


def _classify_loss(
    source: "LossSource",
    report: Report,
    *,
    at: str | None,
    box: list[str] | None,
    budget: float | None,
    seed: int,
    gradient_tolerance: float | None,
    plot: str | None,
    force: bool,
) -> "Counter[Kind]":
    """Report a loss's critical points, or the point `at`, and count their kinds."""
    from precond_cli.cli.reports.hessian import show_result
    from precond_cli.jobs.losses import load_loss
    from precond_cli.landscape.arithmetic.budget import DEFAULT_SECONDS
    from precond_cli.landscape.critical_points import box_ranges, critical_points

    loss = load_loss(source, notify)
    limits = loss_options.box_limits(box or (), loss)
    with error_context("--box"):
        ranges = box_ranges(loss, limits)
    result = critical_points(
        loss,
        box=limits,
        at=None if at is None else loss_options.point_values(at, loss, "--at"),
        budget=DEFAULT_SECONDS if budget is None else budget,
        seed=seed,
        gradient_tolerance=gradient_tolerance,
    )
    report.record(result.as_json())
    show_result(report, loss, result)
    if plot is not None:
        from precond_cli.cli.plots.landscape import draw_result
        from precond_cli.formats.storage.atomic import Drafts

        with Drafts(force=force) as drafts, drawing(plot, drafts) as figure:
            draw_result(figure, loss, result, ranges if box else None)
    return Counter(point.kind for point in result.points)


def _dump_job(
    matrix: str,
    gradient: str | None,
    resource_options: options.ResourceOptions,
    *,
    layout: str | None,
    zero_tolerance: float | None,
    gradient_tolerance: float | None,
) -> "Job":
    from precond_cli.jobs.hessian import ClassifyHessians
    from precond_cli.jobs.runner.batch import Job
    from precond_cli.jobs.runner.tasks import paired_tasks
    from precond_cli.landscape.classify.matrix import Tolerances

    options.require_one_stdin(matrix, gradient)
    resources = resource_options.resources()
    tolerances = Tolerances(zero=zero_tolerance, gradient=gradient_tolerance)
    return Job(ClassifyHessians(tolerances, layout), paired_tasks(matrix, gradient), resources)


def _classify_dumps(
    job: "Job", report: Report, *, title: str, plot: str | None, force: bool
) -> "Counter[Kind]":
    """Report the verdict on each dumped Hessian, and count their kinds."""
    from precond_cli.cli.reports.dumps import DumpReporter
    from precond_cli.jobs.runner.batch import run_job

    reporter = DumpReporter(report)
    run_job(job, reporter)
    reporter.finish()
    if plot is not None:
        from precond_cli.display.spectra import draw_spectra
        from precond_cli.formats.storage.atomic import Drafts

        with Drafts(force=force) as drafts, drawing(plot, drafts) as figure:
            axes = figure.add_subplot(title=printable(title))
            shown = [
                (f"{printable(label)}: {point.kind.value}", point.eigenvalues)
                for label, point in reporter.first_points
            ]
            draw_spectra(axes, shown, total=reporter.kinds.total())
    return reporter.kinds


def _require_only(expected: str, kinds: "Counter[Kind]") -> None:
    if set(kinds) != {expected}:
        found = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items()) or "no point"
        print(f"precond: expected {expected}, found {found}", file=sys.stderr)
        raise typer.Exit(ExitCode.CHECK_FAILED)
