"""Compares the stored rows of vector environments with their real steps, in each autoreset mode."""

from dataclasses import replace

import numpy as np
import pytest

import ringrl as package
from ringrl import RefusedError
from ringrl.actors.evaluation import play_episodes
from ringrl.actors.playing import Player
from ringrl.core.specs import ReplaySpec
from ringrl.envs.interfaces import host

from counting import Counting, RandomPolicy, check_batch, count_gaps, length_of, starts_in
from rigs import COUNTING, SMALL_RING, Ring, Writer
from vectors import NEAR

each_kind = pytest.mark.parametrize("kind", NEAR)


class Masked(Counting):
    def reset(self, **options):
        return super().reset(**options)[0], self.info()

    def step(self, action):
        return *super().step(action)[:4], self.info()

    def info(self):
        return {"action_mask": np.arange(4) != self.t % 4, "t": self.t}


def hosted(kind, env=Counting, limit=None):
    return host(lambda: NEAR[kind]([env] * 3), 1, limit, 0, 1)


@each_kind
def test_no_transition_joins_two_episodes_and_final_observations_are_true(kind):
    ring = Ring(replace(SMALL_RING, blocks=100), replace(COUNTING, has_action_masks=True))
    writer = Writer(ring, environments=hosted(kind, Masked)).step(150)
    writer.commit()
    ring.ledger.cut(1)
    check_batch(batch := ring.everything(), cuts=True)
    starts = starts_in(batch)
    taken = [
        sum(length_of(e.identity, n) for n in range(e.episode)) + e.t
        for e in writer.environments.first.envs
    ]
    assert (count_gaps(starts), len(set(starts))) == (0, sum(taken))
    happened = np.arange(5) <= batch.steps.numpy()[:, None]
    forbidden = batch.action_masks.numpy().argmin(2)
    assert (forbidden == batch.frames[:, 2:, 2].numpy() % 4)[happened].all()


@each_kind
@pytest.mark.parametrize("max_steps", [99, 9])
def test_evaluation_divides_episodes_evenly_and_truncates_long_ones(kind, max_steps):
    played, player = [], Player(hosted(kind, Masked), RandomPolicy(0), 1)
    play_episodes(player, 8, max_steps, [4, 5, 6], 0, on_episode=played.append)
    shares = {5: 3, 6: 3, 7: 2}
    lengths = [length_of(i, n) for i, share in shares.items() for n in range(share)]
    if max_steps == 99:
        assert sorted(episode.length for episode in played) == sorted(lengths)
    assert (len(played), any(episode.was_cut for episode in played)) == (8, max_steps == 9)
    for episode in played:
        assert episode.was_cut or episode.info == {"t": episode.length}
        least = episode.length * (episode.length + 1) / 2
        assert least <= episode.episode_return <= least + 0.75 * episode.length


@each_kind
def test_a_call_reaches_each_environment(kind):
    class Levelled(Counting):
        def set_level(self, level):
            self.level = level

    environments = hosted(kind, Levelled)
    environments.call("set_level", 3)
    assert [env.level for env in environments.first.envs] == [3, 3, 3]


def test_a_setup_that_would_fail_silently_is_an_error():
    with pytest.raises(RefusedError, match="its own max_episode_steps"):
        hosted("NEXT_STEP", limit=5)
    vector = NEAR["NEXT_STEP"]([Counting])
    vector.metadata = vector.autoreset_mode = {}
    with pytest.raises(RefusedError, match="autoreset_mode"):
        host(lambda: vector, 1, None, 0, 1)


def test_the_example_trains_at_its_environments_width(ringrl):
    assert "environments each 64" in ringrl.example("vector_env.py").out
    episodes = package.open_run(ringrl.folder / "runs/vector").history("episodes")
    assert (np.array(episodes["return"]) == episodes["length"]).all()
    flags = """--env gymnasium:make_vec --env-kwargs '{"id": "CartPole-v1"}' --envs-per-actor 4"""
    assert "that has 1. Leave the flag out" in ringrl(f"train {flags}").exits(2).error


@pytest.mark.slow
def test_envpool_stores_what_cartpole_does():
    import envpool

    environments = host(lambda: envpool.make_gymnasium("CartPole-v1", num_envs=4), 1, None, 0, 1)
    ring = Ring(replace(SMALL_RING, blocks=100), environments.spec, ReplaySpec())
    policy = package.DQN().make_policy(environments.spec, 0)
    Writer(ring, environments=environments, policy=policy).step(200).commit()
    step = ring.everything().transitions(1)
    moved = step.observations[:, 0] + 0.02 * step.observations[:, 1]
    np.testing.assert_allclose(step.next_observations[:, 0], moved, atol=1e-6)
    assert (step.terminated == (step.next_observations[:, 2].abs() > 0.20944)).all()
    assert step.terminated.sum() > 10
    with pytest.raises(RefusedError, match="asynchronous"):
        host(lambda: envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2), 1, None, 0, 1)
