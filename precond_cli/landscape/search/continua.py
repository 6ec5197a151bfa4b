"""Sets of critical points: the branches of a continuum, each reported once, and kinks."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.landscape.arithmetic.floats import Array, Mask
from precond_cli.landscape.arithmetic.intervals import Interval, enclose
from precond_cli.landscape.budget import Budget
from precond_cli.landscape.formula.derivatives import Guard
from precond_cli.landscape.formula.graph import Program
from precond_cli.landscape.formula.simplify import essential
from precond_cli.landscape.losses.loss import Equations, FormulaLoss, Loss
from precond_cli.landscape.search.newton import CLOSE, Newton

_NUDGE = 1e-2
_WAYPOINTS = 10
_TRIES = 4  # Neighbours that a branch tries in each round of joining.


class Group(NamedTuple):
    """Hits that look alike and lie on one connected set."""

    branch: int
    hits: Array  # The one with the roundest coordinates first.
    dimension: int  # As floats see it.


def local_dimensions(
    newton: Newton,
    hits: Array,
    directions: Array,
    variables: int,
    tolerance: float = CLOSE,
    iterations: int = 30,
) -> NDArray[np.intp]:
    """In how many of the orthonormal `directions` a nudge survives the way back to a root."""
    starts = hits[:, None] + _NUDGE * directions * newton.units
    landing = newton.solve(
        starts.reshape(-1, hits.shape[1]), reach=10 * _NUDGE, iterations=iterations
    )
    moves = (landing.points.reshape(starts.shape) - hits[:, None]) / (_NUDGE * newton.units)
    landed = landing.distance.reshape(len(hits), -1, 1) < tolerance
    spread = np.linalg.svd(np.where(landed, moves, 0)[:, :, :variables], compute_uv=False)
    dimensions: NDArray[np.intp] = (spread > 0.5).sum(axis=1)
    return dimensions


def spread_out(hits: Array, units: Array, most: int) -> Array:
    """Some of the hits, each the farthest from those before, so that rare branches keep theirs."""
    if len(hits) <= most:
        return hits
    scaled, nearest = hits / units, np.full(len(hits), np.inf)
    plain = sorted(range(len(hits)), key=lambda i: _plainness(hits[i]))
    favourites = [int(abs(scaled).max(axis=1).argmin()), *plain[: most // 8]]
    chosen: list[int] = []
    for turn in range(most):
        chosen.append(favourites[turn] if turn < len(favourites) else int(nearest.argmax()))
        nearest = np.minimum(nearest, np.linalg.norm(scaled - scaled[chosen[-1]], axis=1))
    return hits[list(dict.fromkeys(chosen))]


def groups(loss: Loss, newton: Newton, hits: Array) -> Iterator[Group]:
    """Isolated hits one by one, and the others by branch and likeness.

    The budget may not cover them all, so the lowest comes first, and then the commonest.
    """
    n = len(loss.variables)
    frame = np.linalg.qr(np.random.default_rng(0).normal(size=(hits.shape[1],) * 2))[0]
    dimensions = local_dimensions(newton, hits, frame, n)
    values = loss.values(hits[:, :n])
    changes = _values_nearby(loss, hits[:, :n], newton.units[:n]) - values[:, None]
    noise = 1e-14 * abs(values) + 1e-3 * abs(changes).max(axis=1)
    rises, falls = changes.max(axis=1) > noise, changes.min(axis=1) < -noise
    level = abs(values[:, None] - values) <= noise[:, None] + noise
    # Where branches meet, nudges slide back and the hit looks isolated. It still links them.
    fewer, more = np.minimum.outer(dimensions, dimensions), np.maximum.outer(dimensions, dimensions)
    possible = level & (more > 0) & ((fewer == more) | (fewer == 0))
    branches = _join(loss, newton, hits, possible, noise)
    alike = defaultdict(list)
    for i in sorted(range(len(hits)), key=lambda i: _plainness(hits[i, :n])):
        alike[int(branches[i]), int(dimensions[i]), rises[i], falls[i]].append(i)
    ordered = sorted(alike.items(), key=lambda item: -len(item[1]))
    lowest = next((i for i, (_, m) in enumerate(ordered) if level[values.argmin(), m[0]]), 0)
    ordered.insert(0, ordered.pop(lowest))
    for (branch, dimension, *_), members in ordered:
        yield Group(branch, hits[members], dimension)


def _values_nearby(loss: Loss, points: Array, units: Array) -> Array:
    count, n = points.shape
    offsets = np.random.default_rng(0).normal(size=(8 + 2 * n, n)) * _NUDGE * units / np.sqrt(n)
    around = points[:, None] + np.concatenate([offsets, -offsets])
    values = loss.values(around.reshape(-1, n)).reshape(count, -1)
    return np.where(np.isfinite(values), values, loss.values(points)[:, None])


def _plainness(point: Array) -> tuple[float, ...]:
    """Sorts (1, 1) before (2, 0.5) and (1.07, 0.93). Near the origin, points are often special."""
    digits = sum(int((abs(point - point.round(places)) > 1e-9).sum()) for places in range(3))
    size = float(np.linalg.norm(point))
    return (size < 0.3, digits, round(size, 6), *-point)


def _join(loss: Loss, newton: Newton, hits: Array, possible: Mask, noise: Array) -> Array:
    """Label connected sets: in rounds, each set tries to walk to its nearest outsiders."""
    scaled = hits / newton.units
    distances = np.where(possible, np.linalg.norm(scaled[:, None] - scaled, axis=2), np.inf)
    labels = np.arange(len(hits))
    fruitless = 0
    while fruitless < 2:
        distances[labels[:, None] == labels] = np.inf
        pairs = set()
        for label in set(labels.tolist()):
            members = np.flatnonzero(labels == label)
            nearest = distances[members].min(axis=1)
            for i in members[np.argsort(nearest, kind="stable")[:_TRIES]]:
                if np.isfinite(distances[i, j := distances[i].argmin()]):
                    pairs.add((min(i, j), max(i, j)))
        if not pairs:
            break
        first, second = np.array(sorted(pairs)).T
        distances[first, second] = distances[second, first] = np.inf
        joined = _walkable(loss, newton, hits[first], hits[second], noise[first] + noise[second])
        for i, j in zip(first[joined], second[joined], strict=True):
            labels[labels == labels[j]] = labels[i]
        fruitless = 0 if joined.any() else fruitless + 1
    return labels.astype(float)


def _walkable(loss: Loss, newton: Newton, starts: Array, ends: Array, noise: Array) -> Mask:
    """Whether the straight way between two roots, pulled onto the roots, is level and has no jump.

    The way's widest gap is walked again. It breaks into small steps, unless it is a jump.
    """
    walkable, pairs = np.ones(len(starts), dtype=bool), np.arange(len(starts))
    for _ in range(2):
        way = starts[:, None] + np.linspace(0, 1, _WAYPOINTS)[:, None] * (ends - starts)[:, None]
        landing = newton.solve(way.reshape(-1, way.shape[2]), reach=0.3, iterations=25)
        way = landing.points.reshape(way.shape)
        gaps = np.linalg.norm(np.diff(way / newton.units, axis=1), axis=2)
        walkable &= gaps.max(axis=1) <= 0.4 * gaps.sum(axis=1) + 10 * CLOSE
        walkable &= landing.close.reshape(way.shape[:2]).all(axis=1)
        heights = loss.values(landing.points[:, : len(loss.variables)]).reshape(way.shape[:2])
        walkable &= np.ptp(heights, axis=1) <= 10 * noise
        starts, ends = way[pairs, gaps.argmax(axis=1)], way[pairs, gaps.argmax(axis=1) + 1]
    return walkable


def trace(loss: Loss, view: Array) -> Array:
    """Critical points of a loss of two variables, densely enough to draw its continua."""
    newton = Newton(loss.stationary, np.ptp(view, axis=1) / 10, Budget(1))
    count = min(8000, newton.affordable(20, share=1))
    starts = np.random.default_rng(0).uniform(view[:, 0], view[:, 1], size=(count, 2))
    landing = newton.solve(starts, reach=0.3, iterations=20)
    return landing.points[landing.close]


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
