"""The rules of CONTRIBUTING.md, and what importing may change."""

import ast
import copy
import graphlib
import inspect
import json
import re
from dataclasses import dataclass
from pathlib import Path

import fastai.vision.all as fastai
import pytest
import torch

import fastai_ckpt
from fastai_ckpt import CheckpointModule, CheckpointWarning, GradientCheckpointCallback, Strategy
from tests.helpers import assert_trains_alike, convnet, loss_of, run_python
from tests.learners import image_learner

ROOT = Path(__file__).parents[1]
PACKAGE = Path(fastai_ckpt.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text("utf-8")
    for path in sorted(PACKAGE.rglob("*.py"))
    if not path.name.startswith("_")
}


def imports_of(module):
    """The full names of the modules that `module` imports, anywhere in it."""
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = f"fastai_ckpt.{module}".split(".")[: -node.level] if node.level else []
            yield ".".join([*parents, *filter(None, [node.module])])


def our_imports_of(module):
    ours = (name for name in imports_of(module) if name.partition(".")[0] == "fastai_ckpt")
    return {name.removeprefix("fastai_ckpt.") for name in ours}


def layers():
    """The row of each package in the page's table."""
    table = (ROOT / "CONTRIBUTING.md").read_text("utf-8").split("## Layout")[1].split("##")[0]
    rows = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    return {name: at for at, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}


def test_imports_run_one_way():
    row = lambda module: layers()[module.partition(".")[0]]  # noqa: E731
    graph = {module: our_imports_of(module) for module in SOURCES}
    assert [(a, b) for a in graph for b in graph[a] if row(b) > row(a)] == []
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_only_the_integration_and_the_command_import_fastai():
    users = {m for m in SOURCES if any(re.match(r"fastai\b", name) for name in imports_of(m))}
    assert {module.rpartition(".")[0] for module in users} == {"integrations.fastai", "cli"}
    shared = [module for module in SOURCES if module.rpartition(".")[0] == "integrations"]
    assert not [name for m in shared for name in our_imports_of(m) if ".fastai." in name]


def packages_that_mention(pattern):
    return {
        module.partition(".")[0] for module, text in SOURCES.items() if re.search(pattern, text)
    }


def test_only_backends_ask_what_type_a_device_is():
    asking = r"\.is_(cuda|cpu|mps)\b|\.type (==|!=|in|not)|torch\.(cuda|mps)\b|\"(cuda|cpu|mps)\""
    assert packages_that_mention(asking) == {"backends"}


def test_only_compat_touches_private_names_and_nothing_asks_for_a_strategys_class():
    assert packages_that_mention(r"\btorch(\.\w+)*\._(?!functorch.config)[a-zA-Z]") <= {"compat"}
    assert not packages_that_mention(r"isinstance\([\w.]+, (MemoryAware|NoCheckpointing|Best)")


def test_planning_is_tested_without_pytorch():
    run_python(f"""
        import sys, types, pytest

        sys.modules["torch"] = None
        sys.modules["fastai_ckpt"] = package = types.ModuleType("fastai_ckpt")
        package.__path__ = [{str(PACKAGE)!r}]  # without its __init__, which imports fastai
        for module in {[module for module in SOURCES if module.startswith("planning.")]}:
            __import__(f"fastai_ckpt.{{module}}")
        options = ["--noconftest", "-p", "no:cacheprovider", "-k", "afresh or progress"]
        sys.exit(pytest.main([*options, "tests/test_search.py"]))
    """)


@pytest.mark.parametrize("path", sorted(ROOT.glob("nbs/source/**/*.ipynb")), ids=lambda p: p.stem)
def test_a_notebook_says_why_then_has_one_definition_to_a_cell_each_with_an_example(path):
    cells = json.loads(path.read_text("utf-8"))["cells"]
    assert cells[2]["cell_type"] == "markdown"
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    for cell, following in zip(code, [*code[1:], ""], strict=True):
        assert len(cell.splitlines()) <= 100
        if cell.startswith("# | export"):
            names = [node.name for node in ast.parse(cell).body if hasattr(node, "name")]
            assert len(names) <= 1
            if names and not names[0].startswith("_"):
                assert "# | export" not in following and re.search("assert|test_fail", following)


