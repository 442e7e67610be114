"""fastai's workflows, each compared with plain fastai."""

import copy
import gc
import itertools
import pickle
import subprocess
import sys
import tracemalloc
import warnings
import weakref
from functools import partial
from pathlib import Path

import fastai.vision.all as fastai
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from fastai.callback.tensorboard import TensorBoardCallback
from fastai.tabular.all import Categorify, TabularDataLoaders, tabular_learner
from fastai.text.all import (
    AWD_LSTM,
    LMDataLoader,
    LMLearner,
    awd_lstm_lm_config,
    get_language_model,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import fastai_ckpt
from fastai_ckpt import (
    CheckpointModule,
    CheckpointWarning,
    GradientCheckpointCallback,
    MemoryAware,
    Uniform,
)
from fastai_ckpt.report.history import Bytes
from fastai_ckpt.runtime.step import this_thread
from tests.helpers import assert_nothing_left_on, convnet, is_recording, mlp, seed
from tests.learners import (
    assert_same_outcome,
    failing_at,
    image_learner,
    image_loaders,
    quiet,
    true_peak,
)

pytestmark = pytest.mark.filterwarnings("ignore::fastai_ckpt.CheckpointWarning")


def fit_with(make_callback):
    return lambda learn: learn.fit(2, cbs=make_callback())


def autocast(learn):
    with torch.autocast("cpu", torch.bfloat16):
        learn.fit(1)


def freeze_in_stages(learn):
    learn.train_bn, learn.splitter = (
        False,
        lambda model: [fastai.params(part) for part in (model[0], *model[1], model[4])],
    )
    for stage in (-1, -3, 0):
        learn.freeze_to(stage)
        learn.fit_one_cycle(1)


def lr_find(learn):
    learn.lr_find(num_it=12, show_plot=False, suggest_funcs=None)
    learn.fit(1)


def activation_stats(learn):
    learn.fit(1, cbs=(stats := fastai.ActivationStats(with_hist=True)))
    return [layer["hist"] for batch in stats.stats for layer in batch]


def grad_cam(learn):
    layer = learn.model[1][3]
    with (
        fastai.hook_output(layer) as output,
        fastai.hook_output(layer.conv2, grad=True) as gradient,
    ):
        learn.fit(1)
    return [output.stored, gradient.stored[0]]


def inference(learn):
    learn.fit(1)
    assert "Total params" in learn.summary()
    results = [learn.get_preds()[0], learn.tta(n=1)[0], torch.tensor(learn.validate())]
    learn.fit(1)
    return results


def resizing(learn):
    for size in (12, 20):
        learn.dls = image_loaders(count=21, size=size, drop_last=False)
        learn.fit(1)


WORKFLOWS = {
    "accumulation": fit_with(partial(fastai.GradientAccumulation, 16)),
    "clipping": fit_with(partial(fastai.GradientClip, 0.1)),
    "mixup": fit_with(fastai.MixUp),
    "channels last": fit_with(fastai.ChannelsLast),
    "save best": fit_with(fastai.SaveModelCallback),
    "early stopping": fit_with(partial(fastai.EarlyStoppingCallback, "accuracy", patience=0)),
    **{
        workflow.__name__: workflow
        for workflow in (
            autocast,
            freeze_in_stages,
            lr_find,
            activation_stats,
            grad_cam,
            inference,
            resizing,
        )
    },
}


@pytest.mark.parametrize("strategy", [None, Uniform(2)], ids=repr)
@pytest.mark.parametrize("name", WORKFLOWS)
def test_workflow(name, strategy):
    ours = lambda: image_learner(GradientCheckpointCallback(strategy))  # noqa: E731
    callback = assert_same_outcome(image_learner, ours, WORKFLOWS[name]).gradient_checkpoint
    assert callback.history.checkpointing.equals(callback.history.training)
    assert callback.plan.table.dropped_bytes.sum() > 0


@pytest.mark.parametrize("how", ["segments", "callback"])
def test_fine_tune(how):
    def plain():
        return quiet(
            fastai.vision_learner(image_loaders(size=32), fastai.resnet18, pretrained=False)
        )

    def ours():
        if how == "callback":
            return plain().add_cb(GradientCheckpointCallback())
        with warnings.catch_warnings(action="error"):
            dls = image_loaders(size=32)
            return quiet(
                fastai_ckpt.cnn_learner(
                    dls, fastai.resnet18, pretrained=False, checkpoint_segments=4
                )
            )

    learn, reference = assert_same_outcome(plain, ours, lambda learn: learn.fine_tune(1)), plain()
    reference.create_opt()
    assert list(learn.model.state_dict()) == list(reference.model.state_dict())
    assert list(map(len, learn.opt.param_lists)) == list(map(len, reference.opt.param_lists))
    assert learn.gradient_checkpoint.history.fit.unique().tolist() == [0, 1]
    assert learn.gradient_checkpoint.plan.table.dropped_bytes.iloc[0] > 0


def test_unet_learner_with_self_attention():
    def make(function, **options):
        dls = image_loaders(8, 32, 4, masks=True)
        return quiet(
            function(dls, fastai.resnet18, pretrained=False, self_attention=True, **options)
        )

    ours = partial(make, fastai_ckpt.unet_learner, checkpoint_segments=2)
    assert_same_outcome(partial(make, fastai.unet_learner), ours, lambda learn: learn.fit(1))


def text_learner():
    texts = [torch.randint(40, (200,)) for _ in range(2)]
    dls = fastai.DataLoaders(
        *[LMDataLoader(texts, bs=4, seq_len=24, num_workers=0) for _ in range(2)]
    )
    model = get_language_model(AWD_LSTM, 40, awd_lstm_lm_config | {"emb_sz": 16, "n_hid": 16})
    return LMLearner(dls, model, loss_func=fastai.CrossEntropyLossFlat())


def table_learner():
    frame = pd.DataFrame(
        {"kind": list("abcd") * 32, "size": np.random.rand(128), "y": np.random.rand(128)}
    )
    dls = TabularDataLoaders.from_df(frame, ".", [Categorify], ["kind"], ["size"], "y", bs=32)
    return tabular_learner(dls, [32, 32], config={"ps": 0.1})


class Logits(fastai.Callback):
    def after_pred(self):
        self.learn.pred = self.pred.logits


def transformer_learner(kind, config, labels):
    data = [(torch.randint(1, 40, (24,)), torch.randint(2, labels)) for _ in range(8)]
    dls = fastai.DataLoaders.from_dsets(data, data, bs=4, num_workers=0)
    return fastai.Learner(dls, kind(config).train(), fastai.CrossEntropyLossFlat(), cbs=Logits())


OTHER_LEARNERS = {
    "awd_lstm": text_learner,
    "tabular": table_learner,
    "distilbert": lambda: transformer_learner(
        transformers.DistilBertForSequenceClassification,
        transformers.DistilBertConfig(vocab_size=40, dim=32, hidden_dim=64, n_heads=2, n_layers=4),
        (),
    ),
    "gpt2": lambda: transformer_learner(
        transformers.GPT2LMHeadModel,
        transformers.GPT2Config(vocab_size=40, n_embd=32, n_head=2, n_layer=4),
        (24,),
    ),
}


@pytest.mark.parametrize(
    "strategy", [None, pytest.param(Uniform(2), marks=pytest.mark.sweep)], ids=repr
)
@pytest.mark.parametrize("name", OTHER_LEARNERS)
def test_other_learners(name, strategy):
    def plain():
        return quiet(OTHER_LEARNERS[name]())

    def ours():
        learn = plain().add_cb(GradientCheckpointCallback(strategy))
        learn.memory_find(show_plot=False)
        return learn

    learn = assert_same_outcome(plain, ours, lambda learn: learn.fit(2))
    saves = learn.gradient_checkpoint.plan.table.dropped_bytes.sum() > 0
    assert saves or (name, strategy) == ("awd_lstm", None)  # its peak is in the LSTM kernels


class Toggle(fastai.Callback):
    def after_batch(self):
        if self.training:
            self.learn.gradient_checkpoint.enabled = not self.learn.gradient_checkpoint.enabled


@pytest.mark.parametrize("make", [convnet, lambda: CheckpointModule(convnet(), 3)])
def test_toggling_acts_from_the_next_batch(make):
    learn, modes = (
        image_learner(GradientCheckpointCallback(log_memory=False), Toggle(), make=make),
        [],
    )
    learn.model[0].register_forward_hook(lambda *_: modes.append(is_recording()))
    learn.fit(1)
    history = learn.gradient_checkpoint.history
    assert modes == [1, 0, 1, 0] and history.checkpointing.tolist() == [True, False, True, False]
    assert history.peak_bytes.isna().all() and "peak_mem" not in learn.recorder.metric_names


def test_the_last_callback_governs_and_removal_leaves_the_model_as_it_was():
    first, second, third = (GradientCheckpointCallback(s) for s in (Uniform(2), Uniform(3), None))
    learn = image_learner(first, second, third)
    before = [dict(vars(module)).keys() for module in learn.model.modules()]
    learn.logger = (rows := []).extend
    learn.fit(1)
    assert third.plan.strategy == Uniform(3) and first.history.empty
    assert sum(isinstance(each, Bytes) for each in rows) == 1
    assert learn.remove_cb(third).gradient_checkpoint is second and third.plan is second.plan
    learn.remove_cb(GradientCheckpointCallback).fit(1)
    assert [vars(module).keys() for module in learn.model.modules()] == before
    assert len(third.history) == 4


def test_the_recorder_s_values_and_names_are_those_of_plain_training():
    class Column(fastai.Callback):
        order = 57

        def before_fit(self):
            self.recorder.metric_names.insert(-1, "seven")

        def after_validate(self):
            self.recorder.log.append(7)

    def check(self):
        names, recorder = self.recorder.metric_names, self.recorder
        assert len(names) == len(recorder.log) == len(recorder.values[-1]) + 2

    plain, ours = image_learner(), image_learner(GradientCheckpointCallback(Uniform(2)))
    for learn in (plain, ours):
        seed()
        learn.fit(2, cbs=[Column(), fastai.Callback(after_fit=check)])
    assert ours.recorder.values == plain.recorder.values and ours.final_record == plain.final_record
    assert ours.recorder.metric_names == plain.recorder.metric_names


def test_peak_mem_reaches_the_table_the_csv_and_tensorboard(capsys):
    board = TensorBoardCallback("runs", trace_model=False, log_preds=False)
    learn = image_learner(GradientCheckpointCallback(), board)
    learn.logger = print
    learn.add_cbs([fastai.ProgressCallback(), fastai.CSVLogger()]).fit(2)
    history, log = learn.gradient_checkpoint.history, learn.csv_logger.read_log()
    assert list(log.columns) == [
        "epoch",
        "train_loss",
        "valid_loss",
        "accuracy",
        "peak_mem",
        "time",
    ]
    assert log.peak_mem.tolist() == history.groupby("epoch").peak_bytes.max().tolist()
    assert f"{learn.recorder.log[-2]}" in capsys.readouterr().out
    assert len(EventAccumulator("runs").Reload().Scalars("peak_mem")) == 2
    assert (
        history.reserved_bytes.isna().all() and (history.allocated_bytes < history.peak_bytes).all()
    )


@pytest.mark.parametrize("options", [{"enabled": False}, {"strategy": Uniform(2)}, {"ratio": 0.5}])
@pytest.mark.parametrize(
    "make", [partial(convnet, 6, 16), pytest.param(fastai.resnet18, marks=pytest.mark.sweep)]
)
def test_the_cpu_meter_is_close_to_the_allocator(make, options):
    # Smaller images leave 2x2 maps, whose kernels' scratch varies widely from CPU to CPU.
    loaders = {"count": 16, "size": 128, "bs": 8}
    learn = image_learner(GradientCheckpointCallback(**options), make=make, loaders=loaders)
    truth = true_peak(learn)
    assert learn.gradient_checkpoint.history.peak_bytes.max() == pytest.approx(truth, rel=0.15)


def test_plot_shows_the_budget_and_where_checkpointing_was_off():
    learn = image_learner(GradientCheckpointCallback(budget="50MB"), Toggle())
    learn.fit(2)
    labels = learn.gradient_checkpoint.plot().get_legend_handles_labels()[1]
    assert {"training peak", "budget (50 MB)", "checkpointing off"} <= set(labels)


def test_an_exported_learner_needs_no_fastai_ckpt(tmp_path):
    for number in range(8):
        fastai.Image.new("RGB", (32, 32), (30 * number, 0, 0)).save(
            f"{'ab'[number % 2]}{number}.png"
        )
    files = fastai.get_image_files(tmp_path)
    dls = fastai.ImageDataLoaders.from_name_re(tmp_path, files, r"([ab])\d", bs=4, num_workers=0)
    learn = quiet(
        fastai_ckpt.cnn_learner(dls, fastai.resnet18, pretrained=False, checkpoint_segments=2)
    )
    learn.model[0][4] = CheckpointModule(learn.model[0][4])
    learn.logger = print
    learn.fit(1)
    learn.export()
    script = (
        "import sys; sys.modules['fastai_ckpt'] = None\n"
        "from fastai.vision.all import load_learner\n"
        "print(load_learner('export.pkl').predict('a0.png')[2].tolist())"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert json_list(done.stdout) == pytest.approx(learn.predict("a0.png")[2].tolist(), abs=1e-4), (
        done.stderr
    )
    learn.fit(1)
    assert isinstance(learn.model[0][4], CheckpointModule) and "forward" in vars(learn.model)
    assert learn.gradient_checkpoint.history.checkpointing.sum() == 2


def json_list(text):
    return [float(number) for number in text.strip().splitlines()[-1].strip("[]").split(",")]


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda learn: pickle.loads(pickle.dumps(learn))]
)
def test_copies_of_a_learner_go_on_checkpointing(duplicate):
    learn = image_learner(GradientCheckpointCallback(Uniform(2)))
    learn.logger = print
    learn.fit(1)
    twin = duplicate(learn)
    twin.fit(1)
    assert twin.gradient_checkpoint.plan is not None
    assert (len(twin.gradient_checkpoint.history), len(learn.gradient_checkpoint.history)) == (8, 4)


