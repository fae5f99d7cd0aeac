"""The fixed buffer in which a robot's rows wait while the ring cannot take them.

Invariants:
1. The rows that leave form a valid stream. Where rows are missing, the row before the gap is a
   truncation, and the row after it begins an episode, so no transition spans a gap. The first
   rows after it are only context, until there are enough of them for a window's history.
2. Each step that enters either leaves or is counted in `dropped_steps`.
"""

import numpy as np

from ringrl.core.spaces import Array
from ringrl.core.specs import SEAT
from ringrl.shm.codec import CONTEXT, ENDED, FIRST, NO_ROW, OFF_STRIDE, TRUNCATED
from ringrl.shm.layout import as_words

COLUMNS_OF_EVERY_ROW = {"observation", "action_mask", SEAT}
"""The other columns describe the step that led to a row, so they are 0 in an episode's first."""


class Backlog:
    """A queue of one stream's rows, with the interface of a RingWriter. When it is full, it drops
    new rows until it is half empty, so that a slow link leaves a few long gaps and not many."""

    def __init__(self, record: np.dtype[np.void], rows: int, history: int) -> None:
        self._history, self._context_rows_left = history, 0
        self.record = record
        self._records, self._flags = np.zeros(rows, record), np.zeros(rows, np.int64)
        self._words = as_words(self._records)
        self._words.fill(0)  # This takes the memory now, and not by page faults between steps.
        self._step_columns = set(record.names or ()) - COLUMNS_OF_EVERY_ROW
        self.rows_in = self.rows_out = 0
        self.waiting_steps = self.dropped_steps = 0
        self._is_dropping = False

    def __len__(self) -> int:
        return self.rows_in - self.rows_out

    def extend(self, records: Array, flags: Array, streams: Array) -> int:
        for words, row_flags in zip(records, flags.tolist(), strict=True):
            if row_flags != NO_ROW:
                self._append(words, row_flags)
        return len(records)

    def pop(self) -> tuple[Array, Array]:
        """Returns the oldest row as [1, words], and its flags. Both are valid until `extend`."""
        at = self.rows_out % len(self._flags)
        self.rows_out += 1
        flags = self._flags.item(at)
        self.waiting_steps -= not flags & FIRST
        if flags & FIRST:
            self._context_rows_left = self._history - 1 if flags & CONTEXT else 0
        if self._context_rows_left and not flags & ENDED:
            self._context_rows_left -= 1
            self._flags[at] |= CONTEXT
        return self._words[at : at + 1], self._flags[at : at + 1]

    def begin_again(self) -> None:
        """Makes the waiting rows a stream of their own, for a reader that lacks those before."""
        while len(self):
            flags = self._flags.item(at := self.rows_out % len(self._flags))
            if not flags & FIRST:
                self.waiting_steps, self.dropped_steps = (
                    self.waiting_steps - 1,
                    self.dropped_steps + 1,
                )
            if _may_begin(flags):
                self._make_first(at)
                return
            self.rows_out += 1
        self._is_dropping = True

    def _append(self, words: Array, flags: int) -> None:
        size, is_step = len(self._flags), not flags & FIRST
        if len(self) == size and not self._is_dropping:
            self._cut()
        is_dropped = self._is_dropping
        self.dropped_steps += is_dropped and is_step
        if is_dropped and (2 * len(self) > size or not _may_begin(flags)):
            return
        self._words[at := self.rows_in % size], self._flags[at] = words, flags
        self.rows_in += 1
        if is_dropped:
            self._is_dropping = False
            self._make_first(at)
        else:
            self.waiting_steps += is_step

    def _cut(self) -> None:
        self._is_dropping = True
        flags = self._flags.item(last := (self.rows_in - 1) % len(self._flags))
        if flags & FIRST:
            self.rows_in -= 1
        elif not flags & ENDED:
            self._flags[last] |= TRUNCATED

    def _make_first(self, at: int) -> None:
        if not self._flags[at] & FIRST:
            self._flags[at] = FIRST | CONTEXT * (self._history > 1)
        for name in self._step_columns:
            self._records[name][at] = 0


def _may_begin(flags: int) -> bool:
    """A stream begins at a multiple of the stride, so that its later rows keep their flags."""
    return not flags & (ENDED | OFF_STRIDE)
