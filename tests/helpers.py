"""Small models, and ways to compare them with plain training that don't rely on fastai_ckpt."""

import contextlib
import random
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.measure import peak_bytes
from fastai_ckpt.compat.interceptor import running
from fastai_ckpt.graph.backward import is_waiting
from fastai_ckpt.graph.values import Op
from fastai_ckpt.runtime.step import this_thread


def seed():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def cases(names, swept):
    """Parameters for a test, of which those in `swept` run only with `-m sweep`."""
    return [pytest.param(name, marks=[pytest.mark.sweep] * (name in swept)) for name in names]


class Lambda(nn.Module):
    """A module with the given attributes, whose forward is `function(self, ...)`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.drop, self.conv2 = nn.Dropout(0.1), nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x):
        return (x + self.conv2(self.drop(self.norm(self.conv1(x)).relu_()))).relu()


def convnet(depth=6, width=8, classes=3):
    stem = nn.Conv2d(3, width, 3, padding=1)
    body = nn.Sequential(*[Residual(width) for _ in range(depth)])
    return nn.Sequential(
        stem, body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)
    )


def mlp(depth=4, width=16):
    layers = [(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)) for _ in range(depth)]
    return nn.Sequential(*[nn.Sequential(*block) for block in layers])


def loss_of(output):
    output = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
    return output.float().square().mean()


def snapshot(model):
    """Copies of the weights, gradients and buffers, and the state of the generator."""
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    tensors = [*model.parameters(), *gradients, *model.buffers(), torch.get_rng_state()]
    return [tensor.detach().clone() for tensor in tensors]


def assert_identical(ours, plain):
    assert len(ours) == len(plain)
    for position, (left, right) in enumerate(zip(ours, plain, strict=True)):
        assert (left.shape, left.dtype) == (right.shape, right.dtype), position
        as_bytes = [
            t.detach().cpu().reshape(-1).contiguous().view(torch.uint8) for t in (left, right)
        ]
        assert torch.equal(*as_bytes), f"tensor {position} differs"


def train(model, step, steps=3):
    """Run SGD on `step(model)`, a loss. Return all that training could change."""
    seen = []
    for _ in range(steps):
        model.zero_grad()
        loss = step(model)
        loss.backward()
        seen += [loss.detach(), *snapshot(model)]
        with torch.no_grad():
            for weight in model.parameters():
                if weight.grad is not None:
                    weight.sub_(0.01 * weight.grad)
    return seen


@contextlib.contextmanager
def replaying(expected=True):
    """Fail unless a backward pass replays something inside: plain training is identical too."""

    def call(op, bases):
        in_backward.append(torch._C._current_graph_task_id() != -1)
        return original(op, bases)

    original, in_backward = Op.call, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Op, "call", call)
        yield in_backward
    assert any(in_backward) or not expected, "nothing was replayed"


def assert_trains_alike(make, wrap, step, steps=3, replays=True):
    seed()
    plain = train(make(), step, steps)
    seed()
    with replaying(replays):
        assert_identical(train(wrap(make()), step, steps), plain)


def step_peak(model, *batch):
    """The peak of a step once it is planned, above the weights, gradients and batch."""

    def step():
        loss_of(model(*batch)).backward()

    step()
    return max(peak_bytes(step), peak_bytes(step))  # the second takes shortcuts


def run_python(script):
    """Run `script` in a new interpreter, where it has to succeed."""
    # PyTorch may abort if Python exits while a GPU's thread is tidying up after `backward()`.
    script = textwrap.dedent(script) + "\nimport time; time.sleep(0.2)"
    command = [sys.executable, "-W", "ignore", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


def nbytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def assert_nothing_left_on():
    assert torch._C._len_torch_dispatch_stack() == 0 and running() is None
    assert "Fake" not in str(torch._C._dispatch_tls_local_include_set())
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    assert not nn.modules.module._global_forward_pre_hooks
    assert torch._C._is_multithreading_enabled()
    torch.zeros(1).add_(1)  # the watch on writes ends at the first one that no pass waits for
    assert is_waiting() or "DeferredInit" not in str(torch._C._dispatch_tls_local_include_set())
    assert not (this_thread.governors or this_thread.running)


def is_recording():
    """Whether the operators of this thread are being written down."""
    return running() is not None and not running()._tape.dormant
