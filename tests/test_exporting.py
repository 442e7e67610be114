"""Exporters and tracers take a model that we checkpoint as they take a plain one."""

import copy

import pytest
import torch
from fastai.callback.core import Callback
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from fastai_ckpt import CheckpointModule, GradientCheckpointCallback, Uniform
from fastai_ckpt.module import checkpoint_in_place
from tests.helpers import mlp
from tests.learners import assert_same_outcome, image_learner

pytestmark = pytest.mark.filterwarnings("error::fastai_ckpt.CheckpointWarning")
EXPORTERS = {
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "export of a copy": lambda model, x: torch.export.export(copy.deepcopy(model), (x,)).module(),
    "trace": lambda model, x: torch.jit.trace(model, x),
    "fx": lambda model, _: torch.fx.symbolic_trace(nn.Sequential(model)),
    "make_fx": lambda model, x: make_fx(model)(x),
}


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 256), *mlp(4, 256), nn.Linear(256, 3))


@pytest.mark.parametrize(
    ("exporter", "event"),
    [(name, event) for name in EXPORTERS for event in ("before_step", "after_batch")]
    + [(name, "after_pred") for name in EXPORTERS if name != "strict export"],
)
def test_a_callback_exports_the_model_during_a_batch(exporter, event):
    def export(callback):
        if callback.training and callback.iter == 1:
            x = torch.ones(2, 3, 16, 16)
            exported = EXPORTERS[exporter](callback.model, x)
            with torch.no_grad():
                assert torch.equal(exported(x), callback.model(x))

    def learner(*cbs):
        return image_learner(Callback(**{event: export}), *cbs, make=network)

    ours = lambda: learner(GradientCheckpointCallback(Uniform(1)))  # noqa: E731
    assert_same_outcome(learner, ours, lambda learn: learn.fit(1))


@pytest.mark.parametrize("exporter", ["export", "strict export", "trace", "fx"])
def test_a_model_that_checkpoints_itself_is_exported_whatever_its_limit(exporter):
    checkpoint_in_place(model := mlp(2), Uniform(1))
    x = torch.randn(2, 16)
    for each in (model, CheckpointModule(mlp(2), "1GB")):
        with torch.no_grad():
            expected = each(x)
        assert torch.equal(EXPORTERS[exporter](each, x)(x), expected)
