"""Stores a synthetic scene as a lab would store a recording."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tifffile

from aipr_jax.errors import InputError
from aipr_jax.io.atomic import replacing
from aipr_jax.io.results import write_particles
from aipr_jax.synthetic.scenes import Scene


def write_experiment(folder: Path | str, frames: Sequence[Scene]) -> Path:
    """Writes the images, marker lists and true particles of one rig's frames, and returns their experiment file."""
    if not frames:
        raise InputError(f"{folder}: there are no frames to write")
    folder, grid, text = Path(folder), frames[0].grid, ""
    for j, camera in enumerate(frames[0].cameras):
        for index, scene in enumerate(frames):
            with replacing(folder / f"cam{j + 1}" / f"frame_{index:04d}.tif") as partial:
                tifffile.imwrite(partial, scene.images[j])
        markers = np.c_[grid.lattice(6), camera.project(grid.lattice(6))]
        with replacing(folder / f"cam{j + 1}_markers.csv") as partial:
            np.savetxt(partial, markers, "%.6f", ",", header="X,Y,Z,col,row", comments="")
        text += f'[[camera]]\nimages = "cam{j + 1}/*.tif"\ncalibration = "cam{j + 1}_markers.csv"\n\n'
    for index, scene in enumerate(frames):
        write_particles(folder / f"truth_{index:06d}.csv", scene.particles)
    bounds = "".join(
        f"{name} = [{low:.9g}, {high:.9g}]\n" for name, (low, high) in zip("xyz", grid.bounds, strict=True)
    )
    with replacing(path := folder / "experiment.toml") as partial:
        partial.write_text(f'{text}[volume]\nunit = "mm"\n{bounds}voxel_size = {grid.voxel_size}\n', encoding="utf-8")
    return path
