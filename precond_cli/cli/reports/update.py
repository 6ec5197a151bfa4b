"""The report of `precond update`."""

from precond_cli.cli.reports import describe
from precond_cli.cli.reports.listing import Line, Listing
from precond_cli.cli.reports.report import Report, counted, number
from precond_cli.cli.reports.reporter import Reporter
from precond_cli.jobs.runner.operation import Done
from precond_cli.jobs.update import LayerFigures, UpdateLayers, delta_shape

_FIGURES = {"input_lambda": "λ of inputs", "gradient_lambda": "λ of gradients"}
_FIGURES |= {name: name for name in ("change", "factor", "angle")}


class UpdateReporter(Reporter[LayerFigures]):
    activity = "Updating"
    sort_keys = ("angle", "lambda")

    def __init__(self, out: Report, listing: Listing, update: UpdateLayers) -> None:
        super().__init__(out, listing)
        self._update = update
        self._latest: Done[LayerFigures] | None = None
        self.table.headers = ["Δ", *_FIGURES.values()]

    def add_block(self, done: Done[LayerFigures]) -> None:
        if self.out.wants_json:
            self._add_records(done)
        if self.table.wants_lines:
            self.in_array.add(done.figures)

    def end_array(self, last: Done[LayerFigures]) -> None:
        if not self.table.wants_lines:
            return
        self._latest = last
        X, G = last.batchings
        ranges = self.in_array
        outputs, inputs_and_bias = delta_shape(X, G)
        cells = [_size(last), *map(ranges.span, _FIGURES)]
        columns = {"gradients": G.label, "outputs": outputs, "inputs": inputs_and_bias - 1}
        keys = ranges.greatest | {"lambda": ranges["input_lambda"].greatest}
        self.table.add(Line(X.path, X.name, cells, columns | ranges.columns(*_FIGURES), keys))

    def _add_records(self, done: Done[LayerFigures]) -> None:
        update = self._update
        X, G = done.batchings
        common = {
            "gradients": G.label,
            "shape": delta_shape(X, G),
            "alpha": update.method.alpha,
            "lr": update.lr,
            "max_change": update.max_change,
            "device": done.device,
        }
        self.table.records(
            identity
            | common
            | {name: describe.finite(values[i]) for name, values in done.figures.items()}
            | {"warnings": warnings}
            for i, (identity, warnings) in enumerate(describe.identities(done))
        )

    def summarise(self) -> None:
        if self._latest and self.wants_card:
            self._print_card(self._latest)
        elif self.table.count:
            self.table.title(
                f"{counted(self.table.count, 'layer')}, {describe.method(self._update.method)}"
            )
            self.table.finish(["", *map(self.overall.span, _FIGURES)])

    def _print_card(self, done: Done[LayerFigures]) -> None:
        update, span = self._update, self.overall.span
        X, G = done.batchings
        limit = f"--max-change {number(update.max_change)}" if update.max_change else "no limit"
        angle = f"{span('angle')}°" if span("angle") else "undefined: a gradient is zero"
        title = f"{counted(X.count, 'update')} of {_size(done)}, the bias last"
        self.out.line(title, style="bold")
        self.out.fields(
            [
                ("inputs", f"{X.label}: {describe.read_as(X)}"),
                ("gradients", f"{G.label}: {describe.read_as(G)}"),
                ("device", done.device),
                ("λ of inputs", f"{span('input_lambda')} ({describe.method(update.method)})"),
                ("λ of gradients", span("gradient_lambda")),
                ("lr·Σ‖a‖‖b‖", span("change")),
                ("limit's factor", f"{span('factor')} ({limit})"),
                ("angle to plain gradient", angle),
            ]
        )


def _size(done: Done[LayerFigures]) -> str:
    return describe.shape(delta_shape(*done.batchings))
