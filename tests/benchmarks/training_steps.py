"""The optimisers of the training benchmarks, and the time that their steps take."""

import os
import time
import warnings
from functools import partial
from unittest import mock

import torch
from torch import nn

from precond_cli import PrecondWarning, ResourceError
from precond_cli.torch import NaturalGradient, PreconditionedSGD
from tests.benchmarks.harness import Table, race
from tests.benchmarks.training_tasks import SYMBOLS, dense, dense_layers, take_step, transformer

WARM_UP_STEPS = 12
STEPS_IN_A_TURN = 16  # NaturalGradient's work repeats with this period, at measure_every=4.


def adamw(parameters, lr, **options):
    return torch.optim.AdamW(parameters, lr, betas=(0.9, 0.95), weight_decay=0, **options)


class Float32Muon(torch.optim.Muon):
    """Its iteration is in bfloat16, which takes many times as long on a CPU without that type."""

    def step(self):
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            super().step()


def muon(model, lr):
    """As its authors advise: kernels are flattened, and the first and last matrix get AdamW."""
    hidden = [p for p in model.parameters() if p.ndim > 1][1:-1]
    others = [p for p in model.parameters() if p not in set(hidden)]
    views = [p.detach().flatten(1) for p in hidden]

    def share_gradients(*_):
        for view, p in zip(views, hidden, strict=True):
            view.grad = p.grad.flatten(1)

    optimizer = Float32Muon(views, lr, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    optimizer.register_step_pre_hook(share_gradients)
    return [optimizer, adamw(others, lr)]


# Each makes a list of optimisers, from a model and a rate.
OPTIMISERS = {
    "NaturalGradient": lambda model, lr: [NaturalGradient(model.parameters(), lr)],
    "PreconditionedSGD": lambda model, lr: [PreconditionedSGD(model, lr)],
    "Muon": muon,
    "AdamW": lambda model, lr: [adamw(model.parameters(), lr)],
}


def seconds_per_step(make_model, batch, makers, *, turns):
    """Of the forward and backward passes, clipping and the update, on the batch's device."""
    warnings.simplefilter("ignore", PrecondWarning)  # That embeddings get plain SGD.
    device = batch[0].device

    def take_steps(model, optimizers, count):
        for _ in range(count):
            take_step(model, optimizers, batch)
        if device.type == "cuda":
            torch.cuda.synchronize()

    contenders = {}
    for name, make in makers.items():
        torch.manual_seed(0)
        model = make_model().to(device)
        optimizers = make(model, 1e-4)
        try:
            take_steps(model, optimizers, WARM_UP_STEPS)
        except ResourceError as error:
            print(f"{name} is left out: {error}")
        else:
            contenders[name] = partial(take_steps, model, optimizers, STEPS_IN_A_TURN)
    return {name: turn / STEPS_IN_A_TURN for name, turn in race(contenders, turns).items()}


def random_text(count, length):
    return torch.randint(SYMBOLS, (count, length)), torch.randint(SYMBOLS, (count, length))


def optimizer_steps(folder):
    """On random data, so that it needs only PyTorch."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    wide = partial(transformer, width=256, depth=2, heads=4)
    cases = {  # Each with its model, its batch and its turns.
        "Transformer of the race, 2048 tokens": (transformer, random_text(32, 64), 2),
        "Transformer of width 256, 256 tokens": (wide, random_text(4, 64), 1),
        "Dense network of the race, 256 rows": (
            dense,
            (torch.randint(SYMBOLS, (256, 16)), torch.randint(SYMBOLS, (256,))),
            5,
        ),
        "Dense, 64-128-128-10, 128 rows": (
            lambda: nn.Sequential(*dense_layers(64, 128, 128, 10)),
            (torch.rand(128, 64), torch.randint(10, (128,))),
            15,
        ),
    }
    if device == "cuda":
        large = partial(transformer, width=768, depth=6, heads=12, length=512)
        cases["Transformer of width 768, 16384 tokens"] = large, random_text(32, 512), 1
    makers = {name: OPTIMISERS[name] for name in ("AdamW", "NaturalGradient")}
    makers["with measure_every=4"] = lambda model, lr: [
        NaturalGradient(model.parameters(), lr, measure_every=4)
    ]
    makers["PreconditionedSGD"] = OPTIMISERS["PreconditionedSGD"]
    makers["AdamW, fused"] = lambda model, lr: [adamw(model.parameters(), lr, fused=True)]
    where = torch.cuda.get_device_name() if device == "cuda" else "one core"
    table = Table(f"A whole training step on {where}: ms, and against AdamW's", "model", *makers)
    start = time.perf_counter()
    for title, (make_model, batch, turns) in cases.items():
        on_device = [part.to(device) for part in batch]
        seconds = seconds_per_step(make_model, on_device, makers, turns=turns)
        cells = {
            name: f"{1000 * own:.3g} ({own / seconds['AdamW']:.2f}×)"
            for name, own in seconds.items()
        }
        table.row(title, *(cells.get(name, "") for name in makers))
    print(f"\n{time.perf_counter() - start:.0f} s; {os.times().user:.0f} s of user CPU time in all")
