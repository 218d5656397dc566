"""The multiplicative reconstructions: MLOS, MART and SF-MART.

Images are (cameras, rows, columns) with the background removed. Negative and non-finite pixels count as dark.
A camera has no say on voxels that it does not see, and voxels that fewer than two cameras see come out as zero.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from aipr_jax.errors import InputError
from aipr_jax.imaging.filters import convolve
from aipr_jax.imaging.sampling import bicubic
from aipr_jax.tomo.projection import match_voxels
from aipr_jax.tomo.projector import CameraRays, Projector, Sweep
from aipr_jax.tomo.sweep import SweepShapes, from_slab, integrate, smooth_planes, spread, to_slab
from aipr_jax.tracing import differentiated_as, namespace, power

# Cancels the blur of going from pixels to rays to voxels, which would otherwise cost 0.02 of Q.
_UNDO_INTERPOLATION = (-0.1, 1.2, -0.1)
_BRIGHTEST_RAY = 1024.0  # puts voxels near the top of float16's range
_DARKEST_RAY = 1e-8  # of the brightest predicted one: added to each, it bounds a correction
_ROUNDING = 1e-5  # of the brightest ray: a darker one gets no derivative, which a root would make huge
_TINY = 1e-15  # added to divisors; its square, in their derivatives, is still a float32

Rays = list[Array]  # per sweep, (cameras, rows, columns)


def rays_of(images: Array, projector: Projector) -> Rays:
    """Each ray's image value."""
    projector.check_images(images)
    images = match_voxels(jnp.where(jnp.isfinite(images) & (images > 0), images, 0).astype(jnp.float32), projector)
    images = convolve(images, _UNDO_INTERPOLATION)

    def sample(sweep: Sweep) -> Array:
        values = lax.map(lambda one: bicubic(one[0], *one[1]), (images[jnp.array(sweep.cameras)], sweep.views.pixels))
        values = jnp.where(values > _ROUNDING * values.max(), values, lax.stop_gradient(values))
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

        return lax.scan(jax.checkpoint(update, prevent_cse=False), slab, (values, sweep.views))[0]

    home = projector.sweeps[0].layout
    slab = through(slab, projector.sweeps[0], rays[0])
    for sweep, values in zip(projector.sweeps[1:], rays[1:], strict=True):
        turned = through(to_slab(from_slab(slab, home), sweep.layout), sweep, values)
        slab = to_slab(from_slab(turned, sweep.layout), home)
    return slab


def _raised(values: Array, exponent: ArrayLike | None) -> Array:
    return values if exponent is None else power(values, exponent)


def line_of_sight_product(start: Array, rays: Rays, projector: Projector, exponent: float | None) -> Array:
    """The slab `start` times every camera's ray values to the `exponent`; an unseen ray gives its camera's mean."""

    def factor(_slab: Array, values: Array, view: CameraRays, _layout: SweepShapes) -> tuple[Array, Array]:
        values = _raised(values, exponent)
        return values, values.sum() / jnp.maximum(view.usable.sum(), 1)

    return _multiply(start, rays, projector, factor)


def mart_iteration(slab: Array, rays: Rays, projector: Projector, relaxation: ArrayLike | None = None) -> Array:
    """One multiplicative correction of a slab by every camera in turn. No `relaxation` is the same as 1."""

    def factor(slab: Array, values: Array, view: CameraRays, layout: SweepShapes) -> tuple[Array, Array]:
        measured = values * view.area * view.share
        predicted = jnp.where(view.usable, integrate(view.unhidden(slab, layout), view.to_voxels, layout), 0)
        # Unseen rays follow the overall ratio, or a camera's gain would tilt the balance of seen and unseen voxels.
        overall = jnp.where(predicted > 0, measured, 0).sum() / jnp.maximum(predicted.sum(), _TINY)
        ratio = measured / (predicted + _DARKEST_RAY * lax.stop_gradient(predicted).max() + _TINY)
        return _raised(ratio, relaxation), _raised(overall, relaxation)

    return _multiply(slab, rays, projector, factor)


def finish(slab: Array, projector: Projector) -> Array:
    """A slab as a (z, y, x) volume, without the voxels that a single camera sees."""
    seen = jnp.where(projector.seen_by > 1, slab.astype(jnp.float32), 0)
    return projector.if_valid(from_slab(seen, projector.sweeps[0].layout))


