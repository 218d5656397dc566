"""What the fit knows before it sees a frame, and how it takes a frame in.

Lengths are in units of about a pixel, and light in typical particles' peaks. "Cover" is particles per pixel times
the spots' sigma². Constants without another origin were set by trial on synthetic scenes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from aipr_jax.fit.model import IMAGE_TERMS, VOLUME_TERMS, Frame, Optics
from aipr_jax.fit.search import SEGMENT
from aipr_jax.fit.spots import WINDOWS
from aipr_jax.geometry.camera import Camera, stack_cameras
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.rays import pixels_per_voxel
from aipr_jax.geometry.shadows import Shadows
from aipr_jax.imaging.filters import gaussian_blur
from aipr_jax.imaging.levels import Levels
from aipr_jax.imaging.spot_statistics import SpotStatistics, count_spots, find_light

_WINDOW_SIGMAS = 6.5  # across a drawn spot, whose rim is then at 0.5 % of its peak
_SPOT_ROOM = 3  # pixels around the lit region, since a spot reaches past its centre
_CLEAR_AREA = 80  # sigmas²: a circle of five sigmas, which a place far from any spot must have empty
_USUAL_SIGMA, _USUAL_CAMERAS = 0.75, 4  # of the rig that published seeding limits refer to
_PEAK_NOISE, _SPARSE_RELIEF = 1.3, 0.2  # what sharpening makes of a peak's noise, and how much less if all is sparse
_FEW_PARTNERS = 0.03  # particles per pixel of a line of sight's image, below which two lines seldom meet by chance
_VISIBLE_BLUR = 0.7  # sigmas: the square of a spot, which weighs its pixels, is this wide

# The standard deviations of the logarithms of size and flicker.
_FIRST_SPREADS, _LEAST_SPREAD = (0.05, 0.1), 0.015
_MOST_SPREAD = (0.03, 0.06, 0.16, 0.2), (0.5, 0.25, 0.25, _LEAST_SPREAD)  # crowdings, and the limit at each
# That of disparity, in pixels.
_DISPARITY_BY_COVER = 0.005  # the upper limit times the cover
_DISPARITY_LIMITS = 0.02, 0.5  # bounds on the upper limit
_LEAST_DISPARITY, _SPARSE_DISPARITY = 0.01, 0.8  # the lower limit; and its share of the upper, where all is sparse
# The chance that is accepted of merging a particle with a real neighbour: this much, and more with the misfit.
_MERGE_RISK, _RISK_PER_MISFIT, _MOST_MISFIT = 0.004, 0.07, 0.25
_MERGE_SIGMAS, _MERGE_DISPARITIES = (0.8, 2.2), 5  # bounds on the radius; the upper is at least so many disparities
# The less noise there is to amplify, the harder the residual can be sharpened.
_BLUR, _BLUR_PER_NOISE, _MOST_BLUR = 0.9, 3, 1.33  # sigmas
_SHARPENING, _SHARPENING_RANGE = 0.98, (0.4, 0.95)  # share of the blurred residual that is taken away
_EASING_PER_NOISE, _SPARSE_EASING = 2.2, 3  # by which that falls; and so much more, where all is sparse


def crowding_of(ppp: float, sigma: float, cameras: int) -> float:
    """A seeding, as the particles per pixel that would be as hard for four cameras and 3-pixel spots."""
    return float(ppp * max(sigma / _USUAL_SIGMA, 1) ** 2 * (_USUAL_CAMERAS - 1) / (cameras - 1))


@dataclass(frozen=True)
class FitRig:
    """The cameras in the fit's coordinates, and the light, noise and seeding of their images."""

    space: Grid  # its voxel indices are the fit's coordinates, about one per pixel
    cameras: Camera  # stacked, in those coordinates
    box: np.ndarray  # (3, 2) where particles may lie
    metric: np.ndarray  # (3, 3) takes a small displacement to one whose length is its rms in the images
    depth: float  # length of a line of sight through the middle of the box
    segments: int  # of the longest line of sight
    valid: np.ndarray  # (cameras, rows, columns)
    on_volume: np.ndarray  # the pixels by which the fit judges itself
    levels: Levels
    spots: SpotStatistics
    shadows: Shadows | None = None  # in those coordinates

    @property
    def noise(self) -> np.ndarray:
        """(cameras,) as a share of a typical particle's peak."""
        return self.levels.noise / self.levels.peak / self.spots.peak

    @property
    def ceiling(self) -> float:
        """Where the first camera saturates, on the same scale."""
        return float(np.min(self.levels.ceiling / self.levels.peak / self.spots.peak))

    @property
    def sigma(self) -> float:
        """The spots' mean width, in pixels."""
        return float(self.spots.sigma.mean())

    @property
    def sparseness(self) -> float:
        """The share of an image that is far from any spot."""
        return float(np.exp(-_CLEAR_AREA * self.spots.ppp.mean() * self.sigma**2))

    @property
    def brightness_noise(self) -> np.ndarray:
        """(cameras,) standard deviation of a lone spot's peak, as one camera measures it."""
        return (_PEAK_NOISE - _SPARSE_RELIEF * self.sparseness) * self.noise / np.sqrt(np.pi * self.spots.sigma.prod(0))

    @property
    def crowding(self) -> float:
        """`crowding_of` these images."""
        return crowding_of(self.spots.ppp.mean(), self.sigma, len(self.valid))

    @property
    def spread_range(self) -> tuple[float, float]:
        """Of size and flicker. In crowded images, such freedom would let ghosts pass for particles."""
        return _LEAST_SPREAD, float(np.interp(self.crowding, *_MOST_SPREAD))

    @property
    def disparity_range(self) -> tuple[float, float]:
        """Pixels. The sparser the particles, the further a spot can be from its place and still be unmistakable."""
        widest = float(
            np.clip(_DISPARITY_BY_COVER / max(self.spots.ppp.mean() * self.sigma**2, 1e-9), *_DISPARITY_LIMITS)
        )
        return max(_LEAST_DISPARITY, _SPARSE_DISPARITY * widest * self.sparseness), widest

    @property
    def expected_count(self) -> float:
        """The particles that an image shows."""
        return float(self.spots.number.mean())

    def merge_radius(self, misfit_share: float) -> float:
        """Pixels, rms over the cameras, within which two particles are taken for one.

        An imperfect spot model splits particles in two, and so does noise. The worse the misfit, as a share
        of the light, the greater the chance that is accepted of merging a real neighbour.
        """
        density = max(
            self.spots.ppp.mean() / self.depth,
            self.expected_count / np.maximum(np.ptp(self.box, axis=1) - 2 * _SPOT_ROOM, 1).prod(),
        )
        density /= np.linalg.det(self.metric)
        risk = _MERGE_RISK + _RISK_PER_MISFIT * min(misfit_share, _MOST_MISFIT)
        least, most = (sigmas * self.sigma for sigmas in _MERGE_SIGMAS)
        rare = (risk / (4 / 3 * np.pi * density)) ** (1 / 3)
        return float(np.clip(rare, least, max(most, _MERGE_DISPARITIES * self.disparity_range[0])))

    @property
    def fewest_views(self) -> int:
        """Three cameras must see a particle, unless two lines of sight hardly ever meet by chance."""
        return 2 if len(self.valid) == 2 or self.spots.ppp.mean() * self.depth < _FEW_PARTNERS else 3

    def first_optics(self) -> Optics:
        """Upright spots of the measured widths, alike throughout the volume."""
        sigma = np.zeros((*self.spots.sigma.shape, VOLUME_TERMS), np.float32)
        sigma[..., 0] = np.log(self.spots.sigma)
        return Optics(
            sigma,
            np.zeros_like(sigma[0]),
            *(np.zeros((len(self.valid), count), np.float32) for count in (IMAGE_TERMS, 2)),
            *np.array([*np.clip(_FIRST_SPREADS, *self.spread_range), np.mean(self.disparity_range)], np.float32),
        )


