"""The learned methods, as pure functions of cleaned images."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from aipr_jax.models.inference import predict
from aipr_jax.models.particle_net import Variables
from aipr_jax.piv.loop import aipr_loop
from aipr_jax.piv.model import load_model
from aipr_jax.piv.settings import Settings
from aipr_jax.piv.survey import Survey
from aipr_jax.tomo.mart import mlos
from aipr_jax.tomo.projector import Projector

log = logging.getLogger(__name__)

_CONDITIONS = {"cameras": "cameras", "ppp": "particles per pixel", "sigma": "voxels of spot sigma"}


@jax.jit
def aipr(images: Array, projector: Projector, stages: Sequence[Variables]) -> Array:
    """AI-PR, the network applied to MLOS: a (z, y, x) volume from `clean_images` and a `Model`'s stages."""
    start = mlos(images, projector, geometric_mean=True).astype(jnp.float16)  # only to save memory
    return jnp.where(start > 0, predict(stages[0], start), 0)


def solver(settings: Settings, survey: Survey, pixels_per_voxel: float) -> tuple[Callable[..., Array], Any]:
    """The settings' method and its weights, with a warning if the rig is unlike those that they were trained on."""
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
        return aipr, model.stages
    peak = jnp.asarray(spots.peak, jnp.float32)[:, None, None]
    return lambda images, projector, weights: aipr_loop(images / weights[0], projector, weights[1]), (
        peak,
        model.stages,
    )
