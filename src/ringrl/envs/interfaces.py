"""Detects which interface a user's environment has."""

from collections.abc import Callable
from typing import Any

from ringrl.core.user_code.environment_index import making
from ringrl.envs.gym import GymEnvironments
from ringrl.envs.hosted import HostedEnvironments
from ringrl.envs.many_agents import ManyAgentEnvironments
from ringrl.envs.simulators import simulator_kind
from ringrl.envs.turns import TurnBasedEnvironments
from ringrl.envs.vector import VectorEnvironments


def host(
    make: Callable[[], Any],
    count: int,
    max_episode_steps: int | None,
    first_index: int,
    frame_stack: int,
) -> HostedEnvironments:
    """Makes `count` environments behind the right adapter. A vector environment is made once."""
    with making(first_index):
        unused = [first := make()]
    kind: type[HostedEnvironments] = GymEnvironments
    if simulator := simulator_kind(first):
        kind = simulator
    elif hasattr(first, "single_observation_space") or hasattr(type(first), "env_method"):
        kind = VectorEnvironments
    elif callable(getattr(first, "observation_space", None)):
        kind = TurnBasedEnvironments if hasattr(first, "agent_iter") else ManyAgentEnvironments

    def each() -> Any:
        return unused.pop() if unused else make()

    return kind(each, count, max_episode_steps, first_index, frame_stack)
