"""Is this model at a saddle? PyTorch gives the products, and `landscape` the verdict."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from precond_cli.backends.cpu import CPU
from precond_cli.display.terminal import progress
from precond_cli.errors import InputError, NumericalError
from precond_cli.landscape.arithmetic.floats import EPSILON, FloatArray
from precond_cli.landscape.classify import matrix
from precond_cli.landscape.point import Basis, Classification, Kind
from precond_cli.torch.curvatures import lanczos
from precond_cli.torch.curvatures.lanczos import LARGEST, SMALLEST
from precond_cli.torch.curvatures.objective import Objective
from precond_cli.torch.curvatures.result import Curvature
from precond_cli.torch.curvatures.sandbox import Sandbox

WHOLE_UP_TO = 4000  # Parameters. The eigenvalues then take about ten seconds on one core.
_MOST_WHOLE = 20_000
_MOST_COUNT = 50
_MOST_LISTED_BATCHES = 10_000
_PRODUCT_ROUNDINGS = 32
_LEAST_NOISE = 1e-10  # Of a product in float64. To converge further would only take time.
_MOST_NOISE = 0.005  # As a share of the Hessian. In float32 it is usually near 1e-7.
_HALVINGS = 24
Advance = Callable[[float | None], None]


def curvature(
    loss: Callable[..., Tensor],
    params: Iterable[Tensor] | Mapping[str, Tensor] | Tensor,
    *,
    batches: Iterable[Any] | None = None,
    count: int = 5,
    whole: bool | None = None,
    largest_only: bool = False,
    gradient_tolerance: float | None = None,
) -> Curvature:
    """The Hessian's spectrum for these parameters, the kind of point, and the way down from it.

    `loss()` gives a scalar. With `batches`, `loss(batch)` does, and the loss is their mean.
    `count` eigenvalues are given from each end. `whole` says whether to form the whole Hessian,
    which is the default up to 4,000 parameters, or to use Lanczos. With `largest_only`, Lanczos
    stops once it has the largest. A gradient shorter than `gradient_tolerance` counts as zero.

    The model is left as it was.
    """
    if not callable(loss):
        hint = "pass a function that computes it, such as lambda: criterion(model(x), y)"
        raise InputError("the loss must be a function", hint=hint)
    if not (isinstance(count, int) and 1 <= count <= _MOST_COUNT):
        raise InputError(f"count must be a whole number from 1 to {_MOST_COUNT}, not {count!r}")
    tolerances = matrix.Tolerances(gradient=gradient_tolerance)
    given = _listed(params)
    free = list({id(tensor): tensor for tensor in given if tensor.requires_grad}.values())
    size = sum(tensor.numel() for tensor in free)
    if not size:
        hint = "an iterator such as model.parameters() can be used only once"
        raise InputError("no parameter requires a gradient", hint=None if given else hint)
    if whole is None:
        whole = size <= 2 * count or (size <= WHOLE_UP_TO and not largest_only)
    if whole and size > _MOST_WHOLE:
        raise InputError(f"the whole Hessian takes up to {_MOST_WHOLE:,} parameters, not {size:,}")
    if not whole and size <= 2 * count:
        raise InputError(f"Lanczos needs over {2 * count} parameters for this count, not {size}")
    sandbox = Sandbox()
    with sandbox.around_all_calls(free), progress("Curvature", quiet=False) as advance:
        objective = Objective(loss, free, _repeatable(batches), sandbox)
        if whole:
            found = _from_whole_hessian(objective, count, tolerances, advance)
        else:
            sides = [LARGEST] if largest_only else [LARGEST, SMALLEST]
            found = _from_products(objective, count, sides, tolerances, advance)
    if found.escape is None:
        return found
    # A frozen parameter stays where it is, and one that is listed twice moves once.
    moves = dict(zip(map(id, free), found.escape, strict=True))
    escape = [moves.pop(id(p)) if id(p) in moves else torch.zeros_like(p) for p in given]
    return replace(found, escape=escape)


def _listed(params: Iterable[Tensor] | Mapping[str, Tensor] | Tensor) -> list[Tensor]:
    if isinstance(params, nn.Module):
        raise InputError("params must be tensors, not a module", hint="pass model.parameters()")
    if isinstance(params, Tensor):
        params = [params]
    tensors = list(params.values() if isinstance(params, Mapping) else params)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            cause = f"params must be tensors, not {type(tensor).__name__}"
            raise InputError(cause, hint="pass model.parameters(), or some of them")
        if not tensor.is_leaf or tensor.is_complex():
            cause = "params must be real tensors that the loss uses, and not computed from others"
            raise InputError(cause, hint="pass whole parameters, not slices of them")
    return tensors


def _repeatable(batches: Iterable[Any] | None) -> Iterable[Any] | None:
    if not isinstance(batches, Iterator):
        return batches
    listed = list(islice(batches, _MOST_LISTED_BATCHES + 1))
    if len(listed) > _MOST_LISTED_BATCHES:
        cause = f"an iterator of batches is kept in memory, and may give {_MOST_LISTED_BATCHES:,}"
        raise InputError(cause, hint="pass a list or a DataLoader")
    return listed


def _from_whole_hessian(
    objective: Objective, count: int, tolerances: matrix.Tolerances, advance: Advance
) -> Curvature:
    H = objective.hessian(advance).cpu().double().numpy()
    advance(None)
    if not np.isfinite(H).all():
        raise NumericalError("the Hessian holds NaN or infinite values")
    _require_little_noise(max(float(matrix.skew_share(H)), _mismatch(H, objective)))
    gradient = objective.gradient.cpu().double().numpy()
    storage = matrix.Storage(objective.roundoff)
    [solved] = matrix.solve_matrices(H[None], storage, CPU, all_axes=True)
    point = matrix.classify_solved(solved, gradient, tolerances)
    way_down = None
    if matrix.clear_spectrum(solved, tolerances)[0] < 0:
        direction = torch.from_numpy(solved.axes[:, 0].copy()).to(objective.gradient)
        way_down = _way_down(objective, direction, solved.spectrum[0])
    count = min(count, objective.size)
    found = Curvature(
        kind=point.kind,
        reason=point.reason,
        value=objective.value,
        gradient_norm=math.hypot(*gradient),
        size=objective.size,
        products=objective.products,
        largest=point.eigenvalues[:count],
        smallest=point.eigenvalues[::-1][:count],
        largest_converged=(True,) * count,
        smallest_converged=(True,) * count,
        eigenvalues=point.eigenvalues,
        too_small=point.too_small,
        minimum_ratio=point.minimum_ratio,
        minimum_ratio_error=0.0,
    )
    return _with_way_down(found, way_down, objective)


def _from_products(
    objective: Objective,
    count: int,
    sides: Sequence[int],
    tolerances: matrix.Tolerances,
    advance: Advance,
) -> Curvature:
    operator = _operator(objective, advance)
    ends = lanczos.ends_of(operator, count, sides)
    _require_little_noise(ends.skew)
    highest, lowest = ends.pairs[LARGEST], ends.pairs.get(SMALLEST, [])
    top = max(abs(pair.value) for pair in highest + lowest)
    zero = operator.noise * top
    density = ratio = ratio_error = way_down = None
    at_rest = _undecided("only the largest eigenvalues were asked for")
    if lowest:
        density = lanczos.density_of(operator)
        # An eigenvalue counts as positive from the same size on as in the whole Hessian.
        positive = matrix.rounding_of_eigenvalues(
            objective.roundoff, norm=density.frobenius_norm, top=top, size=objective.size
        )
        least, most = density.share_above(positive)
        ratio = (least + most) / 2
        ratio_error = (most - least) / 2
        is_double = objective.roundoff < EPSILON
        noise = max(matrix.NOISE if is_double else matrix.NOISE_OF_SINGLES, 2 * ends.skew)
        clear = matrix.without_noise(np.array([lowest[0].value, highest[0].value]), noise)
        at_rest = _verdict_on_ends(*clear)
        if clear[0] < 0:
            way_down = _way_down(objective, lowest[0].vector, lowest[0].value)
    length = lanczos.length_of(objective.gradient)
    verdict = matrix.given_slope(
        at_rest, length=length, distance=None, top=top, tolerance=tolerances.gradient
    )
    found = Curvature(
        kind=verdict.kind,
        reason=verdict.reason,
        value=objective.value,
        gradient_norm=length,
        size=objective.size,
        products=objective.products,
        largest=tuple(pair.value if abs(pair.value) > zero else 0.0 for pair in highest),
        smallest=tuple(pair.value if abs(pair.value) > zero else 0.0 for pair in lowest),
        largest_converged=tuple(pair.is_converged for pair in highest),
        smallest_converged=tuple(pair.is_converged for pair in lowest),
        density=density,
        minimum_ratio=ratio,
        minimum_ratio_error=ratio_error,
    )
    return _with_way_down(found, way_down, objective)


def _operator(objective: Objective, advance: Advance) -> lanczos.Operator:
    # A generator of its own makes the result repeatable, and the same on every device.
    generator = torch.Generator().manual_seed(0)
    usual_products = lanczos.MOST_PRODUCTS + lanczos.DENSITY_STEPS + 50

    def product(vector: Tensor) -> Tensor:
        advance(min(objective.products / usual_products, 0.99))
        return objective.product(vector)

    def random_vector() -> Tensor:
        return torch.randn(objective.size, generator=generator, device="cpu").to(objective.gradient)

    noise = max(_PRODUCT_ROUNDINGS * objective.roundoff, _LEAST_NOISE)
    return lanczos.Operator(product, random_vector, objective.size, noise)


def _mismatch(H: FloatArray, objective: Objective) -> float:
    """Rounding that is symmetric shows in that one more product does not match the rows."""
    vector = np.random.default_rng(0).normal(size=len(H))
    product = objective.product(torch.from_numpy(vector).to(objective.gradient))
    gap = np.linalg.norm(product.cpu().numpy() - vector @ H)
    return float(gap / (np.linalg.norm(H) or 1)) / 2


def _require_little_noise(share: float) -> None:
    if share > _MOST_NOISE:
        raise NumericalError(
            f"rounding swamps the Hessian: at least {share:.1%} of it is noise",
            hint="that happens once a softmax saturates; use copy.deepcopy(model).double()",
        )


def _undecided(reason: str) -> Classification:
    return Classification(Kind.UNDECIDED, Basis.SECOND_ORDER, reason)


def _verdict_on_ends(lowest: float, highest: float) -> Classification:
    """Lanczos shows curvature that is there, and never that some is not."""
    if lowest < 0 < highest:
        return matrix.verdict_despite_noise(np.array([lowest, highest]), noise=0)
    if lowest < 0:
        return _undecided("no positive curvature was found, but Lanczos cannot prove a maximum")
    if highest > 0:
        return _undecided("no negative curvature was found, but Lanczos cannot prove a minimum")
    return _undecided("no curvature was found")


class _WayDown(NamedTuple):
    direction: Tensor
    step: float
    drop: float


def _way_down(objective: Objective, direction: Tensor, eigenvalue: float) -> _WayDown | None:
    """The step doubles for as long as the loss keeps falling, up to the weights' own length."""
    direction = direction / lanczos.length_of(direction)
    slope = float(objective.gradient @ direction)
    longest = max(1.0, math.hypot(*(float(p.detach().norm()) for p in objective.parameters)))
    steps = [2.0 ** (math.floor(math.log2(longest)) - k) for k in range(_HALVINGS, -1, -1)]
    # On shorter steps, the curvature's part of the fall would be lost in the loss's rounding.
    steps = [step for step in steps if -eigenvalue * step**2 / 2 > objective.value_noise]
    downhill = -direction if slope > 0 else direction
    for way in (downhill, -downhill):
        best = None
        for step in steps:
            drop = objective.value - objective.value_at(step * way)
            if (best.drop if best else objective.value_noise) < drop < math.inf:
                best = _WayDown(way, step, drop)
            elif best:
                break
        if best:
            return best
    return None


def _with_way_down(found: Curvature, way: _WayDown | None, objective: Objective) -> Curvature:
    if way:
        escape = objective.split(way.direction)
        return replace(found, escape=escape, escape_step=way.step, escape_drop=way.drop)
    if found.kind is Kind.SADDLE:
        reason = f"{found.reason}, but no step along the lowest's direction lowered the loss"
        return replace(found, kind=Kind.UNDECIDED, reason=reason)
    return found
