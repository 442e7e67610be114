"""Gradient checkpointing for fastai: a fraction of the memory, with bit-identical results.

The names below are the public API. The modules that they come from are internal.
"""

import importlib
from typing import TYPE_CHECKING

from .aliases import register_aliases
from .errors import BudgetError, CheckpointError, CheckpointWarning, RoundingWarning
from .integrations.fastai import finder as _finder  # noqa: F401  (it adds Learner.memory_find)
from .integrations.fastai.callback import GradientCheckpointCallback
from .manager import CheckpointManager
from .module import CheckpointModule
from .operators.purity import allow_replay, never_replay
from .pipeline import GradientCheckpointWrapper
from .report.finder import MemoryReport
from .report.plan import Plan
from .strategies.base import Strategy
from .strategies.by_block import Custom, Logarithmic, NoCheckpointing, Segments, Uniform
from .strategies.memory_aware import MemoryAware

if TYPE_CHECKING:
    from .cli.check import check
    from .integrations.fastai.vision import (
        cnn_learner,
        create_body,
        layer_config,
        unet_learner,
        vision_learner,
    )

__version__ = "0.3.0"

__all__ = [
    "BudgetError",
    "CheckpointError",
    "CheckpointManager",
    "CheckpointModule",
    "CheckpointWarning",
    "Custom",
    "GradientCheckpointCallback",
    "GradientCheckpointWrapper",
    "Logarithmic",
    "MemoryAware",
    "MemoryReport",
    "NoCheckpointing",
    "Plan",
    "RoundingWarning",
    "Segments",
    "Strategy",
    "Uniform",
    "allow_replay",
    "check",
    "cnn_learner",
    "create_body",
    "layer_config",
    "never_replay",
    "unet_learner",
    "vision_learner",
]

# These need torchvision, which takes seconds to load, so they wait until they are asked for.
_LAZY = {
    "check": ".cli.check",
    **dict.fromkeys(
        ("cnn_learner", "create_body", "layer_config", "unet_learner", "vision_learner"),
        ".integrations.fastai.vision",
    ),
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


register_aliases()
