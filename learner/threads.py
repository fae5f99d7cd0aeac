"""Finding the number of threads with which updates are fastest, on this machine and right now.

It cannot be known beforehand. Two "cores" may be halves of one, and beside a busy neighbour a
second thread slows every update down. So the counts are tried in turns, again now and then.
"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator

_TRIAL_ROUNDS = 4
_UPDATES_PER_TURN = 6
_UPDATES_BETWEEN_TRIALS = 2_000


class ThreadTuner:
    def __init__(self, most: int, cores: int) -> None:
        self._counts = [most >> shift for shift in range(most.bit_length())]
        self._cores = cores
        self._turn_s: list[float] = []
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
            self._turn_s.append(update_s)
        self._wanted, self._is_timed = next(self._turns)

    def _schedule(self) -> Iterator[tuple[int, bool]]:
        while True:
            self.is_trying, means_s = True, defaultdict[int, list[float]](list)
            for count in self._counts * _TRIAL_ROUNDS:
                yield count, False  # this one pays for the change
                yield from itertools.repeat((count, True), _UPDATES_PER_TURN)
                if self._turn_s:
                    means_s[count].append(statistics.fmean(self._turn_s))
                    self._turn_s.clear()
            # Stalls that keep coming count against a number of threads. One bad spell does not.
            best = min(means_s, key=lambda count: statistics.median(means_s[count]))
            self.is_trying = False
            yield from itertools.repeat((best, False), _UPDATES_BETWEEN_TRIALS)
