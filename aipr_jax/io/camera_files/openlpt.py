"""OpenLPT's pinhole, plate and polynomial cameras. Captions vary between versions, so values go by position."""

import re

import numpy as np

from aipr_jax.io.camera_files.opencv import to_pixels
from aipr_jax.io.camera_files.parts import CameraFile, numbers, polynomial, refracted_rays


def read(text: str) -> CameraFile:
    """The text of an OpenLPT camera file."""
    kept = (line.strip().rstrip(", \t") for line in text.splitlines() if not line.lstrip().startswith("#"))
    lines = (re.split(r"\s*,\s*|\s+", line) for line in kept if line)
    kind = next(lines)[0].lower()

    def take(count: int | None = None) -> np.ndarray:
        return numbers(next(lines, ["missing"]), count)

    def skip(count: int) -> None:
        for _ in range(count):
            next(lines, None)

    skip(1 if kind == "polynomial" else 2)  # its errors
    rows, columns = map(int, take(2))
    if kind == "polynomial":
        skip(1)
        terms = int(take(1)[0])
        tables = [np.array([take(4) for _ in range(terms)]) for _ in range(2)]
        return CameraFile("OpenLPT polynomial", polynomial(*((t[:, 0], t[:, 1:]) for t in tables)), (rows, columns))
    matrix, distortion, _ = np.array([take(3) for _ in range(3)]), take(), take(3)
    if len(distortion) not in (4, 5, 8, 12, 14):
        raise ValueError(f"expected 4, 5, 8, 12 or 14 distortion coefficients, and found {len(distortion)}")
    distortion = distortion[:12]  # it ignores a tilt
    turn, _ = (np.array([take(3) for _ in range(3)]) for _ in range(2))
    translation, centre = take(3), take(3)
    if kind == "pinhole":
        return CameraFile(
            "OpenLPT pinhole", lambda p: to_pixels(p @ turn.T + translation, matrix, distortion), (rows, columns)
        )
    on_plate, inwards, indices, walls = take(3), take(3), take().tolist()[::-1], take().tolist()[::-1]
    normal = -inwards / np.linalg.norm(inwards)

    def project(points: np.ndarray) -> np.ndarray:
        rays = refracted_rays(points, centre, normal, on_plate @ normal, walls, indices)
        return to_pixels(rays @ turn.T, matrix, distortion)

    project(on_plate[None])  # refuses indices and walls that do not go together
    return CameraFile("OpenLPT plate", project, (rows, columns))
