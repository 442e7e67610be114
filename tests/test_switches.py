"""`"low"` beside the checkpointing that transformers, timm and diffusers have built in."""

from functools import partial

import diffusers
import pytest
import timm
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.measure import peak_bytes
from fastai_ckpt import CheckpointModule, CheckpointWarning, MemoryAware, Uniform
from fastai_ckpt.integrations.transformers import GradientCheckpointCallback
from tests.helpers import Lambda, assert_identical, cases, loss_of, replaying, seed, snapshot
from tests.test_loops import with_foreign_kernels

pytestmark = pytest.mark.filterwarnings("ignore::fastai_ckpt.CheckpointWarning")
TEXT = {
    **{"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **{"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2},
}
WIDE = {"intermediate_size": 96}
GROUPED = WIDE | {"num_key_value_heads": 2, "head_dim": 16}
EXPERTS = GROUPED | {"num_experts_per_tok": 2}
BART = {"decoder_layers": 2, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
BART |= {"decoder_attention_heads": 2}


def of_transformers(kind, task, **options):
    config = transformers.AutoConfig.for_model(kind, **options)
    model = getattr(transformers, f"AutoModel{task}").from_config(config)
    return model, model.gradient_checkpointing_enable


def text(kind, task="ForCausalLM", **options):
    model, switch = of_transformers(kind, task, **TEXT | options)
    tokens = torch.randint(3, 64, (8, 64))
    cache = {} if task == "ForMaskedLM" else {"use_cache": False}
    return model, switch, lambda model: model(input_ids=tokens, labels=tokens, **cache).loss


def vision(kind, **options):
    model, switch = of_transformers(kind, "ForImageClassification", image_size=64, **options)
    images = torch.randn(8, 3, 64, 64)
    return model, switch, lambda model: loss_of(model(images))


def of_timm(name, **options):
    model, images = timm.create_model(name, num_classes=4, **options), torch.randn(8, 3, 64, 64)
    return model, model.set_grad_checkpointing, lambda model: loss_of(model(images))


def of_diffusers(kind, channels=4, extras=dict, **options):
    model, given = getattr(diffusers, kind)(**options), extras()
    images = torch.randn(8, channels, 16, 16)
    switch = model.enable_gradient_checkpointing
    return model, switch, lambda model: loss_of(model(images, **given).sample)


LAYERS = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 8}
TOKENS = {"img_size": 64, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2}
SCAN = {"state_size": 8, "chunk_size": 16}
T5 = {"d_ff": 96, "d_kv": 16, "num_decoder_layers": 2, "decoder_start_token_id": 0}
CONVNETS = ("resnet", "convnext", "efficientnet", "byobnet", "efficientnet_gn")
UNET = {"block_out_channels": (16, 32), "norm_num_groups": 4, "layers_per_block": 1}
MODELS = {
    **{k: partial(text, k, **GROUPED) for k in ("llama", "mistral", "qwen3", "gemma2", "olmo2")},
    **{k: partial(text, k, **WIDE) for k in ("gpt_neox", "phi", "phi3")},
    **{k: partial(text, k) for k in ("gpt2", "bloom", "falcon")},
    **{k: partial(text, k, "ForMaskedLM", **WIDE) for k in ("bert", "deberta-v2", "modernbert")},
    "opt": partial(text, "opt", ffn_dim=96, word_embed_proj_dim=32),
    "mixtral": partial(text, "mixtral", num_local_experts=4, **EXPERTS),
    "mamba2": partial(text, "mamba2", num_heads=4, head_dim=16, n_groups=1, **SCAN),
    "fnet": partial(text, "fnet", "ForMaskedLM", **WIDE),
    "t5": partial(text, "t5", "ForSeq2SeqLM", **T5),
    "bart": partial(text, "bart", "ForSeq2SeqLM", **BART),
    "vit": partial(vision, "vit", **LAYERS, **WIDE),
    "dinov2": partial(vision, "dinov2", **LAYERS),
    "swin": partial(vision, "swin", embed_dim=16, depths=[2, 2], num_heads=[2, 2], window_size=4),
    "timm's vit": partial(of_timm, "vit_tiny_patch16_224", **TOKENS),
    "eva": partial(of_timm, "eva02_tiny_patch14_224", **TOKENS),
    **{k: partial(of_timm, f"test_{k}") for k in CONVNETS},
    "unet": partial(
        of_diffusers, "UNet2DModel", 3, lambda: {"timestep": 10},
        down_block_types=["DownBlock2D", "AttnDownBlock2D"],
        up_block_types=["AttnUpBlock2D", "UpBlock2D"], **UNET,
    ),
    "conditional unet": partial(
        of_diffusers, "UNet2DConditionModel", 4,
        lambda: {"timestep": 10, "encoder_hidden_states": torch.randn(8, 7, 16)},
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        cross_attention_dim=16, attention_head_dim=2, **UNET,
    ),
    "dit": partial(
        of_diffusers, "DiTTransformer2DModel", 4,
        lambda: {"timestep": torch.arange(8), "class_labels": torch.arange(8)},
        num_attention_heads=2, attention_head_dim=16, num_layers=3, sample_size=16,
    ),
    "autoencoder": partial(
        of_diffusers, "AutoencoderKL", 3, down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2, **UNET,
    ),
}  # fmt: skip
# Each has a close relative in the usual run.
SWEPT = {"mistral", "qwen3", "olmo2", "gpt_neox", "phi", "phi3", "bloom", "falcon", "opt", "bart"}
SWEPT |= {"deberta-v2", "modernbert", "dinov2", "eva", "byobnet", "efficientnet_gn", "unet"}
SWEPT |= {"conditional unet", "swin", "timm's vit", "dit", "convnext", "efficientnet", "gemma2"}


