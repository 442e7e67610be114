"""Steps whose weights and optimizer are what is too large. A stand-in that computes serves them."""

import copy
import functools
import gc
import pickle
import random
import re
import warnings
import weakref

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.training import GradientClip
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.optimizer import (
    Adam,
    Lamb,
    Optimizer,
    OptimWrapper,
    average_grad,
    momentum_step,
    ranger,
)
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from fastai_ckpt import (
    BudgetError,
    CheckpointError,
    CheckpointManager,
    CheckpointModule,
    CheckpointWarning,
)
from fastai_ckpt import GradientCheckpointCallback as ForFastai
from fastai_ckpt.backends import accelerator, host
from fastai_ckpt.backends.registry import backend_for
from fastai_ckpt.graph.tape import UndoLog
from fastai_ckpt.integrations.fastai.optimizers import state_of
from fastai_ckpt.integrations.lightning import GradientCheckpointCallback as ForLightning
from fastai_ckpt.integrations.transformers import GradientCheckpointCallback as ForTrainer
from fastai_ckpt.measure import workload as measuring
from fastai_ckpt.measure.workload import measure_optimizer
from fastai_ckpt.optimizers import offload
from tests.helpers import assert_identical, assert_trains_alike, cases, loss_of, nbytes, seed, train
from tests.learners import quiet
from tests.test_cuda import only_free
from tests.test_devices import Block, deep, two_gpus, without_nccl  # noqa: F401

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.real_gpu,
    pytest.mark.filterwarnings("ignore::fastai_ckpt.CheckpointWarning"),
]


def wide():
    return deep(depth=12, width=128)


def tight(model):
    """A budget with room for the weights and their gradients, and for one more copy."""
    torch.ones(2, 2, device="cuda").matmul(torch.ones(2, 2, device="cuda"))  # cuBLAS's workspace
    gc.collect()
    return int(1.12 * (torch.cuda.memory_allocated() + 2 * nbytes(model.parameters())))


def on_host(tensors):
    large = [tensor for tensor in tensors if tensor.dim()]
    return bool(large) and all(tensor.is_cpu for tensor in large)


def result(model, optimizer):
    return [tensor.detach().cpu() for tensor in (*model.parameters(), *state_of(optimizer))]


def batch():
    return torch.randn(8, 8).cuda()


def own_loop(make_optimizer, limited, steps=4, **options):
    """A loop with a scheduler, clipping, a gradient scaler and hooks on the optimizer."""
    optimizer, heard = make_optimizer((model := wide()).parameters()), []
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    optimizer.register_step_post_hook(lambda *_: heard.append(model[0].weight.grad.cpu()))
    scaler = torch.amp.GradScaler(init_scale=4.0)
    run = (
        CheckpointModule(model, tight(model), optimizer=optimizer, **options) if limited else model
    )
    for _ in range(steps):
        scaler.scale(loss_of(run(batch()))).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
    assert len(heard) == steps and on_host(state_of(optimizer)) == limited
    return result(model, optimizer) + heard


OPTIMIZERS = {
    "fused AdamW": functools.partial(torch.optim.AdamW, fused=True),
    "Adam": functools.partial(torch.optim.Adam, amsgrad=True),
    "NAdam": torch.optim.NAdam,
    "RMSprop": functools.partial(torch.optim.RMSprop, momentum=0.9, centered=True),
    "Adadelta": torch.optim.Adadelta,
}


@pytest.mark.filterwarnings("error:.*lr_scheduler")
@pytest.mark.parametrize("name", cases(OPTIMIZERS, swept=["NAdam", "RMSprop", "Adadelta"]))
def test_a_loop_of_ones_own_is_identical_with_its_state_on_the_host(name):
    assert_identical(own_loop(OPTIMIZERS[name], True), own_loop(OPTIMIZERS[name], False))


def test_offload_false_forbids_it_and_the_refusal_ranks_the_ways_out():
    with pytest.raises(BudgetError) as refusal:
        own_loop(OPTIMIZERS["fused AdamW"], True, offload=False)
    ways = re.findall(r"^\d\. (.*)", str(refusal.value), re.MULTILINE)
    assert re.match(r"Use an 8-bit optimizer.* frees [\d.]+ MB\.", ways[0])
    assert re.match(r"Train at most \d+% as many weights", ways[1]) and "budget" in ways[-1]


def test_state_that_fits_stays_on_the_device():
    optimizer = torch.optim.Adam((model := wide()).parameters())
    loss_of(CheckpointModule(model, "low", optimizer=optimizer)(batch())).backward()
    optimizer.step()
    assert all(tensor.is_cuda for tensor in state_of(optimizer) if tensor.dim())


