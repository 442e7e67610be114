"""`memory_find`, checked against the training that it predicts."""

import math
import platform
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.text.data import LMDataLoader
from fastai.vision.gan import GANLearner, basic_critic, basic_generator
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from fastai_ckpt import BudgetError, GradientCheckpointCallback, MemoryAware
from fastai_ckpt.backends.registry import HOST
from fastai_ckpt.integrations.fastai import finder
from fastai_ckpt.measure import kernels
from fastai_ckpt.planning import progress
from fastai_ckpt.planning.cost_model import StaticMemory
from fastai_ckpt.planning.forecast import Forecast
from fastai_ckpt.planning.limits import within_budget
from fastai_ckpt.planning.progress import Progress
from fastai_ckpt.report.finder import report_on
from tests.helpers import Lambda, assert_identical, convnet, mlp, seed, snapshot
from tests.learners import image_learner, outcome, quiet, true_peak
from tests.traces import made_up


def test_it_leaves_the_learner_as_it_was():
    reference, learn = (image_learner(MixUp(), make=partial(convnet, 2)) for _ in range(2))
    seed()
    reference.fit(1)
    seed()
    learn.memory_find()
    learn.fit(1)
    assert_identical(outcome(learn), outcome(reference))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
@pytest.mark.parametrize("frugal", [True, False])
def test_it_leaves_the_allocator_as_it_was(frugal, monkeypatch):
    class Watch(Callback):
        def after_pred(self):
            during.append(HOST.frugal)

    # Planning tunes the allocator by what is free, and here that is always the other way.
    monkeypatch.setattr(
        MemoryAware, "prepare", lambda *_: HOST.make_room(0 if frugal else math.inf)
    )
    during, HOST.frugal = [], frugal
    image_learner(Watch(), make=partial(convnet, 1)).memory_find(show_plot=False)
    assert (set(during), HOST.frugal) == ({not frugal}, frugal)
    HOST.frugal = False


def test_it_predicts_peaks_and_batch_sizes(monkeypatch):
    def learner(*cbs, bs=16):
        loaders = {"count": 2 * bs, "size": 32, "bs": bs}
        return image_learner(*cbs, make=partial(convnet, 8, 16), loaders=loaders)

    monkeypatch.setattr(kernels, "_known", {})  # were it to fill up, kernels would be timed anew
    report = learner().memory_find("25MB")
    assert len(report.table) >= 5
    assert "estimated" in repr(report) and "estimated" in report._repr_html_()
    for row in report.table.itertuples():
        measured = true_peak(learner(GradientCheckpointCallback(row.strategy)))
        assert measured <= row.peak_bytes <= 1.05 * measured
    assert 0 < report.max_bs_plain < 16 < report.max_bs
    assert 20e6 < true_peak(learner(bs=report.max_bs_plain)) <= 25e6
    assert true_peak(learner(GradientCheckpointCallback(report.strategy), bs=report.max_bs)) <= 25e6


@settings(max_examples=4)
@example(18, 25, 0.6, 1.0)  # a search within the peak of a plan misses that plan
@given(st.integers(10, 18), st.integers(0, 1000), st.floats(0.4, 0.9), st.sampled_from([1.0, 1.1]))
def test_each_row_is_the_plan_that_its_strategy_gets(count, seed, share, fragmentation):
    costs = made_up(count, seed)
    costs.time_steps[0].seconds = 100
    forecast = Forecast(costs, StaticMemory(100, 100, 200, 10, 0, 0, 0), fragmentation, bs=8)
    report = report_on(forecast, int(share * forecast.plain_peak))
    assert len(report.table) > 2
    for row in report.table[1:].itertuples():
        budget = row.strategy.budget
        simulation = within_budget(forecast, budget, Progress())
        assert row.peak_bytes == forecast.peak(simulation)
        assert row.estimated_time == 1 + (simulation.seconds + 1e-4 * count) / 100
        assert row.fits == (budget <= report.budget)
        assert row.fits == (forecast.budget_for(row.peak_bytes) <= report.budget)


def sequence_learner(samples, bs, loss=F.mse_loss, **options):
    dls = DataLoaders.from_dsets(
        samples, samples[:2], bs=bs, num_workers=0, device="cpu", **options
    )
    return quiet(Learner(dls, mlp(6, 32), loss))


def trained_peak(learn, report):
    return true_peak(learn.add_cb(GradientCheckpointCallback(report.strategy)))


def test_a_suggestion_holds_for_a_loss_that_grows_with_the_square_of_the_batch():
    def learner(bs):
        return sequence_learner(samples, bs, lambda y, _: (y @ y.T).log_softmax(1).mean())

    samples = [(row, 0) for row in torch.randn(3000, 32)]
    report = learner(16).memory_find("10MB", show_plot=False)
    assert 8e6 < trained_peak(learner(report.max_bs), report) <= 10e6


