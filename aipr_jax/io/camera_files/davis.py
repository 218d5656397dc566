"""LaVision DaVis: Calibration.xml, pinhole or polynomial, and MarkPositionTable.xml.

The formats are not published, and only one real pinhole file has been read. So a camera is held against the marks
beside it, where there are any.
"""

import logging
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
from scipy.spatial.transform import Rotation

from aipr_jax.errors import InputError, naming
from aipr_jax.io.camera_files.opencv import load_xml, to_pixels
from aipr_jax.io.camera_files.parts import CameraFile, Projection, chosen_camera, numbers
from aipr_jax.io.markers import Markers

log = logging.getLogger(__name__)

ROOTS = "Calibration", "MarkTable"
_MARKS = "MarkPositionTable.xml"
_POWERS = {"o": (0, 0), "s": (1, 0), "s2": (2, 0), "s3": (3, 0), "t": (0, 1), "t2": (0, 2), "t3": (0, 3)}
_POWERS |= {"st": (1, 1), "s2t": (2, 1), "st2": (1, 2)}
_SELF_CALIBRATED = 5.0  # pixels by which DaVis's self-calibration may have moved a camera off its marks


def _values(parent: Element, tag: str, names: str) -> np.ndarray:
    if (node := parent.find(f".//{tag}")) is None:
        raise ValueError(f"it has no {tag}")
    return numbers(node.attrib[name] for name in names.split())


def cameras_in(root: Element) -> dict[int, Element]:
    """By their numbers. Of several poses of the plate, the first is the world's."""
    tag, number = ("Camera", "CameraNumber") if root.tag == "MarkTable" else ("CoordinateMapper", "CameraIdentifier")
    return dict(sorted({int(node.attrib[number]): node for node in reversed(list(root.iter(tag)))}.items()))


def _pinhole(mapper: Element) -> Projection:
    # In spite of its name, the focal length is in millimetres.
    focal = _values(mapper, "FocalLengthPixel", "x y") / _values(mapper, "SensorPixelSizeMm", "Value")
    matrix = np.c_[np.diag(focal), _values(mapper, "PrincipalPoint", "x y")]
    distortion = np.concatenate(
        [
            _values(mapper, f"{kind.title()}Distortion", f"{kind}DistortionCoefficient1 {kind}DistortionCoefficient2")
            for kind in ("radial", "tangential")[: 1 + (mapper.find(".//TangentialDistortion") is not None)]
        ]
    )
    turn = Rotation.from_euler("xyz", _values(mapper, "RotationAngles", "Rx Ry Rz")).as_matrix()
    translation = _values(mapper, "TranslationMm", "Tx Ty Tz")
    return lambda points: to_pixels(points @ turn.T + translation, matrix, distortion)


def _polynomial(mapper: Element) -> tuple[Projection, np.ndarray]:
    """The camera, and the (3, 2) bounds of its planes."""
    planes = list(mapper.iter("PolynomialMapping"))
    depths = np.ravel([_values(own, "ZPosition", "Value") for own in planes]) / _values(
        mapper, "PixelPerMmFactor", "Value"
    )
    if len(set(depths)) < 2:
        raise InputError("its polynomial is of one plane, which cannot calibrate a volume")
    factor, offset = np.transpose([_values(mapper, f"LinearScale{a}", "FactorMmPerPixel OffsetMm") for a in "XY"])
    frames = [(_values(own, "Origin", "s_o t_o"), _values(own, "NormalisationFactor", "nx ny")) for own in planes]
    coefficients = [
        np.transpose([_values(own, f"Coefficients{a.upper()}", " ".join(f"{a}_{t}" for t in _POWERS)) for a in "ab"])
        for own in planes
    ]
    # A smooth curve through the planes, since straight pieces between them could not be followed.
    through = np.polynomial.Polynomial.fit
    weights = [through(depths, own, min(len(set(depths)) - 1, 3)) for own in np.eye(len(depths))]

    def project(points: np.ndarray) -> np.ndarray:
        dewarped = pixels = (points[:, :2] - offset) / factor
        for (origin, size), own, weight in zip(frames, coefficients, weights, strict=True):
            terms = ((2 * (dewarped - origin) / size)[:, None] ** np.array(list(_POWERS.values()))).prod(-1)
            pixels = pixels - weight(points[:, 2:]) * (terms @ own)
        return pixels

    corners = offset + factor * np.outer([0, 1], _values(mapper, "CorrectedImageSize", "Width Height"))
    return project, np.r_[np.sort(corners, 0).T, [[depths.min(), depths.max()]]]


def _views(camera: Element) -> list[np.ndarray]:
    """(n, 5) X, Y, Z, col and row of the marks in each view of the plate."""
    views = [
        [np.r_[_values(mark, "WorldPos", "x y z"), _values(mark, "RawPos", "x y")] for mark in view.iter("Mark")]
        for view in camera.iter("View")
    ]
    if not any(views):
        raise ValueError("a camera has no marks")
    return [np.array(view) for view in views if view]


def read_marks(path: Path, root: Element, number: int | None) -> Markers:
    """In millimetres. Views of a plate that was moved by hand repeat its own coordinates, so only the first counts."""
    kept: list[np.ndarray] = []
    for view in (views := _views(chosen_camera(path, cameras_in(root), number))):
        if not any(np.isin(view[:, 2], other[:, 2]).all() for other in kept):
            kept.append(view)
    if len(kept) < len(views):
        log.info("%s: %d views are at the depth of an earlier one, and are passed over", path, len(views) - len(kept))
    return Markers(*np.split(np.concatenate(kept), [3], 1))


def _check_marks(path: Path, number: int, project: Projection, stated: float) -> None:
    tables = (load_xml(own) for own in [*path.parent.glob(_MARKS), *sorted(path.parent.glob(f"*/{_MARKS}"))])
    camera = next((cameras[number] for cameras in map(cameras_in, tables) if number in cameras), None)
    if camera is None:
        log.info("%s: camera %d has no marks beside it, so only the particles can check it", path, number)
        return
    miss = min(np.sqrt(((project(own[:, :3]) - own[:, 3:]) ** 2).sum(1).mean()) for own in _views(camera))
    finding = f"camera {number} misses its marks by {miss:.2f} pixels rms, where DaVis states {stated:.2f}"
    if not miss < _SELF_CALIBRATED + stated:
        raise InputError(f"{finding}: give the {_MARKS} as the calibration instead, and run `aipr selfcal`")
    log.log(logging.WARNING if miss > 2 * stated + 0.3 else logging.INFO, "%s: %s", path, finding)


def read(path: Path, root: Element, number: int | None) -> CameraFile:
    """One camera of DaVis's Calibration.xml, by its `number` if there are several."""
    mapper = chosen_camera(path, cameras_in(root), number)
    kind = mapper.get("Type", "")
    if kind not in ("PinholeOpenCV", "Polynomial3rdOrder"):
        raise InputError(f"{path}: DaVis's model {kind!r} is not read: give the {_MARKS} as the calibration instead")
    if any(own.name.lower().startswith("correction field") for own in path.parent.iterdir()):
        log.warning("%s: the correction field beside it is not applied, so the camera may be far off", path)
    with naming(path):
        project, bounds = (_pinhole(mapper), None) if kind == "PinholeOpenCV" else _polynomial(mapper)
        _check_marks(path, int(mapper.attrib["CameraIdentifier"]), project, _values(mapper, "FitError", "RMS")[0])
    rows, columns = map(int, _values(mapper, "OriginalImageSize", "Height Width"))
    return CameraFile(f"DaVis {kind}", project, (rows, columns), "mm", bounds=bounds)
