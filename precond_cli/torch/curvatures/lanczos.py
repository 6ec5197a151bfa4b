"""The ends of a symmetric operator's spectrum, and the shape of the rest, from its products.

Lanczos builds an orthonormal basis V of v, Hv, H²v, …, in which H is the small matrix T = VHVᵀ.
An eigenpair (θ, s) of T gives the Ritz pair (θ, sV). It is a true curvature whatever else holds,
and some eigenvalue of H lies within its residual, the length of H·sV − θ·sV.

`torch.lobpcg` needs the matrix itself, and SciPy's `eigsh` cannot keep its vectors on a GPU.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from precond_cli.errors import NumericalError
from precond_cli.landscape.arithmetic.floats import FloatArray

Product = Callable[[Tensor], Tensor]

TOLERANCE = 1e-3  # Of a residual, as a share of its eigenvalue.
MOST_PRODUCTS = 300  # For one run. Runs that look for repeated eigenvalues share as many again.
DENSITY_STEPS = 100
_BLURRED = 0.01  # A value is marked if the products' asymmetry is over this share of it.
_LEAST_CHECK = 3  # Steps.
_BASIS_BYTES = 1 << 30
_LEAST_ROOM, _MOST_ROOM = 8, 60  # In the basis, beyond the vectors that are wanted.
_COLUMNS_AT_ONCE = 1 << 18
LARGEST, SMALLEST = 1, -1


class Pair(NamedTuple):
    value: float
    is_converged: bool
    vector: Tensor


class Operator(NamedTuple):
    product: Product
    random_vector: Callable[[], Tensor]  # A new one, of normal numbers.
    size: int
    noise: float  # Of a product, as a share of the largest eigenvalue.


class Ends(NamedTuple):
    pairs: dict[int, list[Pair]]  # For each side, the most extreme first.
    skew: float  # What the products showed of asymmetry, as a share of the largest eigenvalue.


def ends_of(operator: Operator, count: int, sides: Sequence[int]) -> Ends:
    """`count` pairs for each side.

    One run sees a repeated eigenvalue only once. So further runs start afresh, at right angles to
    what has converged, until one finds nothing that belongs in the lists.
    """
    first = _Run(operator, count, dict.fromkeys(sides, -math.inf), known=[])
    ends = first.run(least_steps=count * len(sides), most_steps=MOST_PRODUCTS)
    # What stood out at once the first time will do so again.
    least_steps = max(_LEAST_CHECK, first.steps // 4)
    left = MOST_PRODUCTS
    while True:
        bars = _bars(ends, count, floor=operator.noise * first.top)
        if not bars:
            break
        known = [pair.vector for pairs in ends.values() for pair in pairs if pair.is_converged]
        run = _Run(operator, count, bars, known, first.top)
        missed = run.run(least_steps=least_steps, most_steps=max(left, count))
        left -= run.steps
        for side, pairs in missed.items():
            ends[side] = _in_order([*ends[side], *pairs], side)[:count]
            if pairs and left <= 0:  # There may be yet more.
                ends[side][1:] = [pair._replace(is_converged=False) for pair in ends[side][1:]]
        if not any(missed.values()):
            break
    if first.asymmetry > operator.noise * first.top:  # The products are rougher than usual.
        for pairs in ends.values():
            for rank, pair in enumerate(pairs):
                if first.asymmetry > _BLURRED * abs(pair.value):
                    pairs[rank] = pair._replace(is_converged=False)
    return Ends(ends, skew=first.asymmetry / (first.top or 1))


def _bars(ends: dict[int, list[Pair]], count: int, floor: float) -> dict[int, float]:
    """For each side where a missed value would matter: what side·θ it would have to exceed."""
    bars = {}
    for side, pairs in ends.items():
        converged = [pair.value for pair in pairs if pair.is_converged]
        if len(pairs) < count:
            bars[side] = -math.inf
        elif len(converged) > 1:
            last = converged[-1]
            bars[side] = side * last + 2 * max(TOLERANCE * abs(last), floor)
    return bars


def _in_order(pairs: list[Pair], side: int) -> list[Pair]:
    """A value's rank is only as sure as those before it."""
    ordered = []
    is_sure = True
    for pair in sorted(pairs, key=lambda pair: -side * pair.value):
        is_sure = is_sure and pair.is_converged
        ordered.append(pair._replace(is_converged=is_sure))
    return ordered


