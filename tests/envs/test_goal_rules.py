"""Compares relabelled rewards with what the wrapped environment gives for the new goal."""

import contextlib
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict, Discrete

import ringrl
from ringrl import RefusedError
from ringrl.envs.goals import GoalRules, in_this_process
from ringrl.envs.interfaces import host

from marks import extended
from vectors import VECTORS

PLACE = Box(0, 9, (1,))


class Slots(gymnasium.Env):
    """The action picks a slot. The goal gives 0, a miss -1, and slot 7 costs `price` more."""

    observation_space = Dict(achieved_goal=PLACE, desired_goal=PLACE, other=PLACE)
    action_space = Discrete(8)

    def __init__(self, price=0.0):
        self.price, self.settings = price, {"tolerance": 0.5}

    def set_tolerance(self, tolerance):
        self.settings["tolerance"] = tolerance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.t = np.float32([self.np_random.integers(8)]), 0
        return self.observe(0), {}

    def step(self, action):
        self.t += 1
        observation, info = self.observe(action), {"action": action, "has_crashed": False}
        info["is_success"] = bool(action == self.goal[0])
        reward = self.pay(observation["achieved_goal"], info) - self.price * (action == 7)
        return observation, float(reward), False, self.t == 5, info

    def pay(self, achieved, info):
        return self.compute_reward(achieved, self.goal, info)

    def observe(self, at):
        return {"achieved_goal": np.float32([at]), "desired_goal": self.goal, "other": self.goal}

    def compute_reward(self, achieved, desired, info):
        return (abs(achieved - desired)[..., 0] < self.settings["tolerance"]) - 1.0


class Dense(Slots):
    def compute_reward(self, achieved, desired, info):
        return -abs(achieved - desired)[..., 0] / self.settings["tolerance"]


class Tenfold(Slots):
    def pay(self, achieved, info):
        return 10 * super().pay(achieved, info)


class PricedByInfo(Slots):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) - info.get("action", 0) / 8


class CachedInInfo(Slots):
    def compute_reward(self, achieved, desired, info):
        return info.get("is_success", achieved[0] == desired[0]) - 1.0


class ActionPrice(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - action / 10, *rest


def shrunk(env, keys=("achieved_goal", "desired_goal")):
    def shrink(observation):
        return {k: part / 100 if k in keys else part for k, part in observation.items()}

    return wrappers.TransformObservation(env, shrink, env.observation_space)


class KnowsItsUnits(gymnasium.Wrapper):
    def compute_reward(self, achieved, desired, info):
        return self.unwrapped.compute_reward(100 * achieved, 100 * desired, info)


def times(env, scale=10):
    return wrappers.TransformReward(env, lambda reward: scale * reward + 3)


@contextlib.contextmanager
def rules_of(make):
    with contextlib.closing(in_this_process(host(make, 1, None, 0, 1), 0)) as environments:
        yield GoalRules(environments)


def all_steps(env):
    """Returns the achieved goal, desired goal and reward per goal and action, each [8, 8]."""
    steps = []
    for goal, action in np.ndindex(8, 8):
        env.reset(seed=0)
        env.unwrapped.goal = np.float32([goal])
        observation, reward, *_ = env.step(action)
        steps.append((observation["achieved_goal"], observation["desired_goal"], reward))
    return [np.float32(column).reshape(8, 8, *np.shape(column[0])) for column in zip(*steps)]  # noqa: B905


def assert_pays_as(rules, now, then=None):
    """Relabels each step of `then` with every goal, and compares it with that step of `now`."""
    achieved, given, paid = (part.reshape(64, *part.shape[2:]) for part in all_steps(then or now))
    _, goals, expected = all_steps(now)
    for shift in range(8):
        new = np.roll(goals, shift, 0).reshape(64, 1)
        rewards, _ = rules.relabel(achieved, given, new, paid, np.zeros(64, bool))
        np.testing.assert_allclose(rewards, np.roll(expected, shift, 0).ravel(), atol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        partial(Slots, price=5),
        Tenfold,
        PricedByInfo,
        CachedInInfo,
        lambda: times(Slots(price=5)),
        lambda: times(ActionPrice(Dense()), 0.1),
        lambda: wrappers.ClipReward(Slots(), -0.5, 0),
        lambda: shrunk(Slots(), ["other"]),
        lambda: KnowsItsUnits(shrunk(Slots())),
    ],
)
def test_a_relabelled_reward_equals_the_wrapped_environments(make):
    with rules_of(make) as rules:
        assert_pays_as(rules, make())


