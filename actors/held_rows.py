"""Keeps a step out of the ring if its simulator dropped the observation that it led to.

Such a step has no true row. Its episode is stored as if it had been truncated one step earlier. A
row's flags cannot change once it is written, so each stream's newest row waits for the next one.
"""

import numpy as np

from ringrl.core.spaces import Array
from ringrl.shm.codec import FIRST, NO_ROW, TRUNCATED
from ringrl.shm.kernel import Ints, Ints2, kernel

LOST_FINAL = 128
"""This flag marks a row whose observation is unknown. It never reaches the ring."""


class HeldRows:
    def __init__(self, streams: int, words: int) -> None:
        self._records = np.zeros((streams, words), np.int64)
        self._flags = np.full(streams, NO_ROW)

    def exchange(self, records: Array, flags: Array, streams: Array) -> None:
        """Replaces each row, in place, with the one before it in its stream."""
        _exchange(records, flags, streams, self._records, self._flags)


@kernel(Ints2, Ints, Ints, Ints2, Ints, allocates=False)
def _exchange(records: Array, flags: Array, streams: Array, held: Array, held_flags: Array) -> None:
    for i, stream in enumerate(streams):
        new, old = flags[i], held_flags[stream]
        if new == NO_ROW:
            continue
        if new & LOST_FINAL:
            # An episode that is left with no step is not stored at all.
            new, old = NO_ROW, NO_ROW if old == NO_ROW or old & FIRST else old | TRUNCATED
        flags[i], held_flags[stream] = old, new
        for word in range(records.shape[1]):
            records[i, word], held[stream, word] = held[stream, word], records[i, word]
