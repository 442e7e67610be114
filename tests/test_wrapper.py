"""Code that goes through a model by name, child or class finds the same under a wrapper."""

import copy
import pickle
import types

import pytest
import torch
from lightning import LightningModule
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from torch import nn
from torch.func import functional_call
from transformers import LlamaConfig, LlamaModel
from transformers.trainer_pt_utils import get_parameter_names

from fastai_ckpt import CheckpointModule, Uniform
from fastai_ckpt.runtime.checkpointer import Checkpointer
from tests.helpers import assert_identical, loss_of, mlp, replaying, seed


class Net(nn.Module):
    """Has a weight and a buffer of its own, and children with awkward names."""

    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(16))
        self.register_buffer("scale", torch.rand(16), persistent=False)
        self._stem, self.norm, self.module = nn.Linear(16, 16), nn.BatchNorm1d(16), mlp(2)

    def forward(self, x):
        return self.module(self.norm(self._stem(x * self.scale + self.token)))


def wrap_parts(net):
    for name, child in net.named_children():
        setattr(net, name, CheckpointModule(child))
    return net


WRAPPINGS = {
    "whole": CheckpointModule,
    "twice": lambda net: CheckpointModule(CheckpointModule(net)),
    "parts": wrap_parts,
    "copied": lambda net: copy.deepcopy(CheckpointModule(wrap_parts(net))),
    "pickled": lambda net: pickle.loads(pickle.dumps(CheckpointModule(wrap_parts(net)))),
}


def names(pairs):
    return [name for name, _ in pairs]


def initialise(module):
    if isinstance(module, nn.Linear | Net):
        nn.init.normal_(next(module.parameters()))


def by_class(net):
    found = [
        (name, each) for name, each in net.named_modules() if isinstance(each, Net | nn.Linear)
    ]
    return names(found)


def replace_and_delete(net):
    net.norm, net.extra = nn.LayerNorm(16), nn.Linear(2, 2)
    net.register_buffer("added", torch.ones(2))
    del net.token
    return list(net.state_dict()), names(net.named_parameters())


def parametrize(net):
    nn.utils.parametrizations.weight_norm(net._stem)
    return names(net.named_parameters()), net(torch.ones(2, 16)).tolist()


def put_children_back(net):
    for name, child in net.named_children():
        setattr(net, name, child)
    return net(torch.randn(4, 16)).tolist()


def load_a_part(net):
    weights = {key: item + 1 for key, item in net.state_dict().items() if key != "_stem.bias"}
    report = net.load_state_dict(weights | {"scale": net.scale}, strict=False)
    return report, net.token.tolist()


def call_with_other_weights(net):
    weights = {name: weight.detach() * 2 for name, weight in net.named_parameters()}
    return functional_call(net, weights, torch.randn(4, 16)).tolist()


USES = {
    "parameters": lambda net: names(net.named_parameters()),
    "buffers": lambda net: names(net.named_buffers()),
    "children": lambda net: names(net.named_children()),
    "by class": by_class,
    "own weights": lambda net: [names(each.named_parameters("", False)) for each in net.modules()],
    "classes of children": lambda net: [each.__class__ for each in net.children()],
    "parametrize": parametrize,
    "put back": put_children_back,
    "by path": lambda net: [net.get_parameter(n).tolist() for n in names(net.named_parameters())],
    "the Trainer's weight decay": lambda net: get_parameter_names(net, [nn.BatchNorm1d], ["bias"]),
    "apply": lambda net: [weight.tolist() for weight in net.apply(initialise).parameters()],
    "cast": lambda net: {each.dtype for each in net.double().parameters()} | {net.scale.dtype},
    "eval": lambda net: {each.training for each in net.eval().modules()},
    "convert": lambda net: type(nn.SyncBatchNorm.convert_sync_batchnorm(net).norm),
    "edit": replace_and_delete,
    "load": load_a_part,
    "functional_call": call_with_other_weights,
    "export": lambda net: list(torch.export.export(net, (torch.ones(2, 16),)).state_dict),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("use", USES)
def test_a_wrapped_model_is_used_as_a_plain_one(use, wrapping):
    seed()
    expected = USES[use](Net())
    seed()
    assert USES[use](WRAPPINGS[wrapping](Net())) == expected


def test_transformers_finds_wrapped_layers_for_their_hidden_states_and_its_switch():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = LlamaModel(LlamaConfig(vocab_size=9, num_hidden_layers=2, use_cache=False, **sizes))
    model.layers = nn.ModuleList(map(CheckpointModule, model.layers))
    model.activation_checkpointing_enable()
    assert len(model(torch.ones(1, 4).long(), output_hidden_states=True).hidden_states) == 3


def test_the_adapters_of_a_wrapped_model_are_saved():
    model = get_peft_model(Net(), LoraConfig(target_modules=["_stem"]))
    expected = list(get_peft_model_state_dict(model))
    assert expected and list(get_peft_model_state_dict(CheckpointModule(model))) == expected


def test_a_wrapper_follows_a_sequence_that_renumbers_its_layers():
    wrapped = CheckpointModule(layers := nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))))
    wrapped.pop(0)
    assert names(wrapped.named_parameters()) == names(layers.named_parameters())
    assert_identical(list(wrapped.parameters()), list(layers.parameters()))


@pytest.mark.parametrize("way", ["a kernel's patch", "accelerate's unwrapping"])
def test_a_forward_that_a_library_binds_to_the_wrapper_is_checkpointed(way):
    wrapped = CheckpointModule(mlp(4), 2)
    function = nn.Sequential.forward if way == "a kernel's patch" else wrapped.forward.__wrapped__
    wrapped.forward = types.MethodType(function, wrapped)
    with replaying():
        loss_of(wrapped(torch.randn(8, 16))).backward()


def test_a_librarys_private_mark_stays_off_the_model():
    (wrapped := CheckpointModule(model := mlp()))._is_prepared = True
    assert wrapped._is_prepared and "_is_prepared" not in vars(model)


def test_lightning_does_not_take_a_wrapper_for_a_module_whose_step_would_go_past_it():
    assert not isinstance(CheckpointModule(LightningModule()), LightningModule)


def test_a_compiled_block_in_a_wrapper_leaves_the_blocks_of_its_model_as_they_were_found():
    blocks = [CheckpointModule(mlp(1)) for _ in range(2)]
    for block in blocks:
        block.module.compile(backend="eager")
    checkpointer, model = Checkpointer(Uniform(1)), nn.Sequential(*blocks)
    assert checkpointer.bind(model) is checkpointer.bind(model)
