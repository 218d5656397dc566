"""Heads that are trained side by side: one without each fold, and last one on all images."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from aipr_jax.spray.data.splits import divide
from aipr_jax.spray.training.fitting import Job
from aipr_jax.training.loop import Task, train
from aipr_jax.training.step import TrainState, Tree

FOLDS = 5


def _one_hot(indices: np.ndarray, count: int) -> np.ndarray:
    return (indices[:, None] == np.arange(count)).astype(np.float32)


def fold_members(job: Job) -> np.ndarray:
    """(n, folds + 1): 1 in the column of each image's fold. Recordings stay whole."""
    return _one_hot(divide(job.units.number, job.data.labels, [1] * FOLDS, job.recipe.seed), FOLDS + 1)


class Examples(NamedTuple):
    """A row for each image or view. Mixup blends every field."""

    features: Any
    unchanged: Any  # the features before any jitter
    targets: Any  # (n, classes)
    left_out: Any  # (n, folds + 1): above 0 for the heads that must not learn from it
    units: Any  # (n, recordings)

    @classmethod
    def of(cls, job: Job, features: np.ndarray) -> "Examples":
        units = np.unique(job.units.number, return_inverse=True)[1]
        targets = _one_hot(job.data.labels, len(job.data.classes))
        return cls(features, features, targets, fold_members(job), _one_hot(units, units.max() + 1))

    @property
    def fold(self) -> np.ndarray:
        return self.left_out.argmax(1)

    def take(self, chosen: np.ndarray) -> "Examples":
        return Examples(*(array[chosen] for array in self))

    def joined(self, other: "Examples") -> "Examples":
        return Examples(*map(np.concatenate, zip(self, other, strict=True)))


def draw(job: Job, count: int, size: int, step: int) -> np.ndarray:
    """A step's `size` indices below `count`."""
    return np.random.default_rng([job.recipe.seed, step]).choice(count, size, replace=count < size)


def fold_weights(left_out: Array) -> Array:
    """(batch, folds + 1): each head averages over the examples that have nothing of its own fold in them."""
    used = left_out == 0
    return used / jnp.maximum(used.sum(0), 1)


def train_heads(job: Job, task: Task, start: Tree, memory: Tree, name: str, steps: int, checkpoints: int) -> TrainState:
    """Runs the training loop, with checkpoints under `name`."""
    report = job.reporter(steps, name)
    options: dict[str, Any] = {"checkpoint_every": steps // checkpoints, "seed": job.recipe.seed, "on_progress": report}
    return train(task, start, memory, job.out / "checkpoints" / name, steps=steps, **options)[0]
