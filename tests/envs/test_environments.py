from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from ringrl.actors.evaluation import play_episodes
from ringrl.actors.playing import Player, environment_seeds, policy_seeds
from ringrl.agents.dqn import DQN
from ringrl.core.errors import RefusedError, RingrlError, RingrlWarning
from ringrl.core.specs import ArraySpec, ReplaySpec
from ringrl.envs.gym import GymEnvironments, numbers_in

from counting import Counting, RandomPolicy, length_of
from rigs import FLOATS, ONE, Ring, Scripted, Writer, make_config, make_environments, stepped


@pytest.mark.parametrize("shape", [(), (1,), (3, 5)])
@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "uint16", "int32", "uint64", "float16", "float64"]
)
def test_any_box_goes_through_the_ring_and_an_update(shape, dtype):
    reused = np.zeros(shape, dtype)  # Every step returns this array, changed in place.

    def observe(t):
        reused[...] = t % 2
        return reused

    environments = GymEnvironments(lambda: Scripted(Box(0, 1, shape, dtype), observe), 1, None)
    spec, dqn = environments.spec, DQN(n_step=1, hidden=(4,), prioritized=True)
    ring = Ring(env=spec, replay=dqn.replay_spec(spec))
    Writer(ring, environments=environments, policy=dqn.make_policy(spec, 0)).step(4).commit()
    batch = ring.everything()
    frames = batch.frames.numpy()
    assert (frames.shape, frames.dtype) == ((4, 2, *shape), dtype)
    assert frames.reshape(4, 2, -1)[..., -1].tolist() == [[0, 1], [1, 0]] * 2
    update = dqn.make_trainer(spec, torch.device("cpu"), torch.float32).update(batch)
    assert update.priorities.isfinite().all()


@pytest.mark.parametrize(
    ("space", "observation"),
    [(FLOATS, np.array([0.1, 0.1])), (FLOATS, [0.1, 0.1]), (Box(0, 1, (1,), np.float32), 0.1)],
)
def test_float64_lists_and_scalars_are_converted(space, observation):
    assert (stepped(Scripted(space, lambda _: observation)).observations == np.float32(0.1)).all()


