"""`--action-repeat`: each action is held for several steps, which become one transition.

Every stream counts its own steps, because a vector environment cannot pause one member while the
others finish their actions. An action is dropped early if its episode ends or a mask forbids it.
"""

from collections.abc import Mapping

import numpy as np

from ringrl.core.spaces import Array
from ringrl.envs.batched import Environments


class HeldActions:
    """Steps the environments with held actions, and makes their results describe whole actions.

    After `step`, the environments' `acted` marks only the streams whose action has just finished,
    and their `rewards` are the sums over that action's steps. Episode statistics are unchanged.
    """

    def __init__(self, environments: Environments) -> None:
        self._environments, count = environments, environments.count
        coding = environments.spec.action_coding
        self._first_options = np.cumsum([0, *coding.choices[:-1]])
        self._steps_left, self._rewards = np.zeros(count, np.int64), np.zeros(count)
        self.due = np.ones(count, bool)
        """Marks the streams that need a new action before the next step."""
        self.actions = np.zeros(count, environments.spec.policy_action.stored)
        self.extras: dict[str, Array] = {}
        """The extra columns that the policy gave with each held action."""
        self.overrides: dict[int, Array] = {}
        """The latest action that ran in place of each held one, where any did."""
        self.steps_taken = 0
        """The number of streams that took part in the last step."""

    def hold(self, actions: Array, extras: Mapping[str, Array]) -> None:
        """Takes the policy's answer for every stream, and keeps it for those that are due."""
        due = self.due
        self.actions[due] = actions[due]
        self.extras = {name: self.extras.get(name, values) for name, values in extras.items()}
        for name, values in extras.items():
            self.extras[name][due] = values[due]
        self._steps_left[due], self._rewards[due] = self._environments.spec.action_repeat, 0
        self.overrides = {i: action for i, action in self.overrides.items() if not due[i]}
        due[:] = False

    def step(self) -> Array:
        """Takes one step, and returns a mask of the environments whose episodes ended."""
        environments = self._environments
        acted = environments.acted
        acted[:] = True  # Only environments that have idle streams write this themselves.
        ended = environments.step(self.actions.copy())
        self.overrides |= environments.overrides
        self.steps_taken = int(np.count_nonzero(acted))
        self._steps_left -= acted
        self._rewards += environments.rewards
        is_over = environments.terminated | environments.truncated
        is_finished = is_over | (self._steps_left == 0)
        if environments.gives_action_masks:
            is_finished |= ~self._is_allowed()
        acted &= is_finished
        environments.rewards[:] = self._rewards
        self.due |= acted & ~is_over
        return ended

    def _is_allowed(self) -> Array:
        environments = self._environments
        dimensions = environments.spec.action_coding.dimensions
        chosen = self.actions.reshape(environments.count, -1)[:, dimensions:].astype(np.int64)
        options = chosen + self._first_options
        return np.asarray(np.take_along_axis(environments.action_masks, options, 1).all(1))
