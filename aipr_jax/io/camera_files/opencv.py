"""OpenCV's camera model, from YAML, XML, JSON or NPZ."""

import json
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import yaml
from scipy.spatial.transform import Rotation

from aipr_jax.errors import InputError
from aipr_jax.io.camera_files.parts import CameraFile, numbers
from aipr_jax.io.text import MAX_BYTES, read_text

_NAMES = {
    "camera matrix": "cameramatrix k mtx intrinsicmatrix",
    "distortion coefficients": "distortioncoefficients distcoeffs distcoeff distortion dist d",
    "rotation": "rvec rvecs rotationvector rotationmatrix rotation r",
    "translation": "tvec tvecs translationvector translation t",
}
_MODEL_NAMES = ("distortionmodel", "fisheyemodel")
_WANTED = {*" ".join(_NAMES.values()).split(), *_MODEL_NAMES, "imageheight", "imagewidth"}


class _Loader(yaml.SafeLoader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # a few lines of them can stand for gigabytes
            raise ValueError("YAML aliases are not read")
        return super().compose_node(parent, index)


_Loader.add_multi_constructor("tag:yaml.org,2002:opencv", lambda loader, _, node: loader.construct_mapping(node, True))


def load_yaml(text: str) -> Any:
    """With OpenCV's header and matrix tags."""
    try:
        return yaml.load(re.sub(r"^%YAML.*", "", text), _Loader)  # OpenCV's %YAML:1.0 is not YAML
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from error


def load_json(text: str) -> Any:
    """With the comments that OpenCV writes and allows."""
    return json.loads(re.sub(r'("(?:\\.|[^"\\])*+"?)|//.*|/\*(?s:.*?)(?:\*/|\Z)', r"\1", text))


def to_pixels(rays: np.ndarray, matrix: np.ndarray, distortion: np.ndarray) -> np.ndarray:
    """(n, 3) directions in the camera's axes to (n, 2) pixels, with up to 14 coefficients in OpenCV's order."""
    k1, k2, p1, p2, k3, k4, k5, k6, s1, s2, s3, s4, tilt_x, tilt_y = np.pad(distortion, (0, 14 - len(distortion)))
    x, y = rays[:, :2].T / rays[:, 2]
    q = x**2 + y**2
    radial = (1 + q * (k1 + q * (k2 + q * k3))) / (1 + q * (k4 + q * (k5 + q * k6)))
    distorted = (
        x * radial + 2 * p1 * x * y + p2 * (q + 2 * x**2) + q * (s1 + q * s2),
        y * radial + 2 * p2 * x * y + p1 * (q + 2 * y**2) + q * (s3 + q * s4),
        np.ones_like(x),
    )
    tilt = Rotation.from_euler("YX", [-tilt_y, -tilt_x]).as_matrix()
    on_sensor = tilt @ distorted
    return (tilt[2, 2] * (on_sensor[:2] / on_sensor[2]).T - tilt[:2, 2]) * matrix.diagonal()[:2] + matrix[:2, 2]


def _arrays(path: Path) -> dict[str, Any]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            if sum(member.file_size for member in archive.zip.infolist()) > MAX_BYTES:
                raise ValueError("it is too large for a calibration")
            return {name: archive[name] for name in archive if _plain(name) in _WANTED}
    except Exception as error:  # zipfile, zlib and NumPy each have their own
        raise ValueError(str(error)[:200]) from error


def _plain(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name)).lower()


def load_xml(path: Path) -> ElementTree.Element:
    """The root element."""
    try:
        return ElementTree.fromstring(read_text(path).lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path}: the XML is incomplete or damaged: {error}") from error


def _entries(path: Path) -> dict[str, Any]:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return _arrays(path)
    if suffix != ".xml":
        return dict(load_json(read_text(path)) if suffix == ".json" else load_yaml(read_text(path)))
    if (root := load_xml(path)).tag != "opencv_storage":
        raise InputError(f"{path}: neither OpenCV's XML, nor DaVis's Calibration.xml or MarkPositionTable.xml")
    return {node.tag: (node.findtext("data") or node.text or "").split() for node in root}


def read(path: Path) -> CameraFile:
    """A camera matrix, distortion and pose, under the names that OpenCV's users give them."""
    entries = _entries(path)
    keys = {_plain(key): key for key in entries}

    def find(names: str) -> np.ndarray | None:
        value = next((entries[keys[name]] for name in names.split() if name in keys), None)
        return None if value is None else numbers(np.ravel(value["data"] if isinstance(value, dict) else value))

    found = {role: value for role, names in _NAMES.items() if (value := find(names)) is not None}
    if missing := [role for role in _NAMES if role not in found]:
        names = ", ".join(_NAMES[missing[0]].split()[:3])
        raise InputError(
            f"{path}: it has no {missing[0]} ({names}); each camera needs its lens and its pose in the world"
        )
    matrix, distortion, rotation, translation = found.values()
    if len(translation) != 3:
        raise InputError(f"{path}: it holds {len(translation) // 3} poses; keep the one view that all cameras share")
    model = [str(entries[keys[name]]).lower() for name in _MODEL_NAMES if name in keys]
    if len(distortion) not in (5, 8, 12, 14) or re.search("fisheye|equidistant|1|true", " ".join(model)):
        raise InputError(
            f"{path}: these {len(distortion)} distortion coefficients may be a fisheye's, which is not supported; "
            "if they are k1, k2, p1, p2, add k3 = 0"
        )
    turn = Rotation.from_rotvec(rotation).as_matrix() if len(rotation) == 3 else numbers(rotation, 9).reshape(3, 3)
    matrix, rows, columns = numbers(matrix, 9).reshape(3, 3), find("imageheight"), find("imagewidth")
    if not np.allclose(matrix[2], [0, 0, 1]):
        raise InputError(f"{path}: the camera matrix does not end in 0, 0, 1; is it transposed, as MATLAB's is?")
    shape = None if rows is None or columns is None else (int(rows[0]), int(columns[0]))
    return CameraFile("OpenCV", lambda points: to_pixels(points @ turn.T + translation, matrix, distortion), shape)
