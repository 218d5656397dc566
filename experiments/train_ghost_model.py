"""Trains the network that tells `fit`'s ghosts from its particles, on fits to widely varied scenes.

    python experiments/train_ghost_model.py FOLDER --scenes SEEDS --out aipr_jax/weights/ghosts.safetensors

docs/training.md has the shipped seeds. A scene takes about 8 s of one core, and is kept in FOLDER,
so a run resumes and several can share the work.
Every fifth scene is held out, and scored at the end. Train anew whenever the solver or `fit.ghosts.describe` changes.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import aipr_jax as ap
from aipr_jax.fit.ghosts import ghost_chances, ghost_logits
from aipr_jax.fit.schedule import Limits
from aipr_jax.fit.solver import Status
from aipr_jax.io.atomic import replacing
from aipr_jax.io.weights import write_weights
from aipr_jax.reconstruction.finders import FITTED, fit_jointly, joint_rig
from aipr_jax.reconstruction.survey import survey_rig
from aipr_jax.reconstruction.verdict import believable
from aipr_jax.synthetic.scenes import LAB, photograph, seed_particles

SHAPE = 160, 160  # of every image, so that the scenes share their compilations
MEMBERS, WIDTH, STEPS, BATCH = 8, 32, 5000, 512
BLUR = 0.4, 0.1  # standard deviations of noise on the evidence: on a frame, and on a particle
OVEREXPOSED, ORDINARY, NOISY = 1000, 2000, 3000  # the first seeds of such scenes
ROUNDS = 20  # of a fit, at most; the few scenes that want more would take most of the time
PER_SCENE = 1500  # particles that a scene counts for, at most


def centred(cameras: list[ap.Camera]) -> list[ap.Camera]:
    return [camera.shifted(np.array(SHAPE) / 2 - camera.project(np.zeros(3))) for camera in cameras]


def draw_rig(rng: np.random.Generator) -> tuple[list[ap.Camera], ap.Grid]:
    count, tilt = rng.choice([2, 3, 4, 6], p=[0.03, 0.17, 0.7, 0.1]), rng.uniform(15, 40)
    views = [(tilt + rng.normal(0, 3), 360 * j / count + rng.normal(0, 8)) for j in range(count)]
    if rng.random() < 0.2:
        views = [(own + rng.normal(0, 2), rng.normal(0, 3) + 1e-3) for own in np.linspace(-tilt, tilt, count)]
    grid = ap.Grid.centred((int(rng.choice([32, 64, 128, 128, 160])), 112, 112))
    cameras, _ = ap.make_rig(grid, views, distance=4000)
    return centred(cameras), grid


def draw_conditions(rng: np.random.Generator, cameras: int) -> ap.Conditions:
    """From clean to harsh. Most are seeded near the point at which the fit begins to fail."""
    harshness = rng.choice([0, 0.25, 0.6, 1], p=[0.15, 0.3, 0.3, 0.25])

    def sometimes(most: float, share: float = 0.5) -> float:
        return float(rng.uniform(0, most) * harshness * (rng.random() < share))

    sigma = float(rng.choice([0.75, rng.uniform(0.55, 1.0), rng.uniform(0.9, 1.6)], p=[0.35, 0.45, 0.2]))
    limit = np.interp(harshness, [0, 0.25, 1], [0.45, 0.26, 0.1]) * (cameras - 1) / 3 * min(0.75 / sigma, 1) ** 2
    noise = rng.choice([0, 0.1, rng.uniform(0, 0.45)]) if not harshness else rng.uniform(0.02, 0.25)
    ellipse = 1 + sometimes(0.6, 0.3)
    return ap.Conditions(
        ppp=limit * float(rng.choice([rng.uniform(0.4, 1.15), np.exp(rng.uniform(-3.5, -0.7))], p=[0.65, 0.35])),
        sigma=sigma,
        dimmest=rng.uniform(0.15, 0.9),
        noise=noise,
        size_spread=rng.uniform(0, 0.3) * (harshness > 0),
        glint=rng.uniform(0.05, 0.2) * (harshness > 0) + sometimes(0.45),
        optics_spread=0.15 * (harshness > 0),
        blur=((ellipse, 1 / ellipse),) * cameras,
        background=float(rng.choice([-20, 100, 500], p=[0.1, 0.7, 0.2])) * (harshness > 0),
        ceiling=65535,
        overfill=90 * (rng.random() < 0.7),
        brightness_spread=sometimes(0.9, 0.7),
        turn=rng.uniform(0, 90) * (rng.random() < 0.6 * harshness),
        defocus=sometimes(0.9, 0.3),
        astigmatism=sometimes(0.8),
        halo=sometimes(0.35),
        exposure=sometimes(1, 0.3),
        shot_noise=sometimes(4),
        vibration=sometimes(0.5),
        warp=sometimes(0.45, 0.4),
        reflections=sometimes(0.004, 0.25),
    )


def overexposed(conditions: ap.Conditions, cameras: int, rng: np.random.Generator) -> ap.Conditions:
    """Bright, clean 8-bit images of very unequal particles, many of them saturated, as labs often take them."""
    sigma = rng.uniform(0.65, 1.05)
    return replace(
        conditions,
        ppp=np.exp(rng.uniform(-4.4, -2.6)) * (cameras - 1) / 3 * (0.75 / sigma) ** 2,
        sigma=sigma,
        noise=rng.uniform(0.002, 0.03),
        peak=255 * np.exp(rng.uniform(-0.5, 1.4)),
        ceiling=255,
        background=rng.uniform(0, 20),
        brightness_spread=rng.uniform(0.4, 1.2),
        size_spread=rng.uniform(0.05, 0.25),
        glint=rng.uniform(0.1, 0.35),
        halo=rng.uniform(0, 0.2),
        warp=rng.uniform(0, 0.25),
        shot_noise=rng.uniform(0, 0.3),
        exposure=0,
    )


def ordinary(rng: np.random.Generator) -> tuple[list[ap.Camera], ap.Grid, ap.Conditions]:
    """The commonest rig, well calibrated, at the seeding that people use with it."""
    grid, tilt, turn = ap.Grid.centred((int(rng.uniform(100, 150)), 112, 112)), rng.uniform(26, 35), rng.uniform(0, 90)
    cameras, _ = ap.make_rig(grid, [(tilt + rng.normal(), turn + 90 * j + rng.normal(0, 3)) for j in range(4)], 4000)
    conditions = replace(LAB, ppp=rng.uniform(0.09, 0.21), noise=rng.uniform(0.06, 0.16), overfill=110)
    if (kind := rng.random()) < 0.15:
        conditions = ap.Conditions(ppp=rng.uniform(0.1, 0.2), noise=rng.uniform(0.15, 0.35), overfill=110)
    elif kind < 0.45:
        laser = dict(astigmatism=0.6, halo=0.15, shot_noise=2, vibration=0.25, brightness_spread=0.5, glint=0.2)
        conditions = replace(conditions, ppp=conditions.ppp / 2.5, dimmest=0.7, turn=turn, **laser)  # type: ignore[arg-type]
    return centred(cameras), grid, conditions


def fit_scene(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The evidence on each fitted particle within the volume, and whether it is a ghost."""
    rng = np.random.default_rng([2027, seed])
    cameras, grid = draw_rig(rng)
    conditions = draw_conditions(rng, len(cameras))
    if seed >= ORDINARY:
        cameras, grid, conditions = ordinary(rng)
        if seed >= NOISY:
            ppp, noise, overfill = rng.uniform(0.06, 0.2), rng.uniform(0.15, 0.42), 110 * int(rng.random() < 0.4)
            conditions = ap.Conditions(ppp=ppp, noise=noise, overfill=overfill)
    elif seed >= OVEREXPOSED:
        conditions = overexposed(conditions, len(cameras), rng)
    elif rng.random() < 0.25:
        conditions = replace(conditions, ceiling=max(conditions.background, 0) * 1.3 + np.exp(rng.uniform(4.8, 7)))
    true = seed_particles(cameras, grid, conditions, rng)
    motion = rng.normal(0, 3, 3) + 2 * np.sin(true.positions @ rng.normal(0, 0.04, (3, 3)))
    images = photograph(true, cameras, SHAPE, conditions, rng, motion=motion).astype(np.float32)
    if rng.random() < 0.06:  # one camera is out of step, or shows something else
        moved = replace(true, positions=true.positions + motion * rng.choice([0.3, 1, 4]))
        images[-1] = photograph(moved, cameras, SHAPE, conditions, rng, motion=motion)[-1]
    survey = survey_rig([images], cameras, grid, np.ones(images.shape, bool))
    rig = joint_rig(cameras, grid, survey)
    result, _ = fit_jointly(
        survey.cleaner(images), np.zeros((len(cameras), 2)), rig, survey, Limits(most_rounds=ROUNDS)
    )
    found, reach = result.particles.positions, max(1.0, conditions.sigma)
    if conditions.vibration:  # what the cameras' shifts have in common cannot be known, and makes no ghost
        near = ap.match_particles(found, true.positions, 1.5 * reach)
        found = found + np.median(np.r_[true.positions[near.true_index] - found[near.found_index], [[0, 0, 0]]], 0)
    ghost = ~np.isin(np.arange(len(found)), ap.match_particles(found, true.positions, reach).found_index)
    counted = grid.contains(found) & (result.status != Status.HOPELESS)
    return result.evidence[counted], ghost[counted]


