"""Whether the equations describe a window's flow. Lengths are cells, and times frames from the window's first."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from aipr_jax.fields.assimilation.coverage import SPACING
from aipr_jax.fields.assimilation.joining import trial_velocity
from aipr_jax.fields.assimilation.result import Verdict
from aipr_jax.fields.assimilation.window import Window
from aipr_jax.fields.samples import halfway

_TRIED = 0.25, 0.5, 0.75  # how far through the window the fit is set against the plain field
_WILDEST = 0.98  # the quantile at which misses are capped, so that a few false tracks do not decide
_WORSE = 1.15  # times the plain field's error. Where both follow the flow, chance alone reaches 1.1
_SLIGHT = 0.03  # of the velocity's spread. Missing exact tracks by less says nothing against the equations
_UNIFORM = 0.02  # of the speed: a uniform stream is judged as if it had eddies of this strength
# Shares of the forces: above the first there is doubt, and above the second no pressure. Simulated flows without other
# forces leave up to 0.02. Buoyancy leaves 0.07 and more, and puts the pressure off by four times that share.
_UNBALANCED = 0.03, 0.05
_NOISY = 0.2  # share of the pressure's variation, above which its sigma is worth a warning
_MISMATCH = 1.5  # the factor by which a fitted viscosity must differ from the given one to contradict it
_FELT = 0.015  # of the forces, that a smaller one must unbalance: in Poiseuille or potential flow, none fits as well
_EDDIES = 0.2  # times the velocity's error and the particles' spacing: the most viscosity that unresolved eddies add

Plain = Callable[[int, np.ndarray], np.ndarray]  # a frame and places, to velocities without the tracks left out


class Ruling(NamedTuple):
    verdict: Verdict
    has_velocity: bool
    has_pressure: bool


TOO_FEW = Ruling(
    Verdict(np.nan, np.nan, np.nan, np.nan, "no pressure: too few tracks lie among the nodes"), False, False
)


def _errors(window: Window, plain: Plain, pairs: list[int]) -> tuple[float, float]:
    """Of the fit and of the plain field, at the tracks left out, halfway through those pairs of frames."""
    left_out, misses = window.rows[np.isin(window.rows.track, window.left_out)], [np.zeros((2, 0))]
    for frame in pairs:
        if len(samples := halfway(left_out, frame)):
            both = trial_velocity(window.fits, window.frames, frame + 0.5, samples.places), plain(frame, samples.places)
            misses.append(np.linalg.norm(np.array(both) - samples.values, axis=-1))
    lengths = np.concatenate(misses, 1)
    if not (lengths := lengths[:, np.isfinite(lengths).all(0)]).size:
        return np.nan, np.nan
    error, plain_error = np.sqrt((lengths.clip(0, np.quantile(lengths, _WILDEST)) ** 2).mean(1))
    return float(error), float(plain_error)


def _noise_share(window: Window, time: float) -> float:
    """The rms of the pressure's sigma, over that of the pressure."""
    if (instant := window.at(time)) is None:
        return np.nan
    return float(np.sqrt(np.nanmean(instant.pressure_sigma**2) / (np.nanvar(instant.pressure) + 1e-30)))


def judge(window: Window, plain: Plain) -> Ruling:
    if not window.fits:
        return TOO_FEW
    pairs = sorted({int(share * (window.frames - 1)) for share in _TRIED})
    error, plain_error = _errors(window, plain, pairs)
    left, forces = np.mean([window.balance(frame + 0.5) for frame in pairs], 0)
    if np.isnan(error + forces):
        return TOO_FEW
    assert window.rows.velocity is not None
    least = _UNIFORM * np.linalg.norm(window.rows.velocity, axis=1).mean() + 1e-6
    spread = max(np.linalg.norm(window.rows.velocity.std(0)), least)
    given, unbalanced = window.viscosity, np.sqrt(max(left, 0) / max(forces, (least**2 / SPACING) ** 2))
    fitted = float(np.average([fit.viscosity for fit in window.fits], weights=[len(f.misses) for f in window.fits]))
    excess = fitted - np.clip(fitted, given / _MISMATCH, given * _MISMATCH + _EDDIES * error * SPACING)

    has_pressure = False
    if error > np.hypot(_WORSE * plain_error, _SLIGHT * spread):
        doubt = (
            f"no pressure: under the Navier-Stokes equations, tracks left out are missed by {error / plain_error:.2g} "
            "times as much as by the plain field, which is given instead. The flow may be compressible or finer than "
            "the particles resolve, or frames may be unevenly timed"
        )
    elif excess > 0 or (excess < 0 and unbalanced > _FELT):
        ratio = f"{fitted / given:.2g} times the viscosity given" if given else "a viscosity, and none is given"
        doubt = (
            f"no pressure: the tracks move as if the fluid had {ratio}. Check the kinematic viscosity, the time step "
            "and the unit of length. If they are right, another force acts, such as buoyancy"
        )
    elif unbalanced > _UNBALANCED[0]:
        has_pressure = unbalanced <= _UNBALANCED[1]
        doubt = (
            f"{'the pressure is doubtful' if has_pressure else 'no pressure'}: the Navier-Stokes equations leave "
            f"{unbalanced:.0%} of the forces unbalanced. Another force acts, such as buoyancy, or the flow has finer "
            "scales than the particles resolve, or the viscosity or the time step is wrong"
        )
    elif (noise := _noise_share(window, pairs[len(pairs) // 2] + 0.5)) > _NOISY:
        has_pressure = True
        doubt = (
            f"the pressure is doubtful: its uncertainty is {noise:.0%} of its own variation. The flow has finer scales "
            "than the particles resolve, or accelerates too little for the tracks' noise"
        )
    else:
        doubt, has_pressure = "", True
    return Ruling(Verdict(error, plain_error, float(unbalanced), fitted, doubt), error <= plain_error, has_pressure)
