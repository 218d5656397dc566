"""The default training: two small heads learn on the frozen network, from the images and from changed views of them.

This is not the paper's method, since no block is fine-tuned. Each head is trained on all images and, in the same
steps, without each of five folds. The folds choose a penalty, calibrate and score, so no image is lost to validation.
"""

import jax
import numpy as np
from scipy.special import softmax

from aipr_jax.models.resnet import ResNet, Variables
from aipr_jax.spray.classifier import Places, in_batches, stream_maps, summarise
from aipr_jax.spray.training.detectors import fit_detectors
from aipr_jax.spray.training.fitting import FittedWeights, Job, Layer, calibration, class_bias, make_head
from aipr_jax.spray.training.folds import Examples
from aipr_jax.spray.training.linear import fit_linear

_summarise = jax.jit(summarise)
# What a steady background may yet do: move by this share of a place, and change by this share of its strength.
_LIKELY_SHIFT, _LIKELY_CHANGE = 0.5, 0.2


def first_stages(network: ResNet, variables: Variables) -> Variables:
    """Without the fourth stage, which knows ImageNet's objects and adds little on laboratory images."""
    kept = network.layers[: network.layers.index(network.end_of_stage(3)) + 1]
    return {kind: {name: layers[name] for name in kept} for kind, layers in variables.items()}


def cache_maps(job: Job) -> list[np.ndarray]:
    """The frozen network's feature maps of every training image."""
    maps, images = [], map(job.correction.apply, job.data.images)
    for one in stream_maps(job.network, first_stages(job.network, job.pretrained), images):
        maps.append(one)
        job.on_progress(len(maps), len(job.data), "running the network")
    return maps


def measure_places(maps: list[np.ndarray]) -> Places:
    """A fixed camera shows the same things at the same places; what departs from them tells the classes apart."""
    total, squares = np.zeros((2, *maps[0].shape), np.float32)
    for one in maps:
        values = one.astype(np.float32)
        total += values
        squares += values * values
    mean = total / len(maps)
    slopes = sum(np.gradient(mean, axis=axis) ** 2 for axis in (0, 1))
    likely = _LIKELY_SHIFT**2 * slopes + (_LIKELY_CHANGE * mean) ** 2
    spread = np.sqrt(np.maximum(squares / len(maps) - mean**2, 0) + likely)
    return Places(mean, spread + 0.5 * spread.mean((0, 1)) + 0.05 * spread.mean() + 1e-6, level=mean.mean((0, 1)))


def fit_features(job: Job, maps: list[np.ndarray]) -> FittedWeights:
    """The model is the mean of the two heads' logits."""
    labels, places, variables = job.data.labels, measure_places(maps), first_stages(job.network, job.pretrained)
    on_device = jax.device_put(places)
    images = Examples.of(job, np.stack(list(in_batches(lambda batch: _summarise(batch, on_device), maps))))
    detectors = fit_detectors(job, variables, maps, places, images)
    examples = images.joined(detectors.views)
    linear, linear_logits, penalty = fit_linear(job, examples)
    logits = (linear_logits + detectors.logits) / 2
    layer = Layer(np.concatenate([linear.kernel, detectors.layer.kernel]) / 2, (linear.bias + detectors.layer.bias) / 2)
    factor, bias = calibration(logits, labels), class_bias(job, labels)
    head = make_head(
        examples.features, examples.left_out, places._replace(detectors=detectors.patterns), layer, factor, bias
    )
    chosen = {"penalty": penalty, "temperature": 1 / factor}
    return FittedWeights(variables, head, np.arange(len(maps)), softmax(factor * logits + bias, 1), chosen)