def train(scenes: list[tuple[np.ndarray, np.ndarray]]) -> dict[str, np.ndarray]:
    evidence, ghost = map(np.concatenate, zip(*scenes, strict=True))
    fixed = {"mean": evidence.mean(0), "scale": evidence.std(0) + np.float32(1e-6)}
    rng, counts, weights = np.random.default_rng(0), np.array([len(own) for _, own in scenes]), {}
    for layer, (inputs, outputs) in enumerate([(evidence.shape[1], WIDTH), (WIDTH, WIDTH), (WIDTH, 1)]):
        weights[f"kernel_{layer}"] = jnp.float32(rng.normal(0, inputs**-0.5, (MEMBERS, inputs, outputs)))
        weights[f"bias_{layer}"] = jnp.zeros((MEMBERS, 1, outputs))
    optimiser = optax.adamw(optax.cosine_decay_schedule(4e-3, STEPS), weight_decay=0.1)

    @jax.jit
    def step(weights: optax.Params, state: optax.OptState, x: jax.Array, y: jax.Array) -> tuple:
        def loss(own: dict) -> jax.Array:
            return optax.sigmoid_binary_cross_entropy(ghost_logits(own | fixed, x), y).mean()

        changes, state = optimiser.update(jax.grad(loss)(weights), state, weights)
        return optax.apply_updates(weights, changes), state

    state, share = optimiser.init(weights), np.minimum(counts, PER_SCENE) ** 0.5
    of_frame = np.mean([own.std(0) for own, _ in scenes], 0) < 1e-2 * fixed["scale"]
    blur = np.where(of_frame, *BLUR).astype(np.float32)
    for _ in range(STEPS):
        scene = rng.choice(len(scenes), (MEMBERS, BATCH), p=share / share.sum())
        rows = (np.cumsum(counts) - counts)[scene] + rng.integers(counts[scene])
        # Blurred, the figures of a whole frame cannot serve to recognise its scene.
        blurred = evidence[rows] + blur * fixed["scale"] * rng.standard_normal((BATCH, evidence.shape[1]), np.float32)
        weights, state = step(weights, state, blurred, ghost[rows])
    return jax.device_get(weights) | fixed


