"""Each kind of fault that checkpointing tends to cause, compared with plain training."""

import contextlib
import copy
import functools
import gc
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.optimizer import SGD
from fastai.torch_core import TensorImage
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

from fastai_ckpt import CheckpointError, CheckpointModule, CheckpointWarning, MemoryAware, Uniform
from fastai_ckpt.graph.recorder import Recorder
from fastai_ckpt.strategies.memory_aware import BestEffort
from tests.helpers import (
    Lambda,
    assert_identical,
    assert_nothing_left_on,
    assert_trains_alike,
    is_recording,
    loss_of,
    replaying,
    seed,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore::fastai_ckpt.CheckpointWarning")
W = 16
WRAPS = {
    "one segment": CheckpointModule,
    "searched": functools.partial(CheckpointModule, strategy=BestEffort()),
}
both_ways = pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)


def net(*middle):
    return nn.Sequential(nn.Linear(W, W), *middle, nn.Tanh(), nn.Linear(W, W), nn.SiLU())


def between(function, **attributes):
    """`function(self, x)` between two nets."""
    return lambda: nn.Sequential(net(), Lambda(function, **copy.deepcopy(attributes)), net())


def batch():
    return torch.randn(256, W, requires_grad=True) * 1


def plain_step(model):
    return loss_of(model(batch()))


def moving_average(self, x):
    y = (x - self.norm.running_mean).sin()
    self.norm.running_mean.data.lerp_(x.detach().mean(0), 0.5)
    return y


def counting(self, x):
    self.calls += 1
    return (x * self.calls).sin()


def write_through_data_after_save(_, x):
    y = x.tanh()
    y.data.clamp_(-0.1, 0.1)
    return y * 2


def weight_written_after_use(self, x):
    y = self.linear(x).sin()
    self.linear.bias.data.add_(0.1)
    return y * self.linear(x.detach()).detach().cos()


def weight_swapped_after_use(self, x):
    y = self.linear(x).sin()
    self.linear.bias.data = self.linear.bias.data + 0.1
    self.linear.weight.data = self.linear.weight.data.t()
    return y


def standardize_weight(self, x):
    with torch.no_grad():
        rows = self.linear.weight.view(W, -1)
        rows.sub_(rows.mean(1, keepdim=True))
        rows.div_(rows.norm(dim=1, keepdim=True))
    return self.linear(x)


def weight_reshaped_after_use(self, x):
    return self.linear(x).sin() + self.linear.bias.detach().unsqueeze_(0)


def slope_of_abs(_, x):
    (slope,) = torch.autograd.grad((x.abs() * x).sum(), x, create_graph=True)
    return x * slope


def assemble(_, x):
    y = x.new_zeros(x.shape)
    y[:, ::2] = x[:, :8].sin()
    y[:, 1::2] += x[:, 8:]
    return y.t().relu_().t().cos()


def without_mkldnn(self, x):
    with torch.backends.mkldnn.flags(enabled=False):
        return F.gelu(self.conv(x.view(4, 4, 16, W))).view(-1, W)


def frozen_teacher(self, x):
    with torch.no_grad():
        target = self.teacher.eval()(x.view(16, 16, W)).view(-1, W)
    return (x * target).sin()


def in_inference_mode(_, x):
    with torch.inference_mode():
        scale = F.linear(x, x[:W]).sigmoid()
    return (x + scale).sin()


class NumpyTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.zeros_like(x)
        np.tanh(x.detach().numpy(), out=y.numpy())
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0] ** 2)


def gradient_inside(function):
    def forward(_, x):
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return x * slope.tanh()

    return between(forward)


def smoothed(rows):
    targets = torch.randint(W, (len(rows),)).index_fill(0, torch.randperm(len(rows))[:7], -100)
    return F.cross_entropy(rows, targets, torch.rand(W), label_smoothing=0.1)


