"""Each reconstruction method through the library, on one frame, beside compiled loops and OpenLPT."""

import argparse
import functools
import importlib.util
import os
from collections.abc import Iterator

import numpy as np
from harness import SIZES, Row, in_new_process, make_scene, peak_gigabytes, timed

import aipr_jax

SPARSE = 0.05  # particles per pixel that OpenLPT resolves
PEERS = {"mlos": "numba MLOS", "sf-mart": "numba SF-MART", "aipr": "", "aipr-loop": "", "fit": "numba SF-MART"}
_LONG = 40.0  # seconds, past which the first frame, with its compilation, stands for a warm one


def _quality(volume: np.ndarray, scene: aipr_jax.Scene) -> str:
    """On the middle 780×780 voxels at most, to spare memory."""
    depth, rows, columns = (min(side, 780) for side in scene.grid.shape)
    inner = aipr_jax.Grid.centred((depth, rows, columns), scene.grid.voxel_size)
    truth = aipr_jax.render_volume(scene.particles, inner)
    return f"{aipr_jax.quality(volume[scene.grid.slices_of(inner)], truth):.3f}"


def _ours(method: str, size: str, ppp: float) -> tuple[float, float, float, str]:
    """Seconds of set-up with compilation, seconds of a warm frame, peak GB and Q."""
    scene, prepare = make_scene(size, ppp), aipr_jax.prepare
    survey, reconstruct = timed(lambda: prepare(scene.images, scene.cameras, scene.grid, method=method))
    result = reconstruct(scene.images)
    seconds = [result.seconds]
    for _ in range(0 if result.seconds > _LONG else 1 if size == "large" else 3):
        del result
        seconds.append((result := reconstruct(scene.images)).seconds)
    warm = float(np.median(seconds[1:] or seconds))
    return survey + max(seconds[0] - warm, 0), warm, peak_gigabytes(), _quality(np.asarray(result.volume), scene)


def _peer(name: str, size: str, ppp: float) -> tuple[float, str]:
    """Seconds of a warm frame, and Q."""
    scene = make_scene(size, ppp)
    if name == "OpenLPT":
        from peers.openlpt_ipr import prepare

        for stream in (1, 2):  # it prints every step
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        seconds, points = timed(prepare(scene))
        matches = aipr_jax.match_particles(points, scene.particles.positions, scene.grid.voxel_size)
        return seconds, f"{matches.found:.1%} found, {matches.ghosts:.1%} ghosts"
    from peers import numba_mart

    run = numba_mart.prepare(scene, iterations=10 * (name == "numba SF-MART"))
    seconds, volume = timed(run, 1 if size == "large" else 3)
    return seconds, _quality(volume, scene)


_peer_once = functools.cache(functools.partial(in_new_process, _peer))


def rows(args: argparse.Namespace) -> Iterator[Row]:
    yield (
        "Size",
        "Method",
        "ppp",
        "Q",
        "Set-up, s",
        "Frame, s",
        "Peak GB",
        "Peer",
        "Its Q",
        "Its frame, s",
        "Peer / ours",
    )
    for size in args.sizes:
        cases = [(method, SIZES[size][1], peer) for method, peer in PEERS.items()]
        for method, ppp, peer in cases + [("fit", SPARSE, "OpenLPT")] * (size != "large"):
            if args.only and method not in args.only:
                continue
            try:
                first, warm, peak, q = in_new_process(_ours, method, size, ppp)
            except aipr_jax.InputError as error:
                yield (
                    size,
                    f"`{method}`",
                    ppp,
                    "refused",
                    *[""] * 3,
                    str(error).split(": ")[1].split(". ")[0],
                    *[""] * 3,
                )
                continue
            against: Row = [""] * 4
            if peer and importlib.util.find_spec("pyopenlpt" if peer == "OpenLPT" else "numba"):
                seconds, its_q = _peer_once(peer, size, ppp)
                against = peer, its_q, seconds, f"{seconds / warm:.1f}"
            yield size, f"`{method}`", str(ppp), q, f"{first:.0f}", warm, f"{peak:.1f}", *against
