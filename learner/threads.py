"""Finding the number of threads with which updates are fastest, on this machine and right now.

It cannot be known beforehand. Two "cores" may be halves of one, and beside a busy neighbour a
second thread slows every update down. So the counts are tried in turns, again now and then.
"""

import itertools
import statistics
from collections.abc import Iterator

_TRIAL_ROUNDS = 4
_UPDATES_PER_TURN = 6
_UPDATES_BETWEEN_TRIALS = 2_000


class ThreadTuner:
    def __init__(self, most: int, cores: int) -> None:
        self._counts = [most >> shift for shift in range(most.bit_length())]
        self._cores = cores
        self._times_s: dict[int, list[float]] = {}
        self.is_trying = True
        self._turns = self._schedule()
        self._wanted, self._is_timed = next(self._turns)
        self._given = self._wanted

    def threads(self, working_actors: int) -> int:
        """For the next update. It borrows an actor's core only while that actor sleeps: a thread
        that has to share a core holds all the others up."""
        self._given = min(self._wanted, max(self._cores - working_actors, 1))
        return self._given

    def record(self, update_s: float) -> None:
        if self._is_timed and self._given > self._wanted // 2:  # or it says more of another count
            self._times_s[self._wanted].append(update_s)
        self._wanted, self._is_timed = next(self._turns)

    def _schedule(self) -> Iterator[tuple[int, bool]]:
        while True:
            self._times_s, self.is_trying = {count: [] for count in self._counts}, True
            for count in self._counts * _TRIAL_ROUNDS:
                yield count, False  # this one pays for the change
                yield from itertools.repeat((count, True), _UPDATES_PER_TURN)
            means_s = {
                count: statistics.fmean(each) for count, each in self._times_s.items() if each
            }
            best, self.is_trying = min(means_s, key=means_s.__getitem__), False
            yield from itertools.repeat((best, False), _UPDATES_BETWEEN_TRIALS)
