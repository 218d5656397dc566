"""Camera files, ours and other programs', each read as a function from world points to pixels."""

import re
from pathlib import Path

from aipr_jax.errors import InputError
from aipr_jax.io.camera_files import myptv, opencv, openlpt, openptv, own
from aipr_jax.io.camera_files.parts import CameraFile
from aipr_jax.io.text import read_text


def read_camera_file(
    path: Path | str,
    *,
    parameters: Path | str | None = None,
    addpar: Path | str | None = None,
    image_shape: tuple[int, ...] | None = None,
) -> CameraFile | None:
    """Reads an aipr_jax, OpenPTV, OpenLPT, MyPTV, proPTV or OpenCV camera. None if the file is none of these.

    `parameters` (ptv.par or PyPTV's YAML) and `addpar` are for an OpenPTV .ori whose own are not in the usual places.
    `image_shape` is the images' (rows, columns), for formats that need it and do not hold it.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if (parameters or addpar) and suffix != ".ori":
        raise InputError(f"{path}: `parameters` and `addpar` go only with an OpenPTV .ori file")
    if suffix == ".h5":
        raise InputError(f"{path}: FluidImage's calibrations are not read; run `aipr calibrate` on the target images")
    try:
        if suffix == ".ori":
            return openptv.read(path, Path(parameters) if parameters else None, Path(addpar) if addpar else None)
        if suffix == ".npz":
            return opencv.read(path)
        text = read_text(path)
        first_word = re.search(r"^[ \t]*([^#\s,]+)", text, re.MULTILINE)
        kind = first_word[1].lower() if first_word else ""
        if own.MARK in text:
            return own.read(path, text)
        if suffix in (".yml", ".yaml", ".xml", ".json"):
            return opencv.read(path)
        if kind in ("pinhole", "pinplate", "polynomial") and re.search(rf"^\s*{kind}[\s,]*$", text, re.I | re.M):
            return openlpt.read(text)
        if kind in ("tsai", "extendedzolof") or myptv.is_older(text):
            return myptv.read(path, text, image_shape)
        return myptv.read_proptv(path) if re.search(r"soloff.*[xy]\.txt$", path.name, re.I) else None
    except InputError:
        raise
    except (ValueError, IndexError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path}: the camera file is incomplete or damaged: {error}") from error
