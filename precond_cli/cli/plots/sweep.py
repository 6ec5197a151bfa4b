"""The picture of `precond sweep`."""

import numpy as np

from precond_cli.cli.plots.figures import drawing
from precond_cli.cli.reports.report import counted, printable
from precond_cli.jobs.sweep import Swept

_PANELS = (
    ("condition number", "log"),
    ("effective rank", "linear"),
    ("β, with its range over the rows", "log"),
    ("angle between P and R (degrees)", "linear"),
)


def draw_sweep(matrices: list[Swept], path: str, *, force: bool) -> None:
    """A line for the median matrix, and a band for the range."""
    ordered = [sorted(swept.effects, key=lambda effect: effect.alpha) for swept in matrices]
    alphas = [effect.alpha for effect in ordered[0]]
    spreads = np.array(
        [
            [[[e.condition] * 3, [e.effective_rank] * 3, e.beta, [e.angle] * 3] for e in effects]
            for effects in ordered
        ]
    )
    labels = {swept.batching.label for swept in matrices}
    title = printable(labels.pop()) if len(labels) == 1 else counted(len(labels), "array")
    if len(matrices) > 1:
        title += f": the median and range of {len(matrices):,} matrices"
    with drawing(path, force=force, size=(8, 6)) as figure:
        figure.suptitle(title)
        for k, (axes, (name, scale)) in enumerate(
            zip(figure.subplots(2, 2).flat, _PANELS, strict=True)
        ):
            least, median, greatest = spreads[:, :, k].transpose(2, 0, 1)
            axes.plot(alphas, np.median(median, axis=0), marker="o", markersize=4)
            axes.fill_between(alphas, least.min(axis=0), greatest.max(axis=0), alpha=0.2)
            axes.set(title=name, xlabel="α", xscale="log", yscale=scale)
            axes.grid(alpha=0.3)