def two_steps(make, how):
    """The state after two steps, and the peaks of a step with and without earlier gradients."""
    seed()
    model, switch, loss = make()
    whole = Lambda(lambda self: loss(self.model), model=model).train()
    if how == "switch":
        switch()
    elif how == "low":
        whole = CheckpointModule(whole, strategy=MemoryAware("low"))
    whole().backward()
    if how == "plain":
        whole().backward()
        return snapshot(model), None
    adding = peak_bytes(lambda: whole().backward())
    state = snapshot(model)
    model.zero_grad()
    return state, (adding, peak_bytes(lambda: whole().backward()))


@pytest.mark.parametrize("name", cases(MODELS, SWEPT))
def test_low_is_identical_and_needs_no_more_than_the_models_own_switch(name):
    (plain, _), (_, theirs) = two_steps(MODELS[name], "plain"), two_steps(MODELS[name], "switch")
    with replaying():
        state, ours = two_steps(MODELS[name], "low")
    assert_identical(state, plain)
    assert ours[0] <= theirs[0] and ours[1] <= theirs[1]


@pytest.mark.parametrize("strategy", [MemoryAware("low"), Uniform(1)], ids=repr)
@pytest.mark.parametrize("use_cache", [True, False])
def test_a_key_value_cache_is_named_when_it_costs_over_a_tenth(strategy, use_cache, recwarn):
    model, _ = of_transformers("llama", "ForCausalLM", **TEXT | GROUPED | {"num_hidden_layers": 8})
    model, tokens = CheckpointModule(model, strategy=strategy), torch.randint(3, 64, (8, 64))
    model(tokens, labels=tokens, use_cache=use_cache).loss.backward()
    assert any("use_cache=False" in str(each.message) for each in recwarn) == use_cache


@pytest.mark.parametrize(
    "together", [pytest.param(True, marks=pytest.mark.sweep), False], ids=["one recording", "two"]
)
def test_low_keeps_its_word_in_every_step_of_two_passes_of_changing_lengths(together):
    def steps(how):
        seed()
        model, switch, _ = MODELS["bert"]()
        low = partial(CheckpointModule, strategy=MemoryAware("low")) if how == "low" else None
        switch() if how == "switch" else None
        encode = low(model) if low and not together else model
        both = Lambda(lambda self, *xs: sum(loss_of(self.encode(x)) for x in xs), encode=encode)
        both, figures = low(both) if low and together else both, []
        for lengths in [(40, 64), (34, 60), (44, 58), (38, 50), (42, 62), (36, 70)]:
            texts = [torch.randint(3, 64, (8, length)) for length in lengths]
            with replaying(expected=False) as replays:
                peak = peak_bytes(lambda: both(*texts).backward())  # noqa: B023
            figures.append((peak, sum(replays)))
        return figures

    ours, theirs = steps("low"), steps("switch")
    assert all(mine <= known for (mine, _), (known, _) in zip(ours, theirs, strict=True))
    assert 0 < max(replays for _, replays in ours) <= ours[0][1]


