"""The network for a game's board, which learns a pattern once for every place on it.

A board's maps are [B, height, width, channels]. If there is one action for each column, or for
each cell, an action is also scored from the features at its own place, by weights that all actions
share. Without that, a winning move would have to be learnt again in every column.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ringrl.agents.parts.dense import dense_layers, value_layer
from ringrl.agents.parts.settings import AgentSettings
from ringrl.core.batch import Observations
from ringrl.core.spaces import ImageLayout, PartPath, Space, pick
from ringrl.core.specs import EnvSpec


def find_board(agent: AgentSettings, space: Space) -> tuple[PartPath, ImageLayout] | None:
    """The observation's only grid, if the agent's settings treat it as a board."""
    grids = [(path, leaf.grid_layout) for path, leaf in space.leaves() if leaf.grid_layout]
    is_wanted = agent.board_layers and agent.small_cnn and not (agent.encoder or space.has_image)
    return grids[0] if is_wanted and len(grids) == 1 else None


class BoardConv(nn.Conv2d):
    """A convolution of a board's maps that keeps their size."""

    def __init__(self, inputs: int, outputs: int, size: int = 3) -> None:
        super().__init__(inputs, outputs, size, padding=size // 2)
        nn.init.kaiming_uniform_(self.weight, nonlinearity="linear")
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class BoardTower(nn.Module):
    """Turns observations into a board's maps, by residual convolutions. `rest` gives the features
    of the observation's other parts, which every cell receives."""

    def __init__(
        self,
        env: EnvSpec,
        board: tuple[PartPath, ImageLayout],
        agent: AgentSettings,
        rest: tuple[nn.Module, int] | None,
    ) -> None:
        super().__init__()
        (self._path, layout), channels = board, agent.channels
        self.layout, self.channels = layout, channels
        self.description = f"board CNN of {agent.board_layers} layers with {channels} channels"
        grid = dict(env.observation.leaves())[self._path]
        self._scale = 1 / max(*map(abs, grid.low + grid.high), 1) if "int" in grid.dtype else 1.0
        self.first = BoardConv(env.frame_stack * layout.channels, channels, 5)
        self.cells = nn.Parameter(torch.zeros(layout.height, layout.width, channels))
        """A bias for each cell, which tells an edge from an empty neighbour."""
        self.rest = rest and nn.Sequential(rest[0], value_layer(rest[1], channels))
        self.later = nn.ModuleList(
            BoardConv(channels, channels) for _ in range(agent.board_layers - 1)
        )

    def planes(self, observations: Observations) -> Tensor:
        """The board itself, as maps."""
        _, height, width, channels_last = self.layout
        stacks = pick(observations, self._path) * self._scale
        planes = stacks.movedim(-1, -3) if channels_last else stacks
        planes = planes.reshape(stacks.shape[0], -1, height, width).permute(0, 2, 3, 1)
        return planes.float().contiguous()  # type: ignore[no-any-return]

    def forward(self, observations: Observations) -> Tensor:
        maps: Tensor = self.first(self.planes(observations)) + self.cells
        if self.rest:
            maps = maps + self.rest(observations)[:, None, None]
        maps = maps.relu()
        for layer in self.later:
            maps = (maps + layer(maps)).relu()
        return maps


class ActionPlaces:
    """Where on a board its first `count` actions are played. It is a guess from the sizes alone,
    and a wrong one costs only time, since every action also has weights of its own."""

    def __init__(self, env: EnvSpec, layout: ImageLayout) -> None:
        self._height, self._width = height, width = layout.height, layout.width
        actions = env.action_coding.options if env.action_coding.is_one_choice else 0
        # One more action than there are cells is a pass.
        self._are_cells = actions - height * width in (0, 1)
        self.count = height * width if self._are_cells else width if actions == width else 0

    def features(self, maps: Tensor) -> Tensor:
        """Each action's own features. -> [B, count, channels]"""
        return maps.flatten(1, 2) if self._are_cells else maps.amax(1)

    def planes(self, actions: Tensor) -> Tensor:
        """Marks where each action is played. [B] -> [B, height or 1, width, 1]"""
        marks = actions[:, None] == torch.arange(self.count, device=actions.device)
        return marks.float().view(len(actions), -1, self._width, 1)


class BoardReader(nn.Module):
    """Turns a board's maps into `hidden[-1]` features of the whole position, which are followed by
    the features of each action that has a place. -> [B, features]"""

    def __init__(
        self,
        env: EnvSpec,
        tower: BoardTower,
        hidden: Sequence[int],
        layer_norm: bool = False,
        noisy: bool = False,
    ) -> None:
        super().__init__()
        self.places, self.channels = ActionPlaces(env, tower.layout), tower.channels
        cells = 2 if self.places.count else tower.layout.height * tower.layout.width
        self.dense = dense_layers(cells * self.channels, hidden, layer_norm, noisy)
        self.whole = hidden[-1] if hidden else cells * self.channels
        self.features = self.whole + self.places.count * self.channels

    def forward(self, maps: Tensor) -> Tensor:
        if not self.places.count:
            return self.dense(maps.flatten(1))  # type: ignore[no-any-return]
        local = self.places.features(maps)
        pooled = torch.cat([local.amax(1), maps.mean((1, 2))], 1)
        return torch.cat([self.dense(pooled), local.flatten(1)], 1)


class PlaceHead(nn.Module):
    """Scores each action from a `BoardReader`'s features at its place, in the light of the whole
    position. An action without a place gets zeros. [B, features] -> [B, actions, outputs]"""

    def __init__(self, reader: BoardReader, actions: int, outputs: int) -> None:
        super().__init__()
        self.whole, self._shape = reader.whole, (reader.places.count, reader.channels)
        self._unplaced = actions - reader.places.count
        self.of_place = nn.Linear(reader.channels, reader.channels)
        self.of_whole = nn.Linear(reader.whole, reader.channels)
        self.last = value_layer(reader.channels, outputs)

    def forward(self, features: Tensor) -> Tensor:
        whole, local = features[:, : self.whole], features[:, self.whole :]
        mixed = self.of_place(local.reshape(-1, *self._shape)) + self.of_whole(whole)[:, None]
        scores: Tensor = self.last(mixed.relu())
        return torch.cat([scores, 0 * scores[:, :1]], 1) if self._unplaced else scores


def make_place_head(encoder: nn.Module, env: EnvSpec, outputs: int) -> PlaceHead | None:
    """Builds the head if `encoder` reads a board whose actions have places."""
    readers = (part for part in encoder.modules() if isinstance(part, BoardReader))
    reader = next((reader for reader in readers if reader.places.count), None)
    return None if reader is None else PlaceHead(reader, env.action_count, outputs)
