"""Several processes, the setups that are refused, and GPUs."""

import os
import socket
from functools import partial

import pytest
import torch
import torch.distributed as dist
from fastai.callback.all import GradientAccumulation
from fastai.distributed import DistributedDL
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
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


def rank_main(rank, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    strategy = [Uniform(2), MemoryAware(ratio=0.6)][rank]
    assert_identical(train_with_ddp(rank, strategy), train_with_ddp(rank, None))

    DistributedDL._broadcast = broadcast_on_the_cpu  # fastai's needs CUDA
    plain = partial(image_learner, loaders={"count": 32})
    learn = assert_same_outcome(
        plain, lambda: plain(GradientCheckpointCallback(strategy)), fit_distributed
    )
    assert learn.gradient_checkpoint.history.checkpointing.sum() == 4

    shard = partial(fully_shard, mesh=dist.init_device_mesh("cpu", (2,)))
    for wrap in (shard, partial(FullyShardedDataParallel, device_id=torch.device("cpu"))):
        with pytest.raises(CheckpointError, match=r"FSDP.*DistributedDataParallel"):
            CheckpointModule(wrap(convnet()))(torch.randn(2, 3, 8, 8))
    with pytest.raises(CheckpointError, match="FSDP"):
        shard(CheckpointModule(convnet()))(torch.randn(2, 3, 8, 8))
    dist.destroy_process_group()


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="names Linux's loopback interface")
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(rank_main, (port,), nprocs=2)


def test_data_parallel_is_refused():
    with pytest.raises(CheckpointError, match="DistributedDataParallel"):
        CheckpointManager(nn.DataParallel(convnet()), Uniform(2))
    with pytest.raises(CheckpointError, match="DistributedDataParallel"):
        CheckpointModule(convnet())._replicate_for_data_parallel()


def test_compiled_models_are_refused_unless_checkpointing_is_off():
    compiled, x = partial(torch.compile, backend="eager"), torch.randn(2, 3, 8, 8)
    for model in (compiled(CheckpointModule(convnet(2))), CheckpointModule(compiled(convnet(2)))):
        with pytest.raises(CheckpointError, match="activation_memory_budget"):
            model(x)
    learn = image_learner(GradientCheckpointCallback(), make=lambda: compiled(convnet(2)))
    with pytest.raises(CheckpointError, match=r"torch\.compile"):
        learn.fit(1)
    learn.gradient_checkpoint.enabled = False
    learn.fit(1)
    assert learn.gradient_checkpoint.history.peak_bytes.isna().all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
class TestOnGpu:
    @pytest.fixture(autouse=True)
    def repeatable(self):
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True):
            yield

    @staticmethod
    def learner(*cbs, size=32):
        learn = image_learner(*cbs, make=partial(convnet, 8, 32), loaders={"size": size})
        learn.dls.cuda()
        return learn

    @pytest.mark.parametrize("precision", ["to_fp32", "to_fp16", "to_bf16"])
    @pytest.mark.parametrize("strategy", [None, Uniform(2)], ids=repr)
    def test_training_is_identical(self, strategy, precision):
        ours = lambda: self.learner(GradientCheckpointCallback(strategy))  # noqa: E731
        assert_same_outcome(self.learner, ours, lambda learn: getattr(learn, precision)().fit(2))

    def test_attention_with_dropout_is_rebuilt_to_the_same_checksums(self):
        layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
        model = CheckpointModule(nn.TransformerEncoder(layer, 3).cuda())
        with torch.autocast("cuda"):
            loss = loss_of(model(torch.randn(4, 32, 64, device="cuda")))
        loss.backward()
        assert model.plan.table.dropped_bytes.sum() > model.plan.table.kept_bytes.sum()

    def test_the_history_has_the_allocators_figures_and_a_budget_holds(self):
        plain = self.learner(GradientCheckpointCallback(enabled=False), size=256)
        plain.fit(1)
        budget = int(0.6 * plain.gradient_checkpoint.history.peak_bytes.max())
        del plain
        learn = self.learner(GradientCheckpointCallback(budget=budget), size=256)
        learn.fit(1)
        history = learn.gradient_checkpoint.history
        assert history.peak_bytes.max() <= budget and (history.reserved_bytes > 0).all()

    def test_a_verified_step_never_waits_for_the_device(self):
        model = CheckpointModule(convnet().cuda(), strategy=MemoryAware(ratio=0.6))
        x = torch.randn(8, 3, 128, 128, device="cuda")
        loss_of(model(x)).backward()
        torch.cuda.set_sync_debug_mode("error")
        try:
            loss_of(model(x)).backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