def on_packed_documents(make, *callbacks, late=False, **switch):
    """The state after a `Trainer` with the switch on has taken rows of four documents each."""
    seed()
    rows, positions = torch.randint(3, 60, (4, 32)), torch.arange(8).repeat(4)
    data = [{"input_ids": row, "labels": row, "position_ids": positions} for row in rows]
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, disable_tqdm=True, save_strategy="no", max_steps=2,
        per_device_train_batch_size=2, gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": False} | switch,
    )  # fmt: skip
    model = {"model_init": lambda: make()} if late else {"model": make()}
    trainer = transformers.Trainer(
        **model, args=arguments, train_dataset=data, callbacks=list(callbacks)
    )
    trainer.model.config.get_text_config().use_cache = True  # Trainer turns only some of them off
    trainer.train()
    for module in trainer.model.modules():
        assert (
            getattr(module, "_gradient_checkpointing_func", partial(checkpoint)).func is checkpoint
        )
    return snapshot(trainer.model)


def assert_packed_alike(make, replays=True, **options):
    plain = on_packed_documents(make, **options)
    with replaying(replays):
        assert_identical(on_packed_documents(make, GradientCheckpointCallback(), **options), plain)


def named(name):
    return lambda: MODELS[name]()[0]


OF_TEXT = [name for name, make in MODELS.items() if make.func is text]


@pytest.mark.parametrize("name", cases(OF_TEXT, set(OF_TEXT) - {"llama", "gpt2", "mixtral"}))
def test_packed_documents_train_as_under_the_switch_alone(name):
    assert_packed_alike(named(name))


def with_a_vision_tower():
    language = transformers.LlamaConfig(**TEXT | GROUPED)
    tower = transformers.CLIPVisionConfig(**LAYERS | WIDE, image_size=16)
    config = transformers.LlavaConfig(
        text_config=language, vision_config=tower, image_token_index=63
    )
    return transformers.LlavaForConditionalGeneration(config)


def with_adapters():
    return get_peft_model(
        named("llama")(), LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")
    )


@pytest.mark.parametrize(
    ("make", "late"),
    [(named("llama"), True), (with_a_vision_tower, False), (with_adapters, False)],
    ids=["model_init", "nested towers", "peft"],
)
def test_so_they_do_however_the_model_is_built(make, late):
    assert_packed_alike(make, late=late)


def with_batch_norm():
    model = named("llama")()
    model.model.layers[1].mlp.act_fn = nn.BatchNorm1d(32)
    return model


def with_spectral_norm():
    model = named("llama")()
    nn.utils.parametrizations.spectral_norm(model.model.layers[1].mlp.up_proj)
    return model


@pytest.mark.parametrize(
    ("make", "switch", "said"),
    [
        (named("t5"), {"use_reentrant": True}, "use_reentrant=True"),
        (with_adapters, {"use_reentrant": True}, "use_reentrant=True"),
        (named("gpt2"), {"preserve_rng_state": False}, "preserve_rng_state=False"),
        (with_batch_norm, {}, "state twice"),
        (with_spectral_norm, {}, "state twice"),
        (lambda: with_foreign_kernels(named("llama")()), {}, "needs less memory"),
    ],
    ids=["reentrant", "reentrant peft", "other dropout", "batch norm", "state", "half way"],
)
def test_and_where_the_switch_keeps_its_function(make, switch, said):
    with pytest.warns(CheckpointWarning, match=said):
        assert_packed_alike(make, replays=False, **switch)


def test_and_inside_a_checkpoint_of_the_users_own():
    def make():
        decoder = (model := named("llama")()).model
        decoder.forward = partial(checkpoint, decoder.forward, use_reentrant=False)
        return model

    assert_packed_alike(make, replays=False)
