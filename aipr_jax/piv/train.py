"""Trains a reconstruction network."""

import csv
import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import jax
import numpy as np
import optax
from jax import Array

from aipr_jax.io.atomic import replacing
from aipr_jax.models.inference import predict
from aipr_jax.models.particle_net import ParticleNet, Variables, dice_loss
from aipr_jax.piv.model import MODEL_FILE, Model, save_model
from aipr_jax.piv.recipes import Recipe
from aipr_jax.piv.training_data import Example, cut_batch, draw_field
from aipr_jax.tomo.mart import mlos
from aipr_jax.tomo.metrics import quality
from aipr_jax.training.loop import History, Task, train
from aipr_jax.training.step import Tree

_TRAINING, _VALIDATION, _BATCHES = range(3)  # separate random streams


@dataclass(frozen=True)
class Schedule:
    steps: int = 8000
    batch: int = 2
    block: tuple[int, int, int] = (32, 32, 32)  # z, y, x of a sub-field
    learning_rate: float = 3e-3  # Adam's, at the top of a warm-up and cosine decay
    fields: int = 12  # held in memory at a time
    checkpoint_every: int = 250  # steps; `aipr` also draws new fields then
    seed: int = 0


def _train_network(
    network: ParticleNet,
    start: Variables,
    examples: Callable[[int], Sequence[Example]],
    held_out: Sequence[Example],
    schedule: Schedule,
    folder: Path,
    recipe: Recipe,
    on_progress: Callable[[int, History], None],
) -> tuple[Variables, History]:
    def loss(params: Tree, statistics: Tree, batch: Example, _key: Array) -> tuple[Array, Tree]:
        variables = {"params": params, "batch_stats": statistics}
        predicted, changed = network.apply(variables, batch.inputs, train=True, mutable=["batch_stats"])
        return dice_loss(predicted, batch.truth), changed["batch_stats"]

    def batch(step: int) -> Example:
        return cut_batch(examples(step), schedule.block, schedule.batch, (schedule.seed, _BATCHES, step))

    def validate(params: Tree, statistics: Tree) -> dict[str, float]:
        variables = {"params": params, "batch_stats": statistics}
        return {"validation_q": float(np.mean([quality(predict(variables, e.inputs), e.truth) for e in held_out]))}

    rate = optax.warmup_cosine_decay_schedule(0, schedule.learning_rate, schedule.steps // 30, schedule.steps + 1)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))
    task = Task(loss, optimiser, batch, validate, {**asdict(schedule), "recipe": recipe.description})
    state, history = train(
        task,
        start["params"],
        start["batch_stats"],
        folder,
        steps=schedule.steps,
        checkpoint_every=schedule.checkpoint_every,
        seed=schedule.seed,
        on_progress=on_progress,
    )
    return {"params": state.params, "batch_stats": state.statistics}, history


def _middle(example: Example) -> Example:
    window = tuple(slice(max(0, side // 2 - 32), side // 2 + 32) for side in example.truth.shape)
    return Example(example.inputs[window].copy(), example.truth[window].copy())


def train_aipr(recipe: Recipe, out: Path, schedule: Schedule, on_progress: Callable[[int, History], None]) -> Model:
    def example(*seed: int) -> Example:
        field = draw_field(recipe, (schedule.seed, *seed))
        return Example(np.asarray(mlos(field.images, field.projector, geometric_mean=True))[..., None], field.truth)

    @functools.lru_cache(1)
    def pool(round_: int) -> list[Example]:
        return [example(_TRAINING, round_, i) for i in range(schedule.fields)]

    network = ParticleNet()
    start = jax.jit(network.init)(jax.random.key(schedule.seed), np.zeros((1, 4, 4, 4, 1), np.float32))
    held_out = [_middle(example(_VALIDATION, i)) for i in range(min(4, schedule.fields))]
    variables, history = _train_network(
        network,
        start,
        lambda step: pool(step // schedule.checkpoint_every),
        held_out,
        schedule,
        out / "checkpoints",
        recipe,
        on_progress,
    )
    model = Model("aipr", (variables,), recipe.description, asdict(schedule))
    save_model(model, out / MODEL_FILE)
    return model
