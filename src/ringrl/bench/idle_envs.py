"""Environments that do no work, so that timing them shows only what ringrl adds."""

from typing import Any, ClassVar

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode

_EPISODE_STEPS = 100
_SPACE, _ACTIONS = Box(-1, 1, (32,)), Discrete(4)


class Idle(gymnasium.Env[Any, Any]):
    def __init__(self, has_parts: bool = False, has_masks: bool = False) -> None:
        self.observation_space = Dict(a=_SPACE, b=_SPACE) if has_parts else _SPACE
        self.action_space, self._observation = _ACTIONS, self.observation_space.sample()
        self._info = {"action_mask": np.ones(4, np.int8)} if has_masks else {}

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._steps = 0
        return self._observation, self._info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        return self._observation, 0.0, self._steps == _EPISODE_STEPS, False, self._info


class IdleVector:
    """Its episodes end in turn, so a wide one has some ends in every step."""

    single_observation_space, single_action_space = _SPACE, _ACTIONS

    def __init__(self, width: int, mode: str, *, has_masks: bool = False) -> None:
        self.num_envs, self.metadata = width, {"autoreset_mode": AutoresetMode[mode]}
        self._observations, self._nothing = np.zeros((width, 32), np.float32), np.zeros(width, bool)
        self._ends = np.arange(width) % _EPISODE_STEPS == np.arange(_EPISODE_STEPS)[:, None]
        self._info: dict[str, Any] = {"height": np.zeros(width)}
        self._info |= {"action_mask": np.ones((width, 4), bool)} if has_masks else {}
        self._finals = {"final_obs": self._observations + 1} if mode == "SAME_STEP" else {}
        self._steps = 0

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        return self._observations, self._info

    def step(self, actions: Any) -> tuple[Any, ...]:
        self._steps += 1
        ended = self._ends[self._steps % _EPISODE_STEPS]
        return self._observations, self._nothing, ended, self._nothing, self._info | self._finals


class IdleTensors(IdleVector):
    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        return torch.from_numpy(self._observations), {}

    def step(self, actions: Any) -> tuple[Any, ...]:
        *results, info = super().step(actions)
        return *map(torch.from_numpy, results), {k: torch.from_numpy(v) for k, v in info.items()}


class IdleAgents:
    metadata: ClassVar[dict[str, Any]] = {}

    def __init__(self, count: int) -> None:
        self.possible_agents = list(range(count))
        self._observations = dict.fromkeys(self.possible_agents, _SPACE.sample())
        self._zeros = dict.fromkeys(self.possible_agents, 0)

    def observation_space(self, agent: int) -> Box:
        return _SPACE

    def action_space(self, agent: int) -> Discrete[np.int64]:
        return _ACTIONS

    def reset(self, seed: int | None = None) -> tuple[Any, ...]:
        self.agents, self._steps = self.possible_agents, 0
        return self._observations, {}

    def step(self, actions: Any) -> tuple[Any, ...]:
        self._steps += 1
        self.agents = self.agents if self._steps < _EPISODE_STEPS else []
        return self._observations, self._zeros, self._zeros, self._zeros, {}
