"""Steady passes record only what they replay, and can start to record the rest at any point."""

import gc
import itertools
import weakref

import pytest
import torch
from torch import nn

from benchmarks.measure import peak_bytes
from fastai_ckpt import (
    CheckpointError,
    CheckpointModule,
    GradientCheckpointCallback,
    MemoryAware,
    Uniform,
)
from fastai_ckpt.graph.backward import pending
from fastai_ckpt.graph.path import Cursor
from fastai_ckpt.graph.recorder import Recorder
from fastai_ckpt.graph.schedule import Policy
from fastai_ckpt.graph.values import Op
from fastai_ckpt.operators.purity import barred
from fastai_ckpt.runtime.controller import Controller
from fastai_ckpt.runtime.step import this_thread
from fastai_ckpt.strategies.memory_aware import BestEffort
from tests.helpers import (
    Lambda,
    assert_nothing_left_on,
    assert_trains_alike,
    convnet,
    loss_of,
    mlp,
    replaying,
    run_python,
    step_peak,
    train,
)
from tests.learners import image_learner

pytestmark = pytest.mark.filterwarnings("ignore::fastai_ckpt.CheckpointWarning")
STRATEGIES = [Uniform(2), MemoryAware("low"), MemoryAware(ratio=0.7)]
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)


def wrapped(strategy):
    return lambda model: CheckpointModule(model, strategy=strategy)


def test_a_thrashing_evictor_yields_only_a_little_of_its_aim():
    def forward(module, x):
        for block in module.blocks[: module.depth]:
            x = x + block(x)
        return x

    def peak_on_a_detour(wrap):
        layers = [(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8)) for _ in range(20)]
        blocks, x = nn.ModuleList(nn.Sequential(*each) for each in layers), torch.randn(1000, 8)
        model = Lambda(forward, blocks=blocks)
        run, model.depth = wrap(model), 20
        loss_of(run(x)).backward()
        model.depth = 19
        return peak_bytes(lambda: loss_of(run(x)).backward())

    assert peak_on_a_detour(wrapped(MemoryAware("min"))) < 0.25 * peak_on_a_detour(lambda m: m)


def images(model):
    return loss_of(model(torch.randn(8, 3, 16, 16)))


def frozen_convnet():
    model = convnet()
    for block in model[1]:
        block.conv2.requires_grad_(False)
    return model


def transformer():
    layers = [nn.TransformerEncoderLayer(16, 2, 64, batch_first=True) for _ in range(4)]
    return nn.Sequential(*layers)


@pytest.fixture
def recorded(monkeypatch):
    """Every op that has been given a recipe."""

    def add(cursor, op):
        ops.extend([op.index] * (op.func is not None))
        return original(cursor, op)

    ops, original = [], Cursor.add
    monkeypatch.setattr(Cursor, "add", add)
    return ops


def test_a_steady_pass_only_counts_the_writes_and_convolutions_that_it_keeps(monkeypatch):
    body, batch = convnet(2, classes=16).requires_grad_(False), torch.randn(8, 3, 16, 16)
    model = wrapped(Uniform(1))(nn.Sequential(body, mlp()))
    for _ in range(2):
        loss_of(model(batch)).backward()
    seen, original = [], Cursor.add
    monkeypatch.setattr(Cursor, "add", lambda at, op: (seen.append(op), original(at, op)))
    loss_of(model(batch)).backward()
    names = {op.operator.name for op in seen}
    assert "gelu" in names and names.isdisjoint({"convolution", "native_batch_norm", "relu_"})


@pytest.mark.parametrize("strategy", [Uniform(2), MemoryAware("low"), BestEffort()], ids=repr)
@pytest.mark.parametrize("make", [convnet, transformer])
def test_a_steady_pass_records_only_what_it_replays(make, strategy, recorded, monkeypatch):
    def call(op, bases):
        replayed.add(op.index)
        return original(op, bases)

    replayed, original, model = set(), Op.call, wrapped(strategy)(make())
    batch = torch.randn(8, 3, 16, 16) if make is convnet else torch.randn(8, 64, 16)
    for _ in range(2):
        loss_of(model(batch)).backward()
    at_first = len(recorded) / 2
    recorded.clear()
    monkeypatch.setattr(Op, "call", call)
    loss_of(model(batch)).backward()
    policies = model._checkpointer.scheduler.controller.entries[0].schedule.policies
    assert 0 < len(recorded) <= at_first - strategy.plans
    # A value that is packed gets a recipe too, in case packing it fails.
    assert set(recorded) == replayed or Policy.PACK in policies.values()


