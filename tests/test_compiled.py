"""Models under torch.compile, against the same compiled model without fastai_ckpt."""

import contextlib
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch import config as functorch
from torch._inductor import config as inductor
from torch.utils.checkpoint import checkpoint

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
from fastai_ckpt.module import checkpoint_in_place
from tests.helpers import (
    Lambda,
    assert_identical,
    assert_nothing_left_on,
    assert_trains_alike,
    convnet,
    loss_of,
    seed,
    step_peak,
    train,
)
from tests.learners import assert_same_outcome, image_learner


class Block(nn.Module):
    """It draws random numbers, and writes to its buffers."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.BatchNorm1d(16), nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        return x + self.down(F.dropout(self.up(self.norm(x)).relu(), 0.2))


def blocks(how):
    model = nn.Sequential(nn.Linear(16, 16), *[Block() for _ in range(8)])
    for at in range(1, 9):
        if how == "wrapped":
            model[at] = torch.compile(model[at])
        else:
            model[at].compile()
    return model


def test_compiled_blocks_are_replayed_exactly_and_never_compiled_again():
    torch.compiler.reset()
    x = torch.randn(2000, 16)
    for how in ("in place", "wrapped"):
        plain = step_peak(blocks(how), x)
        for strategy in (Uniform(1), MemoryAware(ratio=0.6)):
            wrap = lambda model: CheckpointModule(model, strategy=strategy)  # noqa: B023, E731
            with torch.compiler.set_stance("fail_on_recompile"):
                assert_trains_alike(lambda: blocks(how), wrap, lambda model: loss_of(model(x)))  # noqa: B023
                assert step_peak(wrap(blocks(how)), x) <= 0.6 * plain
    assert_nothing_left_on()


@pytest.mark.parametrize("first", ["the callback", "the compiler"])
def test_a_learners_blocks_may_be_compiled_before_or_after_the_callback_is_added(first):
    def learner(*cbs):
        learn = image_learner(*cbs if first == "the callback" else (), make=lambda: convnet(3))
        for block in learn.model[1]:
            block.compile(backend="aot_eager")
        learners.append(learn)
        return learn if first == "the callback" else learn.add_cbs(cbs)

    learners, ours = [], lambda: learner(GradientCheckpointCallback(Uniform(1)))
    assert_same_outcome(learner, ours, lambda learn: learn.fit(1))
    assert learners[-1].gradient_checkpoint.plan.table.dropped_bytes.sum() > 0


def whole():
    return nn.Sequential(
        *[nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)) for _ in range(6)]
    )


def test_a_model_compiled_whole_keeps_its_ratio_by_the_compilers_budget():
    x, compiled = torch.randn(4000, 32), torch.compile(whole(), backend="aot_eager")
    with pytest.warns(CheckpointWarning, match="bits are the compiler's"):
        peak = step_peak(model := CheckpointModule(compiled, strategy=MemoryAware(ratio=0.8)), x)
    assert peak <= 0.8 * step_peak(whole(), x) and "activation_memory_budget=0." in repr(model.plan)
    with pytest.raises(BudgetError, match="compile the blocks one by one"):
        CheckpointModule(compiled, strategy=MemoryAware(ratio=0.05))(x)


@pytest.mark.filterwarnings("ignore::fastai_ckpt.RoundingWarning")
def test_a_larger_call_of_a_model_compiled_whole_is_checked_again():
    image = torch.randn(2**23)  # which outweighs the input that grows
    both = Lambda(lambda self, x, image: self.body(x) + image[0], body=whole())
    budget = 2 * step_peak(both, small := torch.randn(500, 32), image) + 3 * image.nbytes
    model = CheckpointModule(torch.compile(both, backend="aot_eager"), MemoryAware(budget))
    model(small, image).sum().backward()
    assert "activation_memory_budget=1 " in repr(model.plan)
    model(torch.randn(16_000, 32), image).sum().backward()
    assert "activation_memory_budget=0" in repr(model.plan)
    for sizes in (500, 10**7), (16_000, 2**23), (500, 10**7):  # only the first is new
        plan = model.plan
        model(torch.randn(sizes[0], 32), torch.randn(sizes[1])).sum().backward()
    assert model.plan is plan


@pytest.mark.filterwarnings("ignore::fastai_ckpt.RoundingWarning")
@pytest.mark.parametrize("draw", ["dropout", "a path", "checkpointed dropout"])
def test_a_model_compiled_whole_draws_no_new_numbers_in_its_backward_pass(draw):
    noise = {
        "dropout": lambda _, x: F.dropout(x, 0.3),
        "a path": lambda _, x: x * (torch.rand(len(x), 1) > 0.3),
        "checkpointed dropout": lambda _, x: checkpoint(F.dropout, x, use_reentrant=False),
    }[draw]

    def trained(wrap):
        seed()
        blocks = [block.insert(2, Lambda(noise)) for block in whole()[:3]]
        model = torch.compile(nn.Sequential(*blocks), backend="aot_eager")
        return train(wrap(model), lambda model: loss_of(model(torch.randn(400, 32))), 2)

    plain = trained(lambda model: model)
    assert_identical(trained(lambda model: CheckpointModule(model, "min")), plain)


UPDATES = {
    "in place": lambda mean, new: mean.lerp_(new, 0.5),
    "swapped": lambda mean, new: setattr(mean, "data", mean + new),
    "outside the graph": torch.compiler.disable(lambda mean, new: mean.data.lerp_(new, 0.5)),
}


def centre(self, x):
    centred = (x - self.mean).tanh().tanh()
    self.update(self.mean, x.detach().mean(0))
    return centred


@pytest.mark.filterwarnings("ignore::fastai_ckpt.RoundingWarning")
@pytest.mark.parametrize("state", ["spectral norm", "batch norm", *UPDATES])
def test_a_model_compiled_whole_may_update_what_it_has_read_and_come_after_a_stem(state):
    def block():
        running = Lambda(centre, update=UPDATES.get(state))
        running.register_buffer("mean", torch.zeros(128))
        inner = {"spectral norm": nn.GELU(), "batch norm": nn.BatchNorm1d(128)}.get(state, running)
        up = nn.Linear(32, 128)
        up = nn.utils.spectral_norm(up) if state == "spectral norm" else up
        return nn.Sequential(up, inner, nn.Linear(128, 32))

    def trained(wrap):
        seed()
        body = torch.compile(nn.Sequential(block(), block()), backend="aot_eager")
        step = lambda model: sum(loss_of(model(torch.randn(400, 4))) for _ in range(2))  # noqa: E731
        return train(wrap(nn.Sequential(nn.Linear(4, 32), body)), step, 2)

    plain = trained(lambda model: model)
    assert_identical(trained(lambda model: CheckpointModule(model, "min")), plain)


def distilling(frozen):
    def forward(self, x):
        with torch.no_grad():
            target = self.teacher(x[:1])
        return self.student(x) - target

    teacher = nn.Sequential(nn.Linear(32, 8000), nn.Linear(8000, 32)).requires_grad_(not frozen)
    return Lambda(forward, student=whole(), teacher=torch.compile(teacher, backend="aot_eager"))


def test_a_large_compiled_teacher_is_not_the_whole_model():
    x = torch.randn(4000, 32)
    plain = step_peak(distilling(frozen=True), x)
    assert step_peak(CheckpointModule(distilling(frozen=True), "low"), x) < 0.5 * plain
    with pytest.warns(CheckpointWarning, match="nothing is saved.*freeze it"):
        CheckpointModule(distilling(frozen=False), "low")(x)
    with pytest.raises(CheckpointError, match="freeze it"):
        CheckpointModule(distilling(frozen=False), "20MB")(x)
    assert_nothing_left_on()


def test_a_learner_compiled_whole_trains_and_its_check_leaves_no_trace():
    def learner(*cbs):
        learn = image_learner(*cbs, make=lambda: convnet(1))
        learn.model.compile(backend="aot_eager")
        return learn

    with pytest.warns(CheckpointWarning, match="activation_memory_budget=1 "):
        assert_same_outcome(
            learner,
            lambda: learner(GradientCheckpointCallback("1GB")),
            lambda learn: learn.fit(1),
            replays=False,
        )


def compile_whole(model):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


def in_place(model):
    checkpoint_in_place(model, Uniform(1))
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: compile_whole(CheckpointModule(model)),
        lambda model: compile_whole(CheckpointModule(model, "low")),
        lambda model: compile_whole(in_place(model)),
        lambda model: CheckpointModule(compile_whole(model)),
    ],
    ids=["around a wrapper", "around an aim", "around a model", "segments of a compiled model"],
)
def test_what_the_compiler_hides_trains_as_it_does_without_us_and_we_say_so_once(wrap):
    torch.compiler.reset()
    results, step = [], lambda model: loss_of(model(torch.randn(8, 16)))
    with pytest.warns(CheckpointWarning, match="nothing is saved.*one by one") as said:
        for each in (compile_whole, wrap):
            seed()
            results.append(train(each(Block()), step))
    assert_identical(*results)
    assert sum(each.category is CheckpointWarning for each in said) == 1


def test_a_limit_inside_the_compiler_is_refused():
    torch.compiler.reset()
    with pytest.raises(CheckpointError, match="one by one"):
        torch.compile(CheckpointModule(Block(), "1GB"), backend="eager")(torch.randn(8, 16))
    model = compile_whole(Block())
    with CheckpointManager(model, "1GB"), pytest.raises(CheckpointError, match="one by one"):
        model(torch.randn(8, 16))


class Jittered(nn.Sequential):
    calls = 0

    @torch.compiler.disable
    def scale(self):
        self.calls += 1
        return torch.tensor(random.random() + np.random.rand() + self.calls)

    def forward(self, x):
        return super().forward(x * self.scale())


def test_the_search_for_a_setting_leaves_pythons_state_alone():
    wrap = lambda model: CheckpointModule(model, strategy=MemoryAware(ratio=0.8))  # noqa: E731
    make = lambda: torch.compile(Jittered(*whole()), backend="aot_eager")  # noqa: E731
    step = lambda model: loss_of(model(torch.randn(2000, 32)))  # noqa: E731
    with pytest.warns(CheckpointWarning, match="activation_memory_budget=0."):
        assert_trains_alike(make, wrap, step, replays=False)


@pytest.mark.parametrize("in_place", [False, True], ids=["torch.compile", "module.compile"])
@pytest.mark.parametrize("profiling", [False, True])
@pytest.mark.sweep
def test_the_search_keeps_the_compilers_settings_and_other_functions(profiling, in_place):
    def backend(graph, inputs):
        seen.append((inductor.fallback_random, functorch.activation_memory_budget))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    seen, graphs, x, model = [], [], torch.randn(4000, 32), Jittered(*whole())
    other = torch.compile(lambda x: x.sin(), backend=lambda graph, _: graphs.append(1) or graph)
    model = (
        model.compile(backend=backend) or model
        if in_place
        else torch.compile(model, backend=backend)
    )
    with inductor.patch(fallback_random=True):
        loss_of(model(other(x))).backward()  # so it has been compiled to keep everything
        model = CheckpointModule(model, strategy=MemoryAware(ratio=0.8))
        with torch.profiler.profile() if profiling else contextlib.nullcontext():
            loss_of(model(x)).backward()
        other(x)
    assert all(fallback for fallback, _ in seen) and seen[0][1] == 1 > seen[-1][1]
    assert len(graphs) == 1
