"""What the two ways of training share."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from aipr_jax.io.history import write_history
from aipr_jax.models.resnet import ResNet, Variables
from aipr_jax.parallel import Progress
from aipr_jax.spray.classifier import Head, Places, distances_to, feature_maps
from aipr_jax.spray.data.dataset import Dataset
from aipr_jax.spray.data.frames import ImageCorrection
from aipr_jax.spray.data.splits import SplitGroups
from aipr_jax.spray.training.augment import augment, mixup
from aipr_jax.spray.training.recipe import SprayRecipe
from aipr_jax.training.loop import History
from aipr_jax.training.step import Tree

DATA_KEY, METHOD_KEY = "set of images and labels", "release of this program"  # among a checkpoint's settings
_CURVES = {"loss": "training loss", "validation_loss": "validation loss", "validation_accuracy": "validation accuracy"}
_NEVER = -1e4  # the logit of a class without images
_KNOWN = 384  # training examples that a model keeps the features of
_FAMILIAR = 0.98  # of the held-out examples have a novelty below 1


class Layer(NamedTuple):
    """A linear classifier."""

    kernel: np.ndarray  # (features, classes)
    bias: np.ndarray


class FittedWeights(NamedTuple):
    """What either way of training gives."""

    variables: Variables
    head: Head
    held_out: np.ndarray  # indices of the images that were scored by weights not trained on them
    probabilities: np.ndarray  # (held out, classes)
    chosen: dict[str, Any]  # what validation decided


@dataclass(frozen=True)
class Job:
    """The data, settings and folder of one training."""

    data: Dataset
    units: SplitGroups
    recipe: SprayRecipe
    correction: ImageCorrection
    network: ResNet
    pretrained: Variables
    out: Path
    on_progress: Progress

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """What a checkpoint must share to be resumed. A run may be given more epochs, or be balanced afterwards."""
        digest = hashlib.sha256(np.ascontiguousarray(self.data.images).data)
        digest.update(repr((self.data.classes, self.data.labels.tolist(), self.units.number.tolist())).encode())
        for array in jax.tree.leaves(self.correction):
            digest.update(array.tobytes())
        free = ("epochs", "balance", "mask", "background")
        recipe = {name: value for name, value in asdict(self.recipe).items() if name not in free}
        release = {METHOD_KEY: "with jitter"} if self.recipe.method == "features" else {}
        return {**recipe, **release, DATA_KEY: digest.hexdigest()}

    def reporter(self, steps: int, report_to: str = "") -> Callable[[int, History], None]:
        def report(step: int, history: History) -> None:
            score = f", validation accuracy {history[-1]['validation_accuracy']:.1%}" if history else ""
            if history and history[-1]["step"] == step and jax.process_index() == 0:
                write_history(self.out / report_to, history, [row["step"] for row in history], _CURVES)
            self.on_progress(step, steps, "training" + score)

        return report


def cross_entropy(logits: np.ndarray, labels: np.ndarray) -> float:
    """The mean over (n, classes) logits and (n,) class indices."""
    return float(-log_softmax(logits, -1)[np.arange(len(labels)), labels].mean())


def validation_scores(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Loss and accuracy, as columns of metrics.csv."""
    accuracy = float((logits.argmax(-1) == labels).mean())
    return {"validation_loss": cross_entropy(logits, labels), "validation_accuracy": accuracy}


def calibration(logits: np.ndarray, labels: np.ndarray) -> float:
    """The factor on held-out (n, classes) logits that makes their probabilities most likely (Guo et al. 2017).

    One imagined mistake keeps it finite when all are right.
    """

    def loss(log_factor: float) -> float:
        scaled = np.exp(log_factor) * logits
        return cross_entropy(scaled, labels) - log_softmax(scaled, -1).mean() / len(labels)

    return float(np.exp(minimize_scalar(loss, bounds=(-4, 2), method="bounded").x))


def standardisation(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and scale of (n, features). Features that hardly vary are not blown up."""
    spread = features.std(0)
    return features.mean(0), spread + 0.1 * spread.mean() + 1e-6


def class_bias(job: Job, labels: np.ndarray) -> np.ndarray:
    """(classes,) to add to calibrated logits. To `balance` is to take out how common each class was in training."""
    counts = np.bincount(labels, minlength=len(job.data.classes))
    return np.where(counts, -np.log(np.maximum(counts, 1) / counts.max()) * job.recipe.balance, _NEVER)


def _familiar(standardised: np.ndarray, folds: np.ndarray) -> tuple[np.ndarray, float]:
    """Examples to compare new images with, and how far from the nearest those of other folds come."""
    chosen = np.random.default_rng(0).permutation(len(folds))[:_KNOWN]
    known = standardised[chosen]
    distances = np.where(folds @ folds[chosen].T > 0, np.inf, distances_to(known, standardised)).min(1)
    measured = distances[np.isfinite(distances)]
    return known, max(float(np.quantile(measured, _FAMILIAR)) if len(measured) else 1.0, 1e-3)


def make_head(
    features: np.ndarray, folds: np.ndarray, places: Places | None, layer: Layer, factor: float, bias: np.ndarray
) -> Head:
    """From a layer, its `calibration` and `class_bias`, and the (n, folds) memberships of the training examples.

    Their `features` may leave out the last ones that the layer takes, which then count for nothing in the novelty.
    """
    mean, scale = standardisation(features)
    known, far = _familiar((features - mean) / scale, folds)
    further = (0, len(layer.kernel) - len(mean))
    mean, scale = np.pad(mean, further), np.pad(scale, further, constant_values=1)
    kernel, bias = factor * scale[:, None] * layer.kernel, factor * (layer.bias + mean @ layer.kernel) + bias
    return Head(places, *(np.asarray(array, np.float32) for array in (mean, scale, kernel, bias, far, known)))


def mixed_and_moved(key: Array, recipe: SprayRecipe, images: Array, targets: Tree) -> tuple[Array, Tree]:
    """Mixup comes first, so that a blended image has one injector tip."""
    for_mixup, for_moves = jax.random.split(key)
    images, targets = mixup(for_mixup, (images, targets), recipe.mixup)
    return augment(for_moves, images, rotation=recipe.rotation, shift=recipe.shift, flip=recipe.flip), targets


def step_maps(network: ResNet, frozen: Variables, images: Array) -> Array:
    """`feature_maps` inside a train step."""
    if jax.default_backend() == "cpu" and jax.device_count() == 1:  # one at a time stays in the cache
        return lax.map(lambda image: feature_maps(network, frozen, image[None])[0], images)
    return feature_maps(network, frozen, images)
