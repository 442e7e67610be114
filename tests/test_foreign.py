"""Kernels that aren't PyTorch's: custom operators and functions, bitsandbytes and Liger."""

import argparse
import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.architectures import awd_lstm, qlora_llama
from benchmarks.measure import peak_bytes
from fastai_ckpt import (
    BudgetError,
    CheckpointError,
    CheckpointModule,
    MemoryAware,
    RoundingWarning,
    Uniform,
    allow_replay,
    never_replay,
)
from fastai_ckpt.operators.purity import allowed, barred
from tests.helpers import Lambda, assert_trains_alike, loss_of, run_python, seed, step_peak

pytestmark = pytest.mark.filterwarnings("ignore::fastai_ckpt.CheckpointWarning")
STRATEGIES = [Uniform(1), MemoryAware("low")]
WIDTH = 64


@pytest.fixture(autouse=True)
def nothing_stays_barred_or_allowed():
    before, declared = dict(barred), set(allowed)
    yield
    barred.clear()
    barred.update(before)
    allowed.intersection_update(declared)


def array(tensor):
    return tensor.detach().numpy()


class Gate(torch.autograd.Function):
    """Fills an empty tensor, and its backward pass writes over what it saved, as SwiGLU's does."""

    @staticmethod
    def forward(ctx, a, b):
        output = torch.empty_like(a)
        np.multiply(np.tanh(array(a)), array(b), out=array(output))
        ctx.save_for_backward(a, b)
        return output

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        tanh = np.tanh(array(a))
        array(a)[:], array(b)[:] = array(gradient * b) * (1 - tanh**2), array(gradient) * tanh
        return a, b


