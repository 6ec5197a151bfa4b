"""SGD whose step for a layer is `update`'s Δ."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from precond_cli.errors import InputError
from precond_cli.torch.common import (
    WideStateOptimizer,
    describe_matrices,
    own_arithmetic,
    require_in_range,
    warn_of_skipped,
    working_dtype,
)
from precond_cli.torch.delta import Direction
from precond_cli.torch.layer import Layer
from precond_cli.torch.signals import is_standard_layer, named_layers

_ALTERNATIVE = "NaturalGradient has no such limit"


class PreconditionedSGD(WideStateOptimizer):
    """Kaldi's exact method, for linear layers and convolutions. All else gets plain SGD."""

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
        _require_supported(model)
        settings: dict[str, Any] = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        for name, value in settings.items():
            require_in_range(name, value)
        require_in_range("alpha", alpha, may_be_zero=False)
        if max_change not in (None, math.inf):
            require_in_range("max_change", max_change, may_be_zero=False)
        modules = _coverable_layers(model)
        if not modules:
            raise InputError(
                "PreconditionedSGD would be plain SGD, since the model has no Linear or Conv layer"
                f" with weights of its own; {_ALTERNATIVE}"
            )
        super().__init__(model.parameters(), settings | {"alpha": alpha, "max_change": max_change})
        self._names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        self._layers = {module.weight: Layer(name, module) for name, module in modules.items()}
        self._warned_of: set[Tensor] = set()
        self._closer = weakref.finalize(self, _close, list(self._layers.values()))

    def close(self) -> None:
        """Remove the hooks from the model. No step can follow."""
        self._closer()

    def __getstate__(self) -> dict[str, Any]:
        raise InputError("PreconditionedSGD is tied to its model; save its state_dict() instead")

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:  # The inherited one takes a fiftieth of a small network's step.
            for parameter in self._all_parameters():
                parameter.grad = None
        else:
            super().zero_grad(set_to_none)
        for layer in self._layers.values():
            layer.forget()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """If it raises, no parameter has changed."""
        if not self._closer.alive:
            raise InputError("PreconditionedSGD cannot step after close()")
        _require_one_process()
        loss = None if closure is None else torch.enable_grad()(closure)()
        with own_arithmetic(self._all_parameters()):
            directions: dict[Tensor, Direction] = {}
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter in self._layers:
                        directions |= self._layers[parameter].directions(group)
            self._report_plain_matrices()
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        direction = directions.get(parameter, Direction(parameter.grad))
                        self._move(parameter, direction, group)
        return loss

    def _report_plain_matrices(self) -> None:
        """Only a backward pass shows which layers are really called."""
        learning = [p for p in self._all_parameters() if p.grad is not None]
        covered = {weight for weight, layer in self._layers.items() if layer.was_heard}
        if learning and not covered:
            raise InputError(
                "PreconditionedSGD would be plain SGD, since it saw no backward pass through a"
                " Linear or Conv layer: each is frozen, compiled or never called, or the pass began"
                f" before the optimiser was made; {_ALTERNATIVE}"
            )
        matrices = [p for p in learning if p.ndim > 1]
        plain = [p for p in matrices if p not in covered and p not in self._warned_of]
        if plain:
            self._warned_of.update(plain)
            named = {self._names.get(p, f"added {k}"): p for k, p in enumerate(plain)}
            text = f"PreconditionedSGD gives plain SGD to {describe_matrices(named, matrices)}"
            warn_of_skipped(f"{text}; NaturalGradient covers them all", stacklevel=4)

    def _move(self, parameter: Tensor, direction: Direction, group: dict[str, Any]) -> None:
        step, multiple = direction
        if group["weight_decay"] or group["momentum"]:
            step = step.to_dense()
            if step.is_floating_point():
                step = step.to(working_dtype(parameter))
            step = step * multiple  # Always a new tensor, so `.grad` stays as it is.
            multiple = 1.0
        if group["weight_decay"]:
            step.add_(parameter, alpha=group["weight_decay"])
        if group["momentum"]:
            state = self.state[parameter]
            if state.get("momentum_buffer") is not None:
                step = state["momentum_buffer"].mul_(group["momentum"]).add_(step)
            state["momentum_buffer"] = step
        parameter.add_(step, alpha=-multiple * float(group["lr"]))


def _coverable_layers(model: nn.Module) -> dict[str, Any]:
    """Those whose weight and bias are real parameters that no other module holds."""
    owners = Counter(p for module in model.modules() for p in module.parameters(recurse=False))

    def is_own(parameter: Any) -> bool:
        is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
        return is_plain and parameter.is_floating_point() and owners[parameter] == 1

    return {
        name: module
        for name, module in named_layers(model)
        if is_standard_layer(module)
        and not nn.utils.parametrize.is_parametrized(module)
        and is_own(module.weight)
        and module.weight.numel() > 0
        and (module.bias is None or is_own(module.bias))
    }


def _require_supported(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(
            "PreconditionedSGD takes the model itself; NaturalGradient takes parameters and groups"
        )
    _require_one_process()
    if any(isinstance(module, nn.DataParallel) for module in model.modules()):
        raise InputError(f"PreconditionedSGD cannot follow DataParallel's replicas; {_ALTERNATIVE}")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("the model has lazy layers; run it once first")


def _require_one_process() -> None:
    shared = torch.distributed
    if shared.is_available() and shared.is_initialized() and shared.get_world_size() > 1:
        raise InputError(
            f"PreconditionedSGD needs all of a batch's rows in one process; {_ALTERNATIVE}"
        )


def _close(layers: Iterable[Layer]) -> None:
    for layer in layers:
        layer.close()
