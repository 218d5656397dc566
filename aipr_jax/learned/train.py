"""Trains the reconstruction networks."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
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
from aipr_jax.learned.training_data import Example, cut_batch, draw_field
from aipr_jax.models.inference import predict
from aipr_jax.models.particle_net import ParticleNet, Variables, dice_loss
from aipr_jax.parallel import Progress, quiet
from aipr_jax.tomo.mart import mlos
from aipr_jax.tomo.metrics import quality
from aipr_jax.training.loop import History, Task, train
from aipr_jax.training.step import Loss, Tree

_TRAINING, _VALIDATION, _BATCHES = range(3)  # separate random streams
_HELD_OUT = 4  # fields
_CURVES = {"loss": "training loss", "validation_q": "validation Q"}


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

    def train_stage(
        self,
        stage: int,
        start: Variables,
        loss: Loss,
        examples: Callable[[int], Sequence[Example]],
        block: Sequence[int],
        validate: Callable[[Variables], float],
    ) -> Variables:
        schedule, before = self.schedule, list(self.history)

        def batch(step: int) -> Example:
            return cut_batch(
                examples(step), block, schedule.batch, (schedule.seed, _BATCHES, stage * schedule.steps + step)
            )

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


def _initial(network: ParticleNet, inputs: int, seed: int) -> Variables:
    return jax.jit(network.init)(jax.random.key(seed), np.zeros((1, 4, 4, 4, inputs), np.float32))


def _train_aipr(run: _Run, own: nn.Module | None, compare: Callable[[Array, Array], Array]) -> Any:
    network, schedule = ParticleNet() if own is None else own, run.schedule
    start = initial_variables(network, schedule.seed)
    tiled = None if own is None else with_network(own, start)

    def example(*seed: int) -> Example:
        field = draw_field(run.recipe, (schedule.seed, *seed))
        return Example(np.asarray(mlos(field.images, field.projector, geometric_mean=True))[..., None], field.truth)

    @functools.lru_cache(1)
    def pool(index: int) -> list[Example]:
        return [example(_TRAINING, index, i) for i in range(schedule.fields)]

    def middle(whole: Example) -> Example:
        window = tuple(slice(max(0, side // 2 - 32), side // 2 + 32) for side in whole.truth.shape)
        return Example(*(array[window].copy() for array in whole))

    def loss(params: Tree, statistics: Tree, batch: Tree, key: Array) -> tuple[Array, Tree]:
        predicted, statistics = call_network(network, {"params": params, "batch_stats": statistics}, batch.inputs, key)
        return compare(predicted, batch.truth), statistics

    def apply(variables: Variables, inputs: np.ndarray) -> Array:
        if tiled is None:
            return predict(variables, inputs)
        return run_in_tiles(replace(tiled, variables=variables), inputs[..., 0])

    def validate(variables: Variables) -> float:
        return float(np.mean([quality(apply(variables, inputs), truth) for inputs, truth in held_out]))

    held_out = [middle(example(_VALIDATION, i)) for i in range(min(_HELD_OUT, schedule.fields))]
    trained = run.train_stage(
        0, start, loss, lambda step: pool(step // schedule.checkpoint_every), schedule.block, validate
    )
    return trained if tiled is None else replace(tiled, variables=trained)


class _LoopField:
    """A field on its way through the stages."""

    def __init__(self, recipe: Recipe, seed: Sequence[int]) -> None:
        field = draw_field(recipe, seed)
        self.images, self.projector = field.images / field.spot_peak[:, None, None].astype(np.float32), field.projector
        self.latest = loop.first_estimate(self.images, self.projector)
        self.truth = np.asarray(loop.to_cells(np.minimum(field.truth, 1).astype(np.float16)))
        self.inputs = np.asarray(loop.stage_inputs(self.latest, self.latest, self.images, self.projector))

    def estimate(self, variables: Variables) -> Array:
        return loop.apply_stage(variables, self.inputs, self.projector.shape)

    def advance(self, variables: Variables) -> None:
        self.latest, previous = self.estimate(variables), self.latest
        self.inputs = np.asarray(loop.stage_inputs(self.latest, previous, self.images, self.projector))


def _train_loop(run: _Run) -> Iterator[Variables]:
    """One stage after another, each from the weights of the last and on the fields as the earlier ones left them."""
    schedule = run.schedule
    fields = [_LoopField(run.recipe, (schedule.seed, _TRAINING, i)) for i in range(schedule.fields)]
    held_out = [_LoopField(run.recipe, (schedule.seed, _VALIDATION, i)) for i in range(min(_HELD_OUT, schedule.fields))]

    def loss(params: Tree, statistics: Tree, batch: Tree, _key: Array) -> tuple[Array, Tree]:
        correction: Tree = loop.NETWORK.apply({"params": params}, batch.inputs, method="logits")
        logits = loop.corrected_logits(correction.mT, batch.inputs.mT).mT
        inner = np.s_[:, 1:-1, 1:-1, 1:-1]  # a sub-field's rim lacks its neighbours
        return optax.sigmoid_binary_cross_entropy(logits[inner], batch.truth[inner]).mean(), statistics

    def validate(variables: Variables) -> float:
        return float(np.mean([quality(loop.to_cells(field.estimate(variables)), field.truth) for field in held_out]))

    variables = _initial(loop.NETWORK, loop.INPUTS, schedule.seed)
    variables["params"]["head"] *= 0.1
    for stage in range(schedule.stages):
        for field in fields + held_out if stage else []:
            field.advance(variables)
        variables = run.train_stage(
            stage,
            variables,
            loss,
            lambda _: [Example(f.inputs.mT, f.truth.mT) for f in fields],
            [side // 2 for side in schedule.block],
            validate,
        )
        yield variables