def test_a_suggestion_holds_for_the_longest_sample_even_in_the_batch_that_is_dropped():
    def learner(bs):
        def pad(items):
            return (nn.utils.rnn.pad_sequence([x for x, _ in items], batch_first=True),) * 2

        return sequence_learner(samples, bs, create_batch=pad, shuffle=False, drop_last=True)

    samples = [(torch.randn(length, 32), 0) for length in [8] * 96 + [200]]
    report = learner(8).memory_find("8MB", show_plot=False)
    samples.reverse()
    assert 6e6 < trained_peak(learner(report.max_bs), report) <= 8e6


def test_it_stops_at_the_size_of_the_data_and_says_that_plain_training_fits():
    report = image_learner(make=partial(convnet, 1)).memory_find("1GB", show_plot=False)
    assert report.max_bs == 24 and "Plain training fits all 24 samples" in repr(report)


def test_each_row_shows_a_setting_that_reads_back_as_its_strategy():
    report = image_learner().memory_find("1.5MB", show_plot=False)
    for line, strategy in zip(
        repr(report).splitlines()[2:], report.table.strategy[1:], strict=False
    ):
        assert re.fullmatch(r"budget='[\d.]{1,4}[kM]B'", setting := line.split()[-1])
        assert eval(f"MemoryAware({setting})") == strategy


def test_a_frozen_learner_gets_a_size_that_fits_both_states_and_mixup():
    def learner(bs):
        def make():
            return nn.Sequential(convnet(4, 16, 8).requires_grad_(False), nn.Linear(8, 3))

        loaders = {"count": 96, "size": 32, "bs": bs}
        groups = lambda model: [list(part.parameters()) for part in model]  # noqa: E731
        learn = image_learner(make=make, loaders=loaders, splitter=groups, train_bn=False)
        learn.freeze()
        return learn

    learn = learner(8)
    before = [weight.requires_grad for weight in learn.model.parameters()]
    report = learn.memory_find("16MB")
    assert before == [weight.requires_grad for weight in learn.model.parameters()]
    assert "Frozen, a batch" in repr(report) and "Unfrozen, a batch" in repr(report)
    (learn := learner(report.max_bs)).unfreeze()
    assert 13e6 < trained_peak(learn.add_cb(MixUp()), report) <= 16e6


def test_it_counts_the_callbacks_that_it_is_given_and_takes_them_off_again():
    class Teacher(Callback):
        def __init__(self):
            self.weights = torch.ones(250_000)

    learn = image_learner(make=partial(convnet, 2))
    reports = [learn.memory_find("9MB", show_plot=False, cbs=cbs) for cbs in (Teacher(), None)]
    assert reports[0].table.peak_bytes[0] - reports[1].table.peak_bytes[0] >= 1e6


def test_it_shows_one_bar_that_only_goes_forward(monkeypatch, capsys):
    shown, bar = [], finder.progress_bar
    monkeypatch.setattr(bar, "on_update", lambda self, done, *_: shown.append((id(self), done)))
    monkeypatch.setattr(progress, "PATIENCE", 0)
    image_learner(make=lambda: convnet(2)).memory_find("1MB", show_plot=False)
    assert len(dict(shown)) == 1 and shown == sorted(shown) and shown[-1][1] > 0
    assert "is planning" not in capsys.readouterr().err


@pytest.mark.parametrize("shape", [(), (8, 1, 1)])
def test_it_and_a_refused_batch_put_back_a_buffer_whose_data_the_pass_replaces(shape):
    def remember(self, x):
        self.mean.data = self.mean + x.detach().mean()
        return x - self.mean

    (layer := Lambda(remember)).register_buffer("mean", torch.zeros(shape))
    (learn := image_learner(make=lambda: convnet(2).insert(1, layer))).memory_find(show_plot=False)
    assert not layer.mean.any()
    with pytest.raises(BudgetError):
        learn.fit(1, cbs=GradientCheckpointCallback("10kB"))
    assert not layer.mean.any()


def gan():
    pairs = list(zip(torch.randn(24, 100), torch.randn(24, 3, 16, 16), strict=True))
    dls = DataLoaders.from_dsets(pairs, pairs[:4], bs=4, num_workers=0, device="cpu")
    return GANLearner.wgan(dls, basic_generator(16, 3), basic_critic(16, 3), show_img=False)


def language_model():
    texts = list(torch.randint(20, (30, 17)))
    dls = DataLoaders(*[LMDataLoader(texts, bs=4, seq_len=16, shuffle=s) for s in (True, False)])
    model = nn.Sequential(nn.Embedding(20, 16), mlp(), nn.Linear(16, 20))
    return Learner(dls.cpu(), model, CrossEntropyLossFlat())


@pytest.mark.filterwarnings("ignore:You are shadowing")
@pytest.mark.parametrize("make", [gan, language_model])
def test_the_fit_after_it_is_the_fit_without_it(make):
    def fit(finds):
        seed()
        learn = quiet(make())
        if finds:
            learn.memory_find("1GB", show_plot=False)
        before = snapshot(learn.model)
        learn.fit(1)
        return before + snapshot(learn.model)

    assert_identical(fit(finds=True), fit(finds=False))
