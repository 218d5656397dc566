import jax
import numpy as np
import xarray as xr
from numpy.testing import assert_array_equal

import aipr_jax as ap
from aipr_jax.io.results import write_volume

GRID = ap.Grid((2, 3, 4), (1.0, 2.0, 3.0), 0.5)
VALUES = np.arange(72.0).reshape(2, 3, 4, 3)
PARTICLES = ap.Particles(VALUES.reshape(-1, 3), np.arange(24.0), -VALUES.reshape(-1, 3))


def test_particles_and_grids_pass_through_jit():
    moved = jax.jit(lambda particles, grid: ap.Particles(grid.to_voxels(particles.positions), particles.intensity))
    assert_array_equal(moved(PARTICLES, GRID).positions[1], [4, 4, 4])
    assert repr(PARTICLES[:5]) == "Particles(5, with uncertainty)"
    assert repr(jax.tree.map(lambda a: np.stack([a, a]), PARTICLES)) == "Particles(2 × 24, with uncertainty)"


def test_particles_as_tables():
    row = {"x": 3, "y": 4, "z": 5, "intensity": 1, "sigma_x": -3, "sigma_y": -4, "sigma_z": -5}
    assert PARTICLES.to_pandas().iloc[1].to_dict() == row
    data = PARTICLES.to_xarray()
    assert data.sizes == {"particle": 24} and data.intensity.where(data.y == 4).max() == 1


def test_a_vector_field_is_a_pytree_and_a_table():
    field = ap.VectorField(GRID, VALUES, VALUES / 10, np.zeros(GRID.shape, np.int8))
    faster = jax.jit(lambda field: field.per_second(0.5))(field)
    assert faster.grid == GRID and len(repr(faster)) < 100
    assert faster.to_xarray().v.sel(x=2, y=2.5, z=3.5) == 2 * VALUES[1, 1, 2, 1]
    assert field.to_pandas().query("x == 2 and y == 2.5 and z == 3.5").w_sigma.item() == VALUES[1, 1, 2, 2] / 10


def test_volumes_combine_along_their_frames(tmp_path):
    for frame in (7, 3):
        write_volume(tmp_path / f"{frame}.nc", frame * VALUES[..., 0], GRID, "mm", "mlos", frame)
    # What `open_mfdataset` does, which itself needs dask.
    joined = xr.combine_by_coords([xr.load_dataset(path) for path in tmp_path.glob("*.nc")], data_vars="all")
    assert joined.intensity.dims == ("frame", "z", "y", "x") and joined.frame.values.tolist() == [3, 7]
    assert_array_equal(joined.intensity.sel(frame=7), 7 * VALUES[..., 0])


def test_large_things_print_as_a_line(stored, scenes):
    for value in (ap.load_experiment(stored), scenes[0], ap.load_model("aipr-loop")):
        assert len(repr(value)) < 200 + len(str(stored)) and "\n" not in repr(value)
