"""An actor's side of the ring: appending its streams' rows to leased blocks.

Invariants:
1. A leased block has one writer, which only appends, and never touches it again once closed.
2. A new block opens with a copy of the rows that unfinished windows need from the one before.
3. `progress` reports a closed block together with its successor, so a window is in one of them.

So a writer killed at any point leaves only bytes that nobody reads.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from ringrl.core.spaces import Array
from ringrl.core.specs import BlockRows, EnvSpec, Lease, ReplaySpec, RingShape
from ringrl.shm.codec import (
    CONTEXT,
    COPIED,
    append_row,
    copy_words,
    decode_rows,
    flags_of,
    words_used,
)
from ringrl.shm.kernel import Bools, Int, Ints, Ints2, kernel, prefetch
from ringrl.shm.layout import WORD_BYTES, RingLayout, as_words, record_dtype
from ringrl.shm.memory import BlockMappings
from ringrl.shm.windows import frontier_of, oldest_row_of

ROWS_PER_STEP = 2
"""The most that one step adds to a stream: a final observation and the next episode's first."""


class RingWriter:
    def __init__(
        self, fd: int, shape: RingShape, env: EnvSpec, replay: ReplaySpec, streams: int
    ) -> None:
        record = record_dtype(env, replay)
        self._layout = RingLayout(shape)
        self._replay = replay
        self._table_rows = shape.rows_per_block
        least_rows = replay.window - 1 + ROWS_PER_STEP
        data_bytes = shape.block_bytes - self._table_rows * WORD_BYTES
        if self._table_rows < least_rows or data_bytes < least_rows * record.itemsize:
            raise ValueError(f"a block must have room for {least_rows} raw rows")

        self.records = np.zeros(streams, record)
        """Fill one for each stream, then `append`."""
        self._words = as_words(self.records)
        self._previous = np.zeros_like(self._words)
        self._unfinished = np.zeros((replay.window, self._words.shape[1]), np.int64)
        self._mappings = BlockMappings(fd, streams, shape.block_bytes)
        # A stream with no block yet looks like one whose block is full.
        self._rows = np.full(streams, self._table_rows)
        self._waiting = np.zeros(streams, bool)

        self._open: dict[int, tuple[Lease, int]] = {}
        """Each stream's lease, and its serial."""
        self._opened = 0
        self._spare: deque[Lease] = deque()
        self._closed: list[BlockRows] = []
        self._held: set[Lease] = set()
        self.needs_leases = False
        """Whether a spare was used up since the last `progress`."""

    def hold(self, leases: Sequence[Lease]) -> None:
        """Takes the learner's list of all that is leased to this writer. New blocks become
        spares; a closed block that is no longer listed has been committed."""
        self._spare.extend(lease for lease in leases if lease not in self._held)
        self._held = set(leases)
        self._closed = [closed for closed in self._closed if closed[:2] in self._held]

    def has_room(self) -> bool:
        """Whether one more step of every stream is sure to fit."""
        if len(self._spare) >= len(self._rows):
            return True
        record_words = self._words.shape[1]
        nearly_full = _count_nearly_full(
            self._mappings.words, self._table_rows, self._rows, record_words
        )
        return nearly_full <= len(self._spare)

    def append(self, flags: Array, streams: Array | bool = True) -> None:
        """Appends `records` to the streams that the mask picks. Ask `has_room` first."""
        self._waiting[:] = streams
        if not self._append_waiting(flags):
            for stream in np.flatnonzero(self._waiting).tolist():
                self._open_next_block(stream)
            self._append_waiting(flags)
            self.needs_leases = True

    def extend(self, records: Array, flags: Array, done: int, streams: Array | None = None) -> int:
        """Appends `records[done:]`, which are words, each to its stream, or else to the first.
        Stops where that needs a lease, and gives how many are done by then."""
        streams = np.zeros(len(records), np.int64) if streams is None else streams
        while True:
            done = _append_in_order(
                self._mappings.words,
                self._table_rows,
                self._rows,
                records,
                self._previous,
                flags,
                streams,
                done,
            )
            if done == len(records) or not self._spare:
                return done
            self._open_next_block(int(streams[done]))
            self.needs_leases = True

    def progress(self) -> list[BlockRows]:
        """All that the learner may not have committed yet. Sending it twice does no harm."""
        self.needs_leases = False
        return self._closed + [self._progress_of(stream, closed=False) for stream in self._open]

    def _progress_of(self, stream: int, closed: bool) -> BlockRows:
        lease, serial = self._open[stream]
        return BlockRows(*lease, int(self._rows[stream]), closed, stream, serial)

    def _append_waiting(self, flags: Array) -> bool:
        return _append_to_streams(
            self._mappings.words,
            self._table_rows,
            self._rows,
            self._words,
            self._previous,
            flags,
            self._waiting,
        )

    def _open_next_block(self, stream: int) -> None:
        lease = self._spare.popleft()
        block = self._mappings.words[stream]
        flags = np.zeros(0, np.int64)
        if stream in self._open:
            self._closed.append(self._progress_of(stream, closed=True))
            flags = self._read_unfinished(block, int(self._rows[stream]))
        self._mappings.show(stream, self._layout.block_offset(lease.block))
        for row, row_flags in enumerate(flags.tolist()):
            record, previous = self._unfinished[row], self._unfinished[row - 1]
            append_row(block, self._table_rows, row, record, previous, row_flags)
        self._open[stream] = lease, self._opened
        self._opened += 1
        self._rows[stream] = len(flags)

    def _read_unfinished(self, block: Array, rows: int) -> Array:
        """Decodes the rows that incomplete windows need, and gives the flags for their copies."""
        frontier = frontier_of(block, rows, self._replay.lookahead)
        oldest = oldest_row_of(block, frontier, self._replay.past) if frontier < rows else rows
        decode_rows(block, self._table_rows, oldest, self._unfinished[: rows - oldest])
        return _flags_for_copies(block, oldest, frontier, rows)


