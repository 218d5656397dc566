"""An experiment file with everything that it points to: cameras, grid, masks and frames."""

import contextlib
import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aipr_jax.calibration.markers import MarkerFit
from aipr_jax.errors import InputError, naming
from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.rays import pixels_per_unit
from aipr_jax.geometry.solids import Solid
from aipr_jax.io.images import Page, read_image, unmasked_pixels
from aipr_jax.io.sequences import FrameNumbering, find_frames, match_frames
from aipr_jax.piv.experiment.cameras import camera_of
from aipr_jax.piv.experiment.image_layout import check_crops, check_not_stacked
from aipr_jax.piv.experiment.schema import CameraTable, ExperimentFile, read_experiment_file
from aipr_jax.piv.experiment.solid_table import load_solids
from aipr_jax.reconstruction.cleaning import spread_over

log = logging.getLogger(__name__)

_SAMPLE_FRAMES = 8, 24  # fewest and most that are surveyed, of a recording that has so many
_SAMPLE_PIXELS = 2**26  # of all cameras and frames, which decides between those


class Sample(NamedTuple):
    """Frames that are spread over a recording, for a survey."""

    places: list[int]  # in the sequence
    frames: list[np.ndarray]  # as `read_frame` gives them


@dataclass(frozen=True, repr=False)
class Experiment:
    """A recording with its cameras, grid and masks, from `load_experiment`. Frames are read on demand."""

    path: Path
    file: ExperimentFile
    fits: tuple[MarkerFit, ...]
    grid: Grid
    frames: list[tuple[Page, ...]]  # per instant, one page per camera
    sensor_shapes: tuple[tuple[int, ...], ...]  # per camera, (rows, columns) before cropping
    valid: np.ndarray  # (cameras, rows, columns): false on masked pixels, and on the padding of smaller images
    timeline: FrameNumbering
    solids: tuple[Solid, ...] = ()

    def __repr__(self) -> str:
        return f"Experiment({str(self.path)!r}, {len(self.fits)} cameras, {len(self.frames)} frames, {self.grid})"

    @property
    def cameras(self) -> list[Camera]:
        return [fit.camera for fit in self.fits]

    def inputs(self) -> set[Path]:
        """The resolved paths of all files that it names."""
        names = [name for table in self.file.camera for name in (table.calibration, table.mask)]
        named = (self.path.parent / name for name in (*names, *(table.file for table in self.file.solid)) if name)
        return {path.resolve() for path in {self.path, *named, *(p.path for pages in self.frames for p in pages)}}

    def select(self, frames: slice) -> range:
        if not (selected := range(len(self.frames))[frames]):
            raise InputError(f"{self.path} has frames 0:{len(self.frames)}, and none of those asked for")
        return selected

    def sample(self, within: Sequence[int] | None = None) -> Sample:
        """Frames spread over the recording, or over those at some places `within` it. Bad ones are left out."""
        within = within or range(len(self.frames))
        most = int(np.clip(_SAMPLE_PIXELS // self.valid.size, *_SAMPLE_FRAMES))
        frames, errors = {}, []
        for index in (within[i] for i in spread_over(len(within), most)):
            try:
                frames[index] = self.read_frame(index)
            except InputError as error:
                errors.append(error)
        if not frames:
            raise errors[0]
        return Sample(list(frames), list(frames.values()))

    def read_frame(self, index: int) -> np.ndarray:
        """(cameras, rows, columns) float32 counts, cropped, and padded at the far edges to one size."""
        pages = self.frames[index]
        whole = {page: read_image(page) for page in dict.fromkeys(pages)}  # a splitter's views share a file
        images = np.zeros(self.valid.shape, np.float32)
        for j, (page, table, shape) in enumerate(zip(pages, self.file.camera, self.sensor_shapes, strict=True)):
            if whole[page].shape != shape:
                raise InputError(
                    f"{page}: the image is {_size(whole[page].shape)}, but this camera's are {_size(shape)}"
                )
            view = _crop(whole[page], table)
            images[j, : len(view), : view.shape[1]] = view
            if np.ptp(images[j][self.valid[j]]) == 0:
                raise InputError(f"{page}: the image of camera {j + 1} is blank")
        return images


def load_experiment(path: Experiment | Path | str) -> Experiment:
    """Reads an experiment file, fits its cameras and finds its frames. Images are read when asked for."""
    if isinstance(path, Experiment):
        return path
    path = Path(path)
    file = read_experiment_file(path)
    found = [find_frames(path.parent, t.images, t.pages_used, t.order, t.halves) for t in file.camera]
    frames, timeline = match_frames(found, [table.offsets for table in file.camera])
    sources = [(own[min(own)], table.crop) for own, table in zip(found, file.camera, strict=True)]
    for j, source in enumerate(sources):
        if source in sources[:j]:
            raise InputError(
                f"{path}: cameras {sources.index(source) + 1} and {j + 1} are given the same images; "
                "if a file holds several cameras, give each its `crop` or `pages`"
            )
    unmasked = [_usual_pixels([pages[j] for pages in frames]) for j in range(len(file.camera))]
    shapes = tuple(own.shape for own in unmasked)
    masks = [_usable_pixels(path, j, table, unmasked[j]) for j, table in enumerate(file.camera)]
    bounds, unit = np.array([file.volume.x, file.volume.y, file.volume.z]), file.volume.unit
    fits = tuple(_view(t, path.parent, bounds, unit, shape) for t, shape in zip(file.camera, shapes, strict=True))
    valid = np.zeros((len(masks), *np.max([mask.shape for mask in masks], 0)), bool)
    for j, mask in enumerate(masks):
        valid[j, : len(mask), : mask.shape[1]] = mask
    grid = _make_grid(path, file, fits)
    solids = load_solids(file.solid, path, grid, unit)
    with naming(path):
        check_crops(file.camera, fits, grid)
        check_not_stacked(file.camera, fits, grid, shapes, [frames[index] for index in spread_over(len(frames), 2)])
    return Experiment(path, file, fits, grid, frames, shapes, valid, timeline, solids)


def _view(table: CameraTable, folder: Path, bounds: np.ndarray, unit: str, shape: tuple[int, ...]) -> MarkerFit:
    """The camera, with pixels that count from the corner of the crop."""
    calibrated = shape if table.calibrated_on == "frame" else _crop(np.empty(shape, bool), table).shape
    fit = camera_of(table, folder, bounds, unit, () if table.sensor_corner else calibrated)
    row, column = table.view_corner
    return replace(fit, camera=fit.camera.shifted([-column, -row])) if row or column else fit


def _size(shape: tuple[int, ...]) -> str:
    return f"{shape[0]} rows × {shape[1]} columns"


def _crop(image: np.ndarray, table: CameraTable) -> np.ndarray:
    return image[slice(*table.crop[:2]), slice(*table.crop[2:])] if table.crop else image


def _usual_pixels(pages: list[Page]) -> np.ndarray:
    """`unmasked_pixels` of the commonest size among the first frames, so that an odd one takes the blame itself."""
    first: list[np.ndarray] = []
    for page in pages[:20]:
        with contextlib.suppress(InputError):
            first.append(unmasked_pixels(page))
        if len(first) == 3:
            break
    first = first or [unmasked_pixels(pages[0])]
    shape = statistics.mode(own.shape for own in first)
    return np.any([own for own in first if own.shape == shape], 0)


def _usable_pixels(path: Path, j: int, table: CameraTable, unmasked: np.ndarray) -> np.ndarray:
    shape = unmasked.shape
    if table.crop and (table.crop[1] > shape[0] or table.crop[3] > shape[1]):
        raise InputError(f"{path}: the crop {list(table.crop)} of camera {j + 1} leaves its image of {_size(shape)}")
    usable = _crop(unmasked, table).copy()
    if table.mask:
        mask = read_image(path.parent / table.mask)
        if mask.shape not in (shape, usable.shape):
            raise InputError(
                f"{path.parent / table.mask}: the mask is {_size(mask.shape)}, but the image {_size(shape)}"
            )
        usable &= (_crop(mask, table) if mask.shape == shape else mask) > mask.max() / 2
    for top, bottom, left, right in table.exclude:
        if top >= len(usable) or left >= usable.shape[1]:
            raise InputError(
                f"{path}: exclude {[top, bottom, left, right]} of camera {j + 1} misses its view of "
                f"{_size(usable.shape)}; it counts from the crop's corner"
            )
        usable[top:bottom, left:right] = False
    if not usable.any():
        raise InputError(f"{path}: camera {j + 1} is masked entirely; a mask is white where pixels are to be used")
    return usable


def _make_grid(path: Path, file: ExperimentFile, fits: tuple[MarkerFit, ...]) -> Grid:
    volume = file.volume
    pixel = 1 / np.median([pixels_per_unit(fit.camera, fit.bounds.mean(1)) for fit in fits])
    with naming(path):
        grid = Grid.from_bounds(volume.x, volume.y, volume.z, volume.voxel_size or float(f"{pixel:.3g}"))
    covered = np.stack([np.max([f.bounds[:, 0] for f in fits], 0), np.min([f.bounds[:, 1] for f in fits], 0)], 1)
    for name, (low, high), (lowest, highest) in zip("xyz", grid.bounds, covered, strict=True):
        if max(lowest - low, high - highest) > 0.15 * (highest - lowest):
            log.warning(
                "the volume leaves the markers' range, %s = %.4g to %.4g: the cameras are extrapolated",
                name,
                lowest,
                highest,
            )
    return grid
