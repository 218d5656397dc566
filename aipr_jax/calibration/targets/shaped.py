"""A target of any shape: finds its listed points in a photograph, from where a rough camera puts them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from aipr_jax.calibration.physical_fit import adjust, affine_view, first_optics, some_of
from aipr_jax.calibration.polynomial import polynomial_fits
from aipr_jax.calibration.targets.dots import DotCandidates, find_dot_candidates, outlines
from aipr_jax.errors import InputError
from aipr_jax.geometry.camera import monomials

FEWEST_PICKS = 4
_PICKING = 2.0  # pixels by which a click misses
_CAPTURE = 0.25  # spacings of the dots in the image, within which a point takes a blob at first
_CLOSE = 0.04  # and at last
_TURN = 0.15  # radians, and change of scale, by which a rough camera may be off
_CORRECTION = np.array([1.0, *[0.05] * 3, *[0.01] * 6])  # usual size of its terms, by that of the target's image
_LEAST_SHARE, _FEWEST = 1 / 3, 12  # of the points in view, and in all, that must be found
_RIVAL = 0.8  # of the best labelling's score, from which another must be ruled out
_PLAINLY_NEARER = 0.6  # of the distance from the rough camera to the next labelling
_WHOLE = 0.97  # of the points in view; a labelling that finds so many has met the target's ends
_ADVICE = "start from a better camera, or from --picks", "check the picks and their names"


class _Labelling(NamedTuple):
    score: float  # about the number of points that lie on a blob
    pixels: np.ndarray  # (n, 2) of every point, as the corrected camera has it
    blob: np.ndarray  # (n,) each point's, or −1


def views_from_picks(
    points: np.ndarray, known: np.ndarray, picked: np.ndarray, shape: tuple[int, ...]
) -> list[np.ndarray]:
    """Where (n, 3) points may lie in an image, given that (k, 3) `known` ones were `picked` at (k, 2) pixels.

    A few points near one plane do not tell which way it leans, nor whether there is a mirror: each way gives (n, 2).
    """
    _, spread, axes = np.linalg.svd(known - known.mean(0))
    if len(known) < FEWEST_PICKS or spread[1] < 0.02 * spread[0]:
        raise InputError(f"it needs {FEWEST_PICKS} picks or more, which do not lie on one line, and has {len(known)}")
    flat = affine_view(known @ axes[:2].T, picked)
    directions, (wide, narrow), _ = np.linalg.svd(flat)
    lean = np.outer(directions[:, 1] * np.sqrt(wide**2 - narrow**2), axes[2])
    starts = [s for way in (1, -1) for s in first_optics(known, picked, flat @ axes[:2] + way * lean, shape)]
    return [adjust(start, known, picked, least_noise=_PICKING)[0].project(points) for start in starts]


def _in_view(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(((pixels >= 0) & (pixels <= np.array(shape[::-1]) - 1)).all(1))


def _thinned(blobs: DotCandidates, spacing: float, most: int) -> DotCandidates:
    """The strongest, each alone in its neighbourhood, so that a patch of glare counts for little."""
    keep = np.arange(len(blobs.pixels)) < 10 * most
    keep[KDTree(blobs.pixels[keep]).query_pairs(0.35 * spacing, output_type="ndarray")[:, 1]] = False
    return blobs._replace(pixels=blobs.pixels[keep][:most], strength=blobs.strength[keep][:most])


def _placings(rough: np.ndarray, voters: np.ndarray, blobs: np.ndarray, reach: float) -> Iterator[np.ndarray]:
    """(n, 2) `rough` pixels turned, scaled and moved so that many `voters` among them meet blobs; the best first."""
    middle = voters.mean(0) @ [1, 1j]
    arms, spots, found = voters @ [1, 1j] - middle, blobs @ [1, 1j], []
    stride = max(reach / np.sqrt((abs(arms) ** 2).mean()), _TURN / 4)
    steps = stride * np.arange(-(_TURN // stride), _TURN // stride + 1)
    for change in np.exp(np.add.outer(steps, 1j * steps)).ravel():
        shifts = (spots - change * arms[:, None]).ravel() / reach
        corner = shifts.real.min() + 1j * shifts.imag.min()
        column, row = (shifts - corner).real.astype(int), (shifts - corner).imag.astype(int)
        width = column.max() + 1
        votes = np.bincount(row * width + column, minlength=width * (row.max() + 1)).reshape(-1, width)
        votes = ndimage.uniform_filter(votes.astype(np.float32), 2, mode="constant")
        for top in np.argpartition(-votes.ravel(), min(8, votes.size - 1))[:8]:
            found.append((votes.flat[top], change, reach * (corner + top % width + 1j * (top // width))))
    tried: list[complex] = []
    for _, change, place in sorted(found, key=lambda own: -own[0]):
        if all(abs(place - other) > 2 * reach for other in tried):
            tried.append(place)
            yield (place + change * (rough @ [1, 1j] - middle)).view(float).reshape(-1, 2)


def _settled(start: np.ndarray, terms: np.ndarray, tree: KDTree, spacing: float) -> _Labelling:
    """Bends (n, 2) pixels onto the nearest blobs by a smooth function of the points, ever more strictly."""
    pixels, close = start, max(_CLOSE * spacing, 1.0)
    for tolerance in np.repeat(np.geomspace(_CAPTURE * spacing, close, 5), 3):
        distance, blob = tree.query(pixels)
        weighted = terms.T * np.exp(-((distance / tolerance) ** 2)) / tolerance**2
        change = np.linalg.solve(weighted @ terms + np.eye(terms.shape[1]), weighted @ (tree.data[blob] - start))
        pixels = start + terms @ change
    distance, blob = tree.query(pixels)
    blob[(distance > 3 * close) | (KDTree(pixels).query(tree.data[blob])[1] != np.arange(len(blob)))] = -1
    return _Labelling(np.exp(-((distance[blob >= 0] / (1.5 * close)) ** 2) / 2).sum(), pixels, blob)


def find_points(
    image: np.ndarray, points: np.ndarray, views: Sequence[np.ndarray], *, anchored: bool = False
) -> np.ndarray:
    """The (n, 2) pixels of a target's (n, 3) points, and NaN for those that the image does not show.

    `views` are one or more guesses at those pixels. They may be far off, unless they are `anchored` by picks.
    """
    views = [view for view in views if _in_view(view, image.shape).sum() >= _FEWEST]
    if not views:
        raise InputError(f"fewer than {_FEWEST} of the target's points would be in view: check the start, and the unit")
    usable = np.all([(abs(view) < 3 * max(image.shape)).all(1) for view in views], 0)
    views, seen = [view[usable] for view in views], views[0][_in_view(views[0], image.shape)]
    spacing = max(np.median(KDTree(seen).query(seen, 2)[0][:, 1]), 4)
    offsets = points[usable] - points[usable][_in_view(views[0], image.shape)].mean(0)
    scaled = offsets / np.sqrt((offsets[_in_view(views[0], image.shape)] ** 2).sum(1).mean())
    terms = (
        np.stack(monomials(scaled[:, 0], scaled[:, 1], scaled[:, 2], len(_CORRECTION)), 1)
        * _CORRECTION
        * np.linalg.norm(seen.std(0))
    )

    def labellings(blobs: DotCandidates, moves: int) -> list[_Labelling]:
        placed = _placings(views[0], seen[some_of(len(seen), 100)], blobs.pixels, _CAPTURE * spacing)
        starts = [*views, *(start for _, start in zip(range(0 if anchored else moves), placed, strict=False))]
        return [_settled(start, terms, KDTree(blobs.pixels), spacing) for start in starts]

    kinds = [_thinned(b, spacing, 3 * len(seen) + 300) for b in find_dot_candidates(image) if b.sigma < spacing / 3]
    tried = [(max(labellings(blobs, 3), key=lambda own: own.score), blobs) for blobs in kinds]
    if (most := max((own.score for own, _ in tried), default=0)) < _FEWEST / 2:
        raise InputError("found none of the target's dots: is this its photograph?")
    # A glint on each dot is found as well as the dot itself, but answers its filter less.
    likely = [(np.median(b.strength[own.blob[own.blob >= 0]]), b) for own, b in tried if own.score > 0.9 * most]
    blobs = max(likely, key=lambda own: own[0])[1]
    best = _chosen(labellings(blobs, 25), views[0], image.shape, spacing, anchored)
    with contextlib.suppress(InputError):  # too few for a camera
        for _ in range(3):  # a start that was good in one part only gets further from the camera of that part
            own, at = points[usable][best.blob >= 0], blobs.pixels[best.blob[best.blob >= 0]]
            view = next(polynomial_fits(own, at, own))[0].camera.project(points[usable])
            best = max(best, _settled(view, terms, KDTree(blobs.pixels), spacing), key=lambda one: one.score)
    pixels, met = np.full((len(points), 2), np.nan), best.blob >= 0
    centres = outlines(image, blobs, blobs.pixels[best.blob[met]], spacing * np.eye(2)).pixels
    stayed = np.linalg.norm(centres - blobs.pixels[best.blob[met]], axis=1) < blobs.sigma
    pixels[np.flatnonzero(usable)[met][stayed]] = centres[stayed]
    # A lone find among hidden dots is likelier a speck, and nothing around it could show that.
    pixels[np.isnan(pixels[KDTree(points).query(points, 4)[1][:, 1:], 0]).all(1)] = np.nan
    found, in_view = np.isfinite(pixels[:, 0]).sum(), _in_view(best.pixels, image.shape).sum()
    if found < max(_FEWEST, _LEAST_SHARE * in_view):
        raise InputError(
            f"only {found} of the {in_view} points in view fall on dots: check --points; {_ADVICE[anchored]}"
        )
    return pixels


def _chosen(
    labellings: list[_Labelling], rough: np.ndarray, shape: tuple[int, ...], spacing: float, anchored: bool
) -> _Labelling:
    """A regular target fits nearly as well a row further on. Only its ends, or a close start, can tell."""
    distinct: list[_Labelling] = []
    for own in sorted(labellings, key=lambda own: -own.score):
        if all((own.blob != other.blob)[own.blob >= 0].sum() > 0.4 * (own.blob >= 0).sum() for other in distinct):
            distinct.append(own)
    best, *rivals = (own for own in distinct if own.score >= _RIVAL * distinct[0].score)
    found, in_view = (best.blob >= 0).sum(), _in_view(best.pixels, shape).sum()
    whole = found >= _WHOLE * in_view and all((own.blob >= 0).sum() < found - 2 for own in rivals)
    if not rivals or whole or found < _LEAST_SHARE * in_view:
        return best
    moves = [np.median(np.linalg.norm(own.pixels - rough, axis=1)[own.blob >= 0]) for own in (best, *rivals)]
    if not anchored and min(moves) < _PLAINLY_NEARER * sorted(moves)[1] and min(moves) < spacing / 2:
        return (best, *rivals)[int(np.argmin(moves))]
    raise InputError(f"the target's points fit its dots in {len(moves)} ways, a row or more apart: {_ADVICE[anchored]}")


def misplaced_pick(points: np.ndarray, pixels: np.ndarray, known: np.ndarray, picked: np.ndarray) -> int | None:
    """The worst of (k, 2) `picked` pixels, if the dots that were found put its (k, 3) `known` point elsewhere."""
    found = np.isfinite(pixels).all(1)
    camera = next(polynomial_fits(points[found], pixels[found], known))[0].camera
    miss = np.linalg.norm(camera.project(known) - picked, axis=1)
    spacing = np.median(KDTree(pixels[found]).query(pixels[found], 2)[0][:, 1])
    return int(miss.argmax()) if miss.max() > 0.4 * spacing else None


def suits_mirror_image(image: np.ndarray, points: np.ndarray, view: np.ndarray, pixels: np.ndarray) -> bool:
    """Whether the `view` leads to plainly more than these found `pixels`, once the image is flipped either way."""
    enough = np.isfinite(pixels[:, 0]).sum() / _RIVAL**0.5
    for axis in (1, 0) if enough < _in_view(view, image.shape).sum() else ():
        with contextlib.suppress(InputError):
            if np.isfinite(find_points(np.flip(image, axis), points, [view])[:, 0]).sum() > enough:
                return True
    return False