@pytest.mark.parametrize("where", ["_fetch", "_send"])
def test_ctrl_c_in_the_middle_of_a_step_loses_no_state(where, monkeypatch):
    def interrupted(*args):
        if next(calls) == 5:
            raise KeyboardInterrupt
        return original(*args)

    optimizer = torch.optim.Adam((model := wide()).parameters())
    with CheckpointManager(model, tight(model), optimizer=optimizer):
        loss_of(model(batch())).backward()
    optimizer.step()
    plain = torch.optim.Adam((twin := copy.deepcopy(model)).parameters())
    plain.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    calls, original = iter(range(999)), getattr(offload, where)
    monkeypatch.setattr(offload, where, interrupted)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert ours.grad is not None
        theirs.grad = ours.grad if optimizer.state[ours]["step"] == 2 else None
    plain.step()  # the weights that were stepped before the interruption
    assert 0 < sum(weight.grad is None for weight in twin.parameters()) < len(plain.state)
    assert_identical(result(model, optimizer), result(twin, plain))
    optimizer.step()
    assert on_host(state_of(optimizer))


def learner(limited, opt_func=Adam, *cbs):
    random.seed(0)
    model, data = wide(), [(x, x.repeat(16)) for x in torch.randn(24, 8)]
    dls = DataLoaders.from_dsets(data, data[:8], bs=8, num_workers=0, device="cuda")
    more = nbytes(model.parameters()) * (opt_func is ranger)  # Lookahead's slow weights
    ours = [ForFastai(budget=tight(model) + more)] * limited
    return quiet(Learner(dls, model, F.mse_loss, opt_func=opt_func, cbs=[*cbs, *ours]))


FASTAI = {
    "Adam": Adam,
    "Lamb": Lamb,
    "ranger": ranger,
    "torch": functools.partial(OptimWrapper, opt=torch.optim.AdamW),
}


@pytest.mark.parametrize("name", cases(FASTAI, swept=["Lamb"]))
def test_a_learner_saves_loads_and_goes_on_without_the_callback(name):
    def outcome(limited):
        learn = learner(limited, FASTAI[name], MixedPrecision(init_scale=4.0), GradientClip())
        learn.fit(1)
        learn.save("half-way")
        learn.fit(1)
        assert on_host(state_of(getattr(learn.opt, "opt", learn.opt))) == limited
        learn.load("half-way").remove_cb(ForFastai).fit(1)
        return result(learn.model, learn.opt)

    assert_identical(outcome(True), outcome(False))


def test_a_schedule_keeps_the_budget_from_the_first_step(highest):
    learn, _ = learner(True), highest()
    learn.fit_one_cycle(1)
    assert highest() <= learn.gradient_checkpoint.plan.budget and on_host(state_of(learn.opt))


def test_a_new_learner_loads_a_file_that_has_no_room_on_the_device(highest):
    def outcome(limited):
        for resumes in (False, True):
            learn = learner(limited)
            learn.model.scale = nn.Parameter(torch.ones((), device="cuda"))  # as CLIP has
            learn.model.register_forward_hook(lambda model, _, output: output * model.scale)
            if resumes:
                learn.model.cpu()
                before, _ = torch.cuda.memory_allocated(), highest()
                learn.load("half-way")
                assert (highest() - before < nbytes(learn.model.parameters())) == limited
            learn.fit(1)
            learn.save("half-way")
            trained, learn = result(learn.model, learn.opt), None
        return trained

    assert_identical(outcome(True), outcome(False))


def stepped():
    optimizer = torch.optim.Adam((model := wide()).parameters())
    wrapped = CheckpointModule(model, tight(model), optimizer=optimizer)
    loss_of(wrapped(batch())).backward()
    optimizer.step()
    assert on_host(state_of(optimizer))
    return wrapped, optimizer


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_copy_of_the_optimizer_is_an_ordinary_one(how):
    wrapped, optimizer = stepped()
    pair = wrapped.module, optimizer
    stored = pickle.dumps(pair)
    assert b"fastai_ckpt" not in stored
    twins = pickle.loads(stored) if how == "pickle" else copy.deepcopy(pair)
    for model, each in (pair, twins):
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        each.step()
    assert_identical(result(*pair), result(*twins))


def test_an_optimizer_is_freed_without_the_collector():
    wrapped, optimizer = stepped()
    alive = weakref.ref(optimizer)
    del optimizer
    assert alive() is None
    loss_of(wrapped(batch())).backward()


def test_a_module_that_was_given_no_optimizer_is_summed_up_too(capsys):
    optimizer = torch.optim.Adam((model := CheckpointModule(wide(), "low")).parameters())
    for _ in range(3):
        loss_of(model(batch())).backward()
        optimizer.step()
    assert capsys.readouterr().err.count("fastai_ckpt: the peak is") == 1


