"""A deferred tensor acts as the one that it stands for, under all that PyTorch can do with it."""

import collections
import contextlib
import copy
import faulthandler
import inspect
import io
import itertools
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.torch_core import TensorBase, TensorImage, apply, to_detach, to_float, to_np
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fastai_ckpt.chunking import deferred
from fastai_ckpt.chunking.deferred import Deferred
from fastai_ckpt.compat.dispatch import unobserved
from fastai_ckpt.graph.deferring import Deferral
from fastai_ckpt.graph.recorder import Recorder
from fastai_ckpt.graph.recording import close, seal
from fastai_ckpt.graph.tape import Tape
from tests.helpers import run_python

DTYPES = torch.float32, torch.bfloat16
WHEN = "in the pass", "after it", "in inference mode"
ROWS, WIDTH = 37, 37  # several chunks, a tail for each vector loop, and square for linalg


@contextlib.contextmanager
def recording(on):
    if not on:
        yield
        return
    recorder = Recorder(tape := Tape(), deferral=Deferral(range(2, 2**31)))
    recorder.start()
    try:
        yield
    finally:
        recorder.stop()
    seal(close(tape), tape.schedule)


def as_logits(leaf, on):
    """The values of `leaf`, from a head. A shape that has no rows is a view of one that has."""
    if leaf.dim() > 1 and leaf.shape[-1] > 1 and leaf.numel():
        logits = -leaf * -1
    else:
        padded = F.pad(leaf.flatten(), (0, 2))[None]
        logits = (-padded * -1)[0, : leaf.numel()].view(leaf.shape)
    assert not on or logits.memory.formula is not None
    return logits


def described(item):
    """All that a program could tell `item` by."""
    if isinstance(item, Tensor):
        kind = getattr(item, "stands_for", type(item))
        if item.is_meta or item.is_nested:
            return kind, item.dtype
        dense = item.detach() if item.layout is torch.strided else item.detach().to_dense()
        sizes = enumerate(item.shape if item.layout is torch.strided and item.numel() else ())
        strides = [item.stride(dim) for dim, size in sizes if size > 1]
        flat = torch.empty(item.shape, dtype=item.dtype).copy_(dense).as_subclass(Tensor).view(-1)
        if flat.is_floating_point():  # a NaN's sign depends on where in a vector loop it was made
            flat = flat.masked_fill(flat.isnan(), torch.nan)
        bits = flat.view(torch.uint8).numpy().tobytes()
        return kind, item.dtype, item.shape, strides, item.requires_grad, bits
    if isinstance(item, np.ndarray):
        return item.dtype, item.shape, item.tobytes()
    return repr(item) if isinstance(item, int | float | complex | str | torch.dtype) else type(item)


def outcome(call, leaves, on, when):
    """The results of `call` on logits, those logits after it, and the gradients of `leaves`."""
    torch.default_generator.manual_seed(0)
    leaves = [
        leaf.detach().clone(memory_format=torch.contiguous_format).requires_grad_()
        for leaf in leaves
    ]

    def use():
        if when == "in inference mode":  # as a metric does; composite operators stay in one chunk
            with torch.inference_mode():
                results = tree_leaves(call(*[each.detach() for each in logits]))
        else:
            results = tree_leaves(call(*logits))
        floats = [r for r in results if isinstance(r, Tensor) and r.requires_grad]
        floats = [r.real if r.is_complex() else r for r in floats if r.layout is torch.strided]
        # The logits are used again, so the order in which their gradients add up shows too.
        terms = [each * torch.randn(each.shape, dtype=each.dtype) for each in [*floats, *logits]]
        return results, sum(term.sum().float() for term in terms)

    with recording(on):
        logits = [as_logits(leaf, on) for leaf in leaves]
        before = sum(each.tanh().sum() for each in logits)
        used = None if when == "after it" else use()
    results, loss = used or use()
    try:
        (before + loss).backward()
        gradients = [leaf.grad for leaf in leaves]
    except RuntimeError:  # it has no derivative, or has written to what that needs
        gradients = ["no gradient"]
    return [described(each) for each in [*results, *logits, *gradients]]


def compare(call, leaves, when):
    """`"same"`, or how `call` differs, or why plain PyTorch gives nothing to compare with."""
    try:
        plain = outcome(call, leaves, False, when)
    except Exception:
        return "invalid"
    try:
        ours = outcome(call, leaves, True, when)
    except Exception as error:
        return f"raises {error!r:.200}"
    if ours == plain:
        return "same"
    if outcome(call, leaves, False, when) != plain:
        return "unrepeatable"
    return f"differs in {[at for at, each in enumerate(plain) if [each] != ours[at : at + 1]]}"


