"""The longest sequence that a language model trains on under `Trainer`, on one card."""

import gc
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import peft
import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastai_ckpt.integrations.transformers import GradientCheckpointCallback

STEP, CHUNK = 512, 256  # tokens: how finely a length is searched, and the rows of a chunked loss
QUIET = {"save_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False}


class Job(NamedTuple):
    """A Llama of Llama 3's sizes in bfloat16, and the bytes of its card."""

    width: int
    inner: int
    layers: int
    card: int
    lora: bool

    def build(self) -> nn.Module:
        """The model, on the GPU."""
        sizes = {"hidden_size": self.width, "intermediate_size": self.inner, "vocab_size": 128256}
        heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
        config = transformers.LlamaConfig(num_hidden_layers=self.layers, **sizes, **heads)
        config.tie_word_embeddings, config.use_cache = not self.lora, False
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            if not self.lora:
                return model
            return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))


JOBS = {
    "8B with LoRA, 24 GB": Job(4096, 14336, 32, 24 * 10**9, lora=True),
    "1B, all weights, 16 GB": Job(2048, 8192, 16, 16 * 10**9, lora=False),
}


class InChunks(transformers.Trainer):
    """Takes the head and the loss a few rows at a time, which rounds differently."""

    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], **_: Any) -> Tensor:
        head, tokens, total = model.get_output_embeddings(), inputs["input_ids"], 0
        with torch.autocast("cuda", torch.bfloat16):
            hidden = model.get_decoder()(tokens).last_hidden_state[0]
        for rows, wanted in zip(hidden.split(CHUNK), tokens[0].roll(-1).split(CHUNK), strict=True):
            total += checkpoint(
                lambda rows, wanted: nn.functional.cross_entropy(head(rows).float(), wanted),
                *(rows, wanted),
                use_reentrant=False,
            )
        return total


class Way(NamedTuple):
    """How to train: the arguments of the model's switch and of our callback, if they are used."""

    identical: bool
    switch: dict[str, bool] | None = None
    ours: dict[str, bool] | None = None
    trainer: type[transformers.Trainer] = transformers.Trainer


WAYS = {
    "the model's own switch": Way(True, switch={}),
    "the switch with `offload=True`, and the loss in chunks": Way(
        False, switch={"offload": True}, trainer=InChunks
    ),
    "the callback": Way(True, ours={}),
    "the callback with `offload=False`": Way(True, ours={"offload": False}),
    "the callback with `exact=False`": Way(False, ours={"exact": False}),
}


def trains(job: Job, way: Way, length: int) -> bool:
    """Whether two steps fit. The second has the optimizer's state beside it."""
    torch.ones(1, device="cuda", requires_grad=True).sum().backward()  # frees a failed pass
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(job.card / torch.cuda.mem_get_info()[1])
    model, tokens = job.build(), torch.zeros(length, dtype=torch.long)
    if way.switch is not None:
        model.activation_checkpointing_enable(**way.switch)
    with tempfile.TemporaryDirectory() as folder:
        trainer = way.trainer(
            model,
            transformers.TrainingArguments(folder, max_steps=2, bf16=True, **QUIET),
            train_dataset=[{"input_ids": tokens, "labels": tokens}],
            callbacks=[] if way.ours is None else [GradientCheckpointCallback(**way.ours)],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        try:
            trainer.train()
        except torch.OutOfMemoryError:
            return False
    return True


def longest(fits: Callable[[int], bool]) -> str:
    """The largest multiple of `STEP` that `fits`. It tries no more than 127 of them."""
    steps = 0
    for bit in reversed(range(7)):
        steps += 2**bit * fits((steps + 2**bit) * STEP)
    return f"{steps * STEP:,}" + " or more" * (steps == 127)


def allow_for_stand_in() -> None:
    """Its tensors all read as zero, so each token would seem to start a sequence of its own."""
    if "stand-in" in torch.cuda.get_device_name():
        transformers.masking_utils.find_packed_sequence_indices = lambda _: None


def table() -> list[list[str]]:
    """A row for each way, and a column for each job."""
    allow_for_stand_in()
    rows = [["longest sequence", *JOBS, "bit-identical"]]
    for name, way in WAYS.items():
        lengths = [longest(lambda n: trains(job, way, n)) for job in JOBS.values()]  # noqa: B023
        rows.append([name, *lengths, "yes" if way.identical else "no"])
    return rows
