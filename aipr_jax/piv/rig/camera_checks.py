"""What speaks against cameras that fit their markers well."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from aipr_jax.calibration.markers import MarkerFit
from aipr_jax.calibration.plausibility import depth_stretch, plane_offsets, suits_a_lens
from aipr_jax.geometry.handedness import handedness
from aipr_jax.io.markers import Markers

_BESIDE = 2.0  # pixels; a traverse wobbles by less
_SQUARE = 1.004  # magnification one way over that across it, up to which there is nothing to explain
_STRETCHED = 1.15  # a liquid's uncertain refractive index accounts for less
_EVIDENCE = 12.0  # fall of −2 log likelihood: 3.5 standard deviations


class FittedCamera(NamedTuple):
    """A camera with the markers that it was fitted to."""

    source: str
    fit: MarkerFit
    markers: Markers  # without outliers
    image_shape: tuple[int, ...] | None
    mirrored: bool


def left_handed(cameras: Sequence[FittedCamera]) -> tuple[list[int], list[int]]:
    """The numbers of the cameras that show the axes to be left-handed, and of those that show them right-handed."""
    hands = [handedness(own.fit.camera, own.markers.points.mean(0)) * (-1) ** own.mirrored for own in cameras]
    return [j for j, hand in enumerate(hands, 1) if hand < 0], [j for j, hand in enumerate(hands, 1) if hand > 0]


def crooked_planes(cameras: Sequence[FittedCamera]) -> Iterator[str]:
    """A message for each camera whose planes of markers lie beside one another."""
    for own in cameras:
        offsets = plane_offsets(own.fit, own.markers.points, own.markers.pixels)
        if max(offsets.values(), default=0) > _BESIDE:
            worst = max(offsets, key=offsets.__getitem__)
            yield (
                f"{own.source}: the planes do not line up, by {offsets[worst]:.1f} pixels at z = {worst:g}; "
                "check each image's depth and origin"
            )


def mislabelled(cameras: Sequence[FittedCamera]) -> Iterator[str]:
    """A message for each camera whose markers no real lens could have seen so."""
    for own in cameras:
        if not suits_a_lens(own.fit, own.markers.points, own.markers.pixels, own.image_shape):
            yield f"{own.source}: no lens would see the points where they were found; check --points, and any picks"


def wrong_scale(cameras: Sequence[FittedCamera], lengths: str) -> Iterator[str]:
    """`lengths` are the options that state the target's size."""
    sides = [np.linalg.svd(own.fit.camera.jacobian(own.markers.points.mean(0)), compute_uv=False) for own in cameras]
    if all(wide < _SQUARE * narrow for wide, narrow in sides):
        return
    for curved in (False, True):  # the slower search only confirms
        stretches = [depth_stretch(own.markers.points, own.markers.pixels, own.image_shape, curved) for own in cameras]
        # A wrong length is common to all cameras, though only the oblique ones may show it.
        factors = np.log([own.factor for own in stretches if own.evidence > _EVIDENCE])
        if 2 * len(factors) < len(cameras) or max(factors.min(), -factors.max()) < np.log(_STRETCHED):
            return
    yield (
        f"no lens with square pixels would see the target so, unless it is about {np.exp(np.median(factors)):.2g} "
        f"times as deep, for its width, as stated; check {lengths}"
    )
