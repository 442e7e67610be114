"""The callbacks for transformers and Lightning, against those frameworks without them."""

import inspect
import pickle
import pkgutil
import random
import warnings
import weakref
from contextlib import nullcontext
from pathlib import Path

import lightning
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

import fastai_ckpt
from benchmarks.measure import peak_bytes
from fastai_ckpt import BudgetError, CheckpointError, CheckpointModule, CheckpointWarning, Uniform
from fastai_ckpt.backends.registry import HOST
from fastai_ckpt.integrations import lightning as for_lightning
from fastai_ckpt.integrations.transformers import GradientCheckpointCallback
from tests.helpers import (
    Lambda,
    assert_identical,
    assert_nothing_left_on,
    convnet,
    mlp,
    nbytes,
    replaying,
    run_python,
    seed,
    snapshot,
)


def lora():
    seed()
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_attention_heads=2, **sizes))
    return get_peft_model(model, LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"))


def trainer(folder, *callbacks, wrap=lambda model: model, kind=Trainer, **options):
    model, rows = wrap(lora()), torch.randint(50, (16, 64))
    data = [{"input_ids": row, "labels": row, "unused": 0} for row in rows]
    every = {"logging_steps": 1, "save_steps": 2, "eval_steps": 2, "eval_strategy": "steps"}
    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 4}
    options = {"use_cpu": True, "disable_tqdm": True} | every | batches | options
    arguments = TrainingArguments(folder, **options)
    return kind(
        model, arguments, train_dataset=data, eval_dataset=data[:4], callbacks=list(callbacks)
    )


def trained(trainer, **options):
    trainer.train(**options)
    return list(trainer.model.state_dict().values())


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder, "checkpoint-2").iterdir()}


@pytest.mark.parametrize("how", ["callback", "module"])
def test_trainer_trains_evaluates_saves_and_resumes_as_without_us(how):
    def ours():
        if how == "callback":
            return trainer("ours", GradientCheckpointCallback())
        return trainer("ours", wrap=lambda model: CheckpointModule(model, strategy=Uniform(1)))

    weights = trained(plain := trainer("plain"))
    with replaying():
        assert_identical(trained(first := ours()), weights)
    assert logged(first, "eval_loss") == logged(plain, "eval_loss") != []
    assert files("ours").keys() == files("plain").keys()
    assert files("ours")["adapter_model.safetensors"] == files("plain")["adapter_model.safetensors"]
    assert not any(b"fastai_ckpt" in content for content in files("ours").values())
    assert_identical(trained(ours(), resume_from_checkpoint="ours/checkpoint-2"), weights)
    assert "training_step" not in vars(first)


def test_trainer_logs_memory_and_ours_acts_in_place_of_the_models_switch():
    weights = trained(off := trainer("off", GradientCheckpointCallback(enabled=False)))
    both = trainer(
        "both", callback := GradientCheckpointCallback("low"), gradient_checkpointing=True
    )
    with warnings.catch_warnings(action="error", category=CheckpointWarning):
        assert_identical(trained(both), weights)
    assert len(logged(both, "peak_mem")) == 4 and len(callback.history) == 8
    assert max(logged(both, "peak_mem")) < 0.6 * max(logged(off, "peak_mem"))
    assert both.model.is_gradient_checkpointing


def test_a_trainer_that_is_given_fastais_callback_names_its_own():
    with pytest.raises(TypeError, match=r"fastai_ckpt\.integrations\.transformers"):
        trainer("run", fastai_ckpt.GradientCheckpointCallback())


def test_a_deleted_trainer_frees_its_model_without_the_collector():
    model = weakref.ref(
        trainer("run", GradientCheckpointCallback()).model.base_model.model.lm_head.weight
    )
    assert model() is None


def test_a_refused_budget_leaves_trainer_usable():
    refused = trainer("out", callback := GradientCheckpointCallback("10kB"))
    with pytest.raises(BudgetError):
        refused.train()
    assert_nothing_left_on()
    callback.enabled = False
    seed()
    weights, plain = trained(refused), trainer("plain")
    seed()
    assert_identical(weights, trained(plain))


