"""Strategies, blocks and sizes."""

import dataclasses
import math
import warnings
from fractions import Fraction

import pytest
import timm
import torch
import torchvision
from fastai.vision.models.xresnet import xresnet18, xresnet50
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from benchmarks.architectures import ARCHITECTURES
from benchmarks.measure import peak_bytes
from fastai_ckpt import (
    CheckpointManager,
    CheckpointModule,
    CheckpointWarning,
    Custom,
    GradientCheckpointCallback,
    GradientCheckpointWrapper,
    Logarithmic,
    MemoryAware,
    NoCheckpointing,
    Segments,
    Uniform,
    cnn_learner,
    create_body,
    layer_config,
)
from fastai_ckpt.blocks.structure import Block, Structure
from fastai_ckpt.sizes import format_size, parse_size
from tests.helpers import Lambda, Residual, assert_trains_alike, convnet, loss_of, mlp, step_peak

models = torchvision.models


def checkpoints(model, strategy):
    manager = CheckpointManager(model, strategy)
    return [number for number in range(len(manager.blocks)) if manager.should_checkpoint(number)]


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (NoCheckpointing(), list(range(10))),
        (Segments(1), [0, 1, 9]),
        (Segments(3), [0, 1, 4, 7, 9]),
        (Segments(99), list(range(10))),
        (Uniform(4), [0, 4, 8]),
        (Logarithmic(), [1, 2, 4, 8]),
        (Custom([False, True, True]), [1, 2]),
        (Custom(["1.[25]", "2"]), [3, 6, 9]),
        (Custom("1"), [1]),
    ],
    ids=repr,
)
def test_each_strategy_keeps_what_it_says_and_trains_exactly(strategy, expected):
    assert checkpoints(convnet(8), strategy) == expected
    with CheckpointManager(model := convnet(8), strategy) as manager:
        output = model(torch.randn(2, 3, 8, 8))
        live = [number for number in range(1, 10) if manager.get_checkpoint(number) is not None]
    assert output.requires_grad and live == [number for number in expected if number]
    assert_trains_alike(
        lambda: convnet(8),
        lambda model: CheckpointModule(model, strategy=strategy),
        lambda model: loss_of(model(torch.randn(2, 3, 8, 8))),
        replays=strategy.drops,
    )


@pytest.mark.parametrize("base", [1.01, 1.1, 1.5, 2, 2.5, 3, 10])
def test_logarithmic_has_no_rounding_slips(base):
    powers = {math.floor(Fraction(str(base)) ** k) for k in range(800 if base < 2 else 12)}
    kept = {n for n in range(1100) if Logarithmic(base).keeps(Block("", n), None)}
    assert kept == {power for power in powers if power < 1100}


def test_strategies_are_immutable_values():
    assert len({Uniform(2), Uniform(2), Custom([True]), Custom((True,)), MemoryAware("1GB")}) == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        Segments(2).n = 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Segments(0), "1 or more, not 0"),
        (lambda: Uniform(0.5), "interval .* not 0.5"),
        (lambda: Logarithmic(1), "above 1, not 1"),
        (lambda: Custom([1, 2]), r"booleans .* not \[1, 2\]"),
        (lambda: MemoryAware(ratio=1.5), r"\(0, 1\].* not 1.5"),
        (lambda: MemoryAware("1GB", ratio=0.5), "not both"),
        (lambda: CheckpointModule(mlp(), -1), "num_segments .* not -1"),
        (lambda: CheckpointModule(mlp(), 2.5), "num_segments .* not 2.5"),
        (lambda: CheckpointModule(mlp(), Uniform(2), num_segments=2), "not both"),
        (lambda: CheckpointModule(nn.Linear(2, 2), 2), "Linear into 2 segments"),
        (lambda: CheckpointModule(mlp(), strategy=Custom([True] * 5)), "5 entries.* 4 blocks"),
        (
            lambda: CheckpointManager(models.resnet18(), Custom("layer2.7")),
            r"nearest .*'layer2\.1'",
        ),
        (lambda: GradientCheckpointCallback("uniform"), "Uniform.* not 'uniform'"),
        (lambda: GradientCheckpointCallback(Uniform(2), budget="1GB"), "only one"),
        (lambda: cnn_learner(None, models.resnet18, checkpoint_segments=0), "checkpoint_segments"),
        (lambda: create_body(models.resnet18, checkpoint_segments=True), "not True"),
        (lambda: layer_config("resnet1800"), "Unknown architecture 'resnet1800'.*resnet18"),
    ],
)
def test_bad_arguments_fail_at_once(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_strategy_that_saves_nothing_warns_once_and_says_why():
    model = CheckpointModule(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), strategy=Uniform(1))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rows in (2, 2, 9):
            model(torch.randn(rows, 4))
    assert [warning.category for warning in caught] == [CheckpointWarning]
    assert "longer runs" in str(caught[0].message)


