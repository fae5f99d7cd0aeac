"""The link to the user's program, which receives a run's events and sends its callbacks' requests.

One batch of events is in flight at a time, so the supervisor never blocks on the program. Later
events queue here. The queue is bounded, because the run pauses while `is_behind` is true.
"""

import time
from collections import deque
from collections.abc import Callable

import msgpack

from ringrl.core.events import RunEvent
from ringrl.protocol.adjustments import Adjustments
from ringrl.protocol.link import ClosedError, Link
from ringrl.protocol.messages import Events, Handled, Stop
from ringrl.protocol.wire import batches

_MOST_LAG_S, _MOST_WAITING = 0.25, 10_000
_WAIT_S = 0.1


class Subscriber:
    def __init__(self, adjustments: Adjustments) -> None:
        self.link: Link | None = None
        """The link is None if no program follows the run, or once that program has gone."""
        self.wants_events = False
        self.adjustments = adjustments
        self.wants_stop = False
        self._records: deque[bytes] = deque()
        self._published_s: deque[float] = deque()
        """The publication time of each event that is not yet handled, even if it is in flight."""
        self._under_way = 0

    @property
    def is_behind(self) -> bool:
        waiting = self._published_s
        return bool(waiting) and (
            len(waiting) > _MOST_WAITING or time.monotonic() - waiting[0] > _MOST_LAG_S
        )

    def publish(self, event: RunEvent) -> None:
        if self.wants_events and self.link:
            fields = event.kind, event.env_steps, event.elapsed_s, event.values
            self._records.append(msgpack.packb(fields))
            self._published_s.append(time.monotonic())

    def exchange(self) -> None:
        """Reads the program's messages, and sends it more events if it is ready. Never waits."""
        try:
            while self.link and self.link.readable():
                self._take(self.link.receive(Handled, Adjustments, Stop))
        except ClosedError:
            self.link = None
            self._records.clear()
            self._published_s.clear()
        if self.link and self._records and not self._under_way:
            batch = next(batches(self._records))
            self._under_way = len(batch)
            for _ in batch:
                self._records.popleft()
            self.link.send(Events(batch))

    def catch_up(self, is_cancelled: Callable[[], bool] = lambda: False) -> None:
        """Waits until the program has handled every event."""
        while self._published_s and not is_cancelled():
            self.exchange()
            if self.link and self._under_way:
                self.link.readable(_WAIT_S)

    def _take(self, message: object) -> None:
        match message:
            case Handled():
                for _ in range(self._under_way):
                    self._published_s.popleft()
                self._under_way = 0
            case Adjustments():
                self.adjustments = self.adjustments.merged(message)
            case Stop():
                self.wants_stop = True
