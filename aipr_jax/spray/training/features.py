"""The default training: the frozen network runs once, and two small heads learn from its cached features.

This is not the paper's method. Mixup blends features here and not images, and no block is fine-tuned. Each head is
trained on all images and, in the same steps, without each of five folds. The folds choose settings, calibrate and
score, so no image is lost to validation.
"""

import jax
import numpy as np
from scipy.special import softmax

from aipr_jax.models.resnet import ResNet, Variables
from aipr_jax.parallel import Progress
from aipr_jax.spray.classifier import Places, in_batches, pool, stream_maps
from aipr_jax.spray.data.splits import divide
from aipr_jax.spray.training.fitting import Fitted, Job, Layer, calibration, make_head
from aipr_jax.spray.training.heads import FOLDS, fit_detectors, fit_linear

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
    """The model is the mean of the two heads' logits."""
    labels, places = job.data.labels, measure_places(maps)
    fold = divide(job.units.number, labels, [1] * FOLDS, job.recipe.seed)
    detectors, second, second_logits = fit_detectors(job, maps, places, fold)
    places = places._replace(detectors=detectors)
    on_device = jax.device_put(places)
    features = np.stack(list(in_batches(lambda batch: _pool(batch, on_device), maps)))
    first, first_logits, chosen = fit_linear(job, features[:, : -len(second.kernel)], fold)
    logits = (first_logits + second_logits) / 2
    layer = Layer(np.concatenate([first.kernel, second.kernel]) / 2, (first.bias + second.bias) / 2)
    factor = calibration(logits, labels)
    head, chosen["temperature"] = make_head(features, labels, places, layer, factor), 1 / factor
    variables = first_stages(job.network, job.pretrained)
    return Fitted(variables, head, np.arange(len(maps)), softmax(factor * logits, 1), chosen)
