"""AI-PR (Gao and others 2021), as a pure function of cleaned images."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from aipr_jax.learned.aipr_loop import first_estimate
from aipr_jax.learned.own_network import OwnNetwork, run_in_tiles
from aipr_jax.models.inference import TILE, run_network
from aipr_jax.models.particle_net import Variables
from aipr_jax.tomo.projector import Projector


def _where_lit(logits: Array, start: Array) -> Array:
    return jnp.where(start > 0, jax.nn.sigmoid(logits), 0)[:, :, 0]


def aipr(images: Array, projector: Projector, stages: Sequence[Variables | OwnNetwork]) -> Array:
    """AI-PR, the network applied to MLOS: a (z, y, x) volume from `clean_images` and a `Model`'s stages."""
    network, start = stages[0], first_estimate(images, projector)
    if isinstance(network, OwnNetwork):
        return jnp.where(start > 0, run_in_tiles(network, start), 0)
    return run_network(network, start, _where_lit, TILE)
