"""Training with the preconditioner in PyTorch, and dumps of a model's layers."""

from precond_cli.torch.optimizer import PreconditionedSGD
from precond_cli.torch.signals import record

__all__ = ["PreconditionedSGD", "record"]