def test_a_module_does_not_log_the_peak_of_something_else():
    model = CheckpointModule(wide(), 3)
    torch.cuda.reset_peak_memory_stats()
    for other_bytes in (0, 0, 10**8):
        torch.empty(other_bytes, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
        loss_of(model(batch())).backward()
    assert list(model.history.peak_bytes.isna()) == [False, False, True]


def test_the_bare_callback_uses_the_host_when_the_device_is_too_small():
    model = deep(depth=12, width=512)
    data = [(x, x.repeat(64)) for x in torch.randn(16, 8)]
    dls = DataLoaders.from_dsets(data, [], bs=8, num_workers=0, device="cuda")
    learn = quiet(Learner(dls, model, F.mse_loss, cbs=ForFastai()))
    tight(model)
    with only_free(int(2.6 * nbytes(model.parameters()))):
        learn.fit(1)
    callback = learn.gradient_checkpoint
    assert on_host(state_of(learn.opt)) and "wait on the host" in callback.plan.summary


def test_the_bare_callback_allows_for_the_holes_that_lasting_tensors_leave():
    # Two of these weights fill only 0.7 of one of the allocator's segments.
    model = nn.Sequential(*[nn.Linear(1350, 1350, device="cuda") for _ in range(8)])
    data = [(x, x) for x in torch.randn(4, 1350)]
    dls = DataLoaders.from_dsets(data, [], bs=2, num_workers=0, device="cuda")
    learn = quiet(Learner(dls, model, F.mse_loss, cbs=ForFastai()))
    tight(model)
    with only_free(int(3.6 * nbytes(model.parameters()))):
        learn.fit(1)
    assert on_host(state_of(learn.opt))


@pytest.mark.parametrize("kind", ["slow weights", "master weights"])
def test_an_optimizer_s_own_weights_are_counted(kind, highest):
    learn = learner(False, ranger if kind == "slow weights" else Adam)
    if kind == "master weights":
        learn.to_non_native_fp16(loss_scale=4, dynamic=False).dls.to(torch.device("cuda"))
    learn.add_cb(ours := ForFastai(tight(learn.model) + 2 * nbytes(learn.model.parameters())))
    highest()
    learn.fit(1)
    away = [tensor for tensor in state_of(learn.opt) if tensor.is_cpu]
    assert ours.plan.footprint.on_host == pytest.approx(nbytes(away), rel=0.01)
    assert highest() <= ours.plan.peak_bytes <= ours.plan.budget


@pytest.mark.parametrize("holds", ["fewer", "more"])
def test_only_weights_of_both_the_model_and_the_optimizer_will_have_state(holds):
    model, idle = wide(), deep(depth=48, width=128)
    weights = (
        model[0].parameters() if holds == "fewer" else [*model.parameters(), *idle.parameters()]
    )
    optimizer = torch.optim.Adam(weights)
    budget = tight(model) + 4 * nbytes(model.parameters()) * (holds == "more")
    wrapped = CheckpointModule(model, budget, optimizer=optimizer)
    loss_of(wrapped(batch())).backward()
    optimizer.step()
    assert not on_host(state_of(optimizer))
    assert wrapped.plan.footprint.optimizer == pytest.approx(nbytes(state_of(optimizer)), 0.01)


def test_the_state_of_a_network_whose_turn_is_over_is_counted(highest):
    class InTurns(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.networks, self.automatic_optimization = nn.ModuleList([wide(), wide()]), False

        def training_step(self, x):
            for network, optimizer in zip(self.networks, self.optimizers(), strict=True):
                with self.toggled_optimizer(optimizer):
                    self.manual_backward(loss_of(network(x)))
                    optimizer.step()
                    optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.Adam(each.parameters()) for each in self.networks]

    budget = tight(module := InTurns()) + nbytes(module.parameters()) // 4
    trainer = lightning.Trainer(
        devices=1, max_epochs=1, barebones=True, callbacks=ForLightning(budget)
    )
    highest()
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(16, 8), 8))
    assert highest() <= budget


def test_a_refusal_s_budget_has_room_for_the_optimizer_s_step(highest):
    def fit(budget):
        optimizer = torch.optim.Adam((model := wide()).parameters())
        wrapped = CheckpointModule(model, budget or tight(model))
        for _ in range(2):
            loss_of(wrapped(batch())).backward()
            optimizer.step()
            optimizer.zero_grad()

    with pytest.warns(match="optimizer="), pytest.raises(BudgetError) as refusal:
        fit(None)
    enough = refusal.value.min_budget
    del refusal
    gc.collect()
    highest()
    fit(enough)
    assert highest() <= enough


