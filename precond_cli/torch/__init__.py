"""Training with the preconditioner in PyTorch, and dumps of a model's layers."""

from precond_cli.torch.natural_gradient import NaturalGradient
from precond_cli.torch.preconditioned_sgd import PreconditionedSGD
from precond_cli.torch.recording import record

__all__ = ["NaturalGradient", "PreconditionedSGD", "record"]
