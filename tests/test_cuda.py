"""The CUDA path. A stand-in for a GPU serves every test but those marked `real_gpu`."""

import contextlib
import copy
import gc
import pickle
import re
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
import transformers.masking_utils
from accelerate.utils.memory import should_reduce_batch_size
from fastai.callback.core import Callback, CancelBatchException
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from lightning.pytorch.utilities.memory import is_oom_error
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm
from torch.utils.checkpoint import checkpoint

from fastai_ckpt import (
    BudgetError,
    CheckpointError,
    CheckpointManager,
    CheckpointModule,
    CheckpointWarning,
    GradientCheckpointCallback,
    MemoryAware,
    Uniform,
)
from fastai_ckpt.backends.cuda import CudaBackend
from fastai_ckpt.backends.registry import Autocast, backend_named
from fastai_ckpt.cli.main import main
from fastai_ckpt.cli.plan_language import LanguageModel
from fastai_ckpt.graph import checksums
from fastai_ckpt.integrations import transformers as for_transformers
from fastai_ckpt.integrations.fastai.optimizers import state_of
from fastai_ckpt.measure import backward_profile, kernels
from fastai_ckpt.planning import limits
from tests.helpers import (
    Lambda,
    assert_identical,
    convnet,
    loss_of,
    mlp,
    replaying,
    run_python,
    snapshot,
)
from tests.learners import assert_same_outcome, failing_at, image_learner, quiet
from tests.test_cli import fill

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::fastai_ckpt.CheckpointWarning")]
MB = 10**6


@pytest.fixture(autouse=True)
def repeatable_and_empty():
    gc.collect()
    torch.cuda.empty_cache()
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True):
        yield


@contextlib.contextmanager
def only_free(nbytes):
    """Let this process take only `nbytes` more."""
    gc.collect()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + nbytes
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        yield allowed
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def learner(*cbs, size=32, bs=8):
    loaders = {"size": size, "bs": bs, "count": 3 * bs}
    learn = image_learner(*cbs, make=partial(convnet, 8, 32), loaders=loaders)
    learn.dls.cuda()
    return learn


@pytest.mark.real_gpu
@pytest.mark.parametrize("precision", ["to_fp32", "to_fp16", "to_bf16"])
@pytest.mark.parametrize("strategy", [None, Uniform(2)], ids=repr)
def test_training_is_identical(strategy, precision):
    ours = lambda: learner(GradientCheckpointCallback(strategy))  # noqa: E731
    assert_same_outcome(learner, ours, lambda learn: getattr(learn, precision)().fit(2))


def test_a_transformer_with_dropout_is_rebuilt():
    layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
    model = CheckpointModule(nn.TransformerEncoder(layer, 3).cuda())
    with torch.autocast("cuda"):
        loss = loss_of(model(torch.randn(4, 32, 64, device="cuda")))
    loss.backward()
    assert model.plan.table.dropped_bytes.sum() > model.plan.table.kept_bytes.sum()


def test_the_history_has_the_allocators_figures_and_a_budget_holds():
    plain = learner(GradientCheckpointCallback(enabled=False), size=256)
    plain.fit(1)
    budget = int(0.6 * plain.gradient_checkpoint.history.peak_bytes.max())
    del plain
    gc.collect()
    learn = learner(GradientCheckpointCallback(budget=budget), size=256)
    learn.fit(1)
    history = learn.gradient_checkpoint.history
    assert 0.7 * budget < history.peak_bytes[0] <= history.peak_bytes.max() <= budget
    assert (history.reserved_bytes > 0).all()


def test_the_history_has_the_devices_time(monkeypatch):
    learn = learner(GradientCheckpointCallback(Uniform(2)))
    learn.fit(4)
    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda *_: 7000.0)
    seconds = pickle.loads(pickle.dumps(learn.gradient_checkpoint._history)).frame().seconds
    assert (seconds[:8] < 7).all() and (seconds[8:] == 7).all()  # the last ones are read late


def waits_in(work):
    """How often `work` waits for the device."""
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(each.message) for each in caught)


@pytest.mark.parametrize("passes", [1, 3])
def test_a_steady_step_never_waits_for_the_device(passes):
    def step():
        sum(loss_of(model(x)) for _ in range(passes)).backward()

    model = CheckpointModule(convnet().cuda(), strategy=MemoryAware(ratio=0.6))
    x = torch.randn(8, 3, 128, 128, device="cuda")
    with replaying():
        assert waits_in(step) > 1 and [waits_in(step) for _ in range(3)][-1] == 0


