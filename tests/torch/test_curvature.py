"""`curvature` against dense float64 Hessians, and against spectra that are known."""

import copy
import os
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from precond_cli import InputError, NumericalError
from precond_cli.display import terminal
from precond_cli.torch import curvature
from precond_cli.torch.curvatures import lanczos
from tests.truth import ROOT

X, Y = torch.randn(24, 14, generator=torch.Generator().manual_seed(0)).split([12, 2], dim=1)
ROUTES = pytest.mark.parametrize("whole", [True, False], ids=["whole", "lanczos"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Attention(nn.Module):
    """With four axes, the CPU takes its fused kernel."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(4, 12), nn.Linear(12, 2)

    def forward(self, x):
        q, k, v = self.qkv(x.view(-1, 1, 3, 4)).chunk(3, dim=-1)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).flatten(1))


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x.view(-1, 4, 3))[0][:, -1]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(12, 12), nn.Linear(12, 12)
        self.up.weight = self.down.weight

    def forward(self, x):
        return self.up(self.down(x).tanh())[:, :2]


def dense(*middle):
    return nn.Sequential(nn.Linear(12, 6), *middle, nn.Tanh(), nn.Linear(6, 2))


MODELS = {
    "dense": dense,
    "convolutional": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 3, 4)), nn.Conv2d(1, 4, 2), nn.GELU(), nn.Flatten(), nn.Linear(24, 2)
    ),
    "attention": Attention,
    "batch norm": lambda: dense(nn.BatchNorm1d(6)),
    "lstm": lambda: Recurrent(3, 2, batch_first=True),
    "tied": Tied,
}


def loss_of(model):
    return lambda: F.mse_loss(model(X), Y)


def flat(tensors):
    return torch.cat([tensor.detach().ravel() for tensor in tensors]).double().numpy()


def in_float64(model):
    """The loss as a function of one vector, and its Hessian at the model's weights."""
    twin = copy.deepcopy(model).double()
    named = dict(twin.named_parameters())

    def loss(vector):
        parts = zip(named.items(), vector.split([p.numel() for p in named.values()]), strict=True)
        weights = {name: part.view_as(p) for (name, p), part in parts}
        return F.mse_loss(torch.func.functional_call(twin, weights, X.double()), Y.double())

    with sdpa_kernel(SDPBackend.MATH):
        H = torch.autograd.functional.hessian(loss, torch.tensor(flat(named.values())))
    return lambda vector: loss(torch.tensor(vector)).item(), H.numpy()


@pytest.mark.parametrize("name", MODELS)
def test_both_routes_agree_with_a_dense_float64_hessian(name):
    model = MODELS[name]()
    true_loss, H = in_float64(model)
    spectrum, weights = np.linalg.eigvalsh(H), flat(model.parameters())
    top = abs(spectrum).max()
    whole, rough = (curvature(loss_of(model), model.parameters(), whole=w) for w in (None, False))
    assert whole.eigenvalues == pytest.approx(spectrum[::-1], abs=2e-6 * top)
    assert (spectrum > 2e-6 * top).mean() <= whole.minimum_ratio <= (spectrum > 1e-9 * top).mean()
    assert rough.eigenvalues is None
    assert abs(rough.minimum_ratio - whole.minimum_ratio) <= rough.minimum_ratio_error
    for found in (whole, rough):
        assert found.largest == pytest.approx(spectrum[::-1][:5], rel=1e-4)
        assert found.smallest == pytest.approx(spectrum[:5], rel=1e-4)
        assert all(found.largest_converged + found.smallest_converged)
        assert found.value == pytest.approx(true_loss(weights))
        assert found.kind == "not-critical"
        assert f"the gradient's length is {found.gradient_norm:.3g}" in found.reason
        escape = flat(found.escape)
        assert (escape @ escape, escape @ H @ escape) == pytest.approx((1, spectrum[0]), rel=1e-4)
        lower = true_loss(weights + found.escape_step * escape)
        assert found.value - lower == pytest.approx(found.escape_drop, abs=1e-6)


def quadratic(spectrum, dtype=torch.float32):
    """At its critical point, with the axes turned by a reflection."""
    w = torch.zeros(len(spectrum), dtype=dtype, requires_grad=True)
    u = F.normalize(torch.randn(len(spectrum), dtype=dtype), dim=0)
    spectrum = torch.as_tensor(spectrum, dtype=dtype)
    return lambda: 1 + spectrum @ (w - 2 * (u @ w) * u) ** 2 / 2, [w]


def test_a_large_known_spectrum(tmp_path):
    bulk = np.r_[np.linspace(-1, -0.1, 30_000), np.linspace(0.1, 1, 70_000)]
    found = curvature(*quadratic(np.r_[9, 7, 7, 7, 5, 4, -2, -3, -4, -6, -6, -8, bulk]))
    assert found.largest == pytest.approx([9, 7, 7, 7, 5], rel=1e-5)
    assert found.smallest == pytest.approx([-8, -6, -6, -4, -3], rel=1e-5)
    assert abs(found.minimum_ratio - 0.7) <= found.minimum_ratio_error < 0.02
    assert found.kind == "saddle"
    assert found.escape_drop == pytest.approx(8 * found.escape_step**2 / 2, rel=1e-4)
    assert "as an estimate" in str(found)
    found.plot(tmp_path / "density.svg")
    assert "eigenvalues in each bar" in (tmp_path / "density.svg").read_text()


@pytest.mark.parametrize("seed", range(6))
def test_random_spectra_with_repeats_in_the_least_memory(seed, monkeypatch):
    monkeypatch.setattr(lanczos, "_BASIS_BYTES", 0)
    rng = np.random.default_rng(seed)
    distinct = rng.standard_t(2, size=[2, 7, 300][seed % 3])
    spectrum = np.sort(np.r_[np.repeat(distinct, rng.integers(1, 4, len(distinct))), [0] * 40])
    problem = quadratic(spectrum, [torch.float32, torch.float64][seed % 2])
    found, top = curvature(*problem, whole=False), abs(spectrum).max()
    assert found.largest == pytest.approx(spectrum[::-1][:5], rel=1e-3, abs=1e-5 * top)
    assert found.smallest == pytest.approx(spectrum[:5], rel=1e-3, abs=1e-5 * top)
    assert abs(found.minimum_ratio - (spectrum > 0).mean()) <= found.minimum_ratio_error
    quick = curvature(*problem, largest_only=True)
    assert quick.largest == pytest.approx(found.largest, rel=1e-3, abs=1e-5 * top)
    assert (quick.kind, quick.smallest, quick.minimum_ratio) == ("undecided", (), None)


@pytest.mark.parametrize(("sign", "kind"), [(1, "minimum"), (-1, "maximum")])
def test_only_the_whole_hessian_proves_an_extremum(sign, kind):
    problem = quadratic(sign * np.geomspace(0.1, 10, 40))
    whole, rough = curvature(*problem), curvature(*problem, whole=False)
    assert (whole.kind, rough.kind) == (kind, "undecided")
    assert f"cannot prove a {kind}" in rough.reason
    assert (whole.escape is None) == (rough.escape is None) == (kind == "minimum")


@ROUTES
def test_no_saddle_without_a_lower_loss(whole):
    loss, params = quadratic(np.linspace(-1, 1, 20))
    found = curvature(lambda: loss() + 1e9, params, whole=whole)
    assert found.smallest[0] == pytest.approx(-1)
    assert (found.kind, found.escape, found.escape_drop) == ("undecided", None, None)


def test_what_has_not_converged_is_marked(monkeypatch):
    monkeypatch.setattr(lanczos, "MOST_PRODUCTS", 20)
    found = curvature(*quadratic(np.r_[9, np.linspace(-1, 1, 5000)]))
    assert found.largest_converged == (True, False, False, False, False)
    assert not any(found.smallest_converged)
    assert re.search(r"largest +9, ~0\.9", str(found))


@ROUTES
def test_a_hessian_that_is_lost_in_rounding_is_refused(whole):
    labels = torch.arange(6)
    x = torch.randn(6, 8)
    w = (x.pinverse() @ (17 * F.one_hot(labels) + torch.randn(6, 6) / 3)).requires_grad_()
    with pytest.raises(NumericalError, match="rounding swamps"):
        curvature(lambda: F.cross_entropy(x @ w, labels), w, whole=whole)


@ROUTES
def test_batches_and_a_subset_of_the_parameters(whole):
    model = dense()
    layer = in_float64(model)[1][:78, :78]
    model[2].requires_grad_(False)
    for batches in (DataLoader(TensorDataset(X, Y), 8), zip(X.split(8), Y.split(8), strict=True)):
        found = curvature(
            lambda batch: F.mse_loss(model(batch[0]), batch[1]),
            [*model.parameters(), model[0].bias],
            batches=batches,
            count=2,
            whole=whole,
        )
        assert found.largest == pytest.approx(np.linalg.eigvalsh(layer)[:-3:-1], rel=1e-4)
        assert [bool(part.any()) for part in found.escape] == [True, True, False, False, False]


def test_unused_parameters_have_zero_eigenvalues(tmp_path):
    loss, params = quadratic([1, 2])
    found = curvature(loss, [*params, torch.ones(2, requires_grad=True)])
    assert found.eigenvalues == pytest.approx([2, 1, 0, 0])
    assert found.kind == "undecided"
    assert "0.5 (+ / 0 / -: 2 / 2 / 0); 2 too small to decide anything" in str(found)
    found.plot(tmp_path / "spectrum.svg")
    assert "minimum ratio 0.5" in (tmp_path / "spectrum.svg").read_text()
    with pytest.raises(InputError, match="exists"):
        found.plot(tmp_path / "spectrum.svg")


@pytest.mark.parametrize("fails_at", [None, 3])
def test_the_model_is_left_as_it_was(fails_at):
    model = dense(nn.BatchNorm1d(6))
    pending = loss_of(model)()
    pending.backward(retain_graph=True)
    calls = []

    def loss():
        calls.append((random.random(), np.random.rand(), torch.rand(1)))
        value = loss_of(model)()
        if len(calls) == fails_at:
            raise KeyboardInterrupt
        return value

    def state():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        generators = random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()
        return [(t.data_ptr(), t.tolist()) for t in tensors], generators, model.training

    before = state()
    if fails_at:
        with pytest.raises(KeyboardInterrupt):
            curvature(loss, model.parameters())
    else:
        with torch.no_grad():
            assert curvature(loss, model.parameters()).escape_drop > 0
    assert state() == before
    pending.backward()  # Autograd would refuse, had a weight been changed in place.


def test_a_loss_that_changes_is_refused_with_its_cause():
    model = dense(nn.Dropout(0.1))
    with pytest.raises(InputError, match="Dropout is in training mode"):
        curvature(loss_of(model), model.parameters())
    model.eval()
    shuffled = DataLoader(TensorDataset(X, Y), 8, shuffle=True)
    with pytest.raises(InputError, match="or the batches do"):
        curvature(lambda b: F.mse_loss(model(b[0]), b[1]), model.parameters(), batches=shuffled)
    for parameter in model.train().parameters():
        nn.init.zeros_(parameter)  # Now only the Hessian changes.
    with pytest.raises(InputError, match="Dropout is in training mode"):
        curvature(loss_of(model), model.parameters())


class SquareOnce(torch.autograd.Function):
    @staticmethod
    def forward(context, u):
        context.save_for_backward(u)
        return u * u

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, given):
        return 2 * given * context.saved_tensors[0]


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda m: m.bfloat16()(X.bfloat16()).float().sum(), "computed in torch.bfloat16"),
        (lambda m: torch.autocast("cpu")(m)(X).float().sum(), "computed in torch.bfloat16"),
        (lambda m: m(X), "not the shape"),
        (lambda m: m(X).sum().item(), "not float"),
        (lambda m: m(X).sum().detach(), "does not depend"),
        (lambda m: dense()(X).sum(), "does not depend"),
        (lambda m: m(X).sum() * torch.nan, "NaN"),
        (lambda m: SquareOnce.apply(m(X)).sum(), "SquareOnceBackward has no derivative"),
        (lambda m: SquareOnce.apply(m(X)).sum().sqrt(), "SquareOnceBackward has no derivative"),
        (lambda m: checkpoint(m[2], m[:2](X), use_reentrant=True).sum(), "reentrant"),
    ],
)
def test_refusals(loss, cause):
    model = dense()
    if "bfloat16" in loss.__code__.co_names:
        model.bfloat16()
    with pytest.raises((InputError, NumericalError), match=cause):
        curvature(lambda: loss(model), model.parameters())


