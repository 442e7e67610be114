"""Whole steps of full-size models on a GPU, through fastai's `Learner` and through `Trainer`."""

import gc
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import transformers
from fastai.vision.all import (
    Callback,
    CrossEntropyLossFlat,
    DataLoader,
    DataLoaders,
    Learner,
    MixedPrecision,
    TrainEvalCallback,
    create_unet_model,
)
from matplotlib.figure import Figure
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models import resnet

import fastai_ckpt
from benchmarks import sequences
from fastai_ckpt.integrations import transformers as for_trainer

UNTIMED, CLASSES = 4, 4  # the first steps plan, check everything and make the optimizer's state
PER_BLOCK = "a checkpoint at each block"
# For each column, the arguments of our callback, if it is used.
METHODS = {"plain": None, PER_BLOCK: None, "the default": (), '`"low"`': ("low",)}


class Steps:
    """The seconds and the peak of each step."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.peaks: list[int] = []

    def begin(self, *_: Any, **__: Any) -> None:
        """Start a step on an idle device."""
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        self._began = time.perf_counter()

    def end(self, *_: Any, **__: Any) -> None:
        """Wait for the step's kernels."""
        torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._began)
        self.peaks.append(torch.cuda.max_memory_allocated())


class Images(NamedTuple):
    """A vision model in a `Learner`, in float16."""

    build: Callable[[], nn.Module]
    block: type[nn.Module]
    bs: int
    size: int = 224
    segments: bool = False  # it labels each pixel

    def fit(self, method: str, count: int, steps: Steps) -> None:
        """Train for `count` steps."""
        model, pixels = self.build().cuda(), (self.size, self.size)
        for module in model.modules() if method == PER_BLOCK else ():
            if isinstance(module, self.block):
                module.forward = partial(checkpoint, module.forward, use_reentrant=False)
        images = torch.randn(self.bs, 3, *pixels, device="cuda")
        labels = torch.randint(CLASSES, (self.bs, *pixels * self.segments), device="cuda")
        loaders = DataLoader([(images, labels)] * count, bs=None), DataLoader([], bs=None)
        first = Callback(before_batch=lambda _: steps.begin())
        last = Callback(after_batch=lambda _: steps.end())
        first.order, last.order = -1000, 1000
        callbacks = [first, TrainEvalCallback(), MixedPrecision(), last]
        if (arguments := METHODS[method]) is not None:
            callbacks.append(fastai_ckpt.GradientCheckpointCallback(*arguments))
        loss = CrossEntropyLossFlat(axis=1 if self.segments else -1)
        Learner(DataLoaders(*loaders), model, loss, cbs=callbacks, default_cbs=False).fit(1, 1e-4)


class Texts(NamedTuple):
    """A model of transformers in its `Trainer`, in bfloat16."""

    build: Callable[[], nn.Module]
    bs: int
    length: int
    card: float = math.inf  # the bytes that our callback has to make do with

    def fit(self, method: str, count: int, steps: Steps) -> None:
        """Train for `count` steps."""
        share = 1 if METHODS[method] is None else self.card / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(float(share), 1.0))
        with torch.device("cuda"):
            model = self.build()
        if method == PER_BLOCK:
            model.activation_checkpointing_enable({"use_reentrant": False})
        tokens = torch.randint(1000, (self.length,))
        sample = {"input_ids": tokens, "labels": tokens if model.can_generate() else 0}
        callbacks = [clock := transformers.TrainerCallback()]
        clock.on_step_begin, clock.on_step_end = steps.begin, steps.end
        if (arguments := METHODS[method]) is not None:
            callbacks.append(for_trainer.GradientCheckpointCallback(*arguments))
        options = {"max_steps": count, "per_device_train_batch_size": self.bs, "bf16": True}
        with tempfile.TemporaryDirectory() as folder:
            settings = transformers.TrainingArguments(folder, **options, **sequences.QUIET)
            data = [sample] * (count * self.bs)
            trainer = transformers.Trainer(model, settings, train_dataset=data, callbacks=callbacks)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()


def llama_360m() -> nn.Module:
    """A Llama of SmolLM2-360M's sizes, with float32 weights."""
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=960,
        intermediate_size=2560,
        num_hidden_layers=32,
        num_attention_heads=15,
        num_key_value_heads=5,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def bert() -> nn.Module:
    """BERT-base, as a classifier."""
    return transformers.BertForSequenceClassification(transformers.BertConfig())


vit = partial(timm.create_model, "vit_base_patch16_224")
unet = partial(create_unet_model, resnet.resnet34, CLASSES, (256, 256), pretrained=False)
llama_8b, llama_1b = (job.build for job in sequences.JOBS.values())
JOBS: dict[str, Images | Texts] = {
    "ResNet-50, 256 images": Images(resnet.resnet50, resnet.Bottleneck, 256),
    "ViT-B, 256 images": Images(vit, timm.models.vision_transformer.Block, 256),
    "BERT, 64 texts of 512": Texts(bert, 64, 512),
    "1B Llama, 8,192 tokens": Texts(llama_1b, 1, 8192),
    "the same, with us on an 8 GB card": Texts(llama_1b, 1, 8192, card=8e9),
    "8B Llama with LoRA, 4,096 tokens": Texts(llama_8b, 1, 4096),
    "U-Net, 32 images": Images(unet, resnet.BasicBlock, 32, size=256, segments=True),
    "360M Llama, 4 texts of 2,048": Texts(llama_360m, 4, 2048),
    "8B Llama with LoRA, 1,024 tokens": Texts(llama_8b, 1, 1024),
}


def measure(job: Images | Texts, method: str, rounds: int) -> tuple[int, float]:
    """The peak and the median seconds of `rounds` steady steps."""
    gc.collect()
    torch.cuda.empty_cache()
    job.fit(method, UNTIMED + rounds, steps := Steps())
    return max(steps.peaks[UNTIMED:]), statistics.median(steps.seconds[UNTIMED:])


def plot(results: dict[str, list[tuple[int, float]]], path: Path) -> None:
    """Draw the peak and the time of each method, for each job."""
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    peaks, times = figure.subplots(1, 2, sharey=True)
    for at, method in enumerate(METHODS):
        places = [row + 0.2 * at - 0.3 for row in range(len(results))]
        peaks.barh(
            places, [row[at][0] / 1e9 for row in results.values()], 0.2, label=method.strip("`")
        )
        times.barh(places, [row[at][1] / row[0][1] for row in results.values()], 0.2)
    peaks.set(xlabel="peak of all tensor memory, in GB", ylim=(len(results) - 0.5, -0.5))
    peaks.set_yticks(range(len(results)), results)
    times.set(xlabel="time of a step (plain = 1)")
    figure.legend(loc="outside lower center", ncols=len(METHODS))
    figure.suptitle(f"Whole training steps on: {torch.cuda.get_device_name()}")
    figure.savefig(path, dpi=100)


def table(rounds: int, picture: Path) -> list[list[str]]:
    """A row for each job, and a column for each method."""
    sequences.allow_for_stand_in()
    rows = [["peak → time", *METHODS]]
    results = {name: [measure(job, each, rounds) for each in METHODS] for name, job in JOBS.items()}
    plot(results, picture)
    for name, ((peak, plain), *others) in results.items():
        cells = [f"{n / 1e9:.1f} GB ({n / peak:.0%}) → {time / plain:.2f}" for n, time in others]
        rows.append([name, f"{peak / 1e9:.1f} GB, {1000 * plain:.0f} ms", *cells])
    return rows
