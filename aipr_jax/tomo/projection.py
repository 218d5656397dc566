"""Volumes to images and back (AI-PR eq. 2-4)."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from aipr_jax.imaging.filters import gaussian_blur
from aipr_jax.imaging.sampling import bilinear
from aipr_jax.tomo.projector import CameraRays, Projector, Sweep
from aipr_jax.tomo.sweep import from_slab, integrate, spread, to_slab
from aipr_jax.tracing import check_shape

_BESIDE = 1e-3  # pixels: well over float32's rounding of a position, and too little to blur


def match_voxels(images: Array, projector: Projector) -> Array:
    """Blurs (cameras, rows, columns) images to the voxels' resolution, where that is coarser than the pixels'."""
    if not projector.blur_reach:
        return images
    return jax.vmap(gaussian_blur, (0, 0, None))(images, projector.blur, projector.blur_reach)


def _at_rays(image: Array, view: CameraRays, projector: Projector) -> Array:
    """A symmetric rig puts whole rows of rays on the interpolation's kinks. Traced cameras get the mean slope there."""
    if projector.validity is None:
        return bilinear(image, *view.pixels)
    return (bilinear(image, *(view.pixels - _BESIDE)) + bilinear(image, *(view.pixels + _BESIDE))) / 2


@jax.jit
def project(volume: Array, projector: Projector) -> Array:
    """A (z, y, x) volume to (cameras, rows, columns) images. A voxel in view adds its value to an image's sum."""
    check_shape("a volume (z, y, x)", volume, projector.shape)
    images = jnp.zeros(projector.images_shape, jnp.float32)
    for sweep in projector.sweeps:
        drawn = _project_sweep(volume.astype(jnp.float32), sweep, projector)
        images = images.at[jnp.array(sweep.cameras)].set(drawn)
    return projector.if_valid(match_voxels(images, projector))


def _project_sweep(volume: Array, sweep: Sweep, projector: Projector) -> Array:
    slab, blank = to_slab(volume, sweep.layout), jnp.zeros(projector.images_shape[1:], jnp.float32)

    def draw(view: CameraRays) -> Array:
        splat = jax.linear_transpose(lambda image: _at_rays(image, view, projector), blank)
        return splat(integrate(view.unhidden(slab, sweep.layout), view.to_voxels, sweep.layout))[0]

    return lax.map(jax.checkpoint(draw, prevent_cse=False), sweep.views)


@jax.jit
def back_project(images: Array, projector: Projector) -> Array:
    """The adjoint of `project`: each voxel's image values, summed over the cameras, as (z, y, x)."""
    projector.check_images(images)
    images = match_voxels(images.astype(jnp.float32), projector)
    return projector.if_valid(
        sum((_back_project_sweep(images, sweep, projector) for sweep in projector.sweeps), jnp.float32(0))
    )


def _back_project_sweep(images: Array, sweep: Sweep, projector: Projector) -> Array:
    def add(slab: Array, camera: tuple[Array, CameraRays]) -> tuple[Array, None]:
        image, view = camera
        values = spread(_at_rays(image, view, projector), view.to_rays, sweep.layout)
        return slab + view.unhidden(values, sweep.layout), None

    cameras = images[jnp.array(sweep.cameras)], sweep.views
    slab, _ = lax.scan(jax.checkpoint(add, prevent_cse=False), jnp.zeros(sweep.layout.slab, jnp.float32), cameras)
    return from_slab(slab, sweep.layout)
