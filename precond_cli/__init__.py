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
    from precond_cli.api.functions import precondition, sweep, update, verify
    from precond_cli.api.results import Preconditioned, Sweep, Update, Verification
    from precond_cli.landscape.critical_points import CriticalPoints, critical_points
    from precond_cli.landscape.point import Point

__version__ = "0.2.0"
__all__ = [
    "CriticalPoints",
    "InputError",
    "NumericalError",
    "Point",
    "PrecondError",
    "PrecondWarning",
    "Preconditioned",
    "ResourceError",
    "Sweep",
    "Update",
    "Verification",
    "critical_points",
    "precondition",
    "sweep",
    "update",
    "verify",
]

# Loaded on first use, so that `precond --help` imports no NumPy.
_HOMES = {
    **dict.fromkeys(("precondition", "sweep", "update", "verify"), "api.functions"),
    **dict.fromkeys(("Preconditioned", "Sweep", "Update", "Verification"), "api.results"),
    **dict.fromkeys(("CriticalPoints", "critical_points"), "landscape.critical_points"),
    "Point": "landscape.point",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    globals()[name] = found  # So that a call in a loop does not come here again.
    return found
