"""NaturalGradient against its definition, and on awkward parameters and gradients."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from precond_cli import InputError
from precond_cli.torch import NaturalGradient, natural_gradient, scatters
from tests.torch.models import DEVICES, build, error, flat, loss_of


def moves(gradients, start=None, dtype=torch.float64, device="cpu", **settings):
    """By how much each gradient in turn moves one parameter, at a rate of 1."""
    start = torch.zeros(gradients[0].shape) if start is None else start
    p = nn.Parameter(start.to(device, dtype, copy=True))
    optimizer, found = NaturalGradient([p], 1, **settings), []
    for gradient in gradients:
        before = p.detach().clone()
        p.grad = gradient.to(device, dtype, copy=True)
        optimizer.step()
        torch.testing.assert_close(p.grad, gradient.to(p), rtol=0, atol=0, equal_nan=True)
        found.append(before - p.detach())
    return torch.stack(found).double().cpu().numpy()


def random_gradients(*shape, count=22):
    """Of uneven rows and sizes."""
    torch.manual_seed(0)
    rows = torch.randn(shape[0], *[1] * (len(shape) - 1)).exp()
    return [torch.randn(shape).double() * rows * torch.randn(()).exp() for _ in range(count)]


def by_the_definition(gradients, *, full, size=0.2, alpha=0.5, momentum=0.85, every=1):
    """As docs/training.md has it, with a solve in place of each inverse."""
    shape = gradients[0].shape
    K, smoothed = [np.zeros((n, n)) for n in shape], [np.eye(n) for n in shape]
    M, usual = 0, float(gradients[0].abs().max())
    for step, gradient in enumerate(map(np.asarray, gradients), start=1):
        peak = abs(gradient).max()
        weight = np.clip(peak / usual, 0.1, 10)
        usual *= weight ** max(0.05, 1 / step)
        G = weight * gradient / peak
        M = momentum * M + (1 - momentum) * G
        if step <= 10 or step % every == 0:
            for side, R in enumerate((G, G.T)):
                scatter = R @ np.linalg.solve(smoothed[1 - side], R.T)
                scatter = scatter if full[side] else np.diag(np.diag(scatter))
                K[side] += max(0.1, 1 / step) * (scatter / np.trace(scatter) - K[side])
        if step <= 10 or step % (4 * every) == 0:
            smoothed = [k + alpha * np.diag(k).mean() * np.eye(len(k)) for k in K]
        ahead = momentum * M + (1 - momentum) * G
        D = np.linalg.solve(smoothed[0], np.linalg.solve(smoothed[1], ahead.T).T)
        D /= np.sqrt(np.mean(D**2))
        lines = np.sqrt(np.mean(D**2, axis=1 if shape[0] >= shape[1] else 0, keepdims=True))
        yield size * D / np.maximum(1, lines / 1.5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
@pytest.mark.parametrize(
    ("shape", "full"),
    [((7, 7), (1, 1)), ((5, 20), (1, 1)), ((41, 10), (0, 1)), ((3, 13), (1, 0))],
)
def test_its_steps_are_the_definition(device, dtype, tolerance, shape, full):
    gradients = random_gradients(*shape)
    expected = list(by_the_definition(gradients, full=full))
    assert error(moves(gradients, dtype=dtype, device=device), expected) < tolerance


def test_its_settings_act_as_defined():
    gradients, start = random_gradients(6, 9, count=30), torch.full((6, 9), 0.5)
    found = moves(gradients, start, alpha=2, momentum=0.5, measure_every=3, max_side=8)
    expected = by_the_definition(gradients, full=(1, 0), size=1, alpha=2, momentum=0.5, every=3)
    assert error(found, list(expected)) < 1e-10


def test_the_inverse_of_other_devices_gives_the_same_steps(monkeypatch):
    monkeypatch.setattr(scatters, "_inverse_on_host", scatters._inverse_without_waiting)
    gradients = random_gradients(5, 20)
    assert error(moves(gradients), list(by_the_definition(gradients, full=(1, 1)))) < 1e-10


@pytest.mark.parametrize("shape", [(), (5,), (1, 5), (1, 1, 5), (5, 1, 1, 1)])
def test_vectors_get_adamw(shape):
    torch.manual_seed(0)
    ours = nn.Parameter(torch.randn(shape, dtype=torch.float64))
    theirs = copy.deepcopy(ours)
    optimizers = [
        NaturalGradient([ours], 0.1, weight_decay=0.3),
        torch.optim.AdamW([theirs], 0.1, betas=(0.85, 0.95), weight_decay=0.3),
    ]
    for _ in range(8):
        ours.grad = theirs.grad = torch.randn_like(ours)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=0)


def test_weight_decay_is_decoupled():
    gradients, start = random_gradients(4, 4, count=1), torch.eye(4).double()
    decay = moves(gradients, start, weight_decay=0.25) - moves(gradients, start)
    np.testing.assert_allclose(decay[0], 0.25 * start, atol=1e-14)


@pytest.mark.parametrize(
    ("shape", "stacked", "matrices"),
    [
        ((6, 4, 3), None, (1, 6, 12)),
        ((6, 2, 3, 3), None, (1, 6, 18)),
        ((1, 9, 5), None, (1, 9, 5)),
        ((3, 32, 40), None, (3, 32, 40)),
        ((3, 32, 40), False, (1, 3, 1280)),
        ((2, 3, 4, 5), True, (6, 4, 5)),
    ],
)
def test_kernels_are_flattened_and_experts_are_apart(shape, stacked, matrices):
    gradients = random_gradients(*shape, count=3)
    found = moves(gradients, stacked=stacked).reshape(3, *matrices)
    for k in range(matrices[0]):
        alone = moves([gradient.reshape(matrices)[k] for gradient in gradients])
        assert error(found[:, k], alone) < 1e-10


@pytest.mark.parametrize("batch_values", [1, 400, 1 << 20])
def test_no_parameter_depends_on_the_others(monkeypatch, batch_values):
    """Equal shapes share their calls, also when some of them miss a step."""
    monkeypatch.setattr(natural_gradient, "_BATCH_VALUES_ON_HOST", batch_values)
    torch.manual_seed(0)
    shapes = [(6, 6)] * 4 + [(6, 3, 2), (6,), (4,), (0, 3)]
    together = [nn.Parameter(torch.randn(shape).double()) for shape in shapes]
    apart = copy.deepcopy(together)
    optimizers = [NaturalGradient(some, 0.1) for some in (together, *([p] for p in apart))]
    for _ in range(14):
        for a, b in zip(together, apart, strict=True):
            a.grad = b.grad = torch.randn_like(a) if torch.rand(()) < 0.9 else None
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together, apart, rtol=0, atol=1e-12)


@pytest.mark.parametrize("scale", [1e-36, 1e35])
@pytest.mark.parametrize("shape", [(6, 5), (40, 3)])
def test_the_scale_of_the_gradients_does_not_matter(scale, shape):
    gradients = random_gradients(*shape)
    found = moves([gradient * scale for gradient in gradients], dtype=torch.float32)
    assert error(found, moves(gradients)) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("value", [0, 1e-45, 3.4e38, torch.inf, torch.nan])
@pytest.mark.parametrize("when", [0, 11])
def test_it_recovers_from_any_gradient(device, value, when):
    torch.manual_seed(0)
    targets = [torch.randn(shape, device=device) / 10 for shape in ((6, 5), (40, 3), (5,))]
    parameters = [nn.Parameter(torch.zeros_like(target)) for target in targets]
    optimizer = NaturalGradient(parameters, 0.05)
    for step in range(80):
        for p, target in zip(parameters, targets, strict=True):
            p.grad = torch.full_like(p, value) if step == when else p.detach() - target
        optimizer.param_groups[0]["lr"] = 0.05 * (1 - step / 80)
        optimizer.step()
    for p, target in zip(parameters, targets, strict=True):
        assert all(torch.as_tensor(v).isfinite().all() for v in optimizer.state[p].values())
        is_slowed = p.ndim == 1 and value == 3.4e38  # As in Adam, until its squares forget it.
        assert (p - target).abs().max() < (1 if is_slowed else 0.02)


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_a_matrix_stays_where_its_gradient_is_zero_or_not_finite(value):
    gradients = random_gradients(5, 4, count=3)
    gradients[2][0, 0] = value
    if value == 0:
        gradients[2].zero_()
    assert not moves(gradients)[2].any()


@pytest.mark.parametrize("alpha", [1e-6, 1e20])
def test_any_alpha_gives_steps_of_the_usual_size(alpha):
    gradients = [torch.arange(1.0, 21)[:, None] * torch.ones(20, 20)] * 13  # Of rank one.
    sizes = np.sqrt(np.mean(moves(gradients, dtype=torch.float32, alpha=alpha) ** 2, axis=(1, 2)))
    assert ((sizes > 0.05) & (sizes < 0.2001)).all()


def test_a_scatter_that_cannot_be_inverted_leaves_the_last_inverse():
    scatter = torch.tensor([[[1.0, 3], [3, 1]], [[1, 0], [0, 1]]])
    inverse = torch.full((2, 2, 2), 7.0)
    scatters._invert(scatter, 0.5, out=inverse)
    torch.testing.assert_close(inverse, torch.stack([torch.full((2, 2), 7.0), torch.eye(2)]))


def test_a_dead_unit_leaves_no_subnormal_numbers():
    p = nn.Parameter(torch.zeros(4, 4))
    optimizer = NaturalGradient([p], 0.01, momentum=0.1)
    for step in range(40):  # By then it would have decayed to 1e-39.
        p.grad = torch.ones(4, 4)
        if step:
            p.grad[0] = 0
        optimizer.step()
    assert not optimizer.state[p]["momentum"][0, 0].any()


def test_sparse_gradients_are_as_dense_ones():
    ends = []
    for is_sparse in (False, True):
        torch.manual_seed(0)
        embedding = nn.Embedding(50, 4, sparse=is_sparse)
        optimizer = NaturalGradient(embedding.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            embedding(torch.tensor([3, 7, 3])).sin().sum().backward()
            optimizer.step()
        ends.append(flat(embedding))
    np.testing.assert_array_equal(*ends)


@pytest.mark.parametrize(
    ("shape", "most"),
    [((50_000, 768), 1.04), ((1024, 1024), 5.01), ((1024, 4096), 9.51), ((8192, 8192), 1.01)],
)
def test_its_state_is_bounded_and_a_step_reads_nothing_back(shape, most):
    """The meta device has no values, so any `item` or `if` on a tensor would raise."""
    parameters = [nn.Parameter(torch.empty(each, device="meta")) for each in (shape, (7,))]
    optimizer = NaturalGradient(parameters, 0.1)
    for p in parameters:
        p.grad = torch.empty_like(p)
    with Recorder() as recorder:
        optimizer.step()
    assert recorder.names.isdisjoint({"cholesky_inverse", "_linalg_check_errors", "nonzero"})
    state = optimizer.state[parameters[0]]
    values = sum(torch.as_tensor(value).numel() for value in state.values())
    assert values < most * parameters[0].numel()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_never_waits_for_the_gpu(dtype):
    shapes = [(64, 64), (64, 64), (600, 200), (5000, 16), (4, 32, 48), (8, 4, 3, 3), (64,)]
    parameters = [nn.Parameter(torch.randn(shape).to("cuda", dtype)) for shape in shapes]
    optimizer = NaturalGradient(parameters, 0.01, weight_decay=0.1)
    for p in parameters:
        p.grad = torch.randn_like(p)
    optimizer.step()  # The libraries start.
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(12):
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(p.isfinite().all() for p in parameters)


def train(model, optimizer, x, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        optimizer.step(lambda: loss_of(model, x).backward())
    return flat(model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_checkpoint_resumes_to_the_same_bits(device, dtype):
    (model, x), (other, _) = build("language", dtype, device), build("language", dtype, device)
    optimizer = NaturalGradient(model.parameters(), 0.01, alpha=1, weight_decay=0.1)
    train(model, optimizer, x, 13)
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    other.load_state_dict(weights)
    resumed = NaturalGradient(other.parameters(), 1)
    resumed.load_state_dict(state)
    values = [value for own in resumed.state.values() for value in own.values()]
    assert {value.dtype for value in values if torch.is_tensor(value)} == {torch.float32}
    np.testing.assert_array_equal(train(other, resumed, x, 5), train(model, optimizer, x, 5))


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_around_the_step_changes_nothing(device):
    gradients, settings = random_gradients(6, 5, count=3), {"dtype": torch.float32}
    with torch.autocast(device, torch.bfloat16):
        found = moves(gradients, device=device, **settings)
    np.testing.assert_array_equal(found, moves(gradients, device=device, **settings))


@pytest.mark.parametrize(
    "wrong",
    [
        {"lr": -1},
        {"lr": float("nan")},
        {"alpha": 0},
        {"momentum": 1},
        {"weight_decay": None},
        {"measure_every": 0},
        {"measure_every": 1.5},
        {"stacked": "yes"},
        {"max_side": -1},
    ],
)
def test_wrong_settings_are_refused_also_in_a_group(wrong):
    parameters, [name] = [nn.Parameter(torch.ones(2))], wrong
    with pytest.raises(InputError, match=f"^{name} must be"):
        NaturalGradient(parameters, **{"lr": 1} | wrong)
    with pytest.raises(InputError, match=f"^{name} must be"):
        NaturalGradient([{"params": parameters} | wrong], 1)


def test_what_it_cannot_take_is_refused_before_any_change():
    layer, odd = nn.Linear(2, 2), nn.Parameter(torch.ones(2, 2) * 1j)
    with pytest.raises(InputError, match="not the model"):
        NaturalGradient(layer, 1)
    optimizer = NaturalGradient([{"params": layer.parameters()}, {"params": [odd]}], 1)
    before = flat(layer)
    (layer(torch.ones(2)).sum() + odd.abs().sum()).backward()
    with pytest.raises(InputError, match="real parameters"):
        optimizer.step()
    np.testing.assert_array_equal(flat(layer), before)
    with pytest.raises(InputError, match="another optimiser's"):
        optimizer.load_state_dict(torch.optim.AdamW(layer.parameters()).state_dict())
