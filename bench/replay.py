"""The ring by itself: how fast it takes and gives transitions, and what each costs."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ringrl.bench.recording import Recording
from ringrl.launcher.jobs import RowCosts
from ringrl.launcher.ring_sizing import RingSizer, ring_bytes
from ringrl.learner.ledger import Ledger
from ringrl.learner.replay_store import load_replay, save_replay
from ringrl.learner.sampler import Sample, Sampler
from ringrl.shm.codec import append_row, words_used
from ringrl.shm.layout import LEASES_PER_STREAM, WORD_BYTES, as_words
from ringrl.shm.memory import reserve
from ringrl.shm.writer import RingWriter
from ringrl.specs import ReplaySpec

STREAMS = 8
_STEPS_PER_COMMIT = 8


def calls_per_s(call: Callable[[], object], duration_s: float) -> float:
    calls, began_s = 0, time.perf_counter()
    while (elapsed_s := time.perf_counter() - began_s) < duration_s:
        call()
        calls += 1
    return calls / elapsed_s


class RecordedRing:
    """A ring sized as a run's would be, and written as by an actor with eight environments."""

    def __init__(self, recording: Recording, replay: ReplaySpec, capacity: int) -> None:
        self._recording, self._replay = recording, replay
        shape = RingSizer(_row_costs(recording), replay, STREAMS).for_capacity(capacity)
        self._fd = reserve("ringrl-bench", ring_bytes(shape))
        self.ledger = Ledger(self._fd, shape, replay.lookahead)
        self._writer = RingWriter(self._fd, shape, recording.env, replay, STREAMS)
        self._words, self._recorded_words = map(as_words, (self._writer.records, recording.records))
        self._row = 0
        self._commit()
        while self.ledger.env_steps < capacity:
            self._write()

    def close(self) -> None:
        os.close(self._fd)

    def inserts_per_s(self, duration_s: float) -> float:
        before, began_s = self.ledger.env_steps, time.perf_counter()
        calls_per_s(self._write, duration_s)
        return (self.ledger.env_steps - before) / (time.perf_counter() - began_s)

    def samples_per_s(self, batch_size: int, duration_s: float) -> float:
        """Where sampling is prioritized, writing the priorities back is included."""
        rng = np.random.default_rng(0)
        sampler = Sampler(self.ledger, Sample(self._recording.env, self._replay, batch_size), rng)
        priorities = rng.random(batch_size)

        def sample() -> None:
            sampler.draw()
            if self._replay.priority_exponent:
                sampler.update_priorities(priorities)

        return batch_size * calls_per_s(sample, duration_s)

    def save_and_load_s(self) -> tuple[float, float]:
        """To the disk of the temporary folder and back, past the page cache."""
        env, replay = self._recording.env, self._replay
        with tempfile.TemporaryDirectory(prefix="ringrl-bench-") as folder:
            path, began_s = Path(folder, "replay"), time.perf_counter()
            save_replay(path, self.ledger, env, replay)
            saved_s = time.perf_counter()
            fd = reserve("ringrl-bench", self.ledger.layout.total_bytes)
            try:
                load_replay(
                    path, Ledger(fd, self.ledger.layout.shape, replay.lookahead), env, replay
                )
            finally:
                os.close(fd)
            return saved_s - began_s, time.perf_counter() - saved_s

    def _write(self) -> None:
        for _ in range(_STEPS_PER_COMMIT):
            if not self._writer.has_room():
                self._commit()
            self._words[:] = self._recorded_words[self._row]
            self._writer.append(np.full(STREAMS, self._recording.flags[self._row]))
            self._row = (self._row + 1) % len(self._recorded_words)
        self._commit()

    def _commit(self) -> None:
        self.ledger.commit(1, self._writer.progress())
        self._writer.hold(self.ledger.lease_up_to(1, LEASES_PER_STREAM * STREAMS))


def _row_costs(recording: Recording) -> RowCosts:
    words = as_words(recording.records[:512])
    rows = len(words)
    block = np.zeros(rows + words.size, np.int64)
    for row in range(rows):
        append_row(block, rows, row, words[row], words[row - 1], 0)
    encoded = words_used(block, rows, rows) - words_used(block, rows, 1)
    return RowCosts(
        raw_bytes=recording.records.itemsize,
        typical_bytes=encoded * WORD_BYTES / (rows - 1),
        rows_per_step=len(recording.flags) / recording.transitions,
    )
