"""The command, on folders as people keep them."""

import random
import unicodedata
from importlib import metadata
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import Gemma2Config, GPT2Config, LlamaConfig, ViTConfig, WhisperConfig

import fastai_ckpt
from fastai_ckpt.cli import check, compare
from fastai_ckpt.cli.check import Specimen
from fastai_ckpt.cli.compare import digits, read_folder
from fastai_ckpt.cli.main import main
from fastai_ckpt.compat.interceptor import running
from tests.helpers import Lambda, Residual, convnet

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
        (folder / "@eaDir").mkdir()
        (folder / "@eaDir/thumbnail.jpg").write_text("not an image")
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


@pytest.mark.parametrize("limit", [[], ["--segments", "2"], ["--budget", "1GB", "--fp16"]])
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


@pytest.fixture
def small_check(monkeypatch):
    batch = lambda bs: (torch.randn(bs, 3, 32, 32), torch.randint(3, (bs,)))  # noqa: E731
    monkeypatch.setattr(check, "SPECIMENS", [Specimen("convnet", convnet, batch, 8, (Residual,))])
    monkeypatch.setattr(check, "_SECONDS", 0)


def check_row(output):
    return next(line for line in output.splitlines() if "float32" in line).split()[2:]


def test_check_prints_a_report_and_changes_nothing(small_check, capsys):
    before = torch.get_rng_state(), torch.backends.cudnn.deterministic
    assert fastai_ckpt.check("cpu") is True
    output = capsys.readouterr().out
    identical, peak, limit, block_peak, *_, promise = check_row(output)
    assert (identical, promise) == ("yes", "kept") and f"torch {torch.__version__}" in output
    assert 0.3 < float(peak) <= float(limit) < 1 and float(block_peak) < 1
    assert torch.equal(torch.get_rng_state(), before[0])
    assert torch.backends.cudnn.deterministic == before[1]


FAULTS = {
    "differs": ("after_step", lambda cb: next(cb.model.parameters()).data.add_(1e-6), "NO"),
    "over the limit": ("before_backward", lambda _: torch.ones(10**7), "yes"),
    "raises": ("before_backward", lambda _: 1 / 0, "error"),
}


@pytest.mark.parametrize(("event", "fault", "identical"), FAULTS.values(), ids=FAULTS)
def test_check_exits_1_on_a_broken_promise(
    event, fault, identical, small_check, monkeypatch, capsys
):
    faulty = type("Faulty", (check.GradientCheckpointCallback,), {event: fault})
    monkeypatch.setattr(check, "GradientCheckpointCallback", faulty)
    assert main(["check", "--device", "cpu"]) == 1
    row = check_row(capsys.readouterr().out)
    assert (row[0], row[-1]) == (identical, "BROKEN")


def test_check_runs_in_a_clone_that_is_not_installed(small_check, monkeypatch, capsys):
    def from_name(name):
        if name.replace("-", "_") == "fastai_ckpt":
            raise metadata.PackageNotFoundError(name)
        return installed(name)

    installed = metadata.Distribution.from_name
    monkeypatch.setattr(metadata.Distribution, "from_name", from_name)
    assert main(["check", "--device", "cpu"]) == 0
    assert f"fastai_ckpt {fastai_ckpt.__version__}," in capsys.readouterr().out


def test_check_does_not_pass_if_nothing_fitted(small_check, monkeypatch, capsys):
    huge = check.SPECIMENS[0]._replace(model=lambda: torch.empty(2**60, dtype=torch.uint8))
    monkeypatch.setattr(check, "SPECIMENS", [huge])
    assert main(["check", "--device", "cpu"]) == 2
    assert "Nothing was checked" in capsys.readouterr().err


def test_check_ends_if_only_our_steps_run_out_of_memory(small_check, monkeypatch, capsys):
    def model():
        return convnet().append(Lambda(lambda _, x: x.new_empty(2**58) if running() else x))

    monkeypatch.setattr(check, "SPECIMENS", [check.SPECIMENS[0]._replace(model=model)])
    assert main(["check", "--device", "cpu"]) == 2
    assert "DeviceFullError" in capsys.readouterr().out


def test_check_blames_nothing_where_plain_training_varies(small_check, monkeypatch, capsys):
    noise = random.Random()

    def model():
        return convnet().append(Lambda(lambda _, x: x * (1 + noise.random())))

    monkeypatch.setattr(check, "SPECIMENS", [check.SPECIMENS[0]._replace(model=model)])
    assert main(["check", "--device", "cpu"]) == 0
    assert check_row(capsys.readouterr().out)[-1] == "unknown"


