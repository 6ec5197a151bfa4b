"""Training with the preconditioner in PyTorch, dumps of a model's layers, and its curvature."""

from precond_cli.torch.curvatures.measure import curvature
from precond_cli.torch.natural_gradient import NaturalGradient
from precond_cli.torch.preconditioned_sgd import PreconditionedSGD
from precond_cli.torch.recording import record

__all__ = ["NaturalGradient", "PreconditionedSGD", "curvature", "record"]