MODELS = {
    "batch norm": lambda: net(nn.BatchNorm1d(W), nn.BatchNorm1d(W, affine=False)),
    "spectral norm": lambda: net(nn.utils.spectral_norm(nn.Linear(W, W))),
    "buffer moved through data": between(moving_average, norm=nn.BatchNorm1d(W)),
    "python counter": between(counting, calls=0),
    "lazy layer": lambda: net(nn.LazyLinear(W), nn.Dropout()),
    "dropouts": lambda: net(nn.Dropout(), nn.RReLU(), nn.AlphaDropout(), nn.Dropout(inplace=True)),
    "own generator": between(
        lambda self, x: x * torch.rand(x.shape, generator=self.rng), rng=torch.Generator()
    ),
    "python random": between(lambda _, x: random.choice([torch.sin, torch.cos, F.relu])(x)),
    "numpy random": between(lambda _, x: (x * torch.from_numpy(np.random.rand(W) < 0.5)).sin()),
    "in place on the input": lambda: nn.Sequential(nn.LeakyReLU(inplace=True), net(net(), net())),
    "write through data after a save": between(write_through_data_after_save),
    "weight written after use": between(weight_written_after_use, linear=nn.Linear(W, W)),
    "weight swapped after use": between(weight_swapped_after_use, linear=nn.Linear(W, W)),
    "weight written through a view": between(standardize_weight, linear=nn.Linear(W, W)),
    "weight reshaped after use": between(weight_reshaped_after_use, linear=nn.Linear(W, W)),
    "zero gradients": between(slope_of_abs),
    "slices written in place": between(assemble),
    "lstm": between(lambda self, x: self.rnn(x.view(8, 32, W))[0].view(-1, W), rnn=nn.LSTM(W, W)),
    "foreign kernel": between(lambda _, x: NumpyTanh.apply(x)),
    "sparse": between(lambda _, x: torch.sparse.mm(torch.eye(256).to_sparse(), x)),
    "conjugate": between(lambda _, x: (torch.complex(x, x.sin()).conj() ** 2).imag.cos()),
    "long chain": between(lambda _, x: functools.reduce(lambda y, _: y + 0.01, range(1500), x)),
    "diamonds": between(
        lambda _, x: functools.reduce(lambda y, _: (y + y.flip(1)) / 2, range(50), x)
    ),
    "broadcast matmul": between(
        lambda _, x: (torch.randn(1, 1, 128) @ x.view(2, 128, W)).repeat(1, 128, 1).view(-1, W)
    ),
    "singular values": between(lambda _, x: x * torch.linalg.svdvals(x.detach())),
    "smoothed loss with class weights": between(
        lambda _, x: sum(x * smoothed(rows) for rows in x.split(24))
    ),
    "prod": between(lambda _, x: x * (x + 1).prod(1, keepdim=True)),
    "backend flags": between(without_mkldnn, conv=nn.Conv2d(4, 4, 3, padding=1)),
    "attention fast path": between(
        frozen_teacher, teacher=nn.TransformerEncoderLayer(W, 2, 32, batch_first=True)
    ),
    "inference mode": between(in_inference_mode),
    "vmap": between(lambda _, x: torch.vmap(lambda row: row.sin() * row.sum())(x)),
    "gradient inside": gradient_inside(torch.sin),
    "gradient of prod inside": gradient_inside(lambda x: (x + 1).prod(1)),
    "gradient of cumprod inside": gradient_inside(lambda x: (x + 1).cumprod(1)),
    "gradient of det inside": gradient_inside(lambda x: (x.view(-1, 4, 4) + torch.eye(4)).det()),
    "gradient of masked_fill inside": gradient_inside(lambda x: x.masked_fill(x > 0, x.mean())),
    "discarded branch": between(lambda _, x: (x.exp().sin().sum(), x.cos())[1]),
    "torchscript": lambda: nn.Sequential(net(), torch.jit.script(nn.Linear(W, W))),
    "compiled function": between(
        lambda _, x: torch.compile(lambda y: (y * 2).sin(), backend="aot_eager")(x)
    ),
    **{
        f"torch checkpoint, reentrant={reentrant}": between(
            lambda self, x, how=reentrant: checkpoint(self.inner, x, use_reentrant=how),
            inner=net(nn.BatchNorm1d(W), nn.Dropout()),
        )
        for reentrant in (False, True)
    },
}


