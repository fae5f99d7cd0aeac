"""Tests of evaluating, querying, exporting and filming a trained policy."""

import ctypes.util
import json
import os
from dataclasses import dataclass
from unittest import mock

import av
import gymnasium
import numpy as np
import pandas
import pytest
import torch

import ringrl as api
from ringrl.api.arguments import Arguments
from ringrl.cli import eval_command
from ringrl.cli.arguments import parse_arguments
from ringrl.core.errors import RingrlWarning
from ringrl.core.user_code import pickled_arguments

from rigs import Scripted
from runs import TESTS

STORED = TESTS / "stored/v1"
CARTPOLE = STORED / "dqn-vectors"


def run_eval(*flags, video=None):
    return eval_command.run_eval(parse_arguments(["eval", str(CARTPOLE), *flags]), video)


class Prize(Scripted):
    def __init__(self, data, fee=0):
        super().__init__(reward=float(data["close"].sum()) - fee)


def test_validation_picks_the_best_policy_and_is_what_evaluation_plays(nothing_left):
    train, held_out = (pandas.DataFrame({"close": [price]}) for price in (2, 10))
    run = api.train(
        env=Prize,
        env_kwargs={"data": train, "fee": np.float64(0.5)},
        eval_env_kwargs={"data": held_out},
        wrapper=lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward),
        algo=api.DQN(lr=np.float32(0.5), hidden=(np.int64(4),)),
        max_episode_steps=np.int64(3),
        frame_stack=3,
        steps=60,
        eval_every=30,
        eval_episodes=2,
        learning_starts=20,
        batch_size=8,
        serial=True,
        accelerate=False,
        run_dir="run",
    )
    assert (run.summary["mean_return"], run.summary["best_eval_return"]) == (9, 57)
    with pytest.raises(api.RefusedError, match=r"env_kwargs \(DataFrame\).*ringrl.evaluate"):
        api.evaluate(run)
    policy = api.load_policy(run.dir)
    result = api.evaluate(policy, Prize, 2, env_kwargs={"data": held_out}, wrapper=[])
    assert (result["returns"], result["lengths"], result["policy"]) == ([28.5] * 2, [3, 3], "best")

    # Asking for values, before or after acting, leaves the frame stack as it is.
    frames = np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32)
    stacks = np.concatenate([np.zeros((2, 2), np.float32), frames])
    for t, frame in enumerate(frames):
        expected = policy.network(torch.from_numpy(stacks[None, t : t + 3]))[0].detach()
        np.testing.assert_allclose(policy.values(frame), expected, 1e-5)
        assert policy(frame) == expected.argmax()
        np.testing.assert_allclose(policy.values(frame), expected, 1e-5)
    assert np.isinf(policy.values(frames[0], [1, 0, 0, 1])).tolist() == [0, 1, 1, 0]


def test_other_spaces_for_validation_are_refused_before_anything_is_written(ringrl):
    run = ringrl("train --eval-env MountainCar-v0 --serial").exits(2)
    assert "The validation environment has observations float32 [2]" in run.error
    assert not run.run_dir.exists()


def test_a_first_observation_outside_its_space_is_bad_input(ringrl):
    run = ringrl("""train --serial --env rigs:Scripted --env-kwargs '{"reward": null}'""").exits(2)
    assert "the reward None" in run.error


def test_an_algorithms_instance_is_stored_as_its_name_and_the_chosen_settings():
    @dataclass(frozen=True, kw_only=True)
    class Mine(api.SAC):
        weight: float = 1.0

    flags = Arguments().parse({"algo": api.SAC(lr=3e-3), "set": {"gamma": 0.5}})
    assert (flags["algo"], flags["set"]) == ("sac", {"lr": 3e-3, "gamma": 0.5})
    arguments = Arguments()
    flags = arguments.parse({"algo": Mine(weight=2.0, encoder=torch.nn.Flatten)})
    assert (arguments.objects["algo"], flags["set"]) == (Mine, {"weight": 2.0})
    assert flags["encoder"] == "torch.nn.modules.flatten:Flatten"


def test_a_reference_changes_only_when_its_data_does():
    def references(price):
        values = (pandas.DataFrame({"a": [price]}), lambda: price, torch.tensor([price]))
        return np.array([pickled_arguments.reference_to("env", value) for value in values])

    assert (references(1.5) == references(1.5)).all()
    assert (references(1.5) != references(2.5)).all()


def test_evaluate_gives_what_the_command_prints_and_leaves_the_caller_alone():
    printed = json.loads(run_eval("--json", "--episodes", "4"))
    policy, before = api.load_policy(CARTPOLE), np.random.get_state()[1].copy()
    assert api.evaluate(policy, episodes=4) == api.evaluate(policy, "CartPole-v1", 4) == printed
    assert (np.random.get_state()[1] == before).all()

    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
    env.close = pytest.fail
    for _ in range(2):
        result = api.evaluate(policy, env, 3)
        assert result["returns"] == list(env.return_queue)[-3:]
    assert result["episode_info"]["episode.r"] == pytest.approx(result["mean_return"])
    with pytest.raises(api.RefusedError, match=r"trained with observations float32 \[4\]"):
        api.evaluate(policy, "MountainCar-v0")


def test_eval_shows_its_progress_and_says_what_it_cut(monkeypatch, capsys):
    monkeypatch.setattr(eval_command, "_FIRST_PROGRESS_S", 0)
    with pytest.warns(RingrlWarning, match="3 of 3 episodes were cut at --eval-max-steps 2"):
        assert "Mean return 2.0 over 3" in run_eval("--eval-max-steps", "2", "--episodes", "3")
    assert "Played 0 of 3 episodes" in capsys.readouterr().err


def test_a_misused_policy_gives_a_one_line_error(tmp_path):
    policy = api.load_policy(STORED / "sac-vectors")
    with pytest.raises(api.RefusedError, match="sac has no value for each action"):
        policy.values(None)
    with pytest.raises(api.RefusedError, match=r"\.onnx"):
        policy.export(tmp_path / "policy.h5")
    with pytest.raises(api.RingrlError, match=r"^Cannot write .*policy.pt2: No such file[^\n]*$"):
        policy.export(tmp_path / "missing/policy.pt2")
    assert not os.listdir(tmp_path)  # noqa: PTH208


def cartpole():
    return gymnasium.make("CartPole-v1")


def test_a_factory_that_takes_no_render_mode_is_filmed(tmp_path):
    with mock.patch.dict(os.environ):
        run_eval(
            "--env", f"{__file__}:cartpole", "--max-episode-steps", "3", video=tmp_path / "a.mp4"
        )
    with av.open(tmp_path / "a.mp4") as video:
        assert len(list(video.decode())) == 4


@pytest.mark.slow
def test_mujoco_is_filmed_or_the_missing_back_end_is_named(ringrl):
    pytest.importorskip("mujoco")
    ringrl("train --env InvertedPendulum-v5 --steps 50 --serial").exits()
    refused = ringrl("eval run --video a.mp4", env={"MUJOCO_GL": "glfw", "DISPLAY": ""}).exits(2)
    assert "MUJOCO_GL=osmesa" in refused.error
    if any(map(ctypes.util.find_library, ("OSMesa", "EGL"))):
        ringrl("eval run --video a.mp4").exits()
        with av.open(ringrl.folder / "a.mp4") as video:
            assert next(video.decode()).to_ndarray().std() > 10
