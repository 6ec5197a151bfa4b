"""What `record` stores, against what autograd itself gives."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from precond_cli import PrecondWarning
from precond_cli.torch import record
from tests.formats.forms import read_all, read_one
from tests.torch.models import build, loss_of


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_stores_the_gradient_that_the_layer_gets():
    layer = nn.Linear(3, 2)
    with record(layer, "d.h5"):
        y = layer(torch.randn(4, 3))
        y.register_hook(lambda gradient: -2 * gradient)
        y.sum().backward(retain_graph=True)
        (3 * y).sum().backward()
    np.testing.assert_array_equal(read_one("d.h5:layer.grad"), np.full((4, 2), -8))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_uses_are_joined_in_the_order_of_the_forward_pass(reentrant):
    torch.manual_seed(0)
    layer, states = nn.Linear(3, 3), [torch.randn(2, 3, requires_grad=True)]
    with record(layer, "d.npz"):
        for use in range(4):
            if reentrant is None or use == 1:
                states.append(layer(states[-1]))
            else:
                states.append(checkpoint(layer, states[-1], use_reentrant=reentrant))
            states[-1].retain_grad()
        states[-1].square().sum().backward()
    np.testing.assert_array_equal(read_one("d.npz:layer.input"), torch.cat(states[:-1]).detach())
    gradients = torch.cat([state.grad for state in states[1:]])
    np.testing.assert_array_equal(read_one("d.npz:layer.grad"), gradients)


def test_a_frozen_layers_input_may_be_overwritten():
    layer, x = nn.Linear(3, 3).requires_grad_(False), torch.ones(2, 3, requires_grad=True)
    with record(layer, "d.h5"):
        hidden = x * 2
        hidden += layer(hidden)
        hidden.sum().backward()
    np.testing.assert_array_equal(read_one("d.h5:layer.input"), np.full((2, 3), 2))


def test_it_warns_of_the_matrices_that_it_lacks():
    model, x = build("language")
    model.unused = nn.Linear(4, 4)
    lacked = r"2 weight matrices.*in_proj_weight, block.self_attn.out_proj.weight\)"
    with pytest.warns(PrecondWarning, match=lacked) as said, record(model, "d.h5"):
        loss_of(model, x).backward()
    assert [warning.filename for warning in said] == [__file__]
    with warnings.catch_warnings(action="error"), record(model, "e.h5", layers="*.linear?"):
        loss_of(model, x).backward()
    assert len(read_all("e.h5")) == 4


@pytest.mark.parametrize("path", ["d.h5", "d.npz"])
def test_no_extra_costs_the_dump(path):
    unfit = {
        "ragged": [["a", "b"], ["c"]],
        "none": None,
        "dict": {"a": 1},
        "sparse": torch.eye(2).to_sparse(),
        "meta": torch.empty(2, device="meta"),
        "learning": [torch.ones(2, requires_grad=True)],
        "huge": [2**70],
        "surrogate": ["\udc80"],
        "dates": np.array(["2020-01-01"], "datetime64[D]"),
        "layer.input": [1],
        "layer.grad/inside": [1],
        "created_by": "me",
        "": [1],
        7: [1],
    }
    fit = {"step": 3, "note": "", "empty": [], "more/mask": torch.ones(4).bfloat16(), "z": [1j]}
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    with pytest.warns(PrecondWarning) as said, record(layer, path) as dump:  # noqa: PT031
        layer(x).sum().backward()
        dump.update(unfit | fit)
    [text] = [str(warning.message) for warning in said]
    assert [name for name in unfit | fit if f" {name!r} (" in text] == list(unfit)
    np.testing.assert_array_equal(read_one(f"{path}:layer.input"), x)


def test_a_layers_own_name_wins_over_a_glob():
    model = nn.ModuleDict({"head[0]": nn.Linear(3, 2), "head0": nn.Linear(3, 2)})
    with record(model, "d.npz", layers="head[0]"):
        sum(layer(torch.ones(4, 3)).sum() for layer in model.values()).backward()
    assert sorted(name for name in np.load("d.npz") if "head" in name) == [
        "head[0].grad",
        "head[0].input",
    ]
