"""Demonstrations beside a run's own replay, and a data set in place of it."""

import os
import signal
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import ringrl as package
from ringrl import DQN, SAC
from ringrl.core.specs import ReplaySpec
from ringrl.learner import fixed_data
from ringrl.learner.feed import make_feed
from ringrl.storage.datasets.reading import spec_of_data

from rigs import (
    CPU,
    SMALL_RING,
    TORQUES,
    VECTORS,
    Ring,
    Writer,
    bare,
    make_environments,
    random_batch,
)
from runs import TESTS


def save_data(path, count, actions=None):
    """Observations count up from 1,000, and the reward is 7."""
    seen = np.arange(1000, 1001 + count, dtype=np.float32)[:, None].repeat(4, 1)
    never = np.zeros(count, bool)
    actions = np.arange(count) % 2 if actions is None else actions
    columns = {"observations": seen[:-1], "next_observations": seen[1:], "actions": actions}
    np.savez(path, **columns, rewards=np.full(count, 7.0), terminated=never, truncated=never)
    return path


def test_each_batch_has_its_fraction_of_all_the_demonstrations(tmp_path):
    environments = make_environments("CartPole-v1")
    env, path = environments.spec, save_data(tmp_path / "demos.npz", 5000)
    replay = ReplaySpec(lookahead=3, priority_exponent=1.0, demonstration_share=0.25, recency=50)
    shape, transitions = fixed_data.ring_for(path, env, replay)
    demonstrations = Ring(shape, env, replay)
    fixed_data.fill(demonstrations.ledger, path, env, replay)
    held = demonstrations.everything().frames[:, 0, 0]
    assert (transitions, sorted(held.tolist())) == (5000, list(range(1000, 6000)))

    ring = Ring(replace(SMALL_RING, capacity=100), env, replay)
    Writer(ring, environments=environments, policy=bare(DQN).make_policy(env, 0)).step(500).commit()
    rng = np.random.default_rng(0)
    feed = make_feed(ring.ledger, env, replay, 16, rng, None, demonstrations=demonstrations.ledger)
    assert feed.next_batch().rewards[:, 0].tolist() == [1] * 12 + [7] * 4
    shown = [feed.next_batch().frames[12:, 0, 0].mean().item() for _ in range(100)]
    assert np.mean(shown) == pytest.approx(3500, abs=300)  # they ignore recency
    feed.take_priorities(torch.tensor([2.0] * 12 + [1e9] * 4))
    assert (round(ring.ledger.max_priority), demonstrations.ledger.max_priority) == (2, 1e9)

    with pytest.raises(package.RefusedError, match="has grown"):
        fixed_data.fill(demonstrations.ledger, save_data(path, 50_000), env, replay)


def test_demonstrations_outlive_their_file_and_the_learner(ringrl):
    path = save_data(ringrl.folder / "demos.npz", 300)
    flags = "--no-accelerate --learning-starts 50 --set hidden=8 --set n_step=1 --set gamma=0"
    plain = (
        "--set normalize_rewards=false --set advantage_learning=0 --set demonstration_share=0.75"
    )
    run = ringrl(f"train --demonstrations demos.npz --time 1h {flags} {plain}")
    run.wait_for_updates()
    path.unlink()
    os.kill(pid := ringrl.pid_of("learner"), signal.SIGKILL)
    ringrl.pid_of("learner", other_than=pid)
    run.wait_for_updates(run.metrics[-1]["updates"] + 100)
    run.process.terminate()
    assert "75% of each batch, from the 300 transitions" in run.exits(143).out
    assert run.metrics[-1]["trainer"]["mean_target"] == 0.75 * 7 + 0.25
    assert "there is no" in ringrl("train --resume").exits(2).error


def test_an_offline_run_needs_no_environment_and_resumes(ringrl):
    save_data(ringrl.folder / "data.npz", 300)
    run = ringrl("train --dataset data.npz --updates 40 --no-accelerate --set hidden=8").exits()
    assert (run.summary["updates"], run.summary["reached"]) == (40, "updates")
    assert "taken as Discrete from 0 to 1" in run.out
    assert package.load_policy(run.run_dir)([1000] * 4) in (0, 1)
    assert "Pass --env" in ringrl("eval run").exits(2).error
    again = ringrl("train --resume --updates 70 --env CartPole-v1 --eval-every 50 --serial").exits()
    assert (again.summary["updates"], again.summary["replay"]["transitions"]) == (70, 300)
    assert again.summary["best_eval_steps"] == 50


@pytest.mark.extended
def test_the_example_drives_up_the_hill_offline(ringrl):
    run = ringrl.start([sys.executable, TESTS.parent / "examples/demonstrations.py", "offline"])
    assert float(run.exits().out.split()[-1]) > -150


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dataset data.npz --steps 5", "Pass --updates instead"),
        ("--dataset data.npz --actors 2", "has no actors"),
        ("--dataset data.npz --eval-every 5", "Pass --env too"),
        ("--dataset data.npz --env Pendulum-v1", "this run needs"),
        ("--demonstrations data.npz --set recurrent=gru", "recurrent state"),
    ],
)
def test_what_cannot_work_exits_2(flags, cause, ringrl):
    save_data(ringrl.folder / "data.npz", 30)
    assert cause in ringrl(f"train {flags}").exits(2).error


@pytest.mark.filterwarnings("ignore:.*has no spaces")
@pytest.mark.parametrize(
    ("actions", "space", "high"),
    [
        (np.float32([[0.5, -2], [0, 0]]), "float32 [2]", (2,)),
        (np.float32([0.5, 0]), "float32 []", (1,)),
        ([[0], [4]], "Discrete from 0 to 4", (4,)),
        ([[0, 3], [1, 1]], "MultiDiscrete from [0, 0] to [1, 3]", (1, 3)),
    ],
)
def test_spaces_are_the_smallest_that_hold_the_data(actions, space, high, tmp_path):
    env = spec_of_data(save_data(tmp_path / "data.npz", 2, actions))
    assert (str(env.observation), str(env.action), env.action.high) == ("float32 [4]", space, high)


def test_the_conservative_term_is_the_papers():
    trainer = bare(DQN, conservative=2.0, gamma=0).make_trainer(VECTORS, CPU, torch.float32)
    batch = random_batch(trainer.agent, VECTORS, 8)
    step = batch.transitions(0)
    q = trainer.acting_network(step.observations)
    usual = torch.nn.functional.huber_loss(q[range(8), step.actions], step.rewards)
    expected = usual + 2 * torch.nn.functional.cross_entropy(q, step.actions)
    assert trainer.update(batch).metrics["loss"] == pytest.approx(expected.item())


def test_the_cloning_term_holds_the_policy_to_the_data():
    torch.manual_seed(0)
    agent = bare(
        SAC, cloning=1000, lr=1e-2, hidden=(16,), atoms=0, batch_norm=False, unit_weights=False
    )
    trainer, batch = (
        agent.make_trainer(TORQUES, CPU, torch.float32),
        random_batch(agent, TORQUES, 8),
    )
    batch.actions[:] = torch.tensor([0.5, -0.25])
    for _ in range(100):
        trainer.update(batch)
    actions = trainer.acting_network(batch.frames[:4, 0])[0].tanh()
    torch.testing.assert_close(actions, batch.actions[:4, 0], atol=0.05, rtol=0)
