"""Whether the world's axes are right-handed, as far as perspective tells."""

import numpy as np

from aipr_jax.geometry.camera import Camera

_PERSPECTIVE = 5e-3  # change of magnification over half the calibrated region, above what noise makes


def handedness(camera: Camera, point: np.ndarray) -> int:
    """1 if the world's axes are right-handed as the camera shows them at a (3,) point, −1 if left-handed, 0 if unclear.

    Column, row and distance form a right-handed set, and things shrink with distance. Through a curved wall they may
    grow one way and shrink the other, and through a telecentric lens they do neither. A mirror reverses the answer.
    """
    step = 0.1 * np.min(camera.scale) * camera.direction(point)
    change = (camera.jacobian(point + step) - camera.jacobian(point - step)) @ np.linalg.pinv(camera.jacobian(point))
    growth = np.linalg.eigvals(change).real * np.max(camera.scale) / (2 * np.linalg.norm(step))
    return int((growth < -_PERSPECTIVE).all()) - int((growth > _PERSPECTIVE).all())
