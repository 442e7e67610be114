"""Real architectures train identically, and in less memory."""

import pytest
import torch
from fastai.tabular.model import TabularModel
from fastai.text.models import AWD_LSTM, get_language_model

from benchmarks.architectures import ARCHITECTURES
from benchmarks.measure import peak_bytes
from fastai_ckpt import CheckpointModule, MemoryAware, Uniform
from fastai_ckpt.strategies.memory_aware import BestEffort
from tests.helpers import assert_identical, assert_trains_alike, cases, loss_of, seed, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::fastai_ckpt.CheckpointWarning")
# Smaller ones of these train in test_switches.py and test_fastai.py.
SWEPT = {"convnext_nano", "gpt2", "swin_tiny", "unet18", "unet18_attention", "vit_small"}
SWEPT |= {"densenet121", "vgg11_bn", "xresnet34"}


def run(name, wrap):
    """Two steps. Return what they changed, and the peak of the second."""
    seed()
    workload = ARCHITECTURES[name](small=True)
    model = wrap(workload.model)

    def step():
        loss_of(model(workload.batch)).backward()

    # Hooks may hold tensors until the next step, and a profile misses frees of what it never saw.
    peak_bytes(step)
    peak = peak_bytes(step)
    return snapshot(model), peak


@pytest.mark.parametrize("name", cases(ARCHITECTURES, SWEPT))
def test_architecture(name):
    plain, plain_peak = run(name, lambda model: model)
    ours, uniform_peak = run(name, lambda model: CheckpointModule(model, strategy=Uniform(2)))
    assert_identical(ours, plain)
    assert uniform_peak < 0.95 * plain_peak
    ratio = min(uniform_peak / plain_peak + 0.05, 0.95)
    ours, peak = run(name, lambda model: CheckpointModule(model, strategy=MemoryAware(ratio=ratio)))
    assert_identical(ours, plain)
    assert peak <= ratio * plain_peak


@pytest.mark.parametrize("strategy", [Uniform(2), BestEffort()], ids=repr)
def test_awd_lstm_and_tabular(strategy):
    def wrap(model):
        return CheckpointModule(model, strategy=strategy)

    config = {
        "emb_sz": 16,
        "n_hid": 24,
        "n_layers": 3,
        "output_p": 0.1,
        "tie_weights": True,
        "out_bias": True,
    }
    assert_trains_alike(
        lambda: get_language_model(AWD_LSTM, 50, config),
        wrap,
        lambda model: loss_of(model(torch.randint(50, (4, 12)))),
    )
    assert_trains_alike(
        lambda: TabularModel([(9, 4), (5, 3)], 3, 2, [32, 32, 16], ps=0.1, embed_p=0.1),
        wrap,
        lambda model: loss_of(model(torch.randint(5, (64, 2)), torch.randn(64, 3))),
    )
