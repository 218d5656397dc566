"""The default training: the frozen network runs once, and a linear head learns from its cached features.

This is not the paper's method. Mixup blends features here and not images, and no block is fine-tuned.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy.special import softmax

from aipr_jax.models.resnet import ResNet, Variables
from aipr_jax.spray.augment import mixup
from aipr_jax.spray.classifier import Places, in_batches, pool, stream_maps
from aipr_jax.spray.data import Progress
from aipr_jax.spray.fitting import (
    Fitted,
    Job,
    calibration,
    cross_entropy,
    make_head,
    standardisation,
    validation_scores,
)
from aipr_jax.spray.splits import divide
from aipr_jax.training.loop import Task, train
from aipr_jax.training.step import Tree

_STEPS = 600
_FOLDS = 5
_PENALTIES = (0.03, 0.1, 0.3, 1.0)  # on half the squared weights, against the loss summed over images
_RECORDING_OFFSET = 0.3  # how freely a recording's own lean towards a class is set aside, beside features of length 1
_pool = jax.jit(pool)


def first_stages(network: ResNet, variables: Variables) -> Variables:
    """Without the fourth stage, which knows ImageNet's objects and adds little on laboratory images."""
    kept = network.layers[: network.layers.index(network.end_of_stage(3)) + 1]
    return {kind: {name: layers[name] for name in kept} for kind, layers in variables.items()}


def cache_maps(network: ResNet, variables: Variables, images: np.ndarray, on_progress: Progress) -> list[np.ndarray]:
    maps = []
    for one in stream_maps(network, first_stages(network, variables), images):
        maps.append(one)
        on_progress(len(maps), len(images), "running the network")
    return maps


def measure_places(maps: list[np.ndarray]) -> Places:
    """A fixed camera shows the same things at the same places; what departs from them tells the classes apart."""
    total, squares = np.zeros((2, *maps[0].shape), np.float32)
    for one in maps:
        values = one.astype(np.float32)
        total += values
        squares += values * values
    mean = total / len(maps)
    spread = np.sqrt(np.maximum(squares / len(maps) - mean**2, 0))
    return Places(mean, spread + 0.5 * spread.mean((0, 1)) + 0.05 * spread.mean() + 1e-6)


def fit_features(job: Job, maps: list[np.ndarray]) -> Fitted:
    """Trains many heads in one go: for every candidate setting, one on all images and one without each fold.

    The folds choose the setting, calibrate it and score it, and no image is lost to validation.
    """
    recipe, labels, count = job.recipe, job.data.labels, len(maps)
    places = measure_places(maps)
    on_device = jax.device_put(places)
    features = np.stack(list(in_batches(lambda batch: _pool(batch, on_device), maps)))
    (mean, scale), length = standardisation(features), math.sqrt(features.shape[1])
    inputs = (features - mean) / scale / length
    fold = divide(job.units.index, labels, [1] * _FOLDS, recipe.seed)
    examples = {
        "x": inputs,
        "y": np.eye(len(job.data.classes), dtype=np.float32)[labels],
        "unit": np.eye(job.units.index.max() + 1, dtype=np.float32)[job.units.index] * job.units.are_recordings,
        "left_out": (fold[:, None] == np.arange(_FOLDS + 1)).astype(np.float32),
    }
    alphas = sorted({0.0, recipe.mixup})
    heads = (_FOLDS + 1, len(_PENALTIES), len(job.data.classes))
    penalty = np.float32(_PENALTIES)[:, None] / (count - examples["left_out"].sum(0))[:, None, None]

    def head_loss(head: Tree, batch: Tree) -> Array:
        offsets = _RECORDING_OFFSET * jnp.tensordot(batch["unit"], head["offsets"], 1)
        logits = jnp.tensordot(batch["x"], head["kernel"], 1) + head["bias"] + offsets
        used = batch["left_out"] == 0
        errors = optax.softmax_cross_entropy(logits, batch["y"][:, None, None])
        fit = (errors * (used / jnp.maximum(used.sum(0), 1))[..., None]).sum()
        return fit + (penalty * ((head["kernel"] ** 2).sum(0) + (head["offsets"] ** 2).sum(0))).sum() / 2

    def loss(params: Tree, statistics: Tree, batch: Tree, key: Array) -> tuple[Array, Tree]:
        losses = [head_loss(head, mixup(key, batch, alpha)) for head, alpha in zip(params, alphas, strict=True)]
        return jnp.stack(losses).mean() / (heads[0] * heads[1]), statistics

    def batch(step: int) -> Tree:
        chosen = np.random.default_rng([recipe.seed, step]).choice(count, recipe.batch, replace=count < recipe.batch)
        return {name: array[chosen] for name, array in examples.items()}

    def best(params: Tree) -> tuple[tuple[int, int], np.ndarray]:
        """The best setting, and each image's logits from its head that was not trained on it."""
        logits = [(np.tensordot(inputs, head["kernel"], 1) + head["bias"])[np.arange(count), fold] for head in params]
        settings = {(a, p): logits[a][:, p] for a, p in itertools.product(range(len(alphas)), range(len(_PENALTIES)))}
        return min(settings.items(), key=lambda item: cross_entropy(calibration(item[1], labels) * item[1], labels))

    shapes = {"kernel": (inputs.shape[1], *heads), "bias": heads, "offsets": (examples["unit"].shape[1], *heads)}
    start = [{name: np.zeros(shape, np.float32) for name, shape in shapes.items()} for _ in alphas]
    optimiser = optax.adam(optax.cosine_decay_schedule(recipe.learning_rate, _STEPS), eps=1e-12)
    task = Task(loss, optimiser, batch, lambda params, _: validation_scores(best(params)[1], labels), job.settings)
    options: dict[str, Any] = {
        "checkpoint_every": _STEPS // 3,
        "seed": recipe.seed,
        "on_progress": job.reporter(_STEPS),
    }
    state, _ = train(task, start, {}, job.out / "checkpoints", steps=_STEPS, **options)
    (a, p), logits = best(state.params)
    factor, whole = calibration(logits, labels), state.params[a]
    head = make_head(
        features, labels, places, factor * whole["kernel"][:, -1, p] / length, factor * whole["bias"][-1, p]
    )
    chosen = {"mixup": alphas[a], "penalty": _PENALTIES[p], "temperature": 1 / factor}
    return Fitted(
        first_stages(job.network, job.pretrained), head, np.arange(count), softmax(factor * logits, 1), chosen
    )
