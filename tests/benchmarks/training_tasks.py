"""The networks and the data of the training benchmarks. Nothing is downloaded."""

import copy
import itertools
import os
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

SYMBOLS = 95  # Printable ASCII.
PAGE = 1000  # Every tenth page of a text is held out.


class Task(NamedTuple):
    model: Callable
    sample: Callable  # (count, generator, is_held_out) → inputs and targets.
    batch: int
    steps: int
    held_out: int  # How many samples judge a model.
    rate_factor: float = 1  # Where the search for each optimiser's rate starts.


def loss_of(model, inputs, targets):
    return functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


def take_step(model, optimizers, batch):
    model.zero_grad()
    loss_of(model, *batch).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    for optimizer in optimizers:
        optimizer.step()


def schedule(step, steps):
    """A warm-up over the first tenth, and a decay to zero over the second half."""
    return min((step + 1) / (0.1 * steps), 1, 2 * (steps - step) / steps)


def split_text(text):
    text = re.sub(r"[^ -~]", "", re.sub(r"\s+", " ", text))[:3_000_000]
    codes = torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8).long() - ord(" ")
    pages = codes[: len(codes) // PAGE * PAGE].view(-1, PAGE)
    is_held_out = torch.arange(len(pages)) % 10 == 0
    return pages[~is_held_out].flatten(), pages[is_held_out].flatten()


@cache
def source_code():
    """The start of Python's own library."""
    files = sorted(Path(os.__file__).parent.glob("*.py"))
    return split_text("".join(file.read_text("latin-1") for file in files))


@cache
def prose():
    """Python's language reference."""
    return split_text("".join(dict.fromkeys(topics[key] for key in sorted(topics))))


def sequences(text, length, count, generator, is_held_out):
    """Runs of characters, with the next character at each place."""
    training, held_out = text()
    codes = held_out if is_held_out else training
    starts = torch.randint(len(codes) - length, (count, 1), generator=generator)
    windows = codes[starts + torch.arange(length + 1)]
    return windows[:, :-1], windows[:, 1:]


def next_characters(count, generator, is_held_out):
    inputs, targets = sequences(source_code, 16, count, generator, is_held_out)
    return inputs, targets[:, -1]


@cache
def digits():
    from sklearn.datasets import load_digits

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float().view(-1, 1, 8, 8) / 16
    is_held_out = torch.arange(len(labels)) % 5 == 0
    return (images[~is_held_out], labels[~is_held_out]), (images[is_held_out], labels[is_held_out])


def warped_digits(count, generator, is_held_out):
    """Each is enlarged to 12×12 under a random affine map, so that none is seen twice."""
    training, held_out = digits()
    images, labels = held_out if is_held_out else training
    chosen = torch.randint(len(labels), (count,), generator=generator)
    maps = 1.2 * torch.eye(2, 3) + 0.2 * torch.randn(count, 2, 3, generator=generator)
    grid = functional.affine_grid(maps, [count, 1, 12, 12], align_corners=False)
    return functional.grid_sample(images[chosen], grid, align_corners=False), labels[chosen]


class Block(nn.Module):
    """Causal attention with rotary positions, then two dense layers."""

    def __init__(self, width, heads, length):
        super().__init__()
        self.heads = heads
        self.norm = nn.RMSNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.mlp = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        frequencies = 1000.0 ** -torch.linspace(0, 1, width // heads // 2)
        angles = torch.arange(length)[:, None, None] * frequencies
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))

    def turned(self, heads):
        pairs = torch.view_as_complex(heads.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * self.turns).flatten(-2)

    def forward(self, x):
        normed = self.norm(x)
        q, k, v = (f(normed).unflatten(-1, (self.heads, -1)) for f in (self.q, self.k, self.v))
        by_head = (each.transpose(1, 2) for each in (self.turned(q), self.turned(k), v))
        attended = functional.scaled_dot_product_attention(*by_head, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def transformer(width=96, depth=2, heads=4, length=64):
    embedding = nn.Embedding(SYMBOLS, width)
    blocks = [Block(width, heads, length) for _ in range(depth)]
    return nn.Sequential(embedding, *blocks, nn.RMSNorm(width), nn.Linear(width, SYMBOLS))


@cache
def pretrained():
    """The transformer after 600 steps of AdamW on source code."""
    torch.manual_seed(100)
    model, steps = transformer(), 600
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.008 * schedule(step, steps)
        take_step(model, [optimizer], sequences(source_code, 64, 32, None, False))
    return model


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(SYMBOLS, 32)
        self.lstm = nn.LSTM(32, 96, batch_first=True)
        self.head = nn.Linear(96, SYMBOLS)

    def forward(self, x):
        states, _ = self.lstm(self.embedding(x))
        return self.head(states)


def convolutional():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(128, 10),
    )


def dense_layers(*sizes):
    layers = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return layers[:-1]


def dense():
    layers = dense_layers(384, 256, 256, SYMBOLS)
    return nn.Sequential(nn.Embedding(SYMBOLS, 24), nn.Flatten(), *layers)


TASKS = {
    "Transformer": Task(
        transformer, partial(sequences, source_code, 64), batch=32, steps=300, held_out=512
    ),
    "Recurrent": Task(
        Recurrent, partial(sequences, source_code, 32), batch=32, steps=300, held_out=1024
    ),
    "Convolutional": Task(convolutional, warped_digits, batch=128, steps=300, held_out=8192),
    "Dense": Task(dense, next_characters, batch=256, steps=300, held_out=16384),
    "Fine-tuning": Task(
        lambda: copy.deepcopy(pretrained()),
        partial(sequences, prose, 64),
        batch=4,
        steps=100,
        held_out=512,
        rate_factor=1 / 4,
    ),
}
