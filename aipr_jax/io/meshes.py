"""Solids from STL files."""

from pathlib import Path

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.geometry.solids import Solid

_MAX_BYTES = 2**29  # ten million triangles


def read_solid(path: Path | str, *, transparent: bool = False) -> Solid:
    """A binary or text STL file, in its own unit."""
    from trimesh.exchange.stl import load_stl

    try:
        if Path(path).stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is past the limit of {_MAX_BYTES // 2**20} MB; export a coarser mesh")
        with Path(path).open("rb") as stream:
            content = load_stl(stream)
    except (OSError, ValueError, ImportError) as error:  # trimesh asks for a detector of encodings on reading rubbish
        cause = "it is cut short, or of another kind" if isinstance(error, ImportError) else error
        raise InputError(f"{path}: not readable as an STL file: {cause}") from error
    parts = [part["vertices"][part["faces"]] for part in content.get("geometry", {"": content}).values()]
    corners = np.concatenate([np.zeros((0, 3, 3)), *parts]).reshape(-1, 3)
    if not len(corners) or not np.isfinite(corners).all():
        raise InputError(f"{path}: not readable as an STL file: it is cut short or damaged, or holds no triangles")
    return Solid(corners, np.arange(len(corners)).reshape(-1, 3), transparent)
