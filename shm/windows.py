"""Finds the rows of a block at which windows start, and gathers those windows into a batch.

A start is a row from which a step was taken, so a final observation is never a start. A start's
window is complete once `lookahead` rows follow it or its episode has ended. The start belongs to
the block in which that first happens, so each transition is in exactly one block. With a stride,
only some of the transitions are starts.
"""

import numpy as np

from ringrl.core.spaces import Array
from ringrl.shm.codec import (
    CONTEXT,
    COPIED,
    ENDED,
    FIRST,
    OFF_STRIDE,
    TERMINATED,
    decode_and_prefetch,
    flags_of,
    prefetch_changes,
    prefetch_headers,
)
from ringrl.shm.kernel import (
    Bools,
    Float,
    Floats32_2,
    Int,
    Ints,
    Ints2,
    Ints3,
    ReadOnlyInts,
    ReadOnlyInts2,
    inline,
    kernel,
)

SPAN_WORDS = 4
NO_STEP = FIRST | COPIED
"""A row with one of these flags adds no environment step to its stream."""
NO_TRANSITION = ENDED | CONTEXT


@kernel(ReadOnlyInts, Int, Int, allocates=False)
def frontier_of(block: Array, rows: int, lookahead: int) -> int:
    """Returns the first row whose window is not yet complete."""
    frontier = rows
    while frontier > max(rows - lookahead, 0) and not flags_of(block, frontier - 1) & ENDED:
        frontier -= 1
    return frontier


@kernel(ReadOnlyInts, Int, Int, allocates=False)
def oldest_row_of(block: Array, start: int, history: int) -> int:
    """Returns the first row of a start's history, which never reaches back before its episode."""
    row = start
    while row > start - history + 1 and not flags_of(block, row) & FIRST:
        row -= 1
    return row


# A wide actor commits thousands of blocks at once, so each of these takes the indices of many.


@kernel(ReadOnlyInts2, Ints, Ints, Int)
def frontiers_of(blocks: Array, indices: Array, rows: Array, lookahead: int) -> Array:
    frontiers = np.empty_like(rows)
    for i, index in enumerate(indices):
        frontiers[i] = frontier_of(blocks[index], rows[i], lookahead)
    return frontiers


@kernel(ReadOnlyInts2, Ints, Ints, Ints, Int)
def count_rows(blocks: Array, indices: Array, firsts: Array, ends: Array, without: int) -> Array:
    """Counts each block's rows in its range that have none of the flags `without`."""
    counts = np.zeros_like(ends)
    for i, index in enumerate(indices):
        block = blocks[index]
        for row in range(firsts[i], ends[i]):
            counts[i] += not flags_of(block, row) & without
    return counts


@kernel(ReadOnlyInts2, Ints, Ints, Ints, Floats32_2, Float, allocates=False)
def mark_starts(
    blocks: Array, indices: Array, firsts: Array, ends: Array, priorities: Array, priority: float
) -> None:
    """Sets the priority of each start in each block's range of rows."""
    for i, index in enumerate(indices):
        for row in range(firsts[i], ends[i]):
            if not flags_of(blocks[index], row) & (NO_TRANSITION | OFF_STRIDE):
                priorities[index, row] = priority


@inline
def _newest_row_of(block: Array, start: int, lookahead: int, rows: int) -> int:
    newest = start + 1
    while newest < min(start + lookahead, rows - 1) and not flags_of(block, newest) & ENDED:
        newest += 1
    return newest


@kernel(ReadOnlyInts2, Int[:], Int, Int, Ints, Ints3, Ints, Bools, allocates=False)
def gather(
    blocks: Array,
    committed_rows: Array,
    rows_per_block: int,
    history: int,
    slots: Array,
    windows: Array,
    steps: Array,
    terminated: Array,
) -> None:
    """Decodes each slot's window into `windows` [B, history + lookahead, words].

    Rows outside the start's episode are zeros. `steps` receives the length of each lookahead, and
    `terminated` whether it ended in a terminal state.
    """
    lookahead = windows.shape[1] - history
    for slot in slots:
        index, start = divmod(slot, rows_per_block)
        prefetch_headers(blocks[index], start - history, start + lookahead)
    for i in range(len(slots)):
        index, start = divmod(slots[min(i + 1, len(slots) - 1)], rows_per_block)
        end = min(start + lookahead + 1, committed_rows[index])
        raw = prefetch_changes(blocks[index], rows_per_block, max(start - history + 1, 0), end)
        index, start = divmod(slots[i], rows_per_block)
        block = blocks[index]
        oldest = oldest_row_of(block, start, history)
        newest = _newest_row_of(block, start, lookahead, committed_rows[index])
        begin, end = history - 1 - (start - oldest), history + newest - start
        windows[i, :begin] = 0
        decode_and_prefetch(block, rows_per_block, oldest, windows[i, begin:end], raw)
        windows[i, end:] = 0
        steps[i] = newest - start
        terminated[i] = flags_of(block, newest) & TERMINATED != 0


@kernel(ReadOnlyInts2, Int[:], Int, Int, Int, Ints, Ints2, Ints, Bools, allocates=False)
def locate(
    blocks: Array,
    committed_rows: Array,
    rows_per_block: int,
    history: int,
    lookahead: int,
    slots: Array,
    spans: Array,
    steps: Array,
    terminated: Array,
) -> None:
    """Does what `gather` does, but leaves the decoding to codec.cu.

    Each row of `spans` receives a window's block, its oldest row in that block, and the positions
    in the window at which its rows begin and end.
    """
    for slot in slots:
        index, start = divmod(slot, rows_per_block)
        prefetch_headers(blocks[index], start - history, start + lookahead)
    for i, slot in enumerate(slots):
        index, start = divmod(slot, rows_per_block)
        block = blocks[index]
        oldest = oldest_row_of(block, start, history)
        newest = _newest_row_of(block, start, lookahead, committed_rows[index])
        spans[i, 0], spans[i, 1] = index, oldest
        spans[i, 2], spans[i, 3] = history - 1 - (start - oldest), history + newest - start
        steps[i] = newest - start
        terminated[i] = flags_of(block, newest) & TERMINATED != 0
