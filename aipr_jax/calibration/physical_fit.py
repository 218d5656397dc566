"""Fits physical cameras to markers, with nothing known of the lens or the wall."""

from collections.abc import Iterable, Iterator

import numpy as np

from aipr_jax.calibration.least_squares import STEPS, Prior, fit_with_priors
from aipr_jax.calibration.physical_camera import COUNTS, NAMES, SPREAD, USUAL, PhysicalCamera

EXACT = 1e-4  # pixels: no marker is taken to be better
_FOR_STARTS = 100, 10  # markers, and steps, after which starts are compared
_CYLINDERS = 1.6, 2.5  # first radii, over that of the markers


def affine_view(points: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """(2, 3) pixels per world unit of the parallel view that fits best."""
    return np.linalg.lstsq(points - points.mean(0), pixels - pixels.mean(0), rcond=None)[0].T


def first_optics(
    points: np.ndarray, pixels: np.ndarray, view: np.ndarray, image_shape: tuple[int, ...] | None
) -> list[PhysicalCamera]:
    """The two cameras that resemble a (2, 3) parallel `view`: in a right-handed world, and in a left-handed one."""
    left, strengths, right = np.linalg.svd(view, full_matrices=False)
    centre, across = points.mean(0), left @ right
    size = float(np.sqrt(((points - centre) ** 2).sum(1).mean()))
    corners = np.array([[0, 0], image_shape[::-1]] if image_shape else [pixels.min(0), pixels.max(0)])
    frame = size * strengths[1], pixels.mean(0), corners.mean(0), float(np.linalg.norm(np.ptp(corners, axis=0)) / 2)
    return [
        PhysicalCamera("lens", USUAL, centre, size, np.r_[across, [way * np.cross(*across)]], *frame) for way in (1, -1)
    ]


def free_parameters(optics: PhysicalCamera, stretch: bool = False) -> np.ndarray:
    """The indices in `NAMES` of those that its kind of wall has; with `stretch`, also a scale of z."""
    return np.array([*range(COUNTS[optics.wall]), *[NAMES.index("log_stretch")] * stretch])


def adjust(
    optics: PhysicalCamera,
    points: np.ndarray,
    pixels: np.ndarray,
    *,
    least_noise: float = EXACT,
    stretch: bool = False,
    steps: int = STEPS,
) -> tuple[PhysicalCamera, float]:
    """The likeliest optics near these, and their cost: −2 log of that likelihood. `stretch` frees the scale of z."""
    free = free_parameters(optics, stretch)
    values, cost = fit_with_priors(
        lambda own: optics.with_free(free, own).misses(points, pixels).ravel(),
        lambda own: optics.with_free(free, own).slopes(points, pixels, free),
        optics.values[free],
        Prior(USUAL[free], SPREAD[free]),
        least_noise,
        steps,
    )
    return optics.with_free(free, values), cost


def some_of(count: int, most: int) -> np.ndarray:
    """Indices of up to `most` of `count` things, drawn so that they cannot fall in step with a grid's rows."""
    return np.random.default_rng(0).permutation(count)[:most]


def physical_cameras(
    points: np.ndarray, pixels: np.ndarray, image_shape: tuple[int, ...] | None, *, stretch: bool = False
) -> Iterator[tuple[PhysicalCamera, float]]:
    """`adjust`'s best result with no wall, then with a flat window, then with a cylinder."""
    view, few = affine_view(points, pixels), some_of(len(points), _FOR_STARTS[0])
    both = first_optics(points, pixels, view, image_shape)

    def best(starts: Iterable[PhysicalCamera]) -> tuple[PhysicalCamera, float]:
        tried = (adjust(start, points[few], pixels[few], stretch=stretch, steps=_FOR_STARTS[1]) for start in starts)
        return adjust(min(tried, key=lambda own: own[1])[0], points, pixels, stretch=stretch)

    yield (lens := best(both))
    # An oblique window squeezes the picture along its tilt, and a cylinder widens it across its axis.
    narrow = np.linalg.svd(view)[0][:, 1]
    plain = (
        lens[0]
        ._replace(wall="window")
        .with_values(**dict.fromkeys(NAMES[NAMES.index("principal_column") : COUNTS["lens"]], 0.0))
    )
    yield best(plain.with_values(tilt_x=x, tilt_y=y) for x, y in (0.3 * narrow, -0.3 * narrow))
    local = (points - both[0].centre) @ both[0].axes.T / both[0].size
    radius = np.hypot(local[:, :2] @ (narrow[::-1] * [1, -1]), local[:, 2]).max()
    guess = {"axis_angle": np.arctan2(*narrow[::-1]), "wet_logit": np.log(1 / 7)}  # a camera 6 radii from the axis
    yield best(
        start._replace(wall="cylinder").with_values(**guess, log_distance=np.log(6 * wider * radius))
        for start in both
        for wider in _CYLINDERS
    )


def leverages(
    optics: PhysicalCamera, points: np.ndarray, pixels: np.ndarray, elsewhere: np.ndarray
) -> list[np.ndarray]:
    """The fitted camera's variance, in that of one marker: (n, 2) at the markers, and (m, 2) at other (m, 3) points."""
    free, seen = free_parameters(optics), optics.project(elsewhere)
    known = np.isfinite(seen).all(1)
    slopes = (
        optics.slopes(points, pixels, free),
        optics.slopes(np.r_[points[:1], elsewhere[known]], np.r_[pixels[:1], seen[known]], free),
    )
    noise = np.sqrt((optics.misses(points, pixels) ** 2).mean() + EXACT**2)
    triangle = np.linalg.qr(np.r_[slopes[0], np.diag(noise / SPREAD[free])]).R
    return [(np.linalg.solve(triangle.T, own.T) ** 2).sum(0).reshape(-1, 2) for own in slopes]
