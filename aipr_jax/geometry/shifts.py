"""How far each camera's image has moved, as far as particles can tell."""

import numpy as np

_LOOSE = 2.0  # pixels: the prior's standard deviation, which holds what the particles leave open
_STILL = 0.02  # pixels below which a camera counts as not having moved


def fewest_moved(shifts: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """(cameras, 2) shifts without the part that a move of the whole world explains; `slopes` is (cameras, 2, 3).

    Images cannot show that part. It is chosen so that the sum of the shifts' lengths is least, which leaves the world
    where it was when one camera is bumped.
    """
    weight, left = np.ones(len(shifts)), shifts
    for _ in range(30):
        move = np.linalg.lstsq((slopes * weight[:, None, None]).reshape(-1, 3), (shifts * weight[:, None]).ravel())[0]
        left = shifts - slopes @ move
        weight = ((left**2).sum(1) + _STILL**2) ** -0.25
    return left


def camera_shifts(slope: np.ndarray, weight: np.ndarray, miss: np.ndarray) -> np.ndarray:
    """The (cameras, 2) shifts in pixels that best remove disparities, with every particle free to move.

    Args:
        slope: (n, cameras, 2, 3) pixels per unit at each particle.
        weight: (n, cameras, 2, 2) inverse covariances of the disparities.
        miss: (n, cameras, 2) spots minus the particles' projections.
    """
    count, cameras = miss.shape[:2]
    if not count:
        return np.zeros((cameras, 2))
    lever = (weight @ slope).reshape(count, -1, 3)
    moved = lever @ np.linalg.inv(lever.mT @ slope.reshape(count, -1, 3) + 1e-9 * np.eye(3))
    normal = np.einsum("cd,cab->cadb", np.eye(cameras), weight.sum(0)).reshape(2 * cameras, -1)
    normal -= np.tensordot(moved, lever, ([0, 2], [0, 2]))
    pull = np.einsum("ncab,ncb->ca", weight, miss).ravel()
    pull -= np.einsum("nki,ni->k", moved, np.einsum("nki,nk->ni", lever, miss.reshape(count, -1)))
    # Perspective alone would tell a move of the world, and far too faintly.
    slopes = slope.mean(0).astype(float)
    world = slopes.reshape(-1, 3) @ np.linalg.pinv(slopes.reshape(-1, 3))
    shifts = np.linalg.solve(normal + np.trace(normal) * world + np.eye(len(pull)) / _LOOSE**2, pull)
    return fewest_moved(shifts.reshape(cameras, 2), slopes)
