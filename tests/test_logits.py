"""Deferred logits: the bits of plain training from one copy, for whoever reads them."""

import contextlib
import copy
import pickle
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from fastai.losses import CrossEntropyLossFlat, LabelSmoothingCrossEntropyFlat
from fastai.torch_core import TensorBase
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from benchmarks.measure import peak_bytes
from fastai_ckpt import BudgetError, CheckpointError, GradientCheckpointCallback
from fastai_ckpt.chunking.deferred import Deferred
from fastai_ckpt.graph.deferring import logit_widths
from tests.helpers import (
    Lambda,
    assert_identical,
    assert_trains_alike,
    loss_of,
    mlp,
    seed,
    step_peak,
    train,
)
from tests.learners import assert_same_outcome, image_learner, true_peak
from tests.test_chunks import all_in_chunks, dtypes, planned, threads

pytestmark = pytest.mark.filterwarnings("ignore::fastai_ckpt.CheckpointWarning")
STEPS = {
    "float": lambda logits: logits.float(),
    "soft cap": lambda logits: (logits / 3).tanh() * 3,
    "scale": lambda logits: logits * 0.7,
    "scale in place": lambda logits: (logits * 1).div_(0.7),
    "shift": lambda logits: logits[:, :-1].contiguous(),
    "shift, as a view": lambda logits: logits[:, 1:],
    "first sample": lambda logits: logits[0][None],
}


def entropy(logits, target, **options):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten(), ignore_index=3, **options)


def class_weights(logits):
    return torch.rand(40, dtype=logits.dtype)[torch.randint(40, logits.shape[-1:])]


LOSSES = {
    "mean": entropy,
    "sum": lambda x, y: entropy(x, y, reduction="sum") / 7,
    "each token": lambda x, y: (entropy(x, y, reduction="none") * torch.rand(y.numel())).sum(),
    "weights": lambda x, y: entropy(x, y, weight=class_weights(x)),
    "smoothing": lambda x, y: entropy(x, y, label_smoothing=0.1),
    "both": lambda x, y: entropy(x, y, weight=class_weights(x), label_smoothing=0.1),
    "gather": lambda x, y: x.log_softmax(-1).gather(-1, y[..., None]).sum(),
    "twice": lambda x, y: entropy(x, y) + entropy(x[:, 1:], y[:, :-1]),
    "z-loss": lambda x, y: entropy(x, y) + x.logsumexp(-1).square().mean(),
    "distilled": lambda x, y: F.kl_div(x.log_softmax(-1), torch.rand_like(x), reduction="sum"),
    "transposed": lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
    "binary": lambda x, y: F.binary_cross_entropy_with_logits(x, torch.rand_like(x)),
    "product": lambda x, y: x[..., :4].prod(-1).mean(),
    "fastai": lambda x, y: CrossEntropyLossFlat()(x, TensorBase(y)),
    "fastai's smoothing": lambda x, y: LabelSmoothingCrossEntropyFlat()(x, TensorBase(y)),
}


def with_head(loss, steps=(), classes=50, dtype=torch.float32, width=8):
    def forward(module, x):
        logits = module.head(module.body(x))
        for step in steps:
            logits = STEPS[step](logits)
        return loss(logits, torch.randint(classes, logits.shape[:2]))

    return Lambda(forward, body=mlp(1, width), head=nn.Linear(width, classes)).to(dtype)


@settings(max_examples=100)
@given(
    st.tuples(st.integers(1, 3), st.integers(6, 400)),
    st.integers(17, 300),
    dtypes,
    threads,
    st.lists(st.sampled_from(list(STEPS)), max_size=3),
    st.sampled_from(list(LOSSES)),
    st.sampled_from([False, False, False, True]),
)
def test_any_way_to_a_loss_is_identical(shape, classes, dtype, count, steps, loss, penalty):
    def step(model):
        value = model(x := torch.randn(*shape, 8, dtype=dtype, requires_grad=True))
        return (
            value + loss_of(torch.autograd.grad(value, x, create_graph=True)[0])
            if penalty
            else value
        )

    torch.set_num_threads(count)
    with all_in_chunks():
        make = lambda: with_head(LOSSES[loss], steps, classes, dtype)  # noqa: E731
        assert_trains_alike(make, planned(budget="min"), step, steps=2, replays=False)


