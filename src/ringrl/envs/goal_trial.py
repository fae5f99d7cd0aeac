"""Checks `compute_reward` against real steps before hindsight replay relies on it.

Hindsight replaces a reward r by r + scale * (compute_reward(new goal) - compute_reward(old goal)).
It does this later, in another process and with an empty info. The result is correct only if:

1. The stored goals are in the form that `compute_reward` expects.
2. The difference depends on neither the step's info nor the environment's state.
3. The wrappers multiply any change in the reward by one fixed scale.
"""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ringrl.core.errors import RefusedError
from ringrl.core.spaces import Array
from ringrl.core.specs import ACHIEVED, DESIRED
from ringrl.envs.batched import Environments
from ringrl.envs.random_play import play_randomly
from ringrl.envs.results import as_reward
from ringrl.envs.wrappers import intercepting, owner_of

Rule = Callable[[Array, Array], Array]
"""A function from achieved and desired goals, both [N, ...], to [N] results."""

_LEAST_STEPS, _MOST_STEPS, _TIME_LIMIT_S = 4, 128, 0.5
_LEAST_FOR_A_SLOPE = 3
"""The fewest steps with an atypical reward that can establish a scale.

One or two such steps could be explained by a crash penalty.
"""
_WRAPPER_ADVICE = (
    "Give the outermost wrapper its own compute_reward, which takes the goals that it observes and "
    "returns the reward that it gives."
)


class Step(NamedTuple):
    achieved: Array
    desired: Array
    reward: float


class GoalTrial:
    """Plays randomly and records the first stream's steps twice: as replay would store them, and as
    the layer that defines `compute_reward` returned them."""

    def __init__(self, environments: Environments, compute: Callable[..., Any]) -> None:
        self._environments, self._compute = environments, compute
        found = environments.layers()
        self._owner = owner_of("compute_reward", found)
        self._is_wrapped = not found or self._owner is not found[0]
        self._answers: list[tuple[Array, Array, list[Array]]] = []
        """Each step's achieved goal, a few desired goals, and their rewards during that step."""
        self._stored, self._inner = self._play(
            self._compute_during_step, _MOST_STEPS, _TIME_LIMIT_S
        )
        self.achieved, self.desired, self.paid = map(np.array, zip(*self._stored, strict=True))

    def goal_pairs(self) -> tuple[Array, Array]:
        """Returns test pairs of goals: real pairs, exact hits, neighbours and a range of
        distances."""
        achieved, desired = self.achieved[:32], self.desired[:32]
        goals = [desired, achieved, np.roll(achieved, 1, 0)]
        if desired.dtype.kind == "f":
            fractions = np.geomspace(1e-3, 1, len(desired))
            goals.append(achieved + ((desired - achieved).T * fractions).T)
        return np.concatenate([achieved] * len(goals)), np.concatenate(goals).astype(desired.dtype)

    def scale(self, rule: Rule) -> float:
        """Returns the agent's reward per unit of `compute_reward`, or refuses if that varies."""
        if not self._inner:
            self._require_agreement_from_outside(rule)
            scale = _slope(rule(self.achieved, self.desired), self.paid)
        else:
            self._require_same_goals()
            self._require_same_answers(rule)
            inner = np.array([step.reward for step in self._inner])
            scale = _slope(rule(self.achieved, self.desired), inner)
            scale *= self._wrappers_scale() if self._is_wrapped else 1
        self._require_goals_to_matter(rule)
        return float(f"{scale:.6g}")

    def _play(
        self, change: Callable[[Any, Step], Any], steps: int, time_limit_s: float = np.inf
    ) -> tuple[list[Step], list[Step]]:
        """Returns the stored and the inner steps. `change` may alter the inner step's results."""
        environments, stored, inner = self._environments, list[Step](), list[Step]()

        def watch(results: Any) -> Any:
            if (step := _step_of(results)) is not None:
                inner.append(_step_of(results := change(results, step)) or step)
            return results

        deadline_s = time.monotonic() + time_limit_s
        with contextlib.ExitStack() as stack:
            if hasattr(self._owner, "__dict__") and not hasattr(self._owner, "num_envs"):
                stack.enter_context(intercepting(self._owner, "step", watch))
            play = stack.enter_context(contextlib.closing(play_randomly(environments, 4 * steps)))
            stream = None
            for _ in play:
                stream = int(environments.acted.argmax()) if stream is None else stream
                if environments.acted[stream]:
                    seen = environments.observations[stream].copy()
                    stored.append(Step(seen[ACHIEVED], seen[DESIRED], environments.rewards[stream]))
                is_late = len(stored) >= _LEAST_STEPS and time.monotonic() > deadline_s
                if is_late or len(stored) == steps:
                    break
        return stored, inner

    # Condition 1: the goals

    def _require_same_goals(self) -> None:
        if len(self._inner) != len(self._stored):
            raise _refusal("a wrapper takes several of its steps in one", _WRAPPER_ADVICE)
        for inner, stored in zip(self._inner, self._stored, strict=True):
            for name, own, shown in zip((ACHIEVED, DESIRED), inner[:2], stored[:2], strict=True):
                if own.size != shown.size or not _close(own.ravel(), shown.ravel()):
                    cause = f"a wrapper changes {name} from {own!s:.60} to {shown!s:.60}"
                    raise _refusal(cause, _WRAPPER_ADVICE)

    def _require_goals_to_matter(self, rule: Rule) -> None:
        """Refuses a constant reward, unless the cause is a tolerance that covers every goal."""
        if np.ptp(answers := rule(*self.goal_pairs())):
            return
        with contextlib.suppress(Exception):
            far = rule(self.achieved[:1], self.desired[:1] + 1e6)
            if far != answers[0] and not np.ptp(self.paid):
                return
        raise _refusal(
            f"it gives {answers[0]:g} whether or not a goal is reached",
            "Compute it from the two goals alone, in the units of the observation.",
        )

    # Condition 2: the info and the environment's state

    def _compute_during_step(self, results: Any, step: Step) -> Any:
        """Calls `compute_reward` during a step, with that step's info.

        A boolean in the info may change too rarely for a trial to see, so each is also tried
        flipped.
        """
        info = dict(results[-1] or {})
        flags = [key for key, value in info.items() if isinstance(value, bool | np.bool_)]
        earlier = self._answers[-1][0] if self._answers else step.achieved
        goals, answers = np.array([step.desired, step.achieved, earlier]), []
        for each in [info, *(info | {key: not info[key]} for key in flags)]:
            with contextlib.suppress(Exception):  # In training it only ever gets an empty info.
                answers.append(
                    np.array([self._reward(step.achieved, goal, each) for goal in goals])
                )
        self._answers.append((step.achieved, goals, answers))
        return results

    def _require_same_answers(self, rule: Rule) -> None:
        for achieved, goals, answers in self._answers:
            later = rule(np.array([achieved] * len(goals)), goals)
            # Some environments read the step's result from the info, and compute it only if it is
            # absent.
            if answers and np.ptp(later) and _close(answers[0], later[0]):
                continue
            for then in answers:
                if not _close(then - then[0], later - later[0], np.abs(then).max()):
                    raise _refusal(
                        "a goal's reward depends on info or on the environment's state, which "
                        f"replay does not store (for three goals it gave {then} during a step, and "
                        f"{later} afterwards, with an empty info)",
                        "Put what it needs into the goals, and add other reward terms in step().",
                    )

    def _reward(self, achieved: Array, goal: Array, info: Mapping[str, Any]) -> float:
        return as_reward(self._compute(achieved, goal, info))

    # Condition 3: the wrappers' rewards

    def _wrappers_scale(self) -> float:
        """Measures the wrappers' scale by replaying the steps, with every second one a success."""
        is_hit = False

        def reach_goal(results: Any, step: Step) -> Any:
            nonlocal is_hit
            if not (is_hit := not is_hit):
                return results
            observation, reward, *ends, info = results
            hit, real = (self._reward(step.achieved, goal, {}) for goal in step[:2])
            observation = {**observation, DESIRED: step.achieved.astype(step.desired.dtype)}
            success = {"is_success": True} if "is_success" in (info or {}) else {}
            return observation, reward + hit - real, *ends, {**(info or {}), **success}

        stored, inner = self._play(reach_goal, len(self._stored))
        given, paid = (
            np.array([new.reward - old.reward for new, old in zip(*plays, strict=False)])
            for plays in ((inner, self._inner), (stored, self._stored))
        )
        if len(given) == len(paid):
            scale = given @ paid / (given @ given) if given.any() else 1.0
            if _close(scale * given, paid, np.abs(self.paid).max()):
                return float(scale)
        cause = "a wrapper changes its rewards by more than a fixed scale and an added term"
        raise _refusal(cause, _WRAPPER_ADVICE)

    def _require_agreement_from_outside(self, rule: Rule) -> None:
        """Requires `compute_reward` to explain the whole reward when inner steps cannot be
        observed.

        An unexplained remainder could then come from a wrapper or from the info.
        """
        self._reward(self.achieved[0], self.desired[0], info := _WatchedInfo())
        computed = rule(self.achieved, self.desired)
        if (self._is_wrapped or info.is_read) and not _close(computed, self.paid):
            worst = np.abs(computed - self.paid).argmax()
            raise _refusal(
                f"it gives {computed[worst]:g} for a step whose reward was {self.paid[worst]:g}",
                "Have it compute the whole reward from the observation's two goals, or train on "
                "single environments, where ringrl can separate the other reward terms.",
            )


