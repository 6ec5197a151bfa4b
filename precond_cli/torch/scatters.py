"""`NaturalGradient`'s direction for a stack of weight matrices of one shape.

A gradient G's rows are the samples for one side, and its columns for the other. Each side keeps a
running scatter K, measured after the other side has been preconditioned, and Kaldi's smoothed
inverse S of it:

    K_left ← average of G S_right Gᵀ        S = (K / mean(diag K) + α·I)⁻¹
    K_right ← average of Gᵀ S_left G

The direction is S_left M S_right for Nesterov's momentum M, brought to a fixed size. No value is
ever read back from the device, so each special case is a `where` or a `clamp`.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

_MOST_ASPECT = 4  # A side that is longer than this times the other has too few samples.
_LEAST_STACKED_SIDE = 32  # Kernels of convolutions are shorter.

_EARLY_STEPS = 10  # Up to here, each step measures and inverts.
_MEASUREMENTS_PER_INVERSE = 4
_SCATTER_MEMORY = 0.9  # For each measurement.

_PEAK_MEMORY = 0.95
_MOST_WEIGHT = 10  # In the momentum, a gradient counts within this factor of a usual one.
_NEGLIGIBLE = 1e-12  # In the momentum or a scatter, whose sizes are about 1.

_STEP_SIZE = 0.2  # About the root mean square of Adam's step over lr, so that its rates serve.
_USUAL_WEIGHT = 0.1  # A matrix whose root mean square starts above this takes longer steps.
_LONGEST_LINE = 1.5  # The longest step of a row or column, over the average one's.


class Layout(NamedTuple):
    """A parameter as a stack of matrices. A side that is not full keeps only a diagonal."""

    matrices: int
    rows: int
    columns: int
    is_left_full: bool
    is_right_full: bool

    @property
    def state_values(self) -> int:
        left = self.rows**2 if self.is_left_full else self.rows
        right = self.columns**2 if self.is_right_full else self.columns
        return self.matrices * (self.rows * self.columns + 2 * left + 2 * right)


@lru_cache(maxsize=4096)
def layout_of(shape: tuple[int, ...], stacked: bool | None, max_side: int) -> Layout | None:
    """None for a parameter that has no two long axes."""
    lengths = [length for length in shape if length != 1]
    if len(lengths) < 2:
        return None
    if stacked is None:
        stacked = len(shape) == 3 and min(shape[1:]) >= _LEAST_STACKED_SIDE
    if stacked:
        matrices = math.prod(shape[:-2])
        rows, columns = shape[-2:]
    else:
        matrices = 1
        rows, columns = lengths[0], math.prod(lengths[1:])
    if min(rows, columns) < 2:
        return None
    longest = min(max_side, _MOST_ASPECT * min(rows, columns))
    return Layout(matrices, rows, columns, rows <= longest, columns <= longest)


class MatrixState(NamedTuple):
    """Each has the stack as its first axis. Scatters and inverses are (B, n, n), or (B, n)."""

    momentum: Tensor  # Of the gradients over their usual peak.
    log_peak: Tensor  # The running mean of the logarithm of the gradient's largest entry.
    step_size: Tensor
    left_scatter: Tensor
    left_inverse: Tensor
    right_scatter: Tensor
    right_inverse: Tensor


def initial_state(weights: Tensor, layout: Layout) -> MatrixState:
    """For weights of shape (B, rows, columns), in the type of the state."""

    def identity(length: int, is_full: bool) -> Tensor:
        ones = weights.new_ones(layout.matrices, length)
        return torch.diag_embed(ones) if is_full else ones

    left = identity(layout.rows, layout.is_left_full)
    right = identity(layout.columns, layout.is_right_full)
    size = weights.square().mean(dim=(1, 2), keepdim=True).sqrt()
    return MatrixState(
        momentum=weights.new_zeros(weights.shape),
        log_peak=torch.zeros_like(size),
        step_size=_STEP_SIZE * (size / _USUAL_WEIGHT).clamp_min(1),
        left_scatter=torch.zeros_like(left),
        left_inverse=left,
        right_scatter=torch.zeros_like(right),
        right_inverse=right,
    )


def matrix_steps(
    gradients: Tensor,
    state: MatrixState,
    *,
    step: int,
    lr: float | Tensor,
    alpha: float,
    momentum: float,
    measure_every: int,
) -> Tensor:
    """What to subtract from the weights, at a step counted from 1. It updates `state` in place."""
    G, is_usable = _in_usual_units(gradients, state.log_peak, step)
    state.momentum.lerp_(G, 1 - momentum)

    is_early = step <= _EARLY_STEPS
    if is_early or step % measure_every == 0:
        share = max(1 - _SCATTER_MEMORY, 1 / step)
        _measure(state.left_scatter, G, state.right_inverse, share)
        _measure(state.right_scatter, G.mT, state.left_inverse, share)
    if is_early or step % (measure_every * _MEASUREMENTS_PER_INVERSE) == 0:
        # What a dead unit leaves would decay into subnormal numbers, which are slow on CPUs.
        for decaying in (state.momentum, state.left_scatter, state.right_scatter):
            torch.hardshrink(decaying, _NEGLIGIBLE, out=decaying)
        _invert(state.left_scatter, alpha, out=state.left_inverse)
        _invert(state.right_scatter, alpha, out=state.right_inverse)

    ahead = G.lerp_(state.momentum, momentum)
    direction = _times(state.left_inverse, _times(state.right_inverse, ahead.mT).mT)
    return _resized(direction, torch.where(is_usable, state.step_size * lr, 0))


def _in_usual_units(gradients: Tensor, log_peak: Tensor, step: int) -> tuple[Tensor, Tensor]:
    """Each gradient over the usual peak, and whether it is finite and not zero. If not, it is 0.

    So no later product overflows or vanishes, and one spike cannot steer the momentum for long.
    """
    peak = gradients.abs().amax(dim=(1, 2), keepdim=True)
    log_now = peak.log()
    is_usable = log_now.isfinite()
    log_ratio = torch.where(is_usable, log_now - log_peak, 0)
    if step == 1:
        log_peak.copy_(log_ratio)
        log_ratio.zero_()
    log_ratio.clamp_(-math.log(_MOST_WEIGHT), math.log(_MOST_WEIGHT))
    log_peak.add_(log_ratio, alpha=max(1 - _PEAK_MEMORY, 1 / step))
    # An unusable peak is 0, ∞ or NaN, so it leaves only zeros and NaN.
    G = (gradients / peak).nan_to_num_(0.0)
    return G.mul_(log_ratio.exp_()), is_usable


def _times(inverse: Tensor, Z: Tensor) -> Tensor:
    return torch.bmm(inverse, Z) if inverse.ndim == 3 else inverse[:, :, None] * Z


def _measure(scatter: Tensor, G: Tensor, other_inverse: Tensor, share: float) -> None:
    """Move the scatter towards G S Gᵀ, scaled to a trace of 1."""
    whitened = _times(other_inverse, G.mT)
    if scatter.ndim == 2:
        diagonal = (G * whitened.mT).sum(dim=2)
        trace = diagonal.sum(dim=1, keepdim=True).clamp_min_(_NEGLIGIBLE)
        scatter.lerp_(diagonal.div_(trace), share)
        return
    product = torch.bmm(G, whitened)
    trace = product.diagonal(dim1=1, dim2=2).sum(dim=1).clamp_min_(_NEGLIGIBLE)
    scatter.lerp_(product.div_(trace.view(-1, 1, 1)), share)


def _invert(scatter: Tensor, alpha: float, *, out: Tensor) -> None:
    """Times 1 + α, which keeps its size near 1 for any α."""
    smoothing = alpha / (1 + alpha)
    if scatter.ndim == 2:
        mean = scatter.mean(dim=1, keepdim=True).clamp_min_(_NEGLIGIBLE)
        torch.reciprocal(scatter / (mean * (1 + alpha)) + smoothing, out=out)
        return
    mean = scatter.diagonal(dim1=1, dim2=2).mean(dim=1).clamp_min_(_NEGLIGIBLE)
    smoothed = scatter / (mean * (1 + alpha)).view(-1, 1, 1)
    smoothed.diagonal(dim1=1, dim2=2).add_(smoothing)
    factor, failure = torch.linalg.cholesky_ex(smoothed.mT)  # LAPACK's order, without a copy.
    # Where a tiny α is lost in rounding, the last inverse stays.
    is_sound = (failure == 0)[:, None, None]
    factor.diagonal(dim1=1, dim2=2).masked_fill_(~is_sound[:, 0], 1)
    inverse = _inverse_on_host(factor) if factor.is_cpu else _inverse_without_waiting(factor)
    torch.where(is_sound, inverse.mT, out, out=out)


def _inverse_on_host(factor: Tensor) -> Tensor:
    """It takes a third of the other's operations, but reads back whether it has failed."""
    return torch.cholesky_inverse(factor)


def _inverse_without_waiting(factor: Tensor) -> Tensor:
    identity = torch.eye(factor.shape[1], dtype=factor.dtype, device=factor.device)
    root = torch.linalg.solve_triangular(factor, identity.expand_as(factor), upper=False)
    return torch.bmm(root.mT, root)


def _resized(direction: Tensor, size: Tensor) -> Tensor:
    """To this root mean square, except that the few rows in use of an embedding don't get all."""
    _, rows, columns = direction.shape
    lines = vector_norm(direction, dim=2 if rows >= columns else 1, keepdim=True)
    average = vector_norm(lines, dim=(1, 2), keepdim=True) / math.sqrt(max(rows, columns))
    divisors = torch.maximum(average, lines / _LONGEST_LINE).clamp_min_(_NEGLIGIBLE**2)
    return direction.mul_(size * math.sqrt(min(rows, columns)) / divisors)