@pytest.mark.parametrize(
    ("space", "observation", "words"),
    [
        (Box(0, 255, (2,), np.uint8), [0.25, 1.0], r"uint8.*float64.*from 0.25 to 1.0"),
        (Box(0, 255, (2,), np.uint8), [0, 256], r"uint8.*from 0 to 256"),
        (FLOATS, [1.0, 2.0, 3.0], r"float32 \[2\].*float64 \[3\]"),
        (FLOATS, [1.0, [2.0, 3.0]], r"float32 \[2\].*list"),
        (FLOATS, None, r"float32.*object"),
        (FLOATS, [0, np.nan], "observation with NaN"),
        (FLOATS, [0, 1e300], "observation with NaN or infinity"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_wrong_observation_says_what_was_declared_and_returned(space, observation, words):
    with pytest.raises(RingrlError, match=words):
        stepped(Scripted(space, lambda _: observation))


@pytest.mark.parametrize("reward", [2, np.float32(2), np.array(2), np.array([2.0])])
def test_a_reward_may_be_any_one_number(reward):
    assert stepped(Scripted(reward=reward)).rewards.tolist() == [2]


@pytest.mark.parametrize("reward", [np.nan, -np.inf, 1e39, None, np.ones(2)])
def test_any_other_reward_is_an_error(reward):
    with pytest.raises(RingrlError, match="reward"):
        stepped(Scripted(reward=reward))


def test_actions_are_moved_to_the_spaces_start():
    env = Scripted(actions=Discrete(3, start=-1))
    stepped(env, action=0).step(np.array([2]))
    assert env.taken == [-1, 1]


def test_the_step_limit_may_be_longer_than_the_ids_own():
    environments = make_environments("MountainCar-v0", max_episode_steps=300)
    environments.reset(ONE, [0])
    while not environments.step(np.array([1])).any():
        pass
    assert (environments.episode_steps[0], environments.truncated[0]) == (300, True)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ("Cartpole-v1", "nearest is 'CartPole-v1'"),
        ("counting:Countin", "nearest is 'Counting'"),
        ("no_such_package:Env", "no_such_package.*Install"),
        ("missing.py:Env", "no file"),
    ],
)
def test_an_environment_that_cannot_work_is_refused_with_a_way_out(env, words):
    with pytest.raises(RefusedError, match=words):
        make_environments(env)


def test_no_two_environments_share_a_seed():
    configs = [make_config(seed=seed, envs_per_actor=8) for seed in range(5)]
    seeds = [s for c in configs for epoch in range(200) for s in environment_seeds(c, epoch)]
    assert len(set(seeds)) == 5 * 200 * 8


def test_evaluation_is_bounded():
    player = Player(GymEnvironments(lambda: Scripted(reward=1), 2, None), RandomPolicy(0), 1)
    assert play_episodes(player, 3, max_steps=50, seeds=None, env_steps=0) == [50, 50, 50]


def test_evaluation_does_not_favour_short_episodes():
    class Unit(Counting):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, 1, *rest

    player = Player(GymEnvironments(Unit, 3, None), RandomPolicy(0), 1)
    returns = play_episodes(player, 6, max_steps=99, seeds=[0, 1, 2], env_steps=0)
    assert sorted(returns) == sorted(length_of(i, e) for i in (1, 2, 3) for e in (0, 1))


class OldCounter:
    """The old gym's API: no seed in reset, no info from it, and one flag from step."""

    observation_space, action_space = Discrete(9), Discrete(2)

    def seed(self, seed):
        self.seeded = seed

    def reset(self):
        self.t = 0
        return self.t

    def step(self, action):
        self.t += 1
        return self.t, 1, self.t == 2, {"TimeLimit.truncated": bool(action)}


@pytest.mark.parametrize("cut", [0, 1])
def test_the_old_gym_api_is_seeded_and_tells_truncation_from_termination(cut):
    env = OldCounter()
    environments = GymEnvironments(lambda: env, 1, None)
    environments.reset(ONE, [5])
    assert [environments.step(np.array([cut]))[0] for _ in range(2)] == [False, True]
    assert (env.seeded, environments.truncated[0], environments.terminated[0]) == (5, cut, not cut)


def test_a_tensor_is_an_observation_too():
    env = Scripted(observe=lambda t: torch.ones(2, requires_grad=True) * t)
    assert stepped(env).observations.tolist() == [[1, 1]]


def test_a_misspelt_argument_is_refused():
    with pytest.raises(RefusedError, match="nearest is 'is_slippery'"):
        make_environments("FrozenLake-v1", env_kwargs={"slippery": False})


def test_only_finite_numbers_of_an_info_are_logged():
    info = {"won": np.True_, "laps": np.array([3]), "name": "x", "nan": np.nan, "path": np.ones(2)}
    assert numbers_in(info) == {"won": 1, "laps": 3}


def test_taxis_masks_are_honoured_in_exploration():
    environments = make_environments(next(k for k in gymnasium.registry if k.startswith("Taxi")))
    player = Player(environments, DQN().make_policy(environments.spec, 0), 1)
    player.reset(ONE, [0])
    for env_steps in range(0, 15_000, 100):
        allowed = environments.action_masks[0].copy()
        decision, _ = player.step(env_steps, evaluation=False)
        assert allowed[decision.actions[0]]
        assert not allowed.all()


@pytest.mark.parametrize(
    ("encoder", "words"),
    [
        ("torch.nn:Identity", r"gave \[2\]"),
        ("torch.nn:Conv2d", "is given only"),
        ("Net", "should be"),
    ],
)
def test_an_encoder_that_cannot_work_is_refused(encoder, words):
    with pytest.raises(RefusedError, match=words):
        DQN(encoder=encoder).make_policy(GymEnvironments(OldCounter, 1, None).spec, 0)


def test_the_policy_shares_no_seed_with_an_environment():
    config = make_config(envs_per_actor=8)
    epochs = range(1, 50)
    seeds = [s for e in epochs for s in (*environment_seeds(config, e), *policy_seeds(config, e))]
    assert len(set(seeds)) == 49 * 10


def test_the_raw_return_is_reported_first_of_an_infos_numbers():
    many = {f"key {i}": i for i in range(20_000)}
    with pytest.warns(RingrlWarning, match="'key 13' and those after it are left out"):
        found = numbers_in({"arm": {"x": 1}} | many | {"episode": {"r": 10, "l": 3, "t": 0.5}})
    assert (list(found)[:3], len(found)) == (["episode.r", "episode.l", "arm.x"], 16)


def test_an_info_that_environments_share_is_read_before_it_changes():
    shared, indices = {}, iter(range(3))

    class Sharing(Scripted):
        def step(self, action):
            shared["index"] = self.reward
            return [0, 0], 0, self.reward == 0, False, shared

    environments = GymEnvironments(lambda: Sharing(reward=next(indices)), 3, 1)
    environments.reset(np.ones(3, bool))
    assert environments.step(np.zeros(3, int)).all()
    assert environments.infos == [{"index": 0}, {"index": 1}, {"index": 2}]


def ring_of(act, extras, history=1, env=None):
    env = env or Scripted(Box(0, 3, (1,), np.int64), lambda t: [t % 4])
    environments = GymEnvironments(lambda: env, 1, None)
    ring = Ring(env=environments.spec, replay=ReplaySpec(history=history, extras=extras))
    policy = SimpleNamespace(network=torch.nn.Identity(), act=act)
    Writer(ring, environments=environments, policy=policy).step(6).commit()
    return ring.everything()


def test_actions_and_extra_columns_that_are_views_are_stored_as_they_were_given():
    batch = ring_of(
        lambda inputs: (inputs.observations[:, 0], {"seen": inputs.observations}),
        {"seen": ArraySpec((1,), "int64")},
    )
    assert batch.actions[:, 0].tolist() == [0, 1, 2, 3, 0, 1]
    assert batch.extras["seen"][:, 0, 0].tolist() == [0, 1, 2, 3, 0, 1]


def test_an_environment_or_a_policy_that_changes_its_input_changes_nothing_else():
    class Scaling(Scripted):
        def step(self, action):
            action *= 0
            return super().step(action)

    seen = []

    def act(inputs):
        seen.append(inputs.observations[0, :, 0].tolist())
        inputs.observations.zero_()
        return torch.full((1, 1), 0.5)

    batch = ring_of(act, {}, 2, Scaling(actions=Box(-1, 1, (1,))))
    assert (batch.actions == 0.5).all()
    assert seen == batch.frames[:, :2, 0].tolist() == [[0, 0], *([t, t + 1] for t in range(5))]


@pytest.mark.parametrize(
    ("extras", "words"),
    [
        ({}, r"columns \[\], but the run stores \['x'\]"),
        ({"x": np.zeros((1, 2), int), "reward": np.ones(1)}, r"\['reward', 'x'\]"),
        ({"x": np.zeros((1, 1), int)}, r"int64 \[1, 1\], which does not fit its uint8 \[1, 2\]"),
        ({"x": np.full((1, 2), 0.5)}, "float64.*does not fit"),
        ({"x": np.full((1, 2), 256)}, "int64.*does not fit"),
    ],
)
def test_an_extra_column_is_never_broadcast_cut_or_left_stale(extras, words):
    with pytest.raises(RingrlError, match=words):
        ring_of(lambda _: (np.zeros(1, int), extras), {"x": ArraySpec((2,), "uint8")})