class _WatchedInfo(dict[str, Any]):
    is_read = False

    def __contains__(self, key: object) -> bool:
        self.is_read = True
        return False

    def get(self, key: str, default: Any = None) -> Any:
        self.is_read = True
        return default


def _step_of(results: Any) -> Step | None:
    observation, reward, *_ = results
    if isinstance(observation, Mapping) and ACHIEVED in observation and DESIRED in observation:
        goals = (np.asarray(observation[key]).copy() for key in (ACHIEVED, DESIRED))
        return Step(next(goals), next(goals), as_reward(reward))
    return None


def _slope(computed: Array, paid: Array) -> float:
    """Returns the factor between `compute_reward` and step()'s reward, or 1 if it is unclear."""
    if np.count_nonzero(computed != np.median(computed)) < _LEAST_FOR_A_SLOPE or not np.ptp(paid):
        return 1.0
    slope, offset = np.polyfit(computed, paid, 1)
    is_exact = _close(slope * computed + offset, paid, np.abs(paid).max())
    return float(slope) if is_exact and not _close(slope, 1, 10) else 1.0


def _close(one: Any, other: Any, size: float = 0) -> bool:
    """Compares to within float32 rounding. `size` is the magnitude of the values' operands."""
    return bool(np.allclose(one, other, rtol=1e-5, atol=1e-7 + 1e-5 * size))


def _refusal(cause: str, way_out: str) -> RefusedError:
    return RefusedError(
        f"--set her cannot rely on the environment's compute_reward: {cause}. {way_out}"
    )
