"""PreconditionedSGD against a solve per row, against plain SGD, and against `update`."""

import copy
import gc
import io
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from precond_cli import InputError, PrecondWarning
from precond_cli.devices.opening import open_gpu
from precond_cli.torch import PreconditionedSGD, delta, record
from tests.formats.forms import read_all
from tests.torch.models import DEVICES, MODELS, build, error, flat, loss_of
from tests.truth import leave_one_out

pytestmark = pytest.mark.filterwarnings("ignore::precond_cli.PrecondWarning")


@pytest.mark.parametrize("device", DEVICES)
def test_a_step_is_update_on_the_recorded_dump(precond, device):
    """All the models side by side, each with some rows of padding."""
    built = {kind: build(kind, device=device) for kind in MODELS}
    model = nn.ModuleDict({kind: part for kind, (part, _) in built.items()})
    optimizer = PreconditionedSGD(model, 0.5, max_change=0.7)
    with record(model, "d.h5"):
        for part, x in built.values():
            y = part(x)
            real = torch.rand(*y.shape[:-1], 1, device=device) < 0.7
            ((y - 0.5).sin() * real / 10).sum().backward()
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    optimizer.step()
    settings = "--alpha", 4, "--lr", 0.5, "--max-change", 0.7
    precond("update", "d.h5:*.input", "d.h5:*.grad", *settings, "-o", "delta.npz")
    deltas = sorted(read_all("delta.npz:*delta").items())
    for name, p in model.named_parameters():
        layer, _, role = name.rpartition(".")
        own = [values for key, values in deltas if key.startswith((f"{layer}/", f"{layer}."))]
        expected = 0.5 * p.grad.cpu().numpy()
        if own and layer != "language.head":  # Its weight is tied.
            joined = np.concatenate(own)
            expected = joined[:, -1] if role == "bias" else joined[:, :-1].reshape(p.shape)
        moved = (before[name] - p.detach()).cpu().numpy()
        np.testing.assert_allclose(moved, expected, atol=1e-12, err_msg=name)


@pytest.mark.usefixtures("kernels")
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
    step = 10 * B.T @ A / (np.linalg.norm(A, axis=1) @ np.linalg.norm(B, axis=1))
    assert error(-flat(layer), np.r_[step[:, :inputs].ravel(), step[:, inputs:].ravel()]) < 1e-6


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


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("real_rows", [1, 2, 12])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_padding_does_not_count(real_rows, is_grouped):
    """A convolution's second group has padding of its own."""
    torch.manual_seed(0)
    groups = 2 if is_grouped else 1
    layer = nn.Conv1d(3 * groups, 2 * groups, 1, groups=groups, bias=False).double()
    x, g = torch.randn(3 * groups, 128).double(), torch.randn(2 * groups, 128).double()
    g[:2, real_rows:] = 0
    g[2:, 50:] = 0
    before, optimizer = flat(layer), PreconditionedSGD(layer, 1, max_change=None)
    layer(x).backward(g)
    optimizer.step()
    A, B = x[:3, :real_rows].T.numpy(), g[:2, :real_rows].T.numpy()
    if real_rows > 1:
        A, B = leave_one_out(A, 4, rescale=True), leave_one_out(B, 4, rescale=True)
    assert error((before - flat(layer))[:6], (B.T @ A).ravel()) < 1e-9


def test_frozen_parameters_stay():
    model, x = build()
    model[0].requires_grad_(False)
    model[2].bias.requires_grad_(False)
    optimizer, before = PreconditionedSGD(model, 0.5), copy.deepcopy(model)
    optimizer.step(lambda: loss_of(model, x).backward())
    moved = [not torch.equal(*p) for p in zip(model.parameters(), before.parameters(), strict=True)]
    assert moved == [False, False, True, False]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_it_resumes_from_a_state_dict(dtype):
    def go_on(model, optimizer):
        optimizer.zero_grad()
        optimizer.step(lambda: loss_of(model, x).backward())
        return flat(model)

    (model, x), (other, _) = build(dtype=dtype), build(dtype=dtype)
    go_on(model, optimizer := PreconditionedSGD(model, 0.5, alpha=2, momentum=0.9))
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    other.load_state_dict(weights)
    (resumed := PreconditionedSGD(other, 1)).load_state_dict(state)
    np.testing.assert_array_equal(go_on(other, resumed), go_on(model, optimizer))


