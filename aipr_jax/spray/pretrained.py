"""ImageNet weights for `ResNet`, from the Hugging Face hub or a file."""

import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from aipr_jax.errors import InputError
from aipr_jax.io.weights import read_safetensors
from aipr_jax.models.resnet import ResNet, Variables

# The names of the `transformers` library, to those of torchvision and timm.
_RENAMES = (
    (r"^classifier\.1", "fc"),
    (r"^resnet\.embedder\.embedder\.convolution", "conv1"),
    (r"^resnet\.embedder\.embedder\.normalization", "bn1"),
    (r"^resnet\.encoder\.stages\.(\d)\.layers", lambda m: f"layer{int(m[1]) + 1}"),
    (r"layer\.(\d)\.convolution", lambda m: f"conv{int(m[1]) + 1}"),
    (r"layer\.(\d)\.normalization", lambda m: f"bn{int(m[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
)
# The presets' weights, as they were when the presets were measured.
_REVISIONS = {
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
}
_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


def load_resnet(weights: str | Path = "timm/resnet50.a1_in1k") -> tuple[ResNet, Variables]:
    """The network that some PyTorch weights describe, and those weights for it.

    `weights` is a safetensors file, a folder with model.safetensors, or a name on the hub, as name or name@revision.
    """
    path = _find(str(weights))
    arrays = {}
    for name, array in read_safetensors(path)[0].items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
        if not name.endswith("num_batches_tracked"):
            arrays[name] = array.astype(np.float32)
    try:
        blocks = [sum(bool(re.fullmatch(rf"layer{s}\.\d+\.conv1\.weight", n)) for n in arrays) for s in range(1, 5)]
        width, classes = len(arrays["conv1.weight"]), len(arrays["fc.bias"])
        network = ResNet(tuple(blocks), "layer1.0.conv3.weight" in arrays, width, classes)
        wanted = flatten_dict(jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, 64, 64, 3), np.float32)))
        variables = {key: _from_torch(arrays.pop(torch_name(key))) for key in wanted}
    except KeyError as error:
        raise InputError(f"{weights}: these are not the whole weights of a plain ResNet; {error} is missing") from error
    unfit = [torch_name(k) for k, a in variables.items() if a.shape != wanted[k].shape or not np.isfinite(a).all()]
    if unfit or arrays:
        raise InputError(f"{weights}: {[*unfit, *arrays][0]} is damaged, or does not belong in a plain ResNet")
    return network, unflatten_dict(variables)


def torch_name(key: tuple[str, ...]) -> str:
    """PyTorch's name for a Flax variable, such as ("params", "block1_0", "conv2", "norm", "scale")."""
    _, layer, *inner, leaf = key
    is_norm = "norm" in inner
    if layer in ("stem", "head"):
        module = "fc" if layer == "head" else "bn1" if is_norm else "conv1"
    else:
        own = inner[0].replace("conv", "bn") if is_norm else inner[0]
        module = layer.replace("block", "layer").replace("_", ".") + "."
        module += f"downsample.{int(is_norm)}" if own == "shortcut" else own
    return f"{module}.{_LEAVES[leaf]}"


def _from_torch(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T)


def _find(weights: str) -> Path:
    path, (name, _, revision) = Path(weights), weights.partition("@")
    is_file_name = path.suffix in (".safetensors", ".pt", ".pth", ".bin")
    if path.exists() or is_file_name or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        return path / "model.safetensors" if path.is_dir() else path
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    wanted: dict[str, Any] = {"filename": "model.safetensors", "revision": revision or _REVISIONS.get(name)}
    try:
        cached = try_to_load_from_cache(name, **wanted)
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, **wanted))
    except Exception as error:  # the hub's client passes on those of its HTTP library too
        raise InputError(
            f"{weights}: there is no such file, and these weights cannot be had from the Hugging Face hub "
            f"({str(error).splitlines()[0][:200]}). Without a network, copy their model.safetensors here and give "
            "that file as --weights"
        ) from error
