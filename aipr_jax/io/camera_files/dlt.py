"""Direct linear transforms, as easyWand and DLTdv save them: eleven rows, and a column for each camera."""

import logging
import re
from pathlib import Path
from typing import Literal

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.io.camera_files.parts import CameraFile, chosen_camera, numbers
from aipr_jax.io.columns import number_rows

log = logging.getLogger(__name__)

Origin = Literal["top-left", "bottom-left"]  # the corner whose pixel is (1, 1), as MATLAB counts


def matrices_in(text: str) -> dict[int, np.ndarray]:
    """Each camera's 3×4 matrix by its number; none if the text is something else, such as a list of eleven markers."""
    rows = number_rows(text) if len(text) < 20_000 and not re.search(r"(?i)\b(row|z)\b", text) else []
    if len(rows) == 12 and set(rows[-1]) == {1}:
        rows.pop()
    if len(rows) != 11 or len({len(row) for row in rows}) != 1:
        return {}
    matrices = np.c_[numbers(np.ravel(rows)).reshape(11, -1).T, np.ones(len(rows[0]))].reshape(-1, 3, 4)
    # The denominator's terms are those of the pixels over a focal length.
    small = 20 * np.linalg.norm(matrices[:, 2, :3], axis=1) < np.linalg.norm(matrices[:, :2, :3], axis=2).min(1)
    return dict(enumerate(matrices, 1)) if small.all() else {}


def read(
    path: Path,
    matrices: dict[int, np.ndarray],
    number: int | None,
    origin: Origin | None,
    image_shape: tuple[int, ...] | None,
) -> CameraFile:
    """Without an `origin`, it is the one that makes the world's axes right-handed."""
    matrix = chosen_camera(path, matrices, number)
    if origin is None:
        origin = "top-left" if np.linalg.det(matrix[:, :3]) >= 0 else "bottom-left"
        log.info('%s: taken as dlt_origin = "%s", which makes its axes right-handed', path, origin)
    if origin == "bottom-left" and not image_shape:
        raise InputError(f"{path}: its pixels count from the bottom, so it is read only with its images")
    row = [0, -1, image_shape[0]] if origin == "bottom-left" and image_shape else [0, 1, -1]
    matrix = np.array([[1, 0, -1], row, [0, 0, 1]]) @ matrix

    def project(points: np.ndarray) -> np.ndarray:
        scaled = points @ matrix[:, :3].T + matrix[:, 3]
        return scaled[:, :2] / scaled[:, 2:]

    return CameraFile("DLT", project)
