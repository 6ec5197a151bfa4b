"""A drop-in for AdamW that preconditions each weight matrix from both sides, by `.grad` alone."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from precond_cli.errors import InputError
from precond_cli.torch.common import (
    WideStateOptimizer,
    own_arithmetic,
    require_in_range,
    working_dtype,
)
from precond_cli.torch.scatters import Layout, MatrixState, initial_state, layout_of, matrix_steps

Group = dict[str, Any]

# The values in the state of a batch. It is copied, which on a CPU costs more than a few more calls.
_BATCH_VALUES_ON_HOST = 1 << 18
_BATCH_VALUES_ON_DEVICE = 1 << 26

_LEAST_ALPHA = 1e-6  # A smaller one is lost in float32's rounding of the scatters.

_ADAM_MEMORY = 0.95
_ADAM_EPSILON = 1e-8
_ADAM_LARGEST_GRADIENT = 1e15  # Its square fits float32.


class NaturalGradient(WideStateOptimizer):
    """Kaldi's smoothed inverse, of running scatters of each gradient's rows and columns.

    Vectors get AdamW. A larger `measure_every` makes steps cheaper and a little worse. `stacked`
    says whether the leading axes of a weight count its matrices, as for experts; by default its
    shape decides. A side over `max_side` keeps only the diagonal of its scatter.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor,
        *,
        alpha: float = 0.5,
        momentum: float = 0.85,
        weight_decay: float = 0,
        measure_every: int = 1,
        stacked: bool | None = None,
        max_side: int = 4096,
    ) -> None:
        if isinstance(params, torch.nn.Module):
            raise InputError("NaturalGradient takes model.parameters(), not the model")
        defaults = {
            "lr": lr,
            "alpha": alpha,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "measure_every": measure_every,
            "stacked": stacked,
            "max_side": max_side,
        }
        _require_valid(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):  # Otherwise PyTorch objects.
            _require_valid(self.defaults | param_group)
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        _uncompiled(self._step_all)()
        return loss

    def _step_all(self) -> None:
        # All are checked before any is changed.
        work = [(group, list(self._batches(group))) for group in self.param_groups]
        with own_arithmetic(self._all_parameters()):
            for group, batches in work:
                for layout, parameters in batches:
                    if layout is None:
                        steps = self._vector_steps(parameters, group)
                    else:
                        steps = self._matrix_steps(parameters, group, layout)
                    if group["weight_decay"]:
                        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
                    torch._foreach_sub_(parameters, steps)

    def _batches(self, group: Group) -> Iterator[tuple[Layout | None, list[Tensor]]]:
        """The parameters that have a gradient, in runs that one set of calls can serve."""
        alike: defaultdict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        for p in group["params"]:
            if p.grad is not None and p.numel():
                _require_supported(p)
                layout = layout_of(p.shape, group["stacked"], group["max_side"])
                steps_taken = self.state.get(p, {}).get("step", 0)
                alike[layout, p.device, p.dtype, steps_taken].append(p)
        for (layout, *_), parameters in alike.items():
            length = len(parameters)
            if layout is not None:
                most = _BATCH_VALUES_ON_HOST if parameters[0].is_cpu else _BATCH_VALUES_ON_DEVICE
                length = max(1, most // layout.state_values)
            for start in range(0, len(parameters), length):
                yield layout, parameters[start : start + length]

    def _matrix_steps(self, parameters: list[Tensor], group: Group, layout: Layout) -> list[Tensor]:
        shape = layout.matrices, layout.rows, layout.columns
        states = [self.state[p] for p in parameters]
        for p, state in zip(parameters, states, strict=True):
            if not state:
                weights = p.to(working_dtype(p)).reshape(shape)
                state.update(initial_state(weights, layout)._asdict(), step=0)
            state["step"] += 1
        parts = [[state[field] for state in states] for field in MatrixState._fields]
        joined = MatrixState(*map(_joined, parts))
        steps = matrix_steps(
            _joined([_gradient_of(p).reshape(shape) for p in parameters]),
            joined,
            step=states[0]["step"],
            lr=group["lr"],
            alpha=group["alpha"],
            momentum=group["momentum"],
            measure_every=group["measure_every"],
        )
        if len(parameters) > 1:  # Then the joined state was a copy.
            for own, changed in zip(parts, joined, strict=True):
                torch._foreach_copy_(own, torch.split(changed, layout.matrices))
        return _shaped_like(parameters, steps)

    def _vector_steps(self, parameters: list[Tensor], group: Group) -> list[Tensor]:
        """Adam's."""
        flat = torch.cat([_gradient_of(p).reshape(-1) for p in parameters])
        flat.nan_to_num_(0.0, posinf=0.0, neginf=0.0)
        flat.clamp_(-_ADAM_LARGEST_GRADIENT, _ADAM_LARGEST_GRADIENT)
        gradients = _shaped_like(parameters, flat)
        states = [self.state[p] for p in parameters]
        for gradient, state in zip(gradients, states, strict=True):
            if not state:
                state["step"] = 0
                state["momentum"] = torch.zeros_like(gradient)
                state["squares"] = torch.zeros_like(gradient)
            state["step"] += 1
        step = states[0]["step"]
        momenta = [state["momentum"] for state in states]
        squares = [state["squares"] for state in states]
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        flat.square_()
        torch._foreach_lerp_(squares, gradients, 1 - _ADAM_MEMORY)

        # From here on, the gradients' memory holds the steps.
        torch._foreach_copy_(gradients, squares)
        sizes = flat.div(1 - _ADAM_MEMORY**step).sqrt_().add_(_ADAM_EPSILON)
        torch._foreach_copy_(gradients, momenta)
        flat.div_(sizes).mul_(group["lr"] / (1 - group["momentum"] ** step))
        return gradients


def _uncompiled(function: Callable[[], None]) -> Callable[[], None]:
    """`torch.compile` would trace the step anew for each count of steps."""
    disable: Callable[..., Callable[[], None]] = torch.compiler.disable
    return disable(function)


def _gradient_of(parameter: Any) -> Tensor:
    gradient: Tensor = parameter.grad
    if gradient.layout != torch.strided:
        gradient = gradient.to_dense()
    return gradient.to(working_dtype(parameter))


def _joined(stacks: list[Tensor]) -> Tensor:
    return stacks[0] if len(stacks) == 1 else torch.cat(stacks)


def _shaped_like(parameters: list[Tensor], values: Tensor) -> list[Tensor]:
    parts = values.reshape(-1).split_with_sizes([p.numel() for p in parameters])
    return [part.view(p.shape) for part, p in zip(parts, parameters, strict=True)]


def _require_valid(settings: Group) -> None:
    for name in ("lr", "alpha", "weight_decay", "max_side"):
        require_in_range(name, settings[name])
    if settings["alpha"] < _LEAST_ALPHA:
        raise InputError(f"alpha must be at least {_LEAST_ALPHA}, not {settings['alpha']!r}")
    require_in_range("momentum", settings["momentum"], below=1)
    every = settings["measure_every"]
    if not isinstance(every, int) or every < 1:
        raise InputError(f"measure_every must be a whole number from 1 up, not {every!r}")
    if settings["stacked"] not in (None, True, False):
        raise InputError(f"stacked must be True, False or None, not {settings['stacked']!r}")


def _require_supported(parameter: Tensor) -> None:
    # These mark a DTensor, and a parameter that FSDP has flattened.
    if hasattr(parameter, "placements") or hasattr(parameter, "_fsdp_flattened"):
        raise InputError(
            "NaturalGradient needs whole weight matrices, and this parameter is sharded;"
            " use DistributedDataParallel in place of FSDP or tensor parallelism"
        )
    if parameter.is_complex() or parameter.layout != torch.strided:
        raise InputError(
            f"NaturalGradient needs dense, real parameters, and one of shape"
            f" {tuple(parameter.shape)} is {parameter.dtype} in {parameter.layout}"
        )
