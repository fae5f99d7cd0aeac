"""The default networks for images."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ringrl.agents.parts.dense import dense_layers
from ringrl.agents.parts.settings import AgentSettings
from ringrl.agents.parts.shifts import shifted_bands
from ringrl.core.spaces import SMALLEST_IMAGE, ImageLayout, Space

PATCH = 4
_POOLED_GAIN = 8.0
"""Pooled features are few compared with the others, so without this gain they learn slowly."""


def input_scale(observation: Space) -> float:
    return 1 / 255 if (observation.kind, observation.dtype) == ("Box", "uint8") else 1.0


def _bands(planes: Tensor) -> Tensor:
    """[B, planes, height, length] -> [B, height / 4, planes, 4, length]"""
    return torch.unflatten(planes, 2, (-1, PATCH)).transpose(1, 2)


def _patches(bands: Tensor, columns: int) -> Tensor:
    """Going through bands of four pixel rows is three times as fast as a single transpose."""
    return torch.unflatten(bands.flatten(2, 3), 3, (columns, -1)).transpose(2, 3).flatten(3)


def _convolution_dtype(device: str) -> torch.dtype:
    is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_autocast else torch.float32


class Background(nn.Module):
    """Each input's mean over training so far. Subtracting it leaves only moving objects."""

    count: Tensor
    mean: Tensor
    """[rows, columns, a patch's values]"""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))

    def forward(self, planes: Tensor) -> Tensor:
        """Observes [B, planes, height, length], and returns the earlier mean as one such image."""
        rows, columns, _ = self.mean.shape
        mean = self.mean.view(rows, columns, planes.shape[1], PATCH, -1).permute(2, 0, 3, 1, 4)
        image = mean.clone(memory_format=torch.contiguous_format).view(1, *planes.shape[1:])
        if self.training:  # One sample is enough, and it saves a pass over the batch.
            moving = _patches(_bands(planes[:1].detach() - image), columns)[0]
            self.mean.add_(moving / self.count.add_(1))
        return image


class PatchConv(nn.Conv2d):
    """An 8x8 convolution with a stride of 4, and its ReLU. It is computed as the equivalent 2x2
    convolution over patches of 4x4 pixels.

    A bright background's gradient would swamp that of a small ball. So the background is
    subtracted, or else the filters are reparameterised to respond more to contrast than to overall
    brightness. The input's scale is folded into the filters, which saves a pass over the batch.
    """

    CONTRAST_GAIN = 4.0
    BRIGHTNESS_GAIN = 0.25

    def __init__(
        self, layout: ImageLayout, history: int, scale: float, cnn: AgentSettings, shift: int = 0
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
        last. A patch's values are ordered by plane, and then by their place in the plane."""
        channels, height, width, channels_last = self.layout
        per_pixel = channels if channels_last else 1
        count, rows, columns = stacks.shape[0], height // PATCH, width // PATCH
        planes = stacks.reshape(count, -1, height, width * per_pixel)
        whole = planes[:, :, : rows * PATCH, : columns * PATCH * per_pixel]
        images = [whole, self.background(whole)] if self.background else [whole]
        if self.shift and self.training:  # The background moves with each image.
            bands = shifted_bands(images, per_pixel, PATCH, self.shift)
        else:
            bands = list(map(_bands, images))
        moving = bands[0] - bands[1] if self.background else bands[0]
        # Moving pixels costs as much as the convolution, so they stay as small as they can.
        patches = _patches(moving.to(_convolution_dtype(moving.device.type)), columns)
        return torch.conv2d(patches.permute(0, 3, 1, 2), self.filters(), self.bias).relu()


class NatureCnn(nn.Module):
    """The network of Mnih et al. 2015: `channels` is 32 there, and `hidden` is 512."""

    def __init__(
        self,
        observation: Space,
        history: int,
        cnn: AgentSettings,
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
            {  # Stored weights use these names.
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
    """The encoder for grids: one 3x3 convolution, as in Young and Tian 2019. Strided convolutions
    first halve a large grid. [B, ..., *grid] -> [B, features]."""

    LARGEST_SIDE = 16

    def __init__(self, layout: ImageLayout, history: int, cnn: AgentSettings) -> None:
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
        if cnn.global_pool:  # One convolution's receptive field is too small to be worth pooling.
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
    """Flattens the maps, and appends the maximum of each channel of `pooled`. A maximum shows that
    a pattern is present anywhere, so the pattern need not be learnt again for each position."""
    features = maps.permute(0, 2, 3, 1).flatten(1)  # This is memory order, so it copies nothing.
    if pooled is None:
        return features
    return torch.cat([features, _POOLED_GAIN * pooled.amax((2, 3))], 1)


def _initialize(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
