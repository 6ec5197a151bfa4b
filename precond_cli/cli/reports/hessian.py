"""Critical points in words and tables."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from precond_cli.cli.loss_options import listed
from precond_cli.cli.reports.report import Report, counted, number
from precond_cli.landscape.point import KINK, Basis, Kind, Point

if TYPE_CHECKING:
    from precond_cli.landscape.critical_points import CriticalPoints
    from precond_cli.landscape.losses.loss import Loss

_MAX_SHOWN_HESSIAN = 6
_MAX_SHOWN_COORDINATES = 8
_MAX_REMARKS = 12
_MAX_ROWS = 500
_MAX_LOSS_TEXT = 400
_PLURALS = {Kind.MINIMUM: "minima", Kind.MAXIMUM: "maxima", Kind.SADDLE: "saddles"}
_SHAPES = {1: "curve", 2: "surface"}


def vector(values: Sequence[float], digits: int = 4) -> str:
    return f"({listed([number(value, digits) for value in values])})"


def eigenvalues_text(point: Point, most: int = 6) -> str:
    return listed([number(value) for value in point.eigenvalues], most) or "-"


def describe(kind: Kind, continuum: int = 0, *, plural: bool = False) -> str:
    """The kind, with the shape of its continuum: "curve of minima"."""
    several = _PLURALS.get(kind, f"{kind.value} points")
    if continuum:
        shape = _SHAPES.get(continuum, f"{continuum}-D set")
        return f"{shape}s of {several}" if plural else f"{shape} of {several}"
    return several if plural else kind.value


def _place(point: Point, digits: int) -> str:
    """Small coordinates get fewer digits, so that the table fits a terminal."""
    at = point.at or ()
    decades = [math.floor(math.log10(abs(x) or 1)) for x in at]
    top = max((d for d, x in zip(decades, at, strict=True) if x), default=0)
    texts = [number(x, max(2, digits - top + d)) for x, d in zip(at, decades, strict=True)]
    return f"({listed(texts)})"


def _exactly(point: Point, digits: int) -> str:
    """Nothing where the decimals say it all."""
    rounded = [float(number(x, digits)) for x in point.at or ()]
    return f"({listed(point.exact)})" if point.exact and tuple(rounded) != point.at else ""


def ratio(point: Point) -> str:
    return "-" if point.minimum_ratio is None else number(point.minimum_ratio, 3)


def signs(point: Point) -> str:
    positive, negative = point.signs
    return f"{positive} / {point.eigenvalues.count(0)} / {negative}"


def show_loss(report: Report, loss: "Loss", notes: Sequence[str]) -> None:
    text = loss.text if len(loss.text) <= _MAX_LOSS_TEXT else f"{loss.text[:_MAX_LOSS_TEXT]} …"
    count = f" ({len(loss.variables)})" if len(loss.variables) > _MAX_SHOWN_COORDINATES else ""
    report.line(f"Loss: {text}", "bold")
    report.line(f"Variables: {listed(loss.variables)}{count}")
    if loss.rows:
        report.line(f"Data: the mean over {counted(loss.rows, 'row')}")
    for note in notes:
        report.line(f"Note: {note}", "yellow")


def show_result(report: Report, loss: "Loss", result: "CriticalPoints") -> None:
    if not report.wants_text:
        return
    show_loss(report, loss, result.notes)
    if result.box is None:
        report.line()
        show_point(report, result.points[0])
        return
    ranges = [f"[{number(low, 6)}, {number(high, 6)}]" for low, high in result.box]
    named = [f"{name} in {text}" for name, text in zip(loss.variables, ranges, strict=True)]
    alike = len(set(ranges)) == 1 and len(ranges) > 1
    if result.beyond != "none":
        report.line(f"Box: {f'each in {ranges[0]}' if alike else listed(named)}")
    report.line()
    summarised = len(loss.variables) > (4 if loss.rows else _MAX_SHOWN_COORDINATES)
    if result.points:
        if summarised:
            _show_summary(report, result.points)
        else:
            _show_table(report, result)
        report.line()
    _show_conclusion(report, result, summarised=summarised, smooth=not loss.has_edges)


def _show_table(report: Report, result: "CriticalPoints") -> None:
    shown = result.points[:_MAX_ROWS]
    # As few digits as tell the points apart.
    digits = next((d for d in range(4, 17) if len({_place(p, d) for p in shown}) == len(shown)), 4)
    columns = {
        "kind": [describe(point.kind, point.continuum) for point in shown],
        f"({listed(result.variables)})": [_place(point, digits) for point in shown],
        "exactly": [_exactly(point, digits) for point in shown],
        "loss": [number(point.value or 0) for point in shown],
        "eigenvalues": [eigenvalues_text(point) for point in shown],
        "ratio": [ratio(point) for point in shown],
        "escape": [vector(point.escape, 3) if point.escape else "" for point in shown],
    }
    columns = {header: cells for header, cells in columns.items() if any(cells)}
    report.table(list(columns), list(zip(*columns.values(), strict=True)))
    _mention_hidden(report, len(result.points))
    remarks: dict[str, list[str]] = {}
    for point in result.points:
        if point.basis is not Basis.SECOND_ORDER:
            remark = f"{point.reason} ({point.basis.value})"
        elif not point.smooth:
            remark = point.reason
        else:
            continue
        remarks.setdefault(remark, []).append(_place(point, digits))
    report.line()
    report.line("ratio: the minimum ratio, which is the share of positive eigenvalues.", "dim")
    for remark, places in list(remarks.items())[:_MAX_REMARKS]:
        report.line(f"At {listed(places, 4)}: {remark}.")


def _show_summary(report: Report, points: Sequence[Point]) -> None:
    """By loss and minimum ratio. With many variables, the coordinates tell a reader little."""
    rows = Counter((number(p.value or 0, 6), ratio(p), p.kind.value, signs(p)) for p in points)
    headers = ["loss", "min ratio", "kind", "eigenvalues + / 0 / -", "points"]
    has_repeats = len(rows) < len(points)
    width = len(headers) if has_repeats else len(headers) - 1
    cells = [[*row, f"{count:,}"][:width] for row, count in rows.items()]
    report.table(headers[:width], cells[:_MAX_ROWS])
    _mention_hidden(report, len(rows))


def _mention_hidden(report: Report, rows: int) -> None:
    if rows > _MAX_ROWS:
        report.line(f"  … and {rows - _MAX_ROWS:,} more rows, with higher losses; --json has all")


def tally(counts: Counter[tuple[Kind, int]]) -> str:
    """By kind, and by the dimension of the continuum."""
    return ", ".join(f"{n:,} {describe(*what, plural=n > 1)}" for what, n in counts.items())


def _show_conclusion(
    report: Report, result: "CriticalPoints", *, summarised: bool, smooth: bool
) -> None:
    if not result.points:
        report.line(f"No critical points{'' if result.complete else ' were found'}.", "bold")
    else:
        counts = Counter((p.kind, 0 if summarised else p.continuum) for p in result.points)
        report.line(f"Found {tally(counts)}.", "bold")
        if summarised:
            report.line("--json has their coordinates.")
        elif any(point.continuum for point in result.points):
            report.line("A continuum is shown by one point of each branch.")
    others = "others" if result.points else "critical point"
    where = "" if smooth else " where the loss is smooth"
    if result.beyond == "none":
        verb = "are" if result.points else "is"
        report.line(f"Proven complete: there {verb} no {others}{where or ' anywhere'}.", "green")
    elif result.beyond == "more":
        report.line("They go on beyond the box; --box sets the range to list.", "yellow")
    elif result.complete:
        report.line(f"Proven complete: the box holds no {others}{where}.", "green")
    else:
        report.line(
            f"Search only: the box may hold {'others' if result.points else 'some'}.", "yellow"
        )
    if result.beyond == "unknown":
        advice = "there may be points beyond it; --box sets the range"
        report.line(f"The search stopped at this box, and {advice}.", "yellow")
    if not result.points and result.beyond is None:
        report.line("--box sets a wider range to search.", "dim")


def show_point(report: Report, point: Point, curvature: Sequence[tuple[str, str]] = ()) -> None:
    """Everything about one point, a field to a line. `curvature` follows the eigenvalues."""
    fields = []
    if point.at is not None:
        fields.append(("point", vector(point.at, 10)))
    if exactly := _exactly(point, 10):
        fields.append(("exactly", exactly))
    if point.value is not None:
        fields.append(("loss", number(point.value, 10)))
    if point.gradient is not None:
        length = f", of length {number(point.gradient_norm or 0)}" if point.gradient_norm else ""
        fields.append(("gradient", vector(point.gradient) + length))
    elif point.at is None:
        fields.append(("gradient", "assumed zero; check it with --gradient"))
    if point.distance:
        fields.append(("distance", f"{number(point.distance, 2)} by Newton's step"))
    if point.hessian is not None and len(point.hessian) <= _MAX_SHOWN_HESSIAN:
        cells = [[number(entry) for entry in row] for row in point.hessian]
        width = max(len(cell) for row in cells for cell in row)
        lines = ["[" + "  ".join(cell.rjust(width) for cell in row) + "]" for row in cells]
        fields += [("" if i else "Hessian", line) for i, line in enumerate(lines)]
    if point.eigenvalues:
        fields.append(("eigenvalues", eigenvalues_text(point, 10)))
        doubt = f"; {point.too_small:,} too small to decide anything" if point.too_small else ""
        fields.append(("minimum ratio", f"{ratio(point)} (+ / 0 / -: {signs(point)}){doubt}"))
    fields += curvature
    notes = ["degenerate"] if point.degenerate and point.kind is not Kind.NOT_CRITICAL else []
    notes += [f"on a continuum of dimension {point.continuum}"] if point.continuum else []
    fields.append(("verdict", ", ".join([point.kind.value, *notes])))
    tested = point.kind is not Kind.NOT_CRITICAL and point.reason != KINK.reason
    fields.append(("because", point.reason + (f" ({point.basis.value})" if tested else "")))
    if way := point.way_out:
        check = ""
        if way.step and way.drop:
            check = f": a step of {number(way.step)} lowers the loss by {number(way.drop)}"
        fields.append(("escape", vector(way.direction) + check))
    if point.nearby:
        place = vector(point.nearby.at or (), 15)
        fields.append(("next to it", f"{point.nearby.kind.value} at {place}"))
    report.fields(fields)
