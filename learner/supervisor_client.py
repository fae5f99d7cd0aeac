"""The learner's end of its connection to the supervisor."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from ringrl.protocol.adjustments import Adjustments
from ringrl.protocol.link import ClosedError, Link
from ringrl.protocol.messages import LiveActors, Notice, Pause, Progress, SaveNow, Stop

REPORT_EVERY_S = 0.2


class SupervisorClient:
    """Sends reports and receives requests. A serial run has no `link`: its reports go to
    `report`, and its loop calls the learner directly in place of sending requests."""

    def __init__(self, link: Link | None, report: Callable[[Any], object]) -> None:
        self._link = link
        self.is_linked = link is not None
        self.report = link.send if link else report
        self._next_progress_s = 0.0

    def say(self, text: str) -> None:
        self.report(Notice(text))

    def warn(self, text: str) -> None:
        self.report(Notice(text, is_warning=True))

    def report_progress_if_due(self, progress: Callable[[], Progress]) -> None:
        """Sends a periodic report. It is dropped if the supervisor is not reading."""
        if self._link and (now_s := time.monotonic()) >= self._next_progress_s:
            self._link.send(progress(), wait=False)
            self._next_progress_s = now_s + REPORT_EVERY_S

    def receive(self) -> Iterator[object]:
        """Yields the waiting messages, up to the first Stop. A closed link counts as a Stop."""
        message = None
        while self._link and not isinstance(message, Stop) and self._link.readable():
            try:
                message = self._link.receive(LiveActors, Adjustments, Pause, SaveNow, Stop)
            except ClosedError:
                message = Stop()
            yield message
