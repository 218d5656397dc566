"""Photron recordings: a .cihx or .cih header, with its frames in an .mraw file or exported as images."""

import re
from pathlib import Path
from xml.etree import ElementTree

import imagecodecs
import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.io.names import order_frames
from aipr_jax.io.recording_file import RecordingFile
from aipr_jax.io.text import MAX_BYTES

HEADERS = (".cihx", ".cih")
_EXPORTS = {"tif": "tiff?", "bmp": "bmp", "png": "png", "jp": "jpe?g", "avi": "avi", "mp4": "mp4", "mov": "mov"}
_XML_PLACES = {
    "File Format": "imageFileInfo/fileFormat",
    "Digits Of File Number": "imageFileInfo/digitsOfFileNumber",
    "Record Rate(fps)": "recordInfo/recordRate",
    "Total Frame": "frameInfo/totalFrame",
    "Save Step": "frameInfo/skipFrame",
    "Image Width": "imageDataInfo/resolution/width",
    "Image Height": "imageDataInfo/resolution/height",
    "Color Type": "imageDataInfo/colorInfo/type",
    "Color Bit": "imageDataInfo/colorInfo/bit",
    "EffectiveBit Depth": "imageDataInfo/effectiveBit/depth",
    "EffectiveBit Side": "imageDataInfo/effectiveBit/side",
}


def _beside(path: Path, suffixes: tuple[str, ...]) -> Path | None:
    names = (path.with_suffix(case) for suffix in suffixes for case in (suffix, suffix.upper()))
    return next((name for name in names if name.is_file()), None)


def _read_header(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        text = file.read(MAX_BYTES).decode("utf-8", "replace")
    if path.suffix.lower() == ".cih":
        return dict(re.findall(r"^(.+?) : (.*?)\s*$", text, re.MULTILINE))
    try:
        tree = ElementTree.fromstring(text[text.index("<cih>") : text.index("</cih>") + 6])  # binary data surrounds it
    except (ValueError, ElementTree.ParseError) as error:
        raise InputError(f"{path}: the header is truncated or damaged ({error})") from error
    return {name: value for name, place in _XML_PLACES.items() if (value := tree.findtext(place))}


def _rate_and_step(header: dict[str, str]) -> tuple[float, int]:
    return float(header["Record Rate(fps)"]), max(1, int(header.get("Save Step", 1)))


def _export_names(path: Path, header: dict[str, str]) -> re.Pattern[str] | None:
    """Of the files that a header describes: its own name and a counter. None if it describes an .mraw file."""
    suffix = next(
        (own for start, own in _EXPORTS.items() if header.get("File Format", "").lower().startswith(start)), ""
    )
    digits = header.get("Digits Of File Number", "")
    counter = rf"\d{{{int(digits) - 1},{digits}}}" if re.fullmatch("[1-9]", digits) else r"\d+"
    return re.compile(rf"{re.escape(path.stem)}([_-]*{counter})?\.{suffix}", re.IGNORECASE) if suffix else None


def exported_images(path: Path) -> list[Path]:
    """In order of time, the files that hold the frames, if `path` is the header of an export. Otherwise none."""
    if path.suffix.lower() not in HEADERS or not (names := _export_names(path, header := _read_header(path))):
        return []
    if not (images := sorted(own for own in path.parent.iterdir() if names.fullmatch(own.name))):
        raise InputError(f"{path}: this is only a header; its {header['File Format']} files {path.stem}* are missing")
    return list(order_frames(images))


def exported_rate(image: Path) -> float | None:
    """Stored frames per second, if a header beside this file describes it."""
    for length in range(len(image.stem), 0, -1):
        if described := _beside(image.with_name(f"{image.stem[:length]}.cih"), HEADERS):
            names = _export_names(described, header := _read_header(described))
            if names and names.fullmatch(image.name):
                rate, step = _rate_and_step(header)
                return rate / step
    return None


def open_mraw(path: Path) -> RecordingFile:
    """The frames of a Photron recording, from its data file or its header."""
    described, data = _beside(path, HEADERS), _beside(path, (".mraw",))
    if data is None:
        raise InputError(f"{path}: this is only a header; its data file {path.stem}.mraw is missing")
    if described is None:
        raise InputError(f"{path}: its header {path.stem}.cihx (or .cih) is missing")
    header = _read_header(described)
    frames, rows, columns, stored, depth = (
        int(header[name]) for name in ("Total Frame", "Image Height", "Image Width", "Color Bit", "EffectiveBit Depth")
    )
    if header["Color Type"].lower() not in ("mono", "raw") or stored not in (8, 12, 16):
        raise InputError(f"{path}: {header['Color Type']} in {stored} bits is not read; save 8, 12 or 16-bit mono")
    size = rows * columns * stored // 8
    if data.stat().st_size != frames * size:
        raise InputError(f"{data}: {data.stat().st_size:,} bytes, where {described.name} describes {frames * size:,}")

    def read(index: int) -> np.ndarray:
        raw = np.fromfile(data, np.uint8, size, offset=index * size)
        counts = imagecodecs.packints_decode(raw.tobytes(), "u2", 12) if stored == 12 else raw.view(f"<u{stored // 8}")
        return counts.reshape(rows, columns)

    bits = min(depth, stored) if header["EffectiveBit Side"].lower() == "lower" else stored
    return RecordingFile(frames, rows * columns, read, bits, *_rate_and_step(header))
