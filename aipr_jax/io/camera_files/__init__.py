"""Camera files, ours and other programs', each read as a function from world points to pixels."""

import re
from pathlib import Path

from aipr_jax.errors import InputError
from aipr_jax.io.camera_files import davis, dlt, myptv, opencv, openlpt, openptv, own
from aipr_jax.io.camera_files.parts import CameraFile
from aipr_jax.io.damage import decoding
from aipr_jax.io.markers import Markers
from aipr_jax.io.text import read_text


def read_camera_file(
    path: Path | str,
    *,
    parameters: Path | str | None = None,
    addpar: Path | str | None = None,
    old_scx: bool | None = None,
    camera_number: int | None = None,
    dlt_origin: dlt.Origin | None = None,
    image_shape: tuple[int, ...] | None = None,
) -> CameraFile | None:
    """Reads an aipr_jax, DaVis, OpenPTV, OpenLPT, MyPTV, proPTV, OpenCV or DLT camera. None if it is none of these.

    Args:
        path: the file.
        parameters: ptv.par or PyPTV's YAML, for an OpenPTV .ori whose own is not in the usual place.
        addpar: likewise.
        old_scx: whether that .addpar has the meaning of before March 2025.
        camera_number: from 1, where the file holds several cameras.
        dlt_origin: the corner from which DLT coefficients count pixels.
        image_shape: the images' (rows, columns), for formats that need it and do not hold it.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if (parameters or addpar or old_scx is not None) and suffix != ".ori":
        raise InputError(f"{path}: `parameters`, `addpar` and `old_scx` go only with an OpenPTV .ori file")
    if suffix == ".h5":
        raise InputError(f"{path}: FluidImage's calibrations are not read; run `aipr calibrate` on the target images")
    with decoding(path, "camera file"):
        text = "" if suffix in (".ori", ".npz") else read_text(path)
        if matrices := dlt.matrices_in(text):
            return dlt.read(path, matrices, camera_number, dlt_origin, image_shape)
        if dlt_origin:
            raise InputError(f"{path}: `dlt_origin` goes only with DLT coefficients: eleven rows of numbers")
        if suffix == ".xml" and (root := opencv.load_xml(path)).tag in davis.ROOTS:
            return None if root.tag == "MarkTable" else davis.read(path, root, camera_number)
        if camera_number not in (None, 1):
            raise InputError(
                f"{path}: `camera_number` needs DaVis's XML, or DLT coefficients: eleven whole rows of numbers"
            )
        if suffix == ".ori":
            return openptv.read(
                path, Path(parameters) if parameters else None, Path(addpar) if addpar else None, old_scx
            )
        first_word = re.search(r"^[ \t]*([^#\s,]+)", text, re.MULTILINE)
        kind = first_word[1].lower() if first_word else ""
        if own.MARK in text:
            return own.read(path, text)
        if suffix in (".yml", ".yaml", ".xml", ".json", ".npz"):
            return opencv.read(path)
        if kind in ("pinhole", "pinplate", "polynomial") and re.search(rf"^\s*{kind}[\s,]*$", text, re.I | re.M):
            return openlpt.read(text)
        if kind in ("tsai", "extendedzolof") or myptv.is_older(text):
            return myptv.read(path, text, image_shape)
        return myptv.read_proptv(path) if re.search(r"soloff.*[xy]\.txt$", path.name, re.I) else None


def read_mark_table(path: Path, camera_number: int | None) -> Markers | None:
    """A camera's marks in DaVis's MarkPositionTable.xml, in millimetres. None if the file is something else."""
    with decoding(path, "camera file"):
        is_table = path.suffix.lower() == ".xml" and (root := opencv.load_xml(path)).tag == "MarkTable"
        return davis.read_marks(path, root, camera_number) if is_table else None


def camera_numbers(path: Path) -> list[int]:
    """Of a file that numbers its cameras, as DaVis's and DLT coefficients do. Empty for any other."""
    with decoding(path, "camera file"):
        if path.suffix.lower() == ".xml":
            return list(davis.cameras_in(opencv.load_xml(path)))
        return [] if path.suffix.lower() in (".npz", ".h5") else list(dlt.matrices_in(read_text(path)))
