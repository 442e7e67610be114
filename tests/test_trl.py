"""TRL's own trainers, with their defaults: the model's switch, bfloat16, and a loss in chunks."""

import datasets
import pytest
import torch
import transformers
import trl
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.measure import peak_bytes
from fastai_ckpt.integrations.transformers import GradientCheckpointCallback
from tests.helpers import assert_identical, replaying

WORDS = 4096


def text(length):
    return "".join(f" w{number}" for number in torch.randint(3, WORDS, (length,)).tolist())


TRAINERS = {
    "SFT": (trl.SFTTrainer, trl.SFTConfig, lambda: {"text": text(100)}),
    "DPO": (
        trl.DPOTrainer,
        trl.DPOConfig,
        lambda: {"prompt": text(10), "chosen": text(40), "rejected": text(50)},
    ),
}


def peak_and_weights(name, *callbacks, lora=True, **options):
    transformers.set_seed(0)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_attention_heads=2, **sizes)
    trainer, arguments, sample = TRAINERS[name]
    silent = {"save_strategy": "no", "disable_tqdm": True, "report_to": []}
    made = trainer(
        transformers.LlamaForCausalLM(config),
        args=arguments(
            "out", max_steps=3, per_device_train_batch_size=2, use_cpu=True, **silent, **options
        ),
        train_dataset=datasets.Dataset.from_list([sample() for _ in range(6)]),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token="w1", pad_token="w2"
        ),
        peft_config=LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM") if lora else None,
        callbacks=list(callbacks),
    )
    return peak_bytes(made.train), list(made.model.parameters())


@pytest.mark.parametrize("name", TRAINERS)
def test_the_bare_callback_gives_the_same_bits_in_no_more_memory(name):
    theirs, weights = peak_and_weights(name)
    with replaying():
        peak, ours = peak_and_weights(name, callback := GradientCheckpointCallback())
    assert_identical(ours, weights)
    assert peak <= theirs
    assert callback.plan.peak_bytes == pytest.approx(callback.history.peak_bytes.max(), rel=0.05)


@pytest.mark.sweep
def test_in_place_of_the_switch_with_all_weights_training():
    options = {"lora": False, "gradient_checkpointing": False}
    theirs, weights = peak_and_weights("SFT", **options)
    with replaying():
        peak, ours = peak_and_weights("SFT", GradientCheckpointCallback("low"), **options)
    assert_identical(ours, weights)
    assert peak < theirs
