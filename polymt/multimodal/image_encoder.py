"""A ResNet (He et al. 2016), whose last grid of features fills the source's positions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from polymt.core.config.languages import IMAGE
from polymt.core.devices import upload
from polymt.data.batch import Attachment
from polymt.models.base import LayerCost
from polymt.models.config import ModelConfig
from polymt.models.layers.dropout import Dropout, dropped, masks
from polymt.models.layers.norms import LayerNorm
from polymt.models.layers.parts import Linear, normal, sinusoids
from polymt.multimodal.image import PIXELS_PER_ROW

_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)  # ImageNet's
_KEPT_PER_PIXEL = 200  # numbers, by a ResNet-18 that is trained
_NOTHING = [np.zeros((PIXELS_PER_ROW, PIXELS_PER_ROW, 3), np.uint8)]


@dataclass(frozen=True)
class ImageConfig:
    """`model.json` stores these names."""

    size: int
    stem_width: int
    depths: list[int]  # each of the ResNet's stages
    widths: list[int]
    has_bottlenecks: bool


class _Convolution(nn.Module):
    """Its batch norm is fixed as a scale and a bias, so that a picture's result does not depend on its batch."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.weight, self.stride = nn.Parameter(torch.empty(outputs, inputs, kernel, kernel)), stride
        self.scale, self.bias = nn.Parameter(torch.empty(outputs)), nn.Parameter(torch.empty(outputs))

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return (
            normal(size, size[1:].numel() ** -0.5, seed) if name == "weight" else torch.ones(size) * (name == "scale")
        )

    def forward(self, x: Tensor) -> Tensor:
        weight = (self.weight * self.scale[:, None, None, None]).to(x.dtype)
        return functional.conv2d(x, weight, self.bias.to(x.dtype), self.stride, weight.shape[2] // 2)


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, is_bottleneck: bool) -> None:
        super().__init__()
        narrow = outputs // 4
        basic = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        bottleneck = [(inputs, narrow, 1, 1), (narrow, narrow, 3, stride), (narrow, outputs, 1, 1)]
        self.layer = nn.ModuleList(_Convolution(*sizes) for sizes in (bottleneck if is_bottleneck else basic))
        self.shortcut = _Convolution(inputs, outputs, 1, stride) if inputs != outputs or stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        *first, last = self.layer
        branch = x
        for convolution in first:
            branch = convolution(branch).relu()
        return (self.shortcut(x) + last(branch)).relu()


def _blocks(image: ImageConfig) -> Iterator[_Block]:
    inputs = image.stem_width
    for stage, (depth, width) in enumerate(zip(image.depths, image.widths, strict=True)):
        for number in range(depth):
            yield _Block(inputs, width, 2 if stage and not number else 1, image.has_bottlenecks)
            inputs = width


class ResNet(nn.Module):
    def __init__(self, image: ImageConfig) -> None:
        super().__init__()
        self.stem, self.blocks = _Convolution(3, image.stem_width, 7, 2), nn.Sequential(*_blocks(image))

    def forward(self, pixels: Tensor) -> Tensor:
        """Both are [pictures, down, across, channels]."""
        x = functional.max_pool2d(self.stem(pixels.permute(0, 3, 1, 2)).relu(), 3, 2, 1)
        return self.blocks(x).permute(0, 2, 3, 1)


class ImageEncoder(nn.Module):
    table: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        image = ImageConfig(**config.modalities[IMAGE])
        self.cost = LayerCost(
            multiply_adds=config.width * image.widths[-1] + 4 * 9 * 512**2 * sum(image.depths) // 2,
            kept_numbers=_KEPT_PER_PIXEL * PIXELS_PER_ROW**2 * (1 + 2 * image.has_bottlenecks),
        )
        self.pretrained, self.feature_norm = ResNet(image), LayerNorm(image.widths[-1])
        self.bridge, self.norm = Linear(image.widths[-1], config.width), LayerNorm(config.width)
        self.register_buffer("table", sinusoids((image.size // PIXELS_PER_ROW) ** 2, config.width), persistent=False)

    def forward(
        self, pictures: Sequence[Attachment], device: torch.device, dropout: Dropout | None
    ) -> tuple[Tensor, None]:
        values = [picture.values for picture in pictures] or _NOTHING
        pixels = upload((np.stack(values) / np.float32(255) - _MEAN) / _DEVIATION, device)
        grids = self.pretrained(pixels.to(self.bridge.precision)).flatten(1, 2).float()
        x = self.bridge(self.feature_norm(grids.flatten(0, 1))) + self.table[: grids.shape[1]].repeat(len(grids), 1)
        return dropped(self.norm(x), *masks(dropout, 1, x)), None
