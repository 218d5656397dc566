"""Trains the reconstruction networks."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from aipr_jax.errors import InputError
from aipr_jax.io.atomic import check_writable
from aipr_jax.io.guard import refuse_to_replace
from aipr_jax.io.history import CURVE_FILE, METRICS_FILE, write_history
from aipr_jax.io.weights import MODEL_FILE
from aipr_jax.learned import aipr_loop as loop
from aipr_jax.learned.model import Model, save_model
from aipr_jax.learned.own_network import call_network, describe_network, initial_variables, run_in_tiles, with_network
from aipr_jax.learned.recipes import Recipe
from aipr_jax.learned.schedule import Schedule
from aipr_jax.learned.training_data import Example, batch_cutter, draw_field
from aipr_jax.models.inference import predict
from aipr_jax.models.particle_net import ParticleNet, Variables, dice_loss
from aipr_jax.parallel import Progress, cores, in_threads, quiet
from aipr_jax.tomo.mart import mlos
from aipr_jax.tomo.metrics import quality
from aipr_jax.training.loop import History, Task, train
from aipr_jax.training.step import Loss, Tree

_TRAINING, _VALIDATION, _BATCHES = range(3)  # separate random streams
_HELD_OUT = 4  # fields
_CURVES = {"loss": "training loss", "validation_q": "validation Q"}
_MOST_DRAWING = 16  # threads, each of which holds about 0.3 GB while it makes a field

Drawn = TypeVar("Drawn")
Cutter = Callable[[Sequence[int]], Example]  # from a seed to a batch


def _checkpoints(out: Path, stage: int) -> Path:
    return out / "checkpoints" / f"stage_{stage + 1}"


def _check_out(out: Path, schedule: Schedule) -> None:
    """The files in `out` are this training's own only if it has checkpoints there, and no more stages than it now."""
    if not any(_checkpoints(out, 0).glob("[0-9]*")):
        refuse_to_replace(out / name for name in (MODEL_FILE, METRICS_FILE, CURVE_FILE))
    if (out / MODEL_FILE).exists() and _checkpoints(out, schedule.stages).exists():
        stages = len(list(out.glob("checkpoints/stage_*")))
        raise InputError(f"{out} holds a training of {stages} stages: give at least as many --stages, or another --out")
    check_writable(out / MODEL_FILE)


@dataclass(frozen=True)
class _Run:
    recipe: Recipe
    schedule: Schedule
    out: Path
    on_progress: Progress
    history: History
    own: dict[str, Any]  # what is stored of a user's network

    def draw(self, make: Callable[[Sequence[int]], Drawn], count: int, *stream: int) -> list[Drawn]:
        """What `make` gives for the first seeds of a random stream, on all cores."""
        seeds = [(self.schedule.seed, *stream, i) for i in range(count)]
        return list(in_threads(make, seeds, min(cores(), _MOST_DRAWING)))

    def train_stage(
        self,
        stage: int,
        start: Variables,
        loss: Loss,
        cutter_at: Callable[[int], Cutter],
        validate: Callable[[Variables], float],
    ) -> Variables:
        schedule, before = self.schedule, list(self.history)

        def batch(step: int) -> Example:
            return cutter_at(step)((schedule.seed, _BATCHES, stage * schedule.steps + step))

        def report(step: int, history: History) -> None:
            if len(before) + len(history) > len(self.history):
                self.history[:] = before + [{"stage": stage + 1, **row} for row in history]
                if jax.process_index() == 0:
                    steps = [(row["stage"] - 1) * schedule.steps + row["step"] for row in self.history]
                    write_history(self.out, self.history, steps, _CURVES)
            score = f"validation Q {self.history[-1]['validation_q']:.3f}" if self.history else ""
            self.on_progress(stage * schedule.steps + step, schedule.stages * schedule.steps, score)

        rate = optax.warmup_cosine_decay_schedule(0, schedule.learning_rate, schedule.steps // 30, schedule.steps + 1)
        # A finished run can be given more stages, since no stage depends on later ones.
        settings = {**asdict(replace(schedule, stages=1)), "recipe": self.recipe.description, **self.own}
        del settings["repeats"]  # the training does not depend on it
        task = Task(
            loss,
            optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate)),
            batch,
            lambda params, statistics: {"validation_q": validate({"params": params, "batch_stats": statistics})},
            settings,
        )
        state, history = train(
            task,
            start["params"],
            start.get("batch_stats", {}),
            _checkpoints(self.out, stage),
            steps=schedule.steps,
            checkpoint_every=schedule.checkpoint_every,
            seed=schedule.seed,
            on_progress=report,
        )
        report(schedule.steps, history)
        return {"params": state.params, "batch_stats": state.statistics}


def train_model(
    recipe: Recipe,
    out: Path | str,
    schedule: Schedule,
    on_progress: Progress = quiet,
    *,
    network: nn.Module | None = None,
    loss: Callable[[Array, Array], Array] = dice_loss,
) -> Model:
    """Trains on scenes that the recipe makes on the fly, resuming from any checkpoints in `out`.

    Leaves model.safetensors, metrics.csv and learning_curve.png there. With several processes, all call this alike.
    For the method "aipr", `network` is a Flax module of your own, and `loss` compares its (batch, z, y, x)
    intensities with the true ones.
    """
    if schedule.method != "aipr" and (network is not None or loss is not dice_loss):
        raise InputError(f'a network or loss of your own needs a Schedule for "aipr", not for "{schedule.method}"')
    own = {} if network is None else {"network": describe_network(network)}
    run = _Run(recipe, schedule, Path(out), on_progress, [], own)
    _check_out(run.out, schedule)
    stages = (_train_aipr(run, network, loss),) if schedule.method == "aipr" else tuple(_train_loop(run))
    model = Model(schedule.method, stages, recipe.description, asdict(schedule) | own)
    if jax.process_index() == 0:
        save_model(model, run.out / MODEL_FILE)
    return model


