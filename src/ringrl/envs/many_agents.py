"""Adapts PettingZoo's parallel environments, with one policy playing every agent.

An agent's stream begins an episode when the agent appears in `env.agents`. That episode ends when
the agent is terminated, is truncated or leaves. A run reports the environment's episode, which
lasts while any agent plays and whose return is the sum over the agents.

An agent that has ended should leave `env.agents`. If it lingers there, it still gets actions, since
the environment may expect them, but its steps are not stored.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.spaces import Array
from ringrl.core.system import heartbeat
from ringrl.envs.hosted import HostedEnvironments
from ringrl.envs.masks import mask_of_agent
from ringrl.envs.results import MOST_INFO_NUMBERS, as_reward, numbers_in
from ringrl.envs.tensors import device_of, on_device


class ManyAgentEnvironments(HostedEnvironments):
    has_stream_episodes = True

    def _spaces_of(self, env: Any) -> tuple[Any, Any]:
        if not len(getattr(env, "possible_agents", ())):
            raise RefusedError(
                "The PettingZoo environment has no possible_agents, but a run's memory plan needs "
                "their number. List every agent that may appear."
            )
        return shared_spaces(env)

    def _size_of(self, env: Any, count: int) -> tuple[int, int]:
        return count, len(env.possible_agents)

    def _begin(self) -> None:
        self._streams = [
            {name: n * self.agents + i for i, name in enumerate(env.possible_agents)}
            for n, env in enumerate(self._made)
        ]
        if any(len(streams) != self.agents for streams in self._streams):
            raise RefusedError("The environments differ in their number of possible_agents.")
        self._is_playing, self._has_joined, self._lingers = np.zeros((3, self.count), bool)
        self._is_over = np.zeros(self.envs, bool)
        self._returns: list[dict[Any, float]] = [{} for _ in self._made]
        self.seats[:] = np.arange(self.count) % self.agents
        self.seat_returns = np.zeros((self.envs, self.agents))

    def _reset(self, which: Array, seeds: Sequence[int] | None) -> Array:
        for n, index in enumerate(np.flatnonzero(which).tolist()):
            heartbeat.beat()
            env = self._made[index]
            observations, infos = env.reset(seed=None if seeds is None else seeds[n])
            self._device = device_of(observations)
            if not env.agents:
                raise RingrlError("The environment has no agent after its reset().")
            own = slice(index * self.agents, (index + 1) * self.agents)
            self._is_playing[own] = self._has_joined[own] = self._lingers[own] = False
            self._returns[index] = dict.fromkeys(env.possible_agents, 0.0)
            self._add_new_agents(index, observations, infos)
        begun, self._has_joined = self._has_joined, np.zeros(self.count, bool)
        if begun.any():
            self._store.check_values()
            self._is_playing |= begun
        return begun

    def _step(self, actions: Array) -> None:
        chosen, limit = self._each_action(actions), self._max_episode_steps
        self.acted[:] = self._is_playing
        self.rewards[:] = self.terminated[:] = self.truncated[:] = 0
        for index, env in enumerate(self._made):
            heartbeat.beat()
            streams = self._streams[index].items()
            acting = {name: i for name, i in streams if self.acted[i]}
            lingering = {name: i for name, i in streams if self._lingers[i]}
            observations, rewards, terminated, truncated, infos = env.step(
                on_device({n: chosen[i] for n, i in (acting | lingering).items()}, self._device)
            )
            self.episode_steps[index] += 1
            is_cut, present = bool(limit and self.episode_steps[index] >= limit), {*env.agents}
            for name, i in acting.items():
                is_terminated, is_truncated = _ends_of(name, terminated, truncated)
                has_left = name not in present and not is_truncated
                self.terminated[i] = is_terminated or has_left
                self.truncated[i] = is_truncated or is_cut
                self._is_playing[i] = not (self.terminated[i] or self.truncated[i])
                self._lingers[i] = name in present and not self._is_playing[i]
                self.rewards[i] = as_reward(rewards.get(name, 0))
                if info := infos.get(name):
                    self._store_override(i, info, actions)
                # No target reads a terminal observation, so one may be missing.
                if name in observations or not self.terminated[i]:
                    self._store_observation(name, i, observations, infos, is_first=False)
            for name, i in lingering.items():
                self._lingers[i] = name in present
                if name in present and name in terminated:
                    _require_ended(name, any(_ends_of(name, terminated, truncated)))
            self._count_rewards(index, rewards, without=lingering)
            ended = {name for name, i in streams if self._lingers[i]}
            self._is_over[index] = is_cut or present <= ended
            if self._is_over[index]:
                self.infos[index] = numbers_in({"return": self._reported_returns(index), **infos})
            else:
                self._add_new_agents(index, observations, infos)
        self._check_step()

    def _reported_returns(self, index: int) -> dict[Any, float]:
        """A team with more agents than an episode has numbers reports only the extremes."""
        returns = self._returns[index]
        if len(returns) <= MOST_INFO_NUMBERS:
            return returns
        return {"least": min(returns.values()), "most": max(returns.values())}

    def _count_step(self) -> Array:
        return self._is_over.copy()

    def _count_rewards(
        self, index: int, rewards: Mapping[Any, Any], without: Iterable[Any]
    ) -> None:
        returns = self._returns[index]
        for name in (returns.keys() & rewards.keys()).difference(without):
            returns[name] += as_reward(rewards[name])
        self.seat_returns[index] = list(returns.values())
        self.episode_returns[index] = sum(returns.values())

    def _ask_for_mask(self, index: int) -> Any:
        env = self._made[index // self.agents]
        return mask_of_agent(env, list(env.possible_agents)[index % self.agents])

    def _add_new_agents(self, index: int, observations: Any, infos: Any) -> None:
        for name in self._made[index].agents:
            if (i := self._streams[index].get(name)) is None:
                raise RingrlError(f"The agent {name!r} is not one of possible_agents.")
            if not (self._is_playing[i] or self._lingers[i]):
                self._store_observation(name, i, observations, infos, is_first=True)
                self._has_joined[i] = True

    def _store_observation(
        self, name: Any, i: int, observations: Any, infos: Any, is_first: bool
    ) -> None:
        if name not in observations:
            raise RingrlError(f"The environment returned no observation for the agent {name!r}.")
        self._store.put(i, observations[name])
        self._store_mask(i, infos.get(name) or {}, is_first)


def shared_spaces(env: Any) -> tuple[Any, Any]:
    """Returns the observation space and the action space, which every agent must share."""
    names = list(env.possible_agents)
    spaces = [(env.observation_space(name), env.action_space(name)) for name in names]
    for name, own in zip(names, spaces, strict=True):
        if own != spaces[0]:
            raise RefusedError(
                f"One policy plays every agent, but {name} has the spaces {own}, and "
                f"{names[0]} has {spaces[0]}. Pad them to one size, such as with SuperSuit's "
                "pad_observations_v0 and pad_action_space_v0."
            )
    return spaces[0]


def _ends_of(
    name: Any, terminated: Mapping[Any, Any], truncated: Mapping[Any, Any]
) -> tuple[bool, bool]:
    """Returns an agent's terminated and truncated flags.

    RLlib environments end every agent with the key "__all__". They also set it once every agent has
    ended individually, so an agent's own flags take precedence.
    """
    key = name if terminated.get(name) or truncated.get(name) else "__all__"
    return bool(terminated.get(key)), bool(truncated.get(key))


def _require_ended(name: Any, has_ended: bool) -> None:
    if not has_ended:
        raise RingrlError(
            f"The agent {name!r} stayed in env.agents after its episode had ended, and is now "
            "neither terminated nor truncated, so it is unclear whether it plays. Remove an agent "
            "from env.agents in the step that ends it. It may join again in a later step."
        )
