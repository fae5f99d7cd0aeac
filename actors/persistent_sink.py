"""A remote robot's sink, which outlasts a cut link and a lost session.

An ordinary remote actor is simply restarted after either. A robot must not be, so its sink keeps
each delivery until the ring has it, and sends it again if the gateway asks. If the gateway itself
was lost, the sink joins again. Nobody then knows which deliveries arrived, so none is repeated.
"""

import time
from collections import deque
from collections.abc import Callable

from ringrl.actors.remote_sink import RemoteSink
from ringrl.core.errors import RingrlError
from ringrl.core.specs import RunSpec
from ringrl.protocol.curve import Caller
from ringrl.protocol.messages import Refusal
from ringrl.protocol.remote_messages import (
    REFUSALS,
    Admission,
    Credit,
    Delivery,
    Hello,
    Resend,
    SessionEnded,
)

_ASK_EVERY_S = 1.0


class PersistentSink(RemoteSink):
    def __init__(self, caller: Caller, run: RunSpec, hello: Hello) -> None:
        self._hello, self._has_just_sent = hello, False
        self._next_hello_s: float | None = None
        """When to ask for a new session. It is None while there is a session."""
        self.on_lost_session: Callable[[], object] = lambda: None
        super().__init__(caller, run)

    @property
    def must_stop(self) -> bool:
        return self._credit.must_stop or self._has_run_ended

    def commit_if_due(self, *, waiting: bool) -> None:
        if self._next_hello_s is not None:
            if time.monotonic() >= self._next_hello_s and self._caller.send(self._hello):
                self._next_hello_s = time.monotonic() + _ASK_EVERY_S
            self._take_messages()
        elif self._to_resend:
            if self._caller.send(*self._to_resend[0]):
                self._to_resend.popleft()
        elif self._has_just_sent:
            self._has_just_sent = False
            self._take_messages()
        else:
            super().commit_if_due(waiting=waiting)

    def commit_again(self) -> None:
        self._has_just_sent = False
        super().commit_again()

    def _after_sending(self) -> None:
        """Leaves the answers for the next step, so that no one step pays for both."""
        self._has_just_sent = True

    def _begin_session(self) -> None:
        super()._begin_session()
        self._kept: deque[tuple[int, Delivery, bytes]] = deque()
        """Each delivery that the ring lacks, after the total bytes up to its end."""
        self._to_resend: deque[tuple[Delivery, bytes]] = deque()
        self._refusals = 0

    def _fits(self) -> bool:
        return super()._fits() and not self._to_resend

    def _deliver(self) -> None:
        if self._next_hello_s is None:
            super()._deliver()

    def _note_sent(self, delivery: Delivery, packet: bytes) -> None:
        super()._note_sent(delivery, packet)
        self._kept.append((self._sent_bytes, delivery, packet))

    def _take(self, message: object) -> None:
        is_joining = self._next_hello_s is not None
        match message:
            case SessionEnded() if not is_joining:
                self._begin_session()
                self._next_hello_s = 0.0
                self.on_lost_session()
            case Admission():
                self._next_hello_s = None
            case Refusal(reason) if is_joining:
                self._refusals += 1
                if self._refusals >= REFUSALS:
                    raise RingrlError(f"This actor lost its session, and cannot rejoin. {reason}")
            case Credit() | SessionEnded() | Resend() if is_joining:
                pass  # These belong to the lost session.
            case Resend(after):
                self._to_resend = deque(kept[1:] for kept in self._kept if kept[1].number > after)
            case _:
                super()._take(message)
        while self._kept and self._kept[0][0] <= self._credit.taken_bytes:
            self._kept.popleft()
