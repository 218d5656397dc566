"""A plate in LaVision's style: two square grids, a step apart in depth and half a pitch apart along both axes.

The square is the origin. The triangle lies towards +x and −y from it, on both sides of the plate.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.calibration.physical_fit import adjust, affine_view, first_optics
from aipr_jax.calibration.targets.dots import FEWEST, DotCandidates, Outlines, outlines
from aipr_jax.calibration.targets.lattice import Lattice, find_lattice, grow, lattice_steps
from aipr_jax.errors import InputError

_CORNERS = 0.2, 0.1  # least harmonics of a blurred triangle and square; sharp ones have 0.8 and 0.4
_ON_SITE = 0.08  # pitches between a mark and its place in the grid
_PARALLAX = 0.03  # pitches, from which it shows on which level a mark lies
_MARKS_APART = 2.6  # pitches at most
_SURE = 12.0  # difference in −2 log likelihood that tells which level is the nearer


class Face(NamedTuple):
    """One side of the plate, as one camera sees it."""

    pixels: np.ndarray  # (n, 2) column, row
    places: np.ndarray  # (n, 2) x and y in pitches
    raised: np.ndarray  # (n,) on the level that is nearer to the camera
    square_raised: bool
    facing: int  # 1 if the camera is on the side of +z, and −1 if not
    pointing: int  # 1 if the triangle points along +x, −1 if against it, and 0 if along y


def _unmapped(pixel: np.ndarray, indices: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """The (2,) fractional indices of a pixel, in a grid of (n, 2) indices and pixels."""
    near = np.argsort(np.linalg.norm(pixels - pixel, axis=1))[:16]
    return np.linalg.lstsq(np.c_[pixels[near] - pixel, np.ones(len(near))], indices[near], rcond=None)[0][2]


def _shortest(cell: np.ndarray) -> np.ndarray:
    """The two shortest steps that span the same grid as the rows of `cell`, by Gauss's reduction."""
    short, long = sorted(cell, key=np.linalg.norm)
    turns = np.rint(long @ short / (short @ short))
    return _shortest(np.array([short, long - turns * short])) if turns else np.array([short, long])


def _two_grids(blobs: DotCandidates, members: list[int], cell: np.ndarray) -> list[Lattice]:
    """Two grids with that cell, grown from amid the `members`: the second within the first's cells."""
    strong = np.flatnonzero(blobs.strength > 0.3 * np.median(blobs.strength[members]))
    seeds = blobs.pixels[members][
        np.argsort(np.linalg.norm(blobs.pixels[members] - blobs.pixels[members].mean(0), axis=1))
    ]
    grids: list[Lattice] = []
    for _ in range(2):
        tree = KDTree(blobs.pixels[strong])
        distances, nearest = tree.query(seeds[:9], distance_upper_bound=0.35 * np.linalg.norm(cell[0]))
        grown = max(
            (grow(tree.data, tree, seed, cell) for seed in nearest[np.isfinite(distances)]), key=len, default={}
        )
        grids.append({place: strong[blob] for place, blob in grown.items()})
        seeds, strong = tree.data[list(grown.values())] + cell.mean(0), np.delete(strong, list(grown.values()))
    return grids


def _levels(blobs: DotCandidates, lattice: Lattice) -> list[Lattice]:
    """The lattice is one level; or both, which pass for one grid when seen from near the front."""
    members = list(lattice.values())
    cell = lattice_steps(blobs.pixels[members], np.array(list(lattice)))
    halves = [_shortest(np.array(steps) @ cell) for steps in ([[1, 1], [1, -1]], [[2, 0], [0, 1]], [[1, 0], [0, 2]])]
    cells = _shortest(cell), min(halves, key=np.linalg.cond)
    levels = max((_two_grids(blobs, members, own) for own in cells), key=lambda grids: min(map(len, grids)))
    if min(map(len, levels)) < max(FEWEST, len(members) / 4):
        raise InputError("found no two grids of dots, half a pitch apart, as a two-level plate has")
    return levels


def _marks(found: Outlines, dots: np.ndarray, sites: np.ndarray, pitch: float) -> tuple[int, int]:
    """Which of the outlines are the triangle and the square. `sites` are those that lie on a half-step of a grid."""
    corners = np.nan_to_num(abs(found.harmonics))
    like = sites & (abs(np.log(found.area / np.nanmedian(found.area[dots]))) < 1.5)
    like[KDTree(np.nan_to_num(found.pixels)).query_pairs(0.1 * pitch, output_type="ndarray")[:, 1]] = (
        False  # seen twice
    )
    like &= found.contrast > 0.25 * np.nanmedian(found.contrast[dots])
    least = np.maximum(
        np.array(_CORNERS) * np.where(dots, 1, 0.4)[:, None], 3 * np.median(corners[dots], 0) * dots[:, None]
    )
    shapes = [np.flatnonzero(like & (corners[:, k] > least[:, k]) & (corners.argmax(1) == k)) for k in (0, 1)]
    pairs = sorted(
        (corners[triangle, 0] * corners[square, 1] * 3.0 ** -dots[[triangle, square]].sum(), triangle, square)
        for triangle in shapes[0]
        for square in shapes[1]
        if 0.3 < np.linalg.norm(found.pixels[triangle] - found.pixels[square]) / pitch < _MARKS_APART
    )
    if not pairs or (len(pairs) > 1 and pairs[-1][0] < 2 * pairs[-2][0]):
        raise InputError(
            "found a two-level plate, but not plainly its one square and triangle: bring both into view and focus, "
            "or give the dots as --points, with --picks"
        )
    return int(pairs[-1][1]), int(pairs[-1][2])


