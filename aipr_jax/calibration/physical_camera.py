"""A physical camera: a pinhole with a distorting lens, in air or behind a flat window or a cylinder's wall.

Rays are traced from the pixels into the liquid, which takes no iteration. The parameters are laid out along the chief
ray, the one through the middle of the markers, so that a change of the wall leaves the picture nearly as it was.
"""

from typing import Literal, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation
from scipy.special import expit

Wall = Literal["lens", "window", "cylinder"]  # "lens" has none

_GLASS = 1.49  # refractive index of acrylic. The wall's fitted thickness makes up for another
# Each parameter's usual value and standard deviation. Lengths are in the camera's `size`, and pixels in its `reach`.
_LENS = {
    **dict.fromkeys(("turn_x", "turn_y", "turn_z", "shift_x", "shift_y", "log_zoom"), (0.0, 10.0)),
    "log_distance": (2.3, 1.5),  # as it appears through the wall
    **dict.fromkeys(("principal_column", "principal_row"), (0.0, 0.3)),  # a tilted sensor moves it, as does a crop
    **dict.fromkeys(("aspect", "skew"), (0.0, 0.002)),  # pixels are square; this is the target's own error
    "k1": (0.0, 0.02),
    "k2": (0.0, 0.005),
}
_WINDOW = {
    "wet_logit": (-1.0, 1.5),  # of the share of the apparent distance that lies in the liquid
    **dict.fromkeys(("tilt_x", "tilt_y"), (0.0, 0.4)),  # tangents, from the chief ray in the liquid to the normal
    "index": (1.335, 0.04),
}
_CYLINDER = {"bend": (1.0, 1.0), "axis_angle": (0.0, 10.0), "thickness": (0.08, 0.08)}  # by the path in the liquid
PARAMETERS = _LENS | _WINDOW | _CYLINDER | {"log_stretch": (0.0, 1.0)}  # the last scales the world's z, to test it
NAMES = list(PARAMETERS)
USUAL, SPREAD = np.array(list(PARAMETERS.values())).T
COUNTS: dict[Wall, int] = {"lens": len(_LENS), "window": len(_LENS | _WINDOW), "cylinder": len(PARAMETERS) - 1}
_STEP = 1e-7  # of a parameter, for derivatives
_SIGHT = np.array([0.0, 0, 1])[:, None, None]


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt((vectors**2).sum(0))


def _vectors(*components: np.ndarray | float) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*components))


