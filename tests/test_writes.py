"""Writes by every route, at any step: identical to plain training, or refused before the step."""

import ctypes
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.torch_core import TensorImage
from torch import nn

from benchmarks.measure import peak_bytes
from fastai_ckpt import CheckpointError, CheckpointModule, MemoryAware, Uniform, allow_replay
from fastai_ckpt.backends.registry import HOST
from tests.helpers import (
    Lambda,
    assert_identical,
    assert_nothing_left_on,
    assert_trains_alike,
    loss_of,
    mlp,
    replaying,
    seed,
    snapshot,
    step_peak,
)
from tests.test_chunks import all_in_chunks

pytestmark = pytest.mark.filterwarnings("ignore::fastai_ckpt.CheckpointWarning")
W, DEPTH, STEPS = 32, 5, 5
STRATEGIES = [Uniform(2), MemoryAware("low"), MemoryAware("min")]
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)


def by_pointer(tensor):
    """The memory of a float32 tensor, reached as a Triton kernel reaches it."""
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))


def by_storage(tensor):
    return torch.empty(0).set_(tensor.untyped_storage())


ROUTES = {
    "in place": lambda t: t.detach().view(-1),
    "data": lambda t: t.data.view(-1),
    "numpy": lambda t: t.detach().numpy().reshape(-1),
    "dlpack": lambda t: torch.from_dlpack(t.detach()).view(-1),
    "storage": by_storage,
    "pointer": by_pointer,
}
PLACES = [
    "weight",
    "bias",
    "buffer",
    "input",
    "before a read",
    "after a save",
    "after its last use",
]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(W, W), nn.Linear(W, W)
        self.register_buffer("shift", torch.randn(256, W))

    def forward(self, x, visit):
        visit(self, "before a read", hidden := self.up(x + self.shift))
        visit(self, "after a save", active := hidden.relu())
        output = x + self.down(F.gelu(active))
        visit(self, "after its last use", active)
        for place, tensor in (("weight", self.up.weight), ("bias", self.up.bias)):
            visit(self, place, tensor)
        visit(self, "buffer", self.shift)
        return output


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))

    def forward(self, x, visit):
        hidden = x.sin()
        for block in self.blocks:
            hidden = block(hidden, visit)
            visit(block, "input", x)
        return hidden


def states(strategy, route, place, block, first, late, extent, views):
    """The state after each optimizer step, until a step is refused. Writes begin at `first`."""

    def write(tensor):
        ROUTES[route](tensor)[extent] += 0.25

    def visit(module, name, tensor):
        if number >= first and (module, name) == (model.blocks[block], place):
            held.append(tensor) if late else write(tensor)

    seed()
    model, seen = Net(), []
    run = CheckpointModule(model, strategy=strategy) if strategy else model
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    try:
        for number in range(STEPS):  # noqa: B007  (`visit` reads it)
            held = []
            loss = sum(loss_of(run(torch.randn(256, W), visit)) for _ in range(views))
            list(map(write, held))
            loss.backward()
            optimizer.step()
            seen.append(snapshot(model))
            optimizer.zero_grad()
    except RuntimeError as error:
        assert isinstance(error, CheckpointError) if strategy else "inplace" in str(error)
    return seen


def can_be_followed(route, place, first, late):
    """Whether docs/details.md promises that such a write trains."""
    by_operator = route in ("in place", "data", "storage")
    is_activation = place not in ("weight", "bias", "buffer", "input")
    if late:
        return by_operator and not is_activation
    return by_operator or (is_activation and first == 0 and route != "dlpack")


def test_any_write_at_any_step_is_identical_or_refused_before_the_optimizer_steps():
    draw, refused = random.Random(0).choice, []
    for route, place, late in itertools.product(ROUTES, PLACES, [False, True]):
        strategy, first = draw(STRATEGIES), draw([0, draw(range(1, STEPS))])
        extent, views = draw([slice(None), slice(5, 6), slice(-1, None)]), draw([1, 1, 2])
        case = route, place, draw(range(DEPTH)), first, late, extent, views
        with replaying(expected=first > 0):
            ours, plain = states(strategy, *case), states(None, *case)
        least = len(plain) if can_be_followed(route, place, first, late) else first
        assert least <= len(ours) <= len(plain), (strategy, case)
        for our_state, plain_state in zip(ours, plain, strict=False):
            assert_identical(our_state, plain_state)
        refused.append(len(ours) < len(plain))
    assert np.mean(refused) > 0.1  # or these writes would be too harmless to test the checks


