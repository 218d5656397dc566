"""A trained reconstruction network, with what it was trained for."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from aipr_jax.errors import InputError
from aipr_jax.io.weights import MODEL_FILE, read_weights, write_weights
from aipr_jax.learned.own_network import OwnNetwork, describe_network, with_network
from aipr_jax.learned.schedule import Network

_SHIPPED = Path(__file__).parents[1] / "weights"


@dataclass(frozen=True, repr=False)
class Model:
    """Weights for `aipr` or `aipr-loop`, from `load_model` or `train_model`. `prepare` takes it as `model`."""

    method: str  # "aipr" or "aipr-loop"
    stages: tuple[Any, ...]  # each network's Flax variables, or one `OwnNetwork`; "aipr" has one stage
    trained_for: dict[str, Any]  # the recipe's description
    training: dict[str, Any]  # the settings of the run, with "network" if that is the user's own

    def __repr__(self) -> str:
        name = self.training.get("network", {"name": "ParticleNet"})["name"]
        weights = sum(np.size(array) for array in jax.tree.leaves(self.stages))
        return f"Model({self.method!r}, {len(self.stages)} × {name}, {weights:,} weights)"

    @property
    def checksum(self) -> str:
        """Of the weights. A result folder knows its model by it."""
        return hashlib.sha256(b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves(self.stages))).hexdigest()[:16]


def save_model(model: Model, path: Path) -> None:
    """One safetensors file, which holds no code."""
    stages = [stage.variables if isinstance(stage, OwnNetwork) else stage for stage in model.stages]
    arrays = flatten_dict({str(i): stage for i, stage in enumerate(stages)}, sep="/")
    description = {"method": model.method, "trained_for": model.trained_for, "training": model.training}
    stored = np.float16 if model.method == "aipr-loop" else np.float32  # halves its many stages
    write_weights(path, {name: np.array(array, stored) for name, array in arrays.items()}, description)


def load_model(
    method: str | Path, path: Path | str | Model | None = None, *, network: nn.Module | None = None
) -> Model:
    """A model file, the folder of a training, or the shipped weights of a method.

    Args:
        method: "aipr" or "aipr-loop"; or the file or folder, if its method need not be checked.
        path: the file or folder, if `method` is a method's name. A `Model` is only checked.
        network: the Flax module, if the model was trained with one of your own.

    >>> load_model("aipr").method
    'aipr'
    """
    wanted = method if path is not None or method in get_args(Network) else None
    source = path if path is not None else _SHIPPED / f"{method}.safetensors" if wanted else method
    model = source if isinstance(source, Model) else _read(Path(source))
    if wanted not in (None, model.method):
        raise InputError(f"{source}: this model is for --method {model.method}, not {wanted}")
    if network is None:
        return model
    if (trained := model.training.get("network")) is None or trained["shapes"] != describe_network(network)["shapes"]:
        raise InputError(f"{source}: the weights of {model!r} do not fit the layers of this {type(network).__name__}")
    return replace(model, stages=(with_network(network, model.stages[0].variables),))


def _read(path: Path) -> Model:
    arrays, description = read_weights(path / MODEL_FILE if path.is_dir() else path)
    if description.get("method") not in get_args(Network):
        raise InputError(f"{path}: this is no reconstruction model; `load_classifier` reads those for sprays")
    stages = unflatten_dict({name: array.astype(np.float32) for name, array in arrays.items()}, sep="/")
    as_stage = OwnNetwork if "network" in description["training"] else dict
    return Model(stages=tuple(as_stage(stages[str(i)]) for i in range(len(stages))), **description)