def _turned(vectors: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """By the least rotation that takes the unit vector `old` to `new`."""
    half = _unit(old + new)
    return vectors - 2 * half * (half * vectors).sum(0) + 2 * new * (old * vectors).sum(0)


def _refracted(rays: np.ndarray, normal: np.ndarray, ratio: np.ndarray | float) -> np.ndarray:
    """Snell's law. The `normal` points the rays' way, and `ratio` is the index before over that after."""
    cosine = (rays * normal).sum(0)
    return ratio * rays + (np.sqrt(np.maximum(1 - ratio**2 * (1 - cosine**2), 1e-6)) - ratio * cosine) * normal


def _meet(
    start: np.ndarray, rays: np.ndarray, normal: np.ndarray, axis: np.ndarray, curvature: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where rays meet a cylinder that passes through the origin with that inward `normal`, and its normal there."""
    across, rays_across = (own - axis * (own * axis).sum(0) for own in (start, rays))
    a = curvature * (rays_across**2).sum(0)
    b = (rays * normal).sum(0) - curvature * (across * rays_across).sum(0)
    c = curvature * (across**2).sum(0) - 2 * (start * normal).sum(0)
    path = c / (b + np.sqrt(np.maximum(b**2 - a * c, 0)))
    return start + path * rays, _unit(normal - curvature * (across + path * rays_across))


class PhysicalCamera(NamedTuple):
    """A lens and a wall, with parameters that are scaled to the markers so that each is about 1 or less."""

    wall: Wall
    values: np.ndarray  # (parameters,) in the order of `NAMES`
    centre: np.ndarray  # (3,) of the markers, in world units
    size: float  # their rms distance from it
    axes: np.ndarray  # (3, 3) rows: about the world's directions of growing column, growing row and sight
    magnification: float  # about the pixels per `size`
    chief: np.ndarray  # (2,) about the pixel of `centre`
    middle: np.ndarray  # (2,) pixel in the middle of the image
    reach: float  # pixels from there to a corner

    def __call__(self, name: str) -> float:
        return float(self.values[NAMES.index(name)])

    def with_values(self, **values: float) -> "PhysicalCamera":
        return self._replace(values=np.array([values.get(name, self(name)) for name in NAMES]))

    def with_free(self, indices: np.ndarray, own: np.ndarray) -> "PhysicalCamera":
        values = self.values.copy()
        values[indices] = own
        return self._replace(values=values)

    def _local(self, values: np.ndarray, points: np.ndarray) -> np.ndarray:
        """(3, sets, n) in the chief ray's axes, for (sets, parameters) values and (n, 3) world points."""
        axes = Rotation.from_rotvec(values[:, :3]).as_matrix() @ self.axes
        axes[..., 2] *= np.exp(values[:, -1:])
        local = np.moveaxis(axes @ ((points - self.centre) / self.size).T, 1, 0)
        return local - _vectors(values[:, 3:4], values[:, 4:5], 0)

    def _wall(self, value: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The chief ray's path in the liquid, and the wall's inward normal and axis where it enters."""
        normal = _unit(_vectors(value["tilt_x"], value["tilt_y"], 1))
        axis = _turned(_vectors(np.cos(value["axis_angle"]), np.sin(value["axis_angle"]), 0), _SIGHT, normal)
        return np.exp(value["log_distance"]) * expit(value["wet_logit"]) * value["index"], normal, axis

    def _rays(self, values: np.ndarray, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A point on each of (n, 2) pixels' rays in the liquid, and their directions: both (3, sets, n) and local."""
        value = dict(zip(NAMES, values.T[..., None], strict=True))
        distance, (column, row) = np.exp(value["log_distance"]), ((np.r_[[self.chief], pixels] - self.middle).T)
        x, y = column / self.reach - value["principal_column"], row / self.reach - value["principal_row"]
        radial = 1 + (q := x**2 + y**2) * (value["k1"] + q * value["k2"])
        focal = self.magnification * np.exp(value["log_zoom"]) * distance / self.reach
        rays = _unit(_vectors(radial * (x * (1 + value["aspect"]) + y * value["skew"]), radial * y, focal))
        rays = _turned(rays[..., 1:], rays[..., :1], _SIGHT)
        if self.wall == "lens":
            return -distance * _SIGHT, rays
        wet, normal, axis = self._wall(value)
        chief = _refracted(_SIGHT, normal, value["index"])
        start, rays, index = (wet / value["index"] - distance) * chief, _turned(rays, _SIGHT, chief), 1.0
        curvature = value["bend"] / wet * (self.wall == "cylinder")
        if self.wall == "cylinder":  # a flat wall's thickness acts just like some more air and liquid
            out = value["thickness"] * wet
            start, facing = _meet(start + out * normal, rays, normal, axis, curvature / (1 + curvature * out))
            start, rays, index = start - out * normal, _refracted(rays, facing, 1 / _GLASS), _GLASS
        start, facing = _meet(start, rays, normal, axis, curvature)
        return start - wet * _SIGHT, _refracted(rays, facing, index / value["index"])

    def misses(self, points: np.ndarray, pixels: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        """(sets, n, 2) by which (n, 3) points lie beside their pixels' rays, roughly in pixels.

        `values` are (sets, parameters), to be used in place of its own.
        """
        values = self.values[None] if values is None else values
        start, rays = self._rays(values, pixels)
        offset = self._local(values, points) - start
        return self.magnification * np.moveaxis(_turned(offset, rays, _SIGHT)[:2], 0, -1)

    def slopes(self, points: np.ndarray, pixels: np.ndarray, free: np.ndarray) -> np.ndarray:
        """(2 n, free) derivatives of the flattened `misses` by the parameters at those indices."""
        misses = self.misses(points, pixels, self.values + np.r_[[0 * USUAL], _STEP * np.eye(len(NAMES))[free]])
        return (misses[1:] - misses[0]).reshape(len(free), -1).T / _STEP

    def project(self, points: np.ndarray, near: np.ndarray | None = None) -> np.ndarray:
        """(n, 3) world points to (n, 2) pixels, by Newton's method from pixels `near` them. NaN out of sight."""
        local = self._local(self.values[None], points)[:, 0]
        pixels = self.chief + self.magnification * local[:2].T if near is None else near
        with np.errstate(all="ignore"):
            for _ in range(15):
                nudged = np.concatenate([pixels + step for step in ((0, 0), (0.01, 0), (0, 0.01))])
                miss, *beside = self.misses(np.tile(points, (3, 1)), nudged).reshape(3, -1, 2).transpose(0, 2, 1)
                if not (abs(miss) > 1e-6).any():
                    break
                (a, c), (b, d) = (np.array(beside) - miss) / 0.01
                pixels = pixels - (np.array([d * miss[0] - b * miss[1], a * miss[1] - c * miss[0]]) / (a * d - b * c)).T
        return np.where((abs(miss) < 1e-3).all(0)[:, None], pixels, np.nan)

    def radii(self, points: np.ndarray) -> np.ndarray:
        """(n,) distances of points from the cylinder's axis, in its radii; 0 without one."""
        if self.wall != "cylinder":
            return np.zeros(len(points))
        wet, normal, axis = self._wall(dict(zip(NAMES, self.values[:, None, None], strict=True)))
        offset = (self._local(self.values[None], points) + wet * _SIGHT) * self("bend") / wet - normal
        return np.linalg.norm(offset - axis * (offset * axis).sum(0), axis=0)[0]