class Doubling(torch.autograd.Function):
    """Writes over its input, and hands it back, as a rotary embedding does."""

    @staticmethod
    def forward(ctx, x):
        array(x)[:] *= 2
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Squashing(torch.autograd.Function):
    """Returns NumPy's memory, and saves a tensor that it doesn't return."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, scale):
        slope = torch.zeros_like(x)
        array(slope)[:] = scale * (1 - np.tanh(array(x)) ** 2)
        ctx.save_for_backward(None, slope)
        return torch.from_numpy(scale * np.tanh(array(x)))

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[1], None


class Sine(torch.autograd.Function):
    """Has its context set up apart."""

    @staticmethod
    def forward(x):
        return torch.empty_like(x).copy_(torch.from_numpy(np.sin(array(x))))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


@torch.library.custom_op("tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape).copy_(torch.from_numpy(array(x) ** 3))


cube.register_autograd(
    lambda ctx, gradient: 3 * gradient * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def leave_in_a_cycle(x):
    cycle = [x, x.tanh()]
    cycle.append(cycle)
    return cycle[1] * 2


KERNELS = {
    "fills": lambda x: Gate.apply(x * 1, x + 1),
    "in place": lambda x: Doubling.apply(x).tanh(),
    "foreign memory": lambda x: Squashing.apply(x, 0.5),
    "setup_context": Sine.apply,
    "library": cube,
    "garbage": leave_in_a_cycle,
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x).square()) / WIDTH,
    "sort and cumsum": lambda x: x.sort().values.cumsum(1) / WIDTH,
}


def blocks(kernel, depth=8):
    def block():
        layers = {"up": nn.Linear(WIDTH, 4 * WIDTH), "down": nn.Linear(4 * WIDTH, WIDTH)}
        return Lambda(lambda self, x: x + self.down(kernel(self.up(x))), **layers)

    return nn.Sequential(*[block() for _ in range(depth)])


def by_hand(model, blocks):
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return model


def assert_alike(make, strategy, replays=True):
    wrap = partial(CheckpointModule, strategy=strategy)
    step = lambda model: loss_of(model(torch.randn(256, WIDTH)))  # noqa: E731
    assert_trains_alike(make, wrap, step, steps=4, replays=replays)


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
@pytest.mark.parametrize("name", KERNELS)
def test_what_any_kernel_makes_is_dropped_and_rebuilt_exactly(name, strategy):
    allow_replay(Gate, Doubling, Squashing, "tests.test_foreign::Sine")
    make, batch = partial(blocks, KERNELS[name]), torch.randn(256, WIDTH)
    assert_alike(make, strategy)
    ours = step_peak(model := CheckpointModule(make(), strategy=strategy), batch)
    assert model.plan.table.kept_bytes.sum() < 0.5 * model.plan.table.dropped_bytes.sum()
    assert ours < 1.3 * step_peak(by_hand(plain := make(), plain), batch)


CALLS, NOISE, STATE = [], np.random.RandomState(), torch.zeros(1)


class Counter:
    count = 0


def count_in_a_closure():
    count = 0

    def counted():
        nonlocal count
        return (count := count + 1)

    return counted


def count_in_a_class():
    Counter.count += 1
    return Counter.count


def count_by_pointer():
    array(STATE)[0] += 1
    return STATE.item()


def count_in(namespace):
    namespace.calls += 1
    return namespace.calls


def draw_and_put_back():
    with torch.random.fork_rng(devices=[]):
        return torch.rand(()).item()


def drawing_from(numbers):
    return lambda: next(numbers)


SIDE_EFFECTS = {
    "list": lambda: lambda: CALLS.append(1) or len(CALLS),
    "closure": count_in_a_closure,
    "class": lambda: count_in_a_class,
    "pointer": lambda: count_by_pointer,
    "iterator": lambda: drawing_from(itertools.count()),
    "python": lambda: random.random,
    "numpy": lambda: np.random.rand,
    "own generator": lambda: lambda: NOISE.rand(),
    "torch": lambda: lambda: torch.rand(()).item(),
    "namespace": lambda: partial(count_in, argparse.Namespace(calls=0)),
    "forked": lambda: draw_and_put_back,
}
GLOBAL_GENERATORS = ["python", "numpy", "torch", "forked"]


def function_of(forward):
    """A custom function whose backward pass is the identity."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(lambda _, grad: grad)}
    return type(forward.__name__, (torch.autograd.Function,), {"__module__": __name__, **methods})


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *itertools.product(SIDE_EFFECTS, ["function"]),
        *itertools.product(GLOBAL_GENERATORS, ["operator", "allowed function"]),
    ],
)
def test_code_with_a_side_effect_trains_alike(name, kind, strategy):
    def make():
        CALLS.clear(), NOISE.seed(0), STATE.zero_(), setattr(Counter, "count", 0)
        effect = SIDE_EFFECTS[name]()

        def noisy(x: torch.Tensor) -> torch.Tensor:
            return torch.empty_like(x).copy_(torch.from_numpy(array(x) + float(effect()) / 100))

        if kind == "operator":
            kernel = torch.library.custom_op(f"tests::_{name.split()[0]}", noisy, mutates_args=())
            kernel.register_autograd(lambda _, gradient: gradient)
        else:
            kernel = (function := function_of(lambda _, x: noisy(x))).apply
            allow_replay(*[function] * (kind == "allowed function"))
        return blocks(lambda x: F.dropout(kernel(x).tanh()), depth=3)

    assert_alike(make, strategy)


def test_an_operator_that_is_not_as_pure_as_its_schema_is_named():
    @torch.library.custom_op("tests::counting", mutates_args=())
    def counting(x: torch.Tensor) -> torch.Tensor:
        return x + count_in_a_class()

    counting.register_autograd(lambda _, gradient: gradient)
    model = CheckpointModule(blocks(lambda x: counting(x).tanh(), depth=2), Uniform(1))
    with pytest.warns(RoundingWarning, match=r"run twice: call never_replay\('tests::counting'"):
        loss_of(model(torch.randn(4, WIDTH))).backward()


def test_the_plan_and_a_refusal_name_the_call_that_would_save_more():
    make, batch = partial(blocks, KERNELS["foreign memory"]), torch.randn(256, WIDTH)
    advice = "allow_replay('tests.test_foreign::Squashing')"
    kept = step_peak(model := CheckpointModule(make(), "low"), batch)
    assert advice in repr(model.plan)
    with pytest.raises(BudgetError) as refusal:
        CheckpointModule(make(), ratio=0.5)(batch)
    assert advice in str(refusal.value)
    allow_replay(Squashing)
    assert step_peak(model, batch) < 0.5 * kept and advice not in repr(model.plan)