def fit_interrupted(learn, at=None):
    """Fit, with Ctrl-C at the `at`th line of ours. Return the first count of each line."""
    counts, firsts, folder = itertools.count(), {}, str(Path(fastai_ckpt.__file__).parent)

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(folder):
            return None
        if event == "line":
            firsts.setdefault((frame.f_code.co_filename, frame.f_lineno), count := next(counts))
            if count == at:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        learn.fit(1)
    finally:
        sys.settrace(None)
    return firsts


@pytest.mark.parametrize("strategy", [Uniform(2), MemoryAware("1GB")], ids=repr)
@pytest.mark.sweep
def test_ctrl_c_anywhere_leaves_nothing_behind(strategy):
    def learner():
        callback, make = GradientCheckpointCallback(strategy), partial(convnet, 2)
        return image_learner(callback, make=make, loaders={"count": 8, "size": 4})

    learner().fit(1)
    gc.collect()  # passes that other tests left waiting would add lines to this run alone
    firsts = fit_interrupted(learner())
    # Each line that starts or stops something, and a sample of the others.
    # The manager's test has the other modules.
    delicate = {"step", "callback", "loop", "history", "patches"}
    for number, ((file, line), count) in enumerate(firsts.items()):
        if number % 60 and (Path(file).stem not in delicate or strategy.plans):
            continue
        learn, storages = learner(), []
        learn.model[1][0].conv1.register_forward_hook(
            lambda _, __, y, seen=storages: seen.append(weakref.ref(y.untyped_storage()))
        )
        with pytest.raises(KeyboardInterrupt):
            fit_interrupted(learn, count)
        assert_nothing_left_on()
        assert gc.isenabled() and torch.is_grad_enabled(), (file, line)
        gc.collect()
        assert not any(storage() is not None for storage in storages), (file, line)
        learn.fit(1)
        assert learn.gradient_checkpoint.plan is not None, (file, line)
        assert not this_thread.governors, (file, line)


