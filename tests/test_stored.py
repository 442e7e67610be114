"""What users stored with a released version still opens and works.

Each `data/stored_by_*.zip` holds a pickle of each public object, made by the commit in its name.
"""

import io
import pickle
import re
import sys
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import fastai_ckpt as ck
from fastai_ckpt.aliases import MOVED
from tests.helpers import assert_identical, convnet, loss_of, mlp
from tests.learners import image_learner, quiet

pytestmark = pytest.mark.filterwarnings("ignore::fastai_ckpt.CheckpointWarning")
DATA = Path(__file__).with_name("data")
small_convnet = partial(convnet, 3)


def read(release, name):
    with zipfile.ZipFile(DATA / f"stored_by_{release}.zip") as archive:
        return archive.read(name)


@pytest.fixture(params=["b592b0d", "c59a064", "f1836fd"])
def release(request):
    return request.param


@pytest.fixture
def stored(release):
    return lambda name: pickle.loads(read(release, f"{name}.pkl"))


def gradients(model, stored):
    loss_of(model(stored("reference")[0])).backward()
    return [weight.grad for weight in model.parameters()]


def plain_gradients(stored):
    model = mlp(4)
    model.load_state_dict(stored("reference")[1])
    return gradients(model, stored)


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("module", "num_segments=2"),
        ("module_with_budget", "MemoryAware(budget='50%')"),
        ("stage", "num_segments=4"),
        ("body", "Segments(n=2)"),
        ("copied_under_manager", "Uniform(interval=2)"),
    ],
)
def test_models_go_on_checkpointing(name, strategy, stored, release):
    model = stored(name)
    model.load_state_dict(stored("reference")[1])
    assert_identical(gradients(model, stored), plain_gradients(stored))
    plan = model.plan if hasattr(model, "plan") else model.forward.checkpointer.scheduler.plan
    assert repr(plan.strategy) == (
        "num_segments=1" if (name, release) == ("stage", "b592b0d") else strategy
    )


def test_a_manager_and_its_statistics(stored, release):
    earlier = 2 if release == "f1836fd" else 0  # replays that it had counted when it was stored
    with stored("manager") as manager:
        assert_identical(gradients(manager.model, stored), plain_gradients(stored))
    assert manager.strategy == ck.Uniform(2) and stored("stats").recompute_count == 2
    assert manager.stats == replace(stored("stats"), recompute_count=earlier + 2)


def test_strategies(stored):
    assert stored("strategies") == [
        ck.NoCheckpointing(),
        ck.Segments(2),
        ck.Uniform(3),
        ck.Logarithmic(1.5),
        ck.Custom([True, False]),
        ck.Custom("layer*"),
        ck.MemoryAware(),
        ck.MemoryAware("6GB"),
        ck.MemoryAware("80%"),
        ck.MemoryAware(ratio=0.4),
    ]


def test_errors_and_functions(stored):
    error, refusal, warning = stored("errors")
    assert (type(error), type(warning)) == (ck.CheckpointError, ck.CheckpointWarning)
    assert (str(refusal), refusal.min_budget, refusal.max_bs) == ("too small", 2000, 3)
    names = ["cnn_learner", "create_body", "layer_config", "unet_learner", "vision_learner"]
    assert stored("functions") == [getattr(ck, name) for name in names]


def test_a_callback_keeps_its_budget_and_its_history(stored):
    callback = stored("callback")
    image_learner(callback, make=small_convnet).fit(1)
    assert callback.plan.budget == 5_000_000
    assert callback.history.fit.tolist() == [0] * 4 + [1] * 4
    assert (callback.history.seconds > 0).all()


def test_a_default_callback_still_defers_to_the_model(stored):
    callback = stored("default_callback")
    assert callback.strategy.ratio == 0.5
    image_learner(callback, make=lambda: ck.CheckpointModule(small_convnet(), 2)).fit(1)
    assert repr(callback.plan.strategy) == "num_segments=2"


