"""Turn-based games with PettingZoo's AEC interface, whose right answers are known."""

import os
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from gymnasium.spaces import Discrete

from ringrl import Algorithm, RunDefaults, Update

from counting import Checker, CheckingTrainer, Counting, check_batch
from rigs import COUNTING

COUNTING_GAME = replace(COUNTING, takes_turns=True)


class Game:
    """A subclass defines `begin`, `observe` and `move`, which returns the first player's reward,
    the next seat, and whether the game is terminated and truncated."""

    possible_agents = ("first", "second")
    observations = actions = Discrete(2)

    def observation_space(self, name):
        return self.observations

    def action_space(self, name):
        return self.actions

    def agent_iter(self):
        raise NotImplementedError

    def reset(self, seed=None, options=None):
        self.begin(seed)
        self._set(0, 0, False, False)

    def step(self, action):
        assert not any([*self.terminations.values(), *self.truncations.values()])
        self._set(*self.move(action))

    def _set(self, reward, seat, terminated, truncated):
        self.seat, self.agent_selection = seat, self.possible_agents[seat]
        self.rewards = {"first": reward, "second": -reward}
        self.terminations = dict.fromkeys(self.possible_agents, terminated)
        self.truncations = dict.fromkeys(self.possible_agents, truncated)
        self.infos = {name: {} for name in self.possible_agents}


def seat_at(step):
    """The turns go first, first, second, first, second, second, second, and so on."""
    return 0b1110100 >> step % 7 & 1


class CountingGame(Game):
    """The mover gets Counting's reward, and the other player its negative."""

    observations, actions = Counting.observation_space, Counting.action_space

    def __init__(self):
        self.counting = Counting()

    def begin(self, seed):
        self.seen = self.counting.reset(seed=seed)[0]

    def observe(self, name):
        return self.seen

    def move(self, action):
        self.seen, reward, terminated, truncated, _ = self.counting.step(action)
        return -reward if self.seat else reward, seat_at(self.counting.t), terminated, truncated


def check_game_batch(batch, cuts=False):
    check_batch(batch, cuts)
    offsets = np.arange(batch.seats.shape[1])
    expected = seat_at(batch.frames[:, 0, 2:3].numpy() + offsets)
    assert (batch.seats.numpy() == expected * (offsets <= batch.steps.numpy()[:, None])).all()


@dataclass(frozen=True)
class GameChecker(Checker):
    plays_games: ClassVar[bool] = True
    history: int = 1

    def make_trainer(self, env, device, dtype):
        return GameCheckingTrainer(self)


class GameCheckingTrainer(CheckingTrainer):
    def update(self, batch):
        if os.environ.get("RINGRL_WORKER") != "probe":
            check_game_batch(batch, self.checker.cuts)
        return super().update(batch)


class Race(Game):
    """Players take one or two of `stones`. Taking two pays 0.5 and passes the turn, while taking
    one at an even count gives another move. The last stone pays 1. With a `slip`, taking two keeps
    the turn with that probability."""

    STONES = 6
    observations = Discrete(STONES + 1)

    def __init__(self, slip=0.0):
        self.slip, self.rng = slip, np.random.default_rng(0)

    def begin(self, seed):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.stones = self.STONES

    def observe(self, name):
        return self.stones

    def outcomes(self, stones, action):
        """Returns the mover's reward, the stones left, and the probability of another move."""
        left = max(stones - 1 - action, 0)
        return action / 2 + (not left), left, self.slip if action else float(stones % 2 == 0)

    def move(self, action):
        reward, self.stones, again = self.outcomes(self.stones, action)
        seat = self.seat if self.rng.random() < again else 1 - self.seat
        return -reward if self.seat else reward, seat, not self.stones, False

    def values(self, stones, gamma):
        """Each action's exact value for the player to move."""
        outcomes = (self.outcomes(stones, action) for action in range(2))
        return [
            reward + (gamma * (2 * again - 1) * max(self.values(left, gamma)) if left else 0)
            for reward, left, again in outcomes
        ]


class Bids(Game):
    """Each player bids once, and the higher bid wins. The second sees the first's."""

    observations, actions = Discrete(5), Discrete(4)

    def begin(self, seed):
        self.bids = []

    def observe(self, name):
        return 1 + self.bids[0] if self.bids else 0

    def move(self, action):
        self.bids.append(action)
        is_over = len(self.bids) == 2
        return np.sign(self.bids[0] - action) if is_over else 0, 1 - self.seat, is_over, False


class BidsTogether:
    """Both bid at once, through PettingZoo's parallel interface. `shared` pays both alike."""

    possible_agents = Game.possible_agents

    def __init__(self, shared=False):
        self.shared = shared

    def observation_space(self, name):
        return Bids.observations

    def action_space(self, name):
        return Bids.actions

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        lead, self.agents = np.sign(actions["first"] - actions["second"]), []
        rewards = {"first": lead, "second": lead if self.shared else -lead}
        return {}, rewards, dict.fromkeys(actions, True), {}, {}


def bid_two(observation, mask):
    return 2


def bid_zero(observation, mask):
    return 0


@dataclass(frozen=True)
class Bidder(Algorithm):
    """It bids 0 at step 200, 1 at 400, 2 at 600, 3 at 800, and 1 from step 900 on."""

    plays_games = True

    def run_defaults(self, env):
        return RunDefaults(batch_size=8, samples_per_insert=1, learning_starts=16)

    def make_policy(self, env, seed):
        return Bid()

    def make_trainer(self, env, device, dtype):
        return Bid()


class Bid(torch.nn.Module):
    network = acting_network = property(lambda self: self)

    def __init__(self):
        super().__init__()
        self.register_buffer("bid", torch.zeros((), dtype=torch.int64))

    def set_progress(self, env_steps):
        period = max(env_steps - 100, 0) // 200
        self.bid.fill_(period if period < 4 else 1)

    def update(self, batch):
        return Update(None, {})

    def act(self, inputs):
        return self.bid.expand(len(inputs.streams))
