"""Tests that replay holds the executed action, and that overridden steps fill their share."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from ringrl import DQN
from ringrl.actors.playing import Player
from ringrl.core.errors import RingrlError
from ringrl.core.specs import STATE, RingShape
from ringrl.envs.executed_actions import overriding_action
from ringrl.envs.gym import GymEnvironments
from ringrl.envs.interfaces import host
from ringrl.learner.feed import make_feed
from ringrl.learner.interventions import Interventions
from ringrl.learner.replay_store import load_replay, save_replay

from counting import ACTION, Counting, CountingAgents, check_batch, starts_in
from rigs import Ring, Scripted, Writer, make_environments, read_everything
from runs import TESTS

ROOMY = RingShape(blocks=80, block_bytes=1 << 14, rows_per_block=40)


class Helped(Counting):
    """A person replaces the action of every step whose number is a multiple of `every`."""

    every = 7

    def step(self, action):
        is_helped = (self.t + 1) % self.every == 0
        *results, info = super().step(executed := (action + 1) % 4 if is_helped else action)
        return *results, info | {"executed_action": executed}


class HelpedAgents(CountingAgents):
    def __init__(self):
        super().__init__()
        self.own = {name: Helped() for name in self.possible_agents}


def is_helped(batch):
    return (batch.frames[:, batch.history - 1, 2] + 1) % Helped.every == 0


@pytest.mark.parametrize(
    "make",
    [Helped, HelpedAgents]
    + [partial(SyncVectorEnv, [Helped] * 2, autoreset_mode=mode) for mode in AutoresetMode],
)
@pytest.mark.parametrize("stride", [1, 3])
def test_the_index_has_exactly_the_overridden_starts_as_the_ring_turns_over(make, stride, tmp_path):
    ring = Ring(stride=stride, lookahead=4)
    writer = Writer(ring, environments=host(make, 2, None, 0, 1))
    index, rng = Interventions(ring.ledger, ring.replay), np.random.default_rng(0)

    def check(ring, index):
        batch, slots = read_everything(ring.ledger, ring.env, ring.replay)
        check_batch(batch, cuts=True)  # Each observation holds the action that really led to it.
        numbers = batch.frames[:, batch.history : batch.history + stride, 2]
        expected = slots[((numbers > 0) & (numbers % Helped.every == 0)).any(1)]
        assert index.count == len(expected) > 0
        assert set(index.draw(40 * index.count, rng)) == set(expected)

    for _ in range(8):
        writer.step(60).commit()
        index.refresh()
        check(ring, index)
    assert ring.ledger.out_of_blocks
    save_replay(tmp_path / "replay", ring.ledger, ring.env, ring.replay)
    resumed = Ring(ROOMY, stride=stride, lookahead=4)
    load_replay(tmp_path / "replay", resumed.ledger, ring.env, ring.replay)
    check(resumed, Interventions(resumed.ledger, ring.replay))


@pytest.mark.parametrize("capacity", [None, 1500])
def test_overridden_steps_outlast_the_others_and_leave_no_false_transition(capacity, tmp_path):
    def ring_that_keeps():
        ring = Ring(replace(ROOMY, capacity=capacity))
        ring.ledger.keeps_overridden = True
        return ring

    def overridden_starts(ring):
        batch, slots = read_everything(ring.ledger, ring.env, ring.replay)
        check_batch(batch, cuts=True)
        starts = starts_in(batch)
        assert len(set(starts)) == len(starts)
        drawn = Interventions(ring.ledger, ring.replay).draw(5000, np.random.default_rng(0))
        return set(map(dict(zip(slots, starts, strict=True)).get, drawn))

    ring = ring_that_keeps()
    writer = Writer(ring, environments=GymEnvironments(Helped, 2, None))

    def play(every, steps):
        for env in writer.environments._made:
            env.every = every
        writer.step(steps).commit()

    for _ in range(2):
        play(7, 60)
        play(1000, 150)
    helped = overridden_starts(ring)
    play(1000, 1500)
    ring.ledger.rebuild()
    play(1000, 500)
    assert overridden_starts(ring) == helped
    save_replay(tmp_path / "replay", ring.ledger, ring.env, ring.replay)
    load_replay(tmp_path / "replay", (resumed := ring_that_keeps()).ledger, ring.env, ring.replay)
    assert overridden_starts(resumed) == helped

    play(7, 2500)  # Newer interventions push the oldest out, and the ring does not fill up.
    assert not overridden_starts(ring) & helped
    assert ring.ledger.transitions <= (capacity or ROOMY.blocks * ROOMY.rows_per_block)


@pytest.mark.parametrize("kind", ["plain", "bulk", "prioritized", "demonstrations"])
def test_overridden_steps_fill_the_demonstrations_share(kind):
    ring, shown = Ring(ROOMY, priority_exponent=0.6 * (kind == "prioritized")), Ring(ROOMY)
    Writer(ring, environments=GymEnvironments(Helped, 2, None)).step(300).commit()
    Writer(shown, epoch=9).step(30).commit()
    index, rng = Interventions(ring.ledger, ring.replay), np.random.default_rng(0)
    options = {"bulk": {"most_ahead": 8}, "demonstrations": {"demonstrations": shown.ledger}}
    feed = make_feed(ring.ledger, ring.env, ring.replay, 32, rng, None, **options.get(kind, {}))
    feed.mix_in(index)
    helped = demonstrated = 0
    for _ in range(200):
        check_batch(batch := feed.next_batch())
        is_shown = batch.frames[:, batch.history - 1, 0] > 900
        helped += int((is_helped(batch) & ~is_shown).sum()) / 6400
        demonstrated += int(is_shown.sum()) / 6400
        feed.take_priorities(torch.full((32,), 0.999))
    of_pool = index.count / (index.count + shown.ledger.transitions * (kind == "demonstrations"))
    by_chance = index.count / ring.ledger.transitions
    assert helped == pytest.approx(of_pool / 2 + by_chance / 2, abs=0.02)
    assert demonstrated == pytest.approx((1 - of_pool) / 2, abs=0.02)


def spec_with(actions):
    return GymEnvironments(lambda: Scripted(actions=actions), 1, None).spec


TORQUE = Box(10, 20, (2,))
MIXED = Dict(grip=Discrete(3, start=1), move=TORQUE)


@pytest.mark.parametrize(
    ("actions", "chosen", "info", "stored"),
    [
        (TORQUE, [0, 0], {"executed_action": [20, 12.5]}, [1, -0.5]),
        (TORQUE, [0.3, 0], {"executed_action": np.float32([16.5, 15])}, None),
        (TORQUE, [0, 0], {"intervene_action": torch.tensor([15, 15])}, [0, 0]),
        (TORQUE, [0, 0], {"intervene_action": None}, None),
        (TORQUE, [0, 0], {"intervene_action": [99, 99], "executed_action": [20, 20]}, [1, 1]),
        (TORQUE, [0, 0], {"teleop_action": [10, 10], "is_intervention": True}, [-1, -1]),
        (TORQUE, [0, 0], {"teleop_action": [10, 10], "is_intervention": False}, None),
        (Discrete(3, start=5), 0, {"executed_action": 7}, 2),
        (MultiDiscrete([2, 3]), 0, {"executed_action": [1, 2]}, 5),
        (MIXED, [0, 0, 0], {"executed_action": {"grip": 3, "move": [10, 20]}}, [-1, 1, 2]),
    ],
)
def test_an_executed_action_is_read_in_the_environments_units(actions, chosen, info, stored):
    env = spec_with(actions)
    action = overriding_action(info, np.array(chosen, env.policy_action.dtype), env)
    assert (action if action is None else action.tolist()) == stored


@pytest.mark.parametrize(
    ("actions", "executed"),
    [(TORQUE, x) for x in ([21, 15], [np.nan, 15], [15], "left")]
    + [(Discrete(3), 3), (Discrete(3), 0.5), (MIXED, {"grip": 1})],
)
def test_an_executed_action_outside_the_space_is_refused(actions, executed):
    env = spec_with(actions)
    with pytest.raises(RingrlError, match=re.escape("info['executed_action']")):
        overriding_action(
            {"executed_action": executed}, np.zeros((), env.policy_action.stored), env
        )


@pytest.mark.parametrize("repeat", [1, 7])
def test_a_recurrent_policy_remembers_the_action_that_ran(repeat):
    environments = make_environments(f"{__file__}:Helped", action_repeat=repeat)
    agent = DQN(recurrent="gru", recurrent_size=8).with_preset(environments.spec)
    player, overrides = Player(environments, agent.make_policy(environments.spec, 0), 1), 0
    player.reset_all([0])
    for _ in range(60):
        decision, ended = player.step(0, evaluation=False)
        if environments.acted[0]:
            ran = environments.observations[0, ACTION]
            assert decision.actions[0] == decision.extras[STATE][0, 8:12].argmax() == ran
            assert (player._selector._state == decision.extras[STATE]).all()
            overrides += len(decision.overridden)
        player.reset(ended)
    assert overrides > 3


def test_a_run_logs_its_overridden_steps_and_keeps_them_through_a_resume(ringrl):
    robot = "--env robots:Robot --algo robots:Steady --serial --envs-per-actor 1 --env-kwargs"
    run = ringrl(f"""train {robot} '{{"period_s": 0, "helps_every": 5}}' --steps 600""").exits()
    assert run.summary["overridden_steps"] == 120
    assert run.summary["episode_info"] == {"overridden_share": pytest.approx(0.2)}
    assert run.metrics[-1]["overridden_share"] == pytest.approx(0.2, abs=0.01)
    assert run.metrics[-1]["trainer"]["persons_share"] == pytest.approx(0.6, abs=0.05)
    run = ringrl("""train --resume --env-kwargs '{"period_s": 0}' --steps 1200""").exits()
    assert run.summary["overridden_steps"] == 120
    assert run.metrics[-1]["trainer"]["persons_share"] == pytest.approx(0.55, abs=0.05)


@pytest.mark.extended
def test_a_person_teaches_the_default_agent_a_sparse_task(ringrl):
    tasks = TESTS.parent / "tools/robot/tasks.py"
    flags = "--serial --steps 40k --updates 6k --eval-every 500 --stop-return 0.9"
    run = ringrl(f"train --env {tasks}:helped_peg --eval-env {tasks}:Peg {flags}").exits()
    assert "interventions" in run.out
    assert run.summary["reached"] == "stop_return"