def test_plans_print_the_figures_that_they_did(stored):
    plans = stored("plans")
    as_now = [text.replace("budget=5000000", "budget='5MB'") for _, text in plans]
    for (plan, _), then in zip(plans, as_now, strict=True):
        table, _, peaks = then.partition("Predicted peak")
        assert repr(plan).startswith(table)
        for size in re.findall(r"[\d.]+ [kMG]B", peaks.partition("\n")[0]):
            assert size in repr(plan).removeprefix(table)
    assert plans[0][0].budget == 5_000_000 and plans[1][0].table.dropped_bytes.sum() > 0


def test_a_report_prints_plots_and_its_strategy_trains(stored, release):
    report, text = stored("report")
    rows = zip(text.splitlines()[: len(report.table) + 2], repr(report).splitlines(), strict=False)
    assert all(now.startswith(then) for then, now in rows)
    sizes = {"b592b0d": (13, 5), "c59a064": (13, 4), "f1836fd": (11, 4)}
    assert (report.max_bs, report.max_bs_plain) == sizes[release]
    assert "budget (1 MB)" in report.plot().get_legend_handles_labels()[1]
    callback = ck.GradientCheckpointCallback(report.strategy)
    image_learner(callback, make=small_convnet).fit(1)
    assert callback.plan.peak_bytes <= 1e6


@pytest.mark.skipif(sys.platform == "win32", reason="a learner holds a PosixPath")
def test_a_learner_goes_on_checkpointing_and_its_weights_load_into_a_plain_model(stored, release):
    learn, plain = quiet(stored("learner")), small_convnet()
    plain.load_state_dict(
        torch.load(io.BytesIO(read(release, "weights.pth")), weights_only=False)["model"]
    )
    assert_identical(list(plain.parameters()), list(learn.model.parameters()))
    learn.fit(1)
    assert (
        learn.gradient_checkpoint.history.checkpointing.sum()
        == {"b592b0d": 4, "c59a064": 6, "f1836fd": 6}[release]
    )
    assert learn.gradient_checkpoint.plan.table.dropped_bytes.sum() > 0


@pytest.mark.parametrize("release", ["c59a064", "f1836fd"])
def test_aims_and_the_callbacks_of_other_loops(stored, release):
    from tests.test_loops import fit, trainer

    assert stored("aims") == [ck.MemoryAware("low"), ck.MemoryAware("min", exact=False)]
    trainer("out", callback := stored("trainer_callback")).train()
    assert callback.history.fit.tolist() == [0] * 8 + [1] * 8
    assert callback.plan.strategy == ck.MemoryAware("low")
    fit("out", callback := stored("lightning_callback"), epochs=1)
    assert callback.plan.strategy.ratio == 0.6 and callback.history.checkpointing.all()


def test_a_manager_can_be_stored_in_the_middle_of_a_step():
    with ck.CheckpointManager(model := mlp(), ck.Uniform(2)) as manager:
        loss_of(model(torch.randn(4, 16))).backward()
        waiting = model(torch.randn(4, 16))
    twin = pickle.loads(pickle.dumps(manager))
    assert waiting.requires_grad and twin.stats.current_bytes == 0
    assert twin.stats.peak_bytes == manager.stats.peak_bytes > 0


def test_what_version_0_1_pickled():
    contents = pickle.loads((DATA / "pickled_by_0.1.pkl").read_bytes())
    wrapped, body, stage, callback, strategies, x, expected = contents
    for model in (wrapped, body, stage):
        assert torch.allclose(model(x), expected)
    assert wrapped.plan is not None and len(callback.history) == 4 and ck.Uniform(2) in strategies
    image_learner(callback).fit(1)
    assert len(callback.history) == 8


def test_every_old_name_leads_somewhere():
    for module, names in MOVED.items():
        for name in names:
            assert callable(pickle.loads(f"cfastai_ckpt.{module}\n{name}\n.".encode()))
