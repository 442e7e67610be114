"""The simulation and the search, on made-up cost models."""

import itertools
import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_ckpt.graph.schedule import Policy
from fastai_ckpt.planning import limits, moves, progress
from fastai_ckpt.planning.cost_model import Activation, CostModel, Host, Recipe, TimeStep
from fastai_ckpt.planning.progress import Progress
from fastai_ckpt.planning.search import by_blocks, by_narrows, fastest, leanest, with_offloading
from fastai_ckpt.planning.simulate import Simulation
from tests.traces import made_up


def policies_open_to(activation):
    ways = {Policy.PACK: activation.packing, Policy.OFFLOAD: activation.offloading}
    return [policy for policy in Policy if ways.get(policy, True)]


@given(st.integers(2, 30), st.integers(0, 1000))
def test_changing_policies_one_by_one_equals_simulating_afresh(count, seed):
    costs, rng = made_up(count, seed, packing=True), random.Random(seed)
    simulation = Simulation(costs)
    for _ in range(30):
        index = rng.randrange(count)
        policy = rng.choice(policies_open_to(costs.activations[index]))
        change = simulation.change(index, policy, rng.choice([2, 100]))
        if change and rng.random() < 0.3:
            simulation.revert(change)
    afresh = Simulation(costs, dict(enumerate(simulation.policies)))
    assert (simulation.profile.tolist(), simulation.seconds) == (
        afresh.profile.tolist(),
        afresh.seconds,
    )


@settings(max_examples=12)
@given(st.integers(5, 25), st.integers(0, 1000), st.floats(0, 1))
def test_any_limit_from_the_leanest_peak_up_is_met(count, seed, share):
    costs = made_up(count, seed, packing=seed % 2)
    lean, plain = leanest(costs, Progress()).peak, Simulation(costs).peak
    limit = lean + int(share * (plain - lean))
    assert fastest(costs, limit, Progress()).peak <= limit
    assert fastest(costs, plain, Progress()).seconds == 0


@given(st.integers(4, 14), st.integers(0, 1000))
def test_the_least_that_a_refusal_names_is_met_where_the_host_has_room(count, seed):
    costs = made_up(count, seed)
    costs.activations = [replace(each, nbytes=each.nbytes * 2**18) for each in costs.activations]
    costs.recipes = [replace(each, block=str(at // 3)) for at, each in enumerate(costs.recipes)]
    costs.host = Host(2**40, lambda: 1e-10)
    least = limits.lowest(costs, True, Progress()).peak
    assert limits._fastest(costs, least, True, Progress()).peak <= least


def test_search_finds_the_brute_force_optimum_on_small_graphs():
    found, best = [], []
    for seed in range(1, 13):
        costs = made_up(6, seed, packing=seed % 3 == 0)
        plans = [
            Simulation(costs, dict(enumerate(f)))
            for f in itertools.product(*map(policies_open_to, costs.activations))
        ]
        for limit in sorted({plan.peak for plan in plans if plan.peak < Simulation(costs).peak}):
            ours = fastest(costs, limit, Progress())
            found.append(ours.seconds if ours.peak <= limit else None)
            best.append(min(plan.seconds for plan in plans if plan.peak <= limit))
    optimal = sum(ours == optimum for ours, optimum in zip(found, best, strict=True))
    assert len(best) > 20 and optimal >= 0.95 * len(best)


def test_ten_times_the_depth_takes_under_twenty_times_the_work():
    def work(count):
        costs = made_up(count, 0)
        return fastest(costs, Simulation(costs).peak // 3, Progress()).work

    assert work(1200) < 20 * work(120)


def test_long_planning_shows_progress(monkeypatch, capsys):
    costs = made_up(20, 0)
    fastest(costs, 3000, Progress())
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "PATIENCE", 0)
    fastest(costs, 3000, Progress())
    assert "planning" in capsys.readouterr().err


@given(st.integers(4, 60), st.integers(1, 5), st.integers(0, 99))
def test_cuts_at_narrow_places_keep_only_what_is_narrow(stretches, length, number):
    rng, count = random.Random(number), stretches * (length + 1)
    sizes = [rng.randint(500, 1000) if (n + 1) % (length + 1) else 1 for n in range(count)]
    costs = CostModel(
        [
            Activation(size, n, min(n + 1, count - 1), [2 * count - n])
            for n, size in enumerate(sizes)
        ],
        [Recipe([n], [n - 1] * (n > 0), seconds=1) for n in range(count)],
        [TimeStep(node_end=at) for at in range(2 * count + 1)],
        forward_end=count,
    )
    plans = list(by_narrows(costs))
    assert min(plan.peak for plan in plans) < 0.8 * Simulation(costs).peak
    if stretches >= 6:  # so that a third of them has room for any one
        assert all(
            sizes[n] == 1 for n, policy in enumerate(plans[0].policies) if policy is Policy.KEEP
        )


def deep(blocks, sizes, times):
    """A chain of like blocks. The last of `sizes` is what passes from one to the next."""
    count, length = blocks * len(sizes), len(sizes)
    sizes, times, ends = blocks * sizes, blocks * times, range(2 * count, count, -1)
    return CostModel(
        [Activation(sizes[n], n, n + 1, [end], end) for n, end in enumerate(ends)],
        [
            Recipe([n], [n - 1] * bool(n), seconds=times[n], block=str(n // length))
            for n in range(count)
        ],
        [TimeStep(node_end=n) for n in range(2 * count + 1)],
        forward_end=count,
    )


def quick_and_thorough(number, share):
    rng = random.Random(number)
    sizes, times = ([rng.randint(low, 9) for _ in range(5)] for low in (3, 1))
    costs = deep(12, [1000 * size for size in (*sizes[:-1], 2)], times)
    limit = int(share * costs.plain_profile().max())
    thorough = fastest(costs, limit, Progress())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(moves, "_MANY", 0)
        quick = fastest(costs, limit, Progress())
    assert quick.peak <= limit and quick.work < thorough.work
    return quick.seconds, thorough.seconds, quick.work, thorough.work


def test_searching_one_of_many_like_blocks_is_nearly_as_good_as_searching_all():
    pairs = [quick_and_thorough(number, share) for number in range(3) for share in (0.4, 0.6, 0.85)]
    quick, thorough, quick_work, thorough_work = map(sum, zip(*pairs, strict=True))
    assert quick <= 1.2 * thorough and quick_work < thorough_work / 3


def beside_a_host(length):
    costs = deep(20, [2**21] * (length - 1) + [2**20], [1] * length)
    return with_offloading(replace(costs, host=Host(2**40, lambda: 1e-10)))


def test_like_blocks_go_below_their_own_checkpoints_once_those_are_on_the_host(monkeypatch):
    monkeypatch.setattr(moves, "_MANY", 0)
    costs = beside_a_host(5)
    limit = by_blocks(costs, offloading=True).peak - 2**20
    plan = fastest(costs, limit, Progress(), firm=False)
    assert plan.peak <= limit < by_blocks(costs).peak / 2 and Policy.OFFLOAD in plan.policies