def after_a_wrong_backward_pass(block):
    """A model on its fourth step, in which a kernel has changed a bias between the passes."""
    model = CheckpointModule(mlp(8, 64).cuda(), strategy=Uniform(2))
    x, bias = torch.randn(512, 64).cuda(), model[block][0].bias.data
    for number in range(4):
        loss = loss_of(model(x))
        torch.add(bias, float(number == 3), out=bias)  # no in-place operator, so nobody hears of it
        loss.backward()
    return model, x


@pytest.mark.real_gpu
@pytest.mark.parametrize("block", range(8))
def test_a_sample_that_differs_is_refused_before_the_optimizer_steps(block):
    model, _ = after_a_wrong_backward_pass(block)
    before = snapshot(model)
    torch.cuda.synchronize()
    with pytest.raises(CheckpointError, match="this step's gradients are wrong"):
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert_identical(snapshot(model), before)


@pytest.mark.real_gpu
@pytest.mark.parametrize("then", ["the next step", "evaluation"])
def test_a_verdict_that_came_too_late_says_so(then):
    model, x = after_a_wrong_backward_pass(2)
    with pytest.raises(CheckpointError, match="one update may have used them"):
        if then == "evaluation":
            torch.no_grad()(model.eval())(x)
        else:
            loss_of(model(x)).backward()


@pytest.mark.real_gpu
def test_a_fit_does_not_end_with_a_verdict_unread(monkeypatch):
    class Corrupt(Callback):
        def before_backward(self):
            bias = self.model[1][0].conv1.bias.data
            torch.add(bias, float(self.iter == self.n_iter - 1), out=bias)

    monkeypatch.setattr(checksums._Verdict, "has_arrived", lambda _: False)
    learn = image_learner(GradientCheckpointCallback(Uniform(2)), Corrupt())
    learn.dls.cuda()
    with pytest.raises(CheckpointError, match="one update may have used them"):
        learn.fit(1)


def test_ctc_loss_takes_its_lengths_from_the_host():
    def forward(module, frames):
        targets = torch.ones(4, 5, dtype=torch.long, device="cuda")
        lengths = torch.full((4,), 20), torch.full((4,), 5)
        return F.ctc_loss(module.net(frames).log_softmax(2), targets, *lengths)

    model = CheckpointModule(Lambda(forward, net=mlp()).cuda())
    model(torch.randn(20, 4, 16, device="cuda")).backward()
    assert all(weight.grad is not None for weight in model.parameters())


class TestTheLineWithNoNumber:
    @staticmethod
    def fit(*cbs, bs=16):
        loaders = {"size": 64, "bs": bs, "count": 3 * bs}
        learn = image_learner(*cbs, make=partial(convnet, 40, 32), loaders=loaders)
        learn.dls.cuda()
        learn.fit(1)
        return learn

    @pytest.mark.parametrize("budget", [None, "low", "min"])
    def test_fits_a_device_that_half_would_not(self, budget):
        most = self.fit(GradientCheckpointCallback(enabled=False)).gradient_checkpoint.history
        most = most.peak_bytes.max()
        with only_free(int(0.35 * most)), replaying():
            learn = self.fit(GradientCheckpointCallback(budget))
        assert len(learn.recorder.losses) == 3

    @pytest.mark.parametrize(("megabytes", "bs"), [(150, 128), (400, 128)])
    def test_names_what_is_too_large_and_leaves_nothing(self, megabytes, bs):
        self.fit(bs=2)  # the libraries get their workspaces
        with only_free(megabytes * MB):
            before = torch.cuda.memory_allocated()
            with pytest.raises(BudgetError, match=r"weights .* batch \[128, 3, 64, 64\]") as caught:
                self.fit(GradientCheckpointCallback(), bs=bs)
        assert torch.cuda.memory_allocated() - before < 20 * MB  # the model and its batch
        assert isinstance(caught.value, torch.OutOfMemoryError)
        assert should_reduce_batch_size(caught.value) and is_oom_error(caught.value)

    def test_refuses_an_optimizer_that_will_not_fit_before_it_steps(self):
        make = lambda: nn.Sequential(nn.Flatten(), nn.Linear(768, 40_000), nn.Linear(40_000, 3))  # noqa: E731
        learn = image_learner(GradientCheckpointCallback(), make=make)
        learn.dls.cuda()
        with only_free(420 * MB), pytest.raises(BudgetError, match=r"(?s)needs .* or more.*8-bit"):
            learn.fit(1)
        assert not state_of(learn.opt)


