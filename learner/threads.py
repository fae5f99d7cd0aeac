"""Finding the number of threads with which updates are fastest, on this machine and right now.

It cannot be known beforehand. Two "cores" may be halves of one, and beside a busy neighbour a
second thread slows every update down. So the counts are tried in turns: again now and then, and as
soon as the chosen one has become slower than fewer threads were, as when an evaluation begins.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Generator

_TRIAL_ROUNDS = 4
_UPDATES_PER_TURN = 6
_TURNS_BETWEEN_TRIALS = 333
_MOST_SLOW_TURNS, _SLOW_FACTOR = 3, 1.5


class ThreadTuner:
    def __init__(self, most: int, cores: int) -> None:
        self._counts = [most >> shift for shift in range(most.bit_length())]
        self._cores = cores
        self.is_trying = True
        self._slow_s = math.inf
        """An update that takes this long would be clearly quicker with fewer threads."""
        self._turns = self._schedule()
        self._given = self._wanted = next(self._turns)

    def threads(self, working_actors: int) -> int:
        """For the next update. It borrows an actor's core only while that actor sleeps: a thread
        that has to share a core holds all the others up."""
        self._given = min(self._wanted, max(self._cores - working_actors, 1))
        return self._given

    def record(self, update_s: float) -> None:
        is_telling = self._given > self._wanted // 2  # or it says more of another count
        self._wanted = self._turns.send(update_s if is_telling else None)

    def _schedule(self) -> Generator[int, float | None, None]:
        while True:
            self.is_trying, means_s = True, defaultdict[int, list[float]](list)
            for count in self._counts * _TRIAL_ROUNDS:
                yield count  # this one pays for the change
                if (mean_s := (yield from self._turn(count))) is not None:
                    means_s[count].append(mean_s)
            # Stalls that keep coming count against a number of threads. One bad spell does not.
            usual_s = {count: statistics.median(means) for count, means in means_s.items()}
            best, slow_turns = min(usual_s, key=usual_s.__getitem__), 0
            fewer_s = [usual_s[count] for count in usual_s if count < best] or [usual_s[best]]
            self.is_trying, self._slow_s = False, _SLOW_FACTOR * min(fewer_s)
            for _ in range(_TURNS_BETWEEN_TRIALS):
                if (mean_s := (yield from self._turn(best))) is not None:
                    slow_turns = slow_turns + 1 if mean_s > self._slow_s else 0
                if slow_turns == _MOST_SLOW_TURNS and best > 1:
                    break

    def _turn(self, count: int) -> Generator[int, float | None, float | None]:
        """Gives an update's mean time. It ends once that is certain to be slow."""
        times_s: list[float] = []
        for _ in range(_UPDATES_PER_TURN):
            if (update_s := (yield count)) is not None:
                times_s.append(update_s)
            if sum(times_s) > _UPDATES_PER_TURN * self._slow_s:
                break
        return statistics.fmean(times_s) if times_s else None
