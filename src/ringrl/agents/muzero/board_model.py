"""MuZero's model of a board game, whose latent state has a vector for each cell of the board."""

import math

import torch
from torch import Tensor, nn

from ringrl import EnvSpec
from ringrl.agents.muzero.networks import Model, Residual, at_zero
from ringrl.agents.muzero.settings import MuZeroSettings
from ringrl.parts import Observations, boards, make_board_tower


class BoardActions(nn.Module):
    """Embeds actions as a board's maps, which mark where each is played."""

    def __init__(self, env: EnvSpec, tower: boards.BoardTower) -> None:
        super().__init__()
        self._places = places = boards.ActionPlaces(env, tower.layout)
        cells = (1, 1) if places.count else (tower.layout.height, tower.layout.width)
        self._shape = (*cells, tower.channels)
        self.own = nn.Embedding(env.action_count, math.prod(self._shape))
        if places.count:
            self.mark = nn.Parameter(torch.randn(tower.channels))
            nn.init.zeros_(self.own.weight)

    def forward(self, actions: Tensor) -> Tensor:
        own: Tensor = self.own(actions).unflatten(1, self._shape)
        return own + self._places.planes(actions) * self.mark if self._places.count else own


class BoardModel(Model):
    encoder: boards.BoardTower

    def _add_layers(self, muzero: MuZeroSettings, env: EnvSpec) -> None:
        tower = make_board_tower(self.normalizer, muzero)
        assert tower is not None
        self.encoder, width = tower, tower.channels
        self.latent_size = width * tower.layout.height * tower.layout.width
        self.description = f"{tower.description}, and a learnt model"
        self.norm = nn.LayerNorm(width)
        self.actions = BoardActions(env, tower)
        self.mixing = nn.Linear(width, width)
        blocks = (Residual(width, boards.BoardConv) for _ in range(muzero.blocks))
        self.dynamics = nn.Sequential(*blocks)
        self.reading = boards.BoardReader(env, tower, muzero.hidden[-1:], muzero.layer_norm)
        self.place_head = boards.make_place_head(self.reading, env, 1)
        self.decoder = at_zero(nn.Linear(width, tower.first.in_channels))

    def predict(self, latents: Tensor) -> tuple[Tensor, ...]:
        if self.place_head is None:
            return super().predict(latents)
        features = self.reading(latents)
        policies, *others = self.head(features[:, : self.place_head.whole]).split(self._sizes, 1)
        return policies + self.place_head(features)[..., 0], *others

    def board_errors(self, latents: Tensor, observations: Observations) -> Tensor:
        """The squared error of the boards that latent states [B, K, ...] decode to. This teaches
        the rules at every cell, and unlike the consistency loss it cannot collapse. -> [B, K]"""
        real = self.encoder.planes(self.normalizer(observations)).reshape(*latents.shape[:4], -1)
        return (self.decoder(latents) - real).square().sum((2, 3, 4))  # type: ignore[no-any-return]
