"""Equations for the critical points that lie on kinks, where the gradient jumps."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from precond_cli.landscape.arithmetic.floats import Mask
from precond_cli.landscape.arithmetic.graph import Program
from precond_cli.landscape.arithmetic.intervals import Interval, enclose
from precond_cli.landscape.formula.derivatives import Guard
from precond_cli.landscape.formula.factoring import essential
from precond_cli.landscape.losses.equations import Equations
from precond_cli.landscape.losses.formula_loss import FormulaLoss

_MAX_SYSTEMS = 40


def kink_systems(loss: FormulaLoss, boxes: Interval) -> Iterator[tuple[Equations, Mask]]:
    """A system for each set of kinks that meet in some boxes, and which boxes those are."""
    graph = loss.graph
    guards = [g for g in loss.guards if g.kind in ("kink", "root") and not graph.per_row[g.node]]
    program = Program(graph, [guard.node for guard in guards])
    touching = enclose(program, boxes).holds_zero()  # (boxes, guards)
    # Sets of guards, by their indices: those that meet in the most boxes, and then each alone.
    counts = Counter(tuple(np.flatnonzero(row).tolist()) for row in touching if row.any())
    together = [indices for indices, _ in counts.most_common()]
    alone = [(index,) for index in np.flatnonzero(touching.any(axis=0)).tolist()]
    sets = list(dict.fromkeys(together + alone))
    for active in sets[:_MAX_SYSTEMS]:
        system = _on_kinks(loss, [guards[index] for index in active])
        yield system, touching[:, list(active)].all(axis=1)


def _on_kinks(loss: FormulaLoss, active: list[Guard]) -> Equations:
    """The guards vanish, and so does the gradient once each jump is an unknown from 0 to 1.

    At the tip of a root, as of √(x² + y²), the variables under the root are not asked to balance.
    """
    graph = loss.graph
    n = len(loss.variables)
    jumps = [graph.apply("step", guard.node) for guard in active if guard.kind == "kink"]
    variables = [graph.variable(i) for i in range(n)]
    in_place_of_jumps = {jump: graph.variable(n + i) for i, jump in enumerate(jumps)}
    under_roots = set(graph.below(guard.node for guard in active if guard.kind == "root"))
    slopes = [g for g, x in zip(loss.slopes.nodes, variables, strict=True) if x not in under_roots]
    balanced = Program(graph, slopes).run(graph, variables, replaced=in_place_of_jumps)
    nodes = [*(guard.node for guard in active), *balanced]
    return loss.equations(essential(graph, nodes), extra_unknowns=len(jumps))