@pytest.mark.parametrize("event", ["after_pred", "after_loss", "before_backward", "before_step"])
def test_an_error_frees_the_batch_and_the_next_fit_is_exact(event):
    def workflow(learn):
        storages = []
        with (
            fastai.Hook(
                learn.model[1][1],
                lambda _, __, y: storages.append(weakref.ref(y.untyped_storage())),
            ),
            pytest.raises(torch.OutOfMemoryError),
        ):
            learn.fit(1, cbs=failing_at(event))
        if hasattr(learn, "gradient_checkpoint"):
            gc.collect()
            assert storages[0]() is None
        assert_nothing_left_on()
        learn.fit(1)

    assert_same_outcome(
        image_learner, lambda: image_learner(GradientCheckpointCallback(Uniform(1))), workflow
    )


@pytest.mark.parametrize("strategy", [Uniform(1), MemoryAware("10GB")], ids=repr)
@pytest.mark.parametrize("event", ["after_pred", "before_backward"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_failed_learner_can_be_deleted_though_its_model_holds_an_activation(
    strategy, event, wrapped
):
    if wrapped:
        learn = image_learner(make=lambda: CheckpointModule(convnet(), strategy=strategy))
    else:
        learn = image_learner(GradientCheckpointCallback(strategy))
    learn.model[1][1].register_forward_hook(lambda block, _, y: setattr(block, "features", y))
    with pytest.raises(torch.OutOfMemoryError):
        learn.fit(1, cbs=failing_at(event))
    features = weakref.ref(learn.model[1][1].features)
    del learn
    gc.collect()
    assert features() is None


@pytest.mark.sweep
def test_memory_is_flat_over_a_thousand_steps_without_the_collector():
    data = [(torch.randn(16), torch.randn(16))] * 200
    dls = fastai.DataLoaders.from_dsets(data, [], bs=2, num_workers=0)
    callback = GradientCheckpointCallback(ratio=1)
    learn = quiet(fastai.Learner(dls, mlp(3), nn.MSELoss(), opt_func=fastai.SGD, cbs=callback))
    learn.fit(1)
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        learn.fit(10)
        levels = callback.history.allocated_bytes.iloc[-900:].nunique()
        callback._history.rows.clear()
        ours = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, "*/fastai_ckpt/*")]
        )
    finally:
        tracemalloc.stop()
        gc.enable()
    assert levels == 1
    assert sum(trace.size for trace in ours.traces) < 700_000  # Python's capped free lists


def test_a_batch_without_after_loss_has_its_model_checkpointed():
    def do_one_batch(learn):
        learn.pred = learn.model(*learn.xb)
        learn.loss_grad = learn.loss_func(learn.pred, *learn.yb)
        learn.loss = learn.loss_grad.detach()
        if learn.training:
            learn._do_grad_opt()

    def learner(*cbs):
        learn = image_learner(*cbs)
        learn._do_one_batch = lambda: do_one_batch(learn)
        return learn

    with pytest.warns(CheckpointWarning, match="without the after_loss event"):
        ours = lambda: learner(GradientCheckpointCallback())  # noqa: E731
        learn = assert_same_outcome(learner, ours, lambda learn: learn.fit(1))
    assert learn.gradient_checkpoint.plan.table.dropped_bytes.sum() > 0