@pytest.mark.parametrize("wrong", ["Squashing", Squashing.apply, nn.Tanh, None])
def test_allow_replay_takes_only_a_function_or_its_name(wrong):
    with pytest.raises(ValueError, match="takes a subclass of torch"):
        allow_replay(Gate, wrong)
    assert "tests.test_foreign::Gate" not in allowed


@pytest.mark.parametrize("declared", [True, False])
def test_an_autotuners_work_is_no_part_of_the_plan(declared):
    def tuned(_, x):
        if cold:
            cold.pop()
            cache = torch.empty(2**24, dtype=torch.int8)
            for _ in range(200):
                cache.zero_()
        output = torch.empty_like(x)
        np.tanh(array(x), out=array(output))
        return output

    def plan():
        model = CheckpointModule(blocks(lambda x: function.apply(x).sin()), "low")
        for _ in range(2):
            loss_of(model(torch.randn(256, WIDTH))).backward()
        (entry,) = model._checkpointer.scheduler.controller.entries
        return len(entry.path.operators), model.plan.plain_peak_bytes

    cold, function = [True], function_of(tuned)
    allow_replay(*[function] * declared)
    assert plan() == plan()


def leaves_rows(x: torch.Tensor) -> torch.Tensor:
    """For some inputs, its last rows are as it found them."""
    torch.randn(x.shape, generator=LITTER)  # litter for the allocator to hand out next
    output, used = torch.empty_like(x), len(x) - 50 * bool(x[0, 0] > 0)
    np.tanh(array(x)[:used], out=array(output)[:used])
    return output


def with_unwritten_seed(ctx, x):
    torch.randint(2**62, (2,), generator=LITTER)
    ctx.save_for_backward(torch.empty(2, dtype=torch.int64))
    return torch.from_numpy(np.tanh(array(x)))


def grouped(x):
    ends = torch.tensor([100, len(x) - 48 * bool(x[0, 0] > 0)], dtype=torch.int32)
    torch.randn(x.shape, generator=LITTER).bfloat16()
    experts = torch.eye(x.shape[1], dtype=torch.bfloat16).repeat(2, 1, 1)
    return torch._grouped_mm(x.bfloat16(), experts, offs=ends).float()


LITTER = torch.Generator()


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
@pytest.mark.parametrize("kind", ["function", "operator", "seed", "grouped"])
def test_bytes_that_no_kernel_writes_are_no_mismatch(kind, strategy):
    if kind == "operator":
        kernel = torch.library.custom_op("tests::leaves_rows", leaves_rows, mutates_args=())
        kernel.register_autograd(lambda _, gradient: gradient)
    elif kind == "grouped":
        kernel = grouped
    else:
        forward = with_unwritten_seed if kind == "seed" else lambda _, x: leaves_rows(x)
        (function := function_of(forward)).backward = staticmethod(
            lambda ctx, gradient: (ctx.saved_tensors, gradient)[1]
        )
        function.__module__ = "flash_attn.imitation" if kind == "seed" else __name__
        allow_replay(function)
        kernel = function.apply
    unused = (torch.arange(256) >= 200)[:, None]
    masked = lambda x: kernel(x.masked_fill(unused, 0)).sin().masked_fill(unused, 0)  # noqa: E731
    assert_alike(partial(blocks, masked, depth=3), strategy)
    assert not any(word in name for name in barred for word in ("::", "grouped"))


LATE = {"on": False, "deep": [{"inside": [[torch.zeros(1)]]}]}


class Late(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, average, effect):
        if effect == "argument":
            array(average)[:] += 1
        elif effect == "seed":
            random.random()
        elif LATE["on"]:
            array(LATE["deep"][0]["inside"][0][0])[:] += 1
        return torch.from_numpy(np.tanh(array(x)))

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None, None


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
@pytest.mark.parametrize("effect", ["argument", "seed", "global"])
def test_a_side_effect_that_is_switched_on_later_still_runs_only_once(effect, strategy):
    def make():
        steps = itertools.count()
        model = blocks(lambda x: Late.apply(x, model.average, effect * LATE["on"]).sin(), depth=3)
        model.register_buffer("average", torch.zeros(2**13))
        model.register_buffer("count", LATE["deep"][0]["inside"][0][0].zero_())
        model.register_forward_pre_hook(lambda *_: LATE.update(on=next(steps) >= 2))
        model.register_forward_hook(lambda _, __, output: output * random.random())
        return model

    assert_alike(make, strategy)