def test_a_wrapper_that_is_put_over_ours_during_a_fit_stays_and_the_next_fit_is_counted_once():
    class Wraps(TrainerCallback):
        def on_train_begin(self, *_, **__):
            if not steps:
                beneath = twice.training_step
                twice.training_step = lambda *args: steps.append(1) or beneath(*args)

    steps, callback = [], GradientCheckpointCallback(Uniform(1))
    twice = trainer("out", callback, Wraps(), max_steps=1)
    for _ in range(2):
        twice.train()
    assert len(steps) == len(callback.history) == 4


def test_a_wrapper_shows_the_signature_of_its_model_and_pickles_as_itself():
    model = CheckpointModule(inner := lora().base_model.model)
    assert inspect.signature(model.forward) == inspect.signature(inner.forward)
    assert (
        type(pickle.loads(pickle.dumps(model))) is CheckpointModule and model.config is inner.config
    )
    # A diffusers pipeline loads each of its models by these two names.
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert pkgutil.resolve_name(f"{each.__module__}.{each.__class__.__name__}") is type(inner)


class Classifier(lightning.LightningModule):
    """It has no `forward`."""

    def __init__(self):
        super().__init__()
        self.net = convnet(6)

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := F.cross_entropy(self.net(batch[0]), batch[1]))
        return {"loss": loss}

    def validation_step(self, batch):
        self.log("valid_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(name, *callbacks, epochs=2, module=Classifier, **options):
    seed()
    model, data = module(), [(torch.randn(3, 24, 24), number % 3) for number in range(32)]
    loader, quiet = (
        torch.utils.data.DataLoader(data, 8),
        {"enable_progress_bar": False, "enable_model_summary": False},
    )
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        accumulate_grad_batches=2,
        log_every_n_steps=1,
        logger=CSVLogger(".", name, version=0),
        callbacks=list(callbacks),
        **quiet,
    ).fit(model, loader, loader, **options)
    return list(model.state_dict().values()), pd.read_csv(f"{name}/version_0/metrics.csv")


def test_lightning_trains_logs_and_resumes_as_without_us():
    make = for_lightning.GradientCheckpointCallback
    with replaying():
        (plain, plain_log), (ours, log) = fit("plain"), fit("ours", callback := make(), epochs=2)
    assert_identical(ours, plain)
    assert log.valid_loss.dropna().tolist() == plain_log.valid_loss.dropna().tolist()
    assert log.peak_mem.max() < 0.7 * fit("off", make(enabled=False))[1].peak_mem.max()
    assert len(callback.history) == 8
    (saved,) = Path("ours/version_0/checkpoints").iterdir()
    assert b"fastai_ckpt" not in saved.read_bytes()
    resumed = [
        fit(name, *cbs, epochs=3, ckpt_path=saved)[0] for name, cbs in (("a", []), ("b", [make()]))
    ]
    assert_identical(*resumed)


def test_lightning_refuses_by_name_and_leaves_nothing_on():
    with pytest.raises(BudgetError):
        fit("small", for_lightning.GradientCheckpointCallback("10kB"))
    assert_nothing_left_on()


def test_a_lightning_module_that_is_compiled_whole_trains_unless_it_has_a_limit():
    def compiled():
        (module := Classifier()).net = convnet(1)
        return torch.compile(module, backend="eager")

    with pytest.warns(CheckpointWarning, match="nothing is saved.*compiled whole"):
        ours, _ = fit("ours", for_lightning.GradientCheckpointCallback(), module=compiled, epochs=1)
    assert_identical(ours, fit("plain", module=compiled, epochs=1)[0])
    with pytest.raises(CheckpointError, match="compiled whole"):
        fit("limited", for_lightning.GradientCheckpointCallback("1GB"), module=compiled)


class Gan(lightning.LightningModule):
    """The generator is called through `forward`, and the critic from inside a container."""

    def __init__(self, toggles):
        super().__init__()
        self.generator, self.parts = mlp(6), nn.ModuleDict({"critic": mlp(5)})
        self.automatic_optimization, self.toggles = False, toggles

    def forward(self, noise):
        return self.generator(noise)

    def training_step(self, real):
        critic, (generating, judging) = self.parts.critic, self.optimizers()
        fake = self(torch.randn_like(real))
        for optimizer, loss in (
            (judging, lambda: (critic(fake.detach()) - critic(real)).mean()),
            (generating, lambda: -critic(fake).mean()),
        ):
            with self.scope(optimizer):
                optimizer.zero_grad()
                self.manual_backward(loss())
                optimizer.step()

    def scope(self, optimizer):
        return self.toggled_optimizer(optimizer) if self.toggles else nullcontext()

    def configure_optimizers(self):
        return [torch.optim.Adam(each.parameters()) for each in (self.generator, self.parts)]