@each_strategy
def test_a_frozen_convolution_holds_no_input_in_a_steady_pass(strategy):
    model, batch = wrapped(strategy)(frozen_convnet()), torch.randn(8, 3, 16, 16)
    assert_trains_alike(frozen_convnet, wrapped(strategy), images)
    assert step_peak(model, batch) <= model.plan.peak_bytes


@pytest.mark.parametrize("strategy", STRATEGIES[:2], ids=repr)
def test_the_same_shortcuts_serve_changing_lengths(strategy, recorded):
    def step(model):
        recorded.clear()
        loss = loss_of(model(torch.randn(8, next(lengths), 16)))
        counts.append(len(recorded))
        return loss

    counts, lengths = [], itertools.cycle([64, 64, 64, 33, 48, 40])
    assert_trains_alike(transformer, wrapped(strategy), step, steps=6)
    assert counts[6] - strategy.plans >= counts[8] > 0 and len(set(counts[8:])) == 1


@pytest.mark.parametrize("strategy", STRATEGIES[:2], ids=repr)
@pytest.mark.parametrize("how", ["start_evicting", "leave_path"])
def test_the_shortcuts_can_end_at_any_op(how, strategy, monkeypatch):
    def intercept(recorder, func, *call):
        tape = recorder._tape
        if tape.skipping and tape.cursor.count == len(ended_at):
            ended_at.append(func.overloadpacket.__name__)
            tape.cursor.advance()
            getattr(tape, how)()
        return original(recorder, func, *call)

    ended_at, original = [], Recorder.intercept
    monkeypatch.setattr(Recorder, "intercept", intercept)
    monkeypatch.setattr(Controller, "steady", True)
    assert_trains_alike(
        lambda: convnet(depth=3), wrapped(strategy), images, steps=90 if how == "leave_path" else 45
    )
    assert {"convolution", "relu_", "add", "addmm"} <= set(ended_at)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def under(context, function):
    def run(layer, x, earlier):
        with context():
            function(layer, x, earlier)
        return x

    return run


SURPRISES = {
    "an op": lambda layer, x, earlier: x + 1,
    "an op that saves": lambda layer, x, earlier: (x * earlier).tanh(),
    "a view": lambda layer, x, earlier: x.t().t(),
    "a write": lambda layer, x, earlier: x.add_(1),
    "a write that saves a copy": lambda layer, x, earlier: x.mul_(earlier),
    "a write that saves its result": lambda layer, x, earlier: x.sigmoid_(),
    "a write to a part": lambda layer, x, earlier: [x[:5].zero_(), x][1],
    "a hidden write": under(torch.no_grad, lambda layer, x, earlier: x.data.mul_(0.5)),
    "one to an input": under(torch.no_grad, lambda layer, x, earlier: earlier.data.neg_()),
    "one by out=": under(torch.no_grad, lambda _, x, earlier: torch.cos(x, out=earlier.data)),
    "one to a list": under(torch.no_grad, lambda _, *xs: torch._foreach_neg_([x.data for x in xs])),
    "one to a weight": under(torch.no_grad, lambda layer, x, earlier: layer.bias.add_(1)),
    "one in inference": under(torch.inference_mode, lambda layer, x, earlier: layer.bias.add_(1)),
    "one to a list that is saved": lambda layer, x, earlier: torch._foreach_tanh_([x])[0],
    "one under vmap": lambda layer, x, earlier: torch.vmap(lambda row: row.sin().mul_(2))(x),
    "a kernel that calls another": lambda layer, x, earlier: 2**x,
    "a custom function": lambda layer, x, earlier: Doubled.apply(x),
    "a random op": lambda layer, x, earlier: nn.functional.dropout(x),
    "a backward pass": lambda layer, x, earlier: (
        torch.autograd.grad(x.sin().sum(), layer.weight, create_graph=True)[0].mean() + x
    ),
}


