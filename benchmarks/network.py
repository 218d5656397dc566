"""The AI-PR network alone: ours, the same layers with `flax.linen.Conv`, and PyTorch.

Ours pays for the overlap of its tiles. The peers get one untiled pass, with batch normalisation folded in like ours.
"""

import argparse
import importlib.util
from collections.abc import Callable, Iterator

import flax.linen as nn
import jax
import numpy as np
from harness import Row, timed
from jax import Array

import aipr_jax
from aipr_jax.models.inference import Layers
from aipr_jax.models.particle_net import folded_layers

SHAPE = (140, 160, 160)  # a column of the paper's volume


def with_flax(layers: Layers, volume: Array) -> Array:
    x = volume[None, ..., None]
    for i, (kernel, bias) in enumerate(layers):
        params = {"kernel": kernel, "bias": bias.reshape(-1)}
        x = nn.Conv(kernel.shape[-1], (3, 3, 3)).apply({"params": params}, nn.relu(x) if i else x)  # type: ignore[assignment]
    return nn.sigmoid(x[0, ..., 0])


def with_torch(layers: Layers, volume: np.ndarray) -> Callable[[], np.ndarray]:
    import torch

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array).contiguous(memory_format=torch.channels_last_3d)  # its faster layout

    weights = [(tensor(np.array(k).transpose(4, 3, 0, 1, 2)), torch.tensor(np.array(b).reshape(-1))) for k, b in layers]

    def run() -> np.ndarray:
        x = tensor(volume[None, None])
        for i, (kernel, bias) in enumerate(weights):
            x = torch.nn.functional.conv3d(x.relu_() if i else x, kernel, bias, padding=1)
        return x.sigmoid()[0, 0].numpy()

    return run


def rows(_args: argparse.Namespace) -> Iterator[Row]:
    volume = np.random.default_rng(0).random(SHAPE, np.float32)
    (variables,) = aipr_jax.load_model("aipr").stages
    layers = folded_layers(variables)
    flax = jax.jit(with_flax, compiler_options=aipr_jax.WIDE_VECTORS).lower(layers, volume).compile()
    contenders = {"aipr_jax, tiled": lambda: np.asarray(aipr_jax.predict(variables, volume))}
    if importlib.util.find_spec("torch"):
        contenders["PyTorch, float32"] = with_torch(layers, volume)
    yield f"{'×'.join(map(str, SHAPE[::-1]))} voxels", "Seconds", "Peer / ours", "Largest difference"
    results = {name: timed(run, 5) for name, run in contenders.items()}
    results["`flax.linen.Conv` in 3D"] = timed(lambda: np.asarray(flax(layers, volume)))
    ours, expected = results["aipr_jax, tiled"]
    for name, (seconds, output) in results.items():
        yield name, seconds, f"{seconds / ours:.1f}", f"{abs(output - expected).max():.0e}"