@pytest.mark.parametrize(
    ("strategy", "toggles"), [(None, False), ("3.5MB", True), (Uniform(2), True)], ids=str
)
def test_manual_optimization_is_identical_in_less_memory(strategy, toggles):
    def run(*callbacks):
        seed()
        gan, batches = Gan(toggles), torch.utils.data.DataLoader(torch.randn(6000, 16), 2000)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, barebones=True, callbacks=list(callbacks)
        )
        peak = peak_bytes(lambda: trainer.fit(gan, batches))
        assert not any("forward" in vars(module) for module in gan.modules())
        return peak, snapshot(gan)

    plain, expected = run()
    with replaying():
        peak, state = run(for_lightning.GradientCheckpointCallback(strategy))
    assert_identical(state, expected)
    assert peak < (3.5e6 if strategy == "3.5MB" else 0.7 * plain) < plain
    assert_nothing_left_on()


def test_the_summary_says_when_its_figures_are_for_one_pass_of_several(capsys):
    callbacks = [for_lightning.GradientCheckpointCallback("low")]
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, barebones=True, callbacks=callbacks
    )
    trainer.fit(Gan(toggles=False), torch.utils.data.DataLoader(torch.randn(400, 16), 200))
    assert "for one of its forward passes" in capsys.readouterr().err


@pytest.mark.parametrize("skipped", [0, 2])
def test_a_batch_that_lightning_skips_is_no_detour(skipped):
    class Skips(Classifier):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return None if batch_idx == skipped else loss

    callback = for_lightning.GradientCheckpointCallback(ratio=0.6)
    with warnings.catch_warnings(action="error", category=CheckpointWarning), replaying():
        weights, _ = fit("ours", callback, module=Skips)
    assert_identical(weights, fit("plain", module=Skips)[0])


def test_a_waiting_pass_is_charged_only_the_gradients_that_it_shares():
    class Chain(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.networks = nn.ModuleList(mlp(2, 256) for _ in range(4))
            self.automatic_optimization = False

        def training_step(self, x):
            for network in self.networks:
                x = network(x)
            self.manual_backward(x.sum())
            self.optimizers().step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    # That has room for the weights and their gradients, but not for a second set of them all.
    budget = int(2.8 * nbytes((chain := Chain()).parameters()))
    callback = for_lightning.GradientCheckpointCallback(budget)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True, callbacks=callback)
    trainer.fit(chain, torch.utils.data.DataLoader(torch.randn(24, 256), 8))
    assert callback.plan.peak_bytes <= budget


def test_importing_the_package_loads_neither_framework():
    run_python(
        "import sys, fastai_ckpt; assert not {'transformers', 'lightning'} & set(sys.modules)"
    )


