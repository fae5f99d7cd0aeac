"""The self-supervised loss of Ye et al. 2021: an imagined state should look like the real one."""

import torch
from torch import Tensor, nn

from ringrl.parts import Observations, PartPath, Space, dense_layers, map_leaves, shifted_images

_INTENSITY = 0.05


class Consistency(nn.Module):
    def __init__(self, latent_size: int, width: int) -> None:
        super().__init__()
        self.projection = nn.Sequential(
            nn.Flatten(),
            *dense_layers(latent_size, [width], layer_norm=True),
            nn.Linear(width, width),
            nn.LayerNorm(width),
        )
        narrow = -(-width // 2)
        self.prediction = dense_layers(width, [narrow], layer_norm=True).append(
            nn.Linear(narrow, width)
        )

    def forward(self, imagined: Tensor, seen: Tensor) -> Tensor:
        """One minus the cosine similarity, with no gradient through `seen`. -> [B]"""
        with torch.no_grad():
            target = self.projection(seen)
        return 1 - torch.cosine_similarity(self.prediction(self.projection(imagined)), target)


def augment(stacks: Observations, space: Space, shift: int) -> Observations:
    """Shifts each stack of images, and changes its brightness a little. Images become floats on
    the same scale."""

    def brightened(_: PartPath, leaf: Space, part: Tensor) -> Tensor:
        if leaf.image_layout is None:
            return part
        noise = torch.randn(len(part), *[1] * (part.ndim - 1), device=part.device).clamp(-2, 2)
        return part * (1 + _INTENSITY * noise)

    return map_leaves(brightened, space, shifted_images(stacks, space, shift))
