"""`ringrl.sb3.ReplayBuffer`, compared with Stable-Baselines3's own buffers."""

import pickle
import runpy
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Dict
from gymnasium.wrappers import TransformObservation
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.buffers import ReplayBuffer as PlainBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from ringrl.bench.parts.sb3_buffer import FULL_CAPACITY, filled, record
from ringrl.core.errors import RefusedError
from ringrl.core.system.machine import read_numbers
from ringrl.sb3 import ReplayBuffer

from runs import TESTS

SMALL = {"buffer_size": 60, "learning_starts": 70, "batch_size": 8, "train_freq": 8, "seed": 1}


def as_dict(env):
    space = Dict(state=env.observation_space, doubled=env.observation_space)
    return TransformObservation(env, lambda state: {"state": state, "doubled": 2 * state}, space)


def as_image(env):
    def draw(state):
        image = np.full((36, 36, 3), 80, np.uint8)
        image[int(state[2] * 70) % 36, int(state[3] * 9) % 36] = 255, 0, 9
        return image

    return TransformObservation(env, draw, gymnasium.spaces.Box(0, 255, (36, 36, 3), np.uint8))


def vector(env_id, wrapper=None, stack=1, normalize=False):
    envs = make_vec_env(env_id, 2, 0, env_kwargs={"max_episode_steps": 14}, wrapper_class=wrapper)
    envs = VecFrameStack(envs, stack) if stack > 1 else envs
    return VecNormalize(envs) if normalize else envs


def assert_same_samples(ours, theirs, env=None):
    samples = []
    for buffer in (ours, theirs):
        np.random.seed(0)
        samples.append(buffer.sample(500, env))
    assert type(samples[0]) is type(samples[1])
    torch.testing.assert_close(*samples, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("algorithm", "policy", "env", "n_steps"),
    [
        (DQN, "CnnPolicy", ("CartPole-v1", as_image, 4), 1),
        (DQN, "MlpPolicy", ("FrozenLake-v1",), 3),
        (QRDQN, "MultiInputPolicy", ("CartPole-v1", as_dict, 2, True), 1),
        (SAC, "MlpPolicy", ("Pendulum-v1", None, 3, True), 3),
        (TD3, "MlpPolicy", ("Pendulum-v1",), 1),
    ],
)
def test_a_seed_trains_to_the_same_weights_through_wraps_and_a_reload(
    algorithm, policy, env, n_steps, tmp_path
):
    ours = {"replay_buffer_class": ReplayBuffer}
    ours["replay_buffer_kwargs"] = {"n_steps": n_steps, "gamma": 0.9}
    models = []
    for options in (ours, {"n_steps": n_steps}):
        options |= SMALL | {"gamma": 0.9, "policy_kwargs": {"net_arch": [8]}}
        model = algorithm(policy, vector(*env), **options).learn(150)
        model.save_replay_buffer(tmp_path / "replay")
        model.replay_buffer = None
        model.load_replay_buffer(tmp_path / "replay")
        models.append(model.learn(50))
    assert isinstance(models[0].replay_buffer, ReplayBuffer)
    torch.testing.assert_close(*(model.policy.state_dict() for model in models), rtol=0, atol=0)
    assert_same_samples(*(model.replay_buffer for model in models), model.get_vec_normalize_env())


def test_a_dict_takes_n_steps_and_its_arrays_read_as_sb3s_do(tmp_path):
    options = {"replay_buffer_class": ReplayBuffer, "optimize_memory_usage": True}
    options |= {
        "replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.99},
        "seed": 0,
        "buffer_size": 200,
    }
    model = DQN("MultiInputPolicy", vector("CartPole-v1", as_dict), **options).learn(80)
    plain = DQN("MlpPolicy", vector("CartPole-v1"), 1e-4, 200, n_steps=3, seed=0).learn(80)
    ours, theirs = model.replay_buffer, plain.replay_buffer
    np.testing.assert_array_equal(ours.observations["state"], theirs.observations)
    np.testing.assert_array_equal(ours.next_observations["state"][3], theirs.next_observations[3])
    samples = []
    for buffer in (ours, theirs):
        np.random.seed(0)
        samples.append(buffer.sample(99))
    assert torch.equal(samples[0].next_observations["state"], samples[1].next_observations)
    assert torch.equal(samples[0].discounts, samples[1].discounts)

    model.save(tmp_path / "model")
    assert isinstance(DQN.load(tmp_path / "model").replay_buffer, ReplayBuffer)
    ours.reset()
    assert (ours.size(), np.asarray(ours.observations["state"]).any()) == (0, False)


