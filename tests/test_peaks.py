"""Steps that take what no plan foresees: the budget is kept or refused, and the room comes back."""

import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.measure import peak_bytes
from fastai_ckpt import BudgetError, CheckpointModule, CheckpointWarning, MemoryAware
from fastai_ckpt import GradientCheckpointCallback as Callback
from fastai_ckpt.planning.advice import leaner_statics, ranked
from fastai_ckpt.planning.cost_model import StaticMemory
from tests.helpers import (
    Lambda,
    assert_identical,
    assert_trains_alike,
    convnet,
    is_recording,
    loss_of,
    mlp,
    nbytes,
    replaying,
    seed,
    step_peak,
)
from tests.learners import image_learner

MB, W = 10**6, 64


class Unpacks(torch.autograd.Function):
    """Its backward pass takes `extra` bytes for a moment, as unpacking a 4-bit weight does."""

    extra = 0

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.full([Unpacks.extra // 4 + 1], 2.0)[0]


def quantized(budget):
    layers = nn.Sequential(*mlp(16, W), Lambda(lambda _, x: Unpacks.apply(x)))
    return CheckpointModule(layers, strategy=MemoryAware(budget))


def peak_of_step(model, *batch, passes=1):
    def step():
        sum(loss_of(model(*batch)) for _ in range(passes)).backward()

    return peak_bytes(step) + 2 * nbytes(model.parameters()) + batch[0].nbytes


def test_a_step_over_its_budget_tightens_the_next_and_the_room_comes_back(monkeypatch):
    model, x = quantized("20MB"), torch.randn(2000, W)
    ordinary = [peak_of_step(model, x) for _ in range(2)][-1]
    first = model.plan.tally.kept.total()
    monkeypatch.setattr(Unpacks, "extra", 8 * MB)
    with pytest.warns(CheckpointWarning, match="passed its budget"), replaying():
        peaks = [peak_of_step(model, x) for _ in range(5)]
    assert peaks[0] > 20 * MB >= max(peaks[1:]) and model.plan.tally.kept.total() < first
    monkeypatch.setattr(Unpacks, "extra", 0)
    peaks = [peak_of_step(model, x) for _ in range(20)]
    assert peaks[0] < 0.8 * ordinary and peaks[-1] == ordinary
    assert model.plan.tally.kept.total() == first


def test_one_that_no_plan_can_keep_is_refused_with_a_budget_that_works(monkeypatch):
    monkeypatch.setattr(Unpacks, "extra", 30 * MB)
    x = torch.randn(2000, W)
    with pytest.raises(BudgetError, match=r"This step took .* of a budget of 20 MB") as refusal:
        peak_of_step(quantized("20MB"), x)
    model = quantized(budget := refusal.value.min_budget)
    with pytest.warns(CheckpointWarning, match="passed its budget"):
        assert max([peak_of_step(model, x) for _ in range(3)][1:]) <= budget


def test_one_step_of_several_passes_does_not_slow_the_rest_for_good():
    model, x = quantized("20MB"), torch.randn(2000, W)
    ordinary = [peak_of_step(model, x) for _ in range(2)][-1]
    assert peak_of_step(model, x, passes=2) <= 20 * MB
    peaks = [peak_of_step(model, x) for _ in range(11)]
    assert peaks[1] < 0.8 * ordinary and peaks[-1] == ordinary


class Sized(nn.Sequential):
    """It notes whether its last layer is being recorded."""

    def forward(self, x, size):
        x = x.repeat(size, 1) if isinstance(size, int) else x.repeat(100, 1)[size]
        output = super().forward(x)
        self.recorded = is_recording()
        return output


@pytest.mark.parametrize(
    ("small", "large"),
    [
        (1, 100),
        pytest.param(torch.arange(5000) < 50, torch.arange(5000) > 0, marks=pytest.mark.sweep),
    ],
    ids=["an argument", "a mask"],
)
def test_a_pass_that_outgrows_its_inputs_keeps_the_budget_and_recording_stops_again(small, large):
    def gradients(wrap):
        seed()
        model, x = wrap(Sized(*mlp(16, W))), torch.randn(50, W)
        steps = [(peak_of_step(model, x, size), model.recorded) for size in sizes]
        return *zip(*steps, strict=True), [weight.grad for weight in model.parameters()]

    sizes = [small] * 5 + [large] + [small] * 12
    with replaying():
        peaks, recorded, ours = gradients(
            lambda m: CheckpointModule(m, strategy=MemoryAware("20MB"))
        )
    plain_peaks, _, plain = gradients(lambda model: model)
    assert_identical(ours, plain)
    assert max(peaks) <= 20 * MB < max(plain_peaks)
    assert recorded[4:7] == (False, True, True) and not recorded[-1]


class Remembers(torch.optim.SGD):
    """Its state grows with each step, as a history of gradients does."""

    def step(self):
        weight = self.param_groups[0]["params"][0]
        self.state[weight].setdefault("history", []).append(torch.zeros(MB // 2))
        super().step()


def test_an_optimizer_whose_state_grows_tightens_the_steps_and_then_is_refused():
    model, x, peaks = quantized("20MB"), torch.randn(2000, W), []
    optimizer = Remembers(model.parameters(), lr=0)
    with pytest.raises(BudgetError, match="optimizer's state"):
        for steps in range(12):
            peaks.append(peak_of_step(model, x) + 2 * MB * steps)
            optimizer.step()
    assert len(peaks) > 4 and max(peaks) <= 20 * MB


@pytest.mark.parametrize("log_memory", [True, False])
def test_a_learner_is_refused_before_its_optimizer_steps(log_memory, monkeypatch):
    def make():
        return nn.Sequential(nn.Flatten(), nn.Linear(768, 3), Lambda(lambda _, x: Unpacks.apply(x)))

    monkeypatch.setattr(Unpacks, "extra", 30 * MB)
    learn = image_learner(Callback("20MB", log_memory=log_memory), make=make)
    with pytest.raises(BudgetError, match="This step took"):
        learn.fit(1)
    assert_identical(*[list(each.model.parameters()) for each in (learn, image_learner(make=make))])


def test_no_large_tensor_is_held_only_to_replay_a_small_one():
    def forward(self, x):
        for table, layer in zip(self.tables, self.layers, strict=True):
            with torch.no_grad():  # so that it can't be rebuilt
                patched = table.weight + 1
            x = layer(x + patched[torch.arange(len(x))]).tanh()
        return x

    def make():
        tables = nn.ModuleList(nn.Embedding(20_000, 16).requires_grad_(False) for _ in range(6))
        return Lambda(forward, tables=tables, layers=mlp(6))

    x, ours = torch.randn(64, 16), CheckpointModule(make(), "low")
    first = peak_bytes(lambda: loss_of(ours(x)).backward())
    assert first < 1.1 * step_peak(make(), x)
    assert_trains_alike(make, lambda m: CheckpointModule(m, "min"), lambda m: loss_of(m(x)), 4)


def chamfer(self, x):
    distances = torch.cdist(self.layer(x), x)
    return distances.min(0).values.mean() + distances.min(1).values.mean()


@pytest.mark.parametrize(
    "forward", [lambda self, x: (self.layer(x) @ x.T).max(1).values, chamfer], ids=["max", "sum"]
)
def test_the_first_step_takes_no_more_than_a_plain_one_where_one_tensor_is_the_peak(forward):
    make, x = lambda: Lambda(forward, layer=nn.Linear(8, 8)), torch.randn(1000, 8)
    ours = CheckpointModule(make(), "low")
    assert peak_bytes(lambda: loss_of(ours(x)).backward()) < 1.05 * step_peak(make(), x)


def routed(put_back):
    """Blocks that sort eight copies of each row, as a mixture of experts does."""

    def forward(self, x):
        experts, order = self.router(x).topk(8).indices.flatten().sort()
        rows = put_back(self.expert(x[order // 8]), order, experts)
        return x + (rows.view(-1, 8, W) * self.router(x)[:, :8, None]).sum(1)

    seed()
    blocks = [Lambda(forward, router=nn.Linear(W, 16), expert=nn.Linear(W, W)) for _ in range(12)]
    return nn.Sequential(*blocks)


def assigned(rows, order, _):
    (unsorted := torch.empty_like(rows))[order] = rows
    return unsorted


def copied(rows, order, _):
    return torch.empty_like(rows).index_copy_(0, order, rows)


@pytest.mark.parametrize("put_back", [assigned, copied])
def test_rows_that_go_back_in_the_order_of_a_sort_are_dropped(put_back):
    x, wrap = torch.randn(512, W), lambda model: CheckpointModule(model, "low")
    assert step_peak(wrap(routed(put_back)), x) < 0.35 * step_peak(routed(put_back), x)
    assert_trains_alike(lambda: routed(put_back), wrap, lambda model: loss_of(model(x)), steps=5)


def test_rows_that_go_back_by_the_sorted_values_are_kept():
    model = routed(lambda rows, _, experts: copied(rows, experts, None).nan_to_num())
    loss_of((model := CheckpointModule(model, "low"))(torch.randn(512, W))).backward()
    assert model.plan.tally.forced.total() >= 12 * 512 * 8 * W * 4


def test_batches_that_were_made_in_advance_count_one_at_a_time():
    model, batches = CheckpointModule(mlp(4, W), "22MB"), [torch.randn(4096, W) for _ in range(24)]
    for batch in batches:
        loss_of(model(batch)).backward()
    assert nbytes(batches) > model.plan.budget > model.history.peak_bytes.max()


def test_a_refusal_counts_a_list_of_images_and_not_their_channels():
    detector = Lambda(lambda self, images: self.body(torch.stack(images)), body=convnet())
    with pytest.raises(BudgetError, match="A batch of 2 "):
        CheckpointModule(detector, "200kB")([torch.randn(3, 64, 64) for _ in range(2)])


def test_a_refusal_says_to_restart_a_notebook_that_holds_an_earlier_failure(monkeypatch):
    monkeypatch.setattr(sys, "last_value", RuntimeError("CUDA out of memory."), raising=False)
    static = StaticMemory(MB, MB, 0, 0, other=900 * MB, stepping=0, present=0)
    assert "Restart the kernel" in ranked(leaner_statics(static, 100 * MB))


def test_a_budget_that_makes_each_step_need_a_plan_says_so():
    def some_rows(self, x):
        return self.body(x[: (rows := next(counts))]).sum() / rows + self.body(x).sum()

    counts, x = itertools.count(1000, 10), torch.randn(2048, W)
    with pytest.raises(BudgetError) as refusal:
        CheckpointModule(Lambda(some_rows, body=mlp(4, W)), "1MB")(x)
    model = CheckpointModule(Lambda(some_rows, body=mlp(4, W)), int(1.1 * refusal.value.min_budget))
    with pytest.warns(CheckpointWarning, match="planned afresh"):
        for _ in range(12):
            model(x).backward()


def test_losses_that_are_only_logged_do_not_count_as_plain_training_s():
    def forward(self, x):
        for layer in self.body:
            logged.append(F.cross_entropy(self.head(x := layer(x)), labels).detach())
        return F.cross_entropy(self.head(x), labels)

    model, logged = Lambda(forward, body=mlp(6, W), head=nn.Linear(W, 4096)), []
    x, labels = torch.randn(512, W), torch.zeros(512, dtype=torch.long)
    plain = peak_bytes(lambda: model(x).backward())
    (wrapped := CheckpointModule(model, "low"))(x).backward()
    assert wrapped.plan.plain_peak_bytes - wrapped.plan.footprint.resident < 1.15 * plain


def test_a_loop_that_frees_its_gradients_needs_no_room_for_old_ones():
    def peak(budget, accumulates):
        def run():
            for _ in range(4):
                model(x).sum().backward()
                if not accumulates:
                    optimizer.zero_grad()

        # Its head has the largest activations, and is done with before the gradients pile up.
        head = Lambda(lambda _, x: x.repeat(1, 8).sin().mean())
        optimizer = torch.optim.SGD((layers := nn.Sequential(*mlp(8, 256), head)).parameters())
        model = CheckpointModule(layers, budget, optimizer=optimizer)
        return peak_bytes(run) + weights + x.nbytes

    x, weights = torch.randn(500, 256), nbytes(mlp(8, 256).parameters())
    with pytest.raises(BudgetError) as refusal:
        peak("5MB", accumulates=False)
    enough, less = refusal.value.min_budget, refusal.value.min_budget - weights // 2
    assert peak(enough, accumulates=True) <= enough and peak(less, accumulates=False) <= less
    with pytest.raises(BudgetError, match="doesn't fit"):
        peak(less, accumulates=True)


def test_a_pass_is_not_refused_for_a_loss_that_the_one_before_may_not_have():
    def step(first, second):
        loss_of(second(*first(x))).backward()

    def networks():
        seed()
        many = Lambda(lambda m, x: [(x := layer(x)) for layer in m.layers], layers=mlp(6, W))
        return many, Lambda(lambda m, *given: m.layers(sum(given)), layers=mlp(12, W))

    x = torch.randn(2000, W)
    with pytest.raises(BudgetError) as refusal:
        CheckpointModule(networks()[0], "1MB")(x)
    budget = refusal.value.min_budget  # which has room for a loss on all six outputs
    wrapped = [CheckpointModule(each, budget) for each in networks()]
    assert max(peak_bytes(lambda: step(*wrapped)) for _ in range(3)) < budget


@pytest.mark.filterwarnings("error::fastai_ckpt.CheckpointWarning")
def test_a_penalty_on_the_weights_finds_room_for_all_their_gradients():
    def run():
        for _ in range(3):
            model.zero_grad()
            (loss_of(model(x)) + sum(each.square().sum() for each in model.parameters())).backward()

    x, layers = torch.randn(500, 256), mlp(16, 256)
    budget = 2 * nbytes(layers.parameters()) + 12 * MB
    model = CheckpointModule(layers, budget, optimizer=(_ := torch.optim.SGD(layers.parameters())))
    assert peak_bytes(run) + nbytes(layers.parameters()) + x.nbytes <= budget


def test_a_graph_that_is_kept_for_a_second_backward_pass_goes_on_saving():
    def step():
        output = model(x)
        output.sum().backward(retain_graph=True)
        loss_of(output).backward()

    model, x = CheckpointModule(convnet(8), "low"), torch.randn(8, 3, 32, 32)
    peaks = [peak_bytes(step) for _ in range(6)]
    assert max(peaks[3:]) < 1.1 * peaks[1]


def test_the_budget_that_a_gradient_penalty_is_told_of_is_enough():
    def steps(budget):
        model = CheckpointModule(nn.Sequential(*mlp(24, W)), budget)
        for _ in range(2):
            loss_of(torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]).backward()

    x = torch.randn(2000, W, requires_grad=True)
    with pytest.raises(BudgetError, match="create_graph") as refusal:
        steps("12MB")
    steps(refusal.value.min_budget)
