"""The loss of a small fully connected network, with exact derivatives.

Layer l has a matrix W of shape (outputs, inputs + 1), with the bias last. A point is all these
matrices, row by row. With a the layer's inputs and a 1, z = W·a; hidden layers then apply the
activation. The loss is the mean over the rows of a criterion, from the last layer's z and y.
"""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from precond_cli.errors import InputError
from precond_cli.landscape.arithmetic.floats import Array, batches
from precond_cli.landscape.losses.criteria import CRITERIA, Fit
from precond_cli.landscape.losses.loss import ALL_ROWS, Loss, Rows

ACTIVATIONS = ("tanh", "sigmoid", "relu", "linear")
MAX_PARAMETERS = 500
_SATURATED = 60


class LayerSignals(NamedTuple):
    """A layer's gradient is derivativesᵀ·[inputs, 1] / rows."""

    inputs: Array  # (rows, inputs), without the bias column.
    derivatives: Array  # (rows, outputs): of each row's own error, by the layer's z.


class _Pass(NamedTuple):
    """Each entry has a leading axis of points."""

    weights: list[Array]
    inputs: list[Array]  # With the column of ones.
    slopes: list[tuple[Any, Any]]  # The activation's first two derivatives, by hidden layer.
    fit: Fit


def layer_sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]{0,8}(-[1-9][0-9]{0,8})+", text):
        hint = "2-8-1 has 2 inputs, 8 hidden units and 1 output"
        raise InputError(f"{text!r} is not a list of layer sizes", where="--model", hint=hint)
    sizes = tuple(map(int, text.split("-")))
    if (count := sum(b * (a + 1) for a, b in pairwise(sizes))) > MAX_PARAMETERS:
        cause = f"{count:,} parameters are over the limit of {MAX_PARAMETERS}"
        raise InputError(cause, where="--model")
    return sizes


