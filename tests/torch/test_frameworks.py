"""With PyTorch's own tools, Hugging Face's Trainer and Lightning, each against a plain loop."""

import copy
import multiprocessing
import os
import sys

import numpy as np
import pytest
import torch
from torch import distributed, nn

from precond_cli import InputError, PrecondWarning
from precond_cli.torch import NaturalGradient, PreconditionedSGD, record
from tests.formats.forms import read_all
from tests.torch.models import build, error, flat, loss_of

STEPS = 12


def trained(make_gradients, *, rate_type=float, wrap_step=lambda step: step):
    """With groups and a scheduler that cycles both the rate and the momentum."""
    model, x = build()
    groups = [{"params": model[0].parameters(), "alpha": 1}, {"params": model[2].parameters()}]
    for group in groups:
        group["lr"] = rate_type(0.01)
    optimizer = NaturalGradient(groups, 1, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.01], total_steps=STEPS)
    step = wrap_step(optimizer.step)
    for _ in range(STEPS):
        optimizer.zero_grad()
        make_gradients(model, x, optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        step()
        scheduler.step()
    return flat(model)


def plainly(model, x, optimizer):
    loss_of(model, x).backward()


def test_accumulation():
    def accumulating(model, x, optimizer):
        for part in x.split(3):
            loss_of(model, part).backward()

    assert error(trained(accumulating), trained(plainly)) < 1e-10


def test_a_rate_that_is_a_tensor():
    found = trained(plainly, rate_type=lambda lr: torch.tensor(lr, dtype=torch.float64))
    assert error(found, trained(plainly)) < 1e-10


def test_a_compiled_model_and_step():
    torch.compiler.reset()
    compiled = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
    found = trained(
        lambda model, x, optimizer: compiled(model, x).backward(),
        wrap_step=lambda step: torch.compile(step, backend="aot_eager"),
    )
    assert error(found, trained(plainly)) < 1e-10


def test_a_grad_scaler_that_overflows_at_first():
    (model, x), (twin, _) = build(dtype=torch.float32), build(dtype=torch.float32)
    optimizer, plain = (NaturalGradient(each.parameters(), 0.01) for each in (model, twin))
    scaler = torch.amp.GradScaler("cpu")
    for factor in (torch.inf, 1, 1, 1):
        optimizer.zero_grad()
        scaler.scale(factor * loss_of(model, x)).backward()
        scaler.step(optimizer)
        scaler.update()
    for _ in range(3):
        plain.zero_grad()
        loss_of(twin, x).backward()
        plain.step()
    np.testing.assert_array_equal(flat(model), flat(twin))


def in_one_of_two_processes(rank, folder):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    wrapped = {}

    def on_half_of_the_rows(model, x, optimizer):
        if not wrapped:
            wrapped["model"] = nn.parallel.DistributedDataParallel(model)
        (2 * loss_of(wrapped["model"], x[rank::2])).backward()

    np.save(folder / f"{rank}.npy", trained(on_half_of_the_rows))
    mesh = init_device_mesh("cpu", (2,))
    sharded = nn.Parameter(distribute_tensor(torch.ones(4, 4), mesh, [Shard(0)]))
    sharded.grad = torch.ones_like(sharded)
    with pytest.raises(InputError, match="sharded"):
        NaturalGradient([sharded], 0.1).step()
    distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and names the loopback interface")
def test_two_processes_take_the_steps_of_one(tmp_path):
    if torch.cuda.is_available():
        pytest.skip("autograd's threads for a GPU do not survive a fork")
    expected, context = trained(plainly), multiprocessing.get_context("fork")
    processes = [
        context.Process(target=in_one_of_two_processes, args=(rank, tmp_path), daemon=True)
        for rank in range(2)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    first, second = np.load(tmp_path / "0.npy"), np.load(tmp_path / "1.npy")
    np.testing.assert_array_equal(first, second)
    assert error(first, expected) < 1e-10


@pytest.fixture
def gpt2(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 2}
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    config = transformers.GPT2Config(**sizes, **tokens, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return transformers.GPT2LMHeadModel(config), torch.randint(20, (4, 6))


def test_hugging_faces_trainer_learns_and_resumes(gpt2, tmp_path):
    pytest.importorskip("accelerate")
    from transformers import Trainer, TrainingArguments

    start, tokens = gpt2
    arguments = TrainingArguments(
        tmp_path,
        max_steps=STEPS,
        save_steps=7,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    rows, ends = [{"input_ids": row, "labels": row} for row in tokens], []
    for checkpoint in (None, str(tmp_path / "checkpoint-7")):
        model = copy.deepcopy(start)
        optimizers = NaturalGradient(model.parameters(), 0.1), None
        trainer = Trainer(model, arguments, train_dataset=rows, optimizers=optimizers)
        trainer.train(resume_from_checkpoint=checkpoint)
        ends.append(flat(model))
    assert model(tokens, labels=tokens).loss < 0.8 * start(tokens, labels=tokens).loss
    np.testing.assert_array_equal(*ends)


def test_gpt2_is_recorded_and_is_refused_by_preconditioned_sgd(gpt2, tmp_path):
    model, tokens = gpt2
    with pytest.raises(InputError, match="NaturalGradient"):
        PreconditionedSGD(model, 1)
    with pytest.warns(PrecondWarning, match="wpe.weight"), record(model, tmp_path / "d.npz"):
        model(tokens, labels=tokens).loss.backward()
    dump = read_all(tmp_path / "d.npz")
    for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"):
        layer = f"transformer.h.0.{name}"
        product = np.einsum("bti,bto->io", dump[f"{layer}.input"], dump[f"{layer}.grad"])
        assert error(product, model.get_submodule(layer).weight.grad.numpy()) < 1e-5


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_takes_the_steps_of_a_plain_loop(tmp_path):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.plugins.environments import LightningEnvironment

    (model, x), (twin, _) = build(), build()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return loss_of(self.model, batch)

        def configure_optimizers(self):
            return NaturalGradient(self.parameters(), 0.01)

    trainer = lightning.Trainer(
        accelerator="cpu",
        precision="64-true",
        max_epochs=1,
        gradient_clip_val=0.5,
        barebones=True,
        default_root_dir=tmp_path,
        plugins=[LightningEnvironment()],
    )
    trainer.fit(Module(), torch.utils.data.DataLoader([x] * STEPS, batch_size=None))
    optimizer = NaturalGradient(twin.parameters(), 0.01)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of(twin, x).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        optimizer.step()
    np.testing.assert_array_equal(flat(model), flat(twin))
