"""The two heads of the default training. Each is trained once per fold that it leaves out, and last on all images."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from aipr_jax.spray.classifier import Places, departures, detect, in_batches
from aipr_jax.spray.training.augment import mixup
from aipr_jax.spray.training.fitting import Job, Layer, calibration, cross_entropy, standardisation, validation_scores
from aipr_jax.training.loop import Task, train
from aipr_jax.training.step import Tree

FOLDS = 5
_LINEAR_STEPS, _DETECTOR_STEPS = 600, 480
_PENALTIES = (0.03, 0.1, 0.3, 1.0)  # on half the squared weights, against the loss summed over images
_RECORDING_OFFSET = 0.3  # how freely a recording's own lean towards a class is set aside, beside features of length 1
_DETECTORS, _DETECTOR_BATCH, _DROPOUT = 64, 32, 0.3


def _examples(job: Job, fold: np.ndarray) -> dict[str, np.ndarray]:
    one_hot = np.eye(len(job.data.classes), dtype=np.float32)[job.data.labels]
    return {"y": one_hot, "left_out": (fold[:, None] == np.arange(FOLDS + 1)).astype(np.float32)}


def _draw(job: Job, size: int, step: int) -> np.ndarray:
    return np.random.default_rng([job.recipe.seed, step]).choice(len(job.data), size, replace=len(job.data) < size)


def _weights(batch: Tree) -> Array:
    """(batch, folds + 1): each head averages over the examples that have nothing of its own fold in them."""
    used = batch["left_out"] == 0
    return used / jnp.maximum(used.sum(0), 1)


def _train(job: Job, task: Task, start: Tree, name: str, steps: int, checkpoints: int) -> Tree:
    report = job.reporter(steps, name)
    options: dict[str, Any] = {"checkpoint_every": steps // checkpoints, "seed": job.recipe.seed, "on_progress": report}
    return train(task, start, {}, job.out / "checkpoints" / name, steps=steps, **options)[0].params


def fit_linear(job: Job, features: np.ndarray, fold: np.ndarray) -> tuple[Layer, np.ndarray, dict[str, Any]]:
    """Logistic regression on (n, features), at several penalties, with and without Mixup.

    Returns the best setting's layer, each image's logits from the head that left it out, and that setting.
    """
    labels, count, (mean, scale) = job.data.labels, len(features), standardisation(features)
    scale = scale * math.sqrt(len(scale))
    inputs, units = (features - mean) / scale, np.unique(job.units.number, return_inverse=True)[1]
    examples, alphas = _examples(job, fold) | {"x": inputs}, sorted({0.0, job.recipe.mixup})
    heads = (FOLDS + 1, len(_PENALTIES), len(job.data.classes))
    penalty = (
        np.array(_PENALTIES, np.float32)[:, None] / np.maximum(count - examples["left_out"].sum(0), 1)[:, None, None]
    )

    def head_loss(head: Tree, batch: Tree) -> Array:
        offsets = _RECORDING_OFFSET * job.units.are_recordings * jnp.tensordot(batch["unit"], head["offsets"], 1)
        logits = jnp.tensordot(batch["x"], head["kernel"], 1) + head["bias"] + offsets
        fit = (optax.softmax_cross_entropy(logits, batch["y"][:, None, None]) * _weights(batch)[..., None]).sum()
        return fit + (penalty * ((head["kernel"] ** 2).sum(0) + (head["offsets"] ** 2).sum(0))).sum() / 2

    def loss(params: Tree, statistics: Tree, batch: Tree, key: Array) -> tuple[Array, Tree]:
        batch = batch | {"unit": jax.nn.one_hot(batch["unit"], units.max() + 1)}
        losses = [head_loss(head, mixup(key, batch, alpha)) for head, alpha in zip(params, alphas, strict=True)]
        return jnp.stack(losses).mean() / (heads[0] * heads[1]), statistics

    def batch(step: int) -> Tree:
        chosen = _draw(job, job.recipe.batch, step)
        return {name: array[chosen] for name, array in (examples | {"unit": units}).items()}

    def best(params: Tree) -> tuple[tuple[int, int], np.ndarray]:
        logits = [(np.tensordot(inputs, head["kernel"], 1) + head["bias"])[np.arange(count), fold] for head in params]
        settings = {(a, p): logits[a][:, p] for a, p in itertools.product(range(len(alphas)), range(len(_PENALTIES)))}
        return min(settings.items(), key=lambda item: cross_entropy(calibration(item[1], labels) * item[1], labels))

    shapes = {"kernel": (len(scale), *heads), "bias": heads, "offsets": (units.max() + 1, *heads)}
    start = [{name: np.zeros(shape, np.float32) for name, shape in shapes.items()} for _ in alphas]
    optimiser = optax.adam(optax.cosine_decay_schedule(job.recipe.learning_rate, _LINEAR_STEPS), eps=1e-12)
    task = Task(loss, optimiser, batch, lambda params, _: validation_scores(best(params)[1], labels), job.settings)
    params = _train(job, task, start, "linear", _LINEAR_STEPS, 3)
    (a, p), logits = best(params)
    kernel = params[a]["kernel"][:, -1, p] / scale[:, None]
    return (
        Layer(kernel, params[a]["bias"][-1, p] - mean @ kernel),
        logits,
        {"mixup": alphas[a], "penalty": _PENALTIES[p]},
    )


def _detector_logits(params: Tree, places: Places, maps: Array, drop: Callable[[Array], Array] = lambda x: x) -> Array:
    """(batch, folds + 1, classes)."""
    responses = detect(departures(maps, places), params["detectors"]).reshape(len(maps), 2, FOLDS + 1, _DETECTORS)
    return jnp.einsum("nphd,hpdc->nhc", drop(responses), params["kernel"]) + params["bias"]


_all_logits = jax.jit(_detector_logits)


def fit_detectors(
    job: Job, maps: list[np.ndarray], places: Places, fold: np.ndarray
) -> tuple[np.ndarray, Layer, np.ndarray]:
    """Patterns that count wherever in the image they show, and a layer on their responses.

    Returns all heads' (channels, detectors) patterns, their mean layer, and each image's logits from the head that
    left it out.
    """
    examples, classes, size = _examples(job, fold), len(job.data.classes), math.lcm(_DETECTOR_BATCH, jax.device_count())

    def loss(params: Tree, statistics: Tree, batch: Tree, key: Array, places: Places) -> tuple[Array, Tree]:
        def drop(responses: Array) -> Array:
            return responses * jax.random.bernoulli(key, 1 - _DROPOUT, responses.shape) / (1 - _DROPOUT)

        errors = optax.softmax_cross_entropy(_detector_logits(params, places, batch["x"], drop), batch["y"][:, None])
        return (errors * _weights(batch)).sum() / (FOLDS + 1), statistics

    def batch(step: int) -> Tree:
        chosen = _draw(job, size, step)
        return {name: array[chosen] for name, array in examples.items()} | {"x": np.stack([maps[i] for i in chosen])}

    held_out: list[np.ndarray] = []

    def validate(params: Tree, _statistics: Tree) -> dict[str, float]:
        every = np.stack(list(in_batches(functools.partial(_all_logits, *jax.device_put((params, places))), maps)))
        held_out[:] = [every[np.arange(len(maps)), fold]]
        return validation_scores(held_out[0], job.data.labels)

    rng = np.random.default_rng(job.recipe.seed)
    start = {
        "detectors": 0.01 * rng.standard_normal((maps[0].shape[-1], (FOLDS + 1) * _DETECTORS), np.float32),
        "kernel": 0.015 * rng.standard_normal((FOLDS + 1, 2, _DETECTORS, classes), np.float32),
        "bias": np.zeros((FOLDS + 1, classes), np.float32),
    }
    steps = min(_DETECTOR_STEPS, 120 + len(maps) // 4)
    rate = optax.warmup_cosine_decay_schedule(0, 2e-3, steps // 10, steps)
    task = Task(loss, optax.adamw(rate, weight_decay=1.0), batch, validate, job.settings, (places,))
    params = _train(job, task, start, "detectors", steps, 1)
    if not held_out:  # a finished run was resumed
        validate(params, {})
    kernel = params["kernel"].swapaxes(0, 1).reshape(-1, classes) / (FOLDS + 1)
    return params["detectors"], Layer(kernel, params["bias"].mean(0)), held_out[0]
