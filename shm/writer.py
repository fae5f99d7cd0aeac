"""An actor's side of the ring: it appends its streams' rows to leased blocks.

Invariants:
1. A leased block has one writer, which only appends, and never touches the block once it is closed.
2. A new block begins with a copy of the rows that unfinished windows need from the previous block.
3. `progress` reports a closed block together with its successor, so every window is in one of them.

A writer that is killed at any point therefore leaves only bytes that nobody reads.
"""

import itertools
from collections import deque

import numpy as np

from ringrl.core.spaces import Array
from ringrl.core.specs import BlockRows, EnvSpec, Lease, ReplaySpec, RingShape
from ringrl.shm.codec import (
    CONTEXT,
    COPIED,
    NO_ROW,
    append_row,
    copy_words,
    decode_rows,
    flags_of,
    words_used,
)
from ringrl.shm.kernel import Int, Ints, Ints2, kernel, prefetch
from ringrl.shm.layout import WORD_BYTES, RingLayout, record_dtype
from ringrl.shm.memory import BlockMappings
from ringrl.shm.windows import frontier_of, oldest_row_of

ROWS_PER_STEP = 2
"""The most rows that one step adds to a stream: a final observation and the next first one."""
_GENERATION, _ROWS = map(BlockRows._fields.index, ("generation", "rows"))


