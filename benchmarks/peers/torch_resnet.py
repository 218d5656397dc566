"""The spray paper's recipe in plain float32 PyTorch: the peer of the classifier."""

import csv
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

_CHUNK = 4  # images at a time through the frozen layers, which is fastest on the CPU
_MEAN, _STD = (torch.tensor(values)[:, None, None] for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
        widen = [nn.Conv2d(inputs, 4 * width, 1, stride, bias=False), nn.BatchNorm2d(4 * width)]
        self.downsample = nn.Sequential(*widen * (inputs != 4 * width))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).relu_()
        return self.bn3(self.conv3(y)).add_(self.downsample(x)).relu_()


class ResNet50(nn.Module):
    def __init__(self, weights: str) -> None:
        super().__init__()
        self.conv1, self.bn1, self.fc = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.Linear(2048, 1000)
        for stage, count in enumerate((3, 4, 6, 3)):
            width = 64 << stage
            first = Bottleneck(2 * width if stage else 64, width, 2 if stage else 1)
            self.add_module(
                f"layer{stage + 1}", nn.Sequential(first, *(Bottleneck(4 * width, width, 1) for _ in range(count - 1)))
            )
        self.load_state_dict(load_file(hf_hub_download(weights, "model.safetensors")))
        self.eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _frozen(self, images: Tensor) -> Tensor:
        x = ((images[:, None] - _MEAN) / _STD).contiguous(memory_format=torch.channels_last)
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        for name in ("layer1", "layer2", "layer3", "layer4.0", "layer4.1"):
            x = self.get_submodule(name)(x)
        return x

    def forward(self, images: Tensor) -> Tensor:
        maps = torch.cat([self._frozen(few) for few in images.split(_CHUNK)])
        return self.fc(self.get_submodule("layer4.2")(maps).mean((2, 3)))


def read(paths: Sequence[Path]) -> Tensor:
    """8-bit files only."""
    resized = [Image.open(path).convert("L").resize((224, 224), Image.Resampling.BILINEAR) for path in paths]
    return torch.from_numpy(np.array(resized)) / 255


def predict(weights: str, paths: Sequence[Path], out: Path, batch: int = 16) -> None:
    network = ResNet50(weights)
    with out.open("w", newline="") as file, torch.inference_mode():
        for start in range(0, len(paths), batch):
            chosen = paths[start : start + batch]
            csv.writer(file).writerows(zip(chosen, network(read(chosen)).argmax(1).tolist(), strict=True))


def _move(images: Tensor) -> Tensor:
    angle, x, y, side = torch.rand(4, len(images)) * 2 - 1
    cos, sin, mirror = (angle * np.radians(20)).cos(), (angle * np.radians(20)).sin(), side.sign()
    matrix = torch.stack([cos * mirror, -sin, 0.4 * x, sin * mirror, cos, 0.4 * y], 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrix, [len(images), 1, 224, 224], align_corners=False)
    return functional.grid_sample(images[:, None], grid, padding_mode="border", align_corners=False)[:, 0]


def fine_tune(
    weights: str, paths: Sequence[Path], labels: np.ndarray, validating: np.ndarray, epochs: int
) -> Iterator[tuple[float, float, float]]:
    """Yields seconds since the start, validation loss and validation accuracy after each epoch."""
    started, network, images, truth = time.perf_counter(), ResNet50(weights), read(paths), torch.from_numpy(labels)
    network.requires_grad_(False)
    network.fc, last = nn.Linear(2048, labels.max() + 1), network.get_submodule("layer4.2").requires_grad_()
    optimiser = torch.optim.Adam([*last.parameters(), *network.fc.parameters()], 1e-3)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, patience=4, threshold=0)
    rng, one_hot = np.random.default_rng(0), functional.one_hot(truth).float()

    for _ in range(epochs):
        last.train()
        for chosen in torch.from_numpy(rng.permutation(np.flatnonzero(~validating))).split(32):
            weight, partner = torch.from_numpy(rng.beta(0.2, 0.2, (len(chosen), 1))).float(), chosen.roll(1)
            blended = _move(torch.lerp(images[partner], images[chosen], weight[..., None]))
            optimiser.zero_grad()
            functional.cross_entropy(network(blended), torch.lerp(one_hot[partner], one_hot[chosen], weight)).backward()
            optimiser.step()
        last.eval()
        with torch.inference_mode():
            scores = torch.cat([network(batch) for batch in images[validating].split(4)])
        loss = functional.cross_entropy(scores, truth[validating]).item()
        plateau.step(loss)
        yield time.perf_counter() - started, loss, (scores.argmax(1) == truth[validating]).float().mean().item()