class _Run:
    """Thick-restart Lanczos, at right angles to the `known` eigenvectors.

    On each side it wants up to `count` values θ for which side·θ is over that side's bar.
    """

    def __init__(
        self,
        operator: Operator,
        count: int,
        bars: dict[int, float],
        known: Sequence[Tensor],
        top: float = 0.0,
    ) -> None:
        self._operator = operator
        self._count = count
        self._bars = bars
        self._known = known
        self.top = top  # The size of the largest eigenvalue, as far as it is known.
        self._restarted_at = 0  # How many vectors the last restart kept.
        self.steps = 0
        self.asymmetry = 0.0

    def run(self, *, least_steps: int, most_steps: int) -> dict[int, list[Pair]]:
        v = self._operator.random_vector()
        wanted = self._count * len(self._bars)
        room = _BASIS_BYTES // (v.numel() * v.element_size()) - wanted
        room = min(max(room, _LEAST_ROOM), _MOST_ROOM)
        V = v.new_empty(wanted + room, len(v))
        T = np.zeros((len(V), len(V)))
        self._orthogonalise(v, V[:0])
        length, used = length_of(v), 0
        while True:
            torch.div(v, length, out=V[used])
            v = self._operator.product(V[used])
            self.steps += 1
            used += 1
            T[used - 1, :used] = T[:used, used - 1] = self._orthogonalise(v, V[:used])
            # A symmetric H has no part along the earlier vectors.
            earlier = T[used - 1, : self._coupled_from(used)]
            self.asymmetry = max(self.asymmetry, float(np.linalg.norm(earlier)) / 2)
            length = length_of(v)
            _require_finite(length)
            values, axes = np.linalg.eigh(T[:used, :used])
            self.top = max(self.top, abs(values).max())
            floor = self._operator.noise * self.top
            residuals = length * abs(axes[-1])
            is_converged = residuals <= np.maximum(TOLERANCE * abs(values), floor)
            chosen = {side: self._chosen(values, side) for side in self._bars}
            is_done = all(is_converged[indices].all() for indices in chosen.values())
            is_done = is_done and not self._may_pass_a_bar(values, residuals, chosen)
            is_exhausted = length <= floor  # H leads nowhere outside the basis.
            if (is_done and self.steps >= least_steps) or is_exhausted or self.steps >= most_steps:
                break
            if used == len(V):
                used = self._restart(V, T, values, axes)
        ends = {}
        for side, indices in chosen.items():
            vectors = torch.from_numpy(axes[:, indices].T.copy()).to(V) @ V[:used]
            pairs = map(Pair, values[indices].tolist(), is_converged[indices].tolist(), vectors)
            ends[side] = _in_order(list(pairs), side)
        return ends

    def _chosen(self, values: FloatArray, side: int) -> list[int]:
        extreme = np.argsort(-side * values)[: self._count]
        return [int(index) for index in extreme if side * values[index] > self._bars[side]]

    def _may_pass_a_bar(
        self, values: FloatArray, residuals: FloatArray, chosen: dict[int, list[int]]
    ) -> bool:
        """Whether a side has nothing yet, but its first value is within a residual of the bar."""
        for side, bar in self._bars.items():
            first = np.argmax(side * values)
            if not chosen[side] and side * values[first] + residuals[first] > bar:
                return True
        return False

    def _orthogonalise(self, v: Tensor, V: Tensor) -> FloatArray:
        """In place. Gives what was taken away along each of V. Twice is enough, and once is not."""
        taken = V.new_zeros(len(V))
        # The first pass needs only the last two, which hold nearly all of it, but for a restart.
        for first in (self._coupled_from(len(V)), 0):
            for known in self._known:
                v.sub_(known, alpha=float(known @ v))
            parts = V[first:] @ v
            v.addmv_(V[first:].T, parts, alpha=-1)
            taken[first:] += parts
        return np.asarray(taken.cpu(), dtype=float)

    def _coupled_from(self, used: int) -> int:
        return 0 if used == self._restarted_at + 1 else max(used - 2, 0)

    def _restart(self, V: Tensor, T: FloatArray, values: FloatArray, axes: FloatArray) -> int:
        """Keep only the Ritz vectors near the ends, and give their number."""
        spare = (len(V) - self._count * len(self._bars)) // (2 * len(self._bars))
        kept = [i for side in self._bars for i in np.argsort(-side * values)[: self._count + spare]]
        mixing = torch.from_numpy(axes[:, kept].T.copy()).to(V)
        for columns in torch.split(V, _COLUMNS_AT_ONCE, dim=1):
            columns[: len(kept)] = mixing @ columns
        T[:] = 0
        T[: len(kept), : len(kept)] = np.diag(values[kept])
        self._restarted_at = len(kept)
        return len(kept)


