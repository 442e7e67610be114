"""Ordinary programs that reach the corners of the dispatcher and of autograd."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

from fastai_ckpt import CheckpointModule, CheckpointWarning, MemoryAware, Uniform
from fastai_ckpt.graph.backward import hooks_write
from fastai_ckpt.graph.checksums import checksum, differ
from fastai_ckpt.graph.recorder import Recorder
from tests.helpers import Lambda, assert_identical, assert_trains_alike, loss_of, mlp, seed

pytestmark = pytest.mark.filterwarnings("ignore::fastai_ckpt.CheckpointWarning")
each_strategy = pytest.mark.parametrize("strategy", [Uniform(2), MemoryAware("min")], ids=repr)
ROWS, W, LATE = 256, 32, 4


class Middle(nn.Module):
    """Runs `work(self, hidden)` between two layers."""

    def __init__(self, work):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(W, W), nn.Linear(W, W), nn.BatchNorm1d(W)
        self.register_buffer("bank", torch.randn(ROWS, W))
        self.work, self.calls = work, 0

    def forward(self, x):
        self.calls += 1
        return self.down(self.work(self, self.up(x)).sin())


def assert_alike(work, strategy, between=lambda block: None, **options):
    def step(model):
        loss = loss_of(model(torch.randn(ROWS, W)))
        between(getattr(model, "module", model)[1])
        return loss

    make = lambda: nn.Sequential(*[Middle(work) for _ in range(4)])  # noqa: E731
    wrap = partial(CheckpointModule, strategy=strategy)
    assert_trains_alike(make, wrap, step, steps=LATE + 2, **options)


def targets_under_autocast(_, hidden):
    with torch.inference_mode(), torch.autocast("cpu"):
        target = torch.einsum("ij,kj->ik", hidden, hidden[:W])
    return hidden + target.clone()


def statistics_on_the_side(block, hidden):
    before = (hidden - block.norm.running_mean).tanh()
    with torch.inference_mode():
        block.norm(hidden)
    return before + (hidden - block.norm.running_mean).tanh()


@each_strategy
@pytest.mark.parametrize("by_mode", [False, True])
@pytest.mark.parametrize("work", [targets_under_autocast, statistics_on_the_side])
def test_inference_mode_inside_a_pass(work, by_mode, strategy, monkeypatch):
    monkeypatch.setattr(Recorder, "by_mode", property(lambda _: by_mode, lambda *_: None))
    assert_alike(work, strategy)


class Marked(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class Fused(torch.autograd.Function):
    """Reads the attributes and the class of what it saved, and fills in a gradient itself."""

    @staticmethod
    def forward(ctx, hidden, weight):
        output = hidden + weight
        ctx.save_for_backward(hidden, None, weight, output)
        return output

    @staticmethod
    def backward(ctx, gradient):
        hidden, _, weight, output = ctx.saved_tensors
        assert type(hidden) is Marked and not hasattr(output, "scale")
        if weight.requires_grad:
            weight.grad = gradient.sum(0) * weight.scale
        return gradient * hidden.scale * weight.scale, None


@each_strategy
@pytest.mark.parametrize("frozen", [False, True])
def test_a_custom_function_gets_back_what_it_saved(frozen, strategy):
    def work(block, hidden):
        hidden, weight = hidden.as_subclass(Marked), block.norm.bias.requires_grad_(not frozen)
        hidden.scale, weight.scale = 0.5, 0.1
        (output := Fused.apply(hidden, weight)).scale = 2
        return output

    assert_alike(work, strategy)


@each_strategy
@pytest.mark.parametrize("by_data", [False, True])
def test_a_hook_on_a_gradient_updates_a_buffer(by_data, strategy):
    def update(bank, _):
        (bank.data if by_data else bank)[3, 5].add_(1)

    def work(block, hidden):
        output = (hidden + block.bank).tanh()
        if block.calls > LATE:
            output.register_hook(partial(update, block.bank))
        return output

    hooks_write.clear()  # once it is set, every backward pass is watched in full
    assert_alike(work, strategy)


class UpdatesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, update):
        ctx.update = update
        ctx.save_for_backward(torch.ones(1))
        return hidden * 2

    @staticmethod
    def backward(ctx, gradient):
        ctx.update(ctx.saved_tensors[0])
        return gradient * 2, None


def test_a_custom_backward_pass_begins_to_update_a_buffer():
    def work(block, hidden):
        update = (lambda _: block.bank.data.add_(1)) if block.calls > LATE else id
        return UpdatesInBackward.apply((hidden + block.bank).tanh(), update)

    hooks_write.clear()
    assert_alike(work, MemoryAware("min"))
    assert hooks_write.is_set()


def held(block, hidden):
    block.output = (hidden + block.bank).tanh()
    return block.output


@each_strategy
@pytest.mark.parametrize(
    "write",
    [
        lambda block: block.output.data[3].zero_(),
        lambda block: block.bank.set_(torch.randn(ROWS, W)),
        lambda block: block.bank.t_().t_(),
    ],
    ids=["a saved activation", "set_", "t_"],
)
def test_a_write_between_the_passes(write, strategy):
    assert_alike(held, strategy, between=write)


NUMBERS = itertools.count()


@each_strategy
def test_an_operator_that_is_defined_late_and_writes(strategy):
    def double(x: torch.Tensor) -> None:
        x.numpy()[:] *= 2

    def work(block, hidden):
        getattr(block, "write", id)(other := hidden.detach() + 1)
        return hidden * other

    def define(block):
        if block.calls == LATE:
            name = f"tests::double_{next(NUMBERS)}"
            block.write = torch.library.custom_op(name, double, mutates_args=("x",))

    assert_alike(work, strategy, between=define)


def test_saved_tensors_that_may_change_are_left_to_pytorch():
    def gradient(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(*[Middle(lambda _, x: x.tanh().add_(1)) for _ in range(2)])
        with torch.autograd.graph.allow_mutation_on_saved_tensors():
            loss_of(wrap(model)(torch.randn(ROWS, W))).backward()
        return model[0].up.weight.grad

    with pytest.warns(CheckpointWarning, match="allow_mutation_on_saved_tensors"):
        assert torch.equal(gradient(CheckpointModule), gradient(lambda model: model))


def test_the_checks_of_tiny_activations_take_less_than_those_do():
    def make():
        return nn.Sequential(*[nn.Sequential(nn.Linear(16, 16), nn.ReLU()) for _ in range(100)])

    wrap = partial(CheckpointModule, ratio=0.5)
    assert_trains_alike(make, wrap, lambda model: loss_of(model(torch.randn(2, 16))))


@pytest.mark.parametrize("width", [2, 16, 2048])
def test_a_checksum_sees_two_samples_swap(width):
    batch = torch.randn(4, width, generator=torch.Generator().manual_seed(0))
    assert differ(*(checksum(each.untyped_storage()) for each in (batch, batch[[1, 0, 2, 3]])))


def test_a_higher_order_operator_under_inference_mode_where_a_mode_intercepts(monkeypatch):
    def work(_, hidden):
        with torch.inference_mode():
            target = torch.ops.higher_order.cond(
                torch.tensor(True), torch.sin, torch.cos, (hidden,)
            )
        return hidden + target.clone()

    monkeypatch.setattr(Recorder, "by_mode", property(lambda _: True, lambda *_: None))
    assert_alike(work, Uniform(2))


def test_weights_may_be_expanded_for_gradients_by_sample():
    def gradients(wrap):
        seed()
        model, x = mlp(), torch.randn(8, 16)
        loss_of(call_for_per_sample_grads(wrap(model))(x)).backward()
        return [weight.grad_sample for weight in model.parameters()]

    assert_identical(
        gradients(lambda model: CheckpointModule(model, "low")), gradients(lambda m: m)
    )


def test_a_normal_draw_may_leave_out_its_deviation():
    def make():
        return nn.Sequential(mlp(), Lambda(lambda _, x: x * torch.normal(x.detach())), mlp())

    x = torch.randn(8, 16)
    assert_trains_alike(make, lambda model: CheckpointModule(model, 2), lambda m: loss_of(m(x)))