class OwnStep(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        (loss := model.train()(**inputs).loss).backward()
        return loss.detach()


class RunsAgainInAHook(Trainer):
    """As the cached losses of sentence-transformers do."""

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        def again(_):
            with torch.enable_grad():
                model(**inputs).loss.backward()

        with torch.no_grad():
            outputs = model(**inputs)
        if torch.is_grad_enabled():
            outputs.loss.requires_grad_().register_hook(again)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


class CallsAPart(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        body = model.train().get_decoder()
        states = type(body).forward(body, inputs["input_ids"], use_cache=False)[0]
        self.accelerator.backward(loss := states.square().mean())
        return loss.detach()


class Unreplayable(torch.autograd.Function):
    """Stands for a kernel that writes by pointer, and draws its seed from Python."""

    @staticmethod
    def forward(ctx, x):
        random.random()
        return torch.empty_like(x).copy_(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def with_foreign_kernels(model):
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(lambda _, __, y: Unreplayable.apply(y))
    return model


def peak_and_weights(*callbacks, **options):
    short = {"eval_strategy": "no", "save_strategy": "no", "max_steps": 2}
    made = trainer("out", *callbacks, per_device_train_batch_size=8, **short | options)
    return peak_bytes(made.train), list(made.model.state_dict().values())


@pytest.mark.parametrize("kind", [OwnStep, RunsAgainInAHook])
def test_every_pass_of_a_trainers_step_is_covered(kind):
    plain, weights = peak_and_weights(kind=kind)
    switch, _ = peak_and_weights(kind=kind, gradient_checkpointing=True)
    with replaying():
        peak, ours = peak_and_weights(
            GradientCheckpointCallback("low"), kind=kind, gradient_checkpointing=True
        )
    assert_identical(ours, weights)
    assert peak < 1.2 * switch < 0.7 * plain


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_bare_callback_needs_no_more_than_a_switch_that_is_on(reentrant):
    options = {"gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    switch, weights = peak_and_weights(gradient_checkpointing=True, **options)
    with replaying(expected=not reentrant):
        callback = GradientCheckpointCallback()
        peak, ours = peak_and_weights(callback, gradient_checkpointing=True, **options)
    assert_identical(ours, weights)
    assert peak <= switch


def offloading(model):
    def offloaded(function, *args):
        with torch.autograd.graph.save_on_cpu():
            return checkpoint(function, *args, use_reentrant=False)

    model.get_base_model()._set_gradient_checkpointing(True, offloaded)
    return model


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"kind": CallsAPart, "gradient_checkpointing": True}, "Nothing was checkpointed"),
        (
            {"wrap": with_foreign_kernels, "gradient_checkpointing": True},
            "stays on.*foreign kernel",
        ),
        ({"wrap": offloading}, "stays on.*offloads"),
    ],
    ids=["an unseen pass", "foreign kernels", "offload"],
)
def test_the_models_switch_stays_on_where_we_cannot_do_better(options, said):
    switch, weights = peak_and_weights(**options)
    with pytest.warns(CheckpointWarning, match=said):
        peak, ours = peak_and_weights(GradientCheckpointCallback("min"), **options)
    assert_identical(ours, weights)
    assert peak < 1.4 * switch  # the first step has tried one of the four layers without it


def test_so_it_does_on_a_device_that_we_cannot_replay_on(monkeypatch):
    switch, _ = peak_and_weights(gradient_checkpointing=True)
    monkeypatch.setattr(HOST, "supported", False)
    with pytest.warns(CheckpointWarning, match="can't measure memory or checkpoint"):
        peak, _ = peak_and_weights(GradientCheckpointCallback(), gradient_checkpointing=True)
    assert peak < 1.05 * switch


def test_a_budget_is_still_checked_when_the_switch_stays_on():
    options = {"wrap": with_foreign_kernels, "gradient_checkpointing": True}
    with pytest.warns(CheckpointWarning), pytest.raises(BudgetError, match="This step took"):
        peak_and_weights(GradientCheckpointCallback("1MB"), **options)


def test_a_teacher_that_a_trainer_holds_counts_and_evaluation_is_warned_of():
    callback = GradientCheckpointCallback("8MB")
    distilling = trainer("out", callback, per_device_eval_batch_size=400, max_steps=2)
    distilling.teacher, distilling.eval_dataset = (
        nn.Linear(1000, 1000),
        distilling.train_dataset * 25,
    )
    with pytest.warns(CheckpointWarning, match="Validation needed more.*per_device_eval_batch"):
        distilling.train()
    assert callback.plan.footprint.other > 4e6


def test_auto_find_batch_size_understands_a_refusal():
    callback = GradientCheckpointCallback("2500kB")
    searching = trainer("out", callback, per_device_train_batch_size=16, auto_find_batch_size=True)
    with replaying():
        searching.train()
    assert searching.state.global_step == 4 and searching.state.train_batch_size < 16


class EndsEarly(Classifier):
    def on_train_batch_start(self, batch, number):
        return -1 if number == 2 else None


class Decorated(Classifier):
    @torch.autocast("cpu", enabled=False)
    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])


class TakesTheIterator(Classifier):
    def training_step(self, dataloader_iter):
        (x, y), _, _ = next(dataloader_iter)
        return F.cross_entropy(self.net(x), y)


@pytest.mark.parametrize("module", [EndsEarly, Decorated, TakesTheIterator])
def test_lightning_takes_any_step_and_always_closes_it(module):
    with replaying():
        ours, log = fit("ours", for_lightning.GradientCheckpointCallback(), module=module)
    assert_identical(ours, fit("plain", module=module)[0])
    assert log.peak_mem.max() > 0
    assert_nothing_left_on()


