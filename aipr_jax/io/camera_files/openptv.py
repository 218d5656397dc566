"""OpenPTV and PyPTV: .ori, .addpar and ptv.par, as optv 0.3.2 computes them, or as it did until March 2025."""

import logging
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from aipr_jax.errors import InputError
from aipr_jax.io.camera_files.opencv import load_yaml
from aipr_jax.io.camera_files.parts import CameraFile, numbers, refracted_rays
from aipr_jax.io.text import read_text

log = logging.getLogger(__name__)

_KEYS = ("imx", "imy", "pix_x", "pix_y", "chfield", "mmp_n1", "mmp_n2", "mmp_n3", "mmp_d")


def _find_parameters(ori: Path) -> Path:
    root = ori.resolve().parents[1]
    if (usual := root / "parameters" / "ptv.par").is_file():
        return usual
    if len(newer := list(root.glob("parameters_*.yaml"))) == 1:
        return newer[0]
    raise InputError(f'{ori}: it needs {usual}; if that is elsewhere, add parameters = "path/to/ptv.par" to its camera')


def _read_numbers(path: Path, count: int) -> np.ndarray:
    text = read_text(path)
    try:
        if path.suffix.lower() in (".yaml", ".yml"):
            block = load_yaml(text)["ptv"]
            return numbers(block[key] for key in _KEYS)
        words = text.split()
        if count == len(_KEYS):  # ptv.par: image names, which may hold spaces, and three flags come first
            flags = numbers(words[-count - 3 :], count + 3)[:3]
            if abs(flags).max() > 2:
                raise ValueError("expected three flags before its last nine numbers")
        return numbers(words[-count:] if count == len(_KEYS) else words, count)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: the file is incomplete or damaged: {error}") from error


def read(path: Path, parameters: Path | None, addpar: Path | None, old_scx: bool | None) -> CameraFile:
    """An .ori file. Its ptv.par and .addpar are looked for if they are not given."""
    centre, angles, _, (xh, yh, focal), window = np.split(_read_numbers(path, 21), [3, 6, 15, 18])
    parameters = parameters or _find_parameters(path)
    width, height, pitch_x, pitch_y, field, n1, n2, n3, wall = _read_numbers(parameters, len(_KEYS))
    if addpar or path.with_suffix(".addpar").exists():
        k1, k2, k3, p1, p2, scale, shear = _read_numbers(addpar or path.with_suffix(".addpar"), 7)
    else:
        log.warning("%s has no .addpar beside it: taken as a lens without distortion", path)
        k1, k2, k3, p1, p2, scale, shear = 0, 0, 0, 0, 0, 1, 0
    if field or min(width, height, pitch_x, pitch_y, n1, n2, n3) <= 0:
        raise InputError(f"{parameters}: sizes and indices must be above 0, and interlaced fields are not supported")
    if scale != 1 and old_scx is None:
        log.warning(
            "%s: the meaning of scx changed in March 2025, and the newer one is used; "
            "for an older calibration state old_scx = true, or let `aipr init` try both on the particles",
            path,
        )
    refracts, distance = not n1 == n2 == n3, float(np.linalg.norm(window))
    if refracts and not distance:
        raise InputError(f"{path}: the window vector, its last three numbers, is zero")
    to_world = Rotation.from_euler("XYZ", angles).as_matrix()

    def project(points: np.ndarray) -> np.ndarray:
        rays = (
            refracted_rays(points, centre, window / distance, distance, [wall], [n1, n2, n3])
            if refracts
            else points - centre
        )
        right, up, back = (rays @ to_world).T
        x, y = xh - focal * right / back, yh - focal * up / back
        q = x**2 + y**2
        radial = 1 + q * (k1 + q * (k2 + q * k3))
        distorted = x * radial + p1 * (q + 2 * x**2) + 2 * p2 * x * y
        y = y * radial + p2 * (q + 2 * y**2) + 2 * p1 * (distorted if old_scx else x) * y
        y = y if old_scx else scale * y
        x, y = scale * distorted - y * np.sin(shear), y * np.cos(shear)
        return np.stack([width / 2 + x / pitch_x, height / 2 - y / pitch_y], 1) - 0.5  # it counts from a pixel's corner

    return CameraFile("OpenPTV", project, (int(height), int(width)), "mm")