@pytest.mark.parametrize(
    ("loss", "steps"),
    [
        ("mean", ["soft cap", "float", "shift"]),
        ("sum", ["scale", "float"]),
        ("both", ["float"]),
        ("smoothing", ["float"]),
        ("gather", ["shift, as a view", "float"]),
        ("twice", ["float"]),
        ("fastai", ["float"]),
    ],
)
def test_it_takes_one_half_precision_copy(loss, steps):
    x = torch.randn(2, 512, 8, dtype=torch.bfloat16)
    model = planned(budget="low")(with_head(LOSSES[loss], steps, 4001, x.dtype))
    peak, static = step_peak(model, x), model.plan.footprint.resident
    assert peak < 1.7 * 1024 * 4001 * 2
    assert 0.99 * peak <= model.plan.peak_bytes - static <= 1.15 * peak


class ByPointer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert type(x) is torch.Tensor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        assert type(gradient) is torch.Tensor
        return gradient


READERS = {
    "equal": lambda t: torch.tensor([torch.equal(t, t.detach() * 1), t.equal(torch.ones(t.shape))]),
    "frexp": lambda t: t.frexp()[0],
    "argmax": lambda logits: logits[:, :-1].contiguous().argmax(-1),
    "a few rows": lambda logits: logits[0, :2].softmax(-1),
    "numpy": lambda logits: torch.from_numpy(logits.detach().numpy()),
    "tolist": lambda logits: torch.tensor(logits.tolist()),
    "repr": lambda logits: torch.tensor(list(repr(logits.detach()).encode())),
    "pickle": lambda logits: pickle.loads(pickle.dumps(logits.detach())),
    "deepcopy": lambda logits: copy.deepcopy(logits.detach()),
    "a write": lambda logits: (logits.detach()[:, 0].zero_(), logits)[1],
    "a custom function": ByPointer.apply,
    "the gradient": lambda logits: logits.retain_grad() or logits,
}


@pytest.mark.parametrize("when", ["in the pass", "after the step"])
@pytest.mark.parametrize("how", READERS)
def test_whoever_reads_the_logits_gets_them(how, when):
    def outcome(wrap):
        def loss(logits, target):
            kinds.append(type(logits))
            value = entropy(logits, target)
            seen.append(READERS[how](logits) if when == "in the pass" else logits)
            return value

        seed()
        seen, x = [], torch.randn(2, 40, 8, dtype=torch.bfloat16)
        trained = train(wrap(with_head(loss, ["float"], dtype=x.dtype)), lambda model: model(x), 2)
        if how == "the gradient" and when == "in the pass":
            seen = [each.grad for each in seen]
        readable = when == "after the step" and how != "a custom function"
        return trained + [READERS[how](each) if readable else each for each in seen]

    kinds = []
    with all_in_chunks():
        assert_identical(outcome(planned(budget="min")), outcome(lambda model: model))
    assert kinds[0] is Deferred


@pytest.mark.parametrize("when", ["in the pass", "after it"])
def test_a_cast_keeps_its_values_when_its_source_changes(when):
    def forward(module, x):
        cast = (logits := module.head(x)).double()
        if when == "in the pass":
            logits.detach().zero_()
        return logits, cast

    def step(model):
        logits, cast = model(torch.randn(64, 8))
        logits.detach().zero_()
        return F.cross_entropy(cast, torch.arange(64))

    with all_in_chunks():
        make = lambda: Lambda(forward, head=nn.Linear(8, 64))  # noqa: E731
        assert_trains_alike(make, planned(budget="min"), step, replays=False)


def gradients_of(model, x):
    for _ in range(2):
        model.zero_grad()
        torch.manual_seed(1)
        peak = peak_bytes(lambda: model(x).backward())
    return peak, [weight.grad for weight in model.parameters()]