def window_for(sigma: float) -> int:
    """The pixels across a spot that is drawn."""
    return next((width for width in WINDOWS if width >= _WINDOW_SIGMAS * sigma), WINDOWS[-1])


def make_fit_rig(
    cameras: Sequence[Camera],
    lit: Grid,
    valid: np.ndarray,
    on_volume: np.ndarray,
    levels: Levels,
    spots: SpotStatistics,
) -> FitRig:
    """`lit` must hold every particle whose light falls on the pixels `on_volume`."""
    centre = lit.bounds.mean(1)
    space = Grid((1, 1, 1), tuple(centre), lit.voxel_size / pixels_per_voxel(cameras, lit))
    cameras = [camera.in_voxels(space) for camera in cameras]
    box = space.to_voxels(lit.bounds.T).T + np.array([-_SPOT_ROOM, _SPOT_ROOM])
    slopes = np.stack([camera.jacobian(np.zeros(3)) for camera in cameras])
    directions = np.stack([camera.direction(np.zeros(3)) for camera in cameras])
    chords = (np.ptp(box, axis=1) / np.maximum(abs(directions), 1e-9)).min(1)
    longest = (np.linalg.norm(slopes @ directions.T, axis=1) * chords).max()
    metric = np.linalg.cholesky((slopes.mT @ slopes).mean(0)).T
    segments = int(np.ceil(longest / SEGMENT))
    return FitRig(
        space,
        stack_cameras(cameras),
        box.astype(np.float32),
        metric,
        float(chords.mean()),
        segments,
        valid,
        on_volume,
        levels,
        spots,
    )


