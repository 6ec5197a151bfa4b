"""PreconditionedSGD in the loops that people write: the right step, or a clear error."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from precond_cli import InputError
from precond_cli.torch import PreconditionedSGD
from tests.torch.models import DEVICES, build, error, flat, loss_of


def step_of(loop, kind="dense", dtype=torch.float64):
    """By how much the parameters move when `loop` has made the gradients."""
    model, x = build(kind, dtype)
    before, optimizer = flat(model), PreconditionedSGD(model, 0.5)
    loop(model, x, optimizer)
    optimizer.step()
    return before - flat(model)


def plainly(model, x, optimizer):
    loss_of(model, x).backward()


def accumulating(model, x, optimizer):
    buffer = torch.empty_like(x[:3])
    for part in x.split(3):
        loss_of(model, buffer.copy_(part)).backward()


def evaluating(model, x, optimizer):
    with torch.inference_mode():
        model(x + 1)
    model(x + 2)
    torch.autograd.grad(loss_of(model, x + 3), list(model.parameters()))
    loss_of(model, x).backward()
    torch.autograd.grad(loss_of(model, probe := x.clone().requires_grad_()), probe)
    loss_of(copy.deepcopy(model), x + 4).backward()
    torch.func.jacrev(model)(x + 5)
    with forward_ad.dual_level():
        model(forward_ad.make_dual(x + 6, x))


def discarding(how):
    def loop(model, x, optimizer):
        loss_of(model, x + 1).backward()
        how(model, optimizer)
        loss_of(model, x).backward()

    return loop


def with_a_scaled_loss(model, x, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model, x)).backward()
    scaler.unscale_(optimizer)


def clipping(model, x, optimizer):
    loss_of(model, x).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1e9)
    model.zero_grad()
    (1e8 * loss_of(model, x)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), norm)


def checkpointing(reentrant):
    def loop(model, x, optimizer):
        checkpoint(loss_of, model, x.requires_grad_(), use_reentrant=reentrant).backward()

    return loop


def reusing_the_gradients_tensor(model, x, optimizer):
    buffer = torch.empty_like(model(x[:1]))
    for row in x.split(1):
        y = model(row)
        y.backward(buffer.copy_((y.detach() - 0.5).cos() / 10))


def with_two_losses(model, x, optimizer):
    y = model(x)
    y.square().sum().backward(retain_graph=True)
    ((y - 0.5).sin().sum() / 10 - y.square().sum()).backward()


def with_a_hook_on_the_output(model, x, optimizer):
    y = model(x)
    y.register_hook(torch.neg)
    (-(y - 0.5).sin().sum() / 10).backward()


LOOPS = {
    "accumulating": accumulating,
    "evaluating": evaluating,
    "zero_grad": discarding(lambda model, optimizer: optimizer.zero_grad(False)),
    "model.zero_grad": discarding(lambda model, optimizer: model.zero_grad()),
    "zeros": discarding(lambda model, _: [p.grad.data.zero_() for p in model.parameters()]),
    "reused": reusing_the_gradients_tensor,
    "two-losses": with_two_losses,
    "hook": with_a_hook_on_the_output,
    "scaled": with_a_scaled_loss,
    "clipping": clipping,
    "reentrant": checkpointing(True),
    "checkpoint": checkpointing(False),
}


@pytest.mark.parametrize("kind", ["dense", "no-bias", "conv2d"])
@pytest.mark.parametrize("loop", LOOPS)
def test_loops_that_must_give_the_same_step(loop, kind):
    assert error(step_of(LOOPS[loop], kind), step_of(plainly, kind)) < 1e-9


def test_a_layer_both_inside_and_outside_a_checkpoint():
    def directly(model, x, optimizer):
        model.layer(model.layer(x).tanh()).square().sum().backward()

    def partly(model, x, optimizer):
        inner = checkpoint(model.layer, x.requires_grad_(), use_reentrant=True)
        model.layer(inner.tanh()).square().sum().backward()

    assert error(step_of(partly, "used-twice"), step_of(directly, "used-twice")) < 1e-9


def masked_by_a_hook(layer, x):
    layer.weight.register_hook(lambda gradient: gradient.masked_fill(torch.arange(6) == 0, 0))
    loss_of(layer, x).backward()


def partly_zeroed(layer, x):
    loss_of(layer, x).backward()
    layer.weight.grad[:, :3] = 0


def with_only_the_bias_changed(layer, x):
    loss_of(layer, x).backward()
    layer.bias.grad.zero_()


def clipped_by_value(layer, x):
    loss_of(layer, x).backward()
    nn.utils.clip_grad_value_(layer.parameters(), 0.1)


def with_a_small_penalty(layer, x):
    (loss_of(layer, x) + 1e-3 * layer.weight.square().sum()).backward()


def with_a_penalty_alone(layer, x):
    loss_of(layer, x).backward()
    layer.zero_grad()
    layer(x)
    layer.weight.square().sum().backward()


def with_a_gradient_penalty(layer, x):
    [slope] = torch.autograd.grad(loss_of(layer, x.requires_grad_()), x, create_graph=True)
    slope.square().sum().backward()


def scaled_between_passes(layer, x):
    loss_of(layer, x).backward()
    nn.utils.clip_grad_norm_(layer.parameters(), 0.1)
    loss_of(layer, x.flip(1)).backward()


def with_a_nan(layer, x):
    loss_of(layer, x * torch.nan).backward()


@pytest.mark.parametrize("outputs", [1, 4])
@pytest.mark.parametrize(
    "loop",
    [
        masked_by_a_hook,
        partly_zeroed,
        with_only_the_bias_changed,
        clipped_by_value,
        with_a_small_penalty,
        with_a_penalty_alone,
        with_a_gradient_penalty,
        scaled_between_passes,
        with_a_nan,
    ],
)
def test_loops_that_are_refused_change_nothing(loop, outputs):
    torch.manual_seed(0)
    model = nn.ModuleDict({"sound": nn.Linear(6, 2), "last": nn.Linear(6, outputs)})
    x = torch.randn(24, 6) * torch.tensor([3, 2, 1, 1, 0.3, 0.1])
    before, optimizer = flat(model), PreconditionedSGD(model, 0.1)
    loss_of(model["sound"], x).backward()
    loop(model["last"], x)
    cause = "NaN" if loop is with_a_nan else ".*NaturalGradient"
    with pytest.raises(InputError, match=f"^last: {cause}"):
        optimizer.step()
    np.testing.assert_array_equal(flat(model), before)


def test_an_input_that_is_overwritten_too_soon_is_refused():
    model, x = build()
    optimizer = PreconditionedSGD(model, 1)
    loss = loss_of(model, x)
    x += 1
    with pytest.raises(InputError, match=r"^0: its input was changed"):
        loss.backward()
    optimizer.close()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1, 1e-6])
def test_rounding_is_no_fault(dtype, size):
    """With many rows, many passes, terms that cancel, and gradients that float16 hardly holds."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(24, 1))
    optimizer = PreconditionedSGD(model.to(dtype), 0.1)
    for passes, rows in ((1, 512), (40, 4)):
        optimizer.zero_grad()
        for _ in range(passes):
            (size * model(torch.randn(rows, 2, 8).to(dtype)).float().square().mean()).backward()
        optimizer.step()
    assert np.isfinite(flat(model)).all()


