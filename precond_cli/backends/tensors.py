"""Telling PyTorch's tensors from other arrays, without importing PyTorch."""

import sys
from typing import Any


def torch_of(array: Any) -> Any:
    """The module `torch` if this is one of its tensors, and otherwise None."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return torch
    return None
