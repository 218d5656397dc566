"""The projection kernel: bilinear weights between planes of voxels and one camera's lines of sight.

A camera's lines of sight ("rays") are labelled by where they cross the volume's middle plane, one per voxel. From
any other plane to that one the map is nearly a shift, so a run of neighbouring outputs (a tile) reads three runs of
neighbouring inputs. Both directions are therefore contiguous gathers, an order of magnitude faster in XLA than
a scatter or a gather per voxel, and both use the same weights.

Volumes here are "slabs": (planes, BORDER + rows + BORDER, tiles, tile), zero outside the real voxels.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from aipr_jax.tracing import differentiated_as
from aipr_jax.xla import materialise

BORDER = 4  # zero rows around each plane, and the fewest zero columns after each row
TERMS = 6  # powers 0 to 5 of plane, row and column in the maps between voxels and rays
_ON_KINK = 1e-4  # voxels: float32's rounding of a position


@dataclass(frozen=True)
class SweepShapes:
    """The static shapes of a sweep."""

    axis: int  # the world axis across the planes
    voxels: tuple[int, int, int]  # planes, rows, columns
    rays: tuple[int, int]  # rows, columns; the columns are whole tiles
    tile: int

    @property
    def order(self) -> tuple[int, ...]:
        """The axes of a (z, y, x) volume that become planes, rows and columns."""
        return (2 - self.axis, *(other for other in range(3) if other != 2 - self.axis))

    @property
    def slab(self) -> tuple[int, int, int, int]:
        planes, rows, columns = self.voxels
        return planes, rows + 2 * BORDER, -(-(columns + BORDER) // self.tile), self.tile


def to_slab(volume: Array, layout: SweepShapes) -> Array:
    """(z, y, x) to the layout's slab."""
    spare = layout.slab[2] * layout.tile - layout.voxels[2]
    return jnp.pad(volume.transpose(layout.order), ((0, 0), (BORDER, BORDER), (0, spare))).reshape(layout.slab)


def from_slab(slab: Array, layout: SweepShapes) -> Array:
    """The layout's slab to (z, y, x)."""
    planes = slab.reshape(*slab.shape[:2], -1)[:, BORDER:-BORDER, : layout.voxels[2]]
    return planes.transpose(np.argsort(layout.order))


def powers(index: Any, count: int, *, slope: bool = False) -> Any:
    """(..., TERMS) powers of an index scaled from 0..count to −1..1, or their derivatives by the index."""
    scaled, power = ((2 * index + 1) / count - 1)[..., None], np.arange(TERMS)
    return power * scaled ** np.maximum(power - 1, 0) * 2 / count if slope else scaled**power


def _at_tiles(mapping: Array, plane_powers: Array, rows: int, tiles: int, tile: int) -> tuple[Array, Array, Array]:
    """A map's (column, row), and their slopes along columns and rows, at tile centres: each (2, ..., tiles, rows)."""
    row, column = np.arange(rows), np.arange(tiles) * tile + (tile - 1) / 2

    def evaluate(by_row: bool, by_column: bool) -> Array:
        column_powers = powers(column, tiles * tile, slope=by_column).astype(np.float32)
        row_powers = powers(row, rows, slope=by_row).astype(np.float32)
        per_tile = jnp.einsum("ckji,...k,ti->jc...t", mapping, plane_powers, column_powers, precision="highest")
        return sum((per_tile[j, ..., None] * row_powers[:, j] for j in range(TERMS)), jnp.float32(0))

    return evaluate(False, False), evaluate(False, True), evaluate(True, False)


def _side(value: Array) -> Array:
    """The slope of |value|. A symmetric rig puts whole rows of weights on their kinks, where it is the mean slope."""
    return jnp.where(abs(value) > _ON_KINK, jnp.sign(value), 0)


@jax.custom_jvp
def _positive(value: Array) -> Array:
    return lax.select(value > 0, value, jnp.zeros_like(value))  # a third faster than `maximum`, which minds NaN


@jax.custom_jvp
def _magnitude(value: Array) -> Array:
    return abs(value)


_positive.defjvps(lambda change, _, value: change * (1 + _side(value)) / 2)
_magnitude.defjvps(lambda change, _, value: change * _side(value))


def _taps(offset: Array, stretch: Array | None) -> tuple[Array, Array, Array]:
    """Hat weights of three neighbours for a position `offset` (−1 to 1) from the middle one."""
    if stretch is None:
        before, after = _positive(-offset), _positive(offset)
        return before, 1 - before - after, after
    near, edge = offset * stretch[..., None], 1 - stretch[..., None]
    return _positive(edge - near), _positive(1 - _magnitude(near)), _positive(edge + near)


def _blend(
    source: Array, width: int, corner: Array, by_column: tuple[Array, ...], by_row: tuple[Array, ...], tile: int
) -> Array:
    """(..., tile) weighted sums of 3×3 neighbours in a flat `source`, each tile starting at its `corner`."""
    numbers = lax.GatherDimensionNumbers(offset_dims=(corner.ndim,), collapsed_slice_dims=(), start_index_map=(0,))
    length = source.size - 2 * width - 2

    def run(skip: int) -> Array:
        values = lax.gather(source[skip : skip + length], corner[..., None], numbers, (tile,), mode="clip")
        return values.astype(jnp.float32)

    def line(row: int) -> Array:
        return (
            by_column[0] * run(row * width) + by_column[1] * run(row * width + 1) + by_column[2] * run(row * width + 2)
        )

    return by_row[0] * line(0) + by_row[1] * line(1) + by_row[2] * line(2)


