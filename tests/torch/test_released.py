"""A `state_dict` of the first release with an optimiser, which every later one must load."""

import torch
from torch import nn

from precond_cli.torch import PreconditionedSGD
from tests.truth import ROOT

RELEASED = ROOT / "tests/data/released"


def test_a_released_checkpoint_goes_on_as_it_did():
    model = nn.Sequential(nn.Linear(4, 5, bias=False), nn.Tanh(), nn.Linear(5, 3)).double()
    checkpoint, optimizer = torch.load(RELEASED / "checkpoint.pt"), PreconditionedSGD(model, 1)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    torch.testing.assert_close(optimizer.state_dict(), checkpoint["optimizer"], rtol=0, atol=0)
    model(torch.load(RELEASED / "start.pt")["x"]).sin().sum().backward()
    optimizer.step()
    expected = torch.load(RELEASED / "after-next-step.pt")
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=1e-12)