class Awkward(torch.autograd.Function):
    """Adds in place, at first only zeros; reads an attribute; and takes a gradient of its own."""

    @staticmethod
    def forward(ctx, x, weight, how):
        if how == "dirty":
            array(x)[:] += array(weight)
            ctx.mark_dirty(x)
            return x
        with torch.enable_grad():
            scale = (
                weight.scale if how == "attribute" else torch.autograd.grad(weight.sum(), weight)[0]
            )
        return torch.from_numpy(array(x) * array(scale))

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.sum(0), None


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
@pytest.mark.parametrize("how", ["dirty", "attribute", "gradient"])
def test_awkward_functions_train(how, strategy):
    allow_replay(Awkward)

    def make():
        model = blocks(lambda x: Awkward.apply(x, model.shift, how).sin(), depth=3)
        model.shift = nn.Parameter(torch.zeros(4 * WIDTH))
        model.shift.scale = torch.ones(1)
        return model

    assert_alike(make, strategy)


class Averaging(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, average):
        array(average)[:] += array(x).mean(0) / 10
        return torch.from_numpy(array(x) - array(average))

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
def test_a_function_that_updates_a_buffer_by_pointer_runs_only_once(strategy):
    allow_replay(Averaging)

    def make():
        model = blocks(lambda x: Averaging.apply(x, model.average).tanh(), depth=3)
        model.register_buffer("average", torch.zeros(4 * WIDTH))
        return model

    assert_alike(make, strategy)


MODE = {"scale": 1.0}


class Scaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(array(x) * MODE["scale"])

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_a_function_that_reads_what_changes_later_is_refused_by_a_name_that_can_be_barred():
    def step(model):
        MODE["scale"] = 2.0
        loss = loss_of(model(torch.randn(256, WIDTH)))
        MODE["scale"] = 1.0
        return loss

    allow_replay(Scaling)
    make = partial(blocks, lambda x: Scaling.apply(x).sin(), depth=3)
    wrap = partial(CheckpointModule, strategy=Uniform(1))
    with pytest.raises(CheckpointError, match=r"never_replay\('tests.test_foreign::Scaling'\)"):
        step(wrap(make())).backward()
    assert_trains_alike(make, wrap, step, replays=False)
    barred.clear()
    never_replay(Scaling)
    assert_trains_alike(make, wrap, step, replays=False)


class Delayed(torch.autograd.Function):
    scale = 1.0

    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(array(x) * Delayed.scale)

    @staticmethod
    def backward(ctx, gradient):
        Delayed.scale *= 0.9
        return gradient


def test_a_function_whose_backward_updates_what_its_forward_reads_trains():
    def make():
        Delayed.scale = 1.0
        return blocks(lambda x: Delayed.apply(x).sin(), depth=3)

    assert_alike(make, Uniform(1))


