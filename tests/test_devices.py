"""The host's memory, several GPUs, and other accelerators. A stand-in that computes serves them."""

import collections
import contextlib
import gc

import pytest
import torch
import torch.nn.functional as F
from fastai.distributed import Learner  # which gives it `to_parallel`
from torch import nn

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
from fastai_ckpt.backends import host, registry
from fastai_ckpt.backends.accelerator import AcceleratorBackend
from fastai_ckpt.cli import check
from fastai_ckpt.operators.purity import barred
from fastai_ckpt.strategies.memory_aware import BestEffort
from tests.helpers import (
    Lambda,
    Residual,
    assert_identical,
    convnet,
    loss_of,
    replaying,
    run_python,
    seed,
    train,
)
from tests.learners import image_learner

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.real_gpu,
    pytest.mark.filterwarnings("ignore::fastai_ckpt.CheckpointWarning"),
]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.dropout = dropout
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        x = x.to(self.up.weight.device)
        return x + F.dropout(self.down(self.up(x).tanh()), self.dropout)


def deep(depth=12, width=32, dropout=0.1):
    seed()
    return nn.Sequential(nn.Linear(8, width), *[Block(width, dropout) for _ in range(depth)]).cuda()


def step(model, rows=2048):
    return loss_of(model(torch.randn(rows, 8).cuda()))


def peaks_of(model):
    """The peak of a step on each GPU, above what it started with."""
    devices = range(torch.cuda.device_count())
    step(model).backward()
    gc.collect()
    before = [torch.cuda.memory_allocated(n) for n in devices]
    for n in devices:
        torch.cuda.reset_peak_memory_stats(n)
    step(model).backward()
    return [torch.cuda.max_memory_allocated(n) - before[n] for n in devices]


@pytest.fixture
def quick_link(monkeypatch):
    """A link that beats any replay, whatever this machine's is like."""
    own = registry.backend_named("cuda").link
    monkeypatch.setitem(vars(own), "seconds_per_byte", 1e-15)
    monkeypatch.setattr(own, "most", own.most)
    monkeypatch.setattr(own, "_parts", collections.deque())
    return own


def test_checkpoints_wait_on_the_host_unless_that_is_forbidden(quick_link):
    plain, peaks = train(deep(), step), {}
    for offload in (True, False):
        model = CheckpointModule(deep(), "min", offload=offload)
        assert_identical(train(model, step), plain)
        assert ("checkpoints wait on the host" in repr(model.plan)) == offload
        peaks[offload] = peaks_of(model)[0]
    assert peaks[True] < 0.9 * peaks[False]


def test_a_step_that_fits_without_the_host_does_not_use_it(quick_link):
    for strategy in ("low", BestEffort()):
        step(model := CheckpointModule(deep(), strategy)).backward()
        assert not model.plan.tally.offloaded


def test_without_the_wait_for_a_copy_the_step_is_refused(quick_link, monkeypatch):
    """On a GPU the copy might happen to be in time."""
    if "stand-in" not in torch.cuda.get_device_name():
        pytest.skip("needs a device that makes each copy as late as it may")
    monkeypatch.setattr(host.Lane, "_follow_copy", lambda _: None)
    with pytest.raises(CheckpointError, match="came out differently"):
        train(CheckpointModule(deep(), "min"), step)
    torch.cuda.synchronize()


SANITIZED = """
    import contextlib, pytest, torch
    from torch.cuda._sanitizer import cuda_sanitizer

    cuda_sanitizer.enable()
    races, handler = [], cuda_sanitizer.dispatch.event_handler
    check = handler._handle_kernel_launch
    handler._handle_kernel_launch = lambda *args: races.extend(check(*args))  # not to raise them
    from fastai_ckpt.graph import values
    from tests.test_devices import CheckpointError, CheckpointModule, deep, host, registry, step

    values.unobserved = contextlib.nullcontext  # which would hide the copies from the sanitizer
    vars(registry.backend_named("cuda").link)["seconds_per_byte"] = 1e-15

    def two_steps():
        model = CheckpointModule(deep(), "min")
        for _ in range(2):
            step(model).backward()
        assert model.plan.tally.offloaded

    two_steps()
    assert not races
    for wait in ("_follow_kernels", "_follow_copy"):
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(CheckpointError):
            patch.setattr(host.Lane, wait, lambda _: None)
            two_steps()
        torch.cuda.synchronize()
        assert races, wait
        races.clear()
"""


