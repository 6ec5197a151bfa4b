"""Equations for the kinks at which the slopes on the two sides enclose zero, as in |x| + y²."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from precond_cli.landscape.calculus import Guard
from precond_cli.landscape.equations import Equations
from precond_cli.landscape.factors import essential
from precond_cli.landscape.floats import Mask
from precond_cli.landscape.graph import Program
from precond_cli.landscape.intervals import Interval, enclose
from precond_cli.landscape.loss import FormulaLoss

_MAX_SYSTEMS = 40


def kink_systems(loss: FormulaLoss, boxes: Interval) -> Iterator[tuple[Equations, Mask]]:
    """A system for each set of kinks that meet in some boxes, and which boxes those are."""
    graph = loss.graph
    guards = [g for g in loss.guards if g.kind in ("kink", "root") and not graph.per_row[g.node]]
    touching = enclose(Program(graph, [guard.node for guard in guards]), boxes).holds_zero()
    together = Counter(tuple(np.flatnonzero(row).tolist()) for row in touching if row.any())
    alone = [(index,) for index in np.flatnonzero(touching.any(axis=0)).tolist()]
    for active in list(dict.fromkeys([*dict(together.most_common()), *alone]))[:_MAX_SYSTEMS]:
        system = _on_kinks(loss, [guards[index] for index in active])
        yield system, touching[:, list(active)].all(axis=1)


def _on_kinks(loss: FormulaLoss, active: list[Guard]) -> Equations:
    """The guards vanish, and so does the gradient once each jump is an unknown from 0 to 1.

    At the tip of a root, as of √(x² + y²), the variables under the root are not asked to balance.
    """
    graph, n = loss.graph, len(loss.variables)
    jumps = [graph.apply("step", guard.node) for guard in active if guard.kind == "kink"]
    unknowns = [graph.variable(i) for i in range(n + len(jumps))]
    under_roots = set(graph.below(guard.node for guard in active if guard.kind == "root"))
    slopes = [g for g, x in zip(loss.slopes.nodes, unknowns, strict=False) if x not in under_roots]
    balanced = Program(graph, slopes).run(
        graph, unknowns, dict(zip(jumps, unknowns[n:], strict=True))
    )
    nodes = [*(guard.node for guard in active), *balanced]
    return loss.equations(essential(graph, nodes), extra_unknowns=len(jumps))
