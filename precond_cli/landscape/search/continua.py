"""Sorting hits by the branch of a continuum that they lie on, so that each is reported once."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from precond_cli.landscape.arithmetic.budget import Budget
from precond_cli.landscape.arithmetic.floats import FloatArray, Mask
from precond_cli.landscape.losses.loss import Loss
from precond_cli.landscape.roots.newton import CLOSE, NUDGE, Newton, local_dimensions

_WAYPOINTS = 10
_TRIES = 4  # Neighbours that a branch tries in each round of joining.
_MAX_FRUITLESS_ROUNDS = 2
_MAX_DOTS = 8000


class HitGroup(NamedTuple):
    """Hits that look alike and lie on one connected set."""

    branch: int
    hits: FloatArray  # The one with the roundest coordinates first.
    dimension: int  # As floats see it.


class _Likeness(NamedTuple):
    branch: int
    dimension: int
    rises: bool  # Whether the loss is higher somewhere close by.
    falls: bool


def spread_out(hits: FloatArray, units: FloatArray, most: int) -> FloatArray:
    """Some of the hits, each the farthest from those before, so that rare branches keep theirs."""
    if len(hits) <= most:
        return hits
    scaled = hits / units
    most_central = int(abs(scaled).max(axis=1).argmin())
    plainest = sorted(range(len(hits)), key=lambda i: _plainness(hits[i]))[: most // 8]
    favourites = [most_central, *plainest]  # These are taken first, however close they are.
    chosen = []
    to_chosen = np.full(len(hits), np.inf)  # Each hit's distance from the nearest chosen one.
    for turn in range(most):
        index = favourites[turn] if turn < len(favourites) else int(to_chosen.argmax())
        chosen.append(index)
        to_chosen = np.minimum(to_chosen, np.linalg.norm(scaled - scaled[index], axis=1))
    return hits[list(dict.fromkeys(chosen))]


def groups(loss: Loss, newton: Newton, hits: FloatArray) -> list[HitGroup]:
    """Isolated hits one by one, and the others by branch and likeness.

    The budget may not cover them all, so the lowest comes first, and then the commonest.
    """
    n = len(loss.variables)
    unknowns = hits.shape[1]
    random_axes = np.linalg.qr(np.random.default_rng(0).normal(size=(unknowns, unknowns))).Q
    dimensions = local_dimensions(newton, hits, random_axes, variables=n)

    values = loss.values(hits[:, :n])
    changes = _values_nearby(loss, hits[:, :n], newton.units[:n]) - values[:, None]
    noise = 1e-14 * abs(values) + 1e-3 * abs(changes).max(axis=1)
    rises = changes.max(axis=1) > noise
    falls = changes.min(axis=1) < -noise

    # For each pair of hits: whether they could lie on one branch.
    same_level = abs(values[:, None] - values) <= noise[:, None] + noise
    fewer = np.minimum.outer(dimensions, dimensions)
    more = np.maximum.outer(dimensions, dimensions)
    # Where branches meet, nudges slide back and the hit looks isolated. It still links them.
    possible = same_level & (more > 0) & ((fewer == more) | (fewer == 0))
    branches = _join(loss, newton, hits, possible, noise)

    members: dict[_Likeness, list[int]] = defaultdict(list)
    for i in sorted(range(len(hits)), key=lambda i: _plainness(hits[i, :n])):
        members[_Likeness(int(branches[i]), int(dimensions[i]), rises[i], falls[i])].append(i)
    ordered = sorted(members, key=lambda likeness: -len(members[likeness]))
    is_lowest = same_level[values.argmin()]
    for position, likeness in enumerate(ordered):
        if is_lowest[members[likeness][0]]:
            ordered.insert(0, ordered.pop(position))
            break
    return [HitGroup(each.branch, hits[members[each]], each.dimension) for each in ordered]


def _values_nearby(loss: Loss, points: FloatArray, units: FloatArray) -> FloatArray:
    """The loss a nudge away from each point, in random directions: (points, directions)."""
    count, n = points.shape
    offsets = np.random.default_rng(0).normal(size=(8 + 2 * n, n)) * NUDGE * units / np.sqrt(n)
    around = points[:, None] + np.concatenate([offsets, -offsets])
    values = loss.values(around.reshape(-1, n)).reshape(count, -1)
    return np.where(np.isfinite(values), values, loss.values(points)[:, None])


def _plainness(point: FloatArray) -> tuple[float, ...]:
    """A sort key that puts (1, 1) before (2, 0.5) and (1.07, 0.93)."""
    # The decimals that the coordinates need, counting at most three for each.
    decimals = sum(int((abs(point - point.round(places)) > 1e-9).sum()) for places in range(3))
    size = float(np.linalg.norm(point))
    is_near_origin = size < 0.3  # Such points are often special, so they come last.
    return (is_near_origin, decimals, round(size, 6), *-point)


def _join(
    loss: Loss, newton: Newton, hits: FloatArray, possible: Mask, noise: FloatArray
) -> NDArray[np.intp]:
    """Label connected sets: in rounds, each set tries to walk to its nearest outsiders."""
    scaled = hits / newton.units
    # Infinite for the pairs that need no trying, or no more.
    distances = np.where(possible, np.linalg.norm(scaled[:, None] - scaled, axis=2), np.inf)
    labels = np.arange(len(hits))
    fruitless = 0
    while fruitless < _MAX_FRUITLESS_ROUNDS:
        distances[labels[:, None] == labels] = np.inf
        pairs = _nearest_outsiders(labels, distances)
        if not pairs:
            break
        first, second = np.array(pairs).T
        distances[first, second] = distances[second, first] = np.inf
        joined = _walkable(loss, newton, hits[first], hits[second], noise[first] + noise[second])
        for i, j in zip(first[joined], second[joined], strict=True):
            labels[labels == labels[j]] = labels[i]
        fruitless = 0 if joined.any() else fruitless + 1
    return labels


def _nearest_outsiders(labels: NDArray[np.intp], distances: FloatArray) -> list[tuple[int, int]]:
    """For each set, the few closest pairs of a member and a hit outside."""
    pairs = set()
    for label in set(labels.tolist()):
        members = np.flatnonzero(labels == label)
        nearest = distances[members].min(axis=1)
        for i in members[np.argsort(nearest, kind="stable")[:_TRIES]]:
            j = distances[i].argmin()
            if np.isfinite(distances[i, j]):
                pairs.add((min(i, j), max(i, j)))
    return sorted(pairs)


def _walkable(
    loss: Loss, newton: Newton, starts: FloatArray, ends: FloatArray, noise: FloatArray
) -> Mask:
    """Whether the straight way between two roots, pulled onto the roots, is level and has no jump.

    The way's widest gap is walked again. It breaks into small steps, unless it is a jump.
    """
    count, unknowns = starts.shape
    walkable = np.ones(count, dtype=bool)
    pairs = np.arange(count)
    fractions = np.linspace(0, 1, _WAYPOINTS)[:, None]
    for _ in range(2):
        straight = starts[:, None] + fractions * (ends - starts)[:, None]
        landing = newton.solve(straight.reshape(-1, unknowns), reach=0.3, iterations=25)
        way = landing.points.reshape(count, _WAYPOINTS, unknowns)
        gaps = np.linalg.norm(np.diff(way / newton.units, axis=1), axis=2)
        heights = loss.values(landing.points[:, : len(loss.variables)]).reshape(count, _WAYPOINTS)
        has_no_jump = gaps.max(axis=1) <= 0.4 * gaps.sum(axis=1) + 10 * CLOSE
        is_on_roots = landing.close.reshape(count, _WAYPOINTS).all(axis=1)
        is_level = np.ptp(heights, axis=1) <= 10 * noise
        walkable &= has_no_jump & is_on_roots & is_level
        widest = gaps.argmax(axis=1)
        starts = way[pairs, widest]
        ends = way[pairs, widest + 1]
    return walkable


def trace(loss: Loss, view: FloatArray) -> FloatArray:
    """Critical points of a loss of two variables, densely enough to draw its continua."""
    low, high = view.T
    iterations = 20
    newton = Newton(loss.stationary, np.ptp(view, axis=1) / 10, Budget(seconds=1))
    count = min(_MAX_DOTS, newton.affordable(iterations, share=1))
    starts = np.random.default_rng(0).uniform(low, high, size=(count, 2))
    landing = newton.solve(starts, reach=0.3, iterations=iterations)
    return landing.points[landing.close]
