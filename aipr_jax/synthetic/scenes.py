"""Random particles, and the images that cameras take of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import erf

from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.particles import Particles
from aipr_jax.geometry.rays import across, depth_axes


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
    background: float = 0.0  # counts, uneven across the image
    ceiling: float = 65535.0  # counts at which the sensor saturates
    overfill: int = 0  # voxels by which the particles go on past the volume's sides


LAB = Conditions(noise=0.1, dimmest=0.3, size_spread=0.15, glint=0.15, optics_spread=0.15, background=100.0)


@dataclass(frozen=True)
class Scene:
    cameras: Sequence[Camera]
    grid: Grid
    particles: Particles  # those outside the grid too
    images: np.ndarray  # (cameras, rows, columns) uint16 counts


def draw_spots(pixels: np.ndarray, peak: np.ndarray, sigma: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """A (rows, columns) sum of Gaussian spots at (n, 2) pixels, integrated over each pixel.

    `sigma` is (n, 2), along columns and rows, and includes the blur of the pixel itself.
    """
    reach = int(np.ceil(4 * sigma.max(initial=0)))
    near = ((pixels > -reach) & (pixels < np.array(shape[::-1]) + reach - 1)).all(1)
    pixels, peak, sigma = pixels[near], peak[near], sigma[near, :, None]
    first = np.rint(pixels).astype(int) - reach
    edges = first[..., None] + np.arange(2 * reach + 2) - 0.5 - pixels[..., None]
    profile = np.diff(erf(edges / np.sqrt(2 * sigma**2 - 1 / 6))) * sigma * np.sqrt(np.pi / 2)
    rows, columns = (side + 4 * reach for side in shape)
    at = first[..., None] + 2 * reach + np.arange(2 * reach + 1)
    index = at[:, 1, :, None] * columns + at[:, 0, None, :]
    value = (peak[:, None] * profile[:, 1])[:, :, None] * profile[:, 0, None, :]
    padded = np.bincount(index.ravel(), value.ravel(), rows * columns).reshape(rows, columns).astype(float)
    return padded[2 * reach : 2 * reach + shape[0], 2 * reach : 2 * reach + shape[1]]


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
    return Particles(rng.uniform(lit[:, 0], lit[:, 1], (count, 3)), rng.uniform(conditions.dimmest, 1, count))


def photograph(
    particles: Particles,
    cameras: Sequence[Camera],
    image_shape: tuple[int, int],
    conditions: Conditions,
    rng: np.random.Generator,
) -> np.ndarray:
    """(cameras, rows, columns) uint16 counts."""
    c = conditions
    width = c.sigma * (1 + c.size_spread * rng.uniform(-1, 1, (len(particles), 1)))
    image_std = c.peak * c.sigma * np.sqrt(np.pi * c.ppp * (1 + c.dimmest + c.dimmest**2) / 3)
    row, column = np.indices(image_shape)
    images = []
    for camera, own_blur in zip(cameras, c.blur or [(1, 1)] * len(cameras), strict=True):
        gain, *blur = (1 + c.optics_spread * rng.uniform(-1, 1, 3)) * np.array([1, *own_blur])
        peak = c.peak * gain * particles.intensity * rng.lognormal(0, c.glint, len(particles))
        image = draw_spots(camera.project(particles.positions), peak, np.maximum(width * blur, 0.3), image_shape)
        waves = rng.normal(0, 1 / 250, 2)
        image += c.background * (1 + 0.3 * np.cos(waves[0] * row + waves[1] * column + rng.uniform(0, 2 * np.pi)))
        images.append(image + rng.normal(0, c.noise * image_std, image_shape))
    return np.rint(images).clip(0, c.ceiling).astype(np.uint16)


def make_scene(
    cameras: Sequence[Camera],
    grid: Grid,
    image_shape: tuple[int, int],
    conditions: Conditions,
    seed: int | Sequence[int] = 0,
) -> Scene:
    """One random frame."""
    rng = np.random.default_rng(seed)
    particles = seed_particles(cameras, grid, conditions, rng)
    return Scene(cameras, grid, particles, photograph(particles, cameras, image_shape, conditions, rng))
