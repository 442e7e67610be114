"""Ways to checkpoint a workload: PyTorch's, each at its best, and ours."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import (
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

from benchmarks.architectures import Workload, loss_of
from fastai_ckpt import CheckpointModule, Strategy
from fastai_ckpt.compat.observer import Observer

Method = Callable[[Workload], nn.Module]
aten = torch.ops.aten
MATRIX_OPS = [aten.convolution.default, aten.mm.default, aten.addmm.default, aten.bmm.default]


def plain(workload: Workload) -> nn.Module:
    """No checkpointing."""
    return workload.model


def _checkpointed(forward: Callable[..., object], *args: object, **kwargs: object) -> object:
    # DenseNet goes on appending to the list that it passes, which the second run would see.
    copies = [list(arg) if isinstance(arg, list) else arg for arg in args]
    return checkpoint(forward, *copies, use_reentrant=False, **kwargs)


def per_block(workload: Workload, **options: object) -> nn.Module:
    """`torch.utils.checkpoint` on each block, and on a stem that has large activations."""
    for block in workload.blocks:
        block.forward = partial(_checkpointed, block.forward, **options)
    return workload.model


def selective(workload: Workload) -> nn.Module:
    """Selective checkpointing on each block, keeping convolutions and matrix products."""
    return per_block(workload, context_fn=partial(create_selective_checkpoint_contexts, MATRIX_OPS))


def per_stage(workload: Workload, segments: int) -> nn.Module:
    """`checkpoint_sequential` on each stage, and the stem checkpointed too."""
    for stage in workload.stages:
        count = min(segments, len(stage))
        stage.forward = partial(checkpoint_sequential, list(stage), count, use_reentrant=False)
    workload.blocks = workload.blocks[:1]
    return per_block(workload)


def remat(workload: Workload) -> nn.Module:
    """`torch_remat` on each block. Saving regions inside one would take changes to the model."""
    checkpointed = importlib.import_module("torch_remat").checkpoint
    for number, block in enumerate(workload.blocks):
        block.forward = checkpointed(region_name=str(number))(block.forward)
    return workload.model


def accumulated(workload: Workload, pieces: int) -> nn.Module:
    """Gradient accumulation: the batch in `pieces`, each with a backward pass of its own."""

    def forward(batch: torch.Tensor) -> object:
        *first, last = batch.chunk(pieces)
        for piece in first:
            loss_of(workload.model(piece)).backward()
        return workload.model(last)

    model = nn.Sequential(workload.model)
    model.forward = forward
    return model


def own_switch(workload: Workload) -> nn.Module:
    """The gradient checkpointing that the model's library has built in."""
    assert workload.switch is not None
    workload.switch()
    return workload.model


def compiled_blocks(workload: Workload, strategy: Strategy | None = None) -> nn.Module:
    """`compile()` on each block, and perhaps fastai_ckpt around them."""
    for block in workload.blocks:
        block.compile()
    return workload.model if strategy is None else ours(workload, strategy)


def compiled(workload: Workload, budget: float) -> nn.Module:
    """`torch.compile` with an activation memory budget. It also fuses kernels."""

    def forward(batch: torch.Tensor) -> object:
        return workload.model(batch)

    # The compiler caches by code object, and each budget needs a graph of its own.
    forward.__code__ = forward.__code__.replace()
    model = nn.Sequential(workload.model)
    model.forward = torch.compile(forward)
    # Compile now, while the budget is set, and leave no trace of the extra forward pass.
    state = {name: tensor.clone() for name, tensor in workload.model.state_dict().items()}
    with torch._functorch.config.patch(activation_memory_budget=budget), torch.random.fork_rng():
        model(workload.batch)
    workload.model.load_state_dict(state)
    return model


class _Idle(Observer):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def idle_hooks(workload: Workload) -> nn.Module:
    """The two hooks that we record with, doing nothing. It is what PyTorch charges for them."""
    forward = workload.model.forward

    def observed(batch: torch.Tensor) -> object:
        with _Idle(), torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
            return forward(batch)

    workload.model.forward = observed
    return workload.model


def ours(workload: Workload, strategy: Strategy) -> nn.Module:
    """fastai_ckpt."""
    return CheckpointModule(workload.model, strategy=strategy, summary=False)