def test_pytorchs_sanitizer_finds_no_race_unless_a_wait_is_taken_out():
    run_python(SANITIZED)


@pytest.mark.parametrize("after", [0, 4], ids=["at once", "later"])
def test_where_pinning_fails_pageable_memory_serves(after, quick_link, monkeypatch):
    def pin(nbytes):
        if len(pinned) >= after:
            raise RuntimeError("CUDA error: out of memory")
        pinned.append(nbytes)
        return original(nbytes)

    pinned, original, plain = [], host._pin, train(deep(), step, 4)
    monkeypatch.setattr(host, "_pin", pin)
    assert_identical(train(model := CheckpointModule(deep(), "min"), step, 4), plain)
    assert len(pinned) == after and model.plan.tally.offloaded
    assert sum(part.is_pinned() for part in quick_link._parts) == after < len(quick_link._parts)


def test_a_host_that_runs_short_stops_one_plan_and_not_the_next(quick_link, monkeypatch):
    plain, model = train(deep(), step, 4), CheckpointModule(deep(), "min")
    with monkeypatch.context() as patch:
        answers = iter([10**10] * 3)  # while it plans
        patch.setattr(host, "host_free", lambda: next(answers, 0))
        assert_identical(train(model, step, 4), plain)
    step(fresh := CheckpointModule(deep(), "min")).backward()
    assert model.plan.tally.offloaded < fresh.plan.tally.offloaded


def test_pinned_memory_is_counted_as_it_is_rounded(monkeypatch):
    monkeypatch.setattr(host, "pinned", host.Ledger())
    monkeypatch.setattr(host, "host_free", lambda: 23 * 2**20 - host.pinned.bytes)
    blocks = [host.host_bytes(15 * 2**18) for _ in range(6)]  # each takes 4 MiB
    assert [block.is_pinned() for block in blocks] == [True] * 2 + [False] * 4


def test_it_keeps_within_the_hosts_free_memory(quick_link, monkeypatch):
    monkeypatch.setattr(quick_link, "room", lambda: 10**6)
    step(model := CheckpointModule(deep(), "min")).backward()
    assert model.plan.tally.offloaded <= 10**6


def split():
    model = deep()
    model[7:].cuda(1)
    return model


@pytest.fixture
def without_nccl(monkeypatch):
    """The stand-in's NCCL sends nothing, so weights and gradients go by plain copies."""

    def copies(tensors, devices, *_):
        return [[tensor.detach().to(device) for tensor in tensors] for device in devices]

    monkeypatch.setattr(nn.parallel.comm, "broadcast_coalesced", copies)
    monkeypatch.setattr(torch.cuda.nccl, "is_available", lambda _: False)


@two_gpus
@pytest.mark.parametrize("strategy", ["low", Uniform(1)], ids=repr)
def test_a_split_model_saves_on_each_device(strategy):
    lengths = iter([512, 512, 900, 300] * 2)
    changing = lambda model: step(model, next(lengths))  # noqa: E731
    plain = train(split(), changing, 4)
    assert_identical(train(model := CheckpointModule(split(), strategy), changing, 4), plain)
    assert all(
        ours < 0.7 * own for ours, own in zip(peaks_of(model)[:2], peaks_of(split()), strict=False)
    )
    assert [name for name, _, _ in model.plan.devices] == ["cuda:0", "cuda:1"]


