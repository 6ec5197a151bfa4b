"""Descents in words, tables and JSON."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any

from precond_cli.cli.reports.hessian import show_loss, show_point, vector
from precond_cli.cli.reports.report import Report, counted, number
from precond_cli.jobs.descend import Grid, Hyperparameters, Run, by_setting
from precond_cli.landscape.descent import Stop
from precond_cli.landscape.point import Kind

_IN_WORDS = {
    Stop.SADDLE: "stuck at a saddle",
    Stop.MAXIMUM: "stuck at a maximum",
    Stop.SMALL_GRADIENT: "small gradient",
    Stop.OUT_OF_STEPS: "out of steps",
}
_MAX_SHOWN_ESCAPES = 5


def json_of(run: Run) -> dict[str, Any]:
    outcome = run.outcome
    return {
        "loss": run.loss.text,
        "variables": run.loss.variables,
        **run.setting._asdict(),
        "seed": run.seed,
        "start": run.start.tolist(),
        "end": outcome.path.points[-1].tolist(),
        "steps": outcome.steps,
        "epochs": outcome.epochs,
        "updates_per_epoch": outcome.updates_per_epoch,
        "seconds_per_epoch": outcome.seconds_per_epoch,
        "stopped": outcome.stopped.value,
        "reason": outcome.reason,
        "escapes": [
            {"step": step, "kind": point.kind.value, "at": point.at, "value": point.value}
            for step, point in outcome.escapes
        ],
        "sharpness": outcome.sharpness,
        "held_out_loss": run.held_out_loss,
        "final": outcome.final.as_json(),
    }


def _settings(setting: Hyperparameters) -> dict[str, str]:
    return {
        "α": "off" if setting.alpha is None else f"{setting.alpha:.12g}",
        "batch": str(setting.batch_size or "full"),
        "momentum": f"{setting.momentum:.12g}",
        "lr": f"{setting.lr:.12g}",
    }


def differences(settings: Iterable[Hyperparameters]) -> list[dict[str, str]]:
    """For each setting, its parts that the others do not all share."""
    parts = [_settings(setting) for setting in settings]
    varying = [name for name in parts[0] if len({part[name] for part in parts}) > 1]
    return [{name: part[name] for name in varying} for part in parts]


def label(parts: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in parts.items())


def _stop(run: Run) -> str:
    return _IN_WORDS.get(run.outcome.stopped, run.outcome.stopped.value)


def _duration(seconds: float) -> str:
    if seconds < 1e-3:
        amount, unit = seconds * 1e6, "µs"
    elif seconds < 1:
        amount, unit = seconds * 1e3, "ms"
    else:
        amount, unit = seconds, "s"
    rounded = float(number(amount, digits=2))  # Through a float, 1.2e+02 is shown as 120.
    return f"{rounded:g} {unit}"


def show_runs(report: Report, grid: Grid, runs: Sequence[Run]) -> None:
    if not report.wants_text:
        return
    first = runs[0]
    show_loss(report, first.loss, first.loss.notes)
    if first.held_out:
        report.line(f"Held out: {counted(first.held_out.rows, 'row')}")
    if all((run.start == first.start).all() for run in runs):
        report.line(f"Start: {vector(first.start.tolist(), digits=6)}")
    else:
        report.line("Start: random, one for each seed")
    if shared := _shared_settings(runs):
        report.line(f"Settings: {label(shared)}")
    report.line()
    if len(runs) == 1:
        _show_one(report, first)
    else:
        _show_table(report, runs)
    _advise(report, grid, runs)


def _shared_settings(runs: Sequence[Run]) -> dict[str, str]:
    """Those that apply, and are the same for all the runs."""
    first = runs[0]
    unshown = set(differences(by_setting(runs))[0])
    if first.setting.alpha is None:
        unshown.add("α")
    if not first.loss.rows:
        unshown.add("batch")
    return {name: text for name, text in _settings(first.setting).items() if name not in unshown}


def _show_one(report: Report, run: Run) -> None:
    outcome = run.outcome
    for step, point in outcome.escapes[:_MAX_SHOWN_ESCAPES]:
        place = vector(point.at or ())
        report.line(f"Step {step + 1:,} escaped the {point.kind.value} at {place}.")
    hidden = len(outcome.escapes) - _MAX_SHOWN_ESCAPES
    if hidden > 0:
        report.line(f"… and {counted(hidden, 'more escape')}.")
    steps = counted(outcome.steps, "step")
    report.line(f"{_stop(run).capitalize()} after {steps}: {outcome.reason}.", "bold")
    if run.loss.rows and outcome.seconds_per_epoch:
        updates = counted(outcome.updates_per_epoch, "update")
        report.line(f"An epoch is {updates}, and took {_duration(outcome.seconds_per_epoch)}.")
    report.line()
    further_rows = []
    if outcome.sharpness is not None:
        further_rows.append(("sharpness", number(outcome.sharpness)))
    if run.held_out:
        further_rows.append(("held-out loss", _cell(run.held_out_loss, digits=10)))
    show_point(report, outcome.final, further_rows)


def _median_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _cell(value: float | None, digits: int = 3) -> str:
    return "-" if value is None or not math.isfinite(value) else number(value, digits)


def _course(runs: Sequence[Run]) -> dict[str, str]:
    """How one setting's runs went. The figures are medians."""
    outcomes = [run.outcome for run in runs]
    stops = Counter(_stop(run).removeprefix("stuck at a ") for run in runs)
    if len(stops) == 1:
        [stopped] = stops
    else:
        stopped = ", ".join(f"{count} {why}" for why, count in stops.items())
    cells = {"stopped": stopped, "steps": f"{median(outcome.steps for outcome in outcomes):,.0f}"}
    if runs[0].loss.rows:
        pace = _median_of_known(outcome.seconds_per_epoch for outcome in outcomes)
        cells["updates/epoch"] = f"{outcomes[0].updates_per_epoch:,}"
        cells["time/epoch"] = _duration(pace) if pace else "-"
    return cells


