"""MyPTV's Tsai and extended Soloff cameras, and proPTV's Soloff. The two polynomials order their terms differently."""

import re
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from aipr_jax.errors import InputError
from aipr_jax.io.camera_files.parts import CameraFile, numbers, polynomial, powers_of
from aipr_jax.io.text import read_text

_MYPTV = powers_of("1 X Y Z XX YY ZZ XY YZ ZX XYZ XYY XZZ YXX YZZ ZXX ZYY XXX YYY")
_TSAI_WIDTHS = (2, 3, 3, 1, 2, 5, 5, 5)  # numbers on each line
_PROPTV = powers_of("1 X Y Z XX YY XY XZ YZ XXX YYY XXY XYY XYZ XXZ YYZ ZZ XZZ YZZ")


def _lines(text: str) -> list[list[str]]:
    return [words for line in text.splitlines() if (words := line.split()) and not words[0].startswith("#")]


def is_older(text: str) -> bool:
    """Whether it is a Tsai camera from before the files held the image size, and at first the model's name."""
    lines = _lines(text[:10_000])
    return len(lines) in (8, 9) and tuple(map(len, lines[-7:])) == _TSAI_WIDTHS[1:]


def read(path: Path, text: str, image_shape: tuple[int, ...] | None) -> CameraFile:
    """`image_shape`, the rows and columns of the camera's images, serves the older files."""
    lines = _lines(text)
    if not is_older(text):
        return _tsai(lines[2:]) if lines[0][0].lower() == "tsai" else _extended_soloff(lines[2:])
    if image_shape is None:
        raise InputError(f"{path}: an older MyPTV camera file holds no image size, so it is read only with its images")
    return _tsai([[str(side) for side in image_shape[::-1]], *lines[-7:]])


def _tsai(lines: list[list[str]]) -> CameraFile:
    size, centre, angles, focal, principal, *rows = (
        numbers(line, count) for line, count in zip(lines[:8], _TSAI_WIDTHS, strict=True)
    )
    turn, errors = Rotation.from_euler("XYZ", angles).as_matrix(), np.array(rows[:2])

    def project(points: np.ndarray) -> np.ndarray:
        rays = (points - centre) @ turn.T
        ideal = focal * rays[:, :2] / rays[:, 2:] + size / 2 + principal
        (a, b), one, zero = ideal.T, np.ones(len(ideal)), np.zeros(len(ideal))
        slopes = np.einsum("ct,dtn->ncd", errors, [[one, zero, 2 * a, zero, b], [zero, one, zero, 2 * b, a]])
        miss = (errors @ [a, b, a * a, b * b, a * b]).T
        return ideal - np.linalg.solve(np.eye(2) + slopes, miss[..., None])[..., 0]  # one Newton step, as MyPTV takes

    return CameraFile("MyPTV Tsai", project, (int(size[1]), int(size[0])))


def _extended_soloff(lines: list[list[str]]) -> CameraFile:
    values = {(int(line[1]), int(line[2])): line[3] for line in lines if line[0] == "A"}
    if len(values) not in (2 * 17, 2 * 19) or not any(line[0] == "B" for line in lines):
        raise ValueError(f"expected 17 or 19 terms of A and then B, and found {len(values) / 2:g}")
    terms = len(values) // 2
    axes = ((numbers(values[i, axis] for i in range(terms)), _MYPTV[:terms]) for axis in range(2))
    return CameraFile("MyPTV extended Soloff", polynomial(*axes))


def read_proptv(path: Path) -> CameraFile:
    """From either file of the pair soloff_c0x.txt and soloff_c0y.txt."""
    pair = (path.with_name(re.sub(r"[xy](?=\.txt$)", axis, path.name)) for axis in "xy")
    return CameraFile("proPTV Soloff", polynomial(*((numbers(read_text(p).split(), 19), _PROPTV) for p in pair)))