def test_it_comes_to_rest_at_the_least_loss_without_a_false_alarm():
    torch.manual_seed(0)
    layer = nn.Linear(2, 1)
    x, y = torch.randn(50, 2), torch.randn(50, 1)
    optimizer = PreconditionedSGD(layer, 0.4, alpha=1e9)
    for _ in range(80):
        optimizer.zero_grad()
        (layer(x) - y).square().mean().backward()
        optimizer.step()
    least, *_ = np.linalg.lstsq(np.c_[x, np.ones(50)], y.numpy())
    assert error(flat(layer), least.ravel()) < 1e-5


def test_bfloat16_weights():
    assert error(step_of(plainly, dtype=torch.bfloat16), step_of(plainly)) < 0.05


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_around_the_whole_step_changes_nothing(device):
    """The model stays in float32 here, so the check of `.grad` is at its strictest."""
    ends = []
    for is_enabled in (False, True):
        model, x = build(dtype=torch.float32, device=device)
        optimizer = PreconditionedSGD(model, 0.5)
        loss_of(model, x).backward()
        with torch.autocast(device, torch.bfloat16, enabled=is_enabled):
            optimizer.step()
        ends.append(flat(model))
    np.testing.assert_array_equal(*ends)


@pytest.mark.parametrize("device", DEVICES)
def test_backward_and_step_inside_autocast(device):
    model, x = build(dtype=torch.float32, device=device)
    before, optimizer = flat(model), PreconditionedSGD(model, 0.5)
    with torch.autocast(device, torch.bfloat16):
        loss = loss_of(model, x)
        x += 1  # The layer has used a copy.
        loss.backward()
        optimizer.step()
    assert error(before - flat(model), step_of(plainly)) < 0.02


@pytest.mark.parametrize("when", ["before", "after", "fullgraph"])
def test_a_compiled_model_gets_the_step_or_an_error(when):
    torch.compiler.reset()
    model, x = build()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=when == "fullgraph")
    if when == "before":
        compiled(x)
    before, optimizer = flat(model), PreconditionedSGD(model, 0.5)
    loss_of(compiled, x).backward()
    if when == "after":
        optimizer.step()
        assert error(before - flat(model), step_of(plainly)) < 1e-9
    else:
        with pytest.raises(InputError, match=r"compiled.*NaturalGradient"):
            optimizer.step()
