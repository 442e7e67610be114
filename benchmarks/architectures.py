"""The models that we measure. Nothing is downloaded."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import timm
import torch
import torchvision
import transformers
from fastai.text.learner import get_text_classifier
from fastai.text.models.awdlstm import AWD_LSTM, awd_lstm_clas_config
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
    switch: Callable[[], object] | None = None  # turns on the model's own checkpointing


def loss_of(output: Tensor) -> Tensor:
    """Any loss will do."""
    return getattr(output, "logits", output).float().square().mean()


class _Calling(nn.Module):
    """A model that wants more than a batch, or returns more than a tensor."""

    def __init__(self, model: nn.Module, call: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self._call = model.train(), call

    def forward(self, batch: Tensor) -> Tensor:
        return self._call(self.model, batch)


def _of_class(model: nn.Module, *names: str) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in names]


def resnet50() -> Workload:
    """The body of a ResNet-50."""
    layers = list(torchvision.models.resnet50().children())
    stem, stages = nn.Sequential(*layers[:4]), layers[4:8]
    model = nn.Sequential(stem, *stages)
    blocks = [stem, *(block for stage in stages for block in stage)]
    return Workload(model, torch.randn(8, 3, 224, 224), blocks, stages)


def _with_its_loss(model: nn.Module) -> nn.Module:
    return _Calling(model, lambda model, x: model(x, labels=x, use_cache=False).loss)


def llama(vocabulary: int = 32_000, length: int = 512) -> Workload:
    """A small language model, with its own loss."""
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 8}
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_attention_heads=4, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(1, vocabulary, (2, length))
    switch = model.gradient_checkpointing_enable
    return Workload(_with_its_loss(model), tokens, list(model.model.layers), switch=switch)


def lora_llama() -> Workload:
    """The same with a small vocabulary, and LoRA."""
    workload, peft = llama(1000), importlib.import_module("peft")
    peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=["q_proj", "v_proj"]), workload.model.model
    )
    return workload


def qlora_llama(small: bool = False) -> Workload:
    """The same on the 4-bit layers of bitsandbytes."""
    workload, bitsandbytes = (
        llama(1000, 64 if small else 512),
        importlib.import_module("bitsandbytes"),
    )
    model, peft = workload.model.model, importlib.import_module("peft")
    for parent in list(model.model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear):
                sizes = layer.in_features, layer.out_features
                packed = bitsandbytes.nn.Linear4bit(*sizes, False, torch.float32, quant_type="nf4")
                packed.load_state_dict(layer.state_dict())
                setattr(parent, name, packed.to("cpu"))  # which quantizes it
    model.is_loaded_in_4bit = True
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj", "v_proj"]), model)
    return workload


def awd_lstm(small: bool = False) -> Workload:
    """fastai's text classifier, narrow, on documents of several windows."""
    width, length = (64, 240) if small else (256, 576)
    config = awd_lstm_clas_config | {"emb_sz": width // 2, "n_hid": width}
    model = get_text_classifier(AWD_LSTM, 500, 2, seq_len=length // 8, config=config)
    classifier = _Calling(model, lambda model, x: model(x)[0])
    return Workload(classifier, torch.randint(2, 500, (16, length)), list(model[0].module.rnns))


def mamba() -> Workload:
    """Two layers, whose scan is hundreds of tiny operators."""
    config = transformers.MambaConfig(vocab_size=500, hidden_size=64, num_hidden_layers=2)
    return Workload(
        _with_its_loss(transformers.MambaForCausalLM(config)), torch.randint(1, 500, (2, 128))
    )


def unet34() -> Workload:
    """fastai's U-Net on a ResNet-34."""
    model = create_unet_model(torchvision.models.resnet34, 4, (128, 128), pretrained=False).train()
    return Workload(model, torch.randn(4, 3, 128, 128), _of_class(model, "BasicBlock", "UnetBlock"))


def diffusion_unet() -> Workload:
    """diffusers' U-Net, with attention at its lowest resolution."""
    model = importlib.import_module("diffusers").UNet2DModel(
        block_out_channels=(32, 64, 128),
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
    )
    denoiser = _Calling(model, lambda model, x: model(x, 10).sample)
    return Workload(denoiser, torch.randn(8, 3, 32, 32), switch=model.enable_gradient_checkpointing)


def vit_tiny() -> Workload:
    """timm's smallest ViT."""
    model = timm.create_model("vit_tiny_patch16_224")
    return Workload(
        model, torch.randn(4, 3, 224, 224), list(model.blocks), switch=model.set_grad_checkpointing
    )


def _timm(name: str, *block_classes: str, small: bool = False) -> Workload:
    transformer = name.startswith(("vit", "swin"))
    count, size = (8, 64) if small else (4, 224)
    model = timm.create_model(name, num_classes=10, **{"img_size": size} if transformer else {})
    return Workload(model, torch.randn(count, 3, size, size), _of_class(model, *block_classes))


def _images(small: bool) -> Tensor:
    return torch.randn(8, 3, 96, 96) if small else torch.randn(4, 3, 224, 224)


def vgg(small: bool = False) -> Workload:
    """The convolutions of VGG-11 with batch norm."""
    model = torchvision.models.vgg11_bn(init_weights=False, num_classes=10).features
    return Workload(model, _images(small))


def xresnet(small: bool = False) -> Workload:
    """fastai's xresnet34."""
    model = xresnet34(pretrained=False)
    return Workload(model, _images(small), [*list(model)[:3], *_of_class(model, "ResBlock")])


def unet(self_attention: bool = False, small: bool = False) -> Workload:
    """fastai's U-Net on a ResNet-18."""
    arch, size = torchvision.models.resnet18, (96, 96) if small else (128, 128)
    model = create_unet_model(arch, 4, size, pretrained=False, self_attention=self_attention)
    blocks = _of_class(model, "BasicBlock", "UnetBlock", "ResBlock")
    return Workload(model.train(), torch.randn(4 if small else 2, 3, *size), blocks)


def distilbert(small: bool = False) -> Workload:
    """A narrow DistilBERT for classification, with a small vocabulary."""
    width, length = (96, 64) if small else (384, 256)
    config = transformers.DistilBertConfig(vocab_size=2000, dim=width, hidden_dim=4 * width)
    model = transformers.DistilBertForSequenceClassification(config).train()
    batch = torch.randint(1, 2000, (4, length))
    return Workload(model, batch, _of_class(model, "TransformerBlock"))


def gpt2(small: bool = False) -> Workload:
    """A narrow, six-layer GPT-2, with a small vocabulary."""
    width, length = (96, 64) if small else (384, 256)
    config = transformers.GPT2Config(
        vocab_size=500, bos_token_id=0, eos_token_id=0, n_layer=6, n_embd=width, use_cache=False
    )
    model = transformers.GPT2LMHeadModel(config).train()
    return Workload(model, torch.randint(1, 500, (4, length)), _of_class(model, "GPT2Block"))


# The tests ask for each with `small=True`.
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


def _layers(*makers: Callable[[], nn.Module]) -> Callable[[], nn.Module]:
    return lambda: nn.Sequential(*(make() for make in makers))


_linear, _norm = partial(nn.Linear, 16, 16), partial(nn.LayerNorm, 16)
# Each block, and the shape of one sample.
TINY_BLOCKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "Linear, ReLU": (_layers(_linear, nn.ReLU), (16,)),
    "Linear, LayerNorm, GELU": (_layers(_linear, _norm, nn.GELU), (16,)),
    "LayerNorm, Linear, GELU, Linear": (_layers(_norm, _linear, nn.GELU, _linear), (16,)),
    "ResNet's BasicBlock": (partial(torchvision.models.resnet.BasicBlock, 4, 4), (4, 4, 4)),
    "TransformerEncoderLayer": (
        partial(nn.TransformerEncoderLayer, 16, 2, 32, batch_first=True),
        (4, 16),
    ),
}


def chain(block: str, depth: int, bs: int) -> Workload:
    """`depth` of the `TINY_BLOCKS` that is called `block`."""
    make, shape = TINY_BLOCKS[block]
    blocks = [make() for _ in range(depth)]
    return Workload(nn.Sequential(*blocks), torch.randn(bs, *shape), blocks)
