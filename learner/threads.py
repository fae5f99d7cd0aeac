"""Finding the number of threads with which updates are fastest, on this machine and right now.

It cannot be known beforehand. Two "cores" may be halves of one, and beside a busy neighbour a
second thread slows every update down. So the counts are tried in turns, again now and then.
"""

import itertools
from collections.abc import Iterator

_TRIAL_ROUNDS = 4
_UPDATES_PER_TURN = 8
_UPDATES_BETWEEN_TRIALS = 10_000


class ThreadTuner:
    def __init__(self, most: int) -> None:
        self._counts = [most >> shift for shift in range(most.bit_length())]
        self._spent_s = dict.fromkeys(self._counts, 0.0)
        self.is_trying = True
        self._turns = self._schedule()
        self.threads, self._is_timed = next(self._turns)
        """For the next update."""

    def record(self, update_s: float) -> None:
        if self._is_timed:
            self._spent_s[self.threads] += update_s
        self.threads, self._is_timed = next(self._turns)

    def _schedule(self) -> Iterator[tuple[int, bool]]:
        while True:
            self._spent_s = dict.fromkeys(self._counts, 0.0)
            self.is_trying = True
            for count in self._counts * _TRIAL_ROUNDS:
                yield count, False  # this one pays for the change
                yield from itertools.repeat((count, True), _UPDATES_PER_TURN)
            best = min(self._counts, key=self._spent_s.__getitem__)
            self.is_trying = False
            yield from itertools.repeat((best, False), _UPDATES_BETWEEN_TRIALS)
