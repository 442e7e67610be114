"""Run the benchmark, and write its tables and its plot into docs/."""

import argparse
import platform
import re
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks import methods, sequences, whole_steps
from benchmarks.architectures import (
    ARCHITECTURES,
    TINY_BLOCKS,
    Workload,
    awd_lstm,
    chain,
    diffusion_unet,
    llama,
    lora_llama,
    loss_of,
    mamba,
    qlora_llama,
    resnet50,
    unet34,
    vit_tiny,
)
from benchmarks.measure import keep_freed_memory, seconds_of, time_ratios
from benchmarks.trials import Trial
from fastai_ckpt import BudgetError, MemoryAware, Segments, Uniform
from fastai_ckpt.strategies.memory_aware import BestEffort

DOCS = Path(__file__).parents[1] / "docs"
Rows = list[list[str]]
SIDE_BY_SIDE = ["model", "method", "memory", "time", "largest difference"]


def at_ratio(ratio: float) -> methods.Method:
    """fastai_ckpt with a limit of `ratio`."""
    return partial(methods.ours, strategy=MemoryAware(ratio=ratio))


def aiming(budget: str, exact: bool = True) -> methods.Method:
    """fastai_ckpt with a budget that is no number."""
    return partial(methods.ours, strategy=MemoryAware(budget, exact=exact))


def _side_by_side(
    name: str,
    make: Callable[[], Workload],
    contenders: dict[str, methods.Method],
    device: str,
    rounds: int,
) -> Rows:
    """A row for each contender but the first, with which they are compared."""
    trials = {who: Trial.of(make, method, device) for who, method in contenders.items()}
    times = time_ratios({who: trial.step for who, trial in trials.items()}, rounds, device)
    first = next(iter(trials.values()))
    return [
        [
            name,
            who,
            f"{trial.peak / first.peak:.2f}",
            f"{times[who]:.2f}",
            f"{trial.largest_difference(first):.1g}",
        ]
        for who, trial in trials.items()
        if trial is not first
    ]


def floor(device: str, rounds: int) -> Rows:
    """The models whose peak is one backward operator."""
    rows = [SIDE_BY_SIDE]
    for make, ratios in ((llama, (0.5, 0.4)), (unet34, (0.45,))):
        contenders = {"plain": methods.plain, "checkpoint, per block": methods.per_block}
        contenders |= {f"`ratio={ratio}`": at_ratio(ratio) for ratio in ratios}
        contenders |= {'`"min", exact=False`': aiming("min", exact=False)}
        rows += _side_by_side(make.__name__, make, contenders, device, rounds)
    return rows


def switches(device: str, rounds: int) -> Rows:
    """The models that have gradient checkpointing built in, and one that is wrapped by hand."""
    contenders = {"plain": methods.plain, "its own switch": methods.own_switch}
    contenders |= {f'`"{aim}"`': aiming(aim) for aim in ("low", "min")}
    tables = [
        _side_by_side(make.__name__, make, contenders, device, rounds)
        for make in (lora_llama, qlora_llama, diffusion_unet, vit_tiny)
    ]
    by_hand = {"plain": methods.plain, "checkpoint, per layer": methods.per_block}
    by_hand |= {who: method for who, method in contenders.items() if who.startswith("`")}
    tables.append(_side_by_side("awd_lstm", awd_lstm, by_hand, device, rounds))
    return [SIDE_BY_SIDE, *(row for table in tables for row in table)]


def compiler(device: str, rounds: int) -> Rows:
    """Compiled blocks with fastai_ckpt, and the compiler's own budget."""
    contenders: dict[str, methods.Method] = {"compiled blocks": methods.compiled_blocks}
    for name, strategy in {
        "ratio=0.6": MemoryAware(ratio=0.6),
        '"min"': MemoryAware("min"),
    }.items():
        contenders[f"compiled blocks, `{name}`"] = partial(
            methods.compiled_blocks, strategy=strategy
        )
    for budget in (0.4, 0.15):
        contenders[f"compiled whole, `activation_memory_budget={budget}`"] = partial(
            methods.compiled, budget=budget
        )
    return [SIDE_BY_SIDE, *_side_by_side("vit_tiny", vit_tiny, contenders, device, rounds)]


