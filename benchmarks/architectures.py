"""The models that we measure. Nothing is downloaded."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import timm
import torch
import torchvision
import transformers
from fastai.vision.learner import create_unet_model
from fastai.vision.models.xresnet import xresnet34
from torch import Tensor, nn


@dataclass
class Workload:
    """A model and a batch, with the modules that an expert would checkpoint by hand."""

    model: nn.Module
    batch: Tensor
    blocks: list[nn.Module] = field(default_factory=list)
    stages: list[nn.Sequential] = field(default_factory=list)


def _of_class(model: nn.Module, *names: str) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in names]


def resnet50(frozen: bool = False) -> Workload:
    """The body of a ResNet-50. Frozen, only its batch norm trains, as at the start of fine_tune."""
    layers = list(torchvision.models.resnet50().children())
    stem, stages = nn.Sequential(*layers[:4]), layers[4:8]
    model = nn.Sequential(stem, *stages)
    for layer in _of_class(model, "Conv2d"):
        layer.requires_grad_(not frozen)
    blocks = [stem, *(block for stage in stages for block in stage)]
    return Workload(model, torch.randn(8, 3, 224, 224), blocks, stages)


def _timm(name: str, *block_classes: str, size: int = 64) -> Workload:
    sized = {"img_size": size} if name.startswith(("vit", "swin")) else {}
    model = timm.create_model(name, num_classes=10, **sized)
    return Workload(model, torch.randn(8, 3, size, size), _of_class(model, *block_classes))


def vgg() -> Workload:
    """The convolutions of VGG-11 with batch norm."""
    model = torchvision.models.vgg11_bn(init_weights=False, num_classes=10).features
    size = 96
    return Workload(model, torch.randn(8, 3, size, size))


def xresnet() -> Workload:
    """fastai's xresnet34."""
    model, size = xresnet34(pretrained=False), 96
    return Workload(
        model, torch.randn(8, 3, size, size), [*list(model)[:3], *_of_class(model, "ResBlock")]
    )


def unet(self_attention: bool = False) -> Workload:
    """fastai's U-Net on a ResNet-18."""
    size = 96
    arch = torchvision.models.resnet18
    model = create_unet_model(
        arch, 4, (size, size), pretrained=False, self_attention=self_attention
    )
    blocks = _of_class(model, "BasicBlock", "UnetBlock", "ResBlock")
    return Workload(model.train(), torch.randn(4, 3, size, size), blocks)


def distilbert() -> Workload:
    """A narrow DistilBERT for classification, with a small vocabulary."""
    sizes = {"dim": 96, "hidden_dim": 384}
    config = transformers.DistilBertConfig(vocab_size=2000, **sizes)
    model = transformers.DistilBertForSequenceClassification(config).train()
    batch = torch.randint(1, 2000, (4, 64))
    return Workload(model, batch, _of_class(model, "TransformerBlock"))


def gpt2() -> Workload:
    """A six-layer GPT-2, with a small vocabulary."""
    config = transformers.GPT2Config(vocab_size=500, n_layer=6, n_embd=96, use_cache=False)
    config.bos_token_id = config.eos_token_id = 0
    model = transformers.GPT2LMHeadModel(config).train()
    batch = torch.randint(1, 500, (4, 64))
    return Workload(model, batch, _of_class(model, "GPT2Block"))


ARCHITECTURES: dict[str, Callable[..., Workload]] = {
    "densenet121": partial(_timm, "densenet121", "DenseLayer"),
    "vgg11_bn": vgg,
    "efficientnet_b0": partial(
        _timm, "efficientnet_b0", "DepthwiseSeparableConv", "InvertedResidual"
    ),
    "convnext_nano": partial(_timm, "convnext_nano", "ConvNeXtBlock"),
    "mobilenetv3_large": partial(
        _timm, "mobilenetv3_large_100", "DepthwiseSeparableConv", "InvertedResidual"
    ),
    "swin_tiny": partial(_timm, "swin_tiny_patch4_window7_224", "SwinTransformerBlock"),
    "vit_small": partial(_timm, "vit_small_patch16_224", "Block"),
    "xresnet34": xresnet,
    "unet18": unet,
    "unet18_attention": partial(unet, self_attention=True),
    "distilbert": distilbert,
    "gpt2": gpt2,
}
