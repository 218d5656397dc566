"""The two ways in which `fit` finds particles: matching blobs that stand apart, and fitting spots that overlap."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import as_file, files
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from aipr_jax.calibration.agreement import REACH
from aipr_jax.fit.ghosts import ghost_chances
from aipr_jax.fit.model import Frame
from aipr_jax.fit.rig import FitRig, make_fit_rig, take_frame
from aipr_jax.fit.schedule import Limits
from aipr_jax.fit.solver import FitResult, Status, solve, start
from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.doubles import doubles
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.particles import Particles
from aipr_jax.geometry.rays import pixels_per_voxel
from aipr_jax.imaging.blobs import ImageBlobs
from aipr_jax.imaging.seeding import APART, CERTAIN, bin_images, bin_levels, bin_mask, frame_blobs
from aipr_jax.imaging.spot_statistics import measure_spots
from aipr_jax.io.weights import read_weights
from aipr_jax.reconstruction.cleaning import CleanFrame
from aipr_jax.reconstruction.survey import Survey, looks_at_volume, worst_offset
from aipr_jax.triangulation.candidates import Rig
from aipr_jax.triangulation.matcher import Triangulated, learn_odds, match_blobs
from aipr_jax.triangulation.odds import Odds

GHOST_MODEL = "ghosts.safetensors"
_ENOUGH_BLOBS = 3000  # per camera, over the frames from which the odds are learned
# No two particles share a blob, which makes them independent.
_OF_MATCHING = {"found_by": "blob matching", "status": "settled", "rounds": 1, "independence": 1.0}
_ROOM = 3  # pixels around the lit region, since an error may put a particle just outside


class Standard(NamedTuple):
    """What is asked of one way's particles."""

    worst_chance: float  # of being a ghost, from which a particle is never kept
    enough: float  # share of what the images show that must be left, for a frame to count


# The network overrates a doubt, and the odds of a match leave out that it may be misplaced. Blobs count towards what
# the images show even if their particles lie far outside the volume.
FITTED, MATCHED = Standard(0.7, 0.3), Standard(0.42, 0.1)


@dataclass(frozen=True)
class Found:
    """All that one way finds in a frame, before the verdict."""

    particles: Particles  # world units, outside the requested grid too, with `ghost_chance`
    support: np.ndarray  # (n,) what each is worth, such that all that the images show add up to 1
    standard: Standard
    absence: np.ndarray  # (cameras,) share of the bright particles that a camera has in view, and does not show
    shifts: np.ndarray  # (cameras, 2) pixels by which the images lie off the calibration
    sigma: np.ndarray  # (cameras, 2) typical widths of the spots in pixels, along columns and rows
    disparity: float  # pixels by which a spot's centre typically misses its particle, where that is measured
    ppp: float
    unexplained: float
    residual: Callable[[], tuple[np.ndarray, np.ndarray]]  # as in `Reconstruction`
    report: dict[str, Any] = field(default_factory=dict)

    @property
    def chance(self) -> np.ndarray:
        """(n,) that each particle is a ghost."""
        assert self.particles.ghost_chance is not None
        return self.particles.ghost_chance


Finder = Callable[[CleanFrame, np.ndarray], Found]  # from a frame, and the (cameras, 2) shifts that it is known to have


@functools.cache
def _ghost_model() -> dict[str, np.ndarray]:
    with as_file(files("aipr_jax") / "weights" / GHOST_MODEL) as path:
        return read_weights(path)[0]


def joint_rig(cameras: Sequence[Camera], grid: Grid, survey: Survey) -> FitRig:
    """For images that are binned as the survey says."""
    binning, cleaner = survey.seeding.binning, survey.cleaner
    corner = np.full(2, (1 - binning) / 2)
    binned = [own._replace(numerator=own.numerator / binning) for own in (camera.shifted(corner) for camera in cameras)]
    masks = bin_mask(cleaner.valid, binning), bin_mask(cleaner.region, binning)
    lit = grid.widened(survey.margins(1.0))
    rig = make_fit_rig(binned, lit, *masks, bin_levels(cleaner.levels, binning), survey.seeding.binned)
    return replace(rig, shadows=survey.shadows and survey.shadows.in_voxels(rig.space, binning))


