"""The default network for images."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ringrl.spaces import SMALLEST_IMAGE, ImageLayout, Space

_PATCH = 4


def input_scale(observation: Space) -> float:
    return 1 / 255 if (observation.kind, observation.dtype) == ("Box", "uint8") else 1.0


def dense_layers(features: int, hidden: Sequence[int], layer_norm: bool) -> nn.Sequential:
    layers = nn.Sequential()
    for size in hidden:
        layers.append(nn.Linear(features, size))
        if layer_norm:
            layers.append(nn.LayerNorm(size))
        layers.append(nn.ReLU(inplace=True))
        features = size
    return layers


def to_patches(stacks: Tensor, layout: ImageLayout) -> Tensor:
    """[B, ..., *image] -> [B, height / 4, width / 4, values], without any ragged edge. A patch's
    values are ordered by frame, then as they lie in that frame."""
    count, rows, columns = stacks.shape[0], layout.height // _PATCH, layout.width // _PATCH
    per_pixel = layout.channels if layout.channels_last else 1
    planes = stacks.reshape(count, -1, layout.height, layout.width * per_pixel)
    planes = planes[:, :, : rows * _PATCH, : columns * _PATCH * per_pixel]
    # Each band of four pixel rows is transposed by itself, which stays within the cache.
    bands = planes.unflatten(2, (rows, _PATCH)).transpose(1, 2).contiguous()  # type: ignore[no-untyped-call]
    if bands.dtype == torch.uint8:
        bands = bands.flatten().view(torch.int32)  # four pixels move as one
    bands = bands.view(count * rows, planes.shape[1] * _PATCH, columns, -1)
    patches: Tensor = bands.transpose(1, 2).contiguous().flatten().view(stacks.dtype)
    return patches.view(count, rows, columns, -1)


class NatureCnn(nn.Module):
    """The network of Mnih et al. 2015: `channels` is 32 there, and `hidden` is 512.

    Its first layer, 8x8 with a stride of 4, runs as the equivalent 2x2 layer over patches of 4x4
    pixels. That is the quickest way from stored frames to channels-last floats.

    That layer's filters are also reparameterised to respond more to contrast than to overall
    brightness. It can represent the same functions, but a ball of a few pixels no longer drowns
    in a bright background's gradient. The input's scale is folded into the same small tensor,
    which saves a pass over the batch.
    """

    CONTRAST_GAIN = 4.0
    BRIGHTNESS_GAIN = 0.25

    def __init__(
        self,
        observation: Space,
        history: int,
        channels: int,
        hidden: Sequence[int],
        layer_norm: bool,
    ) -> None:
        super().__init__()
        layout = observation.image_layout
        if layout is None:
            raise ValueError(f"{observation.shape} is not the shape of an image")
        self._layout = layout
        self._scale = input_scale(observation)
        self.first = nn.Conv2d(history * layout.channels * _PATCH**2, channels, 2)
        self.later = nn.Sequential(
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, 2 * channels, 4, stride=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(2 * channels, 2 * channels, 3),
            nn.ReLU(inplace=True),
        )
        height, width = ((side - SMALLEST_IMAGE) // 8 + 1 for side in layout[1:3])
        self.dense = dense_layers(2 * channels * height * width, hidden, layer_norm)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, stacks: Tensor) -> Tensor:
        autocast = torch.is_autocast_enabled(stacks.device.type)
        dtype = torch.get_autocast_dtype(stacks.device.type) if autocast else torch.float32
        patches = to_patches(stacks, self._layout).to(dtype).permute(0, 3, 1, 2)
        maps = self.later(nn.functional.conv2d(patches, self._filters(), self.first.bias))
        # In the order in which the maps already lie in memory, so that flattening copies nothing.
        features: Tensor = self.dense(maps.permute(0, 2, 3, 1).flatten(1))
        return features

    def _filters(self) -> Tensor:
        weight = self.first.weight
        brightness = weight.mean((1, 2, 3), keepdim=True)
        kept = self.BRIGHTNESS_GAIN / self.CONTRAST_GAIN
        return weight.sub(brightness, alpha=1 - kept) * (self.CONTRAST_GAIN * self._scale)
