"""The 3D CNN of AI-PR (Gao et al.), and its loss."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from aipr_jax.models.convolution import convolve_volumes

Variables = Mapping[str, Any]
_EPSILON = 1e-5


class ParticleNet(nn.Module):
    """Hidden layers of 3×3×3 convolution, batch normalisation and ReLU, then a sigmoid head. Defaults as published."""

    layers: int = 12
    channels: int = 16
    outputs: int = 1
    normalise: bool = True  # without it, each layer has a plain bias

    def __call__(self, volumes: Array, *, train: bool = False) -> Array:
        """(batch, z, y, x, inputs) to (batch, z, y, x) intensities from 0 to 1."""
        return nn.sigmoid(self.logits(volumes, train=train)[..., 0])

    @nn.compact
    def logits(self, volumes: Array, *, train: bool = False) -> Array:
        """(batch, z, y, x, outputs) before the sigmoid. To `train`, an accelerator multiplies in bfloat16."""

        def convolve(name: str, x: Array, channels: int) -> Array:
            kernel = self.param(name, nn.initializers.he_normal(), (3, 3, 3, x.shape[-1], channels))
            return convolve_volumes(x, kernel, jnp.bfloat16 if train else jnp.float32)

        x = volumes
        for i in range(self.layers):
            x = convolve(f"kernel{i}", x, self.channels)
            if self.normalise:
                x = nn.relu(nn.BatchNorm(not train, momentum=0.95, epsilon=_EPSILON, name=f"norm{i}")(x))
            else:
                x = nn.relu(x + self.param(f"bias{i}", nn.initializers.zeros, (self.channels,)))
        # Volumes are nearly empty, so the output starts dark.
        return convolve("head", x, self.outputs) + self.param("head_bias", nn.initializers.constant(-4.0), ())


def folded_layers(variables: Variables) -> list[tuple[Array, Array]]:
    """Each layer's (kernel, bias) with its stored batch statistics folded in; the head comes last."""
    params, statistics = variables["params"], variables.get("batch_stats")
    count = sum(name.startswith("kernel") for name in params)
    if not statistics:
        return [
            *((params[f"kernel{i}"], params[f"bias{i}"]) for i in range(count)),
            (params["head"], params["head_bias"]),
        ]
    layers = []
    for i in range(count):
        norm, stored = params[f"norm{i}"], statistics[f"norm{i}"]
        gain = norm["scale"] / jnp.sqrt(stored["var"] + _EPSILON)
        layers.append((params[f"kernel{i}"] * gain, norm["bias"] - stored["mean"] * gain))
    return [*layers, (params["head"], params["head_bias"])]


def dice_loss(predicted: Array, truth: Array) -> Array:
    """1 − 2 Σfg / (ε + Σf² + Σg²) over the whole batch. The paper's eq. 11, as printed, has no minimum."""
    return 1 - 2 * (predicted * truth).sum() / (1e-3 + (predicted**2).sum() + (truth**2).sum())