def frontier(device: str, rounds: int) -> Rows:
    """Every method on ResNet-50."""
    families: dict[str, dict[str, methods.Method]] = {
        "plain training": {"": methods.plain, "again, as the control": methods.plain},
        "fastai_ckpt MemoryAware": {f"ratio={r}": at_ratio(r) for r in (0.5, 0.35, 0.25, 0.18)}
        | {'"min"': aiming("min")},
        "fastai_ckpt Segments": {
            f"{n}": partial(methods.ours, strategy=Segments(n)) for n in (2, 4)
        },
        "checkpoint, per block": {"": methods.per_block},
        "checkpoint_sequential, per stage": {
            f"{n} segments": partial(methods.per_stage, segments=n) for n in (2,)
        },
        "selective checkpointing": {"": methods.selective},
        "torch_remat, per block": {"": methods.remat},
        "gradient accumulation": {"4 pieces": partial(methods.accumulated, pieces=4)},
    }
    trials = {
        f"{family}: {setting}".removesuffix(": "): Trial.of(resnet50, method, device)
        for family, settings in families.items()
        for setting, method in settings.items()
    }
    plain = trials["plain training"]
    times = time_ratios({name: trial.step for name, trial in trials.items()}, rounds, device)
    points = {
        name: (trial.peak / plain.peak, times[name], trial.equals(plain))
        for name, trial in trials.items()
    }
    plot_frontier(list(families), points, device)
    rows = [
        [name, f"{m:.2f}", f"{t:.2f}", "yes" if exact else "no"]
        for name, (m, t, exact) in points.items()
    ]
    return [["method", "memory", "time", "bit-identical"], *rows]


def plot_frontier(
    families: list[str], points: dict[str, tuple[float, float, bool]], device: str
) -> None:
    """Draw time against memory. Hollow markers change the results of training."""
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    ax = figure.subplots()
    for family, marker in zip(families, "*oDs^vPX", strict=True):
        memory, seconds, exact = zip(
            *(p for name, p in points.items() if name.startswith(family)), strict=True
        )
        style = "-" if "MemoryAware" in family else ""
        ax.plot(
            memory,
            seconds,
            marker + style,
            ms=8,
            fillstyle="full" if all(exact) else "none",
            label=family,
        )
    ax.set(
        xlabel="peak memory of a step (plain = 1)",
        ylabel="time of a step (plain = 1)",
        xlim=(0, 1.05),
    )
    ax.set_title(
        f"ResNet-50 on {device}. Hollow markers change the results of training.", fontsize="medium"
    )
    ax.grid(alpha=0.3)
    ax.legend(fontsize="small")
    figure.savefig(DOCS / "frontier.png", dpi=110)


def architectures(device: str, rounds: int) -> Rows:
    """Each architecture under `Uniform(2)`, and at the memory of per-block checkpointing."""
    header = ["model", "plain step", "`Uniform(2)`", "per block: memory → time"]
    rows = [[*header, "`MemoryAware`: memory → time", "share of the extra time", "bit-identical"]]
    shares = []
    for name, make in ARCHITECTURES.items():
        plain = Trial.of(make, methods.plain, device)
        uniform = Trial.of(make, partial(methods.ours, strategy=Uniform(2)), device)
        exact, compared = uniform.equals(plain), ["no blocks to wrap", "", ""]
        if make().blocks:
            theirs = Trial.of(make, methods.per_block, device)
            ours = _within(make, theirs.peak / plain.peak, device)
            steps = {"plain": plain.step, "theirs": theirs.step, "ours": ours.step}
            times = time_ratios(steps, rounds, device)
            shares.append((times["ours"] - 1) / (times["theirs"] - 1))
            compared = [
                f"{theirs.peak / plain.peak:.2f} → {times['theirs']:.2f}",
                f"{ours.peak / plain.peak:.2f} → {times['ours']:.2f}",
                f"{shares[-1]:.2f}",
            ]
            exact &= ours.equals(plain)
        uniform_share = f"{uniform.peak / 1e6:.0f} MB ({uniform.peak / plain.peak:.2f})"
        rows.append(
            [name, f"{plain.peak / 1e6:.0f} MB", uniform_share, *compared, "yes" if exact else "no"]
        )
    return [*rows, ["mean", "", "", "", "", f"{statistics.mean(shares):.2f}", ""]]


