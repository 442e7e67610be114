"""The manager and the wrappers, in plain PyTorch loops."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from fastai_ckpt import (
    BudgetError,
    CheckpointError,
    CheckpointManager,
    CheckpointModule,
    GradientCheckpointWrapper,
    MemoryAware,
    NoCheckpointing,
    Uniform,
)
from fastai_ckpt.runtime.step import this_thread
from tests.helpers import Lambda, assert_identical, convnet, loss_of, mlp, seed, snapshot

ACTIVATION = 32 * 16 * 4  # bytes


@pytest.fixture
def x():
    return torch.randn(32, 16)


def test_statistics_count_real_storages(x):
    with CheckpointManager(model := mlp(4), Uniform(2)) as manager:
        loss = model(x).sum()
        stats = manager.stats
        assert (stats.num_checkpoints, stats.current_bytes) == (2, 2 * ACTIVATION)
        assert (stats.saved_bytes, stats.recompute_count) == (10 * ACTIVATION, 0)
        loss.backward()
        stats = manager.stats
        assert (stats.num_checkpoints, stats.current_bytes, stats.recompute_count) == (0, 0, 2)
        assert stats.peak_bytes == 7 * ACTIVATION
    with CheckpointManager(model, NoCheckpointing()) as manager:
        model(x).sum().backward()
        assert (manager.stats.peak_bytes, manager.stats.saved_bytes) == (12 * ACTIVATION, 0)
    assert "forward" not in vars(model)


@pytest.mark.parametrize("strategy", [Uniform(3), MemoryAware(ratio=0.6)])
def test_recompute_gives_each_blocks_input_and_holds_nothing(strategy):
    model, inputs = convnet(), []
    for block in model[1]:
        block.register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach().clone()))
    with CheckpointManager(model, strategy) as manager:
        loss = loss_of(model(torch.randn(8, 3, 32, 32)))
        held = manager.stats.current_bytes
        assert_identical([manager.recompute(f"1.{n}") for n in range(6)], inputs)
        assert manager.stats.current_bytes == held
        loss.backward()
        with pytest.raises(CheckpointError, match="no forward pass is waiting"):
            manager.recompute(2)


def test_named_checkpoints_survive_in_place_layers_until_cleared(x):
    model = nn.Sequential(mlp(2), nn.ReLU(inplace=True), mlp(2))
    expected = model[0](x).detach()
    with CheckpointManager(model, Uniform(2)) as manager:
        model[0].register_forward_hook(
            lambda _, __, output: manager.store_checkpoint("mine", output)
        )
        loss = model(x).sum()
        assert torch.equal(manager.get_checkpoint("mine"), expected)
        peak = manager.stats.peak_bytes
        manager.clear()
        assert manager.get_checkpoint("mine") is None and manager.stats.peak_bytes == peak
        loss.backward()
    assert model[0][0][0].weight.grad is not None


def test_added_checkpoint_layers(x):
    with CheckpointManager(model := mlp(4), Uniform(2)) as manager:
        manager.add_checkpoint_layer(1)
        manager.add_checkpoint_layer("3.2")
        output = model(x)
        assert manager.should_checkpoint("1") and manager.should_checkpoint("3.2")
        assert manager.stats.current_bytes == 4 * ACTIVATION and output.requires_grad
        assert manager.get_checkpoint("3.2") is not None
        with pytest.raises(ValueError, match="from 0 to 3"):
            manager.should_checkpoint(4)


def test_a_copy_of_an_open_manager_is_closed(x):
    with CheckpointManager(mlp(4), Uniform(2)) as manager:
        twin = copy.deepcopy(manager)
    with twin:
        twin.model(x)
    assert twin.stats.saved_bytes == 10 * ACTIVATION


def test_memory_threshold_names_the_block(x):
    manager = CheckpointManager(model := mlp(4), Uniform(1), memory_threshold=2.5 * ACTIVATION)
    with manager, pytest.raises(BudgetError, match="at '2'") as caught:
        model(x)
    assert caught.value.min_budget == 4 * ACTIVATION


@pytest.mark.parametrize("backward", [True, False])
def test_a_manager_prolongs_no_activation(x, backward):
    model, storages = mlp(4), []
    for layer in model.modules():
        layer.register_forward_hook(
            lambda _, __, y: storages.append(weakref.ref(y.untyped_storage()))
        )
    gc.disable()
    try:
        with CheckpointManager(model, Uniform(2)) as manager:
            loss = model(x).sum()
            assert manager.stats.current_bytes
            loss.backward() if backward else (loss := None)
            assert not any(storage() is not None for storage in storages)
    finally:
        gc.enable()


def test_pipeline_stages_equal_plain_training():
    def stages():
        seed()
        first = Lambda(lambda self, x, scale: (self.net(x) * scale, x.argmax(1)), net=mlp(2))
        return first, nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(16), nn.Dropout(), mlp(2))

    first, second = stages()
    batches = [torch.randn(8, 16, requires_grad=True) for _ in range(3)]
    for output in [second(first(batch, 2)[0]) for batch in batches]:
        output.sum().backward()
    plain = [*snapshot(first), *snapshot(second), *(batch.grad for batch in batches)]

    first, second = map(GradientCheckpointWrapper, stages())
    batches = [torch.randn(8, 16) for _ in range(3)]
    outputs = [
        second.forward_with_checkpoint(first.forward_with_checkpoint(b, 2)[0]) for b in batches
    ]
    with pytest.raises(ValueError, match="still pending"):
        second.backward_with_checkpoint(torch.ones(3))
    gradients = []
    for (output,) in outputs:
        assert not output.requires_grad
        (middle,) = second.backward_with_checkpoint(torch.ones_like(output))
        gradient, nothing = first.backward_with_checkpoint(middle, None)
        gradients.append(gradient)
    assert_identical([*snapshot(first), *snapshot(second), *gradients], plain)
    assert nothing is None
    with pytest.raises(CheckpointError, match="no forward pass pending"):
        first.backward_with_checkpoint(middle, None)


def test_a_wrapper_has_the_keys_and_items_of_its_module():
    plain = convnet()
    ours = nn.Sequential(*convnet())
    ours[1] = CheckpointModule(CheckpointModule(ours[1], 2))
    ours.load_state_dict(plain.state_dict())
    assert list(ours.state_dict()) == list(plain.state_dict())
    assert_identical(list(ours.state_dict().values()), list(plain.state_dict().values()))
    assert len(ours[1]) == 6 and ours[1][:2][1] is ours[1].module.module[1]
    weights = {key: item for key, item in plain.state_dict().items() if key != "1.0.conv1.bias"}
    assert ours.load_state_dict(weights, strict=False).missing_keys == ["1.0.conv1.bias"]


def test_a_plan_reads_as_a_table_and_says_why_a_tensor_is_kept(x):
    model = CheckpointModule(
        nn.Sequential(mlp(2), Lambda(lambda _, x: torch.empty_like(x).add_(x).sin()), mlp(2)), 2
    )
    model(x)
    for shown in (repr(model.plan), model.plan._repr_html_()):
        for word in ("kept", "dropped", "replay", "optimizer state", "empty_like can"):
            assert word in shown


def test_replacing_a_layer_through_the_wrapper_reaches_the_module(x):
    model = CheckpointModule(
        Lambda(lambda self, x: self.head(self.body(x)), body=mlp(), head=mlp(1))
    )
    model.head = CheckpointModule(mlp(2))
    model.head[1] = nn.Linear(16, 3)
    assert model(x).shape == (32, 3) and model.state_dict()["head.1.weight"].shape == (3, 16)


def test_a_stage_may_take_and_return_nested_tuples():
    rnn, x, state = nn.LSTM(4, 4), torch.randn(3, 2, 4), torch.randn(2, 1, 2, 4, requires_grad=True)
    (expected,) = torch.autograd.grad(rnn(x, tuple(state))[1][1].sum(), state)
    stage = GradientCheckpointWrapper(rnn)
    _, (_, cell) = stage.forward_with_checkpoint(x, tuple(state))
    _, gradients = stage.backward_with_checkpoint(None, (None, torch.ones_like(cell)))
    assert not cell.requires_grad and torch.equal(torch.stack(gradients), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_the_checkpoints_that_were_added(duplicate):
    manager = CheckpointManager(mlp(6), Uniform(6))
    manager.add_checkpoint_layer("3")
    with duplicate(manager) as twin:
        loss = loss_of(twin.model(torch.randn(8, 16)))
        assert twin.should_checkpoint("3") and twin.get_checkpoint("3") is not None
        loss.backward()
    twin.add_checkpoint_layer("4")
    assert not duplicate(manager).should_checkpoint("4")


def test_a_wrapper_that_is_put_over_an_open_manager_stays_and_checkpointing_stops():
    with CheckpointManager(model := mlp(), Uniform(2)) as manager:
        beneath = model.forward
        model.forward = foreign = lambda x: beneath(x)
        loss_of(model(torch.randn(4, 16))).backward()
    model[0].register_forward_hook(lambda *_: passes.append(this_thread.running))
    passes = []
    model(torch.randn(4, 16))
    assert model.forward is foreign and manager.stats.recompute_count > 0 and passes == [None]
