"""What each loop tells its user of the gain, unasked."""

import copy
import gc
import pickle
import re
import weakref

import pytest
import torch
from fastai.tabular.model import TabularModel
from torch import nn

from fastai_ckpt import (
    BudgetError,
    CheckpointManager,
    CheckpointModule,
    GradientCheckpointCallback,
    Uniform,
)
from fastai_ckpt.backends.cpu import CpuMeter
from fastai_ckpt.planning import progress
from fastai_ckpt.sizes import format_size, parse_size
from tests.helpers import convnet, loss_of, mlp, nbytes, step_peak
from tests.learners import image_learner, true_peak

pytestmark = pytest.mark.filterwarnings("ignore::fastai_ckpt.CheckpointWarning")
LINE = re.compile(
    r"fastai_ckpt: the peak is (.+?), where plain training needs (.+?)\. No checkpointing can "
    r"drop (.+?) of it.* about ([\d.]+)x the time\."
)


def summaries(capsys):
    found = LINE.findall(capsys.readouterr().err)
    return [(*map(parse_size, sizes), float(time)) for *sizes, time in found]


def train(model, optimizer, steps=3):
    for _ in range(steps):
        loss_of(model(torch.randn(4000, 16))).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_learner_is_told_once_for_each_set_of_weights_that_train(capsys):
    plain = true_peak(image_learner(loaders={"size": 64}))
    learn = image_learner(callback := GradientCheckpointCallback(), loaders={"size": 64})
    ours = true_peak(learn, epochs=2)
    ((peak, plain_peak, fixed, time),) = summaries(capsys)
    assert (peak, plain_peak) == pytest.approx((ours, plain), rel=0.05)
    assert 4 * nbytes(learn.model.parameters()) < fixed < peak and time >= 1
    assert f"the peak is {format_size(peak)}" in repr(callback.plan)
    learn.model[0].requires_grad_(False).zero_grad()
    learn.fit(1)
    assert len(summaries(capsys)) == 1


def test_it_can_be_turned_off_even_for_a_model_that_checkpoints_itself(capsys):
    make = lambda: CheckpointModule(convnet(), 2)  # noqa: E731
    image_learner(GradientCheckpointCallback(summary=False), make=make).fit(1)
    train(model := CheckpointModule(mlp(), summary=False), torch.optim.SGD(model.parameters()))
    assert not capsys.readouterr().err
    image_learner(GradientCheckpointCallback(), make=make).fit(1)
    assert len(summaries(capsys)) == 1


@pytest.mark.parametrize(("kind", "copies"), [(torch.optim.SGD, 2), (torch.optim.Adam, 4)])
def test_a_loop_of_ones_own_is_told_with_the_state_that_its_optimizer_has(kind, copies, capsys):
    with CheckpointManager(model := mlp(depth=8), "low"):
        train(model, kind(model.parameters()))
    ((_, _, fixed, _),) = summaries(capsys)
    assert fixed == pytest.approx(copies * nbytes(model.parameters()) + 4000 * 16 * 4, rel=0.005)


def test_blocks_that_are_wrapped_one_by_one_say_nothing_of_the_whole(capsys):
    model = nn.Sequential(*[CheckpointModule(mlp(depth=2)) for _ in range(6)])
    train(model, torch.optim.SGD(model.parameters()))
    assert not summaries(capsys) and model[3].history.empty


def test_a_module_has_a_row_of_history_for_each_step():
    model, batch = CheckpointModule(mlp(depth=8), Uniform(2)), torch.randn(4000, 16)
    true = step_peak(model, batch)
    before = len(model.history)
    (loss_of(model(batch)) + loss_of(model(batch))).backward()
    with torch.no_grad():
        model(batch)
    history = model.history
    assert list(history) == list(GradientCheckpointCallback().history)
    assert history.batch.tolist() == list(range(before + 1)) and history.training.all()
    single, double = history.peak_bytes[-2:]
    assert single - history.allocated_bytes.iloc[-2] == pytest.approx(true, rel=0.2)
    assert double > single
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        loss_of(twin(batch)).backward()
        assert len(twin.history) == 1


def test_a_module_that_is_collected_in_mid_step_does_not_disturb_another(monkeypatch):
    def count_op(*args):
        abandoned.clear()
        gc.collect()
        original(*args)

    model, original = CheckpointModule(mlp(depth=2), 1), CpuMeter.count_op
    abandoned = [CheckpointModule(mlp(depth=2), 1) for _ in range(2)]
    for each in (*abandoned, model):
        loss = loss_of(each(torch.randn(64, 16)))
    monkeypatch.setattr(CpuMeter, "count_op", count_op)
    loss.backward()
    assert not abandoned and model.history.peak_bytes[0] > 0


def test_a_cpus_later_steps_are_measured_one_in_ten():
    model = CheckpointModule(mlp(depth=2))
    train(model, torch.optim.Adam(model.parameters()), steps=21)
    peaks = model.history.peak_bytes.dropna()
    assert list(peaks.index) == [*range(5), 10, 20] and peaks[20] == peaks[4]


def test_an_output_that_is_kept_neither_stops_the_history_nor_holds_its_input():
    model = CheckpointModule(mlp(depth=2))
    kept = model(torch.randn(8, 16))
    train(model, torch.optim.SGD(model.parameters()), steps=4)
    assert len(model.history) == 4 and kept.grad_fn
    alive = weakref.ref(batch := torch.randn(8, 16))
    model(batch)
    del batch
    assert alive() is None


def test_a_refusal_does_not_take_a_tables_columns_for_tokens():
    model = TabularModel([(9, 64)] * 12, 0, 2, [256] * 4)
    with pytest.raises(BudgetError, match="batch size of at most") as refusal:
        CheckpointModule(model, "14MB")(torch.randint(9, (4000, 12)))
    assert "tokens" not in str(refusal.value)


def test_progress_never_runs_backwards(monkeypatch, capsys):
    ticks = iter(range(10**9))
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(ticks) / 10)
    loss_of(CheckpointModule(convnet(), "min")(torch.randn(4, 3, 16, 16))).backward()
    lines = [line for line in capsys.readouterr().err.splitlines() if "planning" in line]
    figures = [list(map(int, re.findall(r"\d+", line))) for line in lines]
    assert len(figures) > 2 and figures == sorted(figures)


def test_a_model_that_follows_a_small_one_is_told_too(capsys):
    model = nn.Sequential(nn.Linear(16, 16), CheckpointModule(mlp(8), "low"))
    train(model, torch.optim.Adam(model.parameters()))
    assert len(summaries(capsys)) == 1
