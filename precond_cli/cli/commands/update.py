"""`precond update`."""

from typing import TYPE_CHECKING, Annotated

from precond_cli.cli import options as shared
from precond_cli.cli.options import METHOD, OUTPUT, argument, option
from precond_cli.cli.reports.report import Report, counted, number, progress, warn, wrote

if TYPE_CHECKING:
    from precond_cli.jobs.update import Request, Updated

EXAMPLE = "precond update inputs.npy gradients.npy --alpha 4 --lr 0.01 -o delta.npy"


def update(
    inputs: Annotated[str, argument("INPUTS", "The layer's inputs, without the column of ones.")],
    gradients: Annotated[str, argument("GRADIENTS", "The derivatives at the layer's outputs.")],
    output: Annotated[
        str,
        option(
            "-o",
            "--output",
            group=OUTPUT,
            metavar="FILE",
            help="Δ, of shape (outputs, inputs + 1) with the bias last. Subtract it for a loss.",
        ),
    ],
    format: shared.Format = None,
    force: shared.Force = False,
    alpha: shared.Alpha = None,
    lr: Annotated[float, option("--lr", group=METHOD, metavar="RATE", help="Learning rate.")] = 1,
    max_change: Annotated[
        float | None,
        option(
            "--max-change", group=METHOD, metavar="LIMIT", help="Bound lr·Σ‖a‖‖b‖, as Kaldi does."
        ),
    ] = None,
    flatten: shared.Flatten = False,
    batch_size: shared.BatchSize = None,
    mask: shared.Mask = None,
    transpose: shared.Transpose = False,
    device: shared.Device = "auto",
    threads: shared.Threads = None,
    max_memory: shared.MaxMemory = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Compute a layer's weight update, preconditioned on both sides."""
    from precond_cli.fisher.settings import Settings
    from precond_cli.formats.outputs import is_stdout
    from precond_cli.jobs.runner.engine import Engine
    from precond_cli.jobs.runner.plan import Resources, parse_size
    from precond_cli.jobs.update import Request, update_files

    shared.require_one_stdin(inputs, gradients, mask)
    settings = Settings(
        alpha, rescale=True, flatten=flatten, batch_size=batch_size, mask=mask, transpose=transpose
    )
    request = Request(inputs, gradients, output, format, force, settings, lr, max_change)
    engine = Engine(Resources(device, threads, parse_size(max_memory)), warn)
    with progress("Updating", quiet=quiet):
        updated = update_files(request, engine)
    _report(request, updated, Report(as_json=as_json, quiet=quiet, to_stderr=is_stdout(output)))


def _report(request: "Request", updated: "Updated", out: Report) -> None:
    from precond_cli.cli.reports import describe

    X, G, figures = updated.inputs, updated.gradients, updated.figures
    common = {
        "gradients": G.label,
        "shape": [G.cols, X.cols],
        "alpha": request.settings.alpha,
        "lr": request.lr,
        "max_change": request.max_change,
        "device": updated.device,
    }
    for i, identity in enumerate(describe.identities(X, 0, X.count) if out.wants_json else ()):
        out.record(identity | common | {k: describe.finite(v[i]) for k, v in figures.items()})

    def span(name: str) -> str:
        return describe.span(figures[name].min(), figures[name].max())

    limit = f"--max-change {number(request.max_change)}" if request.max_change else "no limit"
    angle = "undefined: a gradient is zero" if span("angle") == "nan" else f"{span('angle')}°"
    out.line(f"{counted(X.count, 'update')} of {G.cols}×{X.cols}, the bias last", style="bold")
    out.fields(
        [
            ("inputs", f"{X.label}: {describe.reading(X)}"),
            ("gradients", f"{G.label}: {describe.reading(G)}"),
            ("device", updated.device),
            ("λ of inputs", f"{span('input_lambda')} ({describe.method(request.settings)})"),
            ("λ of gradients", span("gradient_lambda")),
            ("lr·Σ‖a‖‖b‖", span("change")),
            ("limit's factor", f"{span('factor')} ({limit})"),
            ("angle to plain gradient", angle),
        ]
    )
    out.line(wrote([request.output]), style="green")
