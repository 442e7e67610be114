"""Operators in chunks: the same bits as in one chunk, in less memory."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fastai_ckpt import (
    BudgetError,
    CheckpointModule,
    GradientCheckpointCallback,
    MemoryAware,
    Uniform,
)
from fastai_ckpt.backends.registry import HOST
from fastai_ckpt.chunking import deferred
from fastai_ckpt.compat.tensors import layout_of
from fastai_ckpt.graph.values import Blank
from fastai_ckpt.measure import chunks as splitting
from fastai_ckpt.measure.kernels import Cost
from fastai_ckpt.planning import limits
from fastai_ckpt.strategies import memory_aware
from tests.helpers import (
    Lambda,
    assert_identical,
    assert_nothing_left_on,
    assert_trains_alike,
    loss_of,
    mlp,
    replaying,
    run_python,
    seed,
    step_peak,
)

pytestmark = pytest.mark.filterwarnings("ignore::fastai_ckpt.CheckpointWarning")
dtypes = st.sampled_from([torch.float32, torch.float32, torch.float64, torch.bfloat16])
threads = st.sampled_from([1, 2])


def planned(**limit):
    return lambda model: CheckpointModule(model, strategy=MemoryAware(**limit))


@contextlib.contextmanager
def all_in_chunks():
    """Plan to keep everything, and cut every kernel that can be, however small."""

    def cut_all(costs, exact, progress):
        return limits.Simulation(limits.in_chunks(costs, exact, progress, thorough=True))

    def use_all(plan):
        backward = plan.costs.time_steps[plan.costs.forward_end :]
        chosen.update({m.node: m.chunked.substitute for m in backward if m.chunked})
        return chosen

    chosen = {}
    with pytest.MonkeyPatch.context() as patch:
        for module, name in (
            (deferred, "LEAST_BYTES"),
            (limits, "LEAST_BYTES"),
            (limits, "_NEAR_PEAK"),
            (limits, "_FAR"),
        ):
            patch.setattr(module, name, 0)
        patch.setitem(memory_aware.AIMS, "min", cut_all)
        patch.setattr(memory_aware, "backward_chunks_for", use_all)
        yield chosen


@settings(max_examples=40)
@given(
    st.integers(1, 9),
    st.sampled_from([4, 24, 40]),
    st.sampled_from([1, 3]),
    st.sampled_from([1, 2]),
    st.sampled_from([1, 1, 4]),
    st.sampled_from([nn.Conv2d, nn.Conv2d, nn.ConvTranspose2d]),
    st.sampled_from([nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid]),
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
    dtypes,
    threads,
)
def test_convolutions_and_activations_are_identical(
    bs, width, kernel, stride, groups, kind, activation, layout, dtype, count
):
    def make():
        middle = kind(36, width, kernel, stride, groups=groups, bias=bs % 2)
        layers = nn.Conv2d(3, 36, 1), activation(), middle, activation(), nn.Conv2d(width, 2, 1)
        return nn.Sequential(*layers).to(dtype, memory_format=layout)

    def step(model):
        return loss_of(model(torch.randn(bs, 3, 13, 11).to(dtype, memory_format=layout)))

    torch.set_num_threads(count)
    with all_in_chunks() as chosen:
        assert_trains_alike(make, planned(budget="min"), step, steps=2, replays=False)
    assert chosen
    assert_nothing_left_on()


@pytest.mark.parametrize("holder", ["a hook", "a second backward pass"])
def test_what_is_still_wanted_is_not_written_over(holder):
    def outcome(wrap):
        seed()
        held, model = [], nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64))
        for layer in model if holder == "a hook" else ():
            layer.register_forward_hook(lambda _, __, y: held.append(y.detach()))
        model = wrap(Lambda(lambda m, x: F.cross_entropy(m.net(x), torch.arange(64)), net=model))
        for _ in range(2):
            loss = model(torch.randn(64, 8))
            if holder != "a hook":
                loss.backward(retain_graph=True)
            loss.backward()
        return held + [weight.grad for weight in model.parameters()]

    with all_in_chunks():
        assert_identical(outcome(planned(budget="min")), outcome(lambda model: model))


@pytest.mark.parametrize("vmap", ["is_grads_batched", "torch.vmap"])
@pytest.mark.parametrize("cut", [True, False])
def test_a_batch_of_gradients_is_identical(cut, vmap):
    def gradients(wrap):
        seed()
        layers = nn.Linear(8, 64), nn.GELU(), nn.Dropout(), nn.Tanh(), nn.Linear(64, 64)
        loss = lambda m, x: F.cross_entropy(m.net(x), torch.arange(64))  # noqa: E731
        model = wrap(Lambda(loss, net=nn.Sequential(*layers)))
        of = partial(torch.autograd.grad, model(torch.randn(64, 8)), list(model.parameters()))
        scales = torch.tensor([1.0, -2.0, 3.0])
        return torch.vmap(of)(scales) if vmap == "torch.vmap" else of(scales, is_grads_batched=True)

    with all_in_chunks() if cut else replaying():
        ours = gradients(planned(budget="min") if cut else CheckpointModule)
    assert_identical(ours, gradients(lambda model: model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_in_half_precision_a_trial_proves_nothing(dtype, monkeypatch):
    def lucky(gradients, count, bench):
        trial = attempt(gradients, count, bench)
        results = [each and (each[0], 0) for each in trial.results]
        return trial._replace(results=results, cost=Cost(0, 10**6 // count))

    attempt, shapes = splitting._try, ((8, 32, 30, 30), (8, 32, 32, 32), (32, 32, 3, 3))
    monkeypatch.setattr(splitting, "_try", lucky)
    blanks = [Blank(layout_of(torch.empty(shape, dtype=dtype)), HOST.device) for shape in shapes]
    splitter = splitting.ConvolutionTrial(
        [*blanks, [32], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True] * 3]
    )
    assert splitter(exact=False).substitute.channels > 1
    assert (splitter(exact=True).substitute.channels > 1) == (dtype is torch.float32)


def wide():
    def forward(module, x):
        return (module.conv(module.stem(x))).mean((2, 3))

    return Lambda(forward, stem=nn.Conv2d(3, 64, 1), conv=nn.Conv2d(64, 64, 1, 2))


def test_chunks_that_round_differently_need_exact_false_and_the_error_says_so(monkeypatch):
    def differing(gradients, count, bench):
        trial = attempt(gradients, count, bench)
        return trial._replace(results=[each and (each[0], count) for each in trial.results])

    attempt, x = splitting._try, torch.randn(8, 3, 48, 48)
    monkeypatch.setattr(splitting, "_try", differing)
    whole, strict, loose = (
        step_peak(wrap(wide()), x)
        for wrap in (lambda model: model, planned(budget="min"), planned(budget="min", exact=False))
    )
    assert loose < 0.9 * strict
    with pytest.raises(BudgetError, match="With exact=False"):
        planned(ratio=(loose + strict) / 2 / whole)(wide())(x)


def test_min_needs_the_least_and_low_less_than_a_checkpoint_at_each_block():
    x, wraps = torch.randn(2000, 64), [planned(budget=" Min"), planned(budget="low")]
    wraps.append(lambda model: CheckpointModule(model, strategy=Uniform(1)))
    least, low, by_block = (step_peak(wrap(mlp(12, 64)), x) for wrap in wraps)
    assert least <= low < 0.92 * by_block
    assert_trains_alike(
        mlp, planned(budget="low"), lambda model: loss_of(model(torch.randn(9, 16)))
    )


@pytest.mark.parametrize("given", ["6GB", 6e9, "80%", "min"])
def test_a_budget_may_come_first(given):
    assert GradientCheckpointCallback(given).strategy == MemoryAware(given)
    with pytest.raises(ValueError, match="only one"):
        GradientCheckpointCallback(given, ratio=0.5)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_batch_norm_and_forward_convolutions_are_cut_below_the_old_floor(layout):
    def make():
        layers = [
            (nn.Conv2d(n, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(True)) for n in (3, 64)
        ]
        return nn.Sequential(*layers[0], *layers[1], nn.MaxPool2d(2)).to(memory_format=layout)

    x = torch.randn(16, 3, 32, 32).contiguous(memory_format=layout)
    assert_trains_alike(make, planned(budget="min"), lambda model: loss_of(model(x)))
    assert step_peak(planned(budget="min")(make()), x) < 0.6 * step_peak(make(), x)


def test_a_kernel_is_tried_with_as_many_threads_as_training_gives_it(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    run_python("""
        import torch
        from fastai_ckpt.backends.registry import HOST
        from fastai_ckpt.measure.kernels import on_bench
        from fastai_ckpt.planning.progress import Progress

        def weight_gradient(bench=None):
            return torch.nn.grad.conv2d_weight(x, (16, 16, 3, 3), gradient, padding=1)

        torch.set_num_threads(1)
        x, gradient = torch.randn(2, 8, 16, 32, 32)
        assert torch.equal(on_bench(HOST, weight_gradient, Progress()), weight_gradient())
    """)
