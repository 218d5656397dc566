"""Runs a `ParticleNet` over a volume of any size in bounded memory, with the result of one untiled pass."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from aipr_jax.models.convolution import STEP, convolve_planes
from aipr_jax.models.particle_net import Variables, folded_layers

Layers = list[tuple[Array, Array]]


def stream_planes(layers: Layers, volume: Array) -> Array:
    """(z, y, x, inputs) to logits. Planes pass through all layers a few at a time, so depth needs no overlap."""
    depth, *plane, _ = volume.shape
    delay = len(layers)  # each layer's output lags its input by one plane
    padded = jnp.pad(volume, ((0, delay + -(depth + delay) % STEP), (0, 0), (0, 0), (0, 0)))
    groups = padded.reshape(-1, STEP, 1, *volume.shape[1:])

    def advance(held: list[list[Array]], group: tuple[Array, Array]) -> tuple[list[list[Array]], Array]:
        first, planes = group[0], list(group[1])
        keep = []
        for lag, ((kernel, bias), earlier) in enumerate(zip(layers, held, strict=True), 1):
            keep.append(planes[-2:])
            planes = [result + bias for result in convolve_planes(earlier + planes, kernel)]
            if lag < delay:
                inside = [(first + i >= lag) & (first + i < depth + lag) for i in range(STEP)]
                planes = [jnp.where(real & (p > 0), p, 0) for p, real in zip(planes, inside, strict=True)]
        return keep, jnp.concatenate(planes)

    empty = [[jnp.zeros((1, *plane, kernel.shape[3]), jnp.float32)] * 2 for kernel, _ in layers]
    _, results = lax.scan(advance, empty, (STEP * jnp.arange(len(groups)), groups))
    return results.reshape(-1, *results.shape[2:])[delay : delay + depth]


def _windows(length: int, tile: int, reach: int) -> tuple[int, list[tuple[int, int, int]]]:
    """A common window length, and each window's start with the range that it is trusted on."""
    count = max(1, -(-(length - 2 * reach) // tile))
    window = -(-(length + 2 * reach * (count - 1)) // count)
    starts = np.rint(np.linspace(0, length - window, count)).astype(int).tolist()
    cuts = [0, *(start + reach for start in starts[1:]), length]
    return window, list(zip(starts, cuts, cuts[1:], strict=False))


@jax.jit(static_argnames="tile")
def predict(variables: Variables, volume: Array, *, tile: int = 200) -> Array:
    """The sigmoid of `predict_logits`: what `ParticleNet.apply` gives."""
    return jax.nn.sigmoid(predict_logits(variables, volume, tile=tile)[..., 0])


@jax.jit(static_argnames="tile")
def predict_logits(variables: Variables, volume: Array, *, tile: int = 200) -> Array:
    """The network's (z, y, x, outputs) logits for a (z, y, x) or (z, y, x, inputs) volume.

    It works on columns of about `tile`² voxels, each with real neighbours as wide as the network reaches.
    """
    layers = folded_layers(variables)
    volume = volume.reshape(*volume.shape[:3], -1)
    (depth, rows, columns, inputs), outputs = volume.shape, layers[-1][0].shape[-1]
    (height, by_row), (width, by_column) = (_windows(side, tile, len(layers)) for side in (rows, columns))

    def fill(result: Array, window: Array) -> tuple[Array, None]:
        (top, first_row, last_row), (left, first_column, last_column) = window
        column = lax.dynamic_slice(volume, (0, top, left, 0), (depth, height, width, inputs))
        y, x = top + jnp.arange(height)[:, None], left + jnp.arange(width)
        trusted = (y >= first_row) & (y < last_row) & (x >= first_column) & (x < last_column)
        before = lax.dynamic_slice(result, (0, top, left, 0), (depth, height, width, outputs))
        after = jnp.where(trusted[..., None], stream_planes(layers, column.astype(jnp.float32)), before)
        return lax.dynamic_update_slice(result, after, (0, top, left, 0)), None

    windows = jnp.array(list(itertools.product(by_row, by_column)))
    return lax.scan(fill, jnp.zeros((depth, rows, columns, outputs), jnp.float32), windows)[0]
