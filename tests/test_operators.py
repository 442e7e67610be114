"""PyTorch's own operator samples, through the recorder and back."""

import ctypes
import itertools
import platform
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from fastai_ckpt import CheckpointModule
from fastai_ckpt.graph.checksums import checksum
from fastai_ckpt.graph.recorder import Recorder
from fastai_ckpt.graph.recording import close, seal
from fastai_ckpt.graph.replay import rebuild
from fastai_ckpt.graph.schedule import Schedule
from fastai_ckpt.graph.tape import Tape
from fastai_ckpt.operators.facts import BITS, INT16, describe
from tests.helpers import Lambda, assert_identical

# The stand-in for a GPU lacks the libraries of the first row. For the second it leaves some memory
# unwritten, or fails, without us too.
BEYOND_THE_STAND_IN = (
    "linalg.(?!vector_norm)|fft|stft|^mode|chol|^lu|qr|svd|pca|inv|logdet|solve|sparse|matrix_exp"
    "|native_batch_norm|mvlgamma|ldexp|segment_reduce"
)
UNDEFINED = ("empty", "resize", "as_strided", "unpool", "linalg.lstsq", "jiterator", "_to_sparse")


def reseed(seed):
    """What `torch.manual_seed` does here, a hundred times faster."""
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(seed)


def fill_new_memory(byte):
    """Make the bytes that a kernel leaves undefined show, by glibc's `M_PERTURB`."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-6, byte)


def with_gradients(op):
    """`op`, followed by its backward kernels inside the same forward pass."""

    def run(x, args, kwargs):
        roots = [t for t in comparable(op(x.requires_grad_(), *args, **kwargs)) if t.requires_grad]
        return torch.autograd.grad(
            roots, x, [root.detach() + 1 for root in roots], create_graph=True
        )

    return run


def comparable(outputs):
    tensors = [t for t in tree_leaves(outputs) if torch.is_tensor(t) and t.layout is torch.strided]
    return [tensor.resolve_conj().resolve_neg() for tensor in tensors]


def check(function, operands):
    """Compare `function` when recorded, and all that it made when replayed. Return what was."""

    def run():
        reseed(0)
        return function(*tree_map_only(torch.Tensor, torch.clone, operands))

    expected = comparable(run())
    fill_new_memory(0x55)
    recorder = Recorder(tape := Tape())
    recorder.start()
    try:
        outputs = run()
    finally:
        recorder.stop()
    assert_identical(comparable(outputs), expected)
    storages = tape.storages
    views = [storages.bookmark(tensor) for tensor in comparable(outputs) if storages.find(tensor)]
    names = {
        re.sub("(?<!_)_$", "", value.recipe.operator.name)
        for value in storages.values
        if value.recipe
    }
    values = [value for value in storages.values if value.recipe and value.checksum is not None]
    del outputs
    seal(close(tape), Schedule())
    reseed(1)
    fill_new_memory(0x33)
    for value in values + [value for value, _ in views]:
        rebuild(value, on_hold=None)  # which compares checksums with the original
    return names


def samples(device):
    for info in op_db:
        supported = info.supported_dtypes(device)
        dtypes = [dtype for dtype in (torch.float32, torch.bfloat16) if dtype in supported]
        stand_in = device == "cuda" and "stand-in" in torch.cuda.get_device_name()
        if (stand_in and re.search(BEYOND_THE_STAND_IN, info.name)) or any(
            word in info.name for word in UNDEFINED
        ):
            continue
        for dtype in dtypes or supported & {torch.int64}:
            count = 10 if dtype is torch.float32 else 3
            reseed(0)
            # Not `sample_inputs`, which takes minutes in all to search the stack for a TestCase.
            for sample in itertools.islice(
                info.sample_inputs_func(info, device, dtype, False), count
            ):
                operands = sample.input, sample.args, sample.kwargs
                yield info.name, lambda x, a, k, op=info.op: op(x, *a, **k), operands
                if (
                    info.supports_autograd
                    and dtype is torch.float32
                    and torch.is_tensor(sample.input)
                    and not stand_in  # where some of plain PyTorch's crash
                ):
                    yield f"{info.name} backward", with_gradients(info.op), operands
                if info.inplace_variant and not sample.broadcasts_input:
                    yield (
                        info.name,
                        lambda x, a, k, op=info.inplace_variant: op(x, *a, **k),
                        operands,
                    )


def more_samples(device):
    x = torch.randn(4, 6, 5, 5, device=device)
    for kind in (torch.nn.LSTM, torch.nn.GRU) if device == "cpu" else ():
        yield kind.__name__, kind(5, 7, 2, bidirectional=True), [x[0]]
    yield "shifts", lambda x: (x.int() << 2, x.int() >> 1), [x]
    yield "weight_norm", lambda x: torch._weight_norm(x, x[:, :1, :1, :1].contiguous()), [x]
    yield "random", lambda x: (x * torch.rand(5, device=device), x * torch.randn_like(x)), [x]
    yield "bernoulli_", lambda x: F.dropout(x, 0.3) + torch.rand_like(x).uniform_(), [x]
    for layout, dtype in itertools.product(
        (torch.contiguous_format, torch.channels_last), (torch.float32, torch.bfloat16)
    ):
        weight, bias = torch.randn(2, 6, device=device)
        norm = lambda x, w, b: F.batch_norm(x, w * 0, w * 0 + 1, w, b, training=True)  # noqa: E731
        yield "batch_norm", norm, [x.to(dtype, memory_format=layout), weight, bias]


def gpu_samples():
    """A call of each operator that only a GPU has, under that operator's name."""
    x, ones = torch.randn(4, 8, 16, 16, device="cuda"), torch.ones(8, device="cuda")
    norm = "miopen_batch_norm" if torch.version.hip else "cudnn_batch_norm"
    yield (
        norm,
        lambda x, w: getattr(torch, norm)(x, w, w, w * 0, w * 1, True, 0.1, 1e-5)[0],
        [x, ones],
    )
    yield "batch_norm_elemt", lambda x, w: torch.batch_norm_elemt(x, w, w, w, w, 1e-5), [x, ones]
    yield "native_dropout", lambda x: torch.native_dropout(x, 0.5, True), [x]
    yield "_fused_rms_norm", lambda x: F.rms_norm(x, [16]), [x]
    kernels = {"efficient": SDPBackend.EFFICIENT_ATTENTION}
    if torch.cuda.get_device_capability() >= (8, 0):
        kernels["flash"] = SDPBackend.FLASH_ATTENTION
    if torch.cuda.get_device_capability() >= (9, 0) and not torch.version.hip:
        kernels["cudnn"] = SDPBackend.CUDNN_ATTENTION
    for name, kernel in kernels.items():

        def attend(x, kernel=kernel):
            with sdpa_kernel(kernel):
                return [F.scaled_dot_product_attention(x, x, x, dropout_p=p) for p in (0, 0.2)]

        yield f"_scaled_dot_product_{name}_attention", attend, [x.half()]


