"""Runs a `ParticleNet` over a volume of any size in bounded memory, with the result of one untiled pass."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from aipr_jax.models.convolution import STEP, convolve_strip, rod_weights
from aipr_jax.models.particle_net import Variables, folded_layers
from aipr_jax.parallel import from_tiles
from aipr_jax.xla import materialise, wide_jit

Layers = list[tuple[Array, Array]]
Finish = Callable[[Array, Array], Array]  # a tile's (z, y, outputs, x) logits and its inputs, to its result

TILE = (160, 80, 160)  # z, y, x
_MOST_THREADS = 8  # each holds a tile of about 0.3 GB


def _inside(first: Array | Sequence[Array], counts: Sequence[int], shape: Sequence[int]) -> Array:
    """(z, y, 1, x) which voxels of a block, from its `first` one on, lie in a volume of that shape."""
    z, y, x = ((at := first[axis] + jnp.arange(n)) == at.clip(0, shape[axis] - 1) for axis, n in enumerate(counts))
    return z[:, None, None, None] & y[:, None, None] & x


def _layers_at_once(layers: Layers, block: Array, first: Array, shape: Sequence[int]) -> Array:
    """(z, y, inputs, x), from voxel `first` on, to logits. Each layer takes one voxel off every face."""
    for lag, (kernel, bias) in enumerate(layers, 1):
        numbers = ("NDHCW", "DHWIO", "NDHCW")
        x = lax.conv_general_dilated(block[None], kernel, (1, 1, 1), "VALID", None, None, numbers, precision="highest")
        logits = x[0] + bias[..., None]
        block = jnp.where(_inside(first + lag, logits[:, :, 0].shape, shape) & (logits > 0), logits, 0)
    return logits


def _layers_in_rods(layers: Layers, block: Array, first: Array, shape: Sequence[int]) -> Array:
    """The same, for a CPU. A strip's results replace its inputs, of which no later strip reads any."""
    sides = block[:, :, 0].shape
    values = jnp.pad(block, [(0, STEP - 1)] * 2 + [(0, 0)] * 2)
    for lag, layer in enumerate(layers, 1):
        values = _sweep(values, *layer, first + lag, [side - 2 * lag for side in sides], shape, lag == len(layers))
    depth, rows, columns = (side - 2 * len(layers) for side in sides)
    return values[:depth, :rows, :, :columns]


def _sweep(
    source: Array, kernel: Array, bias: Array, first: Array, counts: Sequence[int], shape: Sequence[int], is_last: bool
) -> Array:
    """One layer on (z, y, channels, x) values, whose first `counts` results are wanted."""
    (inputs, outputs), weights = kernel.shape[-2:], materialise(rod_weights(kernel))
    # Only the strips that reach into the volume, or into the layer of zeros around it.
    low = jnp.maximum(-1 - first[:2], 0)
    strips = -((low - jnp.minimum(jnp.array(counts[:2]), jnp.array(shape[:2]) + 1 - first[:2])) // STEP)

    def convolve(i: Array, target: Array) -> Array:
        at = (low[0] + STEP * (i // strips[1]), low[1] + STEP * (i % strips[1]), 0, 0)
        size = (STEP + 2, STEP + 2, inputs, counts[2] + 2)
        strip = lax.dynamic_slice(target if inputs == outputs else source, at, size, allow_negative_indices=False)
        result = convolve_strip(strip, weights) + bias[..., None]
        if not is_last:
            real = _inside([first[0] + at[0], first[1] + at[1], first[2]], (STEP, STEP, counts[2]), shape)
            result = jnp.where(real & (result > 0), result, 0)
        return lax.dynamic_update_slice(target, result, at, allow_negative_indices=False)

    target = source if inputs == outputs else jnp.zeros((*source.shape[:2], outputs, counts[2]), jnp.float32)
    return lax.fori_loop(0, strips.prod(), convolve, target)


@wide_jit("sides", "finish")
def _tile(variables: Variables, volume: Array, corner: Array, *, sides: tuple[int, ...], finish: Finish) -> Array:
    layers, shape, (depth, rows, columns) = folded_layers(variables), (*volume.shape[:2], volume.shape[-1]), sides
    volume, (z, y, x) = volume.reshape(*shape[:2], -1, shape[2]), (corner[0], corner[1], corner[-1])

    def cut(reach: int) -> Array:
        padded = jnp.pad(volume, [(reach, reach)] * 2 + [(0, 0), (reach, reach)])  # XLA makes only the part that is cut
        size = (depth + 2 * reach, rows + 2 * reach, volume.shape[2], columns + 2 * reach)
        return lax.dynamic_slice(padded, (z, y, 0, x), size, allow_negative_indices=False).astype(jnp.float32)

    on_cpu, elsewhere = (functools.partial(way, shape=shape) for way in (_layers_in_rods, _layers_at_once))
    first = jnp.stack([z, y, x]) - len(layers)
    return finish(lax.platform_dependent(layers, cut(len(layers)), first, cpu=on_cpu, default=elsewhere), cut(0))


def run_network(variables: Variables, volume: Array | np.ndarray, finish: Finish, largest: Sequence[int]) -> Array:
    """The `finish` of the logits of a (z, y, x) or (z, y, inputs, x) volume.

    Tiles have up to `largest` voxels along z, y and x, and real neighbours as wide as the network reaches.
    """
    shape = (*volume.shape[:2], volume.shape[-1])
    sides = tuple(-(-side // -(-side // most)) for side, most in zip(shape, largest, strict=True))
    one = functools.partial(_tile, *jax.tree.map(jnp.asarray, (variables, volume)), sides=sides, finish=finish)
    part = jax.eval_shape(finish, *[jax.ShapeDtypeStruct((1, 1, n, 1), jnp.float32) for n in _channels(variables)])
    whole, tile = ((*own[:2], *part.shape[2:-1], own[2]) for own in (shape, sides))
    return from_tiles(one, whole, tile, part.dtype, _MOST_THREADS)


def _channels(variables: Variables) -> tuple[int, int]:
    return variables["params"]["head"].shape[-1], variables["params"]["kernel0"].shape[-2]


def _intensity(logits: Array, _inputs: Array) -> Array:
    return jax.nn.sigmoid(logits[:, :, 0])


def predict(variables: Variables, volume: Array | np.ndarray, *, tile: int = TILE[2]) -> Array:
    """What `ParticleNet.apply` gives for one (z, y, x) or (z, y, x, inputs) volume, from tiles up to `tile` wide."""
    largest = [-(-side * tile // TILE[2]) for side in TILE]
    return run_network(variables, volume.mT if volume.ndim == 4 else volume, _intensity, largest)
