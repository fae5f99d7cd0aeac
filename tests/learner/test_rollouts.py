"""An on-policy run draws each fresh window once an epoch, and its actors stay one rollout ahead."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from ringrl.core.specs import RingShape
from ringrl.learner.rollouts import RolloutFlow, Rollouts
from ringrl.learner.sampler import Sample, Sampler
from ringrl.learner.staging import Staging

from counting import Checker, check_batch, starts_in
from rigs import COUNTING, Ring, Writer, make_config

REPLAY = replace(Checker(lookahead=4, stride=4).replay_spec(COUNTING), minibatches=2)
WINDOWS = 5


class Rig:
    def __init__(self, epochs, blocks=40, earlier_steps=0):
        shape = RingShape(blocks=blocks, block_bytes=16384, rows_per_block=40)
        self.ring = Ring(shape, replay=REPLAY)
        self.writer = Writer(self.ring, streams=3).step(earlier_steps)
        self.writer.commit()
        ledger, rng = self.ring.ledger, np.random.default_rng(0)
        self.rollouts = Rollouts(ledger, WINDOWS, epochs, rng)
        sample = Sample(COUNTING, REPLAY, WINDOWS)
        self.sampler = Sampler(ledger, sample, rng, rollouts=self.rollouts)
        self.staging = Staging(sample, torch.device("cpu"))

    def collect(self, steps):
        self.writer.step(steps).commit()
        return set(starts_in(self.ring.everything()))

    def use_up(self):
        starts = []
        while self.rollouts.batches_left:
            self.sampler.draw()
            self.staging.upload()
            check_batch(batch := self.staging.batch)
            starts += [s for s, w in zip(starts_in(batch), batch.weights, strict=True) if w]
        return starts


def test_every_fresh_window_is_drawn_once_in_each_epoch_of_one_rollout():
    rig, written, drawn = Rig(epochs=3, earlier_steps=30), set(), Counter()
    earlier = rig.collect(0)
    for steps in np.random.default_rng(0).integers(1, 50, 40):
        written |= rig.collect(steps)
        rig.rollouts.begin()
        starts = rig.use_up()
        size = len(starts) // 3
        first, second, third = (starts[i * size :][:size] for i in range(3))
        assert sorted(first) == sorted(second) == sorted(third) == sorted(set(first))
        assert size < 10 or first != second != third
        drawn.update(starts)
        assert len(written - earlier - drawn.keys()) < WINDOWS
    assert rig.ring.ledger.out_of_blocks  # so blocks were used again
    assert set(drawn.values()) == {3}
    assert drawn.keys() <= written - earlier


@pytest.mark.parametrize("epochs", [0.1, 0.5, 2.5])
def test_a_fraction_of_an_epoch_adds_up_over_rollouts(epochs):
    rig, written, drawn = Rig(epochs), set(), []
    for _ in range(20):
        written |= rig.collect(17)
        rig.rollouts.begin()
        drawn += rig.use_up()
    assert len(drawn) == pytest.approx(epochs * (len(written) // WINDOWS) * WINDOWS, abs=WINDOWS)
    assert max(Counter(drawn).values()) == np.ceil(epochs)


def test_an_evicted_window_gets_no_weight():
    rig = Rig(epochs=1, blocks=14)
    before = rig.collect(70)
    rig.rollouts.begin()
    kept = before & rig.collect(60)
    drawn = set(rig.use_up())
    assert 0 < len(kept) < len(before) - WINDOWS
    assert drawn <= kept
    assert len(kept - drawn) < WINDOWS


def test_actors_collect_one_rollout_while_the_last_is_learnt_from():
    rig = Rig(epochs=2)
    config = make_config(envs_per_actor=3, batch_size=20, learning_starts=0, steps=100)
    flow, ledger = RolloutFlow(config, REPLAY, 0, rig.rollouts), rig.ring.ledger

    def take_quota():
        assert flow.may_grant(ledger.env_steps)
        rig.collect(flow.quota(ledger.env_steps, actors=1) // 3)
        flow.follow(ledger.env_steps, ledger.transitions)
        return ledger.env_steps

    assert not flow.may_update(0)
    assert flow.limits(7, 40) == (57, 47)
    assert take_quota() == 42  # two batches of 20 steps, in whole vector steps
    owed = flow.updates_owed(42)
    assert flow.limits(7, 40) == (47, 47)  # so that no actor runs past the run's end
    assert take_quota() == 84
    assert not flow.may_grant(84)
    assert flow.updates_until_grant(84) == flow.updates_owed(84) == owed > 0
    rig.use_up()
    flow.follow(84, ledger.transitions)
    assert take_quota() == 99
    assert take_quota() == 102
    rig.use_up()
    assert flow.may_update(102)  # the run's last steps are a short rollout
    flow.follow(102, ledger.transitions)
    assert rig.use_up()
    assert not flow.may_update(102)