def joint_frame(frame: CleanFrame, rig: FitRig, survey: Survey) -> tuple[FitRig, Frame, Array]:
    """What the solver starts from: the rig with this frame's levels and seeding, its canvases and its lit pixels."""
    binning = survey.seeding.binning
    above, levels = bin_images(frame.above, binning), bin_levels(frame.levels, binning)
    usual = (frame.levels.peak == survey.levels.peak).all()
    rig = replace(
        rig, levels=levels, spots=rig.spots if usual else measure_spots(above, rig.valid, rig.on_volume, levels)
    )
    return take_frame(above, ~bin_mask(~frame.saturated, binning), rig)


def fit_jointly(
    frame: CleanFrame, shifts: np.ndarray, rig: FitRig, survey: Survey, limits: Limits | None = None
) -> tuple[FitResult, FitRig]:
    """The solver's result for a frame, and the rig with that frame's levels and seeding."""
    rig, canvases, lit = joint_frame(frame, rig, survey)
    optics = rig.first_optics()._replace(shift=np.float32(shifts / survey.seeding.binning))
    return solve(start(rig, canvases, lit, optics=optics, limits=limits)), rig


@dataclass(frozen=True)
class JointFitter:
    """A `Finder`."""

    rig: FitRig  # from `joint_rig`
    survey: Survey

    def __call__(self, frame: CleanFrame, shifts: np.ndarray) -> Found:
        return self.found(*fit_jointly(frame, shifts, self.rig, self.survey))

    def found(self, result: FitResult, rig: FitRig) -> Found:
        """From the solver's result for a frame, and that frame's rig."""
        count, binning = len(result.particles), self.survey.seeding.binning
        scale = np.mean(rig.levels.peak * rig.spots.peak / self.rig.levels.peak / self.rig.spots.peak)
        chance = np.ones(count) if result.status == Status.HOPELESS else ghost_chances(_ghost_model(), result.evidence)
        if self.survey.seeding.contact < APART:  # in a crowd, no excess of close pairs could show
            lengths = np.full(count, result.sigma.max())
            chance = 1 - (1 - chance) * (1 - doubles(result.fitted.position.T, lengths, spare_first=False))
        return Found(
            replace(result.particles, intensity=scale * result.particles.intensity, ghost_chance=chance),
            np.full(count, (1 - min(result.unexplained, 1)) / max(count, 1)),
            FITTED,
            np.zeros(len(rig.valid)),
            binning * result.optics.shift,
            binning * result.sigma,
            0.0,
            float(rig.spots.ppp.mean()) / binning**2,
            result.unexplained,
            lambda: (result.images, result.residual),
            {"found_by": "joint fit", "status": str(result.status), "rounds": result.rounds}
            | {"independence": round(result.independence, 4)},
        )


def blob_rig(cameras: Sequence[Camera], grid: Grid, survey: Survey) -> tuple[Rig, Grid]:
    """The rig for matching, and the grid of about one voxel a pixel whose indices are its coordinates."""
    lit = grid.widened(survey.margins(1.0))
    pixel = lit.voxel_size / pixels_per_voxel(cameras, lit)
    x, y, z = lit.bounds + np.array([-_ROOM, _ROOM]) * pixel
    space = Grid.from_bounds(x, y, z, pixel)
    region = survey.valid & looks_at_volume(cameras, space, survey.valid.shape)
    box, shadows = Grid(space.shape, (0.0, 0.0, 0.0)), survey.shadows and survey.shadows.in_voxels(space)
    return Rig([camera.in_voxels(space) for camera in cameras], box, region, shadows), space


def views_of(frame: CleanFrame, rig: Rig, survey: Survey) -> list[ImageBlobs] | None:
    """None if some camera shows next to nothing."""
    views = frame_blobs(frame.above, rig.valid, frame.levels, survey.seeding.smoothing, survey.seeding.haze)
    return views if min(len(view.blobs.height) for view in views) > 1 else None