@pytest.mark.parametrize("surprise", SURPRISES)
def test_anything_may_happen_among_the_ops_that_are_only_counted(surprise, monkeypatch):
    def forward(self, x):
        x = earlier = x.cos() + 1
        for layer in (self.first, self.second):
            x = layer(x)
            if next(state["places"]) == state["step"] - 3:
                if running := this_thread.running:
                    skipping.append(running.tape.skipping)
                x = SURPRISES[surprise](layer, x, earlier)
        return (x * earlier).sin()

    def step(model):
        state.update(step=next(steps), places=itertools.count())
        return rows(model)

    state, skipping, steps = {}, [], itertools.cycle(range(11))
    monkeypatch.setitem(barred, "addmm", "it is only to be counted")
    monkeypatch.setattr(Controller, "steady", True)
    assert_trains_alike(lambda: blocks_of(forward), wrapped(Uniform(2)), step, steps=11)
    assert sum(skipping) > len(skipping) / 2  # a pass that plans again sees every op


def test_where_the_dispatch_key_is_taken_a_mode_does_the_same():
    run_python("""
        import torch
        from fastai_ckpt import MemoryAware
        from tests.helpers import assert_trains_alike, convnet
        from tests.test_steady import images, wrapped

        library = torch.library.Library("_", "IMPL")
        library.fallback(torch.library.fallthrough_kernel, "Fake")
        depths = []
        torch.nn.modules.module.register_module_forward_hook(
            lambda *_: depths.append(torch._C._len_torch_dispatch_stack())
        )
        assert_trains_alike(convnet, wrapped(MemoryAware("low")), images)
        assert max(depths) == 1
    """)


def twice(model):
    return images(model) * images(model)


def keeping_the_graph(model):
    (loss := images(model)).backward(retain_graph=True)
    return loss


def with_a_penalty(model):
    x = torch.randn(8, 3, 16, 16, requires_grad=True)
    (slope,) = torch.autograd.grad(loss := loss_of(model(x)), x, create_graph=True)
    return loss + slope.square().sum()


def with_a_teacher(model):
    loss = images(model)
    with torch.no_grad():
        target = images(model)
    return (loss - target).square()


@pytest.mark.parametrize("strategy", STRATEGIES[:2], ids=repr)
@pytest.mark.parametrize("late", [twice, keeping_the_graph, with_a_penalty, with_a_teacher])
def test_a_steady_pass_may_turn_out_to_be_part_of_another_kind_of_step(late, strategy):
    steps = itertools.cycle([images, images, images, late, images])
    assert_trains_alike(convnet, wrapped(strategy), lambda model: next(steps)(model), steps=5)


@pytest.mark.parametrize("strategy", STRATEGIES[:2], ids=repr)
def test_weights_that_are_stepped_before_the_backward_pass_of_a_steady_pass_are_named(strategy):
    model, x = wrapped(strategy)(mlp()), torch.randn(256, 16)
    train(model, lambda model: loss_of(model(x)))
    loss = loss_of(model(x))
    torch.optim.SGD([p for p in model.parameters() if p.ndim == 1], lr=1).step()
    with pytest.raises(CheckpointError, match="stepped by an optimizer"):
        loss.backward()


@each_strategy
def test_numbers_and_weights_are_those_of_each_pass(strategy):
    def make():
        scaled = lambda self, x: (self.inner(x) * self.factor).tanh()  # noqa: E731
        return nn.Sequential(*[Lambda(scaled, inner=block, factor=1.0) for block in mlp(6)])

    def step(model):
        for block in model.modules():
            if isinstance(block, Lambda):
                block.factor += 0.25
                block.inner[0].bias = nn.Parameter(torch.randn(16))
        return loss_of(model(torch.randn(512, 16)))

    assert_trains_alike(make, wrapped(strategy), step, steps=4)


def test_the_collector_runs_again_after_a_steady_batch_and_after_one_that_fails():
    def fail_later(*_):
        if next(calls) == 4:
            raise KeyError

    learn, calls = image_learner(), itertools.count()
    learn.model[-1].register_forward_hook(fail_later)
    learn.add_cb(GradientCheckpointCallback(strategy=Uniform(2)))
    with replaying(), pytest.raises(KeyError):
        learn.fit(3)
    assert gc.isenabled()
    learn.fit(1)
    assert gc.isenabled()
    assert_nothing_left_on()