def test_lightning_counts_a_callbacks_tensors_and_warns_of_validation():
    class Greedy(Classifier):
        def validation_step(self, batch):
            self.net(batch[0].repeat(20, 1, 1, 1))

    (average := lightning.Callback()).weights = torch.zeros(500_000)
    with pytest.warns(CheckpointWarning, match="Validation needed more"):
        fit("ours", average, ours := for_lightning.GradientCheckpointCallback("6MB"), module=Greedy)
    assert ours.plan.footprint.other >= 2e6


class CachesItsGradient(Trainer):
    """Embeds without gradients, and again in halves from a hook on the loss."""

    def compute_loss(self, model, inputs, **_):
        def embed(tokens):
            return model.get_decoder()(input_ids=tokens, use_cache=False)[0].mean(1)

        def again(_):
            with torch.enable_grad():
                for half, gradient in zip(halves, vectors.grad.chunk(2), strict=True):
                    embed(half).backward(gradient)

        halves = inputs["input_ids"].chunk(2)
        with torch.no_grad():
            vectors = torch.cat(list(map(embed, halves)))
        (loss := (vectors.requires_grad_() @ vectors.T).logsumexp(1).mean()).backward()
        (loss := loss.detach().requires_grad_()).register_hook(again)
        return loss


def test_a_loss_that_runs_the_models_body_from_a_backward_hook_is_checkpointed():
    plain, weights = peak_and_weights(kind=CachesItsGradient)
    with replaying():
        peak, ours = peak_and_weights(GradientCheckpointCallback("low"), kind=CachesItsGradient)
    assert_identical(ours, weights)
    assert peak < 0.6 * plain


def test_the_growing_history_of_lbfgs_is_within_the_budget():
    class Searching(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            seed()
            self.net = mlp(depth=8, width=128)

        def training_step(self, batch):
            return F.mse_loss(self.net(batch), batch)

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=4, history_size=5)

    def outcome(*callbacks):
        silent = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        fitter = lightning.Trainer(
            accelerator="cpu", max_epochs=1, callbacks=list(callbacks), **silent
        )
        module, batches = Searching(), torch.utils.data.DataLoader(torch.randn(3000, 128), 1500)
        return peak_bytes(lambda: fitter.fit(module, batches)), list(module.parameters())

    plain, weights = outcome()
    peak, ours = outcome(for_lightning.GradientCheckpointCallback(budget := int(0.85 * plain)))
    assert_identical(ours, weights)
    assert peak <= budget


def test_a_trainer_s_model_may_checkpoint_layers_that_have_blocks_of_their_own():
    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return {"loss": x.square().mean()}

    def weights(*callbacks):
        seed()
        layers = [Lambda(lambda self, x: x + self.experts(x), experts=mlp()) for _ in range(3)]
        model, data = Lambda(forward, layers=nn.ModuleList(layers)), [{"x": torch.randn(16)}] * 24
        options = {"use_cpu": True, "save_strategy": "no", "remove_unused_columns": False}
        arguments = TrainingArguments(disable_tqdm=True, num_train_epochs=1, **options)
        return trained(Trainer(model, arguments, train_dataset=data, callbacks=list(callbacks)))

    assert_identical(weights(GradientCheckpointCallback("1GB")), weights())


def test_passes_that_find_gradients_do_not_count_on_their_room():
    class Twice(Trainer):
        def training_step(self, *args, **kwargs):
            return super().training_step(*args, **kwargs) + super().training_step(*args, **kwargs)

    def fit(budget):
        seed()
        model = Lambda(lambda self, x: {"loss": self.body(x).square().mean()}, body=mlp(8, 256))
        options = {"use_cpu": True, "save_strategy": "no", "remove_unused_columns": False}
        arguments = TrainingArguments(disable_tqdm=True, num_train_epochs=1, optim="sgd", **options)
        data, callback = [{"x": torch.randn(96, 256)}] * 24, GradientCheckpointCallback(budget)
        Twice(model, arguments, train_dataset=data, callbacks=[callback]).train()
        return callback.history.peak_bytes.max()

    with warnings.catch_warnings(action="error", category=CheckpointWarning):
        assert fit(budget := int(0.75 * fit("1GB"))) <= budget


def test_a_loss_that_caches_its_gradient_is_not_told_that_there_is_nothing_to_save():
    with warnings.catch_warnings(record=True, action="always") as caught:
        peak_and_weights(GradientCheckpointCallback(), kind=CachesItsGradient)
    assert not [each for each in caught if "nothing to save" in str(each.message)]
