"""Reproducible random play, for checks that compare two rollouts."""

import random
from collections.abc import Callable, Generator

import numpy as np

from ringrl.core.system import global_generators
from ringrl.envs.batched import Environments


def play_randomly(environments: Environments, steps: int) -> Generator[None, None, None]:
    """Takes random actions, and yields after each step, before any reset.

    Some environments use the global generators, so those are seeded too. They are restored when the
    iterator is exhausted or closed.
    """
    with global_generators.preserved():
        random.seed(0)
        np.random.seed(0)
        rng = np.random.default_rng(0)
        environments.reset_all(range(environments.envs))
        for _ in range(steps):
            ended = environments.step(environments.random_actions(rng))
            yield
            if ended.any() or environments.has_stream_episodes:
                environments.reset(ended)


def outcomes_of_play(
    environments: Environments, steps: int, between: Callable[[], object] = lambda: None
) -> list[bytes]:
    """Returns each step's observations and rewards as bytes. `between` runs after each step."""
    outcomes = []
    for _ in play_randomly(environments, steps):
        outcomes.append(environments.observations.tobytes() + environments.rewards.tobytes())
        between()
    return outcomes
