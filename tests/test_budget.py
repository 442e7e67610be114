"""Limits, checked against the allocator's own record."""

import itertools
import subprocess
import sys
import threading
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from fastai.callback.mixup import MixUp
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.optimizer import SGD, Adam, Lamb, OptimWrapper, ranger
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from benchmarks.measure import peak_bytes
from fastai_ckpt import (
    BudgetError,
    CheckpointError,
    CheckpointManager,
    CheckpointModule,
    CheckpointWarning,
    GradientCheckpointCallback,
    MemoryAware,
    Uniform,
)
from fastai_ckpt.strategies import memory_aware
from fastai_ckpt.strategies.memory_aware import BestEffort
from tests.helpers import (
    Lambda,
    Residual,
    assert_identical,
    assert_trains_alike,
    convnet,
    is_recording,
    loss_of,
    mlp,
    nbytes,
    replaying,
    snapshot,
    step_peak,
)
from tests.learners import image_learner, image_loaders, true_peak

LARGE = {"count": 48, "size": 32, "bs": 16}
OPTIMIZERS = [Adam, SGD, Lamb, ranger, partial(OptimWrapper, opt=torch.optim.AdamW)]


def refusal(learn):
    with pytest.raises(BudgetError) as caught:
        learn.fit(1)
    return caught.value


@settings(max_examples=12)
@given(
    st.integers(2, 6), st.sampled_from([4, 16, 48]), st.sampled_from(OPTIMIZERS), st.floats(0, 1)
)
def test_an_accepted_budget_holds_from_the_first_batch(depth, width, opt_func, extra):
    def learner(budget):
        callback = GradientCheckpointCallback(budget=budget)
        make = partial(convnet, depth, width)
        return image_learner(callback, make=make, opt_func=opt_func, loaders={"size": 24})

    budget = int(refusal(learner("1kB")).min_budget * (1 + extra))
    assert true_peak(learner(budget)) <= budget


@pytest.mark.parametrize("ratio", [0.75, 0.5, 0.35])
def test_a_ratio_holds_and_is_used(ratio):
    x = torch.randn(16, 3, 32, 32)
    ours = step_peak(CheckpointModule(convnet(8), strategy=MemoryAware(ratio=ratio)), x)
    assert ratio - 0.1 <= ours / step_peak(convnet(8), x) <= ratio


def test_an_impossible_budget_changes_nothing_and_both_suggestions_work():
    def learner(budget, bs=16):
        return image_learner(GradientCheckpointCallback(budget=budget), loaders=LARGE | {"bs": bs})

    learn = learner("3MB")
    before = snapshot(learn.model)[:-1]
    error = refusal(learn)
    assert_identical(snapshot(learn.model)[:-1], before)
    assert f"at most {error.max_bs}" in str(error) and 1 < error.max_bs < 16
    assert true_peak(learner(error.min_budget)) <= error.min_budget
    assert true_peak(learner("3MB", error.max_bs)) <= 3e6
    refusal(learner(0.9 * error.min_budget))
    refusal(learner("3MB", error.max_bs + 3))