def gated(width, inner):
    forward = lambda m, x: x + m.down(F.silu(m.gate(x)) * m.up(x))  # noqa: E731
    layers = {name: nn.Linear(width, inner) for name in ("gate", "up")}
    return Lambda(forward, down=nn.Linear(inner, width), **layers)


@pytest.mark.parametrize("part", ["head", "feed-forward"])
def test_with_exact_false_a_wide_product_is_never_made(part):
    def make():
        seed()
        model = with_head(entropy, classes=2000 if part == "head" else 20)
        model.body = nn.Sequential(*[gated(8, 16 if part == "head" else 2000) for _ in range(2)])
        return model

    x, wide = torch.randn(2, 1024, 8), 2048 * 2000 * 4
    peak, ours = gradients_of(planned(budget="min", exact=False)(make()), x)
    assert peak < (0.4 if part == "head" else 1.6) * wide
    torch.testing.assert_close(ours, gradients_of(make(), x)[1], rtol=1e-3, atol=1e-5)


def test_with_exact_false_a_step_that_has_room_keeps_its_bits():
    make = lambda: with_head(entropy, classes=4000)  # noqa: E731
    step = lambda model: model(torch.randn(2, 256, 8))  # noqa: E731
    assert_trains_alike(make, planned(budget="2GB", exact=False), step, replays=False)


CHANGES = {
    "in place": lambda logits: logits.detach().div_(2),
    "through data": lambda logits: logits.data.div_(2),
    "through numpy": lambda logits: logits.detach().numpy().fill(0),
}


@pytest.mark.parametrize("when", ["in the pass", "after it"])
@pytest.mark.parametrize("how", CHANGES)
def test_logits_may_be_changed_after_their_loss(how, when):
    def forward(module, x):
        loss = F.cross_entropy(logits := module.head(x), torch.arange(64))
        nodes.append(loss.grad_fn._raw_saved_self.data)
        if when == "in the pass":
            CHANGES[how](logits)
        return loss, logits

    def step(model):
        loss, logits = model(torch.randn(64, 8))
        if when == "after it":
            CHANGES[how](logits)
        return loss

    nodes, make = [], lambda: Lambda(forward, head=nn.Linear(8, 64))
    unseen = (how, when) == ("through numpy", "in the pass")
    with all_in_chunks(), pytest.raises(CheckpointError) if unseen else contextlib.nullcontext():
        assert_trains_alike(make, planned(budget="min"), step, replays=False)
    assert nodes[-1].outline


LOGITS = 512 * 8000 * 4


def language_model():
    loss = lambda m, x: F.cross_entropy(m.head(m.body(x)), torch.arange(len(x)))  # noqa: E731
    return Lambda(loss, body=mlp(2), head=nn.Linear(16, 8000))


def many_classes(*cbs):
    make = lambda: nn.Sequential(nn.Flatten(), nn.LazyLinear(4), nn.Linear(4, 5000))  # noqa: E731
    learn = image_learner(*cbs, make=make, loaders={"bs": 256, "count": 512, "size": 2})
    learn.model(learn.dls.one_batch()[0])
    return learn


def test_a_large_vocabulary_takes_one_copy_of_its_logits():
    x = torch.randn(512, 16)
    ours = step_peak(planned(ratio=0.42)(language_model()), x)
    assert ours <= 0.42 * step_peak(language_model(), x)


def test_an_aim_is_silent_about_a_longer_batch():
    model = planned(budget="min")(language_model())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for rows in (300, 310, 320, 330, 512):  # the last is too many shapes to be planned
            model(torch.randn(rows, 16)).backward()


def test_planning_takes_one_copy_of_the_logits_too():
    model, x = language_model(), torch.randn(512, 16)
    with pytest.raises(BudgetError) as refusal:
        planned(budget="1MB")(model)(x)
    assert refusal.value.min_budget < 1.5 * LOGITS
    model = planned(budget=refusal.value.min_budget)(model)
    assert peak_bytes(lambda: model(x).backward()) < refusal.value.min_budget


