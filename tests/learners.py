"""Small real Learners."""

import torch
from fastai.callback.all import Callback, ProgressCallback
from fastai.data.core import Datasets
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from fastai.torch_core import TensorImage
from fasttransform import Transform

from benchmarks.measure import peak_bytes
from tests.helpers import assert_identical, convnet, nbytes, replaying, seed, snapshot


class Lookup(Transform):
    def __init__(self, items):
        self.items = items

    def encodes(self, index):
        return self.items[index]


def image_loaders(count=24, size=16, bs=8, masks=False, **options):
    generator = torch.Generator().manual_seed(1)
    images = torch.randn(count, 3, size, size, generator=generator)
    labels = torch.randint(3, (count, size, size) if masks else (count,), generator=generator)
    getters = [[Lookup(list(map(TensorImage, images)))], [Lookup(labels)]]
    data = Datasets(range(count), getters, splits=[list(range(count)), list(range(bs))])
    dls = data.dataloaders(bs=bs, num_workers=0, device="cpu", **options)
    dls.c, dls.train_ds.loss_func = 3, CrossEntropyLossFlat(axis=1 if masks else -1)
    return dls


def quiet(learn):
    learn.logger = lambda _: None
    return learn.remove_cb(ProgressCallback)


def image_learner(*cbs, make=convnet, loaders=None, **options):
    seed()
    dls = image_loaders(**(loaders or {}))
    return quiet(Learner(dls, make(), CrossEntropyLossFlat(), metrics=accuracy, cbs=cbs, **options))


def failing_at(event, error=torch.OutOfMemoryError, order=0):
    """A callback that raises `error` at `event`."""

    def fail(_):
        raise error("stop")

    return type("Fail", (Callback,), {event: fail, "order": order})()


def outcome(learn):
    return [*snapshot(learn.model), *getattr(learn.recorder, "losses", [])]


def assert_same_outcome(make_plain, make_ours, workflow, replays=True):
    """`workflow` may return more tensors to compare. Return our learner."""
    results = []
    for make in (make_plain, make_ours):
        seed()
        learn = make()
        with replaying(replays and make is make_ours):
            results.append([*(workflow(learn) or []), *outcome(learn)])
    assert_identical(*results)
    return learn


def true_peak(learn, epochs=1):
    """All tensor memory of a first fit, as the allocator sees it."""
    weights = nbytes(learn.model.state_dict().values())
    return weights + peak_bytes(lambda: learn.fit(epochs))