def test_the_allocator_stops_splitting_large_blocks_only_where_that_is_needed_and_safe():
    run_python("""
        import torch
        from fastai_ckpt import CheckpointModule, MemoryAware
        from tests.helpers import mlp

        def setting_after_a_step(rows):
            model = CheckpointModule(mlp(8, 256).cuda(), strategy=MemoryAware("low"))
            model(torch.ones(rows, 256, device="cuda")).sum().backward()
            return torch.cuda.memory._snapshot()["allocator_settings"]["max_split_size"]

        torch.cuda.set_per_process_memory_fraction(1.2e9 / torch.cuda.mem_get_info()[1])
        assert setting_after_a_step(100) < 0
        torch.empty(200 * 2**20, dtype=torch.uint8, device="cuda")
        pin = torch.empty(30 * 2**20, dtype=torch.uint8, device="cuda")  # cut from that segment
        assert setting_after_a_step(60_000) > 200 * 2**20
    """)


def test_a_budget_is_checked_against_the_allocator_and_leaves_a_lower_peak_alone():
    model = CheckpointModule(mlp(8, 256).cuda(), strategy=MemoryAware("400MB"))
    x = torch.randn(8000, 256, device="cuda")
    loss_of(model(x)).backward()
    torch.cuda.reset_peak_memory_stats()
    torch.empty(390 * MB - torch.cuda.memory_allocated(), dtype=torch.uint8, device="cuda")
    loss_of(model(x)).backward()
    assert torch.cuda.max_memory_allocated() > 389 * MB
    (output := model(x)).register_hook(lambda _: (x.new_empty(125 * MB), None)[1])
    with pytest.raises(BudgetError, match=r"This step took .* of a budget of 400 MB"):
        loss_of(output).backward()


class InTheThirdLoss(Callback):
    def __init__(self, work):
        self.work = work

    def after_loss(self):
        if self.training and self.epoch == 2:
            self.learn.loss_grad = self.loss_grad + self.work(self.learn).sum()


def fit_within(budget, work):
    data = [(x, 0) for x in torch.randn(64, 3, 64, 64)]
    dls = DataLoaders.from_dsets(data, [], bs=64, num_workers=0, device="cuda")
    cbs = [InTheThirdLoss(work), ours := GradientCheckpointCallback(budget)]
    quiet(Learner(dls, convnet(4, 32), F.cross_entropy, cbs=cbs)).fit(3)
    return ours.history.peak_bytes.max()


@pytest.mark.parametrize("learns", [True, False])
@pytest.mark.parametrize("budget", [400 * MB, 450 * MB])
def test_a_loss_that_begins_to_run_the_model_again_keeps_the_budget(budget, learns):
    def again(learn):
        with torch.set_grad_enabled(learns):
            return learn.model(learn.x)

    assert fit_within(budget, again) <= budget


def test_planning_hides_no_peak_from_the_check_of_the_budget():
    def novel(learn):
        torch.UntypedStorage(400 * MB, device="cuda")  # as a kernel that tunes itself may
        return learn.pred.erf()

    with pytest.warns(CheckpointWarning, match="passed its budget before it had a plan"):
        fit_within(400 * MB, novel)


def test_a_steady_pass_cuts_a_convolution_that_it_will_not_replay():
    layers = nn.Conv2d(64, 64, 3, padding=1).requires_grad_(False), nn.AvgPool2d(8), convnet(2, 4)
    layers[2][0] = nn.Conv2d(64, 4, 1)
    model = CheckpointModule(nn.Sequential(*layers).cuda(), "min")
    x, peaks = torch.zeros(16, 64, 128, 128, device="cuda"), []
    for _ in range(4):
        torch.cuda.reset_peak_memory_stats()
        loss_of(model(x)).backward()
        peaks.append(torch.cuda.max_memory_allocated())
    assert max(peaks[2:]) < 1.02 * peaks[1]


