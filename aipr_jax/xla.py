"""Steers XLA's compiler, without changing any result."""

from typing import Any, TypeVar

import jax
from jax import lax

Tree = TypeVar("Tree")

# For `jax.jit(compiler_options=...)`, which only an outermost jit accepts. CPUs without AVX-512 and GPUs ignore it.
WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}


@jax.custom_jvp
def materialise(values: Tree) -> Tree:
    """The same arrays, stored in memory rather than worked out again inside whatever reads them.

    XLA's CPU compiler drops `optimization_barrier` before it fuses, and then recomputes an input for each of the
    neighbours that a stencil reads. It does not fuse across a loop, even one that never runs.
    """
    never = lax.optimization_barrier(0)
    return lax.fori_loop(0, never, lambda _, tree: jax.tree.map(lambda array: array * array, tree), values)


@materialise.defjvp
def _materialise_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    return materialise(*primals), tangents[0]