def length_of(v: Tensor) -> float:
    return math.sqrt(float(v @ v))  # On a CPU, `norm` loses digits of a long float32 vector.


def _require_finite(length: float) -> None:
    if not math.isfinite(length):
        raise NumericalError("the Hessian holds NaN or infinite values, or its products overflow")


class Density(NamedTuple):
    """Gauss's quadrature of the spectrum, as one random vector of ±1 sees it."""

    nodes: FloatArray
    weights: FloatArray  # The share of the eigenvalues that each node stands for.
    residuals: FloatArray  # Signed. Their sizes say about how far from its node each share lies.
    size: int

    @property
    def frobenius_norm(self) -> float:
        return math.sqrt(self.size * float(self.weights @ self.nodes**2))

    def share_above(self, level: float) -> tuple[float, float]:
        """The least and the most of the eigenvalues that can be over this level.

        With one more node, put at the level itself, only that node's weight could lie on either
        side (Chebyshev, Markov and Stieltjes). The vector's own scatter adds three deviations.
        """
        count = len(self.nodes)
        gaps = np.where(self.nodes == level, math.ulp(level), self.nodes - level)
        extended = np.diag([*self.nodes, level + (self.residuals**2 / gaps).sum()])
        extended[count, :count] = self.residuals
        nodes, axes = np.linalg.eigh(extended)
        weights = (np.sqrt(self.weights) @ axes[:count]) ** 2
        at_level = int(abs(nodes - level).argmin())
        least = float(weights[at_level + 1 :].sum())
        most = least + float(weights[at_level])
        return max(0.0, least - self._scatter(least)), min(1.0, most + self._scatter(most))

    def _scatter(self, share: float) -> float:
        variance = 2 * max(share * (1 - share), 1 / self.size) / self.size
        return 3 * math.sqrt(variance)


def density_of(operator: Operator) -> Density:
    """Plain Lanczos, in three vectors. They drift from right angles, which quadrature forgives."""
    v = operator.random_vector().sign_().div_(math.sqrt(operator.size))
    before = torch.zeros_like(v)
    diagonal: list[float] = []
    lengths = [0.0]
    while len(diagonal) < DENSITY_STEPS:
        after = operator.product(v).sub_(before, alpha=lengths[-1])
        diagonal.append(float(after @ v))
        lengths.append(length_of(after.sub_(v, alpha=diagonal[-1])))
        _require_finite(lengths[-1])
        if lengths[-1] <= operator.noise * max(lengths + np.abs(diagonal).tolist()):
            break
        before, v = v, after.div_(lengths[-1])
    nodes, axes = np.linalg.eigh(np.diag(diagonal) + np.diag(lengths[1:-1], -1))
    axes *= np.where(axes[0] < 0, -1, 1)
    return Density(nodes, axes[0] ** 2, lengths[-1] * axes[-1], operator.size)
