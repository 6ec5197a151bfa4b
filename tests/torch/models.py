"""Tiny models, and what the optimisers' tests do with them."""

import numpy as np
import pytest
import torch
from torch import nn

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
