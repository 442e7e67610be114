"""DistributedDataParallel, and the ways of sharding that we leave alone."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from fastai.callback.all import GradientAccumulation
from fastai.distributed import DistributedDL
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from fastai_ckpt import (
    CheckpointError,
    CheckpointManager,
    CheckpointModule,
    CheckpointWarning,
    GradientCheckpointCallback,
    MemoryAware,
    Uniform,
)
from fastai_ckpt.compat.modules import abort_collectives
from tests.helpers import Lambda, assert_identical, convnet, loss_of, seed, snapshot, train
from tests.learners import assert_same_outcome, image_learner
from tests.ranks import needs_loopback, on_two_ranks


def subtract_the_mean_of_all_ranks(self, x):
    mean = x.detach().mean((0, 2, 3), keepdim=True)
    dist.all_reduce(mean)
    self.reductions += 1
    return (x - mean).tanh()


def train_with_ddp(rank, strategy):
    seed()
    model = convnet()
    model.insert(1, Lambda(subtract_the_mean_of_all_ranks, reductions=0))
    parallel = DistributedDataParallel(
        CheckpointModule(model, strategy=strategy) if strategy else model
    )
    optimizer = torch.optim.Adam(parallel.parameters())
    torch.manual_seed(rank)
    for _ in range(3):
        with parallel.no_sync():
            loss_of(parallel(torch.randn(8, 3, 16, 16))).backward()
        loss_of(parallel(torch.randn(8, 3, 16, 16))).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert model[1].reductions == 6
    return snapshot(model)


def train_compiled_around_ddp(rank, strategy):
    """Each call broadcasts the buffers, and only one rank's batch grows."""
    seed()
    model = torch.compile(DistributedDataParallel(convnet(1)), backend="aot_eager")
    sizes = iter([8, 8 + 8 * rank])
    step = lambda model: loss_of(model(torch.randn(next(sizes), 3, 8, 8)))  # noqa: E731
    return train(CheckpointModule(model, strategy) if strategy else model, step, 2)


def broadcast_on_the_cpu(_, numbers, rank):
    dist.broadcast(tensor := torch.tensor(numbers), rank)
    return tensor.tolist()


def fit_distributed(learn):
    with learn.distrib_ctx(sync_bn=False, cpu=True):
        learn.fit(2, cbs=GradientAccumulation(16))


def rank_main():
    rank = dist.get_rank()
    strategy = [Uniform(2), MemoryAware(ratio=0.6)][rank]
    assert_identical(train_with_ddp(rank, strategy), train_with_ddp(rank, None))
    with pytest.warns(CheckpointWarning, match="compiled whole"):
        ours = train_compiled_around_ddp(rank, ["1GB", "min"][rank])
    assert_identical(ours, train_compiled_around_ddp(rank, None))

    DistributedDL._broadcast = broadcast_on_the_cpu  # fastai's needs CUDA
    plain = partial(image_learner, loaders={"count": 32})
    learn = assert_same_outcome(
        plain, lambda: plain(GradientCheckpointCallback(strategy)), fit_distributed
    )
    assert learn.gradient_checkpoint.history.checkpointing.sum() == 4

    from torch.distributed.fsdp import FullyShardedDataParallel  # not in every build

    shard = partial(FullyShardedDataParallel, device_id=torch.device("cpu"))
    by_name = partial(shard, use_orig_params=True)
    step = lambda model: loss_of(model(torch.randn(2, 3, 8, 8)))  # noqa: E731
    seed()
    plain = train(shard(convnet()), step)
    for wrap in (lambda m: CheckpointModule(shard(m)), lambda m: shard(CheckpointModule(m))):
        seed()
        with pytest.warns(CheckpointWarning, match=r"FSDP's first version.*Use FSDP2"):
            assert_identical(train(wrap(convnet()), step), plain)
    with pytest.warns(CheckpointWarning, match="FSDP's first version"):
        step(by_name(CheckpointModule(convnet()))).backward()


@needs_loopback
def test_two_processes():
    on_two_ranks(rank_main)


def partitioned():
    model = convnet(2)
    for weight in model.parameters():
        weight.ds_tensor = weight.detach()  # which is how DeepSpeed marks a partitioned weight
    return model


def test_deepspeeds_third_stage_trains_as_it_does_without_us_and_we_say_so_once():
    plain = partial(image_learner, make=partitioned)
    with pytest.warns(CheckpointWarning, match=r"nothing is saved.*ZeRO-3.*Use FSDP2") as said:
        ours = lambda: plain(GradientCheckpointCallback())  # noqa: E731
        assert_same_outcome(plain, ours, lambda learn: learn.fit(1), replays=False)
    assert sum("ZeRO-3" in str(each.message) for each in said) == 1


@pytest.mark.parametrize("limit", [{"budget": "1GB"}, {"ratio": 0.5}], ids=str)
def test_a_limit_on_it_is_refused(limit):
    model, refused = partitioned(), pytest.raises(CheckpointError, match=r"ZeRO-3.*Use FSDP2")
    with CheckpointManager(model, **limit), refused:
        model(torch.randn(2, 3, 8, 8))


def test_nccls_groups_are_aborted_last_first_in_one_region(monkeypatch):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    first, last = (group.group_name for group in (dist.group.WORLD, dist.new_group()))
    calls = []
    nccl = SimpleNamespace(
        _group_start=partial(calls.append, "start"), _group_end=partial(calls.append, "end")
    )
    try:
        with monkeypatch.context() as patch:
            patch.setattr(dist, "get_backend", lambda _: "nccl")
            patch.setattr(dist.ProcessGroup, "_get_backend", lambda *_: nccl)
            patch.setattr(dist.ProcessGroup, "abort", lambda group: calls.append(group.group_name))
            abort_collectives()
    finally:
        dist.destroy_process_group()
    assert calls == ["start", last, first, "end"]
