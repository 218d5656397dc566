"""The default's train step: Mixup and jitter on images, the frozen network, and detectors of local patterns.

The network is by far the dearest part, so a step sends only a few fresh views through it. It also learns from the
cached maps of unchanged images and from the latest views, and notes each view's features for the linear head.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from aipr_jax.models.resnet import Variables
from aipr_jax.spray.classifier import Places, departures, detect, for_inference, in_batches, summarise
from aipr_jax.spray.data.frames import ImageCorrection
from aipr_jax.spray.training.augment import jitter
from aipr_jax.spray.training.fitting import Job, Layer, mixed_and_moved, step_maps, validation_scores
from aipr_jax.spray.training.folds import FOLDS, Examples, draw, fold_weights, train_heads
from aipr_jax.training.loop import Task
from aipr_jax.training.step import Tree

_LEAST_STEPS, _MOST_STEPS = 240, 480
_FRESH, _REPLAYED, _UNCHANGED = 2, 12, 20  # in a step: new views, views learned from, and unchanged images
_KEPT_STEPS = 24  # for which a view's maps are kept
_DETECTORS, _DROPOUT = 64, 0.3


class Detectors(NamedTuple):
    """Learned local patterns, and the layer that classifies by them."""

    patterns: np.ndarray  # (channels, detectors) of all the heads
    layer: Layer  # the heads' mean, on their responses
    logits: np.ndarray  # (n, classes), each image's from the head that left it out
    views: Examples  # the changed images that were made on the way


def _logits(params: Tree, places: Places, maps: Array, drop: Callable[[Array], Array] = lambda x: x) -> Array:
    """(batch, folds + 1, classes)."""
    responses = detect(departures(maps, places), params["detectors"]).reshape(len(maps), 2, FOLDS + 1, _DETECTORS)
    return jnp.einsum("nphd,hpdc->nhc", drop(responses), params["kernel"]) + params["bias"]


_all_logits = jax.jit(_logits)


def _loss(
    job: Job,
    params: Tree,
    memory: Tree,
    batch: Tree,
    key: Array,
    frozen: Variables,
    places: Places,
    fixed: ImageCorrection,
) -> tuple[Array, Tree]:
    for_mixup, for_jitter, for_replay, for_dropout = jax.random.split(key, 4)
    numbers = batch["numbers"]  # of this step's views; the other images are only partners for Mixup
    blend = mixed_and_moved(for_mixup, job.recipe, fixed.masked(batch["images"]), batch["sources"])
    images, views = jax.tree.map(lambda array: array[: len(numbers)], blend)
    images = fixed.apply(jax.vmap(jitter)(jax.random.split(for_jitter, len(numbers)), images))
    maps, kept = step_maps(job.network, frozen, images), len(memory["maps"])
    views = views._replace(features=summarise(maps, places))
    memory = {
        "maps": memory["maps"].at[numbers % kept].set(maps),
        "views": jax.tree.map(lambda noted, new: noted.at[numbers].set(new), memory["views"], views._asdict()),
    }
    recent = numbers[-1] - jax.random.randint(for_replay, (_REPLAYED,), 0, jnp.minimum(kept, numbers[-1] + 1))
    maps = jnp.concatenate([batch["maps"], memory["maps"][recent % kept]])
    targets, left_out = (jnp.concatenate([batch[n], memory["views"][n][recent]]) for n in ("targets", "left_out"))

    def drop(responses: Array) -> Array:
        return responses * jax.random.bernoulli(for_dropout, 1 - _DROPOUT, responses.shape) / (1 - _DROPOUT)

    errors = optax.softmax_cross_entropy(_logits(params, places, maps, drop), targets[:, None])
    return (errors * fold_weights(left_out)).sum() / (FOLDS + 1), memory


def fit_detectors(job: Job, frozen: Variables, maps: list[np.ndarray], places: Places, examples: Examples) -> Detectors:
    """Patterns that count wherever in the image they show, and a layer on their responses."""
    fresh, unchanged = (math.ceil(n / jax.device_count()) * jax.device_count() for n in (_FRESH, _UNCHANGED))
    steps, classes = min(_MOST_STEPS, _LEAST_STEPS + len(maps) // 4), len(job.data.classes)

    def batch(step: int) -> Tree:
        chosen = draw(job, len(maps), unchanged + 4 * fresh, step)
        learned, sources = chosen[:unchanged], chosen[unchanged:]
        return {
            "maps": np.stack([maps[i] for i in learned]),
            "targets": examples.targets[learned],
            "left_out": examples.left_out[learned],
            "images": job.data.images[sources],
            "sources": examples.take(sources),
            "numbers": np.arange(fresh, dtype=np.int32) + step * fresh,
        }

    held_out: list[np.ndarray] = []

    def validate(params: Tree, _memory: Tree) -> dict[str, float]:
        every = np.stack(list(in_batches(functools.partial(_all_logits, *jax.device_put((params, places))), maps)))
        held_out[:] = [every[np.arange(len(maps)), examples.fold]]
        return validation_scores(held_out[0], job.data.labels)

    rng = np.random.default_rng(job.recipe.seed)
    start = {
        "detectors": 0.01 * rng.standard_normal((maps[0].shape[-1], (FOLDS + 1) * _DETECTORS), np.float32),
        "kernel": 0.015 * rng.standard_normal((FOLDS + 1, 2, _DETECTORS, classes), np.float32),
        "bias": np.zeros((FOLDS + 1, classes), np.float32),
    }
    memory = {
        "maps": np.zeros((_KEPT_STEPS * fresh, *maps[0].shape), maps[0].dtype),
        "views": {
            name: np.zeros((steps * fresh, own.shape[1]), np.float32) for name, own in examples._asdict().items()
        },
    }
    optimiser = optax.adamw(optax.warmup_cosine_decay_schedule(0, 2e-3, steps // 10, steps), weight_decay=1.0)
    constants = for_inference(job.network, frozen), places, job.correction
    task = Task(functools.partial(_loss, job), optimiser, batch, validate, job.settings, constants)
    _, params, memory, _ = train_heads(job, task, start, memory, "detectors", steps, 1)
    if not held_out:  # a finished run was resumed
        validate(params, {})
    layer = Layer(params["kernel"].swapaxes(0, 1).reshape(-1, classes) / (FOLDS + 1), params["bias"].mean(0))
    return Detectors(params["detectors"], layer, held_out[0], Examples(**memory["views"]))
