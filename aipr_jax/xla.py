"""Steers XLA's compiler, without changing any result."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

Tree = TypeVar("Tree")

# For `jax.jit(compiler_options=...)`, which only an outermost jit accepts. CPUs without AVX-512 and GPUs ignore it.
WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}


def is_traced(arguments: Any) -> bool:
    """Whether a call with these arguments would be part of a `jit`, `vmap` or other transformation."""
    leaves = [*jax.tree.leaves(arguments), jax.device_put(0)]  # under a jit, even that is traced
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def wide_jit(*static: str, donate: tuple[str, ...] = ()) -> Callable[[Callable[..., Tree]], Callable[..., Tree]]:
    """`jax.jit` with those static and donated arguments, and with `WIDE_VECTORS` whenever it is the outermost."""

    def decorate(function: Callable[..., Tree]) -> Callable[..., Tree]:
        inner = jax.jit(function, static_argnames=static)
        outer = jax.jit(function, static_argnames=static, donate_argnames=donate, compiler_options=WIDE_VECTORS)

        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Tree:
            return (inner if is_traced((arguments, options)) else outer)(*arguments, **options)

        return call

    return decorate


def on_cpu() -> bool:
    """Whether arrays live on a CPU. For sizes and host code; compiled code asks `lax.platform_dependent`."""
    return jax.default_backend() == "cpu"


def map_in_turn_on_cpu(function: Callable[[Any], Tree], items: Any) -> Tree:
    """`lax.map` on a CPU, where one item stays in the cache; `jax.vmap` elsewhere, where a loop would idle."""
    return lax.platform_dependent(items, cpu=functools.partial(lax.map, function), default=jax.vmap(function))


def _through_idle_loop(values: Tree) -> Tree:
    never = lax.optimization_barrier(0)
    return lax.fori_loop(0, never, lambda _, tree: jax.tree.map(lambda array: array * array, tree), values)


@jax.custom_jvp
@jax.jit(inline=True)  # traced once for each shape
def materialise(values: Tree) -> Tree:
    """The same arrays, stored in memory rather than worked out again inside whatever reads them.

    XLA's CPU compiler drops `optimization_barrier` before it fuses, and then recomputes an input for each of the
    neighbours that a stencil reads. It does not fuse across a loop, even one that never runs. On a GPU such a loop
    would wait for the host, and the barrier holds.
    """
    return lax.platform_dependent(values, cpu=_through_idle_loop, default=lax.optimization_barrier)


@materialise.defjvp
def _materialise_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    return materialise(*primals), tangents[0]