def replay_all(cases, monkeypatch):
    """Check each case that plain PyTorch repeats. Return the operators that were replayed."""
    monkeypatch.setattr(torch, "manual_seed", reseed)  # the samples call it constantly
    warnings.simplefilter("ignore")
    replayed, wrong = set(), set()
    for name, function, operands in cases:
        try:
            reseed(0)
            first = comparable(function(*tree_map_only(torch.Tensor, torch.clone, operands)))
            reseed(0)
            again = comparable(function(*tree_map_only(torch.Tensor, torch.clone, operands)))
            assert_identical(first, again)
        except (RuntimeError, TypeError, AssertionError):
            continue  # plain PyTorch rejects this sample, or doesn't repeat itself on it
        try:
            replayed |= check(function, operands)
        except (RuntimeError, AssertionError) as error:
            wrong.add(f"{name}: {str(error)[:100]}")
        finally:
            fill_new_memory(0)
    assert not wrong, sorted(wrong)
    return replayed


@pytest.mark.sweep
def test_every_replayable_operator_is_replayed_exactly(monkeypatch):
    cases = itertools.chain(samples("cpu"), more_samples("cpu"))
    replayed = replay_all(cases, monkeypatch)
    assert {"_fft_r2c", "_linalg_svd", "cumsum", "index_put", "mkldnn_rnn_layer"} <= replayed
    assert {"convolution_backward", "native_layer_norm_backward", "sort"} <= replayed
    assert len(replayed) > 300


