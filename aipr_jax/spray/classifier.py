"""A trained classifier: images to feature maps, maps to features, features to probabilities."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from aipr_jax.errors import InputError, naming
from aipr_jax.models.resnet import ResNet, Variables, multiplying_type
from aipr_jax.parallel import cores, in_threads
from aipr_jax.spray.data.frames import Crop, ImageCorrection, read_correction, share_of_white, square
from aipr_jax.xla import WIDE_VECTORS


class Places(NamedTuple):
    """What each channel usually shows at each place in the image, (rows, columns, channels)."""

    mean: Any
    scale: Any
    detectors: Any = None  # (channels, detectors): learned patterns in what departs from the usual
    level: Any = None  # (channels,) over all places; release 0.1 has none, nor the feature that needs it


class Head(NamedTuple):
    """The linear classifier on a network's features, and what tells an unfamiliar image."""

    places: Places | None  # None for the paper's plain average over the image
    mean: Any  # (features,) of the training images
    scale: Any  # (features,)
    kernel: Any  # (features, classes), on standardised features and with the calibration folded in
    bias: Any  # (classes,)
    far: Any  # the distance from the nearest of `known` past which an image is unlike the training images
    known: Any  # (examples, features): the first of some training examples' standardised features


@dataclass(frozen=True)
class Classifier:
    """A trained spray classifier with its preprocessing, from `train_classifier` or `load_classifier`."""

    classes: tuple[str, ...]
    network: ResNet
    variables: Variables  # of the layers that it uses
    head: Head
    size: int  # pixels along a side of its input
    bits: int | None  # of its training files that left their depth open
    seen: np.ndarray  # thumbnails of the training images, by which `evaluate` knows them again
    training: dict[str, Any]  # the recipe, and the names of the training recordings
    crop: Crop | None = None
    correction: ImageCorrection = field(default_factory=ImageCorrection)

    def __repr__(self) -> str:
        return f"Classifier(classes={self.classes}, size={self.size})"

    def with_background(self, path: Path | str, bits: int | None = None) -> "Classifier":
        """For another day's frames: with their empty frame in place of the training's."""
        if self.correction.background is None:
            raise InputError(f"{path}: the model was trained without a background, so leave out --background")
        new = read_correction(None, path, self.size, self.crop, bits or self.bits or 12).background
        return replace(self, correction=self.correction._replace(background=new))


class Prediction(NamedTuple):
    """The result of `classify` on n images."""

    probabilities: Any  # (n, classes)
    unfamiliar: Any  # (n,) whether an image is unlike the training images
    novelty: Any  # (n,) how unlike: above 1 is unfamiliar


def feature_maps(network: ResNet, variables: Variables, images: Array) -> Array:
    """(batch, size, size) images from 0 to 1, through the layers that `variables` holds: (batch, y, x, channels)."""
    layers = [name for name in network.layers if name in variables["params"]]
    maps: Any = network.apply(variables, images[..., None], layers, method="maps")
    return maps[layers[-1]]


def departures(maps: Array, places: Places) -> Array:
    """(..., rows, columns, channels) feature maps, in standard deviations from what is usual at each place."""
    return (maps.astype(jnp.float32) - places.mean) / places.scale


def detect(unusual: Array, detectors: Array) -> Array:
    """(batch, y, x, channels) departures to (batch, 2, detectors): each one's mean response, and its strongest."""
    flat, detectors = (
        a.astype(multiplying_type(jnp.bfloat16)) for a in (unusual.reshape(-1, len(detectors)), detectors)
    )
    response = jax.nn.relu(jnp.dot(flat, detectors, preferred_element_type=jnp.float32))
    response = response.reshape(len(unusual), -1, detectors.shape[1])
    return jnp.stack([response.mean(1), 0.3 * response.max(1)], 1)


def summarise(maps: Array, places: Places, emphasis: Array | float = 1.0) -> Array:
    """(batch, features): each channel's mean, its most unusual value for the place, and its highest anywhere."""
    unusual = emphasis * departures(maps, places)
    peaks = [] if places.level is None else [(emphasis * (maps - places.level)).max((1, 2))]
    return jnp.concatenate([unusual.mean((1, 2)), unusual.max((1, 2)), *peaks], -1)