def _within(make: Callable[[], Workload], ratio: float, device: str) -> Trial:
    """Ours at `ratio`, or at the least ratio above it that can be met."""
    try:
        return Trial.of(make, at_ratio(min(ratio, 1)), device)
    except BudgetError:
        return _within(make, ratio + 0.01, device)


def overhead(device: str, rounds: int) -> Rows:
    """Deep models of tiny tensors, whose time is all the host's."""
    contenders = {
        "per block": methods.per_block,
        "plain": methods.plain,
        "idle hooks": methods.idle_hooks,
        "`MemoryAware(ratio=0.5)`": at_ratio(0.5),
        "`Uniform(2)`": partial(methods.ours, strategy=Uniform(2)),
    }
    rows = [["100 blocks of", *contenders]]
    for name in TINY_BLOCKS:
        make = partial(chain, name, depth=100, bs=2)
        steps = {who: Trial.of(make, method, device).step for who, method in contenders.items()}
        ratios = time_ratios(steps, 5 * rounds, device)
        rows.append([name, *(f"{ratio:.2f}" for ratio in ratios.values())])
    return rows


def planning(device: str, rounds: int) -> Rows:
    """How long the first step takes, which measures, plans and checks."""
    deep = partial(chain, "LayerNorm, Linear, GELU, Linear", depth=600, bs=1024)
    workloads = {"ResNet-50": resnet50, "llama": llama, "Mamba": mamba, "600 small blocks": deep}
    rows = [["model", "a plain step", "the first step"]]
    for name, make in workloads.items():
        workload, plain = make(), Trial.of(make, methods.plain, device)
        model, batch = methods.ours(workload, BestEffort()).to(device), workload.batch.to(device)
        first = seconds_of(lambda: loss_of(model(batch)).backward(), device)  # noqa: B023
        usual = statistics.median(seconds_of(plain.step, device) for _ in range(3))
        rows.append([name, f"{usual:.2f} s", f"{first:.1f} s"])
    return rows


def on_a_gpu(device: str, rounds: int) -> Rows:
    """Whole steps of full-size models. It takes a GPU of 60 GB or more."""
    return whole_steps.table(rounds, DOCS / "whole-steps.png")


def long_sequences(device: str, rounds: int) -> Rows:
    """The longest sequence on one card. It takes a GPU of 24 GB or more."""
    return sequences.table()


def hardware(device: str) -> str:
    """The device's name, and the version of PyTorch."""
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"one thread of a CPU ({named[1] if named else platform.processor()})"
    name = torch.cuda.get_device_name() if device == "cuda" else cpu
    return f"{name}, torch {torch.__version__.split('+')[0]}"


def main() -> None:
    """Run the parts that were asked for, and put each table between its markers."""
    parts = {
        part.__name__: part
        for part in (frontier, floor, switches, compiler, architectures, overhead, planning)
    }
    if torch.cuda.is_available():
        parts |= {"on_a_gpu": on_a_gpu, "long_sequences": long_sequences}
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    keep_freed_memory()
    torch.set_num_threads(1)  # on a shared machine only single-threaded timings repeat
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True
    for name in args.parts:
        header, *rows = parts[name](args.device, args.rounds)
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        rounds = "" if name in ("planning", "long_sequences") else f", `--rounds {args.rounds}`"
        table = "\n".join([*lines, "", f"Measured on {hardware(args.device)}{rounds}."])
        print(table, flush=True)
        page = DOCS / "benchmark.md"
        before, marker, rest = page.read_text().partition(f"<!-- {name} -->\n")
        page.write_text(f"{before}{marker}{table}\n{rest[rest.index('<!-- end -->') :]}")


if __name__ == "__main__":
    main()
