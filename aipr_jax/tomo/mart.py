"""The multiplicative reconstructions: MLOS, MART and SF-MART.

Images are (cameras, rows, columns) with the background removed. Negative and non-finite pixels count as dark.
A camera has no say on voxels that it does not see, and voxels that fewer than two cameras see come out as zero.
"""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from aipr_jax.imaging.filters import convolve
from aipr_jax.imaging.sampling import bicubic
from aipr_jax.tomo.projection import match_voxels
from aipr_jax.tomo.projector import CameraRays, Projector, Sweep
from aipr_jax.tomo.sweep import SweepShapes, from_slab, integrate, smooth_planes, spread, to_slab

# Cancels the blur of going from pixels to rays to voxels, which would otherwise cost 0.02 of Q.
_UNDO_INTERPOLATION = (-0.1, 1.2, -0.1)
_BRIGHTEST_RAY = 1024.0  # puts voxels near the top of float16's range

Rays = list[Array]  # per sweep, (cameras, rows, columns)


def rays_of(images: Array, projector: Projector) -> Rays:
    """Each ray's image value."""
    chex.assert_shape(images, projector.images_shape)
    images = match_voxels(jnp.where(jnp.isfinite(images) & (images > 0), images, 0).astype(jnp.float32), projector)
    images = convolve(images, _UNDO_INTERPOLATION)

    def sample(sweep: Sweep) -> Array:
        values = lax.map(lambda one: bicubic(one[0], *one[1]), (images[jnp.array(sweep.cameras)], sweep.views.pixels))
        return jnp.where(sweep.views.usable, jnp.maximum(values, 0), 0)

    return [sample(sweep) for sweep in projector.sweeps]


def _multiply(
    slab: Array,
    rays: Rays,
    projector: Projector,
    factor: Callable[[Array, Array, CameraRays, SweepShapes], tuple[Array, Array]],
) -> Array:
    """Camera by camera, multiplies the slab by the back-projection of `factor(slab, rays, view, layout)`.

    That gives a value for each ray, and one for the voxels that the camera does not see.
    """

    def through(slab: Array, sweep: Sweep, values: Array) -> Array:
        def update(slab: Array, camera: tuple[Array, CameraRays]) -> tuple[Array, None]:
            values, view = camera
            seen, unseen = factor(slab, values, view, sweep.layout)
            factors = spread(jnp.where(view.usable, seen, unseen), view.to_rays, sweep.layout)
            product = slab * view.unhidden(factors, sweep.layout, unseen)
            largest = float(jnp.finfo(slab.dtype).max)
            return jnp.where(product < largest, product, largest).astype(slab.dtype), None

        return lax.scan(update, slab, (values, sweep.views))[0]

    home = projector.sweeps[0].layout
    slab = through(slab, projector.sweeps[0], rays[0])
    for sweep, values in zip(projector.sweeps[1:], rays[1:], strict=True):
        turned = through(to_slab(from_slab(slab, home), sweep.layout), sweep, values)
        slab = to_slab(from_slab(turned, sweep.layout), home)
    return slab


def line_of_sight_product(start: Array, rays: Rays, projector: Projector, power: float) -> Array:
    """The slab `start` times every camera's ray values to the `power`; an unseen ray gives its camera's mean."""

    def factor(_slab: Array, values: Array, view: CameraRays, _layout: SweepShapes) -> tuple[Array, Array]:
        values = values**power
        return values, values.sum() / jnp.maximum(view.usable.sum(), 1)

    return _multiply(start, rays, projector, factor)


def mart_iteration(slab: Array, rays: Rays, projector: Projector, relaxation: float = 1.0) -> Array:
    """One multiplicative correction of a slab by every camera in turn."""

    def factor(slab: Array, values: Array, view: CameraRays, layout: SweepShapes) -> tuple[Array, Array]:
        measured = values * view.area * view.share
        predicted = jnp.where(view.usable, integrate(view.unhidden(slab, layout), view.to_voxels, layout), 0)
        # Unseen rays follow the overall ratio, or a camera's gain would tilt the balance of seen and unseen voxels.
        overall = jnp.where(predicted > 0, measured, 0).sum() / jnp.maximum(predicted.sum(), 1e-30)
        ratio = measured / (predicted + 1e-8 * predicted.max() + 1e-30)
        return jnp.minimum(ratio, 1e30) ** relaxation, overall**relaxation

    return _multiply(slab, rays, projector, factor)


def finish(slab: Array, projector: Projector) -> Array:
    """A slab as a (z, y, x) volume, without the voxels that a single camera sees."""
    return from_slab(jnp.where(projector.seen_by > 1, slab.astype(jnp.float32), 0), projector.sweeps[0].layout)


@jax.jit(static_argnames="geometric_mean")
def mlos(images: Array, projector: Projector, *, geometric_mean: bool = False) -> Array:
    """Multiplicative line of sight (AI-PR eq. 10): (z, y, x) product of the image values that each voxel maps to.

    `geometric_mean` first takes each image's root by the number of cameras, so the result scales like the images.
    """
    power = 1 / len(images) if geometric_mean else 1
    slab = line_of_sight_product(
        (projector.seen_by > 1).astype(jnp.float32), rays_of(images, projector), projector, power
    )
    return from_slab(slab, projector.sweeps[0].layout)


@jax.jit(static_argnames=("relaxation", "smoothing", "storage"))
def sf_mart(
    images: Array,
    projector: Projector,
    *,
    iterations: int = 10,
    smoothing: float = 0.16,
    relaxation: float = 1.0,
    storage: DTypeLike = jnp.float16,
) -> Array:
    """Spatially filtered MART (Discetti, Natale and Astarita 2013) from an MLOS start; returns (z, y, x).

    Between iterations, planes across the depth axis are filtered with (smoothing, 1 − 2 smoothing, smoothing) both
    ways. Each update takes one whole camera; `relaxation` is its exponent. Arithmetic and result are float32, but
    between updates the volume is kept as `storage`: the default saves a fifth of the time and half the memory,
    for rounding of about 0.1 % in a voxel.
    """
    rays = rays_of(images, projector)
    unit = jnp.maximum(jnp.stack([values.max() for values in rays]).max(), 1e-30) / _BRIGHTEST_RAY
    rays = [values / unit for values in rays]

    def iterate(iteration: Array, slab: Array) -> Array:
        if smoothing:
            slab = jnp.where(projector.seen_by > 0, smooth_planes(slab, smoothing * (iteration > 0)), 0).astype(storage)
        return mart_iteration(slab, rays, projector, relaxation)

    start = line_of_sight_product((projector.seen_by > 0).astype(storage), rays, projector, 1 / len(images))
    return unit * finish(lax.fori_loop(0, iterations, iterate, start), projector)


def mart(
    images: Array,
    projector: Projector,
    *,
    iterations: int = 10,
    relaxation: float = 1.0,
    storage: DTypeLike = jnp.float16,
) -> Array:
    """The multiplicative algebraic reconstruction technique: `sf_mart` without its filter."""
    return sf_mart(images, projector, iterations=iterations, smoothing=0.0, relaxation=relaxation, storage=storage)
