"""The corners of checkerboards and ChArUco boards, found by OpenCV and refined here."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from aipr_jax.errors import InputError

# Each holds the smaller dictionaries of its family.
_DICTIONARIES = "4X4_1000 5X5_1000 6X6_1000 7X7_1000 ARUCO_ORIGINAL APRILTAG_36h11 APRILTAG_25h9 APRILTAG_16h5"
_FEWEST_CORNERS = 8
_DISC = np.array([(x, y) for x in range(-6, 7) for y in range(7) if (y, x) > (0, 0) and x * x + y * y <= 36]) / 6


class Corners(NamedTuple):
    """The corners of a board that were found in one photograph."""

    places: np.ndarray  # (n, 2) on the board, in squares: x to the right and y downwards, seen from the front
    pixels: np.ndarray  # (n, 2) column, row


def opencv() -> Any:
    """The module `cv2`, or an error that says how to install it."""
    try:
        import cv2
    except ImportError as error:
        raise InputError('checkerboards and ChArUco boards need OpenCV: pip install "aipr_jax[boards]"') from error
    return cv2


def _bytes(image: np.ndarray) -> np.ndarray:
    low, high = np.quantile(image, [0.002, 0.998])
    return np.clip(255 * (image - low) / max(high - low, 1e-20), 0, 255).astype(np.uint8)


def _refined(image: np.ndarray, places: np.ndarray, pixels: np.ndarray, clear: float) -> Corners | None:
    """Moves corners to where the image is point-symmetric, within the `clear` share of a square around each."""
    if len(places) < _FEWEST_CORNERS or np.linalg.svd(places - places.mean(0), compute_uv=False)[1] < 1:
        return None
    cell = np.linalg.lstsq(np.c_[places, np.ones(len(places))], pixels, rcond=None)[0][:2]
    arms, start = clear * _DISC @ cell, pixels
    first = np.maximum(pixels.min(0) - 3 * abs(arms).max() - 8, 0).astype(int)
    last = (pixels.max(0) + 3 * abs(arms).max() + 8).astype(int)
    board = image[first[1] : last[1], first[0] : last[0]].astype(float)
    smooth = ndimage.gaussian_filter(board, max(0.7, abs(arms).max() / 8))
    spline = ndimage.spline_filter(smooth, mode="nearest")

    def asymmetry(centres: np.ndarray) -> np.ndarray:
        ahead, behind = (
            ndimage.map_coordinates(spline, (centres[:, None] - first + own).T[::-1], mode="nearest", prefilter=False).T
            for own in (arms, -arms)
        )
        return (ahead - behind) - (ahead - behind) @ arms @ np.linalg.pinv(arms)  # less the slope of the lighting

    for _ in range(5):
        miss = asymmetry(pixels)
        slopes = np.stack([asymmetry(pixels + step) - miss for step in 0.01 * np.eye(2)], -1) / 0.01
        pixels = pixels - (np.linalg.pinv(slopes) @ miss[..., None])[..., 0].clip(-1, 1)
    margin = abs(arms).max(0)
    kept = ((pixels > margin) & (pixels < np.array(image.shape[::-1]) - 1 - margin)).all(1)
    kept &= np.linalg.norm(pixels - start, axis=1) < 0.1 * KDTree(start).query(start, 2)[0][:, 1] + 1
    return Corners(places[kept], pixels[kept]) if kept.sum() >= _FEWEST_CORNERS else None


def checkerboard_corners(image: np.ndarray, squares: tuple[int, int]) -> Corners | None:
    """Of a board of so many squares, or inner corners, if it is wholly in view. It may be counted from any end."""
    cv2, inner = opencv(), (squares[0] - 1, squares[1] - 1)
    flags = cv2.CALIB_CB_LARGER | cv2.CALIB_CB_EXHAUSTIVE
    found, pixels, meta = cv2.findChessboardCornersSBWithMeta(_bytes(image), inner, flags)
    if not found or sorted(meta.shape) not in (sorted(inner), sorted(squares)):
        return None
    pixels = pixels.reshape(*meta.shape, 2).astype(float)
    if (meta.shape[1] > meta.shape[0]) != (squares[0] > squares[1]):
        pixels = pixels.swapaxes(0, 1)
    if (pixels[0, -1] - pixels[0, 0])[0] < 0:
        pixels = pixels[:, ::-1]
    if np.linalg.det([pixels[0, -1] - pixels[0, 0], pixels[-1, 0] - pixels[0, 0]]) < 0:
        pixels = pixels[::-1]
    return _refined(image, np.indices(pixels.shape[:2]).reshape(2, -1)[::-1].T * 1.0, pixels.reshape(-1, 2), 0.35)


def _board(squares: tuple[int, int], share: float, dictionary: Any, legacy: bool) -> Any:
    board = opencv().aruco.CharucoBoard(squares, 1.0, share, dictionary)
    board.setLegacyPattern(legacy)
    return board


def recognise_charuco(images: Iterable[np.ndarray], squares: tuple[int, int]) -> Any:
    """OpenCV's board of so many squares whose dictionary, layout and size of markers the images show."""
    cv2, most, best = opencv(), 0, None
    for image, name in itertools.product(map(_bytes, images), _DICTIONARIES.split()):
        dictionary = cv2.aruco.getPredefinedDictionary(getattr(cv2.aruco, f"DICT_{name}"))
        outlines, numbers, _ = cv2.aruco.ArucoDetector(dictionary).detectMarkers(image)
        known = np.flatnonzero(np.ravel(numbers if len(outlines) else []) < squares[0] * squares[1] // 2)
        if len(known) <= max(most, _FEWEST_CORNERS - 1):
            continue
        outlines = np.reshape(outlines, (-1, 4, 2))[known]
        for layout, legacy in itertools.product((squares, squares[::-1]), (False, True)):
            middles = np.mean(_board(layout, 0.5, dictionary, legacy).getObjPoints(), 1)[np.ravel(numbers)[known], :2]
            onto_board, agree = cv2.findHomography(outlines.mean(1), middles, cv2.RANSAC, 0.2)
            if onto_board is not None and agree.sum() > max(most, 0.8 * len(known)):
                flat = cv2.perspectiveTransform(outlines, onto_board)
                share = float(np.median(np.linalg.norm(flat - np.roll(flat, 1, 1), axis=2)))
                most, best = agree.sum(), _board(layout, min(share, 0.95), dictionary, legacy)
        if most > squares[0] * squares[1] / 3:  # two thirds of its markers
            break
    if best is None:
        raise InputError(
            f"found no ChArUco board of {squares[0]} × {squares[1]} squares: count the squares and not their corners, "
            "and name cameras that look through a mirror with --mirrored"
        )
    return best


def charuco_corners(image: np.ndarray, board: Any) -> Corners | None:
    """Those in view, of a board from `recognise_charuco`."""
    pixels, numbers, *_ = opencv().aruco.CharucoDetector(board).detectBoard(_bytes(image))
    if numbers is None:
        return None
    places = np.reshape(board.getChessboardCorners(), (-1, 3))[np.ravel(numbers), :2].astype(float)
    return _refined(image, places, pixels.reshape(-1, 2).astype(float), 0.55 * (1 - board.getMarkerLength()))


def board_poses(views: list[Corners], image_shape: tuple[int, ...]) -> np.ndarray:
    """(views, 4, 4) rough motions from the board's squares to the axes of the one pinhole that took them all."""
    cv2 = opencv()
    fixed = cv2.CALIB_FIX_PRINCIPAL_POINT | cv2.CALIB_ZERO_TANGENT_DIST | cv2.CALIB_FIX_K2 | cv2.CALIB_FIX_K3
    points = [np.pad(view.places, ((0, 0), (0, 1))).astype(np.float32) for view in views]
    pixels = [view.pixels.astype(np.float32) for view in views]
    lens = np.array(
        [[3 * max(image_shape), 0, image_shape[1] / 2], [0, 3 * max(image_shape), image_shape[0] / 2], [0, 0, 1]]
    )
    *_, turns, moves = cv2.calibrateCamera(
        points, pixels, image_shape[::-1], lens, None, flags=fixed | cv2.CALIB_USE_INTRINSIC_GUESS
    )
    return np.array(
        [np.r_[np.c_[cv2.Rodrigues(r)[0], np.ravel(t)], [[0, 0, 0, 1]]] for r, t in zip(turns, moves, strict=True)]
    )
