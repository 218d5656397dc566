"""What the two ways of training share."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from aipr_jax.io.history import write_history
from aipr_jax.models.resnet import ResNet, Variables
from aipr_jax.parallel import Progress
from aipr_jax.spray.classifier import Head, Places
from aipr_jax.spray.data.dataset import Dataset
from aipr_jax.spray.data.splits import Units
from aipr_jax.spray.training.recipe import Recipe
from aipr_jax.training.loop import History

_CURVES = {"loss": "training loss", "validation_loss": "validation loss", "validation_accuracy": "validation accuracy"}
_NEVER = -1e4  # the logit of a class without images


class Layer(NamedTuple):
    kernel: np.ndarray  # (features, classes)
    bias: np.ndarray


class Fitted(NamedTuple):
    variables: Variables
    head: Head
    held_out: np.ndarray  # indices of the images that were scored by weights not trained on them
    probabilities: np.ndarray  # (held out, classes)
    chosen: dict[str, Any]  # what validation decided


@dataclass(frozen=True)
class Job:
    data: Dataset
    units: Units
    recipe: Recipe
    network: ResNet
    pretrained: Variables
    out: Path
    on_progress: Progress

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """What a checkpoint must share to be resumed. A run may be given more epochs."""
        digest = hashlib.sha256(np.ascontiguousarray(self.data.images).data)
        digest.update(repr((self.data.classes, self.data.labels.tolist(), self.units.number.tolist())).encode())
        recipe = {name: value for name, value in asdict(self.recipe).items() if name != "epochs"}
        return {**recipe, "set of images and labels": digest.hexdigest()}

    def reporter(self, steps: int, report_to: str = "") -> Callable[[int, History], None]:
        def report(step: int, history: History) -> None:
            score = f", validation accuracy {history[-1]['validation_accuracy']:.1%}" if history else ""
            if history and history[-1]["step"] == step and jax.process_index() == 0:
                write_history(self.out / report_to, history, [row["step"] for row in history], _CURVES)
            self.on_progress(step, steps, "training" + score)

        return report


def cross_entropy(logits: np.ndarray, labels: np.ndarray) -> float:
    return float(-log_softmax(logits, -1)[np.arange(len(labels)), labels].mean())


def validation_scores(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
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


def make_head(features: np.ndarray, labels: np.ndarray, places: Places | None, layer: Layer, factor: float) -> Head:
    """From the training images' features, a layer on them, and its `calibration`."""
    mean, scale = standardisation(features)
    kernel, bias = factor * scale[:, None] * layer.kernel, factor * (layer.bias + mean @ layer.kernel)
    far = 1.5 * np.quantile(np.sqrt((((features - mean) / scale) ** 2).mean(1)), 0.99)
    bias = np.where(np.isin(np.arange(len(bias)), labels), bias, _NEVER)
    return Head(places, *(np.asarray(array, np.float32) for array in (mean, scale, kernel, bias, far)))