def _ending(runs: Sequence[Run]) -> dict[str, str]:
    """Where they ended."""
    ended = [run.outcome for run in runs if not run.has_diverged]
    cells = {"loss": _cell(median(run.score for run in runs), digits=4)}
    if len(runs) > 1:
        cells["worst"] = _cell(max(run.score for run in runs))
    elif len(runs[0].loss.variables) <= 2:
        cells["at"] = vector(ended[0].final.at or ()) if ended else "-"
    if runs[0].held_out:
        cells["held-out"] = _cell(median(map(_held_out_score, runs)), digits=4)
    ratio = _median_of_known(outcome.final.minimum_ratio for outcome in ended)
    cells["ratio"] = _cell(ratio, digits=2)
    cells["sharpness"] = _cell(_median_of_known(outcome.sharpness for outcome in ended))
    return cells


def _held_out_score(run: Run) -> float:
    """A run that diverged counts as the worst."""
    if run.score < math.inf and run.held_out_loss is not None:
        return run.held_out_loss
    return math.inf


def _show_table(report: Report, runs: Sequence[Run]) -> None:
    groups = by_setting(runs)
    labelled = list(zip(differences(groups), groups.values(), strict=True))
    courses = [parts | _course(group) for parts, group in labelled]
    endings = [parts | _ending(group) for parts, group in labelled]
    if runs[0].loss.rows:  # With the epochs' columns, one table is too wide for a terminal.
        tables = [courses, endings]
    else:
        tables = [[course | ending for course, ending in zip(courses, endings, strict=True)]]
    for rows in tables:
        headings = list(rows[0])
        report.table(headings, [list(row.values()) for row in rows])
        report.line()
    repeats = len(runs) // len(groups)
    if repeats > 1:
        report.line(f"Medians of {repeats} seeds. worst: the highest loss among them.", "dim")
    report.line("ratio: the share of positive eigenvalues. sharpness: the largest one.", "dim")


def _advise(report: Report, grid: Grid, runs: Sequence[Run]) -> None:
    stops = {run.outcome.stopped for run in runs}
    if stops & {Stop.SADDLE, Stop.MAXIMUM} and not grid.escape:
        report.line("--escape steps off such a point, and goes on.", "yellow")
    if grid.best:
        report.line(f"Each setting is at the best of {counted(len(grid.rates), 'learning rate')}.")
        if {run.setting.lr for run in runs} & {min(grid.rates), max(grid.rates)}:
            report.line("A best rate is at an end of the list, so try a wider --lr.", "yellow")
    if stops == {Stop.DIVERGED}:
        report.line("Try a smaller --lr, unless the loss has no floor.", "yellow")
    elif len(runs) == 1 and runs[0].outcome.final.kind is Kind.NOT_CRITICAL:
        _advise_on_rate(report, runs[0])


def _advise_on_rate(report: Report, run: Run) -> None:
    """Plain descent with momentum μ can come to rest only if lr < 2(1 + μ)/sharpness."""
    sharpness = run.outcome.sharpness
    if run.setting.alpha is not None or not sharpness:
        return
    limit = 2 * (1 + run.setting.momentum) / sharpness
    if 0 < limit < 1.05 * run.setting.lr:  # Just under the limit is too slow as well.
        report.line(f"At this sharpness, --lr must be under {number(limit, digits=3)}.", "yellow")
