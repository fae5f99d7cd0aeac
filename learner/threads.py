"""Finding the number of threads with which updates are fastest, on this machine and right now.

That number cannot be known beforehand. Two "cores" may be hyperthreads of one, and beside a busy
process a second thread slows every update down. So the tuner times each count in turn. It repeats
the trial periodically, and as soon as the chosen count becomes slower than fewer threads were, as
happens when an evaluation begins.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Generator

_UNTIMED_UPDATES = 4
"""The first updates trace, compile and check the update, which takes far longer than running it."""
_TRIAL_ROUNDS = 5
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
        """Returns the thread count for the next update. An actor's core is used only while that
        actor sleeps, since a thread that shares a core holds up all the others."""
        self._given = min(self._wanted, max(self._cores - working_actors, 1))
        return self._given

    def record(self, update_s: float) -> None:
        is_representative = (
            self._given > self._wanted // 2
        )  # far fewer threads would time another count
        self._wanted = self._turns.send(update_s if is_representative else None)

    def _schedule(self) -> Generator[int, float | None, None]:
        for _ in range(_UNTIMED_UPDATES):
            yield self._counts[0]
        while True:
            self.is_trying, means_s = True, defaultdict[int, list[float]](list)
            for count in self._counts * _TRIAL_ROUNDS:
                yield count  # this update pays for the change, so it is not timed
                if (mean_s := (yield from self._turn(count))) is not None:
                    means_s[count].append(mean_s)
            # With the median, repeated stalls count against a thread count, and two bad turns do
            # not. A periodic check of the compiled update causes one.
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
        """Returns the mean time of a few updates. Stops early once the mean must be slow."""
        times_s: list[float] = []
        for _ in range(_UPDATES_PER_TURN):
            if (update_s := (yield count)) is not None:
                times_s.append(update_s)
            if sum(times_s) > _UPDATES_PER_TURN * self._slow_s:
                break
        return statistics.fmean(times_s) if times_s else None
