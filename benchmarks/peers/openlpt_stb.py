"""OpenLPT's time-resolved Shake-The-Box, with the best settings of some 45 trials on such recordings."""

import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyopenlpt
from peers.openlpt_rig import configure, images_of

import aipr_jax

_BEND = 2.0  # voxels by which a track may leave a straight line. The limit is compiled in, so the unit sets it
_ORIGIN = 3000.0  # voxels; its predictor works better far from zero
_FIELD_SPACING = 16  # voxels between the nodes of its first guess at the flow
_FIRST_FRAMES, _LATER_GHOSTS, _LATER_LOOPS = 4, 0.42, 3


def track(scenes: Sequence[aipr_jax.Scene]) -> tuple[float, list[np.ndarray]]:
    """The seconds of its work on all frames, and each frame's (n, 3) tracked particles.

    It prints from C++, so this silences the process: give it one of its own.
    """
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    grid, unit, seconds = scenes[0].grid, pyopenlpt.MAX_ERR_LINEARFIT / _BEND, 0.0
    nodes = -(-grid.counts // _FIELD_SPACING) + 1
    settings = [5, _FIRST_FRAMES, 6, 0.5, *nodes, 14, 6, 4, 0.8, 0.8, 1.0, 1, 1]  # in the order of its file
    with tempfile.TemporaryDirectory() as name:
        basic, tracer, spots = configure(Path(name), scenes[0], settings, len(scenes), unit, _ORIGIN)
        tracker = pyopenlpt.STB(basic, "Tracer", tracer)
        tracker._obj_config._otf = spots
        for frame, scene in enumerate(scenes):
            if frame == _FIRST_FRAMES:
                tracker._obj_config._shake_param._thred_ghost = _LATER_GHOSTS
                tracker._obj_config._ipr_param.n_loop_ipr = _LATER_LOOPS
            images, started = images_of(scene), time.perf_counter()
            tracker.process_frame(frame, images)
            seconds += time.perf_counter() - started
    points: list[list[list[float]]] = [[] for _ in scenes]
    for path in (*tracker._long_track_active, *tracker._long_track_inactive, *tracker._exit_track):
        for frame, particle in zip(path._t_list, path._obj3d_list, strict=True):
            points[frame].append([particle._pt_center[axis] for axis in range(3)])
    return seconds, [grid.to_world(np.reshape(own, (-1, 3)) / unit - _ORIGIN) for own in points]