@pytest.mark.parametrize("threads", [1, 2, 4])
@pytest.mark.parametrize("shortfall", [0.1, 0.25, 0.4])
def test_a_suggested_batch_works_where_workspaces_follow_the_weights(threads, shortfall):
    def wide():  # on such small maps, some CPUs take several copies of the weights as scratch
        layers = [nn.Conv2d(3, 256, 4, 4), nn.ReLU(), nn.Conv2d(256, 256, 3, padding=1), nn.ReLU()]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 3))

    def learner(budget, bs=64):
        loaders = {"count": 2 * bs, "size": 8, "bs": bs}
        return image_learner(GradientCheckpointCallback(budget=budget), make=wide, loaders=loaders)

    torch.set_num_threads(threads)
    small, large = (refusal(learner("1kB", bs)).min_budget for bs in (8, 256))
    budget = int(large - shortfall * (large - small))
    bs = refusal(learner(budget, 256)).max_bs
    assert 0 < bs < 256 and true_peak(learner(budget, bs)) <= budget


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "convolution",
    [
        lambda: nn.Conv2d(8, 8, 3, 2, dilation=2, groups=8, bias=False),
        lambda: nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last),
        lambda: nn.Conv2d(8, 8, 3).requires_grad_(False),
        lambda: nn.ConvTranspose2d(8, 8, 3, 2, output_padding=1),
        lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(8, 8, 3)),
    ],
)
def test_a_suggested_batch_works_for_each_kind_of_convolution(convolution, autocast):
    def peak(budget, bs):
        model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), convolution())
        wrapped = CheckpointModule(model, strategy=MemoryAware(budget))
        wrapped.forward = torch.autocast("cpu", enabled=autocast)(wrapped.forward)
        return budgeted_peak(wrapped, [lambda: [torch.randn(bs, 3, 32, 32)]] * 2)

    with pytest.raises(BudgetError) as hopeless:
        peak("1kB", 16)
    budget = int(0.7 * hopeless.value.min_budget)
    with pytest.raises(BudgetError) as near:
        peak(budget, 16)
    assert 0.5 * budget < peak(budget, near.value.max_bs) <= budget


@pytest.mark.parametrize("norm, least", [(nn.LayerNorm, 1), (nn.BatchNorm1d, 2)])
def test_one_sample_is_suggested_only_if_the_model_accepts_it(norm, least):
    model = nn.Sequential(nn.Upsample(200), nn.AdaptiveAvgPool2d(1), nn.Flatten(), norm(3))

    def refuse(budget):
        with pytest.raises(BudgetError) as caught:
            CheckpointModule(model, strategy=MemoryAware(budget))(torch.randn(4, 3, 8, 8))
        return caught.value

    enough = refuse("1kB").min_budget
    suggested = {refuse(int(enough * tenths / 10)).max_bs for tenths in range(1, 10)}
    assert min(suggested - {0}) == least


def test_an_impossible_ratio_names_one_that_works_and_leaves_the_generator():
    model, x = convnet(3), torch.randn(8, 3, 32, 32)
    before = snapshot(model)
    with pytest.raises(BudgetError, match="ratio of at least") as caught:
        CheckpointModule(model, strategy=MemoryAware(ratio=0.01))(x)
    assert_identical(snapshot(model), before)
    ratio = float(str(caught.value).split("at least ")[1].split(",")[0])
    ours = step_peak(CheckpointModule(model, strategy=MemoryAware(ratio=ratio)), x)
    assert ours <= ratio * step_peak(convnet(3), x)


def test_the_default_takes_the_least_it_can_and_says_so_once():
    learn = image_learner(GradientCheckpointCallback(), make=partial(convnet, 1))
    with pytest.warns(CheckpointWarning, match="out of reach") as warned:
        learn.fit(2)
    assert len([w for w in warned if w.category is CheckpointWarning]) == 1


@pytest.mark.parametrize("budget", [None, "1GB", "50%"])
def test_a_model_that_fits_replays_nothing_and_soon_records_nothing(budget):
    model, modes = convnet(), []
    model[0].register_forward_hook(lambda *_: modes.append(is_recording()))
    wrapped = CheckpointModule(model, strategy=MemoryAware(budget))
    for _ in range(5):
        loss_of(wrapped(torch.randn(4, 3, 8, 8))).backward()
    assert wrapped.plan.table.replay_seconds.sum() == 0
    assert [count > 0 for count in modes] == [True, True, False, False, False]


def test_plans_follow_the_step():
    model, plans = convnet(), []
    with CheckpointManager(model, MemoryAware(ratio=0.6)) as manager:

        def step(bs=8, size=32):
            loss_of(model(torch.randn(bs, 3, size, size))).backward()
            plans.append(manager.plan)

        step(), step(bs=5), step(size=48)
        with torch.autocast("cpu", torch.bfloat16):
            step()
        model[1][:3].requires_grad_(False)
        step()
        model.requires_grad_(True)
        step()
    assert len(set(plans)) == 5 and plans[0] is plans[-1]