class Rotate(torch.autograd.Function):
    """Writes to its input and hands back a view, as Liger's rotary embedding does."""

    @staticmethod
    def forward(ctx, x):
        rows = x.view(-1, W)
        by_pointer(rows)[:] *= -0.5
        return rows.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -0.5


class MarksDirty(Rotate):
    @staticmethod
    def forward(ctx, x):
        by_pointer(x)[:] *= -0.5
        ctx.mark_dirty(x)
        return x


class GradientInForward(torch.autograd.Function):
    """Leaves its gradient in its input, as Liger's cross-entropy does."""

    @staticmethod
    def forward(ctx, x):
        output = x.sin()
        np.cos(by_pointer(x), out=by_pointer(x))
        ctx.save_for_backward(x.detach())
        return output

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class GradientOverItsInput(torch.autograd.Function):
    """Its backward kernel writes over what it saved, as Liger's SwiGLU does."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        by_pointer(x)[:] = (gradient * x.cos()).numpy().reshape(-1)
        return x


allow_replay(Rotate, MarksDirty, GradientInForward, GradientOverItsInput)


def fused(kernel):
    def layer(module, x):
        hidden = module.up(x)
        gate = (hidden + 1).tanh()  # which reads it before the kernel does
        return x + gate * module.down(F.gelu(kernel(hidden)))

    parts = lambda: {"up": nn.Linear(W, W), "down": nn.Linear(W, W)}  # noqa: E731
    return lambda: nn.Sequential(*[Lambda(layer, **parts()) for _ in range(8)])


def under(strategy):
    return lambda model: CheckpointModule(model, strategy=strategy)


def step_on(rows):
    return lambda model: loss_of(model(torch.randn(rows(), W)))


@each_strategy
@pytest.mark.parametrize("kernel", [Rotate, MarksDirty, GradientInForward, GradientOverItsInput])
def test_a_fused_kernel_that_writes_in_place_trains_and_saves(kernel, strategy):
    make, x = fused(kernel.apply), torch.randn(256, W)
    lengths = lambda: 256 - 8 * np.random.randint(3)  # noqa: E731
    assert_trains_alike(make, under(strategy), step_on(lengths), steps=5)
    assert step_peak(under(strategy)(make()), x) < 0.75 * step_peak(make(), x)


@each_strategy
def test_one_that_is_first_met_on_a_later_step_trains_too(strategy):
    make = fused(lambda x: x * -0.5 if len(x) % 16 else Rotate.apply(x))
    lengths = iter([250, 251, 250, 256, 250, 256] * 2)
    assert_trains_alike(make, under(strategy), step_on(lengths.__next__), steps=6)


def test_a_step_that_follows_a_refused_one_finds_the_write():
    def kernel(x):
        by_pointer(x)[:] *= scale
        return x

    def gradients(model):
        model.zero_grad()
        loss_of(model(x)).backward()
        return [weight.grad for weight in model.parameters()]

    scale, x, model = 1, torch.randn(256, W), CheckpointModule(fused(kernel)(), strategy=Uniform(2))
    gradients(model)
    scale = 2
    with pytest.raises(CheckpointError, match="train again"):
        gradients(model)
    with replaying():
        assert_identical(gradients(model), gradients(model.module))


@each_strategy
@pytest.mark.parametrize("second", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer])
def test_a_codebook_may_move_in_each_of_two_passes(kind, second, strategy):
    def quantize(module, x):
        nearest = torch.cdist(x.detach(), module.codes.detach()).argmin(1)
        chosen = F.embedding(nearest, module.codes)
        module.codes.data.mul_(0.9).index_add_(0, nearest, x.detach(), alpha=0.01)
        return F.gelu(module.linear(x + (chosen - x).detach()).sin())

    def make():
        parts = lambda: {"codes": kind(torch.randn(512, W)), "linear": nn.Linear(W, W)}  # noqa: E731
        return nn.Sequential(nn.Linear(W, W), *[Lambda(quantize, **parts()) for _ in range(5)])

    def step(model):
        loss = loss_of(model(torch.randn(1024, W)))
        with second():
            other = loss_of(model(torch.randn(1024, W)))
        return loss + other

    assert_trains_alike(make, under(strategy), step)


@each_strategy
def test_an_activation_that_is_held_only_by_its_storage(strategy):
    def make():
        model = mlp(8, W)
        for block in model:
            block[0].register_forward_hook(lambda _, __, y: held.append(y.untyped_storage()))
        return model

    def step(model):
        return loss_of(model(torch.randn(4096, W)))

    held = []
    with all_in_chunks():
        assert_trains_alike(make, under(strategy), step, replays=strategy != MemoryAware("min"))
    contents = [torch.empty(0).set_(storage) for storage in held]
    assert_identical(contents[24:], contents[:24])  # no gradient was written over it


def test_an_optimizer_that_steps_in_the_backward_pass_never_gets_a_wrong_gradient():
    model = CheckpointModule(mlp(6, W), strategy=Uniform(2))
    weight = model[-1][0].weight
    optimizer, before = torch.optim.SGD([weight], 0.1), weight.detach().clone()
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    loss = loss_of(model(torch.randn(64, W)))
    by_pointer(model[-1][0].bias)[:] += 1
    with pytest.raises(CheckpointError, match="came out differently"):
        loss.backward()
    assert torch.equal(weight, before)


def test_a_replay_leaves_an_inherited_precision_inherited():
    def lowered(module, x):
        with torch.backends.flags(fp32_precision="bf16"):
            seen.append(torch.backends.mkldnn.matmul.fp32_precision)
            return module.net(x)

    seen, make = [], lambda: Lambda(lowered, net=mlp(4, W))
    with torch.backends.flags(fp32_precision="ieee"):
        assert_trains_alike(make, CheckpointModule, step_on(lambda: 256))
    assert set(seen) == {"bf16"} and torch.backends.mkldnn.matmul.fp32_precision == "none"


SNAPSHOTS = {
    "clone": lambda queue: queue.clone(),
    "cat": lambda queue: torch.cat([queue[:, :1], queue[:, 1:]], 1),
    "normalize": lambda queue: F.normalize(queue, dim=0),
}


@each_strategy
@pytest.mark.parametrize("snapshot", SNAPSHOTS.values(), ids=SNAPSHOTS)
def test_a_queue_may_be_refilled_before_the_backward_pass(snapshot, strategy):
    def contrast(module, x):
        for layer in module.layers:
            x = layer(x) + (x @ snapshot(module.queue)).sin()[:, :W]
        return x

    def step(model):
        loss = loss_of(model(torch.randn(64, W)))
        model.queue[:, :8] = torch.randn(W, 8)
        return loss

    make = lambda: Lambda(contrast, layers=mlp(6, W), queue=nn.Buffer(torch.randn(W, 1024)))  # noqa: E731
    assert_trains_alike(make, under(strategy), step)
    assert_nothing_left_on()


def test_a_weight_that_has_a_gradient_is_not_copied_for_a_forgotten_pass():
    model = CheckpointModule(mlp(4, 256), Uniform(2))
    forgotten = model(torch.randn(2, 256))
    loss_of(model(torch.randn(2, 256))).backward()

    @torch.no_grad()
    def step():
        for weight in model.parameters():
            weight.sub_(weight.grad)
        return torch.ones(1)

    assert peak_bytes(step) < model[0][0].weight.nbytes
    with pytest.raises(CheckpointError, match="were stepped"):
        loss_of(forgotten).backward()


def test_a_replay_that_differs_after_a_failed_allocation_says_that_memory_ran_out(monkeypatch):
    def fall_back(_):
        HOST.failures.append(None)
        by_pointer(model[0][0].bias)[:] += 1  # stands for another engine's rounding

    monkeypatch.setattr(HOST, "failures", [])
    model = CheckpointModule(mlp(4, W), Uniform(2))
    (loss := loss_of(model(torch.randn(64, W)))).register_hook(fall_back)
    with pytest.raises(torch.OutOfMemoryError, match="no room for a kernel's usual workspace"):
        loss.backward()


def test_any_code_may_run_between_the_passes():
    def step(model):
        output = model(torch.randn(64, W))
        counts = torch.arange(4).remainder_(3).bitwise_and_(1).pow_(2).clamp_(max=1)
        scale = torch.cond(counts.sum() > 0, torch.sin, torch.cos, (torch.ones(()),))
        return compiled(output.as_subclass(TensorImage).mul_(scale).as_subclass(torch.Tensor))

    compiled = torch.compile(lambda x: x.clone().tanh_().square().mean(), backend="aot_eager")
    assert_trains_alike(lambda: mlp(4, W), under(Uniform(2)), step)