@pytest.mark.parametrize("kind", VECTORS)
def test_a_vector_has_its_members_rules_before_and_after_a_call(kind):
    def make():
        return Slots() if kind == "subprocesses" else times(Slots(price=5))

    with rules_of(lambda: VECTORS[kind]([make] * 2)) as rules:
        assert_pays_as(rules, now := make())
        rules.call("set_tolerance", 2.5)
        now.unwrapped.set_tolerance(2.5)
        assert_pays_as(rules, now, then=make())


def test_a_vector_wrappers_scale_counts_too():
    scaled = partial(wrappers.vector.TransformReward, func=lambda rewards: 10 * rewards + 3)
    with rules_of(lambda: scaled(VECTORS["NEXT_STEP"]([Slots] * 2))) as rules:
        assert_pays_as(rules, times(Slots()))


@pytest.mark.parametrize(
    ("make", "tolerances"),
    [
        (partial(Slots, price=0.25), [*np.linspace(1, 3.5, 40), *np.linspace(3.5, 0.1, 40), 1.5]),
        (Dense, [1, 4, 2]),
    ],
)
def test_steps_from_before_a_call_are_relabelled_by_the_current_rule(make, tolerances):
    now, then = make(), make()
    with rules_of(make) as rules:
        for tolerance in tolerances:
            rules.call("set_tolerance", tolerance)
        now.set_tolerance(tolerances[-1])
        for tolerance in [0.5, *tolerances[:: 1 + len(tolerances) // 9]]:
            then.set_tolerance(tolerance)
            assert_pays_as(rules, now, then)


class OnlyInfo(Slots):
    def compute_reward(self, achieved, desired, info):
        return info.get("is_success", False) - 1.0


class RareCrash(Slots):
    def compute_reward(self, achieved, desired, info):
        return -9.0 if info.get("has_crashed") else super().compute_reward(achieved, desired, info)


class ScaledByInfo(Dense):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) * info.get("action", 1)


class ScaledByState(Dense):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) * self.t


class OwnUnits(Slots):
    def observe(self, at):
        return {key: part / 100 for key, part in super().observe(at).items()}

    def pay(self, achieved, info):
        return super().pay(achieved * 100, info)


class Shaped(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        distance = abs(observation["achieved_goal"] - observation["desired_goal"])[0]
        return observation, reward - distance, *rest


class Twice(gymnasium.Wrapper):
    def step(self, action):
        first = super().step(action)[1]
        observation, reward, *rest = super().step(action)
        return observation, first + reward, *rest


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: shrunk(Slots()), "a wrapper changes (achieved|desired)_goal"),
        (lambda: VECTORS["SAME_STEP"]([lambda: shrunk(Slots())] * 2), "a wrapper changes"),
        (lambda: VECTORS["subprocesses"]([lambda: times(Slots())]), "for a step whose reward was"),
        (lambda: wrappers.ClipReward(Dense(), -3, 0), "more than a fixed scale"),
        (lambda: Shaped(Slots()), "more than a fixed scale"),
        (lambda: Twice(Slots()), "several of its steps"),
        (OnlyInfo, "whether or not a goal is reached"),
        (OwnUnits, "whether or not a goal is reached"),
        (RareCrash, "depends on info"),
        (ScaledByInfo, "depends on info"),
        (ScaledByState, "the environment's state"),
    ],
)
def test_rules_that_hindsight_would_get_wrong_are_refused(make, cause):
    with pytest.raises(RefusedError, match=f"compute_reward: .*{cause}"), rules_of(make):
        pass


class Telling(Slots):
    def compute_reward(self, achieved, desired, info):
        if np.ndim(achieved) > 1:  # Only hindsight passes a batch.
            with open("tolerances", "a") as file:  # noqa: PTH123
                print(self.settings["tolerance"], file=file)
        return super().compute_reward(achieved, desired, info)


@pytest.mark.parametrize("serial", [extended(False), True])
def test_a_callbacks_call_reaches_hindsight_on_a_vector(nothing_left, tmp_path, serial):
    def widen(event):
        if event.kind == "episode" and not calls:
            calls.append(event.run.call("set_tolerance", 1.5))

    calls = []
    ringrl.train(
        env=lambda: gymnasium.vector.SyncVectorEnv([Telling] * 2),
        set={"her": "future", "hidden": "8"},
        callback=widen,
        steps=600,
        learning_starts=20,
        batch_size=8,
        actors=1,
        serial=serial,
        accelerate=False,
    )
    assert (tmp_path / "tolerances").read_text().split()[-20:].count("1.5") >= 10
