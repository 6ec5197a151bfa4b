"""`precond sweep`."""

from typing import TYPE_CHECKING, Annotated, Any

from precond_cli.cli import options as shared
from precond_cli.cli.options import METHOD, argument, option
from precond_cli.cli.reports.report import Report, counted, number, progress, warn, wrote
from precond_cli.errors import InputError

if TYPE_CHECKING:
    from precond_cli.jobs.sweep import Effect, Swept

EXAMPLE = "precond sweep R.npy --alpha 0.001,0.1,4 --plot sweep.png"
MOST_VALUES = 1000
TABLES_SHOWN = 4


def sweep(
    address: Annotated[str, argument("INPUT", "FILE, FILE:NAME (a name or a glob), or -.")],
    alpha: Annotated[
        str, option("--alpha", group=METHOD, metavar="A,B,...", help="The values of α to try.")
    ] = "0.001,0.01,0.1,1,4,10",
    flatten: shared.Flatten = False,
    batch_size: shared.BatchSize = None,
    mask: shared.Mask = None,
    append_ones: shared.AppendOnes = False,
    transpose: shared.Transpose = False,
    plot: shared.Plot = None,
    force: shared.Force = False,
    device: shared.Device = "auto",
    threads: shared.Threads = None,
    max_memory: shared.MaxMemory = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Show what each α does to λ, the conditioning, β and the direction of P."""
    from precond_cli.cli.plots.figures import check_plot
    from precond_cli.fisher.settings import Settings
    from precond_cli.formats.inputs import files_named
    from precond_cli.jobs.runner.engine import Engine
    from precond_cli.jobs.runner.plan import Resources, parse_size
    from precond_cli.jobs.sweep import sweep_file

    shared.require_one_stdin(address, mask)
    alphas = _parse_alphas(alpha)
    reading = Settings(
        flatten=flatten,
        batch_size=batch_size,
        mask=mask,
        append_ones=append_ones,
        transpose=transpose,
    )
    check_plot(plot, force=force, inputs=files_named(address, mask))
    engine = Engine(Resources(device, threads, parse_size(max_memory)), warn)
    out, kept = Report(as_json=as_json, quiet=quiet), []
    with progress("Sweeping", quiet=quiet):
        for swept in sweep_file(address, alphas, reading, engine):
            out.record(*([_record(swept)] if out.wants_json else []))
            kept += [swept] if plot or out.wants_text else []
    _print_tables(kept, out)
    if plot:
        from precond_cli.cli.plots.sweep import draw_sweep

        draw_sweep(kept, plot, force=force)
        out.line(wrote([plot]), style="green")


def _parse_alphas(text: str) -> list[float]:
    from precond_cli.fisher.settings import require_positive

    try:
        alphas = [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"--alpha must be numbers like 0.001,0.1,4, not {text!r}") from None
    if len(alphas) > MOST_VALUES:
        raise InputError(f"--alpha takes at most {MOST_VALUES} values")
    for alpha in alphas:
        require_positive("--alpha", alpha)
    return alphas


def _record(swept: "Swept") -> dict[str, Any]:
    from precond_cli.cli.reports import describe

    effects = [
        {
            "alpha": effect.alpha,
            "lambda": effect.lam,
            "condition": effect.condition,
            "effective_rank": effect.effective_rank,
            "beta": describe.spread(effect.beta),
            "angle": effect.angle,
        }
        for effect in swept.effects
    ]
    [identity] = describe.identities(swept.batching, swept.ordinal, 1)
    return identity | {"rows": swept.rows, "cols": swept.batching.cols, "sweep": effects}


def _print_tables(kept: list["Swept"], out: Report) -> None:
    """A table per array, or one for all if there are many. A cell spans the matrices' values."""
    from precond_cli.cli.reports import describe

    arrays: dict[str, list[Swept]] = {}
    for swept in kept:
        arrays.setdefault(f"{swept.batching.label}: {describe.reading(swept.batching)}", []).append(
            swept
        )
    if len(arrays) > TABLES_SHOWN:
        arrays = {
            f"{counted(len(arrays), 'array')}, {counted(len(kept), 'matrix', 'matrices')}": kept
        }
    for title, matrices in arrays.items():
        out.line(title, style="bold")
        by_alpha = zip(*(swept.effects for swept in matrices), strict=True)
        headers = ["α", "λ", "condition", "effective rank", "β", "angle to R"]
        out.table(headers, [_row(effects) for effects in by_alpha])


def _row(effects: tuple["Effect", ...]) -> list[str]:
    from precond_cli.cli.reports.describe import span

    values = [
        [effect.lam for effect in effects],
        [effect.condition for effect in effects],
        [effect.effective_rank for effect in effects],
        [beta for effect in effects for beta in effect.beta],
        [effect.angle for effect in effects],
    ]
    *cells, angle = (span(min(column), max(column)) for column in values)
    return [number(effects[0].alpha), *cells, f"{angle}°"]