def _split(position: Array, width: int, tile: int) -> tuple[Array, Array, Array]:
    """From (2, ...) positions of tile centres: the flat index of each tile's first neighbour, and two offsets."""
    column, row = position[0] - (tile - 1) / 2, position[1]
    nearest_column, nearest_row = jnp.floor(column + 0.5), jnp.floor(row + 0.5)
    corner = (nearest_row.astype(jnp.int32) - 1) * width + nearest_column.astype(jnp.int32) - 1
    return corner, column - nearest_column, row - nearest_row


def _per_tile(*tables: Array) -> list[Array]:
    """Stores (..., tiles, rows) tables, which vectorise along the rows, and reads them as (..., rows, tiles)."""
    return [table.mT for table in materialise(tables)]


def _along_tile(centre: Array, slope: Array, tile: int) -> Array:
    return centre[..., None] + slope[..., None] * (jnp.arange(tile, dtype=jnp.float32) - (tile - 1) / 2)


def _plane_powers(layout: SweepShapes) -> Array:
    return jnp.asarray(powers(np.arange(layout.voxels[0]), layout.voxels[0]), jnp.float32)


def spread(rays: Array, to_rays: Array, layout: SweepShapes) -> Array:
    """Back-projection: a slab of each voxel's interpolated value in `rays`. Its border is finite but meaningless."""
    _, rows, tiles, tile = layout.slab
    position, slope, _ = _at_tiles(to_rays, _plane_powers(layout), rows, tiles, tile)
    corner, column, row, column_drift, row_drift = _per_tile(
        *_split(position, layout.rays[1], tile), slope[0] - 1, slope[1]
    )
    by_column = _taps(_along_tile(column, column_drift, tile), None)
    by_row = _taps(_along_tile(row, row_drift, tile), None)
    return _blend(materialise(rays).ravel(), layout.rays[1], corner, by_column, by_row, tile)


def _on_plane(plane: Array, source: Array, skipped: Array | int, to_voxels: Array, layout: SweepShapes) -> Array:
    """(rows, tiles, tile) each ray's value in one plane, which starts after `skipped` values of the `source`."""
    _, rows, tiles, tile = layout.slab
    (_, real_rows, real_columns), width, ray_tiles = layout.voxels, tiles * tile, layout.rays[1] // tile
    position, slope, down = _at_tiles(to_voxels, _plane_powers(layout)[plane], layout.rays[0], ray_tiles, tile)
    corner, column, row = _split(position, width, tile)
    hits_rows = abs(position[1] - (rows - 1) / 2) < real_rows / 2 + 2
    from_middle = jnp.where(hits_rows, position[0] - (real_columns - 1) / 2, jnp.inf)
    corner, column, row, from_middle, column_slope, row_drift, column_stretch, row_stretch = _per_tile(
        corner + skipped, column, row, from_middle, *slope, 1 / slope[0], 1 / down[1]
    )
    by_column = _taps(_along_tile(column, column_slope - 1, tile), column_stretch)
    by_row = _taps(_along_tile(row, row_drift, tile), row_stretch)
    # A run that leaves its row would go on into the next one.
    hits = abs(_along_tile(from_middle, column_slope, tile)) < real_columns / 2 + 1.5
    return jnp.where(hits, _blend(source.ravel(), width, corner, by_column, by_row, tile), 0)


def integrate(slab: Array, to_voxels: Array, layout: SweepShapes) -> Array:
    """Projection: the (rows, columns) sums of a slab along the rays. The adjoint of `spread`."""
    planes, tiled = len(slab), (layout.rays[0], layout.rays[1] // layout.tile, layout.tile)

    def from_whole(slab: Array, to_voxels: Array) -> Array:
        def through(plane: Array) -> Array:
            return _on_plane(plane, slab, plane * (slab.size // planes), to_voxels, layout)

        return lax.platform_dependent(
            cpu=lambda: lax.fori_loop(0, planes, lambda plane, total: total + through(plane), jnp.zeros(tiled, "f")),
            default=lambda: jax.vmap(through)(jnp.arange(planes)).sum(0),  # a plane at a time would leave a GPU idle
        )

    def from_copies(slab: Array, to_voxels: Array) -> Array:
        """Without the copy of each plane, its gradient would be as large as the slab."""

        def add(total: Array, own: tuple[Array, Array]) -> tuple[Array, None]:
            return total + _on_plane(*own, 0, to_voxels, layout), None

        return lax.scan(jax.checkpoint(add, prevent_cse=False), jnp.zeros(tiled, "f"), (jnp.arange(planes), slab))[0]

    return differentiated_as(from_copies, from_whole)(slab, to_voxels).reshape(layout.rays)


def smooth_planes(slab: Array, side: float | Array) -> Array:
    """Filters each plane with (side, 1 − 2 side, side) along rows and columns. Light leaks into the border."""
    planes, rows, tiles, tile = slab.shape
    width = tiles * tile
    corner = (jnp.arange(planes * rows, dtype=jnp.int32) - 1) * width - 1
    taps = tuple(jnp.asarray(weight, jnp.float32) for weight in (side, 1 - 2 * side, side))
    return _blend(slab.ravel(), width, corner, taps, taps, width).reshape(slab.shape)