def test_the_history_counts_a_gradient_once_with_what_it_is_written_over():
    def make():
        return nn.Sequential(nn.Flatten(), nn.Linear(12, 16), language_model())

    callback = GradientCheckpointCallback("min")
    learn = image_learner(callback, make=make, loaders={"bs": 512, "count": 512, "size": 2})
    learn.loss_func, learn.metrics = lambda loss, _: loss, []
    learn.dls.valid = learn.dls.valid.new(dataset=[], n=0)
    truth = true_peak(learn)
    assert callback.history.peak_bytes.max() == pytest.approx(truth, rel=0.25)


def test_a_learners_loss_is_cut_too():
    callback = GradientCheckpointCallback("min")
    assert_same_outcome(
        many_classes, lambda: many_classes(callback), lambda learn: learn.fit(1), replays=False
    )
    assert callback.plan.plain_peak_bytes - callback.plan.peak_bytes > 0.9 * 256 * 5000 * 4


def test_a_refused_budget_names_a_length_that_fits():
    def forward(module, tokens):
        return entropy(module.head(module.body(module.embed(tokens))), tokens)

    def step(length):
        layers = {"embed": nn.Embedding(4000, 16), "body": mlp(2), "head": nn.Linear(16, 4000)}
        model = planned(budget="12MB")(Lambda(forward, **layers))
        model(torch.randint(4000, (1, length))).backward()

    with pytest.raises(BudgetError, match="in place of 2,000") as refusal:
        step(2000)
    length = int(re.search(r"Sequences of ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    step(length)
    with pytest.raises(BudgetError):
        step(int(1.3 * length))


def test_a_compiled_loss_gets_the_whole_logits():
    loss = torch.compile(lambda x, y: entropy(x * 2, y), backend="aot_eager", fullgraph=True)
    make = lambda: with_head(loss, ["float"], 4000, torch.bfloat16)  # noqa: E731
    step = lambda model: model(torch.randn(2, 256, 8, dtype=torch.bfloat16))  # noqa: E731
    assert_trains_alike(make, planned(budget="low"), step, replays=False)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_loss_is_identical():
    def make():
        traced = torch.jit.trace(lambda x: x[..., :4].prod(-1).mean(), torch.ones(2, 2, 9))
        return with_head(lambda x, _: traced(x), ["scale"])

    with all_in_chunks():
        step = lambda model: model(torch.randn(2, 40, 8))  # noqa: E731
        assert_trains_alike(make, planned(budget="min"), step, replays=False)


def edit_after_adding(module, logits, target):
    loss = entropy(logits + module.prior, target)
    module.prior.data.mul_(0.9)
    return loss


def clamp_through_data(module, logits, target):
    logits.data = logits.data.clamp(-0.1, 0.1)
    return entropy(logits, target)


def metric_in_inference_mode(module, logits, target):
    with torch.inference_mode():
        module.prior[0] += logits[:, :-1].argmax(-1).sum()
    return entropy(logits, target)


def mask_that_is_reused(module, logits, target):
    masked = logits + (mask := torch.randn_like(logits))
    mask.zero_()
    return entropy(masked, target)


def data_of_another(module, logits, target):
    (other := torch.empty(0)).data = logits.detach()
    return entropy(logits, target) + other.mean()


ODD_LOSSES = {
    "temperature": lambda m, x, y: entropy(x / m.temperature, y),
    "a learned bias": lambda m, x, y: entropy(x + m.bias, y),
    "new zeros": lambda m, x, y: entropy(torch.cat([x, x.new_zeros(*y.shape, 1)], -1), y),
    "one hot": lambda m, x, y: (x * x.new_zeros(x.shape).scatter_(-1, y[..., None], 1)).sum(),
    "transposed in place": lambda m, x, y: F.cross_entropy((x * 2).transpose_(1, 2), y),
    "one index": lambda m, x, y: x.gather(-1, y[:1, :1, None]).sum(),
    "no rows": lambda m, x, y: x[:, :0].sum() + entropy(x, y),
    **{
        loss.__name__: loss
        for loss in (
            edit_after_adding,
            clamp_through_data,
            metric_in_inference_mode,
            mask_that_is_reused,
            data_of_another,
        )
    },
}


@pytest.mark.parametrize("inside", [True, False], ids=["in the pass", "after it"])
@pytest.mark.parametrize("name", ODD_LOSSES)
def test_odd_losses_are_identical(name, inside):
    def forward(module, x):
        logits = module.head(module.body(x)) * 0.5
        return ODD_LOSSES[name](module, logits, target) if inside else logits

    def make():
        learned = {"temperature": torch.tensor(1.3), "bias": torch.randn(50)}
        model = Lambda(forward, body=mlp(1), head=nn.Linear(16, 50))
        model.register_buffer("prior", torch.randn(50))
        for key, tensor in learned.items():
            model.register_parameter(key, nn.Parameter(tensor))
        return model

    def step(model):
        result = model(torch.randn(2, 40, 16))
        return result if inside else ODD_LOSSES[name](model, result, target)

    target = torch.randint(50, (2, 40))
    with all_in_chunks():
        assert_trains_alike(make, planned(budget="min"), step, replays=False)


def test_the_sum_of_a_last_row_is_identical_on_two_threads():
    torch.set_num_threads(2)
    loss = lambda x, y: entropy(x, y, label_smoothing=0.1, reduction="none")[-1]  # noqa: E731
    make = lambda: with_head(loss, ["scale"], 50257)  # noqa: E731
    assert_trains_alike(
        make, planned(budget="low"), lambda m: m(torch.randn(1, 33, 8)), replays=False
    )


def test_logits_that_training_needs_whole_are_not_deferred_again():
    padded = lambda x, y: entropy(x[..., :4000], y.clamp(max=3999))  # noqa: E731
    x, make = torch.randn(2, 160, 8), lambda: with_head(padded, ["scale"], 4001)
    model = planned(budget="low")(make())
    assert [step_peak(model, x) for _ in range(3)][-1] <= 1.01 * step_peak(make(), x)


@pytest.mark.parametrize("budget", ["23MB", "low"])
@pytest.mark.parametrize("logged", [{0}, {3}, {0, 4}], ids=str)
def test_a_step_that_logs_its_logits_costs_the_others_nothing(budget, logged):
    def loss(logits, target):
        if number in logged:
            logits.max().item()
        return entropy(logits, target)

    x, model = torch.randn(1, 400, 8), planned(budget=budget)(with_head(loss, ["scale"], 8001))
    for number in range(7):
        with contextlib.suppress(BudgetError) if number in logged else contextlib.nullcontext():
            peak = peak_bytes(lambda: model(x).backward())
        assert number in logged or peak < 1.5 * 400 * 8001 * 4, number


def test_a_kept_gradient_outlasts_its_targets():
    def gradient(wrap):
        def loss(logits, target):
            logits.retain_grad()
            kept.extend([logits, target])
            return entropy(logits, target)

        seed()
        kept = []
        wrap(with_head(loss, ["scale"]))(torch.randn(2, 40, 8)).backward()
        kept[1].zero_()
        return [kept[0].grad]

    with all_in_chunks():
        assert_identical(gradient(planned(budget="min")), gradient(lambda model: model))


@pytest.mark.parametrize(
    ("dora", "dtype", "most"),
    [(False, torch.bfloat16, 0.6), (False, torch.float32, 1), (True, torch.float32, 1)],
)
def test_a_head_with_an_adapter_is_identical_in_less_memory(dora, dtype, most):
    def make():
        config = LoraConfig(r=2, use_dora=dora, target_modules=["head"], init_lora_weights=False)
        return inject_adapter_in_model(config, with_head(entropy, ["float"], 4001, dtype))

    x = torch.randn(2, 256, 8, dtype=dtype)
    assert_trains_alike(make, planned(budget="low"), lambda model: model(x), replays=False)
    model = planned(budget="low")(make())
    first, plain = peak_bytes(lambda: model(x).backward()), step_peak(make(), x)
    assert first <= 1.02 * plain
    assert [step_peak(model, x) for _ in range(2)][-1] <= most * 1.01 * plain


def test_an_adapter_on_the_embedding_does_not_hide_the_width_of_the_logits():
    model = nn.Sequential(nn.Embedding(4001, 8), nn.Linear(8, 4001))
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["0"]), model)
    assert 4001 in logit_widths(list(model.modules()))