def _off_row(place: np.ndarray, axis: int) -> np.ndarray:
    """Pitches from (..., 2) fractional indices to the nearest whole or half step on a row along that axis."""
    halves = 1 + np.eye(2)[axis]
    return np.linalg.norm(place - np.rint(place * halves) / halves, axis=-1)


def find_face(image: np.ndarray, step: float) -> Face:
    """In a (rows, columns) image, of a plate whose levels are `step` pitches apart."""
    blobs, lattice = find_lattice(image)
    levels = _levels(blobs, lattice)
    members = [np.array(list(level.values())) for level in levels]
    cell = lattice_steps(blobs.pixels[members[0]], np.array(list(levels[0])))
    count = max(
        int((blobs.strength > 0.15 * np.median(blobs.strength[members[0]])).sum()), np.concatenate(members).max() + 1
    )
    found = outlines(image, blobs, blobs.pixels[:count], cell)
    whole, is_dot = np.isfinite(found.area), np.isin(np.arange(count), np.concatenate(members))
    indices = [np.array(list(level), float)[whole[own]] for level, own in zip(levels, members, strict=True)]
    members = [own[whole[own]] for own in members]
    if min(map(len, members)) < FEWEST:
        raise InputError(f"fewer than {FEWEST} dots of a level lie wholly in the image")
    on_level = np.full((count, 2, 2), np.nan)  # each blob's indices on either level
    for k in np.flatnonzero(whole):
        on_level[k] = [_unmapped(found.pixels[k], indices[j], found.pixels[members[j]]) for j in (0, 1)]
    shift = np.nanmedian(on_level[:, 0] - on_level[:, 1], 0) // 1 + 0.5  # parallax is less than half a pitch
    off = np.stack([_off_row(on_level, axis) for axis in (0, 1)])  # (axis, blob, level)
    triangle, square = _marks(found, is_dot, off.min((0, 2)) < _ON_SITE, np.sqrt(abs(np.linalg.det(cell))))
    tips = (found.harmonics[triangle, 0] * np.array([1, 1j])).view(float)[::2]  # along the two directions
    misfit = off[:, [triangle, square]].min(2).sum(1)
    axis = int(misfit.argmin() if np.ptp(misfit) > _PARALLAX else abs(tips).argmax())

    def site(mark: int) -> tuple[np.ndarray, int]:
        level = int(off[axis, mark].argmin())
        return np.rint(2 * on_level[mark, level]) / 2 + level * shift, level

    origin, square_level = site(square)
    axes = _axes(site(triangle)[0] - origin, axis, cell)
    used = np.concatenate(members)
    plain = ~np.isin(used, [triangle, square])
    places, pixels = (np.r_[indices[0], indices[1] + shift] - origin)[plain] @ axes.T, found.pixels[used[plain]]
    with_square = np.isin(used[plain], members[square_level])
    facing = -int(np.sign(np.linalg.det(axes @ cell)))
    square_raised = _is_nearer(np.c_[places, facing * step * with_square], pixels, image.shape)
    pointing = int(np.sign(tips @ axes[0])) if abs(tips).argmax() == axis else 0
    return Face(pixels, places, with_square == square_raised, square_raised, facing, pointing)


def _axes(to_triangle: np.ndarray, axis: int, cell: np.ndarray) -> np.ndarray:
    """(2, 2) from indices to x and y. A triangle in line with the square gives one, and z faces the camera."""
    signs = np.sign(to_triangle[[axis, 1 - axis]]) * [1, -1]
    axes = np.eye(2)[[axis, 1 - axis]] * np.where(signs, signs, 1)[:, None]
    if np.linalg.det(axes @ cell) > 0:
        axes[signs == 0] *= -1
    return axes


def _is_nearer(points: np.ndarray, pixels: np.ndarray, image_shape: tuple[int, ...]) -> bool:
    """Whether the points' z has the right sign. With the wrong one, only a mirrored camera would see them so."""
    starts = first_optics(points, pixels, affine_view(points, pixels), image_shape)
    right, left = (adjust(start, points, pixels)[1] for start in starts)
    if abs(right - left) < _SURE:
        raise InputError("there is too little perspective to tell which level is the nearer: give the dots as --points")
    return right < left


def looks_mirrored(face: Face) -> bool:
    """On LaVision's plates the triangle points to the right, and the square is raised on the side that faces −z."""
    return face.pointing == -face.facing and face.square_raised == (face.facing == 1)


def face_depths(faces: Sequence[tuple[int, Face]], step: float, thickness: float | None) -> list[np.ndarray]:
    """The (n,) z of the dots of each face, which comes with its camera's number.

    It is 0 at the square; where both sides are seen, at the one that faces −z.
    """
    first = min((face for _, face in faces), key=lambda face: face.facing)
    sides = {way: sorted({j for j, face in faces if face.facing == way}) for way in (-1, 1)}
    for way, numbers in sides.items():
        if len({face.square_raised for _, face in faces if face.facing == way}) > 1:
            raise InputError(
                f"cameras {numbers} seem to see one side of the plate, but not its square on one level: "
                "name those that look through a mirror with --mirrored"
            )
    if all(sides.values()) and not thickness:
        raise InputError(
            f"cameras {sides[-1]} see one side of the plate and {sides[1]} the other: give its --thickness, from ridge "
            "to ridge. If some look through a mirror instead, name them with --mirrored"
        )
    ridge = first.facing * step * (not first.square_raised)
    return [
        ridge + face.facing * ((thickness or 0) * (face.facing != first.facing) - step * ~face.raised)
        for _, face in faces
    ]
