"""The default networks for images."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from ringrl.agents.parts.dense import dense_layers
from ringrl.agents.parts.shifts import shifted_patches
from ringrl.core.spaces import SMALLEST_IMAGE, ImageLayout, Space

PATCH = 4
_POOLED_GAIN = 8.0
"""The pooled features are few beside the others, and would be slow to learn from without it."""


class CnnSettings(Protocol):
    @property
    def channels(self) -> int: ...
    @property
    def subtract_background(self) -> bool: ...
    @property
    def global_pool(self) -> bool: ...
    @property
    def layer_norm(self) -> bool: ...


def input_scale(observation: Space) -> float:
    return 1 / 255 if (observation.kind, observation.dtype) == ("Box", "uint8") else 1.0


class Background(nn.Module):
    """Subtracts each input's mean over training so far, which leaves what moves."""

    count: Tensor
    mean: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))

    def forward(self, inputs: Tensor) -> Tensor:
        moving = inputs - self.mean
        if self.training:  # one sample is enough, and spares a pass over the batch
            self.mean.add_(moving[0].detach() / self.count.add_(1))
        return moving


class PatchConv(nn.Conv2d):
    """An 8x8 convolution with a stride of 4, and its ReLU, worked out as the equal 2x2 convolution
    over patches of 4x4 pixels.

    A ball of a few pixels would drown in a bright background's gradient. So the background is
    subtracted, or else the filters are reparameterised to respond more to contrast than to overall
    brightness. The input's scale is folded into the filters, which saves a pass over the batch.
    """

    CONTRAST_GAIN = 4.0
    BRIGHTNESS_GAIN = 0.25

    def __init__(
        self, layout: ImageLayout, history: int, scale: float, cnn: CnnSettings, shift: int = 0
    ) -> None:
        values = history * layout.channels * PATCH**2
        super().__init__(values, cnn.channels, 2)
        self.layout, self.scale, self.shift = layout, scale, shift
        shape = layout.height // PATCH, layout.width // PATCH, values
        self.background = Background(*shape) if cnn.subtract_background else None

    def filters(self) -> Tensor:
        weight: Tensor = self.weight
        if self.background is None:
            kept = self.BRIGHTNESS_GAIN / self.CONTRAST_GAIN
            weight = weight - (1 - kept) * weight.mean((1, 2, 3), keepdim=True)
        return weight * (self.CONTRAST_GAIN * self.scale)

    def forward(self, stacks: Tensor) -> Tensor:
        """[B, ..., *image] as stored -> [B, channels, height / 4 - 1, width / 4 - 1], channels
        last. A patch's values are ordered by plane, then as they lie in that plane."""
        channels, height, width, channels_last = self.layout
        per_pixel = channels if channels_last else 1
        count, rows, columns = stacks.shape[0], height // PATCH, width // PATCH
        planes = stacks.reshape(count, -1, height, width * per_pixel)
        whole = planes[:, :, : rows * PATCH, : columns * PATCH * per_pixel]
        # Bands of four pixel rows first: two such transposes are three times as fast as one.
        bands = whole.reshape(count, -1, rows, PATCH, columns, PATCH * per_pixel).transpose(1, 2)
        patches = bands.flatten(2, 3).transpose(2, 3).flatten(3).float()
        patches = self.background(patches) if self.background else patches
        if self.shift and self.training:  # only now, since a background that moved would be none
            pixels = patches.unflatten(3, (-1, PATCH, PATCH, per_pixel))
            patches = shifted_patches(pixels, self.shift).flatten(3)
        return torch.conv2d(patches.permute(0, 3, 1, 2), self.filters(), self.bias).relu()


class NatureCnn(nn.Module):
    """The network of Mnih et al. 2015: `channels` is 32 there, and `hidden` is 512."""

    def __init__(
        self,
        observation: Space,
        history: int,
        cnn: CnnSettings,
        hidden: Sequence[int],
        noisy: bool = False,
        shift: int = 0,
    ) -> None:
        super().__init__()
        layout, channels = observation.image_layout, cnn.channels
        if layout is None:
            raise ValueError(f"{observation.shape} is not the shape of an image")
        self.first = PatchConv(layout, history, input_scale(observation), cnn, shift)
        self.later = nn.ModuleDict(
            {  # stored weights go by these names
                "1": nn.Conv2d(channels, 2 * channels, 4, stride=2),
                "3": nn.Conv2d(2 * channels, 2 * channels, 3),
            }
        )
        height, width = ((side - SMALLEST_IMAGE) // 8 + 1 for side in layout[1:3])
        self._pools = cnn.global_pool
        features = 2 * channels * (height * width + self._pools)
        self.dense = dense_layers(features, hidden, cnn.layer_norm, noisy)
        _initialize(self)

    def forward(self, stacks: Tensor) -> Tensor:
        maps = self.first(stacks)
        for layer in self.later.values():
            maps = layer(maps).relu()
        features: Tensor = self.dense(_flattened(maps, maps if self._pools else None))
        return features


class SmallCnn(nn.Module):
    """For grids: the one 3x3 convolution of Young and Tian 2019, who have 16 channels. A larger
    grid is first halved by strided ones. [B, ..., *grid] -> [B, features]."""

    LARGEST_SIDE = 16

    def __init__(self, layout: ImageLayout, history: int, cnn: CnnSettings) -> None:
        super().__init__()
        channels = cnn.channels
        self._layout, self.channels = layout, channels
        self.layers = nn.Sequential()
        inputs, height, width = history * layout.channels, layout.height, layout.width
        while max(height, width) > self.LARGEST_SIDE and min(height, width) >= 7:
            self.layers += nn.Sequential(nn.Conv2d(inputs, channels, 3, stride=2), nn.ReLU())
            inputs, height, width = channels, (height - 1) // 2, (width - 1) // 2
        self.layers += nn.Sequential(nn.Conv2d(inputs, channels, 3), nn.ReLU())
        self.features = channels * (height - 2) * (width - 2)
        self.pooled = None
        if cnn.global_pool:  # one convolution sees too little to be worth pooling
            self.pooled = nn.Conv2d(channels, 2 * channels, (min(height - 2, 3), min(width - 2, 3)))
            self.features += 2 * channels
        _initialize(self)

    def forward(self, stacks: Tensor) -> Tensor:
        _, height, width, channels_last = self._layout
        planes = stacks.movedim(-1, -3) if channels_last else stacks
        planes = planes.reshape(stacks.shape[0], -1, height, width)
        maps: Tensor = self.layers(planes.contiguous(memory_format=torch.channels_last))
        return _flattened(maps, self.pooled(maps) if self.pooled else None)


def _flattened(maps: Tensor, pooled: Tensor | None) -> Tensor:
    """With the largest value of each channel of `pooled`. Those say that a pattern is there,
    wherever it is, so it need not be learnt again for each place."""
    features = maps.permute(0, 2, 3, 1).flatten(1)  # as they lie in memory, so with no copy
    if pooled is None:
        return features
    return torch.cat([features, _POOLED_GAIN * pooled.amax((2, 3))], 1)


def _initialize(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
