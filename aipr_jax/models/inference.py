"""Runs a `ParticleNet` over a volume of any size in bounded memory, with the result of one untiled pass."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from aipr_jax.models.convolution import STEP, convolve_plainly, convolve_strip, strip_weights
from aipr_jax.models.particle_net import Variables, folded_layers
from aipr_jax.parallel import from_tiles
from aipr_jax.xla import materialise, on_cpu, wide_jit

Layers = list[tuple[Array, Array]]
Finish = Callable[[Array, Array], Array]  # a tile's (z, y, outputs, x) logits and its inputs, to its (z, y, x) result

TILE = (160, 130, 270)  # z, y, x
MOST_THREADS = 8  # each holds a tile of about 0.5 GB
_LANES = 8  # a matrix product is slow on rows that are no multiple of this
_STRIP_VALUES = 1500  # channels times voxels along x, with which a strip and its products stay in the cache
_ACCELERATOR_TILES = (1, 3, 3)  # times a CPU's sides: about 3 GB, and less is computed twice at the rims


def _inside(first: Array | Sequence[Array], counts: Sequence[int], shape: Sequence[int]) -> Array:
    """(z, y, 1, x) which voxels of a block, from its `first` one on, lie in a volume of that shape."""
    z, y, x = ((at := first[axis] + jnp.arange(n)) == at.clip(0, shape[axis] - 1) for axis, n in enumerate(counts))
    return z[:, None, None, None] & y[:, None, None] & x


def _layers_at_once(layers: Layers, block: Array, first: Array, shape: Sequence[int]) -> Array:
    """(z, y, inputs, x), from voxel `first` on, to logits. Each layer takes one voxel off every face."""
    values = block.mT.astype(jnp.float32)
    for lag, (kernel, bias) in enumerate(layers, 1):
        logits = convolve_plainly(values[None], kernel, "VALID")[0] + bias
        values = jnp.where(_inside(first + lag, logits.shape[:3], shape).mT & (logits > 0), logits, 0)
    return logits.mT


def _layers_in_strips(layers: Layers, block: Array, first: Array, shape: Sequence[int]) -> Array:
    """The same, for a CPU. A strip's results replace its inputs, of which no later strip reads any."""
    sides, channels = block[:, :, 0].shape, max(kernel.shape[-1] for kernel, _ in layers)
    pieces = -(-(sides[2] - 2) * channels // _STRIP_VALUES)
    values = jnp.pad(block, [(0, STEP - 1)] * 2 + [(0, 0), (0, pieces * _LANES)]).astype(jnp.float32)
    for lag, layer in enumerate(layers, 1):
        counts = [side - 2 * lag for side in sides]
        values = _sweep(values, *layer, first + lag, counts, pieces, shape, is_last=lag == len(layers))
    return values[: counts[0], : counts[1], :, : counts[2]]


def _sweep(
    source: Array,
    kernel: Array,
    bias: Array,
    first: Array,
    counts: Sequence[int],
    pieces: int,
    shape: Sequence[int],
    *,
    is_last: bool,
) -> Array:
    """One layer on (z, y, channels, x) values, whose first `counts` results are wanted, in `pieces` along x."""
    (inputs, outputs), weights = kernel.shape[-2:], materialise(strip_weights(kernel))
    length = -(-counts[2] // pieces)
    length += -(length + 2) % _LANES
    # Only the strips that reach into the volume, or into the layer of zeros around it.
    low = jnp.maximum(-1 - first[:2], 0)
    strips = -((low - jnp.minimum(jnp.array(counts[:2]), jnp.array(shape[:2]) + 1 - first[:2])) // STEP)

    def convolve(i: Array, target: Array) -> Array:
        line = lax.div(i, pieces)
        z, y = low[0] + STEP * lax.div(line, strips[1]), low[1] + STEP * lax.rem(line, strips[1])
        at, size = (z, y, 0, length * lax.rem(i, pieces)), (STEP + 2, STEP + 2, inputs, length + 2)
        strip = lax.dynamic_slice(target if inputs == outputs else source, at, size, allow_negative_indices=False)
        result = convolve_strip(strip, weights) + bias[..., None]
        if not is_last:
            real = _inside([first[0] + z, first[1] + y, first[2] + at[3]], (STEP, STEP, length), shape)
            result = jnp.where(real & (result > 0), result, 0)
        return lax.dynamic_update_slice(target, result, at, allow_negative_indices=False)

    target = source if inputs == outputs else jnp.zeros((*source.shape[:2], outputs, source.shape[3]), jnp.float32)
    return lax.fori_loop(0, strips.prod() * pieces, convolve, target)


def block_logits(layers: Layers, block: Array, corner: Array, shape: Sequence[int]) -> Array:
    """(z, y, outputs, x) logits of the tile at `corner` in a volume of that (z, y, x) `shape`.

    The (z, y, inputs, x) `block` is the tile, with one more voxel on every face for each layer.
    """
    cpu, default = (functools.partial(way, shape=shape) for way in (_layers_in_strips, _layers_at_once))
    return lax.platform_dependent(layers, block, corner - len(layers), cpu=cpu, default=default)


def cut_block(volume: Array, corner: Array, sides: Sequence[int], reach: int) -> Array:
    """A tile of a (z, y, channels, x) volume and `reach` voxels around it, zero outside the volume."""
    spare = [(reach, reach + 1)] * 2 + [(0, 0), (reach, reach + 1)]  # one more, as cells may overhang an odd side
    depth, rows, columns = (side + 2 * reach for side in sides)
    at, size = (corner[0], corner[1], 0, corner[2]), (depth, rows, volume.shape[2], columns)
    # XLA pads only the part that is cut.
    return lax.dynamic_slice(jnp.pad(volume, spare), at, size, allow_negative_indices=False)


def tile_sides(shape: Sequence[int], largest: Sequence[int]) -> tuple[int, ...]:
    """Of the fewest equal tiles that cover a (z, y, x) shape, where a CPU's may be as large as `largest`."""
    counts = -(-np.array(shape) // np.multiply(largest, 1 if on_cpu() else _ACCELERATOR_TILES))
    return tuple((-(-np.array(shape) // counts)).tolist())


@wide_jit("sides", "finish")
def _tile(variables: Variables, volume: Array, corner: Array, *, sides: tuple[int, ...], finish: Finish) -> Array:
    layers, shape = folded_layers(variables), (*volume.shape[:2], volume.shape[-1])
    block, tile = (cut_block(volume.reshape(*shape[:2], -1, shape[2]), corner, sides, n) for n in (len(layers), 0))
    return finish(block_logits(layers, block, corner, shape), tile)


def run_network(variables: Variables, volume: Array | np.ndarray, finish: Finish, largest: Sequence[int]) -> Array:
    """The float32 (z, y, x) `finish` of the logits of a (z, y, x) or (z, y, inputs, x) volume.

    A CPU's tiles have up to `largest` voxels along z, y and x. All have real neighbours as far as the network reaches.
    """
    sides = tile_sides(shape := (*volume.shape[:2], volume.shape[-1]), largest)
    one = functools.partial(_tile, *jax.tree.map(jnp.asarray, (variables, volume)), sides=sides, finish=finish)
    return from_tiles(one, shape, sides, jnp.float32, MOST_THREADS)


def _intensity(logits: Array, _inputs: Array) -> Array:
    return jax.nn.sigmoid(logits[:, :, 0])


def predict(variables: Variables, volume: Array | np.ndarray, *, tile: int = TILE[2]) -> Array:
    """What `ParticleNet.apply` gives for one (z, y, x) or (z, y, x, inputs) volume, from tiles up to `tile` wide."""
    largest = [-(-side * tile // TILE[2]) for side in TILE]
    return run_network(variables, volume.mT if volume.ndim == 4 else volume, _intensity, largest)