def add_steps(buffer, values):
    for value in values:
        observation = np.full((1, 2), value, np.float32)
        buffer.add(observation, observation + 1, np.zeros(1), np.array([value]), np.zeros(1), [{}])


SPACES = 20, gymnasium.spaces.Box(0, 999, (2,)), gymnasium.spaces.Discrete(2), "cpu"


@pytest.mark.parametrize("added", [0, 3, 30])
@pytest.mark.parametrize(("pos", "full"), [(0, False), (4, False), (4, True), (15, True)])
def test_setting_pos_and_full_does_what_it_does_to_sb3s_own(pos, full, added):
    buffers = ReplayBuffer(*SPACES), PlainBuffer(*SPACES)
    for buffer in buffers:
        add_steps(buffer, range(29))
        buffer.pos, buffer.full = pos, full
        add_steps(buffer, range(100, 100 + added))
    assert len({(buffer.pos, buffer.full) for buffer in buffers}) == 1
    if buffers[0].size():
        assert_same_samples(*buffers)


@pytest.mark.parametrize(
    ("name", "value"),
    [("pos", 9), ("full", True), ("buffer_size", 9), ("observations", np.zeros((20, 1, 2)))],
)
def test_a_change_that_the_compressed_observations_cannot_follow_is_refused(name, value):
    add_steps(buffer := ReplayBuffer(*SPACES), range(5))
    with pytest.raises(ValueError, match="read-only"):
        buffer.next_observations[2][:] = 0
    setattr(buffer, name, value)
    with pytest.raises(RefusedError, match=name):
        buffer.sample(1)
    with pytest.raises(RefusedError, match=name):
        add_steps(buffer, [1])


class Subclass(ReplayBuffer):
    pass


@pytest.mark.parametrize(
    ("wrapper", "n_steps", "stand_in"),
    [(None, 1, "ReplayBuffer"), (None, 3, "NStepReplayBuffer"), (as_dict, 1, "DictReplayBuffer")],
)
def test_a_saved_model_loads_and_learns_where_ringrl_is_missing(
    wrapper, n_steps, stand_in, tmp_path, monkeypatch
):
    options = {"replay_buffer_class": ReplayBuffer, "optimize_memory_usage": True, **SMALL}
    options["replay_buffer_kwargs"] = {"n_steps": n_steps, "gamma": 0.9}
    env, path = vector("CartPole-v1", wrapper), tmp_path / "model"
    DQN("MultiInputPolicy" if wrapper else "MlpPolicy", env, **options).save(path)
    assert type(DQN.load(path).replay_buffer) is ReplayBuffer
    assert pickle.loads(pickle.dumps(Subclass)) is Subclass
    for name in [name for name in sys.modules if name.partition(".")[0] == "ringrl"]:
        monkeypatch.setitem(sys.modules, name, None)  # which makes importing it fail
    model = DQN.load(path, env).learn(90)
    assert type(model.replay_buffer).__name__ == stand_in
    assert getattr(model.replay_buffer, "n_steps", 1) == n_steps
    model.save(path)
    assert type(DQN.load(path).replay_buffer).__module__.startswith("stable_baselines3")


def test_the_example_keeps_pong_small(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["sb3_buffer.py", "600"])
    buffer = runpy.run_path(TESTS.parent / "examples/sb3_buffer.py")["model"].replay_buffer
    assert (buffer.buffer_size, buffer.size()) == (1_000_000, 600)
    assert buffer.sample(4).observations.shape == (4, 4, 84, 84)
    assert buffer.nbytes < 40e6
    assert "600 transitions" in capsys.readouterr().out


@pytest.mark.slow
def test_a_million_transitions_of_pong_take_under_600_megabytes():
    spaces, steps = record("PongNoFrameskip-v4")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = read_numbers("/proc/self/status")["VmRSS"]
    buffer = filled(ReplayBuffer, spaces, steps, FULL_CAPACITY)
    peak = read_numbers("/proc/self/status")["VmHWM"] - before
    print(f"nbytes {buffer.nbytes:,}; the process's peak grew by {peak:,}")
    assert buffer.full
    assert buffer.nbytes / 2 < peak < 0.6e9
    for position in range(0, FULL_CAPACITY, 997):
        assert (buffer.observations[position] == steps[position % len(steps)][0]).all()
        assert (buffer.next_observations[position] == steps[position % len(steps)][1]).all()
