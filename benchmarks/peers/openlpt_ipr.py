"""OpenLPT's iterative particle reconstruction of one frame, given the exact cameras and spot width.

OpenLPT is built for time-resolved tracking, in which this step only starts the tracks.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyopenlpt
from peers.openlpt_rig import RADIUS, THRESHOLD, configure, images_of

import aipr_jax

# Its tracer settings in the order of its file, the best of some forty trials on such scenes.
_SETTINGS = [10, 4, 30, 0.25, 51, 51, 51, 25, 6, 4, 0.8, 0.8, 1.0, 1, 2]


def prepare(scene: aipr_jax.Scene) -> Callable[[], np.ndarray]:
    """A function that gives the scene's (n, 3) particles. OpenLPT works in voxels."""
    tracer, images = pyopenlpt.TracerConfig(), images_of(scene)
    with tempfile.TemporaryDirectory() as name:
        basic, settings, spots = configure(Path(name), scene, _SETTINGS)
        tracer.readCommonConfig(settings, basic)
    tracer._otf, tracer._min_obj_int, tracer._radius_obj = spots, THRESHOLD, RADIUS

    def reconstruct() -> np.ndarray:
        found = pyopenlpt.IPR(basic._cam_list).runIPR(tracer, images)
        return scene.grid.to_world([[particle._pt_center[axis] for axis in range(3)] for particle in found])

    return reconstruct