@both_ways
@pytest.mark.parametrize("name", MODELS)
def test_model(name, wrap):
    assert_trains_alike(MODELS[name], wrap, plain_step)


NOTICE_A_MODE = ("matmul", "singular values", "smoothed", "prod", "inside", "inference mode")


@pytest.mark.parametrize("name", [name for name in MODELS if any(w in name for w in NOTICE_A_MODE)])
def test_model_where_a_dispatch_mode_records(name, monkeypatch):
    monkeypatch.setattr(Recorder, "by_mode", property(lambda _: True, lambda *_: None))
    assert_trains_alike(MODELS[name], CheckpointModule, plain_step)


def gradient_penalty(model):
    output = model(x := batch())
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return loss_of(output) + loss_of(slope)


def two_backward_passes(model):
    output = model(batch())
    output.sum().backward(retain_graph=True)
    return loss_of(output)


def mode_flipped(model):
    loss = plain_step(model.train())
    model.eval()
    return loss


def substitute_weights(model):
    weights = {name: weight / 2 for name, weight in model.named_parameters()}
    return loss_of(torch.func.functional_call(model, weights, (batch(),)))


def inside(context):
    def step(model):
        with context():
            return loss_of(model(model(batch()).float()))

    return step


def output_written_through_data(model):
    output = model(batch())
    output.data.clamp_(-0.1, 0.1)
    return loss_of(output)


def tensor_subclass(model):
    image = batch().as_subclass(TensorImage)
    image.source = 7
    output = model(image)
    assert type(output) is TensorImage and output.source == 7
    return loss_of(output).as_subclass(torch.Tensor)


class Softer(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.sigmoid if func is torch.tanh else func)(*args, **(kwargs or {}))


STEPS = {
    "gradient penalty": gradient_penalty,
    "two backward passes": two_backward_passes,
    "mode flipped": mode_flipped,
    "substitute weights": substitute_weights,
    "called twice": inside(contextlib.nullcontext),
    "autocast": inside(lambda: torch.autocast("cpu", torch.bfloat16)),
    "parametrization cache": inside(parametrize.cached),
    "offloading": inside(torch.autograd.graph.save_on_cpu),
    "torch function mode": inside(Softer),
    "output written through data": output_written_through_data,
    "tensor subclass": tensor_subclass,
    "frozen input": lambda model: loss_of(model(torch.randn(256, W))),
}


@both_ways
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.filterwarnings("error:The .grad attribute")  # substitute weights are not leaves
def test_loop(name, wrap):
    def make():
        normed = parametrizations.spectral_norm(nn.Linear(W, W))
        return nn.Sequential(net(nn.BatchNorm1d(W), nn.Dropout(0.2)), net(normed), nn.Tanh())

    assert_trains_alike(make, wrap, STEPS[name])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_go_on_checkpointing(duplicate):
    original = CheckpointModule(net(nn.Dropout()))
    plain_step(original).backward()
    twin = duplicate(original)
    plain_step(twin).backward()
    assert twin.plan.table.dropped_bytes.sum() > 0
    assert_trains_alike(net, lambda model: duplicate(CheckpointModule(model)), plain_step)


def test_nesting_checkpoints_once():
    inner = CheckpointModule(net(nn.BatchNorm1d(W)))
    outer = CheckpointModule(net(inner))
    with replaying():
        plain_step(outer).backward()
    assert inner.plan is None and outer.plan is not None


@both_ways
def test_hooks_and_custom_operators_run_once_and_auxiliary_losses_count(wrap):
    def run(wrap):
        seed()
        calls, penalties, model = [], [], net(Lambda(lambda _, x: x * counted(x.detach())), net())
        model[0].register_forward_hook(
            lambda _, __, output: penalties.append(loss_of(output.sin()))
        )
        model[2].register_full_backward_hook(lambda *_: calls.append("module"))
        model[0].weight.register_hook(lambda _: calls.append("weight"))
        CALLS.clear()
        seen = train(wrap(model), lambda model: plain_step(model) + penalties.pop())
        return seen, (calls, len(CALLS))

    with replaying():
        (ours, our_counts), (plain, plain_counts) = run(wrap), run(lambda model: model)
    assert_identical(ours, plain)
    assert our_counts == plain_counts


