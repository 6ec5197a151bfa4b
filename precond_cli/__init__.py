"""Kaldi's leave-one-out Fisher preconditioner, its verification, and critical points of losses."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from precond_cli.errors import (
    InputError,
    NumericalError,
    PrecondError,
    PrecondWarning,
    ResourceError,
)

if TYPE_CHECKING:
    from precond_cli.api import precondition, verify
    from precond_cli.landscape.critical_points import critical_points

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "NumericalError",
    "PrecondError",
    "PrecondWarning",
    "ResourceError",
    "critical_points",
    "precondition",
    "verify",
]

# Loaded on first use, so that `precond --help` imports no NumPy.
_HOMES = {"precondition": "api", "verify": "api", "critical_points": "landscape.critical_points"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
