"""Encoders, which turn stored observations of any space into features [B, F]."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from ringrl.agents.parts.boards import BoardReader, BoardTower, find_board
from ringrl.agents.parts.cnn import NatureCnn, SmallCnn, input_scale
from ringrl.agents.parts.dense import dense_layers
from ringrl.agents.parts.normalizer import Normalizer
from ringrl.agents.parts.own_encoder import OwnEncoder
from ringrl.agents.parts.recurrent_core import RecurrentCore
from ringrl.agents.parts.settings import AgentSettings
from ringrl.core.batch import Observations
from ringrl.core.spaces import PartPath, Space, pick


def make_encoder(
    normalizer: Normalizer,
    agent: AgentSettings,
    hidden: Sequence[int],
    noisy: bool = False,
    shift: int = 0,
) -> tuple[nn.Module, int]:
    """Returns the encoder for the observations, or the user's own, and its number of features."""
    env = normalizer.env
    if agent.encoder:
        own = OwnEncoder(env, agent.encoder, shift)
        return own, own.features
    if tower := make_board_tower(normalizer, agent):
        reader = BoardReader(env, tower, hidden, agent.layer_norm, noisy)
        return nn.Sequential(tower, reader), reader.features
    space, history = env.observation, env.frame_stack
    grids = {
        path: SmallCnn(leaf.grid_layout, history, agent)
        for path, leaf in normalizer.raw_space.leaves()
        if agent.small_cnn and leaf.grid_layout
    }
    if not space.has_image:
        mlp = Mlp(space, history, grids, hidden, agent.layer_norm, noisy)
        return mlp, mlp.features
    if space.parts:
        return Combined(space, history, agent, grids, hidden, noisy, shift), hidden[-1]
    return NatureCnn(space, history, agent, hidden, noisy, shift), hidden[-1]


def make_board_tower(normalizer: Normalizer, agent: AgentSettings) -> BoardTower | None:
    """Returns the convolutions for a game's board, if the agent treats the observation as one."""
    env = normalizer.env
    if (board := find_board(agent, normalizer.raw_space)) is None:
        return None
    rest = Mlp(env.observation, env.frame_stack, {}, (), False, False, without=board[0])
    return BoardTower(env, board, agent, (rest, rest.features) if rest.features else None)


def encode(encoder: nn.Module, stacks: Observations, dtype: torch.dtype) -> Tensor:
    """Runs the encoder in `dtype`, and returns its features in float32."""
    if dtype == torch.float32:
        return encoder(stacks)  # type: ignore[no-any-return]
    first = stacks
    while not isinstance(first, Tensor):
        first = next(iter(first.values() if isinstance(first, dict) else first))
    with precision(first.device, dtype):
        return encoder(stacks).float()  # type: ignore[no-any-return]


