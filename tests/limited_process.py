"""Train with and without a budget, in a process that the kernel allows 500 MB more."""

import resource
from functools import partial

import psutil
import torch

from fastai_ckpt import GradientCheckpointCallback
from tests.helpers import convnet
from tests.learners import image_learner

torch.set_num_threads(1)
limit = psutil.Process().memory_info().data + 500_000_000
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
for name, cbs in (("checkpointed", [GradientCheckpointCallback(budget="150MB")]), ("plain", [])):
    learn = image_learner(
        *cbs, make=partial(convnet, 24), loaders={"count": 32, "size": 128, "bs": 16}
    )
    try:
        learn.fit(1)
        print(f"{name}: finished")
    except (RuntimeError, MemoryError):
        print(f"{name}: died")
