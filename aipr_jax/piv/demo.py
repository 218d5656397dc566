"""A small synthetic scene, reconstructed by each method, scored and drawn."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from aipr_jax.errors import InputError
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.particles import render_volume
from aipr_jax.io.atomic import check_writable, replacing
from aipr_jax.io.guard import refuse_to_replace
from aipr_jax.piv.experiment.scene_files import write_experiment
from aipr_jax.piv.results.frame_plots import draw_slices
from aipr_jax.reconstruction.reconstructor import prepare
from aipr_jax.reconstruction.settings import Method
from aipr_jax.synthetic.rigs import make_rig
from aipr_jax.synthetic.scenes import Conditions, Scene, make_scene
from aipr_jax.tomo.metrics import match_particles, quality

PICTURE, _TRUTH = "demo.png", "truth_000000.csv"
_METHODS: tuple[Method, ...] = ("mlos", "sf-mart", "aipr", "aipr-loop", "fit")


@dataclass(frozen=True)
class DemoScore:
    """One method's result on the demo's scene: Q, and the shares found and of ghosts."""

    method: str
    quality: float
    found: float
    ghosts: float
    seconds: float  # compiled


def _store(scene: Scene, folder: Path) -> None:
    """Writes the files that `folder` lacks. A user may have edited the others, so they stay."""
    with tempfile.TemporaryDirectory() as name:
        fresh = write_experiment(Path(name), [scene]).parent
        if (folder / _TRUTH).exists() and (folder / _TRUTH).read_bytes() != (fresh / _TRUTH).read_bytes():
            raise InputError(f"{folder} holds another scene than the demo's: choose another --out")
        for path in (fresh / _TRUTH, *fresh.rglob("*.*")):
            if not (target := folder / path.relative_to(fresh)).exists():
                with replacing(target) as partial:
                    shutil.copyfile(path, partial)


def run_demo(
    out: Path | str, methods: Sequence[Method] = _METHODS, on_score: Callable[[DemoScore], None] = lambda score: None
) -> list[DemoScore]:
    """Writes `demo.png`, and the scene as an experiment that `reconstruct` can run, into `out`."""
    out = Path(out)
    if not (out / "scene" / _TRUTH).exists():
        refuse_to_replace([out / "scene", out / PICTURE])
    check_writable(out / PICTURE)
    grid = Grid.centred((48, 96, 120), 0.05)
    cameras, image_shape = make_rig(grid, distance=3000)
    scene = make_scene(cameras, grid, image_shape, Conditions(ppp=0.15))
    _store(scene, out / "scene")
    truth = render_volume(scene.particles, grid)
    volumes, scores = {f"truth, {len(scene.particles):,} particles": truth}, []
    for method in methods:
        reconstructor = prepare(scene.images, cameras, grid, method=method)
        reconstructor(scene.images)
        result = reconstructor(scene.images)
        assert result.volume is not None
        matches = match_particles(result.particles.positions, scene.particles.positions, grid.voxel_size)
        scores.append(
            DemoScore(method, float(quality(result.volume, truth)), matches.found, matches.ghosts, result.seconds)
        )
        volumes[f"{method}, Q = {scores[-1].quality:.3f}"] = result.volume
        on_score(scores[-1])
    draw_slices(out / PICTURE, volumes, grid)
    return scores
