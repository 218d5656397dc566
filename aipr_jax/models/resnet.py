"""ResNet (He et al. 2016) as torchvision and timm publish it: stride on the 3×3 layer, symmetric padding."""

import functools
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from aipr_jax.xla import on_cpu

Variables = dict[str, Any]
BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
_MEAN, _STD = np.array([0.485, 0.456, 0.406], np.float32), np.array([0.229, 0.224, 0.225], np.float32)


@functools.cache
def _cpu_has_bfloat16() -> bool:
    """Without such instructions, XLA's bfloat16 products take half as long again as float32 ones."""
    description = Path("/proc/cpuinfo")
    return description.exists() and "bf16" in description.read_text()


def multiplying_type(stored: DTypeLike) -> np.dtype:
    """The fastest type here in which to multiply numbers of that type. The products are the same in either."""
    return jnp.dtype(stored if not on_cpu() or _cpu_has_bfloat16() else jnp.float32)


def _as_product(x: Array, kernel: Array, stride: int) -> Array:
    """A convolution as one matrix product, for which XLA has fast bfloat16 code on the CPU, as it has not for that."""
    size, reach = len(kernel), len(kernel) // 2
    (rows, columns), padded = x.shape[1:3], jnp.pad(x, ((0, 0), (reach, reach), (reach, reach), (0, 0)))
    taps = [padded[:, i : i + rows : stride, j : j + columns : stride] for i, j in np.ndindex(size, size)]
    patches, weights = jnp.concatenate(taps, -1), kernel.reshape(-1, kernel.shape[-1])
    precision = "highest" if x.dtype == jnp.float32 else None
    flat = jnp.dot(patches.reshape(-1, len(weights)), weights, precision=precision, preferred_element_type=jnp.float32)
    return flat.reshape(*patches.shape[:3], -1)


def _as_convolution(x: Array, kernel: Array, stride: int) -> Array:
    padding, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    # Exact for bfloat16 values either way: a GPU's default, TF32, holds them whole.
    precision = "highest" if x.dtype == jnp.float32 else None
    x, kernel = x.astype(jnp.float32), kernel.astype(jnp.float32)
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout, precision=precision)


def _convolve(x: Array, kernel: Array, stride: int) -> Array:
    x, kernel = (array.astype(multiplying_type(x.dtype)) for array in (x, kernel))
    product, convolution = (functools.partial(way, stride=stride) for way in (_as_product, _as_convolution))
    if len(kernel) == 1:
        return product(x, kernel)
    if x.dtype == jnp.float32:
        return convolution(x, kernel)
    return lax.platform_dependent(x, kernel, cpu=product, default=convolution)


class ConvNorm(nn.Module):
    channels: int
    size: int
    stride: int
    products: str

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        kernel = self.param("kernel", nn.initializers.he_normal(), (self.size, self.size, x.shape[-1], self.channels))
        y = _convolve(x.astype(self.products), kernel.astype(self.products), self.stride)
        return nn.BatchNorm(not train, momentum=0.9, epsilon=1e-5, name="norm")(y)


class Block(nn.Module):
    width: int
    stride: int
    bottleneck: bool
    products: str

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        width, stride, y = self.width, self.stride, x
        narrow, plain = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)], [(width, 3, stride), (width, 3, 1)]
        for i, layer in enumerate(narrow if self.bottleneck else plain, 1):
            y = ConvNorm(*layer, self.products, name=f"conv{i}")(y if i == 1 else nn.relu(y), train)
        if stride > 1 or x.shape[-1] != y.shape[-1]:
            x = ConvNorm(y.shape[-1], 1, stride, self.products, name="shortcut")(x, train)
        return nn.relu(x + y).astype(self.products)


class ResNet(nn.Module):
    """ResNet50 by default; `ResNet.of_depth` gives the others."""

    blocks: tuple[int, ...] = BLOCKS[50]  # per stage
    bottleneck: bool = True
    width: int = 64
    classes: int = 1000
    products: str = "float32"  # or "bfloat16", which is faster; sums are float32 either way

    @classmethod
    def of_depth(cls, depth: int) -> "ResNet":
        return cls(BLOCKS[depth], bottleneck=depth >= 50)

    @property
    def layers(self) -> list[str]:
        return ["stem", *(f"block{stage}_{i}" for stage, count in enumerate(self.blocks, 1) for i in range(count))]

    def end_of_stage(self, stage: int) -> str:
        return f"block{stage}_{self.blocks[stage - 1] - 1}"

    def __call__(self, images: Array) -> Array:
        """(batch, rows, columns, 1 or 3) images from 0 to 1, to (batch, classes) logits."""
        return self.maps(images, [*self.layers, "head"])["head"]

    @nn.compact
    def maps(self, x: Array, layers: list[str], *, train: bool = False) -> dict[str, Array]:
        """Runs successive `layers` and returns what each gives. Only `train` uses and updates batch statistics."""
        results = {}
        for name in layers:
            if name == "stem":
                x = ConvNorm(self.width, 7, 2, "float32", name=name)((x - _MEAN) / _STD, train)
                x = nn.max_pool(nn.relu(x), (3, 3), (2, 2), ((1, 1), (1, 1)))
            elif name == "head":
                x = nn.Dense(self.classes, precision="highest", name=name)(x.mean((1, 2), jnp.float32))
            else:
                stage, place = map(int, name.removeprefix("block").split("_"))
                stride = 2 if stage > 1 and place == 0 else 1
                x = Block(self.width << (stage - 1), stride, self.bottleneck, self.products, name=name)(x, train)
            results[name] = x
        return results
