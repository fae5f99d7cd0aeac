"""Saving a ring, and loading it into another of any shape."""

import os
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringrl.core.spaces import Space
from ringrl.core.specs import ReplaySpec, RingShape
from ringrl.learner.ledger import Ledger
from ringrl.learner.replay_store import Loader, load_replay, save_replay
from ringrl.shm.codec import FIRST
from ringrl.shm.layout import LEASES_PER_STREAM, record_dtype
from ringrl.storage.damage import DamagedError
from ringrl.storage.replay_file import ReplayReader, Rows

from counting import check_batch, count_gaps, length_of, starts_in
from rigs import COUNTING, SMALL_RING, Ring, Writer, read_everything

ROOMY = replace(SMALL_RING, blocks=200)


def priorities_by_start(ring):
    batch, slots = read_everything(ring.ledger, ring.env, ring.replay)
    starts = starts_in(batch)
    assert len(set(starts)) == len(starts) == ring.ledger.transitions
    return dict(zip(starts, ring.ledger.tree.leaves[slots].tolist(), strict=True))


def filled_ring(steps=400, **checker):
    """Returns a wrapped ring with a dead actor's rows, open blocks, and distinct priorities."""
    ring = Ring(priority_exponent=0.5, **checker)
    first, second = Writer(ring, epoch=1), Writer(ring, epoch=2)
    for _ in range(10):
        first.step(steps // 10).commit()
        second.step(steps // 20).commit()
    ring.ledger.cut(first.epoch)
    slots = np.flatnonzero(ring.ledger.tree.leaves)
    ring.ledger.tree.update(slots, (slots / 7 + 1).astype(np.float32))
    return ring


def copy(ring, folder, target):
    save_replay(folder / "replay", ring.ledger, ring.env, ring.replay)
    load_replay(folder / "replay", target.ledger, target.env, target.replay)
    return target


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("replays")


@settings(max_examples=30)
@given(
    steps=st.integers(40, 500),
    lookaheads=st.tuples(st.integers(1, 6), st.integers(1, 6)),
    rows=st.integers(20, 90),
    pages=st.integers(2, 5),
)
def test_another_layout_gets_the_same_transitions_and_priorities(
    folder, steps, lookaheads, rows, pages
):
    ring = filled_ring(steps, lookahead=lookaheads[0])
    shape = RingShape(blocks=200, block_bytes=pages * 4096, rows_per_block=rows)
    target = copy(ring, folder, Ring(shape, lookahead=lookaheads[1], priority_exponent=0.5))
    assert priorities_by_start(ring).items() <= priorities_by_start(target).items()
    ring.ledger.cut(2)  # as loading has done to the open blocks
    assert priorities_by_start(ring).keys() == priorities_by_start(target).keys()
    check_batch(target.everything(), cuts=True)
    again = copy(target, folder, Ring(ROOMY, lookahead=lookaheads[1], priority_exponent=0.5))
    assert priorities_by_start(again) == priorities_by_start(target)


@pytest.mark.parametrize("lookahead", [1, 6])
def test_loading_reads_each_chunk_once(folder, monkeypatch, lookahead):
    offsets, read = [], ReplayReader._read_frame
    monkeypatch.setattr(
        ReplayReader, "_read_frame", lambda r, at: offsets.append(at) or read(r, at)
    )
    copy(filled_ring(lookahead=4), folder, Ring(ROOMY, lookahead=lookahead))
    assert len(offsets) == len(set(offsets)) > 5


def test_loading_cuts_no_window_short_at_a_blocks_edge(folder):
    ring = Ring(ROOMY, lookahead=1)
    writer = Writer(ring, streams=1).step(500)
    while writer.environments.episode_steps[0]:
        writer.step()
    writer.commit()
    check_batch(copy(ring, folder, Ring(ROOMY, lookahead=6)).everything(), cuts=False)


@pytest.mark.parametrize("smaller", [{"blocks": 12}, {"blocks": 200, "capacity": 300}])
def test_a_smaller_ring_keeps_the_newest_of_every_stream(folder, smaller):
    ring = Ring(ROOMY)
    Writer(ring, streams=3).step(600).commit()
    ring.ledger.cut(1)
    saved = sorted(priorities_by_start(ring))
    target = copy(ring, folder, Ring(replace(SMALL_RING, **smaller)))
    kept = sorted(priorities_by_start(target))
    for identity in (101, 102, 103):
        own = [start for start in kept if start[0] == identity]
        assert 40 < len(own) < 200
        assert own == [start for start in saved if start[0] == identity][-len(own) :]
    Writer(target, epoch=5).step(600).commit()
    assert {identity for identity, _, _ in priorities_by_start(target)} == {501, 502}


def test_a_longer_history_drops_only_the_starts_that_lack_it(folder):
    ring = filled_ring(history=1)
    ring.ledger.cut(2)
    replay = replace(ring.replay, history=5)
    target = copy(ring, folder, Ring(ROOMY, replay=replay))
    before, after = priorities_by_start(ring), priorities_by_start(target)
    assert after.items() <= before.items()
    assert 0 < len(before) - len(after) <= 4 * 4
    steps = target.everything().frames[:, :5, 2].numpy()
    assert (steps == np.maximum(steps[:, 4:] + np.arange(-4, 1), 0)).all()


@pytest.mark.parametrize("exponent", [0, 0.25, 1])
def test_priorities_follow_a_new_exponent(folder, exponent):
    ring = filled_ring()
    after = priorities_by_start(copy(ring, folder, Ring(ROOMY, priority_exponent=exponent)))
    for start, priority in priorities_by_start(ring).items():
        assert after[start] == pytest.approx(priority ** (exponent / 0.5), rel=1e-5)


@given(place=st.floats(0, 0.999), truncate=st.booleans(), bit=st.integers(0, 7))
def test_any_damage_is_noticed(folder, place, truncate, bit):
    path = folder / "whole"
    if not path.exists():
        ring = filled_ring(40)
        save_replay(path, ring.ledger, ring.env, ring.replay)
    data = bytearray(path.read_bytes())
    position = int(place**3 * len(data))  # mostly among the headers
    data[position] ^= 1 << bit
    (folder / "damaged").write_bytes(data[:position] if truncate else data)
    target = Ring(ROOMY)
    with pytest.raises(DamagedError):
        load_replay(folder / "damaged", target.ledger, target.env, target.replay)


class Killed(BaseException):
    pass


def kill_at_line(number, call):
    """Interrupts `call` once it has run `number` lines of the ledger. False if it ends first."""

    def trace(frame, event, _):
        nonlocal number
        if not frame.f_code.co_filename.endswith("ledger.py"):
            return None
        if event == "line" and (number := number - 1) < 0:
            raise Killed
        return trace

    sys.settrace(trace)
    try:
        call()
    except Killed:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("actor_dies_too", [False, True])
def test_a_learner_may_be_killed_at_any_line_of_the_ledger(actor_dies_too):
    shape = replace(SMALL_RING, blocks=5)
    ring = Ring(shape)
    writer = Writer(ring, streams=1).step(150)
    while not writer.writer.needs_leases:
        writer.step()
    steps, progress = int(ring.ledger.env_steps), writer.writer.progress()
    memory = os.pread(ring.fd, ring.ledger.layout.total_bytes, 0)

    def commit():  # closes a block, and evicts one
        ring.ledger.commit(1, progress)
        ring.ledger.lease_up_to(1, LEASES_PER_STREAM)

    for line in range(10_000):
        os.pwrite(ring.fd, memory, 0)
        ring.ledger.rebuild()
        was_killed = kill_at_line(line, commit)
        ring.ledger = Ledger(ring.fd, shape, ring.replay.lookahead)
        if not actor_dies_too:
            commit()
        kill_at_line(line % 40, lambda: ring.ledger.cut(1))
        ring.ledger = Ledger(ring.fd, shape, ring.replay.lookahead)
        ring.ledger.cut(1)

        check_batch(ring.everything(), cuts=True)
        starts = priorities_by_start(ring)
        assert (count_gaps(starts), ring.ledger.tree.total) == (0, len(starts))
        _, episode, step = max(starts)
        assert ring.ledger.env_steps == sum(length_of(101, e) for e in range(episode)) + step + 1
        assert ring.ledger.env_steps >= steps
        if not was_killed:
            break
    assert 50 < line < 1000


@pytest.mark.slow
def test_a_replay_of_over_4_gib(tmp_path):
    env = replace(COUNTING, observation=Space((1 << 17,), "int64"))
    shape = RingShape(blocks=300, block_bytes=17 << 20, rows_per_block=16)
    ring = Ring(shape, env, ReplaySpec())
    records = np.zeros(1, record_dtype(env, ring.replay))

    def rows():
        for row in range(4400):
            records["observation"] = row
            yield Rows(records, np.array([0 if row else FIRST]), 0)

    Loader(ring.ledger, env, ring.replay).write_stream(rows())
    save_replay(tmp_path / "replay", ring.ledger, env, ring.replay)
    assert (tmp_path / "replay").stat().st_size > 4 << 30
    ring.ledger.clear()
    assert load_replay(tmp_path / "replay", ring.ledger, env, ring.replay) == 4399
    (tmp_path / "replay").unlink()
    sampler, _, batch = ring.sampler(64)
    sampler.draw()
    assert (batch.frames[:, 1] == batch.frames[:, 0, :1] + 1).all()
    assert batch.frames.max() > 4096
