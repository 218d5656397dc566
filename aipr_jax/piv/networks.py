"""The learned methods, as pure functions of cleaned images."""

import logging
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from aipr_jax.models.inference import predict
from aipr_jax.models.particle_net import Variables
from aipr_jax.piv.model import load_model
from aipr_jax.piv.settings import Settings
from aipr_jax.piv.survey import Survey
from aipr_jax.tomo.mart import mlos
from aipr_jax.tomo.projector import Projector

log = logging.getLogger(__name__)


@jax.jit
def aipr(images: Array, projector: Projector, stages: Sequence[Variables]) -> Array:
    """AI-PR: the network applied to MLOS. `images` are from `clean_images`, `stages` from a `Model`; gives (z, y, x)."""
    start = mlos(images, projector, geometric_mean=True)
    return jnp.where(start > 0, predict(stages[0], start), 0)


def solver(settings: Settings, survey: Survey) -> tuple[Callable[..., Array], Sequence[Variables]]:
    """The settings' method and its weights, with a warning if the rig is unlike those that they were trained on."""
    model = load_model(settings.method, settings.model)
    for name, value in {"cameras": len(survey.valid)}.items():
        lowest, highest = model.trained_for[name]
        if not 0.8 * lowest <= value <= 1.2 * highest:
            log.warning(
                "the model was trained for %s of %.3g to %.3g, and here it is %.3g", name, lowest, highest, value
            )
    return aipr, model.stages
