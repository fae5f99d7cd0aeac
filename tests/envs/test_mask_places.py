"""A mask is stored and obeyed wherever the environment puts it."""

import contextlib
import itertools
import re

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib.common.wrappers import ActionMasker

import ringrl
from ringrl import RingrlError, RingrlWarning
from ringrl.core.action_masks import MaskReader
from ringrl.envs.interfaces import host
from ringrl.envs.random_play import play_randomly

from rigs import VECTORS as VECTORS_SPEC
from rigs import Scripted, stepped
from vectors import NEAR, VECTORS

TIME = Box(0, 9, (1,))
QUICK = {"serial": True, "accelerate": False, "learning_starts": 20, "batch_size": 8}


def mask_at(t):
    return np.arange(4) == t % 4


class Turns(gymnasium.Env):
    """Allows one action per step, and rewards any other. It reuses its mask's array."""

    observation_space, action_space = Dict(t=TIME), Discrete(4)

    def __init__(self, is_cut=True):
        self.is_cut, self.allowed = is_cut, np.zeros(4, bool)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe()

    def step(self, action):
        reward = float(not self.allowed[action])
        self.t += 1
        observation, info = self.observe()
        ends = self.t == 3 and not self.is_cut, self.t == 3 and self.is_cut
        return observation, reward, *ends, info

    def observe(self):
        self.allowed[:] = mask_at(self.t)
        return {"t": np.float32([self.t])}, {}


class ByMethod(Turns):
    def action_masks(self):
        assert self.t < 3 or self.is_cut, "a terminal state has no actions"
        return self.allowed


class ByProperty(Turns):
    action_masks = property(lambda self: self.allowed.tolist())


class InObservation(Turns):
    observation_space = Dict(t=TIME, action_mask=MultiBinary(4))

    def observe(self):
        return super().observe()[0] | {"action_mask": self.allowed.astype(np.int8)}, {}


class InInfo(Turns):
    def observe(self):
        return super().observe()[0], {"action_masks": self.allowed}


PLACES = {
    "method": ByMethod,
    "property": ByProperty,
    "observation": InObservation,
    "info": InInfo,
    "under wrappers": lambda: gymnasium.wrappers.RecordEpisodeStatistics(ByMethod()),
    "ActionMasker": lambda: gymnasium.Wrapper(ActionMasker(Turns(), lambda env: env.allowed)),
}


def check_play(make, has_final_masks=True):
    with contextlib.closing(host(make, 2, None, 0, 1)) as environments:
        times = set()
        for _ in play_randomly(environments, 12):
            assert not environments.rewards.any()
            for t, mask in zip(
                environments.observations["t"], environments.action_masks, strict=True
            ):
                times.add(t := int(t[0]))
                assert (mask == (mask_at(t) if t < 3 or has_final_masks else True)).all()
        assert times >= {1, 2, 3}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", ["single", *NEAR])
def test_every_observation_has_its_own_mask_and_a_truncated_one_too(place, kind):
    check_play(PLACES[place] if kind == "single" else lambda: NEAR[kind]([PLACES[place]] * 2))


@pytest.mark.parametrize("kind", ["single", "SAME_STEP", "async, same step", "subprocesses"])
def test_a_terminal_state_needs_no_mask(kind):
    def make():
        return ByMethod(is_cut=False)

    check_play(make if kind == "single" else lambda: VECTORS[kind]([make] * 2), False)


def test_members_in_other_processes_are_asked_and_a_lost_mask_is_named():
    check_play(lambda: VECTORS["async"]([PLACES["ActionMasker"]] * 2))
    check_play(lambda: VECTORS["subprocesses"]([InObservation] * 2))
    with pytest.raises(RingrlError, match=r"before action_masks\(\) could be asked"):
        check_play(lambda: VECTORS["subprocesses"]([ByMethod] * 2))


def test_a_vector_environments_own_method_gives_a_mask_per_member():
    class Masked(gymnasium.vector.VectorWrapper):
        def action_masks(self):
            return np.array([env.allowed for env in self.unwrapped.envs])

    check_play(lambda: Masked(NEAR["NEXT_STEP"]([Turns] * 2)))


class Pair:
    possible_agents = ("a", "b")

    def __init__(self, kind=Turns):
        self.own = {name: kind() for name in self.possible_agents}
        self.observation_space = lambda name: kind.observation_space
        self.action_space = lambda name: kind.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.own)
        return {name: env.reset()[0] for name, env in self.own.items()}, {}

    def step(self, actions):
        results = {name: self.own[name].step(action) for name, action in actions.items()}
        self.agents = [name for name in self.agents if not results[name][3]]
        return tuple({name: each[i] for name, each in results.items()} for i in range(5))


class AskedByAgent(Pair):
    def action_masks(self, agent):
        return self.own[agent].allowed


class AskedForAll(Pair):
    def action_masks(self):
        return {name: env.allowed for name, env in self.own.items()}


@pytest.mark.parametrize("make", [lambda: Pair(InObservation), AskedByAgent, AskedForAll])
def test_each_of_many_agents_has_its_mask(make):
    check_play(make)


def test_the_method_gives_the_parts_masks_concatenated():
    env = Scripted(actions=MultiDiscrete([2, 2]))
    env.action_masks = lambda: [True, False, True, True]
    assert stepped(env).action_masks[0].tolist() == [True, True, False, False]


@pytest.mark.parametrize("env", [ByMethod, InObservation])
def test_training_evaluation_and_the_loaded_policy_respect_the_mask(env, nothing_left):
    run = ringrl.train(env=env, steps=90, eval_every=45, eval_episodes=2, **QUICK)
    assert (max(run.history("episodes")["return"]), run.summary["best_eval_return"]) == (0, 0)
    assert ringrl.evaluate(run, env, episodes=2)["mean_return"] == 0
    policy, played = ringrl.load_policy(run.dir), env()
    observation, _ = played.reset()
    for t in range(3):
        mask = [played.action_masks()] if env is ByMethod else []
        assert np.isfinite(policy.values(observation, *mask)).tolist() == mask_at(t).tolist()
        assert policy(observation, *mask) == t
        observation, *_ = played.step(t)
    if env is ByMethod:
        with pytest.warns(RingrlWarning, match="trained with action masks"):
            policy(observation)


def test_a_run_that_stored_no_masks_resumes_and_plays_as_it_did(nothing_left):
    flags = {"record": True, "run_dir": "run"}
    run = ringrl.train(env=Turns, steps=60, **flags, **QUICK)
    before = ringrl.evaluate(run, Turns, episodes=2)["mean_return"]
    with pytest.warns(RingrlWarning, match="trained without"):
        assert ringrl.evaluate(run, ByMethod, episodes=2)["mean_return"] == before > 0
    run = ringrl.train(env=ByMethod, steps=120, resume=True, **flags)
    assert run.summary["env_steps"] >= 120
    log = (run.dir / "run.log").read_text()
    assert re.search(r"Resumed at step (\d+) with \1 transitions", log)
    assert "trained without" in log
    new = ringrl.train(env=ByMethod, steps=30, init_from=run.dir, **QUICK)
    assert max(new.history("episodes")["return"]) == 0


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32])
def test_masks_that_are_read_at_once_are_those_read_from_lists(dtype):
    reader = MaskReader(VECTORS_SPEC)
    masks = np.array(list(itertools.product([0, 1], repeat=3)), dtype)
    expected = [reader.read(mask.tolist()).tolist() for mask in masks]
    assert reader.read_plain(masks, 8).tolist() == expected
    assert [reader.read_plain(mask).tolist() for mask in masks] == expected
    assert reader.read_plain(masks * 2, 8) is None
