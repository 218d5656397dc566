"""A peak's place between samples."""

from typing import Any


def vertex(before: Any, top: Any, after: Any) -> Any:
    """Where a parabola through three successive values peaks, from the middle one; given logarithms, a Gaussian.

    For NumPy and JAX arrays alike.
    """
    return (after - before) / (2 * (2 * top - before - after)).clip(1e-9)
