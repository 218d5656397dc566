"""The particle fit as a reconstruction method: it returns a measurement, or says why it cannot."""

import time
from collections.abc import Sequence

import numpy as np
from jax import Array

from aipr_jax.errors import ReconstructionError
from aipr_jax.fit.evidence import Verdict
from aipr_jax.fit.rig import make_fit_rig
from aipr_jax.fit.solver import fit_frame
from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.particles import render_volume
from aipr_jax.piv.methods import FrameMethod, Reconstruction
from aipr_jax.piv.settings import Settings
from aipr_jax.piv.survey import Survey

_SUSPECT_OFFSET = 0.4  # pixels between cameras, from which a failure is put down to them
_EASY_LOAD = 0.04  # seeding that cameras in agreement always resolve


def fit_method(cameras: Sequence[Camera], grid: Grid, survey: Survey, settings: Settings) -> FrameMethod:
    lit = grid.widened(survey.margins(1.0))
    rig = make_fit_rig(cameras, lit, survey.valid, survey.on_volume, survey.levels, survey.spots)

    def reconstruct(images: np.ndarray, above: Array, started: float) -> Reconstruction:
        result = fit_frame(images, above, rig)
        if not result.verdict.resolved:
            raise ReconstructionError(_explain(result.verdict, survey))
        sigma = np.exp(result.optics.sigma[..., 0])
        in_voxels = max(float(sigma.mean()) * rig.space.voxel_size / grid.voxel_size, 0.5)
        touching = grid.widened(np.full((3, 2), np.ceil(4 * in_voxels))).contains(result.particles.positions)
        volume = render_volume(result.particles[touching], grid, in_voxels) if settings.volume else None
        report = {
            "ppp": round(result.verdict.ppp, 5),
            "rounds": result.rounds,
            "unexplained": round(result.verdict.unexplained, 4),
            "independence": round(result.verdict.independence, 4),
            "spot_sigma_pixels": sigma.T.astype(float).round(3).tolist(),
        }
        particles = result.particles[grid.contains(result.particles.positions)]
        seconds = time.perf_counter() - started
        return Reconstruction(particles, volume, seconds, lambda: (result.images, result.residual), report)

    return reconstruct


def _explain(verdict: Verdict, survey: Survey) -> str:
    offset = max((abs(pair.offset) for pair in survey.agreement if pair.offset is not None), default=0)
    symptom = (
        f"the fit cannot tell particles from ghosts (independence {verdict.independence:.2f}, where real particles "
        f"give 1; {verdict.unexplained:.0%} of the light unexplained)"
        if verdict.matched
        else f"particles that all cameras agree on leave {verdict.unexplained:.0%} of the light unexplained"
    )
    if not verdict.matched or offset > _SUSPECT_OFFSET or verdict.load < _EASY_LOAD:
        apart = f" They see the same particles up to {offset:.1f} pixels apart." if offset > _SUSPECT_OFFSET else ""
        return (
            f"the cameras disagree: {symptom}.{apart} Correct them with `aipr selfcal`; check too that the "
            "images are of one instant, and that the volume holds the particles"
        )
    return (
        f"the seeding is too dense to resolve: at about {verdict.ppp:.2f} particles per pixel, "
        f"{symptom}. Seed less, thin the light sheet or add cameras; --method aipr-loop and sf-mart give a volume "
        "that holds ghosts but may still correlate"
    )