def budgeted_peak(model, batches):
    """All tensor memory of Adam steps on `batches`, the weights included."""

    def run():
        optimizer = torch.optim.Adam(model.parameters())
        for make_batch in batches:
            loss_of(model(*make_batch())).backward()
            optimizer.step()
            optimizer.zero_grad()

    return nbytes(model.state_dict().values()) + peak_bytes(run)


@pytest.mark.parametrize("lengths", [range(40, 65), [64, 50, 41, 63, 35, 57] * 4])
def test_text_of_varying_length_reuses_plans(lengths):
    layer = nn.TransformerEncoderLayer(32, 2, 128, batch_first=True)
    encoder = nn.Sequential(nn.Embedding(50, 32), nn.TransformerEncoder(layer, 4))
    model, plans = CheckpointModule(encoder, strategy=MemoryAware("7MB")), set()
    model.register_forward_hook(lambda *_: plans.add(model.plan))
    batches = [lambda length=length: [torch.randint(50, (8, length))] for length in lengths]
    assert budgeted_peak(model, batches) <= 7e6
    assert len(plans) <= len(lengths) / 3


def test_another_path_each_step_stays_exact_and_within_the_budget():
    def make():
        depths = itertools.cycle([3, 3, 3, 3, 12, 5, 12, 12, 8, 3])

        def forward(self, x):
            for block in self.blocks[: next(depths)]:
                x = block(x)
            return x.mean((2, 3))

        return Lambda(forward, blocks=nn.ModuleList(Residual(8) for _ in range(12)))

    def wrap(model):
        return CheckpointModule(model, strategy=MemoryAware("4MB"))

    assert_trains_alike(make, wrap, lambda model: loss_of(model(torch.randn(8, 8, 32, 32))), 10)
    assert budgeted_peak(wrap(make()), [lambda: [torch.randn(8, 8, 32, 32)]] * 10) <= 4e6


def test_planning_leaves_the_users_profiler_running():
    model = CheckpointModule(convnet(), strategy=MemoryAware(ratio=0.5))
    with torch.profiler.profile() as profiler:
        loss_of(model(torch.randn(8, 3, 32, 32))).backward()
    calls = {event.key: event.count for event in profiler.key_averages()}
    assert calls["aten::convolution_backward"] == 13


@pytest.mark.parametrize("strategy", [BestEffort(), MemoryAware(), MemoryAware("low")], ids=repr)
def test_too_many_operators_to_plan_still_train_in_less_memory(strategy, monkeypatch):
    monkeypatch.setattr(memory_aware, "MAX_PLANNED_OPS", 10)
    make, batch = lambda: mlp(64), torch.randn(256, 16)
    wrap = lambda model: CheckpointModule(model, strategy)  # noqa: E731
    with pytest.warns(CheckpointWarning, match="too many to plan") as said:
        assert_trains_alike(make, wrap, lambda model: loss_of(model(batch)))
    assert len(said) == 1
    with pytest.warns(CheckpointWarning):
        assert step_peak(wrap(make()), batch) < 0.3 * step_peak(make(), batch)


def test_too_many_operators_for_a_named_limit_are_refused_with_a_way_out(monkeypatch):
    monkeypatch.setattr(memory_aware, "MAX_PLANNED_OPS", 10)
    with pytest.raises(CheckpointError, match=r"over 10 operators.*Pass 'low' or no limit"):
        CheckpointModule(mlp(8), "1GB")(torch.randn(2, 16))


