"""What the assimilation minimises, and the loop that does it, all on the device.

    J = ½ |w|² + Σ_particles loss((u − u_particle) / σ) + ½ λ Σ_cells |G curl(∂u/∂t + ω × u + viscosity × curl ω)|²

The velocity u is the curl of a potential that is linear in w, which the prior makes white noise; ω is curl u. The loss
is Student's, which outliers cannot dominate. The outer curl removes the pressure, so the equations need no boundary
condition, and count only in cells among particles. G filters out the scales that the lattice cannot carry.

A vector field is a list of its x, y and z components, each (polynomials or frames, z, y, x).
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from aipr_jax.fields.assimilation.basis import Axis
from aipr_jax.xla import materialise

_MEMORY = 6  # past steps that L-BFGS keeps
_HALVINGS = 8  # of a step that raises J, before the descent gives up

Vector = Sequence[jax.Array]


class Unknowns(NamedTuple):
    """Scaled so that J curves about equally along each."""

    parts: tuple[jax.Array, ...]  # each (b, 3, mz, my, mx): polynomials, components of the potential, and modes
    viscosity: jax.Array  # ()


class Part(NamedTuple):
    """One term of the potential: the first few modes along each axis, times an envelope."""

    shaping: jax.Array  # (b, b, mz, my, mx) takes its unknowns to the modes' amplitudes
    prior: jax.Array  # (b, mz, my, mx) its |w|² is this times the squares of its unknowns
    envelope: jax.Array  # (z, y, x), or ()


class Problem(NamedTuple):
    axes: tuple[Axis, ...]  # x, y, z
    value: jax.Array  # (frames, b) the polynomials at each frame
    slope: jax.Array  # (b, b) takes their coefficients to those of the time derivative
    parts: tuple[Part, ...]
    viscosity: jax.Array  # (2,) it is the first plus the second times `Unknowns.viscosity`
    places: jax.Array  # (frames, n, 3) of the particles
    velocities: jax.Array  # (frames, n, 3)
    weights: jax.Array  # (frames, n, 3) 1 / σ²; zero for padding and for tracks left out
    tolerance: jax.Array  # (frames, n) the |misfit / σ|² at which a particle counts half
    equations: jax.Array  # (z, y, x) √λ


class Outcome(NamedTuple):
    velocity: jax.Array  # (b, 3, z, y, x)
    predicted: jax.Array  # (frames, n, 3) u at the particles


@functools.partial(jax.custom_vjp, nondiff_argnums=[2])
def _along(matrix: jax.Array, values: jax.Array, axis: int) -> jax.Array:
    """A matrix, or one for each mode, applied along an axis of the values. The matrix gets no gradient."""
    if matrix.ndim > 2:
        return materialise(sum(matrix[:, b, None] * values[b] for b in range(len(values))))
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    product = functools.partial(jnp.matmul, precision="highest")  # a GPU's default is coarser than the tracks' noise
    if not after:
        return product(values, matrix.T)
    rows = values.reshape(*before, values.shape[axis], -1)
    return product(jnp.broadcast_to(matrix, before + matrix.shape), rows).reshape(*before, -1, *after)


# JAX's own transpose would turn the large array round, not the small one.
_along.defvjp(
    lambda matrix, values, axis: (_along(matrix, values, axis), matrix),
    lambda axis, matrix, cotangent: (None, _along(matrix.swapaxes(0, 1), cotangent, axis)),
)


def _along_each(matrices: Sequence[jax.Array], values: jax.Array) -> jax.Array:
    for axis, matrix in enumerate(matrices):
        values = _along(matrix, values, 3 - axis)
    return values


def _read_spline(coefficients: jax.Array, places: jax.Array) -> jax.Array:
    """A cubic B-spline of (z + 2, y + 2, x + 2) coefficients, at (n, 3) places."""
    corner = jnp.floor(places)
    f, g = places - corner, 1 - (places - corner)
    taps = jnp.stack([g**3, 4 - 3 * f**2 * (1 + g), 4 - 3 * g**2 * (1 + f), f**3], -1) / 6
    around = jax.vmap(lambda at: lax.dynamic_slice(coefficients, at, (4, 4, 4)))(corner.astype(int)[:, ::-1])
    return (around * (taps[:, 2, :, None, None] * taps[:, 1, None, :, None] * taps[:, 0, None, None])).sum((1, 2, 3))


def objective(unknowns: Unknowns, problem: Problem) -> tuple[jax.Array, Outcome]:
    modes, derivatives, to_spline, filters, _ = zip(*problem.axes, strict=True)
    cycle = (1, 2), (2, 0), (0, 1)

    def curl(v: Vector) -> Vector:
        return [_along(derivatives[i], v[j], 3 - i) - _along(derivatives[j], v[i], 3 - j) for i, j in cycle]

    def at_frames(v: Vector) -> Vector:
        return [_along(problem.value, own, 0) for own in v]

    def on_nodes(part: Part, scaled: jax.Array) -> Vector:
        amplitudes = _along(part.shaping, scaled, 0)
        first = [matrix[:, :count] for matrix, count in zip(modes, scaled.shape[:1:-1], strict=True)]
        return [part.envelope * _along_each(first, amplitudes[:, n]) for n in range(3)]

    velocity = curl(
        [functools.reduce(jnp.add, terms) for terms in zip(*map(on_nodes, problem.parts, unknowns.parts), strict=True)]
    )
    splines = at_frames([_along_each(to_spline, own) for own in velocity])
    predicted = jnp.stack([jax.vmap(_read_spline)(own, problem.places) for own in splines], -1)
    misfit = (problem.weights * (predicted - problem.velocities) ** 2).sum(-1)

    vorticity, viscosity = curl(velocity), problem.viscosity[0] + problem.viscosity[1] * unknowns.viscosity
    u, w = at_frames(velocity), at_frames(vorticity)
    force = [
        _along(problem.slope, own, 0) + _along(problem.value.T, w[i] * u[j] - w[j] * u[i], 0) + viscosity * friction
        for own, friction, (i, j) in zip(velocity, curl(vorticity), cycle, strict=True)
    ]
    total = (
        sum((part.prior[:, None] * own**2).sum() for part, own in zip(problem.parts, unknowns.parts, strict=True))
        + (problem.tolerance * jnp.log1p(misfit / problem.tolerance)).sum()
        + sum((_along_each(filters, problem.equations * own) ** 2).sum() for own in curl(force))
    )
    return total / 2, Outcome(jnp.stack(velocity, 1), predicted)


class _Point(NamedTuple):
    unknowns: Unknowns
    total: jax.Array
    gradient: Unknowns
    outcome: Outcome


@jax.jit
def descend(start: Unknowns, problem: Problem, steps: int) -> tuple[Unknowns, Outcome]:
    """`steps` steps of L-BFGS, or fewer if J falls no further.

    The unknowns are so scaled that a whole step nearly always succeeds, and halving it is all the line search needed.
    J is evaluated in one place only, which keeps the compilation short.
    """
    lbfgs = optax.scale_by_lbfgs(_MEMORY)

    def evaluate(unknowns: Unknowns) -> _Point:
        (total, outcome), gradient = jax.value_and_grad(objective, has_aux=True)(unknowns, problem)
        return _Point(unknowns, total, gradient, outcome)

    def step(state: tuple) -> tuple:
        count, _, here, direction, memory = state

        def attempt(search: tuple[int, _Point]) -> tuple[int, _Point]:
            return search[0] + 1, evaluate(optax.tree.add_scale(here.unknowns, -(0.5 ** search[0]), direction))

        _, there = lax.while_loop(lambda s: (s[0] < _HALVINGS) & ~(s[1].total < here.total), attempt, (0, here))
        fell = there.total < here.total
        there = optax.tree.where(fell, there, here)
        return count + 1, fell, there, *lbfgs.update(there.gradient, memory, there.unknowns)

    blank = optax.tree.zeros_like(jax.eval_shape(evaluate, start))._replace(unknowns=start, total=jnp.float32(jnp.inf))
    state = (0, True, blank, blank.gradient, lbfgs.init(start))
    end = lax.while_loop(lambda state: (state[0] <= steps) & state[1], step, state)[2]
    return end.unknowns, end.outcome
