"""Volumes to images and back (AI-PR eq. 2-4)."""

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from aipr_jax.imaging.filters import gaussian_blur
from aipr_jax.imaging.sampling import bilinear
from aipr_jax.tomo.projector import CameraRays, Projector, Sweep
from aipr_jax.tomo.sweep import from_slab, integrate, spread, to_slab


def match_voxels(images: Array, projector: Projector) -> Array:
    """Blurs (cameras, rows, columns) images to the voxels' resolution, where that is coarser than the pixels'."""
    if not projector.blur_reach:
        return images
    return jax.vmap(gaussian_blur, (0, 0, None))(images, projector.blur, projector.blur_reach)


@jax.jit
def project(volume: Array, projector: Projector) -> Array:
    """A (z, y, x) volume to (cameras, rows, columns) images. A voxel in view adds its value to an image's sum."""
    chex.assert_shape(volume, projector.shape)
    images = jnp.zeros(projector.images_shape, jnp.float32)
    for sweep in projector.sweeps:
        drawn = _project_sweep(volume.astype(jnp.float32), sweep, images[0])
        images = images.at[jnp.array(sweep.cameras)].set(drawn)
    return match_voxels(images, projector)


def _project_sweep(volume: Array, sweep: Sweep, blank: Array) -> Array:
    slab = to_slab(volume, sweep.layout)

    def draw(view: CameraRays) -> Array:
        splat = jax.linear_transpose(lambda image: bilinear(image, *view.pixels), blank)
        return splat(integrate(view.unhidden(slab, sweep.layout), view.to_voxels, sweep.layout))[0]

    return lax.map(draw, sweep.views)


@jax.jit
def back_project(images: Array, projector: Projector) -> Array:
    """The adjoint of `project`: each voxel's image values, summed over the cameras, as (z, y, x)."""
    chex.assert_shape(images, projector.images_shape)
    images = match_voxels(images.astype(jnp.float32), projector)
    return sum((_back_project_sweep(images, sweep) for sweep in projector.sweeps), jnp.float32(0))


def _back_project_sweep(images: Array, sweep: Sweep) -> Array:
    def add(slab: Array, camera: tuple[Array, CameraRays]) -> tuple[Array, None]:
        image, view = camera
        return slab + view.unhidden(
            spread(bilinear(image, *view.pixels), view.to_rays, sweep.layout), sweep.layout
        ), None

    slab, _ = lax.scan(add, jnp.zeros(sweep.layout.slab, jnp.float32), (images[jnp.array(sweep.cameras)], sweep.views))
    return from_slab(slab, sweep.layout)
