"""Tensor simulators, and the conventions of Isaac Lab, ManiSkill and PufferLib."""

import contextlib
from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

from ringrl import RefusedError, RingrlError
from ringrl.actors.evaluation import play_episodes
from ringrl.actors.playing import Player
from ringrl.envs.goals import GoalRules
from ringrl.envs.interfaces import host
from ringrl.envs.random_play import outcomes_of_play
from ringrl.envs.tensors import device_of, on_device

from counting import (
    Counting,
    CountingAgents,
    RandomPolicy,
    check_batch,
    count_gaps,
    length_of,
    starts_in,
)
from rigs import SMALL_RING, Ring, Writer
from runs import SUPPORT, strict_loads
from simulators import Isaac, ManiSkill, ManiSkillVector, Puffer, Reacher, made

WITH_FINALS = {
    "Isaac Lab 3": partial(made, Isaac, compute_final_obs=True),
    "ManiSkill": partial(made, ManiSkill),
    "ManiSkillVectorEnv": ManiSkillVector,
}
WITHOUT_FINALS = {"Isaac Lab 2": partial(made, Isaac), "PufferLib": Puffer}


def stored_steps(make):
    ring = Ring(replace(SMALL_RING, blocks=100))
    Writer(ring, environments=host(make, 1, None, 0, 1)).step(150).commit()
    ring.ledger.cut(1)
    return ring.everything()


@pytest.mark.parametrize("name", WITH_FINALS)
def test_every_stored_step_is_true(name):
    check_batch(batch := stored_steps(WITH_FINALS[name]), cuts=True)
    starts = starts_in(batch)
    assert count_gaps(starts) == 0
    assert 3 * 149 <= len(set(starts)) == len(starts)  # A stream's newest step may be held back.


@pytest.mark.parametrize("name", WITHOUT_FINALS)
def test_a_step_whose_final_observation_is_lost_is_not_stored(name):
    batch, whole = stored_steps(WITHOUT_FINALS[name]), stored_steps(WITH_FINALS["Isaac Lab 3"])
    lost = {(i, e, s) for i, e, s in starts_in(whole) if e % 2 and s + 1 == length_of(i, e)}
    assert len(lost) > 10
    assert sorted(starts_in(batch)) == sorted(set(starts_in(whole)) - lost)
    # After a termination, the final observation is a placeholder that no target reads.
    is_read = ~batch.terminated
    kept = {name: value[is_read] for name, value in vars(batch).items() if torch.is_tensor(value)}
    check_batch(replace(batch, **kept, extras={"seen": batch.extras["seen"][is_read]}), cuts=True)


def test_a_task_that_pays_only_in_its_lost_steps_is_refused():
    class PaysAtTheLimit(Puffer):
        def advance(self, actions):
            _, terminated, truncated = super().advance(actions)
            return truncated.astype(float), terminated, truncated

    with pytest.raises(RingrlError, match="pays most of its rewards at the time limit"):
        outcomes_of_play(host(PaysAtTheLimit, 1, None, 0, 1), 300)


@pytest.mark.parametrize("name", WITH_FINALS | WITHOUT_FINALS)
@pytest.mark.parametrize("max_steps", [99, 9])
def test_evaluation_plays_whole_episodes(name, max_steps):
    environments, played = host((WITH_FINALS | WITHOUT_FINALS)[name], 1, None, 0, 1), []
    player = Player(environments, RandomPolicy(0), 1)
    play_episodes(player, 3, max_steps, [4], 0, on_episode=played.append)
    lengths = sorted(min(length_of(identity, 0), max_steps) for identity in (5, 6, 7))
    assert sorted(episode.length for episode in played) == lengths
    for episode in (each for each in played if not each.was_cut):
        assert episode.info == ({"t": episode.length} if "ManiSkill" in name else {})


