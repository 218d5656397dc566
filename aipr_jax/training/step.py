"""One data-parallel optimiser step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from aipr_jax.errors import InputError
from aipr_jax.xla import WIDE_VECTORS

Tree = Any
Loss = Callable[..., tuple[Array, Tree]]  # params, statistics, batch, key, *frozen -> loss, statistics


class TrainState(NamedTuple):
    """All that a checkpoint holds."""

    step: Array
    params: Tree
    statistics: Tree  # changed by the forward pass and not by the optimiser, as batch statistics are
    optimiser: optax.OptState


def data_mesh() -> Mesh:
    """Every device of every process, along one axis that splits the batch."""
    return Mesh(np.array(jax.devices()), ("batch",))  # `jax.make_mesh` refuses the GPUs of several nodes


def _place(tree: Tree, sharding: NamedSharding) -> Tree:
    return jax.tree.map(lambda a: jax.make_array_from_callback(np.shape(a), sharding, np.array(a).__getitem__), tree)


def replicate(tree: Tree, mesh: Mesh) -> Tree:
    """A copy on every device."""
    return _place(tree, NamedSharding(mesh, PartitionSpec()))


def shard_batch(batch: Tree, mesh: Mesh) -> Tree:
    """Splits the leading axis of a whole batch, which every process holds alike, over the devices."""
    size = len(jax.tree.leaves(batch)[0])
    if size % mesh.size:
        raise InputError(
            f"a batch of {size} does not divide among {mesh.size} devices: choose a multiple of {mesh.size}"
        )
    sharding = NamedSharding(mesh, PartitionSpec("batch"))
    # Within one process, a batch that was made on a device need not pass through the host.
    return jax.device_put(batch, sharding) if sharding.is_fully_addressable else _place(batch, sharding)


def make_step(
    loss: Loss, optimiser: optax.GradientTransformation, mesh: Mesh, seed: int
) -> Callable[[TrainState, Tree, Tree, float], tuple[TrainState, Array]]:
    """The jitted step. Its random key follows from the step count, so that a resumed run repeats an unbroken one."""

    def step(state: TrainState, batch: Tree, frozen: Tree, slowing: float) -> tuple[TrainState, Array]:
        key = jax.random.fold_in(jax.random.key(seed), state.step)
        (value, statistics), gradient = jax.value_and_grad(loss, has_aux=True)(
            state.params, state.statistics, batch, key, *frozen
        )
        updates, optimiser_state = optimiser.update(gradient, state.optimiser, state.params)
        params = optax.apply_updates(state.params, optax.tree.scale(slowing, updates))
        return TrainState(state.step + 1, params, statistics, optimiser_state), value

    everywhere = NamedSharding(mesh, PartitionSpec())
    return jax.jit(step, donate_argnums=0, out_shardings=everywhere, compiler_options=WIDE_VECTORS)
