"""Our synthetic rig in OpenLPT's files, with the exact cameras and spot width."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyopenlpt
import tifffile
from peers.pinholes import projection_matrix
from scipy.linalg import rq
from scipy.spatial.transform import Rotation

import aipr_jax

_GAIN, _SIGMA, _PEAK = 200 / 800, 0.75, 160  # to 8-bit counts; pixels; counts
THRESHOLD, RADIUS = 60, 1.5  # of a spot, in those counts and in pixels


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


def configure(
    folder: Path, scene: aipr_jax.Scene, settings: Sequence[object], frames: int = 1, unit: float = 1, origin: float = 0
) -> tuple["pyopenlpt.BasicSetting", str, "pyopenlpt.OTF"]:
    """Its basic settings, the file of its tracer `settings`, and its spots. It works in (voxels + origin) × unit."""
    count, box = len(scene.cameras), (scene.grid.voxel_bounds + origin) * unit
    to_voxels = np.vstack([np.c_[np.eye(3) / unit, np.full(3, -origin)], [0, 0, 0, 1]])
    matrices = (projection_matrix(camera, scene.grid) @ to_voxels for camera in scene.cameras)
    cameras = [
        [_write(folder / f"{j}.txt", _camera_lines(matrix, scene.images.shape[1:])), 4095]
        for j, matrix in enumerate(matrices)
    ]
    lists = []  # it reads these only to guess at the spots, which it is then told
    for j, counts in enumerate(scene.images):
        tifffile.imwrite(path := folder / f"{j}.tif", counts.astype(np.uint16))
        lists.append(_write(folder / f"images{j}.txt", [path] * frames))
    basic, tracer = pyopenlpt.BasicSetting(), _write(folder / "tracer.txt", [*settings, THRESHOLD, RADIUS])
    lines = [(0, frames - 1), 1, 0, count, *cameras, *lists, box, unit, folder, "Tracer", tracer, (0, -1)]
    basic.readConfig(_write(folder / "basic.txt", lines))
    spots = np.repeat([_PEAK, 0.5 / _SIGMA**2, 0.5 / _SIGMA**2, 0], count * 8).reshape(-1, 8)
    return basic, tracer, pyopenlpt.OTF(_write(folder / "otf.txt", [(count, 2, 2, 2, 8), box, *spots]))


def images_of(scene: aipr_jax.Scene) -> list["pyopenlpt.Image"]:
    images = [pyopenlpt.Image(*counts.shape, 0.0) for counts in scene.images]
    return [image.from_numpy(_GAIN * counts) or image for image, counts in zip(images, scene.images, strict=True)]