CALLS = []


@torch.library.custom_op("fastai_ckpt_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(1)
    return x * len(CALLS)


def test_any_signature():
    def forward(self, features, *, model, forward, debug=True):
        return {"y": self.net(torch.cat(features) + model * forward), "debug": debug}

    def step(module):
        return loss_of(module([batch(), batch()], model=torch.ones(W), forward=2, debug=None)["y"])

    assert_trains_alike(lambda: Lambda(forward, net=net()), CheckpointModule, step)


def test_activations_are_dropped_in_training_and_nothing_is_recorded_otherwise():
    model, storages, modes = net(), [], []
    model[1].register_forward_hook(
        lambda _, __, y: storages.append(weakref.ref(y.untyped_storage()))
    )
    model[1].register_forward_hook(lambda *_: modes.append(is_recording()))
    wrapped = CheckpointModule(model)
    outputs = [wrapped(batch()), wrapped.eval()(batch())]
    assert [storage() is None for storage in storages] == [True, False]
    outputs.clear()
    with torch.no_grad():
        wrapped.train()(batch())
    assert modes == [1, 0, 0]


@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize(
    "make_optimizer",
    [functools.partial(SGD, lr=0.1), functools.partial(torch.optim.Adam, fused=True)],
)
def test_stepping_before_backward_is_refused(make_optimizer, steps_before):
    model = CheckpointModule(net())
    optimizer = make_optimizer(list(model.parameters()))
    step = optimizer.step  # as a loop may look it up, once
    for _ in range(steps_before + 1):
        plain_step(model).backward()
        step()
    loss = plain_step(model)
    step()
    with pytest.raises(CheckpointError, match=r"stepped by an optimizer|inplace"):
        loss.backward()


def test_stepping_another_model_is_fine():
    generator, critic = CheckpointModule(net()), net()
    fake = generator(batch())
    loss_of(critic(fake.detach())).backward()
    torch.optim.SGD(critic.parameters(), 0.1).step()
    with replaying():
        loss_of(critic(fake)).backward()
    assert generator.module[0].weight.grad is not None


@both_ways
@pytest.mark.parametrize("save_first", [False, True])
def test_a_write_through_numpy_is_followed(save_first, wrap):
    def forward(_, x):
        y = x.tanh() if save_first else x * 2
        np.clip(y.detach().numpy(), -0.1, 0.1, out=y.detach().numpy())
        return (y + 1).sin()

    assert_trains_alike(between(forward), wrap, plain_step)


@both_ways
@pytest.mark.parametrize("when", ["in the pass", "after it"])
@pytest.mark.parametrize("make", [torch.Tensor.tanh, lambda x: (x * 2).t()], ids=["tanh", "a view"])
def test_a_saved_tensor_may_be_given_other_memory_on_a_later_step(make, when, wrap):
    def swap():
        y = held.pop()
        y.data = torch.ones_like(y) if len(steps) % 3 == 0 else y.data

    def forward(_, x):
        held.append(y := make(x))
        steps.append(1)
        z = y.sin().view_as(y).reshape_as(x)
        if when == "in the pass":
            swap()
        return z

    def step(model):
        loss = plain_step(model)
        if when == "after it":
            swap()
        return loss

    held, steps = [], []
    assert_trains_alike(between(forward), wrap, step)


def test_an_input_may_be_added_to_before_the_backward_pass():
    def step(model):
        x = batch()
        x += model(x)
        return loss_of(x)

    assert_trains_alike(lambda: nn.Sequential(nn.Tanh(), net()), CheckpointModule, step)


@pytest.mark.parametrize("wrap", [lambda model: model, CheckpointModule])
def test_overwritten_save_fails_as_in_plain_training(wrap):
    model = wrap(net(nn.Sigmoid(), nn.Dropout(inplace=True)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        plain_step(model).backward()


CHANGES = {
    "directly": lambda saved, _: saved().mul_(2),
    "in a list": lambda saved, _: torch._foreach_mul_([saved()], 2),
    "only the shape": lambda saved, _: saved().unsqueeze_(0),
    "through a twin": lambda saved, _: saved().detach().mul_(2),
    "as another dtype": lambda saved, _: saved().view(torch.int32).zero_(),
    "after the pass": lambda saved, held: held.append(saved().detach()),
}


@pytest.mark.parametrize("wrap", [lambda model: model, *WRAPS.values()], ids=["plain", *WRAPS])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_save_that_is_first_overwritten_in_a_later_step_fails_too(wrap, change):
    faults, held = [], []

    def forward(_, x):
        results = []

        def make_saved():
            saved = x.tanh()
            results.append(saved + 1)
            return saved

        faults[0](make_saved, held) if faults else make_saved()
        return results[0]

    model = wrap(between(forward)())
    with replaying(isinstance(model, CheckpointModule)):
        train(model, plain_step)
    faults.append(change)
    loss = plain_step(model)
    for tensor in held:
        tensor.mul_(2)
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation|changed in place"):
        loss.backward()


@both_ways
def test_changed_bias_is_refused_and_its_block_named(wrap):
    model = wrap(nn.Sequential(*[net() for _ in range(8)]))
    train(model, plain_step)
    loss = plain_step(model)
    with torch.no_grad():
        for block in model[1:]:
            for bias in (block[0].bias, block[2].bias):
                torch.add(bias, 1, out=bias)  # unlike an in-place operator, this is not heard of
    with pytest.raises(CheckpointError, match=r"used in '[1-7]', was changed in place"):
        loss.backward()


def test_failed_batch_is_freed_without_the_collector():
    def fail(_, x):
        raise MemoryError

    model, x = CheckpointModule(between(fail)(), strategy=MemoryAware(ratio=0.5)), batch()
    alive = weakref.ref(x.untyped_storage())
    gc.disable()
    try:
        with contextlib.suppress(MemoryError):
            model(x)
        del x
        assert alive() is None and not gc.isenabled()
    finally:
        gc.enable()
    assert_nothing_left_on()


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, scale):
        ctx.save_for_backward(scale)
        return weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


def test_a_discarded_pass_holds_no_weight():
    def forward(self, x):
        return x @ ScaleGradient.apply(self.linear.weight, x.detach().mean())

    model = CheckpointModule(between(forward, linear=nn.Linear(W, W))())
    alive = weakref.ref(model[1].linear.weight.untyped_storage())
    plain_step(model)
    del model
    gc.collect()
    assert alive() is None


def test_other_saved_tensor_hooks_get_a_warning():
    with pytest.warns(CheckpointWarning, match="save_on_cpu"), torch.autograd.graph.save_on_cpu():
        plain_step(CheckpointModule(net()))


@pytest.mark.parametrize("view", [torch.t, lambda x: x.view(4, 4, 16)], ids=["t", "view"])
def test_a_value_that_a_later_block_keeps_through_a_view_is_replayed_from_as_it_was(view):
    def first(self, x):
        hidden = self.layer(x)
        return hidden, hidden.sin() * self.layer.weight

    def forward(self, x):
        hidden, product = self.blocks[0](x)
        return self.blocks[1](view(hidden))[0].sum() + product

    def make():
        blocks = [Lambda(first, layer=nn.Linear(16, 16)), Lambda(lambda s, x: [s.layer(x)])]
        blocks[1].layer = nn.Linear(16, 16)
        return Lambda(forward, blocks=nn.ModuleList(blocks))

    wrap = lambda model: CheckpointModule(model, Uniform(1))  # noqa: E731
    assert_trains_alike(make, wrap, lambda model: loss_of(model(torch.randn(16, 16))))
