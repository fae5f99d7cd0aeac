import contextlib

import gymnasium
import numpy as np
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec as Registration

from ringrl.actors.playing import Player
from ringrl.core.errors import RefusedError
from ringrl.core.specs import ReplaySpec, RingShape
from ringrl.envs.atari import game_options
from ringrl.envs.sources import EnvSource

from rigs import Ring, Writer, make_config, make_environments


class Watching:
    """Plays at random, and keeps the stacks that it was shown."""

    network = torch.nn.Identity()

    def __init__(self, action_count):
        self.rng, self.action_count, self.stacks = np.random.default_rng(0), action_count, []

    def act(self, inputs):
        self.stacks.append(inputs.observations.numpy().copy())
        return self.rng.integers(self.action_count, size=len(inputs.streams))


def make(env, count=1, max_episode_steps=None, **settings):
    settings = {f"atari.{key}": value for key, value in settings.items()}
    return contextlib.closing(
        make_environments(env, count, set=settings, max_episode_steps=max_episode_steps)
    )


@pytest.mark.parametrize(("env", "sticky"), [("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0)])
def test_each_id_gives_ales_own_stacks_and_sticky_actions(env, sticky):
    assert game_options(gymnasium.spec(env), {})["repeat_action_probability"] == sticky
    plain = AtariVectorEnv(
        "pong", 1, num_threads=1, repeat_action_probability=sticky, use_fire_reset=False
    )
    with make(env) as environments:
        policy = Watching(6)
        player = Player(environments, policy, history=4)
        player.reset(np.ones(1, bool), [5])
        expected, _ = plain.reset(seed=np.array([5]))
        for _ in range(120):
            decision, _ = player.step(0, evaluation=False)
            np.testing.assert_array_equal(policy.stacks[-1], expected)
            expected, *_, info = plain.step(decision.actions)
    assert 480 <= info["episode_frame_number"][0] <= 480 + 31  # Frame skip is applied only once.


def test_an_episode_is_a_whole_game_with_its_unclipped_score():
    with make("ALE/SpaceInvaders-v5") as environments:
        environments.reset(np.ones(1, bool), [0])
        rng, rewards = np.random.default_rng(0), []
        while not environments.step(rng.integers(6, size=1)).any():
            rewards.append(environments.rewards[0])
        assert max(rewards) >= 10
        assert environments.episode_returns[0] == sum(rewards) + environments.rewards[0]
        assert environments.terminated[0]
        assert len(rewards) > 270  # A single life would be shorter.


@pytest.mark.parametrize("env_kwargs", [{}, {"mode": 0}], ids=["vector", "one by one"])
@pytest.mark.parametrize(("is_on", "lives"), [(True, 5), (False, 1)])
def test_each_life_can_be_an_episode_of_the_ring_while_the_game_goes_on(env_kwargs, is_on, lives):
    settings = {"atari.terminal_on_life_loss": is_on}
    made = make_environments("ALE/Breakout-v5", env_kwargs=env_kwargs, set=settings)
    with contextlib.closing(made) as environments:
        shape = RingShape(blocks=20, block_bytes=128 << 10, rows_per_block=1024)
        ring = Ring(shape, environments.spec, ReplaySpec(history=4))
        policy, games = Watching(4), 0
        writer = Writer(ring, environments=environments, policy=policy)
        while games < 2:
            writer.step()
            games += not environments.episode_steps[0]
        writer.commit()
    steps = ring.everything().transitions(1)
    assert steps.terminated.sum() == 2 * lives
    np.testing.assert_array_equal(steps.observations.numpy(), np.concatenate(policy.stacks))


def test_resetting_one_game_leaves_the_others_alone():
    with make("ALE/Pong-v5", 2) as ours, make("ALE/Pong-v5", 2) as untouched:
        for step in range(60):
            for environments in (ours, untouched):
                if step == 0:
                    environments.reset(np.ones(2, bool), [1, 2])
                environments.step(np.array([step % 6, step % 5]))
            if step == 30:
                ours.reset(np.array([True, False]))
        np.testing.assert_array_equal(ours.observations[1], untouched.observations[1])
        assert (ours.observations[0] != untouched.observations[0]).any()


def test_the_ring_rebuilds_the_stacks_that_the_policy_saw_in_under_500_bytes_each():
    with make("ALE/Pong-v5", max_episode_steps=700) as environments:
        shape = RingShape(blocks=20, block_bytes=128 << 10, rows_per_block=1024)
        ring = Ring(shape, environments.spec, ReplaySpec(history=4, lookahead=3))
        policy = Watching(6)
        Writer(ring, environments=environments, policy=policy).step(1400).commit()
    stacks = ring.everything().transitions(1).observations.numpy()
    np.testing.assert_array_equal(stacks, np.concatenate(policy.stacks))
    assert ring.ledger.bytes_used() / len(stacks) < 500


def test_colour_and_size_are_settings():
    with make("ALE/Pong-v5", grayscale="false", size="96") as environments:
        environments.reset(np.ones(1, bool), [0])
        assert environments.observations.shape == (1, 96, 96, 3)
        assert (environments.observations[..., 0] != environments.observations[..., 2]).any()


def test_an_action_out_of_range_is_an_error_and_not_a_hang():
    with make("ALE/Pong-v5") as environments, pytest.raises(ValueError, match="0 to 5"):
        environments.step(np.array([6]))


def test_keywords_that_would_be_ignored_are_refused():
    with pytest.raises(RefusedError, match="frame_skip=N"):
        make_environments("ALE/Pong-v5", env_kwargs={"frameskip": 2})
    with pytest.raises(RefusedError, match="needs an Atari id"):
        make_environments("CartPole-v1", set={"atari.size": 96})


def steps_until_the_end(environments, action, most):
    environments.reset(np.ones(1, bool), [0])
    while environments.episode_steps[0] < most and not environments.step(np.array([action]))[0]:
        pass
    return environments.episode_steps[0]


def test_a_frame_limit_of_0_is_no_limit():
    for limit, steps in {0: 30, 40: 10}.items():
        flags = {"env_kwargs": {"max_num_frames_per_episode": limit}, "set": {"atari.noop_max": 0}}
        assert steps_until_the_end(make_environments("ALE/Pong-v5", **flags), 0, 30) == steps


def test_an_own_id_keeps_its_mode_difficulty_observations_and_time_limit(monkeypatch):
    def registered(**kwargs):
        spec = Registration("Own-v0", "ale_py.env:AtariEnv", max_episode_steps=7, kwargs=kwargs)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return make_environments(spec.id)

    environments = registered(game="breakout", mode=4, difficulty=1)
    game = environments.first.unwrapped
    assert (game._game_mode, game._game_difficulty) == (4, 1)
    usual = registered(game="breakout")
    assert environments.spec.spaces() == usual.spec.spaces()
    ram = registered(game="breakout", obs_type="ram")
    assert ram.observations.shape == (1, 128)
    assert [steps_until_the_end(each, 0, 30) for each in (environments, usual, ram)] == [7] * 3


def test_a_wrapper_is_applied_after_preprocessing():
    wrapper = ["gymnasium.wrappers:RecordEpisodeStatistics"]
    environments = make_environments("ALE/Pong-v5", wrapper=wrapper)
    assert steps_until_the_end(environments, 0, 5) == environments.first.episode_lengths == 5
    assert (environments.observations.shape, environments.spec.frame_stack) == ((1, 84, 84), 4)


def test_a_policy_that_never_fires_still_ends_its_game_in_evaluation():
    config = make_config(env="ALE/Breakout-v5")
    assert steps_until_the_end(EnvSource(config, evaluation=True).make(1), 0, 1500) < 1500
    assert EnvSource(config).make(1).epsilon == 0