def test_the_optimizer_s_state_makes_way_while_a_larger_batch_is_measured():
    model = nn.Sequential(nn.Linear(8, 2048), *mlp(4, 2048), nn.Linear(2048, 1)).cuda()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    wrapped = CheckpointModule(model, 680 * MB, optimizer=optimizer)
    with warnings.catch_warnings(action="error", category=CheckpointWarning):
        for count in (256, 256, 6200):
            loss_of(wrapped(torch.zeros(count, 8, device="cuda"))).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    assert wrapped.plan.footprint.on_host


def test_it_comes_back_if_that_batch_is_refused():
    model = nn.Sequential(nn.Linear(8, 2048), *mlp(4, 2048), nn.Linear(2048, 1)).cuda()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    wrapped = CheckpointModule(model, 680 * MB, optimizer=optimizer)
    loss_of(wrapped(torch.zeros(256, 8, device="cuda"))).backward()
    optimizer.step()
    with pytest.raises(BudgetError):
        wrapped(torch.zeros(60_000, 8, device="cuda"))
    assert all(state["exp_avg"].is_cuda for state in optimizer.state.values())


def test_a_peak_between_two_passes_of_a_step_is_warned_of():
    wrapped, x = CheckpointModule(mlp().cuda(), 200 * MB), torch.zeros(8, 16, device="cuda")
    loss_of(wrapped(x)).backward()
    torch.empty(300 * MB, dtype=torch.uint8, device="cuda")
    with pytest.warns(CheckpointWarning, match="outside its training passes"):
        wrapped(x)


def test_an_operator_whose_stand_ins_find_no_room_is_planned_all_the_same():
    def quantize(self, x):
        codes = self.codes.weight
        distances = x.square().sum(1, keepdim=True) + codes.square().sum(1) - 2 * x @ codes.T
        return x + torch.zeros_like(distances).scatter_(1, distances.argmin(1, True), 1) @ codes

    (quantizer := Lambda(quantize)).codes = nn.Embedding(4096, 32)
    model, x = nn.Sequential(nn.Linear(32, 32), quantizer).cuda(), torch.randn(8192, 32).cuda()
    model(x).sum().backward()  # the libraries get their workspaces
    with only_free(int(3.5 * 8192 * 4096 * 4)):
        model(x).sum().backward()
        (model := CheckpointModule(model, strategy=MemoryAware("low")))(x).sum().backward()
    assert model.plan.peak_bytes


def test_a_plan_does_not_count_garbage():
    def planned_peak(garbage):
        learn = learner(GradientCheckpointCallback())
        gc.collect()
        (cycle := [torch.empty(garbage, dtype=torch.uint8, device="cuda")]).append(cycle)
        gc.collect()  # which makes it old, as a fit's leavings are
        del cycle
        learn.fit(1)
        return learn.gradient_checkpoint.plan.peak_bytes

    assert planned_peak(200 * MB) < planned_peak(0) + 20 * MB