def test_a_step_maps_no_stack_for_each_operator_however_deep_its_caller_is():
    def faults():
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    def at_depth(depth):
        if depth:
            return at_depth(depth - 1)
        before = faults()
        model(batch)
        return faults() - before

    resource, batch = pytest.importorskip("resource"), torch.randn(4, 4)
    layers = [nn.Sequential(nn.Linear(4, 4), *[nn.Tanh() for _ in range(24)]) for _ in range(4)]
    model = CheckpointModule(nn.Sequential(*layers), strategy=Uniform(2))
    with replaying():
        train(model, lambda model: loss_of(model(batch)), steps=8)
    # Python's chunks of stack hold under 200 of these frames, so one ends at some of the depths.
    assert max(min(at_depth(depth) for _ in range(2)) for depth in range(0, 200, 4)) < 200


def blocks_of(function, **buffers):
    def block():
        made = Lambda(function, first=nn.Linear(64, 64), second=nn.Linear(64, 64))
        for name, size in buffers.items():
            made.register_buffer(name, torch.ones(size))
        return made

    return nn.Sequential(*[block() for _ in range(4)])


def rows(model):
    return loss_of(model(torch.randn(512, 64)))


def test_buffers_may_be_written_in_a_list():
    def decay(self, x):
        torch._foreach_mul_([self.mean, self.spread], 0.9)
        return self.second(self.first(x).sin())

    assert_trains_alike(lambda: blocks_of(decay, mean=4, spread=4), wrapped(Uniform(2)), rows)


@each_strategy
def test_a_buffer_that_is_always_written_may_come_to_be_read(strategy):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        y = self.second((self.first(x) + (self.state if self.calls > 3 else self.start)).sin())
        self.state.add_(1)
        return y

    make = lambda: blocks_of(forward, state=(512, 64), start=(512, 64))  # noqa: E731
    assert_trains_alike(make, wrapped(strategy), rows, steps=5)


@pytest.mark.parametrize("strategy", STRATEGIES[:2], ids=repr)
def test_a_waiting_pass_holds_nothing_that_no_save_leads_to(strategy):
    def forward(self, x):
        with torch.no_grad():
            large = x.repeat(8, 1)
        storages.append(weakref.ref(large.untyped_storage()))
        return self.second(self.first(x).sin()) + large.view(8, -1, 64).mean(0)

    storages, model = [], wrapped(strategy)(nn.Sequential(mlp(4, 64), blocks_of(forward)[0]))
    train(model, rows)
    loss = rows(model)
    assert storages[-1]() is None
    loss.backward()


@pytest.mark.parametrize("strategy", STRATEGIES[:2], ids=repr)
def test_an_output_that_starts_to_be_saved_makes_no_cycle(strategy):
    def forward(self, x):
        with torch.set_grad_enabled(len(storages) >= 3):
            gate = x.tanh()
        storages.append(weakref.ref(gate.untyped_storage()))
        return self.first(x) + gate

    storages, model = [], wrapped(strategy)(nn.Sequential(mlp(4, 64), blocks_of(forward)[0]))
    train(model, rows)
    rows(model)
    assert storages[-1]() is None and not pending


def test_the_evictor_replays_a_waiting_pass_with_the_weights_that_it_read():
    def step(model):
        loss = rows(model)
        if next(late):
            own = [weight.data for weight in model.parameters()]
            for weight in model.parameters():
                weight.data = 0.9 * weight.data
            with torch.no_grad():
                rows(model)
            for weight, data in zip(model.parameters(), own, strict=True):
                weight.data = data
            loss = loss + rows(model)
        return loss

    late = itertools.cycle([False] * 3 + [True])
    assert_trains_alike(lambda: mlp(8, 64), wrapped(MemoryAware("4MB")), step, steps=4)


@pytest.mark.parametrize("odd_one", [1, 3, 5])
def test_the_evictor_replays_a_kept_value_with_the_flags_that_it_had(odd_one):
    def forward(self, x):
        self.calls += 1
        with torch.backends.mkldnn.flags(enabled=self.calls < 4 or self.usual):
            y = self.conv(x)
        return nn.functional.gelu(y).sin()

    def make():
        usual = [at != odd_one for at in range(6)]
        conv = lambda: nn.Conv2d(16, 16, 3, padding=1)  # noqa: E731
        return nn.Sequential(*[Lambda(forward, conv=conv(), calls=0, usual=u) for u in usual])

    def step(model):
        loss = loss_of(model(torch.randn(8, 16, 32, 32)))
        if next(late):
            loss.backward(retain_graph=True)
        return loss

    late = itertools.cycle([False] * 3 + [True])
    assert_trains_alike(make, wrapped(MemoryAware("low")), step, steps=4)
