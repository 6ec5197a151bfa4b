"""SGD whose step for a layer is `update`'s Δ."""

import math
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from precond_cli.errors import InputError
from precond_cli.fisher.method import require_positive
from precond_cli.torch.layer import Directions, Layer
from precond_cli.torch.signals import layers_of


class PreconditionedSGD(torch.optim.Optimizer):
    """Linear layers and convolutions are preconditioned. Other parameters get plain SGD."""

    def __init__(
        self,
        model: nn.Module,
        lr: float,
        *,
        alpha: float = 4,
        max_change: float | None = 10,
        momentum: float = 0,
        weight_decay: float = 0,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError("PreconditionedSGD takes the model itself, not its parameters")
        _require_one_process()
        if any(isinstance(module, nn.DataParallel) for module in model.modules()):
            raise InputError("PreconditionedSGD cannot follow the replicas of DataParallel")
        require_positive("alpha", alpha)
        require_positive("max_change", None if max_change == math.inf else max_change)
        settings: dict[str, Any] = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        for name, value in settings.items():
            if not 0 <= value < math.inf:
                raise InputError(f"{name} must be finite and at least 0, not {value}")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise InputError("the model has lazy layers; run it once first")
        super().__init__(model.parameters(), settings | {"alpha": alpha, "max_change": max_change})
        owners = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
        self._layers = {
            layer.weight: Layer(name, layer)
            for name, layer in layers_of(model)
            if all(
                p is None or (owners[p] == 1 and p.is_floating_point())
                for p in (layer.weight, layer.bias)
            )
        }
        weakref.finalize(self, _remove, [layer.hooks for layer in self._layers.values()])

    def __getstate__(self) -> dict[str, Any]:
        raise InputError("PreconditionedSGD is tied to its model; save its state_dict() instead")

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:  # The inherited one takes a fiftieth of a small network's step.
            for group in self.param_groups:
                for p in group["params"]:
                    p.grad = None
        else:
            super().zero_grad(set_to_none)
        for layer in self._layers.values():
            layer.rows = []

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """If it raises, no parameter has changed."""
        loss = None if closure is None else torch.enable_grad()(closure)()
        _require_one_process()
        with torch.no_grad():
            directions: Directions = {}
            for group in self.param_groups:
                for layer in filter(None, map(self._layers.get, group["params"])):
                    directions |= layer.directions(group)
            for group in self.param_groups:
                for p in group["params"]:
                    if p.grad is not None:
                        direction, multiple = directions.get(p) or (p.grad, 1.0)
                        self._move(p, direction, multiple, group)
        return loss

    def _move(self, p: Tensor, direction: Tensor, multiple: float, group: dict[str, Any]) -> None:
        if group["weight_decay"] or group["momentum"]:
            direction, multiple = direction.to_dense() * multiple, 1.0
        if group["weight_decay"]:
            direction.add_(p, alpha=group["weight_decay"])
        if group["momentum"]:
            if (buffer := self.state[p].get("momentum_buffer")) is not None:
                direction = buffer.mul_(group["momentum"]).add_(direction)
            self.state[p]["momentum_buffer"] = direction
        p.add_(direction, alpha=-multiple * float(group["lr"]))


def _require_one_process() -> None:
    shared = torch.distributed
    if shared.is_available() and shared.is_initialized() and shared.get_world_size() > 1:
        raise InputError("PreconditionedSGD needs all of a batch's rows in one process")


def _remove(hooks: list[list[Any]]) -> None:
    for of_layer in hooks:
        for hook in of_layer:
            hook.remove()
