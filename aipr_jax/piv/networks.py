"""The learned methods, as pure functions of cleaned images."""

import logging
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from aipr_jax.models.inference import TILE, run_network
from aipr_jax.models.particle_net import Variables
from aipr_jax.piv.loop import aipr_loop, first_estimate
from aipr_jax.piv.model import load_model
from aipr_jax.piv.settings import Settings
from aipr_jax.piv.survey import Survey
from aipr_jax.tomo.projector import Projector

log = logging.getLogger(__name__)

_CONDITIONS = {"cameras": "cameras", "ppp": "particles per pixel", "sigma": "voxels of spot sigma"}


def _where_lit(logits: Array, start: Array) -> Array:
    return jnp.where(start > 0, jax.nn.sigmoid(logits), 0)[:, :, 0]


def aipr(images: Array, projector: Projector, stages: Sequence[Variables]) -> Array:
    """AI-PR, the network applied to MLOS: a (z, y, x) volume from `clean_images` and a `Model`'s stages."""
    return run_network(stages[0], first_estimate(images, projector), _where_lit, TILE)


def solver(settings: Settings, survey: Survey, pixels_per_voxel: float) -> Callable[[Array, Projector], Array]:
    """The settings' method with its weights, and a warning if the rig is unlike those that they were trained on."""
    model = load_model(settings.method, settings.model)
    spots = survey.spots
    here = {"cameras": len(survey.valid), "ppp": spots.ppp.mean(), "sigma": spots.sigma.mean() / pixels_per_voxel}
    for name, meaning in _CONDITIONS.items():
        lowest, highest = model.trained_for[name]
        room = 1.0 if name == "cameras" else 1.25
        if not lowest / room <= here[name] <= highest * room:
            log.warning("the model was trained for %.3g to %.3g %s, and this rig has %.3g: `aipr train --experiment` "
                        "makes one that suits it", lowest, highest, meaning, here[name])  # fmt: skip
    if settings.method == "aipr":
        return lambda images, projector: aipr(images, projector, model.stages)
    peak = jnp.asarray(spots.peak, jnp.float32)[:, None, None]
    return lambda images, projector: aipr_loop(images / peak, projector, model.stages)
