"""What a goal environment would have paid, had it been given another goal."""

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


def in_this_process(environments: Environments, index: int) -> Environments:
    """One member of an asynchronous vector has the rules of all, and is far quicker to ask."""
    match environments.layers():
        case [vector] if type(vector) is AsyncVectorEnv:
            environments.close()
            return GymEnvironments(vector.env_fns[0], 1, None, index)
    return environments


class GoalRules:
    """`rewards` takes achieved and desired goals, [N, ...] each, and gives [N] rewards, in the
    units in which the agent is paid."""

    def __init__(self, environments: Environments) -> None:
        if (compute := environments.method("compute_reward")) is None:
            raise RefusedError(
                "--set her needs the environment's compute_reward(achieved_goal, desired_goal, "
                "info), but it has none. Add it, or leave her out."
            )
        self._environments = environments
        trial = GoalTrial(environments, compute)
        self._pairs = trial.goal_pairs()
        self._rule = _batched("compute_reward", compute, *self._pairs)
        self._scale = trial.scale(self._rule)
        self._usual_rest = np.median(trial.paid - self.rewards(trial.achieved, trial.desired))
        """The part of a reward that does not depend on the goal, in most steps."""
        self._earlier: list[EarlierRule] = []
        self._is_rule_lost = False

        self._terminated: Rule | None = None
        if compute := environments.method("compute_terminated"):
            rule = _batched("compute_terminated", compute, *self._pairs)
            self._terminated = rule if rule(*self._pairs).any() else None
        self._ends_at_goal: bool | None = None
        """Without `compute_terminated`, replay tells: None until it has a step that is a hit."""

    def rewards(self, achieved: Array, desired: Array) -> Array:
        return self._scale * self._rule(achieved, desired)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Makes a callback's call here too, as the actors do."""
        layers = self._environments.layers()
        before = EarlierRule(layers, self.rewards(*self._pairs))
        self._environments.call(method, *args, **kwargs)
        answers = self.rewards(*self._pairs)
        self._earlier = worth_keeping([*self._earlier, before], answers)
        with before.in_force():  # a rule in another process, say, cannot be put back
            self._is_rule_lost |= not np.array_equal(self.rewards(*self._pairs), before.answers)

    def relabel(
        self, achieved: Array, given: Array, new: Array, paid: Array, terminated: Array
    ) -> tuple[Array, Array]:
        """The rewards and terminations of N steps, had the new goals been the given ones. What
        does not depend on the goal stays, such as the price of a crash, and the crash."""
        for_given, for_new = self._paid_for(achieved, given, paid), self.rewards(achieved, new)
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

    def _paid_for(self, achieved: Array, goals: Array, paid: Array) -> Array:
        """The part of each reward that was for its goal, by the rule that explains it best."""
        part, expected = self.rewards(achieved, goals), paid - self._usual_rest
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
    """One that was written for a single goal may give a batch a wrong answer, and no error."""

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