def _train_aipr(run: _Run, own: nn.Module | None, compare: Callable[[Array, Array], Array]) -> Any:
    network, schedule = ParticleNet() if own is None else own, run.schedule
    start = initial_variables(network, schedule.seed)
    tiled = None if own is None else with_network(own, start)

    def example(seed: Sequence[int]) -> Example:
        field = draw_field(run.recipe, seed)
        return Example(mlos(field.images, field.projector, geometric_mean=True)[..., None], jnp.asarray(field.truth))

    @functools.lru_cache(1)
    def cutter(period: int) -> Cutter:
        return batch_cutter(run.draw(example, schedule.fields, _TRAINING, period), schedule.block, schedule.batch)

    def middle(seed: Sequence[int]) -> Example:
        whole = example(seed)
        window = tuple(slice(max(0, side // 2 - 32), side // 2 + 32) for side in whole.truth.shape)
        return Example(*(array[window] for array in whole))

    def loss(params: Tree, statistics: Tree, batch: Tree, key: Array) -> tuple[Array, Tree]:
        predicted, statistics = call_network(network, {"params": params, "batch_stats": statistics}, batch.inputs, key)
        return compare(predicted, batch.truth), statistics

    def apply(variables: Variables, inputs: Array) -> Array:
        if tiled is None:
            return predict(variables, inputs)
        return run_in_tiles(replace(tiled, variables=variables), inputs[..., 0])

    def validate(variables: Variables) -> float:
        return float(np.mean([quality(apply(variables, inputs), truth) for inputs, truth in held_out]))

    held_out = run.draw(middle, min(_HELD_OUT, schedule.fields), _VALIDATION)
    trained = run.train_stage(0, start, loss, lambda step: cutter(step // schedule.checkpoint_every), validate)
    return trained if tiled is None else replace(tiled, variables=trained)


@jax.jit
def _together(volumes: loop.StageInputs) -> Array:
    return jnp.stack(volumes, -1)


@jax.jit
def _apart(inputs: Array) -> loop.StageInputs:
    return jnp.unstack(inputs, axis=-1)


class _LoopField:
    """A field on its way through the stages."""

    def __init__(self, recipe: Recipe, seed: Sequence[int]) -> None:
        field = draw_field(recipe, seed)
        images, self.projector = field.images / field.spot_peak[:, None, None].astype(np.float32), field.projector
        self.rays, start = loop.softened_rays(images, self.projector), loop.first_estimate(images, self.projector)
        self.truth = jnp.minimum(field.truth, 1).astype(jnp.float16)
        self.inputs = _together(loop.stage_inputs(start, start, self.rays, self.projector))

    def estimate(self, variables: Variables) -> Array:
        return loop.apply_stage(variables, _apart(self.inputs))

    def advance(self, variables: Variables) -> None:
        estimate, previous = self.estimate(variables), self.inputs[..., 1]
        self.inputs = _together(loop.stage_inputs(estimate, previous, self.rays, self.projector))


def _loop_loss(params: Tree, statistics: Tree, batch: Tree, _key: Array) -> tuple[Array, Tree]:
    cells, truth = jax.vmap(loop.input_cells)(_apart(batch.inputs)), jax.vmap(loop.to_cells)(batch.truth)
    correction: Tree = loop.NETWORK.apply({"params": params}, cells.mT, train=True, method="logits")
    logits = loop.corrected_logits(correction.mT, cells)
    inner = np.s_[:, 1:-1, 1:-1, :, 1:-1]  # a sub-field's rim lacks its neighbours
    return optax.sigmoid_binary_cross_entropy(logits[inner], truth[inner]).mean(), statistics


def _train_loop(run: _Run) -> Iterator[Variables]:
    """One stage after another, each from the weights of the last and on the fields as the earlier ones left them."""
    schedule, make = run.schedule, functools.partial(_LoopField, run.recipe)
    fields = run.draw(make, schedule.fields, _TRAINING)
    held_out = run.draw(make, min(_HELD_OUT, schedule.fields), _VALIDATION)

    def validate(variables: Variables) -> float:
        return float(np.mean([quality(field.estimate(variables), field.truth) for field in held_out]))

    def trained(stage: int, start: Variables) -> Variables:
        block = [side - side % 2 for side in schedule.block]
        cutter = batch_cutter([Example(field.inputs, field.truth) for field in fields], block, schedule.batch, step=2)
        return run.train_stage(stage, start, _loop_loss, lambda _: cutter, validate)

    variables = jax.jit(loop.NETWORK.init)(jax.random.key(schedule.seed), np.zeros((1, 4, 4, 4, loop.INPUTS), "f"))
    variables["params"]["head"] *= 0.1
    for stage in range(schedule.stages):
        for field in fields + held_out if stage else []:
            field.advance(variables)
        yield (variables := trained(stage, variables))