def test_a_single_run_over_a_whole_model_warns():
    with (
        pytest.warns(CheckpointWarning, match="one segment"),
        CheckpointManager(model := mlp(), Uniform(9)),
    ):
        model(torch.randn(2, 16))


@pytest.mark.parametrize(
    ("arch", "expected"),
    [
        (models.resnet18, [2, 2, 2, 2]),
        (models.resnet152, [3, 8, 36, 3]),
        (models.resnext50_32x4d, [3, 4, 6, 3]),
        (models.wide_resnet101_2, [3, 4, 23, 3]),
        (xresnet18, [2, 2, 2, 2]),
        (xresnet50, [3, 4, 6, 3]),
        (models.swin_t, [2, 2, 6, 2]),
        (models.vit_b_16, [12]),
        ("convnext_tiny.fb_in1k", [3, 3, 9, 3]),
    ],
)
def test_layer_config(arch, expected):
    before = torch.get_rng_state()
    assert layer_config(arch) == expected
    assert torch.equal(torch.get_rng_state(), before)


def test_blocks_of_a_hand_written_forward_are_numbered_as_they_run():
    def forward(self, x):
        return self.head(self.b(self.a(self.c(self.stem(x)))))

    blocks = {name: Residual(4) for name in "abc"}
    model = Lambda(forward, head=nn.Conv2d(4, 1, 1), **blocks, stem=nn.Conv2d(3, 4, 1))
    with CheckpointManager(model, Uniform(2)) as manager:
        output = model(torch.randn(2, 3, 4, 4))
        assert manager.blocks == ["stem", "c", "a", "b", "head"] and output.requires_grad
        assert [manager.get_checkpoint(name) is not None for name in "cab"] == [False, True, False]


@pytest.mark.sweep
def test_resnet50_in_four_segments_needs_at_most_two_fifths():
    x = torch.randn(4, 3, 192, 192)
    plain, ours = (
        create_body(models.resnet50, pretrained=False, checkpoint_segments=n) for n in (None, 4)
    )
    assert step_peak(ours, x) <= 0.4 * step_peak(plain, x)


@pytest.mark.parametrize(
    "text", ["6GB", "6 gb", "6G", " 6000 MB ", "6e9", 6e9, "6,000,000,000", "0.006TB"]
)
def test_sizes_as_people_type_them(text):
    assert parse_size(text) == 6_000_000_000


def test_binary_sizes_and_shares():
    assert parse_size("5.5 GiB") == parse_size("5632Mi") == 5.5 * 2**30
    assert parse_size("80 %").fraction == 0.8


@pytest.mark.parametrize("text", [6, "6", 0.5, "1,500MB", "1,5 GB"])
def test_ambiguous_sizes(text):
    with pytest.raises(ValueError, match="ambiguous"):
        MemoryAware(text)


@pytest.mark.parametrize("text", ["", "six", "-1GB", 0, "120%", "6 GHz", True, math.nan, "1e999"])
def test_impossible_sizes(text):
    with pytest.raises(ValueError, match="budget must be"):
        MemoryAware(text)


@given(st.integers(1, 10**13))
def test_a_size_rounded_up_reads_back_as_enough(nbytes):
    assert nbytes <= parse_size(format_size(nbytes, round_up=True)) <= 1.011 * nbytes


