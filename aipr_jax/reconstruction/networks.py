"""The networks as reconstruction methods."""

import logging
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from aipr_jax.learned.aipr import aipr
from aipr_jax.learned.aipr_loop import aipr_loop
from aipr_jax.learned.model import load_model
from aipr_jax.reconstruction.settings import Settings
from aipr_jax.reconstruction.survey import Survey
from aipr_jax.tomo.projector import Projector

log = logging.getLogger(__name__)

_CONDITIONS = {"cameras": "cameras", "ppp": "particles per pixel", "sigma": "voxels of spot sigma"}
_CROWDED = 0.15  # particles per pixel, as surveyed; below it, repeating the last stage was not seen to gain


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
    repeats = model.training.get("repeats")  # a model that does not say runs each of its stages once
    if repeats and here["ppp"] < _CROWDED:
        repeats = 0
    return lambda images, projector: aipr_loop(images / peak, projector, model.stages, repeats=repeats)
