"""FSDP2 on two processes, against the same sharded model without us."""

import contextlib
import functools
import os
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from lightning.pytorch.strategies import ModelParallelStrategy
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from benchmarks.measure import peak_bytes
from fastai_ckpt import (
    BudgetError,
    CheckpointManager,
    CheckpointModule,
    MemoryAware,
    Segments,
    Uniform,
)
from fastai_ckpt.integrations import lightning as for_lightning
from fastai_ckpt.integrations import transformers as for_transformers
from fastai_ckpt.runtime import step
from tests.helpers import assert_identical, replaying, seed
from tests.ranks import LOCAL, free_port, needs_loopback, on_two_ranks

pytestmark = needs_loopback
GATHER = next(n for n in ("all_gather_single", "all_gather_into_tensor") if hasattr(dist, n))
NESTED = {"inner": ("LlamaAttention", "LlamaMLP")}
HALF = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}


def llama(lora=False, vocabulary=50, layers=4):
    """Its head and its embedding are tied."""
    seed()
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": layers}
    options = {"tie_word_embeddings": True, "use_cache": False, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, **sizes, **options))
    return get_peft_model(model, LoraConfig(r=2, lora_dropout=0.1)).train() if lora else model


def shard(model, inner=(), mesh=None, **options):
    mesh = mesh or dist.init_device_mesh("cpu", (2,))
    kinds = (*inner, "LlamaDecoderLayer")
    layers = [each for kind in kinds for each in model.modules() if each.__class__.__name__ == kind]
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def local_weights(model):
    return [weight.to_local() for weight in model.parameters()]


def batches(lengths=(64, 64, 48, 80)):
    generator = torch.Generator().manual_seed(dist.get_rank())
    tokens = [torch.randint(50, (4, length), generator=generator) for length in lengths]
    return [{"input_ids": each, "labels": each} for each in tokens]


def trained(model, strategy=None):
    """The weights after a few steps, and how many gathers those took."""
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad])
    with (
        CheckpointManager(model, strategy) if strategy else contextlib.nullcontext(),
        mock.patch.object(dist, GATHER, side_effect=getattr(dist, GATHER)) as gather,
    ):
        for batch in batches():
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert gather.call_count
    return [torch.tensor(gather.call_count), *local_weights(model)]


def by_itself():
    cases = [
        ("low", {}, {}),
        ("low", {"lora": True}, NESTED),
        (MemoryAware(ratio=0.6), {"lora": True}, HALF),
        (Uniform(2), {"lora": True}, {"reshard_after_forward": True}),
        (Segments(1), {}, {"reshard_after_forward": False}),
        ("min", {"vocabulary": 8000}, HALF | {"reshard_after_forward": False}),
    ]
    for strategy, kind, options in cases:
        plain = trained(shard(llama(**kind), **options))
        with replaying():
            assert_identical(trained(shard(llama(**kind), **options), strategy), plain)
    with replaying():
        ours = trained(CheckpointModule(shard(llama()), "low"))
    assert_identical(ours, trained(shard(llama())))


def with_wrappers_on_either_side_of_the_shards():
    def wrap_layers(model):
        for at, layer in enumerate(model.model.layers):
            model.model.layers[at] = CheckpointModule(layer)
        return model

    plain = trained(shard(llama()))
    for wrap in (wrap_layers, lambda model: CheckpointModule(model, "low")):
        with replaying():
            assert_identical(trained(shard(wrap(llama())))[1:], plain[1:])
    for layer in (model := llama()).model.layers:
        fully_shard(layer, mesh=(mesh := dist.init_device_mesh("cpu", (2,))))
    with replaying():
        assert_identical(trained(fully_shard(wrap_layers(model), mesh=mesh))[1:], plain[1:])


def with_a_budget_for_each_rank():
    model, (batch,) = shard(llama()), batches([256])
    plain = peak_bytes(lambda: model(**batch).loss.backward())
    with pytest.raises(BudgetError) as refusal, CheckpointManager(shard(llama()), "1MB") as manager:
        manager.model(**batch)
    budget = int(refusal.value.min_budget * (1.1 + 0.3 * dist.get_rank()))  # the group still works
    with CheckpointManager(model, budget=budget):
        for _ in range(2):
            assert peak_bytes(lambda: model(**batch).loss.backward()) < min(budget, 0.8 * plain)


def with_shards_inside_shards():
    def peak(model):
        return [peak_bytes(lambda: model(**batch).loss.backward()) for _ in range(3)][-1]

    (batch,), by_hand = batches([256]), llama(layers=8)
    by_hand.activation_checkpointing_enable({"use_reentrant": False})
    ours = CheckpointModule(shard(llama(layers=8), **NESTED), "low")
    assert peak(ours) <= 1.25 * peak(shard(by_hand, **NESTED))


