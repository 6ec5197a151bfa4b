"""The optimiser against a solve per row, against plain SGD, and in the loops that people write."""

import copy
import gc
import io
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from precond_cli import InputError
from precond_cli.devices.opening import open_gpu
from precond_cli.torch import PreconditionedSGD, record
from precond_cli.torch import layer as layer_module
from tests.formats.forms import read_all
from tests.truth import leave_one_out

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(input=self.layer(x).tanh()[:, :2])


class Language(nn.Module):
    """Tied weights, attention that uses a Linear's weight without calling it, and norms."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.block = nn.TransformerEncoderLayer(4, 2, 6, dropout=0, batch_first=True)
        self.head.weight = self.embedding.weight

    def forward(self, x):
        return self.head(self.block(self.embedding((x.abs() * 3).long() % 9)))


def dense(bias=True):
    return nn.Sequential(nn.Linear(4, 12, bias), nn.ReLU(inplace=True), nn.Linear(12, 3, bias))


MODELS = {
    "dense": (dense, (9, 4)),
    "leading-axes": (dense, (3, 2, 5, 4)),
    "one-row": (dense, (4,)),
    "no-bias": (lambda: dense(False), (9, 4)),
    "used-twice": (Twice, (5, 3, 4)),
    "conv1d": (lambda: nn.Conv1d(2, 3, 4, padding="same", padding_mode="reflect"), (2, 9)),
    "conv2d": (lambda: nn.Conv2d(2, 3, (2, 3), (2, 1), (1, 2), (1, 2)), (3, 2, 6, 7)),
    "grouped": (lambda: nn.Conv2d(4, 6, 2, groups=2, bias=False), (3, 4, 4, 3)),
    "conv3d": (lambda: nn.Conv3d(2, 2, 2, padding=1, groups=2), (2, 2, 3, 3, 3)),
    "language": (Language, (3, 5)),
}


def build(kind="dense", dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    make, shape = MODELS[kind]
    return make().to(device, dtype), torch.randn(shape).to(device, dtype)


def loss_of(model, x):
    return (model(x) - 0.5).sin().sum() / 10


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().double().cpu().numpy()


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def step_of(loop, kind="dense", dtype=torch.float64, **settings):
    """By how much the parameters move when `loop` has made the gradients."""
    model, x = build(kind, dtype)
    before, optimizer = flat(model), PreconditionedSGD(model, 0.5, **settings)
    loop(model, x, optimizer)
    optimizer.step()
    return before - flat(model)


def plainly(model, x, optimizer):
    loss_of(model, x).backward()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", MODELS)
def test_a_step_is_update_on_the_recorded_dump(precond, kind, device):
    model, x = build(kind, device=device)
    optimizer = PreconditionedSGD(model, 0.5, max_change=0.7)
    with record(model, "d.h5"):
        loss_of(model, x).backward()
    before = {name: (p.detach().clone(), p.grad) for name, p in model.named_parameters()}
    optimizer.step()
    settings = "--alpha", 4, "--lr", 0.5, "--max-change", 0.7
    precond("update", "d.h5:*.input", "d.h5:*.grad", *settings, "-o", "delta.npz")
    deltas = sorted(read_all("delta.npz:*delta").items())
    for name, p in model.named_parameters():
        layer, _, role = name.rpartition(".")
        own = [
            d
            for key, d in deltas
            if key.startswith((layer or "layer", "delta")) and layer != "head"
        ]
        expected = 0.5 * before[name][1].cpu().numpy()
        if own:
            expected = np.concatenate(own)[:, -1 if role == "bias" else slice(-1)].reshape(p.shape)
        moved = (before[name][0] - p.detach()).cpu().numpy()
        np.testing.assert_allclose(moved, expected, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(40, 64, 10), (128, 128, 128), (300, 20, 7)]
)
@pytest.mark.parametrize("bias", [True, False])
def test_a_step_is_the_definition(dtype, rows, inputs, outputs, bias):
    torch.manual_seed(0)
    layer, x = nn.Linear(inputs, outputs, bias, dtype=dtype), torch.rand(rows, inputs, dtype=dtype)
    g = torch.randn(rows, outputs, dtype=dtype) * torch.rand(rows, 1) ** 4
    nn.utils.vector_to_parameters(torch.zeros(len(flat(layer)), dtype=dtype), layer.parameters())
    optimizer = PreconditionedSGD(layer, 2)
    layer(x).backward(g)
    optimizer.step()
    A = leave_one_out(np.c_[x, np.ones((rows, int(bias)))], 4, rescale=True)
    B = leave_one_out(g.numpy(), 4, rescale=True)
    delta = 10 * B.T @ A / (np.linalg.norm(A, axis=1) @ np.linalg.norm(B, axis=1))
    assert error(-flat(layer), np.r_[delta[:, :inputs].ravel(), delta[:, inputs:].ravel()]) < 1e-6


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", MODELS)
def test_with_a_huge_alpha_it_is_sgd(kind, device):
    ends, settings = [], {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.01}
    for is_ours in (True, False):
        model, x = build(kind, device=device)
        if is_ours:
            optimizer = PreconditionedSGD(model, alpha=1e12, max_change=None, **settings)
        else:
            optimizer = torch.optim.SGD(model.parameters(), **settings)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 3)
        for _ in range(4):
            optimizer.zero_grad()
            loss_of(model, x).backward()
            optimizer.step()
            scheduler.step()
        ends.append(flat(model))
    np.testing.assert_allclose(*ends, atol=1e-9)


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


LOOPS = {
    "accumulating": accumulating,
    "evaluating": evaluating,
    "zero_grad": discarding(lambda model, optimizer: optimizer.zero_grad(False)),
    "model.zero_grad": discarding(lambda model, optimizer: model.zero_grad()),
    "zeros": discarding(lambda model, _: [p.grad.data.zero_() for p in model.parameters()]),
    "scaled": with_a_scaled_loss,
    "clipping": clipping,
    "reentrant": checkpointing(True),
    "checkpoint": checkpointing(False),
}


@pytest.mark.parametrize(("loop", "kind"), [*itertools.product(LOOPS, ["dense", "conv2d"])])
def test_loops_that_must_give_the_same_step(loop, kind):
    assert error(step_of(LOOPS[loop], kind), step_of(plainly, kind)) < 1e-9


def test_a_penalty_gets_plain_sgd():
    def penalised(model, x, optimizer):
        (loss_of(model, x) + 1e-4 * sum(p.square().sum() for p in model.parameters())).backward()

    def apart(model, x, optimizer):
        loss_of(model, x + 1).backward()
        model.zero_grad()
        (1e-4 * sum(p.square().sum() for p in model.parameters())).backward()
        loss_of(model, x).backward()

    for loop in (penalised, apart):
        assert error(step_of(loop), step_of(plainly, weight_decay=2e-4)) < 1e-9


def test_autocast_and_bfloat16():
    def autocasting(model, x, optimizer):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, x)
        x += 1
        loss.backward()

    exact = step_of(plainly)
    assert error(step_of(autocasting, dtype=torch.float32), exact) < 0.02
    assert error(step_of(plainly, dtype=torch.bfloat16), exact) < 0.05


def test_frozen_parameters_stay():
    model, x = build()
    model[0].requires_grad_(False)
    model[2].bias.requires_grad_(False)
    optimizer, before = PreconditionedSGD(model, 0.5), copy.deepcopy(model)
    optimizer.step(lambda: loss_of(model, x).backward())
    moved = [not torch.equal(*p) for p in zip(model.parameters(), before.parameters(), strict=True)]
    assert moved == [False, False, True, False]


def test_it_resumes_from_a_state_dict():
    def go_on(model, optimizer):
        optimizer.zero_grad()
        optimizer.step(lambda: loss_of(model, x).backward())
        return flat(model)

    (model, x), (other, _) = build(), build()
    go_on(model, optimizer := PreconditionedSGD(model, 0.5, alpha=2, momentum=0.9))
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    other.load_state_dict(weights)
    (resumed := PreconditionedSGD(other, 1)).load_state_dict(state)
    np.testing.assert_array_equal(go_on(other, resumed), go_on(model, optimizer))


def test_its_hooks_go_with_it():
    model, x = build()
    PreconditionedSGD(model, 1).step(lambda: loss_of(model, x).backward())
    gc.collect()
    assert not model[0]._forward_hooks
    assert not model[0].weight._post_accumulate_grad_hooks


def test_refusals_change_nothing(monkeypatch):
    model, x = build()
    optimizer, before = PreconditionedSGD(model, 1), flat(model)
    loss_of(model, x).backward()
    nn.utils.clip_grad_value_(model[2].parameters(), 0.01)
    with pytest.raises(InputError, match=r"2: its \.grad was changed"):
        optimizer.step()
    optimizer.zero_grad()
    loss_of(model, x * torch.nan).backward()
    with pytest.raises(InputError, match="0: NaN"):
        optimizer.step()
    np.testing.assert_array_equal(flat(model), before)
    for wrong in ((model.parameters(), 1), (model, -1), (nn.DataParallel(model), 1)):
        with pytest.raises(InputError):
            PreconditionedSGD(*wrong)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(InputError, match="one process"):
        optimizer.step()


@pytest.mark.parametrize("kind", ["dense", "grouped", "conv3d"])
def test_the_gpus_path_against_the_stand_in(stand_in, monkeypatch, kind):
    """Host tensors take the place of DLPack's, so this checks only how CuPy is driven."""

    def penalised(model, x, optimizer):
        (loss_of(model, x) + sum(p.square().sum() for p in model.parameters()) / 100).backward()

    expected, gpu = [step_of(loop, kind) for loop in (plainly, penalised)], open_gpu(0)
    monkeypatch.setattr(layer_module, "cpu_for", lambda saving: gpu)
    monkeypatch.setattr(layer_module.Layer, "_array", lambda _, t: gpu.to_device(t.numpy()))
    monkeypatch.setattr(layer_module, "from_dlpack", lambda a: torch.tensor(gpu.to_host(a)))
    for loop, step in zip((plainly, penalised), expected, strict=True):
        assert error(step_of(loop, kind), step) < 1e-9
