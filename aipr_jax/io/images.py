"""Grey images, read one page at a time. TIFF, PNG, BMP and JPEG are known by content, recordings by suffix."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import Image, ImageOps

from aipr_jax.errors import InputError
from aipr_jax.io.damage import decoding
from aipr_jax.io.photron import exported_images, exported_rate
from aipr_jax.io.recordings import is_recording, open_recording

MAX_PIXELS = 2**27  # 134 megapixels
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_OTHERS = (b"\x89PNG", b"BM", b"\xff\xd8\xff")


class Picture(NamedTuple):
    """A grey image."""

    counts: np.ndarray  # (rows, columns) float32
    bits: int | None  # of the brightest possible count; None where the file leaves it open, as 16-bit files do


@dataclass(frozen=True)
class Page:
    """Where one image is stored."""

    path: Path
    index: int | None = None  # its place in a multi-frame file
    offset: int | None = None  # of its TIFF directory, so that reading needs no walk through the pages before it
    unreadable: bool = False  # stands for a frame of a file whose pages could not be listed
    half: int | None = None  # of an image that holds two exposures: 0 is the upper

    def __str__(self) -> str:
        name = str(self.path) if self.index is None else f"{self.path} (page {self.index})"
        return name if self.half is None else f"{name} ({('upper', 'lower')[self.half]} half)"


def _signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def looks_like_image(path: Path) -> bool:
    """By name or by content. It may still be unreadable."""
    named = path.suffix.lower() in {".tif", ".tiff", ".png", ".bmp", ".jpg", ".jpeg", ".gif", ".webp", ".heic", ".pgm"}
    return named or is_recording(path) or _signature(path).startswith(_TIFF + _OTHERS)


def frame_rate(path: Path) -> float | None:
    """Stored frames per second of the event, where the file or a Photron header beside it says."""
    with decoding(path, "image"):
        if rate := exported_rate((exported_images(path) or [path])[0]):
            return rate
        recording = open_recording(path) if is_recording(path) else None
    return recording.rate / recording.step if recording and recording.rate else None


def list_pages(path: Path | str) -> list[Page]:
    """Every frame of a file; for the header of a Photron export, those of the files that it describes."""
    with decoding(path := Path(path), "image"):
        if images := exported_images(path):
            return [page for image in images for page in list_pages(image)]
        if is_recording(path):
            return [Page(path, index) for index in range(open_recording(path).frames)]
        if _signature(path) not in _TIFF:
            return [Page(path)]
        with tifffile.TiffFile(path) as tiff:
            offsets = [page.offset for page in tiff.pages if not getattr(page, "is_reduced", False)]
            if not offsets or _has_lost_pages(tiff):
                raise InputError(f"{path}: the file is truncated after {len(offsets)} pages")
            if len(offsets) > 1:
                return [Page(path, index, offset) for index, offset in enumerate(offsets)]
            # Large ImageJ stacks describe the first frame only, and store the rest right behind it.
            series = tiff.series[0]
            count = series.size // series.keyframe.size
            if count < (tiff.imagej_metadata or {}).get("images", 1):
                raise InputError(f"{path}: the stack is truncated")
            return [Page(path, index) for index in range(count)] if count > 1 else [Page(path)]


def pages_by_trigger(path: Path, used: slice) -> list[list[Page]]:
    """The `used` pages of a file; for a DaVis set, those of each of its triggers."""
    pages = list_pages(path)
    size = (is_recording(path) and open_recording(path).per_trigger) or len(pages)
    if not pages[:size][used]:
        raise InputError(f"{path}: it has {size} pages, and none of those asked for")
    return [pages[start : start + size][used] for start in range(0, len(pages), size)]


def _has_lost_pages(tiff: tifffile.TiffFile) -> bool:
    """A whole file's chain of pages ends in a zero."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    return any(struct.unpack(tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize)))


def read_image(page: Page | Path | str) -> np.ndarray:
    """(rows, columns) float32 counts, in stored pixel order and at full depth. Colour channels are averaged."""
    return read_picture(page if isinstance(page, Page) else Page(Path(page))).counts