@jax.jit(static_argnames="geometric_mean")
def mlos(images: Array, projector: Projector, *, geometric_mean: bool = False) -> Array:
    """Multiplicative line of sight (AI-PR eq. 10): (z, y, x) product of the image values that each voxel maps to.

    `geometric_mean` first takes each image's root by the number of cameras, so the result scales like the images.
    """
    rays, start = rays_of(images, projector), (projector.seen_by > 1).astype(jnp.float32)
    slab = line_of_sight_product(start, rays, projector, 1 / len(images) if geometric_mean else None)
    return projector.if_valid(from_slab(slab, projector.sweeps[0].layout))


def _iterate(
    images: Array, projector: Projector, smoothing: Any, relaxation: Any, iterations: Any, storage: DTypeLike
) -> Array:
    """`sf_mart`, where None spares the work of a smoothing of 0 or a relaxation of 1."""
    rays = rays_of(images, projector)
    # The result does not depend on this scale.
    unit = jnp.maximum(lax.stop_gradient(jnp.stack([values.max() for values in rays])).max(), 1e-30) / _BRIGHTEST_RAY
    rays = [values / unit for values in rays]

    def iterate(iteration: Array, slab: Array) -> Array:
        side, exponent = jax.tree.map(lambda own: own[iteration] if own.ndim else own, (smoothing, relaxation))
        if side is not None:
            slab = jnp.where(projector.seen_by > 0, smooth_planes(slab, side * (iteration > 0)), 0).astype(storage)
        return mart_iteration(slab, rays, projector, exponent)

    start = line_of_sight_product((projector.seen_by > 0).astype(storage), rays, projector, 1 / len(images))
    return unit * finish(lax.fori_loop(0, iterations, jax.checkpoint(iterate, prevent_cse=False), start), projector)


_any_count = jax.jit(_iterate, static_argnames="storage")
_fixed_count = jax.jit(_iterate, static_argnames=("iterations", "storage"))  # as a gradient needs


def _setting(name: str, value: Any, neutral: float, iterations: Any) -> Any:
    if isinstance(value, int | float) and value == neutral:
        return None
    value = namespace(value).asarray(value, jnp.float32)
    if value.ndim and (namespace(iterations) is jnp or value.shape != (iterations,)):
        raise InputError(f"{name} must be one number, or one for each of a fixed number of iterations: {value.shape}")
    return value


def sf_mart(
    images: Array,
    projector: Projector,
    *,
    iterations: int = 10,
    smoothing: ArrayLike = 0.16,
    relaxation: ArrayLike = 1.0,
    storage: DTypeLike = jnp.float16,
) -> Array:
    """Spatially filtered MART (Discetti, Natale and Astarita 2013) from an MLOS start; returns (z, y, x).

    With W one camera's projection and I its image, each update is E ← E · Wᵀ (I / W E)^relaxation. The usual form
    (Elsinga and others 2006) puts the weights in the exponent and takes a pixel at a time; this takes a camera.

    Args:
        images: (cameras, rows, columns), from `clean_images`.
        projector: from `make_projector`.
        iterations: passes over all cameras. `jax.grad` needs a Python integer.
        smoothing: between iterations, planes across the depth axis are filtered with (s, 1 − 2s, s) both ways.
        relaxation: the exponent. Like `smoothing`, it may be traced, and may be one value for each iteration.
        storage: the volume's type between updates. The default saves a fifth of the time and half the memory, for
            rounding of about 0.1 % in a voxel. Arithmetic, result and anything differentiated are float32.

    >>> import aipr_jax as ap
    >>> grid = ap.Grid.centred((48, 96, 120))
    >>> cameras, image_shape = ap.make_rig(grid, distance=3000)
    >>> scene = ap.make_scene(cameras, grid, image_shape, ap.Conditions(ppp=0.04))
    >>> volume = sf_mart(scene.images.astype("float32"), ap.make_projector(cameras, grid, image_shape))
    >>> bool(ap.quality(volume, ap.render_volume(scene.particles, grid)) > 0.9)
    True
    """
    settings = _setting("smoothing", smoothing, 0, iterations), _setting("relaxation", relaxation, 1, iterations)
    quick = functools.partial(_any_count, storage=storage)

    def precise(*arguments: Any) -> Array:
        if namespace(iterations) is jnp:
            return _any_count(*arguments, storage=jnp.float32)
        return _fixed_count(*arguments[:-1], iterations=iterations, storage=jnp.float32)

    return differentiated_as(precise, quick)(images, projector, *settings, iterations)


def mart(
    images: Array,
    projector: Projector,
    *,
    iterations: int = 10,
    relaxation: ArrayLike = 1.0,
    storage: DTypeLike = jnp.float16,
) -> Array:
    """The multiplicative algebraic reconstruction technique: `sf_mart` without its filter."""
    return sf_mart(images, projector, iterations=iterations, smoothing=0.0, relaxation=relaxation, storage=storage)
