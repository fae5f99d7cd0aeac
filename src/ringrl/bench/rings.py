"""A full ring in this process, filled from recorded rows. This needs only numpy and numba."""

import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ringrl.bench.timing import calls_per_s
from ringrl.core.spaces import Array
from ringrl.core.specs import BlockRows, EnvSpec, Lease, ReplaySpec, RingShape
from ringrl.learner.ledger import Ledger
from ringrl.learner.replay_store import load_replay, save_replay
from ringrl.learner.sampler import Sample, Sampler
from ringrl.shm.codec import FIRST, append_row, words_used
from ringrl.shm.layout import LEASES_PER_STREAM, WORD_BYTES, as_words
from ringrl.shm.memory import reserve
from ringrl.shm.writer import RingWriter
from ringrl.supervisor.jobs import RowCosts
from ringrl.supervisor.plan.ring_sizing import RingSizer, ring_bytes

STREAMS = 8
_LEAST_WRITTEN_BLOCKS = 4


@dataclass(frozen=True)
class Recording:
    """One environment's rows. The last row ends an episode, so the recording can be looped."""

    env: EnvSpec
    records: Array
    flags: Array

    def stacks(self, first: int, count: int) -> Array:
        """Returns frame stacks as other libraries store them: [count, frame stack, *shape]."""
        rows = first + np.arange(count)[:, None] + np.arange(self.env.frame_stack)
        stacks: Array = self.records["observation"][rows % len(self.records)]
        return stacks

    def ring_shape(self, replay: ReplaySpec, capacity: int, streams: int = STREAMS) -> RingShape:
        """Returns the shape that a run would plan, with a smaller margin for worse compression."""
        words, rows = as_words(self.records), len(self.records)
        block = np.zeros(rows + words.size, np.int64)
        for row in range(rows):
            append_row(block, rows, row, words[row], words[row - 1], 0)
        encoded = words_used(block, rows, rows) - words_used(block, rows, 1)
        costs = RowCosts(
            raw_bytes=self.records.itemsize,
            typical_bytes=encoded * WORD_BYTES / (rows - 1),
            rows_per_step=rows / int(np.count_nonzero(self.flags & FIRST == 0)),
        )
        return RingSizer(costs, replay, streams).for_capacity(capacity, margin=1.05)


class RecordedRing:
    """A ring whose first blocks are written from a recording, and copied to fill the rest."""

    def __init__(self, recording: Recording, replay: ReplaySpec, capacity: int) -> None:
        self.env, self.replay = recording.env, replay
        shape = recording.ring_shape(replay, capacity)
        self._fd = reserve("ringrl-bench", ring_bytes(shape))
        self.ledger = ledger = Ledger(self._fd, shape, replay.lookahead)
        written = self._write(recording)
        while ledger.env_steps < capacity:
            source = written[ledger.env_steps // shape.rows_per_block % len(written)]
            (lease,) = map(Lease._make, ledger.lease_up_to(owner=2, count=1).tolist())
            os.pwrite(self._fd, source[0], ledger.layout.block_offset(lease.block))
            ledger.commit(2, [BlockRows(*lease, source[1], closed=True)])

    def close(self) -> None:
        self.ledger.close()
        os.close(self._fd)

    def bytes_per_transition(self) -> float:
        return self.ledger.bytes_used() / self.ledger.transitions

    def samples_per_s(self, replay: ReplaySpec, batch_size: int, duration_s: float) -> float:
        """Prioritized sampling includes the time to write the priorities back."""
        rng = np.random.default_rng()
        sampler = Sampler(self.ledger, Sample(self.env, replay, batch_size), rng)
        priorities = rng.random(batch_size)

        def sample() -> None:
            sampler.draw()
            if replay.priority_exponent:
                sampler.update_priorities(priorities)

        return batch_size * calls_per_s(sample, duration_s)

    def save_and_load_s(self) -> tuple[float, float]:
        """Times a save to the temporary folder's disk and a load, bypassing the page cache."""
        env, replay, layout = self.env, self.replay, self.ledger.layout
        with tempfile.TemporaryDirectory(prefix="ringrl-bench-") as folder:
            path, began_s = Path(folder, "replay"), time.perf_counter()
            save_replay(path, self.ledger, env, replay)
            saved_s = time.perf_counter()
            fd = reserve("ringrl-bench", layout.total_bytes)
            try:
                load_replay(path, Ledger(fd, layout.shape, replay.lookahead), env, replay)
            finally:
                os.close(fd)
            return saved_s - began_s, time.perf_counter() - saved_s

    def _write(self, recording: Recording) -> list[tuple[bytes, int]]:
        """Returns each closed block's bytes and its number of rows."""
        ledger, words = self.ledger, as_words(recording.records)
        writer = RingWriter(self._fd, ledger.layout.shape, self.env, self.replay, streams=1)
        while len(ledger.blocks_by_age()) <= _LEAST_WRITTEN_BLOCKS:
            done = 0
            while (done := writer.extend(words, recording.flags, done=done)) < len(words):
                ledger.commit(1, writer.progress())
                writer.hold(ledger.lease_up_to(1, LEASES_PER_STREAM))
        closed = ledger.blocks_by_age()[:-1]
        return [(ledger.blocks[b].tobytes(), int(ledger.entries[b]["rows"])) for b in closed]
