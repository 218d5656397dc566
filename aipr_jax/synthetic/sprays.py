"""Mie-scattering images of a multi-hole spray over one injection. A drawing of the regimes, not a model of the flow."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import binary_dilation, gaussian_filter, zoom
from scipy.special import expit

REGIMES = ("no_collapse", "transitional", "collapse", "pre_post")
_BORDERS = (0.3, 0.62)  # of the collapse between the first three
_LABEL_BLUR = 0.04  # of the collapse: near a border, neighbouring frames get conflicting labels


def _plumes(
    across: np.ndarray, along: np.ndarray, angles: np.ndarray, lengths: np.ndarray, collapse: float, tail: float
) -> np.ndarray:
    """Optical depth at places that are given from the injector tip, in units of the longest spray."""
    along, depth = np.maximum(along, 1e-3), np.zeros(across.shape)
    for angle, length in zip(angles, lengths * (1 + 0.2 * collapse), strict=True):
        # A collapsing plume leaves the hole at its own angle, and then bends in towards the axis.
        middle = np.tan(angle) * along * (1 - collapse * (0.1 + 0.9 * along / (along + 0.15)))
        width = 0.006 + along * (0.045 + 0.11 * collapse / (1 + 2 * along))
        off, reach = (across - middle) / width, along / np.cos(angle * (1 - 0.7 * collapse))
        front = expit((length * (1 - 0.03 * off**2) - reach) / 0.015)
        depth += np.exp(-(off**2) / 2) * front * expit((reach - tail) / 0.02) * 1.6 / (1 + 1.5 * along)
    return depth * (along > 1e-3)


def make_injection(
    collapse: float, frames: int, seed: int | Sequence[int] = 0, *, outlined: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """(frames, rows, columns) 12-bit counts, and each frame's index into `REGIMES`.

    `collapse` runs from 0, separate straight plumes, to 1, one column; each injection grows into its own. The seed
    sets the recording's nuisances: size, aim, exposure, background, noise, and the injector's plumes.
    A share of the frames, `outlined`, get an outline drawn on.
    """
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(200, 300, 2)
    y, x = np.indices((rows, columns)) / (rows * rng.uniform(0.68, 0.8))
    x, y, tilt = x - x.max() * rng.uniform(0.44, 0.56), y - rng.uniform(0.02, 0.1), rng.normal(0, 0.04)
    across, along = x * np.cos(tilt) - y * np.sin(tilt), x * np.sin(tilt) + y * np.cos(tilt)
    angles = np.radians(np.linspace(-1, 1, rng.integers(3, 5)) * rng.uniform(27, 32))
    gain, noise = rng.uniform(1800, 3800), rng.uniform(10, 60)
    background = rng.uniform(30, 300) * (1 + 0.4 * np.cos(rng.normal(0, 3) * x + rng.normal(0, 3) * y))
    opens, closes = rng.uniform(0.06, 0.14), rng.uniform(0.8, 0.9)
    lengths, images, labels = rng.uniform(0.9, 1.05, len(angles)), [], []
    for time in (np.arange(frames) + rng.random()) / frames:
        age, after = max(time - opens, 0) / (closes - opens), max(time - closes, 0) / (1 - closes)
        now = collapse * min(1, 2.5 * age)  # early frames look alike in every regime
        eddies = [zoom(rng.normal(size=(n, n)), (rows / n, columns / n), order=1) for n in (14, 14, 50)]
        sway = 0.025 * along * (1 + 2 * after)
        depth = _plumes(
            across + sway * eddies[0], along + sway * eddies[1], angles, lengths * age**0.6, now, after - 0.1
        )
        depth *= np.exp(0.2 * eddies[2]) * (age > 0) * (0.3 * (1 - after) if after else 1)
        image = background + gain * gaussian_filter(1 - np.exp(-depth), 0.7) + rng.normal(0, noise, depth.shape)
        if rng.random() < outlined:
            image[binary_dilation(depth > 0.25) & (depth <= 0.25)] = 4095
        images.append(image.clip(0, 4095).astype(np.uint16))
        regime = np.digitize(now + rng.normal(0, _LABEL_BLUR), _BORDERS)
        labels.append(regime if age and not after else REGIMES.index("pre_post"))
    return np.stack(images), np.array(labels)


def draw_cone(
    shape: tuple[int, int],
    nozzle: tuple[float, float],
    direction: float,
    angle: float,
    lengths: Sequence[float],
    kind: str = "bright",
    *,
    noise: float = 0.02,
    speckle: float = 0.2,
    seed: int = 0,
) -> np.ndarray:
    """(frames, rows, columns) 12-bit counts of a round-headed cone of each length in pixels; 0 leaves a frame empty.

    It starts at the `nozzle`'s (column, row), in a `direction` in degrees from right to down, and opens by the full
    `angle`. `kind` is "bright", "dark" or "schlieren". `noise` is a share of white, and `speckle` the contrast of a
    fixed, grainy background. The light is uneven and flickers, and the spray thins towards its tip.
    """
    rng, (y, x) = np.random.default_rng(seed), np.indices(shape, np.float32)

    def grain(sigma: float) -> np.ndarray:
        values = gaussian_filter(rng.standard_normal(shape, np.float32), sigma)
        return values / values.std()

    turn, half = np.radians(direction), np.radians(angle / 2)
    along = (x - nozzle[0]) * np.cos(turn) + (y - nozzle[1]) * np.sin(turn)
    across = (y - nozzle[1]) * np.cos(turn) - (x - nozzle[0]) * np.sin(turn)
    background = (0.12 if kind == "bright" else 0.5) * (0.8 + 0.4 * x / shape[1]) * np.exp(speckle * grain(1.5))
    frames = []
    for length in lengths:
        centre = length / (1 + np.sin(half))  # of the head, a circle that the edges touch
        in_cone = np.minimum(along * np.sin(half) - np.abs(across) * np.cos(half), centre * np.cos(half) ** 2 - along)
        depth = np.maximum(in_cone, centre * np.sin(half) - np.hypot(along - centre, across))  # pixels inside the edge
        cover = gaussian_filter(np.clip(depth + 0.5, 0, 1), 0.7) * (length > 0)
        density = cover * (1 - 0.5 * np.clip(along / max(length, 1), 0, 1)) * np.exp(0.1 * grain(3))
        change = {"bright": 0.6 * density, "dark": -0.9 * density * background}.get(kind)
        image = background + (0.5 * density * grain(1) * background if change is None else change)
        frames.append(image * rng.uniform(0.95, 1.05) + noise * rng.standard_normal(shape, np.float32))
    return (4095 * np.clip(frames, 0, 1)).astype(np.uint16)
