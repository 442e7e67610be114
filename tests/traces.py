"""Cost models of no real model, which need no timing."""

import random

from fastai_ckpt.planning.cost_model import Activation, CostModel, Packing, Recipe, TimeStep


def made_up(count, seed, packing=False):
    """A chain with some skip connections, in which most outputs are saved."""
    rng = random.Random(seed)
    activations = [Activation(rng.choice([1, 2, 4, 8]) * 100, at, at) for at in range(count)]
    recipes = []
    for at, activation in enumerate(activations):
        inputs = sorted({at - 1, at - rng.choice([1, 1, 2, 3])} & set(range(max(at - 3, 0), at)))
        recipes.append(Recipe([at], inputs, seconds=rng.choice([1, 2, 5, 20])))
        for source in inputs:
            activations[source].held_until = at
        if rng.random() < 0.8:
            activation.saved_at, activation.plain_until = [2 * count - at], 2 * count - at
        if packing and activation.saved_at:
            activation.packing = Packing(activation.nbytes // 8, 0.5, 30, rng.random() < 0.5)
    time_steps = [
        TimeStep(transient=rng.choice([0, 100]), node_end=at) for at in range(2 * count + 1)
    ]
    return CostModel(activations, recipes, time_steps, count)
