"""The AI-PR network's speed: ours, the same layers with `flax.linen.Conv`, and PyTorch if it is installed.

    python benchmarks/network.py [--shape Z Y X]

Ours pays for the overlap of its tiles. The peers get one untiled pass, with batch normalisation folded in like ours.
"""

import argparse
import importlib.util
import time
from collections.abc import Callable

import flax.linen as nn
import jax
import numpy as np
from jax import Array

import aipr_jax
from aipr_jax.models.particle_net import folded_layers

Layers = list[tuple[Array, Array]]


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", type=int, nargs=3, default=(64, 420, 120))
    volume = np.random.default_rng(0).random(parser.parse_args().shape, np.float32)
    (variables,) = aipr_jax.load_model("aipr").stages
    layers = folded_layers(variables)
    ours = jax.jit(lambda *arguments: aipr_jax.predict(*arguments), compiler_options=aipr_jax.WIDE_VECTORS)
    flax = jax.jit(with_flax, compiler_options=aipr_jax.WIDE_VECTORS)
    contenders = {"aipr_jax": lambda: ours(variables, volume), "flax.linen.Conv": lambda: flax(layers, volume)}
    if importlib.util.find_spec("torch"):
        contenders["PyTorch float32"] = with_torch(layers, volume)
    print("| | seconds | million voxels/s | times ours | largest difference |\n" + "|---" * 5 + "|")
    results: list[tuple[float, np.ndarray]] = []
    for name, run in contenders.items():
        run()
        started = time.perf_counter()
        output = np.asarray(run())
        results.append((time.perf_counter() - started, output))
        (our_seconds, our_output), seconds = results[0], results[-1][0]
        difference = abs(output - our_output).max()
        rate = volume.size / seconds / 1e6
        print(f"| {name} | {seconds:.2f} | {rate:.2f} | {seconds / our_seconds:.1f} | {difference:.0e} |")


if __name__ == "__main__":
    main()
