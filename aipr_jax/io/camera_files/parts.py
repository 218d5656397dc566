"""What the camera formats have in common."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.geometry.camera import Camera

Entry = TypeVar("Entry")
Projection = Callable[[np.ndarray], np.ndarray]  # (n, 3) world points to (n, 2) pixels (column, row)


@dataclass(frozen=True)
class CameraFile:
    """Any program's calibration of one camera, as a function from world points to pixels."""

    kind: str
    project: Projection
    image_shape: tuple[int, int] | None = None  # rows, columns
    unit: str | None = None  # of the world, where the format fixes it
    camera: Camera | None = None  # our own files hold one
    bounds: np.ndarray | None = None  # (3, 2) of the region that was calibrated


def numbers(words: Iterable[object], count: int | None = None) -> np.ndarray:
    """The words as finite floats, of which there must be `count` if that is given."""
    values = np.array([float(word) for word in words])  # type: ignore[arg-type]
    if count is not None and len(values) != count:
        raise ValueError(f"expected {count} numbers, and found {len(values)}")
    if not (abs(values) < 1e30).all():
        raise ValueError("it holds values that are not finite, or far too large")
    return values


def chosen_camera(path: Path, cameras: Mapping[int, Entry], number: int | None) -> Entry:
    """Of a file that may hold several."""
    if number in cameras or (number is None and len(cameras) == 1):
        return cameras[min(cameras) if number is None else number]
    raise InputError(
        f"{path} holds cameras {list(cameras)}: say which with camera_number = ... in each [[camera]] block"
    )


def polynomial(*per_axis: tuple[np.ndarray, np.ndarray]) -> Projection:
    """From (terms,) coefficients and (terms, 3) powers of x, y, z: one such pair for the column, one for the row."""
    return lambda points: np.stack([(points[:, None] ** powers).prod(-1) @ c for c, powers in per_axis], 1)


def powers_of(terms: str) -> np.ndarray:
    """(terms, 3) from a list such as "1 X XYY"."""
    return np.array([[term.count(axis) for axis in "XYZ"] for term in terms.split()])


def refracted_rays(
    points: np.ndarray,
    centre: np.ndarray,
    normal: np.ndarray,
    wet: float,
    walls: Sequence[float],
    indices: Sequence[float],
) -> np.ndarray:
    """(n, 3) directions in which rays leave a camera at `centre`, to reach the points through flat walls.

    The unit `normal` points from the liquid to the camera, and the wetted face is the plane normal · point = `wet`.
    `indices` are those of the camera's medium, each wall and the liquid.
    """
    if min(indices) <= 0 or len(indices) != len(walls) + 2:
        raise ValueError(f"the refractive indices {list(indices)} do not suit {len(walls)} walls")
    offset = points - centre
    sideways = offset - np.outer(offset @ normal, normal)
    distance = np.linalg.norm(sideways, axis=1)
    paths = np.stack(np.broadcast_arrays(centre @ normal - wet - sum(walls), *walls, wet - points @ normal))
    ratio, tangent = (indices[0] / np.array(indices))[:, None], distance / paths.sum(0)
    for _ in range(20):  # Newton's method on Snell's law, for the tangent of the angle at the camera
        root = np.sqrt(1 + tangent**2 * (1 - ratio**2))
        tangent -= ((paths * ratio * tangent / root).sum(0) - distance) / (paths * ratio / root**3).sum(0)
    return sideways * (tangent / np.maximum(distance, 1e-300))[:, None] - normal