def test_a_twin_may_keep_its_state_in_a_subclass_without_memory():
    class Wrapping(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                sums = self.state[weight].setdefault("sums", TwoTensor(weight * 0, weight * 0))
                weight.sub_(sums.add_(weight.grad).a)

    assert measure_optimizer(Wrapping(wide().parameters())).state == 2


def test_a_snapshot_of_the_state_stays_as_it_was_taken():
    wrapped, optimizer = stepped()
    snapshots = [each.cpu() for each in state_of(optimizer) if each.dim()]
    snapshots[0] = snapshots[0].view(-1)  # which holds only the memory
    before = [each.clone() for each in snapshots]
    loss_of(wrapped(batch())).backward()
    optimizer.step()
    assert_identical(snapshots, before)
    homes = [each.data_ptr() for each in state_of(optimizer)]
    optimizer.step()
    assert homes == [each.data_ptr() for each in state_of(optimizer)]  # since nobody holds these


@pytest.mark.parametrize("name", ["Adam", "ranger"])
def test_a_frozen_learner_loads_and_keeps_the_state_of_an_unfrozen_one(name, highest):
    def outcome(limited):
        learn = learner(limited, FASTAI[name])
        learn.splitter = lambda model: [list(model[:-1].parameters()), list(model[-1].parameters())]
        learn.fit(1)
        learn.save("unfrozen")
        learn.create_opt()
        learn.model.zero_grad()
        learn.freeze()
        gc.collect()
        highest()
        learn.load("unfrozen").fit(1)
        assert not limited or highest() <= learn.gradient_checkpoint.plan.budget
        learn.unfreeze()
        learn.fit(2)
        return result(learn.model, learn.opt)

    assert_identical(outcome(True), outcome(False))


def with_idle_weights(kind):
    """A model most of whose weights get no dense gradient."""
    model = deep(depth=2, width=64)
    if kind == "sparse":
        table = nn.Embedding(2**18, 64, sparse=True, device="cuda")
        model.register_forward_hook(lambda _, x, y: y + table(x[0][:, 0].long().abs()))
    else:
        table = nn.Sequential(nn.Linear(64, 64), nn.Linear(4096, 4096)).cuda()
    if kind == "no_grad":
        model.register_forward_hook(lambda _, x, y: y + torch.no_grad()(table[0])(y))
    model[0].idle = table
    return model


@pytest.mark.parametrize("kind", ["unused", "no_grad", "sparse"])
def test_weights_that_get_no_gradient_are_no_reason_to_refuse(kind):
    model, data = with_idle_weights(kind), [(x, x.repeat(8)) for x in torch.randn(16, 8)]
    dls = DataLoaders.from_dsets(data, [], bs=8, num_workers=0, device="cuda")
    sgd = functools.partial(OptimWrapper, opt=torch.optim.SGD)
    learn = quiet(Learner(dls, model, F.mse_loss, opt_func=sgd, cbs=ForFastai()))
    tight(model)
    with only_free(nbytes(model.parameters()) // 2):
        learn.fit(1)
    footprint = learn.gradient_checkpoint.plan.footprint
    assert footprint.gradients < footprint.weights / 10


def test_an_optimizer_that_steps_a_group_at_a_time_is_not_refused_room_for_all(highest):
    model = deep(depth=12, width=512)
    optimizer = torch.optim.AdamW([{"params": each.parameters()} for each in model])
    budget = tight(model) + int(1.4 * nbytes(model.parameters()))
    wrapped, _ = CheckpointModule(model, budget, optimizer=optimizer, offload=False), highest()
    loss_of(wrapped(batch())).backward()
    optimizer.step()
    assert highest() <= budget


def test_a_twin_has_the_options_of_the_largest_group_and_knows_what_it_can_t_tell():
    weights = list(wide().parameters())
    matrices, biases = ([each for each in weights if each.dim() == dim] for dim in (2, 1))
    groups = [{"params": biases}, {"params": matrices, "weight_decay": 0.1}]
    assert measure_optimizer(torch.optim.SGD(groups)).together == 1  # a copy of the gradients
    assert measure_optimizer(torch.optim.Adafactor(matrices)).together == 0
    assert measure_optimizer(torch.optim.Muon(matrices)).guessed
    assert not measure_optimizer(torch.optim.Adam(matrices)).guessed


def test_an_optimizer_that_passes_the_budget_in_a_loop_of_ones_own_is_heard_of():
    class Greedy(torch.optim.SGD):
        def step(self):
            torch.empty(10**8, dtype=torch.uint8, device="cuda")

    first, *others = (model := wide()).parameters()
    optimizer = Greedy([nn.Parameter(torch.ones((), device="cuda")), *others])
    wrapped = CheckpointModule(model, tight(model) + 10**7)
    loss_of(wrapped(batch())).backward()
    with warnings.catch_warnings(action="error"):
        torch.optim.SGD([first]).step()
        Greedy(wide().parameters()).step()  # that of another model
    with pytest.warns(CheckpointWarning, match="optimizer's step passed the budget"):
        optimizer.step()


def test_a_large_buffer_that_a_pass_writes_is_not_copied_on_the_device_and_can_be_put_back():
    def remember(model, _, output):
        model.bank[: len(output)] = output.detach()

    model = deep(depth=2, width=64)
    model.register_buffer("bank", torch.zeros(2**18, 64, device="cuda"))
    model.register_forward_hook(remember)
    tight(model)
    with only_free(model.bank.nbytes // 2):
        loss_of(CheckpointModule(model, "low")(batch())).backward()
    log, before = UndoLog([], backend_for(model.bank.device), quick=False), model.bank.cpu()
    log.before_write(model.bank)
    assert before.any() and log.is_unchanged(model.bank) and not log.nbytes
    model.bank.add_(1)
    assert not log.is_unchanged(model.bank)
    log.undo()
    assert torch.equal(model.bank.cpu(), before)


def test_planning_on_a_crowded_device_leaves_no_large_block_for_small_gradients_to_pin():
    model = nn.Sequential(nn.Embedding(2**14, 1024), nn.Linear(1024, 1024), nn.GELU()).cuda()
    tight(model)
    with only_free(int(1.7 * nbytes(model.parameters()))):
        loss = loss_of(CheckpointModule(model, "low")(torch.arange(8).cuda()))
        assert torch.cuda.memory_reserved() - torch.cuda.memory_allocated() < model[0].weight.nbytes
        loss.backward()


def test_the_needs_of_unlike_optimizers_are_only_a_guess():
    sgd, adam = (kind(wide().parameters()) for kind in (torch.optim.SGD, torch.optim.Adam))
    assert ForLightning._measure_optimizer([sgd, adam]).guessed
    assert not ForLightning._measure_optimizer([adam, adam]).guessed


def test_a_module_that_is_given_only_its_optimizer_fits_the_device():
    optimizer = torch.optim.AdamW((model := deep(depth=12, width=512)).parameters())
    wrapped, _ = CheckpointModule(model, optimizer=optimizer), tight(model)
    with only_free(int(2.6 * nbytes(model.parameters()))):
        loss_of(wrapped(batch())).backward()
        optimizer.step()
    assert on_host(state_of(optimizer))


def test_the_state_makes_way_for_a_second_pass_that_no_plan_knew_of(highest):
    optimizer = torch.optim.Adam((model := wide()).parameters(), fused=True)
    budget = tight(model) + int(1.6 * nbytes(model.parameters()))
    wrapped = CheckpointModule(model, budget, optimizer=optimizer)
    highest()
    for passes in (1, 1, 2, 2, 2):
        sum(loss_of(wrapped(batch())) for _ in range(passes)).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert on_host(state_of(optimizer)) == (passes == 2)
    assert highest() <= budget


def test_a_compiled_step_runs_in_bundles_and_says_that_it_is_not_compiled():
    wrapped, optimizer = stepped()
    loss_of(wrapped(batch())).backward()
    before = result(wrapped, optimizer)
    with pytest.warns(CheckpointWarning, match="without the compiler"):
        torch.compile(optimizer.step, backend="eager")()
    assert on_host(state_of(optimizer)) and not torch.equal(
        before[0], result(wrapped, optimizer)[0]
    )


@two_gpus
@pytest.mark.usefixtures("without_nccl")
@pytest.mark.parametrize("around", [True, False], ids=["around", "inside"])
def test_the_state_waits_on_the_host_under_data_parallel(around):
    def trained(limited):
        optimizer = torch.optim.Adam((model := deep(12, 384, dropout=0)).parameters())
        budget = tight(model) + int(2.8 * nbytes(model.parameters()))
        wrap = lambda m: CheckpointModule(m, budget, optimizer=optimizer) if limited else m  # noqa: E731
        run = wrap(nn.DataParallel(model)) if around else nn.DataParallel(wrap(model))
        for _ in range(3):
            for _ in range(2):
                loss_of(run(batch())).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert on_host(state_of(optimizer)) == limited
        return result(model, optimizer)

    assert_identical(trained(True), trained(False))


def test_a_step_is_warned_of_that_passes_its_budget_before_its_first_pass():
    class Mining(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.automatic_optimization = wide(), False

        def training_step(self, x):
            torch.empty(budget, dtype=torch.uint8, device="cuda")
            self.manual_backward(loss_of(self.network(x)))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    budget = 2 * tight(module := Mining())
    trainer = lightning.Trainer(
        devices=1, max_epochs=1, barebones=True, callbacks=ForLightning(budget)
    )
    with pytest.warns(CheckpointWarning, match="outside its training passes"):
        trainer.fit(module, torch.utils.data.DataLoader(torch.randn(8, 8), 8))


def test_the_state_stays_if_the_host_has_no_room_for_it(monkeypatch):
    optimizer = torch.optim.Adam((model := wide()).parameters(), fused=True)
    budget = tight(model) + int(1.6 * nbytes(model.parameters()))
    wrapped = CheckpointModule(model, budget, optimizer=optimizer)
    loss_of(wrapped(batch())).backward()
    optimizer.step()
    monkeypatch.setattr("fastai_ckpt.measure.workload.host_free", lambda: 1000)
    with pytest.raises(BudgetError, match="2 forward passes"):
        sum(loss_of(wrapped(batch())) for _ in range(2)).backward()
    assert all(tensor.is_cuda for tensor in state_of(optimizer))


def test_state_that_no_step_would_fetch_is_loaded_onto_the_device():
    class Own(Optimizer):
        def step(self):
            super().step()

    def make(weights, lr):
        return Own(weights, [average_grad, momentum_step], lr=lr, mom=0.9)

    learn = learner(False, make)
    learn.fit(1)
    learn.save("own")
    learn.add_cb(ForFastai(budget="1kB")).load("own")
    assert state_of(learn.opt) and all(tensor.is_cuda for tensor in state_of(learn.opt))


@pytest.fixture
def highest(monkeypatch):
    """The allocator's peak since this was last called, though we reset it."""
    seen, reset = [0], torch.accelerator.reset_peak_memory_stats

    def noting(device=None):
        seen.append(torch.cuda.max_memory_allocated())
        reset(device)

    def read():
        noting()
        peak, seen[:] = max(seen), [0]
        return peak

    monkeypatch.setattr(accelerator.torch.accelerator, "reset_peak_memory_stats", noting)
    return read


class ForTransformers(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = wide()

    def forward(self, x):
        return {"loss": loss_of(self.body(x))}


def fit_trainer(model, callback, resume):
    arguments = transformers.TrainingArguments(
        "run", max_steps=3, save_steps=2, disable_tqdm=True, dataloader_pin_memory=False
    )
    arguments._n_gpu = 1
    data = [{"x": x} for x in torch.randn(24, 8)]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callback)
    trainer.train("run/checkpoint-2" if resume else None)
    return "run/checkpoint-2/optimizer.pt"


class ForLightningTrainer(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = wide()

    def training_step(self, x):
        return loss_of(self.body(x))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit_lightning(model, callback, resume):
    silent = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = lightning.pytorch.callbacks.ModelCheckpoint(".", "last", enable_version_counter=False)
    trainer = lightning.Trainer(
        max_epochs=1 + resume,
        devices=1,
        callbacks=[*callback, saving],
        gradient_clip_val=0.1,
        **silent,
    )
    loader = torch.utils.data.DataLoader(torch.randn(16, 8), batch_size=8)
    trainer.fit(model, loader, ckpt_path="last.ckpt" if resume else None)
    return "last.ckpt"


@pytest.mark.parametrize(
    ("kind", "fit", "callback"),
    [
        (ForTransformers, fit_trainer, ForTrainer),
        (ForLightningTrainer, fit_lightning, ForLightning),
    ],
    ids=["Trainer", "Lightning"],
)
def test_a_trainer_resumes_within_the_budget_from_a_file_with_nothing_of_ours(
    kind, fit, callback, highest
):
    def outcome(limited):
        for resume in (False, True):
            budget, _ = tight(model := kind()), highest()
            with open(fit(model, [callback(budget)] * limited, resume), "rb") as file:
                assert b"fastai_ckpt" not in file.read()
            assert (highest() <= budget) == limited
            weights, model = [weight.detach().cpu() for weight in model.parameters()], None
        return weights

    assert_identical(outcome(True), outcome(False))


# Weights that move


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.adapter = Block(256, 0.0).requires_grad_(False), nn.Linear(256, 1)

    def forward(self, x):
        return self.base(x) + self.adapter(x)


def moving(there, back, returns, first_stay=False):
    """Blocks whose frozen weights go `there` to run, and then `back`."""
    seed()
    model = nn.Sequential(nn.Linear(8, 256), *[Adapted() for _ in range(10)]).cuda()

    def hook(change, block, *_):
        for weight in block.base.parameters():
            weight.data = change(weight.data)

    for block in model[1:]:
        if not first_stay:
            hook(back, block)
        block.register_forward_pre_hook(functools.partial(hook, there))
        block.register_forward_hook(functools.partial(hook, back))
        if returns:
            block.register_full_backward_pre_hook(functools.partial(hook, there))
            block.register_full_backward_hook(functools.partial(hook, back))
    return model


def step(model):
    return loss_of(model(torch.randn(128, 8).cuda()))


def peak_of(model):
    gc.collect()
    for _ in range(4):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(model).backward()
    return torch.cuda.max_memory_allocated() - before


MOVES = {
    "to the host": (torch.Tensor.cuda, torch.Tensor.cpu),
    "to half precision": (torch.Tensor.float, torch.Tensor.bfloat16),
}


@pytest.mark.parametrize("returns", [True, False], ids=["hooks bring them back", "nothing does"])
@pytest.mark.parametrize("move", MOVES)
def test_weights_that_move_are_not_held(move, returns):
    ours = CheckpointModule(moving(*MOVES[move], returns), "low")
    assert_identical(train(ours, step, 4), train(moving(*MOVES[move], returns), step, 4))
    by_hand = moving(*MOVES[move], returns=True)
    for block in by_hand[1:]:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    assert peak_of(ours) <= 1.25 * peak_of(by_hand)
    assert ours.plan.peak_bytes < ours.plan.plain_peak_bytes


def test_no_replay_crosses_a_block_whose_weights_are_emptied():
    def swapping():
        def fill(weights, *_):
            for weight in weights:
                weight.untyped_storage().resize_(homes[weight].nbytes)
                weight.data.copy_(homes[weight])

        def empty(weights, *_):
            for weight in weights:
                weight.untyped_storage().resize_(0)

        model = moving(lambda data: data, lambda data: data, returns=False)
        homes = {weight: weight.detach().cpu() for weight in model.parameters()}
        for block in model[1:]:
            weights = list(block.base.parameters())
            block.register_forward_pre_hook(functools.partial(fill, weights))
            block.register_forward_hook(functools.partial(empty, weights))
            block.register_full_backward_pre_hook(functools.partial(fill, weights))
        return model

    assert_trains_alike(swapping, lambda model: CheckpointModule(model, "low"), step, 4)
    with pytest.raises(BudgetError):
        step(CheckpointModule(swapping(), "1MB"))


def test_a_move_that_loses_bits_is_held_as_in_plain_training():
    make = functools.partial(moving, *MOVES["to half precision"], returns=False, first_stay=True)
    assert_identical(train(CheckpointModule(make(), "low"), step), train(make(), step))


def test_a_cast_that_begins_to_lose_bits_once_its_weights_have_trained():
    def outcome(wrap):
        model = moving(*MOVES["to half precision"], returns=False).requires_grad_()
        there = functools.partial(cast_to, torch.float32)
        for block in model[1:]:
            block.register_full_backward_pre_hook(there)
        optimizer, run = torch.optim.SGD(model.parameters(), 0.01), wrap(model)
        for count in range(1, 9):
            step(run).backward()
            if count % 4 == 0:
                optimizer.step()
        return result(model, optimizer)

    def cast_to(dtype, block, _):
        for weight in block.parameters():
            weight.data = weight.data.to(dtype)

    assert_identical(outcome(lambda model: CheckpointModule(model, "low")), outcome(lambda m: m))


def test_a_weight_that_comes_back_different_is_refused():
    loss = step(model := CheckpointModule(moving(*MOVES["to the host"], returns=False), "low"))
    model[3].base.up.weight.data.numpy()[:] += 1
    with pytest.raises(CheckpointError, match="came out differently"):
        loss.backward()


def test_a_switch_whose_checkpoints_hooks_offload_needs_no_more_with_the_callback(highest):
    class Offloading(transformers.Trainer):
        def training_step(self, *args, **options):
            with torch.autograd.graph.save_on_cpu():
                return super().training_step(*args, **options)

    def peak(*callbacks):
        seed()
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 12}
        config = transformers.LlamaConfig(vocab_size=50, num_attention_heads=2, **sizes)
        (model := transformers.LlamaForCausalLM(config)).activation_checkpointing_enable()
        arguments = transformers.TrainingArguments(
            "run", max_steps=2, save_strategy="no", disable_tqdm=True, dataloader_pin_memory=False
        )
        arguments._n_gpu = 1
        data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (16, 128))]
        gc.collect()
        before, _ = torch.cuda.memory_allocated(), highest()
        Offloading(model, arguments, train_dataset=data, callbacks=list(callbacks)).train()
        return highest() - before

    peak()  # which leaves cuBLAS's workspaces
    assert peak(ForTrainer()) <= 1.03 * peak()


def test_momentum_that_a_scheduler_turns_on_after_the_wrapping_is_counted():
    optimizer = torch.optim.SGD((model := deep(depth=12, width=512)).parameters())
    wrapped, _ = CheckpointModule(model, optimizer=optimizer), tight(model)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    with only_free(int(1.8 * nbytes(model.parameters()))):
        loss_of(wrapped(batch())).backward()
        optimizer.step()
    assert on_host(state_of(optimizer))


def test_the_default_sends_the_state_away_when_something_else_takes_its_room():
    optimizer = torch.optim.Adam((model := deep(depth=12, width=512)).parameters(), fused=True)
    wrapped, _ = CheckpointModule(model, optimizer=optimizer), tight(model)
    weights, others = nbytes(model.parameters()), []
    with only_free(int(5 * weights)):
        for step in range(4):
            if step == 2:
                assert not on_host(state_of(optimizer))
                others.append(torch.empty(int(2.2 * weights), dtype=torch.uint8, device="cuda"))
            loss_of(wrapped(batch())).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert on_host(state_of(optimizer))


def test_the_plan_for_state_on_the_host_is_near_the_allocators_figure():
    layers = [(nn.Linear(1024, 1024), nn.LayerNorm(1024)) for _ in range(6)]
    model, data = nn.Sequential(*sum(layers, ())).cuda(), [(x, x) for x in torch.randn(6, 1024)]
    dls = DataLoaders.from_dsets(data, [], bs=2, num_workers=0, device="cuda")
    budget = tight(model) + nbytes(model.parameters())
    (learn := quiet(Learner(dls, model, F.mse_loss, cbs=(ours := ForFastai(budget))))).fit(1)
    assert on_host(state_of(learn.opt))
    assert ours.plan.peak_bytes == pytest.approx(ours.history.peak_bytes.max(), rel=0.05)


def test_steps_in_hooks_beside_an_idle_optimizer_are_counted_as_they_are(highest):
    def step_and_free(optimizer, _):
        optimizer.step()
        optimizer.zero_grad()

    for weight in (model := deep(depth=12, width=256)).parameters():
        hook = functools.partial(step_and_free, torch.optim.Adam([weight], fused=True))
        weight.register_post_accumulate_grad_hook(hook)
    budget = tight(model) + int(0.6 * nbytes(model.parameters()))
    wrapped = CheckpointModule(model, budget, optimizer=(_ := torch.optim.SGD([batch()])))
    highest()
    for _step in range(3):
        loss_of(wrapped(batch())).backward()
    peak = highest()
    assert peak <= budget and wrapped.plan.peak_bytes == pytest.approx(peak, rel=0.05)
    for weight in model.parameters():
        weight._post_accumulate_grad_hooks.clear()  # or the collector would never free them


def test_a_full_device_is_not_blamed_on_state_that_could_wait_on_the_host():
    optimizer = torch.optim.Adam((model := deep(depth=12, width=512)).parameters())
    wrapped, _ = CheckpointModule(model, optimizer=optimizer), tight(model)
    with only_free(int(2.5 * nbytes(model.parameters()))), pytest.raises(BudgetError) as refusal:
        wrapped(torch.zeros(50_000, 8, device="cuda"))
    assert "1. Lower the batch size" in str(refusal.value) and "8-bit" not in str(refusal.value)


def test_hooks_that_free_no_gradient_earn_no_room():
    for weight in (model := wide()).parameters():
        weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    loss_of((wrapped := CheckpointModule(model, "low"))(batch())).backward()
    assert wrapped._checkpointer.scheduler.fleeting == 0


@pytest.mark.parametrize("copies", [1.5, 2.6])
def test_the_hosts_memory_is_shared_with_the_state_or_named_as_a_way_out(copies, monkeypatch):
    optimizer = torch.optim.Adam((model := wide()).parameters())
    free = int(copies * nbytes(model.parameters()))
    for module in (host, measuring):
        monkeypatch.setattr(module, "host_free", lambda: free)
    if copies < 2:
        with pytest.raises(BudgetError, match="more of the host's memory"):
            CheckpointModule(model, tight(model), optimizer=optimizer)(batch())
    else:
        loop = measuring.Loop(measure_optimizer(optimizer))
        workload = measuring.Workload(list(model.modules()), [batch()], loop)
        monkeypatch.setattr(link := workload.backend.link, "_parts", [])
        assert 0 < measuring._host_room(workload, link) < free - 2 * nbytes(model.parameters())