def score(weights: dict[str, np.ndarray], scenes: list[tuple[np.ndarray, np.ndarray]]) -> str:
    rows = []
    for evidence, ghost in scenes:
        chance = ghost_chances(weights, evidence)
        if (kept := believable(chance, FITTED)).sum() >= max(100, 0.3 * len(kept)):
            rows.append((chance[kept].mean(), ghost[kept].mean()))
    stated, true = np.transpose(rows)
    return (
        f"{len(rows)} of {len(scenes)} scenes keep 100 particles and 30 %. "
        f"Over 5 % are ghosts in {(true > 0.05).sum()}, and at worst {true.max():.1%}. "
        f"The stated share is within 3 points in {(abs(true - stated) < 0.03).sum()}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scenes", nargs="*", default=[], help="seeds, as A:B")
    parser.add_argument("--out", type=Path, help="trains on all scenes in the folder, and writes the weights here")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for seed in (seed for seeds in arguments.scenes for seed in range(*map(int, seeds.split(":")))):
        if not (path := arguments.folder / f"{seed}.npy").exists():
            try:
                evidence, ghost = fit_scene(seed)
            except ap.InputError as error:
                print(f"scene {seed}: {error}")
                continue
            with replacing(path) as partial, partial.open("wb") as file:
                np.save(file, np.c_[evidence, ghost])
            print(f"scene {seed}: {len(ghost)} particles, {ghost.sum()} ghosts", flush=True)
    if arguments.out:
        tables = {int(path.stem): np.load(path) for path in sorted(arguments.folder.glob("*.npy"))}
        taught, held_out = (
            [(own[:, :-1], own[:, -1]) for seed, own in tables.items() if len(own) and (seed % 5 == 0) == held]
            for held in (False, True)
        )
        weights = train(taught)
        write_weights(arguments.out, weights, {"model": "ghosts", "scenes": len(taught)})
        print(f"Trained on {len(taught)} scenes. Held out: {score(weights, held_out or taught)}")


if __name__ == "__main__":
    main()