def pool(maps: Array, places: Places | None, emphasis: Array | float = 1.0) -> Array:
    """(batch, features): with `places`, the summary and what is detected; without, each channel's mean.

    The features grow in proportion to `emphasis`, so its gradient at a place is what that place adds to them.
    """
    if places is None:
        return (emphasis * maps.astype(jnp.float32)).mean((1, 2))
    detected = detect(emphasis * departures(maps, places), places.detectors).reshape(len(maps), -1)
    return jnp.concatenate([summarise(maps, places, emphasis), detected], -1)


def distances_to(known: Any, standardised: Any) -> Any:
    """(n, examples) rms differences over the features that `known` has, for NumPy or JAX arrays."""
    own = standardised[:, : known.shape[1]]
    return (((own**2).sum(1)[:, None] + (known**2).sum(1) - 2 * own @ known.T).clip(0) / known.shape[1]) ** 0.5


def head_logits(head: Head, features: Array) -> Array:
    """(n, classes) from (n, features)."""
    return jnp.dot((features - head.mean) / head.scale, head.kernel, precision="highest") + head.bias


def judge_maps(head: Head, maps: Array) -> Prediction:
    """From (n, rows, columns, channels) feature maps."""
    features = pool(maps, head.places)
    novelty = distances_to(head.known, (features - head.mean) / head.scale).min(1) / head.far
    return Prediction(jax.nn.softmax(head_logits(head, features)), novelty > 1, novelty)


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
    """Each image's (rows, columns, channels) feature maps, worked out in batches."""
    return in_batches(functools.partial(_feature_maps, network, for_inference(network, variables)), images)


def stream_predictions(model: Classifier, images: Iterable[np.ndarray]) -> Iterator[Prediction]:
    """For (size, size) images from 0 to 1, already cropped."""
    variables, images = for_inference(model.network, model.variables), map(model.correction.apply, images)
    return in_batches(functools.partial(_judge_images, model.network, variables, jax.device_put(model.head)), images)


def classify_squares(model: Classifier, images: Iterable[np.ndarray]) -> Prediction:
    """All of `stream_predictions`, as arrays."""
    if not (predictions := list(stream_predictions(model, images))):
        raise InputError("there are no frames to classify")
    return Prediction(*map(np.array, zip(*predictions, strict=True)))


def classify(model: Classifier, images: Iterable[np.ndarray], *, bits: int | None = None) -> Prediction:
    """For (rows, columns) frames of any size, as they are read. A frame's result does not depend on the others.

    `uint8` frames end at 255, and floats below 2 at 1. Others are counts of `bits`, or of the training frames' depth.
    """
    depth = bits or model.training.get("depth") or model.bits or 8

    def squares() -> Iterator[np.ndarray]:
        for i, image in enumerate(images):
            with naming(f"frame {i}"):
                frame = share_of_white(np.asarray(image), depth)
                is_whole = model.crop and frame.shape == (model.crop.frame_height, model.crop.frame_width)
                is_ready = frame.shape == (model.size, model.size) and not is_whole
                frame = square(frame, model.size, None if is_ready else model.crop)
            yield frame

    return classify_squares(model, squares())


@jax.jit
def _evidence(head: Head, maps: Array) -> tuple[Array, Array]:
    def lead(emphasis: Array) -> Array:
        logits = head_logits(head, pool(maps, head.places, emphasis[..., None]))
        occurs = jnp.broadcast_to(head.bias > -1e3, logits.shape)
        return (logits.max(-1) - jnp.average(logits, -1, weights=occurs)).sum()

    return judge_maps(head, maps).probabilities, jax.grad(lead)(jnp.ones(maps.shape[:3]))


def class_activation(model: Classifier, images: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """(n, classes) probabilities, and what each of (n, rows, columns) parts adds to the lead of the chosen class."""
    maps = stream_maps(model.network, model.variables, map(model.correction.apply, images))
    return jax.device_get(_evidence(model.head, np.stack(list(maps))))