class Released(nn.Module):
    """Its weight has memory only while it runs."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, shard):
            ctx.shard = shard
            return F.linear(x, weight)

        @staticmethod
        def backward(ctx, gradient):
            return gradient @ ctx.shard.float(), None, None

    def __init__(self):
        super().__init__()
        self.shard, self.bias = torch.randn(512, 512).div(20).half(), nn.Parameter(torch.zeros(512))
        self.weight = nn.Parameter(torch.empty(0), requires_grad=False)

    def forward(self, x):
        with torch.no_grad():
            self.weight.data = self.shard.float()
        product = self.Product.apply(x, self.weight, self.shard)
        self.weight.data = torch.empty(0)
        return F.gelu(product + self.bias).tanh()


@pytest.mark.parametrize(("budget", "most"), [(None, 1.05), ("low", 0.8)])
def test_weights_that_are_released_after_each_layer_are_not_held(budget, most):
    make, batch = lambda: nn.Sequential(*[Released() for _ in range(12)]), torch.randn(64, 512)
    ours = step_peak(CheckpointModule(make(), strategy=MemoryAware(budget)), batch)
    assert ours < most * step_peak(make(), batch)


@pytest.mark.parametrize("make", [awd_lstm, qlora_llama])
@pytest.mark.sweep
def test_recurrent_and_4_bit_models_need_no_more_than_by_hand(make):
    if make is qlora_llama:
        pytest.importorskip("bitsandbytes")
    seed()
    theirs, ours = make(small=True), make(small=True)
    wrap, batch = partial(CheckpointModule, strategy=MemoryAware("low")), ours.batch
    assert_trains_alike(lambda: make(small=True).model, wrap, lambda m: loss_of(m(batch)), steps=2)
    known = by_hand(theirs.model, theirs.blocks)
    assert step_peak(wrap(ours.model), batch) <= step_peak(known, batch)


def check_liger():
    import triton.language as tl
    from liger_kernel import ops
    from liger_kernel.ops import layer_norm

    layer_norm.rsqrt = lambda x: tl.math.rsqrt(x)  # the interpreter lacks NVIDIA's
    angles = torch.randn(1, 16, 64)

    def rotate(x):
        heads = [(x * scale).view(1, 16, 4, 64).transpose(1, 2) for scale in (1, 2)]
        queries, keys = ops.LigerRopeFunction.apply(*heads, angles.cos(), angles.sin())
        return (queries * keys).transpose(1, 2).reshape(x.shape)

    ones = torch.ones(4 * WIDTH)
    for kernel in (
        rotate,
        ops.LigerSoftmaxFunction.apply,
        ops.LigerReLUSquaredFunction.apply,
        lambda x: ops.LigerLayerNormFunction.apply(x, ones, ones, 1e-5),
    ):
        models, batch = [], torch.randn(16, WIDTH)

        def wrap(model, models=models):
            models.append(CheckpointModule(model, strategy=Uniform(1)))
            return models[0]

        step = lambda model, batch=batch: loss_of(model(batch))  # noqa: E731
        assert_trains_alike(partial(blocks, kernel, depth=2), wrap, step, steps=2)
        assert models[0].plan.table.kept_bytes.max() < 4 * batch.nbytes, models[0].plan


@pytest.mark.sweep
def test_ligers_own_kernels_are_dropped_and_rebuilt_under_tritons_interpreter(monkeypatch):
    pytest.importorskip("liger_kernel")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    run_python("from tests.test_foreign import check_liger; check_liger()")


def test_an_inner_backward_pass_holds_one_block_at_a_time():
    def forces(self, x):
        (gradient,) = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
        return gradient

    def make():
        return Lambda(forces, net=blocks(F.gelu, depth=12))

    batch, wrap = torch.randn(512, WIDTH, requires_grad=True), CheckpointModule
    assert_trains_alike(make, wrap, lambda model: loss_of(model(batch)))
    ours, plain = CheckpointModule(make(), strategy=MemoryAware("min")), make()
    assert peak_bytes(lambda: ours(batch)) < 0.5 * peak_bytes(lambda: plain(batch))
    # The second derivative has a gradient in flight for each block, which nothing can drop.
    assert step_peak(ours, batch) < 0.55 * step_peak(plain, batch)


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
def test_the_casts_that_autocast_holds_are_not_kept_for_the_backward_pass(strategy):
    def step(model):
        with torch.autocast("cpu", torch.bfloat16):
            return loss_of(model(torch.randn(4, WIDTH))) + loss_of(model(torch.randn(4, WIDTH)))

    make = partial(blocks, F.gelu)
    assert_trains_alike(make, partial(CheckpointModule, strategy=strategy), step)
    with torch.autocast("cpu", torch.bfloat16):
        (model := CheckpointModule(make(), strategy=strategy))(torch.randn(4, WIDTH))
    casts = sum(weight.nbytes for weight in model.parameters()) / 2
    # For so small a batch the cache is the peak, and a plan has no reason to drop them.
    assert model.plan.table.kept_bytes.sum() < 0.1 * casts or strategy.plans
    assert "still holds" not in repr(model.plan)


def test_a_ratio_holds_when_autocast_outlasts_the_backward_pass():
    def peak(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss_of(model(batch)).backward()
            torch.clear_autocast_cache()
            return peak_bytes(lambda: loss_of(model(batch)).backward())

    make, batch = partial(blocks, F.gelu), torch.randn(256, WIDTH)
    assert peak(CheckpointModule(make(), ratio=0.7)) <= 0.7 * peak(make())
