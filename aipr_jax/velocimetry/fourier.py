"""Circular cross-correlation of small windows. On a CPU, the Fourier transforms are real matrix products.

At these sizes that is several times faster than its FFT, and only the shifts that are wanted are transformed back.
Real and imaginary parts form an axis of their own, which always lies next to the one being transformed.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _matrices(shape: Sequence[int], places: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Along z, y and x, (frequencies, 2, 2, places): multiplication by each wave. Along z, half of them are enough."""
    matrices = []
    for axis, (side, at) in enumerate(zip(shape, places, strict=True)):
        angle = 2 * np.pi / side * np.outer(np.arange(side if axis else side // 2 + 1), at)
        cos, sin = np.cos(angle), np.sin(angle)
        matrices.append(np.array([[cos, sin], [-sin, cos]], np.float32).transpose(2, 0, 1, 3))
    z, y, x = matrices
    return [z[:, :, 0].reshape(2 * len(z), -1), y.reshape(2 * len(y), -1), x.swapaxes(0, 1).reshape(2 * len(x), -1)]


def _product(a: Array | np.ndarray, b: Array | np.ndarray) -> Array:
    if a.ndim < b.ndim:  # or XLA would transpose b
        a = np.tile(a, (len(b), 1, 1))
    return jnp.matmul(a, b)


def cross_correlate(a: Array, b: Array, shifts: Sequence[np.ndarray]) -> Array:
    """The sums of a[i] × b[i + shift] over two (z, y, x) windows, for every combination of `shifts` along the axes."""
    cpu, default = (functools.partial(way, shifts=shifts) for way in (_by_products, _by_fft))
    return lax.platform_dependent(a, b, cpu=cpu, default=default)


def _by_fft(a: Array, b: Array, shifts: Sequence[np.ndarray]) -> Array:
    every = jnp.fft.irfftn(jnp.fft.rfftn(a).conj() * jnp.fft.rfftn(b), a.shape)
    return every[np.ix_(*(own % side for own, side in zip(shifts, a.shape, strict=True)))]


def _by_products(a: Array, b: Array, shifts: Sequence[np.ndarray]) -> Array:
    (depth, rows, columns), half = a.shape, len(a) // 2 + 1
    z, y, x = _matrices(a.shape, [np.arange(side) for side in a.shape])

    def spectrum(window: Array) -> Array:
        along_z = _product(z, window.reshape(depth, -1)).reshape(half, 2 * rows, columns)
        return _product(_product(y, along_z).reshape(-1, 2 * columns), x.T).reshape(-1, 2, columns)

    first, second = spectrum(a), spectrum(b)
    crossed = first[:, :1] * second + first[:, 1:] * second[:, ::-1] * np.array([[1], [-1]], np.float32)
    z, y, x = _matrices(a.shape, shifts)
    mirrored = np.where(2 * np.arange(half) % depth, 2, 1).repeat(2)  # stands for the half that was left out
    along_x = _product(crossed.reshape(-1, 2 * columns), x).reshape(half, 2 * rows, -1)
    along_z = _product((z.T * mirrored / a.size).astype(np.float32), _product(y.T, along_x).reshape(2 * half, -1))
    return along_z.reshape([len(own) for own in shifts])