def in_the_first_step_of_a_root_that_frees_its_weights():
    def peak(wrap):
        mesh = dist.init_device_mesh("cpu", (2,))
        model = wrap(fully_shard(llama(layers=8), mesh=mesh, reshard_after_forward=True))
        return peak_bytes(lambda: model(**batch).loss.backward())

    (batch,) = batches([256])
    assert peak(lambda model: CheckpointModule(model, "low")) < 0.5 * peak(lambda model: model)


def on_a_mesh_of_one_rank():
    """FSDP then copies its weights into place, with gradients enabled."""

    def trained(wrap):
        model = shard(llama(), mesh=mesh)
        for batch in batches():
            wrap(model)(**batch).loss.backward()
        return [weight.grad.to_local() for weight in model.parameters()]

    mesh = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("apart", "own"))["own"]
    with replaying():
        ours = trained(functools.cache(lambda model: CheckpointModule(model, "low")))
    assert_identical(ours, trained(lambda model: model))


def as_fsdp2(accelerator):
    """accelerate turns FSDP on only for a GPU, though all that it does then works on a CPU."""
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    for state in (accelerator.state, AcceleratorState()):
        state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, plugin
    return accelerator


def through_accelerate(strategy):
    model, accelerator = llama(), as_fsdp2(Accelerator(cpu=True))
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    with CheckpointManager(model, strategy) if strategy else contextlib.nullcontext():
        for batch in batches():
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
    return local_weights(model)


def through_trainer(strategy):
    AcceleratorState._reset_state(reset_partial_state=True)
    data = [{"input_ids": row, "labels": row} for row in batches()[0]["input_ids"]] * 6
    options = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "max_steps": 3}
    arguments = TrainingArguments("out", per_device_train_batch_size=4, **options)
    callbacks = [for_transformers.GradientCheckpointCallback(strategy)] if strategy else []
    trainer = Trainer(llama(), arguments, train_dataset=data, callbacks=callbacks)
    as_fsdp2(trainer.accelerator)
    trainer.is_fsdp_enabled = True
    trainer.train()
    return local_weights(trainer.model)


class Sharded(lightning.LightningModule):
    def configure_model(self):
        self.net = shard(llama())

    def training_step(self, batch):
        return self.net(**batch).loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def through_lightning(strategy):
    callbacks = [for_lightning.GradientCheckpointCallback(strategy)] if strategy else []
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    parallel = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=parallel, max_epochs=1, callbacks=callbacks, **quiet
    )
    trainer.fit(module := Sharded(), torch.utils.data.DataLoader(batches(), batch_size=None))
    return local_weights(module)


def when_one_rank_refuses():
    """The one that refuses stays alive, as in a notebook."""
    step.PATIENCE, model, refuses = 0.5, shard(llama()), dist.get_rank() == 1
    with pytest.raises(BudgetError if refuses else RuntimeError):
        trained(model, "1kB" if refuses else "low")
    Path(f"ended {dist.get_rank()}").touch()
    deadline = time.monotonic() + 60
    while not Path("ended 0").exists():
        assert time.monotonic() < deadline, "the other rank hangs"
        time.sleep(0.1)


def rank_main():
    warnings.simplefilter("ignore")
    by_itself()
    with_wrappers_on_either_side_of_the_shards()
    with_a_budget_for_each_rank()
    with_shards_inside_shards()
    in_the_first_step_of_a_root_that_frees_its_weights()
    on_a_mesh_of_one_rank()
    for through in (through_accelerate, through_trainer, through_lightning):
        with replaying():
            ours = through("low")
        assert_identical(ours, through(None))
    when_one_rank_refuses()


def test_fsdp2():
    on_two_ranks(rank_main)


@pytest.mark.sweep
def test_the_guides_script_runs_under_torchrun():
    root = Path(__file__).parents[1]
    guide = (root / "docs/several-gpus.md").read_text("utf-8")
    script = re.search(r"```python\n(# train.py.*?)```", guide, re.DOTALL)[1]
    Path("train.py").write_text(f"{script}\nfrom tests.ranks import leave\nleave()\n")
    place = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = os.environ | LOCAL | {"PYTHONPATH": str(root)}
    command = [sys.executable, "-m", "torch.distributed.run", *place, "train.py"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-2000:]
    assert done.stderr.count("fastai_ckpt: the peak is") == 1
