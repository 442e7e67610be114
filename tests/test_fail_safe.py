"""Kernels that don't repeat, devices that we can't measure, and a PyTorch that has moved on."""

import contextlib
import itertools
import warnings

import pytest
import torch
from fastai.callback.core import Callback, CancelBatchException
from torch import nn

from fastai_ckpt import (
    BudgetError,
    CheckpointError,
    CheckpointModule,
    CheckpointWarning,
    GradientCheckpointCallback,
    MemoryAware,
    Uniform,
    never_replay,
)
from fastai_ckpt.backends.registry import HOST
from fastai_ckpt.cli.main import main
from fastai_ckpt.compat.autograd import in_backward
from fastai_ckpt.compat.dispatch import is_unobserved
from fastai_ckpt.operators.purity import barred
from fastai_ckpt.operators.repeating import RandomState
from tests.helpers import Lambda, assert_identical, loss_of, mlp, run_python, seed, train
from tests.learners import failing_at, image_learner


@pytest.fixture(autouse=True)
def nothing_stays_barred():
    yield
    barred.clear()


@contextlib.contextmanager
def erf_plus(error):
    """Replace the CPU's `erf` with a kernel whose result is off by `error(x)`."""
    with warnings.catch_warnings(action="ignore"):
        library = torch.library.Library("aten", "IMPL")
        library.impl("erf", lambda x: x.tanh() + error(x), "CPU")
    try:
        yield
    finally:
        library._destroy()


def with_erf(block=lambda: nn.Linear(16, 16)):
    layers = [nn.Sequential(block(), Lambda(lambda _, x: x.erf().sin())) for _ in range(6)]
    return nn.Sequential(*layers)


def step(model):
    return loss_of(model(torch.randn(256, 16)))


@pytest.mark.parametrize("strategy", [Uniform(2), MemoryAware(ratio=0.8)], ids=repr)
def test_a_kernel_that_does_not_repeat_is_kept_and_training_is_exact(strategy):
    def run(wrap):
        seed()
        with erf_plus(lambda _: 1e-3 * (is_unobserved() or in_backward())):  # in any other run
            return train(model := wrap(with_erf()), step), model

    with pytest.warns(CheckpointWarning, match="erf doesn't repeat itself on cpu") as warned:
        ours, model = run(lambda model: CheckpointModule(model, strategy=strategy))
    assert_identical(ours, run(lambda model: model)[0])
    assert sum("repeat" in str(each.message) for each in warned) == 1
    assert model.plan.table.dropped_bytes.sum() > 0 and "doesn't repeat" in repr(model.plan)


def test_one_that_differs_only_in_backward_is_refused_before_the_step_with_a_way_round():
    def learner(*cbs):
        body = lambda: with_erf(lambda: nn.Linear(3, 3))  # noqa: E731
        pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return image_learner(*cbs, make=lambda: nn.Sequential(*pool, body(), nn.Linear(3, 3)))

    def fit(learn):
        seed()
        learn.dls.train.rng.seed(0)
        learn.fit(1)
        return list(learn.model.parameters())

    with erf_plus(lambda _: 1e-3 * (torch._C._current_graph_task_id() != -1)):
        learn = learner(GradientCheckpointCallback(Uniform(2)))
        with pytest.raises(CheckpointError, match=r"fastai_ckpt\.never_replay\('erf'\)"):
            fit(learn)
        assert_identical(list(learn.model.parameters()), list(learner().model.parameters()))
        never_replay("erf")
        assert_identical(fit(learn), fit(learner()))


def test_barring_an_operator_replaces_the_plans_that_drop_it():
    model = CheckpointModule(mlp(8), strategy=MemoryAware(ratio=0.8))
    train(model, step)
    before = model.plan
    never_replay("aten::gelu")
    train(model, step)
    assert model.plan is not before and "never_replay('gelu') was called" in repr(model.plan)


@pytest.mark.parametrize("name", ["conv2d", "", 3, torch.relu])
def test_never_replay_refuses_other_names_and_bars_nothing(name):
    with pytest.raises(ValueError, match="Give the name from the error message"):
        never_replay("gelu", name)
    assert not barred


@pytest.mark.parametrize("strategy", [Uniform(2), MemoryAware("50%"), MemoryAware(ratio=0.5)])
def test_a_device_that_we_cannot_measure_trains_with_a_warning_and_no_figures(strategy):
    model = CheckpointModule(mlp().to("meta"), strategy=strategy)
    with pytest.warns(CheckpointWarning, match="can't measure memory or checkpoint on meta"):
        loss_of(model(torch.randn(4, 16, device="meta"))).backward()
    assert model.plan.peak_bytes is None and "can't measure" in repr(model.plan)
    assert model[0][0].weight.grad.shape == (16, 16)


def test_memory_find_and_plan_say_so_too(capsys):
    learn = image_learner()
    learn.dls.device = torch.device("meta")
    with pytest.raises(CheckpointError, match="can't measure memory on meta"):
        learn.memory_find("1GB")
    assert main(["plan", "resnet18", "--device", "meta"]) == 2
    assert "--device cpu" in capsys.readouterr().err


class CpuAutocast(Callback):
    """As `MixedPrecision`, for a CPU."""

    order = 10

    def before_batch(self):
        self.context = torch.autocast("cpu")
        self.context.__enter__()

    def after_loss(self):
        self.context.__exit__(None, None, None)


@pytest.mark.parametrize(
    ("event", "error"),
    itertools.product(["before_batch", "after_pred"], [BudgetError, CancelBatchException]),
)
def test_an_exception_in_a_batch_leaves_autocast_as_it_was(event, error):
    failing = failing_at(event, error, order=20)
    learn = image_learner(GradientCheckpointCallback(enabled=False), CpuAutocast(), failing)
    learn.remove_cb(learn.recorder)
    with contextlib.suppress(BudgetError):
        learn.fit(1)
    torch.autocast_increment_nesting()
    assert torch.autocast_decrement_nesting() == 0 and not torch.is_autocast_enabled("cpu")


def test_without_a_private_name_the_import_works_and_the_first_use_says_why():
    run_python("""
        import fastai.test_utils, pytest, torch, torch._dynamo

        del torch._C._DisableAutocast, torch.utils._python_dispatch.TorchDispatchMode
        import fastai_ckpt as ck

        model, learn = torch.nn.Linear(1, 1), fastai.test_utils.synth_learner()
        uses = [
            lambda: ck.CheckpointModule(model)(torch.ones(1)),
            ck.CheckpointManager(model, ck.Uniform(1)).__enter__,
            lambda: learn.fit(1, cbs=ck.GradientCheckpointCallback()),
            learn.memory_find,
        ]
        for use in uses:
            with pytest.raises(ck.CheckpointError, match="_DisableAutocast.*PyTorch 2.10 to"):
                use()
        learn.fit(1)
    """)


def test_a_generator_whose_clone_loses_its_place_is_not_rewound(monkeypatch):
    class Forgetful(torch.Generator):
        def clone_state(self):
            return torch.Generator().manual_seed(self.initial_seed())

    monkeypatch.setattr(HOST, "untried", True)
    torch.rand(3, generator=(generator := Forgetful()))
    state, expected = RandomState(generator), torch.rand(3, generator=generator)
    state.restore()
    assert torch.equal(torch.rand(3, generator=generator), expected)
    assert torch.equal(torch.rand(3, generator=state.fork()), expected)
