"""A trained reconstruction network, with what it was trained for."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from aipr_jax.errors import InputError
from aipr_jax.io.weights import MODEL_FILE, read_weights, write_weights
from aipr_jax.models.particle_net import Variables

_SHIPPED = Path(__file__).parents[1] / "weights"


@dataclass(frozen=True)
class Model:
    method: str  # "aipr" or "aipr-loop"
    stages: tuple[Variables, ...]  # one network each; "aipr" has one
    trained_for: dict[str, Any]  # the recipe's description
    training: dict[str, Any]  # the settings of the run

    @property
    def checksum(self) -> str:
        return hashlib.sha256(b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves(self.stages))).hexdigest()[:16]


def save_model(model: Model, path: Path) -> None:
    arrays = flatten_dict({str(i): stage for i, stage in enumerate(model.stages)}, sep="/")
    description = {"method": model.method, "trained_for": model.trained_for, "training": model.training}
    stored = np.float16 if model.method == "aipr-loop" else np.float32  # halves its many stages
    write_weights(path, {name: np.array(array, stored) for name, array in arrays.items()}, description)


def load_model(method: str, path: Path | str | None = None) -> Model:
    """From a model file or the folder of `aipr train`; without a path, the shipped weights."""
    path = _SHIPPED / f"{method}.safetensors" if path is None else Path(path)
    arrays, description = read_weights(path / MODEL_FILE if path.is_dir() else path)
    if description["method"] != method:
        raise InputError(f"{path}: this model is for --method {description['method']}, not {method}")
    stages = unflatten_dict({name: array.astype(np.float32) for name, array in arrays.items()}, sep="/")
    return Model(stages=tuple(stages[str(i)] for i in range(len(stages))), **description)
