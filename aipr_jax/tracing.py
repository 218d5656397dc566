"""For code that runs both in NumPy's float64 and under JAX's transformations, and must have finite derivatives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from aipr_jax.errors import InputError


def namespace(*values: Any) -> Any:
    """`jax.numpy` if any array in these pytrees is traced by `grad`, `jit` or `vmap`, and otherwise NumPy."""
    return jnp if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)) else np


def known_values(tree: Any, advice: str) -> Any:
    """A pytree's values in float64. `grad` and `jvp` know them; `jit` and `vmap` do not, which raises the `advice`."""

    def value(leaf: Any) -> np.ndarray:
        if isinstance(leaf, jax.core.Tracer) and (leaf := leaf.to_concrete_value()) is None:
            raise InputError(advice)
        return np.asarray(leaf, float)

    return jax.tree.map(value, tree)


def as_floats(name: str, value: Any, shape: tuple[int | None, ...]) -> Any:
    """A user's argument as an array of a `shape` in which None is any length: float64, unless it is traced."""
    array = namespace(value).asarray(value, float)
    check_shape(name, array, shape)
    return array


def check_shape(name: str, array: Any, shape: tuple[int | None, ...]) -> None:
    """Refuses an array that has not the `shape`, in which None is any length."""
    found = np.shape(array)
    if len(found) != len(shape) or any(wanted not in (None, side) for side, wanted in zip(found, shape, strict=True)):
        raise InputError(f"expected {name} of shape {str(tuple(shape)).replace('None', 'n')}, not {found}")


def power(values: Any, exponent: Any) -> Any:
    """`values ** exponent` where the values are positive, and elsewhere 0 with derivatives of 0 rather than NaN."""
    xp = namespace(values, exponent)
    return xp.where(values > 0, xp.where(values > 0, values, 1) ** exponent, 0)


def differentiated_as(precise: Callable[..., Array], quick: Callable[..., Array]) -> Callable[..., Array]:
    """The function `quick`, except under differentiation: then both value and derivative are those of `precise`."""
    function = jax.custom_jvp(quick)

    def rule(primals: Any, tangents: Any) -> Any:
        (leaves, structure), changes = jax.tree.flatten(primals), jax.tree.leaves(tangents)
        varied = [i for i, change in enumerate(changes) if not isinstance(change, SymbolicZero)]

        def of_varied(*values: Array) -> Array:
            changed = dict(zip(varied, values, strict=True))
            return precise(*jax.tree.unflatten(structure, [changed.get(i, leaf) for i, leaf in enumerate(leaves)]))

        return jax.jvp(of_varied, [leaves[i] for i in varied], [changes[i] for i in varied])

    function.defjvp(rule, symbolic_zeros=True)
    return function