def test_importing_adds_memory_find_and_a_plain_learner_runs_none_of_our_code():
    run_python("""
        import importlib, sys, torch
        from fastai.learner import Learner
        from fastai.optimizer import Optimizer
        from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks

        def state():
            has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
            kernel = has_kernel("aten::matmul", "PythonTLSSnapshot")
            return dict(vars(Learner)), dict(vars(Optimizer)), len(hooks), kernel

        before, loaded = state(), set(sys.modules)
        import fastai_ckpt

        new = set(sys.modules) - loaded
        assert not [name for name in new if name.startswith(("fastai.v", "sklearn", "torchvision"))]
        after = state()
        assert after[0].pop("memory_find") and after == before

        from fastai.test_utils import synth_learner

        def our_calls(work):
            files = []
            sys.setprofile(lambda frame, *_: files.append(frame.f_code.co_filename))
            work()
            sys.setprofile(None)
            return sum(file.startswith(fastai_ckpt.__path__[0]) for file in files)

        def checkpointed():
            callback = fastai_ckpt.GradientCheckpointCallback(fastai_ckpt.Uniform(1))
            learn = synth_learner(cbs=callback)
            learn.fit(1)
            return learn.gradient_checkpoint.history.checkpointing.sum()

        for _ in range(2):
            assert our_calls(lambda: synth_learner().fit(1)) == 0
            assert checkpointed() == 10 and our_calls(checkpointed) > 0
            importlib.reload(fastai_ckpt.integrations.fastai.callback)
            importlib.reload(fastai_ckpt.integrations.fastai.learner)
        after = state()
        assert after[0].pop("memory_find") and after == (*before[:2], before[2] + 1, True)
    """)


def test_a_learner_is_wrapped_only_while_it_has_the_callback_and_copies_are_their_own():
    learn = image_learner()
    before = set(vars(learn))
    learn.add_cb(GradientCheckpointCallback())
    assert "fname" in inspect.signature(learn.export).parameters
    assert copy.copy(learn).export.__self__ is not learn
    assert set(vars(learn.remove_cb(GradientCheckpointCallback))) == before


def test_a_learners_own_override_is_called_and_comes_back():
    learn = image_learner(make=lambda: convnet(1))
    learn.export = override = lambda: hasattr(learn, "gradient_checkpoint")
    with learn.added_cbs(GradientCheckpointCallback()):
        assert learn.export is not override and learn.export() is False
    assert learn.export is override


def test_a_copy_checkpoints_even_if_a_subclass_restores_its_own_state():
    class Own(GradientCheckpointCallback):
        def __setstate__(self, state):
            vars(self).update(state)

    twin = copy.deepcopy(image_learner(Own(fastai_ckpt.Uniform(2))))
    twin.fit(1)
    assert twin.own.history.checkpointing.sum() == 3


def test_a_model_that_checkpoints_itself_is_left_out_of_an_export_without_the_callback():
    learn = image_learner(make=lambda: CheckpointModule(convnet(2)))
    learn.logger = print
    learn.export()
    assert b"fastai_ckpt" not in Path("export.pkl").read_bytes()


@pytest.mark.parametrize("name", ["vision_learner", "cnn_learner", "unet_learner"])
def test_the_vision_learners_show_fastais_arguments(name):
    ours = dict(inspect.signature(getattr(fastai_ckpt, name)).parameters)
    assert ours.pop("checkpoint_segments").kind is inspect.Parameter.KEYWORD_ONLY
    assert ours == inspect.signature(getattr(fastai, name.replace("cnn", "vision"))).parameters


def test_a_strategy_of_ones_own():
    @dataclass(frozen=True)
    class Middles(Strategy):
        def keeps(self, block, structure):
            return block.position == block.depth // 2

    models = []
    wrap = lambda model: models.append(CheckpointModule(model, strategy=Middles())) or models[0]  # noqa: E731
    assert_trains_alike(convnet, wrap, lambda model: loss_of(model(torch.randn(2, 3, 8, 8))))
    assert isinstance(models[0].plan, fastai_ckpt.Plan)
    assert models[0].plan.table.query("kept_bytes > 1000").index.tolist() == ["0", "1.2", "1.5"]


def test_one_warning_does_not_hide_another():
    model = CheckpointModule(torch.nn.Linear(4, 4))
    with pytest.warns(CheckpointWarning) as warned, torch.autograd.graph.save_on_cpu():
        for rows in (2, 3):
            model(torch.randn(rows, 4))
    assert [each.category for each in warned] == [fastai_ckpt.RoundingWarning, CheckpointWarning]
    assert [str(each.message)[:23] for each in warned] == [
        "Other saved-tensor hook",
        "num_segments=1 saves no",
    ]