@pytest.mark.parametrize("budget", [1000 * MB, 1250 * MB])
def test_a_budget_that_a_step_has_kept_is_not_refused_on_an_estimate(budget, monkeypatch):
    monkeypatch.setattr(transformers.masking_utils, "find_packed_sequence_indices", lambda _: None)
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(vocab_size=50_000, num_attention_heads=8, **sizes)
    config.update({"tie_word_embeddings": True, "use_cache": False})
    texts = [torch.zeros(length, dtype=torch.long) for length in (4096, 4096, 3900, 4096)]
    data = [{"input_ids": text, "labels": text} for text in texts]
    options = {"per_device_train_batch_size": 1, "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments("out", max_steps=4, bf16=True, **options)
    callback = for_transformers.GradientCheckpointCallback(budget)
    model = transformers.LlamaForCausalLM(config)
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
    assert callback.history.peak_bytes.max() <= budget


def assert_autocast_is_off():
    assert not torch.is_autocast_enabled("cuda")
    torch.autocast_increment_nesting()
    assert torch.autocast_decrement_nesting() == 0


@pytest.mark.parametrize("event", ["before_batch", "after_pred"])
@pytest.mark.parametrize("error", [BudgetError, KeyboardInterrupt, CancelBatchException])
def test_an_exception_under_fp16_leaves_autocast_off(event, error):
    failing = failing_at(event, error, order=20)
    learn = learner(GradientCheckpointCallback(Uniform(2)), failing).to_fp16()
    learn.remove_cb(learn.recorder)
    with contextlib.suppress(BudgetError, KeyboardInterrupt):
        learn.fit(1)
    assert_autocast_is_off()


def test_a_fit_steps_outside_the_autocast_in_which_a_plain_one_ran_out_of_memory():
    before = Autocast.now()
    with pytest.raises(torch.OutOfMemoryError):
        learner(failing_at("after_pred")).to_fp16().fit(1)
    stale, depths = Autocast.now(), []
    learn = learner(GradientCheckpointCallback(Uniform(2))).to_fp16()
    learn.fit(1, cbs=Callback(before_step=lambda _: depths.append(Autocast.now().depth)))
    after = Autocast.now()
    before.restore()
    assert stale.depth == 1 and set(depths) == {0} and after == stale


def test_memory_find_on_too_large_a_batch_leaves_autocast_off():
    learn, backend = learner(size=256, bs=64).to_fp16(), backend_named("cuda")
    before = len(backend.failures)
    with only_free(700 * MB) as allowed:
        report = learn.memory_find(show_plot=False)
    assert len(backend.failures) > before and 0 < report.max_bs < 64 and report.budget < allowed
    assert_autocast_is_off()


@pytest.mark.parametrize("budget", [None, "80%"])
def test_a_memory_fraction_limits_the_budget(budget):
    learn = learner(callback := GradientCheckpointCallback(MemoryAware(budget)), size=256)
    with only_free(1000 * MB) as allowed:
        learn.fit(1)
    assert callback.plan.budget < allowed < callback.plan.plain_peak_bytes


def test_the_async_allocators_unset_fraction_is_the_whole_device(monkeypatch):
    free, total = torch.cuda.mem_get_info()
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 2**64 / total)
    backend = backend_named("cuda")
    assert backend.total_memory() == total and free / 2 < backend.free_memory() <= total


def test_with_no_limit_given_a_fit_goes_on_when_its_batches_outgrow_the_device():
    class Grow(Callback):
        def before_batch(self):
            times = self.iter + 2 if self.training else 1
            self.learn.xb, self.learn.yb = ((torch.cat(t * times),) for t in (self.xb, self.yb))

    def fit(*cbs):
        learn = learner(Grow(), *cbs, size=128)
        with only_free(1300 * MB):
            learn.fit(1)
        return learn

    assert fit(GradientCheckpointCallback(MemoryAware())).gradient_checkpoint.plan is not None
    with pytest.raises(torch.OutOfMemoryError):
        fit()


@pytest.mark.parametrize("block", [None, 0, 3], ids=["before the pass", "at its start", "within"])
def test_with_no_limit_given_a_fit_goes_on_when_the_device_loses_memory(block):
    def fit(*cbs):
        def take(*_):
            if learn.training and learn.iter == 1:
                torch.cuda.empty_cache()
                total = torch.cuda.mem_get_info()[1]
                torch.cuda.set_per_process_memory_fraction((allowed - 3000 * MB) / total)

        learn = learner(*cbs, size=128, bs=24)
        if block is None:
            learn.add_cb(Callback(before_batch=take))
        else:
            learn.model[1][block].register_forward_pre_hook(take)
        with only_free(4000 * MB) as allowed:
            learn.fit(2)
        return learn

    history = fit(GradientCheckpointCallback(MemoryAware())).gradient_checkpoint.history
    assert history.peak_bytes[2] < 1000 * MB < history.peak_bytes[0]
    with pytest.raises(torch.OutOfMemoryError):
        fit()


def test_the_search_for_engines_is_not_workspace(monkeypatch):
    """cuDNN searches when it first meets a shape, and allocates for that. A second fit doesn't.

    Allocations are counted, since their sizes depend on which free blocks the allocator has.
    """

    def measured(self, node, *args):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        original(self, node, *args)
        if node.name() == "ConvolutionBackward0":
            counts[-1].append(torch.cuda.memory_stats()["allocation.all.allocated"] - before)

    counts, original = [], backward_profile._BackwardProfile._advance
    monkeypatch.setattr(backward_profile._BackwardProfile, "_advance", measured)
    for _ in range(2):
        counts.append([])
        monkeypatch.setattr(kernels, "_known", {})
        with torch.backends.cudnn.flags(enabled=True, benchmark=True), pytest.raises(BudgetError):
            learner(GradientCheckpointCallback(budget="1MB"), size=200).fit(1)
    assert counts[0] == counts[1] != []