@two_gpus
def test_a_budget_holds_on_the_second_device_too():
    model = split()
    hoard = torch.empty(200 * 10**6, dtype=torch.uint8, device=1)
    with pytest.raises(BudgetError) as refusal:
        step(CheckpointModule(model, budget=torch.cuda.memory_allocated(0) + hoard.nbytes // 2))
    assert refusal.value.min_budget > hoard.nbytes


@two_gpus
@pytest.mark.parametrize("way", ["manager", "inside", "around"])
def test_each_replica_saves(way, without_nccl):
    def run(wrap):
        parallel = wrap(deep(dropout=0))  # the stand-in's two threads share one generator
        manager = CheckpointManager(parallel, "low") if way == "manager" and wrap is ours else None
        with manager or contextlib.nullcontext():
            return train(parallel, step), peaks_of(parallel)

    plain = lambda model: nn.DataParallel(model, [0, 1])  # noqa: E731
    ours = {
        "manager": lambda model: plain(model),
        "inside": lambda model: plain(CheckpointModule(model, "low")),
        "around": lambda model: CheckpointModule(plain(model), "low"),
    }[way]
    (want, before), (got, after) = run(plain), run(ours)
    assert_identical(got, want)
    assert after[0] < 0.6 * before[0] and after[1] < 0.6 * before[1]


@two_gpus
def test_the_replica_of_a_wrapped_layer_gets_its_own_weights(without_nccl):
    def run(wrap):
        layers = nn.Sequential(*map(wrap, deep(2, dropout=0)))
        return train(nn.DataParallel(layers, [0, 1]), step)

    assert_identical(run(CheckpointModule), run(lambda layer: layer))


@two_gpus
def test_a_parallel_learner_shows_each_device(without_nccl):
    def no_dropout():
        model = convnet()
        for block in model[1]:
            block.drop.p = 0
        return model

    learn: Learner = image_learner(callback := GradientCheckpointCallback("low"), make=no_dropout)
    learn.dls.cuda()
    with replaying():
        learn.to_parallel([0, 1]).fit(1)
    assert callback.history.device.value_counts().to_dict() == {"cuda:0": 4, "cuda:1": 4}
    assert "On cuda:1" in repr(callback.plan) and "cuda" in callback.plot().get_title()


@pytest.fixture(params=[True, False], ids=["with a peak", "without"])
def accelerator(request, monkeypatch):
    """CUDA, through the backend that any accelerator gets."""
    backend = AcceleratorBackend(torch.device("cuda", 0))
    assert backend.measures
    backend.measures, before = request.param, dict(barred)
    monkeypatch.setitem(registry.backend_for.__self__, backend.device, backend)
    yield backend
    barred.clear()
    barred.update(before)


@pytest.mark.parametrize("strategy", ["low", BestEffort(), Uniform(1)], ids=repr)
def test_any_accelerator_replays(accelerator, strategy):
    plain, whole = train(deep(), step), peaks_of(deep())[0]
    with replaying():
        assert_identical(train(model := CheckpointModule(deep(), strategy), step), plain)
    assert peaks_of(model)[0] < 0.55 * whole


@pytest.mark.parametrize("limit", [{"budget": "15GB"}, {"ratio": 0.6}], ids=repr)
def test_a_limit_that_cannot_be_measured_raises(accelerator, limit):
    refused = pytest.raises(CheckpointError, match="can't keep a budget or a ratio")
    with contextlib.nullcontext() if accelerator.measures else refused:
        step(
            CheckpointModule(deep(2), MemoryAware(**limit))
            if "budget" in limit
            else CheckpointModule(deep(), **limit)
        ).backward()


def test_a_generator_that_we_misjudge_ends_in_a_kept_tensor(accelerator, monkeypatch):
    plain = train(deep(3), step)
    monkeypatch.setattr(accelerator, "drawing_from", lambda _: contextlib.nullcontext())
    with pytest.warns(CheckpointWarning, match="native_dropout doesn't repeat itself"):
        assert_identical(train(CheckpointModule(deep(3), Uniform(1)), step), plain)


def test_attention_and_convolutions_are_replayed_there(accelerator):
    def make():
        seed()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        forward = lambda m, x: m.attend(m.conv(x).flatten(2).mT)  # noqa: E731
        return Lambda(forward, conv=convnet(2)[:2], attend=layer).cuda()

    batch = lambda model: loss_of(model(torch.randn(2, 3, 4, 4).cuda()))  # noqa: E731
    plain = train(make(), batch)
    with replaying():
        assert_identical(train(CheckpointModule(make(), "low"), batch), plain)


def test_the_check_runs_there(accelerator, monkeypatch, capsys):
    batch = lambda bs: (torch.randn(bs, 3, 8, 8), torch.randint(3, (bs,)))  # noqa: E731
    small = check.SPECIMENS[0]._replace(model=convnet, batch=batch, bs=1, blocks=(Residual,))
    monkeypatch.setattr(check, "SPECIMENS", [small])
    monkeypatch.setattr(check, "_SECONDS", 0)
    assert check.check("cuda")
    identical, peak = capsys.readouterr().out.split("float32")[-1].split()[:2]
    assert identical == "yes" and (peak != "n/a") == accelerator.measures
