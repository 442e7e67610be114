"""Steps as people write them: identical to plain training, and within the limit or refused."""

import contextlib
import gc
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision
from fastai.callback.core import Callback
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad

import fastai_ckpt
from benchmarks.measure import peak_bytes
from fastai_ckpt import (
    BudgetError,
    CheckpointManager,
    CheckpointModule,
    CheckpointWarning,
    GradientCheckpointCallback,
    MemoryAware,
    Uniform,
    layer_config,
)
from fastai_ckpt.strategies import memory_aware
from tests.helpers import (
    Lambda,
    assert_identical,
    assert_nothing_left_on,
    assert_trains_alike,
    loss_of,
    mlp,
    seed,
    snapshot,
    step_peak,
)
from tests.learners import assert_same_outcome, image_learner, true_peak

W = 32
STARTING_AND_STOPPING = [
    "patches",
    "manager",
    "module",
    "step",
    "forward_pass",
    "observer",
    "recorder",
    "tracker",
]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(W), nn.Linear(W, 4 * W), nn.Linear(4 * W, W)

    def forward(self, x):
        return x + self.down(F.dropout(F.gelu(self.up(self.norm(x))), 0.1))


class Net(nn.Module):
    """It can skip a block, and feed itself under `no_grad` first."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(6))

    def once(self, x, skip):
        for number, block in enumerate(self.blocks):
            x = x if number == skip else block(x)
        return x

    def forward(self, x, skip=None, rollout=0):
        with torch.no_grad():
            for _ in range(rollout):
                x = self.once(x, skip).tanh()
        return self.once(x, skip).mean(1)


def term(model, kind, rows, skip):
    x = torch.randn(rows, W)
    if kind == "penalty":
        x = x[: rows // 4].requires_grad_()
        return loss_of(torch.autograd.grad(model(x, skip).sum(), x, create_graph=True)[0])
    with torch.set_grad_enabled(kind != "teacher"):
        return loss_of(model(x, skip, rollout=2 * (kind == "rollout")))


def run(steps, wrap):
    """The peak of a whole run, and all that it left behind."""
    state = []

    def train():
        seed()
        model = wrap(Net())
        optimizer = torch.optim.Adam(model.parameters())
        for passes in steps:
            first, *others = passes
            (term(model, "plain", *first[1:]) + sum(term(model, *p) for p in others)).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        state.append(model)

    gc.collect()
    return peak_bytes(train), snapshot(state[0])


def within(budget):
    return lambda model: CheckpointModule(model, strategy=MemoryAware(budget))


kinds = st.sampled_from(["plain", "plain", "rollout", "teacher", "penalty"])
passes = st.tuples(kinds, st.sampled_from([300, 500, 800, 1000]), st.sampled_from([None, None, 2]))


@settings(max_examples=6)
@given(
    st.lists(st.lists(passes, min_size=1, max_size=3), min_size=2, max_size=5), st.floats(0.3, 1)
)
def test_random_steps_are_identical_and_within_their_budget_or_refused_by_name(steps, share):
    most, plain = run(steps, lambda model: model)
    try:
        peak, ours = run(steps, within(budget := int(share * most)))
    except BudgetError as error:
        assert share < 0.9 and error.min_budget > budget and "budget" in str(error)
    else:
        assert peak <= budget
        assert_identical(ours, plain)
    assert_nothing_left_on()


@pytest.mark.parametrize(
    "steps",
    [
        [[("plain", 800, None)] * 3] * 3,
        [[("plain", 800, None), ("plain", 800, None), ("penalty", 400, None)]] * 3,
        [[("plain", 800, None), ("teacher", 1200, None)]] * 3,
        [[("plain", rows, None)] for rows in (100, 90, 80, 110, 150, 600, 1100, 2000)],
    ],
    ids=["three views", "a gradient penalty", "a teacher", "growing batches"],
)
def test_half_the_memory_is_in_reach(steps):
    most, plain = run(steps, lambda model: model)
    peak, ours = run(steps, within(most // 2))
    assert peak <= most // 2
    assert_identical(ours, plain)


def test_steps_that_keep_changing_are_not_planned_each_time(monkeypatch):
    plans, choose = [], memory_aware.MemoryAware.schedule
    monkeypatch.setattr(MemoryAware, "schedule", lambda *args: plans.append(1) or choose(*args))
    steps = [[("plain", 600 + 7 * number, number % 6)] for number in range(24)]
    assert run(steps, within("5MB"))[0] <= 5e6 and len(plans) <= 5


def test_a_callbacks_second_pass_keeps_the_budget():
    class Again(Callback):
        def before_step(self):
            self.loss_func(self.model(*self.xb), *self.yb).backward()

    def learner(*cbs):
        return image_learner(Again(), *cbs, loaders={"size": 32})

    budget = true_peak(learner()) // 2
    ours = lambda: learner(GradientCheckpointCallback(budget=budget))  # noqa: E731
    assert true_peak(ours()) <= budget
    assert_same_outcome(learner, ours, lambda learn: learn.fit(1))


def test_a_frozen_model_in_evaluation_mode_saves_when_gradients_flow_through_it():
    x = torch.randn(2000, W, requires_grad=True)
    frozen = Net().requires_grad_(False).eval()
    model = nn.Sequential(*frozen.blocks).eval()
    assert step_peak(CheckpointModule(model, strategy=Uniform(1)), x) < 0.6 * step_peak(model, x)


def test_what_a_custom_function_expands_is_not_kept():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, codes):
            ctx.save_for_backward(codes)
            return x @ (codes / 500)

        @staticmethod
        def backward(ctx, gradient):
            return gradient @ (ctx.saved_tensors[0] / 500).T, None

    def layer(module, x):
        return x + Product.apply(F.gelu(Product.apply(module.norm(x), module.up)), module.up.T)

    def make():
        codes = lambda: torch.randint(-127, 128, (W, 8 * W), dtype=torch.int8)  # noqa: E731
        return nn.Sequential(*[Lambda(layer, norm=nn.LayerNorm(W), up=codes()) for _ in range(12)])

    x, wrap = torch.randn(1000, W), lambda model: CheckpointModule(model, strategy=Uniform(1))
    assert_trains_alike(make, wrap, lambda model: loss_of(model(x)))
    assert step_peak(wrap(make()), x) < 0.4 * step_peak(make(), x)


def with_duals(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x)))


@pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])
@pytest.mark.parametrize(
    "transform",
    [
        with_duals,
        lambda model, x: torch.func.jvp(model, (x,), (x,)),
        lambda model, x: [torch.func.grad(lambda y: model(y).sum())(x)],
    ],
    ids=["forward_ad", "jvp", "grad"],
)
def test_transforms_train_exactly_and_warn(transform, inside):
    def make():
        net = mlp().insert(1, nn.LayerNorm(16))  # whose derivative rounds differently under a mode
        return Lambda(lambda m, x: sum(transform(m.net, x.sin())), net=net) if inside else net

    def step(model):
        x = torch.randn(4, 16)
        return loss_of(model(x) if inside else sum(transform(model, x)))

    with pytest.warns(CheckpointWarning, match="Nothing is saved"):
        assert_trains_alike(
            make, lambda m: CheckpointModule(m, strategy=Uniform(1)), step, replays=False
        )
    assert_nothing_left_on()


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: sum(torch.func.jvp(f, (x,), (x,))),
        lambda f, x: torch.vmap(torch.func.grad(lambda row: f(row).sum()))(x),
        lambda f, x: torch.vmap(torch.func.jacfwd(f))(x).sum(1),
        lambda f, x: torch.vmap(torch.func.hessian(lambda row: f(row).sum()))(x).sum(1),
    ],
    ids=["jvp", "per_sample", "jacfwd", "hessian"],
)
@pytest.mark.parametrize("strategy", [Uniform(2), MemoryAware("low")], ids=repr)
def test_a_transform_may_begin_once_activations_have_been_dropped(transform, strategy):
    def forward(m, x):
        held = m.first(x).tanh()
        return m.last(held + transform(lambda y: y.sin().mul_(2), m.middle(held)))

    with pytest.warns(CheckpointWarning, match="Nothing is saved"):
        assert_trains_alike(
            lambda: Lambda(forward, first=mlp(), middle=mlp(), last=mlp()),
            lambda m: CheckpointModule(m, strategy=strategy),
            lambda m: loss_of(m(torch.randn(4, 16))),
            replays=False,
        )
    assert_nothing_left_on()


def test_experts_that_share_a_batch_differently_in_each_step_are_planned_once():
    def routed(m, x):
        parts = x.tensor_split([int(torch.randint(100, 412, ()))])
        return torch.cat([m.one(parts[0]), m.other(parts[1])])

    seed()
    model = CheckpointModule(Lambda(routed, one=mlp(), other=mlp()), ratio=0.7)
    for _ in range(12):
        loss_of(model(torch.randn(512, 16))).backward()
    assert len(model._checkpointer.scheduler.controller.entries) == 1


def test_a_whole_resnet_simply_saves():
    model, x = torchvision.models.resnet18(), torch.randn(16, 3, 128, 128)
    assert step_peak(CheckpointModule(model), x) < 0.8 * step_peak(model, x)


def test_one_segment_warns_only_if_it_is_the_whole_model():
    with warnings.catch_warnings(action="error"):
        loss_of(nn.Sequential(*map(CheckpointModule, mlp(4)))(torch.randn(64, 16))).backward()
    with pytest.warns(CheckpointWarning, match="one segment"):
        loss_of(CheckpointModule(mlp(8), 1)(torch.randn(64, 16))).backward()


def test_a_manager_whose_model_is_never_called_warns():
    model = mlp()
    with (
        pytest.warns(CheckpointWarning, match="never called"),
        CheckpointManager(model, Uniform(1)),
    ):
        loss_of(model[0](torch.randn(2, 16))).backward()


def test_a_cache_that_pins_activations_warns():
    def layer(module, x):
        cache.append(keys := module.linear(x).tanh())
        return keys

    cache, layers = [], [Lambda(layer, linear=nn.Linear(16, 16)) for _ in range(8)]
    with pytest.warns(CheckpointWarning, match="still holds.*use_cache=False"):
        CheckpointModule(nn.Sequential(*layers), 2)(torch.randn(64, 16))


def test_adapters_do_not_change_the_blocks():
    class Lora(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.adapter = base, nn.Sequential(nn.Linear(16, 2), nn.Linear(2, 16))

    model = mlp(6)
    before = layer_config(model)
    for block in model:
        block[0], block[2] = Lora(block[0]), Lora(block[2])
    assert layer_config(model) == before == [6]


def test_another_threads_draws_change_no_mask_and_are_never_repeated():
    def draw():
        while not done.is_set():
            drawn.append(torch.randint(2**62, ()).item())

    def layer(module, x):
        masks.append(((y := F.dropout(x, 0.5)) != 0).double())
        return y * module.weight

    done, drawn, masks = threading.Event(), [], []
    weights = [nn.Parameter(torch.ones((), dtype=torch.double)) for _ in range(4)]
    model = CheckpointModule(nn.Sequential(*[Lambda(layer, weight=w) for w in weights]))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    (thread := threading.Thread(target=draw)).start()
    try:
        for _ in range(60):
            x = torch.ones(4000, dtype=torch.double, requires_grad=True)
            with warnings.catch_warnings(action="ignore"):
                model(x).sum().backward()
            assert torch.equal(x.grad, 16 * masks[-1])
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert len(set(drawn)) == len(drawn) > 60


def test_training_in_threads_leaves_nothing_behind():
    def train():
        model = CheckpointModule(mlp(), strategy=Uniform(2))
        for _ in range(40):
            loss_of(model(torch.ones(4, 16))).backward()
        finished.append(model)

    finished, threads = [], [threading.Thread(target=train) for _ in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert len(finished) == 3 and gc.isenabled()
    assert_nothing_left_on()


@pytest.mark.parametrize("shared", [True, False])
def test_managers_may_close_in_any_order(shared):
    models = [mlp()] * 2 if shared else [mlp(), mlp()]
    managers = [CheckpointManager(model, Uniform(2)).__enter__() for model in models]
    for manager in managers:
        manager.__exit__(None, None, None)
    assert not any("forward" in vars(model) for model in models)
    assert_nothing_left_on()


def step_interrupted(manager, at):
    """Take a step, with Ctrl-C at line number `at` of ours. Return the first visit to each line."""
    firsts, count = {}, 0

    def trace(frame, event, _):
        nonlocal count
        if not frame.f_code.co_filename.startswith(fastai_ckpt.__path__[0]):
            return None
        if event == "line":
            count += 1
            firsts.setdefault((Path(frame.f_code.co_filename).stem, frame.f_lineno), count)
            if count == at and frame.f_code.co_name != "__exit__":  # Python's own gap
                raise KeyboardInterrupt
        return trace

    try:
        sys.settrace(trace)
        with manager:
            loss_of(manager.model(torch.randn(2, 16))).backward()
    finally:
        sys.settrace(None)
    return firsts


@pytest.mark.sweep
def test_ctrl_c_at_any_line_of_starting_or_stopping_leaves_nothing_behind():
    fresh = lambda: CheckpointManager(mlp(2), Uniform(1))  # noqa: E731
    step_interrupted(fresh(), 0)
    for line, count in step_interrupted(fresh(), 0).items():
        if line[0] not in STARTING_AND_STOPPING:
            continue
        with contextlib.suppress(KeyboardInterrupt):
            step_interrupted(manager := fresh(), count)
        assert_nothing_left_on()
        assert gc.isenabled() and "forward" not in vars(manager.model), line
        step_interrupted(manager, 0)
        assert manager.stats.recompute_count, line