def read_picture(page: Page, *, upright: bool = False) -> Picture:
    """`read_image` with the bit depth. `upright` turns a JPEG as its orientation tag says."""
    pixels, bits = _read_stored(page, upright)
    bits = 8 if pixels.dtype == np.uint8 and bits is None else bits
    pixels = np.ma.filled(pixels, 0)
    if pixels.ndim == 3:
        pixels = pixels[..., : 3 if pixels.shape[-1] >= 3 else 1].mean(-1, np.float32)  # without alpha
    if pixels.ndim != 2 or not pixels.size:
        raise InputError(f"{page}: expected one image, but found an array of shape {pixels.shape}")
    if not np.isfinite(pixels).all():
        raise InputError(f"{page}: the image holds values that are not finite")
    return Picture(pixels.astype(np.float32), bits)


def unmasked_pixels(page: Page) -> np.ndarray:
    """(rows, columns): false where the file itself masks the image, as DaVis's can. Those pixels read as 0."""
    return ~np.atleast_3d(np.ma.getmaskarray(_read_stored(page, upright=False)[0]))[..., 0]


def _read_stored(page: Page, upright: bool) -> tuple[np.ndarray, int | None]:
    with decoding(page, "image"):
        signature, bits = _signature(page.path), None
        if not signature:
            raise InputError(f"{page}: the file is empty")
        if page.unreadable:
            pages_by_trigger(page.path, slice(0))  # raises the cause
        if is_recording(page.path):
            recording = open_recording(page.path)
            _check_size(page, recording.pixels)
            pixels, bits = recording.read(page.index or 0), recording.bits
        elif signature in _TIFF:
            pixels, bits = _read_tiff(page)
        elif signature.startswith(_OTHERS):
            pixels = _read_other(page, upright)
        else:
            raise InputError(f"{page}: not a TIFF, PNG, BMP or JPEG image")
    if page.half is not None and len(pixels) % 2:
        raise InputError(f"{page}: its {len(pixels)} rows cannot be two `stacked` exposures")
    return pixels if page.half is None else np.split(pixels, 2)[page.half], bits


def _check_size(page: Page, pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise InputError(f"{page}: an image of {pixels:,} pixels is past the limit of {MAX_PIXELS:,}")


def _read_other(page: Page, upright: bool) -> np.ndarray:
    with Image.open(page.path, formats=["PNG", "BMP", "JPEG"]) as image:
        _check_size(page, image.width * image.height)
        if image.format == "PNG":  # Pillow would cut 16-bit colour to 8 bits
            return imagecodecs.png_decode(page.path.read_bytes())
        if upright:
            ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image if image.mode == "L" else image.convert("RGB"))


def _read_tiff(page: Page) -> tuple[np.ndarray, int | None]:
    with tifffile.TiffFile(page.path) as tiff:
        stored = tiff.pages.first
        if page.offset is not None:
            tiff.filehandle.seek(page.offset)
            stored = tifffile.TiffPage(tiff, index=page.index or 0)
        _check_size(page, stored.imagewidth * stored.imagelength)
        if max(map(sum, zip(stored.dataoffsets, stored.databytecounts, strict=True))) > tiff.filehandle.size:
            raise InputError(f"{page}: the image is truncated")
        if page.index is not None and page.offset is None:
            pixels = np.array(tifffile.memmap(page.path, mode="r").reshape(-1, *stored.shape)[page.index])
        else:
            pixels = stored.asarray()
        pixels = pixels.astype(np.uint8) if pixels.dtype == bool else pixels
        bits = stored.bitspersample if stored.bitspersample < 16 else None
        if stored.axes == "SYX":
            if (pixels != pixels[0]).any():
                raise InputError(f"{page}: its {len(pixels)} planes could be colours or frames; save grey pages")
            return pixels[0], bits
        if stored.photometric == tifffile.PHOTOMETRIC.PALETTE and stored.colormap is not None:
            return np.moveaxis(stored.colormap[:, pixels], 0, -1), 16 if stored.colormap.max() > 255 else 8
        if stored.photometric == tifffile.PHOTOMETRIC.MINISWHITE and pixels.dtype.kind == "u":
            return 2**stored.bitspersample - 1 - pixels, bits
        return pixels, bits
