from dataclasses import replace

import pytest
import torch

from ringrl import DQN, SAC, MuZero, RefusedError
from ringrl.agents.parts.factories import example_inputs
from ringrl.agents.registry import find_algorithm
from ringrl.core.errors import RingrlWarning
from ringrl.core.schedules import Schedule, over_steps

from rigs import CPU, TORQUES, VECTORS, bare, random_batch


@pytest.mark.parametrize(("kind", "env"), [(DQN, VECTORS), (SAC, TORQUES), (MuZero, VECTORS)])
def test_a_schedule_equals_setting_each_value_in_turn(kind, env):
    """The plain twin is a new trainer for each update, with constants and the last one's state."""
    schedules = {"lr": "linear:0.01:0.002:4", "gamma": "linear:0.5:0.9:4"}
    scheduled = bare(kind, **schedules, importance_exponent="linear:0.4:1:4", hidden=(8,))
    trainer = scheduled.make_trainer(env, CPU, torch.float32)
    for step, done in [(0, 0), (1, 0.25), (3, 0.75), (99, 1)]:
        lr, batch = 0.01 - 0.008 * done, random_batch(scheduled, env, 8, step)
        plain = bare(kind, lr=lr, gamma=0.5 + 0.4 * done, hidden=(8,), regret_tolerance=10 * lr)
        twin = plain.make_trainer(env, CPU, torch.float32)
        twin.load_state_dict(trainer.state_dict())
        trainer.set_progress(step)
        for each in (twin, trainer):
            torch.manual_seed(step)
            metrics = each.update(batch).metrics
        torch.testing.assert_close(trainer.state_dict(), twin.state_dict())
        assert metrics["lr"] == pytest.approx(lr)
        assert trainer.importance_exponent == pytest.approx(0.4 + 0.6 * done)


def test_tuning_reaches_the_trainer_and_the_policy():
    agent = bare(DQN, epsilon=0)
    trainer, policy = agent.make_trainer(VECTORS, CPU, torch.float32), agent.make_policy(VECTORS, 0)
    batch, inputs = (
        random_batch(agent, VECTORS, 8),
        replace(example_inputs(VECTORS, 6000), env_steps=50),
    )
    trainer.set_progress(50)
    trainer.update(batch)
    assert len(policy.act(inputs).unique()) == 1
    for each in (trainer, policy):
        each.tune(lr=1e-4, gamma=0, beta=1, epsilon="linear:1:0.2:100")
    metrics = trainer.update(batch).metrics
    assert (metrics["lr"], trainer.optimizer.lr, trainer.importance_exponent) == (1e-4, 1e-4, 1)
    assert metrics["epsilon"] == pytest.approx(0.6)
    assert metrics["mean_target"] == batch.rewards[:, 0].mean()
    assert policy.act(inputs).bincount().min() / 6000 == pytest.approx(0.6 / 3, abs=0.02)


def test_resuming_where_the_learning_rate_is_spent_is_warned_of():
    agent = bare(DQN, lr="linear:1e-3:0:1k")
    trainer = agent.make_trainer(VECTORS, CPU, torch.float32)
    trainer.set_progress(1000)
    with pytest.warns(RingrlWarning, match="reached 0 at step 1,000"):
        trainer.update(random_batch(agent, VECTORS, 8))


def test_muzeros_search_follows_gammas_schedule():
    policy = bare(MuZero, gamma="linear:0.5:1:10", simulations=2).make_policy(VECTORS, 0)
    policy.act(replace(example_inputs(VECTORS, 1), env_steps=5))
    assert policy.search.settings.gamma == 0.75


def test_the_runs_steps_are_written_in_once():
    given = {"lr": "linear:1e-3:0", "beta": "linear:0.4:1:5k", "gamma": 0.9, "name": "linear:1:2"}
    stored = over_steps(given, 200)
    assert stored == given | {"lr": "linear:1e-3:0:200"}
    assert over_steps(stored, 999) == over_steps(stored, None) == stored
    with pytest.raises(RefusedError, match=r"lr=linear:1e-3:0 .* Pass --steps"):
        over_steps(given, None)


@pytest.mark.parametrize("course", ["2e-3", "linear:1e-3:2e-3:100", "linear:2e-3:2e-3"])
def test_a_cooldown_ends_with_the_run_however_often_that_is_extended(course):
    def rates(settings):
        return [Schedule.parse("lr", settings["lr"]).at(step) / 2e-3 for step in (500, 750, 1000)]

    stored = over_steps({"lr": f"{course}, cooldown"}, 1000)
    assert rates(stored) == pytest.approx([1, 0.25, 0.005])
    assert rates(over_steps(stored, 1500)) == pytest.approx([1, 1, 4 / 9])
    assert rates(over_steps(stored, None)) == pytest.approx([1, 1, 1])


def test_sacs_temperature_cools_with_its_rate_and_is_then_no_longer_learnt():
    agent = bare(SAC, lr="1e-3,cooldown:100", temperature=0.4, hidden=(8,))
    trainer = agent.make_trainer(TORQUES, CPU, torch.float32)
    trainer.set_progress(75)
    for _ in range(3):
        metrics = trainer.update(random_batch(agent, TORQUES, 8)).metrics
    assert (metrics["lr"], metrics["temperature"]) == pytest.approx((2.5e-4, 0.1))


@pytest.mark.parametrize(
    "setting",
    [
        "lr=linear",
        "lr=linear:1e-3",
        "lr=linear:a:0",
        "lr=linear:1e-3:0:0",
        "lr=linear:1e-3:0:1.5",
        "lr=linear:1e-3:0:5:5",
        "lr=linear:1e-3:nan",
        "lr=linear:1e-3:-1",
        "lr=linear:0:0",
        "lr=cosine:1e-3:0",
        "lr=1e-3,cooldown:soon",
        "lr=1e-3,cooldown5",
        "lr=1e-3,warmup",
        "lr=0",
        "gamma=linear:0.9:1.1",
        "epsilon=linear:2:0",
        "importance_exponent=-1",
        "tau=linear:0.1:0.2",
    ],
)
def test_a_malformed_schedule_is_refused_by_name(setting):
    name, value = setting.split("=")
    with pytest.raises(RefusedError, match=f"--set {name} got"):
        find_algorithm("dqn", {name: value}, VECTORS)
