"""The report of `precond update`."""

from precond_cli.cli.reports import describe
from precond_cli.cli.reports.report import Report, counted, number
from precond_cli.cli.reports.reporter import Reporter
from precond_cli.jobs.runner.operation import Done
from precond_cli.jobs.update import Figures, Update


class UpdateReporter(Reporter[Figures]):
    activity = "Updating"

    def __init__(self, out: Report, update: Update) -> None:
        super().__init__(out)
        self._update = update
        self._layers: list[tuple[Done[Figures], describe.Ranges]] = []

    def add(self, done: Done[Figures]) -> None:
        update, (X, G) = self._update, done.batchings
        if self.out.wants_text:
            if done.first == 0:
                self._layers.append((done, describe.Ranges()))
            self._layers[-1][1].add(done.figures)
        if not self.out.wants_json:
            return
        common = {
            "gradients": G.label,
            "shape": [G.cols, X.cols],
            "alpha": update.method.alpha,
            "lr": update.lr,
            "max_change": update.max_change,
            "device": done.device,
        }
        self.out.records(
            identity
            | common
            | {name: describe.finite(values[i]) for name, values in done.figures.items()}
            | {"warnings": warnings}
            for i, (identity, warnings) in enumerate(describe.identities(done))
        )

    def summarise(self) -> None:
        if len(self._layers) == 1:
            self._print_card(*self._layers[0])
        elif self._layers:
            method = describe.method(self._update.method)
            self.out.line(f"{counted(len(self._layers), 'layer')}, {method}", style="bold")
            names = "input_lambda", "gradient_lambda", "change", "factor", "angle"
            rows = [
                [done.batching.label, _size(done), *map(ranges.span, names)]
                for done, ranges in self._layers
            ]
            headers = ["inputs", "Δ", "λ of inputs", "λ of gradients", "change", "factor", "angle"]
            self.out.table(headers, rows)

    def _print_card(self, done: Done[Figures], ranges: describe.Ranges) -> None:
        update, (X, G), span = self._update, done.batchings, ranges.span
        limit = f"--max-change {number(update.max_change)}" if update.max_change else "no limit"
        angle = f"{span('angle')}°" if span("angle") else "undefined: a gradient is zero"
        title = f"{counted(X.count, 'update')} of {_size(done)}, the bias last"
        self.out.line(title, style="bold")
        self.out.fields(
            [
                ("inputs", f"{X.label}: {describe.reading(X)}"),
                ("gradients", f"{G.label}: {describe.reading(G)}"),
                ("device", done.device),
                ("λ of inputs", f"{span('input_lambda')} ({describe.method(update.method)})"),
                ("λ of gradients", span("gradient_lambda")),
                ("lr·Σ‖a‖‖b‖", span("change")),
                ("limit's factor", f"{span('factor')} ({limit})"),
                ("angle to plain gradient", angle),
            ]
        )


def _size(done: Done[Figures]) -> str:
    X, G = done.batchings
    return f"{G.cols}×{X.cols}"
