"""A policy playing in several environments: what acting and evaluation have in common."""

import random

import numpy as np
import torch

from ringrl import pulse
from ringrl.actors.vector import Environments
from ringrl.algorithm import Decision, Policy, PolicyInputs
from ringrl.config import RunConfig
from ringrl.specs import Array

_SEEDS = 2**31  # ALE takes no larger one


def environment_seeds(config: RunConfig, epoch: int) -> list[int]:
    """Distinct for every environment of every incarnation in a run. The run's seed picks where
    they begin, so that runs with neighbouring seeds share none."""
    count = config.envs_per_actor
    first = int(np.random.SeedSequence(config.seed).generate_state(1)[0]) + epoch * count
    return [(first + i) % _SEEDS for i in range(count)]


def seed_process(seed: int) -> None:
    """Forked processes start with equal global generators, and some environments use those."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class Player:
    """Keeps each environment's frame stack exactly as the ring's gather will rebuild it."""

    def __init__(
        self, environments: Environments, policy: Policy, history: int, first_stream: int = 0
    ) -> None:
        self.environments = environments
        self.policy = policy
        frames = environments.observations
        self._stacks = np.zeros((len(frames), history, *frames.shape[1:]), frames.dtype)
        self._starts = np.ones(len(frames), bool)
        self._streams = first_stream + np.arange(len(frames))

    def reset(self, which: Array, seeds: list[int] | None = None) -> None:
        pulse.reach(pulse.Stage.STEPPING)
        self.environments.reset(which, seeds)
        self._stacks[which] = 0
        self._stacks[which, -1] = self.environments.observations[which]
        self._starts |= which

    def step(self, env_steps: int, *, evaluation: bool) -> tuple[Decision, Array]:
        """Gives what the policy decided, and a mask of the episodes that now need a reset."""
        inputs = PolicyInputs(
            observations=self._stacks,
            episode_starts=self._starts,
            streams=self._streams,
            env_steps=env_steps,
            evaluation=evaluation,
        )
        with torch.no_grad():
            decision = self.policy.act(inputs)
        pulse.beat()
        ended = self.environments.step(decision.actions)
        self._stacks[:, :-1] = self._stacks[:, 1:]
        self._stacks[:, -1] = self.environments.observations
        self._starts[:] = False
        pulse.reach(pulse.Stage.WARM)
        return decision, ended
