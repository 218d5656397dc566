"""Stores a synthetic scene as a lab would store a recording."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tifffile

from aipr_jax.io.results import write_particles
from aipr_jax.synthetic.scenes import Scene


def write_experiment(folder: Path, frames: Sequence[Scene]) -> Path:
    """Writes the images, marker lists and true particles of one rig's frames, and returns their experiment file."""
    grid, text = frames[0].grid, ""
    for j, camera in enumerate(frames[0].cameras):
        (folder / f"cam{j + 1}").mkdir(parents=True, exist_ok=True)
        for index, scene in enumerate(frames):
            tifffile.imwrite(folder / f"cam{j + 1}" / f"frame_{index:04d}.tif", scene.images[j])
        markers = np.c_[grid.lattice(6), camera.project(grid.lattice(6))]
        np.savetxt(folder / f"cam{j + 1}_markers.csv", markers, "%.6f", ",", header="X,Y,Z,col,row", comments="")
        text += f'[[camera]]\nimages = "cam{j + 1}/*.tif"\ncalibration = "cam{j + 1}_markers.csv"\n\n'
    for index, scene in enumerate(frames):
        write_particles(folder / f"truth_{index:06d}.csv", scene.particles)
    bounds = "".join(
        f"{name} = [{low:.9g}, {high:.9g}]\n" for name, (low, high) in zip("xyz", grid.bounds, strict=True)
    )
    path = folder / "experiment.toml"
    path.write_text(f'{text}[volume]\nunit = "mm"\n{bounds}voxel_size = {grid.voxel_size}\n', encoding="utf-8")
    return path
