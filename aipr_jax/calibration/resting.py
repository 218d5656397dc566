"""Which spots that stay put are particles at rest. All cameras see those, but only one sees a reflection."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.spatial import KDTree

from aipr_jax.calibration.agreement import in_voxels
from aipr_jax.geometry.camera import Camera, stack_cameras
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.sightlines import cross_box, lines_in_grid
from aipr_jax.imaging.blobs import Blobs
from aipr_jax.imaging.sampling import nearest
from aipr_jax.xla import materialise

_LINES = 512  # that are followed at once
_ALIKE = 0.25  # of a spot's height, which every other camera must show
_ASIDE = 6.0  # pixels by which a decoy lies beside a line of sight
_NEIGHBOURS = 60  # spots that show what is usual around one
_RARE = 0.1  # share of the decoys around that may do as well as a particle
_LONGEST, _TOUCHING = 3.0, 0.7  # a particle at rest is no streak, and no part of a ridge
_PARTICLE = 0.35  # typical peaks that most particles reach, once smoothed
_CLEAR = 3.0  # standard errors
_NEARLY_ALL = 0.7
_PROMINENT = 0.3  # of their height, by which such spots rise above their saddles, as the grain of a reflection does not
_MOSTLY = 0.35  # share of the spots around that have partners, from which all are taken for particles


@jax.jit
def _follow(lines: Array, others: Camera, images: Array, valid: Array, box: Array) -> tuple[Array, Array]:
    """(2, 2, n): the most that all other cameras show at one depth, and their mean sum; on a line, and beside it.

    Also the (3, n) points of that depth.
    """
    near, far, hits = cross_box(*lines, box)

    def pixels(points: Array) -> Array:
        return materialise(jax.vmap(lambda camera: camera.column_row(*points))(others))

    along = pixels(far) - pixels(near)
    lengths = jnp.maximum(jnp.linalg.norm(along, axis=1), 1e-6)
    aside, length = _ASIDE * jnp.stack([-along[:, 1], along[:, 0]], 1) / lengths[:, None], lengths.max(0)

    def look(pixel: Array) -> tuple[Array, Array]:
        values, seen = (jax.vmap(nearest)(own, pixel[:, 0], pixel[:, 1]) for own in (images, valid))
        enough = seen.sum(0) >= min(2, len(images))
        lowest = jnp.where(enough, jnp.where(seen > 0, values, jnp.inf).min(0), 0)
        return lowest, (jnp.minimum(values, 1) * lengths / length).mean(0)

    def add(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (found, best), point = state, near + (far - near) * jnp.minimum(step / length, 1)
        pixel = pixels(point)
        both = jnp.array([look(pixel), look(pixel + aside)])
        lowest, mean = jnp.where(hits & (step <= length), both, 0).swapaxes(0, 1)
        return jnp.stack([jnp.maximum(found[0], lowest), found[1] + mean]), jnp.where(
            lowest[0] > found[0, 0], point, best
        )

    steps = jnp.minimum(jnp.where(hits, length, 0).max(), sum(images.shape)).astype(jnp.int32) + 1
    return lax.fori_loop(0, steps, add, (jnp.zeros((2, 2, len(length))), near))


def at_rest(
    own: int,
    blobs: Blobs,
    images: np.ndarray,
    valid: np.ndarray,
    cameras: Sequence[Camera],
    grid: Grid,
) -> tuple[np.ndarray, np.ndarray]:
    """(n,) which of camera `own`'s spots are particles, and the (n, 3) world points at which they would lie.

    They are judged on (cameras, rows, columns) images of the steady light.

    A particle is a spot that all cameras show at some depth, better than chance would. Among many spots chance does as
    well, but the other images are still brighter along the particles' lines of sight than beside them.
    """
    centres, heights = blobs.centre, blobs.height
    if not len(centres):
        return np.zeros(0, bool), np.zeros((0, 3))
    others = [j for j in range(len(cameras)) if j != own]
    stacked = stack_cameras(in_voxels([cameras[j] for j in others], grid))
    shown, seen = jnp.asarray(images[others]), jnp.asarray(valid[others], jnp.float32)
    lines = lines_in_grid(cameras[own], centres, grid)
    chunks = (lines[..., start : start + _LINES] for start in range(0, len(centres), _LINES))
    each = zip(*(_follow(chunk, stacked, shown, seen, grid.voxel_bounds) for chunk in chunks), strict=True)
    ((best, by_chance), (on_line, beside)), points = (np.concatenate(parts, -1)[..., : len(centres)] for parts in each)
    level = _ALIKE * np.minimum(heights, 1)
    around = KDTree(centres).query(centres, range(1, min(_NEIGHBOURS, len(centres)) + 1))[1]
    excess = (on_line - beside).clip(*np.quantile(on_line - beside, [0.03, 0.97]))[around]
    expected = (np.minimum(heights, 1) * blobs.width * np.sqrt(2 * np.pi))[around]
    # Where the spots around might be particles, they get the benefit of the doubt: to remove one is the greater harm.
    maybe = excess.sum(1) + 2 * np.sqrt((excess**2).sum(1)) > _MOSTLY * expected.sum(1)
    maybe &= np.median((heights * (1 - blobs.contact))[around], 1) > _PROMINENT * np.median(heights[around], 1)
    unusual = best > np.maximum(level, np.quantile(by_chance[around], 1 - _RARE, axis=1))
    among_others = maybe[around[:, : _NEIGHBOURS // 4]].any(1) & (best > level / 2)
    compact = blobs.length < _LONGEST * blobs.width  # bands of glare can cross, too
    among_others |= among_others.mean() > _NEARLY_ALL  # the rest are then more likely particles that were missed
    rests = compact & (among_others | (unusual & (blobs.contact < _TOUCHING)))
    # In a still fluid, spots merge into any shape. Each spot counts once here, as its own nearest neighbour.
    bright = np.median(heights) > _PARTICLE
    if bright and excess[:, 0].sum() > max(_MOSTLY * expected[:, 0].sum(), _CLEAR * np.linalg.norm(excess[:, 0])):
        rests |= (best > level / 2) | ((best > level / 2).mean() > _NEARLY_ALL)
    return rests, grid.to_world(points.T)