def test_a_single_environment_and_many_agents_get_tensors_if_they_give_them():
    class Single(Counting):
        def reset(self, **options):
            return torch.from_numpy(super().reset(**options)[0]), {}

        def step(self, action):
            observation, *rest = super().step(action.item())
            return torch.from_numpy(observation), *rest

    class Agents(CountingAgents):
        def __init__(self):
            super().__init__()
            self.own = {name: Single() for name in self.own}

    for makers in [(Single, Counting), (Agents, CountingAgents)]:
        outcomes = [outcomes_of_play(host(make, 2, None, 0, 1), 30) for make in makers]
        assert outcomes[0] == outcomes[1]


def test_actions_go_to_the_device_of_the_observations():
    device = device_of({"count": 3, "parts": (np.zeros(1), torch.zeros(1, device="meta"))})
    actions = on_device({"move": np.zeros(2, np.float32), "grip": 1}, device)
    assert [(each.device.type, each.dtype) for each in actions.values()] == [
        ("meta", torch.float32),
        ("meta", torch.int64),
    ]


def test_isaacs_unbounded_actions_take_a_wrappers_bounds_or_else_one():
    def bounds(make):
        action = host(make, 1, None, 0, 1).spec.action
        return *action.low, *action.high

    def bounded():
        env = made(Reacher)
        env.action_space = gymnasium.spaces.Box(-2, 3, (8, 1))
        return env

    assert (bounds(partial(made, Reacher)), bounds(bounded)) == ((-1, 1), (-2, 3))


def test_what_pufferlib_does_not_step_together_is_refused():
    with pytest.raises(RefusedError, match="asynchronous"):
        host(type("Pool", (Puffer,), {"agents_per_batch": 1}), 1, None, 0, 1)
    masked = host(type("Masked", (Puffer,), {"masks": np.arange(3) > 0}), 1, None, 0, 1)
    with pytest.raises(RingrlError, match="masks out"):
        outcomes_of_play(masked, 1)


def test_hindsight_is_refused_where_a_final_goal_may_be_lost():
    make = type("Goals", (Puffer,), {"compute_reward": lambda *_: 0})
    with pytest.raises(RefusedError, match="may drop"):
        GoalRules(host(make, 1, None, 0, 1))


@pytest.mark.extended
def test_sac_learns_in_a_simulator_with_isaacs_conventions(ringrl):
    ringrl(f"train --env {SUPPORT}/simulators.py:reacher --steps 4000").exits()
    result = strict_loads(ringrl("eval run --episodes 40 --json").exits().out)
    assert result["mean_return"] > -0.1  # Random actions get -0.67.


@pytest.mark.slow
@pytest.mark.parametrize("is_vector", [False, True])
def test_the_real_maniskill_ends_its_episodes_at_their_limit(is_vector):
    pytest.importorskip("mani_skill")
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    def make():
        env = gymnasium.make("Empty-v1", max_episode_steps=7, render_backend="none")
        return ManiSkillVectorEnv(env) if is_vector else env

    with contextlib.closing(host(make, 1, None, 0, 1)) as environments:
        environments.reset_all([0])
        ends = []
        for _ in range(14):
            ends.append(environments.step(np.ones((1, 8), np.float32)).item())
            final = environments.observations.copy()
            environments.reset(np.array(ends[-1:]))
            assert (final != environments.observations).any() == ends[-1]
    assert np.flatnonzero(ends).tolist() == [6, 13]


@pytest.mark.slow
@pytest.mark.parametrize("backend", [None, "Serial", "Multiprocessing"])
def test_the_real_pufferlib_stores_true_steps_of_a_gymnasium_environment(backend):
    vector = pytest.importorskip("pufferlib.vector")
    from pufferlib.emulation import GymnasiumPufferEnv

    def make():
        member = partial(GymnasiumPufferEnv, env_creator=Counting)
        if backend is None:
            return member()
        return vector.make(member, backend=getattr(vector, backend), num_envs=2, overwork=True)

    ring = Ring(replace(SMALL_RING, blocks=100))
    with contextlib.closing(host(make, 1, None, 0, 1)) as environments:
        Writer(ring, environments=environments).step(150).commit()
    ring.ledger.cut(1)
    check_batch(ring.everything(), cuts=True)