@kernel(Ints, Int, Int, Int)
def _flags_for_copies(block: Array, oldest: int, frontier: int, rows: int) -> Array:
    flags = np.empty(rows - oldest, np.int64)
    for row in range(oldest, rows):
        flags[row - oldest] = flags_of(block, row) | COPIED | (CONTEXT if row < frontier else 0)
    return flags


@kernel(Ints2, Int, Ints, Ints2, Ints2, Ints, Bools)
def _append_to_streams(
    blocks: Array,
    table_rows: int,
    rows: Array,
    records: Array,
    previous: Array,
    flags: Array,
    waiting: Array,
) -> bool:
    """Clears `waiting` where the row fitted. True if all did."""
    # Each stream's end has left the caches since the last step. Asked for together, they overlap.
    for i in range(len(rows)):
        prefetch(blocks[i], rows[i])
    for i in range(len(rows)):
        if waiting[i] and rows[i] < table_rows:
            prefetch(blocks[i], words_used(blocks[i], table_rows, rows[i]))
    all_fitted = True
    for i in range(len(rows)):
        if not waiting[i]:
            continue
        if append_row(blocks[i], table_rows, rows[i], records[i], previous[i], flags[i]):
            copy_words(previous[i], records[i])
            rows[i] += 1
            waiting[i] = False
        else:
            all_fitted = False
    return all_fitted


@kernel(Ints2, Int, Ints, Ints2, Ints2, Ints, Ints, Int)
def _append_in_order(
    blocks: Array,
    table_rows: int,
    rows: Array,
    records: Array,
    previous: Array,
    flags: Array,
    streams: Array,
    first: int,
) -> int:
    """Appends the records from `first` on while they fit, and gives the index of the next."""
    for i in range(first, len(records)):
        s = streams[i]
        if not append_row(blocks[s], table_rows, rows[s], records[i], previous[s], flags[i]):
            return i
        copy_words(previous[s], records[i])
        rows[s] += 1
    return len(records)


@kernel(Ints2, Int, Ints, Int)
def _count_nearly_full(blocks: Array, table_rows: int, rows: Array, record_words: int) -> int:
    """The streams whose block might not hold another step."""
    nearly_full = 0
    for i in range(len(rows)):
        nearly_full += (
            rows[i] + ROWS_PER_STEP > table_rows
            or words_used(blocks[i], table_rows, rows[i]) + ROWS_PER_STEP * record_words
            > blocks.shape[1]
        )
    return nearly_full
