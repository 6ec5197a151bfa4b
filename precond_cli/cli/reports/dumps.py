"""The report of `precond hessian --matrix`."""

from collections import Counter

from precond_cli.cli.reports import describe
from precond_cli.cli.reports.hessian import ratio, show_point, signs, spectrum, tally
from precond_cli.cli.reports.report import Report, counted
from precond_cli.cli.reports.reporter import Reporter
from precond_cli.jobs.hessian import label_of
from precond_cli.jobs.runner.operation import Done
from precond_cli.landscape.point import Kind, Point

POINTS_PLOTTED = 12
_LINES_AT_ONCE = 10_000


class DumpReporter(Reporter[list[Point]]):
    activity = "Classifying"

    def __init__(self, out: Report) -> None:
        super().__init__(out)
        self.kinds: Counter[Kind] = Counter()
        self.first_points: list[tuple[str, Point]] = []
        self._doubt = ""
        self._lines: list[list[str]] = []
        self._in_array: Counter[tuple[Kind, int]] = Counter()

    def add(self, done: Done[list[Point]]) -> None:
        points, room = done.figures, POINTS_PLOTTED - len(self.first_points)
        self.kinds.update(point.kind for point in points)
        for ordinal, point in enumerate(points[:room], done.first):
            self.first_points.append((label_of(done.batching, ordinal), point))
        if self.out.wants_json:
            checks = {"gradient_assumed_zero": points[0].gradient is None, "device": done.device}
            pairs = zip(describe.identities(done), points, strict=True)
            self.out.records(
                source
                | point.as_json()
                | {"distance": point.distance, "too_small": point.too_small}
                | checks
                for (source, _), point in pairs
            )
        if self.out.wants_text:
            self._show(done)

    def _show(self, done: Done[list[Point]]) -> None:
        out, batching, points = self.out, done.batching, done.figures
        if done.first == 0:
            what = counted(batching.count, "Hessian") if batching.index_shape else "a Hessian"
            size = f"{batching.cols:,} × {batching.cols:,}"
            title = f"{batching.label}: {what} of {size}, {batching.stored_type}, {done.device}"
            out.line(title, "bold")
            self._in_array.clear()
            self._doubt = ""
        if not batching.index_shape:
            show_point(out, points[0])
            return
        self._in_array.update((point.kind, 0) for point in points)
        for index, point in zip(batching.indices(done.first, done.count), points, strict=True):
            figures = ratio(point), signs(point), f"{point.too_small:,}", spectrum(point, 4)
            self._lines.append([",".join(map(str, index)), point.kind.value, *figures])
            if point.kind is Kind.UNDECIDED and not self._doubt:
                self._doubt = f"At [{self._lines[-1][0]}], the first undecided: {point.reason}."
        if done.is_last or len(self._lines) >= _LINES_AT_ONCE:
            headers = ["index", "kind", "min ratio", "+ / 0 / -", "too small", "eigenvalues"]
            out.table(headers, self._lines)
            self._lines.clear()
        if done.is_last:
            out.line(f"Found {tally(self._in_array)}.")
            if self._doubt:
                out.line(self._doubt)
            if points[0].gradient is None:
                out.line("The gradients were assumed zero; check them with --gradient.")

    def summarise(self) -> None:
        """Nothing: each array is summarised as it ends."""