def test_a_very_deep_graph_is_freed_without_overflowing_the_stack():
    def train():
        def steps(self, x):
            for _ in range(length):
                x = (x * self.gain).tanh()
            return x

        for length, passes in ((6000, 1), (3, 1500)):  # noqa: B007  (`steps` reads it)
            model = CheckpointModule(Lambda(steps, gain=torch.nn.Parameter(torch.ones(1))), 1)
            x = torch.ones(1)
            for _ in range(passes):
                x = model(x)
            x.backward()
            del x
        finished.append(True)

    finished, usual = [], threading.stack_size(2**19)
    try:
        (thread := threading.Thread(target=train)).start()
        thread.join()
    finally:
        threading.stack_size(usual)
    assert finished


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
@pytest.mark.sweep
def test_under_an_operating_system_limit_plain_training_dies_and_ours_finishes():
    child = [sys.executable, "-m", "tests.limited_process"]
    done = subprocess.run(child, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert done.stdout.split() == ["checkpointed:", "finished", "plain:", "died"], done.stderr


def wide():
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 256), mlp(3, 256), nn.Linear(256, 3))


@pytest.mark.parametrize(
    ("make", "opt_func", "cbs"),
    [
        (wide, partial(OptimWrapper, opt=torch.optim.AdamW, foreach=True), []),
        (wide, ranger, []),
        (convnet, Adam, [MixUp]),
    ],
)
def test_the_smallest_budget_covers_optimizers_and_replaced_batches(make, opt_func, cbs):
    def learner(budget):
        return image_learner(
            GradientCheckpointCallback(budget=budget), *cbs, make=make, opt_func=opt_func
        )

    budget = refusal(learner("1kB")).min_budget
    assert true_peak(learner(budget), epochs=3) <= budget


def test_validation_over_the_budget_warns():
    learn = image_learner(GradientCheckpointCallback(budget="1MB"))
    learn.dls.valid = image_loaders(count=64, bs=64).valid
    with pytest.warns(CheckpointWarning, match="Validation needed more"):
        learn.fit(1)


def test_a_model_with_nothing_to_save_is_told_what_takes_its_memory():
    with CheckpointManager(model := torch.nn.Linear(512, 512)):
        words = "nothing to save.* No checkpointing can drop .* Freeze layers"
        with pytest.warns(CheckpointWarning, match=words):
            model(torch.randn(2, 512))


def test_the_plot_of_a_fit_has_plain_trainings_line():
    learn = image_learner(callback := GradientCheckpointCallback(Uniform(2)))
    learn.fit(1)
    (line,) = [each for each in callback.plot().lines if "plain training" in each.get_label()]
    assert line.get_ydata()[0] == callback.plan.plain_peak_bytes > callback.plan.peak_bytes


def test_the_evictor_stops_replaying_for_an_aim_that_it_cannot_keep():
    def forward(self, x, depth):
        for block in self.net[:depth]:
            x = block(x)
        return x

    model = CheckpointModule(Lambda(forward, net=mlp(40, 64)), "min")
    loss_of(model(x := torch.randn(512, 64), 3)).backward()
    with replaying() as replays, warnings.catch_warnings(action="ignore"):
        loss_of(model(x, 40)).backward()
    assert len(replays) <= 4 * 3 * 40  # three operators in each block


class Lean(torch.optim.Adam):
    """A copy that is made from its options is a whole Adam, as an 8-bit optimizer's is."""

    def __init__(self, params, lean=False):
        super().__init__(params)
        self.lean = lean

    def step(self):
        return None if self.lean else super().step()


def test_a_budget_is_not_refused_for_state_that_an_optimizer_never_makes():
    def learner(*cbs):
        data = [(torch.randn(512), 0)] * 32
        dls = DataLoaders.from_dsets(data, data[:8], bs=8, num_workers=0)
        wrapped = lambda params, lr: OptimWrapper(opt=Lean(params, lean=True))  # noqa: E731
        return Learner(dls, mlp(4, 512), nn.CrossEntropyLoss(), opt_func=wrapped, cbs=cbs)

    budget = 3 * sum(weight.nbytes for weight in mlp(4, 512).parameters())
    learner(callback := GradientCheckpointCallback(budget)).fit(1)
    assert 0 < callback.history.peak_bytes.max() <= budget
