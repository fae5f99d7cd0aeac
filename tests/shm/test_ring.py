"""The writer, the ledger and the gather together, compared with what the environments did."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringrl.core.specs import BlockRows, RingShape
from ringrl.learner.ledger import Ledger
from ringrl.shm.layout import LEASED, as_words
from ringrl.shm.memory import PAGE_BYTES

from counting import Checker, check_batch, count_gaps, starts_in
from rigs import COUNTING, SMALL_RING, Ring, Writer


def all_starts(ring, cuts=False):
    batch = ring.everything()
    check_batch(batch, cuts)
    starts = starts_in(batch)
    assert len(set(starts)) == len(starts) == ring.ledger.transitions
    assert ring.ledger.tree.total == len(starts)
    return starts


@given(
    history=st.integers(1, 4),
    lookahead=st.integers(1, 6),
    spare_rows=st.integers(0, 40),
    pages=st.integers(2, 4),
    bursts=st.lists(st.tuples(st.integers(0, 1), st.integers(7, 60)), min_size=1, max_size=12),
)
def test_every_window_is_right_and_held_exactly_once(history, lookahead, spare_rows, pages, bursts):
    rows = 2 * (history + lookahead) + 2 + spare_rows
    shape = RingShape(blocks=14, block_bytes=pages * PAGE_BYTES, rows_per_block=rows)
    ring = Ring(shape, history=history, lookahead=lookahead)
    writers = [Writer(ring, epoch) for epoch in (1, 2)]
    for which, steps in bursts:
        writers[which].step(steps).commit()
        assert count_gaps(all_starts(ring)) == 0
    assert ring.ledger.env_steps == 2 * sum(steps for _, steps in bursts)


@given(
    streams=st.integers(1, 5),
    lookahead=st.integers(1, 6),
    spare_rows=st.integers(0, 60),
    pages=st.integers(2, 6),
    stride=st.integers(1, 3),
)
def test_rows_written_in_bursts_are_those_written_one_step_at_a_time(
    streams, lookahead, spare_rows, pages, stride
):
    def rows_of(longest_burst):
        rows_per_block = 2 * lookahead + 4 + spare_rows
        shape = RingShape(blocks=600, block_bytes=pages * PAGE_BYTES, rows_per_block=rows_per_block)
        replay = Checker(history=1, lookahead=lookahead).replay_spec(COUNTING)
        ring = Ring(shape, replay=replace(replay, stride=min(stride, lookahead)))
        Writer(ring, streams=streams).step(70, longest_burst).commit()
        check_batch(batch := ring.everything())
        assert ring.ledger.env_steps == 70 * streams
        return sorted(starts_in(batch))

    assert rows_of(longest_burst=70) == rows_of(longest_burst=1)


@pytest.mark.parametrize(("rows_per_block", "needs_leases"), [(40, False), (3, True)])
def test_a_writer_with_most_of_its_spares_asks_for_leases_only_if_no_step_fits(
    rows_per_block, needs_leases
):
    ring = Ring(replace(SMALL_RING, rows_per_block=rows_per_block), history=1, lookahead=1)
    rig = Writer(ring, streams=4).step(1)
    rig.commit()
    writer, record = rig.writer, as_words(np.zeros(1, rig.writer.record))
    while len(writer._spare) == 4:
        writer.extend(record, np.array([0]))
    assert (writer.steps_that_fit() == 0) == writer.needs_leases == needs_leases


@given(steps=st.integers(1, 150), lost=st.integers(0, 3), lookahead=st.integers(1, 6))
def test_a_cut_keeps_every_committed_step_and_no_other(steps, lost, lookahead):
    ring = Ring(replace(SMALL_RING, blocks=100), lookahead=lookahead)
    writer = Writer(ring).step(steps)
    writer.commit()
    writer.step(lost)
    ring.ledger.cut(writer.epoch)
    starts = all_starts(ring, cuts=True)
    assert (len(starts), count_gaps(starts)) == (2 * steps, 0)
    assert ring.ledger.owners() == []


def test_uniform_draws_give_every_transition_the_same_probability():
    ring = Ring()
    Writer(ring).step(900).commit()
    Writer(ring, epoch=2, streams=1).step(9).commit()  # a block with few starts
    sampler, sample, batch = ring.sampler(10_000)
    counts = np.zeros(len(ring.ledger.tree.leaves))
    for _ in range(20):
        sampler.draw()
        counts += np.bincount(sample.slots, minlength=len(counts))
    check_batch(batch)
    counts = counts[counts > 0]
    assert len(counts) == ring.ledger.transitions
    chi_square = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(chi_square - len(counts)) < 4 * np.sqrt(2 * len(counts))
    assert (sample.weights == 1).all()


def test_the_oldest_transitions_go_first_and_the_capacity_holds():
    ring = Ring(replace(SMALL_RING, capacity=200))
    writer = Writer(ring, streams=1)
    for _ in range(30):
        writer.step(50).commit()
        assert ring.ledger.transitions <= 200
    starts = all_starts(ring)
    assert len(starts) > 200 - SMALL_RING.rows_per_block
    assert max(starts)[1] >= writer.environments.observations[0, 1] - 1
    assert count_gaps(starts) == 0
    assert not ring.ledger.out_of_blocks


def test_repeated_stale_and_foreign_commits_change_nothing():
    ring = Ring()
    writer = Writer(ring).step(10)
    stale = writer.writer.progress()
    writer.step(1000).commit()
    before = ring.ledger.entries.copy(), ring.ledger.env_steps
    current = writer.writer.progress()
    block, generation, *_ = current[0]
    ring.ledger.commit(writer.epoch, [*current, *stale])
    ring.ledger.commit(writer.epoch, [BlockRows(block, generation, 10**6, True)])
    ring.ledger.commit(writer.epoch, [BlockRows(-1, 1, 1, True), BlockRows(10**9, 1, 1, True)])
    ring.ledger.commit(99, [BlockRows(block, generation, 40, True)])
    np.testing.assert_array_equal(ring.ledger.entries, before[0])
    assert ring.ledger.env_steps == before[1]


def test_a_silent_writer_keeps_its_blocks_through_many_wraps():
    ring = Ring()
    silent = Writer(ring, epoch=1).step(5)
    Writer(ring, epoch=2).step(2000).commit()
    silent.step(5).commit()
    starts = all_starts(ring)
    assert (101, 0, 0) in starts
    assert count_gaps(starts) == 0


def test_a_new_ledger_carries_on_from_the_memory_alone():
    ring = Ring()
    writer = Writer(ring).step(700)
    old = ring.ledger
    ring.ledger = Ledger(ring.fd, ring.shape, ring.replay.lookahead)
    assert (ring.ledger.transitions, ring.ledger.env_steps) == (old.transitions, old.env_steps)
    assert ring.ledger.bytes_used() == old.bytes_used()
    writer.step(100).commit()
    assert count_gaps(all_starts(ring)) == 0
    assert ring.ledger.env_steps == 1600
    assert (ring.ledger.entries["state"] == LEASED).sum() == 4


def test_drawing_from_an_empty_ring_is_an_error():
    with pytest.raises(ValueError, match="no transition"):
        Ring().sampler(1)[0].draw()
