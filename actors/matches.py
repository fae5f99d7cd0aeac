"""A policy's games against an opponent, in an environment of two agents.

Games come in pairs. Both games of a pair have the same seed and the same opening, and the policy
has the first seat in one and the second seat in the other. So the luck of the start cancels out,
and in a game without chance, perfect play never loses a pair.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ringrl.actors.opponents import Opponent, PolicyOpponent
from ringrl.actors.playing import Player
from ringrl.core.algorithm import Policy, PolicyInputs
from ringrl.core.errors import RefusedError
from ringrl.core.events import RESULTS
from ringrl.core.spaces import Array
from ringrl.core.specs import STATE
from ringrl.envs.batched import Environments

_BY_SEAT = "return_as_first", "return_as_second"
_LONGEST_OPENING = 4
_SEEDS = 2**31


def require_two_seats(environments: Environments) -> None:
    if (count := environments.seat_returns.shape[1]) != 2:
        raise RefusedError(
            f"An opponent needs a PettingZoo environment of two agents, but this one has {count}. "
            "Leave the opponent out."
        )


def is_clear_loss(pair_totals: Sequence[float]) -> bool:
    """Whether the mean is below zero by about its standard error or more. One lost pair among
    drawn ones is a clear loss, but a few more losses than wins in an even match are not."""
    error = statistics.pstdev(pair_totals) / math.sqrt(len(pair_totals))
    return statistics.fmean(pair_totals) < -error


class _BothSides:
    """Acts as one policy for every stream, by asking the side whose seat it is. Its recurrent state
    is the two sides' states, end to end."""

    def __init__(self, environments: Environments, policy: Policy, opponent: Opponent) -> None:
        self._environments, self._sides = environments, (PolicyOpponent(policy), opponent)
        self.network = policy.network
        self.recurrent_state_size = sum(side.state_size for side in self._sides)
        self.rng = np.random.default_rng(0)
        self.seats = np.zeros(environments.envs, np.int64)
        """The policy's seat in each environment."""
        self.openings: dict[int, tuple[int, np.random.Generator]] = {}
        """The number of random first moves, and their generator, by environment."""

    def act(self, inputs: PolicyInputs) -> tuple[Array, dict[str, Array]]:
        environments = self._environments
        is_own = environments.seats == self.seats.repeat(environments.agents)
        actions, states, first = environments.random_actions(self.rng), [], 0
        for side, turns in zip(self._sides, (is_own, ~is_own), strict=True):
            if side.state_size or turns.any():
                size, state = side.state_size, inputs.state
                state = state[:, first : first + size] if state is not None and size else None
                moves, new = side.move(environments, replace(inputs, state=state), turns, self.rng)
                actions[turns], first = moves[turns], first + size
                states += [] if new is None else [new]
        coding, agents = environments.spec.action_coding, environments.agents
        for index, (length, rng) in self.openings.items():
            if environments.episode_steps[index] < length:
                own = slice(index * agents, (index + 1) * agents)
                actions[own] = coding.random(rng, environments.action_masks[own])
        return actions, {STATE: np.concatenate(states, 1)} if states else {}


class Match(Player):
    """A player whose episodes are games, and whose returns are the policy's own."""

    def __init__(
        self,
        environments: Environments,
        policy: Policy,
        history: int,
        opponent: Opponent,
        first_stream: int = 0,
    ) -> None:
        require_two_seats(environments)
        self._both, self._has_openings = (
            _BothSides(environments, policy, opponent),
            opponent.needs_openings,
        )
        super().__init__(environments, self._both, history, first_stream)
        self.seats = self._both.seats
        self._seed = 0
        self._games = np.zeros(environments.envs, np.int64)
        """The number of each environment's next game."""
        self._pair_totals = defaultdict[int, float](float)

    def reset_all(self, seeds: list[int] | None) -> Array:
        self._seed = self._seed + int(self._games.max()) if seeds is None else seeds[0]
        self._both.rng = np.random.default_rng([self._seed, 1])
        self._games[:] = np.arange(len(self._games))
        self._pair_totals.clear()
        return super().reset_all(None)

    def reset(self, which: Array, seeds: list[int] | None = None) -> Array:
        pairs, self.seats[which] = np.divmod(self._games[which], 2)
        self._games[which] += len(self._games)
        seeds = ((self._seed + pairs) % _SEEDS).tolist()
        for index, seed in zip(np.flatnonzero(which).tolist(), seeds, strict=True):
            if self._has_openings:
                rng = np.random.default_rng([seed, 2])
                self._both.openings[index] = int(rng.integers(_LONGEST_OPENING)) + 1, rng
        return super().reset(which, seeds)

    def outcome(self, index: int) -> tuple[float, Mapping[str, float]]:
        """Counts a game that has ended. The info says with a 1 whether the policy won, drew or
        lost, so its means are shares."""
        seat, returns = self.seats.item(index), self.environments.seat_returns[index].tolist()
        own, other = returns[seat], returns[1 - seat]
        self._pair_totals[(self._games.item(index) - len(self._games)) // 2] += own
        results = map(float, (own > other, own == other, own < other))
        info = self.environments.infos[index]
        info = {name: info[name] for name in info if not name.startswith("return.")}
        return own, {**info, **dict(zip(RESULTS, results, strict=True)), _BY_SEAT[seat]: own}

    def has_clearly_lost(self) -> bool:
        """Whether the policy lost the games since `reset_all` by more than luck explains."""
        return is_clear_loss(list(self._pair_totals.values()))