def _images(frame: CleanFrame) -> np.ndarray:
    return np.asarray(frame.above) / frame.levels.peak[:, None, None]


def _nothing(frame: CleanFrame, survey: Survey) -> Found:
    none, zeros = np.zeros(0), np.zeros((len(frame.spots), 2))
    particles = Particles(np.zeros((0, 3)), none, np.zeros((0, 3)), none)
    return Found(
        particles,
        none,
        MATCHED,
        zeros[:, 0],
        zeros,
        survey.spots.sigma.T,
        0,
        0,
        0,
        lambda: (_images(frame),) * 2,
        _OF_MATCHING,
    )


@dataclass(frozen=True)
class BlobMatcher:
    """A `Finder`, from `blob_matcher`."""

    rig: Rig
    space: Grid  # whose voxel indices are the rig's coordinates
    survey: Survey
    odds: Odds
    standard: Standard
    usual_spots: float

    def __call__(self, frame: CleanFrame, shifts: np.ndarray) -> Found:
        if not (views := views_of(frame, self.rig, self.survey)):
            return _nothing(frame, self.survey)
        return self.found(frame, views, match_blobs(views, shifts, self.rig, self.odds))

    def found(self, frame: CleanFrame, views: Sequence[ImageBlobs], matches: Triangulated) -> Found:
        """From a frame's blobs, and the particles that were made of them."""
        survey = self.survey
        blobs, camera, has = matches.table.blobs, matches.table.camera, matches.blob >= 0
        column, row = np.rint(blobs.centre).astype(int).T
        height = np.r_[np.asarray(frame.above)[camera, row, column].clip(0) / survey.levels.peak[camera], 0]
        particles = Particles(
            self.space.to_world(matches.point),
            height[matches.blob].sum(1) / has.sum(1),
            self.space.voxel_size * matches.sigma,
            matches.ghost_chance,
        )
        worth = np.minimum(height[:-1] * (survey.levels.peak / frame.levels.peak)[camera], 1) ** 2
        worth *= (blobs.contrast > CERTAIN) * survey.cleaner.region[camera, row, column]
        support = np.r_[worth / max(worth.sum(), 1e-30), 0][matches.blob].sum(1)
        weight = support * (1 - matches.ghost_chance)
        matched = np.isin(np.arange(len(camera)), matches.blob[matches.ghost_chance < 0.5])

        def residual() -> tuple[np.ndarray, np.ndarray]:
            images = _images(frame)
            return images, images * ~np.stack([view.paint(matched[camera == j]) for j, view in enumerate(views)])

        return Found(
            particles,
            support,
            self.standard,
            weight @ (matches.in_view & ~has) / (weight @ matches.in_view + 3 * support.max(initial=1e-30)),
            matches.shifts,
            survey.spots.sigma.T,
            matches.disparity,
            float(survey.spots.ppp.mean() * frame.spots.mean() / self.usual_spots),
            float(np.sqrt(worth[~matched].sum() / max(worth.sum(), 1e-30))),
            residual,
            _OF_MATCHING,
        )


def blob_matcher(
    cameras: Sequence[Camera], grid: Grid, survey: Survey, frames: Iterable[tuple[CleanFrame, np.ndarray]]
) -> BlobMatcher | None:
    """It learns from as many of the `frames`, each with its shifts, as it needs. None if they hold no blobs."""
    (rig, space), lessons, spots = blob_rig(cameras, grid, survey), [], []
    for frame, shifts in frames:
        if views := views_of(frame, rig, survey):
            lessons.append((views, shifts))
            spots.append(frame.spots.mean())
        if sum(len(view.blobs.height) for views, _ in lessons for view in views) > _ENOUGH_BLOBS * len(cameras):
            break
    if not lessons:
        return None
    # Cameras that are mixed up still agree on a few particles, such as those in a plane of symmetry.
    standard = MATCHED if worst_offset(survey.agreement) < REACH else MATCHED._replace(enough=FITTED.enough)
    return BlobMatcher(rig, space, survey, learn_odds(lessons, rig), standard, max(spots[0], 1))
