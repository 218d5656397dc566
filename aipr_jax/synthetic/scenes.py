"""Random particles, and the images that cameras take of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import gaussian_filter

from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.particles import Particles
from aipr_jax.geometry.rays import across, depth_axes
from aipr_jax.synthetic.spots import draw_spots, draw_turned_spots


@dataclass(frozen=True)
class Conditions:
    """Seeding, optics and sensor."""

    ppp: float = 0.05  # particles per pixel at the middle of an image
    sigma: float = 0.75  # spot width in pixels; 0.75 is an e⁻² diameter of 3
    dimmest: float = 0.5  # brightness is uniform from here to 1
    noise: float = 0.0  # Gaussian, as a fraction of the standard deviation of a fully seeded image
    size_spread: float = 0.0  # relative range of spot widths from particle to particle
    glint: float = 0.0  # log-normal spread of one particle's brightness from camera to camera
    optics_spread: float = 0.0  # relative range of each camera's gain, and of its blur along each axis
    blur: tuple[tuple[float, ...], ...] = ()  # per camera, factors on the spot width along columns and rows
    peak: float = 800.0  # counts at brightness 1
    background: float = 0.0  # counts, uneven across the image; below zero, the black level is clipped
    ceiling: float = 65535.0  # counts at which the sensor saturates
    overfill: int = 0  # voxels by which the particles go on past the volume's sides
    brightness_spread: float = 0.0  # log-normal, on top of `dimmest`
    twinkle: float = 0.0  # log-normal spread of one spot's brightness from frame to frame
    turn: float = 0.0  # degrees by which the axes of `blur` and `astigmatism` are turned; 90 more in each next camera
    defocus: float = 0.0  # relative growth of the spots from the nearest particles to the furthest
    astigmatism: float = 0.0  # the same along one axis, while they shrink as much along the other
    halo: float = 0.0  # share of a spot's light that is spread 2.5 times as wide
    exposure: float = 0.0  # share of the time between frames for which the light is on, so that particles streak
    shot_noise: float = 0.0  # counts per electron
    vibration: float = 0.0  # pixels rms along each axis, for each camera and frame
    warp: float = 0.0  # pixels rms along each axis by which the calibration is off, in waves across the image
    reflections: float = 0.0  # specks per pixel that stay put in each image; with them come glare and hot pixels


LAB = Conditions(noise=0.1, dimmest=0.3, size_spread=0.15, glint=0.15, optics_spread=0.15, background=100.0)


@dataclass(frozen=True, repr=False)
class Scene:
    """One synthetic frame with its truth."""

    cameras: Sequence[Camera]
    grid: Grid
    particles: Particles  # those outside the grid too
    images: np.ndarray  # (cameras, rows, columns) uint16 counts

    def __repr__(self) -> str:
        return f"Scene({self.particles}, images of shape {self.images.shape}, {self.grid})"


def seed_particles(
    cameras: Sequence[Camera], grid: Grid, conditions: Conditions, rng: np.random.Generator
) -> Particles:
    """Uniformly random particles, two voxels clear of the faces unless they overfill the sides."""
    centre = grid.bounds.mean(1)
    axes = depth_axes(list(cameras), centre)
    margins = np.full((3, 2), -2)
    if conditions.overfill:
        margins[across(axes[0])] = conditions.overfill
    lit = grid.widened(margins).bounds
    sides = np.ptp(lit, axis=1)
    pixels_per_volume = [
        abs(np.linalg.det(camera.jacobian(centre)[:, across(axis)])) / sides[axis]
        for camera, axis in zip(cameras, axes, strict=True)
    ]
    count = round(conditions.ppp * np.mean(pixels_per_volume) * sides.prod())
    positions, brightness = rng.uniform(lit[:, 0], lit[:, 1], (count, 3)), rng.uniform(conditions.dimmest, 1, count)
    return Particles(positions, brightness * rng.spawn(1)[0].lognormal(0, conditions.brightness_spread, count))


def _reflections(shape: tuple[int, int], conditions: Conditions, rng: np.random.Generator) -> np.ndarray:
    """Specks, a band of glare and hot pixels, in peaks of the brightest particle."""
    count, (row, column) = round(conditions.reflections * shape[0] * shape[1]), np.indices(shape)
    widths = rng.uniform(0.7, 1.6, (count, 1)).repeat(2, 1)
    image = draw_spots(rng.uniform(0, shape[::-1], (count, 2)), rng.uniform(0.2, 1.2, count), widths, shape)
    beside = row - shape[0] * rng.uniform(0.2, 0.8) - rng.uniform(-0.5, 0.5) * (column - shape[1] / 2)
    image += np.exp(-((beside / rng.uniform(2, 4)) ** 2)) * rng.uniform(0.4, 0.9, shape)
    image.flat[rng.choice(image.size, 1 + count // 12)] += 3
    return image


def _expose(
    path: np.ndarray, peak: np.ndarray, sigma: np.ndarray, turn: float, shape: tuple[int, int], conditions: Conditions
) -> np.ndarray:
    """The spots of particles that move along a (2, n, 2) `path` of pixels while the light is on."""
    steps = int(np.linalg.norm(path[1] - path[0], axis=1).max(initial=0) / (1.5 * conditions.sigma)) + 1
    instants = (path[0] + share * (path[1] - path[0]) for share in (np.arange(steps) + 0.5) / steps)
    image = sum(
        draw_turned_spots(at, peak, sigma, turn, shape) if conditions.turn else draw_spots(at, peak, sigma, shape)
        for at in instants
    ) / np.float64(steps)
    return image + conditions.halo * (gaussian_filter(image, 2.3 * conditions.sigma) - image)


def photograph(
    particles: Particles,
    cameras: Sequence[Camera],
    image_shape: tuple[int, int],
    conditions: Conditions,
    rng: np.random.Generator,
    *,
    instant: np.random.Generator | None = None,
    motion: np.ndarray | float = 0.0,
) -> np.ndarray:
    """(cameras, rows, columns) uint16 counts.

    `rng` draws the optics and the particles' looks, and `instant`, if given, what changes from frame to frame.
    `motion` is the (n, 3) displacement per frame, along which particles streak.
    """
    c, instant, count = conditions, instant or rng, len(particles)
    lasting, passing = rng.spawn(1)[0], instant.spawn(1)[0]
    width = c.sigma * (1 + c.size_spread * rng.uniform(-1, 1, (count, 1)))
    image_std = c.peak * c.sigma * np.sqrt(np.pi * c.ppp * (1 + c.dimmest + c.dimmest**2) / 3)
    row, column = np.indices(image_shape)
    z = particles.positions[:, 2:]
    depth = (z - z.min(initial=np.inf)) / (np.ptp(z) + 1e-30 if count else 1)
    growth = (1 + c.defocus * depth) * (1 + c.astigmatism * np.c_[depth, 1 - depth])
    ends = [particles.positions + side * c.exposure * motion for side in (-0.5, 0.5)]
    images = []
    for j, (camera, own_blur) in enumerate(zip(cameras, c.blur or [(1, 1)] * len(cameras), strict=True)):
        gain, *blur = (1 + c.optics_spread * rng.uniform(-1, 1, 3)) * np.array([1, *own_blur])
        peak = c.peak * gain * particles.intensity * rng.lognormal(0, c.glint, count)
        peak *= passing.lognormal(0, c.twinkle, count) / growth.prod(1)
        path = np.stack([camera.project(at) for at in ends]) + passing.normal(0, c.vibration, 2)
        path += c.warp * np.sqrt(2) * np.sin(path @ lasting.normal(0, 1 / 40, (2, 2)) + lasting.uniform(0, 7, 2))
        image = _expose(path, peak, np.maximum(width * blur * growth, 0.3), c.turn + 90 * j, image_shape, c)
        waves = rng.normal(0, 1 / 250, 2)
        image += c.background * (1 + 0.3 * np.cos(waves[0] * row + waves[1] * column + rng.uniform(0, 2 * np.pi)))
        if c.reflections:
            image += c.peak * _reflections(image_shape, c, lasting)
        images.append(image + instant.normal(0, np.sqrt((c.noise * image_std) ** 2 + c.shot_noise * image.clip(0))))
    return np.rint(images).clip(0, c.ceiling).astype(np.uint16)


def make_scene(
    cameras: Sequence[Camera],
    grid: Grid,
    image_shape: tuple[int, int],
    conditions: Conditions,
    seed: int | Sequence[int] = 0,
) -> Scene:
    """One random frame, with images of (rows, columns).

    >>> import aipr_jax as ap
    >>> grid = ap.Grid.centred((20, 30, 40))
    >>> cameras, image_shape = ap.make_rig(grid)
    >>> scene = make_scene(cameras, grid, image_shape, Conditions(ppp=0.05, noise=0.1))
    >>> scene.particles, scene.images.shape
    (Particles(41), (4, 64, 64))
    """
    rng = np.random.default_rng(seed)
    particles = seed_particles(cameras, grid, conditions, rng)
    return Scene(cameras, grid, particles, photograph(particles, cameras, image_shape, conditions, rng))


def make_recording(
    cameras: Sequence[Camera],
    grid: Grid,
    image_shape: tuple[int, int],
    conditions: Conditions,
    flow: Callable[[np.ndarray], np.ndarray],
    frames: int,
    seed: int = 0,
) -> list[Scene]:
    """Successive frames of the same particles, through the same optics.

    `flow` gives the displacement per frame of (n, 3) points, in world units. Particles that leave come in opposite.
    """
    particles, scenes = seed_particles(cameras, grid, conditions, np.random.default_rng(seed)), []
    low, size = particles.positions.min(0), np.ptp(particles.positions, axis=0)
    for frame in range(frames):
        motion, lasting, instant = flow(particles.positions), *map(np.random.default_rng, ([seed, 1], [seed, 2, frame]))
        images = photograph(particles, cameras, image_shape, conditions, lasting, instant=instant, motion=motion)
        scenes.append(Scene(cameras, grid, particles, images))
        particles = replace(particles, positions=(particles.positions + motion - low) % size + low)
    return scenes