def take_frame(above: Array, saturated: np.ndarray, rig: FitRig) -> tuple[FitRig, Frame, Array]:
    """From (cameras, rows, columns) counts `above` the background, and a mask of that shape: the rig with their
    seeding, their `Frame`, and its lit pixels.
    """
    levels, spots = rig.levels, rig.spots
    signal, usable, near = find_light(above, rig.valid, levels)
    lit, window = np.asarray(near) & rig.on_volume, window_for(spots.sigma.max())
    (number, _), (_, ppp) = (
        count_spots(signal, levels.noise / levels.peak, mask, spots.sigma, spots.peak) for mask in (near, lit)
    )
    signal, visible, usable, clipped, lit = _canvases(signal, (usable, saturated, lit), spots, window)
    rig = replace(rig, spots=jax.device_get(spots._replace(number=number, ppp=ppp)))
    noise = rig.noise.mean()
    blur = jnp.float32(rig.sigma * min(_MOST_BLUR, _BLUR + _BLUR_PER_NOISE * noise))
    easing = (_EASING_PER_NOISE + _SPARSE_EASING * rig.sparseness) * noise
    sharpening = jnp.float32(np.clip(_SHARPENING - easing, *_SHARPENING_RANGE))
    box = jnp.asarray(rig.box)
    return (
        rig,
        Frame(signal, usable, clipped, visible, rig.cameras, box, blur, sharpening, rig.shadows, window, False),
        lit,
    )


def suited_to(
    frame: Frame, lit: Array, rig: FitRig, shift: np.ndarray, window: int, tilted: bool
) -> tuple[Frame, Array]:
    """A frame and its lit pixels, for images that lie (cameras, 2) pixels off, and spots that need this `window`."""
    each = (Camera(*(array[j] for array in rig.cameras)).shifted(own) for j, own in enumerate(shift))
    frame = replace(frame, cameras=stack_cameras(list(each)), tilted=tilted)
    if not (more := window - frame.window):
        return frame, lit
    signal, usable, saturated, visible, lit = (
        jnp.pad(canvas, ((0, 0), (more, more), (more, more)))
        for canvas in (frame.signal, frame.usable, frame.saturated, frame.visible, lit)
    )
    return replace(frame, signal=signal, usable=usable, saturated=saturated, visible=visible, window=window), lit


@jax.jit(static_argnames="window")
def _canvases(signal: Array, masks: tuple[Array, ...], spots: SpotStatistics, window: int) -> list[Array]:
    """The signal in single particles' peaks, the first mask blurred by a spot, and all the masks."""
    signal, *padded = (jnp.pad(array, ((0, 0), (window, window), (window, window))) for array in (signal, *masks))
    visible = gaussian_blur(padded[0].astype(jnp.float32), _VISIBLE_BLUR * spots.sigma.mean(), 2)
    return [signal / spots.peak[:, None, None], visible, *padded]
