"""Running statistics are refused only if they affect the observations or the rewards."""

import contextlib
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from stable_baselines3.common.vec_env import VecNormalize

import ringrl
from ringrl import RefusedError, RingrlWarning
from ringrl.envs.interfaces import host
from ringrl.envs.random_play import play_randomly
from ringrl.envs.running_statistics import StatisticsCheck

from vectors import VECTORS

CARTPOLE = partial(gymnasium.make, "CartPole-v1")


class Centered(gymnasium.ObservationWrapper):
    def __init__(self, env, rate=0.1):
        super().__init__(env)
        self.obs_mean, self.rate = np.ones(4), rate

    def observation(self, observation):
        self.obs_mean += self.rate * (observation - self.obs_mean)
        return observation - self.obs_mean


class CenteredInEachEpisode(Centered):
    def reset(self, **options):
        self.obs_mean[:] = 0
        return super().reset(**options)


class Logging(Centered):
    def observation(self, observation):
        super().observation(observation)
        return observation


class RangeNormalizer(gymnasium.ObservationWrapper):
    top = 0.0

    def observation(self, observation):
        self.top = max(self.top, observation.max())
        return observation / (1 + self.top)


class Mine(wrappers.NormalizeReward):
    pass


def frozen(env):
    env.update_running_mean = False
    return env


def vector(kind, wrap=lambda env: env):
    return VECTORS[kind]([lambda: wrap(CARTPOLE())] * 2)


def check(make):
    make_hosted = partial(host, make, 1, None, 0, 1)
    with contextlib.closing(make_hosted()) as environments:
        statistics = StatisticsCheck(environments.take_statistics_watch())
        for _ in play_randomly(environments, 40):
            pass
        statistics.play_used(environments)
    statistics.play_new(make_hosted)
    return environments


@pytest.mark.parametrize(
    ("make", "name", "setting"),
    [
        (lambda: wrappers.NormalizeObservation(CARTPOLE()), "NormalizeObservation", "observations"),
        (lambda: gymnasium.Wrapper(Mine(CARTPOLE())), "Mine", "rewards"),
        (lambda: Centered(CARTPOLE()), "Centered", "observations"),
        (lambda: RangeNormalizer(CARTPOLE()), "RangeNormalizer", "observations"),
        (lambda: wrappers.vector.NormalizeReward(vector("NEXT_STEP")), "NormalizeR", "rewards"),
        (lambda: wrappers.vector.NormalizeObservation(vector("NEXT_STEP")), "NormalizeO", "obs"),
        (lambda: VecNormalize(vector("Stable-Baselines3")), "VecNormalize", "observations"),
        (lambda: vector("SAME_STEP", Centered), "Centered", "observations"),
        (lambda: vector("async", wrappers.NormalizeObservation), "NormalizeO", "observations"),
        (lambda: vector("subprocesses", wrappers.NormalizeReward), "NormalizeR", "rewards"),
    ],
)
def test_running_statistics_are_refused_by_name(make, name, setting):
    with pytest.raises(RefusedError, match=f"^{name}.* running statistics.*normalize_{setting}"):
        check(make)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Centered(CARTPOLE(), rate=0),
        lambda: CenteredInEachEpisode(CARTPOLE()),
        lambda: Logging(CARTPOLE()),
        lambda: frozen(wrappers.NormalizeObservation(CARTPOLE())),
        lambda: frozen(wrappers.NormalizeReward(CARTPOLE())),
        lambda: wrappers.RecordEpisodeStatistics(CARTPOLE()),
        lambda: VecNormalize(vector("Stable-Baselines3"), training=False),
        lambda: vector("async", lambda env: frozen(wrappers.NormalizeObservation(env))),
        lambda: vector("subprocesses"),
    ],
)
def test_frozen_logged_or_per_episode_statistics_are_accepted(make):
    assert check(make).observations.any()


def test_a_new_run_is_refused_but_a_stored_one_resumes_and_is_evaluated(nothing_left):
    flags = {"env": "CartPole-v1", "serial": True, "accelerate": False, "run_dir": "run"}
    normalize = "gymnasium.wrappers:NormalizeObservation"
    with pytest.raises(RefusedError, match="NormalizeObservation keeps running statistics"):
        ringrl.train(steps=30, wrapper=normalize, **flags)
    ringrl.train(steps=30, **flags)
    run = ringrl.train(steps=60, wrapper=normalize, resume=True, **flags)
    assert run.summary["env_steps"] >= 60
    with pytest.warns(RingrlWarning, match="NormalizeObservation keeps running statistics"):
        ringrl.evaluate(run, episodes=1)
