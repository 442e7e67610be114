"""Seeded random programs with views, in-place writes and random operators."""

import random
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from benchmarks.measure import peak_bytes
from fastai_ckpt import CheckpointModule, MemoryAware, Uniform
from fastai_ckpt.graph import trials
from fastai_ckpt.graph.schedule import Policy
from fastai_ckpt.planning.simulate import Simulation
from fastai_ckpt.strategies.memory_aware import BestEffort
from tests.helpers import (
    assert_identical,
    assert_trains_alike,
    loss_of,
    mlp,
    replaying,
    seed,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore::fastai_ckpt.CheckpointWarning")
N = 128
INSTRUCTIONS = {
    "linear": lambda m, a, b: m.linear(a),
    "norm": lambda m, a, b: m.norm(a),
    "layer_norm": lambda m, a, b: F.layer_norm(a, [N]),
    "frozen_conv": lambda m, a, b: m.conv(a.reshape(2, 4, -1, N)).view(N, N),
    "pool": lambda m, a, b: F.max_pool2d(a[None], 3, 1, 1)[0],
    "relu": lambda m, a, b: a.relu(),
    "tanh": lambda m, a, b: a.tanh(),
    "add": lambda m, a, b: a + b,
    "mul": lambda m, a, b: a * b.sin(),
    "where": lambda m, a, b: torch.where(a > 0, a, b),
    "dropout": lambda m, a, b: F.dropout(a),
    "noise": lambda m, a, b: a * torch.randn_like(a),
    "cumsum": lambda m, a, b: a.cumsum(0) / N,
    "kept": lambda m, a, b: a * torch.no_grad()(torch.cos)(b),
    "transpose": lambda m, a, b: a.t(),
    "detach": lambda m, a, b: a.detach(),
    "cat": lambda m, a, b: torch.cat([a[: N // 2], b[N // 2 :]]),
    "add_": lambda m, a, b: a.add_(b.clone()),
    "relu_": lambda m, a, b: a.relu_(),
    "fresh relu_": lambda m, a, b: (a - b).relu_(),
    "slice_": lambda m, a, b: (a[:, ::2].mul_(0.5), a)[1],
    "copy_": lambda m, a, b: a.copy_(b * 2),
    "data_": lambda m, a, b: (a.data.mul_(0.5), a)[1],
}
programs = st.lists(
    st.tuples(st.sampled_from(list(INSTRUCTIONS)), st.integers(1, 3), st.integers(1, 5)),
    min_size=3,
    max_size=16,
)


class Instruction(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.linear, self.norm = name, nn.Linear(N, N), nn.BatchNorm1d(N)
        self.conv = nn.Conv2d(4, 4, 3, padding=1).requires_grad_(False)

    def forward(self, a, b):
        return INSTRUCTIONS[self.name](self, a, b)


class Program(nn.Module):
    """Each instruction reads two of the last five results."""

    def __init__(self, program):
        super().__init__()
        self.program, self.first, self.last = program, nn.Linear(N, N), nn.Linear(N, 1)
        self.steps = nn.ModuleList(Instruction(name) for name, _, _ in program)

    def forward(self, x):
        recent = [self.first(x)]
        for step, (_, a, b) in zip(self.steps, self.program, strict=True):
            recent = [*recent[-4:], step(recent[-a % len(recent)], recent[-b % len(recent)])]
        return self.last(sum(recent)).sin().sin()


def outcome(program, wrap):
    seed()
    try:
        return train(wrap(Program(program)), lambda model: loss_of(model(torch.randn(N, N))))
    except RuntimeError as error:
        assert "inplace operation" in str(error)
        return []


@settings(max_examples=70)
@given(programs, st.sampled_from([None, Uniform(1), Uniform(3)]))
def test_block_strategies_agree_with_plain_training_even_on_errors(program, strategy):
    with replaying(expected=False) as replays:
        ours = outcome(program, lambda model: CheckpointModule(model, strategy=strategy))
    assert any(replays) or not ours
    assert_identical(ours, outcome(program, lambda model: model))


@settings(max_examples=40)
@given(programs, st.data(), st.sampled_from([Uniform(2), BestEffort()]))
def test_a_program_that_changes_after_its_plan_is_verified(program, data, strategy):
    at = data.draw(st.integers(0, len(program) - 1))
    other = data.draw(st.sampled_from(list(INSTRUCTIONS)))

    def changing(model):
        names = iter([program[at][0], program[at][0], other])
        model.register_forward_pre_hook(lambda *_: setattr(model.steps[at], "name", next(names)))
        return model

    ours = outcome(program, lambda model: CheckpointModule(changing(model), strategy=strategy))
    assert_identical(ours, outcome(program, changing))


@settings(max_examples=40)
@given(programs, st.integers(0, 1000))
def test_any_policies_are_exact_and_never_exceed_their_simulated_peak(program, policies_seed):
    simulations, models = [], []

    def choose_at_random(strategy, forecast, progress):
        rng, policies = random.Random(policies_seed), {}
        for index, each in enumerate(forecast.costs.activations):
            options = [Policy.KEEP] * each.keepable + [Policy.PACK] * 3 * bool(each.packing)
            if each.pinned_until is None:
                policies[index] = rng.choice(
                    [*options, Policy.RECOMPUTE_ONCE, Policy.RECOMPUTE_EACH_USE]
                )
        simulations.append(Simulation(forecast.costs, policies))
        return simulations[-1], ""

    def wrap(model):
        models.append(CheckpointModule(model, strategy=MemoryAware(ratio=0.5)))
        return models[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MemoryAware, "choose", choose_at_random)
        ours = outcome(program, wrap)
    assert_identical(ours, outcome(program, lambda model: model))
    if ours:
        x = torch.randn(N, N)
        assert peak_bytes(lambda: loss_of(models[0](x)).backward()) <= simulations[-1].peak
        assert len(simulations) == 1


def test_one_plan_serves_any_shorter_length_and_some_longer():
    def step(model):
        loss = loss_of(model(torch.randn(2, next(lengths), 16)))
        plans.append(getattr(model, "plan", None))
        return loss

    plans, lengths = [], iter([64, 64, 9, 80] * 2)
    assert_trains_alike(mlp, lambda model: CheckpointModule(model, "low"), step, steps=4)
    assert all(plan is plans[4] is not None for plan in plans[4:])


def test_an_idle_thread_does_not_double_the_draws_of_dropout():

    model, done = (
        CheckpointModule(nn.Sequential(mlp(2), nn.Dropout(0.1)), Uniform(1)),
        threading.Event(),
    )
    (thread := threading.Thread(target=done.wait)).start()
    try:
        model(x := torch.randn(1000, 16)).sum().backward()
        with mock.patch.object(trials, "_run_again") as again:
            model(x).sum().backward()
    finally:
        done.set()
        thread.join()
    assert not again.called and not model.plan.tally.forced