@pytest.mark.parametrize("strategy", [Uniform(3), Segments(2)])
def test_later_steps_need_no_hook_and_keep_the_same_checkpoints_even_after_a_detour(strategy):
    def make():
        model = convnet(9)
        model[1][3].register_forward_hook(lambda _, __, y: y.sin() if detours else y)
        model[4].register_forward_hook(lambda *_: hooks.append(len(global_hooks)))
        return CheckpointModule(model, strategy=strategy)

    def peak(model):
        return peak_bytes(lambda: loss_of(model(torch.randn(8, 3, 32, 32))).backward())

    detours, hooks, global_hooks = [], [], nn.modules.module._global_forward_pre_hooks
    model = make()
    first, second = peak(model), peak(model)
    assert second == pytest.approx(first, rel=0.01)
    detours.append(True)
    fresh = make()
    assert peak(model) == pytest.approx(peak(fresh), rel=0.01)
    assert model.plan.table.kept_bytes.sum() == fresh.plan.table.kept_bytes.sum()
    assert model.plan.blocks == fresh.plan.blocks
    assert hooks == [1, 0, 1, 1]


@pytest.mark.parametrize("strategy", [Uniform(2), Custom(["layers.2", "layers.4", "layers.6"])])
def test_skipping_layers_that_look_alike_keeps_the_right_checkpoints(strategy):
    def forward(self, x, chosen):
        for number in chosen:
            x = self.layers[number](x)
        return x

    def last_step(*paths):
        model = CheckpointModule(Lambda(forward, layers=nn.ModuleList(mlp(8))), strategy=strategy)
        for chosen in paths:
            loss_of(model(torch.randn(64, 16), chosen)).backward()
        return model.plan.table.kept_bytes

    short, long = [0, 1, 3, 5, 7], [2, 3, 4, 5, 6, 7]
    assert last_step(short, short, long, long).equals(last_step(long))


def test_create_body_takes_the_older_order_of_arguments():
    body = create_body(models.resnet18, False, -3, checkpoint_segments=2)
    assert len(body) == 7 and body[0].in_channels == 3


WAYS_IN = {
    "callback": lambda *args, **named: GradientCheckpointCallback(*args, **named).strategy,
    "manager": lambda *args, **named: CheckpointManager(mlp(), *args, **named).strategy,
    "module": lambda *args, **named: planned(CheckpointModule(mlp(8), *args, **named)),
    "stage": lambda *args, **named: planned(GradientCheckpointWrapper(mlp(8), *args, **named)),
}


def planned(model):
    model(torch.randn(512, 16))
    return model.plan.strategy


@pytest.mark.parametrize("way_in", WAYS_IN.values(), ids=WAYS_IN)
def test_every_way_in_takes_the_same_arguments(way_in):
    assert way_in("low") == way_in(strategy=" Low") == way_in(budget="low") == MemoryAware("low")
    assert way_in("6 GB") == way_in(6e9) == way_in(budget=6 * 10**9) == MemoryAware("6GB")
    assert way_in(ratio=0.8, exact=False) == MemoryAware(ratio=0.8, exact=False)
    assert way_in(Uniform(2)) == Uniform(2)
    for args, named, words in [([0.5], {}, "ratio=0.5"), (["low"], {"ratio": 0.5}, "only one")]:
        with pytest.raises(ValueError, match=words):
            way_in(*args, **named)


@pytest.mark.parametrize(
    "name",
    [
        "xresnet34",
        pytest.param("efficientnet_b0", marks=pytest.mark.sweep),
        pytest.param("vit_small", marks=pytest.mark.sweep),
        "gpt2",
    ],
)
def test_a_block_strategy_says_about_what_it_saves_and_plots_that(name):
    workload = ARCHITECTURES[name](small=True)
    plain = step_peak(workload.model, workload.batch)
    ours = step_peak(model := CheckpointModule(workload.model, Uniform(2)), workload.batch)
    _, _, *levels = zip(*model.plan.timeline, strict=True)
    estimates = [max(each) - model.plan.footprint.resident for each in levels]
    assert estimates == pytest.approx([plain, ours], rel=0.25)
    assert "where plain training needs" in repr(model.plan)
    assert model.plan.plot().get_legend_handles_labels()[1] == ["plain training", "checkpointed"]


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("regnety_002", "s3.b2"),  # its stages have a forward of their own
        ("efficientnet_b0", "blocks.0.0"),  # the only one of its class
        ("efficientvit_b0", "stages.2.blocks.1"),  # two like halves are no stage
        ("vovnet39a", "stages.1.blocks.0"),  # nor are several like layers
    ],
)
def test_timm_s_blocks_are_found(name, block):
    with torch.device("meta"):
        model = timm.create_model(name)
    assert block in [each.name for each in Structure(model).blocks]