class Network(Loss):
    never_negative = True

    def __init__(
        self, sizes: Sequence[int], activation: str, x: Array, y: Array, criterion: str = "squared"
    ) -> None:
        if activation not in ACTIVATIONS:
            raise InputError(f"the activation must be one of {', '.join(ACTIVATIONS)}")
        if criterion not in CRITERIA:
            raise InputError(f"the loss must be one of {', '.join(CRITERIA)}")
        x, y = (a[:, None] if a.ndim == 1 else a for a in (x, y))
        self.criterion, self._judge = criterion, CRITERIA[criterion]
        widths = sizes[0], self._judge.target_width(sizes[-1])
        for name, array, width in zip("xy", (x, y), widths, strict=True):
            if array.shape != (len(x), width):
                raise InputError(
                    f"the model needs {name} of shape {(len(x), width)}, not {array.shape}"
                )
        self._targets = self._judge.targets(y, sizes[-1])
        activation = activation if len(sizes) > 2 else "linear"
        self.activation, self.x, self.y, self.rows = activation, x, y, len(x)
        self.sizes = tuple(sizes)
        self.shapes = [(outputs, inputs + 1) for inputs, outputs in pairwise(sizes)]
        self.text = f"mean {self._judge.name} of a {'-'.join(map(str, sizes))} {activation} network"
        ends = [0, *accumulate(rows * columns for rows, columns in self.shapes)]
        self._spans = [slice(*pair) for pair in pairwise(ends)]
        self.variables = tuple(
            f"w{layer}_{row}_{column}" if column < columns else f"b{layer}_{row}"
            for layer, (rows, columns) in enumerate(self.shapes, 1)
            for row in range(1, rows + 1)
            for column in range(1, columns + 1)
        )

    def weights(self, points: Array) -> list[Array]:
        """Views of each layer's matrix, in a point or in a stack of points."""
        layers = zip(self._spans, self.shapes, strict=True)
        return [points[..., span].reshape(*points.shape[:-1], *shape) for span, shape in layers]

    def on_rows(self, rows: Rows) -> "Network":
        part = Network(self.sizes, self.activation, self.x[rows], self.y[rows], self.criterion)
        part.notes = self.notes
        return part

    def is_smooth_at(self, point: Array) -> bool:
        """A unit with no weight going out has a kink too, once that weight moves."""
        if self.activation != "relu":
            return True
        forward = self._forward(point[None])
        hidden = zip(forward.inputs[:-1], forward.weights[:-1], strict=True)
        return all((a @ W.mT).all() for a, W in hidden)

    def random_point(self, rng: np.random.Generator) -> Array:
        """A layer's variance is 1/(inputs + 1)."""
        point = super().random_point(rng)
        for W in self.weights(point):
            W /= np.sqrt(W.shape[1])
        return point

    def _activate(self, z: Array) -> tuple[Array, Any, Any]:
        if self.activation == "linear":
            return z, np.ones_like(z), 0
        if self.activation == "relu":
            return np.maximum(z, 0), z > 0, 0
        half = 1 if self.activation == "tanh" else 0.5  # sigmoid(z) = (1 + tanh(z/2))/2
        # Clipped, or a saturated unit's slope would underflow to zero and fake a critical point.
        u = np.clip(half * z, -_SATURATED, _SATURATED)
        t, slope = np.tanh(u), (half / np.cosh(u)) ** 2
        return t if half == 1 else (1 + t) / 2, slope, -2 * half * t * slope

    def _forward(self, points: Array, rows: Rows = ALL_ROWS) -> _Pass:
        weights, inputs, slopes, a = self.weights(points), [], [], self.x[rows]
        for layer, W in enumerate(weights, 1):
            inputs.append(np.empty((len(points), a.shape[-2], W.shape[2])))
            inputs[-1][..., :-1], inputs[-1][..., -1] = a, 1
            a = inputs[-1] @ W.mT
            if layer < len(weights):
                a, slope, bend = self._activate(a)
                slopes.append((slope, bend))
        return _Pass(weights, inputs, slopes, self._judge.fit(a, self._targets[rows]))

    def _backward(self, forward: _Pass) -> list[Array]:
        """Each row's error, differentiated by each layer's z."""
        deltas = [forward.fit.slopes]
        for W, (slope, _) in zip(forward.weights[:0:-1], forward.slopes[::-1], strict=True):
            # A product over one unit is far slower through matmul.
            back = deltas[0] * W[:, :, :-1] if W.shape[1] == 1 else deltas[0] @ W[:, :, :-1]
            deltas.insert(0, np.multiply(back, slope, out=back))
        return deltas

    def _gradients(self, forward: _Pass, deltas: list[Array]) -> Array:
        parts = [
            (d.mT @ a).reshape(len(d), -1) for d, a in zip(deltas, forward.inputs, strict=True)
        ]
        gradients: Array = np.concatenate(parts, axis=1) / deltas[0].shape[1]
        return gradients

    @np.errstate(all="ignore")
    def values(self, points: Array) -> Array:
        result = np.empty(len(points))
        for part in batches(len(points), self.rows * max(map(max, self.shapes))):
            result[part] = self._forward(points[part]).fit.errors.mean(axis=1)
        return result

    @np.errstate(all="ignore")
    def value_and_gradient(self, point: Array, rows: Rows = ALL_ROWS) -> tuple[float, Array]:
        forward = self._forward(point[None], rows)
        value = float(forward.fit.errors.mean())
        return value, self._gradients(forward, self._backward(forward))[0]

    @np.errstate(all="ignore")
    def signals(self, point: Array, rows: Rows = ALL_ROWS) -> tuple[float, list[LayerSignals]]:
        """The loss over these rows, and what each layer's preconditioned update is made of."""
        forward = self._forward(point[None], rows)
        layers = zip(forward.inputs, self._backward(forward), strict=True)
        value = float(forward.fit.errors.mean())
        return value, [LayerSignals(a[0, :, :-1], delta[0]) for a, delta in layers]

    @property
    def slopes(self) -> "Network":
        return self

    @property
    def cost(self) -> tuple[int, int]:
        n, units = len(self.variables), sum(rows for rows, _ in self.shapes)
        return 60 * len(self.shapes), self.rows * units * (n * n // 40 + 3 * n + 20)

    @np.errstate(all="ignore")
    def linearize(self, points: Array) -> tuple[Array, Array]:
        """The gradients and the Hessians."""
        n, widest = len(self.variables), max(map(max, self.shapes))
        gradients, hessians = np.zeros((len(points), n)), np.zeros((len(points), n, n))
        for rows in batches(self.rows, 1 + n * widest // 32):
            count = len(self.x[rows])
            for part in batches(len(points), 1 + count * n * widest // 4):
                forward = self._forward(points[part], rows)
                deltas = self._backward(forward)
                gradients[part] += self._gradients(forward, deltas) * (count / self.rows)
                hessians[part] += self._summed_hessians(forward, deltas) / self.rows
        return gradients, hessians

    def _summed_hessians(self, forward: _Pass, deltas: list[Array]) -> Array:
        """Each place where two changes multiply adds a term: the criterion, an activation, W·a."""
        (count, rows), n = forward.fit.errors.shape, len(self.variables)
        H, start = np.zeros((count, n, n)), 0
        da = np.zeros((count, rows, self.shapes[0][1] - 1, 0))  # By the earlier layers' weights.
        for layer, (W, a) in enumerate(zip(forward.weights, forward.inputs, strict=True)):
            outputs, columns = self.shapes[layer]
            end = start + outputs * columns
            dz = np.zeros((count, rows, outputs, end))
            dz[..., :start] = W[:, None, :, :-1] @ da
            for unit in range(outputs):
                first = start + unit * columns
                dz[:, :, unit, first : first + columns] = a
            mixed = deltas[layer].mT @ da.reshape(count, rows, (columns - 1) * start)
            mixed = mixed.reshape(count, outputs, columns - 1, start)
            mixed = np.pad(mixed, [(0, 0), (0, 0), (0, 1), (0, 0)]).reshape(
                count, end - start, start
            )
            H[:, start:end, :start] += mixed
            H[:, :start, start:end] += mixed.mT
            if layer < len(forward.slopes):
                slope, bend = forward.slopes[layer]
                curvature = deltas[layer + 1] @ forward.weights[layer + 1][:, :, :-1] * bend
                da = dz * slope[..., None]
            else:
                dz, curvature = self._judge.curvature(forward.fit, dz)
            if curvature.any():
                flat = dz.reshape(count, -1, end)
                H[:, :end, :end] += (flat * curvature.reshape(count, -1, 1)).mT @ flat
            start = end
        symmetric: Array = (H + H.mT) / 2
        return symmetric

    def narrowed(self, width: int) -> "Network":
        """With at most this many units in each hidden layer."""
        hidden = [min(size, width) for size in self.sizes[1:-1]]
        sizes = [self.sizes[0], *hidden, self.sizes[-1]]
        return Network(sizes, self.activation, self.x, self.y, self.criterion)

    def widened(self, narrow: "Network", point: Array, rng: np.random.Generator) -> Array:
        """The same function as a point of this network. If it was critical, it still is.

        Each further unit copies an old one, and takes a share, maybe negative, of its output.
        """
        layers = narrow.weights(point)
        for i, size in enumerate(self.sizes[1:-1]):
            old = len(layers[i])
            source = np.append(np.arange(old), rng.integers(old, size=size - old))
            shares = rng.uniform(rng.choice([-1.0, 0.2]), 1, size)
            shares += ((1 - np.bincount(source, shares)) / np.bincount(source))[source]
            layers[i] = layers[i][source]
            layers[i + 1] = np.column_stack(
                [layers[i + 1][:, source] * shares, layers[i + 1][:, -1]]
            )
        return np.concatenate([layer.ravel() for layer in layers])
