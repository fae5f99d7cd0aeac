"""Computes the rewards and terminations that a step would have had with another goal."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from ringrl.core.errors import RefusedError
from ringrl.core.spaces import Array
from ringrl.envs.batched import Environments
from ringrl.envs.earlier_rules import EarlierRule, worth_keeping
from ringrl.envs.goal_trial import GoalTrial, Rule
from ringrl.envs.gym import GymEnvironments
from ringrl.envs.simulators import ResettingSimulator


def in_this_process(environments: Environments, index: int) -> Environments:
    """Replaces an AsyncVectorEnv with one local member, whose methods are much faster to call."""
    match environments.layers():
        case [vector] if type(vector) is AsyncVectorEnv:
            environments.close()
            return GymEnvironments(vector.env_fns[0], 1, None, index)
    return environments


class GoalRules:
    """A goal environment's reward and termination functions, for hindsight relabelling."""

    def __init__(self, environments: Environments) -> None:
        if (compute := environments.method("compute_reward")) is None:
            raise RefusedError(
                "--set her needs the environment's compute_reward(achieved_goal, desired_goal, "
                "info), but it has none. Add it, or leave her out."
            )
        if isinstance(environments, ResettingSimulator):
            raise RefusedError(
                "--set her needs the goal that an episode's last step achieved, which Isaac Lab "
                "and PufferLib may drop. Wrap the simulator as a Gymnasium vector that gives "
                "info['final_obs'], or leave her out."
            )
        self._environments = environments
        trial = GoalTrial(environments, compute)
        self._pairs = trial.goal_pairs()
        self._rule = _batched("compute_reward", compute, *self._pairs)
        self._scale = trial.scale(self._rule)
        self._typical_remainder = np.median(
            trial.paid - self.rewards(trial.achieved, trial.desired)
        )
        """The median of the part of the reward that does not depend on the goal."""
        self._earlier: list[EarlierRule] = []
        self._is_rule_lost = False

        self._terminated: Rule | None = None
        if compute := environments.method("compute_terminated"):
            rule = _batched("compute_terminated", compute, *self._pairs)
            self._terminated = rule if rule(*self._pairs).any() else None
        self._ends_at_goal: bool | None = None
        """Whether reaching the goal ends an episode, as inferred from replay when there is no
        `compute_terminated`. It is None until a sampled step has reached its goal."""

    def rewards(self, achieved: Array, desired: Array) -> Array:
        """Maps achieved and desired goals, both [N, ...], to [N] rewards on the agent's scale."""
        return self._scale * self._rule(achieved, desired)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Applies a callback's call to this environment, as the actors do to theirs."""
        layers = self._environments.layers()
        before = EarlierRule(layers, self.rewards(*self._pairs))
        self._environments.call(method, *args, **kwargs)
        answers = self.rewards(*self._pairs)
        self._earlier = worth_keeping([*self._earlier, before], answers)
        # A rule that is kept elsewhere, such as in another process, cannot be restored.
        with before.in_force():
            self._is_rule_lost |= not np.array_equal(self.rewards(*self._pairs), before.answers)

    def relabel(
        self, achieved: Array, given: Array, new: Array, paid: Array, terminated: Array
    ) -> tuple[Array, Array]:
        """Returns the rewards and terminations of N steps, with the goals `new` in place of
        `given`.

        Anything that does not depend on the goal is kept, such as a crash and its penalty.
        """
        for_given, for_new = self._goal_term(achieved, given, paid), self.rewards(achieved, new)
        if self._terminated:
            by_given = self._ended_by(self._terminated, achieved, given)
            terminated = (terminated & ~by_given) | (self._terminated(achieved, new) > 0)
        elif self._ends_at_goal is not False:
            for_a_hit = self.rewards(achieved, achieved.astype(new.dtype))
            by_given, by_new = for_given == for_a_hit, for_new == for_a_hit
            if by_given.any():
                self._ends_at_goal = bool(terminated[by_given].all())
            if self._ends_at_goal:
                terminated = (terminated & ~by_given) | by_new
        return paid - for_given + for_new, terminated

    def _goal_term(self, achieved: Array, goals: Array, paid: Array) -> Array:
        """Returns the goal-dependent part of each reward, under the rule that explains it best."""
        part, expected = self.rewards(achieved, goals), paid - self._typical_remainder
        if self._is_rule_lost:
            return np.asarray(expected)
        for earlier in self._earlier:
            if not len(rows := np.flatnonzero(~np.isclose(part, expected, atol=1e-6))):
                break
            with earlier.in_force():
                then = self.rewards(achieved[rows], goals[rows])
            is_closer = np.abs(then - expected[rows]) < np.abs(part - expected)[rows]
            part[rows[is_closer]] = then[is_closer]
        return part

    def _ended_by(self, rule: Rule, achieved: Array, goals: Array) -> Array:
        ended = rule(achieved, goals) > 0
        for earlier in self._earlier:
            with earlier.in_force():
                ended |= rule(achieved, goals) > 0
        return ended


def _batched(name: str, compute: Callable[..., Any], *trial: Array) -> Rule:
    """Returns a batched form of `compute`, which loops unless a trial shows that batches work.

    A method written for a single goal may silently give a wrong result for a batch.
    """

    def one_by_one(achieved: Array, desired: Array) -> Array:
        each = [compute(*goals, {}) for goals in zip(achieved, desired, strict=True)]
        return np.array(each, float).reshape(len(achieved))

    def at_once(achieved: Array, desired: Array) -> Array:
        values = compute(achieved, desired, np.full(len(achieved), {}))
        return np.full(len(achieved), np.ravel(values), float)

    try:
        expected = one_by_one(*trial)
    except Exception as error:
        raise RefusedError(
            f"The environment's {name} raised {error!r} for two goals and an empty "
            "info. Replay stores no info, so it must work from the goals alone."
        ) from None
    with contextlib.suppress(Exception):
        is_batch = np.size(compute(*trial, np.full(len(expected), {}))) == len(expected)
        if is_batch and np.allclose(at_once(*trial), expected):
            return at_once
    return one_by_one
