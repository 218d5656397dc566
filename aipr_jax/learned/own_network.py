"""A user's Flax module in the place of AI-PR's network: how it is called, and how it runs in tiles.

The module takes (batch, z, y, x, 1) MLOS volumes of any size, and gives (batch, z, y, x) or (batch, z, y, x, 1)
intensities. If its `__call__` has a `train` argument, that is set. It may keep `batch_stats` and use `dropout`.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax import Array, lax

from aipr_jax.errors import InputError
from aipr_jax.models.particle_net import Variables
from aipr_jax.parallel import from_tiles
from aipr_jax.xla import wide_jit

_STRIDES = (1, 2, 4, 8, 16, 32)  # voxels: by how much a U-Net of up to five levels shrinks its input
_FURTHEST_REACH = 256  # voxels; a tile's margins would be far larger than the tile
_TILE = (64, 128, 128)  # z, y, x: with its margins, about 0.1 GB for each layer of 16 channels
_MOST_THREADS = 4  # each holds a tile


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OwnNetwork:
    """The one stage of a `Model` that was trained with a user's module."""

    variables: Variables
    # From variables and (batch, z, y, x, 1) inputs to intensities; None if only the weights were loaded.
    apply: Callable[[Variables, Array], Array] | None = field(default=None, metadata={"static": True})
    reach: tuple[int, ...] = field(default=(0, 0, 0), metadata={"static": True})  # voxels along z, y, x
    stride: int = field(default=1, metadata={"static": True})  # its inputs' sides are multiples of this


def _mode(network: nn.Module, is_training: bool) -> dict[str, Any]:
    return {"train": is_training} if "train" in inspect.signature(network.__call__).parameters else {}


def call_network(network: nn.Module, variables: Variables, inputs: Array, key: Array | None) -> tuple[Array, Any]:
    """(batch, z, y, x) intensities, and the new `batch_stats`. It is a training step if a random `key` is given."""
    is_training = key is not None
    mode = _mode(network, is_training)
    keys = None if key is None else {"dropout": key}
    outputs, changed = network.apply(variables, inputs, **mode, rngs=keys, mutable=["batch_stats"] * is_training)
    if jnp.shape(outputs) not in (inputs.shape, inputs.shape[:-1]):
        raise InputError(f"the network must give one value a voxel, but gives {jnp.shape(outputs)} for {inputs.shape}")
    return jnp.reshape(outputs, inputs.shape[:-1]), changed.get("batch_stats", {})


def initial_variables(network: nn.Module, seed: int) -> Variables:
    """Its random `params`, and its `batch_stats`, which may be empty."""
    blank = np.zeros((1, *[_STRIDES[-1]] * 3, 1), np.float32)
    variables = jax.jit(functools.partial(network.init, **_mode(network, False)))(jax.random.key(seed), blank)
    if others := set(variables) - {"params", "batch_stats"}:
        raise InputError(f"the network may keep only params and batch_stats, not {', '.join(sorted(others))}")
    return {"batch_stats": {}, **variables}


def describe_network(network: nn.Module) -> dict[str, Any]:
    """JSON values by which weights and checkpoints know their module again: its name and its weights' shapes."""
    shapes = flatten_dict(jax.eval_shape(lambda: initial_variables(network, 0)), sep="/")
    return {"name": type(network).__name__, "shapes": {name: list(leaf.shape) for name, leaf in shapes.items()}}


def with_network(network: nn.Module, variables: Variables) -> OwnNetwork:
    """Measures what tiling must know of a module, and refuses one that cannot be tiled."""

    def apply(variables: Variables, inputs: Array) -> Array:
        return call_network(network, variables, inputs, None)[0]

    stride = _stride(functools.partial(apply, variables))
    return OwnNetwork(variables, apply, tuple(_reach(apply, variables, axis, stride) for axis in range(3)), stride)


def _stride(apply: Callable[[Array], Array]) -> int:
    """The least step between the sizes that a module accepts."""

    def attempt(side: int) -> None:
        jax.eval_shape(apply, jax.ShapeDtypeStruct((1, side, side, side, 1), jnp.float32))

    attempt(2 * _STRIDES[-1])  # what fails here is not a matter of size
    for stride in _STRIDES[:-1]:
        with contextlib.suppress(TypeError, ValueError):  # JAX's errors for shapes that do not match
            attempt(2 * _STRIDES[-1] + stride)
            return stride
    return _STRIDES[-1]


def _reach(apply: Callable[[Variables, Array], Array], variables: Variables, axis: int, stride: int) -> int:
    """How far along an axis an input can change the output, in whole strides: NaN spreads whatever the weights."""
    probe = np.ones((2 * _FURTHEST_REACH + stride, *[max(stride, 4)] * 2), np.float32)
    probe[_FURTHEST_REACH:-_FURTHEST_REACH] = np.nan
    spoilt = np.isnan(jax.jit(apply)(variables, np.moveaxis(probe, 0, axis)[None, ..., None])[0])
    at = np.flatnonzero(np.moveaxis(spoilt, axis, 0).any((1, 2)))
    if not len(at) or at[0] == 0 or at[-1] == len(probe) - 1:
        raise InputError(
            f"the network cannot run in tiles: each output must depend on the voxels within {_FURTHEST_REACH} of it "
            "alone. GroupNorm, InstanceNorm and global pooling look at the whole volume; BatchNorm does not"
        )
    return int(-(-max(_FURTHEST_REACH - at[0], at[-1] + 1 - _FURTHEST_REACH - stride) // stride) * stride)


@wide_jit("sides")
def _tile(network: OwnNetwork, volume: Array, corner: Array, *, sides: tuple[int, ...]) -> Array:
    """At the volume's faces the window moves inwards, so that the module pads there just as it would untiled."""
    assert network.apply is not None
    window = np.minimum(np.add(sides, 2 * np.array(network.reach)), volume.shape)
    start = jnp.clip(corner - np.array(network.reach), 0, volume.shape - window)
    inputs = lax.dynamic_slice(volume, list(start), window.tolist()).astype(jnp.float32)
    outputs = network.apply(network.variables, inputs[None, ..., None])[0]
    return lax.dynamic_slice(outputs.astype(jnp.float32), list(corner - start), sides)


def run_in_tiles(network: OwnNetwork, volume: Array | np.ndarray, largest: Sequence[int] = _TILE) -> Array:
    """The module's result on a whole (z, y, x) volume, which is filled up with dark voxels to whole strides."""
    if network.apply is None:
        raise InputError(
            "this model was trained with a network of your own, which only your Python code can supply: "
            "pass model=load_model(path, network=YourModule())"
        )
    padded = jnp.pad(volume, [(0, -side % network.stride) for side in volume.shape])
    strides, tiles = np.array(padded.shape) // network.stride, -(-np.array(padded.shape) // largest)
    sides = tuple((-(-strides // tiles) * network.stride).tolist())
    one = functools.partial(_tile, jax.tree.map(jnp.asarray, network), padded, sides=sides)
    return from_tiles(one, padded.shape, sides, jnp.float32, _MOST_THREADS)[tuple(map(slice, volume.shape))]
