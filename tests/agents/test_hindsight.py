"""Hindsight replay, held to what the environment would have done with the other goal."""

import uuid
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

from ringrl import DQN, SAC, RefusedError, train
from ringrl.agents.parts.hindsight import Hindsight
from ringrl.envs.goals import GoalRules
from ringrl.envs.gym import GymEnvironments
from tools.learning.tasks import parking

from rigs import SMALL_RING, VECTORS, Ring, Writer, bare, make_environments

PLACE = gymnasium.spaces.Box(0, 1e6, (1,))
LENGTH, CRASH = 11, -0.25


class Walk(gymnasium.Env):
    """Always walks on by 1. Odd episodes reach their goal in their last step, and even ones
    crash there. Every step has a price of its own, beside the goal's."""

    observation_space = gymnasium.spaces.Dict(achieved_goal=PLACE, desired_goal=PLACE)
    action_space = gymnasium.spaces.Discrete(2)
    place = early = 0

    def reset(self, *, seed=None, options=None):
        self.place = self.place // 100 * 100 + 100
        self.goal = self.place + (LENGTH - self.early if self.place % 200 else 50)
        return self.observe(), {}

    def step(self, action):
        self.place += 1
        reward = self.compute_reward(*self.observe().values(), {}) + CRASH * action
        return self.observe(), reward, self.place % 100 == LENGTH, False, {}

    def observe(self):
        return {"achieved_goal": np.float32([self.place]), "desired_goal": np.float32([self.goal])}

    def compute_reward(self, achieved, desired, info):
        return -np.linalg.norm(achieved - desired)  # gives a batch one number


class EndingWalk(Walk):
    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(-1)


class PassingWalk(Walk):
    """Odd episodes pass their goal, and so show that reaching one ends nothing."""

    early = 1


@pytest.mark.parametrize("env", [Walk, EndingWalk, PassingWalk])
@pytest.mark.parametrize(("her", "n_step"), [("future", 1), ("future", 3), ("final", 3)])
def test_a_relabelled_window_is_what_its_goal_would_have_given(env, her, n_step):
    torch.manual_seed(0)
    agent = bare(DQN, her=her, n_step=n_step, her_horizon=8, her_goals=3, epsilon=1)
    environments = GymEnvironments(env, 1, None)
    spec = environments.spec
    ring = Ring(replace(SMALL_RING, blocks=60, rows_per_block=24), spec, agent.replay_spec(spec))
    policy = agent.make_policy(spec, 0)
    Writer(ring, environments=environments, policy=policy).step(40 * LENGTH).commit()
    rules = GoalRules(GymEnvironments(env, 1, None))
    batch = Hindsight(agent, rules)(ring.everything())
    step, distances = batch.transitions(0.5), []
    for i in range(40 * LENGTH):
        place, goal = (int(part[i]) for part in step.observations.values())
        end = place // 100 * 100 + LENGTH
        is_own = goal == end + (-env.early if end % 200 > 100 else 50 - LENGTH)
        assert is_own or place < goal <= min(end, place + 8)
        distances += [] if is_own else [(goal - place, min(end - place, 8))]
        last = min(place + n_step, end, goal if env is not PassingWalk else end)
        rewards = [
            -abs(at - goal) + CRASH * int(batch.actions[i, k])
            for k, at in enumerate(range(place + 1, last + 1))
        ]
        assert step.rewards[i] == pytest.approx(sum(0.5**k * r for k, r in enumerate(rewards)))
        assert [int(part[i]) for part in step.next_observations.values()] == [last, goal]
        assert step.terminated[i] == (last == end or (env is not PassingWalk and last == goal))
    found, farthest = np.array(distances).T
    assert 0.4 < len(found) / (40 * LENGTH) < 0.8
    assert (found == farthest).all() if her == "final" else {*found} == {*range(1, 9)}


def test_what_cannot_be_relabelled_is_refused():
    with pytest.raises(RefusedError, match="achieved_goal and desired_goal"):
        bare(DQN, her="future").replay_spec(VECTORS)
    with pytest.raises(RefusedError, match="frame-stack"):
        bare(DQN, her="future").replay_spec(GymEnvironments(Walk, 1, None, 0, 2).spec)
    with pytest.raises(RefusedError, match="it has none"):
        GoalRules(make_environments("CartPole-v1"))

    class NeedsInfo(Walk):
        def compute_terminated(self, achieved, desired, info):
            return info["is_success"]

    with pytest.raises(RefusedError, match=r"compute_terminated raised KeyError.*stores no info"):
        GoalRules(GymEnvironments(NeedsInfo, 1, None))


@pytest.mark.slow
def test_parking_is_relabelled_by_its_own_rules():
    environments = make_environments("highway_env:parking-v0")
    bare(SAC, her="future").replay_spec(environments.spec)
    goals = np.zeros((2, 6)), np.array([[0.0] * 6, [1.0] + [0] * 5])
    assert GoalRules(environments).rewards(*goals).tolist() == [0, -1]


@pytest.mark.slow
def test_the_learning_target_plays_the_real_parking(monkeypatch):
    from highway_env.envs.common.observation import KinematicsGoalObservation as Observer

    def play(env):
        first, info = env.reset(seed=0)
        del info["action"]  # it is drawn with no seed
        return [(first, info), *(env.step(np.float32([1, 0.3])) for _ in range(20))]

    monkeypatch.setattr(Observer, "observe", Observer.observe)
    np.testing.assert_equal(play(gymnasium.make("parking-v0")), play(parking()))


class Closing(Walk):
    def __init__(self):
        self.mark = Path(f"open-{uuid.uuid4().hex}")
        self.mark.touch()

    def close(self):
        self.mark.unlink()


@pytest.mark.parametrize("serial", [False, True])
def test_the_environment_that_gives_the_rewards_is_closed(nothing_left, serial):
    flags = {"steps": 40, "actors": 1, "envs_per_actor": 1, "accelerate": False}
    train(env=Closing, set={"her": "future"}, serial=serial, **flags)
    assert not list(Path().glob("open-*"))


@pytest.mark.extended
def test_the_example_reaches_its_goals(ringrl):
    assert float(ringrl.example("hindsight.py").out.split()[-1]) > 0.9