class TestOnAFullDevice:
    """A convolution that only a replay runs in the backward pass. Each test has its own shape."""

    @staticmethod
    def model(channels):
        convolution = nn.Conv2d(channels, 8, 3, stride=2, padding=1).requires_grad_(False)
        first = nn.Sequential(convolution, nn.GroupNorm(1, 8), nn.AdaptiveAvgPool2d(1))
        model = nn.Sequential(first, nn.Sequential(nn.GroupNorm(1, 8))).cuda()
        return model, torch.randn(32, channels, 112, 112, device="cuda")

    @staticmethod
    def squeeze(work, x):
        """Run `work` with no room for a workspace the size of `x`."""
        before = torch.cuda.memory_stats()["num_ooms"]
        with only_free(x.nbytes // 2):
            work()
        if torch.cuda.memory_stats()["num_ooms"] == before:
            pytest.skip("this convolution needs no workspace here")

    @pytest.mark.parametrize("culprit", ["its replay", "a teacher"])
    def test_a_replay_that_falls_to_another_engine_is_exact_or_refused(self, culprit):
        model, x = self.model(128 if culprit == "a teacher" else 136)
        teacher = copy.deepcopy(model).eval()
        loss_of(model(x)).backward()
        expected = [weight.grad for weight in model.parameters() if weight.requires_grad]
        with CheckpointManager(model, Uniform(1)):
            loss_of(model(x)).backward()
            model.zero_grad()
            loss = loss_of(model(x))
            if culprit == "a teacher":
                self.squeeze(lambda: teacher(x), x)
            try:
                with warnings.catch_warnings(record=True, action="always") as caught:
                    loss.backward() if culprit == "a teacher" else self.squeeze(loss.backward, x)
            except CheckpointError as error:
                assert re.search("another engine.*never_replay", str(error))
            else:
                assert any("another engine" in str(each.message) for each in caught)
                assert_identical([w.grad for w in model.parameters() if w.requires_grad], expected)

    def test_a_backward_kernel_that_falls_back_is_reported(self):
        model, x = self.model(152)
        with CheckpointManager(model.requires_grad_(True), MemoryAware(ratio=1)):
            model(x).sum().backward()
            loss = model(x).sum()
            with pytest.warns(CheckpointWarning, match="another engine"):
                self.squeeze(loss.backward, x)

    def test_a_fallback_in_the_forward_pass_itself_is_replayed_and_the_next_step_checked(self):
        model, x = self.model(144)
        with CheckpointManager(model, Uniform(1)) as manager:
            model(x).sum().backward()
            with pytest.warns(CheckpointWarning, match="another engine.*max_split_size_mb"):
                self.squeeze(lambda: model(x).sum().backward(), x)
            assert waits_in(lambda: model(x))
        assert manager.stats.recompute_count >= 2


def test_finding_no_engine_counts_as_running_out_only_after_a_failed_allocation():
    backend = CudaBackend(torch.device("cuda", 0))
    error = RuntimeError("GET was unable to find an engine to execute this computation")
    assert not backend.is_out_of_memory(error)
    with only_free(MB), pytest.raises(torch.OutOfMemoryError):
        torch.empty(100 * MB, device="cuda")
    assert backend.is_out_of_memory(error)


def test_under_cuda_malloc_async_the_gauge_reads_and_convolutions_are_kept(monkeypatch):
    real = torch.cuda.memory_stats_as_nested_dict

    def only_levels(device):  # that allocator leaves the running totals at zero
        stats = real(device)
        stats["allocated_bytes"]["all"].update(allocated=0, freed=0)
        return stats

    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", only_levels)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    backend = CudaBackend(torch.device("cuda", 0))
    gauge = backend.gauge()
    torch.ones(1024, device="cuda").exp()
    assert (gauge.lap(), gauge.live) == (8192, 0)
    assert not backend.repeats_convolution(transposed=False)


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_sync_batch_norm_is_replayed(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def forward(self, x):
        norm, group = self.norm, torch.distributed.group.WORLD
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.momentum
        gather = SyncBatchNorm.apply(x.sin(), norm.weight, norm.bias, *statistics, group, 1)
        return gather.relu().square()

    model = CheckpointModule(Lambda(forward, norm=nn.BatchNorm2d(8)).cuda())
    x = torch.randn(4, 8, 32, 32, device="cuda", requires_grad=True)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        model(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert model.plan.table.dropped_bytes.sum() == 2 * x.nbytes
    assert sum(model.plan.tally.forced.values()) < 1000  # only the statistics


def test_compare_reports_that_plain_training_does_not_fit(capsys):
    fill("data")
    arguments = "compare data --arch resnet50 --size 448 --bs 8 --fp16 --budget 90%"
    with only_free(1500 * MB):
        assert main(arguments.split()) == 0
    assert "out of memory" in capsys.readouterr().out


def test_logits_that_are_too_large_are_refused_with_a_length_and_leave_nothing_behind():
    def forward(module, tokens):
        logits = module.head(module.body(module.embed(tokens))).float()
        spare = torch.empty(extra, dtype=torch.uint8, device="cuda")
        return F.cross_entropy(logits[0], tokens[0]) + spare[:0].sum()

    def step(length):
        model(torch.zeros(1, length, dtype=torch.long, device="cuda")).backward()

    layers = {
        "embed": nn.Embedding(20_000, 16),
        "body": mlp(2),
        "head": nn.Linear(16, 20_000, False),
    }
    model, extra = CheckpointModule(Lambda(forward, **layers).cuda().half(), "low"), 0
    step(256)
    model.zero_grad()
    before = torch.cuda.memory_allocated()
    with only_free(300 * MB):
        with pytest.raises(BudgetError, match=r"Sequences of about [\d,]+ tokens") as refusal:
            step(10_000)
        step(int(re.search(r"about ([\d,]+)", str(refusal.value))[1].replace(",", "")))
        model.zero_grad()
        extra = 200 * MB  # while a deferred tensor is alive
        with pytest.raises(BudgetError):
            step(4000)
    del refusal
    gc.collect()
    assert torch.cuda.memory_allocated() < before + MB


def test_in_place_of_a_switch_that_offloads_it_needs_no_more(monkeypatch):
    def peak(*callbacks):
        sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 16}
        with torch.device("cuda"):
            config = transformers.LlamaConfig(vocab_size=100, num_attention_heads=8, **sizes)
            model = transformers.LlamaForCausalLM(config)
        model.activation_checkpointing_enable(offload=True)
        tokens, quiet = (
            torch.zeros(8192, dtype=torch.long),
            {"save_strategy": "no", "disable_tqdm": True},
        )
        arguments = transformers.TrainingArguments("out", max_steps=3, bf16=True, **quiet)
        data = [{"input_ids": tokens, "labels": tokens}]
        transformers.Trainer(
            model, arguments, train_dataset=data, callbacks=list(callbacks)
        ).train()
        return torch.cuda.max_memory_allocated()

    # On the stand-in every position reads as zero, as if each token began a sequence.
    monkeypatch.setattr(transformers.masking_utils, "find_packed_sequence_indices", lambda _: None)
    torch.cuda.reset_peak_memory_stats()
    theirs = peak()
    gc.collect()
    peak(callback := for_transformers.GradientCheckpointCallback())
    assert callback.plan.tally.offloaded and callback.history.peak_bytes.max() <= theirs


def test_where_the_gpu_waits_for_its_host_a_switch_keeps_its_function(monkeypatch):
    from tests.test_loops import trainer

    def run(device_is_busy):
        mark = lambda _: SimpleNamespace(query=lambda: not device_is_busy, synchronize=list)  # noqa: E731
        monkeypatch.setattr(CudaBackend, "mark", mark)
        callback, calls = for_transformers.GradientCheckpointCallback(), []
        training = trainer(
            "out", callback, gradient_checkpointing=True, use_cpu=False, eval_strategy="no"
        )
        layer = next(m for m in training.model.modules() if type(m).__name__.endswith("Layer"))
        layer.input_layernorm.register_forward_hook(lambda *_: calls.append(1))
        training.train()
        return len(calls), len(callback.history)

    calls, steps = run(device_is_busy=True)
    assert calls == steps
    assert run(device_is_busy=False) == (2 * steps - 2, steps)  # it runs each layer twice


def test_weights_that_leave_for_the_host_are_not_held_inside_the_models_own_checkpoints():
    def move(device, block, *_):
        for weight in block.parameters():
            weight.data = weight.data.to(device)

    def held_after_the_forward_pass(wrap):
        model = mlp(8, 1024).cuda().requires_grad_(False)
        for block in model:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
            block.register_forward_hook(partial(move, "cpu"))
        during, start = [], torch.cuda.memory_allocated()
        model[-1].register_forward_hook(lambda *_: during.append(torch.cuda.memory_allocated()))
        wrap(model)(torch.ones(8, 1024, device="cuda", requires_grad=True))
        return during[0] - start

    one_block = 2 * 4 * 1024**2
    plain = held_after_the_forward_pass(lambda model: model)
    assert held_after_the_forward_pass(CheckpointModule) < plain + 1.5 * one_block


@pytest.mark.parametrize("precision", ["bf16", "mixed"])
def test_a_language_models_predicted_needs_are_near_the_allocators(precision, monkeypatch):
    def peak(strategy):
        before = torch.cuda.memory_allocated()
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
        run = CheckpointModule(model, strategy) if strategy else model
        tokens = torch.zeros(2, 4096, dtype=torch.long, device="cuda")
        for _ in range(2):
            model.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            with torch.autocast("cuda", torch.bfloat16):
                loss = run(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
        return torch.cuda.max_memory_allocated() - before

    monkeypatch.setattr(transformers.masking_utils, "find_packed_sequence_indices", lambda _: None)
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6}
    config = transformers.LlamaConfig(vocab_size=8000, num_attention_heads=4, **sizes)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    predicted = LanguageModel(copy.deepcopy(config), precision, optimizer="sgd")
    assert predicted.peak(2, 4096, ours=False) == pytest.approx(peak(None), rel=0.1)


def masked_language_model(**callback):
    """The callback of a short fit whose peak is at the loss, where accelerate copies the logits."""
    config = transformers.BertConfig(hidden_size=192, intermediate_size=768, num_hidden_layers=6)
    tokens, ours = torch.ones(256, dtype=torch.long), for_transformers.GradientCheckpointCallback
    options = {"save_strategy": "no", "report_to": [], "bf16": True, "num_train_epochs": 1}
    transformers.Trainer(
        transformers.BertForMaskedLM(config),
        transformers.TrainingArguments(per_device_train_batch_size=16, **options),
        train_dataset=[{"input_ids": tokens, "labels": tokens}] * 48,
        callbacks=[callback := ours(**callback)],
    ).train()
    return callback.plan, callback.history.peak_bytes.max()


def test_a_plan_s_peaks_are_the_allocator_s_and_low_is_not_above_the_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(limits, "waits_for_host", lambda _: True)
    peaks = []
    for options in {"enabled": False}, {}, {"budget": "low"}:
        gc.collect()
        plan, peak = masked_language_model(**options)
        peaks.append(peak)
        if plan is not None:
            assert plan.peak_bytes == pytest.approx(peak, rel=0.03)
            assert plan.plain_peak_bytes == pytest.approx(peaks[0], rel=0.03)
    assert peaks[2] <= 1.01 * peaks[1]


def test_beside_another_thread_no_dropout_is_held_twice():
    def peak(model):
        torch.cuda.reset_peak_memory_stats()
        model(x).backward()
        return torch.cuda.max_memory_allocated()

    def wide(self, x):  # the peak is at the dropout
        return F.dropout(self.layer(x).detach().repeat(1, 509)).sum() * self.layer(x).sum()

    model, x = Lambda(wide, layer=nn.Linear(32, 32)).cuda(), torch.randn(4096, 32, device="cuda")
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()
        assert peak(CheckpointModule(model, Uniform(1))) < 1.1 * peak(model)


@pytest.mark.filterwarnings("ignore::fastai_ckpt.CheckpointWarning")
@pytest.mark.parametrize("measuring", ["a kernel in chunks", "beside the output"])
def test_a_card_that_plain_training_just_fits_is_enough(measuring):
    def steps(model):
        for _ in range(3):
            model(x).mean().backward()

    if measuring == "beside the output":
        model = nn.Sequential(nn.Linear(256, 8192))
        x, copies = torch.randn(4096, 256).cuda(), 2.25
    else:
        model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.BatchNorm2d(32), nn.AdaptiveAvgPool2d(1))
        x, copies = torch.randn(16, 3, 256, 256).cuda(), 3.25
    steps(model.cuda())  # the libraries get their workspaces
    with only_free(int(copies * 2**27)):  # of its largest tensor
        steps(model)
        steps(CheckpointModule(model, "low"))
