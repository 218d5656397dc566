"""Our own camera file: JSON that spells out the one camera model."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from aipr_jax.errors import check_version
from aipr_jax.geometry.camera import POWERS, QUARTIC, Camera
from aipr_jax.io.atomic import replacing
from aipr_jax.io.camera_files.opencv import load_json
from aipr_jax.io.camera_files.parts import CameraFile, numbers

FORMAT_VERSION = 1
MARK = '"aipr_jax camera"'
_TERMS = ["".join(axis * power for axis, power in zip("xyz", powers, strict=True)) or "1" for powers in POWERS]
_MEANING = (
    "(x, y, z) = (point - centre) / scale; (column, row) = sum of numerator terms / (1 + denominator . (x, y, z))"
)


def write_camera(
    path: Path,
    camera: Camera,
    *,
    unit: str,
    bounds: np.ndarray,
    image_shape: tuple[int, ...] | None,
    made: dict[str, Any],
) -> None:
    """`bounds` are the (3, 2) box that was calibrated; `made` is for people to read, and says how."""
    content = {
        "format": json.loads(MARK),
        "format_version": FORMAT_VERSION,
        "meaning": _MEANING,
        "made": made,
        "unit": unit,
        "image_rows_columns": image_shape,
        "bounds": bounds.tolist(),
        **{name: np.asarray(getattr(camera, name)).tolist() for name in ("centre", "scale", "denominator")},
        "numerator": {term: pair for term, pair in zip(_TERMS, camera.numerator.tolist(), strict=False) if any(pair)},
    }
    text = re.sub(r"\[[-+\de.,\s]+\]", lambda row: json.dumps(json.loads(row[0])), json.dumps(content, indent=2))
    with replacing(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def read(path: Path, text: str) -> CameraFile:
    """The JSON that `aipr calibrate` and `aipr selfcal` write."""
    content = load_json(text)
    check_version(content["format_version"], FORMAT_VERSION, path)
    centre, scale, denominator = (numbers(content[name], 3) for name in ("centre", "scale", "denominator"))
    numerator = np.zeros((max(QUARTIC, *(_TERMS.index(term) + 1 for term in content["numerator"])), 2))
    for term, pair in dict(content["numerator"]).items():
        numerator[_TERMS.index(term)] = numbers(pair, 2)
    if scale.min() <= 0:
        raise ValueError("its scale must be above 0")
    camera, bounds = (
        Camera(centre, scale, numerator, denominator),
        numbers(np.ravel(content["bounds"]), 6).reshape(3, 2),
    )
    shape = content["image_rows_columns"] and tuple(map(int, numbers(content["image_rows_columns"], 2)))
    return CameraFile("aipr_jax camera", camera.project, shape, str(content["unit"]), camera, bounds)
