"""A first guess at where a hand-held board was in each pose, from each camera's own idea of that."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from aipr_jax.calibration.targets.boards import Corners, board_poses
from aipr_jax.errors import InputError

FEWEST_POSES = 4
_LEAST_TILT = 8.0  # degrees between the poses' normals; parallel boards leave the scale of depth open
_ALIKE = 0.3  # radians between two ideas of one rotation


def _moved(motion: np.ndarray, places: np.ndarray) -> np.ndarray:
    """(n, 3) from (n, 2) places on a board, by a (4, 4) motion."""
    return places @ motion[:3, :2].T + motion[:3, 3]


def _recountings(view: Corners, symmetric: bool) -> np.ndarray:
    """(k, 4, 4) turns that leave a checkerboard's corners where they were, the first being none."""
    sides, turns = view.places.max(0), []
    for quarters in range(0, 4, 1 if sides[0] == sides[1] else 2) if symmetric else [0]:
        turn = np.eye(4)
        turn[:3, :3] = Rotation.from_euler("z", quarters * np.pi / 2).as_matrix().round()
        turn[:2, 3] = sides / 2 - turn[:2, :2] @ sides / 2
        turns.append(turn)
    return np.array(turns)


def _angles(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.arccos(np.clip(((first[..., :3, :3] * second[..., :3, :3]).sum((-2, -1)) - 1) / 2, -1, 1))


def first_poses(
    views: Sequence[dict[int, Corners]], shapes: Sequence[tuple[int, ...]], symmetric: bool
) -> tuple[dict[int, np.ndarray], list[dict[int, Corners]]]:
    """Each pose's (4, 4) motion from the board to the first pose's, and the views with their corners counted alike.

    `views` are each camera's corners by pose. A `symmetric` board may have been counted from any end.
    """
    for j, own in enumerate(views, 1):
        if len(own) < FEWEST_POSES:
            raise InputError(f"camera {j} shows the board in {len(own)} poses, and needs {FEWEST_POSES}")
    seen = [
        dict(zip(own, board_poses(list(own.values()), shape), strict=True))
        for own, shape in zip(views, shapes, strict=True)
    ]
    world, counted, waiting = dict(seen[0]), [dict(own) for own in views], list(range(1, len(views)))
    while waiting:
        waiting.remove(j := max(waiting, key=lambda own: len(world.keys() & seen[own])))
        if len(shared := sorted(world.keys() & seen[j])) < 1 + symmetric:
            raise InputError(f"camera {j + 1} shares too few poses with the others: show them the board together")
        turns = _recountings(views[j][shared[0]], symmetric)
        # Every shared pose, counted in every way, proposes where this camera is. The right proposals agree.
        proposals = np.array([world[k] @ turns @ np.linalg.inv(seen[j][k]) for k in shared])
        apart = _angles(proposals[:, :, None, None], proposals).min(-1).clip(max=_ALIKE).sum(-1)
        placed = proposals[np.unravel_index(apart.argmin(), apart.shape)]
        for k, own in zip(shared, proposals, strict=True):
            counted[j][k] = views[j][k]._replace(
                places=_moved(turns[_angles(own, placed).argmin()], views[j][k].places)[:, :2]
            )
        world = {k: placed @ motion for k, motion in seen[j].items()} | world
    normals = np.array([motion[:3, 2] for motion in world.values()])
    if (tilt := np.degrees(np.arccos(min(abs(normals @ normals.T).min(), 1)))) < _LEAST_TILT:
        raise InputError(f"the board's poses are within {tilt:.0f}° of parallel: tilt it by 20° or so, in several ways")
    return {k: np.linalg.inv(world[min(world)]) @ world[k] for k in sorted(world)}, counted