def test_long_work_shows_progress_on_a_terminal(monkeypatch):
    reader, writer = os.openpty()
    loss, params = quadratic([1, 2])
    shown = []

    def waits_for_the_bar():
        while b"Curvature" not in b"".join(shown):
            shown.append(os.read(reader, 4096))
        return loss()

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(terminal, "_PATIENCE_SECONDS", 0)
    with open(writer, "w") as screen, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", screen)
        assert curvature(waits_for_the_bar, params).kind == "minimum"
    os.close(reader)


def test_the_tutorial_leaves_its_saddle(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    page = Path("docs/tutorial.md").read_text("utf-8")
    steps = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", page, re.S)
    names, losses = {}, []
    for code, shown in steps:
        exec(code, names)
        printed = capsys.readouterr().out
        figures, expected = (re.findall(r"^loss (\S+)", text, re.M) for text in (printed, shown))
        assert np.float64(figures) == pytest.approx(np.float64(expected), rel=0.1)
        assert figures or set(shown.splitlines()) <= set(printed.splitlines())
        losses += map(float, figures)
    stalled, still_stalled, escaped, trained = losses
    assert stalled == still_stalled > escaped > trained
    assert stalled - escaped == pytest.approx(names["found"].escape_drop, abs=1e-3)
    assert trained < stalled * 0.8


@pytest.mark.gpu
@ROUTES
@pytest.mark.parametrize("name", ["dense", "attention", "lstm"])
def test_a_model_on_the_gpu(name, whole):
    model = MODELS[name]()
    _, H = in_float64(model)
    spectrum = np.linalg.eigvalsh(H)[::-1]
    x, y = X.cuda(), Y.cuda()
    model.cuda()
    found = curvature(lambda: F.mse_loss(model(x), y), model.parameters(), whole=whole)
    assert found.largest == pytest.approx(spectrum[:5], abs=1e-4 * spectrum[0])
    assert all(part.is_cuda for part in found.escape or ())