def operator_cases(share):
    from torch.testing._internal.common_methods_invocations import op_db

    for info, dtype in itertools.product(op_db, DTYPES):
        if "empty" in info.name or not info.supports_dtype(dtype, "cpu") or random.random() > share:
            continue
        torch.default_generator.manual_seed(0)
        # Not `sample_inputs`, which takes minutes in all to search the stack for a TestCase.
        samples = list(itertools.islice(info.sample_inputs_func(info, "cpu", dtype, False), 60))
        for sample, op in itertools.product(
            samples[:: len(samples) // 6 + 1], [info.op, info.inplace_variant]
        ):
            given = sample.input, sample.args, sample.kwargs
            tensors = [each for each in tree_leaves(given) if isinstance(each, Tensor)]
            leaves = [t for t in tensors if t.dtype is dtype and t.layout is torch.strided]

            def call(*logits, given=given, leaves=leaves, op=op):
                swaps = dict(zip(map(id, leaves), logits, strict=True))
                swap = lambda x: swaps[id(x)] if id(x) in swaps else x.clone()  # noqa: E731
                first, args, kwargs = tree_map_only(Tensor, swap, given)
                return op(first, *args, **kwargs)

            if leaves and op and (op is info.op or not sample.broadcasts_input):
                yield f"{info.full_name}{'_' * (op is not info.op)}", call, leaves


def arguments(dtype):
    """Each method is tried with all of these, and compared wherever plain PyTorch takes them."""
    other, index = torch.rand(ROWS, WIDTH, dtype=dtype), torch.randint(WIDTH, (ROWS, WIDTH))
    row, mask, order = other[0].clone(), other > 0.5, torch.randperm(ROWS)
    return [
        *[(), (0,), (-1,), (2,), (0.3,), (other,), (row,), (mask,), (order,), (torch.float64,)],
        *[(0, 1), (1, 0), (0.1, 0.6), (-1, index), (0, order), (mask, 0.5), (mask, other)],
        *[(other, other), (row, row), (other, 0.3), (other, row), (0, 1, 2), (-1, index, other)],
        *[(0, order, other), (0, order, 0.5), (-1, index, other, "sum"), (0, order, other, "mean")],
        *[((order,), other), ((ROWS, WIDTH),), ((2, 2), (1, 2)), (0, (1, WIDTH)), (order, row)],
        *[("",), ("cpu",), (abs,), (TensorBase,), (row, 0, 1), (row, other, row)],
    ]


# An address, or bytes that nothing has written.
UNDEFINED = "_cdata data_ptr const_data_ptr __hash__ new new_empty new_empty_strided resize_"
SUBCLASS = """
    __class__ __dict__ __dir__ __doc__ __module__ __annotations__ __sizeof__ __init__ __new__
    __init_subclass__ __subclasshook__ __getattribute__ __getstate__ __reduce__ __torch_dispatch__
    __torch_function__ _python_dispatch _use_count"""
NOT_COMPARED = [
    *f"{UNDEFINED} {SUBCLASS}".split(),
    "_orig_as_subclass",  # fastai's name for `Tensor.as_subclass`, which offers no hook
    *["_view_func", "_view_func_unsafe"],  # only a subclass's views check their arguments
    "index",  # of first-class dimensions; it never returns from these arguments
]


def member_cases(share):
    for name, dtype in itertools.product(dir(Tensor), DTYPES):
        if name in NOT_COMPARED or random.random() > share:
            continue
        torch.default_generator.manual_seed(0)
        leaves = [torch.rand(ROWS, WIDTH, dtype=dtype)]
        if not inspect.isroutine(getattr(Tensor, name)):
            yield name, lambda x, name=name: getattr(x, name), leaves
            continue
        for args, part in itertools.product(arguments(dtype), PARTS):

            def call(x, name=name, args=args, part=part):
                return getattr(PARTS[part](x), name)(*tree_map_only(Tensor, Tensor.clone, args))

            if is_valid(call, leaves[0]):
                yield f"{name} of {part}", call, leaves


def is_valid(call, tensor):
    with contextlib.suppress(Exception):
        return call(tensor.clone()) is not NotImplemented


PARTS = {
    "all": lambda x: x,
    "its data": lambda x: x.detach(),
    "a slice": lambda x: x[1:].t(),
    "one": lambda x: x[1, 2],
}


def sweep(cases, share):
    """Print each name first, so that the last line says what has crashed."""
    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    random.seed(0)
    deferred.LEAST_BYTES, counts, names, faults = 0, collections.Counter(), set(), {}
    for name, call, leaves in cases(share):
        print(name, flush=True)
        for when in WHEN:
            counts[verdict := compare(call, leaves, when)] += 1
            if verdict == "same":
                names.add(name.split()[0])
            elif verdict not in ("invalid", "unrepeatable"):
                faults[name, when] = verdict
    print(len(names), "names:", {k: counts[k] for k in ("same", "invalid", "unrepeatable")})
    assert not faults, "\n".join(f"{key}: {fault}" for key, fault in faults.items())
    assert counts["same"] > 0.6 * counts.total()


@pytest.mark.parametrize("share", [pytest.param(1, marks=pytest.mark.sweep), 0.01])
def test_each_method_attribute_and_operator_gives_the_same_type_bits_and_gradients(share):
    run_python(f"""
        from tests.test_deferred import member_cases, operator_cases, sweep

        sweep(member_cases, {share})
        sweep(operator_cases, {share})
    """)


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def hooked_after_a_read(x):
    seen = torch.zeros_like(x)
    first = x.tanh().sum()
    x.max().item()
    x.register_hook(lambda gradient: seen.copy_(gradient) * 2)
    x.retain_grad()
    return first, seen, torch.autograd.grad(first + x.prod(), x, retain_graph=True)


def written_beside_a_view(x):
    view = x[:, 1:]
    x.clamp_(max=0.5)
    torch.atleast_2d(x)[0].mul_(3)
    F.relu(x[1:], inplace=True)
    return view


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def with_attribute(x):
    (image := TensorImage(x, size_before=5)).note = "kept"
    scaled = image * 2
    return scaled, scaled.size_before, image.exp().note, isinstance(scaled, TensorImage)


def compiled(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True)


def target():
    return torch.arange(ROWS)


PROGRAMS = {
    "format": lambda x: (f"{x[0, 0]:.3f} {x[0]} {x!r}", str(x.detach())),
    "pickle": lambda x: pickle.loads(pickle.dumps(x.detach())),
    "a pickle's text": lambda x: int(b"fastai_ckpt" in pickle.dumps({"logits": x.detach()})),
    "torch.save": saved_and_loaded,
    "copies": lambda x: (copy.copy(x.detach()), copy.deepcopy([x.detach()])),
    "numpy": lambda x: (np.asarray(x.detach().float()), np.exp(x.detach().float())),
    "dlpack": lambda x: torch.from_dlpack(x.detach()).clone(),
    "old dlpack": lambda x: (x.data_ptr() and 1, torch.from_dlpack(torch.to_dlpack(x)).clone()),
    "constructors": lambda x: (torch.tensor(x), torch.as_tensor(x), torch.tensor([x[0, 0]])),
    "parameter": lambda x: nn.Parameter(x.detach()).sin(),
    "a new leaf": lambda x: torch.autograd.grad((y := x.detach().requires_grad_()).prod(), y),
    "hooks": hooked_after_a_read,
    "writes": written_beside_a_view,
    "one element scaled": lambda x: (x[1, 2].mul_(3), x)[1],
    "scaled by its own element": lambda x: (x.detach() * 2).div_(x.detach()[1, 2]),
    "out": lambda x: torch.exp(torch.ones(x.shape, dtype=x.dtype), out=x.detach() * 2),
    "out, resized": lambda x: (
        torch.exp(torch.ones(3, dtype=x.dtype), out=(y := x.detach() * 2)),
        y,
    ),
    "no_grad": torch.no_grad()(lambda x: (x[1:].exp().detach(), x.max(), x[0].tolist())),
    "inference mode": torch.inference_mode()(
        lambda x: (x[1:].exp(), (x * 2).topk(2), f"{x[0, 0]}")
    ),
    "keywords": lambda x: torch.prod(input=x, dim=1),
    "alpha": lambda x: (x.add(x[:1].detach()[0], alpha=0.3), x.div(0.3, rounding_mode="floor")),
    "distribution": lambda x: torch.distributions.Categorical(logits=x).entropy(),
    "second order": lambda x: torch.autograd.grad(Cubed.apply(x).sum(), x, create_graph=True),
    "vmap": lambda x: torch.vmap(torch.sin)(x),
    "fastai's types": with_attribute,
    "fastai's methods": lambda x: ((y := TensorBase(x)).clone(), y.new_ones(2), repr(y), y.prod(0)),
    "fastai's helpers": lambda x: [
        (to_detach(y), to_np(to_float(y)), apply(torch.exp, y).prod(0), repr(to_detach(y)))
        for y in (x, TensorImage(x))
    ],
    "fastai's target": lambda x: (F.cross_entropy(x, y := TensorBase(target())), y * x),
    "compiled": compiled(lambda x: F.cross_entropy(x * 2, target()) + x.prod()),
    "compiled, on a view": lambda x: compiled(torch.sin)(x[1:]),
    "compiled, eager": compiled(lambda x: x.softmax(0).prod(1), "eager"),
    "compiled, with a break": torch.compile(
        lambda x: x.sin() * x.detach().float().numpy().max().item() * x.tolist()[0][0],
        backend="aot_eager",
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_cannot_tell(name, monkeypatch):
    monkeypatch.setattr(deferred, "LEAST_BYTES", 0)
    for dtype, when in itertools.product(DTYPES, WHEN[:2]):
        leaves = [torch.rand(ROWS, WIDTH, dtype=dtype)]
        plain, ours = (outcome(PROGRAMS[name], leaves, on, when) for on in (False, True))
        assert ours == plain, when


def test_code_that_goes_round_pytorch_is_told_what_to_do(monkeypatch):
    monkeypatch.setattr(deferred, "LEAST_BYTES", 0)
    with recording(True):
        logits = as_logits(torch.rand(ROWS, WIDTH, requires_grad=True), on=True)
    assert type(logits) is Deferred
    with pytest.raises(RuntimeError, match=r"logits\.data_ptr\(\)"):
        torch.to_dlpack(logits)
    with pytest.raises(RuntimeError, match=r"logits\.data_ptr\(\)"), unobserved():
        logits.sum()  # a kernel that only reads must not get a null pointer either
