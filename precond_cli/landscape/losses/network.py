"""The loss of a small fully connected network, with exact derivatives.

Layer l has a matrix W of shape (outputs, inputs + 1), with the bias last. A point is all these
matrices, row by row. With a the layer's inputs and a 1, z = W·a; hidden layers then apply the
activation. The loss is the mean over the rows of a criterion, from the last layer's z and y.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from precond_cli.errors import InputError
from precond_cli.landscape.arithmetic.floats import FloatArray, batches
from precond_cli.landscape.losses.criteria import CRITERIA, RowErrors
from precond_cli.landscape.losses.equations import SystemCost
from precond_cli.landscape.losses.loss import ALL_ROWS, Loss, RowSelection

ACTIVATIONS = ("tanh", "sigmoid", "relu", "linear")
MAX_PARAMETERS = 500
_SATURATED = 60  # The largest argument that tanh is given.


class LayerSignals(NamedTuple):
    """A layer's gradient is derivativesᵀ·[inputs, 1] / rows."""

    inputs: FloatArray  # (rows, inputs), without the bias column.
    derivatives: FloatArray  # (rows, outputs): of each row's own error, by the layer's z.


class _Activated(NamedTuple):
    """The activation at a hidden layer's z, and its first two derivatives."""

    outputs: FloatArray
    slope: Any
    bend: Any


class _Pass(NamedTuple):
    """Each array has a leading axis of points."""

    weights: list[FloatArray]  # By layer.
    inputs: list[FloatArray]  # By layer, with the column of ones.
    slopes: list[Any]  # By hidden layer.
    bends: list[Any]  # By hidden layer.
    judged: RowErrors


def layer_sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]{0,8}(-[1-9][0-9]{0,8})+", text):
        hint = "2-8-1 has 2 inputs, 8 hidden units and 1 output"
        raise InputError(f"{text!r} is not a list of layer sizes", where="--model", hint=hint)
    sizes = tuple(map(int, text.split("-")))
    count = sum(outputs * (inputs + 1) for inputs, outputs in pairwise(sizes))
    if count > MAX_PARAMETERS:
        cause = f"{count:,} parameters are over the limit of {MAX_PARAMETERS}"
        raise InputError(cause, where="--model")
    return sizes


def _as_table(name: str, array: FloatArray, *, rows: int, width: int) -> FloatArray:
    table = array[:, None] if array.ndim == 1 else array
    if table.shape != (rows, width):
        raise InputError(f"the model needs {name} of shape {(rows, width)}, not {table.shape}")
    return table


def _weight_names(shapes: Sequence[tuple[int, int]]) -> Iterator[str]:
    for layer, (rows, columns) in enumerate(shapes, 1):
        for row in range(1, rows + 1):
            for column in range(1, columns):
                yield f"w{layer}_{row}_{column}"
            yield f"b{layer}_{row}"


