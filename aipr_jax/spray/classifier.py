"""A trained classifier: images to feature maps, maps to features, features to probabilities."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from aipr_jax.models.resnet import ResNet, Variables
from aipr_jax.parallel import cores, in_threads
from aipr_jax.xla import WIDE_VECTORS


class Places(NamedTuple):
    """What each channel usually shows at each place in the image, (rows, columns, channels)."""

    mean: Any
    scale: Any
    detectors: Any = None  # (channels, detectors): learned patterns in what departs from the usual


class Head(NamedTuple):
    places: Places | None  # None for the paper's plain average over the image
    mean: Any  # (features,) of the training images
    scale: Any  # (features,)
    kernel: Any  # (features, classes), on standardised features and with the calibration folded in
    bias: Any  # (classes,)
    far: Any  # the rms of standardised features past which an image is unlike the training images


@dataclass(frozen=True)
class Classifier:
    classes: tuple[str, ...]
    network: ResNet
    variables: Variables  # of the layers that it uses
    head: Head
    size: int  # pixels along a side of its input
    bits: int | None  # of its training files that left their depth open
    seen: np.ndarray  # thumbnails of the training images, by which `evaluate` knows them again
    training: dict[str, Any]  # the recipe, and the names of the training recordings


class Prediction(NamedTuple):
    probabilities: Any  # (n, classes)
    unfamiliar: Any  # (n,) whether an image is unlike the training images


def feature_maps(network: ResNet, variables: Variables, images: Array) -> Array:
    """(batch, size, size) images from 0 to 1, through the layers that `variables` holds: (batch, y, x, channels)."""
    layers = [name for name in network.layers if name in variables["params"]]
    maps: Any = network.apply(variables, images[..., None], layers, method="maps")
    return maps[layers[-1]]


def departures(maps: Array, places: Places) -> Array:
    return (maps.astype(jnp.float32) - places.mean) / places.scale


def detect(unusual: Array, detectors: Array) -> Array:
    """(batch, y, x, channels) departures to (batch, 2, detectors): each one's mean response, and its strongest."""
    flat = unusual.astype(jnp.bfloat16).reshape(-1, len(detectors))
    response = jax.nn.relu(jnp.dot(flat, detectors.astype(jnp.bfloat16), preferred_element_type=jnp.float32))
    response = response.reshape(len(unusual), -1, detectors.shape[1])
    return jnp.stack([response.mean(1), 0.3 * response.max(1)], 1)


def pool(maps: Array, places: Places | None) -> Array:
    """(batch, features): each channel's mean and, with `places`, its most unusual value and what is detected."""
    if places is None:
        return maps.mean((1, 2), jnp.float32)
    unusual = departures(maps, places)
    detected = detect(unusual, places.detectors).reshape(len(maps), -1)
    return jnp.concatenate([unusual.mean((1, 2)), unusual.max((1, 2)), detected], -1)


def head_logits(head: Head, features: Array) -> Array:
    return jnp.dot((features - head.mean) / head.scale, head.kernel, precision="highest") + head.bias


def judge_maps(head: Head, maps: Array) -> Prediction:
    features = pool(maps, head.places)
    distance = jnp.sqrt((((features - head.mean) / head.scale) ** 2).mean(-1))
    return Prediction(jax.nn.softmax(head_logits(head, features)), distance > head.far)


@jax.jit(static_argnums=0, compiler_options=WIDE_VECTORS)
def _judge_images(network: ResNet, variables: Variables, head: Head, images: Array) -> Prediction:
    return judge_maps(head, feature_maps(network, variables, images))


_feature_maps = jax.jit(feature_maps, static_argnums=0, compiler_options=WIDE_VECTORS)


def for_inference(network: ResNet, variables: Variables) -> Variables:
    """On the device, with the blocks' kernels in the type that they are multiplied in."""

    def cast(path: Any, array: np.ndarray) -> Array:
        return jax.device_put(array.astype(network.products) if array.ndim == 4 and path[1].key != "stem" else array)

    return jax.tree.map_with_path(cast, variables)


def in_batches(function: Callable[[np.ndarray], Any], items: Iterable[np.ndarray]) -> Iterator[Any]:
    """Applies a jitted function of a batch to a stream, yielding each item's result. One shape is compiled."""
    size = 1 if jax.default_backend() == "cpu" else 32  # a CPU is fastest while one image's maps stay in its cache

    def run(batch: list[np.ndarray]) -> list[Any]:
        results = jax.device_get(function(np.stack(batch + batch[-1:] * (size - len(batch)))))
        return [jax.tree.map(lambda array, i=i: array[i], results) for i in range(len(batch))]

    stream = iter(items)
    batches = iter(lambda: list(itertools.islice(stream, size)), [])
    # One thread more than cores: while it waits for memory or Python, another computes.
    return itertools.chain.from_iterable(in_threads(run, batches, min(cores(), 32) + 1 if size == 1 else 2))


def stream_maps(network: ResNet, variables: Variables, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    return in_batches(functools.partial(_feature_maps, network, for_inference(network, variables)), images)


def stream_predictions(model: Classifier, images: Iterable[np.ndarray]) -> Iterator[Prediction]:
    variables = for_inference(model.network, model.variables)
    return in_batches(functools.partial(_judge_images, model.network, variables, jax.device_put(model.head)), images)


def classify(model: Classifier, images: Iterable[np.ndarray]) -> Prediction:
    """For (size, size) images from 0 to 1. An image's result does not depend on the others."""
    return Prediction(*map(np.array, zip(*stream_predictions(model, images), strict=True)))


@jax.jit
def _evidence(head: Head, maps: Array) -> tuple[Array, Array]:
    def lead(maps: Array) -> Array:
        logits = head_logits(head, pool(maps, head.places))
        return (
            logits.max(-1) - jnp.average(logits, -1, weights=jnp.broadcast_to(head.bias > -1e3, logits.shape))
        ).sum()

    maps = maps.astype(jnp.float32)
    evidence = (jax.grad(lead)(maps) * (maps - (head.places.mean if head.places else 0))).sum(-1)
    return judge_maps(head, maps).probabilities, evidence


def class_activation(model: Classifier, images: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """(n, classes) probabilities, and what each of (n, rows, columns) parts adds to the lead of the chosen class."""
    return jax.device_get(_evidence(model.head, np.stack(list(stream_maps(model.network, model.variables, images)))))
