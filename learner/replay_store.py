"""Saving the ring's transitions with their priorities, and writing rows back into a ring."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ringrl.core.spaces import Array
from ringrl.core.specs import EnvSpec, ReplaySpec
from ringrl.core.system import heartbeat
from ringrl.learner.ledger import Ledger
from ringrl.shm.codec import CONTEXT, ENDED, FIRST, OFF_STRIDE
from ringrl.shm.layout import LEASES_PER_STREAM, as_words, record_dtype
from ringrl.shm.writer import RingWriter
from ringrl.storage.damage import DamagedError
from ringrl.storage.replay_file import ReplayWriter, Rows, open_replay

_BLOCKS_PER_AGE = 1 << 20


def save_replay(path: Path, ledger: Ledger, env: EnvSpec, replay: ReplaySpec) -> None:
    """No block is leased during a save, since this thread does the leasing. Actors may append."""
    table_rows = ledger.layout.shape.rows_per_block
    numbers: defaultdict[tuple[int, int], int] = defaultdict(itertools.count().__next__)
    with path.open("wb") as file:
        writer = ReplayWriter(file, env, replay)
        for block in ledger.blocks_by_age():
            entry = ledger.entries[block]
            stream = numbers[name := (int(entry["owner"]), int(entry["stream"]))]
            if entry["precedes_gap"]:  # A stream in the file is unbroken.
                del numbers[name]
            leaves = ledger.tree.leaves[block * table_rows :][:table_rows]
            words, rows = ledger.blocks[block], entry["rows"]
            writer.add(stream, entry["serial"], words, table_rows, rows, leaves[leaves > 0])
            heartbeat.beat()
        writer.finish()


def load_replay(path: Path, ledger: Ledger, env: EnvSpec, replay: ReplaySpec) -> int:
    """Returns the number of transitions read. A ring that is too small keeps the newest."""
    loader = Loader(ledger, env, replay)
    with open_replay(path) as reader:
        if reader.record != record_dtype(env, replay):
            raise DamagedError(path, "its rows are those of another run")
        # Stored priorities were raised to the saving run's exponent. Uniform sampling stored ones.
        power = replay.priority_exponent / (reader.priority_exponent or 1)
        for stream in reader.streams():
            rows, priorities = reader.rows_and_priorities(stream)
            loader.write_stream(rows, (saved**power for saved in priorities))
    return loader.transitions


class Loader:
    """Writes streams into the ring one after another, with the writer that actors use.

    Their blocks are evicted by the age of their rows, and not in the order of writing.
    """

    def __init__(self, ledger: Ledger, env: EnvSpec, replay: ReplaySpec) -> None:
        self._ledger, self._env, self._replay = ledger, env, replay
        self._owners = itertools.count(-1, -1)  # no actor has these epochs
        self._newest_age = 0
        self.transitions = 0

    def write_stream(self, pieces: Iterable[Rows], priorities: Iterable[Array] = ()) -> None:
        ledger, owner = self._ledger, next(self._owners)
        writer = RingWriter(ledger.fd, ledger.layout.shape, self._env, self._replay, streams=1)
        queue = _PriorityQueue(iter(priorities), ledger)
        age = None
        lacking_history = self._replay.past - 1
        for rows in pieces:
            if rows.age != age:
                age = rows.age
                self._newest_age = max(self._newest_age, age)
                ledger.set_clock(age * _BLOCKS_PER_AGE)
            # A stream that begins inside an episode may have been saved with a shorter history.
            for row in range(min(lacking_history, len(rows.flags))):
                if rows.flags[row] & FIRST:
                    lacking_history = 0
                    break
                lacking_history -= 1
                if not rows.flags[row] & (CONTEXT | ENDED):
                    rows.flags[row] |= CONTEXT
                    queue.take(0 if rows.flags[row] & OFF_STRIDE else 1)
            words, written = as_words(rows.records), 0
            while (written := writer.extend(words, rows.flags, done=written)) < len(words):
                ledger.commit(owner, writer.progress(), queue.take)
                writer.hold(ledger.lease_up_to(owner, LEASES_PER_STREAM))
            heartbeat.beat()
        ledger.commit(owner, writer.progress(), queue.take)
        ledger.cut(owner, queue.take)
        ledger.set_clock((self._newest_age + 1) * _BLOCKS_PER_AGE)
        self.transitions += queue.taken


class _PriorityQueue:
    """A stream's saved priorities in order, followed by the priority of a new window start."""

    def __init__(self, saved: Iterator[Array], ledger: Ledger) -> None:
        self._saved, self._ledger = saved, ledger
        self._waiting = np.zeros(0, np.float32)
        self.taken = 0

    def take(self, count: int) -> Array:
        while len(self._waiting) < count:
            if (more := next(self._saved, None)) is None:
                more = np.full(count, self._ledger.max_priority, np.float32)
            self._ledger.note_priority(float(more.max(initial=0)))
            self._waiting = np.concatenate([self._waiting, more])
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        self.taken += count
        return taken