def precision(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Autocasts to `dtype`. Its cache is off, since a captured update would reuse stale weights."""
    if dtype == torch.float32:
        return nullcontext()
    return torch.autocast(device.type, dtype, cache_enabled=False)


def describe(*parts: nn.Module) -> str:
    """Names the layers that observations pass through, for the run's first lines."""
    words = []
    for part in parts:
        if isinstance(part, Mlp) and part.small_cnns:
            words.append(f"small CNN of {part.small_cnns[0].channels} channels")
        if isinstance(part, nn.Sequential) and part and isinstance(part[0], BoardTower):
            words.append(part[0].description)
            part = part[1]
        widths = [
            str(layer.out_features) for layer in part.modules() if isinstance(layer, nn.Linear)
        ]
        if isinstance(part, OwnEncoder):
            words.append(f"your {type(part.own).__name__} with {part.features} features")
        elif isinstance(part, RecurrentCore):
            words.append(f"{type(part.cell).__name__[:-4]} of {part.cell.hidden_size}")
        elif isinstance(part, Combined):
            words.append(" beside ".join(map(describe, part.branches)))
        elif isinstance(part, NatureCnn):
            words.append(f"Nature CNN of {part.first.out_channels} channels and {'-'.join(widths)}")
        elif widths:
            words.append(f"MLP {'-'.join(widths)}")
    return ", then ".join(words) or "a linear layer"


class OneHot(nn.Module):
    """Encodes each frame's categories as one-hot vectors. [B, ..., *shape] -> [B, width]"""

    elements: Tensor
    values: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        sizes = space.sizes()
        self._size = len(sizes)
        starts = space.bounds()[0].ravel().tolist()
        values = np.concatenate([s + np.arange(n) for s, n in zip(starts, sizes, strict=True)])
        elements = np.repeat(np.arange(len(sizes)), sizes)
        self.register_buffer("elements", torch.from_numpy(elements), persistent=False)
        self.register_buffer("values", torch.from_numpy(values), persistent=False)

    def forward(self, categories: Tensor) -> Tensor:
        frames = categories.reshape(categories.shape[0], -1, self._size).long()
        return (frames[..., self.elements] == self.values).flatten(1).float()


class Mlp(nn.Module):
    """Dense layers over the concatenation of all parts except large images. Categories are one-hot
    encoded, and each of the `grids` first passes through its CNN."""

    def __init__(
        self,
        space: Space,
        history: int,
        grids: Mapping[PartPath, SmallCnn],
        hidden: Sequence[int],
        layer_norm: bool,
        noisy: bool,
        without: PartPath | None = None,
    ) -> None:
        super().__init__()
        self.one_hots, self.small_cnns = nn.ModuleList(), nn.ModuleList()
        self._inputs, width = [], 0
        for path, leaf in space.leaves():
            if leaf.image_layout or path == without:
                continue
            if leaf.is_categorical:
                self.one_hots.append(OneHot(leaf))
                width += history * sum(leaf.sizes())
            elif path in grids:
                self.small_cnns.append(grids[path])
                width += grids[path].features
            else:
                width += history * math.prod(leaf.shape)
            self._inputs.append((path, leaf.is_categorical, path in grids, input_scale(leaf)))
        self.dense = dense_layers(width, hidden, layer_norm, noisy)
        self.features = hidden[-1] if hidden else width

    def forward(self, observations: Observations) -> Tensor:
        one_hots, small_cnns, columns = iter(self.one_hots), iter(self.small_cnns), []
        for path, is_categorical, is_grid, scale in self._inputs:
            part = pick(observations, path)
            if is_categorical:
                columns.append(next(one_hots)(part))
                continue
            part = part.float() if scale == 1 else part * scale
            columns.append(next(small_cnns)(part) if is_grid else part.reshape(part.shape[0], -1))
        features: Tensor = self.dense(columns[0] if len(columns) == 1 else torch.cat(columns, 1))
        return features


class Combined(nn.Module):
    """A CNN for each image and an MLP for the rest, with one layer over them all."""

    def __init__(
        self,
        space: Space,
        history: int,
        cnn: AgentSettings,
        grids: Mapping[PartPath, SmallCnn],
        hidden: Sequence[int],
        noisy: bool,
        shift: int,
    ) -> None:
        super().__init__()
        images = {path: leaf for path, leaf in space.leaves() if leaf.image_layout}
        self._paths, layer_norm = list(images), cnn.layer_norm
        self.branches = nn.ModuleList(
            NatureCnn(leaf, history, cnn, hidden, noisy, shift) for leaf in images.values()
        )
        if len(images) < len(list(space.leaves())):
            self._paths.append(())
            self.branches.append(Mlp(space, history, grids, hidden, layer_norm, noisy))
        self.dense = dense_layers(len(self.branches) * hidden[-1], hidden[-1:], layer_norm, noisy)

    def forward(self, observations: Observations) -> Tensor:
        pairs = zip(self.branches, self._paths, strict=True)
        each = [branch(pick(observations, path)) for branch, path in pairs]
        features: Tensor = self.dense(torch.cat(each, 1))
        return features
