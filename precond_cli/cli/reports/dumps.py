"""The report of `precond hessian --matrix`."""

from collections import Counter

from precond_cli.cli.reports import describe
from precond_cli.cli.reports.hessian import eigenvalues_text, ratio, show_point, signs, tally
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
        self._kinds_in_array: Counter[tuple[Kind, int]] = Counter()

    def begin_array(self, first: Done[list[Point]]) -> None:
        batching = first.batching
        what = counted(batching.count, "Hessian") if batching.index_shape else "a Hessian"
        size = f"{batching.cols:,} × {batching.cols:,}"
        title = f"{batching.label}: {what} of {size}, {batching.stored_type}, {first.device}"
        if batching.left_out:
            title += f" (without {batching.left_out})"
        self.out.line(title, "bold")
        self._kinds_in_array.clear()
        self._doubt = ""

    def add_block(self, done: Done[list[Point]]) -> None:
        points = done.figures
        room = POINTS_PLOTTED - len(self.first_points)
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
        batching, points = done.batching, done.figures
        if not batching.index_shape:
            show_point(self.out, points[0])
            return
        self._kinds_in_array.update((point.kind, 0) for point in points)
        for index, point in zip(batching.indices(done.first, done.count), points, strict=True):
            figures = ratio(point), signs(point), f"{point.too_small:,}", eigenvalues_text(point, 4)
            self._lines.append([",".join(map(str, index)), point.kind.value, *figures])
            if point.kind is Kind.UNDECIDED and not self._doubt:
                self._doubt = f"At [{self._lines[-1][0]}], the first undecided: {point.reason}."
        if done.is_last or len(self._lines) >= _LINES_AT_ONCE:
            headers = ["index", "kind", "min ratio", "+ / 0 / -", "too small", "eigenvalues"]
            self.out.table(headers, self._lines)
            self._lines.clear()

    def end_array(self, last: Done[list[Point]]) -> None:
        if not (self.out.wants_text and last.batching.index_shape):
            return
        self.out.line(f"Found {tally(self._kinds_in_array)}.")
        if self._doubt:
            self.out.line(self._doubt)
        if last.figures[0].gradient is None:
            self.out.line("The gradients were assumed zero; check them with --gradient.")

    def summarise(self) -> None:
        """Nothing: each array is summarised as it ends."""
