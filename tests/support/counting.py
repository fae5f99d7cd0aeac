"""An environment whose every observation says where it came from, and an agent that checks it."""

import itertools
import os
import time
from dataclasses import dataclass

import gymnasium
import numpy as np
import torch

from ringrl import Algorithm, ArraySpec, ReplaySpec, RunDefaults, Update

WORDS = 40
LONGEST = 23
IDENTITY, EPISODE, STEP, ACTION = range(4)
_PERIODS = 1 + 3 * np.arange(WORDS - 4)


def observation_at(identity, episode, step, action):
    """Most words change seldom, but in every fifth episode all do: both kinds of row occur."""
    words = np.empty((WORDS, *np.shape(step)), np.int64)
    words[IDENTITY], words[EPISODE], words[STEP], words[ACTION] = identity, episode, step, action
    periods = _PERIODS.reshape(-1, *[1] * (words.ndim - 1))
    noise = step * 1_000_003 * (episode % 5 == 4)
    words[4:] = step // periods * periods + (identity + 7919 * episode + noise + 1)
    return words if words.ndim == 1 else np.moveaxis(words, 0, -1)


def length_of(identity, episode):
    return (identity * 31 + episode * 17) % LONGEST + 1


def reward_at(step, action):
    return step + action / 4


class Counting(gymnasium.Env):
    """Even episodes terminate, and odd ones are truncated."""

    observation_space = gymnasium.spaces.Box(0, 2**62, (WORDS,), np.int64)
    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, step_s=0.0):
        self.step_s = step_s
        self.identity, self.episode, self.t = 0, -1, 0

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.identity = seed + 1
        self.episode, self.t = self.episode + 1, 0
        return observation_at(self.identity, self.episode, 0, 0), {}

    def step(self, action):
        if self.step_s:
            time.sleep(self.step_s)
        self.t += 1
        ended = self.t == length_of(self.identity, self.episode)
        even = self.episode % 2 == 0
        observation = observation_at(self.identity, self.episode, self.t, action)
        return observation, reward_at(self.t, action), ended and even, ended and not even, {}


class CountingAgents:
    """PettingZoo's parallel API. Each agent is a Counting, which comes and goes within the
    environment's episode: that lasts until all are away at once."""

    possible_agents = ("a", "b", "c")

    def __init__(self):
        self.own = {name: Counting() for name in self.possible_agents}
        self.agents, self.t = [], 0

    def observation_space(self, name):
        return Counting.observation_space

    def action_space(self, name):
        return Counting.action_space

    def reset(self, seed=None, options=None):
        for i, env in enumerate(self.own.values() if seed is not None else ()):
            env.identity = 3 * seed + i + 1
        self.agents, self.t = ["a", "b"], 0
        return {name: self.own[name].reset()[0] for name in self.agents}, {}

    def step(self, actions):
        assert [*actions] == sorted(self.agents)
        results = {name: self.own[name].step(action) for name, action in actions.items()}
        self.agents = [name for name, result in results.items() if not any(result[2:4])]
        self.t += 1
        comes = self.possible_agents[self.t // 4 % 3]
        if self.agents and self.t % 4 == 0 and self.t < 30 and comes not in results:
            results[comes] = self.own[comes].reset()[0], 0.0, False, False, {}
            self.agents.append(comes)
        return tuple({name: each[i] for name, each in results.items()} for i in range(5))


def check_batch(batch, cuts=False):
    """Checks every value of every window. `cuts` allows episodes that end at an actor's death."""
    frames, history = batch.frames.numpy(), batch.history
    steps, lookahead = batch.steps.numpy(), batch.rewards.shape[1]
    identity, episode, start = frames[:, history - 1, :3].T
    assert (identity > 0).all()
    remaining = length_of(identity, episode) - start
    assert (steps >= 1).all()
    whole = np.minimum(remaining, lookahead)
    assert (steps <= whole).all() if cuts else (steps == whole).all()
    assert (batch.terminated.numpy() == (steps == remaining) & (episode % 2 == 0)).all()

    offsets = np.arange(1 - history, lookahead + 1)
    step = start[:, None] + offsets
    happened = (step >= 0) & (offsets <= steps[:, None])
    actions = frames[..., ACTION]
    expected = observation_at(identity[:, None], episode[:, None], step, actions)
    assert (frames == expected * happened[..., None]).all()

    after = np.s_[:, history:]
    assert (batch.actions.numpy() == actions[after]).all()
    assert (batch.rewards.numpy() == (reward_at(step, actions) * happened)[after]).all()
    # What the policy saw at the start is the stack that the ring rebuilds.
    assert (batch.extras["seen"][:, 0] == batch.frames[:, batch.burn_in : history].sum(2)).all()


@dataclass(frozen=True)
class Checker(Algorithm):
    history: int = 3
    lookahead: int = 4
    priority_exponent: float = 0.0
    cuts: bool = False
    update_s: float = 0.0
    stride: int = 1
    burn_in: int = 0

    def run_defaults(self, env):
        return RunDefaults(
            batch_size=32,
            samples_per_insert=4,
            learning_starts=100,
            replay_capacity=2_000,
            steps=20_000,
            eval_every=1_000,
            heavy_update=False,
        )

    def replay_spec(self, env):
        return ReplaySpec(
            history=self.history,
            lookahead=self.lookahead,
            extras={"seen": ArraySpec((self.history,), "int64")},
            priority_exponent=self.priority_exponent,
            stride=self.stride,
            burn_in=self.burn_in,
        )

    def make_policy(self, env, seed):
        return RandomPolicy(seed)

    def make_trainer(self, env, device, dtype):
        return CheckingTrainer(self)


class UpdateCount(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))


class RandomPolicy:
    def __init__(self, seed):
        self.network = UpdateCount()
        self.rng = np.random.default_rng(seed)

    def act(self, inputs):
        observations = inputs.observations.numpy()
        actions = (4 * self.rng.random(len(observations))).astype(int)
        return actions, {"seen": observations.sum(-1).reshape(len(actions), -1)}


class CheckingTrainer(torch.nn.Module):
    def __init__(self, checker):
        super().__init__()
        self.checker = checker
        self.acting_network = UpdateCount()

    def update(self, batch):
        worker = os.environ.get("RINGRL_WORKER")  # None in a serial run
        if worker != "probe" and (worker or batch.frames.any()):  # the probe's is all zeros
            check_batch(batch, self.checker.cuts)
            time.sleep(self.checker.update_s)
        self.acting_network.updates += 1
        return Update(batch.rewards[:, 0], {"mean_steps": batch.steps.float().mean()})


def starts_in(batch):
    """Each window's (identity, episode, step)."""
    return list(map(tuple, batch.frames[:, batch.history - 1, :3].tolist()))


def count_gaps(starts, stride=1):
    """Counts the window starts that are not followed by their environment's next start."""
    ordered = sorted(starts)
    gaps = 0
    for (identity, episode, step), following in itertools.pairwise(ordered):
        is_last = step + stride >= length_of(identity, episode)
        expected = (identity, episode + 1, 0) if is_last else (identity, episode, step + stride)
        gaps += following[0] == identity and following != expected
    return gaps
