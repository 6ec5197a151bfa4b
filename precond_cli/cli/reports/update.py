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
        self._update, self._ranges = update, describe.Ranges()

    def add(self, done: Done[Figures]) -> None:
        update, (X, G), self._last = self._update, done.batchings, done
        self._ranges.add(done.figures)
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
        update, (X, G), span = self._update, self._last.batchings, self._ranges.span
        limit = f"--max-change {number(update.max_change)}" if update.max_change else "no limit"
        angle = f"{span('angle')}°" if span("angle") else "undefined: a gradient is zero"
        title = f"{counted(X.count, 'update')} of {G.cols}×{X.cols}, the bias last"
        self.out.line(title, style="bold")
        self.out.fields(
            [
                ("inputs", f"{X.label}: {describe.reading(X)}"),
                ("gradients", f"{G.label}: {describe.reading(G)}"),
                ("device", self._last.device),
                ("λ of inputs", f"{span('input_lambda')} ({describe.method(update.method)})"),
                ("λ of gradients", span("gradient_lambda")),
                ("lr·Σ‖a‖‖b‖", span("change")),
                ("limit's factor", f"{span('factor')} ({limit})"),
                ("angle to plain gradient", angle),
            ]
        )
