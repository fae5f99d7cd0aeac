"""Adapts PettingZoo's turn-based (AEC) environments of two players, for self-play.

A game is one stream, and a move is one step. A step's reward is the mover's, and its observation is
that of the player who moves next, whose seat `seats` gives. The waiting player adds no step: the
game is zero-sum, so that player's rewards and values are the negatives of the mover's.

A run reports a game's return as that of the first seat.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.spaces import Array
from ringrl.core.specs import EnvSpec
from ringrl.core.system import heartbeat
from ringrl.envs.hosted import HostedEnvironments
from ringrl.envs.many_agents import shared_spaces
from ringrl.envs.masks import mask_of_agent
from ringrl.envs.results import as_reward, numbers_in


def cancel_out(one: float, other: float) -> bool:
    """Whether two rewards sum to zero, apart from the rounding of float32."""
    return math.isclose(one, -other, rel_tol=1e-6)


def other_way_to_train(env: Any) -> str:
    """The advice that ends a refusal of self-play."""
    if getattr(env, "metadata", {}).get("is_parallelizable"):
        return "Make it with parallel_env(), which trains each agent on its own rewards."
    return "Wrap it as a Gymnasium environment that plays the other side itself."


class TurnBasedEnvironments(HostedEnvironments):
    def _spaces_of(self, env: Any) -> tuple[Any, Any]:
        if (count := len(getattr(env, "possible_agents", ()))) != 2:
            raise RefusedError(
                f"Self-play needs a game of two players, but this turn-based environment has "
                f"{count} possible_agents. {other_way_to_train(env)}"
            )
        return shared_spaces(env)

    def _spec_of(self, env: Any, frame_stack: int) -> EnvSpec:
        if frame_stack > 1:
            raise RefusedError(
                "--frame-stack cannot go with a turn-based game: a stack would mix both players' "
                "observations. Put the earlier positions in the game's own observation."
            )
        return replace(super()._spec_of(env, frame_stack), takes_turns=True)

    def _begin(self) -> None:
        self._names = [list(env.possible_agents) for env in self._made]
        self.seat_returns = np.zeros((self.envs, 2))

    def _reset(self, which: Array, seeds: Sequence[int] | None) -> Array:
        for n, i in enumerate(np.flatnonzero(which).tolist()):
            heartbeat.beat()
            env = self._made[i]
            env.reset(seed=None if seeds is None else seeds[n])
            self.seat_returns[i], self.infos[i] = 0, {}
            self._observe(i, env.agent_selection, is_first=True)
        self._store.check_values()
        return which

    def _step(self, actions: Array) -> None:
        limit, movers = self._max_episode_steps, self.seats.tolist()
        for i, action in enumerate(self._each_action(actions)):
            heartbeat.beat()
            env, names = self._made[i], self._names[i]
            env.step(action)
            # Each attribute is read once, since PettingZoo's wrappers are slow to forward one.
            paid, terminations, truncations = env.rewards, env.terminations, env.truncations
            rewards = [as_reward(paid.get(name, 0)) for name in names]
            if any(rewards):
                self._count_rewards(i, rewards)
            self.rewards[i] = rewards[movers[i]]
            if info := env.infos.get(names[movers[i]]):
                self._store_override(i, info, actions)
            # A player that the environment has already removed counts as terminated.
            terminated = [terminations.get(name, True) for name in names]
            ended = [terminated[seat] or truncations[names[seat]] for seat in range(2)]
            is_over, mover = all(ended), env.agent_selection
            if not is_over and any(ended) and mover == names[ended.index(True)]:
                env.step(None)  # The other player goes on alone.
                mover = env.agent_selection
            self.terminated[i] = is_terminated = is_over and any(terminated)
            self.truncated[i] = is_over and not is_terminated
            # No target reads a terminal observation, but a person who plays wants to see it.
            if not is_terminated or mover in terminations:
                self._observe(i, mover, is_first=False)
            if is_over or (limit and self.episode_steps[i] + 1 >= limit):
                returns = dict(zip(names, self.seat_returns[i].tolist(), strict=True))
                self.infos[i] = numbers_in({"return": returns, **env.infos})
        self._check_step()

    def _count_rewards(self, index: int, rewards: list[float]) -> None:
        if not cancel_out(*rewards):
            first, second = self._names[index]
            raise RefusedError(
                f"Self-play needs a zero-sum game, but one move paid {first} {rewards[0]:g} and "
                f"{second} {rewards[1]:g}. If they are rivals, pay each the negative of the "
                f"other's reward. Otherwise: {other_way_to_train(self._made[index])}"
            )
        self.seat_returns[index] += rewards

    def _count_step(self) -> Array:
        ended = super()._count_step()
        self.episode_returns[:] = self.seat_returns[:, 0]
        return ended

    def _observe(self, index: int, name: Any, is_first: bool) -> None:
        env, names = self._made[index], self._names[index]
        if name not in names:
            raise RingrlError(f"The game's agent_selection {name!r} is not one of possible_agents.")
        self.seats[index] = names.index(name)
        if (observation := env.observe(name)) is not None or is_first or not self.terminated[index]:
            self._store.put(index, observation)
            self._store_mask(index, env.infos.get(name) or {}, is_first)

    def _ask_for_mask(self, index: int) -> Any:
        name = self._names[index][self.seats[index]]
        return mask_of_agent(self._made[index], name, takes_turns=True)