@pytest.mark.parametrize("is_closed", [False, True])
def test_its_hooks_go_with_it(is_closed):
    model, x = build()
    optimizer = PreconditionedSGD(model, 1)
    optimizer.step(lambda: loss_of(model, x).backward())
    if is_closed:
        optimizer.close()
        optimizer.close()
        with pytest.raises(InputError, match="after close"):
            optimizer.step()
    else:
        del optimizer
        gc.collect()
    assert not model[0].weight._post_accumulate_grad_hooks
    saved = io.BytesIO()
    torch.save(model, saved)
    assert b"precond_cli" not in saved.getvalue()


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_no_input_outlives_autograds_own(is_checkpointed):
    model, x = build()
    optimizer, storages = PreconditionedSGD(model, 1), []
    model[2].register_forward_pre_hook(
        lambda _, args: storages.append(weakref.ref(args[0].untyped_storage()))
    )
    if is_checkpointed:
        loss = checkpoint(loss_of, model, x, use_reentrant=False)
    else:
        loss = loss_of(model, x)
    assert (storages[0]() is None) == is_checkpointed
    loss.backward()
    assert [storage() for storage in storages] == [None] * len(storages)  # Though `loss` lives.
    optimizer.step()


def test_it_warns_once_of_the_matrices_that_get_plain_sgd():
    model, x = build("language")
    with warnings.catch_warnings(record=True, action="always") as said:
        optimizer = PreconditionedSGD(model, 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(model, x).backward()
            optimizer.step()
    [warning] = said
    assert (warning.category, warning.filename) == (PrecondWarning, __file__)
    # 48 + 36 + 16 values, beside the two dense layers' 24 each.
    assert "3 weight matrices, with 67.6% of" in str(warning.message)
    for name in ("in_proj_weight", "embedding.weight", "out_proj.weight", "NaturalGradient"):
        assert name in str(warning.message)


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        (nn.Linear(2, 2).parameters(), {}, "takes the model itself"),
        (nn.LSTM(6, 4), {}, "would be plain SGD.*NaturalGradient"),
        (nn.ReLU(), {}, "would be plain SGD"),
        (nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), {}, "would be plain SGD"),
        (nn.DataParallel(nn.Linear(2, 2)), {}, "DataParallel"),
        (nn.LazyLinear(2), {}, "lazy"),
        (nn.Linear(2, 2), {"lr": -1}, "lr must be"),
        (nn.Linear(2, 2), {"lr": "1"}, "lr must be"),
        (nn.Linear(2, 2), {"alpha": 0}, "alpha must be above 0"),
        (nn.Linear(2, 2), {"max_change": float("nan")}, "max_change must be"),
    ],
)
def test_what_it_cannot_train_is_refused(model, settings, cause):
    with pytest.raises(InputError, match=cause):
        PreconditionedSGD(model, **{"lr": 1} | settings)


def test_a_second_process_is_refused(monkeypatch):
    optimizer = PreconditionedSGD(nn.Linear(2, 2), 1)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(InputError, match="one process"):
        optimizer.step()


@pytest.mark.parametrize("kind", ["dense", "grouped", "conv3d"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_the_gpus_path_against_the_stand_in(stand_in, monkeypatch, kind, is_padded):
    """Host tensors take the place of DLPack's, so this checks only how CuPy is driven."""

    def step():
        model, x = build(kind)
        before, optimizer = flat(model), PreconditionedSGD(model, 0.5)
        y = model(x)
        (y.relu() if is_padded else y).square().sum().backward()
        optimizer.step()
        return before - flat(model)

    expected, gpu = step(), open_gpu(0)
    monkeypatch.setattr(delta, "cpu_for", lambda saving: gpu)
    monkeypatch.setattr(delta, "_as_array", lambda _, tensor: gpu.to_device(tensor.numpy()))
    monkeypatch.setattr(delta, "from_dlpack", lambda array: torch.tensor(gpu.to_host(array)))
    assert error(step(), expected) < 1e-9
