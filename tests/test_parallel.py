"""DistributedDataParallel, and the ways of sharding that are refused."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from fastai.callback.all import GradientAccumulation
from fastai.distributed import DistributedDL
from torch.nn.parallel import DistributedDataParallel

from fastai_ckpt import (
    CheckpointError,
    CheckpointManager,
    CheckpointModule,
    GradientCheckpointCallback,
    MemoryAware,
    Uniform,
)
from tests.helpers import Lambda, assert_identical, convnet, loss_of, seed, snapshot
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

    DistributedDL._broadcast = broadcast_on_the_cpu  # fastai's needs CUDA
    plain = partial(image_learner, loaders={"count": 32})
    learn = assert_same_outcome(
        plain, lambda: plain(GradientCheckpointCallback(strategy)), fit_distributed
    )
    assert learn.gradient_checkpoint.history.checkpointing.sum() == 4

    from torch.distributed.fsdp import FullyShardedDataParallel  # not in every build

    shard = partial(FullyShardedDataParallel, device_id=torch.device("cpu"))
    for model in (CheckpointModule(shard(convnet())), shard(CheckpointModule(convnet()))):
        with pytest.raises(CheckpointError, match=r"FSDP's first version.*Use FSDP2"):
            model(torch.randn(2, 3, 8, 8))


@needs_loopback
def test_two_processes():
    on_two_ranks(rank_main)


def test_deepspeeds_third_stage_is_refused_by_name():
    model = convnet()
    for weight in model.parameters():
        weight.ds_tensor = weight.detach()  # which is how it marks a partitioned weight
    with pytest.raises(CheckpointError, match=r"ZeRO-3.*Use FSDP2"):
        CheckpointManager(model)
