"""A run's defaults follow the number of environments in an actor."""

import tomllib
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

import ringrl as library
from ringrl import DQN, PPO, SAC, MuZero
from ringrl.core.settings import list_settings
from ringrl.supervisor.plan.ring_sizing import RingSizer
from ringrl.supervisor.plan.width import Width, stretched_settings
from tools.learning.wide import Pendulums

from rigs import FRAMES, TORQUES, VECTORS


def defaults_at(envs, agent=None, env=TORQUES, step_s=1e-7, **flags):
    job = {"actors": 1, "max_actors": 1, "remote_actors": 0, "serial": False}
    job = SimpleNamespace(**job | {"steps": None, "dataset": None} | flags)
    agent = (agent or SAC()).with_preset(env)
    width = Width(job, envs, 1, envs * step_s)
    return width.defaults(agent.run_defaults(env), agent.replay_spec(env), may_stretch=True)


@pytest.mark.parametrize("envs", [1, 8, 9, 64, 1000, 4096])
@pytest.mark.parametrize(
    ("agent", "env"),
    [(SAC(), TORQUES), (DQN(), VECTORS), (DQN(), FRAMES), (DQN(recurrent="gru"), VECTORS)],
)
def test_a_wide_run_makes_a_narrow_runs_updates_at_a_few_for_each_vector_step(agent, env, envs):
    narrow, (wide, _) = agent.run_defaults(env), defaults_at(envs, agent, env)
    assert wide == narrow or envs > 8
    for name in ("steps", "eval_every", "learning_starts"):
        samples = (getattr(each, name) * each.samples_per_insert for each in (narrow, wide))
        assert len(set(samples)) == 1
    assert envs * wide.samples_per_insert / wide.batch_size <= 16
    assert wide.replay_capacity >= RingSizer(None, agent.replay_spec(env), envs).least_capacity


def test_a_slow_simulator_or_a_small_budget_keeps_more_updates():
    assert defaults_at(1024)[1] == 128
    assert defaults_at(1024, step_s=25e-6)[1] == 32
    assert defaults_at(1024, step_s=1e-2)[1] == 1
    assert defaults_at(1024, step_s=1e-2, serial=True)[1] == 128  # it must ignore the clock
    assert defaults_at(1024, steps=200_000)[1] == 4
    assert defaults_at(1024, steps=6_000)[1] == 1


def test_ppos_batch_grows_with_its_rollout():
    narrow, (wide, factor) = PPO().run_defaults(TORQUES), defaults_at(1024, PPO())
    rollout = PPO().replay_spec(TORQUES).rollout_steps
    assert rollout(wide.batch_size, 1024) == factor * rollout(narrow.batch_size, 8)
    assert (wide.steps, wide.batch_size) == (factor * narrow.steps, factor * narrow.batch_size)
    assert factor > 1
    assert wide.samples_per_insert == narrow.samples_per_insert / 2


def test_only_settings_that_count_steps_are_stretched():
    assert stretched_settings(list_settings(MuZero.defaults_for(VECTORS)), 4) == {
        "random_steps": 0,
        "lr": "linear:1e-3:2e-4:400000,cooldown",
        "epsilon": "linear:1:0.02:20000",
    }
    assert not stretched_settings({"lr": "linear:1:0", "unroll_steps": 5}, 4)


def test_a_run_stores_its_stretched_defaults_beside_the_users_own_values(ringrl):
    flags = "--envs-per-actor 64 --serial --no-accelerate --updates 1 --learning-starts 200"
    run = ringrl(f"train {flags} --set lr=linear:1e-3:0:5k").exits()
    config = tomllib.loads((run.run_dir / "config.toml").read_text())
    assert (config["samples_per_insert"], config["learning_starts"]) == (4, 200)
    assert (config["set"]["epsilon_steps"], config["set"]["lr"]) == (80_000, "linear:1e-3:0:5k")
    assert "with 64 environments in an actor, except lr=" in run.out
    assert "epsilon_steps" not in run.out


def test_the_vector_of_pendulums_is_gymnasiums():
    vector, single = Pendulums(3), gymnasium.make("Pendulum-v1")
    vector.reset(seed=0), single.reset()
    single.unwrapped.state = np.array([vector.angles[1], vector.speeds[1]])
    for actions in np.random.default_rng(0).uniform(-2, 2, (200, 3, 1)):
        ours, theirs = vector.step(actions), single.step(actions[1])
        for own, other in zip(ours[:4], theirs, strict=False):
            np.testing.assert_allclose(own[1], other, atol=1e-4)


@pytest.mark.extended
@pytest.mark.parametrize("algo", ["sac", "ppo"])
def test_a_thousand_pendulums_are_solved_with_default_settings(algo):
    run = library.train(env=Pendulums, algo=algo, stop_return=-200, updates=20_000, quiet=True)
    assert run.summary["reached"] == "stop_return"
