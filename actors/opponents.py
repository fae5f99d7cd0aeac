"""The opponents that a policy can meet in evaluation: random play, a function, or a policy."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from ringrl.actors.stored_run import StoredRun
from ringrl.core.algorithm import Policy, PolicyInputs, recurrent_state_size, split_actions
from ringrl.core.config import HUMAN, RANDOM, names_function
from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.networks import as_array
from ringrl.core.spaces import Array
from ringrl.core.specs import STATE, EnvSpec, first_difference
from ringrl.core.user_code.loading import load_object
from ringrl.envs.batched import Environments
from ringrl.envs.observations import ObservationStore

Moves = tuple[Array, Array | None]
"""An action for each stream, and the new recurrent state of a side that has one."""


class Opponent(ABC):
    state_size = 0
    needs_openings = False
    """Whether it always answers alike, so that only random first moves make its games differ."""

    @abstractmethod
    def move(
        self,
        environments: Environments,
        inputs: PolicyInputs,
        turns: Array,
        rng: np.random.Generator,
    ) -> Moves:
        """Chooses the actions of the streams that `turns` marks. The others are ignored."""


class RandomOpponent(Opponent):
    def move(
        self,
        environments: Environments,
        inputs: PolicyInputs,
        turns: Array,
        rng: np.random.Generator,
    ) -> Moves:
        return environments.random_actions(rng), None


class PolicyOpponent(Opponent):
    needs_openings = True

    def __init__(self, policy: Policy) -> None:
        self.policy, self.state_size = policy, recurrent_state_size(policy)
        policy.network.eval()

    def move(
        self,
        environments: Environments,
        inputs: PolicyInputs,
        turns: Array,
        rng: np.random.Generator,
    ) -> Moves:
        actions, extras = split_actions(self.policy.act(inputs))
        return as_array(actions), as_array(extras[STATE]) if self.state_size else None


class FunctionOpponent(Opponent):
    """Calls `function(observation, mask)`, with both in the environment's own form."""

    def __init__(self, function: Callable[[Any, Any], Any], name: str) -> None:
        self._function, self._name = function, name

    def move(
        self,
        environments: Environments,
        inputs: PolicyInputs,
        turns: Array,
        rng: np.random.Generator,
    ) -> Moves:
        env, actions = environments.spec, environments.random_actions(rng)
        for i in np.flatnonzero(turns).tolist():
            observation = env.observation.unpack(environments.observations[i].copy())
            # Gymnasium's `sample` takes a mask only as int8.
            mask = None if env.is_continuous else environments.action_masks[i].astype(np.int8)
            actions[i] = self._checked(self._function(observation, mask), env, mask)
        return actions, None

    def _checked(self, action: Any, env: EnvSpec, mask: Array | None) -> Any:
        """Returns the action in the policy's form."""
        gave = f"The opponent {self._name} gave the action {action!r:.80}"
        taken = np.zeros(1, env.action.stored)
        try:
            store = ObservationStore(env.action, taken)
            store.put(0, action)
            store.check_values()
        except RingrlError:
            raise RefusedError(f"{gave}, but the actions are {env.action}.") from None
        chosen = env.policy_actions(taken)[0]
        if mask is not None and env.action_coding.is_one_choice and not mask[chosen]:
            raise RefusedError(f"{gave}, which its mask {mask.tolist()!s:.200} forbids.")
        return chosen


def find_opponent(name: str, env: EnvSpec, seed: int) -> Opponent:
    """Makes the opponent that `--eval-opponent` or `--opponent` names."""
    if name == RANDOM:
        return RandomOpponent()
    if name == HUMAN:
        raise RefusedError("A person can play only through `ringrl eval RUN --opponent human`.")
    if names_function(name):
        if not callable(function := load_object(name)):
            raise RefusedError(f"The opponent {name} is not a function of (observation, mask).")
        return FunctionOpponent(function, name)
    try:
        run = StoredRun(name)
    except RefusedError as error:
        raise RefusedError(
            f"An opponent is 'random', a run's folder, a policy's file or module:function. {error}"
        ) from None
    return stored_opponent(run, env, run.make_policy(seed)[0])


def stored_opponent(run: StoredRun, env: EnvSpec, policy: Policy) -> Opponent:
    """Makes an opponent of a run's loaded policy, unless that was trained on other spaces."""
    if difference := first_difference(run.stored.env.spaces(), env.spaces()):
        raise RefusedError(f"The opponent {run.path} was trained with {difference}.")
    return PolicyOpponent(policy)
