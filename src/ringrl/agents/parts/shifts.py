"""Random shifts of images (Kostrikov et al. 2021), which keep a network from memorising them.

A whole stack moves together, by up to `shift` pixels either way, and its edges are repeated.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ringrl.core.batch import Observations, map_leaves
from ringrl.core.spaces import PartPath, Space


def shifted_images(stacks: Observations, space: Space, shift: int) -> Observations:
    def shifted(_: PartPath, leaf: Space, part: Tensor) -> Tensor:
        if leaf.image_layout is None:
            return part
        for axis in (-3, -2) if leaf.image_layout.channels_last else (-2, -1):
            shape = [len(part), *[1] * (part.ndim - 1)]
            shape[axis] = part.shape[axis]
            pixels = _sources(len(part), shape[axis], shift, part.device)
            part = part.gather(axis, pixels.view(shape).expand_as(part))
        return part

    return map_leaves(shifted, space, stacks)


def shifted_bands(images: Sequence[Tensor], per_pixel: int, band: int, shift: int) -> list[Tensor]:
    """Shifts each batch of images by the same B moves, and groups their rows into bands. A later
    batch may hold a single image. Copying whole rows is several times as fast as picking pixels.

    [B, planes, height, width x per_pixel] -> [B, height / band, planes, band, width x per_pixel]
    """
    count, depth, height, length = images[0].shape
    device, width = images[0].device, length // per_pixel
    down = _sources(count, height, shift, device).view(count, -1, 1, band)
    across = torch.randint(0, 2 * shift + 1, (count, 1, 1, 1), device=device)

    def shifted(planes: Tensor) -> Tensor:
        left, right = planes[..., :per_pixel], planes[..., -per_pixel:]
        padded = torch.cat([*[left] * shift, planes, *[right] * shift], -1)
        first_rows = height * torch.arange(len(planes) * depth, device=device).view(-1, 1, depth, 1)
        starts = (first_rows + down) * (width + 2 * shift) + across
        rows = padded.view(-1).unfold(0, length, per_pixel).index_select(0, starts.flatten())
        return rows.view(*starts.shape, length)

    return list(map(shifted, images))


def _sources(count: int, side: int, shift: int, device: torch.device) -> Tensor:
    """The source index of each pixel along one axis, after a random shift. -> [count, side]"""
    moves = torch.randint(-shift, shift + 1, (count, 1), device=device)
    return (torch.arange(side, device=device) + moves).clamp(0, side - 1)
