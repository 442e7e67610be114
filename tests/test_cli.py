"""The command, on folders as people keep them."""

import unicodedata
from pathlib import Path

import pytest
from PIL import Image

from fastai_ckpt.cli import compare
from fastai_ckpt.cli.images import digits, read_folder
from fastai_ckpt.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::fastai_ckpt.CheckpointWarning")
QUICK = ["--size", "32", "--bs", "4"]


def fill(root, labels=("café au lait", "tea")):
    kinds = [
        ("a.JPG", "RGB"),
        ("b b.png", "RGBA"),
        ("ç.PNG", "L"),
        ("d.jpeg", "CMYK"),
        ("e.gif", "P"),
    ]
    for label in labels:
        (folder := Path(root, label)).mkdir(parents=True)
        for name, mode in kinds:
            Image.effect_noise((40, 30), 50).convert(mode).save(folder / name)
        for stray in ("._a.JPG", ".DS_Store", "Thumbs.db", "notes.txt"):
            (folder / stray).write_text("not an image")
    Path(root, ".ipynb_checkpoints").mkdir()
    Path(root, "README.md").touch()


@pytest.mark.parametrize(
    ("valid", "counts"), [(None, (8, 2)), ("valid", (10, 10)), ("Val", (10, 10))]
)
def test_layouts(valid, counts):
    fill("data/train" if valid else "data")
    if valid:
        fill(f"data/{valid}", (unicodedata.normalize("NFD", "café au lait"), "tea"))
    images = read_folder(Path("data"))
    images.check(bs=4)
    assert (len(images.train), len(images.valid)) == counts
    assert {sample.label for sample in images.valid} == {"café au lait", "tea"}


@pytest.mark.parametrize("limit", [[], ["--segments", "2"], ["--budget", "1GB"]])
def test_compare(limit, capsys):
    fill("data")
    assert main(["compare", "data", *QUICK, *limit]) == 0
    output = capsys.readouterr().out
    assert all(
        word in output for word in ("peak memory", "total time", "accuracy", "identical: yes")
    )
    assert Image.open("memory.png").size[0] > 500


def test_compare_fails_if_the_weights_differ(monkeypatch, capsys):
    class Faulty(compare.GradientCheckpointCallback):
        def after_step(self):
            next(self.learn.model.parameters()).data.add_(1e-3 * self.enabled)

    fill("data")
    monkeypatch.setattr(compare, "GradientCheckpointCallback", Faulty)
    assert main(["compare", "data", *QUICK, "--segments", "1"]) == 1
    assert "identical: NO" in capsys.readouterr().out


def test_digits_need_no_download():
    dls = digits().dataloaders(16, 8)
    assert (dls.c, dls.one_batch()[0].shape) == (10, (8, 3, 16, 16))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare missing", "'missing' doesn't exist"),
        ("compare empty", "no images in subfolders of 'empty'"),
        ("compare broken", "broken/tea/cut.jpg"),
        ("compare data --bs 64", "Too few images for one batch: 8"),
        ("compare --segments 1.5", "whole number of 1 or more, not '1.5'"),
        ("compare --segments -1", "whole number of 1 or more, not '-1'"),
        ("compare --ratio 2", "(0, 1], such as 0.5, not '2'"),
        ("compare --budget 6", "ambiguous"),
        ("compare --arch resnet19", "Unknown architecture 'resnet19'"),
        ("compare data --size 32 --bs 4 --budget 1MB", "budget of at least"),
        ("plan inception_v3 --size 32 --bs 2", "--size"),
    ],
)
def test_bad_input_gets_a_message(arguments, message, capsys):
    fill("data"), fill("broken"), Path("empty").mkdir()
    Path("broken/tea/cut.jpg").write_bytes(Path("data/tea/a.JPG").read_bytes()[:700])
    try:
        status = main(arguments.split())
    except SystemExit as stopped:
        status = stopped.code
    assert status == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("arch", ["resnet18", "test_vit"])
def test_plan_answers_for_a_batch_that_this_machine_could_not_run(arch, capsys):
    assert main(["plan", arch, "--size", "160", "--bs", "1000000", "--budget", "8GB"]) == 0
    assert "A batch of 1000000 does not fit 8 GB" in capsys.readouterr().out
