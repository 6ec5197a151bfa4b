"""A loss is called many times, and must leave its model as it was.

Only the loss and its parameters are given, so the modules are met as they are called.
"""

import random
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.module import register_module_forward_pre_hook


class Sandbox:
    def __init__(self) -> None:
        self.modules: dict[int, nn.Module] = {}  # Every one that was met, by its id.
        self._originals: dict[int, dict[str, Tensor | None]] = {}  # The buffers, during a call.
        self._thread = threading.get_ident()

    @contextmanager
    def around_all_calls(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        """Keeps the weights and the random state, and chooses kernels with a second derivative."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            # Importing the compiler takes seconds, and nothing is compiled unless that was done.
            if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            for device in accelerators_of(parameters):
                library = getattr(torch, device.type)
                stack.callback(library.set_rng_state, library.get_rng_state(device), device)
            # All work is on copies, so the weights come back bit for bit.
            for parameter in parameters:
                stack.callback(setattr, parameter, "data", parameter.data)
                stack.callback(setattr, parameter, "grad", parameter.grad)
                parameter.data, parameter.grad = parameter.data.clone(), None
            stack.enter_context(register_module_forward_pre_hook(self._meet))
            yield

    @contextmanager
    def around_one_call(self) -> Iterator[None]:
        """Each call gets fresh copies of the buffers, such as batch norm's statistics."""
        try:
            yield
        finally:
            for key, buffers in self._originals.items():
                for name, buffer in buffers.items():
                    self.modules[key]._buffers[name] = buffer
            self._originals.clear()

    def _meet(self, called: nn.Module, inputs: object) -> None:
        if id(called) in self._originals or threading.get_ident() != self._thread:
            return
        for module in called.modules():
            if id(module) in self._originals:
                continue
            self.modules[id(module)] = module
            self._originals[id(module)] = dict(module._buffers.items())
            for name, buffer in self._originals[id(module)].items():
                if buffer is not None:
                    module._buffers[name] = buffer.clone()
            if isinstance(module, nn.RNNBase):  # cuDNN's have no second derivative.
                torch.backends.cudnn.enabled = False


def accelerators_of(parameters: Sequence[Tensor]) -> list[torch.device]:
    devices = dict.fromkeys(parameter.device for parameter in parameters)
    return [device for device in devices if device.type != "cpu"]


def random_state(parameters: Sequence[Tensor]) -> list[bytes]:
    """Of PyTorch's generators, to tell whether a loss draws from them."""
    states = [torch.get_rng_state()]
    for device in accelerators_of(parameters):
        states.append(getattr(torch, device.type).get_rng_state(device))
    return [state.numpy().tobytes() for state in states]
