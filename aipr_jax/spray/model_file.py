"""A classifier on disk: one safetensors file that needs nothing else."""

from pathlib import Path

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from aipr_jax.errors import InputError, check_version
from aipr_jax.io.weights import MODEL_FILE, read_weights, write_weights
from aipr_jax.models.resnet import ResNet
from aipr_jax.spray.classifier import Classifier, Head, Places
from aipr_jax.spray.data.frames import Crop, ImageCorrection

_METHOD = "spray"
_VERSION = 2  # 1 has no crop, correction or known examples


def save_classifier(model: Classifier, path: Path) -> None:
    """One safetensors file, which `load_classifier` reads."""
    head = model.head._asdict() | {"places": model.head.places._asdict() if model.head.places else {}}
    arrays = flatten_dict(
        {"variables": model.variables, "head": head, "seen": model.seen, "correction": model.correction._asdict()},
        sep="/",
    )
    network = {name: getattr(model.network, name) for name in ("blocks", "bottleneck", "width", "products")}
    plain = {name: getattr(model, name) for name in ("classes", "size", "bits", "training", "crop")}
    stored = {name: np.array(array, np.float32, order="C") for name, array in arrays.items() if array is not None}
    write_weights(path, stored, {"method": _METHOD, "classifier_version": _VERSION, "network": network, **plain})


def load_classifier(path: Path | str) -> Classifier:
    """From the folder of `aipr spray train`, or the model file in it."""
    path = Path(path)
    arrays, description = read_weights(path / MODEL_FILE if path.is_dir() else path)
    if (method := description.pop("method")) != _METHOD:
        raise InputError(f"{path}: this model is for `aipr reconstruct --method {method}`, not for sprays")
    tree, network = unflatten_dict(arrays, sep="/"), description.pop("network")
    check_version(description.pop("classifier_version", 1), _VERSION, path)
    places, crop = tree["head"].pop("places", None), description.pop("crop", None)
    tree["head"].setdefault("known", np.zeros_like(tree["head"]["mean"])[None])  # version 1 measures from the mean
    return Classifier(
        classes=tuple(description.pop("classes")),
        network=ResNet(tuple(network.pop("blocks")), **network),
        variables=tree["variables"],
        head=Head(places and Places(**places), **tree["head"]),
        seen=tree["seen"],
        crop=crop and Crop(*crop),
        correction=ImageCorrection(**tree.get("correction", {})),
        **description,
    )
