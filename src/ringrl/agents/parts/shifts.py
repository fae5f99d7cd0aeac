"""Random shifts of images (Kostrikov et al. 2021), which keep a network from memorising them.

A whole stack moves together, by up to `shift` pixels either way, and its edges are repeated.
"""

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


def shifted_patches(patches: Tensor, shift: int) -> Tensor:
    """Shifts, in one pass, images that are split into patches as
    [B, rows, columns, planes, a patch's height, its width, channels]."""
    count, rows, columns, _, height, width, _ = patches.shape
    places = torch.arange(patches[0].numel(), device=patches.device).view(patches.shape[1:])
    # A value's flat index is the sum of a term for its row, one for its column, and a fixed rest.
    down, across = (
        terms.flatten().take(_sources(count, terms.numel(), shift, patches.device))
        for terms in (places[:, 0, 0, :, 0, 0], places[0, :, 0, 0, :, 0])
    )
    sources = (
        down.view(count, rows, 1, 1, height, 1, 1)
        + across.view(count, 1, columns, 1, 1, width, 1)
        + places[:1, :1, :, :1, :1]
    )
    return patches.flatten(1).gather(1, sources.flatten(1)).view(patches.shape)


def _sources(count: int, side: int, shift: int, device: torch.device) -> Tensor:
    """The source index of each pixel along one axis, after a random shift. -> [count, side]"""
    moves = torch.randint(-shift, shift + 1, (count, 1), device=device)
    return (torch.arange(side, device=device) + moves).clamp(0, side - 1)
