"""A PyTorch loss as a function of one flat vector: its value, gradient and Hessian's products."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from precond_cli.errors import InputError, NumericalError
from precond_cli.torch.curvatures import graphs
from precond_cli.torch.curvatures.sandbox import Sandbox, random_state

T = TypeVar("T")
Slopes = Sequence[Tensor]  # A gradient with its graph, as a tensor for each parameter.

_REPEAT_ROUNDINGS = 16  # Sums in another order, as on a GPU, differ by a few roundings.
_SAME_PRODUCT = 1e-4
_DROPOUTS = (nn.modules.dropout._DropoutNd, nn.RReLU)


class Objective:
    """Use it within `sandbox.around_all_calls`. Without `batches`, `loss` takes no argument."""

    def __init__(
        self,
        loss: Callable[..., Any],
        parameters: Sequence[Tensor],
        batches: Iterable[Any] | None,
        sandbox: Sandbox,
    ) -> None:
        self.parameters = parameters
        self._loss = loss
        self._batches = batches
        self._sandbox = sandbox
        self._sizes = [parameter.numel() for parameter in parameters]
        self.size = sum(self._sizes)
        self.device = parameters[0].device
        has_doubles = any(parameter.dtype == torch.float64 for parameter in parameters)
        self.dtype = torch.float64 if has_doubles else torch.float32
        self.products = 0  # How many were computed.
        self.roundoff = 0.0  # Of the coarsest type that the loss is computed in.
        self.gradient = self.zeros()
        self._kept: Slopes | None = None  # A lone batch's gradient, with its graph.
        self._is_reached = False  # Whether the loss depends on any parameter.

        state = random_state(parameters)
        values = self._for_each_loss(Tensor.item)
        has_drawn = random_state(parameters) != state
        if not values:
            raise InputError("there are no batches")
        if not all(map(math.isfinite, values)):
            raise NumericalError("the loss is NaN or infinite")
        self._count = len(values)
        self.value = math.fsum(values) / self._count
        again = self._for_each_loss(self._examine)
        # A change in the loss that is smaller than this shows nothing.
        self.value_noise = _REPEAT_ROUNDINGS * self.roundoff * max(map(abs, values))
        if not self._is_reached:
            hint = "compute it from them inside the function, without no_grad() or detach()"
            raise InputError("the loss does not depend on the parameters", hint=hint)
        is_as_long = len(again) == len(values)
        if not (is_as_long and np.allclose(again, values, rtol=0, atol=self.value_noise)):
            raise self._changing()
        if not self.gradient.isfinite().all():
            raise NumericalError("the gradient holds NaN or infinite values")
        if has_drawn:
            self._require_same_products()

    def zeros(self, *leading: int) -> Tensor:
        return torch.zeros(*leading, self.size, dtype=self.dtype, device=self.device)

    def split(self, vector: Tensor) -> list[Tensor]:
        """A tensor like each parameter."""
        pieces = zip(torch.split(vector, self._sizes), self.parameters, strict=True)
        return [piece.view(parameter.shape).to(parameter) for piece, parameter in pieces]

    def value_at(self, displacement: Tensor) -> float:
        weights = [parameter.data for parameter in self.parameters]
        try:
            for parameter, move in zip(self.parameters, self.split(displacement), strict=True):
                parameter.data = parameter.data + move
            return math.fsum(self._for_each_loss(Tensor.item)) / self._count
        finally:
            for parameter, weight in zip(self.parameters, weights, strict=True):
                parameter.data = weight

    def product(self, vector: Tensor) -> Tensor:
        """The Hessian times this vector."""
        self.products += 1
        total, pieces = self.zeros(), self.split(vector)

        def add_batch(slopes: Slopes) -> None:
            self._add_to(total, self._derivative(slopes, pieces))

        self._for_each_gradient(add_batch)
        return total.div_(self._count)

    def hessian(self, advance: Callable[[float], None]) -> Tensor:
        H = self.zeros(self.size)
        rows_done = itertools.count(1)

        def add_batch(slopes: Slopes) -> None:
            for slope, rows in zip(slopes, torch.split(H, self._sizes), strict=True):
                chosen = torch.zeros(slope.numel(), dtype=slope.dtype, device=slope.device)
                for index, row in enumerate(rows):
                    chosen[index] = 1
                    self._add_to(row, self._derivative([slope], [chosen.view(slope.shape)]))
                    chosen[index] = 0
                    advance(next(rows_done) / (self.size * self._count))

        self._for_each_gradient(add_batch)
        self.products += self.size
        return H.div_(self._count)

    def _for_each_loss(self, work: Callable[[Tensor], T]) -> list[T]:
        """Only one batch's graph lives at a time."""
        calls = [()] if self._batches is None else ((batch,) for batch in self._batches)
        results = []
        for arguments in calls:
            with self._sandbox.around_one_call():
                results.append(work(_scalar(self._loss(*arguments))))
        return results

    def _for_each_gradient(self, work: Callable[[Slopes], None]) -> None:
        if self._kept is None:
            self._for_each_loss(lambda value: work(self._gradient_of(value)))
        else:
            work(self._kept)

    def _examine(self, value: Tensor) -> float:
        """Check a batch's graph, and add its part of the gradient."""
        nodes = graphs.nodes_of(value)
        self.roundoff = max(self.roundoff, graphs.roundoff_of(nodes, self.parameters))
        with graphs.differentiating():
            graphs.watch_custom_functions(nodes)
        slopes = self._gradient_of(value)
        self._add_to(self.gradient, [slope.detach() / self._count for slope in slopes])
        if self._count == 1:
            self._kept = slopes
        return float(value.item())

    def _require_same_products(self) -> None:
        """At weights of zero, dropout changes the Hessian though the loss stays the same."""
        vector = self.zeros().normal_()
        first = self.product(vector)
        kept, self._kept = self._kept, None
        second = self.product(vector)
        self._kept, self.products = kept, 0
        if (first - second).norm() > _SAME_PRODUCT * first.norm():
            raise self._changing()

    def _changing(self) -> InputError:
        cause = "the loss changes from call to call"
        for module in self._sandbox.modules.values():
            if module.training and _is_random(module):
                cause += f", as the model's {type(module).__name__} is in training mode"
                return InputError(cause, hint="call model.eval() first")
        if self._batches is not None:
            hint = "if they are shuffled or augmented, pass list(batches); else call model.eval()"
            return InputError(f"{cause}, or the batches do", hint=hint)
        hint = "call model.eval() to end dropout, and draw the data once, outside the loss"
        return InputError(f"{cause}, as with dropout or a new batch each time", hint=hint)

    def _gradient_of(self, value: Tensor) -> Slopes:
        slopes: Sequence[Tensor | None] = [None] * len(self.parameters)
        if value.requires_grad:
            with graphs.differentiating():
                slopes = torch.autograd.grad(
                    value, self.parameters, create_graph=True, allow_unused=True
                )
        self._is_reached |= any(slope is not None for slope in slopes)
        return [
            torch.zeros_like(parameter) if slope is None else slope.to_dense()
            for slope, parameter in zip(slopes, self.parameters, strict=True)
        ]

    def _derivative(self, slopes: Slopes, weights: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """Of the sum of the slopes times these weights."""
        varying = [i for i, slope in enumerate(slopes) if slope.requires_grad]
        if not varying:
            return [None] * len(self.parameters)
        with graphs.differentiating():
            derivative: Sequence[Tensor | None] = torch.autograd.grad(
                [slopes[i] for i in varying],
                self.parameters,
                [weights[i] for i in varying],
                retain_graph=True,
                allow_unused=True,
            )
        return derivative

    def _add_to(self, total: Tensor, parts: Sequence[Tensor | None]) -> None:
        for piece, part in zip(torch.split(total, self._sizes), parts, strict=True):
            if part is not None:
                piece.view(part.shape).add_(part.detach().to(self.device))


def _is_random(module: nn.Module) -> bool:
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        return bool(module.dropout > 0)
    return isinstance(module, _DROPOUTS) and getattr(module, "p", 1) > 0


def _scalar(value: object) -> Tensor:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value
    found = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    cause = f"the loss must give a tensor of one number, not {found}"
    raise InputError(cause, hint="return the mean, without .item()")