class Network(Loss):
    never_negative = True

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str,
        x: FloatArray,
        y: FloatArray,
        criterion: str = "squared",
    ) -> None:
        if activation not in ACTIVATIONS:
            raise InputError(f"the activation must be one of {', '.join(ACTIVATIONS)}")
        if criterion not in CRITERIA:
            raise InputError(f"the loss must be one of {', '.join(CRITERIA)}")
        self.criterion = criterion
        self._criterion = CRITERIA[criterion]
        self.rows = len(x)
        self.x = _as_table("x", x, rows=self.rows, width=sizes[0])
        self.y = _as_table("y", y, rows=self.rows, width=self._criterion.target_width(sizes[-1]))
        self._targets = self._criterion.targets(self.y, sizes[-1])

        self.sizes = tuple(sizes)
        self.hidden_sizes = self.sizes[1:-1]
        self.activation = activation if self.hidden_sizes else "linear"
        layout = "-".join(map(str, sizes))
        self.text = f"mean {self._criterion.name} of a {layout} {self.activation} network"
        self.shapes = [(outputs, inputs + 1) for inputs, outputs in pairwise(sizes)]
        self._widest = max(max(shape) for shape in self.shapes)
        ends = [0, *accumulate(rows * columns for rows, columns in self.shapes)]
        self._spans = [slice(start, end) for start, end in pairwise(ends)]  # Layers in a point.
        self.variables = tuple(_weight_names(self.shapes))

    def weights(self, points: FloatArray) -> list[FloatArray]:
        """Views of each layer's matrix, in a point or in a stack of points."""
        layers = zip(self._spans, self.shapes, strict=True)
        return [points[..., span].reshape(*points.shape[:-1], *shape) for span, shape in layers]

    def on_rows(self, rows: RowSelection) -> "Network":
        part = Network(self.sizes, self.activation, self.x[rows], self.y[rows], self.criterion)
        part.notes = self.notes
        return part

    def is_smooth_at(self, point: FloatArray) -> bool:
        """Whether no relu has z = 0. One with no weight going out counts: that weight can move."""
        if self.activation != "relu":
            return True
        forward = self._forward(point[None])
        hidden = zip(forward.inputs[:-1], forward.weights[:-1], strict=True)
        return all((a @ W.mT).all() for a, W in hidden)

    def random_point(self, rng: np.random.Generator) -> FloatArray:
        """A layer's variance is 1/(inputs + 1)."""
        point = super().random_point(rng)
        for W in self.weights(point):
            W /= np.sqrt(W.shape[1])
        return point

    def _activate(self, z: FloatArray) -> _Activated:
        if self.activation == "linear":
            return _Activated(z, slope=np.ones_like(z), bend=0)
        if self.activation == "relu":
            return _Activated(np.maximum(z, 0), slope=z > 0, bend=0)
        is_tanh = self.activation == "tanh"
        scale = 1 if is_tanh else 0.5  # sigmoid(z) = (1 + tanh(z/2))/2
        # Clipped, or a saturated unit's slope would underflow to zero and fake a critical point.
        u = np.clip(scale * z, -_SATURATED, _SATURATED)
        t = np.tanh(u)
        slope = (scale / np.cosh(u)) ** 2
        return _Activated(t if is_tanh else (1 + t) / 2, slope, -2 * scale * t * slope)

    def _forward(self, points: FloatArray, rows: RowSelection = ALL_ROWS) -> _Pass:
        weights = self.weights(points)
        inputs = []
        slopes = []
        bends = []
        a = self.x[rows]
        for layer, W in enumerate(weights):
            with_ones = np.empty((len(points), a.shape[-2], W.shape[2]))
            with_ones[..., :-1] = a
            with_ones[..., -1] = 1
            inputs.append(with_ones)
            a = with_ones @ W.mT
            if layer < len(self.hidden_sizes):
                a, slope, bend = self._activate(a)
                slopes.append(slope)
                bends.append(bend)
        judged = self._criterion.judge(a, self._targets[rows])
        return _Pass(weights, inputs, slopes, bends, judged)

    def _backward(self, forward: _Pass) -> list[FloatArray]:
        """Each row's error, differentiated by each layer's z."""
        delta = forward.judged.slopes
        deltas = [delta]
        for layer in reversed(range(len(self.hidden_sizes))):
            outgoing = forward.weights[layer + 1][:, :, :-1]  # Without the bias.
            # A product over one unit is far slower through matmul.
            delta = delta * outgoing if outgoing.shape[1] == 1 else delta @ outgoing
            delta *= forward.slopes[layer]
            deltas.insert(0, delta)
        return deltas

    def _gradients(self, forward: _Pass, deltas: list[FloatArray]) -> FloatArray:
        points, rows = forward.judged.errors.shape
        layers = zip(deltas, forward.inputs, strict=True)
        parts = [(delta.mT @ a).reshape(points, -1) for delta, a in layers]
        gradients: FloatArray = np.concatenate(parts, axis=1) / rows
        return gradients

    @np.errstate(all="ignore")
    def values(self, points: FloatArray) -> FloatArray:
        result = np.empty(len(points))
        for part in batches(len(points), cells_each=self.rows * self._widest):
            result[part] = self._forward(points[part]).judged.errors.mean(axis=1)
        return result

    @np.errstate(all="ignore")
    def value_and_gradient(
        self, point: FloatArray, rows: RowSelection = ALL_ROWS
    ) -> tuple[float, FloatArray]:
        forward = self._forward(point[None], rows)
        value = float(forward.judged.errors.mean())
        return value, self._gradients(forward, self._backward(forward))[0]

    @np.errstate(all="ignore")
    def signals(
        self, point: FloatArray, rows: RowSelection = ALL_ROWS
    ) -> tuple[float, list[LayerSignals]]:
        """The loss over these rows, and what each layer's preconditioned update is made of."""
        forward = self._forward(point[None], rows)
        layers = zip(forward.inputs, self._backward(forward), strict=True)
        value = float(forward.judged.errors.mean())
        return value, [LayerSignals(inputs=a[0, :, :-1], derivatives=d[0]) for a, d in layers]

    @property
    def slopes(self) -> "Network":
        """A network is its own `System`, through `cost` and `linearize`."""
        return self

    @property
    def cost(self) -> SystemCost:
        n = len(self.variables)
        units = sum(self.sizes[1:])
        cells_per_unit = n * n // 40 + 3 * n + 20  # Matrix products are cheap for their size.
        return SystemCost(calls=60 * len(self.shapes), cells=self.rows * units * cells_per_unit)

    @np.errstate(all="ignore")
    def linearize(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The gradients and the Hessians."""
        n = len(self.variables)
        gradients = np.zeros((len(points), n))
        hessians = np.zeros((len(points), n, n))
        # The divisors make the batches larger than the cache, which suits matrix products.
        for rows in batches(self.rows, cells_each=1 + n * self._widest // 32):
            count = len(self.x[rows])
            for part in batches(len(points), cells_each=1 + count * n * self._widest // 4):
                forward = self._forward(points[part], rows)
                deltas = self._backward(forward)
                gradients[part] += self._gradients(forward, deltas) * (count / self.rows)
                hessians[part] += self._summed_hessians(forward, deltas) / self.rows
        return gradients, hessians

    def _summed_hessians(self, forward: _Pass, deltas: list[FloatArray]) -> FloatArray:
        """Each place where two changes multiply adds a term: the criterion, an activation, W·a.

        `da` and `dz` are the derivatives of a layer's inputs and of its z, with the axes (points,
        rows, units, weights). They need only the weights of the layers so far.
        """
        count, rows = forward.judged.errors.shape
        n = len(self.variables)
        H = np.zeros((count, n, n))
        da = np.zeros((count, rows, self.sizes[0], 0))
        for layer, (W, a) in enumerate(zip(forward.weights, forward.inputs, strict=True)):
            outputs, columns = self.shapes[layer]
            inputs = columns - 1
            start = self._spans[layer].start
            end = self._spans[layer].stop

            dz = np.zeros((count, rows, outputs, end))
            dz[..., :start] = W[:, None, :, :-1] @ da
            for unit in range(outputs):
                first = start + unit * columns
                dz[:, :, unit, first : first + columns] = a

            # W·a mixes this layer's weights with the earlier ones. The biases take no part.
            by_weight = deltas[layer].mT @ da.reshape(count, rows, inputs * start)
            with_biases = np.zeros((count, outputs, columns, start))
            with_biases[:, :, :-1] = by_weight.reshape(count, outputs, inputs, start)
            mixed = with_biases.reshape(count, end - start, start)
            H[:, start:end, :start] += mixed
            H[:, :start, start:end] += mixed.mT

            # What follows z, the activation or the criterion, adds Σ curvature·dz·dzᵀ.
            if layer < len(self.hidden_sizes):
                outgoing = forward.weights[layer + 1][:, :, :-1]
                curvature = (deltas[layer + 1] @ outgoing) * forward.bends[layer]
                da = dz * forward.slopes[layer][..., None]
            else:
                dz, curvature = self._criterion.curvature(forward.judged, dz)
            if curvature.any():
                flat = dz.reshape(count, -1, end)
                H[:, :end, :end] += (flat * curvature.reshape(count, -1, 1)).mT @ flat
        symmetric: FloatArray = (H + H.mT) / 2
        return symmetric

    def narrowed(self, width: int) -> "Network":
        """With at most this many units in each hidden layer."""
        hidden = [min(size, width) for size in self.hidden_sizes]
        sizes = [self.sizes[0], *hidden, self.sizes[-1]]
        return Network(sizes, self.activation, self.x, self.y, self.criterion)

    def widened(self, narrow: "Network", point: FloatArray, rng: np.random.Generator) -> FloatArray:
        """The same function as a point of this network. If it was critical, it still is.

        Each further unit copies an old one, and takes a share, maybe negative, of its output.
        """
        layers = narrow.weights(point)
        for i, size in enumerate(self.hidden_sizes):
            old = len(layers[i])
            source = np.append(np.arange(old), rng.integers(old, size=size - old))
            least_share = rng.choice([-1.0, 0.2])
            shares = rng.uniform(least_share, 1, size)
            # The shares of each old unit's copies must add up to 1.
            shortfall = 1 - np.bincount(source, weights=shares)
            shares += (shortfall / np.bincount(source))[source]
            layers[i] = layers[i][source]
            outgoing = layers[i + 1][:, source] * shares
            bias = layers[i + 1][:, -1]
            layers[i + 1] = np.column_stack([outgoing, bias])
        return np.concatenate([layer.ravel() for layer in layers])
