"""OpenLPT's iterative particle reconstruction of one frame, given the exact cameras and spot width.

OpenLPT is built for time-resolved tracking, in which this step only starts the tracks.
"""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pyopenlpt
from peers.pinholes import projection_matrix
from scipy.linalg import rq
from scipy.spatial.transform import Rotation

import aipr_jax

_GAIN, _SIGMA = 200 / 800, 0.75  # to 8-bit counts; pixels
_THRESHOLD, _RADIUS, _PEAK = 60, 1.5, 160
# Its tracer settings in the order of its file, the best of some forty trials on such scenes.
_SETTINGS = [10, 4, 30, 0.25, 51, 51, 51, 25, 6, 4, 0.8, 0.8, 1.0, 1, 2, _THRESHOLD, _RADIUS]


def _write(path: Path, lines: Iterable[object]) -> str:
    path.write_text("".join(",".join(map(str, np.ravel(line))) + "\n" for line in lines), encoding="utf-8")  # type: ignore[call-overload]
    return str(path)


def _camera_lines(matrix: np.ndarray, image_shape: tuple[int, ...]) -> list[object]:
    lens, turn = rq(matrix[:, :3])
    signs = np.sign(np.diag(lens))
    lens, turn = lens * signs, signs[:, None] * turn
    shift = np.linalg.solve(lens, matrix[:, 3])
    pose = [Rotation.from_matrix(turn).as_rotvec(), *turn, *turn.T, shift, -turn.T @ shift]
    return ["PINHOLE", "None", "None", image_shape, *(lens / lens[2, 2]).round(6), np.zeros(5), *pose]


def prepare(scene: aipr_jax.Scene) -> Callable[[], np.ndarray]:
    """A function that gives the scene's (n, 3) particles. OpenLPT works in voxels."""
    count, box = len(scene.cameras), scene.grid.voxel_bounds
    basic, tracer = pyopenlpt.BasicSetting(), pyopenlpt.TracerConfig()
    with tempfile.TemporaryDirectory() as name:
        folder, settings = Path(name), _write(Path(name, "tracer.txt"), _SETTINGS)
        cameras = [
            [_write(folder / f"{j}.txt", _camera_lines(projection_matrix(camera, scene.grid), image.shape)), 4095]
            for j, (camera, image) in enumerate(zip(scene.cameras, scene.images, strict=True))
        ]
        lines = [(0, 0), 1, 0, count, *cameras, *["no images"] * count, box, 1, name, "Tracer", settings, (0, -1)]
        basic.readConfig(_write(folder / "basic.txt", lines))
        tracer.readCommonConfig(settings, basic)
        spots = np.repeat([_PEAK, 0.5 / _SIGMA**2, 0.5 / _SIGMA**2, 0], count * 8).reshape(-1, 8)
        tracer._otf = pyopenlpt.OTF(_write(folder / "otf.txt", [(count, 2, 2, 2, 8), box, *spots]))
    tracer._min_obj_int, tracer._radius_obj = _THRESHOLD, _RADIUS
    images = [pyopenlpt.Image(*counts.shape, 0.0) for counts in scene.images]
    images = [image.from_numpy(_GAIN * counts) or image for image, counts in zip(images, scene.images, strict=True)]

    def reconstruct() -> np.ndarray:
        found = pyopenlpt.IPR(basic._cam_list).runIPR(tracer, images)
        return scene.grid.to_world([[particle._pt_center[axis] for axis in range(3)] for particle in found])

    return reconstruct