def differentiable_samples():
    for info in op_db:
        if info.supports_autograd and not any(word in info.name for word in UNDEFINED):
            for dtype in {torch.float32} & info.supported_backward_dtypes("cpu"):
                reseed(0)
                inputs = list(
                    itertools.islice(info.sample_inputs_func(info, "cpu", dtype, True), 60)
                )
                for sample in inputs[:: len(inputs) // 12 + 1]:
                    yield info.name, info.op, (sample.input, sample.args, sample.kwargs)
    for number in range(40):
        reseed(number)
        target = torch.randint(5, (24,)).index_fill(0, torch.randperm(24)[:7], -100)
        options = {"weight": torch.rand(5), "label_smoothing": 0.1}
        yield (
            "smoothed",
            F.cross_entropy,
            (torch.randn(24, 5, requires_grad=True), [target], options),
        )


def outputs_and_gradients(op, operands, wrap):
    x, args, kwargs = tree_map_only(
        torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), operands
    )
    leaves = [t for t in tree_leaves([x, args, kwargs]) if torch.is_tensor(t) and t.requires_grad]
    reseed(0)
    outputs = comparable(wrap(Lambda(lambda _: op(x, *args, **kwargs)))())
    roots = [output for output in outputs if output.requires_grad]
    seeds = [torch.randn_like(root) for root in roots]
    return outputs + comparable(torch.autograd.grad(roots, leaves, seeds, allow_unused=True))


@pytest.mark.sweep
def test_every_differentiable_operator_trains_as_it_does_plainly(monkeypatch):
    monkeypatch.setattr(torch, "manual_seed", reseed)
    warnings.simplefilter("ignore")
    checked, wrong = set(), set()
    for name, op, operands in differentiable_samples():
        try:
            plain, again = (outputs_and_gradients(op, operands, lambda m: m) for _ in range(2))
            assert_identical(plain, again)
        except (RuntimeError, TypeError, ValueError, AssertionError):
            continue  # plain PyTorch rejects this sample, or doesn't repeat itself on it
        try:
            assert_identical(outputs_and_gradients(op, operands, CheckpointModule), plain)
            checked.add(name)
        except (RuntimeError, AssertionError) as error:
            wrong.add(f"{name}: {str(error)[:100]}")
    assert not wrong and len(checked) > 400


@pytest.mark.gpu
def test_the_operators_that_only_a_gpu_has_are_replayed_exactly(monkeypatch):
    cases = list(gpu_samples())
    assert {name for name, _, _ in cases} <= replay_all(cases, monkeypatch)


@pytest.mark.real_gpu
def test_every_replayable_operator_is_replayed_exactly_on_a_gpu(monkeypatch):
    cases = itertools.chain(samples("cuda"), more_samples("cuda"))
    replayed = replay_all(cases, monkeypatch)
    assert len(replayed) > 200 and not replayed & {"index_add", "scatter_add"}
    scan, rows = describe(torch.ops.aten.cumsum.default), torch.ones(3, 4, device="cuda")
    assert scan.condition((rows, 1), {}) and not scan.condition((rows[:1], 1), {})


@given(
    st.lists(st.booleans(), max_size=70), st.sampled_from([torch.bool, torch.float32, torch.half])
)
def test_bits_survive_packing(flags, dtype):
    mask = torch.tensor(flags, dtype=dtype)
    assert torch.equal(BITS.unpack(BITS.pack(mask), dtype).flatten()[: len(flags)], mask)


def test_indices_survive_packing():
    indices = torch.tensor([0, 1, 2**15 - 1])
    assert torch.equal(INT16.unpack(INT16.pack(indices), torch.int64), indices)


@pytest.mark.parametrize("change", [torch.neg, lambda x: x.flip(0), lambda x: x.roll(1, 0)])
@pytest.mark.parametrize("shape", [(256, 16), (64, 1021), (2, 50_000)])
def test_a_checksum_notices_changed_signs_and_reordered_rows(change, shape):
    numbers = torch.randn(shape)
    assert torch.equal(checksum_of(numbers), checksum_of(numbers.clone()))
    assert not torch.equal(checksum_of(numbers), checksum_of(change(numbers)))


@given(st.integers(1, 300_000), st.data())
def test_a_checksum_notices_any_one_bit(nbytes, data):
    before = torch.randint(256, (nbytes,), dtype=torch.uint8)
    after = before.clone()
    after[data.draw(st.integers(-nbytes, nbytes - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert not torch.equal(checksum_of(before), checksum_of(after))


def checksum_of(tensor):
    return checksum(tensor.untyped_storage(), tensor.nbytes)
