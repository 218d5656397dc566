"""Trained weights and their description, in one safetensors file. Nothing in it is executable."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from aipr_jax.errors import InputError, check_version
from aipr_jax.io.atomic import replacing

FORMAT_VERSION = 1
MODEL_FILE = "model.safetensors"  # in a training's folder


def _digest(arrays: dict[str, np.ndarray], description: str) -> str:
    digest = hashlib.sha256(description.encode())
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()


def write_weights(path: Path, arrays: dict[str, np.ndarray], description: dict[str, Any]) -> None:
    """With a `description` of JSON values, the format's version and a checksum."""
    text = json.dumps({"format_version": FORMAT_VERSION, **description})
    with replacing(path) as partial:
        partial.write_bytes(save(arrays, {"aipr_jax": text, "sha256": _digest(arrays, text)}))


def read_safetensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Anyone's arrays and metadata."""
    if not path.is_file():
        raise InputError(f"{path}: there is no such model file")
    try:
        with safe_open(path, "np") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (SafetensorError, TypeError) as error:
        raise InputError(f"{path}: the model file is damaged or of another kind ({error})") from error


def read_weights(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and description that `write_weights` stored, if their checksum holds."""
    arrays, metadata = read_safetensors(path)
    if "aipr_jax" not in metadata:
        raise InputError(f"{path}: this is not a model from `aipr train` or `aipr spray train`")
    if metadata.get("sha256") != _digest(arrays, metadata["aipr_jax"]):
        raise InputError(f"{path}: the model file is damaged (its checksum does not match)")
    description = json.loads(metadata["aipr_jax"])
    check_version(description.pop("format_version"), FORMAT_VERSION, path)
    return arrays, description