class RingWriter:
    def __init__(
        self, fd: int, shape: RingShape, env: EnvSpec, replay: ReplaySpec, streams: int
    ) -> None:
        self.record = record = record_dtype(env, replay)
        self._layout = RingLayout(shape)
        self._replay = replay
        self._table_rows = shape.rows_per_block
        data_bytes = shape.block_bytes - self._table_rows * WORD_BYTES
        raw_rows = min(self._table_rows, data_bytes // record.itemsize)
        self._steps_per_block = (raw_rows - (replay.window - 1)) // ROWS_PER_STEP
        if self._steps_per_block < 1:
            least_rows = replay.window - 1 + ROWS_PER_STEP
            raise ValueError(f"a block must have room for {least_rows} raw rows")

        self._previous = np.zeros((streams, record.itemsize // WORD_BYTES), np.int64)
        self._unfinished = np.zeros((replay.window, self._previous.shape[1]), np.int64)
        self._mappings = BlockMappings(fd, streams, shape.block_bytes)
        # A stream with no block yet looks like one whose block is full.
        self._rows = np.full(streams, self._table_rows)

        self._open = np.zeros((streams, len(BlockRows._fields)), np.int64)
        """Each stream's open block, as `BlockRows`. Its generation is 0 until it has one."""
        self._opened = 0
        self._spare: deque[Lease] = deque()
        self._closed: list[BlockRows] = []
        self._held = np.zeros((0, len(Lease._fields)), np.int64)
        self._has_used_spare = False
        """Whether a spare block has been opened since the last call of `progress`."""

    @property
    def needs_leases(self) -> bool:
        return self._has_used_spare and (
            2 * len(self._spare) < len(self._rows) or not self.steps_that_fit()
        )

    def hold(self, leases: Array) -> None:
        """Takes the learner's full table of this writer's leases. New blocks become spares. A
        closed block that is no longer listed has been committed, and is forgotten."""
        if np.array_equal(leases, self._held):
            return
        keys = _keys(leases)
        self._spare.extend(map(Lease._make, leases[~np.isin(keys, _keys(self._held))].tolist()))
        self._held = leases
        if self._closed:
            is_listed = np.isin(_keys(np.array(self._closed)), keys)
            self._closed = list(itertools.compress(self._closed, is_listed))

    def steps_that_fit(self) -> int:
        """Returns the number of steps that every stream can write without a new lease."""
        if len(self._spare) >= len(self._rows):
            return self._steps_per_block
        blocks, record_words = self._mappings.words, self._previous.shape[1]
        left, spares = np.empty_like(self._rows), len(self._spare)
        _count_raw_rows_left(blocks, self._table_rows, self._rows, record_words, left)
        left.partition(spares)  # The fullest blocks can each be followed by a spare.
        return min(int(left[spares]) // ROWS_PER_STEP, self._steps_per_block)

    def extend(
        self, records: Array, flags: Array, streams: Array | None = None, *, done: int = 0
    ) -> int:
        """Appends `records[done:]`, each to its stream, or to stream 0 if `streams` is None.

        `records` is [rows, words]. Writing stops early if no spare block is left. Returns the
        index of the first record that was not written.
        """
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
            self._has_used_spare = True

    def progress(self) -> Array:
        """Returns the row counts that the learner may not have committed yet, as a table with the
        columns of `BlockRows`. Sending them twice does no harm."""
        self._has_used_spare = False
        self._open[:, _ROWS] = self._rows
        table = self._open[self._open[:, _GENERATION] > 0]
        return np.concatenate([self._closed, table]) if self._closed else table

    def _open_next_block(self, stream: int) -> None:
        lease = self._spare.popleft()
        block, last = self._mappings.words[stream], BlockRows._make(self._open[stream].tolist())
        flags = np.zeros(0, np.int64)
        if last.generation:
            self._closed.append(last._replace(rows=int(self._rows[stream]), closed=True))
            flags = self._read_unfinished(block, int(self._rows[stream]))
        self._mappings.map_block(stream, self._layout.block_offset(lease.block))
        _append_copies(block, self._table_rows, self._unfinished, flags)
        self._open[stream] = BlockRows(*lease, 0, False, stream, self._opened)
        self._opened += 1
        self._rows[stream] = len(flags)

    def _read_unfinished(self, block: Array, rows: int) -> Array:
        """Decodes the rows that unfinished windows need, and returns the flags for their copies."""
        frontier = frontier_of(block, rows, self._replay.lookahead)
        oldest = oldest_row_of(block, frontier, self._replay.past) if frontier < rows else rows
        decode_rows(block, self._table_rows, oldest, self._unfinished[: rows - oldest])
        return _flags_for_copies(block, oldest, frontier, rows)


def _keys(table: Array) -> Array:
    """Makes one number of each line's block and generation."""
    keys: Array = table[:, 0] + (table[:, _GENERATION] << 32)
    return keys


@kernel(Ints, Int, Ints2, Ints, allocates=False)
def _append_copies(block: Array, table_rows: int, records: Array, flags: Array) -> None:
    for row, row_flags in enumerate(flags):
        append_row(block, table_rows, row, records[row], records[row - 1], row_flags)


@kernel(Ints, Int, Int, Int)
def _flags_for_copies(block: Array, oldest: int, frontier: int, rows: int) -> Array:
    flags = np.empty(rows - oldest, np.int64)
    for row in range(oldest, rows):
        flags[row - oldest] = flags_of(block, row) | COPIED | (CONTEXT if row < frontier else 0)
    return flags


@kernel(Ints2, Int, Ints, Ints2, Ints2, Ints, Ints, Int, allocates=False)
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
    """Appends the records from `first` on while they fit, and returns the index of the next."""
    # Each stream's end has left the caches since the last step. Prefetching overlaps the misses.
    soon = streams[first : first + len(rows)]
    for s in soon:
        prefetch(blocks[s], rows[s])
    for s in soon:
        if rows[s] < table_rows:
            prefetch(blocks[s], words_used(blocks[s], table_rows, rows[s]))
    for i in range(first, len(records)):
        if flags[i] == NO_ROW:
            continue
        s = streams[i]
        if not append_row(blocks[s], table_rows, rows[s], records[i], previous[s], flags[i]):
            return i
        copy_words(previous[s], records[i])
        rows[s] += 1
    return len(records)


@kernel(Ints2, Int, Ints, Int, Ints, allocates=False)
def _count_raw_rows_left(
    blocks: Array, table_rows: int, rows: Array, record_words: int, left: Array
) -> None:
    for i in range(len(rows)):
        left[i] = table_rows - rows[i]
        if left[i]:
            free_words = blocks.shape[1] - words_used(blocks[i], table_rows, rows[i])
            left[i] = min(left[i], free_words // record_words)
