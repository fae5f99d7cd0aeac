"""Holds `--action-repeat` to the steps that the environments really took."""

import re
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch

import ringrl as package
from ringrl.actors.playing import Player
from ringrl.agents.parts.hindsight import require_goals
from ringrl.core.specs import STATE
from ringrl.envs.interfaces import host

from counting import Counting, CountingAgents, RandomPolicy, length_of, reward_at
from rigs import SMALL_RING, Ring, Writer
from runs import SUPPORT, strict_loads
from tallied import Tallied
from vectors import NEAR

REPEAT = 3
TALLIED = f"--env {SUPPORT}/tallied.py:Tallied --action-repeat {REPEAT} --learning-starts 50"
MAKERS = {"single": Counting, "agents": CountingAgents}
MAKERS |= {kind: lambda make=make: make([Counting] * 3) for kind, make in NEAR.items()}


def repeating(make):
    environments = host(make, 2, None, 0, 1)
    environments.spec = replace(environments.spec, action_repeat=REPEAT)
    return environments


@pytest.mark.parametrize("kind", MAKERS)
def test_a_transition_sums_the_steps_of_one_action(kind):
    ring = Ring(replace(SMALL_RING, blocks=100), lookahead=1)
    Writer(ring, environments=repeating(MAKERS[kind])).step(200).commit()
    batch = ring.everything()
    start, end = batch.frames[:, -2:, :4].numpy().transpose(1, 2, 0)
    identity, episode, step, _ = start
    lengths, actions = length_of(identity, episode), batch.actions[:, 0].numpy()
    assert len(step) > 100
    assert (step % REPEAT == 0).all()
    assert (end == [identity, episode, np.minimum(step + REPEAT, lengths), actions]).all()
    taken = step[:, None] + np.arange(1, REPEAT + 1)
    rewards = reward_at(taken, actions[:, None]) * (taken <= lengths[:, None])
    assert (batch.rewards[:, 0].numpy() == rewards.sum(1)).all()
    assert (batch.terminated.numpy() == (end[2] == lengths) & (episode % 2 == 0)).all()
    # The policy's frame stack, and its extra columns, are those of the action's first step.
    assert (batch.extras["seen"][:, 0] == batch.frames[:, :-1].sum(2)).all()


def test_a_recurrent_state_advances_once_for_each_action():
    environments = repeating(Counting)
    agent = package.DQN(recurrent="gru", epsilon=1.0).with_preset(environments.spec)
    policy, given = agent.make_policy(environments.spec, 0), []
    act = policy.act
    policy.act = lambda inputs: (given.append(inputs.state.clone()), act(inputs))[1]
    player, expected = Player(environments, policy, 1), torch.zeros(2, policy.recurrent_state_size)
    player.reset_all([0, 1])
    for _ in range(80):
        decision, ended = player.step(0, evaluation=False)
        assert not given or given.pop().equal(expected)
        finished = environments.acted
        expected[finished] = torch.from_numpy(decision.extras[STATE][finished])
        expected[player.reset(ended)] = 0


def test_an_action_is_dropped_once_a_mask_forbids_it():
    taken = []

    class Masked(Counting):
        def action_masks(self):
            return np.arange(4) != self.t // 2 % 4

        def step(self, action):
            assert self.action_masks()[action]
            taken.append(action)
            return super().step(action)

    class FirstAllowed(RandomPolicy):
        def act(self, inputs):
            return inputs.action_masks.int().argmax(1)

    environments = host(Masked, 1, None, 0, 1)
    environments.spec = replace(environments.spec, action_repeat=REPEAT)
    player = Player(environments, FirstAllowed(0), 1)
    player.reset_all([1])
    finished = [(player.step(0, evaluation=False), environments.acted[0])[1] for _ in range(9)]
    assert taken == [1, 1, 0, 0, 0, 0, 0, 0, 1]
    assert np.flatnonzero(finished).tolist() == [1, 4, 7]


def test_hindsight_is_refused():
    box = gymnasium.spaces.Box(0, 1, (1,))

    class Goals(Counting):
        observation_space = gymnasium.spaces.Dict(achieved_goal=box, desired_goal=box)

    with pytest.raises(package.RefusedError, match="--action-repeat"):
        require_goals(repeating(Goals).spec)


def check_counts(run, steps):
    """Every episode has 4 steps, and so two transitions: a whole repeat and a short one."""
    summary = run.summary
    assert steps <= summary["env_steps"] < steps + 600
    assert 0 <= summary["env_steps"] - 4 * summary["episodes"] < 8
    assert (summary["mean_length"], summary["mean_return"]) == (4, 4)
    assert summary["updates"] == pytest.approx((summary["env_steps"] / 2 - 50) / 8, abs=2)


def test_a_run_counts_the_environments_steps_and_evaluation_repeats(ringrl):
    flags = "--envs-per-actor 2 --batch-size 8 --samples-per-insert 1 --no-accelerate"
    run = ringrl(f"train {TALLIED} {flags} --steps 1000 --eval-every 500").exits()
    check_counts(run, 1000)
    ringrl("train --resume --steps 1200 --action-repeat 2").exits(2)

    policy, env = package.load_policy(run.run_dir), Tallied()
    assert policy.action_repeat == REPEAT
    turns = iter(torch.tensor([[0], [1]]))
    policy._policy.act = lambda inputs: next(turns)
    result = package.evaluate(policy, env, episodes=1)
    assert (result["lengths"], env.last_actions) == ([4], [0, 0, 0, 1])
    assert strict_loads(ringrl("eval run --json").exits().out)["mean_return"] == 4


def test_a_remote_actor_counts_the_environments_steps(ringrl):
    flags = "--envs-per-actor 2 --batch-size 8 --samples-per-insert 1 --no-accelerate"
    run = ringrl(f"train {TALLIED} {flags} --steps 1000 --actors 0 --listen 127.0.0.1:0")
    address = run.wait_until(lambda: re.search(r"--connect (\S+)", run.out))[1]
    ringrl(f"actor --connect {address} --key {run.run_dir}/actor.key").exits()
    check_counts(run.exits(), 1000)