def test_digits_need_no_download():
    dls = digits().dataloaders(16, 8)
    assert (dls.c, dls.one_batch()[0].shape) == (10, (8, 3, 16, 16))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare missing", "'missing' doesn't exist"),
        ("compare empty", "no images in subfolders of 'empty'"),
        ("compare broken", str(Path("broken/tea/cut.jpg"))),
        ("compare data --bs 64", "Too few images for one batch: 8"),
        ("compare --segments 1.5", "whole number of 1 or more, not '1.5'"),
        ("compare --segments -1", "whole number of 1 or more, not '-1'"),
        ("compare --ratio 2", "(0, 1], such as 0.5, not '2'"),
        ("compare --budget 6", "ambiguous"),
        ("compare --arch resnet19", "Unknown architecture 'resnet19'"),
        ("compare data --size 32 --bs 4 --budget 1MB", "budget of at least"),
        ("check --device abacus", "such as 'cpu' or 'cuda:1'"),
        ("plan resnet18 --device cuda:99", "Can't use the device 'cuda:99'"),
        ("plan inception_v3 --size 32 --bs 2", "--size"),
        ("plan resnet18 --precision fp16 --card 8GB", "resnet18 is a vision model"),
        ("plan timm/resnet18.a1_in1k --length 8", "is a vision model"),
        ("plan gpt3", "For a language model, pass --length"),
        ("plan ./empty --card 8GB", "'./empty' has no config.json"),
        ("plan nobody/nothing --card 8GB", "no model on the Hub, named 'nobody/nothing'"),
        ("plan llama", "give your card's size"),
        ("plan llama --card 8GB --precision int3", "not one of bf16"),
        ("plan llama --length 1,5", "whole number of 1 or more, not '1,5'"),
        ("plan ./lama --card 8GB", "no folder named './lama'"),
        ("plan llama --card 4090", "it has no unit"),
        ("plan llama --card 8GB --precision 4bit", "Pass --lora-rank"),
        ("plan vit --card 8GB", "vit model is not a causal language model"),
        ("plan whisper --card 8GB", "whisper model is not a causal language model"),
    ],
)
def test_bad_input_gets_a_message(arguments, message, capsys):
    fill("data"), fill("broken"), Path("empty").mkdir()
    LlamaConfig().save_pretrained("llama"), ViTConfig().save_pretrained("vit")
    WhisperConfig().save_pretrained("whisper")
    Path("broken/tea/cut.jpg").write_bytes(Path("data/tea/a.JPG").read_bytes()[:700])
    try:
        status = main(arguments.split())
    except SystemExit as stopped:
        status = stopped.code
    assert status == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("arch", [pytest.param("resnet18", marks=pytest.mark.sweep), "test_vit"])
def test_plan_answers_for_a_batch_that_this_machine_could_not_run(arch, capsys):
    assert main(["plan", arch, "--size", "160", "--bs", "1000000", "--budget", "8GB"]) == 0
    assert "A batch of 1000000 does not fit 8 GB" in capsys.readouterr().out


def planned(config, capsys, *arguments):
    """The figures of `plan` for the callback, from a config that an editor has saved with a BOM."""
    Path("config.json").write_text(config.to_json_string(), "utf-8-sig")
    assert main(["plan", "./config.json", "--card", "1GB", *arguments]) == 0
    (line,) = [row for row in capsys.readouterr().out.splitlines() if row.startswith("longest")]
    return int(line.split()[-1].replace(",", ""))


def test_plan_knows_eager_attention_quantized_weights_and_learned_positions(capsys):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 2}
    sizes |= {"vocab_size": 100, "num_attention_heads": 8, "num_key_value_heads": 8}
    lora = "--lora-rank", "8"
    usual = planned(LlamaConfig(**sizes), capsys, *lora)
    assert planned(Gemma2Config(**sizes), capsys, *lora) < 0.7 * usual
    in_4_bits = LlamaConfig(**sizes, quantization_config={"load_in_4bit": True})
    quantized = planned(in_4_bits, capsys, *lora)
    assert usual < quantized == planned(LlamaConfig(**sizes), capsys, *lora, "--precision", "4bit")
    assert planned(GPT2Config(n_layer=1, n_positions=128), capsys, "--precision", "float16") == 128


def test_plan_answers_for_a_language_model_from_its_config(capsys):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 2}
    LlamaConfig(vocab_size=128256, **sizes).save_pretrained("a model")
    arguments = ["--length", "4,096", "--lora-rank", "8", "--precision", "BF16", "--card", "16 GB"]
    assert main(["plan", " a model", *arguments]) == 0
    rows = {row[:4]: row.split()[-2:] for row in capsys.readouterr().out.splitlines()}
    plain, ours = (int(each.replace(",", "")) for each in rows["long"])
    assert rows["fits"] == ["no", "yes"] and 5 * plain < ours
    assert rows["larg"] == ["none", str(ours // 4096)]
