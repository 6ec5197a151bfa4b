"""What both optimisers and `record` share: the type of their arithmetic, checks and warnings."""

import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from precond_cli.errors import InputError, NoticeKind, PrecondWarning

_MOST_NAMES = 8


def working_dtype(parameter: Tensor) -> torch.dtype:
    return torch.float64 if parameter.dtype == torch.float64 else torch.float32


@contextmanager
def own_arithmetic(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Without autograd, and without a caller's autocast, which would lower our products."""
    with torch.no_grad(), ExitStack() as stack:
        for kind in {parameter.device.type for parameter in parameters}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


class WideStateOptimizer(torch.optim.Optimizer):
    """An optimiser whose state is in `working_dtype`, even where the weights are narrower."""

    def _all_parameters(self) -> Iterator[Tensor]:
        return chain.from_iterable(group["params"] for group in self.param_groups)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch's own rounds the state to each weight's type, and shares tensors of that type."""
        saved: dict[str, Any] = {}

        def check_and_keep(_: Any, final: dict[str, Any]) -> None:
            settings = self.defaults.keys() - {"differentiable"}  # PyTorch adds that by itself.
            if any(settings - group.keys() for group in final["param_groups"]):
                raise InputError("this state_dict is another optimiser's; load only the weights")
            saved.update(final)

        # Ours are the innermost hooks, so the user's own work as usual.
        with (
            self.register_load_state_dict_pre_hook(check_and_keep),
            self.register_load_state_dict_post_hook(lambda _: self._widen(saved), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _widen(self, saved: dict[str, Any]) -> None:
        keys = chain.from_iterable(group["params"] for group in saved["param_groups"])
        for key, parameter in zip(keys, self._all_parameters(), strict=True):
            for name, value in saved["state"].get(key, {}).items():
                if isinstance(value, Tensor) and parameter.is_floating_point():
                    dtype = working_dtype(parameter)
                    self.state[parameter][name] = value.to(parameter.device, dtype, copy=True)


def require_in_range(
    name: str, value: Any, *, may_be_zero: bool = True, below: float = math.inf
) -> None:
    try:
        is_in_range = 0 <= value < below and (may_be_zero or value > 0)
    except (TypeError, RuntimeError):
        is_in_range = False
    if not is_in_range:
        least = "at least 0" if may_be_zero else "above 0"
        most = "finite" if below == math.inf else f"below {below:g}"
        raise InputError(f"{name} must be {least} and {most}, not {value!r}")


def describe_matrices(chosen: dict[str, Tensor], among: Iterable[Tensor]) -> str:
    """As in "2 weight matrices, with 40% of the matrices' values (a.weight, b.weight)"."""
    total = sum(matrix.numel() for matrix in among)
    share = 100 * sum(matrix.numel() for matrix in chosen.values()) / max(total, 1)
    names = sorted(chosen, key=lambda name: -chosen[name].numel())
    if len(names) > _MOST_NAMES:
        names = [*names[:_MOST_NAMES], "…"]
    count = "1 weight matrix" if len(chosen) == 1 else f"{len(chosen):,} weight matrices"
    return f"{count}, with {share:.3g}% of the matrices' values ({', '.join(names)})"


def warn_of_skipped(text: str, *, stacklevel: int) -> None:
    warning = PrecondWarning(text)
    warning.kind = NoticeKind.SKIPPED
    warnings.warn(warning, stacklevel=stacklevel + 1)
