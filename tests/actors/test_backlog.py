"""Tests that a robot's backlog loses only what it counts, and never makes a false transition."""

import numpy as np
import pytest

from ringrl.actors.backlog import Backlog
from ringrl.actors.playing import Player
from ringrl.actors.rows import RowMaker
from ringrl.core.specs import RingShape
from ringrl.envs.gym import GymEnvironments
from ringrl.shm.writer import RingWriter

from counting import Counting, RandomPolicy, check_batch, count_gaps, starts_in
from rigs import Ring

LARGE_RING = RingShape(blocks=200, block_bytes=1 << 15, rows_per_block=60)


@pytest.mark.parametrize("window", [{"history": 1}, {"history": 3}, {"stride": 3, "burn_in": 2}])
@pytest.mark.parametrize("rows", [8, 30, 5000])
def test_every_step_is_stored_or_counted_and_every_window_is_true(rows, window):
    ring, rng = Ring(LARGE_RING, **window), np.random.default_rng(rows)
    environments = GymEnvironments(Counting, 1, None)
    player, epoch = Player(environments, RandomPolicy(0), ring.replay.history), 1
    writer = RingWriter(ring.fd, ring.shape, ring.env, ring.replay, 1)
    backlog = Backlog(writer.record, rows, ring.replay.past)
    maker = RowMaker(backlog, environments, ring.replay)

    def forward(count):
        for _ in range(min(count, len(backlog))):
            writer.hold(ring.ledger.lease_up_to(epoch, 2))
            assert writer.extend(*backlog.pop()) == 1
            ring.ledger.commit(epoch, writer.progress())

    maker.record_reset(player.reset_all([0]))
    for _ in range(30):
        for _ in range(40):
            decision, ended = player.step(0, evaluation=False)
            maker.record_step(decision)
            maker.record_reset(player.reset(ended))
        maker.flush()
        forward(rng.integers(60))
        if rows < 5000 and rng.random() < 0.3:  # The session is lost.
            ring.ledger.cut(epoch)
            writer, epoch = RingWriter(ring.fd, ring.shape, ring.env, ring.replay, 1), epoch + 1
            backlog.begin_again()
    assert ring.ledger.env_steps + backlog.waiting_steps + backlog.dropped_steps == 1200
    forward(rows)
    ring.ledger.cut(epoch)

    check_batch(batch := ring.everything(), cuts=True)
    starts = starts_in(batch)
    assert len(set(starts)) == len(starts) > 10
    assert ring.ledger.env_steps + backlog.dropped_steps == 1200
    assert (
        (backlog.dropped_steps > 0) == (count_gaps(starts, ring.replay.stride) > 0) == (rows < 5000)
    )
